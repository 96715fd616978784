"""The step to the minimum of a quadratic plus an L1 penalty."""

import numpy as np
from scipy import linalg

from sparkml_ext._core.jit import frozen, kernel
from sparkml_ext._core.optim.spectrum import Hessian, Spectrum

_MAX_SWEEPS = 2000
_MAX_ACTIVE_SET_CHANGES = 50


def newton_step(
    hessian: Hessian, gradient: np.ndarray, weights: np.ndarray, l1: np.ndarray, ridge: float
) -> np.ndarray:
    """`ridge` is relative to the diagonal. A Hessian with a root needs none."""
    if len(weights) == 0:
        return weights
    if not l1.any():
        return -_solve(hessian, gradient, ridge)
    unit, scales = _normalize(hessian.matrix, ridge)
    target = weights / scales
    _coordinate_descent(frozen(unit), gradient * scales, frozen(l1 * scales), target)
    step = np.where(target == 0, 0, target * scales) - weights
    return _refine_on_active_set(hessian, gradient, weights, l1, ridge, step)


def _normalize(matrix: np.ndarray, ridge: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the matrix scaled to a diagonal of 1 + `ridge`, and the scales."""
    diagonal = np.diag(matrix)
    scales = 1 / np.sqrt(np.maximum(diagonal, 0) + ridge * diagonal.mean() * 1e-4 + 1e-100)
    unit = matrix * np.outer(scales, scales)
    np.fill_diagonal(unit, 1 + ridge)
    return unit, scales


def _solve(hessian: Hessian, vector: np.ndarray, ridge: float) -> np.ndarray:
    if hessian.root is not None:
        return Spectrum(hessian).solve(vector)
    unit, scales = _normalize(hessian.matrix, ridge)
    try:
        return np.asarray(scales * linalg.cho_solve(linalg.cho_factor(unit), vector * scales))
    except linalg.LinAlgError:  # rounding has made a flat direction slightly concave
        return _solve(hessian, vector, ridge * 100)


def _refine_on_active_set(
    hessian: Hessian,
    gradient: np.ndarray,
    weights: np.ndarray,
    l1: np.ndarray,
    ridge: float,
    step: np.ndarray,
) -> np.ndarray:
    """Coordinate descent stalls on correlated columns; with the signs fixed, one solve is exact."""
    signs = np.sign(weights + step)
    for _ in range(_MAX_ACTIVE_SET_CHANGES):
        active = np.flatnonzero((signs != 0) | (l1 == 0))
        if len(active) == 0:
            break
        subgradient = gradient + hessian.multiply(step) + l1 * signs
        change = -_solve(hessian.select(active), subgradient[active], ridge)
        shrinking = np.flatnonzero((change * signs[active] < 0) & (l1[active] > 0))
        lengths = np.abs((weights + step)[active[shrinking]] / change[shrinking])
        length = lengths.min(initial=1.0)
        step[active] += length * change
        if length < 1:
            zeroed = active[shrinking[lengths == length]]
            step[zeroed], signs[zeroed] = -weights[zeroed], 0
            if length == 0:  # the weight that has just entered: its violation was rounding error
                break
            continue
        slopes = gradient + hessian.multiply(step)
        violations = np.abs(slopes) - l1 * (1 + 1e-9)
        violations[active] = 0
        entering = int(np.argmax(violations))
        if violations[entering] <= 0:
            break
        signs[entering] = -np.sign(slopes[entering])
    return step


@kernel
def _coordinate_descent(
    unit: np.ndarray, gradient: np.ndarray, l1: np.ndarray, weights: np.ndarray
) -> None:
    """Minimise a quadratic whose matrix has a diagonal of 1. Updates `gradient` and `weights`."""
    first = 0.0
    for sweep in range(_MAX_SWEEPS):
        largest = 0.0
        for at in range(len(weights)):
            free = weights[at] - gradient[at]
            shrunk = free - min(max(free, -l1[at]), l1[at])
            change, weights[at] = shrunk - weights[at], shrunk
            if change != 0:
                largest = max(largest, abs(change))
                for other in range(len(weights)):
                    gradient[other] += change * unit[at, other]
        first = largest if sweep == 0 else first
        if largest <= 1e-6 * first:
            break
