"""One algorithm: where the work is done never changes the forest."""

import tracemalloc

import numba
import numpy as np
import pytest
from scipy import sparse

from sparkml_ext._core import storage
from sparkml_ext._core.tree import (
    bagging,
    binning,
    dense,
    drawing,
    editing,
    frontier,
    grower,
    layouts,
    nodes,
    routes,
)
from sparkml_ext._core.tree.forest import LEAVES
from sparkml_ext._training.forest import binned, subtrees
from tests import local
from tests.local import forest, messy, take

MODES = {
    "rounds only": {"local_bytes": 0},
    "rounds in small groups": {"local_bytes": 0, "histogram_bytes": 200_000},
    "cached node ids": {"local_bytes": 0, "cache_node_ids": True, "checkpoint_interval": 3},
    "rounds, then subtrees": {"local_bytes": 20_000},
}


def assert_same(left, right):
    left, right = storage.to_arrays(left), storage.to_arrays(right)
    for name in left:
        np.testing.assert_array_equal(left[name], right[name], name)


def problem_of(task, rows, seed):
    features, signal = messy(rows, seed)
    labels = {
        "binary": signal > 0.5,
        "many": np.digitize(signal, [-1, 0, 1, 2]),
        "regression": signal,
    }
    return features, labels[task], task != "regression"


@pytest.mark.parametrize("task", ["binary", "many", "regression"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_every_mode_grows_the_same_forest(task, weighted, mode):
    weights = np.random.default_rng(1).random(1500) * 3 if weighted else None
    arguments = (*problem_of(task, 1500, 0), weights)
    expected = forest(*arguments, trees=3)
    assert_same(forest(*arguments, trees=3, partitions=[700, 0, 3, 797], **MODES[mode]), expected)


@pytest.mark.parametrize("seed", range(12))
def test_modes_agree_on_random_settings(seed, monkeypatch):
    monkeypatch.setattr(binned, "_BLOCK_BYTES", 4000)
    monkeypatch.setattr(subtrees, "_SHUFFLE_BYTES_PER_SLOT", 10_000)
    monkeypatch.setattr(subtrees, "MIN_TASK_BYTES", 5000)
    random = np.random.default_rng(seed)
    features, labels, classify = problem_of(["binary", "many", "regression"][seed % 3], 600, seed)
    settings = {
        "trees": 4,
        "seed": seed,
        "max_depth": [None, 0, 1, 5][random.integers(4)],
        "max_bins": int(random.choice([2, 16, 1000])),
        "min_rows": int(random.choice([1, 7])),
        "min_gain": float(random.choice([0, 0.01])),
        "min_weight_fraction": float(random.choice([0, 0.05])),
        "entropy": classify and bool(random.integers(2)),
        "feature_subset": str(random.choice(["1", "all", "0.5"])),
        "rate": float(random.choice([0.002, 0.6, 1])),
        "bootstrap": bool(random.integers(2)),
    }
    expected = forest(features, labels, classify, **settings)
    for budget in (0, 6000):
        assert_same(
            forest(features, labels, classify, None, 3, local_bytes=budget, **settings), expected
        )


@pytest.mark.parametrize("budget", [None, 30_000])
def test_partitions_and_order_do_not_matter(budget):
    features, labels, _ = problem_of("binary", 500, 0)
    rows = np.minimum(np.random.default_rng(0).zipf(1.3, 5000), 500) - 1  # many duplicates
    expected = forest(take(features, rows), labels[rows])
    for partitions, order in [(3, rows), (17, rows), (2, rows[::-1])]:
        found = forest(
            take(features, order), labels[order], partitions=partitions, local_bytes=budget
        )
        assert_same(found, expected)


def test_each_kernel_is_compiled_once():
    """A second signature would double the wait at a machine's first fit."""
    for task in ("binary", "regression"):
        for mode in ({}, MODES["cached node ids"], MODES["rounds, then subtrees"]):
            forest(*problem_of(task, 1000, 0), trees=2, **mode)
    for module in (bagging, binning, editing, frontier, grower, nodes, routes):
        for name, function in vars(module).items():
            if getattr(function, "targetoptions", {}).get("nogil"):
                of_dense = [types for types in function.signatures if "Sparse" not in str(types)]
                # Training bins into bytes, and scoring into pairs of them.
                assert len(of_dense) <= 1 + (name == "_bin_dense"), name


def wide_problem(task, seed=0):
    """Common columns and rare ones, with values on both sides of zero, gaps and empty rows."""
    random = np.random.default_rng(seed)
    present = random.random((1200, 400)) < 0.8 / np.arange(1, 401)
    x = np.where(present, random.normal(size=present.shape).round(2), 0)
    signal = x[:, :40].sum(axis=1) + random.normal(size=len(x)) * 0.3
    x[present & (random.random(x.shape) < 0.05)] = np.nan
    x[::50] = 0
    labels = {"binary": signal > 0, "many": np.digitize(signal, [-1, 0, 1]), "regression": signal}
    return sparse.csr_matrix(x), labels[task], task != "regression"


@pytest.mark.parametrize("task", ["binary", "many", "regression"])
@pytest.mark.parametrize("weighted", [False, True])
def test_sparse_bins_grow_and_score_as_dense_ones(task, weighted, monkeypatch):
    x, *rest = wide_problem(task, int(weighted))
    weights = np.random.default_rng(1).random(1200) + 0.1 if weighted else None
    # A row's key, and so its place in a bag, follows from the bins as they are stored.
    settings = {"trees": 3, "bootstrap": False, "max_bins": 300, "min_rows": 1 + 2 * weighted}
    found = forest(x, *rest, weights, **settings)
    leaves = local.output(found, x, LEAVES)
    monkeypatch.setattr(layouts, "_SPARSE_SHARE", 0)
    assert_same(found, forest(x, *rest, weights, **settings))
    np.testing.assert_array_equal(leaves, local.output(found, x, LEAVES))


@pytest.mark.parametrize("task", ["many", "regression"])
@pytest.mark.parametrize("mode", ["dense input", "cached node ids", "rounds, then subtrees"])
def test_every_mode_grows_the_same_forest_from_sparse_bins(task, mode):
    x, *rest = wide_problem(task)
    settings = {"trees": 2, "max_depth": 12, "spread": task == "regression"}
    given = x.toarray() if mode == "dense input" else x
    found = forest(given, *rest, None, [700, 0, 3, 497], **settings, **MODES.get(mode, {}))
    expected = forest(x, *rest, **settings)
    np.testing.assert_array_equal(found.joined.nodes, expected.joined.nodes)
    if expected.spread:
        np.testing.assert_allclose(found.spread.leaf_variances, expected.spread.leaf_variances)


def test_sparse_rows_cost_their_values_and_not_their_width():
    rows = 20_000
    x = sparse.hstack([sparse.identity(rows), np.arange(rows)[:, None] % 2], "csr")
    y = np.arange(rows) % 2
    forest(*wide_problem("binary"), trees=1)  # compiling is not to be counted
    tracemalloc.start()
    model = forest(x, y, trees=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows * rows / 20
    np.testing.assert_array_equal(local.predictions(model, x), y)


@numba.njit
def draw_in_turns(key, stop, draw):
    stride = drawing.steps_of(key, len(draw.deck))[1]
    return drawing.draw_columns(key, 0, stop, draw), stride * drawing.inverse_of(
        stride, len(draw.deck)
    )


@pytest.mark.parametrize("columns", [7, 256, 2310])
def test_a_node_draws_each_column_once_and_all_are_as_likely_to_come_early(columns):
    draw, early = drawing.Draw.allocate(columns), np.zeros(columns)
    for key in np.arange(4000, dtype=np.uint64):
        assert draw_in_turns(key, columns, draw)[1] % columns == 1
        assert np.bincount(draw.drawn, minlength=columns).all()
        early[draw.drawn[: columns // 3]] += 1
    np.testing.assert_allclose(early / 4000, columns // 3 / columns, atol=0.04)


@pytest.mark.parametrize("task", ["binary", "regression"])
@pytest.mark.parametrize("rate", [1, 0.05])
def test_copies_for_rows_beyond_the_cache_give_the_same_trees(task, rate, monkeypatch):
    arguments = (*problem_of(task, 2000, 0), np.random.default_rng(1).random(2000))
    expected = forest(*arguments, trees=2, max_bins=300, rate=rate)
    monkeypatch.setattr(dense, "_BEYOND_THE_CACHE", 0)
    assert_same(forest(*arguments, trees=2, max_bins=300, rate=rate), expected)


@pytest.mark.parametrize("entropy", [False, True])
def test_many_levels_and_classes_give_one_forest_in_every_mode(entropy):
    random = np.random.default_rng(0)
    codes = random.integers(0, 150, 1500)
    features = [codes.astype(str).astype(object) + "x", random.integers(0, 3, 1500)]
    labels = (codes + features[1] + (random.random(1500) < 0.1)) % 100
    whole = forest(features, labels, trees=2, entropy=entropy)
    for mode in ("rounds only", "rounds, then subtrees"):
        assert_same(whole, forest(features, labels, trees=2, entropy=entropy, **MODES[mode]))
