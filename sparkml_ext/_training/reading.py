"""The first pass of every fit."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Generic, NamedTuple

import pyarrow as pa

from sparkml_ext._core.features.dataset import Dataset, Problem
from sparkml_ext._core.features.moments import Statistics
from sparkml_ext._core.features.onehot import OneHot
from sparkml_ext._core.features.survey import NoSummary, S, Survey
from sparkml_ext._core.local_runner import LocalRunner
from sparkml_ext._core.runner import MB, Blocks

SMALL_INPUT_BYTES = 4 * MB


class Surveyed(NamedTuple, Generic[S]):
    dataset: Dataset
    features: S
    batches: Blocks[pa.RecordBatch]
    # The same batches in this process, if they are so few that a job costs more than the work.
    nearby: Blocks[pa.RecordBatch] | None
    nbytes: int  # of the batches


def survey(
    batches: Blocks[pa.RecordBatch],
    problem: Problem,
    new_summary: Callable[[], Any] = NoSummary,
    depth: int | None = None,
    nearby_bytes: int | None = None,
) -> Surveyed[Any]:
    found, nearby = run_survey(batches, problem, new_summary, depth, nearby_bytes)
    return Surveyed(found.conclude(), found.features, batches, nearby, found.nbytes)


def run_survey(
    batches: Blocks[pa.RecordBatch],
    problem: Problem,
    new_summary: Callable[[], Any] = NoSummary,
    depth: int | None = None,
    nearby_bytes: int | None = None,
) -> tuple[Survey[Any], Blocks[pa.RecordBatch] | None]:
    """Return the merged survey, and `Surveyed.nearby`."""
    batches.runner.announce("reading the rows", 0.0)
    keep = nearby_bytes or SMALL_INPUT_BYTES
    most_from_one = batches.runner.result_bytes // 16  # a job returns up to 16 states

    def look(partition: int, own: Iterator[pa.RecordBatch]) -> list[Survey[Any]]:
        found = Survey(problem, new_summary(), keep, partition)
        for batch in own:
            found.update(batch)
        if found.nbytes > most_from_one:
            found.batches = None
        return [found]

    found = batches.transform(look).merged(depth) or Survey(problem, new_summary())
    nearby = None
    if found.batches is not None:
        partitions = [found.batches.get(at, []) for at in range(max(found.batches, default=0) + 1)]
        nearby = LocalRunner(batches.runner.listener).blocks(partitions)
    return found, nearby


def survey_statistics(
    batches: Blocks[pa.RecordBatch], problem: Problem, with_products: bool, depth: int | None
) -> Surveyed[Statistics]:
    """With the moments of the one-hot columns. Those need a second pass if there are categories."""
    if not problem.schema.has_categories and problem.class_weight is None:
        data = survey(batches, problem, partial(Statistics, with_products), depth)
        return data._replace(features=data.features.conclude(data.dataset.schema))
    data = survey(batches, problem, depth=depth)
    return data._replace(
        features=statistics_of(data.nearby or batches, data.dataset, with_products, depth)
    )


def statistics_of(
    batches: Blocks[pa.RecordBatch], dataset: Dataset, with_products: bool, depth: int | None
) -> Statistics:
    batches.runner.announce("measuring the features", 0.1)
    shared = batches.runner.share(dataset)

    def measure(_: int, own: Iterator[pa.RecordBatch]) -> list[Statistics]:
        found, one_hot = Statistics(with_products), OneHot(shared.value.schema)
        for features, labels, weights in filter(None, map(shared.value.examples, own)):
            found.update(one_hot.apply(features), None if shared.value.classes else labels, weights)
        return [found]

    statistics = batches.transform(measure).merged(depth) or Statistics(with_products)
    return statistics.conclude(dataset.schema)
