"""A network learns a batch by going on with its optimiser."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sparkml_ext._core.features.column_mapping import ColumnMapping
from sparkml_ext._core.features.dataset import Dataset
from sparkml_ext._core.neural.model import Network
from sparkml_ext._core.neural.optimizer import SOLVERS, State
from sparkml_ext._core.neural.recipe import NetworkSettings, check_same_layers, resumed, untrained
from sparkml_ext._core.neural.visits import plan_visits
from sparkml_ext._training.neural.averaging import Averaging
from sparkml_ext._training.stream.knowledge import BatchContext, InitialModel, RowPolicy
from sparkml_ext._training.stream.sampling import DEFAULT_SAMPLE_SIZE

_FEWEST_STEPS = 16  # a small batch is gone through several times
# The sample serves to find outliers, and to measure new levels. The network does not train on it.
_ROW_POLICY = RowPolicy(DEFAULT_SAMPLE_SIZE, outlier_distance=10, min_batch_count=3)
# No value seen so far is larger once scaled, however small a half-life has made the deviation.
_MAX_SCALED_VALUE = 10
_MAX_CONVERTED_WEIGHT = 1.0  # the root mean square up to which a change of units raises weights
_DIVERGENT_LOSS_RATIO = 1e4  # to the loss of a constant prediction; outlying rows stay below it


@dataclass(frozen=True)
class NetworkMethod:
    settings: NetworkSettings
    initial: InitialModel | None = None
    initial_weights: np.ndarray | None = None

    def identity(self) -> dict[str, Any]:
        settings = self.settings
        return {
            "hiddenLayers": list(settings.hidden),
            "activation": list(settings.activations),
            "solver": settings.solver,
        }

    def get_row_policy(self, dataset: Dataset, initial: InitialModel | None) -> RowPolicy:
        return _ROW_POLICY

    def learn(self, context: BatchContext) -> tuple[Network, State]:
        settings = replace(self.settings, ends=None)  # both ends may grow
        network = _build_network(settings, context)
        previous: Any = context.previous
        if previous is None:
            if self.initial_weights is not None:
                network = resumed(network, self.initial_weights)
            state = State.fresh(network.weights, SOLVERS[settings.solver])
        elif previous.memory is None:
            check_same_layers(network, previous.predictor, slice(1, -1))
            weights = _convert_weights(previous.predictor, network)
            state = State.fresh(weights, SOLVERS[settings.solver])
        else:
            state = _convert_state(previous.memory, previous.predictor, network)
        if context.batch_row_count:
            state = _train(settings, context, network, state)
        weights = state.weights
        if context.initial:
            # The optimiser forgets within a few batches, so the model is a weighted mean.
            initial: Any = context.initial.predictor
            share = np.float32(min(context.initial.row_count / context.features.rows, 1))
            weights = weights + share * (_convert_weights(initial, network) - weights)
        return network.with_weights(weights), state


def _build_network(settings: NetworkSettings, context: BatchContext) -> Network:
    network = untrained(settings, context.dataset, context.features, context.labels)
    scaling = network.scaling
    distances = context.features.compute_max_distances(scaling.shifts)
    scales = np.maximum(scaling.scales, distances / _MAX_SCALED_VALUE)
    network = replace(network, scaling=replace(scaling, scales=scales))
    if network.classes:
        return network
    distances = context.labels.compute_max_distances(network.label_shifts)
    scales = np.maximum(network.label_scales, distances / _MAX_SCALED_VALUE)
    return replace(network, label_scales=scales)


def _train(
    settings: NetworkSettings, context: BatchContext, network: Network, state: State
) -> State:
    features = context.features
    averaging = Averaging(
        context.batches, context.dataset, features, network, settings, plan_visits(features)
    )
    deal = averaging.deal
    epochs = min(settings.epochs, math.ceil(_FEWEST_STEPS / (deal.rounds * deal.frequency)))
    first = _FEWEST_STEPS * (context.previous.batches if context.previous else 0)
    for epoch in range(epochs):
        state, loss, _ = averaging.epoch(state, first + epoch)
        if settings.step_size:  # the error asks to lower it
            averaging.check(loss, epoch, leeway=_DIVERGENT_LOSS_RATIO)
    return state


def _convert_weights(old: Network, new: Network) -> np.ndarray:
    """Return the weights with which `new` predicts as `old` does. New outputs start at 0."""
    first, *rest = old.in_input_units()
    mapping = ColumnMapping(old.one_hot, new.one_hot)
    moved, offsets = mapping.move_weights(first[:-1], old.scaling.means)
    layers = [np.vstack([moved, first[-1] + offsets]), *rest]
    layers[-1] = np.pad(layers[-1], [(0, 0), (0, new.shape.sizes[-1] - old.shape.sizes[-1])])
    return new.with_input_units(layers).weights


def _limit_growth(weights: np.ndarray, factors: np.ndarray) -> None:
    """Shrink rows of `weights` in place, so that multiplying by `factors` leaves them moderate.

    Scales from the first few rows can be wrong by orders of magnitude.
    """
    sizes = np.sqrt(np.mean(np.square(weights, dtype=np.float64), axis=1))
    limits = np.maximum(1, _MAX_CONVERTED_WEIGHT / np.maximum(sizes, 1e-30))
    weights *= np.minimum(1, limits / factors)[:, None]


def _convert_state(state: State, old: Network, new: Network) -> State:
    mapping, weights = ColumnMapping(old.one_hot, new.one_hot), state.weights.copy()
    layers, factors = old.shape.layers(weights), np.ones(old.one_hot.width)
    is_kept = mapping.sources >= 0
    sources = mapping.sources[is_kept]
    np.maximum.at(factors, sources, new.scaling.scales[is_kept] / old.scaling.scales[sources])
    _limit_growth(layers[0][:-1], factors)
    if new.classes is None:
        _limit_growth(layers[-1].T, old.label_scales / new.label_scales)
        reach = _MAX_SCALED_VALUE * new.label_scales
        shifts = np.clip(old.label_shifts, new.label_shifts - reach, new.label_shifts + reach)
        old = replace(old, label_shifts=shifts)

    values = np.zeros((len(state.values), new.shape.size), np.float32)
    values[0] = _convert_weights(replace(old, weights=weights), new)
    # The solver's moments of a new weight start at 0, and its squared gradient at the layer's mean.
    for moment in range(1, len(values)):
        pairs = zip(
            old.shape.layers(state.values[moment]), new.shape.layers(values[moment]), strict=True
        )
        for index, (source, target) in enumerate(pairs):
            target[:] = source.mean() if moment == 2 else 0
            if index == 0:
                target[np.append(is_kept, True), : source.shape[1]] = source[np.append(sources, -1)]
            else:
                target[:, : source.shape[1]] = source
    return State(values, state.steps)
