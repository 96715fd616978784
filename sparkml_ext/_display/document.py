"""Titled tables that show as plain text in a shell and as HTML in a notebook."""

import html
import math
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

_MAX_CELL_WIDTH = 60
_BLOCKS = "▁▂▃▄▅▆▇█"
_COLOURS = ("#1f77b4", "#ff7f0e")


@dataclass(frozen=True)
class Table:
    """The first cell of each row is its name."""

    title: str
    header: Sequence[Any]  # may be empty
    rows: Sequence[Sequence[Any]]
    note: str = ""
    bars: bool = False  # whether HTML shows the size of each row's last number as a bar too

    def text(self) -> str:
        cells = [list(map(_text_of, row)) for row in (self.header, *self.rows) if len(row)]
        widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
        lines = [self.title] if self.title else []
        for row in cells:
            gaps = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
            rest = (gap + cell for gap, cell in zip(gaps[1:], row[1:], strict=True))
            lines.append("  ".join(["", row[0] + gaps[0], *rest]).rstrip())
        return "\n".join([*lines, f"  {self.note}"] if self.note else lines)

    def html(self) -> str:
        longest = max((abs(row[-1]) for row in self.rows), default=0) if self.bars else 0

        def line(row: Sequence[Any], tag: str) -> str:
            name, *rest = (html.escape(_text_of(cell)) for cell in row)
            cells = "".join(
                f'<{tag} style="text-align:right;padding:2px 8px">{c}</{tag}>' for c in rest
            )
            if longest and tag == "td":
                size = f"width:{80 * abs(row[-1]) / longest:.0f}px;height:10px"
                cells += (
                    f'<td><div style="{size};background:{_COLOURS[bool(row[-1] < 0)]}"></div></td>'
                )
            return f'<tr><th style="text-align:left;padding:2px 8px">{name}</th>{cells}</tr>'

        head = f"<thead>{line(self.header, 'th')}</thead>" if len(self.header) else ""
        body = "".join(line(row, "td") for row in self.rows)
        return (
            f"<div>{_heading(self.title)}"
            f'<table style="border-collapse:collapse">{head}<tbody>{body}</tbody></table>'
            f"<small>{html.escape(self.note)}</small></div>"
        )


@dataclass(frozen=True)
class Curves:
    """One or two series that end at the same iteration: sparklines in text, and SVG in HTML."""

    title: str
    rows: Mapping[str, Sequence[float]]

    def text(self) -> str:
        lines = []
        for name, heights in self._heights().items():
            shown = heights[np.unique(np.linspace(0, len(heights) - 1, 40).round().astype(int))]
            spark = "".join(_BLOCKS[round(height * (len(_BLOCKS) - 1))] for height in shown)
            lines.append((name, float(self.rows[name][0]), spark, float(self.rows[name][-1])))
        return Table(self.title, (), lines).text()

    def html(self) -> str:
        steps, shapes = max(map(len, self.rows.values())), []
        for at, (name, heights) in enumerate(self._heights().items()):
            across = np.linspace(4, 276, steps)[steps - len(heights) :]
            points = " ".join(
                f"{x:.1f},{y:.1f}" for x, y in zip(across, 104 - 100 * heights, strict=True)
            )
            ends = " to ".join(_text_of(float(self.rows[name][end])) for end in (0, -1))
            shapes.append(
                f'<polyline points="{points}" fill="none" stroke="{_COLOURS[at]}"/>'
                f'<text x="4" y="{124 + 15 * at}" font-size="12" fill="{_COLOURS[at]}">'
                f"{html.escape(name)}: {ends}</text>"
            )
        frame = '<rect width="280" height="108" fill="none" stroke="#bbb"/>'
        picture = f'<svg width="280" height="146">{frame}{"".join(shapes)}</svg>'
        return f"<div>{_heading(self.title)}{picture}</div>"

    def _heights(self) -> dict[str, np.ndarray]:
        values = np.concatenate(list(self.rows.values()))
        lowest, span = values.min(), np.ptp(values) or 1.0
        return {name: (np.asarray(own) - lowest) / span for name, own in self.rows.items()}


@dataclass(frozen=True, repr=False)
class Document:
    title: str
    tables: Sequence[Table | Curves]

    def __repr__(self) -> str:
        return "\n\n".join(
            [self.title, *(table.text() for table in self.tables if len(table.rows))]
        )

    def _repr_html_(self) -> str:
        tables = "".join(table.html() for table in self.tables if len(table.rows))
        layout = "display:flex;flex-wrap:wrap;gap:0 3em;align-items:flex-start"
        return f'<div><h3>{html.escape(self.title)}</h3><div style="{layout}">{tables}</div></div>'


def _heading(title: str) -> str:
    return f'<h4 style="margin:0.6em 0 0.2em">{html.escape(title)}</h4>'


def name_of(label: Any) -> str:
    """A class label as people write it: 3, not 3.0."""
    return f"{label:.15g}" if isinstance(label, float) else str(label)


def _text_of(value: Any) -> str:
    if isinstance(value, float):
        if math.isnan(value):
            return "undefined"
        return f"{value:,.4f}" if value == 0 or 1e-3 <= abs(value) < 1e7 else f"{value:.4g}"
    text = f"{value:,}" if type(value) is int else str(value)
    text = text if text.isprintable() else repr(text)  # a control character could steer a terminal
    return text if len(text) <= _MAX_CELL_WIDTH else text[: _MAX_CELL_WIDTH - 3] + "..."


def _width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in text)
