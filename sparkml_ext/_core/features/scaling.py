"""Features as gradient methods want them: of size about 1, with nothing missing, in float32."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from sparkml_ext._core.features.matrix import Entries, Matrix, entries_of, filled, look_ahead
from sparkml_ext._core.features.moments import Moments
from sparkml_ext._core.features.selection import take_rows
from sparkml_ext._core.jit import frozen, helper, kernel
from sparkml_ext._core.records import FieldsOnly

_ALWAYS_DENSE_WIDTH = 32
_DENSE_FROM = 0.25


@dataclass(frozen=True)
class Scaling(FieldsOnly):
    """A column becomes (value - shift) / scale, and a missing value counts as the mean."""

    means: np.ndarray
    shifts: np.ndarray
    scales: np.ndarray
    dense: bool

    @classmethod
    def of(cls, moments: Moments, centre: bool) -> "Scaling":
        """Sparse data stays sparse: only columns that are mostly non-zero anyway are centred."""
        means, deviations = moments.summarize_features()
        dense = len(means) <= _ALWAYS_DENSE_WIDTH or moments.densities.mean() >= _DENSE_FROM
        shifts = means * (centre & (dense | (moments.densities > 0.5)))
        scales = np.hypot(deviations, means - shifts)
        # A constant column is divided by its magnitude, so that its rounding errors stay small.
        scales = np.where(scales > 0, scales, np.maximum(np.abs(means), 1))
        return cls(means, shifts, scales, bool(dense))

    def reindex(self, selection: np.ndarray | None, columns: np.ndarray) -> "Scaling":
        """Convert the scaling of `selection` to that of `columns`. New columns are not scaled."""
        means, shifts, scales = (
            take_rows(values, selection, columns)
            for values in (self.means, self.shifts, self.scales)
        )
        dense = self.dense and len(columns) == len(self.means)
        return Scaling(means, shifts, np.where(scales > 0, scales, 1.0), dense)

    def apply(self, features: Matrix, dtype: type = np.float32) -> Matrix:
        rows, tables = features.shape[0], self._tables
        if self.dense:
            scaled: np.ndarray = np.empty(features.shape, dtype)
            if not isinstance(features, np.ndarray):
                scaled[:] = -self.shifts / self.scales
            _scale(entries_of(features), tables, False, scaled.ravel())
            return scaled
        matrix = sparse.csr_matrix(features)
        shifted = self._shifted
        if len(shifted):
            matrix = filled(matrix, self.means)
            each = (np.tile(self.shifts[shifted], rows), np.tile(shifted, rows))
            matrix -= sparse.csr_matrix((*each, np.arange(rows + 1) * len(shifted)), matrix.shape)
        values: np.ndarray = np.empty(matrix.nnz, dtype)
        _scale(entries_of(matrix), tables, True, values)
        return sparse.csr_matrix((values, matrix.indices, matrix.indptr), matrix.shape)

    @cached_property
    def _shifted(self) -> np.ndarray:
        return np.flatnonzero(self.shifts)

    @cached_property
    def _tables(self) -> np.ndarray:
        return frozen(np.stack([1 / self.scales, self.shifts, self.means], axis=1))


@kernel
def _scale(entries: Entries, tables: np.ndarray, in_place: bool, scaled: np.ndarray) -> None:
    """Write each value to its place in a flat dense matrix, or, `in_place`, beside its entry.

    In that case the entries have been shifted already.
    """
    for row in range(len(entries.offsets) - 1):
        start = entries.offsets[row]
        for at in range(start, entries.offsets[row + 1]):
            column = np.uint64(at - start if entries.dense else entries.features[np.uint64(at)])
            look_ahead(entries, at, tables)
            value = entries.values[np.uint64(at)]
            value = tables[column, 2] if np.isnan(value) else value
            if in_place:
                scaled[np.uint64(at)] = _bounded(value * tables[column, 0])
            else:
                place = np.uint64(row * len(tables)) + column
                scaled[place] = _bounded((value - tables[column, 1]) * tables[column, 0])


@helper
def _bounded(value: float) -> float:
    """No training value comes near the bound. It keeps a network's float32 sums finite."""
    return min(max(value, -1e20), 1e20)
