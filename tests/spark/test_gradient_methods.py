"""Linear models, `runMiniBatchSGD` and networks on Spark, beside MLlib."""

import datetime

import numpy as np
import pytest
from pyspark.ml import classification as mllib
from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.ml.regression import LinearRegression
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkml_ext import optimization as classic
from sparkml_ext._spark import expressions
from sparkml_ext._training import reading
from sparkml_ext._training.neural import shards
from sparkml_ext.classification import MultilayerPerceptronClassifier, SGDClassifier
from sparkml_ext.regression import MultilayerPerceptronRegressor, SGDRegressor
from tests.core.test_linear import correlated
from tests.spark.helpers import main_output, people, sparse_vector, values_of, vectors


@pytest.fixture
def on_executors(monkeypatch):
    """Turn off the shortcuts that keep small data on the driver."""

    def switch():
        monkeypatch.setattr(reading, "SMALL_INPUT_BYTES", 0)
        monkeypatch.setattr("sparkml_ext._training.linear.objective._NEARBY_BYTES", 0)
        monkeypatch.setattr(shards, "_NOT_WORTH_A_JOB", 0)

    return switch


@pytest.mark.classic
@pytest.mark.parametrize(
    ("kind", "classes", "params"),
    [
        (mllib.LogisticRegression, 2, {"elasticNetParam": 0.4}),
        (mllib.LogisticRegression, 3, {"standardization": False}),
        (mllib.LogisticRegression, 2, {"fitIntercept": False}),
        (mllib.LinearSVC, 2, {}),
        (LinearRegression, 0, {"elasticNetParam": 0.4}),
        (LinearRegression, 0, {"standardization": False, "fitIntercept": False}),
    ],
)
def test_the_objectives_are_mllibs(spark, kind, classes, params):
    _, z, margins = correlated(rows=300, width=5, outputs=3)
    y = np.digitize(margins[:, 0], [0, 1][: classes - 1]) if classes else margins[:, 0] * 7 + 3
    frame = (
        vectors(spark, z * [1, 2, 3, 0.5, 1] + 1, y)
        .withColumn("w", F.col("id") % 3 + 0.5)
        .coalesce(1)
        .cache()
    )
    params = params | {"regParam": 0.05, "weightCol": "w", "tol": 1e-9}
    loss = {"loss": "hinge"} if kind is mllib.LinearSVC else {}
    theirs, ours = (
        kind(**params).fit(frame),
        (SGDClassifier if classes else SGDRegressor)(**params, **loss).fit(frame),
    )
    names = (
        ("coefficientMatrix", "interceptVector") if classes > 2 else ("coefficients", "intercept")
    )
    for name in names:
        found, expected = (
            getattr(value, "toArray", lambda v=value: v)()
            for value in (getattr(ours, name), getattr(theirs, name))
        )
        np.testing.assert_allclose(found, expected, atol=5e-3 if loss else 2e-4)
    frame.unpersist()


@pytest.mark.contract
@pytest.mark.parametrize(
    "estimator",
    [
        lambda: SGDClassifier(regParam=0.01, elasticNetParam=0.5, aggregationDepth=2),
        lambda: SGDRegressor(labelCol="score", loss="poisson", validationIndicatorCol="held"),
        lambda: MultilayerPerceptronClassifier(
            numWorkers=3,
            batchSize=16,
            averagingFrequency=2,
            maxIter=2,
            validationIndicatorCol="held",
        ),
    ],
    ids=["logistic", "poisson", "network"],
)
def test_executors_give_the_result_of_the_driver(spark, on_executors, estimator):
    table = people().assign(held=lambda t: t.id % 5 == 0, score=lambda t: t.score.abs())
    frame = spark.createDataFrame(table)
    estimator = estimator().setFeaturesCols(["age", "job"])
    expected = main_output(estimator.fit(frame), frame)
    on_executors()
    np.testing.assert_allclose(main_output(estimator.fit(frame), frame), expected, atol=1e-5)


@pytest.mark.contract
@pytest.mark.parametrize(
    "estimator",
    [
        lambda: SGDClassifier(labelCol="text", regParam=0.1),
        lambda: SGDClassifier(loss="hinge"),
        lambda: SGDRegressor(loss="poisson"),
    ],
)
def test_expressions_score_as_python_does(spark, monkeypatch, estimator):
    schema = (
        T.StructType()
        .add("id", "integer")
        .add("v", VectorUDT())
        .add("it's", "double")
        .add("day", "date")
    )
    random, day = np.random.default_rng(0), datetime.date(2024, 1, 1)
    values = random.choice([0, 0, 1.5, -2, np.nan], (40, 3))
    rows = [
        (
            n,
            (sparse_vector, Vectors.dense)[n % 2](values[n]),
            float(n % 7) if n % 5 else None,
            day + datetime.timedelta(n),
        )
        for n in range(40)
    ]
    odd = [
        (40, None, 1.0, day),
        (41, Vectors.dense(np.inf, 0, 0), 1.0, None),
        (42, Vectors.sparse(3, {}), -np.inf, day),
    ]
    frame = spark.createDataFrame(rows + odd, schema).withColumn("label", F.col("id") % 2 * 3 + 1)
    frame = frame.withColumn("text", F.concat(F.lit("it's "), F.col("label").cast("string")))
    model = (
        estimator().setParams(featuresCols=["v", "it's", "day"], handleInvalid="skip").fit(frame)
    )
    fast = model.transform(frame)
    with pytest.raises(Exception, match="length 3, but one has length 1"):
        model.transform(frame.withColumn("v", F.array(F.lit(1.0)))).collect()
    monkeypatch.setattr(expressions, "_MAX_FEATURES", 0)
    slow = model.transform(frame)
    assert fast.dtypes == slow.dtypes
    for ours, theirs in zip(fast.collect(), slow.collect(), strict=True):
        for name in fast.columns[len(frame.columns) :]:
            found, expected = (getattr(row[name], "values", row[name]) for row in (ours, theirs))
            assert found == pytest.approx(expected, abs=1e-9)
            assert (found is None) == (ours.id >= 40)


def test_an_estimator_is_saved_with_its_initial_model(spark, tmp_path):
    frame = spark.createDataFrame(people())
    estimator = SGDClassifier(featuresCols=["age", "job"], regParam=0.1)
    first = estimator.fit(frame)
    estimator.setParams(initialModel=first, maxIter=0).save(tmp_path / "estimator")
    resumed = SGDClassifier.load(tmp_path / "estimator").fit(frame)
    np.testing.assert_allclose(resumed.coefficients, first.coefficients)
    assert resumed.featureNames == ["age", "job is missing", "job=a", "job=b", "job=c"]
    assert first.summary.plot()._repr_png_()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Deprecated in 2.0.0")
@pytest.mark.classic
@pytest.mark.parametrize("distributed", [False, True])
@pytest.mark.parametrize("name", ["LeastSquares", "Logistic", "Hinge"])
def test_run_mini_batch_sgd_equals_mllibs(spark, on_executors, name, distributed):
    from pyspark.mllib.classification import LogisticRegressionWithSGD, SVMWithSGD
    from pyspark.mllib.regression import LabeledPoint, LinearRegressionWithSGD

    if distributed:
        on_executors()
    _, z, margins = correlated(rows=200, width=4)
    data = spark.sparkContext.parallelize(map(LabeledPoint, margins > 0, z), 2).cache()
    peer = {
        "LeastSquares": LinearRegressionWithSGD,
        "Logistic": LogisticRegressionWithSGD,
        "Hinge": SVMWithSGD,
    }[name]
    updaters = {
        "l1": classic.L1Updater(),
        "l2": classic.SquaredL2Updater(),
        None: classic.SimpleUpdater(),
    }
    for kind in ["l1"] if distributed else updaters:
        steps, start = 3 if distributed else 30, np.full(4, 0.1)
        expected = peer.train(
            data, steps, 0.3, initialWeights=start, regParam=0.05, regType=kind, convergenceTol=0.01
        )
        gradient = getattr(classic, f"{name}Gradient")()
        weights, losses = classic.runMiniBatchSGD(
            data, gradient, updaters[kind], 0.3, steps, 0.05, 1.0, start, 0.01
        )
        np.testing.assert_allclose(weights, expected.weights.toArray(), atol=1e-9, rtol=0)
        assert losses[-1] < losses[0]
    data.unpersist()


@pytest.mark.contract
def test_run_mini_batch_sgd_samples_diverges_and_takes_no_rows(spark):
    _, z, _ = correlated(rows=400, width=4)
    frame, parts = (
        vectors(spark, z, z @ [1, 2, 3, 4]),
        (classic.LeastSquaresGradient(), classic.SimpleUpdater()),
    )
    with pytest.warns(UserWarning, match="unsteady"):
        weights, _ = classic.runMiniBatchSGD(
            frame, *parts, 1.0, 2000, miniBatchFraction=0.2, convergenceTol=1e-7
        )
    np.testing.assert_allclose(weights, [1, 2, 3, 4], atol=0.01)
    with pytest.raises(ValueError, match=r"diverged.*stepSize=100"):
        classic.runMiniBatchSGD(frame, *parts, stepSize=100)
    with pytest.raises(ValueError, match="diverged"):
        classic.runMiniBatchSGD(frame, *parts, stepSize=3, numIterations=5)
    weights, losses = classic.runMiniBatchSGD(frame.limit(0), *parts, initialWeights=[1, 2])
    assert (weights.tolist(), losses) == ([1, 2], [])


@pytest.mark.classic
def test_a_networks_weights_are_in_mllibs_order_and_units(spark):
    _, z, margins = correlated(rows=100, width=4)
    frame = vectors(spark, z * 3 + 1, np.digitize(margins, [-1, 1]))
    theirs = mllib.MultilayerPerceptronClassifier(layers=[4, 5, 3], maxIter=5, seed=0).fit(frame)
    params = {
        "layers": [4, 5, 3],
        "activation": "sigmoid",
        "initialWeights": theirs.weights,
        "blockSize": 128,
    }
    ours = MultilayerPerceptronClassifier(**params, maxIter=0).fit(frame)
    np.testing.assert_allclose(main_output(ours, frame), main_output(theirs, frame), atol=1e-5)
    np.testing.assert_allclose(ours.weights, theirs.weights, atol=1e-5)
    with pytest.raises(ValueError, match="L-BFGS cannot"):
        MultilayerPerceptronClassifier(solver="l-bfgs")


def test_a_network_with_array_labels(spark):
    frame = spark.createDataFrame(people()).withColumn(
        "label", F.array("score", F.col("age") * 1000)
    )
    model = MultilayerPerceptronRegressor(featuresCols=["age", "job"]).fit(frame)
    assert values_of(model.transform(frame)).shape == (200, 2)
    assert model.predict([50, "a"])[1] == pytest.approx(50_000, rel=0.03)
    assert model.evaluate(frame).byOutput.r2.min() > 0.98
