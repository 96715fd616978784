"""Sums of a node's rows: in total, and by column and bin.

A histogram is (cells, channels) int64. The bins of the node's columns lie end to end.
"""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from sparkml_ext._core.jit import generic, helper, prefetch_row
from sparkml_ext._core.tree.bagging import class_of, count_of, row_of
from sparkml_ext._core.tree.binning import bin_of
from sparkml_ext._core.tree.rows import Rows
from sparkml_ext._core.tree.rules import COUNT, FIRST_OUTPUT, WEIGHT, Rules

# A node's *spread*: four floats that tell whether its labels differ, and how noisy its means are.
WEIGHT_SQUARES, LABEL_SQUARES, LOWEST, HIGHEST = range(4)

# A node's rows are scattered in memory, so each is requested this many entries before its turn.
LOOK_AHEAD = 48
_RUN = 4096  # entries whose rows stay in cache from one column to the next


def empty_spreads(nodes: int) -> np.ndarray:
    return np.tile([0.0, 0.0, np.inf, -np.inf], (nodes, 1))


@helper
def weigh(
    rows: Rows, entries: np.ndarray, rules: Rules, amounts: np.ndarray, spread: np.ndarray
) -> None:
    """Write what each entry adds to WEIGHT and to its output into `amounts`; add to `spread`."""
    weight_squares = label_squares = 0.0
    lowest, highest = spread[LOWEST], spread[HIGHEST]
    for at in range(len(entries)):
        row, count = row_of(entries[at]), count_of(entries[at])
        weight = rows.weights[row] if rules.weighted else 1.0
        output = weight
        if rules.regression:
            label = rows.labels[row]
            output = np.rint(weight * label)
            size = min(abs(label), rules.square_limit)
            label_squares += count * np.rint(weight * size * size * rules.label_square_scale)
            lowest, highest = min(lowest, label), max(highest, label)
        weight_squares += count * np.rint(weight * weight * rules.weight_square_scale)
        amounts[at, 0] = count * int(weight)
        amounts[at, 1] = count * int(output)
    spread[WEIGHT_SQUARES] += weight_squares
    spread[LABEL_SQUARES] += label_squares
    spread[LOWEST], spread[HIGHEST] = lowest, highest


@helper
def estimate_variance(totals: np.ndarray, spread: np.ndarray, rules: Rules) -> float:
    """Return a regression node's label variance. Its range bounds what clipped squares miss."""
    mean = totals[FIRST_OUTPUT] / totals[WEIGHT]
    variance = spread[LABEL_SQUARES] / rules.label_square_scale / totals[WEIGHT] - mean * mean
    return max(variance, (spread[HIGHEST] - spread[LOWEST]) ** 2 / (2 * totals[COUNT]))


@helper
def add_totals(entries: np.ndarray, amounts: np.ndarray, totals: np.ndarray) -> None:
    count = weight = 0
    for at in range(len(entries)):
        count += count_of(entries[at])
        weight += amounts[at, 0]
        totals[FIRST_OUTPUT + class_of(entries[at])] += amounts[at, 1]
    totals[COUNT] += count
    totals[WEIGHT] += weight


@helper
def lay_out(columns: np.ndarray, rules: Rules, starts: np.ndarray) -> int:
    """Write each column's first cell into `starts`, and return the number of cells."""
    cells = 0
    for at in range(len(columns)):
        starts[at] = cells
        cells += rules.bin_counts[columns[at]]
    return cells


@helper
def counts_suffice(size: int, rules: Rules) -> bool:
    """Whether `fill` will read no amounts for a node of this many entries.

    Without weights, a bin's count and weight are the sum of its classes. For a large node,
    summing them once a bin is cheaper than adding to them once a row.
    """
    return not (rules.regression or rules.weighted) and size > 64 * rules.channels


@helper
def _add(
    cells: np.ndarray, found: int, entry: int, weight: int, output: int, classes_only: bool
) -> None:
    channel = np.uint64(FIRST_OUTPUT + class_of(entry))
    if classes_only:
        cells[found, channel] += count_of(entry)
    else:
        cells[found, COUNT] += count_of(entry)
        cells[found, WEIGHT] += weight
        cells[found, channel] += output


@generic
def fill(
    bins: np.ndarray,
    entries: np.ndarray,
    amounts: np.ndarray,
    totals: np.ndarray,
    columns: np.ndarray,
    starts: np.ndarray,
    rules: Rules,
    histogram: np.ndarray,
) -> None:
    """Add the entries, which sum to `totals`, to the histogram of `columns`.

    Columns go three at a time, since three fit the registers and their additions overlap.
    """
    width, last = len(rules.bin_counts), len(entries) - 1
    classes_only = counts_suffice(len(entries), rules)
    in_threes = len(columns) // 3 * 3 if bins.shape[1] == width else 0
    by_rows = bins.strides[1] == 1
    for first in range(0, len(entries), _RUN):
        run, own = entries[first : first + _RUN], amounts[first:]
        for k in range(0, in_threes, 3):
            a, b, c = np.uint64(columns[k]), np.uint64(columns[k + 1]), np.uint64(columns[k + 2])
            of_a, of_b = histogram[starts[k] :], histogram[starts[k + 1] :]
            of_c = histogram[starts[k + 2] :]
            for at in range(len(run)):
                if by_rows:
                    coming = entries[np.uint64(min(first + at + LOOK_AHEAD, last))]
                    prefetch_row(bins, row_of(coming), columns[k])
                entry, weight, output = run[at], own[at, 0], own[at, 1]
                row = np.uint64(row_of(entry))
                in_a, in_b, in_c = bins[row, a], bins[row, b], bins[row, c]
                _add(of_a, in_a, entry, weight, output, classes_only)
                _add(of_b, in_b, entry, weight, output, classes_only)
                _add(of_c, in_c, entry, weight, output, classes_only)
        for k in range(in_threes, len(columns)):
            cells, column = histogram[starts[k] :], columns[k]
            for at in range(len(run)):
                found = np.uint64(bin_of(bins, row_of(run[at]), column, width))
                _add(cells, found, run[at], own[at, 0], own[at, 1], classes_only)
    if classes_only:
        for at in range(len(histogram)):
            count = 0
            for channel in range(FIRST_OUTPUT, rules.channels):
                count += histogram[at, channel]
            histogram[at, COUNT] = histogram[at, WEIGHT] = count


@helper
def list_filled(cells: np.ndarray, filled: np.ndarray) -> int:
    """List the bins of one column that hold rows, in order, and return how many there are."""
    size = 0
    for at in range(len(cells)):
        filled[size] = at
        size += cells[at, COUNT] > 0
    return size


@helper
def list_touched(
    bins: np.ndarray,
    entries: np.ndarray,
    column: int,
    rules: Rules,
    marks: np.ndarray,
    filled: np.ndarray,
) -> int:
    """`list_filled` for a node with far fewer rows than bins. `marks` is left all zero."""
    for at in range(len(entries)):
        found = bin_of(bins, row_of(entries[at]), column, len(rules.bin_counts))
        marks[found >> 6] |= 1 << (found & 63)
    return list_marked(marks, rules.bin_counts[column], filled)


@helper
def list_marked(marks: np.ndarray, count: int, marked: np.ndarray) -> int:
    """List which of the first `count` bits are set, clear them, and return how many they were."""
    size = 0
    for word in range((count + 63) >> 6):
        bits = marks[word]
        marks[word] = 0
        while bits:
            marked[size] = word * 64 + trailing_zeros(bits)
            size += 1
            bits &= bits - 1
    return size
