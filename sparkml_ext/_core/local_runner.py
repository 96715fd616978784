"""A runner that needs no cluster: for work that is not worth a Spark job, and for tests."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from sparkml_ext._core.cancellation import get_cancellation_check
from sparkml_ext._core.runner import MB, Blocks, Listener, Runner, Step, T, U


class LocalRunner(Runner):
    """Runs every task in this process: one after another, or on some threads."""

    is_local = True

    def __init__(self, listener: Listener | None = None, slots: int = 1, threads: int = 1) -> None:
        super().__init__(listener)
        self._slots, self.threads = slots, threads
        self._check_cancelled = get_cancellation_check()  # pool threads have no context

    @property
    def slots(self) -> int:
        return self._slots

    @property
    def task_bytes(self) -> int:
        return 2048 * MB

    def blocks(self, partitions: Sequence[Sequence[T]]) -> Blocks[T]:
        def read_partition(index: int) -> Iterator[T]:
            for item in partitions[index]:
                self._check_cancelled()
                yield item

        return _LocalBlocks(self, len(partitions), read_partition)

    def tasks(self, count: int) -> Blocks[int]:
        return self.blocks([[index] for index in range(count)])


class _LocalBlocks(Blocks[T]):
    def __init__(self, runner: LocalRunner, count: int, read: Callable[[int], Iterable[T]]) -> None:
        self.runner: LocalRunner = runner
        self._count, self._read = count, read

    def transform(self, step: Step[T, U]) -> Blocks[U]:
        return _LocalBlocks(self.runner, self._count, lambda at: step(at, iter(self._read(at))))

    def cache(self, checkpoint: bool = False) -> Blocks[T]:
        return self.runner.blocks([list(self._read(index)) for index in range(self._count)])

    def shuffle(self: "_LocalBlocks[tuple[int, U]]", partitions: int) -> Blocks[U]:
        arrived: list[list[U]] = [[] for _ in range(partitions)]
        for destination, value in self._fetch():
            arrived[destination].append(value)
        return self.runner.blocks(arrived)

    def only(self, partitions: range) -> Blocks[T]:
        return _LocalBlocks(self.runner, len(partitions), lambda at: self._read(partitions[at]))

    def _fetch(self) -> list[T]:
        if self.runner.threads == 1:
            return [item for index in range(self._count) for item in self._read(index)]
        with ThreadPoolExecutor(self.runner.threads) as pool:
            partitions = pool.map(lambda index: list(self._read(index)), range(self._count))
            return [item for items in partitions for item in items]


def brought_here(blocks: Blocks[T], threads: int = 1) -> Blocks[T]:
    """The same partitions in this process. They must be within their runner's `result_bytes`."""
    found = blocks.transform(lambda at, items: ((at, item) for item in items)).collect()
    partitions: list[list[T]] = [[] for _ in range(1 + max((at for at, _ in found), default=0))]
    for at, item in found:
        partitions[at].append(item)
    return LocalRunner(blocks.runner.listener, threads=threads).blocks(partitions)
