"""A network's settings, and the untrained network that follows from them and the data."""

from dataclasses import dataclass

import numpy as np

from sparkml_ext._core.errors import DataError
from sparkml_ext._core.features.dataset import Dataset
from sparkml_ext._core.features.moments import Moments
from sparkml_ext._core.features.onehot import OneHot
from sparkml_ext._core.features.scaling import Scaling
from sparkml_ext._core.neural.layers import Shape
from sparkml_ext._core.neural.model import Network

MAX_WEIGHTS = 2**27
# An early epoch may be returned, so the untrained function must be nearly constant.
_OUTPUT_INIT_SCALE = 0.2


@dataclass(frozen=True)
class NetworkSettings:
    hidden: tuple[int, ...] = (64, 64)
    activations: tuple[str, ...] = ("relu", "relu")
    ends: tuple[int, int] | None = None  # the input and output sizes, if the user stated them
    init: str = "auto"
    solver: str = "adam"
    step_size: float | None = None
    momentum: float = 0.9
    reg: float = 0.0
    dropout: float = 0.0
    epochs: int = 100
    tol: float = 1e-3
    patience: int = 10
    validation_fraction: float | None = None  # None is automatic
    batch_size: int | None = None
    workers: int | None = None
    frequency: int | None = None
    average_moments: bool = True
    depth: int | None = None
    seed: int = 0

    def random(self, *purpose: int) -> np.random.Generator:
        return np.random.default_rng([self.seed % 2**64, *purpose])


def untrained(
    settings: NetworkSettings, dataset: Dataset, features: Moments, labels: Moments
) -> Network:
    classes, scaling = dataset.classes, Scaling.of(features, centre=True)
    if classes is None:
        shifts, deviations = labels.compute_means_and_deviations()
        scales = np.where(deviations > 0, deviations, 1e-9 * np.maximum(np.abs(shifts), 1))
    else:
        shifts, scales = np.zeros(max(2, len(classes.seen))), np.ones(max(2, len(classes.seen)))
    one_hot = OneHot(dataset.schema, features.selected_columns)
    shape = Shape((one_hot.width, *settings.hidden, len(shifts)), settings.activations)
    inputs, outputs = settings.ends or (one_hot.nominal_width, shape.sizes[-1])
    fitting_outputs = (shape.sizes[-1], classes and len(classes.values))
    if inputs != one_hot.nominal_width or outputs not in fitting_outputs:
        raise DataError(
            f"layers starts with {inputs} and ends with {outputs}, but the rows need "
            f"{one_hot.nominal_width} inputs and {shape.sizes[-1]} outputs. hiddenLayers infers "
            "both."
        )
    if shape.size > MAX_WEIGHTS:
        raise DataError(
            f"Layers of {list(shape.sizes)} have {shape.size:,} weights; the limit is "
            f"{MAX_WEIGHTS:,}."
        )
    weights = shape.initial(settings.init, settings.random())
    # A constant column teaches nothing, so its weights would stay random. A rare one's values are
    # large once scaled, so its weights start small.
    varies = features.summarize_features()[1] > 0
    shape.layers(weights)[0][:-1] *= (varies * np.sqrt(features.densities))[:, None]
    if settings.init == "auto":
        last = shape.layers(weights)[-1]
        last *= _OUTPUT_INIT_SCALE
        if classes:  # softmax ignores what all outputs share, so no gradient would remove that
            last -= last.mean(axis=1, keepdims=True)
    layout = (dataset.problem.array_label, one_hot.selected_columns)
    return Network(dataset.schema, classes, scaling, shape, weights, shifts, scales, *layout)


def resumed(network: Network, initial: Network | np.ndarray) -> Network:
    """Start from a fitted network, or from flat weights in the input's units."""
    shape = network.nominal_shape
    if isinstance(initial, np.ndarray):
        if len(initial) != shape.size:
            raise DataError(
                f"initialWeights has {len(initial):,} values, but layers of {list(shape.sizes)} "
                f"need {shape.size:,}."
            )
        return network.with_first_layer(OneHot(network.schema), shape.layers(initial))
    check_same_layers(network, initial, slice(1, None))
    if network.classes:
        network.classes.check_same(initial.classes)
    return network.with_first_layer(initial.one_hot, initial.in_input_units())


def check_same_layers(network: Network, initial: Network, layers: slice) -> None:
    shape, other = network.nominal_shape, initial.nominal_shape
    if (other.sizes[layers], other.activations) != (shape.sizes[layers], shape.activations):
        raise DataError(f"initialModel has {other}, but this fit has {shape}.")
