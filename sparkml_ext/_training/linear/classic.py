"""MLlib's mini-batch gradient descent: one job for each step."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from sparkml_ext._core.errors import DataError
from sparkml_ext._core.features.dataset import Dataset, Examples
from sparkml_ext._core.features.matrix import side_by_side
from sparkml_ext._core.optim.classic import Gradient, Updater
from sparkml_ext._core.optim.sums import Sums
from sparkml_ext._core.runner import Blocks, Shared

# A last loss this many times the first, or than 1, is no accident of a sample.
_DIVERGED = 1e3


@dataclass(frozen=True)
class Schedule:
    step_size: float
    iterations: int
    reg: float
    fraction: float
    tol: float
    seed: int = 42
    depth: int | None = None

    def warn(self, rows: int) -> None:
        coverage = self.iterations * self.fraction
        doubts = {
            "is too small to draw a row in a step": rows * self.fraction < 1,
            "will not cover the rows in numIterations steps": 0 < coverage < 1,
            "makes the test of convergenceTol unsteady": self.fraction < 1 and self.tol > 0,
        }
        for doubt in (doubt for doubt, applies in doubts.items() if applies):
            warnings.warn(f"miniBatchFraction={self.fraction} {doubt}.", stacklevel=4)


def check_width(weights: np.ndarray, width: int) -> None:
    if len(weights) != width:
        raise DataError(
            f"There are {len(weights):,} weights, but the rows have {width:,} features."
        )


def examples_of(
    batches: Blocks[pa.RecordBatch], dataset: Dataset, intercept: bool = False
) -> Blocks[Examples]:
    """With `intercept`, the features get a last column of ones."""

    def read(batch: pa.RecordBatch) -> list[Examples]:
        examples = dataset.examples(batch)
        if examples and intercept:
            ones = np.ones((len(examples.labels), 1))
            examples = examples._replace(features=side_by_side([examples.features, ones]))
        return [examples] if examples else []

    blocks = batches.flat_map(read)
    return blocks.cache() if batches.runner.is_local else blocks  # Spark has the batches cached


def descend(
    blocks: Blocks[Examples],
    gradient: Gradient,
    updater: Updater,
    schedule: Schedule,
    weights: np.ndarray,
) -> tuple[np.ndarray, list[float]]:
    """The last weights, and before each step the mean loss of its sample plus the penalty."""
    runner, losses = blocks.runner, list[float]()
    penalty = updater.compute(weights, np.zeros(len(weights)), 0.0, 1, schedule.reg)[1]
    for iteration in range(1, schedule.iterations + 1):
        runner.announce(f"step {iteration}", (iteration - 1) / schedule.iterations)
        shared = runner.share(weights)
        sums = blocks.transform(
            partial(_sample_sums, gradient, shared, schedule, iteration)
        ).merged(schedule.depth)
        shared.release()
        if not sums:
            continue
        losses.append(float(sums["loss"] / sums["rows"] + penalty))
        with np.errstate(over="ignore", invalid="ignore"):
            mean = sums["gradient"] / sums["rows"]
            moved, penalty = updater.compute(
                weights.copy(), mean, schedule.step_size, iteration, schedule.reg
            )
            weights, change = np.asarray(moved, np.float64), np.linalg.norm(moved - weights)
        if not math.isfinite(losses[-1] + change):
            raise _divergence(schedule, iteration)
        if len(losses) > 1 and change < schedule.tol * max(float(np.linalg.norm(weights)), 1.0):
            break
    if losses and losses[-1] > _DIVERGED * max(abs(losses[0]), 1.0):
        raise _divergence(schedule, len(losses))
    return weights, losses


def _divergence(schedule: Schedule, iteration: int) -> DataError:
    return DataError(
        f"Gradient descent had diverged by step {iteration}: stepSize={schedule.step_size} is too "
        "large for these features. Lower it, or scale the features."
    )


def _sample_sums(
    gradient: Gradient,
    weights: Shared[np.ndarray],
    schedule: Schedule,
    iteration: int,
    partition: int,
    blocks: Iterator[Examples],
) -> list[Sums]:
    random, sums = np.random.default_rng([schedule.seed % 2**64, iteration, partition]), Sums()
    for features, labels, _ in blocks:
        if schedule.fraction < 1:
            drawn = np.flatnonzero(random.random(len(labels)) < schedule.fraction)
            features, labels = features[drawn], labels[drawn]
        if len(labels):
            with np.errstate(over="ignore", invalid="ignore"):
                slope, loss = gradient.compute(features, labels, weights.value)
            if np.shape(slope) != weights.value.shape or np.ndim(loss):
                raise DataError(
                    f"{type(gradient).__name__}.compute must return a gradient of shape "
                    f"{weights.value.shape} and one loss, both summed over the rows, but returned "
                    f"shapes {np.shape(slope)} and {np.shape(loss)}."
                )
            sums = sums.merge(Sums(gradient=slope, loss=loss, rows=len(labels)))
    return [sums]
