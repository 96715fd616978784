"""MLlib's streaming algorithms: gradient descent on each batch, from the last weights."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sparkml_ext._core.features.dataset import Dataset
from sparkml_ext._core.features.labels import Classes
from sparkml_ext._core.features.onehot import OneHot
from sparkml_ext._core.linear.model import Linear
from sparkml_ext._core.optim.classic import LeastSquaresGradient, LogisticGradient, SquaredL2Updater
from sparkml_ext._training.linear.classic import Schedule, check_width, descend, examples_of
from sparkml_ext._training.stream.knowledge import BatchContext, InitialModel, RowPolicy

_ZERO_AND_ONE = Classes((0.0, 1.0), (0, 1), 1)


class _SparingTheIntercept(SquaredL2Updater):
    def _penalised(
        self, old: np.ndarray, moved: np.ndarray, pull: float
    ) -> tuple[np.ndarray, float]:
        coefficients, penalty = super()._penalised(old[:-1], moved[:-1], pull)
        return np.append(coefficients, moved[-1]), penalty


@dataclass(frozen=True)
class ClassicMethod:
    logistic: bool
    schedule: Schedule
    intercept: bool
    initial_weights: np.ndarray | None
    initial: None = None

    def identity(self) -> dict[str, Any]:
        return {"algorithm": "classic", "logistic": self.logistic, "intercept": self.intercept}

    def get_row_policy(self, dataset: Dataset, initial: InitialModel | None) -> RowPolicy:
        return RowPolicy()

    def learn(self, context: BatchContext) -> tuple[Linear, np.ndarray]:
        dataset, width = context.dataset, context.dataset.schema.width
        if context.previous is None:
            weights = np.zeros(width) if self.initial_weights is None else self.initial_weights
            check_width(weights, width)
            weights = np.append(weights, [0.0] * self.intercept)
        else:
            weights = context.previous.memory
        blocks = examples_of(context.batches, replace(dataset, classes=None), self.intercept)
        gradient = LogisticGradient() if self.logistic else LeastSquaresGradient()
        updater = _SparingTheIntercept() if self.intercept else SquaredL2Updater()
        weights = descend(blocks, gradient, updater, self.schedule, weights)[0]
        classes, loss = (_ZERO_AND_ONE, "logistic") if self.logistic else (None, "squaredError")
        intercepts = weights[width:] if self.intercept else np.zeros(1)
        means = context.features.reindex(OneHot(dataset.schema)).compute_means_and_deviations()[0]
        model = Linear(dataset.schema, classes, loss, weights[:width, None], intercepts, means)
        return model, weights
