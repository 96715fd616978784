"""The mean and the variance of the bagged labels in each leaf of a regression tree."""

from typing import NamedTuple

import numpy as np

from sparkml_ext._core.arrays import round_sums
from sparkml_ext._core.jit import frozen, kernel
from sparkml_ext._core.tree.bagging import ROW_MASK, count_of, row_of
from sparkml_ext._core.tree.layouts import for_walking
from sparkml_ext._core.tree.nodes import FIRST_VALUE, Tree
from sparkml_ext._core.tree.recipe import Recipe
from sparkml_ext._core.tree.rows import RowGroups, Rows


class GrownTree(NamedTuple):
    tree: Tree
    variances: np.ndarray = np.empty(0)  # beside `tree.values`; empty in a classification
    means: np.ndarray = np.empty(0)  # the same; empty while they are `tree.values`


def restore_rows(groups: RowGroups, recipe: Recipe) -> Rows:
    """Return the rows with labels in the user's units, and bins as from `for_walking`."""
    bins, labels, weights = groups.rows
    return Rows(for_walking(bins, recipe.rules.zeros), recipe.units.restore_labels(labels), weights)


def sum_leaf_errors(tree: Tree, entries: np.ndarray, rows: Rows, recipe: Recipe) -> np.ndarray:
    """Return (3, values): each leaf's weight, and the weighted sums of errors and their squares.

    `entries` is the tree's bag, and `rows` is from `restore_rows`.
    """
    leaves = tree.leaves_of(rows.bins, len(recipe.rules.zeros), entries & ROW_MASK)
    sums = np.zeros((len(tree.values), 3))
    inputs = (entries, leaves, rows.labels, rows.weights, tree.nodes, tree.values)
    _add_errors(*map(frozen, inputs), sums)
    return sums.T


def refit_leaves(tree: Tree, error_sums: np.ndarray, recipe: Recipe) -> GrownTree:
    """Return the tree with its leaves' variances, and with true means for compressed labels."""
    with np.errstate(over="ignore", invalid="ignore"):
        mean_errors, mean_squares = error_sums[1:] / np.maximum(error_sums[0], 1)
        variances = mean_squares - mean_errors * mean_errors
        variances = round_sums(np.where(variances < 1e-12 * mean_squares, 0, variances))
    if recipe.units.compresses_labels:
        # In whole fixed-point units, so that the order of the rows changes no value.
        unit = 1 / (recipe.units.label_scale * recipe.units.top_weight)
        tree = tree._replace(values=tree.values + np.rint(round_sums(mean_errors) / unit) * unit)
    return GrownTree(tree, variances)


@kernel
def _add_errors(
    entries: np.ndarray,
    leaves: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    nodes: np.ndarray,
    values: np.ndarray,
    sums: np.ndarray,
) -> None:
    """`leaves` is beside `entries`, `weights` may be empty, and `sums` is (values, 3)."""
    for position in range(len(entries)):
        row, index = row_of(entries[position]), np.uint32(nodes[leaves[position], FIRST_VALUE])
        weight = count_of(entries[position]) * (weights[row] if len(weights) else 1.0)
        error = labels[row] - values[index]
        sums[index, 0] += weight
        sums[index, 1] += weight * error
        sums[index, 2] += weight * error * error
