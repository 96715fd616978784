"""Forests on their defaults: shrinkage, the leaf budget, weights, copies and rare values."""

import numpy as np
import pytest
from scipy import sparse
from sklearn import ensemble, metrics
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from sparkml_ext._core import storage
from sparkml_ext._core.predictor import QUANTILES, VARIANCE, Asked
from sparkml_ext._core.tree import recipe
from sparkml_ext._core.tree.forest import LEAVES, Forest
from sparkml_ext._export import mllib_trees
from tests.local import forest, forest_and_facts, messy, output, predictions

ONE_FULL_TREE = {"trees": 1, "bootstrap": False}


@pytest.fixture
def random():
    return np.random.default_rng(0)


def name_levels(codes):
    return np.char.add("c", np.asarray(codes).astype(str)).astype(object)


def predict_quantiles(model, features, quantiles=(0.05, 0.95)):
    return output(model, features, QUANTILES, Asked(quantiles=quantiles))


def shrink_naively(tree, output_count, strength):
    """Return each node's value, by the definition of hierarchical shrinkage."""
    means = tree.node_values(output_count)
    shrunk = means.copy()
    for node in np.flatnonzero(~tree.is_leaf):
        for child in tree.nodes[node, 1] + np.arange(2):
            change = (means[child] - means[node]) / (1 + strength / tree.weights[node])
            shrunk[child] = shrunk[node] + change
    return shrunk


@pytest.mark.parametrize("class_count", [0, 2, 5, 12, 32, 33, 70])
def test_shrinkage_matches_its_definition(class_count):
    features, signal = messy(1500)
    labels = np.floor(signal * 20) % class_count if class_count else signal
    arguments, settings = (features, labels, class_count > 0), {"max_depth": 7, **ONE_FULL_TREE}
    plain, shrunk = (forest(*arguments, shrinkage=s, **settings) for s in (0, 40))
    tree = plain.trees[0]
    leaves = np.flatnonzero(tree.is_leaf)
    expected = shrink_naively(tree, plain.output_count, 40)[leaves]
    actual = shrunk.trees[0].leaf_values(leaves, plain.output_count).toarray()
    np.testing.assert_allclose(actual, expected, atol=1e-6 if class_count <= 32 else 0.04)
    np.testing.assert_allclose(actual.mean(axis=0), expected.mean(axis=0), atol=0.006)
    assert np.count_nonzero(actual, axis=1).max() <= 33


def test_noisy_labels_are_shrunk_and_pruned(random):
    x = random.normal(size=(8000, 4))
    y = random.random(8000) < 1 / (1 + np.exp(-x[:, 0]))
    model, facts = forest_and_facts(x[:4000], y[:4000], trees=50)
    plain = forest(x[:4000], y[:4000], trees=50, shrinkage=0)
    peer = ensemble.RandomForestClassifier(50, min_samples_leaf=20, random_state=0)
    expected = metrics.log_loss(y[4000:], peer.fit(x[:4000], y[:4000]).predict_proba(x[4000:]))
    assert metrics.log_loss(y[4000:], output(model, x[4000:])) < 1.01 * expected
    assert facts["leafShrinkage"] > 10
    assert len(model.joined.nodes) < 0.6 * len(plain.joined.nodes)


def test_clean_labels_lose_nothing_to_shrinkage(random):
    x = random.uniform(-3, 3, size=(4000, 2))
    y = np.sin(3 * x[:, 0]) * x[:, 1]
    errors = [
        np.std(output(forest(x[::2], y[::2], False, trees=40, shrinkage=s), x[1::2]) - y[1::2])
        for s in (None, 0)
    ]
    assert errors[0] < 1.02 * errors[1]


@pytest.mark.parametrize("scale", [1e-200, 1e140])
def test_shrinkage_does_not_depend_on_the_units_of_labels_and_weights(scale, random):
    x, weights = random.normal(size=(500, 2)), random.integers(1, 4, 500)
    y = x[:, 0] + random.normal(size=500)
    model = forest(x, y * scale, False, weights * scale, trees=30)
    assert np.std(output(model, x) / scale - x[:, 0]) < 0.45


def test_no_out_of_bag_rows_mean_no_shrinkage(random):
    x, y = random.normal(size=(200, 2)), random.random(200) < 0.5
    assert forest_and_facts(x, y, bootstrap=False)[1]["leafShrinkage"] == 0


def test_quantiles_do_not_change_the_predictions(random):
    x = random.normal(size=(2000, 3))
    y = x[:, 0] + 2 * random.normal(size=2000)
    pruned, whole = (forest(x, y, False, spread=spread) for spread in (False, True))
    np.testing.assert_array_equal(output(pruned, x), output(whole, x))


@pytest.mark.parametrize("classify", [True, False])
@pytest.mark.parametrize("max_leaves", [2, 7, 40])
def test_leaf_budget_goes_to_the_best_gains(classify, max_leaves, random):
    x, weights = random.integers(0, 50, (3000, 4)).astype(float), random.random(3000) + 0.5
    y = np.sin(x[:, 0] / 8) + x[:, 1] * x[:, 2] / 1000 + random.normal(size=3000) * 0.3
    y = np.digitize(y, [0, 1]) if classify else y
    peer = (DecisionTreeClassifier if classify else DecisionTreeRegressor)(
        max_leaf_nodes=max_leaves
    )
    peer.fit(x, y, weights)
    model = forest(x, y, classify, weights, max_leaves=max_leaves, **ONE_FULL_TREE)
    expected = peer.predict_proba(x) if classify else peer.predict(x)
    np.testing.assert_allclose(output(model, x), expected, atol=1e-5)


@pytest.mark.parametrize("classify", [True, False])
def test_default_budget_bounds_a_tree_and_splits_off_a_rare_pure_node(
    classify, random, monkeypatch
):
    monkeypatch.setattr(recipe, "MAX_LEAVES", 256)
    x, flag = random.normal(size=(20_000, 3)), np.arange(20_000) < 10
    model = forest([x, flag], flag * 1.0, classify, trees=30)
    assert np.ravel(output(model, [x[:1], flag[:1]]))[-1] > 0.9
    noise = (random.random(20_000) < 0.5) * 1.0
    by_mode = [forest(x, noise, classify, trees=1, shrinkage=0, local_bytes=b) for b in (None, 0)]
    assert 100 < by_mode[0].trees[0].is_leaf.sum() <= 256
    np.testing.assert_array_equal(*(own.joined.nodes for own in by_mode))


def test_one_outlying_level_among_a_thousand_is_found(random):
    merchants = np.arange(100_000) // 100
    y = (merchants == 7) | (random.random(100_000) < 0.3)
    shares = output(forest([name_levels(merchants)], y, trees=30), [name_levels(range(1000))])[:, 1]
    assert shares[7] > 0.9
    assert np.abs(np.delete(shares, 7) - 0.3).max() < 0.1


def test_outlying_level_survives_the_shrinkage_that_noise_columns_need(random):
    merchants, noise = np.arange(100_000) // 100, random.normal(size=(100_000, 3))
    y = (merchants == 7) | (random.random(100_000) < 0.3)
    model = forest([name_levels(merchants), noise], y, trees=30, max_depth=10)
    shares = output(model, [name_levels(range(1000)), random.normal(size=(1000, 3))])[:, 1]
    assert output(model, [name_levels([7] * 300), noise[-300:]])[:, 1].mean() > 0.87
    assert np.abs(np.delete(shares, 7) - 0.3).max() < 0.1


@pytest.mark.parametrize("level_count", [8, 9, 32, 33, 300])
def test_noise_free_levels_are_learned_from_two_rows_each(level_count, random):
    codes = np.arange(2 * level_count) // 2
    y = random.normal(size=level_count)[codes]
    model = forest([name_levels(codes)], y, False, trees=50)
    assert metrics.r2_score(y, output(model, [name_levels(codes)])) > 0.93


def test_levels_that_determine_many_classes_split_evenly():
    codes = np.arange(6000) % 600
    model = forest([name_levels(codes)], name_levels(codes), trees=5)
    assert max(model.depths) <= 20
    assert (predictions(model, [name_levels(codes)]) == name_levels(codes)).all()


@pytest.mark.parametrize("outlier", [1e6, 1e15, -1e100])
@pytest.mark.parametrize("local_bytes", [None, 100_000])
def test_one_label_outlier_leaves_the_rest_alone(outlier, local_bytes, random):
    x = random.random((20_000, 1))
    y = np.append(x[1:, 0][::-1], outlier)[::-1]
    model = forest(x, y, False, local_bytes=local_bytes)
    is_far = np.abs(x[:, 0] - x[0, 0]) > 0.02
    assert np.abs(output(model, x) - y)[is_far].max() < 0.01
    stump = forest(x, y, False, max_depth=0, local_bytes=local_bytes, **ONE_FULL_TREE)
    assert output(stump, x[:1])[0] == pytest.approx(y.mean())


@pytest.mark.parametrize("common", [0, -1, np.nan])
def test_values_too_rare_for_the_sample_get_their_own_bins(common, random):
    rare = np.full(200_000, float(common))
    rare[:100] = np.arange(100) // 2 + 1
    y = (rare >= 20) & (rare <= 30)
    model = forest([rare, random.normal(size=200_000)], y, **ONE_FULL_TREE)
    assert (predictions(model, [rare[:100], np.zeros(100)]) == y[:100]).all()


@pytest.mark.parametrize("form", ["counts", "normalised", "expanded"])
def test_aggregated_rows_fit_like_their_events(form):
    rates = np.linspace(0.01, 0.1, 20)
    cells, y = np.arange(20).repeat(2), np.tile([0, 1], 20)
    counts = np.rint(np.where(y, rates[cells], 1 - rates[cells]) * 1000).astype(int)
    weights = {"counts": counts, "normalised": counts / counts.sum(), "expanded": None}[form]
    rows = np.arange(40).repeat(counts if weights is None else 1)
    model = forest([name_levels(cells[rows])], y[rows], weights=weights, trees=50)
    shares = output(model, [name_levels(range(20))])[:, 1]
    assert shares.mean() == pytest.approx(0.055, abs=0.005)
    assert np.corrcoef(shares, rates)[0, 1] > 0.95


@pytest.mark.parametrize("light_count", [5000, 300_000])
def test_weights_and_repeats_give_the_same_fine_bins(light_count, random):
    x = np.append(random.uniform(0, 1000, light_count), random.uniform(500, 503, 200))[:, None]
    y, counts = np.clip(x[:, 0] - 500, 0, 3) * 3, np.where(np.arange(len(x)) < light_count, 1, 500)
    weighted = forest(x, y, False, counts, trees=3)
    repeated = forest(x.repeat(counts, 0), y.repeat(counts), False, partitions=3, trees=3)
    np.testing.assert_array_equal(weighted.binning.thresholds, repeated.binning.thresholds)
    assert np.std(output(weighted, x[-200:]) - y[-200:]) < 0.3


@pytest.mark.parametrize("weighted", [False, True])
def test_copies_do_not_leak_out_of_bag(weighted, random):
    x = random.normal(size=(4000, 1))
    y = x[:, 0] + random.normal(size=4000)
    rows, weights = (
        (np.arange(1000), np.full(1000, 3)) if weighted else (np.arange(3000) // 3, None)
    )
    settings = {"trees": 60, "out_of_bag": True, "spread": True}
    model, facts = forest_and_facts(x[rows], y[rows], False, weights, **settings)
    test_error = np.std(output(model, x[1000:]) - y[1000:])
    low, high = predict_quantiles(model, x[1000:]).T
    assert facts["oob"].rmse == pytest.approx(test_error, rel=0.06) and test_error < 1.07
    assert 0.86 < np.mean((low <= y[1000:]) & (y[1000:] <= high)) < 0.94


def test_each_segment_has_its_own_quantiles(random):
    segments = np.arange(20_000) % 2
    y = random.gamma(3, 33, 20_000) * (random.random(20_000) > np.where(segments, 0.1, 0.95))
    model = forest([segments, random.normal(size=20_000)], y, False, trees=40, spread=True)
    quantiles = predict_quantiles(model, [np.ones(300), random.normal(size=300)], [0.05, 0.5, 0.95])
    expected = np.quantile(y[segments == 1], [0.05, 0.5, 0.95])
    np.testing.assert_allclose(np.median(quantiles, axis=0), expected, rtol=0.06)


def test_intervals_follow_a_variance_that_the_mean_does_not_show(random):
    x = random.random((12_000, 2))
    y = random.normal(size=12_000) * np.where(x[:, 0] < 0.5, 1, 10)
    low, high = predict_quantiles(forest(x[::2], y[::2], False, trees=60, spread=True), x[1::2]).T
    is_covered = (low <= y[1::2]) & (y[1::2] <= high)
    for is_in_segment in (x[1::2, 0] < 0.45, x[1::2, 0] > 0.55):
        assert 0.85 < is_covered[is_in_segment].mean() < 0.95


def test_importances_rank_a_signal_above_noise(random):
    flag = random.integers(0, 2, 5000)
    features = [flag, random.normal(size=5000), name_levels(random.integers(0, 30, 5000))]
    model = forest(features, random.random(5000) < 0.3 + 0.4 * flag, trees=50)
    assert model.feature_importances()[0] > 0.8


@pytest.mark.parametrize("settings", [{"shrinkage": 0}, {"shrinkage": 30}, {"local_bytes": 0}])
def test_exported_impurities_are_the_variances_of_the_labels(settings, random):
    x = random.normal(size=(500, 2))
    y = x[:, 0] + random.normal(size=500)
    model = forest(x, y, False, max_depth=3, **ONE_FULL_TREE, **settings)
    leaves = output(model, x, LEAVES)[:, 0].astype(int)
    variances = np.array([y[leaves == leaf].var() for leaf in range(leaves.max() + 1)])
    impurities = mllib_trees.nodes_of(model, 0, False)["impurity"].to_numpy()
    tree = model.trees[0]
    assert impurities[0] == pytest.approx(y.var())
    np.testing.assert_allclose(
        impurities[tree.is_leaf], variances[tree.leaf_numbers()[tree.is_leaf]], atol=1e-6
    )
    np.testing.assert_allclose(output(model, x, VARIANCE), variances[leaves], atol=1e-6)


def test_stored_node_with_two_parents_is_refused():
    features, signal = messy(300)
    arrays = storage.to_arrays(forest(features, signal > 0, **ONE_FULL_TREE))
    nodes = arrays["nodes"].copy()
    nodes[1, 1] = nodes[2, 1]
    with pytest.raises(ValueError, match="two parents"):
        storage.from_arrays(Forest, arrays | {"nodes": nodes})


def test_nominal_width_does_not_change_the_forest(random):
    narrow = sparse.random(300, 40, 0.2, "csr", random_state=0)
    wide = sparse.csr_matrix((narrow.data, narrow.indices * 2**18, narrow.indptr), (300, 2**24))
    y = np.ravel(narrow[:, :5].sum(axis=1)) > 0.4
    assert (predictions(forest(wide, y, **ONE_FULL_TREE), wide) == y).all()
