"""Whether identical rows are separate events or copies of one observation.

Identical rows are separate events if chance explains them, that is, if different observations
are likely to fall in one cell. They are then sampled and held out independently, and a weight
counts as that many rows. Otherwise they are one observation, which is held out as a whole:
validating on a copy of a training row would measure training error.

Values are judged by how many cells share them, so offsets and the order of levels do not matter.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse

from sparkml_ext._core.features.dataset import Dataset
from sparkml_ext._core.features.matrix import Entries, Matrix, dense, entries_of
from sparkml_ext._core.features.row_sample import (
    RowSample,
    SampledRows,
    flatten_labels,
    hash_categories,
    hash_rows,
    hash_value,
)
from sparkml_ext._core.features.schema import FeatureSchema
from sparkml_ext._core.hashing import combine_arrays
from sparkml_ext._core.jit import frozen, kernel

# A cell is discrete if at least this many other observations are expected in it.
_MIN_COLLISIONS = 0.25
# Labels are continuous if a new one has less than this chance of equalling a sampled one.
_MAX_LABEL_COLLISIONS = 0.01
_MAX_CELLS, _MIN_CELLS, _MAX_VALUES = 4096, 64, 2**17  # from which value shares are estimated
_MAX_REPEATS_COUNTED = 64
# A dominant cell has this share of the total weight, and this multiple of the median cell's.
_MIN_DOMINANT_SHARE, _MIN_DOMINANT_RATIO = 1 / 8, 16
_LOG_SHARE_UNIT = 2.0**-20  # multiples of it sum exactly, in any order


class RowIdentities(NamedTuple):
    hashes: np.ndarray  # uint64; equal for the copies of one observation
    are_events: np.ndarray  # bool; whether this row's copies, and its weight, are separate events


class ValueShares(NamedTuple):
    """The log of the chance that another cell has a feature's value."""

    keys: np.ndarray  # uint64, sorted: `hash_value` of the non-zero values that cells share
    log_shares: np.ndarray  # beside `keys`
    features: np.ndarray  # int64, sorted: those that are not zero in every sampled cell
    zero_log_shares: np.ndarray  # beside `features`
    missing_log_shares: np.ndarray  # beside `features`: of a NaN that is not in `keys`
    unshared_log_shares: np.ndarray  # beside `features`: of any other value
    unseen_log_share: float  # of a non-zero value of any other feature


@dataclass(frozen=True)
class RepeatRule:
    """A cell is discrete if its values are common, it holds several labels, or it is dominant."""

    shares: ValueShares
    min_log_share: float  # a row whose log shares sum to at least this is in a discrete cell
    discrete_hashes: np.ndarray  # uint64, of the sampled cells with several labels, or dominant
    label_atoms: np.ndarray | None  # if labels are continuous, the only ones that are events
    event_weight: float  # the weight of one event

    @classmethod
    def from_sample(cls, sample: RowSample, dataset: Dataset) -> "RepeatRule":
        rows = sample.get_rows()
        cell_count = len(np.unique(rows.hashes)) / sample.estimate_sampled_fraction()
        values_per_row = np.count_nonzero(entries_of(rows.features).values) / len(rows.hashes) + 1
        head = rows.take(slice(int(np.clip(_MAX_VALUES / values_per_row, _MIN_CELLS, _MAX_CELLS))))
        features = _encode_categories(head.features, dataset.schema)
        hashes, first_rows, cells = np.unique(hash_rows(features), True, True)

        # Evidence that holds for all cells: they have several labels, or are few and large.
        is_mixed = _flag_mixed_cells(head, cells)
        mixed_share = float(is_mixed.mean())
        repeats = max(rows.weights.mean(), rows.row_counts.mean())
        collisions = mixed_share + min(repeats, _MAX_REPEATS_COUNTED) / cell_count
        shortfall = _MIN_COLLISIONS - collisions
        min_log_share = math.log(shortfall / cell_count) if shortfall > 0 else -math.inf

        label_atoms = None
        if sample.label_sample and mixed_share >= _MIN_COLLISIONS:
            labels = np.sort(dense(sample.label_sample.get_rows().features).ravel())
            if _compute_resolution(labels) * len(labels) < _MAX_LABEL_COLLISIONS:
                label_atoms = np.array([0.0, *dataset.label_range])
        # One row for each cell and class is aggregated data, whose weights may be normalised.
        is_aggregated = sample.classification and rows.row_counts.max() == 1
        event_weight = min(1.0, float(rows.weights.min())) if is_aggregated else 1.0
        is_partial = len(np.unique(head.hashes)) < cell_count
        shares = _tabulate_shares(features[first_rows], is_partial)
        is_dominant = _flag_dominant_cells(np.bincount(cells, head.weights), cell_count)
        discrete_hashes = hashes[is_mixed | is_dominant]
        return cls(shares, min_log_share, discrete_hashes, label_atoms, event_weight)

    def identify_rows(self, features: Matrix, labels: np.ndarray) -> RowIdentities:
        """`features` and `labels` are those of `Dataset.examples`, before any scaling."""
        hashes, are_events = hash_rows(features), np.ones(features.shape[0], bool)
        if self.min_log_share > -math.inf:
            entries = entries_of(features)
            shares = ValueShares._make(
                frozen(v) if isinstance(v, np.ndarray) else v for v in self.shares
            )
            bits = entries.values.view(np.uint64)
            _flag_discrete_rows(entries, bits, shares, self.min_log_share, are_events)
            are_events |= np.isin(hashes, self.discrete_hashes)
        if self.label_atoms is not None:
            labels = flatten_labels(labels) + 0.0
            hashes = np.where(are_events, combine_arrays(hashes, labels.view(np.uint64)), hashes)
            are_events &= np.isin(labels, self.label_atoms)
        return RowIdentities(hashes, are_events)

    def count_events(self, weights: np.ndarray, are_events: np.ndarray, limit: int) -> np.ndarray:
        """Return how many events each row stands for, from 1 to `limit`."""
        counts = np.clip(weights / self.event_weight + 1e-4, 1, limit).astype(np.int64)
        return np.where(are_events, counts, 1)


def _encode_categories(features: Matrix, schema: FeatureSchema) -> sparse.csr_matrix:
    """Replace the survey's hashes of levels by the codes that later passes see."""
    features = sparse.csr_matrix(features, copy=True)
    for feature, levels in schema.levels().items():
        hashes = hash_categories(pa.array(levels, pa.string())).tolist()
        codes = dict(zip(hashes, range(len(levels)), strict=True))
        positions = np.flatnonzero(features.indices == feature)
        features.data[positions] = [codes.get(h, math.nan) for h in features.data[positions]]
    features.eliminate_zeros()
    return features


def _flag_mixed_cells(rows: SampledRows, cells: np.ndarray) -> np.ndarray:
    """Return whether each cell holds more than one label."""
    min_labels, max_labels = np.full((2, cells.max() + 1), [[np.inf], [-np.inf]])
    np.minimum.at(min_labels, cells, rows.min_labels)
    np.maximum.at(max_labels, cells, rows.max_labels)
    return np.asarray(min_labels < max_labels)


def _flag_dominant_cells(weights: np.ndarray, cell_count: float) -> np.ndarray:
    """Return whether each sampled cell, out of `cell_count`, is too heavy to be one observation."""
    min_weight = max(
        _MIN_DOMINANT_SHARE * weights.mean() * cell_count, _MIN_DOMINANT_RATIO * np.median(weights)
    )
    return np.asarray(weights >= min_weight)


def _compute_resolution(values: np.ndarray) -> float:
    """Return the smallest step between sorted distinct values, as a share of their range."""
    steps = np.diff(values[np.isfinite(values)] / 4)
    return float(steps.min() / (steps.sum() + steps.min())) if steps.any() else 1.0


def _tabulate_shares(cells: sparse.csr_matrix, is_partial: bool) -> ValueShares:
    """Return the shares among `cells`. An unshared value gets its feature's resolution.

    That is 1/k for k codes, and nearly 0 for measurements. If `is_partial`, the sample can miss
    the few cells that hold most rows, so an unshared zero or missing value is taken to be common.
    """
    cell_count, unseen_share = cells.shape[0], 1 / cells.shape[0]
    order = np.lexsort((cells.data, cells.indices))
    value_features, values = cells.indices[order], cells.data[order]
    bits = np.where(np.isnan(values), np.nan, values).view(np.uint64)
    keys, first, counts = np.unique(combine_arrays(bits, value_features), True, return_counts=True)
    features, stored_counts = np.unique(value_features, return_counts=True)
    zero_counts = cell_count - stored_counts

    first.sort()
    by_feature = np.split(values[first], np.searchsorted(value_features[first], features))[1:]
    resolutions = np.full(len(features), unseen_share)
    for index, distinct in enumerate(by_feature):
        if zero_counts[index]:
            distinct = np.sort(np.append(distinct, 0))
        if len(distinct) > 1:
            resolutions[index] = _compute_resolution(distinct)

    other_count, is_shared = max(cell_count - 1, 1), counts > 1
    zero_shares = np.where(zero_counts > 1, (zero_counts - 1) / other_count, resolutions)
    if is_partial:
        zero_shares[zero_counts <= 1] = 1.0
    return ValueShares(
        keys[is_shared],
        _compute_log_shares((counts[is_shared] - 1) / other_count),
        features.astype(np.int64),
        _compute_log_shares(zero_shares),
        _compute_log_shares(np.maximum(resolutions, is_partial)),
        _compute_log_shares(resolutions),
        float(_compute_log_shares(np.array(unseen_share))),
    )


def _compute_log_shares(shares: np.ndarray) -> np.ndarray:
    logs = np.log(np.maximum(shares, 1e-300))
    return np.asarray(np.rint(logs / _LOG_SHARE_UNIT) * _LOG_SHARE_UNIT)


@kernel
def _flag_discrete_rows(
    entries: Entries,
    bits: np.ndarray,
    shares: ValueShares,
    min_log_share: float,
    are_events: np.ndarray,
) -> None:
    """Clear `are_events` where the log shares of a row's values sum below `min_log_share`.

    A row starts with the shares of all features' zeros, so it costs only its stored values.
    """
    all_zeros_total = 0.0
    for log_share in shares.zero_log_shares:
        all_zeros_total += log_share
    for row in range(len(are_events)):
        start, total, zeros_total = entries.offsets[row], 0.0, all_zeros_total
        for position in range(start, entries.offsets[row + 1]):
            value = entries.values[position]
            if value == 0:
                continue
            feature = position - start if entries.dense else np.int64(entries.features[position])
            log_share, index = shares.unseen_log_share, np.searchsorted(shares.features, feature)
            if index < len(shares.features) and shares.features[index] == feature:
                log_share = shares.unshared_log_shares[index]
                if np.isnan(value):
                    log_share = shares.missing_log_shares[index]
                zeros_total -= shares.zero_log_shares[index]
            key = hash_value(value, bits[position], feature)
            index = np.searchsorted(shares.keys, key)
            if index < len(shares.keys) and shares.keys[index] == key:
                log_share = shares.log_shares[index]
            total += log_share
            if total < min_log_share:
                break
        are_events[row] = total + zeros_total >= min_log_share
