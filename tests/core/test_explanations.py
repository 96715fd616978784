"""Contributions, out-of-bag reports, quantiles and permutation importances."""

import itertools
import math

import numpy as np
import pytest
from sklearn import datasets

from sparkml_ext._core.predictor import (
    CONTRIBUTIONS,
    PREDICTION,
    PROBABILITY,
    QUANTILES,
    RAW,
    VARIANCE,
    Asked,
)
from sparkml_ext._core.tree.nodes import CHILD, COLUMN
from sparkml_ext._training.judging import Judge
from sparkml_ext._training.permutation import scrambled_reports
from tests import local
from tests.local import forest, forest_and_facts, messy, output, take

MODES = {"whole trees": None, "rounds": 0, "subtrees": 20_000}


def labels_for(signal, classes):
    return (
        np.digitize(signal, np.quantile(signal, np.arange(1, classes) / classes))
        if classes
        else signal
    )


def brute_force(model, bins, rank):
    """Shapley's formula over all subsets, for one row."""
    columns = model.binning.columns

    def worth(tree, node, present):
        column, left = tree.nodes[node, COLUMN], tree.nodes[node, CHILD]
        if tree.is_leaf[node]:
            return tree.leaf_values(np.array([node]), model.output_count).toarray()[0, rank]
        if column in present:
            stump = tree._replace(nodes=tree.nodes.copy())
            stump.nodes[left : left + 2, COLUMN] = -1
            at = np.array([node], np.int32)
            stump.locate(bins, columns, np.zeros(1, np.int64), at)
            return worth(tree, at[0], present)
        weights = tree.weights[left : left + 2].astype(float)
        return np.average([worth(tree, left + side, present) for side in (0, 1)], weights=weights)

    subsets = [
        s for size in range(columns + 1) for s in itertools.combinations(range(columns), size)
    ]
    worths = {frozenset(s): np.mean([worth(tree, 0, s) for tree in model.trees]) for s in subsets}
    shares = np.zeros(model.schema.width + 1)
    for subset, column in itertools.product(worths, range(columns)):
        if column not in subset:
            gain = worths[subset | {column}] - worths[subset]
            shares[model.binning.features[column]] += (
                gain / columns / math.comb(columns - 1, len(subset))
            )
    shares[-1] = worths[frozenset()]
    return shares


@pytest.mark.parametrize("classes", [0, 2, 3])
def test_contributions_are_shapley_values(classes):
    (numbers, few, _), signal = messy(400)
    features = [numbers[:, :3], few]
    weights = np.random.default_rng(0).uniform(0.5, 2, 400)
    model = forest(
        features, labels_for(signal, classes), bool(classes), weights, trees=2, max_depth=5
    )
    some = take(features, slice(4))
    matrix, found = local.matrix_of(model, some), output(model, some, CONTRIBUTIONS)
    for row, chosen in enumerate(output(model, some, PREDICTION)):
        bins = model.binning.apply(matrix[row : row + 1])
        np.testing.assert_allclose(
            found[row], brute_force(model, bins, chosen if classes > 2 else 0), atol=1e-12
        )


@pytest.mark.parametrize("label", [None, 0.0, 1.0])
@pytest.mark.parametrize("classes", [0, 2, 5])
@pytest.mark.parametrize("family", ["forest", "linear"])
def test_contributions_sum_to_the_output(family, classes, label):
    features, signal = messy(1000)
    labels = labels_for(signal, classes)
    if family == "forest":
        model, key = forest(features, labels, bool(classes)), PROBABILITY
    else:
        model, key = (
            local.linear(features, labels, loss="logistic" if classes else "squaredError", reg=0.1)[
                0
            ],
            RAW,
        )
    unseen = messy(300, seed=1)[0]
    found = output(model, unseen, CONTRIBUTIONS, Asked(contributionsLabel=label))
    expected = output(model, unseen, PREDICTION)
    if classes:
        about = int(label) if label is not None else 1 if classes == 2 else expected
        expected = output(model, unseen, key)[np.arange(300), about]
    assert found.shape == (300, len(model.feature_names()) + 1)
    np.testing.assert_allclose(found.sum(axis=1), expected, rtol=0, atol=1e-9)


def test_contributions_of_a_very_deep_tree_and_of_a_stump():
    x, y = np.vstack([np.eye(60), np.zeros((5, 60))]), np.arange(65) < 60
    for depth in (None, 0):
        model = forest(x, y, trees=1, bootstrap=False, max_depth=depth)
        np.testing.assert_allclose(
            output(model, x, CONTRIBUTIONS).sum(axis=1), output(model, x)[:, 1], atol=1e-12
        )


def test_linear_contributions_are_about_the_mean_row():
    x = np.random.default_rng(0).normal(5, 2, (200, 2))
    model = local.linear(x, x @ [2, -1] + 3, loss="squaredError")[0]
    np.testing.assert_allclose(
        output(model, x, CONTRIBUTIONS)[:, :2], (x - x.mean(axis=0)) * [2, -1], atol=1e-8
    )


@pytest.mark.parametrize("classes", [0, 2, 4])
def test_out_of_bag_is_like_held_out_rows_and_the_same_in_every_mode(classes):
    features, signal = messy(6000)
    labels, (train, test) = labels_for(signal, classes), (slice(3000), slice(3000, None))
    fits = [
        forest_and_facts(
            take(features, train),
            labels[train],
            bool(classes),
            partitions=3,
            trees=40,
            max_depth=8,
            out_of_bag=True,
            local_bytes=budget,
        )
        for budget in MODES.values()
    ]
    reports = [facts["oob"] for _, facts in fits]
    assert len({facts["mode"] for _, facts in fits}) == 3
    for report in reports:
        assert report.toDict() == pytest.approx(reports[0].toDict(), nan_ok=True)
    predicted = local.predictions(fits[0][0], take(features, test))
    if classes:
        assert reports[0].accuracy == pytest.approx(np.mean(predicted == labels[test]), abs=0.035)
    else:
        assert reports[0].rmse == pytest.approx(np.std(predicted - labels[test]), rel=0.06)


def test_out_of_bag_accuracy_on_coin_flips_is_a_half():
    random = np.random.default_rng(0)
    facts = forest_and_facts(
        random.normal(size=(3000, 5)), random.integers(0, 2, 3000), trees=30, out_of_bag=True
    )[1]
    assert facts["oob"].accuracy == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize(
    ("bootstrap", "rate", "left_out"), [(True, 1.0, math.exp(-1)), (False, 0.75, 0.25)]
)
def test_identical_rows_are_left_out_one_by_one(bootstrap, rate, left_out):
    x = np.arange(20_000)[:, None] % 2 * 1.0
    report = forest_and_facts(x, x[:, 0], trees=1, bootstrap=bootstrap, rate=rate, out_of_bag=True)[
        1
    ]["oob"]
    assert report.numInstances / 20_000 == pytest.approx(left_out, abs=0.015)
    assert report.numInstances + report.skippedRows == 20_000


def test_out_of_bag_counts_row_weights_but_not_class_weights():
    x, y = np.arange(200.0)[:, None], np.arange(200) >= 150
    facts = forest_and_facts(
        x,
        y,
        weights=np.full(200, 3),
        problem={"class_weight": "balanced"},
        trees=50,
        out_of_bag=True,
    )[1]
    np.testing.assert_allclose(facts["oob"].confusionMatrix.sum(axis=1), [450, 150])


@pytest.mark.parametrize("depth", [3, None])
def test_intervals_cover_what_they_promise(depth):
    x, y = datasets.load_diabetes(return_X_y=True)
    covered = []
    for fold in range(4):
        test = np.arange(len(y)) % 4 == fold
        model = forest(x[~test], y[~test], False, trees=100, max_depth=depth, spread=True)
        low, high = output(model, x[test], QUANTILES, Asked(quantiles=[0.05, 0.95])).T
        covered += list((low <= y[test]) & (y[test] <= high))
    assert 0.87 <= np.mean(covered) <= 0.93


@pytest.mark.parametrize("budget", MODES.values())
def test_variances_and_quantiles_follow_the_noise(budget):
    random = np.random.default_rng(0)
    noisy = np.arange(20_000) % 2
    labels = 1e9 + random.normal(size=20_000) * (1 + 2 * noisy) + noisy
    model = forest(
        noisy[:, None] * 1.0, labels, False, partitions=2, spread=True, local_bytes=budget
    )
    x = np.array([[0.0], [1.0]])
    np.testing.assert_allclose(output(model, x, VARIANCE), [1, 9], rtol=0.05)
    found = output(model, x, QUANTILES, Asked(quantiles=[0.1587, 0.5, 0.8413])) - 1e9
    np.testing.assert_allclose(found, [[-1, 0, 1], [-2, 1, 4]], atol=0.15)


def test_quantiles_need_a_forest_that_was_fitted_for_them():
    with pytest.raises(ValueError, match="with quantiles or varianceCol set"):
        forest(np.eye(3), np.arange(3.0), False).check([QUANTILES], Asked())


def test_a_scrambled_feature_costs_twice_its_variance_even_if_the_rows_are_sorted_by_it():
    x = np.random.default_rng(0).normal(size=(20_000, 3))
    x = x[np.argsort(x[:, 0])]
    labels = x @ [3, 1, 0]
    model = local.linear(x, labels, loss="squaredError")[0]
    batch, problem = local.training_input(x, labels, False)
    problem = type(problem)(model.schema, "y", False)
    intact, scrambled = scrambled_reports(
        local.partitioned(batch, 50), problem, model, Judge.of(model, False), 0
    )
    np.testing.assert_allclose(
        [r.mse for r in (intact, *scrambled)], [0, 18, 2, 0], rtol=0.05, atol=1e-9
    )


@pytest.mark.parametrize(("trees", "rare"), [(1, 1.0), (2, 1.0), (50, 0.03)])
def test_intervals_cover_where_trees_agree(trees, rare):
    random = np.random.default_rng(0)
    x = random.normal(size=(16_000, 2))
    y = np.exp(x[:, 0] + random.normal(size=len(x))) * (random.random(len(x)) < rare)
    model = forest(x[::2], y[::2], False, trees=trees, spread=True)
    low, high = output(model, x[1::2], QUANTILES, Asked(quantiles=[0.01, 0.99])).T
    assert np.mean((low <= y[1::2]) & (y[1::2] <= high)) > (0.97 if trees > 2 else 0.95)
    assert output(model.only(0), x[:9], VARIANCE).shape == (9,)
