"""Permutation importances: how much worse a model does when one feature is scrambled.

A row takes the feature's value from a random row of the whole input. Swapping within a batch would
hide any feature by which the input is sorted. A weight counts as repetition: a heavy row is more
likely to supply a value, and receives several.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from sparkml_ext._core.features.columns import doubles
from sparkml_ext._core.features.dataset import Problem
from sparkml_ext._core.features.faults import WEIGHT, Faults
from sparkml_ext._core.features.matrix import Matrix, dense, stacked
from sparkml_ext._core.metrics.groups import Groups
from sparkml_ext._core.metrics.tasks import GROUP
from sparkml_ext._core.predictor import Predictor
from sparkml_ext._core.runner import Blocks, Shared
from sparkml_ext._reports.report import Report
from sparkml_ext._training.judging import Judge, truth_of

_MOST_CELLS = 2**21
_MOST_DONORS = 20_000
_INTACT = -1


@dataclass(frozen=True)
class Donors:
    """A priority sample (Duffield et al., 2007), and the faults of all rows. A mergeable state."""

    faults: Faults
    lots: np.ndarray  # a uniform random number divided by the weight; the lowest are kept
    weights: np.ndarray
    rows: Matrix

    def merge(self, other: "Donors") -> "Donors":
        lots, rows = np.concatenate([self.lots, other.lots]), stacked([self.rows, other.rows])
        weights = np.concatenate([self.weights, other.weights])
        return Donors(self.faults.merge(other.faults), lots, weights, rows).thinned()

    def thinned(self) -> "Donors":
        kept = np.argsort(self.lots)[: _get_sample_size(self.rows.shape[1])]
        return Donors(self.faults, self.lots[kept], self.weights[kept], self.rows[kept])

    def estimate_weights(self) -> np.ndarray:
        """Return the input weight that each sampled row represents."""
        if len(self.lots) < _get_sample_size(self.rows.shape[1]):
            return self.weights
        # The last row only sets the threshold of the sample.
        return np.append(np.maximum(self.weights[:-1], 1 / self.lots[-1]), 0.0)


def _get_sample_size(feature_count: int) -> int:
    return min(_MOST_DONORS, _MOST_CELLS // feature_count)


def get_default_metric(predictor: Predictor) -> str:
    """Not accuracy: with a rare class, scrambling a feature may change no predicted class."""
    if predictor.classes is None:
        return "rmse"
    return "logLoss" if predictor.has_probabilities else "areaUnderROC"


def scrambled_reports(
    batches: Blocks[pa.RecordBatch], problem: Problem, predictor: Predictor, judge: Judge, seed: int
) -> tuple[Report, list[Report]]:
    """The report on the rows as they are, and one with each feature scrambled."""
    runner = batches.runner
    runner.announce("sampling the rows", 0.0)
    donors = batches.transform(partial(_draw_donors, problem, seed)).merged() or _none(problem)
    donors.faults.check(problem.skip_invalid, len(donors.lots), "Evaluation", judge.weighted)

    runner.announce("scoring with each feature scrambled", 0.1)
    shared = runner.share((predictor, dense(donors.rows), donors.estimate_weights().cumsum()))
    scored = batches.transform(partial(_scramble, shared, problem, judge, seed))
    tallies = scored.aggregate(partial(Groups, judge.task), seal=Groups.sealed).conclude(False)
    intact, *scrambled = map(judge.report_class, tallies.values())
    return intact, scrambled


def _none(problem: Problem) -> Donors:
    return Donors(Faults(), np.empty(0), np.empty(0), np.empty((0, problem.schema.width)))


def _draw_donors(
    problem: Problem, seed: int, partition: int, batches: Iterator[pa.RecordBatch]
) -> Iterator[Donors]:
    random = np.random.default_rng([seed, partition, 0])
    for batch, faults in map(problem.usable, batches):
        rows = problem.schema.encode(batch) if batch.num_rows else _none(problem).rows
        weights = doubles(batch.column(WEIGHT)) if problem.weight else np.ones(batch.num_rows)
        yield Donors(faults, random.random(batch.num_rows) / weights, weights, rows).thinned()


def _split_heavy_rows(batch: pa.RecordBatch, max_weight: float) -> pa.RecordBatch:
    """Replace each row by copies that share its weight, each with at most `max_weight`."""
    weights = doubles(batch.column(WEIGHT))
    copy_counts = np.maximum(np.ceil(weights / max_weight), 1).astype(np.int64)
    fields = dict(zip(batch.schema.names, batch.columns, strict=True))
    fields[WEIGHT] = pa.array(weights / copy_counts)
    return pa.RecordBatch.from_pydict(fields).take(np.repeat(np.arange(len(batch)), copy_counts))


def _scramble(
    shared: Shared[tuple[Predictor, np.ndarray, np.ndarray]],
    problem: Problem,
    judge: Judge,
    seed: int,
    partition: int,
    batches: Iterator[pa.RecordBatch],
) -> Iterator[pa.RecordBatch]:
    predictor, donors, cumulative_weights = shared.value
    total_weight, random = cumulative_weights[-1], np.random.default_rng([seed, partition, 1])
    step = predictor.get_block_rows((), problem.schema.width)
    for usable, _ in map(problem.usable, batches):
        if problem.weight:
            usable = _split_heavy_rows(usable, total_weight / _get_sample_size(donors.shape[1]))
        for batch in (usable[start : start + step] for start in range(0, len(usable), step)):
            intact, truth = dense(problem.schema.encode(batch)), truth_of(batch)
            features = intact.copy()
            drawn = np.searchsorted(cumulative_weights, total_weight * random.random(len(intact)))
            for feature in range(_INTACT, features.shape[1]):
                own = slice(max(feature, 0), feature + 1)
                features[:, own] = donors[drawn, own]
                group = {GROUP: pa.array(np.full(len(intact), feature))}
                yield judge.batch(predictor.outputs(features, ()), truth | group)
                features[:, own] = intact[:, own]
