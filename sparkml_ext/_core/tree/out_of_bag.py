"""A bounded sample of the training rows, with the trees that did not draw each."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sparkml_ext._core.hashing import combine_arrays
from sparkml_ext._core.tree.layouts import for_walking
from sparkml_ext._core.tree.nodes import Tree
from sparkml_ext._core.tree.recipe import Recipe
from sparkml_ext._core.tree.rows import RowGroups

_SAMPLING_SALT = 0x5A17


def compute_sampling_rates(group_counts: np.ndarray, sample_size: int) -> np.ndarray:
    """Return each class's rate. Half of the sample is spread evenly, for rare classes."""
    if group_counts.sum() <= sample_size:
        return np.ones(len(group_counts))
    even_rates = 1 / len(group_counts) / np.maximum(group_counts, 1)
    return np.asarray(np.minimum(sample_size / 2 * (1 / group_counts.sum() + even_rates), 1))


def sample_groups(rates: np.ndarray, groups: RowGroups) -> RowGroups:
    """Return the groups whose key hashes below their class's rate."""
    uniforms = combine_arrays(groups.keys, _SAMPLING_SALT) >> np.uint64(11)
    return groups.take(np.flatnonzero(uniforms < _select_rates(rates, groups) * 2.0**53))


def _select_rates(rates: np.ndarray, groups: RowGroups) -> np.ndarray:
    return rates[groups.rows.labels.astype(np.int64)] if len(rates) > 1 else rates


class OutOfBagSample(NamedTuple):
    """A group is represented by its first copy."""

    groups: RowGroups
    labels: np.ndarray  # values, or class indices
    weights: np.ndarray  # of all the rows that each stands for, relative to the heaviest row

    @classmethod
    def from_groups(cls, groups: RowGroups, rates: np.ndarray, recipe: Recipe) -> "OutOfBagSample":
        groups, units = groups.take(np.argsort(groups.keys)), recipe.units
        weights = units.restore_weights(groups.rows.weights, len(groups.keys)) / units.heaviest
        weights *= groups.copies / _select_rates(rates, groups)
        return cls(groups, units.restore_labels(groups.rows.labels), weights)

    def locate_rows(
        self, trees: Sequence[Tree], recipe: Recipe
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield, for each tree, the rows that it did not draw and their leaves."""
        zeros = recipe.rules.zeros
        bins = for_walking(self.groups.rows.bins, zeros)
        for tree, key in zip(trees, recipe.tree_keys, strict=False):
            rows = np.flatnonzero(recipe.bagging.mask_undrawn(self.groups, key) & np.uint64(1))
            yield rows, tree.leaves_of(bins, len(zeros), rows)
