"""The Databricks notebook's cells, and MLflow, on a local store."""

from types import SimpleNamespace

import pytest
from pyspark.ml import Pipeline
from pyspark.ml.feature import SQLTransformer

from sparkml_ext.classification import RandomForestClassifier
from sparkml_ext.regression import SGDRegressor
from tests.slow.test_installed import ROOT, python
from tests.spark.helpers import people, values_of

pytestmark = pytest.mark.slow

LOAD = """
import sys, mlflow
from sparkml_ext.session import getSession
from tests.spark.helpers import people, values_of
rows = getSession().createDataFrame(people())
print(values_of(mlflow.spark.load_model(sys.argv[1]).transform(rows)).tolist())
print(list(mlflow.pyfunc.load_model(sys.argv[1]).predict(people())))
"""


@pytest.fixture
def mlflow(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    for name in ("SPARKML_TEMP_DFS_PATH", "MLFLOW_DFS_TMP", "MLFLOW_EXPERIMENT_ID"):
        monkeypatch.setenv(name, "")  # so that it is put back afterwards
        monkeypatch.delenv(name)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.chdir(tmp_path)
    import mlflow

    mlflow.set_experiment("test")
    return mlflow


@pytest.mark.contract
def test_the_cells_run(spark, mlflow, tmp_path, capsys):
    pages, shown = [], []
    widgets = SimpleNamespace(text=lambda *_: None, get=lambda _: str(tmp_path))
    names = {
        "spark": spark,
        "dbutils": SimpleNamespace(
            widgets=widgets, library=SimpleNamespace(restartPython=lambda: None)
        ),
        "displayHTML": pages.append,
        "display": lambda value: shown.append(
            value.collect() if hasattr(type(value), "collect") else value
        ),
    }
    for cell in (
        (ROOT / "examples" / "databricks_tour.py").read_text().split("# COMMAND ----------")
    ):
        exec(cell, names)
    assert (len(pages), len(shown)) == (3, 3)
    assert mlflow.last_active_run().data.metrics["areaUnderROC"] > 0.9
    assert capsys.readouterr().out.endswith("high\n")


@pytest.mark.classic
def test_a_logged_pipeline_loads_in_a_new_process(spark, mlflow):
    rows = spark.createDataFrame(people())
    stages = [
        SQLTransformer(statement="SELECT *, age / 10 AS decades FROM __THIS__"),
        SGDRegressor(featuresCols=["decades"], labelCol="score", predictionCol="guess"),
        RandomForestClassifier(featuresCols=["guess", "job"], numTrees=5),
    ]
    model = Pipeline(stages=stages).fit(rows)
    with mlflow.start_run():
        uri = mlflow.spark.log_model(model, "model", pip_requirements=["pyspark"]).model_uri
    assert (
        python("-c", LOAD, uri).splitlines()[-2:]
        == [str(values_of(model.transform(rows)).tolist())] * 2
    )
