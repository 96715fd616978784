"""Features become small integers.

Bin 0 is "missing". A number's bin is 1 + the count of thresholds below it, so a value on a
threshold stays with the lower values. A category's bin is 1 + its code.

A *column* is a feature that varies; the others cannot be split on and get no space. A binned
row has one byte for each column. Columns with more than 256 bins come first, and their high
bytes follow the last column. Wide rows that are nearly all zeros are a CSR matrix instead, which
holds each bin XOR the bin of zero.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from sparkml_ext._core.arrays import offsets_of, ranges, round_sums
from sparkml_ext._core.features.matrix import Matrix
from sparkml_ext._core.jit import frozen, generic, helper, kernel
from sparkml_ext._core.records import FieldsOnly
from sparkml_ext._core.tree.sample import Distributions

# Bins of equal weights would lump a long tail together, so this share goes to equal widths.
_WIDTH_SHARE = 0.25
_SLICE_BYTES = 2**23
_LANES = 64


@dataclass(frozen=True)
class Binning(FieldsOnly):
    width: int  # of the input
    features: np.ndarray  # (columns,) each column's feature
    bin_counts: np.ndarray  # (columns,) the missing bin included
    categorical: np.ndarray  # (columns,)
    thresholds: np.ndarray  # of the numeric columns, end to end

    @classmethod
    def fit(
        cls, distributions: Distributions, width: int, arities: dict[int, int], max_bins: int
    ) -> "Binning":
        features, starts, values, weights, has_missing = distributions
        sizes = np.diff(starts)
        numeric = (sizes + has_missing > 1) & ~np.isin(features, list(arities))
        # The gaps to cut, each known by the value below it.
        is_cut = np.repeat(numeric & (sizes <= max_bins), sizes)
        is_cut[starts[1:][sizes > 0] - 1] = False
        for at in np.flatnonzero(numeric & (sizes > max_bins)):
            own = slice(starts[at], starts[at + 1])
            is_cut[own][_gaps_to_cut(values[own], weights[own], max_bins - 1)] = True
        gaps = np.flatnonzero(is_cut)
        cuts = np.diff(np.searchsorted(gaps, starts))[numeric]
        thresholds = _between(values[gaps], values[gaps + 1])
        return cls.of(width, features[numeric], cuts, thresholds, arities)

    @classmethod
    def of(
        cls,
        width: int,
        numeric: np.ndarray,
        cuts: np.ndarray,
        thresholds: np.ndarray,
        arities: dict[int, int],
    ) -> "Binning":
        """From features with so many thresholds each, and the categories' numbers of levels."""
        levels = np.array([pair for pair in arities.items() if pair[1]], np.int64).reshape(-1, 2)
        features = np.concatenate([numeric, levels[:, 0]])
        bin_counts = np.concatenate([cuts + 2, levels[:, 1] + 1])
        categorical = np.arange(len(features)) >= len(numeric)
        unsorted = cls(width, features, bin_counts, categorical, thresholds)
        return unsorted.only(np.lexsort((features, bin_counts <= 256)))

    @property
    def columns(self) -> int:
        return len(self.features)

    @cached_property
    def row_bytes(self) -> int:
        return self.columns + int((self.bin_counts > 256).sum())

    @cached_property
    def zeros(self) -> np.ndarray:
        """Each column's bin for zero."""
        below = np.diff(np.append(0, np.cumsum(self.thresholds < 0))[self._threshold_starts])
        return (1 + below).astype(np.uint16)

    @cached_property
    def _threshold_starts(self) -> np.ndarray:
        return offsets_of(np.where(self.categorical, 0, self.bin_counts - 2))

    def thresholds_of(self, column: int) -> np.ndarray:
        return self.thresholds[self._threshold_starts[column] : self._threshold_starts[column + 1]]

    def upper_edges(self, columns: np.ndarray, bins: np.ndarray) -> np.ndarray:
        """The highest value in some bins of numeric columns. The missing bin gets -inf."""
        inner = (bins > 0) & (bins < self.bin_counts[columns] - 1)
        edges = np.where(bins > 0, np.inf, -np.inf)
        edges[inner] = self.thresholds[self._threshold_starts[columns[inner]] + bins[inner] - 1]
        return edges

    def slices(self, rows: int) -> list[slice]:
        """Runs of rows to bin at a time, so that wide sparse input is never dense all at once."""
        step = max(1, _SLICE_BYTES // max(self.row_bytes, 1))
        return [slice(start, start + step) for start in range(0, rows, step)]

    def is_sound(self) -> bool:
        """Whether stored arrays fit together."""
        return bool(
            ((self.features >= 0) & (self.features < self.width)).all()
            and len(np.unique(self.features)) == len(self.bin_counts)
            and ((self.bin_counts >= 2) & (self.bin_counts <= 2**16)).all()
            and self._threshold_starts[-1] == len(self.thresholds)
        )

    def only(self, columns: np.ndarray) -> "Binning":
        """Of some columns, in the order given."""
        sizes = np.diff(self._threshold_starts)[columns]
        thresholds = self.thresholds[ranges(self._threshold_starts[columns], sizes)]
        features, bin_counts = self.features[columns], self.bin_counts[columns]
        return Binning(self.width, features, bin_counts, self.categorical[columns], thresholds)

    def apply(self, features: Matrix) -> np.ndarray:
        """(rows, row_bytes) of uint8."""
        if isinstance(features, np.ndarray):
            return frozen(self._of_dense(features, self.row_bytes, np.uint8))
        high_bytes = self.zeros[: self.row_bytes - self.columns] >> 8
        zeros = np.concatenate([self.zeros, high_bytes]).astype(np.uint8)
        bins = np.tile(zeros, (features.shape[0], 1))
        rows, columns, found = self._stored_bins(features)
        wide = columns < len(high_bytes)
        bins[rows, columns] = found
        bins[rows[wide], self.columns + columns[wide]] = found[wide] >> 8
        return frozen(bins)

    def apply_sparsely(self, features: Matrix) -> sparse.csr_matrix:
        """(rows, columns) of uint16."""
        features = sparse.csr_matrix(features, copy=True)
        features.sum_duplicates()  # or their bins would be summed
        rows, columns, found = self._stored_bins(features)
        shape = (features.shape[0], self.columns)
        bins = sparse.csr_matrix((found ^ self.zeros[columns], (rows, columns)), shape)
        bins.eliminate_zeros()
        return bins

    def whole_bins(self, features: Matrix, step: int) -> Iterator[tuple[slice, np.ndarray]]:
        """Runs of so many rows, as (rows, columns) of uint16. Each is valid until the next.

        Sparse runs share one array, so that they cost only their stored values.
        """
        count = features.shape[0]
        runs = [slice(start, min(start + step, count)) for start in range(0, count, step)]
        if isinstance(features, np.ndarray):
            for run in runs:
                yield run, self._of_dense(features[run], self.columns, np.uint16)
            return
        rows, columns, found = self._stored_bins(features)
        bins = np.tile(self.zeros, (min(step, count), 1))
        for run in runs:
            own = slice(*np.searchsorted(rows, [run.start, run.stop]))
            places = (rows[own] - run.start) * self.columns + columns[own]
            bins.ravel()[places] = found[own]
            yield run, bins[: run.stop - run.start]
            bins.ravel()[places] = self.zeros[columns[own]]

    def _of_dense(self, features: np.ndarray, places: int, kind: type) -> np.ndarray:
        bins: np.ndarray = np.empty((len(features), places), kind)
        inputs = (frozen(features.ravel(), np.float64), self.width, self._sources)
        _bin_dense(*inputs, *self._tables, np.empty(_LANES, np.uint64), bins)
        return bins

    def _stored_bins(self, features: sparse.csr_matrix) -> tuple[np.ndarray, ...]:
        """The row, the column and the bin of each value that is stored in a column."""
        columns = self._column_of[features.indices]
        kept = columns >= 0
        rows = np.arange(features.shape[0]).repeat(np.diff(features.indptr))[kept]
        columns, found = columns[kept], np.empty(len(rows), np.uint64)
        _bin_stored(frozen(features.data[kept], np.float64), columns, *self._tables, found)
        return rows, columns, found.astype(np.uint16)

    @cached_property
    def _sources(self) -> np.ndarray:
        return frozen(self.features, np.int64)

    @cached_property
    def _column_of(self) -> np.ndarray:
        columns = np.full(self.width, -1, np.int32)
        columns[self.features] = np.arange(self.columns)
        return columns

    @cached_property
    def _tables(self) -> tuple[np.ndarray, ...]:
        arities = np.where(self.categorical, self.bin_counts - 1, 0)
        # Each column's thresholds, padded with infinities to a power of two.
        sizes = np.diff(self._threshold_starts)
        powers = 2 ** np.arange(17)
        starts = offsets_of(powers[np.searchsorted(powers, sizes, side="right")])
        padded = np.full(starts[-1], np.inf)
        padded[ranges(starts[:-1], sizes)] = self.thresholds
        return arities, starts, padded


def _between(below: np.ndarray, above: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        middle = below / 2 + above / 2
    return np.where((below <= middle) & (middle < above), middle, below)


def _gaps_to_cut(values: np.ndarray, weights: np.ndarray, cuts: int) -> np.ndarray:
    """Spread the cuts evenly over the gaps' claims, which come from their weights and widths."""
    finite = values[np.isfinite(values)]
    widths = np.diff(np.clip(values, finite[0], finite[-1]) / 2)
    rows = round_sums(weights[:-1] + weights[1:])
    claims = (1 - _WIDTH_SHARE) * rows / rows.sum() + _WIDTH_SHARE * widths / (widths.sum() or 1)
    # A gap can use only one cut, so cap the claims at the level where they add up to all cuts.
    largest = np.sort(claims)[::-1]
    fair_share = np.cumsum(largest[::-1])[::-1][:cuts] / np.arange(cuts, 0, -1)
    cap = fair_share[np.argmax(largest[:cuts] <= fair_share)]
    reach = np.cumsum(np.minimum(claims / cap, 1))
    return np.unique(np.searchsorted(reach, np.arange(cuts) + 0.5).clip(max=len(reach) - 1))


@kernel
def _bin_dense(
    values: np.ndarray,
    width: int,
    features: np.ndarray,
    arities: np.ndarray,
    starts: np.ndarray,
    thresholds: np.ndarray,
    found: np.ndarray,
    bins: np.ndarray,
) -> None:
    """`values` is (rows, width), flat. `bins` holds whole bins, or their low and high bytes."""
    columns = len(features)
    for first in range(0, len(bins), _LANES):
        some, rows = found[: len(bins) - first], bins[first:]
        for column in range(columns):
            own = thresholds[starts[column] : starts[column + 1]]
            run = values[first * width + features[column] :]
            _find_bins(run, np.uint64(width), arities[column], own, some)
            for lane in range(len(some)):
                rows[lane, column] = some[lane]
                if columns + column < bins.shape[1]:
                    rows[lane, columns + column] = some[lane] >> np.uint64(8)


@kernel
def _bin_stored(
    values: np.ndarray,
    columns: np.ndarray,
    arities: np.ndarray,
    starts: np.ndarray,
    thresholds: np.ndarray,
    found: np.ndarray,
) -> None:
    for at in range(len(values)):
        column = columns[at]
        own = thresholds[starts[column] : starts[column + 1]]
        _find_bins(values[at:], np.uint64(1), arities[column], own, found[at : at + 1])


@helper
def _find_bins(
    values: np.ndarray, stride: np.uint64, arity: int, thresholds: np.ndarray, found: np.ndarray
) -> None:
    """Many binary searches go in step, without branches. `arity` is 0 for a numeric column."""
    one, step = np.uint64(1), np.uint64(len(thresholds) >> 1)
    for lane in range(len(found)):
        found[lane] = 0
    while step:
        for lane in range(len(found)):
            passed = thresholds[found[lane] + step - one] < values[np.uint64(lane) * stride]
            found[lane] += step * np.uint64(passed)
        step >>= one
    for lane in range(len(found)):
        value = values[np.uint64(lane) * stride]
        if arity:
            found[lane] = 1 + int(value) if 0 <= value < arity and value == int(value) else 0
        else:
            found[lane] = (found[lane] + one) * np.uint64(value == value)


@generic
def bin_of(bins: np.ndarray, row: int, column: int, columns: int) -> np.int64:
    found = np.int64(bins[np.uint64(row), np.uint64(column)])
    if columns < bins.shape[1] and columns + column < bins.shape[1]:  # the first is hoisted
        found |= np.int64(bins[np.uint64(row), np.uint64(columns + column)]) << 8
    return found
