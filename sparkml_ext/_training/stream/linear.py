"""A linear model learns a batch by minimising an estimate of the loss of all rows so far.

The estimate is the loss of the batch and of the retained sample, plus a quadratic for what the
sample misses. After each update, that quadratic is the expansion of the whole estimate minus that
of the new sample. The sample thus supplies what a quadratic cannot hold, such as the rise of a
flat loss, and the quadratic removes the sample's noise. For least squares the estimate is exact.
"""

import math
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa

from sparkml_ext._core.features.dataset import Dataset
from sparkml_ext._core.features.onehot import OneHot
from sparkml_ext._core.formats import LINEAR_STREAM_SETTINGS
from sparkml_ext._core.linear.memory import Memory, Quadratic
from sparkml_ext._core.linear.model import Linear
from sparkml_ext._core.linear.recipe import MAX_NEWTON_WEIGHTS, LinearSettings, Recipe
from sparkml_ext._core.linear.shrinkage import Shrinkage
from sparkml_ext._core.local_runner import LocalRunner
from sparkml_ext._core.optim.descent import Point
from sparkml_ext._core.optim.losses import (
    GAP,
    HINGE,
    HUBER,
    KINDS,
    LOGISTIC,
    POISSON,
    QUANTILE,
    ROUNDING,
    SQUARED,
    VALUE,
    Loss,
)
from sparkml_ext._core.records import get_values
from sparkml_ext._core.runner import Blocks
from sparkml_ext._training.linear.fit import first_epoch
from sparkml_ext._training.linear.least_squares import solve_least_squares
from sparkml_ext._training.linear.objective import Objective, build_shrinkage
from sparkml_ext._training.linear.solve import Solution, solve
from sparkml_ext._training.stream.knowledge import BatchContext, InitialModel, RowPolicy
from sparkml_ext._training.stream.quadratics import Variables, build_products, make_convex
from sparkml_ext._training.stream.sampling import (
    DEFAULT_SAMPLE_SIZE,
    include_rows,
    sum_squared_weights,
)

MAX_SAMPLE_SIZE = 32_768
# A fit on n rows has about weights / 2n more log loss than the optimum.
_SAMPLED_ROWS_PER_WEIGHT = 256
_OUTLIER_DISTANCE = 1000
# A corner stays rounded, so that it has a curvature. This bounds the share of the loss that costs.
_ROUNDING_GAP = 0.003
_MIN_HINGE_WIDTH, _MAX_HINGE_WIDTH, _MIN_WIDTH = 0.005, 0.5, 1e-9
_LOSSES_WITH_WIDTH = (HUBER, QUANTILE, HINGE)
_SATURATED_MARGIN = 15
_MAX_REFITS = 12
_MAX_NOISE_RATIO = 6


@dataclass(frozen=True)
class LinearMethod:
    settings: LinearSettings
    initial_model: InitialModel | None = None

    @property
    def initial(self) -> InitialModel | None:
        """The history of a fit under another loss is of no use."""
        initial: Any = self.initial_model
        if initial is None or initial.predictor.loss == self.settings.loss:
            return self.initial_model
        return InitialModel(initial.predictor.drop_history(), initial.row_count)

    def identity(self) -> dict[str, Any]:
        return get_values(self.settings, LINEAR_STREAM_SETTINGS)

    def get_row_policy(self, dataset: Dataset, initial: InitialModel | None) -> RowPolicy:
        schema, outputs = dataset.schema, dataset.classes.outputs if dataset.classes else 1
        weight_count = (OneHot(schema).nominal_width + 1) * outputs
        size = min(
            max(_SAMPLED_ROWS_PER_WEIGHT * weight_count, DEFAULT_SAMPLE_SIZE), MAX_SAMPLE_SIZE
        )
        if KINDS[self.settings.loss] != SQUARED:
            return RowPolicy(size, _OUTLIER_DISTANCE, retains_tails=True)
        if weight_count > MAX_NEWTON_WEIGHTS:
            return RowPolicy(size)
        return RowPolicy(DEFAULT_SAMPLE_SIZE if schema.has_categories or initial else 0)

    def learn(self, context: BatchContext) -> tuple[Linear, Memory]:
        return _LinearUpdate(self.settings, context).run()


class _LinearUpdate:
    def __init__(self, settings: LinearSettings, context: BatchContext) -> None:
        earlier = context.previous_sample
        row_count = context.dataset.rows + (earlier.num_rows if earlier else 0)
        dataset = replace(context.dataset, rows=row_count)
        self.recipe = recipe = Recipe(settings, dataset, context.features, context.labels)
        self.context, self.variables = context, Variables(recipe)
        self.batches = include_rows(context.batches, earlier)
        self.loss, self.start = recipe.first_loss(), recipe.prior_weights()
        self.past: Quadratic | None = None
        self.residual: Quadratic | None = None
        self.past_weight = 0.0
        if context.previous:
            self._load_previous(context.previous)
        self.shrinkage = self._build_shrinkage()

    def _build_shrinkage(self) -> Shrinkage:
        """A sampled row's weight looks like copies, so earlier rows keep their own estimate."""
        context, recipe = self.context, self.recipe
        if self.past is None and not sum_squared_weights(context.previous_sample, recipe.dataset):
            return build_shrinkage(recipe, self.batches)
        assert context.previous is not None
        shrinkage = build_shrinkage(recipe, context.batches)
        if earlier := context.previous.memory.observation_weight:
            share = min(context.previous.features.weight * context.decay / recipe.moments.weight, 1)
            weight = share * earlier + (1 - share) * shrinkage.observation_weight
            shrinkage.set_observation_weight(weight)
        return shrinkage

    def _load_previous(self, previous: Any) -> None:
        context, model, memory = self.context, previous.predictor, previous.memory
        self.start = self.variables.convert_weights(model)
        if memory is None:
            return
        self.past_weight = min(memory.past_weight, previous.features.weight) * context.decay
        self.past, self.residual = (
            quadratic
            and self.variables.convert_quadratic(quadratic, memory, model, self.start).times(
                context.decay
            )
            for quadratic in (memory.past, memory.residual)
        )
        if self.past or self.residual or context.initial:
            width = memory.loss_width * memory.label_units[1] / self.recipe.label_scale
            self.loss = self.loss._replace(width=width)

    def run(self) -> tuple[Linear, Memory]:
        recipe, context, variables = self.recipe, self.context, self.variables
        if recipe.dataset.classes and len(recipe.dataset.classes.seen) == 1:
            return recipe.model_of(np.zeros(recipe.size)), self._build_memory()
        expansion = weights = None
        if self.is_exact and recipe.settings.max_iter:
            expansion = variables.expand_loss(self.batches, self.loss, self.start)
            total = _add(expansion, self.past, self.residual, self._estimate_initial_rows())
            products = build_products(recipe, variables.restrict(total))
            optimum = solve_least_squares(recipe, self.shrinkage, products)
            weights = optimum[0] if optimum else None
        if weights is None:
            weights = self._minimize()
        if not context.is_sample_complete:
            self._summarize(expansion or variables.expand_loss(self.batches, self.loss, weights))
        return recipe.model_of(weights), self._build_memory()

    @property
    def is_exact(self) -> bool:
        return self.recipe.kind == SQUARED and self.variables.has_matrix

    def _summarize(self, expansion: Quadratic) -> None:
        """Add to the quadratics what the new sample misses of the rows of `expansion`."""
        if self.context.sample is None:
            self.past, self.past_weight = _add(expansion, self.past), math.inf
            return
        total, weights = _add(expansion, self.residual), self.variables.restrict(expansion).anchor
        sampled = self.variables.expand_loss(_as_blocks(self.context.sample), self.loss, weights)
        residual = total.plus(sampled.times(-1))
        self.residual = residual if self.is_exact else make_convex(residual, total)

    def _build_memory(self) -> Memory:
        return replace(
            self.recipe.build_memory(self.past, self.loss.width),
            missing_columns=self.variables.missing_columns,
            past_weight=self.past_weight,
            residual=self.residual,
            observation_weight=self.shrinkage.observation_weight,
        )

    def _estimate_initial_rows(self) -> Quadratic | None:
        """Return the loss of rows like the stream's, for which `context.initial` is optimal."""
        context, recipe, variables = self.context, self.recipe, self.variables
        if context.initial is None or not context.sample:
            return None
        initial: Any = context.initial.predictor
        weights, row_count = variables.convert_weights(initial), context.initial.row_count
        sampled = variables.expand_loss(_as_blocks(context.sample), self.loss, weights)
        sampled_weight = max(recipe.moments.weight - row_count, 1e-9 * row_count)
        return variables.build_prior(sampled.times(row_count / sampled_weight), weights, row_count)

    def _minimize(self) -> np.ndarray:
        recipe, context = self.recipe, self.context
        objective = Objective(recipe, self.batches, exact_curvature=recipe.kind == SQUARED)
        objective.l2 = recipe.l2 + self.shrinkage.get_l2()
        self._set_past(objective)
        has_width = recipe.kind in _LOSSES_WITH_WIDTH
        has_all_rows = objective.past is None and context.is_sample_complete
        # At a corner, the shrinkage of few rows depends on the start, so that is the batch fit's.
        starts_afresh = has_all_rows and has_width and bool(self.shrinkage.column_groups)
        if (context.previous is None or starts_afresh) and recipe.settings.max_iter:
            point = first_epoch(objective, self.loss, None)[0]
        else:
            point = objective.at(self.loss, self.start)
        # A batch fit of separable classes narrows the hinge's corner for all of maxIter.
        if has_all_rows and (recipe.kind != HINGE or starts_afresh):
            solution = self._solve(objective, point, retune=self.variables.has_matrix or has_width)
            self.loss = self.loss._replace(width=solution.point.details.loss.width)
            return solution.weights
        return self._refit_until_stable(objective, point, has_width)

    def _refit_until_stable(
        self, objective: Objective, point: Point, has_width: bool
    ) -> np.ndarray:
        """Solve, and again while the loss's width or the residual needs to change."""
        recipe = self.recipe
        if has_width:  # at a corner, a step promises too little
            recipe.settings = replace(recipe.settings, tol=recipe.settings.tol / 30)
        stored_width = self.loss.width
        for refits_left in reversed(range(_MAX_REFITS)):
            solution = self._solve(
                objective, point, retune=self.variables.has_matrix and not has_width
            )
            width = self._choose_width(solution.point, stored_width) if has_width else stored_width
            is_stale = self._is_residual_stale(solution)
            if not refits_left or (width == self.loss.width and not is_stale):
                break
            if self.residual:
                # Rows that were fitted almost exactly left a curvature that outweighs all others.
                factor = min(1, 2 * self.loss.width / width) * (0.25 if is_stale else 1)
                self.residual = self.residual.times(factor)
            self.loss = self.loss._replace(width=width)
            self._set_past(objective)
            point = objective.at(self.loss, solution.weights)
        return solution.weights

    def _set_past(self, objective: Objective) -> None:
        parts = list(filter(None, (self.past, self.residual, self._estimate_initial_rows())))
        if parts:  # without its value, since the solver's tolerance is relative to the total
            objective.past = replace(self.variables.restrict(_add(*parts)), value=0)

    def _solve(self, objective: Objective, point: Point, retune: bool) -> Solution:
        steps = self.recipe.settings.max_iter
        shrinkage = self.shrinkage if self.shrinkage.column_groups else None
        solutions = []
        if np.isfinite(point.value):
            solutions.append(solve(objective, point, steps, retune, shrinkage))
        # Weights that separated the earlier rows can leave no curvature to step by.
        is_saturated = (
            self.recipe.kind in (LOGISTIC, POISSON)
            and self.recipe.estimate_margin_change(point.weights) > _SATURATED_MARGIN
        )
        if not solutions or is_saturated or solutions[0].stop in ("no progress", "separation"):
            point = objective.at(self.loss, self.recipe.prior_weights())
            solutions.append(solve(objective, point, steps, retune, shrinkage))
        # Of equally good solutions, the one from the prior has the more moderate weights.
        tolerance = 1 + 10 * self.recipe.settings.tol
        return solutions[
            0 if solutions[0].history[-1] * tolerance < solutions[-1].history[-1] else -1
        ]

    def _is_residual_stale(self, solution: Solution) -> bool:
        """Return whether the residual's gradient exceeds what the sample's noise can explain.

        It does once the weights have moved far from where the residual was measured.
        """
        recipe, sample = self.recipe, self.context.previous_sample
        if self.is_exact or self.residual is None or not sample:
            return False
        gradient = self.variables.restrict(self.residual).about(solution.weights).gradient
        variance = solution.point.details.averages.squared_derivatives.mean()
        variance *= sum_squared_weights(sample, recipe.dataset)  # as scaled columns have unit size
        return bool(np.mean(gradient[recipe.free] ** 2) > _MAX_NOISE_RATIO * variance)

    def _choose_width(self, point: Point, stored_width: float) -> float:
        """Return the loss's width, or a better one. The rows of `past` keep the stored one."""
        loss, initial = self.loss, self.context.initial
        unseen_weight = self.past_weight + (initial.row_count if initial else 0)
        share = max(1 - unseen_weight / self.recipe.moments.weight, 1e-9)
        target = _estimate_width(loss, point.details.means / share)
        width = float(stored_width ** (1 - share) * target**share)
        tolerance = 1.05 if loss.kind == HUBER else 1.5
        return loss.width if 1 / tolerance < width / loss.width < tolerance else width


def _estimate_width(loss: Loss, means: np.ndarray) -> float:
    """Return a width that suits the errors, from the mean `totals` of the rows' loss."""
    exact = float(means[VALUE] - means[ROUNDING])
    if loss.kind == HUBER:  # its scale tends to 0 if most rows are fitted exactly
        return max(loss.retuned(means, 0)[0].width, 3 * _ROUNDING_GAP * exact, _MIN_WIDTH)
    # The duality gap grows with the square of the width.
    factor = math.sqrt(_ROUNDING_GAP * max(exact, 0) / max(means[GAP], 1e-300))
    limit = _MAX_HINGE_WIDTH if loss.kind == HINGE else 2 * exact
    least = _MIN_HINGE_WIDTH if loss.kind == HINGE else _MIN_WIDTH
    return max(min(loss.width * min(factor, 10), limit), loss.width / 5, least)


def _add(first: Quadratic, *others: Quadratic | None) -> Quadratic:
    return reduce(Quadratic.plus, filter(None, others), first)


def _as_blocks(rows: pa.RecordBatch) -> Blocks[pa.RecordBatch]:
    return LocalRunner().blocks([[rows]])
