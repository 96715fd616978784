"""Hierarchical shrinkage (Agarwal and others, 2022), and pruning of the subtrees that it flattens.

Going down a tree, each child's change from its parent is divided by 1 + strength / the parent's
weight. With two classes and an automatic strength, splits far beyond chance are shrunk less. The
kernels rely on breadth-first node order, in which a child follows its parent.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from sparkml_ext._core.features.matrix import dense
from sparkml_ext._core.hashing import combine_arrays
from sparkml_ext._core.jit import frozen, kernel
from sparkml_ext._core.tree import editing
from sparkml_ext._core.tree.leaf_statistics import GrownTree
from sparkml_ext._core.tree.nodes import Tree
from sparkml_ext._core.tree.out_of_bag import OutOfBagSample
from sparkml_ext._core.tree.recipe import Recipe

_STRENGTH_RATIO = 2.5  # between neighbouring candidates
_MAX_TREES_SCORED = 64
_MAX_DIMENSIONS = 8  # onto which more classes are projected
# Added to a probability, as a share of the class's prior, since a row is out of few trees' bags.
_PROBABILITY_FLOOR = 0.03
# Plain leaves can give a class probability 0, at a summed log loss that few rows may not reveal.
_ZERO_STRENGTH_PENALTY = 3.0
_MAX_DENSE_CLASSES = 32  # with more, shares below the inverse of this are rounded to it or to 0
_ERROR_CAP = 10.0  # in 90th percentiles of the errors, so that no outlier chooses the strength
_FLAT_TOLERANCE = 0.25  # a flat subtree explains less than this share of one row's squared error
_CHANCE_LOG_LIKELIHOOD = 6.0  # about what the best of a few hundred cuts gains on noise


class Shrinkage(NamedTuple):
    strength: float  # in the units of `Tree.weights`
    tolerance: float = 0.0  # the weighted sum of squares below which a subtree is flat


def choose_shrinkage(
    trees: Sequence[Tree], sample: OutOfBagSample, recipe: Recipe, strength: float | None
) -> Shrinkage:
    """Return the candidate with the least out-of-bag log loss or squared error, or `strength`."""
    strengths = _list_strengths(recipe) if strength is None else np.array([strength])
    # Many classes are scored in groups, which bounds the work and is still a proper loss.
    group_count, labels = min(recipe.output_count, _MAX_DIMENSIONS), sample.labels
    projection = np.eye(group_count)[np.arange(recipe.output_count) % group_count]
    scale = _get_label_scale(recipe)
    targets = projection[labels.astype(np.int64)] if group_count > 1 else labels[:, None] * scale
    sums = np.zeros((len(labels), targets.shape[1] + 1, len(strengths)))
    tree_counts, scored = np.zeros(len(labels)), trees[:_MAX_TREES_SCORED]
    scratch = np.empty((max(len(tree.nodes) for tree in scored), group_count, len(strengths)))
    for tree, (rows, leaves) in zip(scored, sample.locate_rows(scored, recipe), strict=True):
        weights, means = _compute_node_means(tree, projection)
        parents = editing.find_parents(tree)
        weights = _boost_significant_splits(parents, weights, means, recipe)
        inputs = (parents, weights, means * scale, strengths, targets, rows, leaves)
        _add_errors(*map(frozen, inputs), np.zeros(len(weights), np.int64), scratch, sums)
        tree_counts[rows] += 1
    is_scored = tree_counts > 0
    if not is_scored.any():
        return Shrinkage(strength or 0.0)

    sums, counts = sums[is_scored], tree_counts[is_scored, None]
    row_weights = sample.weights[is_scored] / sample.weights[is_scored].sum()
    with np.errstate(over="ignore", invalid="ignore"):
        errors = sums[:, :-1] / counts[:, None]
        squares = np.square(errors).sum(axis=1)
        if recipe.rules.regression:
            # The whole forest averages more trees than a row is out of the bag of.
            tree_variances = (sums[:, -1] - counts * squares) / np.maximum(counts - 1, 1)
            losses = squares - tree_variances * (1 / counts - 1 / len(trees))
            cap = _ERROR_CAP**2 * np.sort(squares[:, 0])[int(0.9 * (len(squares) - 1))]
            losses, squares = np.where(squares > cap, cap, losses), np.minimum(squares, cap)
        else:  # the largest error is that of the true class
            classes = labels[is_scored].astype(np.int64)
            floors = _PROBABILITY_FLOOR * np.bincount(classes, row_weights)[classes, None]
            losses = -np.log(np.maximum(1 - np.abs(errors).max(axis=1), 0) + floors)
            losses += (strengths == 0) * _ZERO_STRENGTH_PENALTY / recipe.row_count
        best = int(np.argmin(np.nan_to_num(row_weights @ losses, nan=np.inf)))
        row_loss = np.nan_to_num(row_weights @ squares[:, best], posinf=0) * _get_row_weight(recipe)
    return Shrinkage(float(strengths[best]), _FLAT_TOLERANCE * float(row_loss))


def shrink_tree(grown: GrownTree, shrinkage: Shrinkage, recipe: Recipe) -> GrownTree:
    """Return the tree with shrunk leaves and gains. Flat subtrees become leaves.

    For variances and quantiles they keep their splits, which separate rows of different variance.
    """
    tree, parents = grown.tree, editing.find_parents(grown.tree)
    weights, means = _compute_node_means(tree, _make_projection(recipe.output_count))
    boosted = _boost_significant_splits(parents, weights, means, recipe)
    factors = boosted / (boosted + shrinkage.strength)
    changes = means - means[parents]
    sources = np.arange(len(weights))  # the node whose value each node takes
    with np.errstate(over="ignore"):
        steps = changes * (factors[parents, None] * _get_label_scale(recipe))
        explained = np.bincount(parents, weights * np.square(steps).sum(axis=1), len(weights))
    tree.accumulate_subtrees(explained)
    _find_flat_roots(frozen(parents), explained < shrinkage.tolerance, sources)
    is_flat = np.zeros(len(sources), bool)
    is_flat[sources[sources != np.arange(len(sources))]] = True
    gains = (tree.gains * factors**2 * ~is_flat[sources]).astype(np.float32)

    is_leaf = tree.is_leaf if recipe.settings.spread else tree.is_leaf | is_flat
    shrunk, old_nodes = editing.cut_at(tree._replace(gains=gains), is_leaf, recipe.rules.bin_counts)
    if recipe.output_count > 1:
        shares = _shrink_class_shares(tree, parents, factors, sources[old_nodes], recipe)
        return GrownTree(editing.set_leaf_shares(shrunk, shares), grown.variances)
    values = _shrink_means(parents, factors, means)[sources[old_nodes], 0]
    if not recipe.rules.regression:
        return GrownTree(shrunk._replace(values=values.clip(0, 1)), grown.variances)
    with np.errstate(over="ignore", invalid="ignore"):
        # A node's sum of squares is its children's, plus those of their means about its own.
        between = weights * changes[:, 0] ** 2
        squares = np.bincount(parents, between, len(weights))
        squares[tree.is_leaf] = weights[tree.is_leaf] * grown.variances
        tree.accumulate_subtrees(squares)
    variances = squares[old_nodes] / weights[old_nodes]
    return GrownTree(shrunk._replace(values=values), variances, means[old_nodes, 0])


def _boost_significant_splits(
    parents: np.ndarray, weights: np.ndarray, means: np.ndarray, recipe: Recipe
) -> np.ndarray:
    """Return the nodes' weights, multiplied where a split of two classes is far beyond chance.

    One strength must flatten many noise splits, and would otherwise blur a rare strong one too.
    `weights` count in heaviest rows, so unequal weights can only understate the likelihood ratio.
    """
    if recipe.settings.shrinkage is not None or recipe.rules.regression or recipe.output_count > 1:
        return weights
    shares = means[:, 0].clip(1e-12, 1 - 1e-12)
    losses = weights * (special.entr(shares) + special.entr(1 - shares))
    gains = losses - np.bincount(parents[1:], losses[1:], len(losses))
    ratios = gains / (recipe.rules.bag_noise * _CHANCE_LOG_LIKELIHOOD)
    return np.asarray(weights * np.maximum(ratios, 1) ** 2)


def _get_row_weight(recipe: Recipe) -> float:
    return recipe.total_weight / recipe.row_count / recipe.units.top_weight


def _get_label_scale(recipe: Recipe) -> float:
    """Return the factor that keeps squared errors from overflow and underflow."""
    return recipe.units.label_scale / recipe.units.square_limit


def _list_strengths(recipe: Recipe) -> np.ndarray:
    """Return 0, then strengths from under one row's weight up to all rows'."""
    count = math.ceil(math.log(recipe.row_count, _STRENGTH_RATIO)) + 1
    return np.append(0, _get_row_weight(recipe) * _STRENGTH_RATIO ** np.arange(-1, count))


def _make_projection(output_count: int) -> np.ndarray:
    """Return (outputs, dimensions): a unit vector for each output. Distances are nearly kept."""
    if output_count <= _MAX_DIMENSIONS:
        return np.eye(output_count)
    hashes = combine_arrays(0, np.arange(output_count * _MAX_DIMENSIONS))
    vectors = hashes.reshape(output_count, -1) / 2.0**64 - 0.5
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


def _compute_node_means(
    tree: Tree, projection: np.ndarray | sparse.csr_matrix
) -> tuple[np.ndarray, np.ndarray]:
    """Return each node's weight, and (nodes, dimensions): its mean output times `projection`."""
    if not len(tree.classes):
        return tree.average_subtrees(tree.values[:, None])
    shares = tree.leaf_values(np.flatnonzero(tree.is_leaf), projection.shape[0])
    return tree.average_subtrees(dense(shares @ projection))


def _shrink_means(parents: np.ndarray, factors: np.ndarray, means: np.ndarray) -> np.ndarray:
    shrunk = means.copy()
    _shrink_downward(frozen(parents), frozen(factors), frozen(means), shrunk)
    return shrunk


def _shrink_class_shares(
    tree: Tree, parents: np.ndarray, factors: np.ndarray, nodes: np.ndarray, recipe: Recipe
) -> sparse.csr_matrix:
    """Return (nodes, classes), computed a block of classes at a time.

    Shrinkage gives every leaf a share of every class. Small shares of many classes are therefore
    sampled systematically, which keeps their expected values and bounds a leaf's size.
    """
    class_count, unit = recipe.output_count, 1 / _MAX_DENSE_CLASSES
    identity, blocks = sparse.identity(class_count, format="csc"), []
    carry = combine_arrays(len(parents), nodes)[:, None] / 2.0**64
    for start in range(0, class_count, _MAX_DENSE_CLASSES):
        means = _compute_node_means(tree, identity[:, start : start + _MAX_DENSE_CLASSES])[1]
        shares = _shrink_means(parents, factors, means)[nodes].clip(0)
        if class_count > _MAX_DENSE_CLASSES:
            is_small = shares < unit
            totals = carry + np.cumsum(shares * is_small / unit, axis=1)
            rounded = np.diff(np.floor(totals), axis=1, prepend=0) * unit
            shares, carry = np.where(is_small, rounded, shares), totals[:, -1:] % 1
        blocks.append(sparse.csr_matrix(shares))
    joined = sparse.hstack(blocks, format="csr")
    joined.data /= np.repeat(np.ravel(joined.sum(axis=1)), np.diff(joined.indptr))
    return joined


@kernel
def _shrink_downward(
    parents: np.ndarray, factors: np.ndarray, means: np.ndarray, shrunk: np.ndarray
) -> None:
    """Fill `shrunk`, (nodes, outputs), whose first row is the root's mean."""
    for node in range(1, len(parents)):
        parent = parents[node]
        for output in range(means.shape[1]):
            change = means[node, output] - means[parent, output]
            shrunk[node, output] = shrunk[parent, output] + factors[parent] * change


@kernel
def _find_flat_roots(parents: np.ndarray, is_flat: np.ndarray, sources: np.ndarray) -> None:
    """Point each of `sources` at the node's highest flat ancestor, if it has one."""
    for node in range(1, len(parents)):
        if is_flat[parents[node]]:
            sources[node] = sources[parents[node]]


@kernel
def _add_errors(
    parents: np.ndarray,
    weights: np.ndarray,
    means: np.ndarray,
    strengths: np.ndarray,
    targets: np.ndarray,
    rows: np.ndarray,
    leaves: np.ndarray,
    slots: np.ndarray,
    shrunk: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add one tree's errors under each strength to `sums`, visiting only the nodes that rows reach.

    targets : (row_count, dimensions)
    slots : int64, (node_count,); zeros, then each visited node's index in `shrunk`
    shrunk : (node_count, dimensions, strengths); scratch space
    sums : (row_count, dimensions + 1, strengths); the errors, then their squared norm
    """
    dimensions, count, slot_count = means.shape[1], len(strengths), 1
    for leaf in leaves:
        ancestor = np.int64(leaf)
        while ancestor and not slots[ancestor]:
            slots[ancestor], ancestor = 1, parents[ancestor]
    for dimension in range(dimensions):
        for k in range(count):
            shrunk[0, dimension, k] = means[0, dimension]
    for node in range(1, len(parents)):
        if slots[node]:
            parent, slots[node], slot_count = parents[node], slot_count, slot_count + 1
            weight = weights[parent]
            for dimension in range(dimensions):
                change = (means[node, dimension] - means[parent, dimension]) * weight
                above, values = shrunk[slots[parent], dimension], shrunk[slots[node], dimension]
                for k in range(count):
                    values[k] = above[k] + change / (weight + strengths[k])
    for position in range(len(rows)):
        row = rows[position]
        for dimension in range(dimensions):
            values, target = shrunk[slots[leaves[position]], dimension], targets[row, dimension]
            errors, squares = sums[row, dimension], sums[row, dimensions]
            for k in range(count):
                error = values[k] - target
                errors[k] += error
                squares[k] += error * error
