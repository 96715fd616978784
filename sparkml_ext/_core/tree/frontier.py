"""Splitting many open nodes of a tree at once, from histograms that merge across processes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sparkml_ext._core.arrays import offsets_of
from sparkml_ext._core.hashing import combine
from sparkml_ext._core.jit import frozen, helper, kernel
from sparkml_ext._core.tree import builder, class_lists, histogram, splitting
from sparkml_ext._core.tree.dense import rows_of_node
from sparkml_ext._core.tree.drawing import Draw, draw_columns, next_stop
from sparkml_ext._core.tree.histogram import HIGHEST, LOWEST
from sparkml_ext._core.tree.nodes import Tree
from sparkml_ext._core.tree.rules import COUNT, Rules, may_split
from sparkml_ext._core.tree.splitting import GAIN, Search

_NODE, _KEY, _DEPTH, _ROWS, _TRIED = range(5)


class OpenNodes:
    """Leaves of one tree that may yet be split."""

    def __init__(self, table: np.ndarray) -> None:
        self.table = frozen(table, np.int64)

    @classmethod
    def root(cls, key: np.uint64, rows: float) -> "OpenNodes":
        return cls(np.array([[0, key.astype(np.int64), 0, int(rows), 0]]))

    @classmethod
    def join(cls, parts: Sequence["OpenNodes"]) -> "OpenNodes":
        return cls(np.concatenate([np.empty((0, 5), np.int64), *(part.table for part in parts)]))

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: np.ndarray | slice) -> "OpenNodes":
        return OpenNodes(self.table[index])

    @property
    def nodes(self) -> np.ndarray:
        return self.table[:, _NODE]

    @property
    def keys(self) -> np.ndarray:
        return self.table[:, _KEY].astype(np.uint64)

    @property
    def depths(self) -> np.ndarray:
        return self.table[:, _DEPTH]

    @property
    def rows(self) -> np.ndarray:
        """Bagged rows, counting repeats."""
        return self.table[:, _ROWS]

    def renumbered(self, numbers: np.ndarray) -> "OpenNodes":
        table = self.table.copy()
        table[:, _NODE] = numbers[self.nodes]
        return OpenNodes(table)

    def cells(self, rules: Rules) -> np.ndarray:
        """The size of each node's next histogram."""
        cells = np.empty(len(self), np.int64)
        _count_cells(
            frozen(self.table), rules.frozen(), Draw.allocate(len(rules.bin_counts)), cells
        )
        return cells

    def gather(
        self, tree: Tree, entries: np.ndarray, leaves: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The entries that reached these nodes, node after node, and the bounds between them."""
        slot_of = np.full(len(tree.nodes), len(self), np.int64)
        slot_of[self.nodes] = np.arange(len(self))
        ordered, bounds = np.empty(len(entries), np.int64), np.zeros(len(self) + 3, np.int64)
        _sort_by_slot(frozen(entries), frozen(leaves), slot_of, bounds, ordered)
        return ordered[: bounds[len(self)]], bounds[: len(self) + 1]


class Histograms:
    """The sums of some open nodes. A mergeable state."""

    def __init__(self, nodes: OpenNodes, rules: Rules) -> None:
        self.offsets = offsets_of(nodes.cells(rules))
        self.cells = np.zeros((self.offsets[-1], rules.channels), np.int64)
        self.totals = np.zeros((len(nodes), rules.channels), np.int64)
        self.spreads = histogram.empty_spreads(len(nodes))

    def add(
        self, nodes: OpenNodes, rules: Rules, reader: Any, entries: np.ndarray, bounds: np.ndarray
    ) -> None:
        amounts = np.empty((np.diff(bounds).max(), 2), np.int64)
        inputs = (frozen(nodes.table), rules.frozen(), reader, entries, bounds)
        totals = np.zeros_like(self.totals)  # `fill` needs those of these rows alone
        sums = (frozen(self.offsets), self.cells, totals, self.spreads)
        _fill(*inputs, Draw.allocate(len(rules.bin_counts)), amounts, *sums)
        self.totals += totals

    def merge(self, other: "Histograms") -> "Histograms":
        self.cells = np.add(self.cells, other.cells, dtype=np.int64)
        self.totals = self.totals + other.totals
        spreads = self.spreads + 0.0
        spreads[:, :LOWEST] += other.spreads[:, :LOWEST]
        spreads[:, LOWEST] = np.minimum(spreads[:, LOWEST], other.spreads[:, LOWEST])
        spreads[:, HIGHEST] = np.maximum(spreads[:, HIGHEST], other.spreads[:, HIGHEST])
        self.spreads = spreads
        return self

    def narrowed(self) -> "Histograms":
        """Ready to travel: most counts need one or two bytes of their eight."""
        bits = np.bitwise_or.reduce(self.cells.ravel(), initial=0)
        if 0 <= bits < 2**32:
            self.cells = self.cells.astype(np.min_scalar_type(bits))
        return self

    def split(self, nodes: OpenNodes, rules: Rules) -> tuple[Tree, OpenNodes]:
        """A stump or a leaf for each node, and which of the resulting leaves are open."""
        count, search = len(nodes), Search.allocate(rules)
        values = 2 * count * rules.channels
        stumps, used = builder.allocate(count, 3 * count, count * len(search.best_set), values)
        still_open = np.empty((2 * count, 5), np.int64)
        sums = (
            np.require(a, np.int64, ["C", "W"]) for a in (self.offsets, self.cells, self.totals)
        )
        inputs = (frozen(nodes.table), rules.frozen(), *sums, self.spreads.copy())
        size = _split(
            *inputs, Draw.allocate(len(rules.bin_counts)), search, stumps, used, still_open
        )
        return builder.trimmed(stumps, used, rules), OpenNodes(still_open[:size])


@helper
def _draw_next(node: np.ndarray, rules: Rules, draw: Draw) -> int:
    stop = next_stop(node[_TRIED], rules.columns_per_node, len(rules.bin_counts))
    return draw_columns(np.uint64(node[_KEY]), node[_TRIED], stop, draw)


@kernel
def _count_cells(table: np.ndarray, rules: Rules, draw: Draw, cells: np.ndarray) -> None:
    for slot in range(len(table)):
        columns = draw.drawn[: _draw_next(table[slot], rules, draw)]
        cells[slot] = histogram.lay_out(columns, rules, draw.starts)


@kernel
def _sort_by_slot(
    entries: np.ndarray,
    leaves: np.ndarray,
    slot_of: np.ndarray,
    bounds: np.ndarray,
    ordered: np.ndarray,
) -> None:
    """A stable counting sort. `bounds` starts as zeros, and ends with each slot's first place."""
    for at in range(len(entries)):
        bounds[np.uint64(slot_of[np.uint64(leaves[at])] + 2)] += 1
    for slot in range(2, len(bounds)):
        bounds[slot] += bounds[slot - 1]
    for at in range(len(entries)):
        cursor = np.uint64(slot_of[np.uint64(leaves[at])] + 1)
        ordered[np.uint64(bounds[cursor])] = entries[at]
        bounds[cursor] += 1


@kernel
def _fill(
    table: np.ndarray,
    rules: Rules,
    reader: Any,
    entries: np.ndarray,
    bounds: np.ndarray,
    draw: Draw,
    amounts: np.ndarray,
    offsets: np.ndarray,
    cells: np.ndarray,
    totals: np.ndarray,
    spreads: np.ndarray,
) -> None:
    for slot in range(len(table)):
        own = entries[bounds[slot] : bounds[slot + 1]]
        if len(own):
            rows = rows_of_node(reader, own)
            histogram.weigh(rows, own, rules, amounts, spreads[slot])
            histogram.add_totals(own, amounts, totals[slot])
            columns = draw.drawn[: _draw_next(table[slot], rules, draw)]
            if histogram.lay_out(columns, rules, draw.starts):
                own_cells = cells[offsets[slot] : offsets[slot + 1]]
                histogram.fill(
                    rows.bins, own, amounts, totals[slot], columns, draw.starts, rules, own_cells
                )


@kernel
def _split(
    table: np.ndarray,
    rules: Rules,
    offsets: np.ndarray,
    cells: np.ndarray,
    totals: np.ndarray,
    spreads: np.ndarray,
    draw: Draw,
    search: Search,
    stumps: Tree,
    used: np.ndarray,
    still_open: np.ndarray,
) -> int:
    """Returns the number of rows written to `still_open`. Overwrites `totals`."""
    size = 0
    for slot in range(len(table)):
        sums, spread = totals[slot], spreads[slot]
        key, depth, tried = np.uint64(table[slot, _KEY]), table[slot, _DEPTH], table[slot, _TRIED]
        outputs = search.outputs[: splitting.begin(sums, rules, search)]
        if may_split(sums, outputs, depth, rules) and splitting.labels_differ(sums, spread, rules):
            start = offsets[slot]
            for column in draw.drawn[: _draw_next(table[slot], rules, draw)]:
                own = cells[start : start + rules.bin_counts[column]]
                filled = histogram.list_filled(own, search.order)
                if class_lists.needs_class_lists(column, filled, outputs, rules):
                    levels = search.order[:filled]
                    class_lists.list_from_cells(own, levels, outputs, search.class_lists)
                splitting.consider(column, own, filled, sums, spread, outputs, rules, search)
                start += len(own)
                tried += 1
            if search.best[GAIN] == 0 and tried < len(rules.bin_counts):
                _note(still_open[size], slot, key, depth, sums[COUNT], tried)
                size += 1
        if not splitting.worth_splitting(sums, rules, search):
            builder.write_leaf(stumps, used, slot, sums, outputs)
            continue
        left = builder.write_split(stumps, used, slot, sums, rules, search)
        for channel in range(rules.channels):
            sums[channel] -= search.best_left[channel]
        for side in range(2):
            child = sums if side else search.best_left
            builder.write_leaf(stumps, used, left + side, child, outputs)
            if may_split(child, outputs, depth + 1, rules):
                child_key = combine(key, np.int64(side))
                _note(
                    still_open[size], left + side, child_key, depth + 1, child[COUNT], np.int64(0)
                )
                size += 1
    return size


@helper
def _note(row: np.ndarray, node: int, key: np.uint64, depth: int, rows: int, tried: int) -> None:
    row[_NODE], row[_KEY], row[_DEPTH] = node, np.int64(key), depth
    row[_ROWS], row[_TRIED] = rows, tried
