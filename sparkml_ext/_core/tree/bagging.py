"""Which rows a tree sees.

A tree's bag is an array of *entries*. One int64 holds a row's index, its class and how often it
was drawn, so that the hot loops read and move a single word.
"""

import math

import numpy as np

from sparkml_ext._core.arrays import ranges
from sparkml_ext._core.hashing import combine
from sparkml_ext._core.jit import frozen, helper, kernel
from sparkml_ext._core.tree.rows import MAX_COPIES, RowGroups

ROW_MASK = 2**31 - 1  # the next bit is left to `dense`
_MAX_COUNT = 160  # twelve standard deviations above the mean draw of the largest group


@helper
def row_of(entry: int) -> int:
    return entry & ROW_MASK


@helper
def class_of(entry: int) -> int:
    return entry >> 32 & 0xFFFF


@helper
def count_of(entry: int) -> int:
    return entry >> 48


class Bagging:
    """Draws for m copies of a row: Poisson(m * rate), or Binomial(m, rate) if not replaced.

    Copies of one observation share the draw of a single row.
    """

    def __init__(self, rate: float, replace: bool, classification: bool) -> None:
        self.replace, self.classification = replace, classification
        copies, count = np.arange(MAX_COPIES + 1)[:, None], np.arange(_MAX_COUNT + 1)
        if replace:
            factorials = np.cumprod(np.maximum(count, 1.0))
            chances = np.exp(-copies * rate) * (copies * rate) ** count.astype(float) / factorials
        else:
            ways = np.vectorize(math.comb, otypes=[float])(copies, count)
            chances = ways * rate**count * (1 - rate) ** np.maximum(copies - count, 0)
        # A row is drawn more than c times when its 53-bit hash reaches limits[copies, c].
        cumulative = np.cumsum(chances, axis=1)
        self.limits = np.rint(cumulative / cumulative[:, -1:] * 2.0**53).astype(np.int64)

    def draw(self, groups: RowGroups, tree_key: np.uint64) -> np.ndarray:
        """One tree's entries, in row order."""
        entries = np.empty(len(groups.keys) + 1, np.int64)
        arrays = map(frozen, (*groups[1:], groups.rows.labels, self.limits))
        return entries[: _draw(*arrays, self.classification, np.uint64(tree_key), entries)]

    def mask_undrawn(self, groups: RowGroups, tree_key: np.uint64) -> np.ndarray:
        """Return a uint64 for each group, with a bit set for each copy on which no draw fell."""
        masks = ~np.uint64(0) >> (MAX_COPIES - groups.copies).astype(np.uint64)
        inputs = (self.draw(groups, tree_key), *groups[1:])
        _clear_drawn(*map(frozen, inputs), self.replace, np.uint64(tree_key), masks)
        return np.asarray(masks)

    def left_out(self, groups: RowGroups, tree_key: np.uint64) -> np.ndarray:
        """The copies on which no draw fell. They are numbered group after group."""
        masks = self.mask_undrawn(groups, tree_key).repeat(groups.copies)
        return np.flatnonzero(masks >> ranges(0, groups.copies).astype(np.uint64) & np.uint64(1))


@kernel
def _draw(
    keys: np.ndarray,
    copies: np.ndarray,
    observation_keys: np.ndarray,
    labels: np.ndarray,
    limits: np.ndarray,
    classification: bool,
    tree_key: np.uint64,
    entries: np.ndarray,
) -> int:
    size = 0
    for row in range(len(keys)):
        key, event_count, event_rows = keys[row], np.uint64(copies[row]), np.int64(1)
        if observation_keys[row]:
            key, event_count = np.uint64(observation_keys[row]), np.uint64(1)
            event_rows = np.int64(copies[row])
        chance = np.int64(combine(key ^ tree_key, np.int64(0)) >> np.uint64(11))
        steps = limits[event_count]
        count = 0
        for step in range(4):  # nearly every draw ends here, without a branch
            count += chance >= steps[step]
        while chance >= steps[count]:
            count += 1
        rank = int(labels[row]) if classification else 0
        entries[size] = count * event_rows << 48 | rank << 32 | row
        size += count > 0
    return size


@kernel
def _clear_drawn(
    entries: np.ndarray,
    keys: np.ndarray,
    copies: np.ndarray,
    observation_keys: np.ndarray,
    replace: bool,
    tree_key: np.uint64,
    masks: np.ndarray,
) -> None:
    """Clear in `masks` the bit of the copy on which each draw of `entries` fell."""
    for entry in entries:
        row = row_of(entry)
        if observation_keys[row] or copies[row] == 1:
            masks[row] = 0
            continue
        for turn in range(count_of(entry)):
            chance = combine(keys[row] ^ tree_key, 1 + turn * replace) >> np.uint64(2)
            masks[row] &= ~(np.uint64(1) << np.uint64((np.int64(chance) + turn) % copies[row]))
