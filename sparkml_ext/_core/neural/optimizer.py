"""The update rules, and the state that workers average."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparkml_ext._core.jit import kernel

SGD, NESTEROV, ADAM = range(3)  # each is also the number of moments that it keeps
SOLVERS = {"sgd": SGD, "gd": SGD, "nesterov": NESTEROV, "adam": ADAM}

_SQUARE_DECAY, _EPSILON = 0.999, 1e-8
# A moment that decays toward 0 would pass through the subnormal floats, which are very slow.
_TINY = np.float32(1e-18)


@dataclass(frozen=True)
class State:
    values: np.ndarray  # (1 + moments, weights) float32: the weights, then the solver's moments
    steps: float = 0.0

    @classmethod
    def fresh(cls, weights: np.ndarray, solver: int) -> "State":
        values = np.zeros((1 + solver, len(weights)), np.float32)
        values[0] = weights
        return cls(values)

    @property
    def weights(self) -> np.ndarray:
        return self.values[0]


class Optimizer(NamedTuple):
    solver: int
    step_size: float
    momentum: float
    l2: float

    def update(
        self, layer: list[np.ndarray], rows: np.ndarray, gradient: np.ndarray, step: float
    ) -> None:
        """Move these rows, the last being the bias. `layer` lists its weights and moments."""
        rate = self.step_size
        if self.solver == ADAM:
            rate *= (1 - _SQUARE_DECAY**step) ** 0.5 / (1 - self.momentum**step)
        weights, first, second = (*layer, layer[0], layer[0])[:3]
        _update(self.solver, rate, self.momentum, self.l2, rows, gradient, weights, first, second)


@kernel
def _update(
    solver: int,
    step_size: float,
    momentum: float,
    l2: float,
    rows: np.ndarray,
    gradient: np.ndarray,
    weights: np.ndarray,
    first: np.ndarray,
    second: np.ndarray,
) -> None:
    rate, keep, admit = np.float32(step_size), np.float32(momentum), np.float32(1 - momentum)
    decay, fresh = np.float32(_SQUARE_DECAY), np.float32(1 - _SQUARE_DECAY)
    for at in range(len(rows)):
        row, slopes = rows[at], gradient[at]
        own, mean, square = weights[row], first[row], second[row]
        pull = np.float32(l2 if at < len(rows) - 1 else 0.0)
        if solver == ADAM:
            for k in range(len(own)):
                slope = slopes[k] + pull * own[k] + _TINY
                mean[k] = new_mean = keep * mean[k] + admit * slope
                square[k] = new_square = decay * square[k] + fresh * slope * slope + _TINY
                own[k] -= rate * new_mean / (np.sqrt(new_square) + np.float32(_EPSILON))
        elif solver == NESTEROV:
            for k in range(len(own)):
                slope = slopes[k] + pull * own[k] + _TINY
                mean[k] = velocity = keep * mean[k] + slope
                own[k] -= rate * (slope + keep * velocity)
        else:
            for k in range(len(own)):
                own[k] -= rate * (slopes[k] + pull * own[k])
