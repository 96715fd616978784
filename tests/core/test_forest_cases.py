"""Small inputs on which forests are known to go wrong."""

import dataclasses

import numpy as np
import pytest
from scipy import sparse
from sklearn import datasets, ensemble, metrics, model_selection

from sparkml_ext._core import storage
from sparkml_ext._core.errors import DataError
from sparkml_ext._core.tree.forest import Forest
from tests import local
from tests.local import forest, messy, output, predictions, take

ONE_FULL_TREE = {"trees": 1, "bootstrap": False}


@pytest.fixture
def random():
    return np.random.default_rng(0)


def test_probabilities_of_two_groups():
    x = np.repeat([0.0, 1.0], 10_000)[:, None]
    y = np.concatenate([np.arange(10_000) < 200, np.arange(10_000) < 3000])
    shares = output(forest(x, y, trees=50), np.array([[0.0], [1.0]]))[:, 1]
    np.testing.assert_allclose(shares, [0.02, 0.30], atol=0.004)


def test_a_tree_grows_as_deep_as_it_must():
    x = np.vstack([np.eye(40), np.zeros((40, 40))])
    model = forest(x, x.any(axis=1), **ONE_FULL_TREE)
    assert len(model.tree(0).levels()) - 1 == 40
    assert (predictions(model, x) == x.any(axis=1)).all()


def test_two_thousand_levels(random):
    codes = random.integers(0, 2000, 40_000)
    names, y = [np.char.add("c", codes.astype(str))], random.random(2000)[codes] > 0.5
    assert (predictions(forest(names, y), names) == y).mean() > 0.99


@pytest.mark.parametrize("distinct", [50, 2000, 10**9])
def test_random_ids_cost_no_accuracy(random, distinct):
    x = random.normal(size=(16_000, 4))
    y = x[:, 0] + x[:, 1] * x[:, 2] + random.normal(size=len(x)) * 0.5 > 0
    ids = np.char.add("id", random.integers(0, distinct, len(x)).astype(str))
    train, test = slice(8000), slice(8000, None)
    plain, with_ids = (
        (predictions(forest(take(f, train), y[train], trees=60), take(f, test)) == y[test]).mean()
        for f in ([x], [x, ids])
    )
    assert with_ids > plain - 0.01


def test_missingness_is_learned(random):
    x = random.normal(size=(500, 1))
    x[::3] = np.nan
    assert (predictions(forest(x, np.isnan(x[:, 0])), x) == np.isnan(x[:, 0])).all()


def test_unseen_values_score_as_missing(random):
    names = np.array(list("abc"), object)[random.integers(0, 3, 300)]
    model = forest([names, random.normal(size=300)], names == "a")
    new = output(model, [np.array(["z", None], object), np.array([np.nan, np.nan])])
    assert np.isfinite(new).all()
    np.testing.assert_array_equal(new[0], new[1])


def test_infinities_are_ordered():
    x = np.tile([-np.inf, -1, 0, 1, np.inf], 20)[:, None]
    y = np.tile(np.arange(5), 20)
    assert (predictions(forest(x, y), x) == y).all()


def test_epoch_seconds_keep_their_precision():
    x = (1.7e9 + np.arange(120.0))[:, None]
    y = np.arange(120) >= 60
    assert (predictions(forest(x, y, **ONE_FULL_TREE), x) == y).all()


def test_a_value_on_a_threshold_goes_left():
    model = forest(np.array([[1.0], [3.0]]), [0, 1], **ONE_FULL_TREE)
    assert predictions(model, np.array([[2.0], [np.nextafter(2, 3)]])).tolist() == [0, 1]


def test_balanced_classes_equal_inverse_frequency_weights(random):
    x, y = random.normal(size=(1000, 3)), np.arange(1000) < 10
    balanced = forest(x, y, problem={"class_weight": "balanced"})
    weighted = forest(x, y, weights=np.where(y, 1000 / 20, 1000 / 1980))
    np.testing.assert_allclose(output(balanced, x), output(weighted, x))


def test_a_large_offset_in_the_label_costs_nothing(random):
    x = random.normal(size=(3000, 3))
    signal = np.sin(x[:, 0]) * 0.01
    errors = [
        np.std(
            predictions(forest(x[:2000], signal[:2000] + offset, False), x[2000:])
            - offset
            - signal[2000:]
        )
        for offset in (0, 1e9)
    ]
    assert errors[1] < 1.2 * errors[0]


def test_constant_features_and_a_single_class_give_the_prior():
    x = np.ones((400, 2))
    assert output(forest(x, np.arange(400) < 100, **ONE_FULL_TREE), x[:1]).tolist() == [
        [0.75, 0.25]
    ]
    varied = np.arange(20.0)[:, None]
    assert predictions(forest(varied, ["only"] * 20), varied).tolist() == ["only"] * 20


def test_rows_of_weight_zero_have_no_effect(random):
    x, y = random.normal(size=(300, 3)), random.integers(0, 2, 300)
    x[200:] *= 100
    y[250:] = 7
    padded = forest(x, y, weights=np.arange(300) < 200)
    np.testing.assert_array_equal(output(padded, x), output(forest(x[:200], y[:200]), x))


def test_sparse_rows_give_the_dense_forest(random):
    x = random.normal(size=(400, 30)) * (random.random((400, 30)) < 0.2)
    y = x[:, :5].sum(axis=1) > 0
    from_sparse = forest(sparse.csr_matrix(x), y)
    np.testing.assert_array_equal(
        output(from_sparse, sparse.csr_matrix(x)), output(forest(x, y), x)
    )


def test_identical_rows_get_independent_draws():
    """If 1,000 copies shared one draw, a third of the trees would not see them."""
    x, y = np.zeros((2000, 1)), np.arange(2000) % 2
    model = forest(x, y, trees=40)
    shares = [tree.values[0] for tree in model.trees]
    assert 0.005 < np.std(shares) < 0.02


@pytest.mark.parametrize("kind", ["binary", "many", "regression"])
def test_accuracy_matches_scikit_learn(kind):
    load = {"binary": datasets.load_breast_cancer, "many": datasets.load_digits}.get(
        kind, datasets.load_diabetes
    )
    x, held_out, y, truth = model_selection.train_test_split(*load(return_X_y=True), random_state=0)
    classify = kind != "regression"
    peer = ensemble.RandomForestClassifier if classify else ensemble.RandomForestRegressor
    score = metrics.accuracy_score if classify else metrics.r2_score
    theirs = score(truth, peer(random_state=0).fit(x, y).predict(held_out))
    assert score(truth, predictions(forest(x, y, classify, trees=100), held_out)) > theirs - 0.025


def test_pruning_keeps_each_trees_predictions():
    features, signal = messy(2000)
    for labels in (signal > 0, np.digitize(signal, [-1, 0, 1])):
        full, pruned = (
            forest(features, labels, trees=1, max_depth=6, prune=p) for p in (False, True)
        )
        assert len(pruned.joined.nodes) < len(full.joined.nodes)
        np.testing.assert_array_equal(predictions(pruned, features), predictions(full, features))


def test_a_two_class_model_takes_at_most_24_bytes_a_node(random):
    x = random.normal(size=(5000, 8))
    model = forest(x, x[:, 0] + random.normal(size=5000) > 0, shrinkage=0)
    stored = sum(array.nbytes for array in storage.to_arrays(model).values())
    assert stored <= 24 * len(model.joined.nodes)


def test_stored_trees_that_point_outside_their_arrays_are_refused():
    features, signal = messy(300)
    arrays = storage.to_arrays(forest(features, signal > 0))
    for column, value in [(0, 99), (1, 10**6), (1, 0), (2, -(10**6))]:
        nodes = arrays["nodes"].copy()
        nodes[0, column] = value
        with pytest.raises(ValueError, match="outside their arrays"):
            storage.from_arrays(Forest, arrays | {"nodes": nodes})


@pytest.mark.parametrize("texts", [["{:.2f}"], ["${:,.2f}"], ["{:.1f} %"], ["{:.2f}", "{:.0f}"]])
def test_numbers_misread_as_strings_are_refused(random, texts):
    prices = np.array(
        [texts[at % len(texts)].format(p) for at, p in enumerate(random.random(200) * 5000)]
    )
    with pytest.raises(DataError, match=r"'f0' holds strings.*Cast it"):
        forest([prices], random.integers(0, 2, 200))


def test_labels_that_doubles_cannot_tell_apart_are_refused():
    with pytest.raises(DataError, match="Cast it to string"):
        forest(np.eye(2), [2**53, 2**53 + 1])


def test_a_continuous_label_suggests_the_regressor(random):
    with pytest.raises(DataError, match="use the regressor"):
        forest(random.normal(size=(50, 2)), random.normal(size=50))


@pytest.mark.parametrize("classes", [0, 2, 4])
@pytest.mark.parametrize("rows", [3, 5000])
def test_the_fast_layout_scores_as_the_plain_one(classes, rows):
    features, signal = local.messy(6000)
    features[0] = features[0] + np.random.default_rng(0).normal(size=(6000, 4)) * 0.01
    model = local.forest(features, np.floor(signal) % classes if classes else signal, bool(classes))
    plain = dataclasses.replace(model)
    vars(plain)["_routes"] = None
    unseen = local.messy(rows, seed=1)[0]
    assert model._routes
    np.testing.assert_array_equal(local.output(model, unseen), local.output(plain, unseen))


@pytest.mark.parametrize("max_bins", [32, 400])
@pytest.mark.parametrize("rows", [1, 700])
def test_sparse_rows_score_as_their_dense_twins(max_bins, rows, monkeypatch):
    monkeypatch.setattr("sparkml_ext._core.tree.routes._BLOCK_CELLS", 1)
    x = sparse.random(2000, 60, 0.3, "csr", random_state=0)
    x.data = np.where(x.data < 0.02, np.nan, x.data - 0.5)
    model = forest(x, np.ravel(x[:, :9].sum(axis=1)) > 0, trees=3, max_depth=4, max_bins=max_bins)
    some = x[:rows]
    np.testing.assert_array_equal(model.binning.apply(some), model.binning.apply(some.toarray()))
    np.testing.assert_array_equal(output(model, some), output(model, some.toarray()))
    assert max_bins > 255 or model._routes.binning.columns < model.binning.columns


def test_sparse_rows_in_which_nothing_varies_get_the_prior():
    x, y = sparse.csr_matrix((20, 1000)), np.arange(20) < 5
    np.testing.assert_allclose(output(forest(x, y, **ONE_FULL_TREE), x)[:, 1], 0.25)


def test_a_spread_is_found_even_if_every_bag_is_empty():
    x = np.arange(2.0)[:, None]
    model = forest(x, x[:, 0], False, trees=2, rate=1e-6, spread=True)
    np.testing.assert_array_equal(output(model, x), [0.5, 0.5])
    assert np.isfinite(output(model, x, "variance")).all()
