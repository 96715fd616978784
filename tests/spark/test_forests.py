"""Forests on Spark's runners."""

import numpy as np
import pandas as pd
import pytest

from sparkml_ext._core.runner import Blocks
from sparkml_ext._training import reading
from sparkml_ext._training.forest import whole_trees
from sparkml_ext.classification import RandomForestClassifier
from sparkml_ext.regression import RandomForestRegressor
from tests.local import messy
from tests.spark.helpers import main_output, people, values_of

FEATURES = ["x0", "x1", "x2", "x3", "few", "many"]


@pytest.fixture(scope="module")
def frame(spark):
    (numbers, few, many), signal = messy(2000)
    table = pd.DataFrame(numbers).add_prefix("x").assign(few=few, many=many, score=signal)
    table = table.assign(id=table.index, label=np.digitize(signal, [0, 1]), w=table.index % 3 + 0.5)
    return spark.createDataFrame(table)


@pytest.mark.contract
@pytest.mark.parametrize(
    ("kind", "label"), [(RandomForestClassifier, "label"), (RandomForestRegressor, "score")]
)
def test_every_mode_gives_the_same_predictions(frame, monkeypatch, kind, label):
    estimator = kind(featuresCols=FEATURES, labelCol=label, weightCol="w", numTrees=3, maxDepth=5)
    expected = main_output(estimator.fit(frame), frame)
    monkeypatch.setattr(reading, "SMALL_INPUT_BYTES", 0)
    monkeypatch.setattr(whole_trees, "_NOT_WORTH_A_JOB", 0)
    modes = {
        "whole trees": {},
        "rounds": {"maxLocalMemoryInMB": 0, "cacheNodeIds": True, "checkpointInterval": 2},
        "rounds, then subtrees": {"maxLocalMemoryInMB": 0.05},
    }
    for mode, params in modes.items():
        model = estimator.copy().setParams(**params).fit(frame.repartition(5))
        assert model.summary.mode == mode
        np.testing.assert_array_equal(main_output(model, frame), expected)


@pytest.mark.classic
def test_checkpoints_are_written_and_removed(spark, frame, tmp_path, monkeypatch):
    context, most = spark.sparkContext, []
    context.setCheckpointDir(str(tmp_path))
    collect = Blocks.collect

    def watched(*arguments):
        most.append(len(list(tmp_path.glob("*/rdd-*"))))
        return collect(*arguments)

    monkeypatch.setattr(Blocks, "collect", watched)
    cached = set(context._jsc.getPersistentRDDs())
    params = {"maxLocalMemoryInMB": 0, "cacheNodeIds": True, "checkpointInterval": 2}
    try:
        RandomForestClassifier(featuresCols=FEATURES, numTrees=1, maxDepth=8, **params).fit(frame)
    finally:
        getattr(context._jsc.sc(), "checkpointDir_$eq")(context._jvm.scala.Option.empty())
    assert max(most) == 1
    assert not list(tmp_path.glob("*/rdd-*"))
    assert set(context._jsc.getPersistentRDDs()) == cached


def test_the_model_shows_its_trees(spark):
    rows = spark.createDataFrame(people())
    model = RandomForestClassifier(
        featuresCols=["id", "age", "job"], numTrees=3, maxDepth=2, leafCol="leaves"
    ).fit(rows)
    assert model.totalNumNodes == sum(tree.numNodes for tree in model.trees) <= 21
    assert model.toDebugString.count("Predict:") == (model.totalNumNodes + 3) / 2
    assert model.featureImportances.toArray().argmin() == 0
    row = [0, 45.0, "a"]
    assert model.predictRaw(row)[1] == pytest.approx(
        sum(t.predictProbability(row)[1] for t in model.trees)
    )
    assert set(values_of(model.transform(rows), "leaves").ravel()) == {0, 1, 2, 3}
