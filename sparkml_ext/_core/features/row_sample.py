"""A sample of the distinct rows that does not depend on row order or partitions.

A *cell* is one combination of feature values. The sample holds the cells with the smallest
hashes, each with the total weight of its rows, so a weight and a repeated row give one sample.
"""

import copy
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from sparkml_ext._core.arrays import round_sums
from sparkml_ext._core.features.matrix import Entries, Matrix, entries_of, stacked
from sparkml_ext._core.hashing import combine
from sparkml_ext._core.jit import helper, kernel

_MAX_STORED_VALUES = 4_000_000
_MIN_ROWS = 2000
_MAX_HASH = np.uint64(2**64 - 1)
_NAN_BITS = 0x7FF8 << 48


class SampledRows(NamedTuple):
    """One entry for each cell, or in a classification for each cell and class."""

    hashes: np.ndarray  # uint64, of the cell
    min_labels: np.ndarray  # in a classification, `hash_categories` of the class
    max_labels: np.ndarray
    weights: np.ndarray
    row_counts: np.ndarray
    features: Matrix

    def take(self, index: np.ndarray | slice) -> "SampledRows":
        return SampledRows(*(array[index] for array in self))


class RowSample:
    """A mergeable survey summary. A regression's distinct labels are sampled too."""

    samples_rows = True  # the survey then passes categories and classes as `hash_categories`

    def __init__(self, classification: bool, max_rows: int = _MIN_ROWS) -> None:
        self.classification, self.max_rows = classification, max_rows
        self.label_sample = None if classification else RowSample(True)
        self._parts: list[SampledRows] = []
        self._is_compact = True
        self._max_hash = _MAX_HASH

    def update(
        self, features: Matrix, labels: np.ndarray | None, weights: np.ndarray | None
    ) -> None:
        row_count, width = features.shape
        self.max_rows = min(self.max_rows, max(_MIN_ROWS, _MAX_STORED_VALUES // max(width, 1)))
        labels = np.zeros(row_count) if labels is None else flatten_labels(labels)
        if self.label_sample:
            self.label_sample.update(labels[:, None], None, weights)
        weights = np.ones(row_count) if weights is None else weights
        hashes = hash_rows(features)
        rows = SampledRows(hashes, labels, labels, weights, np.ones(row_count), features)
        self._is_compact = False
        self._parts.append(rows.take(np.flatnonzero(hashes <= self._max_hash)))
        if sum(len(part.hashes) for part in self._parts) > 2 * self.max_rows:
            self._compact()

    def merge(self, other: "RowSample") -> "RowSample":
        self.max_rows = min(self.max_rows, other.max_rows)
        if self.label_sample and other.label_sample:
            self.label_sample.merge(other.label_sample)
        self._parts = self._parts + other._parts
        self._is_compact = False
        self._compact()
        return self

    def limit_rows(self, max_rows: int) -> "RowSample":
        """Return the sample that a smaller `max_rows` would have given."""
        smaller = copy.copy(self)
        if max_rows < self.max_rows:
            smaller.max_rows, smaller._is_compact = max_rows, False
        return smaller

    def get_rows(self) -> SampledRows:
        """Return the entries in hash order."""
        self._compact()
        return self._parts[0]._replace(weights=round_sums(self._parts[0].weights))

    def estimate_sampled_fraction(self) -> float:
        """Return the fraction of all cells that the sample holds."""
        self._compact()
        return float(self._max_hash) / float(_MAX_HASH)

    def _compact(self) -> None:
        if self._is_compact or not self._parts:
            return
        self._is_compact = True
        *columns, matrices = zip(*self._parts, strict=True)
        hashes, min_labels, max_labels, weights, row_counts = map(np.concatenate, columns)
        order = np.lexsort((min_labels, hashes)) if self.classification else np.argsort(hashes)
        is_first = np.append(True, np.diff(hashes[order]) != 0)
        if self.classification:
            is_first[1:] |= np.diff(min_labels[order]) != 0
        starts = np.flatnonzero(is_first[: len(order)])
        first_rows = order[starts[: self.max_rows]]
        reductions = zip(
            (np.minimum, np.maximum, np.add, np.add),
            (min_labels, max_labels, weights, row_counts),
            strict=True,
        )
        totals = (ufunc.reduceat(a[order], starts)[: self.max_rows] for ufunc, a in reductions)
        features = stacked(list(matrices))[first_rows]
        self._parts = [SampledRows(hashes[first_rows], *totals, features)]  # type: ignore[call-arg]
        if len(first_rows) == self.max_rows:
            self._max_hash = hashes[first_rows[-1]]

    def __getstate__(self) -> dict[str, object]:
        self._compact()
        return vars(self)


def flatten_labels(labels: np.ndarray) -> np.ndarray:
    """Return one number for each row: its label, or the sum of a label array."""
    return labels if labels.ndim == 1 else labels.sum(axis=1)


def hash_categories(values: pa.Array) -> np.ndarray:
    """Return a float64 that identifies each value, before the levels are known. Null is NaN."""
    encoded = values.dictionary_encode()
    distinct = encoded.dictionary
    distinct = distinct.cast(pa.binary()) if pa.types.is_string(distinct.type) else distinct
    hashes = pd.util.hash_array(distinct.to_numpy(zero_copy_only=False), categorize=False)
    identifiers = pa.array((hashes >> np.uint64(12)) + 1.0)
    return np.asarray(identifiers.take(encoded.indices).to_numpy(zero_copy_only=False))


def hash_rows(features: Matrix) -> np.ndarray:
    """Return a uint64 for each row. Zeros are skipped, so dense and sparse rows agree."""
    entries, hashes = entries_of(features), np.empty(features.shape[0], np.uint64)
    _hash_rows(entries, entries.values.view(np.uint64), hashes)
    return hashes


@helper
def hash_value(value: float, bits: np.uint64, feature: int) -> np.uint64:
    """Return the hash of a feature's value. `bits` is the value's float64 pattern."""
    bits = np.uint64(_NAN_BITS) if np.isnan(value) else bits
    return combine(bits, feature)  # type: ignore[no-any-return]


@kernel
def _hash_rows(entries: Entries, bits: np.ndarray, hashes: np.ndarray) -> None:
    """Write each row's hash. `bits` is `entries.values` viewed as uint64."""
    for row in range(len(hashes)):
        start, row_hash = entries.offsets[row], np.uint64(0)
        for position in range(start, entries.offsets[row + 1]):
            index = np.uint64(position)
            feature = position - start if entries.dense else np.int64(entries.features[index])
            value = entries.values[index]
            row_hash += hash_value(value, bits[index], feature) * np.uint64(value != 0)
        hashes[row] = row_hash
