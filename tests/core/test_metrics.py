"""Reports against scikit-learn, however the rows are partitioned."""

import json
import math
from functools import partial, reduce

import numpy as np
import pyarrow as pa
import pytest
from scipy import special, stats
from sklearn import calibration, metrics

from sparkml_ext._core.errors import DataError
from sparkml_ext._core.metrics import groups
from sparkml_ext._core.metrics.sketch import Sketch
from sparkml_ext._core.metrics.tasks import ClassificationTask, MultilabelTask, RegressionTask
from sparkml_ext._reports.classification import ClassificationReport
from sparkml_ext._reports.multilabel import MultilabelReport
from sparkml_ext._reports.regression import RegressionReport
from sparkml_ext._reports.report import Options, Report
from tests.local import as_batch, partitioned, vector_arrays

REPORTS = {
    ClassificationTask: ClassificationReport,
    RegressionTask: RegressionReport,
    MultilabelTask: MultilabelReport,
}


def reports(kind, columns, partitions=1, options=None, skip=False, **task):
    fields = {}
    for key, values in columns.items():
        is_matrix = isinstance(values, np.ndarray) and values.ndim == 2
        fields |= vector_arrays(key, values) if is_matrix else {key: pa.array(values)}
    task = kind({key: key for key in columns if key != "group"}, **task)
    state = partitioned(as_batch(fields), partitions).aggregate(partial(groups.Groups, task))
    return {k: REPORTS[kind](t, options, state.skipped[k]) for k, t in state.conclude(skip).items()}


def classification(truth, scores, weights=None, eps=1e-15, **options):
    columns = {"label": truth * 1.0, "prediction": scores.argmax(axis=1) * 1.0, "score": scores}
    columns |= {} if weights is None else {"weight": weights}
    return reports(ClassificationTask, columns, eps=eps, **options)[()]


def regression(truth, predicted, weights=None, **options):
    columns = {"label": truth, "prediction": predicted} | (
        {} if weights is None else {"weight": weights}
    )
    return reports(RegressionTask, columns, **options)[()]


def scored_rows(rows, classes, seed, decimals=9):
    random = np.random.default_rng(seed)
    truth = random.integers(0, classes, rows)
    margins = (random.normal(size=(rows, classes)) + np.eye(classes)[truth]).round(decimals)
    return truth, special.softmax(margins, axis=1), random.random(rows) + 0.1


def assert_metrics(report, expected):
    assert {name: report[name] for name in expected} == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("partitions", [1, 7])
def test_classification_equals_scikit_learn(classes, partitions):
    y, p, w = scored_rows(600, classes, partitions, decimals=1)
    report = classification(
        y, p, w, partitions=partitions, options=Options(metricLabel=1.0, beta=2.0)
    )
    said, by, hot = p.argmax(axis=1), {"sample_weight": w}, np.eye(classes)[y]
    sides = [1] if classes == 2 else range(classes)
    expected = {
        "accuracy": metrics.accuracy_score(y, said, **by),
        "balancedAccuracy": metrics.balanced_accuracy_score(y, said, **by),
        "f1": metrics.f1_score(y, said, average="weighted", **by),
        "matthewsCorrelation": metrics.matthews_corrcoef(y, said, **by),
        "matthewsCorrelationByLabel": metrics.matthews_corrcoef(y == 1, said == 1, **by),
        "cohenKappa": metrics.cohen_kappa_score(y, said, **by),
        "hammingLoss": metrics.hamming_loss(y, said, **by),
        "logLoss": metrics.log_loss(y, p, **by),
        "brierScore": sum(metrics.brier_score_loss(y == c, p[:, c], **by) for c in sides),
        "areaUnderROC": metrics.roc_auc_score(hot[:, sides], p[:, sides], **by),
        "weightedAreaUnderROC": metrics.roc_auc_score(
            hot[:, sides], p[:, sides], average="weighted", **by
        ),
        "averagePrecision": metrics.average_precision_score(hot[:, sides], p[:, sides], **by),
        "topKAccuracy": 1 if classes == 2 else metrics.top_k_accuracy_score(y, p, **by),
        "areaUnderROCErrorBound": 0,
    }
    for mean in ("macro", "micro", "weighted", None):
        rates = metrics.precision_recall_fscore_support(y, said, beta=2, average=mean, **by)
        for name, value in zip(("Precision", "Recall", "FMeasure"), rates, strict=False):
            expected |= (
                {mean + name: value} if mean else {f"{name[0].lower()}{name[1:]}ByLabel": value[1]}
            )
    assert_metrics(report, expected)
    np.testing.assert_allclose(report.confusionMatrix, metrics.confusion_matrix(y, said, **by))
    counts = report.byClass[["trueNegatives", "falsePositives", "falseNegatives", "truePositives"]]
    np.testing.assert_allclose(
        counts, metrics.multilabel_confusion_matrix(y, said, **by).reshape(-1, 4)
    )
    by_class = report.byClass
    np.testing.assert_allclose(by_class.gMeasure, np.sqrt(by_class.precision * by_class.recall))
    np.testing.assert_allclose(by_class.falseNegativeRate, 1 - by_class.recall)


def test_curves_and_thresholds():
    y, p, _ = scored_rows(500, 2, 0)
    report, score = classification(y, p, partitions=3), p[:, 1]
    false, true, thresholds = metrics.roc_curve(y, score, drop_intermediate=False)
    np.testing.assert_array_equal(report.rocCurve().threshold[1:], thresholds[1:])
    np.testing.assert_allclose(report.rocCurve().iloc[:, 1:], np.c_[false, true])
    precision, recall, _ = metrics.precision_recall_curve(y, score)
    np.testing.assert_allclose(report.prCurve().iloc[1:, 1:], np.c_[recall, precision][-2::-1])
    observed, expected = calibration.calibration_curve(y, score, n_bins=10)
    bins = report.calibrationCurve()
    np.testing.assert_allclose(
        bins[["meanProbability", "observedShare"]], np.c_[expected, observed]
    )
    top = np.argsort(-score)[:50]
    others = {
        "kolmogorovSmirnov": stats.ks_2samp(score[y == 1], score[y == 0]).statistic,
        "lift": y[top].mean() / y.mean(),
        "calibrationError": np.average(abs(observed - expected), weights=bins.weight),
    }
    assert_metrics(report, others)
    f1 = [(2 * (y & (score >= t)).sum() / (y.sum() + (score >= t).sum()), t) for t in score]
    assert report.bestThreshold().value == pytest.approx(max(f1)[0])
    np.testing.assert_array_equal(score > report.bestThreshold().threshold, score >= max(f1)[1])
    costs = [((score >= t) @ (1 - y) + 5 * ((score < t) @ y)) / 500 for t in score]
    assert report.cheapestThreshold(1, 5).value == pytest.approx(min(costs))


def test_a_predicted_class_that_is_never_true():
    report = reports(
        ClassificationTask, {"label": [0.0, 0, 1, 1], "prediction": [0.0, 2, 1, 1]}, 50
    )[()]
    assert report.confusionMatrix.tolist() == [[1, 0, 1], [0, 2, 0], [0, 0, 0]]
    assert report.macroF1 == pytest.approx(5 / 9)
    assert "areaUnderROC" not in report.toDict()
    with pytest.raises(AttributeError, match="needs probabilities"):
        _ = report.logLoss


SHAPES = {
    "tied": lambda s: s.round(1),
    "near 0": lambda s: s * 1e-6,
    "near 1": lambda s: 1 - (1 - s) * 1e-6,
    "margins": lambda s: special.logit(s) * 1000,
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("rows", "tolerance"), [(2000, 1e-12), (1_000_000, 1e-5)])
def test_auc_of_awkward_scores(shape, rows, tolerance):
    y, p, _ = scored_rows(rows, 2, 0)
    y, score = y * (np.arange(rows) % 50 < (50 if shape == "tied" else 1)), SHAPES[shape](p[:, 1])
    columns = {"label": y * 1.0, "score": score}
    report = reports(ClassificationTask, columns, 3, positive=1.0)[()]
    error = abs(report.areaUnderROC - metrics.roc_auc_score(y, score))
    assert error <= min(tolerance, report.areaUnderROCErrorBound + 1e-12)
    if rows < 10_000:
        assert report.areaUnderROCErrorBound == 0


def test_bounds_hold_with_a_tiny_budget(monkeypatch):
    monkeypatch.setattr(groups, "BUCKETS", 64)
    y, p, w = scored_rows(5000, 2, 1)
    report, exact = classification(y, p, w, partitions=4), {"sample_weight": w}
    assert (
        0
        < abs(report.areaUnderROC - metrics.roc_auc_score(y, p[:, 1], **exact))
        < report.areaUnderROCErrorBound
    )
    assert (
        abs(report.averagePrecision - metrics.average_precision_score(y, p[:, 1], **exact))
        < report.areaUnderPRErrorBound
    )
    errors = regression(w, p[:, 0], partitions=4)
    assert (
        0
        < abs(errors.medianAbsoluteError - np.median(abs(w - p[:, 0])))
        <= errors.quantileErrorBound
    )


def test_a_sketch_keeps_every_float_and_its_order():
    random = np.random.default_rng(0)
    edges = [-np.inf, -1e308, -1, -1e-200, 0, 5e-324, 0.5, 1, 1e308, np.inf]
    near = [np.nextafter(value, side) for value in (0.5, 1, -1) for side in (-9, 9)]
    values = np.unique([*edges, *near, *random.random(500), *random.normal(size=500) ** 9])
    sketch = Sketch.of(random.permutation(values), np.ones((1, len(values))), 10_000)
    np.testing.assert_array_equal(sketch.edges(), [values, values])


def test_one_class_leaves_only_the_curves_undefined():
    report = classification(np.ones(4), np.array([[0.2, 0.8]] * 3 + [[0.6, 0.4]]))
    assert math.isnan(report.areaUnderROC)
    assert "only one side" in report.undefined["areaUnderROC"]
    assert report.accuracy == 0.75
    assert "undefined" in str(report)


def test_mllibs_empty_place_does_not_make_a_third_class():
    y, p, _ = scored_rows(200, 2, 0)
    report = classification(y + 1, np.c_[np.full(200, 1e-12), p])
    assert (report.classes, report.positiveLabel) == ([1, 2], 2)
    assert_metrics(
        report,
        {
            "averagePrecision": metrics.average_precision_score(y, p[:, 1]),
            "logLoss": metrics.log_loss(y, p),
        },
    )


def test_the_order_of_scores_is_never_guessed():
    y, p, _ = scored_rows(20, 2, 0)
    with pytest.raises(DataError, match=r"holds 2.0.*classes=\["):
        classification(y + 1, p)


@pytest.mark.parametrize("partitions", [1, 9])
@pytest.mark.parametrize("outputs", [1, 3])
def test_regression_equals_scikit_learn(partitions, outputs):
    random = np.random.default_rng(partitions)
    y = random.normal(5, size=(400, outputs))
    p, w = y + random.normal(0.2, size=y.shape), random.random(400)
    by = {"sample_weight": w}
    expected = {
        "mse": metrics.mean_squared_error(y, p, **by),
        "rmse": np.sqrt(metrics.mean_squared_error(y, p, multioutput="raw_values", **by)).mean(),
        "mae": metrics.mean_absolute_error(y, p, **by),
        "r2": metrics.r2_score(y, p, **by),
        "relativeSquaredError": 1 - metrics.r2_score(y, p, **by),
        "mape": metrics.mean_absolute_percentage_error(y, p, **by),
        "maxError": abs(p - y).max(axis=0).mean(),
        "bias": np.average(p - y, axis=0, weights=w).mean(),
    }
    assert_metrics(regression(y, p, w, partitions=partitions), expected)
    report = regression(y, p, partitions=partitions)
    assert report.medianAbsoluteError == pytest.approx(metrics.median_absolute_error(y, p))
    assert report.outputs[0].errorQuantile(0.123) == np.quantile(
        (p - y)[:, 0], 0.123, method="inverted_cdf"
    )
    assert report.byOutput.pearsonCorrelation.iloc[-1] == pytest.approx(
        stats.pearsonr(y[:, -1], p[:, -1])[0]
    )


def test_a_large_offset_changes_nothing():
    random = np.random.default_rng(0)
    y, p = (np.round(values * 1024) / 1024 for values in random.normal(size=(2, 1000)))
    plain, far = (regression(y + offset, p + offset, partitions=7) for offset in (0, 1e12))
    assert_metrics(far, {name: plain[name] for name in ("r2", "var", "pearsonCorrelation", "rmse")})


def test_undefined_regression_metrics_say_why():
    report = regression(np.zeros(3), np.arange(3.0))
    assert report.undefined["r2"] == "the label is constant"
    assert report.undefined["mape"] == "some labels are 0"
    assert regression(np.full(999, 0.1), np.arange(999.0), partitions=7).undefined["r2"]


def test_multilabel_equals_scikit_learn():
    random = np.random.default_rng(0)
    y, p, w = random.random((300, 6)) < 0.3, random.random((300, 6)) < 0.3, random.random(300)
    sets = [
        pa.array([[*np.flatnonzero(row) * 1.0] * 2 for row in hot], pa.list_(pa.float64()))
        for hot in (y, p)
    ]
    report = reports(MultilabelTask, {"label": sets[0], "prediction": sets[1], "weight": w}, 5)[()]
    by = {"sample_weight": w, "zero_division": 0}
    expected = {
        "subsetAccuracy": metrics.accuracy_score(y, p, sample_weight=w),
        "hammingLoss": metrics.hamming_loss(y, p, sample_weight=w),
        "accuracy": metrics.jaccard_score(y, p, average="samples", **by),
    }
    for mean, names in {
        "samples": ("precision", "recall", "f1Measure"),
        "micro": ("microPrecision", "microRecall", "microF1Measure"),
        "macro": ("macroPrecision", "macroRecall", "macroF1Measure"),
    }.items():
        expected |= zip(
            names, metrics.precision_recall_fscore_support(y, p, average=mean, **by), strict=False
        )
    assert_metrics(report, expected)
    np.testing.assert_allclose(report.byLabel.f1, metrics.f1_score(y, p, average=None, **by))


@pytest.mark.parametrize("buckets", [300_000, 200])
@pytest.mark.parametrize("seed", range(5))
def test_groups_equal_separate_evaluations_for_any_partitions(seed, buckets, monkeypatch):
    monkeypatch.setattr(groups, "BUCKETS", buckets)
    y, p, w = scored_rows(900, 2, seed)
    group = np.sort(np.random.default_rng(seed).integers(0, 3, 900))
    columns = {
        "label": y * 1.0,
        "prediction": p.argmax(1) * 1.0,
        "score": p,
        "weight": w,
        "group": group,
    }
    found = reports(ClassificationTask, columns, seed * 4 + 1, eps=1e-15)
    monkeypatch.setattr(groups, "BUCKETS", buckets // 3)
    for (key,), report in found.items():
        assert_metrics(
            report, classification(y[group == key], p[group == key], w[group == key]).toDict()
        )
    assert list(found) == [(0,), (1,), (2,)]


@pytest.mark.parametrize("seed", range(5))
def test_reports_merge_in_any_order_and_through_json(seed):
    y, p, w = scored_rows(60, 3, seed)
    pieces = np.array_split(np.random.default_rng(seed).permutation(60), 20)
    for make in (
        lambda at: classification(y[at], p[at], w[at]),
        lambda at: regression(w[at], p[at, 0]),
    ):
        parts = [Report.fromJson(make(piece).toJson()) for piece in pieces]
        before = parts[0].toJson()
        expected = make(np.arange(60)).toDict()
        for merged in (reduce(Report.merge, parts), reduce(lambda a, b: b.merge(a), parts)):
            assert merged.toDict() == pytest.approx(expected, nan_ok=True)
        assert parts[0].toJson() == before
        json.loads(before, parse_constant=pytest.fail)


def test_a_class_that_an_earlier_model_lacked_had_probability_zero():
    y, p, _ = scored_rows(200, 4, 0)
    p[:100, 3] = 0
    early = classification(y[:100], p[:100, :3], order=(0.0, 1.0, 2.0), admits_unknown=True)
    merged, whole = early.merge(classification(y[100:], p[100:])), classification(y, p)
    assert_metrics(
        merged, {name: whole[name] for name in ("areaUnderROC", "logLoss", "brierScore")}
    )


def test_invalid_rows_are_counted():
    columns = {"label": [1.0, None, 2.0, 3.0], "prediction": [1.0, 1.0, math.nan, 5.0]}
    with pytest.raises(DataError, match=r"label has 1 null value\. prediction has 1 NaN"):
        reports(RegressionTask, columns, 2)
    report = reports(RegressionTask, columns, 2, skip=True)[()]
    assert (report.numInstances, report.skippedRows, report.mae) == (2, 2, 1)


def test_a_thousand_classes_stay_readable():
    report = classification(*scored_rows(3000, 1000, 0)[:2])
    lines = str(report).splitlines()
    assert len(lines) < 80
    assert max(map(len, lines)) <= 100
    assert report.plot()._repr_png_().startswith(b"\x89PNG")


@pytest.mark.filterwarnings("ignore:Glyph")
def test_class_names_stay_text():
    names = ["<script>alert(1)</script>", r"$\bad{$", "\x1b[2J"]
    report = reports(ClassificationTask, {"label": names, "prediction": names})[()]
    assert "<script>" not in report._repr_html_()
    assert "\x1b" not in str(report)
    assert report.plot()._repr_png_()


def test_the_lift_curve_and_top_accuracy():
    scores = np.array([0.9, 0.8, 0.3, 0.1])
    report = classification(np.array([1, 0, 1, 0]), np.column_stack([1 - scores, scores]))
    np.testing.assert_allclose(report.liftCurve().lift, [2, 1, 4 / 3, 1])
    y, p, _ = scored_rows(300, 5, 0)
    assert classification(y, p).topAccuracy(3) == pytest.approx(
        metrics.top_k_accuracy_score(y, p, k=3)
    )
