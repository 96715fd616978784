"""Streams that start from a batch fit, and that outlive their schema, process or directory."""

import shutil
import time

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from sparkml_ext._training.stream import learn
from sparkml_ext.classification import SGDClassifier
from sparkml_ext.evaluation import BinaryClassificationEvaluator
from sparkml_ext.regression import SGDRegressor
from sparkml_ext.streaming import StreamingLearner, StreamStateError
from tests.spark.stream_sources import NOW, Files, line

pytestmark = pytest.mark.filterwarnings("ignore:DStream is deprecated")


def train(estimator, location, stream, **options):
    learner = StreamingLearner(estimator, location)
    learner.trainOn(stream, NOW, **options).awaitTermination()
    return learner


def test_checkpoint_location_is_required():
    with pytest.raises(TypeError, match="pass checkpointLocation=None"):
        StreamingLearner(SGDRegressor())


@pytest.mark.contract
def test_stream_continues_a_saved_batch_fit_and_changes_its_columns(spark, tmp_path):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(1300, 4)), columns=["x", "z", "added", "noise"])
    table["label"] = 2 * table.x + table.z + table.noise
    model = SGDRegressor(featuresCols=["x", "z"]).fit(spark.createDataFrame(table[:1000]))
    model.save(tmp_path / "model")
    initial, location = type(model).load(tmp_path / "model"), tmp_path / "state"
    events = Files(spark, tmp_path / "events", "x double, z double, added double, label double")
    rows = spark.createDataFrame([(1.0, 0.0, 0.0)], ["x", "z", "added"])

    def create_estimator(*names):
        return SGDRegressor(featuresCols=names, initialModel=initial)

    def predict(learner):
        prediction = learner.predictOn(rows).first().prediction
        assert learner.latestModel().transform(rows).first().prediction == pytest.approx(prediction)
        return prediction

    expected = model.predict([1.0, 0.0])
    assert predict(StreamingLearner(create_estimator("z", "x"), location)) == pytest.approx(
        expected
    )

    events.add(table[1000:1100].assign(label=lambda t: t.label - t.x))
    learner = train(create_estimator("z", "x"), location, events.stream)
    labels = table.label[:1100] - table.x[:1100] * (np.arange(1100) >= 1000)
    design = np.c_[table[["x", "z"]][:1100], np.ones(1100)]
    expected = np.linalg.lstsq(design, labels, rcond=None)[0] @ [1, 0, 1]
    assert predict(learner) == pytest.approx(expected, abs=1e-9)

    with pytest.raises(StreamStateError, match="newStream=True"):
        train(create_estimator("added", "x"), location, events.stream)
    learner = train(create_estimator("added", "x"), location, events.stream, newStream=True)
    assert learner.predictOn(rows).first().prediction == pytest.approx(expected, abs=0.1)
    events.add(table[1100:])
    model = train(create_estimator("added", "x"), location, events.stream).latestModel()
    assert model.featureNames == ["added", "x"]
    assert list(model.coefficients) == pytest.approx([0, 2], abs=0.2)
    assert (model.summary.numInstances, model.summary.initialInstances) == (300, 1000)


@pytest.mark.classic
def test_executors_sample_and_filter_a_large_batch(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(learn, "NEARBY_BYTES", 1)
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {"x": random.normal(size=12_000), "job": random.choice(list("abc"), 12_000)}
    )
    table["label"] = 2 * table.x + (table.job == "b") + random.logistic(size=12_000) > 0
    estimator = SGDClassifier(featuresCols=["x", "job"])
    expected = estimator.fit(spark.createDataFrame(table))
    table.loc[7000, "x"] = 1e9
    events = Files(spark, tmp_path / "events", "x double, job string, label boolean")
    events.add(table[:6000])
    events.add(table[6000:])
    model = train(estimator, tmp_path / "state", events.stream).latestModel()
    assert model.summary.outlierRows == 1
    assert list(model.coefficients) == pytest.approx(list(expected.coefficients), abs=0.02)


def test_a_copied_directory_serves_its_own_model(spark, tmp_path):
    events, estimator = Files(spark, tmp_path / "events"), SGDRegressor(featuresCols=["x"])
    events.add(line(2))
    train(estimator, tmp_path / "original", events.stream)
    shutil.copytree(tmp_path / "original", tmp_path / "copy")
    events.add(line(2))
    rows = spark.range(0, 4, 1, 4).selectExpr("10D AS x")
    for name, shift in [("original", 0), ("copy", 20)]:
        stream = events.stream.selectExpr("x", f"label + {shift} AS label")
        predictions = train(estimator, tmp_path / name, stream).predictOn(rows).collect()
        assert [row.prediction for row in predictions] == pytest.approx([30 + shift / 2] * 4)


@pytest.mark.parametrize("label_type", ["boolean", "string"])
def test_scored_stream_evaluates_right_after_a_first_batch_of_one_class(
    spark, tmp_path, label_type
):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"x": random.normal(size=200)})
    table["flag"] = table.x + random.normal(size=200) > 0
    events = Files(spark, tmp_path / "events", "x double, flag boolean")
    label = f"cast(flag AS {label_type})"
    if label_type == "string" and spark.version >= "4":
        label += " COLLATE UTF8_LCASE"
    rows = spark.createDataFrame(table).selectExpr("x", f"{label} AS label")
    learner = StreamingLearner(SGDClassifier(featuresCols=["x"]), tmp_path / "state")
    scored_early = learner.predictOn(rows)
    events.add(table[table.flag])
    events.add(table[~table.flag])
    learner.trainOn(events.stream.selectExpr("x", f"{label} AS label"), NOW).awaitTermination()
    for scored in [learner.predictOn(rows), scored_early][: 1 + (label_type == "boolean")]:
        area = BinaryClassificationEvaluator().evaluate(scored)
        assert area == pytest.approx(metrics.roc_auc_score(table.flag, table.x))


def test_a_stateful_query_resumes_after_a_lost_commit(spark, tmp_path):
    events, estimator = Files(spark, tmp_path / "events"), SGDRegressor(featuresCols=["x"])
    stream, location = events.stream.dropDuplicates(["x"]), tmp_path / "state"
    events.add(line(2))
    train(estimator, location, stream)
    for path in (location / "offsets/commits").iterdir():
        path.unlink()
    shutil.rmtree(location / "offsets/state", ignore_errors=True)
    events.add(pd.concat([line(2), line(2).assign(x=lambda t: t.x + 20)]))
    for _ in range(2):  # before Spark 4, a trigger may end with the replayed batch
        learner = train(estimator, location, stream)
    assert learner.latestModel().summary.numInstances == 100


@pytest.mark.classic
def test_offsets_lie_beside_the_model_under_another_default_file_system(spark, tmp_path):
    events = Files(spark, tmp_path / "events")
    events.add(line(2))
    learner = StreamingLearner(SGDRegressor(featuresCols=["x"]), tmp_path / "state")
    session, remote = spark.newSession(), tmp_path / "remote"
    remote.mkdir()
    session.conf.set("fs.defaultFS", "viewfs://mounted/")
    session.conf.set("fs.viewfs.mounttable.mounted.linkFallback", remote.as_uri())
    stream = session.readStream.schema(events.stream.schema).parquet(events.path.as_uri())
    for _ in range(2):
        learner.trainOn(stream, NOW).awaitTermination()
    assert (tmp_path / "state/offsets/commits/0").exists()
    assert list(remote.iterdir()) == []


@pytest.mark.classic
def test_a_dstream_scores_with_its_initial_model_and_then_continues_it(spark, tmp_path):
    from pyspark.streaming import StreamingContext

    initial = SGDRegressor(featuresCols=["x"]).fit(spark.createDataFrame(line(2)))
    learner = StreamingLearner(SGDRegressor(featuresCols=["x"], initialModel=initial), tmp_path)
    context, predictions = StreamingContext(spark.sparkContext, 0.5), []
    batch = spark.sparkContext.parallelize(line(4).to_dict("records"), 1)
    records = context.queueStream([batch])
    learner.predictOn(records).foreachRDD(lambda rdd: predictions.extend(rdd.collect()))
    learner.trainOn(records)
    context.start()
    deadline = time.time() + 120
    while learner.metrics() is None and time.time() < deadline:
        context.awaitTerminationOrTimeout(0.1)
    context.stop(stopSparkContext=False)
    assert predictions[-1].prediction == pytest.approx(30)
    assert learner.latestModel().predict([10.0]) == pytest.approx(40)
