"""A linear fit's objective is no worse than that of scikit-learn's or statsmodels' solution."""

from dataclasses import replace

import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from scipy import optimize, special
from sklearn import linear_model, svm

from sparkml_ext._core.predictor import PREDICTION, RAW
from tests import local
from tests.generated.design_matrix import build_design_matrix, compute_deviation
from tests.generated.fitting import fit_predictor
from tests.generated.tables import NUMERIC_COLUMNS, TableSpec, partition_counts, table_specs

# A reference solver that stops early only makes the bound looser.
pytestmark = pytest.mark.filterwarnings(
    "ignore:::sklearn", "ignore:::statsmodels", "ignore:.*line search"
)

TOLERANCE = 1e-3  # ten times the default `tol`


def build_orthogonal_basis(table, predictor):
    """Return well-conditioned columns that span the design matrix and the intercept.

    Levels that the model pooled as missing, since they occur once, are pooled here too.
    """
    features = [
        np.where([value in column.levels for value in values], values, None)
        if values.dtype == object
        else values
        for values, column in zip(table.features, predictor.schema.columns, strict=True)
    ]
    matrix = np.c_[build_design_matrix(replace(table, features=features)), np.ones(table.row_count)]
    basis, singular_values, _ = np.linalg.svd(matrix, full_matrices=False)
    return basis[:, singular_values > 1e-6 * singular_values[0]] * table.row_count**0.5


def drop_zero_weights(table):
    return table.take_rows(table.row_weights > 0)


def normalize_weights(table):
    return table.row_weights / table.row_weights.mean()


def assert_no_worse(losses, reference_losses, weights, minimum_scale=0.0):
    """The tolerance comes from all but the 5% largest losses, so an outlier cannot widen it."""
    scale = np.average(
        np.minimum(reference_losses, np.quantile(reference_losses, 0.95)), weights=weights
    )
    excess = np.average(losses - reference_losses, weights=weights)
    rounding_error = 1e-9 * np.average(reference_losses, weights=weights)
    assert excess <= TOLERANCE * max(scale, minimum_scale) + rounding_error


def fit_margins(table, partition_count, **params):
    predictor, facts = fit_predictor("linear", table, partition_count, **params)
    margins = local.output(predictor, table.features, RAW if predictor.classes else PREDICTION)
    return predictor, facts, margins


@settings(max_examples=40)
@given(spec=table_specs(False), partition_count=partition_counts)
def test_least_squares_matches_statsmodels(spec, partition_count):
    table = drop_zero_weights(spec.build_table())
    predictor, facts, predictions = fit_margins(table, partition_count, regParam=0.0)
    weights, labels = normalize_weights(table), table.labels - np.median(table.labels)
    reference = sm.WLS(labels, build_orthogonal_basis(table, predictor), weights).fit().resid
    mse, reference_mse = (
        np.average(errors**2, weights=weights) for errors in (table.labels - predictions, reference)
    )
    assert mse <= reference_mse * (1 + TOLERANCE) + 1e-8 * labels.var()
    assert facts["converged"]


@settings(max_examples=25)
@given(spec=table_specs(False, labels=["count", "mostly_zero"]), partition_count=partition_counts)
def test_poisson_matches_scikit_learn(spec, partition_count):
    table = drop_zero_weights(spec.build_table())
    predictor, _, predictions = fit_margins(table, partition_count, loss="poisson", regParam=0.0)
    weights, basis = normalize_weights(table), build_orthogonal_basis(table, predictor)
    reference = linear_model.PoissonRegressor(alpha=0, fit_intercept=False, tol=1e-8, max_iter=500)
    reference_predictions = reference.fit(basis, table.labels, weights).predict(basis)
    losses = [special.kl_div(table.labels, mean) for mean in (predictions, reference_predictions)]
    assert_no_worse(*losses, weights, minimum_scale=0.1 * table.labels.mean())


@settings(max_examples=30)
@given(spec=table_specs(True), partition_count=partition_counts)
def test_logistic_matches_scikit_learn(spec, partition_count):
    table = drop_zero_weights(spec.build_table())
    class_indices = np.unique(table.labels, return_inverse=True)[1]
    assume(class_indices.any())
    predictor, facts = fit_predictor("linear", table, partition_count, regParam=0.0)
    probabilities = local.output(predictor, table.features)[:, predictor.classes.seen]
    if facts["stoppedBy"] == "separation" and (probabilities.argmax(axis=1) == class_indices).all():
        return  # the objective has no minimum, as the summary says
    weights, basis = normalize_weights(table), build_orthogonal_basis(table, predictor)
    reference = linear_model.LogisticRegression(
        C=1e8, solver="newton-cg", fit_intercept=False, tol=1e-7
    )
    reference_probabilities = reference.fit(basis, class_indices, weights).predict_proba(basis)
    losses = [
        -np.log(np.choose(class_indices, values.T).clip(1e-300))
        for values in (probabilities, reference_probabilities)
    ]
    assert_no_worse(*losses, weights, minimum_scale=0.1)


def normalize_labels(table, predictions):
    """Return the labels and predictions on a robust scale, which the reference solvers need."""
    median = np.median(table.labels)
    scale = np.quantile(abs(table.labels - median), 0.9)
    assume(scale > 0)
    return (table.labels - median) / scale, (predictions - median) / scale


@settings(max_examples=20)
@given(
    spec=table_specs(False, row_counts=(60, 300)),
    partition_count=partition_counts,
    quantile=st.sampled_from([0.5, 0.1, 0.95]),
)
@example(
    spec=TableSpec(171, 60, (("many_levels", 0.0),), "outlier", None, "integer", False),
    partition_count=1,
    quantile=0.5,
)
@example(
    spec=TableSpec(
        68,
        200,
        (("rare_flag", 0.5), ("heavy_tail", 0.05), ("rare_levels", 0.05)),
        "outlier",
        None,
        "tiny",
        True,
    ),
    partition_count=7,
    quantile=0.5,
)
@example(
    spec=TableSpec(
        201,
        200,
        (
            ("offset", 0.05),
            ("rare_levels", 0.0),
            ("vector", 0.05),
            ("few_levels", 0.05),
            ("few_levels", 0.05),
        ),
        "outlier",
        None,
        "none",
        True,
    ),
    partition_count=2,
    quantile=0.95,
)
@example(
    spec=TableSpec(
        333,
        200,
        (
            ("constant", 0.5),
            ("outlier", 0.05),
            ("many_levels", 0.5),
            ("normal", 0.5),
            ("normal", 0.05),
        ),
        "normal",
        None,
        "heavy_tail",
        True,
    ),
    partition_count=2,
    quantile=0.5,
)
@example(
    spec=TableSpec(337, 200, (("huge", 0.0),), "outlier", None, "heavy_tail", False),
    partition_count=7,
    quantile=0.95,
)
def test_quantile_matches_scikit_learn(spec, partition_count, quantile):
    table = drop_zero_weights(spec.build_table())
    params = {"loss": "quantile", "quantile": quantile, "regParam": 0.0}
    predictor, facts, predictions = fit_margins(table, partition_count, **params)
    labels, predictions = normalize_labels(table, predictions)
    weights, basis = normalize_weights(table), build_orthogonal_basis(table, predictor)
    reference = linear_model.QuantileRegressor(quantile=quantile, alpha=0, fit_intercept=False)
    expected = reference.fit(basis, labels, weights).predict(basis)
    # A rare level's quantile may be the outlier itself. Seven equal digits are enough there.
    predictions = np.where(np.isclose(predictions, expected, 1e-7, 0), expected, predictions)
    errors = labels - predictions, labels - expected
    losses = [np.maximum(quantile * error, (quantile - 1) * error) for error in errors]
    assert_no_worse(*losses, weights, minimum_scale=0.01)
    assert facts["converged"]


def compute_huber_losses(errors, weights, epsilon):
    """Return each row's loss at the scale that minimizes their mean."""

    def compute_losses(log_scale):
        scale = np.exp(log_scale)
        return scale / 2 + scale * special.huber(epsilon, errors / scale)

    optimum = optimize.minimize_scalar(
        lambda log_scale: weights @ compute_losses(log_scale), bounds=(-25, 25), method="bounded"
    )
    return compute_losses(optimum.x)


@settings(max_examples=20)
@given(spec=table_specs(False), partition_count=partition_counts)
@example(
    spec=TableSpec(
        331,
        200,
        (("collinear", 0.0), ("outlier", 0.0), ("near_constant", 0.0)),
        "normal",
        None,
        "heavy_tail",
        True,
    ),
    partition_count=1,
)
@example(
    spec=TableSpec(
        39,
        1000,
        (("many_levels", 0.05), ("vector", 0.05), ("collinear", 0.0)),
        "outlier",
        None,
        "none",
        False,
    ),
    partition_count=1,
)
@example(
    spec=TableSpec(
        312,
        60,
        (("few_levels", 0.0), ("vector", 0.05), ("huge", 0.0)),
        "outlier",
        None,
        "with_zeros",
        True,
    ),
    partition_count=1,
)
@example(
    spec=TableSpec(443, 60, (("many_levels", 0.0),), "heavy_tail", None, "heavy_tail", False),
    partition_count=7,
)
def test_huber_matches_scikit_learn(spec, partition_count):
    table = drop_zero_weights(spec.build_table())
    params = {"loss": "huber", "regParam": 0.0}
    predictor, _, predictions = fit_margins(table, partition_count, **params)
    labels, predictions = normalize_labels(table, predictions)
    weights, basis = normalize_weights(table), build_orthogonal_basis(table, predictor)
    reference = linear_model.HuberRegressor(alpha=0, fit_intercept=False, max_iter=300)
    errors = labels - predictions, labels - reference.fit(basis, labels, weights).predict(basis)
    losses = [compute_huber_losses(error, weights, reference.epsilon) for error in errors]
    assert_no_worse(*losses, weights, minimum_scale=0.1)


@pytest.mark.parametrize("loss", ["huber", "quantile"])
@settings(max_examples=10)
@given(spec=table_specs(False), partition_count=partition_counts)
@example(
    spec=TableSpec(
        2343,
        60,
        (("near_constant", 0.05), ("many_levels", 0.5), ("vector", 0.5)),
        "huge",
        None,
        "heavy_tail",
        True,
    ),
    partition_count=7,
)
def test_robust_fit_converges_with_default_shrinkage(loss, spec, partition_count):
    assert fit_predictor("linear", spec.build_table(), partition_count, loss=loss)[1]["converged"]


def penalized_specs(is_classification, **restrictions):
    """Complete numeric columns, for which the documented penalty has only one reading."""
    columns = [kind for kind in NUMERIC_COLUMNS if kind != "near_constant"]
    return table_specs(is_classification, columns=columns, null_fractions=[0.0], **restrictions)


def standardize_coefficients(predictor, table):
    columns = np.column_stack(table.features).T
    deviations = [compute_deviation(column, table.row_weights) for column in columns]
    return predictor.coefficients[:, 0] * deviations


@settings(max_examples=25)
@given(
    spec=penalized_specs(False, labels=["normal", "heavy_tail", "count"]),
    strength=st.sampled_from([0.001, 0.1]),
    l1_ratio=st.sampled_from([0.1, 0.5, 1.0]),
)
def test_elastic_net_matches_scikit_learn(spec, strength, l1_ratio):
    table = drop_zero_weights(spec.build_table())
    predictor, _, predictions = fit_margins(table, 2, regParam=strength, elasticNetParam=l1_ratio)
    weights, matrix = normalize_weights(table), build_design_matrix(table)
    l1, l2 = (
        strength * l1_ratio,
        strength * (1 - l1_ratio) / compute_deviation(table.labels, weights),
    )
    reference = linear_model.ElasticNet(alpha=l1 + l2, l1_ratio=l1 / (l1 + l2), tol=1e-8)
    reference.fit(matrix, table.labels, weights)

    def compute_objective(predictions, coefficients):
        loss = np.average((predictions - table.labels) ** 2, weights=weights) / 2
        return loss + l1 * abs(coefficients).sum() + l2 / 2 * coefficients @ coefficients

    expected = compute_objective(reference.predict(matrix), reference.coef_)
    actual = compute_objective(predictions, standardize_coefficients(predictor, table))
    assert actual <= expected * (1 + TOLERANCE)


@pytest.mark.parametrize("loss", ["logistic", "hinge"])
@settings(max_examples=15)
@given(
    spec=penalized_specs(True, labels=["binary", "rare_positive"], row_counts=(60, 300)),
    strength=st.sampled_from([0.003, 0.1]),
)
def test_penalized_classifier_matches_scikit_learn(loss, spec, strength):
    table = drop_zero_weights(spec.build_table())
    signs = 2 * np.unique(table.labels, return_inverse=True)[1] - 1
    assume(signs.max() > 0)
    predictor, _, margins = fit_margins(table, 2, loss=loss, regParam=strength)
    weights, matrix = normalize_weights(table), build_design_matrix(table)
    inverse_strength = 1 / (strength * table.row_count)
    if loss == "hinge":
        reference = svm.SVC(kernel="linear", C=inverse_strength, tol=1e-5)
    else:
        reference = linear_model.LogisticRegression(C=inverse_strength, tol=1e-8)
    reference.fit(matrix, signs, weights)

    def compute_objective(margins, coefficients):
        margins = signs * margins
        losses = np.maximum(1 - margins, 0) if loss == "hinge" else np.logaddexp(0, -margins)
        return np.average(losses, weights=weights) + strength / 2 * coefficients @ coefficients

    expected = compute_objective(reference.decision_function(matrix), reference.coef_[0])
    coefficients = standardize_coefficients(predictor, table)
    actual = compute_objective(margins[:, predictor.classes.seen[1]], coefficients)
    assert actual <= expected * (1 + TOLERANCE)
