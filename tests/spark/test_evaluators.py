"""Evaluators on Spark, beside MLlib's own."""

import math

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import evaluation as mllib
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F
from sklearn import metrics

from sparkml_ext import evaluation
from sparkml_ext.classification import RandomForestClassifier
from sparkml_ext.evaluation import ClassificationEvaluator, RegressionEvaluator
from tests.core.test_metrics import scored_rows
from tests.spark.helpers import people, values_of

MLLIB_METRICS = {
    "MulticlassClassificationEvaluator": "f1 accuracy weightedPrecision weightedRecall "
    "weightedTruePositiveRate weightedFalsePositiveRate weightedFMeasure truePositiveRateByLabel "
    "falsePositiveRateByLabel precisionByLabel recallByLabel fMeasureByLabel logLoss hammingLoss",
    "BinaryClassificationEvaluator": "areaUnderROC areaUnderPR",
    "RegressionEvaluator": "rmse mse r2 mae var",
    "MultilabelClassificationEvaluator": "subsetAccuracy accuracy hammingLoss precision recall "
    "f1Measure precisionByLabel recallByLabel f1MeasureByLabel microPrecision microRecall "
    "microF1Measure",
}


def scored(spark, classes):
    y, p, w = scored_rows(150, classes, 0, decimals=1)
    p = p.round(12)  # so that the probabilities and their logarithms have the same ties
    rows = [
        (float(a), float(b.argmax()), Vectors.dense(b), Vectors.dense(np.log(b)), float(c))
        for a, b, c in zip(y, p, w, strict=True)
    ]
    return spark.createDataFrame(rows, ["label", "prediction", "probability", "rawPrediction", "w"])


@pytest.mark.classic
@pytest.mark.parametrize(
    ("name", "classes", "params"),
    [
        ("MulticlassClassificationEvaluator", 4, {"weightCol": "w", "beta": 2.0, "eps": 0.1}),
        ("BinaryClassificationEvaluator", 2, {"weightCol": "w"}),
        ("BinaryClassificationEvaluator", 2, {"rawPredictionCol": "w", "numBins": 0}),
        ("RegressionEvaluator", 4, {}),  # with weights, MLlib's r2 is not scikit-learn's
        ("RegressionEvaluator", 4, {"throughOrigin": True, "weightCol": "w"}),
        ("MultilabelClassificationEvaluator", 5, {"metricLabel": 1.0}),
    ],
)
def test_every_metric_of_mllib(spark, name, classes, params):
    frame = scored(spark, classes)
    if name.startswith("Multilabel"):
        # Sorted, because to MLlib's subsetAccuracy the order matters.
        sets = (
            F.sort_array(F.array_distinct(F.array(c, F.round(F.col("w") * k)))).alias(c)
            for c, k in [("label", 4), ("prediction", 3)]
        )
        frame = frame.select(*sets)
    frame = frame.coalesce(1).cache()
    ours, theirs = getattr(evaluation, name)(**params), getattr(mllib, name)(**params)
    assert {p.name for p in theirs.params} <= {p.name for p in ours.params}
    assert ours.evaluate(frame) == pytest.approx(theirs.evaluate(frame), abs=1e-9)
    report = (
        ours.copy()
        .setParams(**{"probabilityCol": "probability"} if "Multiclass" in name else {})
        .report(frame)
    )
    for metric in MLLIB_METRICS[name].split():
        assert report[metric] == pytest.approx(
            theirs.setMetricName(metric).evaluate(frame), abs=1e-9
        ), metric
        assert ours.setMetricName(metric).isLargerBetter() == theirs.isLargerBetter(), metric
    frame.unpersist()


@pytest.mark.contract
def test_a_report_for_each_group(spark):
    table = people().assign(prediction=0.1, team=lambda t: t.job.where(t.job != "c", None))
    frame = spark.createDataFrame(table).repartition(5)
    reports = RegressionEvaluator(labelCol="score").report(frame, by="team")
    assert list(reports) == ["a", "b", None]
    assert reports[None].mae == pytest.approx(abs(table.score[table.job == "c"] - 0.1).mean())
    pairs = RegressionEvaluator(labelCol="score").report(frame, by=["job", "label"])
    assert pairs["a", 1].numInstances == ((table.job == "a") & (table.label == 1)).sum()


def test_string_labels_with_a_class_absent_from_the_test_rows(spark):
    frame = spark.createDataFrame(people())
    model = RandomForestClassifier(
        featuresCols=["score"], labelCol="job", numTrees=9, maxDepth=3
    ).fit(frame)
    outputs = model.transform(frame.where("job != 'a'"))
    y, p = values_of(outputs, "job"), values_of(outputs, "probability")
    evaluator = ClassificationEvaluator(labelCol="job")
    report = evaluator.report(outputs)
    assert report.logLoss == pytest.approx(metrics.log_loss(y, p, labels=list("abc")))
    areas = [metrics.roc_auc_score(y == name, p[:, at]) for at, name in [(1, "b"), (2, "c")]]
    assert report.areaUnderROC == pytest.approx(np.mean(areas))

    bare = outputs.select(
        "job", *(F.col(c).alias(c, metadata={}) for c in ("prediction", "probability"))
    )
    bare = spark.createDataFrame(bare.collect(), bare.columns)
    with pytest.raises(ValueError, match=r"classes=\["):
        evaluator.report(bare)
    assert evaluator.setClasses(list("abc")).report(bare).logLoss == pytest.approx(report.logLoss)


def test_one_score_needs_to_know_its_class(spark):
    frame = spark.createDataFrame([(1, 0.2), (2, 0.9), (1, 0.4)], "label int, probability double")
    evaluator = ClassificationEvaluator(metricName="areaUnderROC")
    with pytest.raises(ValueError, match="set positiveLabel"):
        evaluator.evaluate(frame)
    assert evaluator.setPositiveLabel(2).evaluate(frame) == 1
    with pytest.raises(ValueError, match="areaUnderROC is undefined"):
        evaluator.evaluate(frame.where("label = 1"))
    with pytest.raises(ValueError, match="0 rows"):
        evaluator.evaluate(frame.limit(0))


@pytest.mark.contract
def test_masked_steps_do_not_count(spark):
    rows = [
        ([0, 1, 1], [0, 0, None], [[0.9, 0.1], [0.6, 0.4], None], [1, 1, 0], 2.0),
        ([1], [1], [[0.2, 0.8]], [1], 1.0),
        ([], [], [], [], 1.0),
    ]
    schema = "label array<int>, prediction array<int>, probability array<array<double>>, "
    schema += "mask array<int>, w double"
    frame, params = spark.createDataFrame(rows, schema), {"maskCol": "mask", "weightCol": "w"}
    report = ClassificationEvaluator(**params).report(frame)
    assert report.confusionMatrix.tolist() == [[2, 0], [2, 1]]
    assert report.logLoss == pytest.approx(-math.log(0.9**2 * 0.4**2 * 0.8) / 5)
    assert RegressionEvaluator(metricName="mae", **params).evaluate(frame) == pytest.approx(0.4)
    with pytest.raises(ValueError, match="predictionCol 'prediction' has 1 null value"):
        ClassificationEvaluator().evaluate(frame)


@pytest.mark.parametrize(("labels", "place"), [((0, 1), 0), (("no", "yes"), 1)])
def test_a_score_taken_from_a_model_is_that_of_its_positive_class(spark, labels, place):
    frame = spark.createDataFrame(people().assign(label=lambda t: np.where(t.label, *labels[::-1])))
    model = RandomForestClassifier(
        featuresCols=["age"], maxDepth=2, positiveLabel=labels[place]
    ).fit(frame)
    scored = model.transform(frame).withColumn("p", F.unwrap_udt("probability")["values"][place])
    evaluator = ClassificationEvaluator(probabilityCol="p", metricName="areaUnderROC")
    if place != 1:
        with pytest.raises(ValueError, match="Set positiveLabel to that class"):
            evaluator.evaluate(scored)
        evaluator.setPositiveLabel(labels[place])
    assert evaluator.evaluate(scored) == evaluator.report(scored).areaUnderROC > 0.7


def test_one_hot_labels(spark):
    rows = [
        (Vectors.sparse(3, [2], [1]), 2.0),
        (Vectors.dense(0, 1, 0), 2.0),
        (Vectors.dense(1, 1, 0), 0.0),
    ]
    frame = spark.createDataFrame(rows, ["label", "prediction"])
    with pytest.raises(ValueError, match="1 null or not one-hot value"):
        ClassificationEvaluator().evaluate(frame)
    assert ClassificationEvaluator(handleInvalid="skip").report(frame).accuracy == 0.5


def test_labels_and_predictions_of_different_kinds_are_refused(spark):
    frame = spark.createDataFrame(pd.DataFrame({"label": ["0", "1"], "prediction": [0.0, 1.0]}))
    with pytest.raises(TypeError, match="should hold strings, as the labels do"):
        ClassificationEvaluator().evaluate(frame)
