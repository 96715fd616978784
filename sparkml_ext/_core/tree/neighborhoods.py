"""Quantiles of the label, from the out-of-bag errors of the training rows near a row.

In each tree, a leaf's neighbourhood is its lowest ancestor that holds enough sampled rows from
outside the tree's bag. A neighbour predicts the row's own prediction plus its error; one whose
label is a point mass, such as the zeros of an amount, predicts that label.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sparkml_ext._core.arrays import offsets_of
from sparkml_ext._core.jit import frozen, kernel
from sparkml_ext._core.tree.nodes import CHILD, FIRST_VALUE, Tree
from sparkml_ext._core.tree.out_of_bag import OutOfBagSample
from sparkml_ext._core.tree.recipe import Recipe

SAMPLE_SIZE = 2**15
_MIN_TREE_NEIGHBORS, _MIN_FOREST_NEIGHBORS = 16, 400
_DRAWS = 512  # neighbours for each row scored
_POINT_MASS_SHARE = 0.02
_GOLDEN_RATIO = 0.6180339887


class Neighborhoods(NamedTuple):
    errors: np.ndarray  # (sampled rows,) label minus prediction, or the label of a point mass
    is_point_mass: np.ndarray
    weights: np.ndarray
    members: np.ndarray  # uint16: each tree's out-of-bag rows, from its left leaf to its right
    bounds: np.ndarray  # uint32, (forest's values, 2): each leaf's neighbourhood in `members`
    label_range: np.ndarray

    @classmethod
    def from_sample(
        cls,
        trees: Sequence[Tree],
        sample: OutOfBagSample,
        recipe: Recipe,
        label_range: tuple[float, float],
    ) -> "Neighborhoods | None":
        """Return None if every tree drew every row."""
        located = list(sample.locate_rows(trees, recipe))
        error_sums, tree_counts = np.zeros((2, len(sample.labels)))
        for tree, (rows, leaves) in zip(trees, located, strict=True):
            error_sums[rows] += sample.labels[rows] - tree.values[tree.nodes[leaves, FIRST_VALUE]]
            tree_counts[rows] += 1
        if not tree_counts.any():
            return None
        errors = error_sums / np.maximum(tree_counts, 1)
        min_size = max(_MIN_TREE_NEIGHBORS, _MIN_FOREST_NEIGHBORS // len(trees))
        members, bounds = [], []
        for tree, (rows, leaves) in zip(trees, located, strict=True):
            if not len(rows):  # on a few rows, a tree may have drawn them all
                rows = np.flatnonzero(tree_counts)
                leaves = np.full(len(rows), np.flatnonzero(tree.is_leaf)[0])
            members.append(rows[np.lexsort((errors[rows], tree.leaf_numbers()[leaves]))])
            bounds.append(_find_bounds(tree, leaves, min_size))
        starts = offsets_of(list(map(len, members))).repeat([*map(len, bounds), 0])
        _, inverse = np.unique(sample.labels, return_inverse=True)
        is_repeated = np.bincount(inverse, sample.groups.copies) > 1
        shares = np.bincount(inverse, sample.weights) / sample.weights.sum()
        is_point_mass = (is_repeated & (shares >= _POINT_MASS_SHARE))[inverse]
        return cls(
            np.where(is_point_mass, sample.labels, errors),
            is_point_mass,
            sample.weights,
            np.concatenate(members).astype(np.uint16),
            (np.concatenate(bounds) + starts[:, None]).astype(np.uint32),
            np.array(label_range),
        )

    def accumulate_weights(self) -> np.ndarray:
        """Return the total weight before each of `members`, then that of all."""
        return frozen(np.append(0, self.weights[self.members].cumsum()))

    def predict_quantiles(
        self,
        predictions: np.ndarray,
        value_indices: np.ndarray,
        cumulative_weights: np.ndarray,
        quantiles: Sequence[float],
    ) -> np.ndarray:
        """`value_indices` is (rows, trees): each leaf's index among the forest's values."""
        row_count, tree_count = value_indices.shape
        drawn = np.empty((row_count, tree_count, count_draws(tree_count) // tree_count), np.int64)
        _draw_members(self.bounds[value_indices], cumulative_weights, drawn)
        rows = self.members[drawn.reshape(len(drawn), -1)]
        labels = self.errors[rows] + predictions[:, None] * ~self.is_point_mass[rows]
        labels.sort(axis=1)
        ranks = (np.asarray(quantiles) * labels.shape[1]).astype(np.int64)
        return np.asarray(np.clip(labels[:, ranks], *self.label_range))

    def is_valid(self, value_count: int) -> bool:
        """Return whether stored arrays fit together. The kernel checks no bounds."""
        return bool(
            self.errors.shape == self.is_point_mass.shape == self.weights.shape
            and self.bounds.shape == (value_count, 2)
            and (self.members < len(self.errors)).all()
            and (self.bounds[:, 0] < self.bounds[:, 1]).all()
            and (self.bounds <= len(self.members)).all()
        )


def count_draws(tree_count: int) -> int:
    """Return how many neighbours a scored row draws: the same number from each tree."""
    return tree_count * math.ceil(_DRAWS / tree_count)


def _find_bounds(tree: Tree, leaves: np.ndarray, min_size: int) -> np.ndarray:
    """Return (values, 2): the neighbourhoods among rows in `leaves`, sorted from left to right."""
    is_leaf, left = tree.is_leaf, tree.nodes[:, CHILD]
    sizes = tree.subtree_sums(np.bincount(leaves, minlength=len(is_leaf))[is_leaf])
    starts, owners = np.zeros((2, len(sizes)), np.int64)
    for level in tree.levels():
        splits = level[~is_leaf[level]]
        starts[left[splits]] = starts[splits]
        starts[left[splits] + 1] = starts[splits] + sizes[left[splits]]
        for children in (left[splits], left[splits] + 1):
            owners[children] = np.where(sizes[children] >= min_size, children, owners[splits])
    owners = owners[is_leaf]
    return np.column_stack([starts[owners], starts[owners] + sizes[owners]])


@kernel
def _draw_members(bounds: np.ndarray, cumulative_weights: np.ndarray, drawn: np.ndarray) -> None:
    """Sample each neighbourhood at even steps of weight.

    bounds : uint32, (rows, trees, 2)
    drawn : int64, (rows, trees, draws); receives indices into `members`
    """
    draw_count = drawn.shape[2]
    for row in range(len(bounds)):
        for tree in range(bounds.shape[1]):
            low, stop = np.int64(bounds[row, tree, 0]), np.int64(bounds[row, tree, 1])
            first = cumulative_weights[low]
            step = (cumulative_weights[stop] - first) / draw_count
            phase = (0.5 + tree * _GOLDEN_RATIO) % 1.0
            for draw in range(draw_count):
                target, high = first + (draw + phase) * step, stop - 1
                while low < high:
                    middle = (low + high + 1) >> 1
                    is_below = cumulative_weights[middle] <= target
                    low, high = (middle, high) if is_below else (low, middle - 1)
                drawn[row, tree, draw] = low
