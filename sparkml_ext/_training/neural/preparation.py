"""The passes before a network trains: statistics, a sample of rows, and the removal of outliers."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparkml_ext._core.features.dataset import Dataset, Problem
from sparkml_ext._core.features.matrix import Matrix
from sparkml_ext._core.features.moments import Statistics
from sparkml_ext._core.features.repeats import RepeatRule
from sparkml_ext._core.features.row_sample import RowSample
from sparkml_ext._core.runner import Blocks
from sparkml_ext._training.neural.outliers import build_outlier_filter
from sparkml_ext._training.reading import statistics_of, survey


class NetworkInput(NamedTuple):
    dataset: Dataset  # its counts include the outliers
    statistics: Statistics
    batches: Blocks[pa.RecordBatch]
    rule: RepeatRule

    @property
    def outlier_count(self) -> int:
        return self.dataset.rows - int(self.statistics.features.rows)


class _SurveySummary:
    """A `RowSample`, and `Statistics` unless those need the survey's levels or class weights."""

    samples_rows = True

    def __init__(self, problem: Problem) -> None:
        self.sample = RowSample(problem.classification)
        needs_survey = problem.schema.has_categories or problem.class_weight is not None
        self.statistics = None if needs_survey else Statistics(with_products=False)

    def update(self, features: Matrix, labels: np.ndarray, weights: np.ndarray | None) -> None:
        self.sample.update(features, labels, weights)
        if self.statistics:
            targets = None if self.sample.classification else labels
            self.statistics.update(features, targets, weights)

    def merge(self, other: "_SurveySummary") -> "_SurveySummary":
        self.sample.merge(other.sample)
        if self.statistics and other.statistics:
            self.statistics.merge(other.statistics)
        return self


def prepare_input(
    batches: Blocks[pa.RecordBatch], problem: Problem, depth: int | None = None
) -> NetworkInput:
    data = survey(batches, problem, partial(_SurveySummary, problem), depth)
    dataset, summary, batches = data.dataset, data.features, data.nearby or batches
    if summary.statistics:
        statistics = summary.statistics.conclude(dataset.schema)
    else:
        statistics = statistics_of(batches, dataset, False, depth)
    if outlier_filter := build_outlier_filter(dataset, statistics, summary.sample):
        shared = batches.runner.share(outlier_filter)
        batches = batches.map(lambda batch: shared.value.filter_batch(batch))
        statistics = statistics_of(batches, dataset, False, depth)
    rule = RepeatRule.from_sample(summary.sample, dataset)
    return NetworkInput(dataset, statistics, batches, rule)
