"""A block of features: a C-ordered float64 array, or CSR when any input row was sparse."""

from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import sparse

from sparkml_ext._core.jit import frozen, helper, prefetch_row

Matrix: TypeAlias = np.ndarray | sparse.csr_matrix


class Entries(NamedTuple):
    """Either kind of matrix as kernels read it. Row r is `values[offsets[r]:offsets[r + 1]]`."""

    values: np.ndarray
    offsets: np.ndarray
    features: np.ndarray  # of each value; unused when dense
    dense: bool


def entries_of(matrix: Matrix, dtype: type = np.float64) -> Entries:
    if isinstance(matrix, np.ndarray):
        offsets = np.arange(len(matrix) + 1, dtype=np.int64) * matrix.shape[1]
        no_features = frozen(np.empty(0, np.int32))
        return Entries(frozen(matrix.ravel(), dtype), frozen(offsets), no_features, True)
    return Entries(
        frozen(matrix.data, dtype),
        frozen(matrix.indptr, np.int64),
        frozen(matrix.indices, np.int32),
        False,
    )


@helper
def look_ahead(entries: Entries, at: int, table: np.ndarray) -> None:
    """Start loading a coming entry's row of a table by column. Sparse columns lie far apart."""
    coming = np.uint64(at) + np.uint64(64)
    if coming < np.uint64(len(entries.features)):
        prefetch_row(table, np.int64(entries.features[coming]), 0)


def dense(matrix: Matrix) -> np.ndarray:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def filled(matrix: Matrix, means: np.ndarray) -> Matrix:
    """A copy in which each column's mean stands in for its missing values."""
    if isinstance(matrix, np.ndarray):
        return np.where(np.isnan(matrix), means, matrix)
    matrix = matrix.copy()
    missing = np.isnan(matrix.data)
    matrix.data[missing] = means[matrix.indices[missing]]
    return matrix


def finite_rows(matrix: Matrix) -> np.ndarray | None:
    """Which rows hold no infinity, or None if all do not."""
    infinite = np.isinf(matrix if isinstance(matrix, np.ndarray) else matrix.data)
    if not infinite.any():
        return None
    if isinstance(matrix, np.ndarray):
        return np.asarray(~infinite.any(axis=1))
    return np.diff(np.cumsum(np.append(0, infinite))[matrix.indptr]) == 0


def side_by_side(parts: list[Matrix]) -> Matrix:
    if len(parts) == 1:
        return parts[0]
    if all(isinstance(part, np.ndarray) for part in parts):
        return np.concatenate(parts, axis=1)
    return sparse.hstack([sparse.csr_matrix(part) for part in parts], format="csr")


def stacked(parts: list[Matrix]) -> Matrix:
    if all(isinstance(part, np.ndarray) for part in parts):
        return np.concatenate(parts)
    return sparse.vstack([sparse.csr_matrix(part) for part in parts], format="csr")
