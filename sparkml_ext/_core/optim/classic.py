"""The two halves of MLlib's gradient descent, for numpy blocks."""

import math
from abc import ABC, abstractmethod

import numpy as np

from sparkml_ext._core.errors import DataError
from sparkml_ext._core.features.matrix import Matrix
from sparkml_ext._core.optim.losses import HINGE, LOGISTIC, SQUARED, VALUE, Loss


class Gradient(ABC):
    """A loss. Subclass it to train with your own."""

    @abstractmethod
    def compute(
        self, features: Matrix, labels: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """The gradient and the loss, each summed over a block of rows.

        `features` is (rows, len(weights)): a numpy array, or a scipy CSR matrix if the rows are
        sparse. `features @ weights` and `errors @ features` work on both.
        """


class _LinearGradient(Gradient):
    _kind: int

    def compute(
        self, features: Matrix, labels: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, float]:
        if self._kind != SQUARED and len(others := labels[(labels != 0) & (labels != 1)]):
            raise DataError(
                f"{type(self).__name__} needs labels of 0 and 1, but one is {others[0]}."
            )
        found = Loss(self._kind).derive((features @ weights)[:, None], labels, np.ones(len(labels)))
        return found.slopes[:, 0] @ features, float(found.totals[VALUE])


class LeastSquaresGradient(_LinearGradient):
    """Half the squared error."""

    _kind = SQUARED


class LogisticGradient(_LinearGradient):
    """The log loss of labels 0 and 1."""

    _kind = LOGISTIC


class HingeGradient(_LinearGradient):
    """The loss of a linear support vector machine, for labels 0 and 1."""

    _kind = HINGE


class Updater(ABC):
    """A rule for a step, with its penalty. Subclass it to train with your own."""

    @abstractmethod
    def compute(
        self,
        weights: np.ndarray,
        gradient: np.ndarray,
        stepSize: float,
        iteration: int,
        regParam: float,
    ) -> tuple[np.ndarray, float]:
        """The new weights and their penalty. `gradient` is a mean, and `iteration` starts at 1."""


class _ShrinkingUpdater(Updater):
    """Steps by stepSize / sqrt(iteration)."""

    def compute(
        self,
        weights: np.ndarray,
        gradient: np.ndarray,
        stepSize: float,
        iteration: int,
        regParam: float,
    ) -> tuple[np.ndarray, float]:
        step = stepSize / math.sqrt(iteration)
        moved, penalty = self._penalised(weights, weights - step * gradient, step * regParam)
        return moved, regParam * penalty

    @abstractmethod
    def _penalised(
        self, old: np.ndarray, moved: np.ndarray, pull: float
    ) -> tuple[np.ndarray, float]: ...


class SimpleUpdater(_ShrinkingUpdater):
    """No penalty."""

    def _penalised(
        self, old: np.ndarray, moved: np.ndarray, pull: float
    ) -> tuple[np.ndarray, float]:
        return moved, 0.0


class L1Updater(_ShrinkingUpdater):
    """The penalty regParam * sum(|w|), which sets small weights to exactly 0."""

    def _penalised(
        self, old: np.ndarray, moved: np.ndarray, pull: float
    ) -> tuple[np.ndarray, float]:
        moved = moved - np.clip(moved, -pull, pull)
        return moved, float(np.abs(moved).sum())


class SquaredL2Updater(_ShrinkingUpdater):
    """The penalty regParam * sum(w^2) / 2."""

    def _penalised(
        self, old: np.ndarray, moved: np.ndarray, pull: float
    ) -> tuple[np.ndarray, float]:
        moved = moved - pull * old
        return moved, float(moved @ moved) / 2
