"""Streams on Spark."""

import shutil
import time

import numpy as np
import pandas as pd
import pytest
from pyspark.sql import Row

from sparkml_ext import streaming
from sparkml_ext._spark.records import frame_of
from sparkml_ext._training.stream import learn
from sparkml_ext.classification import MultilayerPerceptronClassifier, SGDClassifier
from sparkml_ext.regression import SGDRegressor
from sparkml_ext.streaming import StreamingLearner, StreamStateError
from tests.spark.helpers import people, vectors
from tests.spark.stream_sources import NOW, Files, line

pytestmark = pytest.mark.filterwarnings("ignore:DStream is deprecated")


@pytest.mark.contract
def test_predictions_follow_training(spark, tmp_path):
    events, requests = (
        Files(spark, tmp_path / "events"),
        Files(spark, tmp_path / "requests", "x double"),
    )
    learner, reader = (
        StreamingLearner(SGDRegressor(featuresCols=["x"]), tmp_path / "state") for _ in range(2)
    )
    scoring = (
        reader.predictOn(requests.stream).writeStream.format("memory").queryName("answers").start()
    )
    training = learner.trainOn(events.stream)
    try:
        with pytest.raises(StreamStateError, match="Another stream is training"):
            reader.trainOn(events.stream)
        for batch in (None, line(2), line(2, rows=0), line(4)):
            if batch is not None:
                events.add(batch)
                training.processAllAvailable()
            requests.add(pd.DataFrame({"x": [10.0]}))
            scoring.processAllAvailable()
    finally:
        training.stop()
        scoring.stop()
    before, first, unchanged, second = (row.prediction for row in spark.table("answers").collect())
    assert (before, unchanged) == (None, first)
    assert (first, second) == pytest.approx((30, 40), abs=0.3)
    assert (reader.metrics().numInstances, reader.latestModel().summary.numBatches) == (50, 2)


def test_restarts(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(learn, "NEARBY_BYTES", 1)  # so that executors do the learning
    monkeypatch.chdir(tmp_path)  # which is not the JVM's working directory
    events = Files(spark, tmp_path / "events")

    def train(features=("x",), new=False, **params):
        learner = StreamingLearner(SGDRegressor(featuresCols=features, **params), "state")
        learner.trainOn(
            events.stream.selectExpr("*", "x AS other"), NOW, newStream=new
        ).awaitTermination()
        return learner.latestModel().summary

    events.add(line(2))
    assert train().numInstances == 50
    events.add(line(2).assign(label=lambda t: t.label.where(t.x > 0)))
    with pytest.raises(Exception, match="labelCol 'label' has 1 null value"):
        train()
    assert train(handleInvalid="skip").toDict() == {
        "numInstances": 99,
        "skippedRows": 1,
        "outlierRows": 0,
        "numBatches": 2,
        "numericFeaturesWithGaps": 0,
    }
    with pytest.raises(StreamStateError, match="trained with features"):
        train(["other"])
    with pytest.raises(StreamStateError, match="trained with loss squaredError"):
        StreamingLearner(SGDRegressor(featuresCols=["x"], loss="poisson"), "state").latestModel()
    shutil.rmtree(tmp_path / "state/offsets")
    with pytest.raises(StreamStateError, match="newStream=True"):
        train()
    assert train(new=True, handleInvalid="skip").numInstances == 198


def test_a_network_learns_string_classes_and_its_model_is_ordinary(spark, tmp_path):
    events = Files(spark, tmp_path / "events", "age double, job string, label string")
    for seed in range(3):
        events.add(people(seed=seed).assign(label=lambda t: np.where(t.label, "yes", "no")))
    learner = StreamingLearner(
        MultilayerPerceptronClassifier(featuresCols=["age", "job"], positiveLabel="no"), None
    )
    assert learner.latestModel() is learner.metrics() is None
    learner.trainOn(events.stream, NOW).awaitTermination()
    assert learner.metrics().areaUnderROC > 0.95
    assert learner.metrics().positiveLabel == "no"
    model = learner.latestModel()
    model.save(tmp_path / "model")
    rows = spark.createDataFrame([(70.0, "b"), (10.0, "a")], ["age", "job"])
    expected = type(model).load(tmp_path / "model").transform(rows).collect()
    assert learner.predictOn(rows).collect() == expected
    assert [row.prediction for row in expected] == ["yes", "no"]


def test_thresholds_apply_to_the_classes_that_have_come(spark, tmp_path):
    events, rows = Files(spark, tmp_path / "events"), spark.range(1).selectExpr("6D AS x")
    learner = StreamingLearner(SGDClassifier(featuresCols=["x"], thresholds=[1e-30, 1, 1]), None)
    for classes in (2, 3):
        events.add(line(1).assign(label=lambda t, n=classes: np.floor(t.x / 10.1 * n)))
        learner.trainOn(events.stream, NOW).awaitTermination()
        scored = learner.predictOn(rows).collect()
        assert scored == learner.latestModel().transform(rows).collect()
        assert (len(scored[0].probability), scored[0].prediction) == (classes, 0)
        assert scored[0].probability[0] < 0.5


def test_scoring_refuses_a_location_that_executors_cannot_read(spark, tmp_path, monkeypatch):
    learner = StreamingLearner(SGDRegressor(featuresCols=["id"]), tmp_path / "state")
    scored = learner.predictOn(spark.range(1))
    shutil.rmtree(tmp_path / "state")
    with pytest.raises(Exception, match="Executors cannot read the model"):
        scored.collect()
    monkeypatch.setattr(learner._store, "identity", lambda: b"only on the driver's disk")
    with pytest.raises(ValueError, match="Executors cannot read the model"):
        learner.predictOn(spark.range(1))


@pytest.mark.slow
@pytest.mark.classic
@pytest.mark.parametrize("kind", ["Linear", "Logistic"])
def test_the_namesakes_give_mllibs_weights_batch_by_batch(spark, kind):
    from pyspark.mllib import classification, regression
    from pyspark.streaming import StreamingContext

    name, random = f"Streaming{kind}RegressionWithSGD", np.random.default_rng(0)
    params = {"stepSize": 0.3, "numIterations": 5} | (
        {"regParam": 0.1} if kind == "Logistic" else {}
    )
    modules = (streaming, regression if kind == "Linear" else classification)
    ours, theirs = (
        getattr(module, name)(**params).setInitialWeights([0.1, 0.2]) for module in modules
    )
    batches = [
        [regression.LabeledPoint(x[0] > x[1], x) for x in random.normal(size=(n, 2))]
        for n in (30, 0, 30)
    ]
    context, seen, said = StreamingContext(spark.sparkContext, 0.5), [], ([], [])
    points = context.queueStream([spark.sparkContext.parallelize(batch, 2) for batch in batches])
    for algorithm, own in zip((ours, theirs), said, strict=True):
        algorithm.trainOn(points)
        keyed = points.map(lambda point: (point.label, point.features))
        algorithm.predictOnValues(keyed).foreachRDD(
            lambda rdd, *, own=own: own.append(rdd.values().collect())
        )
    points.foreachRDD(
        lambda _: seen.append([a.latestModel().weights.toArray() for a in (ours, theirs)])
    )
    context.start()
    deadline = time.time() + 120
    while len(seen) < 3 and time.time() < deadline:
        context.awaitTerminationOrTimeout(0.1)
    context.stop(stopSparkContext=False, stopGraceFully=False)
    found, expected = np.array(seen[:3]).transpose(1, 0, 2)
    np.testing.assert_allclose(found, expected, atol=1e-9, rtol=0)
    assert (found[0] == found[1]).all()
    assert (found[1] != found[2]).all()
    assert [len(batch) for batch in said[0][:3]] == [30, 0, 30]


@pytest.mark.classic
def test_a_namesake_learns_an_intercept_from_a_dataframe(spark, tmp_path):
    x = np.linspace(-1, 1, 50)[:, None]
    frame = vectors(spark, x, 2 * x[:, 0] + 10)
    frame.write.parquet(str(tmp_path / "in"))
    algorithm = streaming.StreamingLinearRegressionWithSGD(
        1.0, 500, convergenceTol=0, fitIntercept=True
    )
    algorithm.trainOn(
        spark.readStream.schema(frame.schema).parquet(str(tmp_path / "in")), NOW
    ).awaitTermination()
    model = algorithm.latestModel()
    assert (model.weights[0], model.intercept) == pytest.approx((2, 10), abs=1e-3)
    assert algorithm.predictOn(frame).first().prediction == pytest.approx(8, abs=1e-3)


@pytest.mark.classic
@pytest.mark.parametrize("schema", [None, "b double, x double, job string"])
def test_a_dstreams_records_are_read_by_name_with_their_gaps(spark, schema):
    records = [Row(x=1, b=2.0, spare=None), Row(b=4.0, x=3.5), {"x": 5.0}]
    frame = frame_of(spark.sparkContext.parallelize(records, 2), schema, {"job": "string"})
    assert frame.select("x", "b", "job").collect() == [
        (1, 2, None),
        (3.5, 4, None),
        (5, None, None),
    ]
    assert dict(frame.dtypes)["job"] == "string"
