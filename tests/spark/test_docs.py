"""The Python blocks in the docs run as they are written, and the lists in them are whole."""

import importlib
import inspect
import re
from pathlib import Path

import pytest
from pyspark.sql import functions as F

from tests.spark.helpers import people

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"```python\n(.*?)```", re.DOTALL)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if BLOCK.search(page.read_text())
]


@pytest.mark.classic
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_runs(spark, page, tmp_path, monkeypatch):
    from sparkml_ext.classification import SGDClassifier

    monkeypatch.chdir(tmp_path)
    rows = spark.createDataFrame(people()).withColumnsRenamed({"label": "income", "score": "hours"})
    rows.write.parquet(str(tmp_path / "events"))
    names = {
        "spark": spark,
        "train": rows,
        "test": rows,
        "model": SGDClassifier(featuresCols=["age", "job"], labelCol="income").fit(rows),
        "points": rows.select(F.array("hours").alias("features"), F.col("income").alias("label")),
        "events": spark.readStream.schema(rows.schema).parquet(str(tmp_path / "events")),
    }
    for code in BLOCK.findall(page.read_text()):
        exec(re.sub(r'"(models|state)/', rf'"{tmp_path}/\1/', code), names)
    assert names["model"].numFeatures > 0


COUNTERPARTS = {
    "SGDClassifier": ["LogisticRegression", "LinearSVC"],
    "SGDRegressor": ["LinearRegression"],
}


@pytest.mark.classic
@pytest.mark.parametrize("module", ["classification", "regression", "evaluation"])
def test_each_param_that_differs_from_mllibs_is_listed(spark, module):
    def defaults(kind):
        instance = kind()
        return {p.name: instance._defaultParamMap.get(p) for p in instance.params}

    ours, theirs = (importlib.import_module(f"{p}.{module}") for p in ("sparkml_ext", "pyspark.ml"))
    differing = set()
    for name in (name for name in ours.__all__ if not name.endswith("Model")):
        for other in filter(vars(theirs).get, COUNTERPARTS.get(name, [name])):
            own, mllibs = defaults(getattr(ours, name)), defaults(getattr(theirs, other))
            differing |= {key for key, value in mllibs.items() if own.get(key, "absent") != value}
    listed = set(re.findall(r"\w+", (ROOT / "docs/from-mllib.md").read_text()))
    assert differing and differing <= listed


@pytest.mark.parametrize("module", ["classification", "regression", "evaluation", "streaming"])
def test_help_lists_what_can_be_set(module):
    module = importlib.import_module(f"sparkml_ext.{module}")
    for name in (name for name in module.__all__ if not name.endswith(("Report", "Error"))):
        kind = getattr(module, name)
        wanted = ["predictionCol"] if name.endswith("Model") else inspect.signature(kind).parameters
        assert all(f"{param} :" in kind.__doc__ for param in wanted), name
