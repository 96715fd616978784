"""A bounded, weighted sample of a stream's rows, by priority sampling (Duffield, Lund and Thorup).

A row's priority is its weight divided by a uniform random number. The sample holds the highest
priorities, and raises each row's weight to the highest priority left out, which makes every
weighted sum unbiased. Strata get equal shares of the sample. They are the classes, each divided by
whether a row has a level that may yet leave the pool of singletons, and by its leverage.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkml_ext._core.arrays import offsets_of
from sparkml_ext._core.features.columns import doubles, key_of
from sparkml_ext._core.features.dataset import Dataset, Problem
from sparkml_ext._core.features.faults import LABEL, WEIGHT
from sparkml_ext._core.features.labels import Classes
from sparkml_ext._core.runner import MB, Blocks, Shared
from sparkml_ext._training.stream.leverage import TIER_COUNT, Leverage

PRIORITY = "priority"
IS_EXACT = "is_exact"  # whether the row stands only for itself
BATCH_NUMBER = "batch_number"
MAX_SAMPLE_BYTES = 32 * MB
DEFAULT_SAMPLE_SIZE, _MIN_SAMPLE_SIZE = 4096, 256
_NEGLIGIBLE_WEIGHT = 1e-15  # relative to the weights of the latest batch


def add_sampling_fields(
    problem: Problem, batch_number: int, partition: int, batches: Iterator[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """Yield the valid rows. A replay draws the same priorities."""
    random = np.random.default_rng([batch_number, partition])
    for batch in (problem.usable(batch)[0] for batch in batches):
        if row_count := batch.num_rows:
            weights = doubles(batch.column(WEIGHT)) if problem.weight else np.ones(row_count)
            fields = {
                WEIGHT: weights,
                PRIORITY: weights / (1 - random.random(row_count)),
                IS_EXACT: np.ones(row_count, bool),
                BATCH_NUMBER: np.full(row_count, batch_number),
            }
            yield _set_fields(batch, fields)


def decay_sample(rows: pa.RecordBatch, decay: float, batch_weight: float) -> pa.RecordBatch:
    """`batch_weight` is the least weight of a row in the latest batch."""
    if decay == 1:
        return rows
    fields = {name: doubles(rows.column(name)) * decay for name in (WEIGHT, PRIORITY)}
    return _set_fields(rows, fields).filter(fields[WEIGHT] > _NEGLIGIBLE_WEIGHT * batch_weight)


def sum_squared_weights(sample: pa.RecordBatch | None, dataset: Dataset) -> float:
    """Return about the variance of the sample's weighted sum of values of unit size."""
    if sample is None:
        return 0.0
    weights = doubles(sample.column(WEIGHT)) * (1 - doubles(sample.column(IS_EXACT)))
    if dataset.classes and dataset.class_weights is not None:
        weights = weights * dataset.class_weights[dataset.classes.encode(sample.column(LABEL))]
    return float(weights @ weights)


def include_rows(
    batches: Blocks[pa.RecordBatch], rows: pa.RecordBatch | None
) -> Blocks[pa.RecordBatch]:
    """Return `batches` with `rows` in the first partition."""
    if rows is None or rows.num_rows == 0:
        return batches
    return batches.transform(partial(_prepend_rows, batches.runner.share(rows)))


def _prepend_rows(
    rows: Shared[pa.RecordBatch], partition: int, batches: Iterator[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    if partition == 0:
        yield rows.value
    yield from batches


def select_released_rows(exact_priorities: pa.Array, batch: pa.RecordBatch) -> pa.RecordBatch:
    """Return the rows that stood only for themselves, and no longer do in the new sample."""
    is_retained = pc.is_in(batch.column(PRIORITY), exact_priorities)
    return filter_rows(batch, pc.and_not(batch.column(IS_EXACT), is_retained))


def filter_rows(batch: pa.RecordBatch, mask: pa.Array) -> pa.RecordBatch:
    return batch if mask.true_count == batch.num_rows else batch.filter(mask)


@dataclass(frozen=True)
class Sampler:
    size: int
    classes: Classes | None
    recurring_levels: dict[int, pa.Array]  # by the position of a category column
    leverage: Leverage | None = None

    def draw(self, batches: Blocks[pa.RecordBatch]) -> tuple[pa.RecordBatch, bool]:
        """Return the sample of `batches`, and whether it holds all of their rows."""
        shared = batches.runner.share(self)
        merged = batches.map(lambda batch: shared.value.find_candidates(batch)).merged()
        assert merged is not None
        candidates = merged.trim()
        rows, priorities, strata = candidates.batches[0], candidates.priorities, candidates.strata
        ranks, quota = _rank_rows(priorities, strata, self.size)
        thresholds = np.zeros(strata.max() + 1)
        thresholds[strata[ranks == quota]] = priorities[ranks == quota]
        weights, is_exact = doubles(rows.column(WEIGHT)), doubles(rows.column(IS_EXACT)) > 0
        fields = {
            WEIGHT: np.maximum(weights, thresholds[strata]),
            IS_EXACT: is_exact & (weights >= thresholds[strata]),
        }
        sample = filter_rows(_set_fields(rows, fields), pa.array(ranks < quota))
        return sample, sample.num_rows == rows.num_rows

    def find_candidates(self, batch: pa.RecordBatch) -> "_Candidates":
        strata = np.zeros(batch.num_rows, np.int64)
        for position, levels in self.recurring_levels.items():
            values = batch.column(key_of(position)).cast(levels.type)
            is_singleton = pc.and_not(values.is_valid(), pc.is_in(values, levels))
            strata |= is_singleton.to_numpy(zero_copy_only=False)
        if self.leverage:
            strata += 2 * self.leverage.compute_tiers(batch)
        if self.classes:
            strata += 2 * TIER_COUNT * self.classes.encode(batch.column(LABEL))
        return _Candidates(self.size, [batch], doubles(batch.column(PRIORITY)), strata)


def limit_sample_size(size: int, row_bytes: float) -> int:
    return min(size, max(_MIN_SAMPLE_SIZE, int(MAX_SAMPLE_BYTES / row_bytes)))


@dataclass(frozen=True)
class _Candidates:
    """A mergeable state: the rows that may enter the sample or set a stratum's threshold."""

    size: int
    batches: list[pa.RecordBatch]
    priorities: np.ndarray
    strata: np.ndarray

    def merge(self, other: "_Candidates") -> "_Candidates":
        merged = _Candidates(
            self.size,
            self.batches + other.batches,
            np.append(self.priorities, other.priorities),
            np.append(self.strata, other.strata),
        )
        return merged.trim() if len(merged.strata) > 4 * self.size else merged

    def trim(self) -> "_Candidates":
        """More rows can only lower the quota, so no row beyond it is needed again."""
        ranks, quota = _rank_rows(self.priorities, self.strata, self.size)
        is_kept = ranks <= quota
        masks = np.split(is_kept, np.cumsum([batch.num_rows for batch in self.batches])[:-1])
        rows = _concatenate(list(map(filter_rows, self.batches, map(pa.array, masks))))
        return replace(
            self, batches=[rows], priorities=self.priorities[is_kept], strata=self.strata[is_kept]
        )

    def __getstate__(self) -> dict[str, object]:
        return vars(self.trim())


def _rank_rows(priorities: np.ndarray, strata: np.ndarray, size: int) -> tuple[np.ndarray, int]:
    """Return each row's rank in its stratum, and the most rows for each that fit in `size`."""
    order = np.argsort(-priorities)
    order = order[np.argsort(strata[order].astype(np.uint16), kind="stable")]
    ranks = np.empty(len(order), np.int64)
    ranks[order] = np.arange(len(order)) - offsets_of(np.bincount(strata))[strata[order]]
    return ranks, max(1, int(np.searchsorted(np.cumsum(np.bincount(ranks)), size, side="right")))


def _concatenate(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    """Fields take the types of the last batch: another Spark version may have sent the first."""
    last = batches[-1]
    fields = {
        name: pa.concat_arrays([batch.column(name).cast(column.type) for batch in batches])
        for name, column in zip(last.schema.names, last.columns, strict=True)
    }
    return pa.RecordBatch.from_pydict(fields)


def _set_fields(batch: pa.RecordBatch, fields: dict[str, np.ndarray]) -> pa.RecordBatch:
    return pa.RecordBatch.from_pydict(
        dict(zip(batch.schema.names, batch.columns, strict=True)) | fields
    )
