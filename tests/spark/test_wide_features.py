"""Wide sparse vectors and wide outputs on Spark."""

import numpy as np
import pytest
from pyspark.ml.feature import HashingTF
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F

from sparkml_ext import local
from sparkml_ext.classification import MultilayerPerceptronClassifier, SGDClassifier
from sparkml_ext.regression import SGDRegressor


def hash_documents(spark, width):
    random = np.random.default_rng(0)
    rows = [
        ([f"topic{row % 2}", *(f"word{word}" for word in random.integers(0, 50, 5))], row % 2)
        for row in range(200)
    ]
    documents = spark.createDataFrame(rows, "words array<string>, label int")
    return HashingTF(inputCol="words", outputCol="features", numFeatures=width).transform(documents)


@pytest.mark.parametrize(
    "estimator_class", [SGDClassifier, MultilayerPerceptronClassifier], ids=["linear", "network"]
)
def test_maximum_width_fits_scores_and_saves(estimator_class, spark, tmp_path):
    documents = hash_documents(spark, 2**24)
    model = estimator_class(regParam=0.001).fit(documents)
    rows = model.transform(documents).collect()
    assert all(row.prediction == row.label for row in rows)
    assert model.numFeatures == 2**24
    model.save(str(tmp_path / "model"))
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < 200_000
    actual = local.load(tmp_path / "model").predictProbability(rows[0].features)
    np.testing.assert_allclose(actual, rows[0].probability, atol=1e-6)


def test_coefficients_and_mllib_export_have_the_nominal_layout(spark):
    documents = hash_documents(spark, 2**15)
    model = SGDClassifier(regParam=0.01).fit(documents)
    rows = model.toMLlib().transform(documents).collect()
    expected = [model.predictRaw(row.features)[1] for row in rows]
    np.testing.assert_allclose([row.rawPrediction[1] for row in rows], expected)
    margins = [row.features.dot(model.coefficients) + model.intercept for row in rows]
    np.testing.assert_allclose(margins, expected)
    assert len(model.featureNames) == model.coefficientMatrix.numCols == 2**15


@pytest.mark.contract
def test_outputs_of_several_blocks_stay_with_their_rows(spark):
    width, row_count = 10_000, 250  # two blocks of contributions
    rows = [
        (row, None if row % 100 == 7 else Vectors.sparse(width, {row % 5: row}))
        for row in range(row_count)
    ]
    frame = spark.createDataFrame(rows, ["label", "features"]).coalesce(1)
    model = SGDRegressor(contributionsCol="shares", handleInvalid="skip").fit(frame)
    total = sum(F.col("shares")[index] for index in [*range(5), width])
    scored = model.transform(frame).select("label", "prediction", total).collect()
    expected = [[row, *[np.nan if vector is None else row] * 2] for row, vector in rows]
    np.testing.assert_allclose(np.array(scored, float), expected, atol=0.5)
