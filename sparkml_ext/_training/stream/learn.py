"""One batch of a stream: score it, then learn from it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from sparkml_ext._core.errors import DataError, NoRowsError
from sparkml_ext._core.features.column_mapping import align_batch
from sparkml_ext._core.features.dataset import Problem
from sparkml_ext._core.metrics.groups import Groups
from sparkml_ext._core.predictor import Predictor
from sparkml_ext._core.runner import MB, Blocks, Shared
from sparkml_ext._training.judging import Judge, truth_of
from sparkml_ext._training.reading import run_survey
from sparkml_ext._training.stream.context import StreamUpdate
from sparkml_ext._training.stream.initial import build_initial_state
from sparkml_ext._training.stream.knowledge import Knowledge, Method, thresholds_so_far

# A batch up to this size is learned on the driver, where a pass costs no Spark job.
NEARBY_BYTES = 32 * MB
BUCKETS = 4096  # of each tally, so that a record stays small


@dataclass(frozen=True)
class Progress:
    """All that a stream has learned and measured."""

    knowledge: Knowledge | None = None
    rows: int = 0
    skipped_rows: int = 0
    # Tallies of all scored rows, of the window of batches now filling, and of the one before it.
    total: Any = None
    filling: Any = None
    filled: Any = None
    batches_in_window: int = 0

    @property
    def outlier_count(self) -> int:
        return self.knowledge.outlier_count if self.knowledge else 0

    @property
    def recent(self) -> Any:
        return _merged(self.filled, self.filling)


@dataclass(frozen=True)
class Course:
    """How a stream is learned."""

    method: Method
    half_life: float | None
    window: int
    thresholds: list[float] | None = None

    def advance(
        self, progress: Progress, batches: Blocks[pa.RecordBatch], problem: Problem
    ) -> Progress:
        survey, nearby = run_survey(batches, problem, nearby_bytes=NEARBY_BYTES)
        try:
            survey.check_rows()
        except NoRowsError as error:
            return replace(progress, skipped_rows=progress.skipped_rows + error.skipped_rows)
        previous, batches = progress.knowledge, nearby or batches
        if previous is None and (initial := self.method.initial):
            previous = build_initial_state(initial, survey.get_schema())
        update = StreamUpdate(self.method, survey, batches, previous, progress.rows, self.half_life)
        if previous:
            progress = self._noted(progress, self._score(batches, problem, previous.predictor))
        predictor, memory = self.method.learn(update.context)
        if not all(np.isfinite(array).all() for array in predictor.state()[1].values()):
            raise DataError(
                "This batch would give weights that are not finite, so it was not learned."
            )
        return replace(
            progress,
            knowledge=update.build_state(predictor, memory),
            rows=progress.rows + survey.rows,
            skipped_rows=progress.skipped_rows + survey.faults.rows,
        )

    def _noted(self, progress: Progress, tally: Any) -> Progress:
        if progress.batches_in_window >= self.window:
            progress = replace(progress, filled=progress.filling, filling=None, batches_in_window=0)
        return replace(
            progress,
            total=_merged(progress.total, tally),
            filling=_merged(progress.filling, tally),
            batches_in_window=progress.batches_in_window + 1,
        )

    def _score(
        self, batches: Blocks[pa.RecordBatch], problem: Problem, predictor: Predictor
    ) -> Any:
        classes, thresholds = predictor.classes, thresholds_so_far(self.thresholds, predictor)
        if thresholds and classes and len(thresholds) < len(classes.values):
            thresholds = None  # scoring refuses them, but that is no reason to stop learning
        judge = Judge.of(predictor, bool(problem.weight), thresholds=thresholds)
        if classes:  # every class gets a curve, since a third one may come
            judge = replace(judge, classes=replace(classes, positive=None))
        scored = batches.flat_map(partial(_scored, batches.runner.share(predictor), problem, judge))
        groups = scored.aggregate(partial(Groups, judge.task, BUCKETS), seal=Groups.sealed)
        return groups.tallies.get(())


def _scored(
    shared: Shared[Predictor], problem: Problem, judge: Judge, batch: pa.RecordBatch
) -> Iterator[pa.RecordBatch]:
    predictor, batch = shared.value, problem.usable(batch)[0]
    batch = align_batch(batch, problem.schema, predictor.schema)
    for block in predictor.split_batch(batch, ()):
        yield judge.batch(predictor.outputs(predictor.schema.encode(block), ()), truth_of(block))


def _merged(left: Any, right: Any) -> Any:
    return (left or right) if left is None or right is None else left.merge(right, BUCKETS)
