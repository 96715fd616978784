"""The compiled split search against a naive twin, and against scikit-learn's trees."""

import itertools

import numpy as np
import pytest
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from sparkml_ext._core.tree.forest import LEAVES
from tests.local import forest, output

ONE_FULL_TREE = {"trees": 1, "bootstrap": False}


def impurity(labels, weights, kind):
    """Times the weight."""
    if kind == "variance":
        return weights @ (labels - np.average(labels, weights=weights)) ** 2
    shares = np.bincount(labels, weights) / weights.sum()
    shares = shares[shares > 0]
    return weights.sum() * (1 - shares @ shares if kind == "gini" else -shares @ np.log2(shares))


def cost(left, labels, weights, kind):
    return sum(impurity(labels[side], weights[side], kind) for side in (left, ~left) if side.any())


def every_split(numbers, names):
    for threshold in np.unique(numbers[~np.isnan(numbers)]):
        yield numbers <= threshold
        yield (numbers <= threshold) | np.isnan(numbers)
    levels = sorted(set(names))
    for size in range(1, len(levels)):
        for subset in itertools.combinations(levels, size):
            yield np.isin(names, subset)


@pytest.mark.parametrize("kind", ["gini", "entropy", "variance"])
@pytest.mark.parametrize("seed", range(15))
def test_a_stump_has_the_best_of_all_splits(kind, seed):
    random = np.random.default_rng(seed)
    numbers = np.where(random.random(60) < 0.2, np.nan, random.integers(0, 12, 60))
    names = random.choice(list("abcdef"), 60)
    labels = random.normal(size=60) if kind == "variance" else random.integers(0, 2 + seed % 3, 60)
    weights = random.random(60) + 0.1 if seed % 2 else np.ones(60)
    settings = {"max_depth": 1, "entropy": kind == "entropy", **ONE_FULL_TREE}
    stump = forest([numbers, names], labels, kind != "variance", weights, **settings)
    left = output(stump, [numbers, names], LEAVES)[:, 0] == 0
    best = min(cost(split, labels, weights, kind) for split in every_split(numbers, names))
    assert cost(left, labels, weights, kind) == pytest.approx(best)


@pytest.mark.parametrize("classify", [True, False])
def test_a_tree_and_its_importances_equal_scikit_learns(classify):
    random = np.random.default_rng(0)
    x = random.integers(0, 50, (3000, 5)).astype(float)
    y = np.sin(x[:, 0] / 8) + x[:, 1] * x[:, 2] / 1000 + random.normal(size=3000) * 0.3
    y, weights = np.digitize(y, [0, 1]) if classify else y, random.random(3000) + 0.5
    kind = DecisionTreeClassifier if classify else DecisionTreeRegressor
    peer = kind(max_depth=4, min_samples_leaf=30).fit(x, y, weights)
    ours = forest(x, y, classify, weights, max_depth=4, min_rows=30, **ONE_FULL_TREE)
    expected = peer.predict_proba(x) if classify else peer.predict(x)
    np.testing.assert_allclose(output(ours, x), expected, atol=1e-3 if not classify else 1e-8)
    np.testing.assert_allclose(ours.feature_importances(), peer.feature_importances_, atol=1e-3)


def test_limits_on_a_leaf_are_kept():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(1000, 3)), random.normal(size=1000)
    for settings, smallest in [({"min_rows": 25}, 25), ({"min_weight_fraction": 0.1}, 100)]:
        leaves = output(forest(x, y, False, **settings, **ONE_FULL_TREE), x, LEAVES)
        sizes = np.bincount(leaves[:, 0].astype(int))
        assert smallest <= sizes.min() < 2 * smallest
    assert len(forest(x, y, False, min_gain=0.5, **ONE_FULL_TREE).joined.nodes) == 1


@pytest.mark.parametrize(
    ("bootstrap", "rate", "variance"), [(True, 1, 1), (True, 0.3, 0.3), (False, 0.3, 0.21)]
)
def test_the_size_of_a_bag_has_the_right_distribution(bootstrap, rate, variance):
    x = np.arange(1000.0)[:, None] // 7
    model = forest(x, x[:, 0] > 5, trees=400, max_depth=1, bootstrap=bootstrap, rate=rate)
    sizes = np.array([tree.weights[0] for tree in model.trees])
    assert sizes.mean() == pytest.approx(1000 * rate, rel=0.01)
    assert sizes.var() == pytest.approx(1000 * variance, rel=0.25)


@pytest.mark.parametrize("kind", ["gini", "entropy"])
def test_stump_on_many_levels_separates_two_groups_of_classes(kind):
    random = np.random.default_rng(0)
    codes, weights = random.integers(0, 40, 4000), random.random(4000) + 0.5
    labels = codes % 2 * 3 + random.integers(0, 3, 4000)
    names = codes.astype(str).astype(object) + "x"
    stump = forest([names], labels, True, weights, entropy=kind == "entropy", **ONE_FULL_TREE)
    assert len(stump.joined.nodes) == 3
    expected = np.bincount(labels, weights).reshape(2, 3)
    expected = (expected / expected.sum(axis=1, keepdims=True)).ravel()
    np.testing.assert_allclose(output(stump, [names])[np.arange(4000), labels], expected[labels])


def test_trees_divide_their_votes_on_the_middle_of_a_gap():
    # Only rows that the second feature splits off have the value 1, so it is in every node's gap.
    values, is_other = np.arange(900) % 3, np.arange(900) % 3 == 1
    labels = np.where(is_other, 100, values / 2) + np.arange(900) * 1e-9
    model = forest([values, is_other], labels, False, trees=200, feature_subset="all", shrinkage=0)
    assert 0.35 < output(model, [np.ones(1), np.zeros(1)])[0] < 0.65
