"""Exact Shapley values of a tree, where an absent feature follows the training rows' shares.

If each feature is present with chance t, a leaf is reached with a chance that is a product of one
factor `share * (1 - t) + passes * t` for each feature on its path: `share` is that of the training
weight which the feature's splits let through, and `passes` is 1 if they let the row through. A
Shapley value is the integral over t of the derivative by that feature's chance. The integrand is a
polynomial, so a few Gauss-Legendre points give it exactly, in one walk of the tree for many rows.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sparkml_ext._core.jit import frozen, helper, kernel
from sparkml_ext._core.tree.binning import bin_of
from sparkml_ext._core.tree.nodes import CHILD, COLUMN, LEAF, RULE, Tree, goes_right

_MOST_LANES = 128
_MOST_CELLS = 2**21  # of `reach`, which bounds the lanes of a very deep tree
_NODE, _CHILDREN_DONE, _EARLIER = range(3)


class _Path(NamedTuple):
    """For each depth: the node, and the edge that leads to it. Rows lie along the last axis."""

    steps: np.ndarray  # (depths, 3); _EARLIER is the depth of the last edge on the same column
    covers: np.ndarray  # (depths,) the node's share of the root's weight
    shares: np.ndarray  # (depths,) of the edge's column, down to here
    passes: np.ndarray  # (depths, lanes) of the edge's column, down to here
    reach: np.ndarray  # (depths, points, lanes) the product of the factors
    below: np.ndarray  # (depths, points, lanes) the sum of reach * value over the leaves below
    latest: np.ndarray  # (columns,) the depth of each column's last edge, or 0
    values: np.ndarray  # (lanes,) of one leaf


def summed_shapley_values(
    trees: Sequence[Tree], depths: Sequence[int], bins: np.ndarray, columns: int, ranks: np.ndarray
) -> np.ndarray:
    """(rows, columns + 1), the base value last. Of many classes, `ranks` picks each row's."""
    levels, counts = max(depths) + 1, [max(1, math.ceil(min(d, columns) / 2)) for d in depths]
    lanes = int(np.clip(_MOST_CELLS // (levels * max(counts)), 1, min(_MOST_LANES, len(bins))))
    blocks = -(-len(bins) // lanes)
    padded = np.arange(blocks * lanes).clip(max=len(bins) - 1)
    rows = frozen(bins[padded]), frozen(ranks[padded], np.int64)
    sums = np.zeros((blocks, columns + 1, lanes))
    paths = {count: _new_path(levels, count, lanes, columns) for count in set(counts)}
    rules = {count: np.polynomial.legendre.leggauss(count) for count in paths}
    for tree, count in zip(trees, counts, strict=True):
        points, weights = rules[count]
        _add_tree(
            Tree(*map(frozen, tree)), *rows, (points + 1) / 2, weights / 2, paths[count], sums
        )
    return sums.transpose(0, 2, 1).reshape(-1, columns + 1)[: len(bins)]


def _new_path(levels: int, points: int, lanes: int, columns: int) -> _Path:
    return _Path(
        np.zeros((levels, 3), np.int64),
        np.ones(levels),
        np.ones(levels),
        np.ones((levels, lanes)),
        np.ones((levels, points, lanes)),
        np.zeros((levels, points, lanes)),
        np.zeros(columns, np.int64),
        np.zeros(lanes),
    )


@kernel
def _add_tree(
    tree: Tree,
    bins: np.ndarray,
    ranks: np.ndarray,
    points: np.ndarray,
    weights: np.ndarray,
    path: _Path,
    sums: np.ndarray,
) -> None:
    """`sums` is (blocks, columns + 1, lanes)."""
    columns, lanes = len(path.latest), len(path.values)
    for block in range(len(sums)):
        depth, first = np.int64(0), block * lanes
        path.steps[0, _CHILDREN_DONE] = 0
        while depth >= 0:
            node = path.steps[depth, _NODE]
            if tree.nodes[node, COLUMN] == LEAF:
                _take_leaf(tree, node, ranks[first:], depth, path, sums[block, columns])
            elif path.steps[depth, _CHILDREN_DONE] < 2:
                _go_down(tree, node, bins[first:], points, depth, path)
                depth += 1
                continue
            if depth:
                column = tree.nodes[path.steps[depth - 1, _NODE], COLUMN]
                _go_up(points, weights, depth, path, sums[block, column])
                path.latest[column] = path.steps[depth, _EARLIER]
            depth -= 1


@helper
def _take_leaf(
    tree: Tree, node: int, ranks: np.ndarray, depth: int, path: _Path, base: np.ndarray
) -> None:
    values, first, cover = path.values, tree.nodes[node, CHILD], path.covers[depth]
    only = 0.0 if len(tree.classes) else tree.values[first]
    for lane in range(len(values)):
        values[lane] = only
    for entry in range(first, first + tree.nodes[node, RULE] * (len(tree.classes) > 0)):
        rank, value = tree.classes[entry], tree.values[entry]
        for lane in range(len(values)):
            values[lane] += value * (ranks[lane] == rank)
    for lane in range(len(values)):
        base[lane] += cover * values[lane]
    for point in range(path.reach.shape[1]):
        below, reach = path.below[depth, point], path.reach[depth, point]
        for lane in range(len(values)):
            below[lane] = reach[lane] * values[lane]


@helper
def _go_down(
    tree: Tree, node: int, bins: np.ndarray, points: np.ndarray, depth: int, path: _Path
) -> None:
    """Enter the node's next child. The column's new factor replaces its earlier one."""
    column, rule = np.int64(tree.nodes[node, COLUMN]), np.int64(tree.nodes[node, RULE])
    left, side, to = tree.nodes[node, CHILD], path.steps[depth, _CHILDREN_DONE], depth + 1
    both = np.float64(tree.weights[left]) + np.float64(tree.weights[left + 1])
    share, earlier = tree.weights[left + side] / both, path.latest[column]
    path.steps[depth, _CHILDREN_DONE] += 1
    path.steps[to, _NODE], path.steps[to, _CHILDREN_DONE] = left + side, 0
    path.steps[to, _EARLIER], path.latest[column] = earlier, to
    path.covers[to], path.shares[to] = path.covers[depth] * share, path.shares[earlier] * share

    passes, passed = path.passes[to], path.passes[earlier]
    for lane in range(len(passes)):
        right = goes_right(bin_of(bins, lane, column, len(path.latest)), rule, tree.sets)
        passes[lane] = passed[lane] * (right == side)
    for point in range(len(points)):
        present = points[point]
        old, new = path.shares[earlier] * (1 - present), path.shares[to] * (1 - present)
        if_passed, if_passes = new / (old + present) - share, present / (old + present)
        reach, above = path.reach[to, point], path.reach[depth, point]
        for lane in range(len(passes)):
            reach[lane] = above[lane] * (
                share + if_passed * passed[lane] + if_passes * passes[lane]
            )


@helper
def _go_up(
    points: np.ndarray, weights: np.ndarray, depth: int, path: _Path, credit: np.ndarray
) -> None:
    """Credit the edge's column with the leaves below, less what its earlier edge will claim."""
    earlier = path.steps[depth, _EARLIER]
    passes, passed = path.passes[depth], path.passes[earlier]
    old, new = path.shares[earlier], path.shares[depth]
    first_child = path.steps[depth - 1, _CHILDREN_DONE] == 1
    for point in range(len(points)):
        present, absent = points[point], 1 - points[point]
        if_passed = -weights[point] / (absent * (old * absent + present))
        if_passes = weights[point] / (absent * (new * absent + present))
        below, above = path.below[depth, point], path.below[depth - 1, point]
        for lane in range(len(passes)):
            credit[lane] += below[lane] * (if_passed * passed[lane] + if_passes * passes[lane])
        for lane in range(len(passes)):
            above[lane] = below[lane] if first_child else above[lane] + below[lane]
