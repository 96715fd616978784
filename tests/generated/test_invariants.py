"""Changes to a table that must not change the model, exactly or within sampling noise."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from tests.generated.fitting import PLAIN_TREE, fit_predict, fit_predictor
from tests.generated.tables import (
    COLUMNS,
    NUMERIC_COLUMNS,
    any_table_specs,
    partition_counts,
    seeds,
    table_specs,
)

SMALL_FOREST = {"numTrees": 5}
SHORT_TRAINING = {"maxIter": 8}
DETERMINISTIC_TREE = PLAIN_TREE | {"maxDepth": 4}


def shuffle_rows(table, random):
    return table.take_rows(random.permutation(table.row_count))


def sort_rows_by_label(table, random):
    return table.take_rows(np.argsort(table.labels))


def convert_to_sparse(table, random):
    features = [
        column if column.dtype == object else sparse.csr_matrix(column.reshape(len(column), -1))
        for column in table.features
    ]
    return replace(table, features=features)


def draw_affine_map(values, random):
    """Return a positive scale, and an offset of up to 1e5 times the typical spread of `values`."""
    distinct = np.unique(values[~np.isnan(values)])
    spread = np.median(abs(distinct - np.median(distinct))) if len(distinct) else 0.0
    scale = 10 ** random.uniform(-6, 6)
    return scale, scale * spread * random.normal() * 10 ** random.uniform(0, 5)


def rescale_features(table, random):
    def rescale(column):
        scale, offset = draw_affine_map(column, random)
        return column * scale + offset

    features = [column if column.dtype == object else rescale(column) for column in table.features]
    return replace(table, features=features)


def rename_levels(table, random):
    def rename(column):
        levels = [level for level in dict.fromkeys(column) if level is not None]
        names = {level: f"név {random.integers(2**60)}" for level in levels}
        return np.array([names.get(level) for level in column], object)

    features = [rename(column) if column.dtype == object else column for column in table.features]
    return replace(table, features=features)


def repeat_weighted_rows(table, random):
    indices = np.repeat(np.arange(table.row_count), table.weights.astype(int))
    return replace(table.take_rows(indices), weights=None)


def add_zero_weight_rows(table, random):
    padded = table.take_rows(np.r_[np.arange(table.row_count), np.zeros(5, int)])
    padded = replace(padded, weights=np.r_[table.row_weights, np.zeros(5)])
    for column in padded.features:
        column[-5:] = "unseen" if column.dtype == object else 1e30
    return padded


ROW_CHANGES = [shuffle_rows, sort_rows_by_label, repeat_weighted_rows, add_zero_weight_rows]
COLUMN_CHANGES = [convert_to_sparse, rescale_features, rename_levels]


def specs_for(change, build_strategy=any_table_specs, **restrictions):
    if change is repeat_weighted_rows:
        restrictions["weights"] = ["integer"]
    if change is rescale_features:
        # An affine map would round the differences in a near-constant column away.
        columns = restrictions.get("columns", COLUMNS)
        restrictions["columns"] = [kind for kind in columns if kind != "near_constant"]
    return build_strategy(**restrictions)


def regression_specs(**restrictions):
    return table_specs(False, **restrictions)


def predict_before_and_after(family, table, change, seed, partition_count=1, **params):
    """Return both models' outputs for the rows of `table`."""
    changed = change(table, np.random.default_rng(seed))
    scored_table = table if change in ROW_CHANGES else changed
    return (
        fit_predict(family, table, **params),
        fit_predict(family, changed, partition_count, scored_table, **params),
    )


def compute_distance(expected, actual, table):
    """Return the weighted RMS difference; for a regression, in deviations of the label."""
    weights = table.row_weights
    scale = 1.0 if table.is_classification else np.cov(table.labels, aweights=weights) ** 0.5
    difference = np.average(((expected - actual) ** 2).max(axis=1), weights=weights) ** 0.5
    return difference / scale


def assert_close(expected, actual, table, tolerance):
    assert compute_distance(expected, actual, table) <= tolerance


@pytest.mark.parametrize(
    "change", [shuffle_rows, sort_rows_by_label, convert_to_sparse, add_zero_weight_rows]
)
@settings(max_examples=12)
@given(spec=any_table_specs(row_counts=(3, 60, 600)), seed=seeds, partition_count=partition_counts)
def test_forest_is_identical_after(change, spec, seed, partition_count):
    table = spec.build_table()
    table = replace(table, weights=table.row_weights) if change is add_zero_weight_rows else table
    outputs = predict_before_and_after(
        "forest", table, change, seed, partition_count, **SMALL_FOREST
    )
    np.testing.assert_array_equal(*outputs)


@settings(max_examples=15)
@given(
    spec=any_table_specs(row_counts=(3, 60, 300)),
    partition_count=partition_counts,
    local_megabytes=st.sampled_from([0, 0.005]),
    cache_node_ids=st.booleans(),
)
def test_forest_is_identical_in_every_mode(spec, partition_count, local_megabytes, cache_node_ids):
    table, params = spec.build_table(), {"numTrees": 3}
    mode = {"maxLocalMemoryInMB": local_megabytes, "cacheNodeIds": cache_node_ids}
    np.testing.assert_array_equal(
        fit_predict("forest", table, **params),
        fit_predict("forest", table, partition_count, **params, **mode),
    )


@pytest.mark.parametrize("change", [rescale_features, rename_levels, repeat_weighted_rows])
@settings(max_examples=20)
@given(data=st.data(), seed=seeds)
def test_tree_without_sampling_is_equal_after(change, data, seed):
    # Continuous labels, because splits of equal gain are chosen by rounding or by level name.
    labels = ["normal", "offset", "tiny", "huge", "heavy_tail"]
    # The chance correction for many levels measures weights in each node, but repeats over all
    # rows, so `test_sampled_model_is_equal_within_noise` covers those columns for that change.
    columns = [*NUMERIC_COLUMNS, "few_levels"] if change is repeat_weighted_rows else COLUMNS
    specs = specs_for(
        change, regression_specs, labels=labels, columns=columns, row_counts=(60, 200)
    )
    table = data.draw(specs).build_table()
    outputs = predict_before_and_after("forest", table, change, seed, **DETERMINISTIC_TREE)
    assert_close(*outputs, table, 1e-4)


@settings(max_examples=20)
@given(spec=any_table_specs(weights=["integer"], row_counts=(60, 600, 3000)))
def test_weights_and_repeated_rows_give_equal_bins(spec):
    table = spec.build_table()
    weighted, repeated = (
        fit_predictor("forest", rows, numTrees=1, maxDepth=1)[0].binning
        for rows in (table, repeat_weighted_rows(table, None))
    )
    np.testing.assert_array_equal(weighted.bin_counts, repeated.bin_counts)
    np.testing.assert_array_equal(weighted.thresholds, repeated.thresholds)


@pytest.mark.parametrize("change", ROW_CHANGES + COLUMN_CHANGES)
@settings(max_examples=12)
@given(data=st.data(), seed=seeds, partition_count=partition_counts)
def test_linear_model_is_equal_after(change, data, seed, partition_count):
    table = data.draw(specs_for(change)).build_table()
    outputs = predict_before_and_after("linear", table, change, seed, partition_count)
    assert_close(*outputs, table, 0.02)


@pytest.mark.parametrize(
    ("family", "params", "changes"),
    [
        ("forest", {"numTrees": 30}, [rescale_features, rename_levels, repeat_weighted_rows]),
        ("network", SHORT_TRAINING, ROW_CHANGES + COLUMN_CHANGES),
    ],
    ids=["forest", "network"],
)
@settings(max_examples=10)
@given(data=st.data(), seed=seeds, partition_count=partition_counts)
def test_sampled_model_is_equal_within_noise(family, params, changes, data, seed, partition_count):
    """The noise is measured by fitting the unchanged table with another seed."""
    change = data.draw(st.sampled_from(changes))
    table = data.draw(specs_for(change, row_counts=[600])).build_table()
    before, after = predict_before_and_after(family, table, change, seed, partition_count, **params)
    reseeded = fit_predict(family, table, seed=1, **params)
    assert_close(before, after, table, 0.15 + 2 * compute_distance(before, reseeded, table))


@pytest.mark.parametrize(
    ("family", "params", "tolerance"),
    [("forest", DETERMINISTIC_TREE, 1e-4), ("linear", {}, 1e-3), ("network", SHORT_TRAINING, 0.3)],
    ids=["forest", "linear", "network"],
)
@settings(max_examples=8)
@given(
    spec=table_specs(False, labels=["normal", "offset", "tiny", "huge"], row_counts=[200]),
    seed=seeds,
)
def test_predictions_follow_affine_change_of_label(family, params, tolerance, spec, seed):
    table = spec.build_table()
    scale, offset = draw_affine_map(table.labels, np.random.default_rng(seed))
    changed = replace(table, labels=table.labels * scale + offset)
    restored = (fit_predict(family, changed, **params) - offset) / scale
    assert_close(fit_predict(family, table, **params), restored, table, tolerance)
