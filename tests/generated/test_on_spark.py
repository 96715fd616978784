"""The few checks that need a JVM: every column type, executors, and MLlib itself."""

import datetime
from unittest import mock

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from pyspark.ml import classification as mllib_classification
from pyspark.ml import evaluation as mllib_evaluation
from pyspark.ml import regression as mllib_regression
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.functions import array_to_vector
from pyspark.ml.linalg import Vectors

from sparkml_ext import local
from sparkml_ext._training import reading
from sparkml_ext._training.linear import objective
from sparkml_ext.evaluation import BinaryClassificationEvaluator, RegressionEvaluator
from tests.generated.fitting import ESTIMATORS
from tests.generated.tables import sample_from, seeds, table_specs
from tests.spark.helpers import main_output, values_of

# Shrinking would run hundreds of Spark jobs.
few_examples = settings(max_examples=2, phases=[Phase.generate])

# SQL that derives each type from a standard normal column, {0}.
COLUMN_TYPES = {
    "byte": "cast({0} * 10 AS byte)",
    "short": "cast({0} * 1000 AS short)",
    "int": "cast({0} * 1e6 AS int)",
    "long": "cast({0} * 1e12 AS long)",
    "float": "cast(round({0}, 1) AS float)",
    "double": "{0}",
    "decimal": "cast({0} * 100 AS decimal(20, 3))",
    "boolean": "{0} > 0",
    "date": "date_add(DATE '2021-03-01', cast({0} * 300 AS int))",
    "timestamp": "timestamp_micros(cast(1.6e15 + {0} * 1e13 AS long))",
    "timestamp_ntz": "cast(timestamp_micros(cast(1.6e15 + {0} * 1e13 AS long)) AS timestamp_ntz)",
    "string": "concat('größe ', cast({0} * 2 AS int))",
    "code": "cast({0} * 2 AS int)",
    "float_array": "array(cast({0} AS float), 0F)",
    "int_array": "array(cast({0} * 3 AS int), 1)",
    "dense_vector": "array(nvl({0}, 0D), 1D)",
    "sparse_vector": "greatest({0}, 0D)",
}
CLASS_LABEL_TYPES = {
    "string": "concat('class ', cast({0} AS int))",
    "double": "double({0} > 0)",
    "int": "1 + int({0} > 0)",
    "long": "cast({0} AS long) * 1000000000000",
    "decimal": "cast(signum({0}) AS decimal(5, 0))",
    "boolean": "{0} > 0",
}
REGRESSION_LABEL_TYPES = ("float", "double", "int", "long", "decimal", "boolean")
QUICK_PARAMS = {"forest": {"numTrees": 5}, "linear": {}, "network": {"maxIter": 3}}


def build_typed_frame(spark, seed, null_fraction, label_sql):
    random = np.random.default_rng(seed)
    values = pd.DataFrame(random.normal(size=(120, len(COLUMN_TYPES))), columns=list(COLUMN_TYPES))
    signal = values.sum(axis=1) / 4
    values = values.mask(random.random(values.shape) < null_fraction)
    frame = spark.createDataFrame(values.assign(signal=signal, id=range(len(values))))
    expressions = [
        sql.format(f"nanvl(`{name}`, NULL)") + f" AS `{name}`" for name, sql in COLUMN_TYPES.items()
    ]
    frame = frame.selectExpr(
        "id", label_sql.format("signal") + " AS label", "0D AS zero", *expressions
    )
    assembler = VectorAssembler(inputCols=["sparse_vector"] + ["zero"] * 6, outputCol="assembled")
    frame = assembler.transform(frame)
    vectors = {"dense_vector": array_to_vector("dense_vector"), "sparse_vector": frame.assembled}
    return frame.withColumns(vectors).drop("assembled").localCheckpoint()


def convert_to_onnx_input(name, value):
    """Follow the table of inputs in docs/deployment.md."""
    if name in ("string", "code"):
        return str(value)
    if isinstance(value, datetime.date):
        return value.timestamp() if name == "timestamp" else pd.Timestamp(value).timestamp()
    return np.array(value.toArray() if name.endswith("vector") else value, float)


@pytest.mark.parametrize("family", ESTIMATORS)
@few_examples
@given(data=st.data(), seed=seeds, null_fraction=st.sampled_from([0.1, 0.0, 0.5]))
def test_transform_equals_loaded_local_and_onnx(
    spark, tmp_path_factory, family, data, seed, null_fraction
):
    is_classification = data.draw(st.sampled_from([True, False]))
    label_sqls = [COLUMN_TYPES[name] for name in REGRESSION_LABEL_TYPES]
    label_sql = data.draw(
        sample_from(CLASS_LABEL_TYPES.values() if is_classification else label_sqls)
    )
    names = data.draw(st.permutations(list(COLUMN_TYPES)))
    estimator = ESTIMATORS[family][is_classification](
        featuresCols=names, categoricalCols=["code"], **QUICK_PARAMS[family]
    )
    model = estimator.fit(build_typed_frame(spark, seed, null_fraction, label_sql))
    frame = build_typed_frame(spark, seed + 1, 0.1, label_sql)
    path = tmp_path_factory.mktemp("generated") / "model"
    model.save(path)

    rows = sorted(model.transform(frame).collect(), key=lambda row: row.id)
    expected = np.array([row.probability if is_classification else row.prediction for row in rows])
    np.testing.assert_array_equal(main_output(type(model).load(path), frame), expected)

    local_model = local.load(path)
    predict = local_model.predictProbability if is_classification else local_model.predict
    inputs = {
        name: np.array([convert_to_onnx_input(name, row[name]) for row in rows]) for name in names
    }
    session = onnxruntime.InferenceSession(model.toOnnx().SerializeToString())
    tolerance = (1e-4 if family == "network" else 1e-9) * abs(expected).max()
    for actual in (
        predict([row.asDict() for row in rows]),
        [predict(row.asDict()) for row in rows],
        session.run(None, inputs)[-1],
    ):
        np.testing.assert_allclose(actual, expected, atol=tolerance)


def build_vector_frame(spark, table):
    """Classes become 0, 1, 2, ..., as MLlib needs them."""
    labels = table.labels
    labels = np.unique(labels, return_inverse=True)[1] if table.is_classification else labels
    columns = zip(np.column_stack(table.features), labels, table.row_weights, strict=True)
    rows = [
        (index, Vectors.dense(features), float(label), float(weight))
        for index, (features, label, weight) in enumerate(columns)
    ]
    return spark.createDataFrame(rows, ["id", "features", "label", "weight"]).localCheckpoint()


def mllib_specs(is_classification):
    return table_specs(
        is_classification,
        labels=["binary", "rare_positive"] if is_classification else ["normal", "heavy_tail"],
        columns=["outlier", "normal", "integer", "tiny", "heavy_tail", "collinear", "vector"],
        null_fractions=[0.0],
        weights=["integer", "none", "heavy_tail"],
        row_counts=[150],
    )


@pytest.mark.parametrize("family", ESTIMATORS)
@few_examples
@given(spec=mllib_specs(True) | mllib_specs(False))
def test_executors_and_driver_fit_equal_models(spark, family, spec):
    table = spec.build_table()
    frame = build_vector_frame(spark, table)
    estimator = ESTIMATORS[family][table.is_classification](
        weightCol="weight", **QUICK_PARAMS[family]
    )
    expected = main_output(estimator.fit(frame), frame)
    if family == "forest":
        estimator.setMaxLocalMemoryInMB(0.004)
    with (
        mock.patch.object(reading, "SMALL_INPUT_BYTES", 0),
        mock.patch.object(objective, "_NEARBY_BYTES", 0),
    ):
        actual = main_output(estimator.fit(frame), frame)
    tolerance = 0 if family == "forest" else 1e-4 * abs(expected).max()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


@pytest.mark.classic
@few_examples
@given(
    spec=mllib_specs(True),
    strength=st.sampled_from([0.1, 0.01]),
    l1_ratio=st.sampled_from([0.5, 0.0]),
)
def test_logistic_regression_and_auc_match_mllib(spark, spec, strength, l1_ratio):
    table = spec.build_table()
    assume(len(set(table.labels)) == 2)
    frame = build_vector_frame(spark, table)
    params = {"weightCol": "weight", "regParam": strength, "elasticNetParam": l1_ratio}
    model = ESTIMATORS["linear"][True](**params).fit(frame)
    reference = mllib_classification.LogisticRegression(**params).fit(frame)
    assert model.summary.objectiveHistory[-1] == pytest.approx(
        reference.summary.objectiveHistory[-1], rel=1e-3
    )
    scored = reference.transform(frame)
    options = {"weightCol": "weight", "rawPredictionCol": "probability", "numBins": 0}
    assert BinaryClassificationEvaluator(**options).evaluate(scored) == pytest.approx(
        mllib_evaluation.BinaryClassificationEvaluator(**options).evaluate(scored)
    )


@pytest.mark.classic
@few_examples
@given(spec=mllib_specs(False))
def test_regression_tree_and_rmse_match_mllib(spark, spec):
    frame = build_vector_frame(spark, spec.build_table())
    params = {"weightCol": "weight", "maxDepth": 3, "maxBins": 255}
    model = ESTIMATORS["forest"][False](
        numTrees=1, bootstrap=False, featureSubsetStrategy="all", **params
    ).fit(frame)
    scored = mllib_regression.DecisionTreeRegressor(**params).fit(frame).transform(frame)
    np.testing.assert_allclose(main_output(model, frame), values_of(scored), rtol=1e-4, atol=1e-4)
    assert RegressionEvaluator(weightCol="weight").evaluate(scored) == pytest.approx(
        mllib_evaluation.RegressionEvaluator(weightCol="weight").evaluate(scored)
    )
