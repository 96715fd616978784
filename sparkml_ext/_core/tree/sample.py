"""The values from which thresholds are chosen."""

import copy
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse

from sparkml_ext._core.arrays import offsets_of, round_sums
from sparkml_ext._core.features.dataset import Dataset
from sparkml_ext._core.features.matrix import Entries, Matrix, entries_of
from sparkml_ext._core.features.row_sample import RowSample, SampledRows, hash_categories
from sparkml_ext._core.jit import frozen, kernel

_ROWS_PER_BIN = 100
_MAX_BUCKETS, _MAX_BUCKET_CELLS = 512, 2**16
# Below this effective size for each bin, a weighted sample is too noisy to place thresholds.
_MIN_EFFECTIVE_ROWS_PER_BIN = 10
_MAX_WEIGHT_ERROR = 0.1


class Extremes(NamedTuple):
    """Facts from all rows, so that a value too rare for the sample still gets a bin.

    A feature's values are hashed into buckets, each of which keeps its lowest and highest. That
    retains nearly every value of a feature that has fewer values than buckets. Only features that
    were ever non-zero are listed, which keeps this small for sparse input.
    """

    features: np.ndarray
    lowest: np.ndarray  # (features, buckets), of the non-zero values
    highest: np.ndarray
    nonzeros: np.ndarray  # missing values included
    missing: np.ndarray

    @classmethod
    def from_matrix(cls, matrix: Matrix) -> "Extremes":
        entries, width = entries_of(matrix), matrix.shape[1]
        bucket_count = int(np.clip(_MAX_BUCKET_CELLS // max(width, 1), 1, _MAX_BUCKETS))
        features = np.arange(0 if width > 8 * len(entries.values) else width)
        if len(features) < width:  # tables are sized by the features that occur
            features, indices = np.unique(entries.features, return_inverse=True)
            entries = entries._replace(features=frozen(indices, np.int32))
        lowest = np.full((len(features), bucket_count), np.inf)
        extremes = cls(features, lowest, -lowest, *np.zeros((2, len(features)), np.int64))
        _scan(entries, entries.values.view(np.uint64), *extremes[1:])
        occurring = np.flatnonzero(extremes.nonzeros)
        return cls(*(array[occurring] for array in extremes))

    def merge(self, other: "Extremes") -> "Extremes":
        if not len(self.features) or not len(other.features):
            return self if len(self.features) else other
        features = np.union1d(self.features, other.features)
        lowest = np.full((len(features), self.lowest.shape[1]), np.inf)
        merged = Extremes(features, lowest, -lowest, *np.zeros((2, len(features)), np.int64))
        for part in (self, other):
            rows = np.searchsorted(features, part.features)
            ufuncs = (np.minimum, np.maximum, np.add, np.add)
            for ufunc, total, values in zip(ufuncs, merged[1:], part[1:], strict=True):
                total[rows] = ufunc(total[rows], values)
        return merged


_NO_EXTREMES = Extremes(np.empty(0, np.int64), *np.empty((2, 0, 1)), *np.empty((2, 0), np.int64))


class Distributions(NamedTuple):
    """Of each feature that is not always zero."""

    features: np.ndarray
    starts: np.ndarray  # of each feature's values, and then their end
    values: np.ndarray  # distinct and sorted
    weights: np.ndarray  # beside `values`
    has_missing: np.ndarray

    def sum_weights(self, matrix: Matrix, row_weights: np.ndarray, max_bins: int) -> np.ndarray:
        """Return the rows' weight up to each of `values`, where they outnumber `max_bins`."""
        indices = np.flatnonzero(np.diff(self.starts) > max_bins)
        columns, totals = sparse.csc_matrix(matrix[:, self.features[indices]]), self.weights * 0
        for column, index in enumerate(indices):
            stored, span = slice(*columns.indptr[column:][:2]), slice(*self.starts[index:][:2])
            weights, size = row_weights[columns.indices[stored]], span.stop - span.start
            weights = np.append(weights, max(row_weights.sum() - weights.sum(), 0))
            positions = np.searchsorted(self.values[span], np.append(columns.data[stored], 0))
            totals[span] = np.bincount(positions, weights, size)[:size]  # NaN sorts past the end
        return np.asarray(totals)


class ValueSample:
    """A sample of the rows, and the extremes of all. A mergeable state, blind to row order."""

    samples_rows = True

    def __init__(self, max_bins: int, classification: bool) -> None:
        self.rows = RowSample(classification, _rows_for(max_bins))
        self.total_rows, self.total_weight = 0, 0.0
        self._extremes = _NO_EXTREMES

    def update(
        self, features: Matrix, labels: np.ndarray | None, weights: np.ndarray | None
    ) -> None:
        self.rows.update(features, labels, weights)
        self.total_rows += features.shape[0]
        self.total_weight += features.shape[0] if weights is None else float(weights.sum())
        self._extremes = self._extremes.merge(Extremes.from_matrix(features))

    def merge(self, other: "ValueSample") -> "ValueSample":
        self.rows.merge(other.rows)
        self.total_rows += other.total_rows
        self.total_weight += other.total_weight
        self._extremes = self._extremes.merge(other._extremes)
        return self

    @property
    def with_missing(self) -> np.ndarray:
        return self._extremes.features[self._extremes.missing > 0]

    def for_bins(self, max_bins: int) -> "ValueSample":
        """The sample that would have been taken for fewer bins."""
        fewer = copy.copy(self)
        fewer.rows = self.rows.limit_rows(_rows_for(max_bins))
        return fewer

    def is_representative(self, dataset: Dataset, max_bins: int) -> bool:
        """Return False if a few heavy cells, sampled or not, hold much of the weight."""
        rows, fraction = self.rows.get_rows(), self.rows.estimate_sampled_fraction()
        weights = _apply_class_weights(rows, dataset)
        total = self.total_weight if dataset.class_totals is None else dataset.class_totals.sum()
        effective_rows = 1 / np.square(weights / weights.sum()).sum()
        return fraction == 1 or bool(
            effective_rows >= min(_MIN_EFFECTIVE_ROWS_PER_BIN * max_bins, len(weights) / 10)
            and abs(weights.sum() / fraction / total - 1) <= _MAX_WEIGHT_ERROR
        )

    def distributions(self, dataset: Dataset | None = None) -> Distributions:
        """The sampled values, with the extremes and zero wherever some row has them."""
        rows = self.rows.get_rows()
        row_weights = rows.weights if dataset is None else _apply_class_weights(rows, dataset)
        row_weights = round_sums(row_weights / row_weights.max())
        features, lowest, highest, nonzeros, missing = self._extremes
        columns = sparse.csc_matrix(rows.features[:, features])
        columns.eliminate_zeros()
        sampled_counts, sampled_weights = np.diff(columns.indptr), row_weights[columns.indices]

        # Each feature gets its extremes and zero, or NaN for those it lacks, at next to no weight.
        is_filled, has_zero = lowest <= highest, nonzeros < self.total_rows
        known = [np.where(is_filled, bound, np.nan) for bound in (lowest, highest)]
        extras = np.sort(np.column_stack([*known, np.where(has_zero, 0, np.nan)]))
        positions = columns.indptr[1:].repeat(extras.shape[1])
        values = np.insert(columns.data, positions, extras.ravel())
        weights = np.insert(sampled_weights, positions, row_weights.min() * 1e-3)
        starts = offsets_of(sampled_counts + extras.shape[1])
        for index in np.flatnonzero(sampled_counts):
            span = slice(starts[index], starts[index + 1])
            order = values[span].argsort()
            values[span], weights[span] = values[span][order], weights[span][order]

        # Runs of equal values are summed, and the NaNs are dropped.
        is_first = np.ones(len(values), bool)
        is_first[1:] = values[1:] != values[:-1]
        is_first[starts[:-1]] = True
        firsts = np.flatnonzero(is_first)
        is_number = ~np.isnan(values[firsts])
        firsts, weights = firsts[is_number], np.add.reduceat(weights, firsts)[is_number]
        values, starts = values[firsts], np.searchsorted(firsts, starts)
        stored_weights = np.diff(np.append(0, sampled_weights.cumsum())[columns.indptr])
        weights[values == 0] += np.maximum(row_weights.sum() - stored_weights[has_zero], 0)
        return Distributions(features, starts, values, weights, missing > 0)

    def stored_per_row(self, features: np.ndarray) -> float:
        """How many of these features are not zero, in the average row."""
        extremes = self._extremes
        return float(
            extremes.nonzeros[np.isin(extremes.features, features)].sum() / self.total_rows
        )


def _rows_for(max_bins: int) -> int:
    return int(np.clip(_ROWS_PER_BIN * max_bins, 10_000, 200_000))


def _apply_class_weights(rows: SampledRows, dataset: Dataset) -> np.ndarray:
    if dataset.classes is None or dataset.class_weights is None:
        return rows.weights
    hashes = hash_categories(pa.array(dataset.classes.seen_values))
    order = np.argsort(hashes)
    class_indices = order[np.searchsorted(hashes[order], rows.min_labels)]
    return np.asarray(rows.weights * dataset.class_weights[class_indices])


@kernel
def _scan(
    entries: Entries,
    bits: np.ndarray,
    lowest: np.ndarray,
    highest: np.ndarray,
    nonzeros: np.ndarray,
    missing: np.ndarray,
) -> None:
    """Update the arrays of `Extremes`. Zeros are skipped, stored or not."""
    bucket_count, shift = np.uint64(lowest.shape[1]), np.uint64(32)
    for row in range(len(entries.offsets) - 1):
        start = entries.offsets[row]
        for position in range(start, entries.offsets[row + 1]):
            index = np.uint64(position)
            value = entries.values[index]
            if value == 0:
                continue
            feature = np.uint64(position - start if entries.dense else entries.features[index])
            nonzeros[feature] += 1
            if np.isnan(value):
                missing[feature] += 1
                continue
            mixed = (bits[index] ^ bits[index] >> shift) * np.uint64(0x9E3779B97F4A7C15)
            bucket = (mixed >> shift) * bucket_count >> shift
            lowest[feature, bucket] = min(lowest[feature, bucket], value)
            highest[feature, bucket] = max(highest[feature, bucket], value)
