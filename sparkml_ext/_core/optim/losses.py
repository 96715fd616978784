"""Losses as functions of a row's margins."""

import math
from typing import NamedTuple

import numpy as np

from sparkml_ext._core.jit import frozen, helper, kernel

SQUARED, LOGISTIC, HINGE, QUANTILE, HUBER, POISSON = range(6)
KINDS = {
    "squaredError": SQUARED,
    "logistic": LOGISTIC,
    "hinge": HINGE,
    "quantile": QUANTILE,
    "huber": HUBER,
    "poisson": POISSON,
}

# Weighted sums over rows: the loss as optimised; what rounding its corner adds; and, for choosing
# the next width, the duality gap of that rounding, or Huber's inlying squares and outliers.
VALUE, ROUNDING, GAP, INLYING_SQUARES, OUTLIERS = range(5)
TOTALS = 5

# A straight stretch of a loss gets this share of a curvature, so that no Newton step is endless.
_STRAIGHT_BEND = 0.05
_NARROWEST = 1e-15
_MAX_QUANTILE_DAMPING = 1e4


class Derivatives(NamedTuple):
    """`slopes` and `bends` are (rows, outputs), and hold the rows' weights."""

    totals: np.ndarray
    slopes: np.ndarray
    bends: np.ndarray  # second derivatives; of softmax only their diagonal, p (1 - p)


class Loss(NamedTuple):
    """With one output a class label is 0 or 1. With more it is the position of an output."""

    kind: int
    width: float = 0.0  # Huber's scale; for hinge and quantile, how far the corner is rounded
    shape: float = 0.0  # Huber's epsilon, or the quantile
    damps_flat_side: bool = True  # whether the hinge's flat stretch gets a curvature too
    damping: float = 1.0  # multiplies the curvature of a robust loss's linear segments

    def derive(self, margins: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> Derivatives:
        found = Derivatives(np.zeros(TOTALS), np.empty(margins.shape), np.empty(margins.shape))
        inputs = (frozen(array, np.float64) for array in (margins, labels, weights))
        _derive_rows(self, *inputs, *found)
        return found

    def adapt_damping(self, is_full_step: bool) -> "Loss":
        """At the most damping, the quadratic is about an upper bound, so no step overshoots."""
        decay, limit = (2, 1 / _STRAIGHT_BEND) if self.kind == HUBER else (4, _MAX_QUANTILE_DAMPING)
        damping = self.damping / decay if is_full_step else self.damping * 20
        return self._replace(damping=min(max(damping, 1.0), limit))

    @property
    def promise_factor(self) -> float:
        """About the most by which the damping reduces the promise of a step near the optimum."""
        return min(self.damping, 1 / _STRAIGHT_BEND)

    def retuned(
        self, means: np.ndarray, allowed: float, weights_per_row: float = 0.0
    ) -> tuple["Loss", float]:
        """The loss with a better width, and about how much the present width costs."""
        if self.kind == HUBER:
            room = 1 - self.shape**2 * means[OUTLIERS]
            ideal = math.sqrt(means[INLYING_SQUARES] / room) if room > 0 else math.inf
            width = max(_NARROWEST, float(np.clip(ideal, self.width / 10, self.width * 2)))
            # Residuals that the weights can interpolate shrink with the scale. The objective is
            # then linear in the scale, not quadratic.
            change = abs(math.log(width / self.width))
            cost = self.width * change * max(change, min(4 * weights_per_row, 1.0))
            return self._replace(width=width), cost
        if self.kind not in (HINGE, QUANTILE) or means[GAP] <= 0 or self.width <= _NARROWEST:
            return self, 0.0
        factor = float(np.clip(math.sqrt(0.5 * allowed / means[GAP]), 0.2, 0.7))
        return self._replace(width=self.width * factor), float(means[GAP])


@kernel
def _derive_rows(
    loss: Loss,
    margins: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    totals: np.ndarray,
    slopes: np.ndarray,
    bends: np.ndarray,
) -> None:
    for row in range(len(labels)):
        derive_row(loss, margins[row], labels[row], weights[row], totals, slopes[row], bends[row])


@helper
def derive_row(
    loss: Loss,
    margins: np.ndarray,
    label: float,
    weight: float,
    totals: np.ndarray,
    slopes: np.ndarray,
    bends: np.ndarray,
) -> None:
    if loss.kind == LOGISTIC and len(margins) > 1:
        totals[VALUE] += weight * _softmax(margins, int(label), weight, slopes, bends)
        return
    for output in range(len(margins)):
        margin = margins[output]
        if loss.kind == SQUARED:
            value, slope, bend = 0.5 * (margin - label) ** 2, margin - label, 1.0
        elif loss.kind == LOGISTIC:
            small = np.exp(-abs(margin))
            value = np.log(1 + small) + max(margin, 0.0) - label * margin
            slope = (1.0 if margin > 0 else small) / (1 + small) - label
            bend = small / (1 + small) ** 2
        elif loss.kind == POISSON:  # half the deviance, which is 0 for a perfect fit
            bend = np.exp(margin)
            slope = bend - label
            value = slope + (label * (np.log(label) - margin) if label > 0 else 0.0)
        elif loss.kind == HUBER:
            value, slope, bend = _huber(margin - label, loss, weight, totals)
        elif loss.kind == QUANTILE:
            value, slope, bend = _corner(margin - label, -loss.shape, loss.width, weight, totals)
            if abs(margin - label) >= loss.width > 0:  # the limit is that of an upper bound
                bend = min(bend * loss.damping, 0.5 / abs(margin - label))
        else:
            sign = 1.0 if label == (output if len(margins) > 1 else 1) else -1.0
            value, slope, bend = _corner(1 - sign * margin, 0.0, loss.width, weight, totals)
            bend *= slope > 0 or loss.damps_flat_side
            slope *= -sign
        totals[VALUE] += weight * value
        slopes[output], bends[output] = weight * slope, weight * bend


@helper
def _softmax(
    margins: np.ndarray, label: int, weight: float, slopes: np.ndarray, bends: np.ndarray
) -> float:
    top, total = margins[0], 0.0
    for output in range(len(margins)):
        top = max(top, margins[output])
    for output in range(len(margins)):
        slopes[output] = np.exp(margins[output] - top)
        total += slopes[output]
    for output in range(len(margins)):
        share = slopes[output] / total
        slopes[output] = weight * (share - (output == label))
        bends[output] = weight * share * (1 - share)
    return np.log(total) + top - margins[label]


@helper
def _corner(
    excess: float, left_slope: float, width: float, weight: float, totals: np.ndarray
) -> tuple[float, float, float]:
    """Two lines that meet at 0, where the slope rises by 1, joined by a parabola within `width`."""
    exact = left_slope * excess + max(excess, 0.0)
    if abs(excess) >= width:
        bend = _STRAIGHT_BEND * width / (2 * excess * excess) if width > 0 else 0.0
        return exact, left_slope + (excess > 0), bend
    slope = left_slope + (excess + width) / (2 * width)
    rounding = (width - abs(excess)) ** 2 / (4 * width)
    totals[ROUNDING] += weight * rounding
    totals[GAP] += weight * (exact - slope * excess)
    return exact + rounding, slope, 1 / (2 * width)


@helper
def _huber(
    error: float, loss: Loss, weight: float, totals: np.ndarray
) -> tuple[float, float, float]:
    scale, epsilon = loss.width, loss.shape
    if abs(error) <= epsilon * scale:
        totals[INLYING_SQUARES] += weight * error * error
        return (scale + error * error / scale) / 2, error / scale, 1 / scale
    totals[OUTLIERS] += weight
    value = epsilon * abs(error) + scale * (1 - epsilon * epsilon) / 2
    bend = loss.damping * _STRAIGHT_BEND * epsilon / abs(error)
    return value, epsilon if error > 0 else -epsilon, bend
