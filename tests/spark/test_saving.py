"""Saved models and tuners."""

import json

import numpy as np
import pytest
from pyspark.ml import Pipeline
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.tuning import (
    CrossValidator,
    CrossValidatorModel,
    ParamGridBuilder,
    TrainValidationSplit,
    TrainValidationSplitModel,
)

from sparkml_ext._spark.files import files_of
from sparkml_ext.classification import (
    RandomForestClassificationModel,
    RandomForestClassifier,
    SGDClassifier,
)
from sparkml_ext.evaluation import ClassificationEvaluator
from sparkml_ext.regression import RandomForestRegressionModel
from tests.spark.helpers import people, values_of


@pytest.fixture(scope="module")
def frame(spark):
    return spark.createDataFrame(people())


@pytest.fixture(scope="module")
def models(frame):
    return [
        RandomForestClassifier(featuresCols=["age", "job"], numTrees=n).fit(frame) for n in (2, 3)
    ]


def edit_metadata(path, change):
    (file,) = (path / "metadata").glob("part-*")
    metadata = json.loads(file.read_text())
    change(metadata)
    file.write_text(json.dumps(metadata))
    file.with_name(f".{file.name}.crc").unlink(missing_ok=True)


@pytest.mark.contract
def test_an_overwrite_is_asked_for_and_a_failed_one_spares_the_old_model(
    spark, models, tmp_path, monkeypatch
):
    path = tmp_path / "a model"
    models[0].save(path)
    with pytest.raises(FileExistsError, match="overwrite"):
        models[1].save(path)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(files_of(spark), "write_metadata", lambda *_: 1 / 0)
        models[1].write().overwrite().save(path)
    assert RandomForestClassificationModel.load(path).getNumTrees == 2
    models[1].write().overwrite().save(path)
    assert RandomForestClassificationModel.load(path).getNumTrees == 3
    assert [child.name for child in tmp_path.iterdir()] == ["a model"]


def test_what_cannot_be_loaded_says_why(models, tmp_path):
    path = tmp_path / "model"
    with pytest.raises(FileNotFoundError, match="Nothing is saved"):
        RandomForestClassificationModel.load(path)
    models[0].save(path)
    with pytest.raises(TypeError, match="not a RandomForestRegressionModel"):
        RandomForestRegressionModel.load(path)
    (file,) = (path / "data").glob("*.parquet")
    file.write_bytes(file.read_bytes()[:-50])
    with pytest.raises(ValueError, match="damaged or incomplete"):
        RandomForestClassificationModel.load(path)
    edit_metadata(path, lambda metadata: metadata["sparkmlExt"].update(format=99))
    with pytest.raises(ValueError, match="format 99 by a newer sparkml_ext"):
        RandomForestClassificationModel.load(path)


def test_an_estimator_keeps_its_params(frame, tmp_path):
    estimator = RandomForestClassifier(featuresCols=["age"], numTrees=2, classWeight={1: 5.0})
    estimator.save(tmp_path / "estimator")
    loaded = RandomForestClassifier.load(tmp_path / "estimator")
    assert loaded.fit(frame).toDebugString == estimator.fit(frame).toDebugString


@pytest.mark.classic
@pytest.mark.parametrize(
    ("tuner", "tuned"),
    [(CrossValidator, CrossValidatorModel), (TrainValidationSplit, TrainValidationSplitModel)],
)
def test_a_tuned_pipeline_is_saved_and_the_smallest_log_loss_wins(frame, tmp_path, tuner, tuned):
    forest = RandomForestClassifier(featuresCols=["ages", "job"], numTrees=20)
    search = tuner(
        estimator=Pipeline(stages=[VectorAssembler(inputCols=["age"], outputCol="ages"), forest]),
        estimatorParamMaps=ParamGridBuilder().addGrid(forest.maxDepth, [0, 4]).build(),
        evaluator=ClassificationEvaluator(metricName="logLoss"),
        parallelism=2,
        seed=0,
    ).fit(frame)
    assert search.bestModel.stages[-1].getMaxDepth() == 4
    search.save(str(tmp_path / "search"))
    loaded = tuned.load(str(tmp_path / "search"))
    np.testing.assert_array_equal(
        *(values_of(m.transform(frame), "probability") for m in (search, loaded))
    )
    assert loaded.getEvaluator().getMetricName() == "logLoss"


@pytest.mark.contract
def test_a_directory_of_other_files_is_not_saved_into(spark, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "mine.csv").write_text("1")
    with pytest.raises(FileExistsError):
        SGDClassifier().save(tmp_path)
    assert (tmp_path / "data" / "mine.csv").exists()


@pytest.mark.contract
def test_a_path_is_not_a_pattern(spark, tmp_path):
    model = SGDClassifier(featuresCols=["age"]).fit(spark.createDataFrame(people()))
    model.save(tmp_path / "m[1] {a,b}")
    assert type(model).load(tmp_path / "m[1] {a,b}").intercept == model.intercept


@pytest.mark.classic
def test_a_file_system_that_only_hadoop_knows(spark, models, tmp_path):
    spark.conf.set("fs.viewfs.mounttable.test.link./models", tmp_path.as_uri())
    path = "viewfs://test/models/forest"
    with pytest.raises(FileNotFoundError, match="Nothing is saved"):
        RandomForestClassificationModel.load(path)
    for model in models:
        model.write().overwrite().save(path)
    for place in (path, tmp_path / "forest"):
        assert RandomForestClassificationModel.load(place).toDebugString == models[1].toDebugString
    assert spark.read.parquet(f"{path}/data-b").columns == ["chunk", "bytes"]
    spark.conf.unset("fs.viewfs.mounttable.test.link./models")
