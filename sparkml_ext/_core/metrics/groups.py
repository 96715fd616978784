"""The state that each partition fills: a tally for each group of rows."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from sparkml_ext._core.errors import DataError
from sparkml_ext._core.features.faults import WEIGHT, Faults
from sparkml_ext._core.metrics.tasks import GROUP, Tally, Task
from sparkml_ext._core.predictor import UNSEEN
from sparkml_ext._core.runner import MB

BUCKETS = 300_000  # for all curves and quantiles of an evaluation together
MAX_GROUPS = 100_000
# A merge costs as much as the sketches are large, so batches are joined before they are tallied.
_BLOCK_BYTES = 32 * MB


class Groups:
    """A mergeable state. Ungrouped rows are one group, with the key ()."""

    def __init__(self, task: Task, buckets: int | None = None) -> None:
        self.task, self._buckets = task, buckets or BUCKETS
        self.faults = Faults()
        self.skipped: Counter[tuple[Any, ...]] = Counter()
        # For each group and each UNSEEN field, the number of rows in which it is true.
        self.unseen_counts: dict[tuple[Any, ...], Counter[str]] = defaultdict(Counter)
        self.tallies: dict[tuple[Any, ...], Tally] = {}
        self._waiting: list[pa.RecordBatch] = []
        self._waiting_bytes = 0

    def update(self, batch: pa.RecordBatch) -> None:
        self._waiting.append(batch)
        self._waiting_bytes += batch.nbytes
        if self._waiting_bytes >= _BLOCK_BYTES:
            self._flush()

    def _flush(self) -> None:
        waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
        if not waiting:
            return
        for block in pa.Table.from_batches(waiting).combine_chunks().to_batches():
            usable, faults = self.task.usable(block)
            self.faults = self.faults.merge(faults)
            if faults.rows:
                self.skipped.update(
                    {key: self.task.usable(own)[1].rows for key, own in _split(block)}
                )
            groups = dict(_split(usable))
            for name in (name for name in block.schema.names if name.startswith(UNSEEN)):
                for key, rows in groups.items():
                    self.unseen_counts[key][name] += rows.column(name).true_count
            budget = self._budget(groups)
            self._add({key: self.task.tally(own, budget) for key, own in groups.items()})

    def _budget(self, arriving: dict[tuple[Any, ...], Any]) -> int:
        groups = len(self.tallies.keys() | arriving.keys())
        _check_count(groups)
        return self._buckets // max(groups, 1)

    def _add(self, tallies: dict[tuple[Any, ...], Tally]) -> None:
        budget, before = self._budget(tallies), len(self.tallies)
        for key, tally in tallies.items():
            known = self.tallies.get(key)
            self.tallies[key] = tally if known is None else known.merge(tally, budget)
        if len(self.tallies) > before:
            self.tallies = {key: tally.within(budget) for key, tally in self.tallies.items()}

    def merge(self, other: "Groups") -> "Groups":
        other._flush()
        self.faults = self.faults.merge(other.faults)
        self.skipped += other.skipped
        for key, counts in other.unseen_counts.items():
            self.unseen_counts[key].update(counts)
        self._add(other.tallies)
        return self

    def sealed(self) -> "Groups":
        self._flush()
        return self

    def conclude(self, skip_invalid: bool) -> dict[tuple[Any, ...], Tally]:
        """The tallies in the order of their keys, or an error for what is wrong with the rows."""
        self._flush()
        self.faults.check(skip_invalid, len(self.tallies), "Evaluation", WEIGHT in self.task.names)
        keys = sorted(self.tallies, key=lambda key: [(part is None, part) for part in key])
        return {key: self.tallies[key] for key in keys}


def _split(block: pa.RecordBatch) -> Iterator[tuple[tuple[Any, ...], pa.RecordBatch]]:
    keys = [name for name in block.schema.names if name.startswith(GROUP)]
    if not keys or block.num_rows == 0:
        yield from [((), block)] * (block.num_rows > 0)
        return
    # Arrow's grouping is a hundred times slower on whole doubles than on their codes.
    coded = {key: block.column(key).dictionary_encode() for key in keys}
    table = pa.table({"row": np.arange(block.num_rows), **{k: c.indices for k, c in coded.items()}})
    grouped = table.group_by(keys, use_threads=False).aggregate([("row", "list")])
    _check_count(grouped.num_rows)
    rows = grouped["row_list"].combine_chunks()
    ordered, bounds = block.take(rows.flatten()), rows.offsets.to_numpy()
    values = (coded[key].dictionary.take(grouped[key]).to_pylist() for key in keys)
    for at, key in enumerate(zip(*values, strict=True)):
        yield key, ordered[bounds[at] : bounds[at + 1]]


def _check_count(groups: int) -> None:
    if groups > MAX_GROUPS:
        raise DataError(f"by= makes more than {MAX_GROUPS:,} groups, the limit. Use coarser ones.")
