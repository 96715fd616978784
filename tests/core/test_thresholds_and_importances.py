"""Recommended thresholds, raw scores, long integer labels and permutation importances."""

from dataclasses import replace
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from sklearn import metrics

from sparkml_ext._core.metrics import groups
from sparkml_ext._core.metrics.tasks import ClassificationTask, MultilabelTask
from sparkml_ext._core.predictor import RAW, chosen
from sparkml_ext._training import permutation
from sparkml_ext._training.judging import Judge
from sparkml_ext.evaluation import ClassificationEvaluator, RegressionEvaluator
from tests import local
from tests.core.test_metrics import classification, regression, reports

LONG_LABEL = 1_200_000_000_000_000_000


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("tree_count", "bucket_count"), [(1, 1000), (10, 1000), (512, 64)])
def test_applied_threshold_gives_reported_value(seed, tree_count, bucket_count, monkeypatch):
    monkeypatch.setattr(groups, "BUCKETS", bucket_count)
    random = np.random.default_rng(seed)
    true_probability = random.beta(1, 4, 2000)
    labels = random.binomial(1, true_probability)
    votes = random.random((2000, tree_count)) < true_probability[:, None]
    # The order of summation makes equal vote counts differ in the last bit.
    probabilities = np.column_stack([(v / tree_count).sum(axis=1) for v in (~votes, votes)])
    report = classification(labels, probabilities)
    for (threshold, value), compute_metric in [
        (report.bestThreshold("f1"), metrics.f1_score),
        (report.bestThreshold("recall"), metrics.recall_score),
        (report.cheapestThreshold(1, 0), lambda y, p: np.mean(p > y)),
        (report.cheapestThreshold(1, 9), lambda y, p: np.mean((p > y) + 9 * (p < y))),
    ]:
        for predicted in (
            probabilities[:, 1] > threshold,
            probabilities[:, 1] >= threshold,
            chosen({RAW: probabilities}, [1 - threshold, threshold]),
        ):
            assert compute_metric(labels, predicted) == pytest.approx(value)


def test_two_raw_scores_are_ranked_by_their_difference():
    random = np.random.default_rng(0)
    labels = random.integers(0, 2, 500)
    margins, offsets = labels + random.normal(size=500), 10 * random.normal(size=500)
    report = classification(labels, np.c_[offsets - margins, offsets + margins], eps=None)
    assert report.areaUnderROC == pytest.approx(metrics.roc_auc_score(labels, margins))
    threshold, value = report.bestThreshold()
    assert metrics.f1_score(labels, margins > threshold) == pytest.approx(value)


@pytest.mark.parametrize("convert", [int, Decimal])
def test_long_integer_labels_stay_distinct(convert):
    labels, predictions = [LONG_LABEL, LONG_LABEL + 1], [LONG_LABEL + 1, LONG_LABEL]
    columns = {"label": list(map(convert, labels)), "prediction": predictions}
    report = reports(ClassificationTask, columns, 2)[()]
    assert (report.accuracy, report.classes) == (0, labels)
    assert type(report).fromJson(report.toJson()).classes == labels
    label_sets = {name: [[value] for value in values] for name, values in columns.items()}
    assert reports(MultilabelTask, label_sets)[()].accuracy == 0
    assert ClassificationEvaluator(metricLabel=labels[1]).getMetricLabel() == labels[1]


def test_integer_label_equals_double_prediction():
    columns = {"label": pa.array([1, 2**53 + 1]), "prediction": pa.array([1.0, 2.0**53])}
    assert reports(ClassificationTask, columns)[()].accuracy == 0.5


@pytest.mark.parametrize(
    ("evaluator_class", "name", "expected"),
    [
        (ClassificationEvaluator, "auc", "areaUnderROC"),
        (ClassificationEvaluator, "neg_log_loss", "logLoss"),
        (ClassificationEvaluator, "acuracy", "accuracy"),
        (RegressionEvaluator, "mean_absolute_error", "mae"),
    ],
)
def test_unknown_metric_name_gets_one_suggestion(evaluator_class, name, expected):
    with pytest.raises(
        ValueError, match=rf"metricName cannot be '{name}'. Did you mean {expected}\?"
    ):
        evaluator_class(metricName=name)


def test_report_suggests_equivalent_of_mllib_summary_name():
    with pytest.raises(AttributeError, match=r"Did you mean rmse\?"):
        _ = regression(np.arange(3.0), np.ones(3)).rootMeanSquaredError


def compute_importances(model, features, labels, weights, metric_name):
    batch, problem = local.training_input(features, labels, model.classes is not None, weights)
    judge = Judge.of(model, weights is not None)
    intact, scrambled = permutation.scrambled_reports(
        local.partitioned(batch, 3), replace(problem, schema=model.schema), model, judge, 0
    )
    return np.array([report[metric_name] - intact[metric_name] for report in scrambled])


def test_default_metric_finds_signal_with_rare_positives():
    random = np.random.default_rng(0)
    features = random.normal(size=(10_000, 2))
    labels = random.random(10_000) < np.where(features[:, 0] > 0, 0.038, 0.002)
    model = local.linear(features, labels, loss="logistic")[0]
    metric_name = permutation.get_default_metric(model)
    signal, noise = compute_importances(model, features, labels, None, metric_name)
    assert signal > 0.005 > 10 * abs(noise)


@pytest.mark.parametrize("row_count", [10, 50_000])  # below and above the sample size
def test_weights_count_as_repeated_rows(row_count):
    feature = np.random.default_rng(0).normal(size=row_count)
    weights = np.where(abs(feature) < 0.5, 50.0, 1.0)
    model = local.linear(feature[:, None], 3 * feature, loss="squaredError")[0]
    (importance,) = compute_importances(model, feature[:, None], 3 * feature, weights, "mse")
    expected = 2 * np.cov(3 * feature, aweights=weights, ddof=0)
    assert importance == pytest.approx(expected, rel=0.06)
