"""How the kernels read sparse bins: at the cost of what is stored, however wide the rows are.

A large node goes through the drawn columns, and a small one through its own rows. The bin of zero
gets what the stored values leave of the node's totals.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csc_matrix, csr_matrix

from sparkml_ext._core.jit import frozen, helper
from sparkml_ext._core.tree import histogram
from sparkml_ext._core.tree.bagging import class_of, count_of, row_of
from sparkml_ext._core.tree.binning import bin_of
from sparkml_ext._core.tree.dense import columns_to_try, dense_column, rows_of_node
from sparkml_ext._core.tree.drawing import Draw, draw_columns, inverse_of, steps_of
from sparkml_ext._core.tree.rows import Rows
from sparkml_ext._core.tree.rules import COUNT, FIRST_OUTPUT, WEIGHT, Rules

# Costs, in visits of a stored value.
_LOOKUP_COST = 24
_COLUMN_COST = 24


class _Lines(NamedTuple):
    """Rows, or columns, as scipy compresses them."""

    starts: np.ndarray
    indices: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, bins: csr_matrix | csc_matrix) -> "_Lines":
        return cls(frozen(bins.indptr, np.int64), frozen(bins.indices, np.int32), frozen(bins.data))


class SparseBins(NamedTuple):
    by_row: _Lines
    zeros: np.ndarray

    @classmethod
    def of(cls, bins: csr_matrix, zeros: np.ndarray) -> "SparseBins":
        return cls(_Lines.of(bins), frozen(zeros))


class SparseReader(NamedTuple):
    """Within a kernel it also stands in `Rows.bins`, so that the generic helpers find it."""

    bins: SparseBins
    by_column: _Lines
    labels: np.ndarray
    weights: np.ndarray
    # A node's entries get consecutive tickets, above all earlier ones. So a row's ticket tells
    # whether it is in the node, and where, and none need be cleared.
    tickets: np.ndarray  # (rows,)
    own_tickets: np.ndarray  # (2,) where those of the current node start and stop
    hits: np.ndarray  # (rows, 2), see `_find_stored`
    one_column: np.ndarray  # (rows, 1)
    turns: np.ndarray  # a bit for each column; all zero between nodes

    @classmethod
    def of(cls, rows: Rows, zeros: np.ndarray) -> "SparseReader":
        count, columns = rows.bins.shape
        return cls(
            SparseBins.of(rows.bins, zeros),
            _Lines.of(rows.bins.tocsc()),
            frozen(rows.labels),
            frozen(rows.weights),
            np.full(count, -1, np.int64),
            np.zeros(2, np.int64),
            np.empty((count, 2), np.uint32),
            np.empty((count, 1), np.uint16),
            np.zeros(columns // 64 + 1, np.int64),
        )


@bin_of.register(SparseBins)
def _bin_of(bins: SparseBins, row: int, column: int, columns: int) -> np.int64:
    starts, indices, values = bins.by_row
    at, size = np.uint64(starts[row]), np.uint64(starts[row + 1] - starts[row])
    if size == 0:
        return np.int64(bins.zeros[column])
    while size > 1:
        half = size >> np.uint64(1)
        at += half * np.uint64(indices[at + half] <= column)
        size -= half
    return np.int64(bins.zeros[column]) ^ np.int64(values[at]) * (indices[at] == column)


@bin_of.register(SparseReader)
def _readers_bin_of(reader: SparseReader, row: int, column: int, columns: int) -> np.int64:
    return bin_of(reader.bins, row, column, columns)


@rows_of_node.register(SparseReader)
def _rows_of_node(reader: SparseReader, entries: np.ndarray) -> Rows:
    first = reader.own_tickets[1]
    reader.own_tickets[0], reader.own_tickets[1] = first, first + len(entries)
    for at in range(len(entries)):
        reader.tickets[np.uint64(row_of(entries[at]))] = first + at
    return Rows(reader, reader.labels, reader.weights)


@columns_to_try.register(SparseReader)
def _columns_to_try(
    reader: SparseReader, entries: np.ndarray, key: np.uint64, tried: int, stop: int, draw: Draw
) -> int:
    starts, indices, _ = reader.bins.by_row
    if len(entries) * (len(indices) / len(reader.tickets)) > _COLUMN_COST * (stop - tried):
        return _drop_absent(reader, draw.drawn[: draw_columns(key, tried, stop, draw)])
    count = len(draw.deck)  # at least MANY_COLUMNS, so `draw_columns` steps through them too
    start, stride = steps_of(key, count)
    inverse = inverse_of(stride, count)
    for entry in entries:
        for column in indices[starts[row_of(entry)] : starts[row_of(entry) + 1]]:
            turn = np.int64(np.uint64((column + count - start) * inverse) % np.uint64(count))
            if tried <= turn < stop:
                reader.turns[turn >> 6] |= 1 << (turn & 63)
    drawn = draw.drawn[: histogram.list_marked(reader.turns, stop, draw.drawn)]
    for at in range(len(drawn)):
        drawn[at] = (start + drawn[at] * stride) % count
    return len(drawn)


@helper
def _drop_absent(reader: SparseReader, columns: np.ndarray) -> int:
    """Keep, at the front, the columns that the node has a value in or that are long to check."""
    starts, rows, _ = reader.by_column
    first, size = reader.own_tickets[0], 0
    for column in columns:
        own = rows[starts[column] : starts[column + 1]]
        present = len(own) > _COLUMN_COST
        if not present:
            for row in own:
                present |= reader.tickets[np.uint64(row)] >= first
        if present:
            columns[size] = column
            size += 1
    return size


@helper
def _find_stored(reader: SparseReader, entries: np.ndarray, column: int) -> np.uint64:
    """Begin `hits` with the place and the bin of each entry that is not zero here. Counts them."""
    starts, rows, values = reader.by_column
    hits, zero, size = reader.hits, reader.bins.zeros[column], np.uint64(0)
    if starts[column + 1] - starts[column] > _LOOKUP_COST * len(entries):
        for at in range(len(entries)):
            found = bin_of(reader.bins, row_of(entries[at]), column, len(reader.bins.zeros))
            if found != zero:
                hits[size, 0], hits[size, 1] = at, found
                size += np.uint64(1)
    else:
        first = reader.own_tickets[0]
        for stored in range(np.uint64(starts[column]), np.uint64(starts[column + 1])):
            place = reader.tickets[np.uint64(rows[stored])] - first
            if place >= 0:
                hits[size, 0], hits[size, 1] = place, values[stored] ^ zero
                size += np.uint64(1)
    return size


@histogram.fill.register(SparseReader)
def _fill(
    reader: SparseReader,
    entries: np.ndarray,
    amounts: np.ndarray,
    totals: np.ndarray,
    columns: np.ndarray,
    starts: np.ndarray,
    rules: Rules,
    cells: np.ndarray,
) -> None:
    counts_suffice = histogram.counts_suffice(len(entries), rules)
    for k in range(len(columns)):
        own, zero = cells[starts[k] :], rules.zeros[columns[k]]
        for channel in range(rules.channels):
            own[zero, channel] += totals[channel]
        for hit in range(_find_stored(reader, entries, columns[k])):
            at, found = reader.hits[hit, 0], reader.hits[hit, 1]
            count, channel = count_of(entries[at]), FIRST_OUTPUT + class_of(entries[at])
            weight, output = (count, count) if counts_suffice else (amounts[at, 0], amounts[at, 1])
            for place, amount in ((COUNT, count), (WEIGHT, weight), (channel, output)):
                own[found, place] += amount
                own[zero, place] -= amount


@dense_column.register(SparseReader)
def _dense_column(
    reader: SparseReader, entries: np.ndarray, column: int
) -> tuple[np.ndarray, np.int64]:
    hits, one_column, zero = reader.hits, reader.one_column, reader.bins.zeros[column]
    for at in range(len(entries)):
        one_column[np.uint64(row_of(entries[at])), 0] = zero
    for hit in range(_find_stored(reader, entries, column)):
        one_column[row_of(entries[hits[hit, 0]]), 0] = hits[hit, 1]
    return one_column, np.int64(0)
