"""Reports equal scikit-learn's metrics, for any partitions, weights, ties and label types."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special
from sklearn import metrics

from sparkml_ext._core.metrics.tasks import ClassificationTask
from tests.core.test_metrics import regression, reports
from tests.generated.tables import partition_counts, seeds, table_specs

# scikit-learn warns of classes that are never predicted, and then uses 0 as the reports do.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ROW_COUNTS = (5, 60, 500)


@settings(max_examples=50)
@given(
    spec=table_specs(True, row_counts=ROW_COUNTS),
    seed=seeds,
    partition_count=partition_counts,
    margin_scale=st.sampled_from([1.0, 1e-7, 30.0]),
    decimals=st.sampled_from([15, 0]),
)
def test_classification_metrics_match_scikit_learn(
    spec, seed, partition_count, margin_scale, decimals
):
    table = spec.build_table()
    classes, class_indices = np.unique(table.labels, return_inverse=True)
    indicators = np.eye(len(classes))[class_indices]
    margins = indicators + np.random.default_rng(seed).normal(size=indicators.shape)
    probabilities = special.softmax(margins.round(decimals) * margin_scale, axis=1)
    predicted = probabilities.argmax(axis=1)
    columns = {"label": table.labels, "prediction": classes[predicted], "score": probabilities}
    columns |= {} if table.weights is None else {"weight": table.weights}
    order = tuple(classes.tolist())
    report = reports(
        ClassificationTask, columns, partition_count, order=order, declared=order, eps=1e-15
    )[()]

    rows = table.row_weights > 0
    pair, options = (
        (class_indices[rows], predicted[rows]),
        {"sample_weight": table.row_weights[rows]},
    )
    indicators, probabilities = indicators[rows], probabilities[rows]
    true_probabilities = probabilities[indicators == 1].clip(1e-15, 1 - 1e-15)
    expected = {
        "accuracy": metrics.accuracy_score(*pair, **options),
        "balancedAccuracy": metrics.balanced_accuracy_score(*pair, **options),
        "f1": metrics.f1_score(*pair, average="weighted", **options),
        "macroF1": metrics.f1_score(*pair, average="macro", **options),
        "macroPrecision": metrics.precision_score(*pair, average="macro", **options),
        "microRecall": metrics.recall_score(*pair, average="micro", **options),
        "logLoss": np.average(-np.log(true_probabilities), weights=options["sample_weight"]),
    }
    if min(len(set(values)) for values in pair) > 1:
        expected["matthewsCorrelation"] = metrics.matthews_corrcoef(*pair, **options)
        expected["cohenKappa"] = metrics.cohen_kappa_score(*pair, **options)
    if indicators.any(axis=0).all() and len(classes) > 1:
        curves = [1] if len(classes) == 2 else slice(None)
        scored = indicators[:, curves], probabilities[:, curves]
        expected["areaUnderROC"] = metrics.roc_auc_score(*scored, **options)
        expected["averagePrecision"] = metrics.average_precision_score(*scored, **options)
    assert {name: report[name] for name in expected} == pytest.approx(expected, abs=1e-9)


@settings(max_examples=50)
@given(
    spec=table_specs(False, row_counts=ROW_COUNTS),
    seed=seeds,
    partition_count=partition_counts,
    error_scale=st.sampled_from([1.0, 1e-3, 1e6]),
)
def test_regression_metrics_match_scikit_learn(spec, seed, partition_count, error_scale):
    table = spec.build_table()
    noise = np.random.default_rng(seed).normal(0.3, size=table.row_count)
    predictions = table.labels + noise * error_scale * np.ptp(np.quantile(table.labels, [0.1, 0.9]))
    report = regression(table.labels, predictions, table.weights, partitions=partition_count)

    rows = table.row_weights > 0
    pair, options = (
        (table.labels[rows], predictions[rows]),
        {"sample_weight": table.row_weights[rows]},
    )
    expected = {
        "mse": metrics.mean_squared_error(*pair, **options),
        "mae": metrics.mean_absolute_error(*pair, **options),
        "maxError": metrics.max_error(*pair),
    }
    if np.ptp(pair[0]) > 0:
        expected["relativeSquaredError"] = expected["mse"] / np.cov(
            pair[0] - np.median(pair[0]), aweights=options["sample_weight"], ddof=0
        )
        assert report.r2 == pytest.approx(metrics.r2_score(*pair, **options), rel=1e-5, abs=1e-6)
    if pair[0].all():
        relative_errors = abs(pair[1] - pair[0]) / abs(pair[0])
        expected["mape"] = np.average(relative_errors, weights=options["sample_weight"])
    if spec.weights in ("none", "integer"):
        repeated = (np.repeat(values, options["sample_weight"].astype(int)) for values in pair)
        expected["medianAbsoluteError"] = metrics.median_absolute_error(*repeated)
    assert {name: report[name] for name in expected} == pytest.approx(expected, rel=1e-6, abs=0)
