"""The top levels of a tree, as boxes and lines."""

import textwrap
from typing import Any

import numpy as np

from sparkml_ext._core.predictor import PROBABILITY
from sparkml_ext._core.tree.forest import Forest
from sparkml_ext._core.tree.nodes import CHILD
from sparkml_ext._display import plots
from sparkml_ext._display.document import name_of
from sparkml_ext._display.trees import TreeText

_BLANK_BOX = {"facecolor": "white", "edgecolor": "none", "pad": 1}


def plot_tree(forest: Forest, index: int, depth: int) -> Any:
    tree, text = forest.trees[index], TreeText(forest)
    levels, left = tree.levels()[: depth + 1], tree.nodes[:, CHILD]
    values = tree.node_values(forest.output_count)
    opened = {int(node) for level in levels[:-1] for node in level if not tree.is_leaf[node]}
    across: dict[int, float] = {}
    tips: list[int] = []

    def place(node: int) -> float:
        if node in opened:
            across[node] = (place(left[node]) + place(left[node] + 1)) / 2
        else:
            across[node] = len(tips)
            tips.append(node)
        return across[node]

    place(0)
    shown = list(across)
    outcomes, colours = _outcomes(forest, values[shown])

    def draw(axes: Any) -> None:
        depths = {int(node): -at for at, level in enumerate(levels) for node in level}
        for node, outcome, colour in zip(shown, outcomes, colours(), strict=True):
            lines = [_wrapped(outcome), f"{tree.weights[node] / tree.weights[0]:.1%} of weight"]
            lines += ["..."] * (node not in opened and not tree.is_leaf[node])
            box = {"boxstyle": "round", "facecolor": colour, "edgecolor": "grey"}
            style = {"ha": "center", "va": "center", "fontsize": 8, "parse_math": False}
            axes.text(across[node], depths[node], "\n".join(lines), bbox=box, **style)
            conditions = text.conditions(tree, node, brief=True) if node in opened else ()
            for child, condition in enumerate(conditions, left[node]):
                xs, ys = np.array([(across[own], depths[own]) for own in (node, child)]).T
                axes.plot(xs, ys, color="grey", linewidth=0.8)
                spot = xs @ [0.2, 0.8], ys.mean() - 0.04
                axes.text(*spot, _wrapped(condition), bbox=_BLANK_BOX, **style)
        axes.set(
            xlim=(-0.5, len(tips) - 0.5), ylim=(0.75 - len(levels), 0.25), title=f"Tree {index}"
        )
        axes.set_axis_off()

    return plots.figure([draw], (max(4.0, 1.6 * len(tips)), 1.5 * len(levels)))


def _outcomes(forest: Forest, values: np.ndarray) -> tuple[list[str], Any]:
    """What each node predicts, and a way to get its colour once matplotlib is known to be there."""
    classes = forest.classes
    if classes is None:
        names, hues = [f"{value:,.5g}" for value in values[:, 0]], np.zeros(len(values), int)
        strengths = (values[:, 0] - values.min()) / (np.ptp(values) or 1)
    else:
        shares = forest.averaged(values, 1)[PROBABILITY]
        hues, top = shares.argmax(axis=1), shares.max(axis=1)
        names = [
            f"{name_of(classes.values[at])} ({p:.0%})" for at, p in zip(hues, top, strict=True)
        ]
        strengths = (top - 1 / len(classes.seen)).clip(0)

    def colours() -> np.ndarray:
        from matplotlib import colormaps

        tint = (0.1 + 0.6 * strengths)[:, None]
        return np.asarray(1 - tint + tint * colormaps["tab10"](hues % 10)[:, :3])

    return names, colours


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 20, max_lines=6, placeholder=" ...")
