"""From surveyed batches to a network."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sparkml_ext._core.features.moments import Moments
from sparkml_ext._core.neural.model import Network
from sparkml_ext._core.neural.optimizer import State
from sparkml_ext._core.neural.recipe import NetworkSettings, resumed, untrained
from sparkml_ext._core.neural.visits import plan_visits
from sparkml_ext._training.neural.averaging import Averaging
from sparkml_ext._training.neural.preparation import NetworkInput
from sparkml_ext._training.neural.validation import MAX_REFIT_ROWS, plan_validation_split

# Unless the step size is given, it is multiplied by this when training first stalls,
_SLOWDOWN_FACTOR = 0.3
# and it shrinks over this last share of the epochs.
_COOLING_SHARE = 0.3
# A best epoch this early means that the step was too large to find the best weights. Training then
# starts again instead, with the step size multiplied by the factor.
_MAX_RESTART_EPOCH, _RESTART_FACTOR = 2, 0.15


@dataclass
class TrainingRun:
    weights: np.ndarray  # of the best epoch, in the first fold
    best_epoch: int = 0  # counted from 1; the last, without validation
    stopped_by: str = "maxIter"
    step_sizes: list[float] = field(default_factory=list)  # of the epochs that led to `weights`
    losses: list[float] = field(default_factory=list)
    validation_losses: list[float] = field(default_factory=list)


def fit_networks(
    data: NetworkInput, grid: Sequence[tuple[NetworkSettings, Network | np.ndarray | None]]
) -> list[tuple[Network, dict[str, Any]]]:
    fitted = []
    for settings, initial in grid:
        with data.batches.runner.scope():
            fitted.append(fit_network(data, settings, initial))
    return fitted


def fit_network(
    data: NetworkInput, settings: NetworkSettings, initial: Network | np.ndarray | None = None
) -> tuple[Network, dict[str, Any]]:
    """The network, and some facts on how it was trained."""
    dataset, features = data.dataset, data.statistics.features
    network = untrained(settings, dataset, features, data.statistics.labels)
    network = _rescale_sparse_inputs(network, features)
    if dataset.class_totals is not None and settings.init == "auto":
        network = _start_at_prior(network, dataset.class_totals)
    network = network if initial is None else resumed(network, initial)
    # An explicit batch size counts the rows as they are given.
    visits = plan_visits(features, None if settings.batch_size else data.rule)
    split = plan_validation_split(settings, dataset, features, data.rule, visits.visits_per_row)
    averaging = Averaging(data.batches, dataset, features, network, settings, visits, split)
    start = State.fresh(network.weights, averaging.worker.optimizer.solver)
    run = _train_until_plateau(averaging, start)
    weights = run.weights
    if split and run.validation_losses and dataset.rows <= MAX_REFIT_ROWS:
        weights = _refit_on_all_rows(averaging, start, run.step_sizes)

    deal = averaging.deal
    validation_facts = {"validationHistory": run.validation_losses, "bestIteration": run.best_epoch}
    return network.with_weights(weights), {
        "objectiveHistory": run.losses,
        **(validation_facts if run.validation_losses else {}),
        "totalIterations": len(run.losses),
        "stoppedBy": run.stopped_by,
        "outlierRows": data.outlier_count,
        "numericFeaturesWithGaps": features.columns_with_missing,
        "numWorkers": deal.workers,
        "batchSize": deal.batch_size,
        "averagingFrequency": deal.frequency,
        "rowsSeen": averaging.rows_seen,
        "computeSeconds": np.round(averaging.compute_seconds, 5).tolist(),
        "exchangeSeconds": np.round(averaging.exchange_seconds, 5).tolist(),
    }


def _rescale_sparse_inputs(network: Network, features: Moments) -> Network:
    """Return the same function, scaled so that each input's nonzero values are about 1.

    At unit variance, a rare level's indicator is so large that one step memorises its rows.
    """
    factors = np.sqrt(np.where(features.densities > 0, features.densities, 1))
    weights = network.weights.copy()
    network.shape.layers(weights)[0][:-1] /= factors[:, None]
    scaling = replace(network.scaling, scales=network.scaling.scales / factors)
    return replace(network, scaling=scaling, weights=weights)


def _start_at_prior(network: Network, class_totals: np.ndarray) -> Network:
    """Set the output biases so that an input of zeros gets the classes' shares.

    Early stopping may return an epoch before which the biases could not have got there.
    """
    weights, sizes = network.weights.copy(), network.shape.sizes
    layers, shares = network.shape.layers(weights), np.zeros(sizes[-1])
    shares[: len(class_totals)] = class_totals / class_totals.sum()
    margins = network.shape.forward(layers, np.zeros((1, sizes[0]), np.float32))[0][0]
    log_shares = np.log(np.maximum(shares, 1e-6))
    layers[-1][-1] += log_shares - log_shares.mean() - margins
    return replace(network, weights=weights)


def _train_until_plateau(averaging: Averaging, start: State) -> TrainingRun:
    """Train all folds epoch by epoch, until the validation loss, or else the objective, stalls."""
    settings, folds = averaging.settings, averaging.folds
    run, states = TrainingRun(start.weights), [start] * len(folds)
    watch, may_slow_down = Plateau(settings, averaging.guess), not settings.step_size
    step_size, step_sizes = averaging.step_size, []
    for epoch in range(settings.epochs):
        last = f": loss {run.losses[-1]:.4g}" if run.losses else ""
        averaging.shards.runner.announce(f"epoch {epoch + 1}{last}", epoch / settings.epochs)
        step_sizes.append(step_size * _compute_cooling(settings, epoch, settings.epochs))
        averaging.set_step_size(step_sizes[-1])
        results = list(map(averaging.epoch, states, [epoch] * len(folds), folds))
        states = [result.state for result in results]
        loss = sum(result.loss for result in results) / len(results)
        run.losses.append(loss)
        if averaging.is_validated:
            loss = averaging.compute_validation_loss([result.weights for result in results])
            run.validation_losses.append(loss)
        if not epoch or not averaging.is_validated or loss <= min(run.validation_losses):
            run.weights, run.best_epoch = results[0].weights, epoch + 1
            run.step_sizes = step_sizes.copy()
        if not watch.stalled_at(loss):
            continue
        if not may_slow_down:
            run.stopped_by = "validation" if averaging.is_validated else "tol"
            break
        may_slow_down = False
        if averaging.is_validated and run.best_epoch <= _MAX_RESTART_EPOCH:
            states, step_sizes = [start] * len(folds), []
            step_size, watch = step_size * _RESTART_FACTOR, Plateau(settings, averaging.guess)
        else:
            step_size *= _SLOWDOWN_FACTOR
    if run.losses:
        averaging.check(run.losses[-1], len(run.losses) - 1)
    return run


def _refit_on_all_rows(averaging: Averaging, state: State, step_sizes: list[float]) -> np.ndarray:
    """Return the weights after one epoch for each of `step_sizes`, with no row held out."""
    weights = state.weights
    for epoch, step_size in enumerate(step_sizes):
        averaging.shards.runner.announce(f"epoch {epoch + 1} on all rows")
        # No validation loss picks a good epoch here, so the last one must have little noise.
        cooling = _compute_cooling(averaging.settings, epoch, len(step_sizes))
        averaging.set_step_size(min(step_size, step_sizes[0] * cooling))
        state, _, weights = averaging.epoch(state, epoch)
    return weights


def _compute_cooling(settings: NetworkSettings, epoch: int, epoch_count: int) -> float:
    """Return the factor on an automatic step size, which falls linearly over the last epochs."""
    if settings.step_size or epoch == 0:
        return 1.0
    return min(1.0, (epoch_count - epoch) / (math.ceil(_COOLING_SHARE * epoch_count) + 1))


class Plateau:
    """Tells when `patience` epochs in a row have not lowered a loss by `tol` of itself."""

    def __init__(self, settings: NetworkSettings, guess: float) -> None:
        self._settings, self._floor = settings, 0.02 * guess  # a loss near 0 always falls by tol
        self._best, self._waited = math.inf, 0

    def stalled_at(self, loss: float) -> bool:
        self._waited += 1
        if loss + self._settings.tol * max(loss, self._floor) < self._best:
            self._best, self._waited = loss, 0
        stalled = self._waited >= self._settings.patience
        self._waited *= not stalled
        return stalled
