"""Our jobs honour the session's settings and cancellation, and leave other jobs unaffected."""

import contextlib
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
from pyspark.ml.classification import OneVsRest
from pyspark.ml.linalg import Vectors
from pyspark.ml.param import shared
from pyspark.sql import functions as F

from sparkml_ext import classification, evaluation, regression
from sparkml_ext._spark import jobs, scoring
from sparkml_ext._spark.fields import Field
from sparkml_ext.classification import SGDClassifier
from sparkml_ext.evaluation import RegressionEvaluator
from sparkml_ext.regression import MultilayerPerceptronRegressor, SGDRegressor

BATCH_BYTES = 2**20


@contextlib.contextmanager
def set_conf(spark, key, value):
    spark.conf.set(key, value)
    try:
        yield
    finally:
        spark.conf.unset(key)


@pytest.mark.classic
def test_fit_and_evaluator_parse_input_with_the_session_settings(spark, tmp_path):
    for month in range(1, 5):  # several files in a partition: each is opened lazily
        lines = (f"{month}/{day}/2020,{day}" for day in range(1, 10))
        (tmp_path / f"{month}.csv").write_text("\n".join(lines))
    session = spark.newSession()
    session.conf.set("spark.sql.legacy.timeParserPolicy", "LEGACY")
    rows = session.read.csv(str(tmp_path), "date date, label double", dateFormat="MM/dd/yyyy")
    rows = rows.withColumn("day", F.dayofmonth("date"))
    evaluator = RegressionEvaluator(predictionCol="day")
    with ThreadPoolExecutor(1) as pool:  # a new thread has no active session
        assert pool.submit(evaluator.evaluate, rows).result() == 0
    model = SGDRegressor(featuresCols=["day"]).fit(rows)
    assert model.coefficients[0] == pytest.approx(1, abs=1e-4)
    assert spark.sparkContext.getLocalProperty("spark.sql.legacy.timeParserPolicy") is None


@pytest.mark.contract
@pytest.mark.parametrize("layout", ["ragged arrays", "narrow arrays", "many columns"])
def test_batches_are_bounded_in_bytes_and_keep_every_row(spark, layout):
    if layout == "ragged arrays":
        values = ["if(id % 7 = 0, NULL, array_repeat(id * 1D, cast(id % 5 * 500 AS int))) AS x"]
    elif layout == "narrow arrays":
        values = ["array_repeat(id * 1D, 30) AS x"]
    else:
        values = [f"id * {index}D AS x{index}" for index in range(200)]
    row_count = 5000 if layout == "narrow arrays" else 2000
    rows = spark.range(0, row_count, 1, 1).selectExpr("id", *values)
    if layout != "many columns":  # a width of 30 needs no padding rows
        width = 30 if layout == "narrow arrays" else 2000
        rows = rows.withMetadata("x", {"ml_attr": {"num_attrs": width}})
    with (
        set_conf(spark, "spark.sql.execution.arrow.maxBytesPerBatch", "1m"),
        jobs.runner_for(rows, "test") as runner,
    ):
        batches = runner.read(rows, reuse=False).collect()
    assert BATCH_BYTES / 4 < max(batch.nbytes for batch in batches) < 1.1 * BATCH_BYTES
    table = pa.Table.from_batches(batches)
    assert table.column_names == rows.columns
    assert table["id"].to_pylist() == list(range(row_count))
    if layout == "ragged arrays":
        expected = [[row] * (row % 5 * 500) if row % 7 else None for row in range(2000)]
        assert table["x"].combine_chunks().equals(pa.array(expected, table["x"].type))


@pytest.mark.classic
def test_fit_and_evaluator_ignore_padding_rows(spark):
    rows = spark.range(0, 300, 1, 1).selectExpr(
        "array_repeat(id * 1D, 200) AS features", "array_repeat(id + 3D, 200) AS label"
    )
    with set_conf(spark, "spark.sql.execution.arrow.maxBytesPerBatch", "64k"):
        report = RegressionEvaluator(predictionCol="features").report(rows)
        model = SGDRegressor().fit(rows.withColumn("label", rows.label[0]))
    assert (report.numInstances, model.summary.numInstances, report.rmse) == (300, 300, 3)
    assert model.predict([10.0] * 200) == pytest.approx(13, abs=0.01)


@pytest.mark.contract
@pytest.mark.skipif(not hasattr(F, "arrow_udf"), reason="older UDFs are bounded only in rows")
def test_transform_batches_are_bounded_in_bytes(spark):
    def measure_batch(batch):
        yield pa.record_batch([np.full(batch.num_rows, batch.nbytes)], ["size"])

    rows = spark.range(0, 1000, 1, 1)
    fields = {"x": Field("array_repeat(id * 1D, 1000)")}
    outputs = [scoring.Output("size", "size", pa.int64())]
    with set_conf(spark, "spark.sql.execution.arrow.maxBytesPerBatch", "1m"):
        sizes = scoring.with_outputs(rows, fields, outputs, measure_batch).collect()
    assert max(row["size"] for row in sizes) < 1.1 * BATCH_BYTES


@pytest.mark.classic
def test_cancel_job_group_ends_a_fit_on_the_driver(spark):
    context = spark.sparkContext
    rows = spark.range(0, 2000, 1, 1).selectExpr("rand(1) AS x", "randn(2) AS label")
    # Without the cancellation, this many epochs take minutes.
    estimator = MultilayerPerceptronRegressor(featuresCols=["x"], maxIter=50_000, patience=50_000)

    def fit_in_group():
        context.setJobGroup("cancelled fit", "")
        return estimator.fit(rows)

    with ThreadPoolExecutor(1) as pool:
        fit = pool.submit(fit_in_group)
        # Only the first job reads the rows.
        while len(context.statusTracker().getJobIdsForGroup("cancelled fit")) < 3:
            assert not fit.done(), fit.result()
            time.sleep(0.05)
        context.cancelJobGroup("cancelled fit")
        with pytest.raises(Exception, match="cancelled job group"):
            fit.result()


@pytest.mark.classic
def test_other_jobs_find_nothing_frozen_in_a_worker_that_ran_our_tasks(spark):
    def count_frozen_objects(_):
        import gc

        gc.collect()
        return gc.get_freeze_count()

    with jobs.runner_for(spark.range(0), "test") as runner:
        assert any(runner.tasks(8).map(count_frozen_objects).collect())
    assert (
        spark.sparkContext.parallelize(range(4), 4).map(count_frozen_objects).collect() == [0] * 4
    )


@pytest.mark.classic
def test_only_our_local_tasks_use_the_driver_interpreter(spark, monkeypatch):
    def get_executable(batch):
        yield pa.record_batch([[sys.executable] * batch.num_rows], ["python"])

    monkeypatch.delenv("PYSPARK_PYTHON")
    monkeypatch.setattr(spark.sparkContext, "pythonExec", "python3")
    rows = spark.range(0, 1, 1, 1)
    with jobs.runner_for(rows, "test") as runner:
        with jobs.runner_for(rows, "overlapping fit"):
            pass
        assert runner.tasks(1).map(lambda _: sys.executable).collect() == [sys.executable]
    outputs = [scoring.Output("python", "python", pa.string())]
    scored = scoring.with_outputs(rows, {"x": Field("id * 1D")}, outputs, get_executable)
    assert spark.sparkContext.pythonExec == "python3"
    assert scored.collect()[0]["python"] == sys.executable


@pytest.mark.parametrize("module", [classification, regression, evaluation])
def test_classes_match_the_pyspark_mixins_of_their_params(module):
    mixins = {
        name[3].lower() + name[4:]: mixin
        for name, mixin in vars(shared).items()
        if name.startswith("Has")
    }
    for name in (name for name in module.__all__ if not name.endswith("Report")):
        instance = getattr(module, name)()
        for param_name, mixin in mixins.items():
            assert isinstance(instance, mixin) == instance.hasParam(param_name), (name, param_name)


@pytest.mark.classic
def test_one_vs_rest_passes_its_weights(spark):
    cells = [(0.0, 0.0, 9.0), (0.0, 1.0, 1.0), (1.0, 0.0, 1.0), (1.0, 1.0, 4.0)]
    rows = [(Vectors.dense(x), label, weight) for x, label, weight in cells]
    frame = spark.createDataFrame(rows, ["features", "label", "weight"])
    model = OneVsRest(classifier=SGDClassifier(), weightCol="weight").fit(frame).models[1]
    probabilities = [model.predictProbability(Vectors.dense(x))[1] for x in (0.0, 1.0)]
    assert probabilities == pytest.approx([0.1, 0.8], abs=0.01)
