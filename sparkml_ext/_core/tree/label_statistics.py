"""Sums over all binned rows, from which a fit's constants follow."""

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from sparkml_ext._core.arrays import round_sums
from sparkml_ext._core.hashing import combine_arrays
from sparkml_ext._core.jit import kernel
from sparkml_ext._core.tree.binning import Binning, bin_of
from sparkml_ext._core.tree.layouts import for_walking
from sparkml_ext._core.tree.rows import RowGroups

# Subsets of this many levels overfit no more than the thresholds of a numeric feature.
UNGUARDED_LEVELS = 8


@dataclass(frozen=True)
class LabelStatistics:
    """A mergeable state, in fixed-point units. An observation is an event, or a row's copies."""

    group_counts: np.ndarray  # int64, (classes,); a regression has one class
    class_weights: np.ndarray  # int64, (classes,)
    row_count: int
    squared_size_sum: int  # over observations, of the square of their number of rows
    weighted_label_sum: float
    weighted_square_sum: float
    observation_square_sum: float  # of squared labels, once for each observation
    level_sums: np.ndarray  # (2, bins of the guarded columns): observations, and their labels

    @classmethod
    def from_groups(
        cls, groups: RowGroups, binning: Binning, class_count: int | None
    ) -> "LabelStatistics":
        labels, copies = groups.rows.labels, groups.copies.astype(np.int64)
        weights = copies * (groups.rows.weights.astype(np.int64) if len(groups.rows.weights) else 1)
        is_one_observation = groups.observation_keys > 0
        observations = np.where(is_one_observation, 1, copies)
        squared_sizes = np.where(is_one_observation, copies * copies, copies)
        classes = labels.astype(np.int64) if class_count else np.zeros(len(labels), np.int64)
        if class_count:  # any distinct numbers show how much of the class a column determines
            labels = (combine_arrays(0, np.arange(class_count)) / 2.0**64)[classes]
        class_weights = sum(  # 24 bits at a time, which doubles sum exactly
            np.bincount(classes, weights >> shift & 2**24 - 1, class_count or 1).astype(np.int64)
            << shift
            for shift in range(0, int(weights.max()).bit_length(), 24)
        )
        level_sums = [np.empty((2, 0))]
        stored, bins = for_walking(groups.rows.bins, binning.zeros), np.empty(len(labels), np.int64)
        for column in _list_guarded_columns(binning):
            _read_column(stored, column, binning.columns, bins)
            size = binning.bin_counts[column]
            sums = [np.bincount(bins, own, size) for own in (observations, observations * labels)]
            level_sums.append(np.stack(sums))
        squares = labels * labels
        return cls(
            group_counts=np.bincount(classes, minlength=class_count or 1),
            class_weights=np.asarray(class_weights),
            row_count=int(copies.sum()),
            squared_size_sum=int(squared_sizes.sum()),
            weighted_label_sum=float((weights * labels).sum()),
            weighted_square_sum=float((weights * squares).sum()),
            observation_square_sum=float((observations * squares).sum()),
            level_sums=np.concatenate(level_sums, axis=1),
        )

    def merge(self, other: "LabelStatistics") -> "LabelStatistics":
        return LabelStatistics(*map(operator.add, vars(self).values(), vars(other).values()))

    @property
    def total_weight(self) -> int:
        return int(self.class_weights.sum())

    @property
    def design_effect(self) -> float:
        """The factor by which copies inflate the variance of a mean."""
        return self.squared_size_sum / self.row_count

    def compute_impurity(self, regression: bool, entropy: bool) -> float:
        """Return the impurity of all rows, for each unit of weight."""
        shares = self.class_weights / self.total_weight
        if not regression:
            return float(special.entr(shares).sum() / np.log(2) if entropy else 1 - shares @ shares)
        mean = self.weighted_label_sum / self.total_weight
        variance = self.weighted_square_sum / self.total_weight - mean * mean
        return float(round_sums(np.maximum(variance, 0)))

    def compute_residual_shares(self, binning: Binning) -> np.ndarray:
        """Return, for each column, the share of the label's variance that lies within levels."""
        shares, start = np.ones(binning.columns), 0
        for column in _list_guarded_columns(binning):
            counts, sums = self.level_sums[:, start : start + binning.bin_counts[column]]
            start += len(counts)
            total = self.observation_square_sum - sums.sum() ** 2 / counts.sum()
            within = max(self.observation_square_sum - (sums**2 / np.maximum(counts, 1)).sum(), 0)
            degrees = counts.sum() - np.count_nonzero(counts)
            if total > 0 and degrees:  # the last term distrusts an estimate from few rows
                shares[column] = within / degrees / (total / (counts.sum() - 1)) + 0.5**degrees
        return np.minimum(shares, 1).round(2)


def _list_guarded_columns(binning: Binning) -> np.ndarray:
    return np.flatnonzero(binning.categorical & (binning.bin_counts - 1 > UNGUARDED_LEVELS))


@kernel
def _read_column(stored: Any, column: int, column_count: int, bins: np.ndarray) -> None:
    """Write each row's bin to `bins`. `stored` is from `for_walking`."""
    for row in range(len(bins)):
        bins[row] = bin_of(stored, row, column, column_count)
