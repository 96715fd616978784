"""Dense bins or sparse ones: which suit the data, and the form in which a kernel takes each."""

from typing import Any

import numpy as np
from scipy.sparse import issparse

from sparkml_ext._core.jit import frozen
from sparkml_ext._core.tree.dense import DenseReader
from sparkml_ext._core.tree.drawing import MANY_COLUMNS
from sparkml_ext._core.tree.rows import Rows
from sparkml_ext._core.tree.sparse import SparseBins, SparseReader

_SPARSE_SHARE = 1 / 16


def suits_sparse(columns: int, stored_per_row: float) -> bool:
    return columns >= MANY_COLUMNS and stored_per_row <= columns * _SPARSE_SHARE


def sparse_row_bytes(stored_per_row: float) -> int:
    """A `SparseReader` holds each value's index and bin twice, and 26 bytes for each row."""
    return round(12 * stored_per_row) + 26


def for_walking(bins: Any, zeros: np.ndarray) -> np.ndarray | SparseBins:
    return SparseBins.of(bins, zeros) if issparse(bins) else frozen(bins)


def for_growing(rows: Rows, zeros: np.ndarray, may_copy: bool) -> DenseReader | SparseReader:
    return SparseReader.of(rows, zeros) if issparse(rows.bins) else DenseReader.of(rows, may_copy)
