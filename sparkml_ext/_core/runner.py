"""What a distributed algorithm may ask of a cluster.

Algorithms are written once against `Runner` and `Blocks`. Every step must be a pure function of
its input, because Spark may run any task again.
"""

import contextlib
import itertools
import math
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import partial, reduce
from typing import Any, Generic, Protocol, Self, TypeAlias, TypeVar

import numpy as np

from sparkml_ext._core.arrays import chunks_within
from sparkml_ext._core.errors import DataError

T = TypeVar("T")
U = TypeVar("U")
MB = 2**20

Step: TypeAlias = Callable[[int, Iterator[T]], Iterable[U]]
Listener: TypeAlias = Callable[[str, float | None], None]


class Mergeable(Protocol):
    def merge(self, other: Self) -> Self: ...


class State(Mergeable, Protocol):
    def update(self, block: Any, /) -> None: ...


M = TypeVar("M", bound=Mergeable)
S = TypeVar("S", bound=State)


class Shared(Generic[T]):
    """A value that many tasks read. This plain kind travels with the function that uses it."""

    def __init__(self, value: T) -> None:
        self._value = value

    @property
    def value(self) -> T:
        return self._value

    def release(self) -> None:
        """No later task may refer to it."""


class Blocks(ABC, Generic[T]):
    """A lazy, partitioned collection of large items."""

    runner: "Runner"

    @abstractmethod
    def transform(self, step: Step[T, U]) -> "Blocks[U]":
        """Apply `step(partition index, items)` to each partition."""

    @abstractmethod
    def cache(self, checkpoint: bool = False) -> "Blocks[T]":
        """Keep the items once computed, on disk where memory is short.

        If the runner `can_checkpoint`, `checkpoint` also stores them and cuts their lineage.
        """

    @abstractmethod
    def shuffle(self: "Blocks[tuple[int, U]]", partitions: int) -> "Blocks[U]":
        """Send each value to the partition that it is paired with. They arrive in any order."""

    @abstractmethod
    def only(self, partitions: range) -> "Blocks[T]":
        """Some partitions of cached blocks. The others are not read."""

    @abstractmethod
    def _fetch(self) -> list[T]: ...

    def release(self) -> None:
        """Free what the `cache` or `shuffle` that made these blocks holds."""

    def map(self, function: Callable[[T], U]) -> "Blocks[U]":
        return self.transform(lambda _, items: map(function, items))

    def flat_map(self, function: Callable[[T], Iterable[U]]) -> "Blocks[U]":
        return self.transform(lambda _, items: (new for item in items for new in function(item)))

    def collect(self, at_most: float = 0) -> list[T]:
        """All items, in partition order. Give a bound on their bytes if they may be many."""
        if at_most > self.runner.result_bytes:
            return self._collect_in_pieces()
        items = self.transform(_catch_data_errors)._fetch()
        for item in items:
            _raise_if_error(item)
        return items

    def _collect_in_pieces(self) -> list[T]:
        limit = self.runner.result_bytes
        pieces = self.transform(partial(_cut_up, min(limit, 16 * MB))).cache()
        index = pieces.map(lambda piece: (piece[0], len(piece[1]))).collect()

        def fetch() -> Iterator[tuple[tuple[int, ...], bytes]]:
            for chunk in chunks_within(np.array([size for _, size in index]), limit):
                between = partial(_if_between, index[chunk][0][0], index[chunk][-1][0])
                yield from pieces.flat_map(between).collect()

        whole = itertools.groupby(fetch(), lambda piece: piece[0][:2])
        items = [pickle.loads(b"".join(data for _, data in parts)) for _, parts in whole]
        pieces.release()
        return items

    def aggregate(
        self,
        new_state: Callable[[], S],
        depth: int | None = None,
        seal: Callable[[S], S] | None = None,
    ) -> S:
        """Fill one state in each partition, `seal` it for travel, and merge them all."""

        def fill(_: int, items: Iterator[T]) -> Iterator[S]:
            state = new_state()
            for item in items:
                state.update(item)
            yield seal(state) if seal else state

        state = self.transform(fill).merged(depth)
        return new_state() if state is None else state

    def merged(self: "Blocks[M]", depth: int | None = None) -> M | None:
        """All items merged, in a tree of this depth, or of one that suits the partitions."""
        states = self.transform(_catch_data_errors).transform(merge_partition)
        return _raise_if_error(states._merge_all(depth))

    def _merge_all(self, depth: int | None) -> Any:
        return reduce(merge_or_fail, self._fetch(), None)

    def reduce_by_key(
        self: "Blocks[tuple[int, M]]", partitions: int, finish: Callable[[int, M], U]
    ) -> list[U]:
        """Merge the values of each key and apply `finish` there, so only its results return."""

        def merge_and_finish(_: int, pairs: Iterator[tuple[int, M]]) -> Iterator[U]:
            merged: dict[int, M] = {}
            for key, value in pairs:
                merged[key] = merged[key].merge(value) if key in merged else value
            return itertools.starmap(finish, merged.items())

        shuffled = self.map(lambda pair: (pair[0] % partitions, pair)).shuffle(partitions)
        results = shuffled.transform(merge_and_finish).collect()
        shuffled.release()
        return results


class Runner(ABC):
    """A context manager: leaving it frees all that was cached or shared through it."""

    result_bytes = 256 * MB  # the most that one job should return
    can_checkpoint = False
    is_local = False

    def __init__(self, listener: Listener | None = None) -> None:
        self.listener = listener

    @property
    @abstractmethod
    def slots(self) -> int:
        """How many tasks run at once."""

    @property
    @abstractmethod
    def task_bytes(self) -> int:
        """How much data one task can safely be given, by shuffle or by `share`."""

    @abstractmethod
    def tasks(self, count: int) -> Blocks[int]:
        """The numbers below `count`, each in a partition of its own."""

    def share(self, value: T) -> Shared[T]:
        return Shared(value)

    def announce(self, activity: str, done: float | None = None) -> None:
        """Say what the next jobs are for, and what share of the whole work is done."""
        if self.listener:
            self.listener(activity, done)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Leaving it frees what was first cached or shared within it."""
        yield

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: object, _trace: object) -> None:
        return None


def tree_depth(partitions: int) -> int:
    """The depth at which no merge has more than about 16 inputs."""
    return max(1, math.ceil(math.log(max(partitions, 1), 16) - 1e-9))


def merge_or_fail(left: Any, right: Any) -> Any:
    """Merge two states, either of which may be None or a DataError."""
    if left is None or isinstance(right, DataError):
        return right
    if right is None or isinstance(left, DataError):
        return left
    try:
        return left.merge(right)
    except DataError as error:
        return error


def merge_partition(_: int, states: Iterator[Any]) -> list[Any]:
    return [reduce(merge_or_fail, states, None)]


def _catch_data_errors(_: int, items: Iterator[Any]) -> Iterator[Any]:
    """A raised error would be retried, and reach the user inside a Java trace."""
    try:
        yield from items
    except DataError as error:
        yield error


def _raise_if_error(item: T) -> T:
    if isinstance(item, DataError):
        raise item.with_traceback(None)
    return item


def _cut_up(size: int, partition: int, items: Iterator[Any]) -> Iterator[tuple[Any, bytes]]:
    for ordinal, item in enumerate(items):
        data = pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
        for start in range(0, len(data), size):
            yield (partition, ordinal, start), data[start : start + size]


def _if_between(first: Any, last: Any, piece: tuple[Any, bytes]) -> list[tuple[Any, bytes]]:
    return [piece] if first <= piece[0] <= last else []
