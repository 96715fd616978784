"""Stepping to the optimum."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from sparkml_ext._core.linear.shrinkage import MAX_UPDATE_COUNT, Shrinkage
from sparkml_ext._core.optim.descent import Descent, Point
from sparkml_ext._core.optim.losses import HINGE, HUBER, QUANTILE, SQUARED, VALUE, Loss
from sparkml_ext._training.linear.objective import Objective
from sparkml_ext._training.linear.verification import Verifier

# An objective that is on its way to 0 is measured against this, in units of the label's spread.
_SMALLEST_OBJECTIVE = 1e-12
# Along an unresolved direction the ridge makes Newton steps too short to reach the final checks.
_PRECISION_CHECK_INTERVAL = 6
_MAX_SCALE_HALVINGS = 6
# The estimate of shrinkage restarts when the width has changed by this factor. Restarting at every
# change would let it oscillate with Huber's scale.
_NEW_SCALE_RATIO = 1.4
_EXACT_FIT = 1e-6  # times `tol`: no corner needs to be narrowed further
_MAX_UNMEASURED_MARGIN_CHANGE = 0.5
# L-BFGS promises too little, so it stops only when this many steps together have gained as little.
_QUIET_STEPS = 2
_QUIET_STEPS_AT_CORNER = 5  # at the final width, where its gains are the most uneven


@dataclass
class Solution:
    weights: np.ndarray
    point: Point  # the last that was measured
    history: list[float]
    held_out_history: list[float]
    stop: str = "maxIter"


def solve(
    objective: Objective,
    point: Point,
    steps: int,
    retune: bool = True,
    shrinkage: Shrinkage | None = None,
) -> Solution:
    """Descend from a measured point.

    With `retune`, the loss's width is refined on the way and the optimum is verified. A stream
    that chooses the width itself does neither.
    """
    recipe, settings = objective.recipe, objective.recipe.settings
    descent = Descent(recipe.l1, recipe.free, recipe.centres)
    verifier, was_full_step = Verifier(objective, descent), True
    found, gains = Solution(point.weights, point, [], []), list[float]()
    earlier_optimum: Point | None = None  # at the previous width
    weights_per_row = recipe.size / recipe.moments.rows
    shrinkage_width = point.details.loss.width
    while _record(found, point, settings.patience) and len(found.history) <= steps:
        done, loss = len(found.history), point.details.loss
        objective.runner.announce(
            f"step {done}: objective {found.history[-1] * recipe.unit:.6g}", 1 - 0.6 * 0.8**done
        )
        if retune and verifier.detect_complete_separation(point):
            break
        if (
            retune
            and loss.kind in (HINGE, QUANTILE)
            and found.history[-1] < settings.tol * _EXACT_FIT
        ):
            found.stop = "tol"
            break
        if shrinkage and objective.subspace is None and shrinkage.update_count < MAX_UPDATE_COUNT:
            point = _update_shrinkage(objective, descent, shrinkage, point)
        allowed, step = settings.tol * _get_objective_scale(point), descent.propose(point)
        better_loss, width_costs = (
            loss.retuned(point.details.means, allowed, weights_per_row) if retune else (loss, 0.0)
        )
        left = step.promise * loss.promise_factor
        if point.hessian is None and left > 0:
            is_at_corner = retune and loss.kind in (HINGE, QUANTILE) and width_costs <= allowed
            count = _QUIET_STEPS_AT_CORNER if is_at_corner else _QUIET_STEPS
            left += sum(gains[-count:]) if len(gains) >= count else math.inf
        trusted = point.hessian is not None and (
            loss.kind == SQUARED
            or (
                loss.kind not in (HINGE, QUANTILE)
                and recipe.estimate_margin_change(step.direction)
                < _MAX_UNMEASURED_MARGIN_CHANGE * (loss.width if loss.kind == HUBER else 1)
            )
        )
        is_close = left <= max(allowed, 1e-9 * _get_objective_scale(point))

        verifier.record_point(point)
        following = None
        if retune and done % _PRECISION_CHECK_INTERVAL == 0:
            following = verifier.refine_if_needed(point)
        if following is None and retune:
            following = verifier.refine_if_rounded(point, allowed)
        if following is None and left > max(allowed, width_costs):
            adapts = retune and loss.kind in (HUBER, QUANTILE) and point.hessian is not None
            next_loss = loss.adapt_damping(was_full_step) if adapts else loss
            following = descent.search(point, step, partial(objective.at, next_loss))
            if following is not None:
                was_full_step = step.connects(point, following)
                gains.append(point.value - following.value)
                verifier.record_step(point, step, following)
        if following is None and width_costs > allowed:
            if earlier_optimum is not None and loss.kind in (HUBER, QUANTILE):
                following = _extrapolate_path(objective, earlier_optimum, point, better_loss)
            following = following or _change_width(
                objective, point, better_loss, trusted * step.direction
            )
            earlier_optimum = point
            verifier.record_step(point, step, following)
            gains = []
            width = following.details.loss.width
            is_new_scale = max(width / shrinkage_width, shrinkage_width / width) > _NEW_SCALE_RATIO
            if shrinkage and loss.kind != HINGE and is_new_scale:
                shrinkage.update_count, shrinkage_width = 0, width
        if following is None and retune:
            following = verifier.find_next_point(point, step, allowed, stalled=not is_close)
            gains = []
        if following is None:
            if trusted and left <= allowed and not found.held_out_history:
                found.weights = point.weights + step.direction  # too small to be worth a pass
            found.stop = "tol" if is_close else "no progress"
            break
        point = following
    if verifier.separating_weights is not None:
        found.stop = "separation"
        if not found.held_out_history:
            found.weights = verifier.separating_weights
    return found


def _change_width(objective: Objective, point: Point, loss: Loss, step: np.ndarray) -> Point:
    """Huber's scale is a variable of the objective, so a change that overshoots is halved."""
    following = objective.at(loss, point.weights + step)
    for _ in range(_MAX_SCALE_HALVINGS if loss.kind == HUBER else 0):
        if following.value <= point.value * (1 + 1e-13):
            break
        loss = loss._replace(width=math.sqrt(loss.width * point.details.loss.width))
        following = objective.at(loss, point.weights + step)
    return following


def _extrapolate_path(
    objective: Objective, earlier: Point, point: Point, loss: Loss
) -> Point | None:
    """Return a lower point at a smaller width, on the line through the optima of two widths.

    While the same rows stay on the quadratic segment, the optimum is linear in its width.
    """
    width, earlier_width = point.details.loss.width, earlier.details.loss.width
    if not loss.width < width < earlier_width:
        return None
    if loss.kind == HUBER:
        # Updates of the scale and the weights alternate. If that is slow, the update is doubled.
        earlier_target = earlier.details.loss.retuned(earlier.details.means, 0.0)[0].width
        if (loss.width / width) ** 2 > earlier_target / earlier_width:
            return None
        doubled_width = width * max((width / earlier_width) ** 2, 0.2)
        loss = loss._replace(width=min(loss.width, doubled_width))
    ratio = (loss.width - width) / (width - earlier_width)
    trial = objective.at(loss, point.weights + ratio * (point.weights - earlier.weights))
    return trial if trial.details.exact(trial.value) < point.details.exact(point.value) else None


def _get_objective_scale(point: Point) -> float:
    """Return what `tol` is relative to: the objective, without the loss of outlying labels."""
    details = point.details
    outlying_loss = details.exact(details.means[VALUE]) - details.inlier_loss
    # The rounding of a corner is no part of it: it stays large while an outlier sets the width.
    value = details.exact(point.value)
    return float(max(value - outlying_loss, details.inlier_loss, _SMALLEST_OBJECTIVE))


def _update_shrinkage(
    objective: Objective, descent: Descent, shrinkage: Shrinkage, point: Point
) -> Point:
    shrinkage.update(point.weights, point.details.mean_loss.gradient, point.details.averages)
    l2 = objective.recipe.l2 + shrinkage.get_l2()
    descent.add_curvature(l2 - objective.l2)
    objective.l2 = l2
    return objective.penalize(point.details)


def _record(found: Solution, point: Point, patience: int) -> bool:
    """Note a step, keep the best weights, and tell whether validation lets training go on."""
    found.point = point
    found.history.append(point.details.exact(point.value))
    if not math.isnan(point.details.held_out_loss):
        found.held_out_history.append(point.details.held_out_loss)
    since_best = len(found.held_out_history) - 1 - int(np.argmin(found.held_out_history or [0]))
    if since_best <= 0:
        found.weights = point.weights
    if since_best >= patience:
        found.stop = "validation"
    return since_best < patience
