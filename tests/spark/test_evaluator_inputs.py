"""Which score the evaluators rank, and column types that they must read exactly."""

from datetime import UTC, date, datetime, timedelta

import numpy as np
import pytest
from pyspark.ml.classification import DecisionTreeClassifier, NaiveBayes
from pyspark.sql import functions as F
from sklearn import metrics

from sparkml_ext.classification import MultilayerPerceptronClassifier, SGDClassifier
from sparkml_ext.evaluation import (
    BinaryClassificationEvaluator,
    ClassificationEvaluator,
    MultilabelClassificationEvaluator,
    RegressionEvaluator,
)
from sparkml_ext.regression import SGDRegressor
from sparkml_ext.streaming import StreamingLearner
from tests.spark.helpers import people, values_of, vectors


@pytest.mark.classic
@pytest.mark.parametrize(
    "estimator_class", [MultilayerPerceptronClassifier, NaiveBayes, DecisionTreeClassifier]
)
def test_binary_evaluator_gives_auc_of_probabilities(spark, estimator_class):
    random = np.random.default_rng(0)
    labels = random.integers(0, 2, 300)
    counts = random.poisson((np.eye(2)[labels] + 1) * random.uniform(1, 9, (300, 1)))
    frame = vectors(spark, counts, labels)
    scored = estimator_class().fit(frame).transform(frame).cache()
    expected = metrics.roc_auc_score(labels, values_of(scored, "probability")[:, 1])
    for params in ({}, {"rawPredictionCol": "rawPrediction"}):
        assert BinaryClassificationEvaluator(**params).evaluate(scored) == pytest.approx(expected)
    scored.unpersist()


def test_scalar_score_of_labels_one_and_two_needs_positive_label(spark):
    frame = spark.createDataFrame(people().assign(label=lambda table: table.label + 1))
    scored = SGDClassifier(featuresCols=["age"]).fit(frame).transform(frame)
    expected = BinaryClassificationEvaluator().evaluate(scored)
    scored = scored.withColumn("p", F.unwrap_udt("probability")["values"][1])
    evaluator = BinaryClassificationEvaluator(rawPredictionCol="p")
    with pytest.raises(ValueError, match=r"class 2.0 is at index 2 .* index 1 is class 1.0"):
        evaluator.evaluate(scored)
    assert evaluator.setPositiveLabel(1).evaluate(scored) == pytest.approx(expected)


@pytest.mark.contract
@pytest.mark.parametrize("data_type", ["long", "decimal(20,0)"])
def test_long_integer_labels_are_not_rounded(spark, data_type):
    frame = spark.range(4).selectExpr(
        f"cast(1200000000000000000 + id % 2 AS {data_type}) AS label",
        "1200000000000000001 - id % 2 AS prediction",
    )
    assert ClassificationEvaluator().report(frame).accuracy == 0
    label_sets = frame.select(*(F.array(name).alias(name) for name in frame.columns))
    assert MultilabelClassificationEvaluator().evaluate(label_sets) == 0


@pytest.mark.contract
def test_report_by_time_columns(spark):
    frame = spark.range(3).selectExpr(
        "id AS label",
        "0 AS prediction",
        "timestamp_seconds(nullif(id, 2) * 3600) AS instant",
        "TIMESTAMP_NTZ '2020-01-02 03:00:00' AS wall_clock",
        "DATE '2020-01-02' AS day",
    )
    reports = RegressionEvaluator().report(frame, by=["instant", "wall_clock", "day"])
    epoch, constants = datetime(1970, 1, 1, tzinfo=UTC), (datetime(2020, 1, 2, 3), date(2020, 1, 2))
    assert {key: report.mae for key, report in reports.items()} == {
        (epoch, *constants): 0,
        (epoch + timedelta(hours=1), *constants): 1,
        (None, *constants): 2,
    }


@pytest.mark.classic
def test_stream_failure_starts_with_cause(spark, tmp_path):
    frame = spark.createDataFrame([(1.0, None), (2.0, 1.0)], "x double, label double")
    frame.write.parquet(str(tmp_path / "rows"))
    stream = spark.readStream.schema(frame.schema).parquet(str(tmp_path / "rows"))
    learner = StreamingLearner(SGDRegressor(featuresCols=["x"]), tmp_path / "state")
    with pytest.raises(Exception, match="1 null value") as failure:
        learner.trainOn(stream, {"availableNow": True}).awaitTermination()
    assert "labelCol 'label' has 1 null value" in str(failure.value).splitlines()[0]
