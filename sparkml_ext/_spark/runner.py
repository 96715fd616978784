"""What the runners on Spark have in common."""

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from sparkml_ext._core.runner import Blocks, Listener, Runner, Step, T
from sparkml_ext._spark.guard import Guarded, raise_complaint_in


class SparkRunner(Runner):
    def __init__(self, session: SparkSession, listener: Listener | None) -> None:
        super().__init__(listener)
        self.session = session
        self._held: dict[object, Callable[[], object]] = {}

    @abstractmethod
    def read(self, frame: DataFrame, reuse: bool) -> Blocks[pa.RecordBatch]:
        """The rows as Arrow batches. With `reuse`, they are computed once for all passes."""

    def hold(self, free: Callable[[], object]) -> Callable[[], None]:
        """Have `free` called once: by the function returned, or else when the runner closes."""
        token = object()
        self._held[token] = free
        return partial(self._free, [token])

    def enter_context(self, manager: contextlib.AbstractContextManager[T]) -> T:
        """Enter `manager` now, and exit it when the runner closes."""
        stack = contextlib.ExitStack()
        self.hold(stack.close)
        return stack.enter_context(manager)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        earlier = set(self._held)
        yield
        self._free([token for token in self._held if token not in earlier])

    def __exit__(self, _kind: object, error: object, _trace: object) -> None:
        self._free(list(self._held))
        if isinstance(error, Exception):
            raise_complaint_in(error)

    def _free(self, tokens: list[object]) -> None:
        for token in reversed(tokens):
            if token in self._held:
                self._held.pop(token)()


def is_classic(frame_or_session: DataFrame | SparkSession) -> bool:
    return ".connect." not in type(frame_or_session).__module__


def is_one_machine(session: SparkSession) -> bool:
    return str(session.sparkContext.master).startswith("local")


def in_worker(step: Step[Any, Any]) -> Callable[[int, Any], Iterable[Any]]:
    def run(partition: int, items: Iterator[Any]) -> Iterable[Any]:
        yield from step(partition, items)
        # Spark discards a worker that leaves input unread.
        for _ in items:
            pass

    return Guarded(run)
