"""examples/train.py on files as people save them."""

import sys

import numpy as np
import pytest
from sklearn.datasets import dump_svmlight_file

from examples import train
from sparkml_ext import local
from tests.spark.helpers import people

pytestmark = pytest.mark.slow

TABLE = people().round(2).replace({"job": {"a": 'a "b", é'}})[["age", "job", "score"]]
EUROPEAN = {"sep": ";", "decimal": ","}


@pytest.fixture
def run(spark, tmp_path, monkeypatch):
    def job(name, *options, label="score", kind="linear-regressor"):
        saved = tmp_path / f"model-{len(list(tmp_path.iterdir()))}"
        command = [tmp_path / name, label, kind, "--save", saved, *options]
        monkeypatch.setattr(sys, "argv", ["train.py", *map(str, command)])
        train.train(spark, train.arguments())
        return local.load(saved)

    yield job
    spark.conf.unset("spark.sql.csv.parser.columnPruning.enabled")


@pytest.mark.parametrize(
    ("saved_with", "options"),
    [
        ({}, []),
        ({"encoding": "utf-8-sig", "lineterminator": "\r\n"}, []),
        (EUROPEAN, ["--option", "sep=;", "--decimal", ","]),
        (
            {"sep": "\t", "encoding": "cp1252"},
            ["--option", r"sep=\t", "--option", "encoding=ISO-8859-1"],
        ),
        ({"encoding": "utf-16"}, ["--option", "encoding=UTF-16", "--option", "multiLine=true"]),
    ],
)
def test_a_csv_file_gives_the_model_of_the_table(run, tmp_path, saved_with, options):
    TABLE.to_csv(tmp_path / "rows.csv", index=False, **saved_with)
    np.testing.assert_allclose(run("rows.csv", *options).predict(TABLE), TABLE.score, atol=0.02)


@pytest.mark.parametrize(
    ("table", "saved_with", "options", "message"),
    [
        (TABLE, EUROPEAN, [], "another separator. Pass --option 'sep=;'"),
        (TABLE, {}, ["--option", "sep=;"], "another separator. Pass --option 'sep=,'"),
        (TABLE, EUROPEAN, ["--option", "sep=;"], "'age' holds .* pass --decimal ,"),
        (TABLE.assign(age=TABLE.age // 20 / 2), {"decimal": ","}, [], "pass --decimal ,"),
        (
            TABLE.assign(age=["999", "1.234"] * 100),
            {"sep": ";"},
            ["--option", "sep=;"],
            "may group thousands",
        ),
        (
            TABLE.assign(age=TABLE.age.where(TABLE.index > 3)),
            {"na_rep": "n/a"},
            [],
            "'nullValue=n/a'",
        ),
        (TABLE, {"encoding": "cp1252"}, [], "not in UTF-8"),
        (TABLE, {"encoding": "utf-16"}, [], "not in UTF-8"),
        (TABLE.assign(job="two\nlines"), {}, [], "multiLine=true"),
        (TABLE.assign(age=TABLE.age.astype(str) + " kg"), {}, [], "cannot read as a number"),
        (TABLE.assign(age=["999", "1.234"] * 100), {}, [], "may group thousands"),
        (TABLE.assign(age=["08:30", "09:15"] * 100), {}, [], "times of day"),
        (TABLE, {"header": False}, [], "first line"),
    ],
)
def test_a_misread_file_ends_in_its_cause(run, tmp_path, table, saved_with, options, message):
    table.to_csv(tmp_path / "rows.csv", index=False, **saved_with)
    with pytest.raises(ValueError, match=message):
        run("rows.csv", *options)


def test_classes_that_differ_in_case_are_refused(run, tmp_path):
    TABLE.assign(score=["high", "low", "HIGH", "low"] * 50).to_csv(
        tmp_path / "rows.csv", index=False
    )
    with pytest.raises(ValueError, match="classes 'HIGH' and 'high'"):
        run("rows.csv", kind="linear-classifier")


def test_parquet_and_libsvm(run, tmp_path):
    TABLE.to_parquet(tmp_path / "rows.parquet")
    assert run("rows.parquet", "--ignore", "job", "--param", "regParam=0.1").featuresCols == ["age"]
    dump_svmlight_file(
        TABLE[["age"]], 2 * TABLE.age, str(tmp_path / "rows.libsvm"), zero_based=False
    )
    assert run("rows.libsvm", label="label").predict([21]) == pytest.approx(42)
