"""A forest laid out for scoring, where a step down is three loads and no branch.

Each node is one word: its column, where its bit set starts in `sets`, and its left child. A bin
whose bit is set goes right. Numeric splits share a set for each rule, and a leaf has the empty set
and is its own child, so a row that has arrived may go on stepping.
"""

from typing import NamedTuple

import numpy as np

from sparkml_ext._core.features.matrix import Matrix
from sparkml_ext._core.jit import frozen, helper, kernel
from sparkml_ext._core.tree.binning import Binning
from sparkml_ext._core.tree.nodes import COLUMN, FIRST_VALUE, VALUE_COUNT, Tree, read_numeric_rule

NODES, SETS, VALUES = range(3)  # the columns of a forest's `starts`
_NUMERIC_BINS = 256
_NUMERIC_RULES = 2 * _NUMERIC_BINS
_EMPTY_WORDS = 2**16 // 32
_FIELD = 2**24
_FEW_ROWS = 16
_BLOCK_CELLS = 2**19


class _Layout(NamedTuple):
    leaves: Tree
    words: np.ndarray  # (nodes,) uint64
    sets: np.ndarray  # uint32
    starts: np.ndarray
    sure_steps: np.ndarray  # (trees,) how deep most rows go


class Routes(NamedTuple):
    binning: Binning  # of the columns that some tree splits on
    layout: _Layout

    @classmethod
    def of(
        cls, trees: list[Tree], joined: Tree, starts: np.ndarray, binning: Binning
    ) -> "Routes | None":
        """None if the forest does not fit the words' fields."""
        is_used = np.zeros(binning.columns + 1, bool)  # the last place is that of LEAF
        is_used[joined.nodes[:, COLUMN]] = True
        binning, place = binning.only(np.flatnonzero(is_used[:-1])), np.cumsum(is_used) - 1
        numeric = _numeric_sets()
        sets = np.concatenate([np.zeros(_EMPTY_WORDS, np.uint32), numeric, joined.sets])
        if (
            not 0 < binning.columns <= 2**16
            or max(len(sets), np.diff(starts[:, NODES]).max()) > _FIELD
            or (binning.bin_counts[~binning.categorical] > _NUMERIC_BINS).any()
        ):
            return None
        words = np.empty(len(joined.nodes), np.int64)
        for tree, (first, first_set, _) in zip(trees, starts, strict=False):
            column, left, rule = tree.nodes.astype(np.int64).T
            of_set = _EMPTY_WORDS + len(numeric) + first_set + ~rule
            of_number = _EMPTY_WORDS + rule.clip(max=_NUMERIC_RULES - 1) * (_NUMERIC_BINS // 32)
            splits = place[column] << 48 | np.where(rule < 0, of_set, of_number) << 24 | left
            words[first : first + len(left)] = np.where(tree.is_leaf, np.arange(len(left)), splits)
        steps = np.array([_usual_depth(tree) for tree in trees], np.int64)
        arrays = map(frozen, (words.view(np.uint64), sets, starts, steps))
        return cls(binning, _Layout(Tree(*map(frozen, joined)), *arrays))

    def add_leaves(self, features: Matrix, sums: np.ndarray) -> None:
        """Add the values of each row's leaves to `sums`."""
        layout, step = self.layout, min(max(_BLOCK_CELLS // self.binning.columns, 256), 2**15)
        for rows, bins in self.binning.whole_bins(features, step):
            if len(bins) < _FEW_ROWS:
                _by_row(
                    layout, bins.ravel(), np.empty(len(layout.starts) - 1, np.uint32), sums[rows]
                )
            else:
                _by_tree(layout, bins.ravel(), *np.empty((2, len(bins)), np.uint32), sums[rows])


def _numeric_sets() -> np.ndarray:
    """For each numeric rule, the bins that go right."""
    last_left, missing_right = read_numeric_rule(np.arange(_NUMERIC_RULES))
    right = np.arange(_NUMERIC_BINS) > last_left[:, None]
    right[:, 0] = missing_right
    return np.packbits(right, bitorder="little").view("<u4")


def _usual_depth(tree: Tree) -> int:
    """That which two thirds of the training rows reached."""
    reached = [tree.weights[level].sum() for level in tree.levels()]
    return int(np.count_nonzero(np.array(reached[1:]) >= reached[0] * 2 / 3))


@helper
def _step(word: np.uint64, sets: np.ndarray, bins: np.ndarray, row_start: np.uint64) -> np.uint32:
    found, mask = np.uint64(bins[row_start + (word >> np.uint64(48))]), np.uint64(_FIELD - 1)
    bits = sets[(word >> np.uint64(24) & mask) + (found >> np.uint64(5))]
    return np.uint32((word & mask) + (np.uint64(bits) >> (found & np.uint64(31)) & np.uint64(1)))


@kernel
def _by_tree(
    layout: _Layout, bins: np.ndarray, at: np.ndarray, moving: np.ndarray, sums: np.ndarray
) -> None:
    """One tree at a time, so it stays in cache. All rows step, then only those still moving."""
    sets, rows, width = layout.sets, len(sums), np.uint64(len(bins) // len(sums))
    for tree in range(len(layout.sure_steps)):
        words = layout.words[layout.starts[tree, NODES] :]
        for row in range(rows):
            at[row], moving[row] = 0, row
        for _ in range(layout.sure_steps[tree]):
            for row in range(rows):
                at[row] = _step(words[at[row]], sets, bins, np.uint64(row) * width)
        count = np.uint64(rows)
        while count:
            kept = np.uint64(0)
            for place in range(count):
                own = moving[place]
                node = at[own]
                at[own] = child = _step(words[node], sets, bins, np.uint64(own) * width)
                moving[kept] = own
                kept += np.uint64(child != node)
            count = kept
        _add_values(layout, tree, at, sums)


@kernel
def _by_row(layout: _Layout, bins: np.ndarray, at: np.ndarray, sums: np.ndarray) -> None:
    """All trees step in turn, so that their waits for memory overlap."""
    for row in range(len(sums)):
        row_start, moved = np.uint64(row * (len(bins) // len(sums))), True
        for tree in range(len(at)):
            at[tree] = 0
        while moved:
            moved = False
            for tree in range(len(at)):
                node = at[tree]
                word = layout.words[np.uint64(layout.starts[tree, NODES] + node)]
                at[tree] = child = _step(word, layout.sets, bins, row_start)
                moved |= child != node
        for tree in range(len(at)):
            _add_values(layout, tree, at[tree:], sums[row : row + 1])


@helper
def _add_values(layout: _Layout, tree: int, leaves: np.ndarray, sums: np.ndarray) -> None:
    nodes, first = layout.leaves.nodes[layout.starts[tree, NODES] :], layout.starts[tree, VALUES]
    values, classes = layout.leaves.values[first:], layout.leaves.classes[first:]
    for row in range(len(sums)):
        start = np.uint32(nodes[leaves[row], FIRST_VALUE])
        if len(classes) == 0:
            sums[row, 0] += values[start]
        else:
            for entry in range(start, start + nodes[leaves[row], VALUE_COUNT]):
                sums[row, classes[entry]] += values[entry]
