"""Parameter averaging: all workers start from one state, take some steps, and are averaged."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparkml_ext._core.errors import DataError
from sparkml_ext._core.features.dataset import Dataset
from sparkml_ext._core.features.encoder import Block, Encoder
from sparkml_ext._core.features.moments import Moments
from sparkml_ext._core.neural.model import Network
from sparkml_ext._core.neural.optimizer import ADAM, NESTEROV, SGD, SOLVERS, Optimizer, State
from sparkml_ext._core.neural.recipe import NetworkSettings
from sparkml_ext._core.neural.visits import VisitPlan
from sparkml_ext._core.neural.worker import Worker
from sparkml_ext._core.optim.sums import Sums
from sparkml_ext._core.runner import Blocks, Shared
from sparkml_ext._training.neural.shards import Deal, Piece, Shards, select_training_rows
from sparkml_ext._training.neural.validation import ValidationSplit

_STEP_SIZES = {SGD: 0.1, NESTEROV: 0.02, ADAM: 0.004}
_FEWEST_ROWS_PER_WORKER = 5000


class EpochResult(NamedTuple):
    state: State
    loss: float  # the mean on the way
    # With validation, a mean of the epoch's iterates, which has less of the steps' noise.
    weights: np.ndarray


class Averaging:
    def __init__(
        self,
        batches: Blocks[pa.RecordBatch],
        dataset: Dataset,
        features: Moments,
        network: Network,
        settings: NetworkSettings,
        visits: VisitPlan,
        split: ValidationSplit | None = None,
    ) -> None:
        self.settings, scaling, shape = settings, network.scaling, network.shape
        regression = dataset.classes is None
        label_units = (network.label_shifts, network.label_scales) if regression else ()
        encoder = Encoder(dataset, network.one_hot, scaling, *label_units)
        stored = shape.sizes[0] if scaling.dense else float(features.densities.sum())
        row_bytes = stored * (4 if scaling.dense else 8) + 16 + 8 * shape.sizes[-1] * regression
        workers = settings.workers or int(
            np.clip(dataset.rows // _FEWEST_ROWS_PER_WORKER, 1, batches.runner.slots)
        )
        self.deal = deal = Deal.of(
            dataset.rows,
            row_bytes,
            workers,
            settings.batch_size,
            settings.frequency,
            visits.visits_per_row,
        )
        weights_in_use = int(shape.size - (shape.sizes[0] - stored) * shape.sizes[1])
        batches.runner.announce("dealing the rows to the workers", 0.02)
        self.shards = Shards(
            batches, encoder, deal, row_bytes, weights_in_use, visits.unit_weight, split
        )
        # The folds that training runs on side by side. None trains on all rows of the shards.
        self.folds: Sequence[int | None] = [None]
        self.is_validated = self.shards.held_out is not None
        if split and self.shards.held_out:
            total_weight = features.weight / visits.unit_weight
            self.folds = _find_usable_folds(self.shards.held_out, total_weight) or self.folds
            self.is_validated = None not in self.folds

        solver = SOLVERS[settings.solver]
        # More workers take fewer steps each, and their average is steadier, so steps can grow.
        # The mean of the iterates is steadier too.
        lowest = 1.5 if self.is_validated else 1.0
        boldness = float(np.clip(math.sqrt(deal.workers / 2), lowest, 2)) if solver == ADAM else 1.0
        step_size = settings.step_size or _STEP_SIZES[solver] * boldness
        optimizer = Optimizer(solver, step_size, settings.momentum, settings.reg)
        self.worker = Worker(
            shape,
            not regression,
            optimizer,
            settings.dropout,
            deal.batch_size,
            settings.average_moments,
            returns_iterates=self.is_validated,
            max_visit_weight=visits.max_weight,
        )
        self.guess = shape.sizes[-1] / 2 if regression else math.log(shape.sizes[-1])
        self._max_log_loss = split.max_log_loss if split else math.inf
        self.rows_seen = 0
        self.compute_seconds: list[float] = []
        self.exchange_seconds: list[float] = []

    @property
    def step_size(self) -> float:
        return self.worker.optimizer.step_size

    def set_step_size(self, step_size: float) -> None:
        optimizer = self.worker.optimizer._replace(step_size=step_size)
        self.worker = replace(self.worker, optimizer=optimizer)

    def epoch(self, state: State, number: int, fold: int | None = None) -> EpochResult:
        """Use each training row of `fold` once."""
        runner, total = self.shards.runner, Sums()
        rounds = self.settings.random(number).permutation(self.deal.rounds)
        for ordinal, round_ in enumerate(rounds, 1):
            began, shared = time.perf_counter(), runner.share(state)
            train = partial(_train, self.worker, shared, self.settings, number, fold)
            sums = self.shards.of_round(round_).map(train).merged(self.settings.depth) or Sums()
            shared.release()
            if not sums:
                continue
            if not (math.isfinite(sums["loss"]) and np.isfinite(sums["values"]).all()):
                raise self._divergence(number)
            state = self.worker.averaged(sums)
            total = total.merge(
                Sums(
                    loss=sums["loss"],
                    weight=sums["weight"],
                    iterates=sums["iterates"] * np.float32(ordinal),  # later rounds count more
                    visits=sums["visits"] * ordinal,
                )
            )
            self.rows_seen += sums["rows"]
            self.compute_seconds.append(
                sums["seconds"] / (1 if runner.is_local else min(runner.slots, sums["workers"]))
            )
            self.exchange_seconds.append(
                max(0.0, time.perf_counter() - began - self.compute_seconds[-1])
            )
        weights = state.weights
        if self.is_validated:
            weights = total["iterates"] / np.float32(total["visits"])
        return EpochResult(state, total["loss"] / total["weight"], weights)

    def compute_validation_loss(self, weights_by_fold: list[np.ndarray]) -> float:
        """Return the mean loss of all validation rows, each under the weights of its fold."""
        assert self.shards.held_out is not None
        shared = self.shards.runner.share(list(zip(self.folds, weights_by_fold, strict=True)))
        validate = partial(_validate, self.worker, shared, self._max_log_loss)
        sums = self.shards.held_out.flat_map(validate).merged(self.settings.depth)
        shared.release()
        return float(sums["loss"] / sums["weight"]) if sums else math.nan

    def check(self, loss: float, epoch: int, leeway: float = 10) -> None:
        """Raise if the loss is many times that of a guess."""
        if loss > leeway * self.guess:
            raise self._divergence(epoch)

    def _divergence(self, epoch: int) -> DataError:
        return DataError(
            f"Training diverged in epoch {epoch + 1}: stepSize={self.step_size:g} "
            "is too large for this network. Lower it."
        )


def _find_usable_folds(held_out: Blocks[Block], total_weight: float) -> list[int]:
    """Return the folds that have both validation and training rows."""
    sums = held_out.map(lambda block: Sums(weights=block.weights.sum(axis=0))).merged() or Sums()
    shares = np.atleast_1d(sums["weights"]) / total_weight
    return np.flatnonzero((shares > 0) & (shares < 1 - 1e-9)).tolist()


def _train(
    worker: Worker,
    state: Shared[State],
    settings: NetworkSettings,
    epoch: int,
    fold: int | None,
    piece: Piece,
) -> Sums:
    block = select_training_rows(piece[1], fold)
    return worker.train(state.value, block, settings.random(epoch, piece[0]))


def _validate(
    worker: Worker,
    weights_by_fold: Shared[list[tuple[int | None, np.ndarray]]],
    max_log_loss: float,
    block: Block,
) -> Iterator[Sums]:
    for fold, weights in weights_by_fold.value:
        own = block._replace(weights=block.weights[:, fold or 0])
        if not own.weights.all():
            own = own.take(np.flatnonzero(own.weights))
        if len(own.labels):
            yield worker.validate(weights, own, max_log_loss)
