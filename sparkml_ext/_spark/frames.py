"""The runner for Spark Connect, which has only DataFrames: mapInArrow, repartition and collect.

Between steps, items travel pickled in a binary column.
"""

import itertools
import math
import pickle
import time
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark import StorageLevel, TaskContext
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkml_ext._core.runner import MB, Blocks, Shared, Step, T, U, merge_partition
from sparkml_ext._spark import artifacts, scratch
from sparkml_ext._spark.files import files_of
from sparkml_ext._spark.guard import Guarded
from sparkml_ext._spark.runner import SparkRunner, in_worker

_FAN_IN = 16
_RECOUNT_SECONDS = 60
_NO_CACHE = "This work needs several passes over the rows, and this compute refuses to cache them."

_counted_slots: "weakref.WeakKeyDictionary[Any, tuple[float, int]]" = weakref.WeakKeyDictionary()


class FrameRunner(SparkRunner):
    result_bytes = 64 * MB

    @cached_property
    def slots(self) -> int:
        """Counting them takes a job, so a recent count serves."""
        when, count = _counted_slots.get(self.session, (-math.inf, 0))
        if time.monotonic() - when > _RECOUNT_SECONDS:
            ids = self.session.range(100_000).select("id", F.spark_partition_id())
            count = int(ids.where("id = 99999").collect()[0][1]) + 1
            _counted_slots[self.session] = time.monotonic(), count
        return count

    @property
    def task_bytes(self) -> int:
        return 96 * MB  # a shared value is part of a request, and gRPC allows 128 MB for one

    def read(self, frame: DataFrame, reuse: bool) -> Blocks[pa.RecordBatch]:
        if not reuse:
            return FrameBlocks(self, frame, _unchanged)
        # Spark caches by plan. The marker keeps this entry apart from the caller's and other fits'.
        marked = frame.withColumn("marker", F.lit(uuid.uuid4().int >> 65))
        if _persisted(marked):
            return FrameBlocks(self, marked.drop("marker"), _unchanged, marked.unpersist)
        if scratch.is_named():
            return FrameBlocks(self, frame, _unchanged).staged()
        return FrameBlocks(self, frame, _unchanged, passes_left=iter([True]))

    def share(self, value: T) -> Shared[T]:
        fits = artifacts.size_of(value) <= self.task_bytes
        return Shared(value) if fits else artifacts.Artifact(self.session, value)

    def tasks(self, count: int) -> Blocks[int]:
        return FrameBlocks(self, self.session.range(0, count, 1, count), _numbers)


class FrameBlocks(Blocks[T]):
    runner: FrameRunner

    def __init__(
        self,
        runner: FrameRunner,
        frame: DataFrame,
        items: Step[pa.RecordBatch, T],
        free: Callable[[], object] | None = None,
        passes_left: Iterator[bool] | None = None,
    ) -> None:
        """`items` makes a partition's items from its batches of `frame`."""
        self.runner, self._frame, self._items = runner, frame, items
        self._passes_left = passes_left or itertools.repeat(True)
        if free:
            self.release = runner.hold(free)  # type: ignore[method-assign]

    def transform(self, step: Step[T, U]) -> "FrameBlocks[U]":
        items = self._items

        def run(partition: int, batches: Iterator[pa.RecordBatch]) -> Iterator[U]:
            # Lazily, so that a later step can catch what this one raises.
            yield from step(partition, iter(items(partition, batches)))

        return FrameBlocks(self.runner, self._frame, run, passes_left=self._passes_left)

    def _addressed(self: "FrameBlocks[tuple[int, Any]]") -> DataFrame:
        if not next(self._passes_left, False):
            raise scratch.missing(_NO_CACHE)
        run = Guarded(partial(_pickled_batches, in_worker(self._items), uuid.uuid4()))
        return self._frame.mapInArrow(lambda batches: run(batches), "address int, item binary")

    def _pickled(self) -> DataFrame:
        return self.transform(_unaddressed)._addressed().select("item")

    def cache(self, checkpoint: bool = False) -> Blocks[T]:
        frame = self._pickled()
        if _persisted(frame):
            return FrameBlocks(self.runner, frame, _unpickled, frame.unpersist)
        return self.staged()

    def staged(self) -> Blocks[T]:
        """Through files. Spark reads them in partitions of its own, so each pass restores ours."""
        session = self.runner.session
        directory = scratch.new_directory(session, _NO_CACHE)
        release = self.runner.hold(partial(files_of(session).remove, session, directory))
        places = {"partition": F.spark_partition_id(), "place": F.monotonically_increasing_id()}
        self._pickled().withColumns(places).write.parquet(directory)
        stored = session.read.schema("item binary, partition int, place long").parquet(directory)
        count = 1 + (stored.agg(F.max("partition")).collect()[0][0] or 0)
        address = F.array(*map(F.lit, _addresses(count)))[F.col("partition")]
        restored = stored.repartition(count, address).sortWithinPartitions("place")
        return FrameBlocks(self.runner, restored, _unpickled, release)

    def shuffle(self: "FrameBlocks[tuple[int, U]]", partitions: int) -> Blocks[U]:
        addresses = _addresses(partitions)
        pairs = self.transform(lambda _, own: ((addresses[to], item) for to, item in own))
        frame = pairs._addressed()
        return FrameBlocks(self.runner, frame.repartition(partitions, "address"), _unpickled)

    def only(self, partitions: range) -> Blocks[T]:
        wanted = F.spark_partition_id().between(partitions[0], partitions[-1])
        return FrameBlocks(self.runner, self._frame.where(wanted), self._items)

    def _fetch(self) -> list[T]:
        return [pickle.loads(row[0]) for row in self._pickled().collect()]

    def _merge_all(self, depth: int | None) -> Any:
        """The number of partitions is unknown here, so the slots stand in for it."""
        blocks: Blocks[Any] = self
        partitions = self.runner.slots
        fan_in = _FAN_IN if depth is None else max(2, int(np.ceil(partitions ** (1 / depth))))
        while partitions > fan_in:
            partitions = -(-partitions // fan_in)
            blocks = (
                blocks.transform(partial(_to_reducer, partitions))
                .shuffle(partitions)
                .transform(merge_partition)
            )
        return Blocks._merge_all(blocks, depth)


def _persisted(frame: DataFrame) -> bool:
    """Serverless compute may refuse."""
    try:
        frame.persist(StorageLevel.MEMORY_AND_DISK)
    except PySparkException:
        return False
    return True


def _unchanged(_: int, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    return batches


def _numbers(_: int, batches: Iterator[pa.RecordBatch]) -> Iterator[int]:
    return (number for batch in batches for number in batch.column(0).to_pylist())


def _unaddressed(_: int, items: Iterator[T]) -> Iterator[tuple[int, T]]:
    return zip(itertools.repeat(0), items)


def _unpickled(_: int, batches: Iterator[pa.RecordBatch]) -> Iterator[Any]:
    return (pickle.loads(item.as_buffer()) for batch in batches for item in batch.column("item"))


def _pickled_batches(
    pairs: Step[pa.RecordBatch, tuple[int, Any]],
    _unique: uuid.UUID,
    batches: Iterable[pa.RecordBatch],
) -> Iterator[pa.RecordBatch]:
    """`_unique` makes the plan differ from any other, so that it shares no cache entry."""
    context = TaskContext.get()
    assert context is not None
    for address, item in pairs(context.partitionId(), iter(batches)):
        data = pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
        yield pa.record_batch(
            [pa.array([address], pa.int32()), pa.array([data], pa.binary())], ["address", "item"]
        )


def _to_reducer(reducers: int, partition: int, items: Iterator[Any]) -> Iterator[tuple[int, Any]]:
    return ((partition % reducers, item) for item in items)


def _addresses(partitions: int) -> list[int]:
    """For each partition, an int that `repartition` sends there: it uses Murmur3 with seed 42."""

    def rotated(bits: np.ndarray, by: int) -> np.ndarray:
        return bits << np.uint32(by) | bits >> np.uint32(32 - by)

    bits = rotated(np.arange(64 * partitions, dtype=np.uint32) * np.uint32(0xCC9E2D51), 15)
    bits = rotated(bits * np.uint32(0x1B873593) ^ np.uint32(42), 13)
    bits = (bits * np.uint32(5) + np.uint32(0xE6546B64)) ^ np.uint32(4)
    bits = (bits ^ bits >> np.uint32(16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> np.uint32(13)) * np.uint32(0xC2B2AE35)
    hashes = (bits ^ bits >> np.uint32(16)).view(np.int32)
    return list(map(int, np.unique(hashes % partitions, return_index=True)[1]))
