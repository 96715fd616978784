"""The classes that each level of a category holds in one node.

With many levels and many classes nearly all cells of a histogram are zero. A search that reads
only the listed ones costs the node's rows, not its levels times its classes.
"""

from typing import NamedTuple

import numpy as np

from sparkml_ext._core.jit import helper
from sparkml_ext._core.tree.bagging import class_of, row_of
from sparkml_ext._core.tree.binning import bin_of
from sparkml_ext._core.tree.histogram import list_marked
from sparkml_ext._core.tree.rules import FIRST_OUTPUT, Rules

# With more than two classes no single order is sure to hold the best subset of levels.
_MAX_LEVELS_TRIED_IN_FULL = 8


class ClassLists(NamedTuple):
    """Scratch space for one column. Both ways of filling it give the same lists."""

    channels: np.ndarray  # int32: each level's non-zero outputs, ascending
    starts: np.ndarray  # int64, (bins,): of a filled bin's list
    stops: np.ndarray
    marks: np.ndarray  # int64, (bins, words): a bit for each channel; all zero between uses

    @classmethod
    def allocate(cls, rules: Rules) -> "ClassLists":
        has_many_classes = rules.channels > FIRST_OUTPUT + 2
        bin_count = int(rules.bin_counts[rules.categorical & has_many_classes].max(initial=0))
        return cls(
            np.empty(bin_count * rules.channels, np.int32),  # unwritten pages take no memory
            np.empty(bin_count, np.int64),
            np.empty(bin_count, np.int64),
            np.zeros((bin_count, (rules.channels + 63) >> 6), np.int64),
        )


@helper
def needs_class_lists(column: int, level_count: int, outputs: np.ndarray, rules: Rules) -> bool:
    """Return whether a node's search of `column` reads `ClassLists`."""
    is_large = len(outputs) > 2 and level_count > _MAX_LEVELS_TRIED_IN_FULL
    return is_large and rules.categorical[column]


@helper
def list_from_cells(
    cells: np.ndarray, levels: np.ndarray, outputs: np.ndarray, lists: ClassLists
) -> None:
    """Fill `lists` from a column's histogram, whose filled bins are `levels`."""
    size = 0
    for level in levels:
        lists.starts[level] = size
        for channel in outputs:
            lists.channels[size] = channel
            size += int(cells[level, channel] > 0)
        lists.stops[level] = size


@helper
def list_from_entries(
    bins: np.ndarray,
    entries: np.ndarray,
    column: int,
    levels: np.ndarray,
    rules: Rules,
    lists: ClassLists,
) -> None:
    """Fill `lists` from a node's rows, which is faster if they are fewer than the cells."""
    for entry in entries:
        level = bin_of(bins, row_of(entry), column, len(rules.bin_counts))
        channel = FIRST_OUTPUT + class_of(entry)
        lists.marks[level, channel >> 6] |= 1 << (channel & 63)
    size = 0
    for level in levels:
        lists.starts[level] = size
        size += list_marked(lists.marks[level], rules.channels, lists.channels[size:])
        lists.stops[level] = size
