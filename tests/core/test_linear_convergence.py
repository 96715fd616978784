"""A linear fit that reports convergence is at the optimum, whatever its conditioning."""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse, special
from sklearn import linear_model

from tests.core import linear_problems
from tests.local import linear, output

OBJECTIVE_MODULE = "sparkml_ext._training.linear.objective"


def fit_problem(problem, **settings):
    loss = problem.loss.replace("softmax", "logistic")
    inputs = (problem.features, problem.labels, problem.weights)
    return linear(*inputs, loss=loss, quantile=linear_problems.QUANTILE, partitions=2, **settings)


def generate_binary_rows(row_count):
    random = np.random.default_rng(0)
    features = random.normal(size=(row_count, 2))
    return features, random.random(row_count) < special.expit(features @ [2, 1])


@pytest.mark.parametrize("hazard", linear_problems.HAZARDS)
@pytest.mark.parametrize("loss", linear_problems.LOSSES)
def test_newton_and_lbfgs_reach_the_objective_of_another_solver(loss, hazard, monkeypatch):
    problem = linear_problems.generate_problem(loss, hazard, seed=1)
    peer_margins = linear_problems.compute_peer_margins(problem)
    for max_newton_weights in (1024, 0):
        monkeypatch.setattr(f"{OBJECTIVE_MODULE}.MAX_NEWTON_WEIGHTS", max_newton_weights)
        model, facts = fit_problem(problem)
        assert facts["converged"]
        assert linear_problems.compute_relative_gap(problem, model, peer_margins) < 4e-4


@pytest.mark.parametrize("l1_share", [0, 1])
@pytest.mark.parametrize("hazard", ["outlier", "timestamps"])
@pytest.mark.parametrize("loss", ["logistic", "squaredError"])
def test_weak_penalty_keeps_the_optimum(loss, hazard, l1_share):
    problem = linear_problems.generate_problem(loss, hazard, seed=1)
    model, facts = fit_problem(problem, reg=1e-7, l1_share=l1_share, standardization=False)
    peer_margins = linear_problems.compute_peer_margins(problem)
    assert facts["converged"]
    assert linear_problems.compute_relative_gap(problem, model, peer_margins) < 4e-4


@pytest.mark.parametrize("outlier", [99_999, 1e12])
@pytest.mark.parametrize("row_count", [5000, 40_000], ids=["exact Hessian", "sampled Hessian"])
@pytest.mark.parametrize("loss", ["logistic", "hinge"])
def test_feature_outlier_that_agrees_with_its_label_changes_nothing(loss, row_count, outlier):
    features, labels = generate_binary_rows(row_count)
    expected = linear(features, labels, loss=loss)[0].coefficients
    features[np.flatnonzero(labels)[7], 0] = outlier
    model, facts = linear(features, labels, loss=loss)
    assert facts["converged"]
    np.testing.assert_allclose(model.coefficients, expected, rtol=0.03)


@pytest.mark.parametrize("outlier", [None, 99_999])
def test_correlated_columns_need_a_third_pass_only_with_an_outlier(outlier):
    random = np.random.default_rng(0)
    features = random.normal(size=(200_000, 1)) + 0.01 * random.normal(size=(200_000, 8))
    labels = random.random(200_000) < special.expit(features[:, 0])
    if outlier:
        features[np.argmax(labels), 0] = outlier
    facts = linear(features, labels, partitions=8, tol=1e-3)[1]
    optimum = linear(features, labels, tol=1e-10)[1]["objectiveHistory"][-1]
    assert facts["converged"]
    assert facts["objectiveHistory"][-1] == pytest.approx(optimum, rel=1.3e-3)
    assert (facts["passes"] > 2) == bool(outlier)


def test_outlier_and_timestamps_beside_thousands_of_levels():
    features, labels = generate_binary_rows(8000)
    random = np.random.default_rng(1)
    levels = np.char.add("level", random.integers(0, 1500, 8000).astype(str))
    starts = 1.7e9 + random.uniform(0, 3e7, 8000)
    features[np.argmax(labels), 0] = 99_999
    model, facts = linear([features[:, 0], starts + features[:, 1], starts, levels], labels)
    assert facts["converged"]
    assert model.coefficients[:3, 0] == pytest.approx([2, 1, -1], abs=0.1)


@pytest.mark.parametrize("hazard", ["sparse outlier", "outlier row", "timestamps"])
@pytest.mark.parametrize("loss", ["logistic", "hinge", "huber", "quantile", "squaredError"])
def test_lbfgs_verifies_more_columns_than_one_subspace_holds(loss, hazard, monkeypatch):
    random = np.random.default_rng(0)
    features = random.normal(size=(5000, 60))
    if hazard == "sparse outlier":
        features[:, -1] *= random.random(5000) < 0.03
    labels = features[:, -2:] @ [1, 2] + random.logistic(size=5000)
    if hazard == "timestamps":
        features[:, 3] = 1.7e9 + 1e7 * features[:, 3]
        features[:, -1] += features[:, 3]
    else:
        features[np.argmax(labels), -1 if hazard == "sparse outlier" else slice(None)] = 99_999
    features[7, 0] = np.nan  # which rules out the direct solution of least squares
    labels = labels > 0 if loss in ("logistic", "hinge") else labels
    expected = linear(features, labels, loss=loss)[1]["objectiveHistory"][-1]
    monkeypatch.setattr(f"{OBJECTIVE_MODULE}.MAX_NEWTON_WEIGHTS", 0)
    monkeypatch.setattr("sparkml_ext._training.linear.verification._MAX_SUBSPACE_WEIGHTS", 16)
    facts = linear(features, labels, loss=loss, max_iter=400)[1]
    assert facts["converged"]
    assert facts["objectiveHistory"][-1] < expected * (1 + 4e-4)


def test_outlier_in_a_sparse_column_among_many_denser_ones():
    random = np.random.default_rng(0)
    noise = sparse.random(20_000, 1100, 0.02, random_state=random, data_rvs=np.ones)
    values = np.where(np.arange(20_000) < 19, 1.0, 0.0)
    labels = np.where(values > 0, np.arange(20_000) < 17, random.random(20_000) < 0.5)
    values[0] = 1e6
    model, facts = linear([noise.tocsr(), values], labels)
    assert facts["converged"]
    assert model.coefficients[-1, 0] > 1


def test_poisson_rate_of_a_rare_level_is_its_mean():
    random = np.random.default_rng(0)
    levels = np.where(np.arange(50_000) < 5, "rare", random.choice(["a", "b"], 50_000))
    counts = random.poisson(np.where(levels == "rare", 9, 3))
    model, facts = linear([levels], counts, loss="poisson", reg=0.0)
    assert facts["converged"]
    assert output(model, [levels[:1]]).item() == pytest.approx(counts[:5].mean(), rel=5e-3)


@pytest.mark.parametrize("max_newton_weights", [1024, 0])
@pytest.mark.parametrize("loss", ["logistic", "poisson"])
def test_level_with_only_zero_labels_has_no_optimum(loss, max_newton_weights, monkeypatch):
    monkeypatch.setattr(f"{OBJECTIVE_MODULE}.MAX_NEWTON_WEIGHTS", max_newton_weights)
    features, labels = generate_binary_rows(2000)
    flags = 1.0 * (np.arange(2000) < 20)
    labels = labels * (1 - flags)
    model, facts = linear([features, flags], labels, loss=loss)
    assert (facts["converged"], facts["stoppedBy"]) == (False, "separation")
    assert -30 < model.coefficients[2, 0] < -3
    assert linear([features, flags], labels, loss=loss, reg=1e-4)[1]["converged"]


def test_sparse_rows_with_a_separating_column_have_no_optimum():
    random = np.random.default_rng(0)
    columns = random.integers(0, 1200, 6000)
    features = sparse.csr_matrix((np.ones(6000), columns, np.arange(6001)))
    assert linear(features, random.random(6000) < 0.5)[1]["stoppedBy"] == "separation"


def test_exactly_collinear_columns_converge():
    features, labels = generate_binary_rows(2000)
    expected = linear_model.LogisticRegression(C=1e9).fit(features, labels).predict_proba(features)
    redundant = np.c_[features, features[:, 0], features.sum(axis=1) + 1e7]
    model, facts = linear(redundant, labels)
    assert facts["converged"]
    np.testing.assert_allclose(output(model, redundant), expected, atol=2e-3)
    assert abs(model.coefficients).max() < 10


@pytest.mark.parametrize("loss", ["squaredError", "huber", "quantile"])
@pytest.mark.parametrize("slope", [0, 3])
def test_noise_free_labels_converge(loss, slope):
    features = generate_binary_rows(500)[0]
    features[::50, 1] = np.nan  # which rules out the direct solution of least squares
    model, facts = linear(features, slope * features[:, 0] + 10, loss=loss)
    assert facts["converged"]
    assert model.coefficients[:, 0] == pytest.approx([slope, 0], abs=1e-5)


@pytest.mark.parametrize("loss", ["huber", "quantile"])
def test_mostly_zero_labels_converge(loss):
    features, labels = generate_binary_rows(1000)
    model, facts = linear(features, labels * (np.arange(1000) % 4 == 0) * 5.0, loss=loss)
    assert facts["converged"]
    assert abs(output(model, features)).max() < 0.01


def test_huber_converges_with_a_label_outlier_and_small_levels():
    random = np.random.default_rng(0)
    values, levels = random.normal(size=600), random.integers(0, 150, 600).astype(str)
    labels = np.where(np.arange(600) == 0, 1e9, 3 * values + random.normal(size=600))
    model, facts = linear([values, np.char.add("level", levels)], labels, loss="huber")
    assert facts["converged"]
    assert model.coefficients[0, 0] == pytest.approx(3, abs=0.15)


@pytest.mark.parametrize("loss", ["huber", "quantile"])
def test_fit_that_interpolates_most_rows_converges(loss):
    random = np.random.default_rng(0)
    features, labels = random.normal(size=(60, 46)), random.normal(size=60)
    model, facts = linear(features, labels, loss=loss)
    peer = linear_model.QuantileRegressor(alpha=0).fit(features, labels)  # Huber's scale is 0
    expected = abs(labels - peer.predict(features)).mean()
    assert facts["converged"]
    assert abs(labels - output(model, features)).mean() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_huber_scale_does_not_oscillate_with_heavy_weights(seed):
    problem = linear_problems.generate_problem("huber", "weights", seed, row_count=200)
    history = fit_problem(problem)[1]["objectiveHistory"]
    assert (np.diff(history) <= 1e-9).all()


@pytest.mark.parametrize("loss", ["squaredError", "huber", "quantile", "poisson"])
def test_tiny_labels_and_weights_only_change_the_scale(loss):
    problem = linear_problems.generate_problem("poisson", "none", seed=0)
    features = [problem.features, np.array(list("abcd") * 100)]
    tolerance = 0.05 if loss == "quantile" else 5e-3  # its objective is nearly flat on counts
    expected = output(linear(features, problem.labels, loss=loss)[0], features)
    model = linear(features, problem.labels * 1e-200, loss=loss)[0]
    np.testing.assert_allclose(output(model, features) * 1e200, expected, atol=tolerance)
    model = linear(features, problem.labels, np.full(400, 1e-200), loss=loss)[0]
    np.testing.assert_allclose(output(model, features), expected, atol=tolerance)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_memory_does_not_grow_with_rows_times_classes(is_sparse):
    row_count, class_count = 12_000, 1000
    rows = np.arange(row_count)
    features = [np.char.add("level", (rows % 40).astype(str)) if is_sparse else np.sin(rows)]
    tracemalloc.start()
    linear(features, rows % class_count, max_iter=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * row_count * class_count
