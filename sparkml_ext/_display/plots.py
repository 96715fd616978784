"""Plots. A panel is a function that draws on the axes it is given."""

import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

Panel = Callable[[Any], None]
Lines = Mapping[str, tuple[np.ndarray, np.ndarray]]

_MAX_POINTS = 2000
_FEW = 12


def figure(panels: Sequence[Panel], inches: tuple[float, float] = (5.6, 4.8)) -> Any:
    """A matplotlib figure that a notebook shows once, and that `savefig` writes."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError(
            "Plots need matplotlib. Install sparkml_ext with its [plot] extra."
        ) from None

    columns = min(len(panels), 2)
    rows = -(-len(panels) // columns)
    drawn: Any = Figure(figsize=(inches[0] * columns, inches[1] * rows), layout="constrained")
    for at, panel in enumerate(panels):
        panel(drawn.add_subplot(rows, columns, at + 1))

    def png() -> bytes:  # a notebook knows how to show figures only once pyplot has been used
        image = io.BytesIO()
        drawn.savefig(image, format="png")
        return image.getvalue()

    drawn._repr_png_ = png
    return drawn


def _plain(name: str) -> str:
    """Short, and with no dollar sign left to start a formula."""
    name = name if len(name) <= 28 else f"{name[:14]}...{name[-10:]}"
    return name.replace("$", r"\$")


def confusion(matrix: np.ndarray, totals: np.ndarray, names: Sequence[str], classes: int) -> Panel:
    def draw(axes: Any) -> None:
        from matplotlib.colors import PowerNorm

        shares = matrix / np.where(totals > 0, totals, 1)[:, None]
        # On a linear scale, the mistakes of a good model would not show.
        image = axes.imshow(shares, cmap="Blues", norm=PowerNorm(0.5, 0, 1))
        axes.figure.colorbar(image, ax=axes, label="share of the true class", shrink=0.8)
        labels, size = list(map(_plain, names)), 9 if len(names) <= _FEW else 6
        turned = sum(map(len, labels)) > 36
        axes.set_xticks(range(len(names)), labels, rotation=90 * turned, fontsize=size)
        axes.set_yticks(range(len(names)), labels, fontsize=size)
        some = f" of the {len(names)} largest of {classes:,} classes" * (len(names) < classes)
        axes.set(title=f"Confusion{some}", xlabel="predicted", ylabel="true")
        for (row, column), weight in np.ndenumerate(matrix) if len(names) <= _FEW else ():
            colour = "white" if shares[row, column] > 0.3 else "black"
            text = f"{weight:,.0f}" if weight >= 100 else f"{weight:.3g}"
            axes.text(
                column,
                row,
                text,
                ha="center",
                va="center",
                color=colour,
                fontsize=min(10, 60 / len(names)),
            )

    return draw


def lines(title: str, across: str, up: str, series: Lines) -> Panel:
    def draw(axes: Any) -> None:
        drawn = []
        for x, y in series.values():
            kept = np.unique(np.linspace(0, len(x) - 1, _MAX_POINTS).astype(int))
            drawn += axes.plot(
                x[kept], y[kept], marker="o" if len(x) <= _FEW else None, markersize=4
            )
        axes.set(title=title, xlabel=across, ylabel=up)
        axes.grid(alpha=0.3)
        if any(series):
            axes.legend(drawn, list(map(_plain, series)), fontsize=8)

    return draw


def unit_square(title: str, across: str, up: str, series: Lines, diagonal: bool = True) -> Panel:
    def draw(axes: Any) -> None:
        if diagonal:
            axes.plot([0, 1], [0, 1], ":", color="grey")
        lines(title, across, up, series)(axes)
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))

    return draw


def residuals(values: np.ndarray, weights: np.ndarray) -> Panel:
    def draw(axes: Any) -> None:
        order = np.argsort(values)
        reached = np.cumsum(weights[order]) / weights.sum()
        bulk = values[order[np.searchsorted(reached, [0.005, 0.995])]]
        axes.hist(values, 60, tuple(bulk), weights=weights / weights.sum())
        axes.axvline(0, linestyle=":", color="grey")
        axes.set(
            title="Residuals (the middle 99%)", xlabel="label - prediction", ylabel="share of rows"
        )

    return draw


def coverage(values: np.ndarray, weights: np.ndarray) -> Panel:
    order = np.argsort(np.abs(values))
    reached = np.cumsum(weights[order]) / weights.sum()
    bulk = slice(np.searchsorted(reached, 0.99) + 1)
    series = {"": (np.abs(values[order[bulk]]), reached[bulk])}
    return lines("Rows within an error", "absolute error", "share of rows", series)


def bars(title: str, names: Sequence[str], series: Mapping[str, np.ndarray]) -> Panel:
    def draw(axes: Any) -> None:
        height = 0.8 / len(series)
        for at, (name, values) in enumerate(series.items()):
            axes.barh(np.arange(len(names)) - 0.4 + height * (at + 0.5), values, height, label=name)
        axes.set_yticks(range(len(names)), list(map(_plain, names)), fontsize=8)
        axes.invert_yaxis()
        axes.set(title=title, xlim=(0, 1))
        axes.legend(fontsize=8, ncols=len(series), loc="upper center", bbox_to_anchor=(0.5, -0.06))

    return draw
