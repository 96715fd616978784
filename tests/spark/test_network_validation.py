"""A network's validation split and outlier filter, on executors."""

import numpy as np
import pytest

from sparkml_ext._training import reading
from sparkml_ext._training.neural import shards
from sparkml_ext.regression import MultilayerPerceptronRegressor


@pytest.mark.contract
def test_executors_hold_out_the_same_rows_as_the_driver(spark, monkeypatch):
    frame = spark.range(0, 1500, 1, 2).selectExpr(
        "if(id = 7, 1e9, sin(id)) as x", "sin(id) + cos(3 * id) as label"
    )
    estimator = MultilayerPerceptronRegressor(
        featuresCols=["x"], hiddenLayers=[4], maxIter=2, numWorkers=2
    )
    expected = estimator.fit(frame)
    monkeypatch.setattr(reading, "SMALL_INPUT_BYTES", 0)
    monkeypatch.setattr(shards, "_NOT_WORTH_A_JOB", 0)
    model = estimator.fit(frame)
    assert model.summary.outlierRows == 1
    assert model.summary.validationHistory == pytest.approx(expected.summary.validationHistory)
    np.testing.assert_allclose(model.weights, expected.weights, atol=1e-5)
