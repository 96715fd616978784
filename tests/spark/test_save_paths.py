"""What an overwrite may delete, what a crash in it leaves, and unusual paths."""

import shutil
from pathlib import Path

import pytest
from pyspark.ml import PipelineModel
from pyspark.ml.feature import Binarizer

from sparkml_ext import local
from sparkml_ext._spark.files import files_of
from sparkml_ext.classification import SGDClassificationModel, SGDClassifier

MODEL_DIRECTORY = Path(__file__).parents[1] / "stored" / "SGDClassificationModel"

pytestmark = pytest.mark.contract


@pytest.fixture
def model(spark):
    return SGDClassificationModel.load(MODEL_DIRECTORY)


def list_files(directory):
    return sorted(path for path in directory.rglob("*") if path.is_file())


@pytest.mark.parametrize("name", ["notes.txt", "data/part-00000.csv", "metadata/columns.json"])
def test_overwrite_refuses_a_directory_without_a_model(model, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"owner": "user"}')
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(FileExistsError, match="no readable metadata"):
            model.write().overwrite().save(path)
    assert list_files(tmp_path) == [tmp_path / name]


def test_overwrite_fills_an_empty_directory_and_keeps_files_beside_a_model(model, tmp_path):
    SGDClassifier(initialModel=model).write().overwrite().save(tmp_path)
    assert SGDClassifier.load(tmp_path).getInitialModel().intercept == model.intercept
    (tmp_path / "notes.txt").write_text("mine")
    model.write().overwrite().save(tmp_path)
    assert SGDClassificationModel.load(tmp_path).intercept == model.intercept
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert not (tmp_path / "data-initialModel" / "metadata").exists()


@pytest.mark.classic
def test_overwrite_replaces_a_saved_mllib_instance(model, tmp_path):
    Binarizer().save(str(tmp_path / "model"))
    model.write().overwrite().save(tmp_path / "model")
    assert SGDClassificationModel.load(tmp_path / "model").intercept == model.intercept


def test_model_loads_after_each_crash_while_metadata_is_replaced(
    spark, model, tmp_path, monkeypatch
):
    path, files = shutil.copytree(MODEL_DIRECTORY, tmp_path / "model"), files_of(spark)
    write_metadata = files.write_metadata
    # Each crash starts from what the one before it left.
    crashes = [("metadata-b", "prediction"), ("metadata", "second"), ("metadata", "second")]
    for version, (failing_name, expected) in zip(
        ["first", "second", "third"], crashes, strict=True
    ):

        def write_or_crash(session, directory, metadata, name, failing_name=failing_name):
            if name == failing_name:  # Spark deletes the directory before it writes
                shutil.rmtree(path / name, ignore_errors=True)
                raise ConnectionError
            write_metadata(session, directory, metadata, name)

        with monkeypatch.context() as patch, pytest.raises(ConnectionError):
            patch.setattr(files, "write_metadata", write_or_crash)
            model.setPredictionCol(version).write().overwrite().save(path)
        assert SGDClassificationModel.load(path).getPredictionCol() == expected
        assert local.load(path).classes == model.classes
    model.write().overwrite().save(path)
    assert SGDClassificationModel.load(path).getPredictionCol() == "third"


@pytest.mark.parametrize("path", ["run:1", "2024-01-01T10:00:00/model"])
def test_relative_path_with_a_colon_follows_the_working_directory(
    model, tmp_path, monkeypatch, path
):
    monkeypatch.chdir(tmp_path)
    model.save(path)
    model.write().overwrite().save(path)
    assert SGDClassificationModel.load(path).intercept == model.intercept
    assert local.load(path).classes == local.load(tmp_path / path).classes == model.classes


@pytest.mark.classic
def test_relative_pipeline_path_keeps_its_stages_in_one_directory(
    spark, model, tmp_path, monkeypatch
):
    (tmp_path / "python").mkdir()
    monkeypatch.chdir(tmp_path / "python")
    hadoop = spark._jvm.org.apache.hadoop.fs
    file_system = hadoop.FileSystem.get(spark._jsc.hadoopConfiguration())
    working_directory = file_system.getWorkingDirectory()
    file_system.setWorkingDirectory(hadoop.Path(str(tmp_path / "jvm")))
    try:
        PipelineModel([model]).save("pipeline")
        assert PipelineModel.load("pipeline").stages[0].intercept == model.intercept
    finally:
        file_system.setWorkingDirectory(working_directory)
    assert not list_files(tmp_path / "python")
