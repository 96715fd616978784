"""Least squares from the products of the columns, with no further pass."""

import math

import numpy as np

from sparkml_ext._core.linear.recipe import Recipe
from sparkml_ext._core.linear.shrinkage import MAX_UPDATE_COUNT, RowAverages, Shrinkage
from sparkml_ext._core.optim.newton import newton_step
from sparkml_ext._core.optim.spectrum import Hessian, Spectrum

_RIDGE = 1e-13
_MIN_EIGENVALUE = 1e-11  # products in float64 do not resolve a smaller one
_STEP_COUNT = 4  # repeating the step removes the bias of the ridge


def solve_least_squares(
    recipe: Recipe, shrinkage: Shrinkage, means: np.ndarray
) -> tuple[np.ndarray, float] | None:
    """Return the optimal weights and objective, or None if the columns are too nearly collinear.

    `means` are as `Recipe.scaled_products` gives them.
    """
    free = np.flatnonzero(recipe.free)
    matrix, target = np.delete(np.delete(means, -2, 0), -2, 1), np.delete(means[-2], -2)
    weights, l2 = np.zeros(recipe.size), recipe.l2 + shrinkage.get_l2()

    def build_hessian() -> Hessian:
        return Hessian(matrix).add_diagonal(l2).select(free)

    def compute_loss() -> float:
        return max(0.0, float(means[-2, -2] + weights @ (matrix @ weights - 2 * target))) / 2

    spectrum = Spectrum(build_hessian(), _MIN_EIGENVALUE)
    if spectrum.has_unresolved_gradient(target[free], math.sqrt(means[-2, -2])):
        return None
    update_count = MAX_UPDATE_COUNT if shrinkage.column_groups else 0
    for iteration in range(update_count + _STEP_COUNT):
        gradient = matrix @ weights - target
        if 0 < iteration <= update_count:
            loss = compute_loss()
            shrinkage.update(weights, gradient, RowAverages(np.ones(1), np.full(1, 2 * loss), loss))
            l2 = recipe.l2 + shrinkage.get_l2()
        gradient += l2 * weights
        weights[free] += newton_step(
            build_hessian(), gradient[free], weights[free], recipe.l1[free], _RIDGE
        )
    return weights, compute_loss() + float(l2 @ weights**2 / 2 + recipe.l1 @ np.abs(weights))
