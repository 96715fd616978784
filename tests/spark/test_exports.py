"""Models to and from MLlib, and saved models without Spark."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import PipelineModel, classification, regression
from pyspark.ml.feature import StringIndexer, VectorAssembler
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F

from sparkml_ext import local
from sparkml_ext.classification import (
    MultilayerPerceptronClassifier,
    RandomForestClassificationModel,
    RandomForestClassifier,
    SGDClassificationModel,
    SGDClassifier,
)
from sparkml_ext.regression import (
    RandomForestRegressionModel,
    RandomForestRegressor,
    SGDRegressionModel,
    SGDRegressor,
)
from tests.spark.helpers import CLASSIFIERS, REGRESSORS, main_output, people, quick, values_of

COLUMNS = {"featuresCols": ["age", "job"]}
WITHOUT_PYSPARK = """
import sys
sys.modules["pyspark"] = None
from sparkml_ext import local
print(local.load(sys.argv[1]).predict({"age": 70, "job": "b"}))
"""


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("SPARKML_TEMP_DFS_PATH", str(tmp_path / "scratch"))
    yield
    assert not list((tmp_path / "scratch").iterdir())


@pytest.fixture(scope="module")
def frame(spark):
    table = people(300)
    table["three"] = np.digitize(table.score + np.sin(table.id), [-0.5, 1]) * 1.0
    table["name"], table["count"] = (
        np.array(["x", "y", "z"])[table.three.astype(int)],
        table.three * 2,
    )
    rows = spark.createDataFrame(table.assign(label=(table.three > 0) * 1.0))
    rows = StringIndexer(inputCol="job", outputCol="code").fit(rows).transform(rows)
    rows = VectorAssembler(inputCols=["age", "score"], outputCol="numbers").transform(rows)
    return VectorAssembler(inputCols=["age", "code"], outputCol="features").transform(rows).cache()


def assert_agree(ours, theirs, frame, atol=1e-9):
    tables = [model.transform(frame).toPandas().sort_values("id") for model in (ours, theirs)]
    if tables[0].prediction.dtype == object:
        assert list(tables[0].prediction) == list(tables[1].prediction)
    else:
        np.testing.assert_allclose(*(table.prediction for table in tables), atol=atol)
    if "probability" in tables[0]:
        np.testing.assert_allclose(
            *([v.toArray() for v in t.probability] for t in tables), atol=atol
        )


@pytest.mark.parametrize(
    "estimator",
    [
        pytest.param(
            RandomForestClassifier(numTrees=5, labelCol="three"), marks=pytest.mark.contract
        ),
        RandomForestClassifier(
            numTrees=5, impurity="entropy", thresholds=[0.27, 0.73], leafShrinkage=0
        ),
        RandomForestRegressor(numTrees=5, labelCol="score", varianceCol="variance"),
        pytest.param(SGDClassifier(featuresCol="numbers"), marks=pytest.mark.contract),
        SGDClassifier(featuresCol="numbers", loss="hinge"),
        SGDRegressor(featuresCol="numbers", labelCol="count", loss="poisson"),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_a_model_of_vectors_becomes_mllibs_own(estimator, frame):
    model = estimator.fit(frame)
    native = model.toMLlib()
    assert type(native).__module__ in ("pyspark.ml.classification", "pyspark.ml.regression")
    assert_agree(model, native, frame)
    if hasattr(model, "featureImportances"):
        np.testing.assert_allclose(
            native.featureImportances.toArray(), model.featureImportances.toArray(), atol=1e-5
        )


@pytest.mark.parametrize(
    "estimator",
    [
        pytest.param(
            RandomForestClassifier(**COLUMNS, numTrees=5, labelCol="name"),
            marks=pytest.mark.contract,
        ),
        SGDClassifier(**COLUMNS, labelCol="name"),
        SGDRegressor(**COLUMNS, labelCol="score"),
        MultilayerPerceptronClassifier(
            **COLUMNS, activation="sigmoid", hiddenLayers=[4, 3], maxIter=5
        ),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_a_model_of_plain_columns_becomes_a_pipeline(estimator, frame, tmp_path):
    odd = frame.withColumn(
        "job", F.when(frame.id % 9 == 0, "new").when(frame.id % 9 > 1, frame.job)
    )
    model = estimator.fit(frame)
    native = model.toMLlib()
    if isinstance(estimator, RandomForestClassifier):
        native.save(str(tmp_path / "native"))
        native = PipelineModel.load(str(tmp_path / "native"))
    assert_agree(model, native, odd, atol=1e-5)


@pytest.mark.parametrize(
    ("estimator", "reason"),
    [
        (
            RandomForestClassifier(featuresCols=["gaps"], numTrees=1),
            "missing values in 1 of its features",
        ),
        (SGDClassifier(featuresCols=["gaps"]), "missing values in 1 of its features"),
        (SGDClassifier(featuresCols=["age"], labelCol="sign"), "its classes are -1.0, 1.0"),
        (SGDClassifier(featuresCols=["age"], labelCol="three", loss="hinge"), "only two classes"),
        (SGDClassifier(), "has nominal features"),
        (MultilayerPerceptronClassifier(featuresCols=["age"], maxIter=1), "activation='sigmoid'"),
    ],
)
def test_what_mllib_cannot_express_is_refused(estimator, reason, frame):
    rows = frame.withColumns({"gaps": F.when(frame.id > 9, frame.age), "sign": frame.label * 2 - 1})
    with pytest.raises(ValueError, match=f"MLlib cannot express this model: .*{reason}"):
        estimator.fit(rows).toMLlib()


def test_a_tree_too_deep_for_mllibs_stack_is_refused(spark):
    rows = [(Vectors.sparse(1200, {at: 1.0}), at % 2) for at in range(1200)]
    frame = spark.createDataFrame(rows, ["features", "label"])
    model = RandomForestClassifier(numTrees=1, bootstrap=False).fit(frame)
    with pytest.raises(ValueError, match=r"600 levels deep.*Set maxDepth"):
        model.toMLlib()


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        pytest.param(
            RandomForestClassificationModel,
            lambda: classification.RandomForestClassifier(numTrees=3, labelCol="three"),
            marks=pytest.mark.contract,
        ),
        (
            RandomForestClassificationModel,
            lambda: classification.RandomForestClassifier(numTrees=3).setThresholds([0.21, 0.79]),
        ),
        (
            RandomForestRegressionModel,
            lambda: regression.RandomForestRegressor(numTrees=3, labelCol="score"),
        ),
        (
            SGDClassificationModel,
            lambda: classification.LogisticRegression(threshold=0.8, maxIter=3),
        ),
        (
            SGDClassificationModel,
            lambda: classification.LogisticRegression(family="multinomial", maxIter=3),
        ),
        (
            SGDClassificationModel,
            lambda: classification.LogisticRegression(labelCol="three", maxIter=3),
        ),
        (SGDClassificationModel, lambda: classification.LinearSVC(maxIter=3)),
        (SGDRegressionModel, lambda: regression.LinearRegression(labelCol="score")),
    ],
)
def test_mllibs_models_are_taken_over(kind, make, frame, spark):
    native = make().fit(frame)
    model = kind.fromMLlib(native)
    if hasattr(model, "featureImportances"):
        np.testing.assert_allclose(
            model.featureImportances.toArray(), native.featureImportances.toArray(), atol=1e-5
        )
        ages = [np.nan, *model._predictor.binning.thresholds]
        odd = [(at, Vectors.dense(age, [0, 1, 2, 7][at % 4])) for at, age in enumerate(ages)]
        frame = spark.createDataFrame(odd, ["id", "features"])
    assert_agree(model, native, frame)


def test_a_wrong_kind_is_refused_by_name():
    with pytest.raises(TypeError, match="takes a LinearRegressionModel of pyspark"):
        SGDRegressionModel.fromMLlib(SGDRegressor())


@pytest.mark.parametrize("kind", CLASSIFIERS + REGRESSORS)
def test_a_saved_model_scores_in_plain_python(kind, frame, tmp_path):
    model = quick(kind, **COLUMNS).fit(frame)
    model.save(tmp_path / "model")
    alone, rows = local.load(tmp_path / "model"), people(300)
    found = (alone.predictProbability if kind in CLASSIFIERS else alone.predict)(rows)
    np.testing.assert_allclose(found, main_output(model, frame), atol=1e-6)
    assert alone.featureNames == model.featureNames


def test_plain_python_needs_no_pyspark_and_keeps_thresholds(frame, tmp_path):
    model = quick(RandomForestClassifier, **COLUMNS, labelCol="name", thresholds=[0.1, 1, 1]).fit(
        frame
    )
    model.save(tmp_path / "model")
    command = [sys.executable, "-c", WITHOUT_PYSPARK, str(tmp_path / "model")]
    assert subprocess.check_output(command, text=True).strip() == model.predict([70, "b"])
    assert list(local.load(tmp_path / "model").predict(people(300))) == list(
        values_of(model.transform(frame))
    )


def test_plain_python_reads_the_vectors_that_spark_wrote_or_their_columns(frame, tmp_path):
    import pyarrow.parquet

    model = quick(RandomForestRegressor, featuresCol="numbers").fit(frame)
    model.save(tmp_path / "model")
    frame.orderBy("id").coalesce(1).write.parquet(str(tmp_path / "rows"))
    table = pyarrow.parquet.read_table(tmp_path / "rows")
    for rows in (table, pd.read_parquet(tmp_path / "rows"), table.select(["score", "age"])):
        np.testing.assert_array_equal(
            local.load(tmp_path / "model").predict(rows), main_output(model, frame)
        )


def test_plain_python_names_what_is_wrong_with_a_path(frame, tmp_path):
    with pytest.raises(FileNotFoundError, match="Nothing is saved"):
        local.load(tmp_path / "nothing")
    SGDRegressor().save(tmp_path / "estimator")
    with pytest.raises(TypeError, match="not a fitted model"):
        local.load(tmp_path / "estimator")
    SGDRegressor(**COLUMNS).fit(frame).save(tmp_path / "model")
    (file,) = (tmp_path / "model" / "data").glob("*.parquet")
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(ValueError, match="damaged or incomplete"):
        local.load(tmp_path / "model")
