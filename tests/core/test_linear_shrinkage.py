"""With regParam unset, a linear model shrinks the indicators of categories."""

import numpy as np
import pytest
from scipy import special
from sklearn import metrics

from tests.local import linear, output, take

ROW_COUNT = 4000


def generate_levels(level_count, effect_deviation, row_count=ROW_COUNT):
    """Return the rows' level names, their true effects, and the generator."""
    random = np.random.default_rng(0)
    codes = random.integers(0, level_count, row_count)
    effects = effect_deviation * random.normal(size=level_count)
    return np.char.add("level", codes.astype(str)), effects[codes], random


def compute_expected_log_loss(true_probabilities, probabilities):
    positives = special.xlogy(true_probabilities, probabilities)
    return -(positives + special.xlogy(1 - true_probabilities, 1 - probabilities)).mean()


@pytest.mark.parametrize("level_count", [800, 1500], ids=["Newton", "L-BFGS"])
@pytest.mark.parametrize(("effect_deviation", "max_excess"), [(0, 1e-5), (1, -0.015)])
def test_log_loss_is_at_most_that_of_the_prior(level_count, effect_deviation, max_excess):
    levels, effects, random = generate_levels(level_count, effect_deviation)
    truth = special.expit(effects - 1.3)
    labels = random.random(ROW_COUNT) < truth
    model, facts = linear([levels], labels)
    log_loss = compute_expected_log_loss(truth, output(model, [levels])[:, 1])
    assert facts["converged"]
    assert log_loss - compute_expected_log_loss(truth, labels.mean()) < max_excess


@pytest.mark.parametrize("loss", ["squaredError", "huber", "quantile", "poisson"])
@pytest.mark.parametrize("effect_deviation", [0, 1])
def test_regression_error_is_near_that_of_the_posterior_mean(loss, effect_deviation):
    levels, effects, random = generate_levels(200, effect_deviation, 1000)
    labels = 10 + effects + random.normal(size=1000)
    model, facts = linear([levels], labels, loss=loss)
    error = metrics.mean_squared_error(10 + effects, output(model, [levels]))
    assert facts["converged"]
    assert error < (0.27 if effect_deviation else 0.01)  # the posterior variance is about 1/6


def test_explicit_zero_gives_the_frequencies_of_the_levels():
    levels, _, random = generate_levels(40, 0)
    labels = random.random(ROW_COUNT) < 0.3
    expected = [labels[levels == level].mean() for level in levels[:50]]
    model = linear([levels], labels, reg=0.0)[0]
    np.testing.assert_allclose(output(model, [levels[:50]])[:, 1], expected, atol=1e-3)


def test_one_distinct_level_among_noise_is_learned():
    levels, _, random = generate_levels(300, 0, 30_000)
    is_distinct = levels == "level7"
    model = linear([levels], is_distinct | (random.random(30_000) < 0.3))[0]
    probabilities = output(model, [levels])[:, 1]
    assert probabilities[is_distinct].min() > 0.95
    assert probabilities[~is_distinct].std() < 0.03


@pytest.mark.parametrize("loss", ["logistic", "hinge", "squaredError"])
def test_few_rows_of_few_levels_are_learned(loss):
    levels, labels = np.array(list("aabbcc")), np.array([0.0, 0, 1, 1, 0, 0])
    model = linear([levels], labels, loss=loss)[0]
    margins = model.coefficients[1:, 0] + model.intercepts - (loss == "squaredError") / 2
    assert (margins > 0).tolist() == [False, True, False]


@pytest.mark.parametrize("loss", ["logistic", "squaredError"])
def test_integer_weights_equal_repeated_rows(loss):
    levels, effects, random = generate_levels(50, 0.5, 1000)
    labels, counts = 1.0 * (random.random(1000) < special.expit(effects)), np.arange(1000) % 4
    weighted = linear([levels], labels, counts, loss=loss, tol=1e-9)[0]
    repeated = linear([levels.repeat(counts)], labels.repeat(counts), loss=loss, tol=1e-9)[0]
    np.testing.assert_allclose(output(weighted, [levels]), output(repeated, [levels]), atol=1e-4)


@pytest.mark.parametrize(
    ("loss", "has_numeric_feature"),
    [("logistic", True), ("squaredError", True), ("squaredError", False), ("huber", False)],
)
@pytest.mark.parametrize("effect_deviation", [0, 1])
def test_copies_of_continuous_values_are_one_observation(
    loss, has_numeric_feature, effect_deviation
):
    levels, effects, random = generate_levels(100, effect_deviation, 1500)
    features = [levels, random.normal(size=1500)] if has_numeric_feature else [levels]
    labels = effects + random.logistic(size=1500)
    labels = labels > 0 if loss == "logistic" else labels
    rows, settings = np.tile(np.arange(1500), 3), {"loss": loss, "tol": 1e-9}
    expected = output(linear(features, labels, **settings)[0], features)
    repeated = linear(take(features, rows), labels[rows], partitions=4, **settings)[0]
    weighted = linear(features, labels, np.full(1500, 3), **settings)[0]
    for model in (repeated, weighted):
        np.testing.assert_allclose(output(model, features), expected, atol=0.01)


@pytest.mark.parametrize("loss", ["logistic", "squaredError", "quantile"])
def test_uneven_copies_of_noise_are_shrunk_like_their_weights(loss):
    levels, _, random = generate_levels(800, 0, 6000)
    features, labels = [levels, random.normal(size=6000)], random.normal(size=6000)
    labels, counts = labels > 0 if loss == "logistic" else labels, random.choice([2, 3, 9], 6000)
    rows = np.arange(6000).repeat(counts)
    weighted = linear(features, labels, counts, loss=loss)[0]
    repeated = linear(take(features, rows), labels[rows], partitions=3, loss=loss)[0]
    assert weighted.coefficients[:-1].std() < 0.02
    np.testing.assert_allclose(output(repeated, features), output(weighted, features), atol=0.02)


def test_counts_of_discrete_cells_are_separate_events():
    rates = np.linspace(0.01, 0.1, 20)
    levels = np.char.add("level", np.arange(20).astype(str))
    counts = np.r_[rates, 1 - rates] * 10_000
    model = linear([np.tile(levels, 2)], np.arange(40) < 20, counts.round())[0]
    np.testing.assert_allclose(output(model, [levels])[:, 1], rates, atol=2e-3)


def test_one_heavy_observation_does_not_shrink_the_other_levels():
    levels, effects, random = generate_levels(400, 1)
    features, labels = [levels, random.normal(size=ROW_COUNT)], effects + random.normal(size=4000)
    weights = np.where(np.arange(ROW_COUNT) == 0, 400, 1)
    model = linear(features, labels, weights, loss="squaredError")[0]
    assert metrics.mean_squared_error(effects, output(model, features)) < 0.13


def test_class_weights_do_not_turn_noise_into_evidence():
    levels, _, random = generate_levels(200, 0)
    labels = random.random(ROW_COUNT) < 0.05
    model = linear([levels], labels, problem={"class_weight": "balanced"})[0]
    assert output(model, [levels])[:, 1].std() < 0.02
