"""Binning the rows, and putting them where the trees will need them."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparkml_ext._core.arrays import gathered, indices_by_value
from sparkml_ext._core.local_runner import LocalRunner
from sparkml_ext._core.runner import MB, Blocks, Runner
from sparkml_ext._core.tree.binning import Binning
from sparkml_ext._core.tree.label_statistics import LabelStatistics
from sparkml_ext._core.tree.leaf_statistics import GrownTree
from sparkml_ext._core.tree.out_of_bag import compute_sampling_rates, sample_groups
from sparkml_ext._core.tree.recipe import ForestSettings, Recipe
from sparkml_ext._core.tree.rows import RowGroups
from sparkml_ext._core.tree.sample import ValueSample
from sparkml_ext._training.forest.binner import make_binner
from sparkml_ext._training.forest.rounds import grow_in_rounds
from sparkml_ext._training.forest.subtrees import MIN_TASK_BYTES, Room
from sparkml_ext._training.forest.whole_trees import grow_whole_trees
from sparkml_ext._training.reading import Surveyed

_BLOCK_BYTES = 8 * MB
# Besides its bins, a row in a growing task has a label, a key, an entry and scratch space.
_ROW_OVERHEAD = 52

_NOT_WORTH_A_JOB = 20_000  # rows


class Binned(NamedTuple):
    binning: Binning
    recipe: Callable[[ForestSettings], Recipe]
    grow: Callable[[Recipe], tuple[list[GrownTree], dict[str, object]]]
    blocks: Callable[[], Blocks[RowGroups]]  # for passes after the trees are grown
    sample: Callable[[int], tuple[RowGroups, np.ndarray]]  # of a size; with the classes' rates


def bin_rows(data: Surveyed[ValueSample], settings: ForestSettings, last_use: bool) -> Binned:
    """With `last_use`, the batches are freed as soon as nothing depends on them."""
    dataset, runner = data.dataset, data.batches.runner
    binner = make_binner(data, settings.max_bins)
    binning, units = binner.binning, binner.units
    row_bytes = binner.bin_bytes + _ROW_OVERHEAD + 8 * units.weighted
    budget = runner.task_bytes if settings.local_bytes is None else settings.local_bytes
    shared = runner.share(binner)
    class_count = len(dataset.classes.seen) if dataset.classes else None

    def bin_partition(_: int, batches: Iterator[pa.RecordBatch]) -> Iterator[RowGroups]:
        return _in_blocks(shared.value.bin_batches(batches))

    runner.announce("binning the rows", 0.02)
    if dataset.rows * row_bytes <= budget:
        if data.nearby:
            blocks = data.nearby.transform(lambda _, own: binner.bin_batches(own))
        else:
            blocks = data.batches.transform(bin_partition)
        groups = RowGroups.join(blocks.collect(dataset.rows * row_bytes)).ready_to_bag()
        if last_use:
            data.batches.release()
        grouped = LocalRunner(runner.listener).blocks([[groups]])
        statistics = LabelStatistics.from_groups(groups, binning, class_count)
        grow = partial(grow_whole_trees, runner, groups)
        get_blocks: Callable[[], Blocks[RowGroups]] = partial(_handed_out, runner, groups)
    else:
        partition_bytes = np.clip(budget, MIN_TASK_BYTES, 512 * MB)
        waves = math.ceil(dataset.rows * row_bytes / partition_bytes / runner.slots)
        partitions = waves * runner.slots
        by_content = data.batches.transform(bin_partition).flat_map(partial(_by_key, partitions))
        grouped = by_content.shuffle(partitions).transform(_group_duplicates).cache()
        merged = grouped.map(
            lambda block: LabelStatistics.from_groups(block, shared.value.binning, class_count)
        ).merged()
        assert merged
        statistics, room = merged, Room(budget, row_bytes, int(merged.group_counts.sum()))
        grow, get_blocks = partial(grow_in_rounds, grouped, room=room), lambda: grouped

    def make_recipe(settings: ForestSettings) -> Recipe:
        return Recipe(settings, dataset, binning, units, statistics)

    @cache
    def sample(size: int) -> tuple[RowGroups, np.ndarray]:
        rates = compute_sampling_rates(statistics.group_counts, size)
        parts = grouped.map(partial(sample_groups, rates)).collect(size * row_bytes)
        return RowGroups.join(parts), rates

    return Binned(binning, make_recipe, grow, get_blocks, sample)


def _handed_out(runner: Runner, groups: RowGroups) -> Blocks[RowGroups]:
    if len(groups.keys) <= _NOT_WORTH_A_JOB:
        return LocalRunner(runner.listener).blocks([[groups]])
    shared, count = runner.share(groups), runner.slots
    return runner.tasks(count).map(
        lambda task: shared.value.take(np.arange(task, len(shared.value.keys), count))
    )


def _in_blocks(pieces: Iterable[RowGroups]) -> Iterator[RowGroups]:
    """Join small pieces. Merging duplicates now keeps a very common row from skewing a shuffle."""
    return (RowGroups.join(parts).merged() for parts in gathered(pieces, _BLOCK_BYTES))


def _by_key(partitions: int, block: RowGroups) -> Iterator[tuple[int, RowGroups]]:
    for destination, own in indices_by_value(block.keys % np.uint64(partitions)):
        yield destination, block.take(own)


def _group_duplicates(_: int, arrivals: Iterator[RowGroups]) -> Iterator[RowGroups]:
    """Sorted by key, so that a partition computed again has the same blocks."""
    parts = list(arrivals)
    if parts:
        groups = RowGroups.join(parts)
        parts.clear()
        groups = groups.ready_to_bag()
        pieces = math.ceil(groups.nbytes / _BLOCK_BYTES)
        yield from map(groups.take, np.array_split(np.argsort(groups.keys), pieces))
