"""The rows that a stream leaves out, judged by its sample of all rows so far."""

import math

import numpy as np
import pyarrow as pa

from sparkml_ext._core.features.columns import doubles
from sparkml_ext._core.features.dataset import Dataset
from sparkml_ext._core.features.faults import WEIGHT
from sparkml_ext._core.features.matrix import dense
from sparkml_ext._core.features.moments import Moments
from sparkml_ext._core.features.onehot import OneHot
from sparkml_ext._core.features.row_sample import flatten_labels
from sparkml_ext._training.neural.outliers import (
    MAX_TAIL_SHARE,
    MIN_TAIL_SHARE,
    Bounds,
    OutlierFilter,
    extract_columns,
)
from sparkml_ext._training.stream.knowledge import RowPolicy
from sparkml_ext._training.stream.leverage import find_dense_numbers
from sparkml_ext._training.stream.sampling import BATCH_NUMBER

MomentPair = tuple[Moments, Moments]  # of features and of labels


def build_stream_filter(
    dataset: Dataset,
    policy: RowPolicy,
    sample: pa.RecordBatch,
    accepted: MomentPair,
    examined: MomentPair,
) -> OutlierFilter | None:
    """Return None if neither the sample nor the rows of `examined` hold an outlier.

    No value within the range of the `accepted` rows is one, since those cannot be taken out again.
    """
    if math.isinf(policy.outlier_distance):
        return None
    features, labels = examined
    one_hot = OneHot(dataset.schema, features.selected_columns)
    columns, indices = find_dense_numbers(dataset, features)
    values = extract_columns(dataset.schema.encode(sample), indices)
    moments = (accepted[0].reindex(one_hot) if accepted[0].rows else accepted[0], features)
    bounds = _find_exceeded_bounds(values, sample, policy, columns, *moments)
    feature_bounds = {int(indices[index]): bounds[index] for index in bounds}
    label_bounds = None
    if dataset.classes is None:
        values = flatten_labels(dense(dataset.problem.targets(sample)))[None]
        moments = (accepted[1].sum_ranges(), labels.sum_ranges())
        bounds = _find_exceeded_bounds(values, sample, policy, np.zeros(1, int), *moments)
        label_bounds = bounds.get(0)
    if not feature_bounds and not label_bounds:
        return None
    return OutlierFilter(dataset, feature_bounds, label_bounds)


def _find_exceeded_bounds(
    values: np.ndarray,
    sample: pa.RecordBatch,
    policy: RowPolicy,
    columns: np.ndarray,
    accepted: Moments,
    examined: Moments,
) -> dict[int, Bounds]:
    """`values` is (len(columns), sample size), and `columns` are positions in the moments."""
    batch_numbers, weights = sample.column(BATCH_NUMBER).to_numpy(), doubles(sample.column(WEIGHT))
    clipped = _clip_rare_batches(values, batch_numbers, policy.min_batch_count)
    low, inner_low = _find_tail_ends(clipped, weights)
    high, inner_high = -_find_tail_ends(-clipped, weights)
    centers, radii = (low + high) / 2, (high - low) * (0.5 + policy.outlier_distance)
    if accepted.rows:
        radii = np.maximum(radii, accepted.take_columns(columns).compute_max_distances(centers))
    distances = np.fmax(
        examined.take_columns(columns).compute_max_distances(centers),
        np.fmax.reduce(np.abs(values - centers[:, None]), axis=1),
    )
    # The rare values of a column that is otherwise constant are all that it tells.
    exceeded = np.flatnonzero((distances > radii) & (inner_low < inner_high))
    return {int(index): Bounds(centers[index], radii[index]) for index in exceeded}


def _find_tail_ends(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return (2, column_count): the least values above MIN_TAIL_SHARE and MAX_TAIL_SHARE.

    The first leaves out at least one row, if that is within MAX_TAIL_SHARE of the weight.
    """
    order = np.argsort(values)  # with NaN last
    ordered = np.take_along_axis(values, order, axis=1)
    totals = np.cumsum(weights[order] * ~np.isnan(ordered), axis=1)
    outer, inner = (
        np.argmax(totals > share * totals[:, -1:], axis=1)
        for share in (MIN_TAIL_SHARE, MAX_TAIL_SHARE)
    )
    return np.asarray(ordered[np.arange(len(values)), [np.minimum(outer + 1, inner), inner]])


def _clip_rare_batches(values: np.ndarray, batch_numbers: np.ndarray, count: int) -> np.ndarray:
    """Clip each column to the range that `count` batches reach, or half of a few batches."""
    if count == 1:
        return values
    order = np.argsort(batch_numbers, kind="stable")
    starts = np.unique(batch_numbers[order], return_index=True)[1]
    rank = min(count, (len(starts) + 1) // 2) - 1
    lows = np.sort(np.fmin.reduceat(values[:, order], starts, axis=1))[:, rank, None]
    highs = -np.sort(-np.fmax.reduceat(values[:, order], starts, axis=1))[:, rank, None]
    return np.where(values < lows, lows, np.where(values > highs, highs, values))
