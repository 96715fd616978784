"""`fitMultiple`, and Spark's tuners on top of it."""

import logging

import numpy as np
import pytest
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder

from sparkml_ext.classification import (
    MultilayerPerceptronClassifier,
    RandomForestClassifier,
    SGDClassifier,
)
from sparkml_ext.evaluation import ClassificationEvaluator
from tests.spark.helpers import main_output, people

COLUMNS = {"featuresCols": ["age", "job"]}


@pytest.fixture(scope="module")
def frame(spark):
    table = people(600)
    return spark.createDataFrame(
        table.assign(label=np.where(table.id % 7, table.label, 1 - table.label))
    )


def grid_of(estimator, **choices):
    builder = ParamGridBuilder()
    for name, values in choices.items():
        builder.addGrid(estimator.getParam(name), values)
    return builder.build()


def logged(caplog, words):
    return sum(words in record.getMessage() for record in caplog.records)


def test_a_grid_of_forests_shares_rows_and_trees_and_gives_the_separate_fits(frame, caplog):
    forest = RandomForestClassifier(**COLUMNS)
    grid = grid_of(forest, numTrees=[1, 3, 6], maxBins=[8, 255], computeOob=[True])
    with caplog.at_level(logging.INFO, "sparkml_ext"):
        models = dict(forest.fitMultiple(frame, grid))
    assert [logged(caplog, words) for words in ("reading", "binning", "0 of 6", "0 of 3")] == [
        1,
        2,
        2,
        0,
    ]
    for index, params in enumerate(grid):
        alone = forest.fit(frame, params)
        assert models[index].toDebugString == alone.toDebugString
        assert models[index].summary.oob.accuracy == alone.summary.oob.accuracy
        assert models[index].getMaxBins() == params[forest.maxBins]


def test_a_grid_may_change_what_is_read(frame):
    forest = RandomForestClassifier(**COLUMNS, numTrees=2)
    models = forest.fit(frame, grid_of(forest, featuresCols=[["age"], ["job"], ["age"]]))
    assert [model.featureNames for model in models] == [["age"], ["job"], ["age"]]


@pytest.mark.parametrize(
    "estimator",
    [SGDClassifier(**COLUMNS, tol=1e-9), MultilayerPerceptronClassifier(**COLUMNS, maxIter=3)],
)
def test_a_grid_of_penalties_gives_the_separate_fits(frame, estimator):
    grid = grid_of(estimator, regParam=[0.001, 0.1, 0.01])
    for index, model in estimator.fitMultiple(frame, grid):
        alone = estimator.fit(frame, grid[index])
        np.testing.assert_allclose(
            model.predictProbability([35, "b"]), alone.predictProbability([35, "b"]), atol=1e-4
        )


@pytest.mark.contract
def test_cross_validation_on_two_threads(frame):
    forest = RandomForestClassifier(**COLUMNS, numTrees=5)
    grid, evaluator = (
        grid_of(forest, maxDepth=[0, 3]),
        ClassificationEvaluator(metricName="logLoss"),
    )
    search = CrossValidator(
        estimator=forest,
        estimatorParamMaps=grid,
        evaluator=evaluator,
        numFolds=2,
        parallelism=2,
        seed=0,
    )
    best = search.fit(frame).bestModel
    np.testing.assert_array_equal(
        main_output(best, frame), main_output(forest.fit(frame, grid[1]), frame)
    )
