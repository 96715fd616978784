"""How a growing node reads dense bins. `sparse` has its own version of each generic helper."""

from typing import NamedTuple

import numpy as np

from sparkml_ext._core.jit import frozen, generic, helper, prefetch_row
from sparkml_ext._core.tree.bagging import ROW_MASK, row_of
from sparkml_ext._core.tree.drawing import Draw, draw_columns
from sparkml_ext._core.tree.histogram import LOOK_AHEAD
from sparkml_ext._core.tree.rows import Rows

_BEYOND_THE_CACHE = 2**23  # bytes
_LARGE_NODE = 12  # holds more than one in so many rows
_GATHERED = ROW_MASK + 1  # marks an entry whose row is one of `near`


class DenseReader(NamedTuple):
    """Beyond the processor's cache, waiting for memory is most of a node's cost.

    So a large node reads a copy in which each column's bins lie together. Any other gathers its
    rows into `near`, where its whole subtree then finds them.
    """

    rows: Rows
    transposed: np.ndarray  # both are empty if the rows are read where they lie
    near: Rows

    @classmethod
    def of(cls, rows: Rows, may_copy: bool) -> "DenseReader":
        bins = rows.bins if may_copy and rows.nbytes >= _BEYOND_THE_CACHE else rows.bins[:0]
        transposed = np.empty(bins.shape[::-1], np.uint8)
        for start in range(0, len(bins), 256):  # in strips that stay in cache
            transposed[:, start : start + 256] = bins[start : start + 256].T
        near = rows.take(np.arange(len(bins) // _LARGE_NODE))
        own = Rows(*map(frozen, rows))
        return cls(own, transposed, Rows(*(array.copy() for array in near)))


@generic
def rows_of_node(reader: DenseReader, entries: np.ndarray) -> Rows:
    """What the entries of a node refer to. They may be renumbered for it."""
    bins, labels, weights = reader.rows
    if len(entries) <= len(reader.near.bins):
        if len(entries) and not entries[0] & _GATHERED:
            _gather(reader.rows, entries, reader.near)
        bins, labels, weights = reader.near
    elif reader.transposed.size:
        bins = reader.transposed.T
    return Rows(bins, labels, weights)


@helper
def _gather(rows: Rows, entries: np.ndarray, near: Rows) -> None:
    width = rows.bins.shape[1]
    for at in range(len(entries)):
        coming = row_of(entries[min(at + LOOK_AHEAD, len(entries) - 1)])
        prefetch_row(rows.bins, coming, np.int64(0))
        prefetch_row(rows.bins, coming, width - 1)
        row = np.uint64(row_of(entries[at]))
        for byte in range(width):
            near.bins[at, byte] = rows.bins[row, byte]
    for at in range(len(entries)):
        row = np.uint64(row_of(entries[at]))
        if len(rows.labels):
            near.labels[at] = rows.labels[row]
        if len(rows.weights):
            near.weights[at] = rows.weights[row]
        entries[at] = entries[at] & ~ROW_MASK | _GATHERED | at


@generic
def columns_to_try(
    bins: np.ndarray, entries: np.ndarray, key: np.uint64, tried: int, stop: int, draw: Draw
) -> int:
    """As `draw_columns`, but a column that is known to be constant here may be left out."""
    return draw_columns(key, tried, stop, draw)


@generic
def dense_column(bins: np.ndarray, entries: np.ndarray, column: int) -> tuple[np.ndarray, int]:
    """Dense bins that hold this column for the node's rows, and its place in them."""
    return bins, column
