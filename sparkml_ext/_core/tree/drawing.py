"""Which columns a node sees: the start of its own order of them all.

Few columns are shuffled. Many are stepped through, from a random start by a random stride, since
that order can also be read backwards: a sparse node asks when the turn of its few columns comes.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from sparkml_ext._core.hashing import combine
from sparkml_ext._core.jit import helper

MANY_COLUMNS = 256


class Draw(NamedTuple):
    """Scratch space, with a place for each column."""

    deck: np.ndarray  # 0, 1, 2, ... between draws
    swaps: np.ndarray
    drawn: np.ndarray
    starts: np.ndarray  # of the drawn columns' cells in a histogram

    @classmethod
    def allocate(cls, columns: int) -> "Draw":
        return cls(*(np.arange(columns, dtype=np.int64) for _ in cls._fields))


@helper
def next_stop(tried: int, per_node: int, columns: int) -> int:
    """How many columns a node will have tried after its next draw.

    A node whose columns offer no split draws again. Doubling keeps the number of draws small.
    """
    return min(columns, max(per_node, 2 * tried))


@helper
def draw_columns(node_key: np.uint64, tried: int, stop: int, draw: Draw) -> int:
    """Begin `draw.drawn` with the columns whose turns are from `tried` to `stop`. Counts them."""
    deck, swaps, drawn, count = draw.deck, draw.swaps, draw.drawn, len(draw.deck)
    if count >= MANY_COLUMNS:
        start, stride = steps_of(node_key, count)
        for at in range(tried, stop):
            drawn[at - tried] = (start + at * stride) % count
    else:
        for at in range(stop):
            swaps[at] = other = at + _below(count - at, node_key, at)
            drawn[max(at - tried, 0)] = deck[other]
            deck[other] = deck[at]
        for at in range(stop):
            deck[swaps[at]] = swaps[at]
    return stop - tried


@helper
def steps_of(node_key: np.uint64, count: int) -> tuple[int, int]:
    """A start, and a stride that reaches every column."""
    attempt = np.int64(1)
    while math.gcd(_below(count, node_key, attempt), count) > 1:
        attempt += 1
    return _below(count, node_key, np.int64(0)), _below(count, node_key, attempt)


@helper
def inverse_of(stride: int, count: int) -> int:
    """What turns a distance from the start into a turn, modulo `count`. By Euclid's algorithm."""
    larger, smaller, before, factor = count, stride, 0, 1
    while smaller > 1:
        before, factor = factor, before - larger // smaller * factor
        larger, smaller = smaller, larger % smaller
    return factor % count


@helper
def _below(limit: int, node_key: np.uint64, ordinal: int) -> Any:
    chance = np.int64(combine(node_key, ordinal + 2) >> np.uint64(33))  # 0 and 1 key the children
    return chance * limit >> 31
