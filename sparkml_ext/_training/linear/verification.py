"""Checks that a point from which the next step promises little is the optimum.

The promise is that of a quadratic model, and it is too small in three cases:

- Nearly collinear columns leave a direction whose curvature is below the precision of the Hessian.
  The objective is then refined: float64 rows, and a QR decomposition in place of their products.
- A few rows, such as an outlier, supply the curvature of a direction and lose it along the step.
  So either the step must move no margin far, or the last step must have left the Hessian stable.
  If the curvature of a direction vanishes altogether, the classes are separable along it.
- L-BFGS sees neither of these, so it alternates with Newton steps on the numeric columns.
  If those are many, it takes groups of the ones that have an outlier or a collinear partner.
"""

import math
from functools import partial

import numpy as np

from sparkml_ext._core.optim.descent import Descent, Point, Step
from sparkml_ext._core.optim.losses import HINGE, HUBER, LOGISTIC, POISSON, QUANTILE, SQUARED
from sparkml_ext._core.optim.spectrum import Spectrum
from sparkml_ext._training.linear.objective import Objective

_NEGLIGIBLE_MARGIN_CHANGE = 0.1
# A row's curvature changes by at most the factor exp(margin change). So if a bound on that change
# is below this, the distance to the optimum is at most 1.23 times the promise.
_MAX_MARGIN_BOUND = 0.5
# The largest factor by which a step may change a stable curvature. That of a piecewise quadratic
# loss jumps whenever a row crosses a corner.
_SMOOTH_STABILITY, _PIECEWISE_STABILITY = 1.25, 10.0
# A Newton step divides the curvature of an exponential tail by e. This many make it negligible.
_TAIL_STEP_COUNT = 60
_MAX_ROW_SHARE = 1e-3  # of a column's variance
_MAX_SUBSPACE_WEIGHTS, _MAX_SUBSPACE_COUNT = 512, 16
_MIN_OUTLIER_RATIO = 100  # of a column's largest square to the mean of its nonzero squares
_MAX_SKETCH_COLUMNS, _MIN_SKETCH_DENSITY = 16_384, 0.01
_MIN_COLLINEARITY = 0.995  # the correlation of two columns
_WEAK_PENALTY = 1e-4


class Verifier:
    def __init__(self, objective: Objective, descent: Descent) -> None:
        self._objective, self._descent, self._recipe = objective, descent, objective.recipe
        self._is_exponential = self._recipe.kind in (LOGISTIC, POISSON)
        self._can_separate = self._is_exponential and not self._recipe.settings.reg
        self._first: Point | None = None  # the first that had a Hessian
        self._previous: Point | None = None  # from which a Newton step led to the latest point
        self._extrapolation_starts: list[Point] = []
        self._clusters: np.ndarray | None = None
        self._random = np.random.default_rng(0)
        self._pending_subspaces: list[np.ndarray] = []
        self._subspace_start_value = math.inf
        # Set once no finite optimum exists: weights within the tolerance of the infimum.
        self.separating_weights: np.ndarray | None = None

    def record_point(self, point: Point) -> None:
        if self._first is None and point.hessian is not None:
            self._first = point

    def record_step(self, start: Point, step: Step, end: Point) -> None:
        is_full = end.details.loss == start.details.loss and step.connects(start, end)
        self._previous = start if is_full and start.hessian is not None else None

    def detect_complete_separation(self, point: Point) -> bool:
        """A summed log loss below log(2) times the least weight means that every row is right."""
        recipe = self._recipe
        least_share = recipe.dataset.weight_range[0] / recipe.moments.weight
        if (
            self._can_separate
            and recipe.kind == LOGISTIC
            and point.value < max(least_share / 2, 1e-12)
        ):
            self.separating_weights = point.weights
        return self.separating_weights is not None

    def refine_if_needed(self, point: Point) -> Point | None:
        """Return the point measured more precisely, if its Hessian is too imprecise."""
        if point.hessian is None:
            return None
        active, gradient = self._get_active_gradient(point)
        spectrum = Spectrum(point.hessian.select(active))
        return self._refine(point) if self._is_unresolved(point, spectrum, gradient) else None

    def refine_if_rounded(self, point: Point, allowed: float) -> Point | None:
        """Return the point in float64, if the residuals are too small for float32 features."""
        is_robust = self._recipe.kind in (HUBER, QUANTILE)
        if is_robust and self._objective.estimate_margin_error(point.weights) > allowed:
            return self._refine(point)
        return None

    def find_next_point(
        self, point: Point, step: Step, allowed: float, stalled: bool
    ) -> Point | None:
        """Return a point to continue from, or None. `stalled` means a failed line search."""
        objective, loss = self._objective, point.details.loss
        if point.value <= allowed:  # no objective is negative
            return None
        if point.hessian is None:
            return self._start_subspace_round(point)
        following = self._verify_newton_step(point, step, allowed, stalled)
        if following is None and self._pending_subspaces and self.separating_weights is None:
            return self._enter_next_subspace(point)
        gain = self._subspace_start_value - point.value
        if following is None and objective.subspace is not None and gain > allowed:
            objective.subspace, self.separating_weights = None, None
            self._descent.forget()
            return objective.at(loss, point.weights)
        return following

    def _verify_newton_step(
        self, point: Point, step: Step, allowed: float, stalled: bool
    ) -> Point | None:
        assert point.hessian is not None
        active, gradient = self._get_active_gradient(point)
        spectrum = Spectrum(point.hessian.select(active))
        has_lost_rank = self._has_lost_rank(spectrum, active)
        # The hinge can hide an outlier, and with it the rank, from the first point already.
        may_have_lost_rank = has_lost_rank or (
            self._recipe.kind == HINGE and spectrum.rank < len(active)
        )
        is_coarse = may_have_lost_rank and point.hessian.root is None
        if stalled or is_coarse or self._is_unresolved(point, spectrum, gradient):
            refined = self._refine(point)
            if refined is not None or stalled:
                return refined
        if has_lost_rank and self._can_separate:
            # Extrapolated weights are needlessly large. A tail's gap is twice its step's promise.
            candidates = (*self._extrapolation_starts, point)
            self.separating_weights = next(
                earlier.weights
                for earlier in candidates
                if earlier.value - point.value <= 3 * allowed
            )
            return None
        if self._is_quadratic_reliable(point, step, spectrum, active):
            return None

        loss = point.details.loss
        if loss.kind == HINGE and loss.damps_flat_side:  # which an outlier there would dominate
            self._previous = None
            return self._objective.at(loss._replace(damps_flat_side=False), point.weights)
        evaluate = partial(self._objective.at, loss)
        if self._previous is not None:
            ratios, axes = self._compare_hessians(self._previous, spectrum, active)
            if self._is_stable(ratios):
                return None
            if self._is_exponential and (ratios > 2).any():
                tail_basis, weights = (
                    spectrum.basis @ axes[:, ratios > 2],
                    point.weights + step.direction,
                )
                weights[point.indices[active]] -= (
                    _TAIL_STEP_COUNT * tail_basis @ (gradient @ tail_basis)
                )
                if (trial := evaluate(weights)).value < point.value:
                    self._previous = None
                    self._extrapolation_starts.append(point)
                    return trial
        self._previous = point
        return self._descent.search(point, step, evaluate)

    def _is_quadratic_reliable(
        self, point: Point, step: Step, spectrum: Spectrum, active: np.ndarray
    ) -> bool:
        """Return whether the Hessian is sure to hold along the step, without trying it."""
        recipe = self._recipe
        if recipe.kind == SQUARED:
            return True
        if self._is_exponential:
            return (
                recipe.estimate_margin_change(step.direction) < _NEGLIGIBLE_MARGIN_CHANGE
                or self._bound_margin_change(point, step, spectrum, active) < _MAX_MARGIN_BOUND
            )
        # Rows cross a corner at every step, which is harmless while many share each direction.
        if recipe.magnitudes.max(initial=1) ** 2 > _MAX_ROW_SHARE * recipe.moments.rows:
            return False
        ratios = self._compare_hessians(self._first or point, spectrum, active)[0]
        return self._is_stable(ratios)

    def _bound_margin_change(
        self, point: Point, step: Step, spectrum: Spectrum, active: np.ndarray
    ) -> float:
        """Return the most that any step with this Newton decrement can move a row's margin.

        Unlike the estimate by columns, this allows for correlated columns, whose changes cancel.
        """
        ellipsoid, (width, output_count) = self._objective.row_ellipsoid, self._recipe.shape
        if ellipsoid is None or self._objective.subspace is not None or spectrum.rank == 0:
            return math.inf
        basis = np.zeros((self._recipe.size, spectrum.rank))
        basis[point.indices[active]] = spectrum.basis
        changes = (ellipsoid @ basis.reshape(width, -1)).reshape(basis.shape)
        # A softmax depends on the differences between margins.
        squared_decrement = abs(step.slope) * min(output_count, 2)
        return math.sqrt(squared_decrement * np.linalg.eigvalsh(changes.T @ changes)[-1])

    def _compare_hessians(
        self, earlier: Point, spectrum: Spectrum, active: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the eigenvalues and eigenvectors of an earlier Hessian in the spectrum's basis."""
        hessian = self._objective.penalize(earlier.details).hessian  # shrinkage may have changed
        assert hessian is not None
        ratios, axes = np.linalg.eigh(hessian.select(active).change_basis(spectrum.basis))
        return ratios, axes

    def _is_stable(self, ratios: np.ndarray) -> bool:
        """`ratios` are the curvatures before the last step divided by those after it."""
        if self._is_exponential:
            return bool(((ratios < _SMOOTH_STABILITY) & (ratios > 1 / _SMOOTH_STABILITY)).all())
        return bool((ratios < _PIECEWISE_STABILITY).all())

    def _get_active_gradient(self, point: Point) -> tuple[np.ndarray, np.ndarray]:
        """Return the Hessian's indices of the weights that can move, and their subgradient."""
        gradient = self._descent.compute_subgradient(point)
        is_held = (self._recipe.l1 > 0) & (point.weights == 0) & (gradient == 0)
        active = np.flatnonzero((self._recipe.free & ~is_held)[point.indices])
        return active, gradient[point.indices[active]]

    def _is_unresolved(self, point: Point, spectrum: Spectrum, gradient: np.ndarray) -> bool:
        scale = math.sqrt(point.details.averages.squared_derivatives.sum())
        # The derivatives of an exact fit are rounding errors themselves.
        return spectrum.has_unresolved_gradient(gradient, max(scale, 1e-3))

    def _has_lost_rank(self, spectrum: Spectrum, active: np.ndarray) -> bool:
        if spectrum.rank == len(active) or self._first is None or self._first.hessian is None:
            return False
        return spectrum.rank < Spectrum(self._first.hessian.select(active)).rank

    def _refine(self, point: Point) -> Point | None:
        if not self._objective.increase_precision():
            return None
        self._previous = None
        return self._objective.at(point.details.loss, point.weights)

    def _start_subspace_round(self, point: Point) -> Point | None:
        """Switch from L-BFGS to Newton steps on the numeric columns that no penalty conditions."""
        subspaces = self._plan_subspaces()
        verified_columns = np.concatenate([np.empty(0, np.int64), *subspaces])
        if self._can_separate and self._has_separating_column(point, verified_columns):
            self.separating_weights = point.weights
            return None
        self._pending_subspaces, self._subspace_start_value = subspaces[::-1], point.value
        return self._enter_next_subspace(point) if subspaces else None

    def _enter_next_subspace(self, point: Point) -> Point:
        self._objective.subspace = self._pending_subspaces.pop()
        self._first = self._previous = None
        self._extrapolation_starts = []
        return self._objective.at(point.details.loss, point.weights)

    def _plan_subspaces(self) -> list[np.ndarray]:
        """Return groups of columns: the nearly collinear first, then all that hold outliers."""
        recipe, objective = self._recipe, self._objective
        output_count = recipe.shape[1]
        is_weak = recipe.free & (np.maximum(recipe.l1, objective.l2) < _WEAK_PENALTY)
        is_candidate = is_weak[:-output_count:output_count].copy()
        for columns in recipe.one_hot.category_slices.values():
            is_candidate[columns] = False
        candidates = np.flatnonzero(is_candidate)
        column_limit = _MAX_SUBSPACE_WEIGHTS // output_count - 1
        if column_limit < 1 or len(candidates) == 0:
            return []
        if len(candidates) <= column_limit:
            return [candidates]

        if self._clusters is None:
            self._clusters = self._find_collinear_clusters(candidates)
        clusters, outlier_scores = self._clusters, self._score_outliers(candidates)
        is_suspect = (clusters >= 0) | (outlier_scores > 1)
        group_count = np.clip(math.ceil(is_suspect.sum() / column_limit), 1, _MAX_SUBSPACE_COUNT)
        # Other dense columns fill the last group, since they are the most likely to be correlated.
        priorities = (recipe.moments.densities * recipe.magnitudes)[candidates]
        selected = np.lexsort((priorities, outlier_scores * is_suspect, clusters))[::-1]
        selected = selected[: group_count * column_limit]
        # One row can tie the weights of all groups together, so each round groups them anew.
        keys = (self._random.random(len(selected)), is_suspect[selected], clusters[selected])
        ordered = candidates[selected[np.lexsort(keys)[::-1]]]
        starts = range(0, len(ordered), column_limit)
        return [np.sort(ordered[start : start + column_limit]) for start in starts]

    def _score_outliers(self, columns: np.ndarray) -> np.ndarray:
        """Return a score that exceeds 1 if a column's largest value far exceeds its others."""
        recipe, scaling = self._recipe, self._recipe.scaling
        densities = recipe.moments.densities[columns]
        mean_squares = 1 + ((scaling.means - scaling.shifts) / scaling.scales)[columns] ** 2
        ratios = recipe.magnitudes[columns] ** 2 * densities / mean_squares
        # A ratio cannot exceed the number of nonzero values.
        nonzero_counts = densities * recipe.moments.rows
        scores = ratios / np.minimum(_MIN_OUTLIER_RATIO, 0.99 * np.maximum(nonzero_counts, 2))
        return np.asarray(scores * (densities > recipe.settings.tol))

    def _find_collinear_clusters(self, columns: np.ndarray) -> np.ndarray:
        """Return an index that nearly proportional columns share, or -1. This takes a pass."""
        densities, clusters = self._recipe.moments.densities[columns], np.full(len(columns), -1)
        densest = np.argsort(-densities, kind="stable")[:_MAX_SKETCH_COLUMNS]
        densest = densest[densities[densest] > _MIN_SKETCH_DENSITY]
        if len(densest) < 2:
            return clusters
        sketches = self._objective.sketch_columns(columns[densest])
        sketches /= np.linalg.norm(sketches, axis=1, keepdims=True) + 1e-100
        for rows in (slice(start, start + 256) for start in range(0, len(densest), 256)):
            matches = np.abs(sketches[rows] @ sketches.T) > _MIN_COLLINEARITY
            has_partner = matches.sum(axis=1) > 1  # each column also matches itself
            clusters[densest[rows]] = np.where(has_partner, matches.argmax(axis=1), -1)
        return clusters

    def _has_separating_column(self, point: Point, excluded_columns: np.ndarray) -> bool:
        """The Newton step of such a column moves a margin by at least 1, at any weight."""
        magnitudes = self._recipe.magnitudes.copy()
        magnitudes[excluded_columns] = 0
        changes = np.abs(point.gradient) * self._recipe.for_each_weight(magnitudes, 0)
        is_unpenalized = self._recipe.free & (self._objective.l2 == 0)
        return bool((is_unpenalized & (changes > 0.999 * point.diagonal)).any())
