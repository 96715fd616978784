"""Linear models against scikit-learn, and the inputs on which they are known to go wrong."""

import math
import tracemalloc

import numpy as np
import pytest
from scipy import sparse, special
from sklearn import linear_model, metrics, svm

from sparkml_ext._core.errors import DataError
from sparkml_ext._core.linear import recipe
from sparkml_ext._core.optim import losses
from sparkml_ext._core.predictor import RAW
from tests.local import linear, messy, output, predictions

SQUARED = {"loss": "squaredError"}


def correlated(rows=2000, width=8, seed=0, outputs=1):
    """Unscaled features, their standardised twins, and margins with noise."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, width)) + 2 * random.normal(size=(rows, 1))
    margins = x[:, :4] @ random.normal(size=(4, outputs)) * 0.5 + random.normal(
        size=(rows, outputs)
    )
    x = x * 10.0 ** random.uniform(-3, 3, width) + random.normal(size=width) * 100
    return x, (x - x.mean(axis=0)) / x.std(axis=0, ddof=1), margins.squeeze()


@pytest.fixture(params=["Newton", "L-BFGS"])
def method(request, monkeypatch):
    if request.param == "L-BFGS":
        monkeypatch.setattr("sparkml_ext._training.linear.objective.MAX_NEWTON_WEIGHTS", 0)


@pytest.mark.usefixtures("method")
@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize(("reg", "l1_share"), [(0, 0), (0.05, 0), (0.02, 0.5), (0.02, 1)])
def test_logistic_regression_equals_scikit_learns(classes, reg, l1_share):
    x, z, margins = correlated(outputs=classes, rows=600)
    y = margins.argmax(axis=1)
    options = {
        "C": 1 / (600 * (reg or 1e-12)),
        "tol": 1e-9,
        "max_iter": 20_000,
        "solver": "saga",
        "l1_ratio": l1_share,
    }
    if "deprecated" not in str(linear_model.LogisticRegression().penalty):
        options["penalty"] = "elasticnet"
    peer = linear_model.LogisticRegression(**options).fit(z, y)
    model, facts = linear(x, y, partitions=3, reg=reg, l1_share=l1_share, tol=1e-8)
    assert facts["converged"]
    np.testing.assert_allclose(output(model, x), peer.predict_proba(z), atol=2e-3)
    if l1_share and classes == 2:
        np.testing.assert_array_equal(model.coefficients.T == 0, peer.coef_ == 0)
        assert (model.coefficients == 0).any()


@pytest.mark.usefixtures("method")
@pytest.mark.parametrize("classes", [2, 3])
def test_hinge_reaches_the_objective_of_libsvm(classes):
    x, z, margins = correlated(outputs=classes, rows=500, seed=1)
    y, reg, best, ours = margins.argmax(axis=1), 0.01, 0, 0
    model, facts = linear(x, y, loss="hinge", reg=reg, max_iter=300)
    for at, label in enumerate([1] if classes == 2 else range(classes)):
        signs = np.where(y == label, 1, -1)
        peer = svm.SVC(kernel="linear", C=1 / (500 * reg), tol=1e-4).fit(z, signs)
        best += (
            np.maximum(1 - signs * peer.decision_function(z), 0).mean()
            + reg / 2 * (peer.coef_**2).sum()
        )
        weights = model.coefficients[:, at] * x.std(axis=0, ddof=1)
        ours += (
            np.maximum(1 - signs * output(model, x, RAW)[:, label], 0).mean()
            + reg / 2 * weights @ weights
        )
    assert ours == pytest.approx(best, rel=5e-4)
    assert facts["objectiveHistory"][-1] == pytest.approx(ours, rel=1e-5)


@pytest.mark.parametrize("scale", [1e-4, 1, 1e5])
def test_the_other_losses_equal_scikit_learns(scale):
    x, z, margins = correlated(rows=800)
    y = (margins + 50 * (np.arange(800) % 20 == 0) + 100) * scale
    huber = linear_model.HuberRegressor(alpha=0, tol=1e-9, max_iter=1000).fit(z, y / scale)
    np.testing.assert_allclose(
        predictions(linear(x, y, loss="huber")[0], x) / scale, huber.predict(z), atol=0.02
    )

    fitted = predictions(linear(x, y, loss="quantile", quantile=0.8)[0], x)
    peer = (
        linear_model.QuantileRegressor(quantile=0.8, alpha=0, solver="highs")
        .fit(z, y / scale)
        .predict(z)
    )
    ours, best = (metrics.mean_pinball_loss(y, p, alpha=0.8) for p in (fitted, peer * scale))
    assert ours == pytest.approx(best, rel=3e-4)

    counts = np.random.default_rng(0).poisson(np.exp(margins / 2))
    poisson = linear_model.PoissonRegressor(alpha=0, tol=1e-10, max_iter=1000).fit(z, counts)
    fitted = predictions(linear(x, counts * scale, loss="poisson")[0], x)
    np.testing.assert_allclose(fitted / scale, poisson.predict(z), rtol=0.01)


@pytest.mark.parametrize("kind", losses.KINDS.values())
@pytest.mark.parametrize("outputs", [1, 3])
def test_slopes_match_finite_differences(kind, outputs):
    random, loss = (
        np.random.default_rng(kind),
        losses.Loss(kind, 0.7, 1.2 if kind == losses.HUBER else 0.3),
    )
    margins, weights = random.normal(size=(40, outputs)) * 2, random.random(40)
    labels, direction = random.integers(0, max(outputs, 2), 40), random.normal(size=margins.shape)
    up, down = (
        loss.derive(margins + h * direction, labels, weights).totals[0] for h in (1e-6, -1e-6)
    )
    assert (up - down) / 2e-6 == pytest.approx(
        (loss.derive(margins, labels, weights).slopes * direction).sum()
    )


def test_margins_of_a_thousand_have_a_finite_loss():
    for margins in ([[1000.0], [-1000.0]], [[0, 1000.0, 0], [0, -1000.0, 0]]):
        found = losses.Loss(losses.LOGISTIC).derive(np.array(margins), np.array([0, 1]), np.ones(2))
        assert found.totals[0] == pytest.approx(2000, abs=1)


def test_three_points():
    model = linear(np.array([[2.0], [5], [8]]), [4.0, 1, 9], **SQUARED)[0]
    assert (model.coefficients.item(), model.intercepts.item()) == pytest.approx(
        (5 / 6, 1 / 2), abs=1e-12
    )


@pytest.mark.parametrize("loss", ["squaredError", "huber"])
def test_features_of_very_different_sizes(loss):
    random = np.random.default_rng(0)
    x = random.normal([1e6, 1e-3, 1.7e9], [1e5, 1e-4, 20], (1000, 3))
    y = (
        500
        + x[:, 0] * 1e-5
        + x[:, 1] * 1e4
        + (x[:, 2] - 1.7e9) / 10
        + random.normal(size=1000) * 0.1
    )
    assert np.std(predictions(linear(x, y, loss=loss)[0], x) - y) < 0.105


@pytest.mark.parametrize("loss", ["logistic", "hinge", "poisson", "huber"])
def test_no_step_size_or_order_changes_the_result(loss):
    x, _, margins = correlated()
    y, order = margins > 0, np.argsort(margins)
    expected = linear(x, y * 1.0, loss=loss)[1]["objectiveHistory"][-1]
    for rows, settings in [
        (order, {"partitions": 64}),
        (order, {"partitions": 2}),
        (slice(None), {"step_size": 1e30}),
    ]:
        facts = linear(x[rows], y[rows] * 1.0, loss=loss, **settings)[1]
        assert facts["converged"]
        assert facts["objectiveHistory"][-1] == pytest.approx(expected, rel=5e-4)


def test_the_epoch_of_sgd_alone_comes_close():
    x, _, margins = correlated(rows=100_000)
    history = linear(x, margins > 0, partitions=[0, 3, 40_000, 59_997])[1]["objectiveHistory"]
    assert history[1] == pytest.approx(history[-1], rel=0.01)


def test_the_intercept_is_not_penalised():
    x = correlated()[0]
    model = linear(x, np.arange(len(x)) % 10 > 0, reg=1e9)[0]
    assert abs(model.coefficients).max() < 1e-6
    assert model.intercepts.item() == pytest.approx(math.log(9), abs=1e-3)


def test_separable_classes_end_with_finite_weights():
    x = np.arange(40.0)[:, None]
    model, facts = linear(x, x[:, 0] > 19)
    assert facts["stoppedBy"] == "separation"
    assert (predictions(model, x) == (x[:, 0] > 19)).all()


@pytest.mark.parametrize("settings", [{}, SQUARED, {"loss": "poisson", "intercept": False}])
def test_a_weight_counts_as_that_many_rows(settings):
    features, signal = messy(500)
    y, counts = (signal > 0) * 1.0, np.arange(500) % 3
    features = features[:2]
    repeated = [np.repeat(values, counts, axis=0) for values in (*features, y)]
    models = (
        linear(features, y, counts, tol=1e-9, **settings),
        linear(repeated[:2], repeated[2], tol=1e-9, **settings),
    )
    np.testing.assert_allclose(*(output(model, features) for model, _ in models), atol=1e-4)


def test_balanced_classes_equal_inverse_frequency_weights():
    x, _, margins = correlated()
    y = margins > 2
    balanced = linear(x, y, reg=0.1, problem={"class_weight": "balanced"})[0]
    weighted = linear(x, y, np.where(y, 0.5 / y.mean(), 0.5 / (1 - y.mean())), reg=0.1)[0]
    np.testing.assert_allclose(balanced.coefficients, weighted.coefficients, rtol=1e-6)


def test_missing_numbers_count_as_the_mean_and_new_levels_as_missing():
    random = np.random.default_rng(0)
    x, names = random.normal(5, size=400), random.choice(list("abc"), 400).astype(object)
    y = x + 3 * (names == "b") + random.normal(size=400)
    x[::7] = np.nan
    model = linear([x, names], y, reg=0.0, **SQUARED)[0]
    design = np.c_[np.nan_to_num(x, nan=np.nanmean(x)), names == "a", names == "b"]
    np.testing.assert_allclose(
        output(model, [x, names]),
        linear_model.LinearRegression().fit(design, y).predict(design),
        atol=1e-4,
    )
    np.testing.assert_allclose(
        output(model, [np.full(2, np.nan), np.array(["new", None])]), y.mean(), atol=1e-4
    )


def test_wide_sparse_rows_are_never_dense():
    random = np.random.default_rng(0)
    columns = np.sort(random.zipf(1.2, (3000, 10)) * 7919 % 2**20, axis=1)
    x = sparse.csr_matrix((np.ones(30_000), columns.ravel(), np.arange(3001) * 10), (3000, 2**20))
    x.sum_duplicates()
    y = random.random(3000) < special.expit(x @ random.normal(size=2**20) / 2)
    tracemalloc.start()
    facts = linear(x, y, reg=0.01, standardization=False)[1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    used = x[:, np.unique(x.indices)]
    peer = linear_model.LogisticRegression(C=1 / 30, tol=1e-8).fit(used, y)
    best = metrics.log_loss(y, peer.predict_proba(used)) + 0.005 * (peer.coef_**2).sum()
    assert facts["objectiveHistory"][-1] == pytest.approx(best, rel=2e-4)
    assert peak < 2**30


def test_a_fit_that_stops_short_says_so_and_can_be_resumed():
    features, signal = messy(1000)
    short, facts = linear(features, signal > 0, reg=1e-3, max_iter=2)
    assert (facts["converged"], facts["stoppedBy"], facts["totalIterations"]) == (
        False,
        "maxIter",
        2,
    )
    resumed = linear(features, signal > 0, reg=1e-3, initial=short)[1]
    assert resumed["objectiveHistory"][0] == pytest.approx(facts["objectiveHistory"][-1], rel=1e-5)
    assert resumed["converged"]


def test_validation_rows_stop_an_overfit_and_are_not_trained_on():
    random = np.random.default_rng(0)
    x = random.normal(size=(300, 90))
    y, held_out = x[:, 0] + random.normal(size=300) > 0, np.arange(300) >= 100
    model, facts = linear(x, y, held_out=held_out)
    assert facts["stoppedBy"] == "validation"
    assert metrics.log_loss(y[held_out], output(model, x[held_out])) == pytest.approx(
        min(facts["validationHistory"]), rel=1e-4
    )
    assert model.means == pytest.approx(x[:100].mean(axis=0))


def test_unusable_input_is_refused(monkeypatch):
    with pytest.raises(DataError, match="'f0' has 1 infinite value"):
        linear(np.array([[1.0], [np.inf]]), [0, 1])
    with pytest.raises(DataError, match="beyond 1e150"):
        linear(np.array([[1.0], [1e200]]), [0, 1])
    with pytest.raises(DataError, match="has 1 negative value"):
        linear(np.eye(2), [1.0, -1], loss="poisson", problem={"counts": True})
    monkeypatch.setattr(recipe, "MAX_COEFFICIENTS", 5)
    with pytest.raises(DataError, match="the limit"):
        linear(np.eye(3), [0, 1, 2])
