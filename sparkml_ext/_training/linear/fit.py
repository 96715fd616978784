"""From surveyed batches to a linear model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sparkml_ext._core.features.moments import Products, Statistics
from sparkml_ext._core.linear.epoch import Epoch
from sparkml_ext._core.linear.memory import FitHistory, Quadratic
from sparkml_ext._core.linear.model import Linear
from sparkml_ext._core.linear.recipe import LinearSettings, Recipe
from sparkml_ext._core.linear.shrinkage import Shrinkage
from sparkml_ext._core.optim.descent import Point
from sparkml_ext._core.optim.losses import SQUARED, Loss
from sparkml_ext._training.grids import grouped
from sparkml_ext._training.linear.least_squares import solve_least_squares
from sparkml_ext._training.linear.objective import Objective, build_shrinkage
from sparkml_ext._training.linear.solve import solve
from sparkml_ext._training.reading import Surveyed


def fit_linear_models(
    data: Surveyed[Statistics], grid: Sequence[tuple[LinearSettings, Linear | None]]
) -> list[tuple[Linear, dict[str, Any]]]:
    """Settings that differ only in the penalty's strength go from the strongest to the weakest.

    Each starts from the optimum before it. Early stopping depends on the start, so it gets none.
    """
    fitted = {}
    for path in grouped(grid, lambda pair: (replace(pair[0], reg=0.0), pair[1])):
        optimum = None
        for settings, initial in sorted(path, key=lambda pair: -(pair[0].reg or 0.0)):
            with data.batches.runner.scope():
                model, facts = fitted[settings, initial] = fit_linear(
                    data, settings, optimum or initial
                )
            optimum = model if facts["converged"] and not data.dataset.problem.validated else None
    return [fitted[pair] for pair in grid]


def fit_linear(
    data: Surveyed[Statistics], settings: LinearSettings, initial: Linear | None = None
) -> tuple[Linear, dict[str, Any]]:
    """The model, and some facts on how it was found."""
    dataset, statistics = data.dataset, data.features
    recipe = Recipe(settings, dataset, statistics.features, statistics.labels)
    start = None if initial is None else recipe.weights_of(initial)
    if dataset.classes is not None and len(dataset.classes.seen) == 1:
        return recipe.model_of(np.zeros(recipe.size)), _facts(recipe, [0.0], "tol", 0)
    products, shrinkage = statistics.products, build_shrinkage(recipe, data.nearby or data.batches)
    if recipe.kind == SQUARED and products and settings.max_iter and not dataset.problem.validated:
        means = recipe.scaled_products(products)
        optimum = solve_least_squares(recipe, shrinkage, means)
        if optimum is not None:
            quadratic = _expand_squared_error(recipe, means, optimum[0])
            model = _build_model(data, recipe, optimum[0], quadratic, 1.0, shrinkage)
            return model, _facts(recipe, [optimum[1]], "tol", 0)

    objective, loss = Objective(recipe, data.nearby or data.batches), recipe.first_loss()
    objective.l2 = recipe.l2 + shrinkage.get_l2()
    if start is None and settings.max_iter:
        point, history = first_epoch(objective, loss, products)
    else:
        point, history = objective.at(loss, recipe.prior_weights() if start is None else start), []
    steps = settings.max_iter - len(history)
    found = solve(objective, point, steps, shrinkage=shrinkage if shrinkage.column_groups else None)
    facts = _facts(recipe, history + found.history, found.stop, objective.passes)
    if found.held_out_history:
        facts["validationHistory"] = [value * recipe.unit for value in found.held_out_history]
    details = found.point.details
    quadratic, width = details.unpenalised, details.loss.width
    return _build_model(data, recipe, found.weights, quadratic, width, shrinkage), facts


def _expand_squared_error(recipe: Recipe, means: np.ndarray, weights: np.ndarray) -> Quadratic:
    sums = means * recipe.moments.weight
    matrix, target = np.delete(np.delete(sums, -2, 0), -2, 1), np.delete(sums[-2], -2)
    return Quadratic(np.zeros(recipe.size), sums[-2, -2] / 2, -target, matrix).about(weights)


def _build_model(
    data: Surveyed[Statistics],
    recipe: Recipe,
    weights: np.ndarray,
    quadratic: Quadratic,
    loss_width: float,
    shrinkage: Shrinkage,
) -> Linear:
    """Return the model with its history. `quadratic` approximates the summed loss."""
    dataset, statistics, totals = data.dataset, data.features, data.dataset.class_totals
    if totals is not None and dataset.class_weights is not None:
        totals = totals / np.maximum(dataset.class_weights, 1e-300)
    memory = recipe.build_memory(quadratic, loss_width)
    memory = replace(memory, observation_weight=shrinkage.observation_weight)
    history = FitHistory(memory, statistics.features, statistics.labels, totals)
    return replace(recipe.model_of(weights), history=history)


def first_epoch(
    objective: Objective, loss: Loss, products: Products | None
) -> tuple[Point, list[float]]:
    """Where local SGD leads, and the objective before it, if it was of use.

    It is of none if the step size is far too large, or if each partition holds only one class.
    """
    recipe, start = objective.recipe, objective.recipe.prior_weights()
    objective.runner.announce("an epoch of local SGD", 0.2)
    weights, before = objective.after(Epoch.of(recipe, objective.l2, loss, start, products))
    point = objective.at(loss, weights)
    if point.details.exact(point.value) < before:
        return point, [before]
    return objective.at(loss, start), []


def _facts(recipe: Recipe, history: list[float], stop: str, passes: int) -> dict[str, Any]:
    return {
        "objectiveHistory": [float(value * recipe.unit) for value in history],
        "totalIterations": len(history) - 1,
        "converged": stop == "tol",
        "stoppedBy": stop,
        "passes": passes,
        "numericFeaturesWithGaps": recipe.moments.columns_with_missing,
    }
