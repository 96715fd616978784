"""The layout of a tree, and how a row walks down it.

A node is three int32s. For a split they are the column, the left child (the right one follows
it) and the rule. For a leaf they are LEAF, its first entry in `values`, and its entry count.

A rule below zero is categorical: `~rule` is where a bit set of the bins that go right starts in
`sets`. Any other is numeric: see `numeric_rules`.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from sparkml_ext._core.arrays import offsets_of, ranges
from sparkml_ext._core.jit import frozen, helper, kernel
from sparkml_ext._core.tree.binning import bin_of

COLUMN, CHILD, RULE = 0, 1, 2
FIRST_VALUE, VALUE_COUNT = CHILD, RULE
LEAF = -1


class Tree(NamedTuple):
    """The root is node 0. While training, one Tree may hold m subtrees, rooted at 0 to m - 1.

    With one output (regression, or the share of the last of two classes) a leaf has one value
    and `classes` is empty. With more, it has a value for each class that it holds.
    """

    nodes: np.ndarray  # (nodes, 3) int32
    weights: np.ndarray  # (nodes,) float32: of the bagged rows that reached the node
    gains: np.ndarray  # (nodes,) float32: a split's fall in weighted impurity; empty in a model
    sets: np.ndarray  # uint32
    values: np.ndarray  # float64
    classes: np.ndarray  # uint16, beside `values`

    @property
    def is_leaf(self) -> np.ndarray:
        return self.nodes[:, COLUMN] == LEAF

    def levels(self) -> list[np.ndarray]:
        """The nodes at each depth."""
        levels, is_leaf = [np.zeros(1, np.int64)], self.is_leaf
        while len(splits := levels[-1][~is_leaf[levels[-1]]]):
            levels.append((self.nodes[splits, CHILD, None] + np.arange(2)).ravel())
        return levels

    def leaves_of(self, bins: Any, columns: int, rows: np.ndarray) -> np.ndarray:
        leaves = np.zeros(len(rows), np.int32)
        self.locate(bins, columns, rows, leaves)
        return leaves

    def leaf_numbers(self) -> np.ndarray:
        """For each node, how many leaves lie to its left. MLlib numbers leaves this way."""
        is_leaf = self.is_leaf
        splits = [level[~is_leaf[level]] for level in self.levels()]
        left, leaves = self.nodes[:, CHILD], self.subtree_sums(np.ones(is_leaf.sum(), np.int64))
        numbers = np.zeros(len(leaves), np.int64)
        for level in splits:
            numbers[left[level]] = numbers[level]
            numbers[left[level] + 1] = numbers[level] + leaves[left[level]]
        return numbers

    def leaf_values(self, leaves: np.ndarray, outputs: int | None = None) -> sparse.csr_matrix:
        """(leaves, outputs)."""
        counts = self.nodes[leaves, VALUE_COUNT]
        at = ranges(self.nodes[leaves, FIRST_VALUE], counts)
        places = self.classes[at] if len(self.classes) else np.zeros(len(at), np.uint16)
        shape = outputs and (len(leaves), outputs)
        return sparse.csr_matrix((self.values[at], places, offsets_of(counts)), shape)

    def subtree_sums(self, of_leaves: np.ndarray) -> np.ndarray:
        """For each node, the sum over the leaves below it. The input has a row for each leaf."""
        sums = np.zeros((len(self.nodes), *of_leaves.shape[1:]))
        sums[self.is_leaf] = of_leaves
        self.accumulate_subtrees(sums)
        return sums.astype(of_leaves.dtype, copy=False)

    def accumulate_subtrees(self, sums: np.ndarray) -> None:
        """Add to each node's row of `sums`, contiguous float64, the rows of its descendants."""
        _add_children(frozen(self.nodes), sums.reshape(len(sums), -1))

    def average_subtrees(self, of_leaves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each node's weight, and its weighted mean of `of_leaves`, (leaves, columns)."""
        weights = self.weights[self.is_leaf, None].astype(np.float64)
        sums = self.subtree_sums(np.hstack([of_leaves * weights, weights]))
        return sums[:, -1], sums[:, :-1] / sums[:, -1:]

    def node_values(self, outputs: int) -> np.ndarray:
        """(nodes, outputs): what each node would give if it were a leaf."""
        leaves = np.flatnonzero(self.is_leaf)
        values = self.leaf_values(leaves, outputs).toarray()
        means = self.average_subtrees(values)[1]
        means[leaves] = values
        return means

    def bins_going_right(self, node: int, bin_count: int) -> np.ndarray:
        """Of a categorical split, a flag for each bin."""
        words = self.sets[~self.nodes[node, RULE] :][: set_words(bin_count)].astype("<u4")
        return np.unpackbits(words.view(np.uint8), count=bin_count, bitorder="little").view(bool)

    def locate(self, bins: Any, columns: int, rows: np.ndarray, at: np.ndarray) -> None:
        """`bins` is from `layouts.for_walking`."""
        descend(frozen(self.nodes), frozen(self.sets), bins, columns, rows, at)


@kernel
def _add_children(nodes: np.ndarray, sums: np.ndarray) -> None:
    """`sums` is (nodes, columns). A child follows its parent, so one backward pass suffices."""
    for node in range(len(nodes) - 1, -1, -1):
        if nodes[node, COLUMN] != LEAF:
            left = nodes[node, CHILD]
            for column in range(sums.shape[1]):
                sums[node, column] += sums[left, column] + sums[left + 1, column]


def set_words(bin_counts: Any) -> Any:
    """The length of a bit set."""
    return (bin_counts + 31) >> 5


def numeric_rules(last_left_bin: Any, missing_right: bool) -> Any:
    """Sending bin 0 right is done by subtracting 1, which wraps it around to the top."""
    return (last_left_bin - missing_right) << 1 | missing_right


numeric_rule = helper(numeric_rules)


def read_numeric_rule(rule: Any) -> tuple[Any, Any]:
    return (rule >> 1) + (rule & 1), rule & 1 == 1


@helper
def goes_right(found: int, rule: int, sets: np.ndarray) -> np.int64:
    if len(sets) and rule < 0:  # the first test lets the compiler drop this from a whole loop
        return np.int64(sets[np.uint64(~rule + (found >> 5))]) >> (found & 31) & 1
    return np.int64((found - (rule & 1)) & 0xFFFF > rule >> 1)


_LANES = 8


@helper
def _step(
    nodes: np.ndarray, sets: np.ndarray, bins: Any, columns: int, row: int, node: np.uint32
) -> np.uint32:
    column = np.int64(nodes[node, COLUMN])
    if column == LEAF:
        return node
    right = goes_right(bin_of(bins, row, column, columns), np.int64(nodes[node, RULE]), sets)
    return np.uint32(nodes[node, CHILD] + right)


@kernel
def descend(
    nodes: np.ndarray,
    sets: np.ndarray,
    bins: Any,
    columns: int,
    rows: np.ndarray,
    at: np.ndarray,
) -> None:
    """Move `at[i]`, a node that `rows[i]` has reached, down to that row's leaf.

    Several rows go in step, so that the processor overlaps their waits for memory.
    """
    in_lanes = len(rows) - len(rows) % _LANES
    for first in range(0, in_lanes, _LANES):
        own, reached, moved = rows[first:], at[first:], True
        while moved:
            moved = False
            for lane in range(_LANES):
                node = np.uint32(reached[lane])
                reached[lane] = child = _step(nodes, sets, bins, columns, own[lane], node)
                moved |= child != node
    for i in range(in_lanes, len(rows)):
        while nodes[at[i], COLUMN] != LEAF:
            at[i] = _step(nodes, sets, bins, columns, rows[i], np.uint32(at[i]))
