"""Subsets of a matrix's columns, so that memory depends on the columns that occur.

A selection is a sorted int64 array of distinct column indices, or None for all columns.
"""

from collections.abc import Iterable

import numpy as np
from scipy import sparse

from sparkml_ext._core.arrays import offsets_of
from sparkml_ext._core.features.matrix import Entries, Matrix, entries_of
from sparkml_ext._core.jit import frozen, helper, kernel

# Up to this width, every column is kept. It exceeds the widths that contributions and SQL
# expressions support, so those never see a selection.
MAX_UNSELECTED_WIDTH = 2**14


def select_columns(index_arrays: Iterable[np.ndarray | None], width: int) -> np.ndarray | None:
    """Return the union of `index_arrays`, or None if that would not halve `width`."""
    if width <= MAX_UNSELECTED_WIDTH:
        return None
    is_selected = np.zeros(width, bool)
    is_selected[0] = True  # a model needs at least one input
    for indices in index_arrays:
        if indices is None:
            return None
        is_selected[indices] = True
    return np.flatnonzero(is_selected) if 2 * np.count_nonzero(is_selected) <= width else None


def list_columns(selection: np.ndarray | None, width: int) -> np.ndarray:
    return np.arange(width) if selection is None else selection


def find_positions(selection: np.ndarray | None, columns: np.ndarray) -> np.ndarray:
    """Return the position of each of `columns` in `selection`, or -1 if it is not selected."""
    if selection is None:
        return columns
    positions = np.minimum(np.searchsorted(selection, columns), len(selection) - 1)
    return np.where(selection[positions] == columns, positions, -1)


def take_rows(values: np.ndarray, selection: np.ndarray | None, columns: np.ndarray) -> np.ndarray:
    """From `values`, with a row per selected column, take `columns`; unselected ones give zeros."""
    positions = find_positions(selection, columns)
    taken = values[positions]
    taken[positions < 0] = 0
    return taken


def check_selection(selection: np.ndarray | None, width: int) -> None:
    if selection is not None and not (
        width > MAX_UNSELECTED_WIDTH
        and len(selection)
        and (np.diff(selection, prepend=-1, append=width) > 0).all()
    ):
        raise ValueError(f"selected_columns is not an increasing subset of {width:,} columns")


class ColumnSelector:
    """Drops the unselected columns of matrices. Its index takes two bits per column."""

    def __init__(self, selection: np.ndarray, width: int) -> None:
        self._selection = selection
        words, word_count = selection >> 5, (width >> 5) + 1
        bits = np.bincount(words, 1 << (selection & 31), word_count).astype(np.int64)
        self._index = frozen(offsets_of(np.bincount(words, None, word_count))[:-1] << 32 | bits)

    def apply(self, matrix: Matrix) -> Matrix:
        if isinstance(matrix, np.ndarray):
            return matrix.take(self._selection, axis=1)
        entries = entries_of(matrix)
        values, positions = np.empty(matrix.nnz), np.empty(matrix.nnz, np.int32)
        offsets = np.zeros(matrix.shape[0] + 1, np.int32)
        _select_entries(entries, self._index, values, positions, offsets)
        kept, shape = slice(offsets[-1]), (matrix.shape[0], len(self._selection))
        return sparse.csr_matrix((values[kept], positions[kept], offsets), shape)


@kernel
def _select_entries(
    entries: Entries,
    index: np.ndarray,
    values: np.ndarray,
    positions: np.ndarray,
    offsets: np.ndarray,
) -> None:
    """Write the entries in selected columns to the CSR arrays `values`, `positions`, `offsets`.

    index : int64, one word per 32 columns; a bit per selected column in the low half, and the
        number of selected columns before the word in the high half
    """
    count = 0
    for row in range(len(offsets) - 1):
        for entry in range(entries.offsets[row], entries.offsets[row + 1]):
            column = np.int64(entries.features[np.uint64(entry)])
            word, bit = index[np.uint64(column >> 5)], column & 31
            values[np.uint64(count)] = entries.values[np.uint64(entry)]
            positions[np.uint64(count)] = (word >> 32) + _count_bits(word & ((1 << bit) - 1))
            count += (word >> bit) & 1
        offsets[row + 1] = count


@helper
def _count_bits(bits: int) -> int:
    """Return the population count of a value below 2**32."""
    bits -= (bits >> 1) & 0x55555555
    bits = (bits & 0x33333333) + ((bits >> 2) & 0x33333333)
    return (((bits + (bits >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24) & 0xFF
