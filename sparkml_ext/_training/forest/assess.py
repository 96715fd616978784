"""The report on the training rows, each scored by the trees that never drew it."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from sparkml_ext._core.errors import DataError
from sparkml_ext._core.features.dataset import Dataset
from sparkml_ext._core.features.faults import LABEL, WEIGHT
from sparkml_ext._core.metrics.groups import Groups
from sparkml_ext._core.runner import Blocks, Shared
from sparkml_ext._core.tree.bags import Bags
from sparkml_ext._core.tree.forest import Forest
from sparkml_ext._core.tree.recipe import Recipe
from sparkml_ext._core.tree.rows import RowGroups
from sparkml_ext._reports.report import Report
from sparkml_ext._training.judging import Judge

_BUCKETS = 2**14  # the report is saved with the model


def out_of_bag_report(
    blocks: Blocks[RowGroups], forest: Forest, recipe: Recipe, dataset: Dataset
) -> Report:
    """Its skipped rows are those that every tree drew."""
    blocks.runner.announce("scoring the rows out of the bag")
    judge = Judge.of(forest, dataset.problem.weight is not None)
    shared = blocks.runner.share(Bags(forest, recipe))
    scored = blocks.flat_map(partial(_judged, shared, judge, dataset.class_weights))
    groups = scored.aggregate(partial(Groups, judge.task, _BUCKETS), seal=Groups.sealed)
    if not groups.tallies:
        raise DataError("computeOob found no row that a tree left out. Raise numTrees.")
    tally = groups.tallies[()]
    return judge.report_class(tally, skippedRows=recipe.row_count - tally.rows)


def _judged(
    shared: Shared[Bags], judge: Judge, class_weights: np.ndarray | None, block: RowGroups
) -> Iterator[pa.RecordBatch]:
    for sums, trees, labels, weights in shared.value.voted(block):
        if len(trees):
            truth = pa.array(labels)
            if judge.classes:
                ranks = labels.astype(np.int64)
                truth = pa.array(judge.classes.seen_values).take(ranks)
                weights = weights if class_weights is None else weights / class_weights[ranks]
            outputs = shared.value.forest.averaged(sums, trees[:, None])
            yield judge.batch(outputs, {LABEL: truth, WEIGHT: pa.array(weights)})
