"""Each split of a tree is as good as the best that an exhaustive search finds."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

from sparkml_ext._core.tree.forest import LEAVES
from tests import local
from tests.generated.fitting import PLAIN_TREE, fit_predictor
from tests.generated.tables import NUMERIC_COLUMNS, any_table_specs, partition_counts

MAX_DEPTH = 3


def enumerate_splits(column):
    """Return a mask of the left side for each threshold and each side of the missing values."""
    is_missing = np.isnan(column)
    masks = column <= np.unique(column[~is_missing])[:, None]
    return np.concatenate([masks, masks | is_missing])


def compute_impurities(masks, targets, weights, use_entropy):
    """Return weight times impurity for each row of `masks`. Gini is the variance of indicators."""
    row_weights = masks * weights
    totals = row_weights.sum(axis=1)
    means = row_weights @ targets / np.maximum(totals, 1e-300)[:, None]
    if use_entropy:
        return totals * special.entr(means).sum(axis=1)
    return (row_weights * ((targets - means[:, None]) ** 2).sum(axis=2)).sum(axis=1)


def compute_split_impurities(masks, *arguments):
    return compute_impurities(masks, *arguments) + compute_impurities(~masks, *arguments)


@settings(max_examples=40)
@given(
    # At most 255 distinct values, so that each has its own bin.
    spec=any_table_specs(columns=NUMERIC_COLUMNS, row_counts=(8, 40, 150)),
    partition_count=partition_counts,
    prefers_entropy=st.booleans(),
)
def test_splits_and_leaf_values_match_exhaustive_search(spec, partition_count, prefers_entropy):
    table = spec.build_table()
    table = table.take_rows(table.row_weights > 0)
    use_entropy = prefers_entropy and table.is_classification
    params = PLAIN_TREE | ({"impurity": "entropy"} if use_entropy else {})
    predictors = [
        fit_predictor("forest", table, partition_count, maxDepth=depth, **params)[0]
        for depth in range(MAX_DEPTH + 1)
    ]
    leaves = [local.output(tree, table.features, LEAVES)[:, 0] for tree in predictors]
    classes, weights = predictors[0].classes, table.row_weights
    targets = table.labels[:, None]
    targets = (targets == np.array(classes.values)) * 1.0 if classes else targets
    matrix = np.column_stack(table.features)

    for parents, children in itertools.pairwise(leaves):
        for parent in np.unique(parents):
            rows = parents == parent
            node_targets = targets[rows] if classes else targets[rows] - np.median(targets[rows])
            arguments = node_targets, weights[rows], use_entropy
            no_split = np.ones((1, rows.sum()), bool)
            candidates = np.concatenate([no_split, *map(enumerate_splits, matrix[rows].T)])
            impurities = compute_split_impurities(candidates, *arguments)
            (actual,) = compute_split_impurities(
                (children[rows] == children[rows][0])[None], *arguments
            )
            assert actual <= impurities.min() + 1e-4 * impurities[0] + 1e-12 * weights.sum() * bool(
                classes
            )

    outputs = local.output(predictors[-1], table.features).reshape(targets.shape)
    tolerance = 1e-4 * np.ptp(np.quantile(targets, [0.1, 0.9])) + 1e-6 * bool(classes)
    for leaf in np.unique(leaves[-1]):
        rows = leaves[-1] == leaf
        expected = np.average(targets[rows], axis=0, weights=weights[rows])
        assert outputs[rows][0] == pytest.approx(
            expected, abs=tolerance + 1e-4 * np.ptp(targets[rows])
        )
