"""Growing whole subtrees, depth first, from rows that one process holds."""

from typing import Any, NamedTuple

import numpy as np

from sparkml_ext._core.hashing import combine
from sparkml_ext._core.jit import frozen, helper, kernel
from sparkml_ext._core.tree import builder, class_lists, histogram, layouts, splitting
from sparkml_ext._core.tree.bagging import row_of
from sparkml_ext._core.tree.binning import bin_of
from sparkml_ext._core.tree.dense import columns_to_try, dense_column, rows_of_node
from sparkml_ext._core.tree.drawing import Draw, next_stop
from sparkml_ext._core.tree.nodes import COLUMN, RULE, Tree, goes_right
from sparkml_ext._core.tree.rows import Rows
from sparkml_ext._core.tree.rules import COUNT, FIRST_OUTPUT, WEIGHT, Rules, may_split
from sparkml_ext._core.tree.splitting import GAIN, Search

# Columns are searched this many at a time, which keeps the histogram in the processor's cache.
_COLUMNS_AT_ONCE = 32
# The smaller child is grown first, so the stack is never deeper than log2 of the rows.
_STACK_DEPTH = 40
_NODE, _START, _STOP, _DEPTH, _KEY, _OUTPUT_COUNT = range(6)


class Workspace(NamedTuple):
    amounts: np.ndarray  # (entries, 2), see `histogram.weigh`
    spare: np.ndarray  # (entries,)
    histogram: np.ndarray  # all zero between nodes
    marks: np.ndarray
    draw: Draw
    spread: np.ndarray
    outputs: np.ndarray  # (stack depth, channels): each stacked node's non-zero output channels

    @classmethod
    def allocate(cls, entries: int, rules: Rules) -> "Workspace":
        cells = np.sort(rules.bin_counts)[-_COLUMNS_AT_ONCE:].sum()
        return cls(
            np.empty((entries, 2), np.int64),
            np.empty(entries, np.int64),
            np.zeros((cells, rules.channels), np.int64),
            np.zeros(2**16 // 64, np.int64),
            Draw.allocate(len(rules.bin_counts)),
            np.empty(4),
            np.empty((_STACK_DEPTH, rules.channels), np.int64),
        )


class Grower:
    """Grows trees on one set of rows, reusing its buffers."""

    def __init__(self, rows: Rows, rules: Rules, whole_trees: bool = False) -> None:
        self.rules = rules.frozen()
        self._reader = layouts.for_growing(rows, rules.zeros, may_copy=whole_trees)
        self._workspace = Workspace.allocate(rows.bins.shape[0], rules)
        self._search = Search.allocate(rules)
        self._words = 2**16

    def grow(
        self, entries: np.ndarray, bounds: np.ndarray, keys: np.ndarray, depths: np.ndarray
    ) -> Tree:
        """A subtree for each key. Root i owns and overwrites `entries[bounds[i]:bounds[i + 1]]`."""
        roots = (frozen(bounds, np.int64), frozen(keys, np.uint64), frozen(depths, np.int64))
        stack = np.empty((_STACK_DEPTH, 6), np.int64)
        while True:
            totals = np.zeros((_STACK_DEPTH, self.rules.channels), np.int64)
            leaves = len(entries) + len(keys)  # a root with no rows is a leaf too
            tree, used = builder.allocate(len(keys), 2 * leaves, self._words, leaves)
            buffers = (self._workspace, self._search, stack, totals, tree, used)
            own = entries.copy() if self.rules.categorical.any() else entries  # for a second try
            if _grow(self._reader, own, *roots, self.rules, *buffers):
                return builder.trimmed(tree, used, self.rules)
            self._words *= 4


@kernel
def _grow(
    reader: Any,
    entries: np.ndarray,
    bounds: np.ndarray,
    keys: np.ndarray,
    depths: np.ndarray,
    rules: Rules,
    work: Workspace,
    search: Search,
    stack: np.ndarray,
    totals: np.ndarray,
    tree: Tree,
    used: np.ndarray,
) -> bool:
    """Returns False if `tree.sets` proved too small. `totals[i]` belongs to `stack[i]`.

    Above the top frame the outputs in `totals` are zero, so a node costs only its own classes.
    """
    for root in range(len(keys)):
        _push(stack[0], root, bounds[root], bounds[root + 1], depths[root], keys[root])
        totals[0, COUNT] = totals[0, WEIGHT] = 0
        own = entries[bounds[root] : bounds[root + 1]]
        histogram.weigh(rows_of_node(reader, own), own, rules, work.amounts, work.spread)
        histogram.add_totals(own, work.amounts, totals[0])
        outputs = search.outputs[: splitting.begin(totals[0], rules, search)]
        stack[0, _OUTPUT_COUNT] = _list_outputs(totals[0], outputs, rules, work.outputs[0])

        top = 0
        while top >= 0:
            node, start, stop = stack[top, _NODE], stack[top, _START], stack[top, _STOP]
            depth, key = stack[top, _DEPTH], np.uint64(stack[top, _KEY])
            own, sums = entries[start:stop], totals[top]
            outputs = work.outputs[top, : stack[top, _OUTPUT_COUNT]]
            splits = may_split(sums, outputs, depth, rules)
            if splits:
                rows = rows_of_node(reader, own)
                splits = _search(rows, own, key, sums, outputs, rules, work, search)
            if not splits:
                builder.write_leaf(tree, used, node, sums, outputs)
                for channel in outputs:
                    sums[channel] = 0
                top -= 1
                continue
            if used[builder.SETS] + len(search.best_set) > len(tree.sets):
                return False
            left = builder.write_split(tree, used, node, sums, rules, search)
            middle = start  # children at the depth limit need their totals but not their rows
            if depth + 1 < rules.max_depth:
                middle += _partition(rows.bins, own, tree.nodes[node], tree.sets, rules, work.spare)

            left_first = 2 * (middle - start) < stop - start
            on_left, on_right = top + left_first, top + 1 - left_first
            _divide_totals(sums, outputs, search.best_left, totals[on_left], totals[on_right])
            for frame in range(top + 1, top - 1, -1):  # the parent's list is overwritten last
                listed = work.outputs[frame]
                stack[frame, _OUTPUT_COUNT] = _list_outputs(totals[frame], outputs, rules, listed)
            _push(stack[on_left], left, start, middle, depth + 1, combine(key, np.int64(0)))
            _push(stack[on_right], left + 1, middle, stop, depth + 1, combine(key, np.int64(1)))
            top += 1
    return True


@helper
def _push(frame: np.ndarray, node: int, start: int, stop: int, depth: int, key: np.uint64) -> None:
    frame[_NODE], frame[_START], frame[_STOP] = node, start, stop
    frame[_DEPTH], frame[_KEY] = depth, np.int64(key)


@helper
def _divide_totals(
    parent: np.ndarray, outputs: np.ndarray, split: np.ndarray, left: np.ndarray, right: np.ndarray
) -> None:
    """Write `split` to `left` and the rest to `right`. One of them shares `parent`'s memory."""
    for channel in range(FIRST_OUTPUT):
        left[channel], right[channel] = split[channel], parent[channel] - split[channel]
    for channel in outputs:
        left[channel], right[channel] = split[channel], parent[channel] - split[channel]


@helper
def _list_outputs(
    totals: np.ndarray, candidates: np.ndarray, rules: Rules, outputs: np.ndarray
) -> int:
    """Copy to `outputs` the `candidates` that occur in a node, and return their number."""
    size = 0
    for channel in candidates:
        outputs[size] = channel
        size += rules.regression or totals[channel] > 0
    return size


@helper
def _search(
    rows: Rows,
    entries: np.ndarray,
    key: np.uint64,
    totals: np.ndarray,
    outputs: np.ndarray,
    rules: Rules,
    work: Workspace,
    search: Search,
) -> bool:
    """Leave the node's best split in `search`, and tell whether to make it."""
    bins, spread, starts = rows.bins, work.spread, work.draw.starts
    if not histogram.counts_suffice(len(entries), rules):
        spread[histogram.WEIGHT_SQUARES] = spread[histogram.LABEL_SQUARES] = 0.0
        spread[histogram.LOWEST], spread[histogram.HIGHEST] = np.inf, -np.inf
        histogram.weigh(rows, entries, rules, work.amounts, spread)
        if not splitting.labels_differ(totals, spread, rules):
            return False
    search.best[GAIN] = 0.0

    tried, available = np.int64(0), len(rules.bin_counts)
    while tried < available and search.best[GAIN] == 0:
        stop = next_stop(tried, rules.columns_per_node, available)
        drawn = work.draw.drawn[: columns_to_try(bins, entries, key, tried, stop, work.draw)]
        for first in range(0, len(drawn), _COLUMNS_AT_ONCE):
            columns = drawn[first : first + _COLUMNS_AT_ONCE]
            cells = work.histogram[: histogram.lay_out(columns, rules, starts)]
            histogram.fill(bins, entries, work.amounts, totals, columns, starts, rules, cells)
            for k in range(len(columns)):
                column = columns[k]
                own = cells[starts[k] : starts[k] + rules.bin_counts[column]]
                if 3 * len(entries) < len(own):
                    size = histogram.list_touched(
                        bins, entries, column, rules, work.marks, search.order
                    )
                else:
                    size = histogram.list_filled(own, search.order)
                filled, lists = search.order[:size], search.class_lists
                is_listed = class_lists.needs_class_lists(column, size, outputs, rules)
                if is_listed and 2 * len(entries) < size * len(outputs):
                    class_lists.list_from_entries(bins, entries, column, filled, rules, lists)
                elif is_listed:
                    class_lists.list_from_cells(own, filled, outputs, lists)
                splitting.consider(column, own, size, totals, spread, outputs, rules, search)
                if is_listed:
                    _clear_listed(own, filled, lists)
                else:
                    _clear(own, filled, outputs)
        tried = stop
    return splitting.worth_splitting(totals, rules, search)


@helper
def _clear(cells: np.ndarray, filled: np.ndarray, outputs: np.ndarray) -> None:
    for at in range(len(filled)):
        cell = np.uint64(filled[at])
        cells[cell, COUNT] = cells[cell, WEIGHT] = 0
    for k in range(len(outputs)):
        channel = np.uint64(outputs[k])
        for at in range(len(filled)):
            cells[np.uint64(filled[at]), channel] = 0


@helper
def _clear_listed(cells: np.ndarray, filled: np.ndarray, lists: class_lists.ClassLists) -> None:
    for level in filled:
        cells[level, COUNT] = cells[level, WEIGHT] = 0
        for channel in lists.channels[lists.starts[level] : lists.stops[level]]:
            cells[level, channel] = 0


@helper
def _partition(
    stored: Any,
    entries: np.ndarray,
    split: np.ndarray,
    sets: np.ndarray,
    rules: Rules,
    spare: np.ndarray,
) -> int:
    """Move the entries that go left to the front, in order, and return how many they are."""
    bins, column = dense_column(stored, entries, np.int64(split[COLUMN]))
    rule, lefts, rights = np.int64(split[RULE]), 0, 0
    for at in range(len(entries)):
        entry = entries[at]
        right = goes_right(bin_of(bins, row_of(entry), column, len(rules.bin_counts)), rule, sets)
        entries[np.uint64(lefts)] = spare[np.uint64(rights)] = entry  # both, to spare a branch
        lefts += 1 - right
        rights += right
    for at in range(rights):
        entries[np.uint64(lefts + at)] = spare[at]
    return lefts
