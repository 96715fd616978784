"""Steps toward the minimum of a smooth function plus an L1 penalty.

With a Hessian the step is Newton's. With only its diagonal it is that of L-BFGS,
which for an L1 penalty keeps to one orthant (OWL-QN, by Andrew and Gao).
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from sparkml_ext._core.optim.newton import newton_step
from sparkml_ext._core.optim.spectrum import Hessian

_PAIRS = 10
_MANY_WEIGHTS = 2**17
_MAX_TRIALS = 12
# The tangents at both ends of a step meet halfway for a quadratic, and before this at a kink.
_KINK_POSITION = 0.02
_VALUE_RESOLUTION = 1e-13  # a smaller relative change of the value may be rounding error


class Point(NamedTuple):
    weights: np.ndarray
    value: float  # with the L1 penalty
    gradient: np.ndarray  # without it
    diagonal: np.ndarray  # of the Hessian
    hessian: Hessian | None
    indices: np.ndarray  # of the weights that `hessian` covers; a Newton step moves only these
    details: Any = None


class Step(NamedTuple):
    direction: np.ndarray
    slope: float  # of the value along it

    @property
    def promise(self) -> float:
        """The fall that a quadratic would give."""
        return -self.slope / 2

    def connects(self, start: Point, end: Point) -> bool:
        """Return whether the whole step was taken."""
        return np.array_equal(end.weights, start.weights + self.direction)


class Descent:
    def __init__(self, l1: np.ndarray, free: np.ndarray, means: np.ndarray) -> None:
        """Weights that are not `free` never move.

        They are a row for each column, then one for the intercept. `means` are the columns'.
        """
        self._means = means
        # With many weights, reading the pairs from memory takes as long as a pass over the rows.
        self._precision: Any = np.float32 if len(free) > _MANY_WEIGHTS else np.float64
        self._l1, self._free, self._has_l1 = l1, free, bool(l1.any())
        self._pairs: deque[tuple[np.ndarray, np.ndarray, float]] = deque(maxlen=_PAIRS)

    def propose(self, point: Point) -> Step:
        if point.hessian is None:
            return self._quasi_newton(point)
        selected, direction = np.flatnonzero(self._free[point.indices]), np.zeros(len(self._free))
        free = point.indices[selected]
        local = (point.hessian.select(selected), point.gradient[free], point.weights[free])
        direction[free] = newton_step(*local, self._l1[free], ridge=1e-8)
        penalty = self._l1 @ (np.abs(point.weights + direction) - np.abs(point.weights))
        return Step(direction, float(point.gradient @ direction + penalty))

    def compute_subgradient(self, point: Point) -> np.ndarray:
        """The subgradient of least size."""
        gradient = point.gradient * self._free
        if not self._has_l1:
            return gradient
        at_zero = gradient - np.clip(gradient, -self._l1, self._l1)
        return np.where(point.weights == 0, at_zero, gradient + self._l1 * np.sign(point.weights))

    def _quasi_newton(self, point: Point) -> Step:
        steepest = self.compute_subgradient(point)
        add_times = linalg.blas.get_blas_funcs("axpy", dtype=self._precision)
        stuck = (self._l1 > 0) & (point.weights == 0) & (steepest == 0) if self._has_l1 else False
        inverse = (self._free > stuck) / (point.diagonal + 1e-8 * point.diagonal[-1] + 1e-100)
        direction, shares = (-steepest).astype(self._precision), []
        for moved, turned, product in reversed(self._pairs):
            shares.append(moved @ direction / product)
            direction = add_times(turned, direction, a=-shares[-1])
        direction = self._first_guess(inverse, direction).astype(self._precision)
        if self._pairs:
            _, turned, product = self._pairs[-1]
            direction *= product / (turned @ self._first_guess(inverse, turned))
        for (moved, turned, product), share in zip(self._pairs, reversed(shares), strict=True):
            direction = add_times(moved, direction, a=share - turned @ direction / product)
        direction = direction.astype(np.float64)
        if self._has_l1:  # a weight may leave zero only downhill
            direction *= (self._l1 == 0) | (point.weights != 0) | (direction * steepest < 0)
        return Step(direction, float(steepest @ direction))

    def _first_guess(self, inverse: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """The diagonal's step as if the columns were centred, which sparse ones are not.

        Without this, trading all weights against the intercept takes most of the iterations.
        """
        rows = gradient.reshape(len(self._means) + 1, -1).astype(np.float64)
        rows[:-1] -= self._means[:, None] * rows[-1]
        rows *= inverse.reshape(rows.shape)
        rows[-1] -= self._means @ rows[:-1]
        return rows.ravel()

    def search(
        self, point: Point, step: Step, evaluate: Callable[[np.ndarray], Point]
    ) -> Point | None:
        """The first point along the step that is enough lower, if there is one."""
        if not step.slope < 0:
            return None
        length, is_at_kink = 1.0, False
        for _ in range(_MAX_TRIALS):
            weights = point.weights + length * step.direction
            if self._has_l1 and point.hessian is None:
                weights[(weights * point.weights < 0) & (self._l1 > 0)] = 0
            trial = evaluate(weights)
            rise = self._measure_rise(point, trial)
            if rise <= 1e-4 * length * step.slope:
                self._remember(point, trial)
                return trial
            if not np.isfinite(rise):
                length, is_at_kink = length * 0.01, False
                continue
            if is_at_kink and trial.hessian is not None:
                # Only this trial's Hessian has the curvature of the row that blocks the step.
                corrected = evaluate(trial.weights + self.propose(trial).direction)
                if self._measure_rise(point, corrected) < 0:
                    return corrected
            excess = rise - step.slope * length  # over the tangent at the start
            with np.errstate(over="ignore", invalid="ignore"):  # NaN counts as no kink
                slope_change = float((trial.gradient - point.gradient) @ step.direction) * length
            intersection = 1 - excess / slope_change if slope_change > excess else 1.0
            is_at_kink = intersection < _KINK_POSITION
            parabolas = float(np.clip(-step.slope * length / (2 * excess), 0.1, 0.5))
            length *= max(intersection, 1e-12) if is_at_kink else parabolas
        return None

    def _measure_rise(self, start: Point, end: Point) -> float:
        rise = end.value - start.value
        if start.hessian is None or not abs(rise) <= _VALUE_RESOLUTION * start.value:
            return rise
        # An outlier's loss can hide the change in the value, but not in the gradient.
        penalty = self._l1 @ (np.abs(end.weights) - np.abs(start.weights))
        return float((start.gradient + end.gradient) @ (end.weights - start.weights) / 2 + penalty)

    def forget(self) -> None:
        self._pairs.clear()

    def add_curvature(self, diagonal: np.ndarray) -> None:
        """Adjust the remembered steps to a change in the L2 penalty."""
        pairs = [(moved, turned + diagonal * moved) for moved, turned, _ in self._pairs]
        self.forget()
        for pair in pairs:
            self._add_pair(*pair)

    def _remember(self, old: Point, new: Point) -> None:
        if new.hessian is None:
            moved = new.weights - old.weights
            self._add_pair(moved, (new.gradient - old.gradient) * (moved != 0))

    def _add_pair(self, moved: np.ndarray, turned: np.ndarray) -> None:
        if (product := float(moved @ turned)) > 0:
            self._pairs.append(
                (moved.astype(self._precision), turned.astype(self._precision), product)
            )
