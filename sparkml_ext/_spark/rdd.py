"""The runner for classic Spark: mapPartitions, treeAggregate, reduceByKey and broadcast."""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, Self

import pyarrow as pa
from pyspark import RDD, StorageLevel
from pyspark.serializers import NoOpSerializer
from pyspark.sql import DataFrame
from pyspark.sql.pandas.types import to_arrow_schema

from sparkml_ext._core.cancellation import use_cancellation_check
from sparkml_ext._core.runner import (
    MB,
    Blocks,
    Listener,
    M,
    Shared,
    Step,
    T,
    U,
    merge_or_fail,
    tree_depth,
)
from sparkml_ext._spark import hadoop_files
from sparkml_ext._spark.arrow_batches import build_batch_rdd, decode_batch, get_max_item_count
from sparkml_ext._spark.cancellation import CancellationMonitor, is_cancellable
from sparkml_ext._spark.guard import Guarded
from sparkml_ext._spark.memory import worker_memory
from sparkml_ext._spark.runner import SparkRunner, in_worker

# Blocks are bytes already. Storing them "deserialized" spares a copy and a compression.
_MEMORY_AND_DISK = StorageLevel(useDisk=True, useMemory=True, useOffHeap=False, deserialized=True)
_PARTITION_BYTES = 128 * MB
_MERGE = Guarded(merge_or_fail)
_MOST_EXECUTORS_AWAITED = 16


class RddRunner(SparkRunner):
    def __init__(self, source: DataFrame, name: str, listener: Listener | None) -> None:
        """Frames given to `read` are selected from `source`, but lack its column metadata."""
        super().__init__(source.sparkSession, listener)
        self.context, self._name = self.session.sparkContext, name
        self._max_item_count = get_max_item_count(source.schema)
        self._conf = self.context._jsc.sc().conf()
        self.monitor = CancellationMonitor(self.context)
        self.can_checkpoint = self.context.getCheckpointDir() is not None
        heap = self.context._jvm.Runtime.getRuntime().maxMemory()  # type: ignore[union-attr]
        allowed = self._conf.getSizeAsMb("spark.driver.maxResultSize", "1g") * MB or math.inf
        self.result_bytes = int(min(allowed / 2, heap / 4))
        self._driver_heap = heap

    def __enter__(self) -> Self:
        self.enter_context(_propagate_session(self.session))
        if is_cancellable(self.context):
            self.enter_context(self.monitor.run_in_background())
            self.enter_context(use_cancellation_check(self.monitor.check_cancelled))
        return self

    @staticmethod
    def can_read(frame: DataFrame) -> bool:
        """Whether Spark offers the rows as a JVM RDD of Arrow batches, in the layout expected."""
        large = frame.sparkSession.conf.get("spark.sql.execution.arrow.useLargeVarTypes", "false")
        return str(large).lower() == "false"

    @cached_property
    def slots(self) -> int:
        """Under dynamic allocation, executors come only when there are tasks waiting for them."""
        conf, awaited = self._conf, 0
        if conf.getBoolean("spark.dynamicAllocation.enabled", False):
            most = conf.getInt("spark.dynamicAllocation.maxExecutors", _MOST_EXECUTORS_AWAITED)
            awaited = min(most, _MOST_EXECUTORS_AWAITED) * conf.getInt("spark.executor.cores", 1)
        return int(max(self.context.defaultParallelism, awaited))

    @cached_property
    def task_bytes(self) -> int:
        """A third of a Python worker's memory: its data is copied once on arrival."""
        memory = worker_memory(self.context, self._driver_heap, self.slots)
        return int(max(32 * MB, min(memory / 3, self._driver_heap / 4, 2048 * MB)))

    def read(self, frame: DataFrame, reuse: bool) -> Blocks[pa.RecordBatch]:
        self.monitor.pause_monitoring()  # adaptive execution runs the input's shuffles here
        frame, batches = build_batch_rdd(frame, self._max_item_count)
        if batches.getNumPartitions() > 4 * self.slots:  # each task costs tens of milliseconds
            size = frame._jdf.queryExecution().optimizedPlan().stats().sizeInBytes()
            batches = _joined(
                self.context, batches, max(2 * self.slots, int(str(size)) // _PARTITION_BYTES)
            )
        serialized: Blocks[bytes] = RddBlocks(self, RDD(batches, self.context, NoOpSerializer()))
        serialized = serialized.cache() if reuse else serialized
        decoded = serialized.flat_map(partial(decode_batch, to_arrow_schema(frame.schema)))
        decoded.release = serialized.release  # type: ignore[method-assign]
        return decoded

    def tasks(self, count: int) -> Blocks[int]:
        return RddBlocks(self, self.context.parallelize(list(range(count)), count))

    def share(self, value: T) -> Shared[T]:
        return _Broadcast(self, value)

    def announce(self, activity: str, done: float | None = None) -> None:
        self.context.setJobDescription(f"{self._name}: {activity}")
        super().announce(activity, done)


class _Broadcast(Shared[T]):
    def __init__(self, runner: RddRunner, value: T) -> None:
        self._broadcast = runner.context.broadcast(value)
        self.release = runner.hold(self._broadcast.destroy)  # type: ignore[method-assign]

    @property
    def value(self) -> T:
        return self._broadcast.value

    def __getstate__(self) -> dict[str, object]:
        return {"_broadcast": self._broadcast}


class RddBlocks(Blocks[T]):
    runner: RddRunner

    def __init__(
        self, runner: RddRunner, rdd: RDD, free: Callable[[], object] | None = None
    ) -> None:
        self.runner, self.rdd = runner, rdd
        if free:
            self.release = runner.hold(free)  # type: ignore[method-assign]

    def transform(self, step: Step[T, U]) -> "RddBlocks[U]":
        return RddBlocks(self.runner, self.rdd.mapPartitionsWithIndex(in_worker(step)))

    def cache(self, checkpoint: bool = False) -> Blocks[T]:
        self.rdd.persist(_MEMORY_AND_DISK)
        if checkpoint:
            self.rdd.checkpoint()
        return RddBlocks(self.runner, self.rdd, self._uncache)

    def _uncache(self) -> None:
        self.rdd.unpersist(blocking=False)
        if stored := self.rdd.getCheckpointFile():
            hadoop_files.remove(self.runner.session, stored)

    def shuffle(self: "RddBlocks[tuple[int, U]]", partitions: int) -> Blocks[U]:
        shuffled = self.rdd.partitionBy(partitions, int)
        return RddBlocks(self.runner, shuffled.values(), partial(_remove_shuffle_files, shuffled))

    def reduce_by_key(
        self: "RddBlocks[tuple[int, M]]", partitions: int, finish: Callable[[int, M], U]
    ) -> list[U]:
        merged = self.rdd.reduceByKey(_MERGE, partitions, int)
        blocks: Blocks[tuple[int, M]] = RddBlocks(
            self.runner, merged, partial(_remove_shuffle_files, merged)
        )
        results = blocks.map(lambda pair: finish(*pair)).collect()
        blocks.release()
        return results

    def only(self, partitions: range) -> Blocks[T]:
        if len(partitions) == self.rdd.getNumPartitions():
            return self
        context = self.runner.context
        pruned = _pruned(context, self.rdd._jrdd, partitions)
        return RddBlocks(self.runner, RDD(pruned, context, self.rdd._jrdd_deserializer))

    def _fetch(self) -> list[T]:
        self.runner.monitor.pause_monitoring()
        return self.rdd.collect()

    def _merge_all(self, depth: int | None) -> Any:
        self.runner.monitor.pause_monitoring()
        depth = depth or tree_depth(self.rdd.getNumPartitions())
        return self.rdd.treeAggregate(None, _MERGE, _MERGE, depth)


@contextlib.contextmanager
def _propagate_session(session: Any) -> Iterator[None]:
    """Give planning and tasks the session's SQL settings, as a DataFrame action does.

    Planning reads them from the thread's active session, and tasks from the job's local
    properties. All local properties are restored on exit, the job description among them.
    """
    context, java_session = session.sparkContext._jsc.sc(), session._jsparkSession
    session_class = getattr(session._jvm, "org.apache.spark.sql.SparkSession")
    properties, active = context.getLocalProperties().clone(), session_class.getActiveSession()
    settings = java_session.conf().getAll()
    for key in settings.keys().mkString("\n").split("\n"):
        if key.startswith("spark"):  # as in SQLExecution.withSQLConfPropagated
            context.setLocalProperty(key, settings.apply(key))
    session_class.setActiveSession(java_session)
    try:
        yield
    finally:
        context.setLocalProperties(properties)
        if active.isDefined():
            session_class.setActiveSession(active.get())
        else:
            session_class.clearActiveSession()


def _pruned(context: Any, rdd: Any, partitions: range) -> Any:
    # To Scala, a set is a function that tells what is in it.
    wanted = context._jvm.scala.runtime.RichInt(partitions.start).until(partitions.stop)
    pruning = context._jvm.org.apache.spark.rdd.PartitionPruningRDD
    return pruning.create(rdd.rdd(), wanted.toSet()).toJavaRDD()


def _joined(context: Any, rdd: Any, count: int) -> Any:
    """Runs of neighbours. `coalesce` alone groups by where blocks lie, and that can change."""
    total = rdd.getNumPartitions()
    if count >= total:
        return rdd
    parts = context._gateway.new_array(context._jvm.org.apache.spark.api.java.JavaRDD, count)
    for at in range(count):
        own = range(total * at // count, total * (at + 1) // count)
        parts[at] = _pruned(context, rdd, own).coalesce(1)
    return context._jsc.union(parts)


def _remove_shuffle_files(shuffled: RDD) -> None:
    """Spark would keep them until the driver's JVM happens to collect garbage."""
    dependency = shuffled._jrdd.rdd().dependencies().head()
    while not dependency.getClass().getName().endswith("ShuffleDependency"):
        dependency = dependency.rdd().dependencies().head()
    cleaner = shuffled.ctx._jsc.sc().cleaner()
    if cleaner.isDefined():
        cleaner.get().doCleanupShuffle(dependency.shuffleId(), False)
