"""Rows whose feature or label is so far from all others that it would dominate the scaling.

After standardisation by such a column's deviation, all its other values are nearly equal, and a
network cannot tell them apart. The rows are therefore left out of training.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparkml_ext._core.features.dataset import Dataset
from sparkml_ext._core.features.matrix import Matrix, dense
from sparkml_ext._core.features.moments import Moments, Statistics
from sparkml_ext._core.features.onehot import OneHot
from sparkml_ext._core.features.row_sample import RowSample, flatten_labels
from sparkml_ext._core.features.selection import ColumnSelector

# The bulk of a column leaves out 1.5 rows' share of the weight at each end, within these limits.
MIN_TAIL_SHARE, MAX_TAIL_SHARE = 0.002, 0.02
_MIN_DISTANCE_IN_BULK_RANGES = 3
# A regression's gradient grows with the square of a feature, however many rows there are.
_MAX_FEATURE_DEVIATIONS = 100
# Only a feature of this density, with a value this many deviations from its mean, is examined.
MIN_DENSITY, _MIN_DEVIATIONS = 0.25, 5


class Bounds(NamedTuple):
    """A value farther than `radius` from `center` is an outlier."""

    center: float = 0.0
    radius: float = math.inf

    def flag_outliers(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(np.abs(values - self.center) > self.radius)


@dataclass(frozen=True)
class OutlierFilter:
    dataset: Dataset
    feature_bounds: dict[int, Bounds]  # by feature index, ascending
    label_bounds: Bounds | None  # of a regression's `flatten_labels`

    def filter_batch(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Return the usable rows that are within all bounds."""
        problem = self.dataset.problem
        batch = problem.usable(batch)[0]
        if batch.num_rows == 0:
            return batch
        columns = extract_columns(self.dataset.schema.encode(batch), list(self.feature_bounds))
        flags = list(map(Bounds.flag_outliers, self.feature_bounds.values(), columns))
        if self.label_bounds:
            flags.append(self.label_bounds.flag_outliers(flatten_labels(problem.targets(batch))))
        return batch.filter(pa.array(~np.any(flags, axis=0)))


def build_outlier_filter(
    dataset: Dataset, statistics: Statistics, sample: RowSample
) -> OutlierFilter | None:
    """Return None if no training row is an outlier."""
    # At this distance, one row adds a quarter to the variance of all others.
    deviation_count = math.sqrt(dataset.rows) / 2
    feature_limit = min(deviation_count, _MAX_FEATURE_DEVIATIONS)
    feature_bounds = _find_feature_bounds(dataset, statistics.features, sample, feature_limit)
    label_bounds = None
    if sample.label_sample:
        labels, means = sample.label_sample.get_rows(), statistics.labels.summarize_features()[0]
        values = dense(labels.features).ravel()
        bounds = _compute_bounds(values, labels.weights, dataset.rows, deviation_count)
        # The outputs' centers add up to that of their sum, so their distances bound its distance.
        centers = means - means.mean() + bounds.center / len(means)
        if statistics.labels.compute_max_distances(centers).sum() > bounds.radius:
            label_bounds = bounds
    if not feature_bounds and not label_bounds:
        return None
    return OutlierFilter(dataset, feature_bounds, label_bounds)


def _find_feature_bounds(
    dataset: Dataset, moments: Moments, sample: RowSample, deviation_count: float
) -> dict[int, Bounds]:
    """Return the bounds of the numeric features that hold an outlier."""
    centers, deviations = moments.summarize_features()
    indices = OneHot(dataset.schema, moments.selected_columns).features
    candidates = np.flatnonzero(
        (moments.compute_max_distances(centers) > _MIN_DEVIATIONS * deviations)
        & (moments.densities >= MIN_DENSITY)
        & (deviations > 0)
        & ~np.isin(indices, list(dataset.schema.arities()))
    )
    rows, radii = sample.get_rows(), np.full(len(centers), np.inf)
    columns = extract_columns(rows.features, indices[candidates])
    for column, values in zip(candidates, columns, strict=True):
        bounds = _compute_bounds(values, rows.weights, dataset.rows, deviation_count)
        centers[column], radii[column] = bounds
    exceeded = np.flatnonzero(moments.compute_max_distances(centers) > radii)
    return {int(indices[column]): Bounds(centers[column], radii[column]) for column in exceeded}


def extract_columns(features: Matrix, indices: np.ndarray | list[int]) -> np.ndarray:
    """Return a dense array of shape (len(indices), row_count)."""
    selector = ColumnSelector(np.asarray(indices, np.int64), features.shape[1])
    return dense(selector.apply(features)).T


def _compute_bounds(
    values: np.ndarray, weights: np.ndarray, row_count: int, deviation_count: float
) -> Bounds:
    """Return the bounds of a column, from a sample of it."""
    order = np.argsort(values)[: np.count_nonzero(~np.isnan(values))]
    if len(order) == 0:
        return Bounds()
    values, shares = values[order], weights[order] / weights[order].sum()
    tail = float(np.clip(1.5 / row_count, MIN_TAIL_SHARE, MAX_TAIL_SHARE))
    levels = [tail, 1 - tail, MAX_TAIL_SHARE, 1 - MAX_TAIL_SHARE]
    low, high, inner_low, inner_high = values[np.searchsorted(np.cumsum(shares), levels)]
    if inner_low == inner_high:  # the rare values are all that such a column tells
        return Bounds()
    # Where one value holds most of the weight, the distinct values show how far the tails reach.
    distinct = np.unique(values)
    trimmed = math.ceil(MIN_TAIL_SHARE * len(distinct))
    low, high = min(low, distinct[trimmed]), max(high, distinct[-1 - trimmed])
    positions = (np.clip(values, low, high) - low) / (high - low)
    deviation = math.sqrt(shares @ (positions - shares @ positions) ** 2)
    distance = (high - low) * max(_MIN_DISTANCE_IN_BULK_RANGES, deviation_count * deviation)
    return Bounds(float(low + high) / 2, float(high - low) / 2 + distance)
