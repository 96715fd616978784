"""Small array operations that numpy lacks."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import numpy as np


def offsets_of(sizes: np.ndarray | list[int]) -> np.ndarray:
    """Where each of several runs starts when they are laid end to end, then their total."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)]).astype(np.int64)


def ranges(starts: np.ndarray | int, sizes: np.ndarray) -> np.ndarray:
    """`arange(start, start + size)` for each pair, joined."""
    offsets = offsets_of(sizes)
    return np.repeat(starts - offsets[:-1], sizes) + np.arange(offsets[-1])


def round_sums(sums: np.ndarray) -> np.ndarray:
    """Return sums of floats without their last digits, which depend on the partitions."""
    mantissas, exponents = np.frexp(sums)
    return np.asarray(np.ldexp(mantissas.astype(np.float32).astype(np.float64), exponents))


def chunks_within(sizes: np.ndarray, budget: float) -> list[slice]:
    """Cut a sequence into runs whose sizes sum to the budget at most. No run is empty."""
    offsets = offsets_of(sizes)
    chunks, start = [], 0
    while start < len(sizes):
        stop = int(np.searchsorted(offsets, offsets[start] + budget, side="right")) - 1
        chunks.append(slice(start, max(stop, start + 1)))
        start = chunks[-1].stop
    return chunks


def gathered(
    pieces: Iterable[Any], size: int, kind: Callable[[Any], Hashable] = type
) -> Iterator[list[Any]]:
    """Lists of pieces of one kind. Each ends as soon as its `nbytes` add up to the size."""
    waiting: dict[Hashable, tuple[list[Any], int]] = {}
    for piece in pieces:
        parts, total = waiting.pop(kind(piece), ([], 0))
        parts.append(piece)
        if total + piece.nbytes >= size:
            yield parts
        else:
            waiting[kind(piece)] = parts, total + piece.nbytes
    yield from (parts for parts, _ in waiting.values())


def indices_by_value(values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each distinct value of some small whole numbers, and where it occurs."""
    values = values.astype(np.min_scalar_type(values.max()))  # narrow types get a radix sort
    order = np.argsort(values, kind="stable")
    for own in np.split(order, np.flatnonzero(np.diff(values[order])) + 1):
        yield int(values[own[0]]), own
