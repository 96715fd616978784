"""Networks: params, estimator and model."""

from collections.abc import Sequence
from typing import Any, ClassVar, Generic, Self

import numpy as np
import pyarrow as pa
from pyspark.ml.linalg import Vector

from sparkml_ext._core.errors import counted
from sparkml_ext._core.features.dataset import Problem
from sparkml_ext._core.neural.layers import ACTIVATIONS
from sparkml_ext._core.neural.model import Network
from sparkml_ext._core.neural.optimizer import SOLVERS
from sparkml_ext._core.neural.recipe import NetworkSettings
from sparkml_ext._core.predictor import PREDICTION
from sparkml_ext._core.runner import Blocks
from sparkml_ext._display.progress import log
from sparkml_ext._ml import checks
from sparkml_ext._ml.checks import flag, list_of, number, one_of, whole
from sparkml_ext._ml.estimator import M, Trained
from sparkml_ext._ml.gradient import GradientEstimator, GradientParams
from sparkml_ext._ml.model import BaseModel
from sparkml_ext._ml.params import Setting, param, with_default
from sparkml_ext._ml.weight_layout import build_weight_vector
from sparkml_ext._training.neural.fit import fit_networks
from sparkml_ext._training.neural.preparation import prepare_input
from sparkml_ext._training.stream.network import NetworkMethod

_activation = one_of(*ACTIVATIONS)
_solver = one_of(*SOLVERS)._replace(
    expected="'adam', 'nesterov' or 'sgd' (also 'gd'); L-BFGS cannot use mini-batches"
)


class NetworkParams(GradientParams):
    hiddenLayers: Setting[Sequence[int]] = param(
        [64, 64], "The size of each hidden layer.", list_of(whole(1))
    )
    layers: Setting[Sequence[int] | None] = param(
        None,
        "Instead of hiddenLayers, as in MLlib: the sizes from the input to the output.",
        list_of(whole(1)),
    )
    activation: Setting[str | Sequence[str]] = param(
        "relu",
        "Of all hidden layers, or of each.",
        checks.either(
            _activation,
            list_of(_activation),
            expected=f"{_activation.expected}, or a list of those",
        ),
    )
    weightInit: Setting[str] = param(
        "auto",
        "The spread of the first weights. 'auto' is 'he' for relu and gelu, else 'xavier'.",
        one_of("auto", "xavier", "he"),
    )
    solver: Setting[str] = param("adam", "The update rule.", _solver)
    stepSize: Setting[float | None] = param(
        None,
        "A constant step size. None starts at one that suits the solver, and lowers it on the way.",
        number(above=0),
    )
    momentum: Setting[float] = param(
        0.9, "Of Nesterov's velocity, or of Adam's mean gradient.", number(0, below=1)
    )
    dropout: Setting[float] = param(
        0.0, "The share of hidden units left out of each step.", number(0, below=1)
    )
    maxIter: Setting[int] = param(100, "The most epochs.", whole(0))
    tol: Setting[float] = param(
        1e-3, "An epoch makes progress if it lowers the loss by this share.", number(0)
    )
    patience: Setting[int] = with_default(GradientParams.patience, 10)
    validationFraction: Setting[float | None] = param(
        None,
        "The share of rows, chosen by hash, that decides early stopping when no "
        "validationIndicatorCol is given. None is 0.1, but at most 50,000 rows; 0 turns it off.",
        number(0, 0.5),
    )
    batchSize: Setting[int | None] = param(
        None,
        "The rows in each step of a worker; None for 16 to 256, by the size of its shard.",
        whole(1),
    )
    blockSize: Setting[int | None] = param(
        None,
        "MLlib's name for the rows stacked into one matrix. It serves as batchSize if that is "
        "not set.",
        whole(1),
    )
    numWorkers: Setting[int | None] = param(
        None,
        "How many shards train side by side; None for the task slots, or fewer on few rows.",
        whole(1, 10_000),
    )
    averagingFrequency: Setting[int | None] = param(
        None,
        "A worker's steps between averages; None for once an epoch, or for each 64 MB of a shard.",
        whole(1),
    )
    averageOptimizerState: Setting[bool] = param(
        True, "Whether the solver's moments are averaged too, or start afresh in each round.", flag
    )


class NetworkEstimator(NetworkParams, GradientEstimator[M], Generic[M]):
    initialWeights: Setting[Sequence[float] | None] = param(
        None, "The first weights, in the order and units of a model's `weights`.", list_of(number())
    )

    def _network_settings(self) -> NetworkSettings:
        get = self._get
        hidden, layers, activations = get("hiddenLayers"), get("layers"), get("activation")
        if layers is not None:
            if self.isSet("hiddenLayers") or len(layers) < 2:
                raise ValueError(
                    "Set hiddenLayers, or layers with at least an input and an output size."
                )
            hidden = layers[1:-1]
        activations = [activations] * len(hidden) if isinstance(activations, str) else activations
        if len(activations) != len(hidden):
            raise ValueError(
                f"activation lists {len(activations)}, but there are {len(hidden)} hidden layers."
            )
        if get("initialWeights") is not None and get("initialModel") is not None:
            raise ValueError("Set initialWeights or initialModel, not both.")
        if get("validationFraction") and get("validationIndicatorCol"):
            raise ValueError("Set validationFraction or validationIndicatorCol, not both.")
        return NetworkSettings(
            hidden=tuple(hidden),
            activations=tuple(activations),
            ends=layers and (layers[0], layers[-1]),
            init=get("weightInit"),
            solver=get("solver"),
            step_size=get("stepSize"),
            momentum=get("momentum"),
            reg=get("regParam"),
            dropout=get("dropout"),
            epochs=get("maxIter"),
            tol=get("tol"),
            patience=get("patience"),
            validation_fraction=get("validationFraction"),
            batch_size=get("batchSize") or get("blockSize"),
            workers=get("numWorkers"),
            frequency=get("averagingFrequency"),
            average_moments=get("averageOptimizerState"),
            depth=get("aggregationDepth"),
            seed=get("seed"),
        )

    def _start(self) -> Network | np.ndarray | None:
        weights = self._get("initialWeights")
        return self._initial_predictor() if weights is None else np.array(weights)

    def _train(
        self, batches: Blocks[pa.RecordBatch], problem: Problem, grid: Sequence[Self]
    ) -> Trained:
        plans = [(own._network_settings(), own._start()) for own in grid]
        data = prepare_input(batches, problem, plans[0][0].depth)
        if data.outlier_count:
            log.warning(
                "%s: left out %s with a feature or label far beyond all others.",
                type(self).__name__,
                counted(data.outlier_count, "row"),
            )
        return data.dataset, fit_networks(data, plans)

    def _stream_method(self) -> NetworkMethod:
        weights = self._get("initialWeights")
        weights = None if weights is None else np.array(weights)
        return NetworkMethod(self._network_settings(), self._get_initial_model(), weights)


class NetworkModel(NetworkParams, BaseModel):
    _predictor_class: ClassVar[type[Network]] = Network

    @property
    def layerSizes(self) -> list[int]:
        """From the input, where a category has a unit for each level, to the output."""
        return list(self._predictor.nominal_shape.sizes)

    @property
    def weights(self) -> Vector:
        """In MLlib's order, for features and labels in their own units."""
        return build_weight_vector(self._predictor)

    def _sizes(self) -> dict[str, Any]:
        return {"layers": self.layerSizes} | super()._sizes()


class NetworkRegressionModel(NetworkModel):
    def predict(self, value: Any) -> float | list[float]:
        """The prediction for a vector, or for a Row, dict or list of the feature columns."""
        return self._predict_row(value, PREDICTION).tolist()  # type: ignore[no-any-return]
