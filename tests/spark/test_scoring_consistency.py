"""Scoring input that differs from the training input in metadata, types or spelling."""

import datetime
import decimal
import zoneinfo

import numpy as np
import onnxruntime
import pytest
from pyspark.ml import feature
from pyspark.ml.feature import OneHotEncoder, StringIndexer, VectorAssembler
from pyspark.sql import functions as F

from sparkml_ext import local
from sparkml_ext._core.predictor import DEFAULTS
from sparkml_ext.classification import RandomForestClassifier, SGDClassifier
from sparkml_ext.evaluation import ClassificationEvaluator
from sparkml_ext.regression import RandomForestRegressor, SGDRegressor
from tests.spark.helpers import people, values_of

LOS_ANGELES = "America/Los_Angeles"


@pytest.fixture(scope="module")
def frame(spark):
    return spark.createDataFrame(people())


@pytest.fixture
def set_conf(spark):
    originals = {}

    def set_value(key, value):
        originals.setdefault(key, spark.conf.get(key))
        spark.conf.set(key, value)

    yield set_value
    for key, value in originals.items():
        spark.conf.set(key, value)


def assemble_columns(frame, *names):
    return VectorAssembler(inputCols=list(names), outputCol="features").transform(frame)


def index_column(frame, name, order):
    indexer = StringIndexer(inputCol=name, outputCol="code", stringOrderType=order)
    return indexer.fit(frame).transform(frame)


def to_local(model):
    return local.LocalModel(model._predictor, DEFAULTS)


def assert_refused_everywhere(estimator, model, rows, message):
    warm_start = estimator.copy().setInitialModel(model).fit
    for call in (model.transform, model.evaluate, model.permutationImportances, warm_start):
        with pytest.raises(ValueError, match=message):
            call(rows)


@pytest.mark.classic
def test_reordered_slots_are_refused(frame):
    estimator, rows = SGDRegressor(labelCol="score"), assemble_columns(frame, "age", "id")
    model = estimator.fit(rows)
    message = r"features \['id', 'age'\] at the indices \[0, 1\], but training had \['age', 'id'\]"
    assert_refused_everywhere(estimator, model, assemble_columns(frame, "id", "age"), message)

    renamed = assemble_columns(frame.withColumnRenamed("age", "years"), "years", "id")
    with pytest.raises(ValueError, match=r"withMetadata\('features', \{'ml_attr': \{\}\}\)"):
        model.transform(renamed)
    np.testing.assert_array_equal(
        values_of(model.transform(renamed.withMetadata("features", {"ml_attr": {}}))),
        values_of(model.transform(rows)),
    )


@pytest.mark.classic
def test_refitted_feature_indexer_is_refused(frame):
    def encode_one_hot(rows):
        encoder = OneHotEncoder(inputCol="code", outputCol="hot")
        return assemble_columns(encoder.fit(rows).transform(rows), "hot")

    training, scoring = (
        index_column(frame, "job", "alphabetAsc"),
        index_column(frame, "job", "alphabetDesc"),
    )
    for prepare, params, message in (
        (
            lambda rows: assemble_columns(rows, "age", "code"),
            {},
            "'code' of .* was 'a', but is now 'c'",
        ),
        (encode_one_hot, {}, r"\['hot_c'\] .* had \['hot_a'\]"),
        (lambda rows: rows, {"featuresCols": ["code"]}, "code 0 was 'a', but is now 'c'"),
    ):
        estimator = SGDRegressor(labelCol="score", **params)
        model = estimator.fit(prepare(training))
        assert_refused_everywhere(estimator, model, prepare(scoring), message)
    with pytest.raises(
        TypeError, match="an indexer's codes of type double, but its type is string"
    ):
        model.transform(frame.withColumn("code", F.col("job")))


@pytest.mark.classic
def test_refitted_label_indexer_is_refused(frame):
    training, scoring = (
        index_column(frame, "job", "alphabetAsc"),
        index_column(frame, "job", "alphabetDesc"),
    )
    estimator = SGDClassifier(featuresCols=["score"], labelCol="code")
    model = estimator.fit(training)
    for call in (
        model.evaluate,
        model.permutationImportances,
        estimator.setInitialModel(model).fit,
        lambda rows: ClassificationEvaluator(labelCol="code").evaluate(model.transform(rows)),
    ):
        with pytest.raises(ValueError, match=r"labelCol.* code 0 was 'a', but is now 'c'"):
            call(scoring)


@pytest.mark.classic
@pytest.mark.skipif(not hasattr(feature, "TargetEncoder"), reason="new in Spark 4.0")
def test_target_encoder_outputs_are_numbers(frame):
    indexed = index_column(frame, "job", "alphabetAsc")
    encoder = feature.TargetEncoder(inputCol="code", outputCol="mean", labelCol="label")
    rows = assemble_columns(encoder.fit(indexed).transform(indexed), "mean")
    expected = people().groupby("job").label.transform("mean")
    for name in ("features", "mean"):
        model = SGDRegressor(featuresCols=[name]).fit(rows)
        np.testing.assert_allclose(values_of(model.transform(rows)), expected, atol=1e-6)
        assert model.coefficients.tolist() == pytest.approx([1])


@pytest.mark.contract
def test_evaluate_reports_unseen_levels_and_misspelled_classes(frame):
    rows = frame.withColumn("label", F.when(F.col("label") > 0, "yes").otherwise("no"))
    model = SGDClassifier(featuresCols=["age", "job"]).fit(rows)
    job = "CASE WHEN id < 50 THEN 'new' WHEN id < 60 THEN NULL ELSE upper(job) END"
    scoring = rows.withColumn("job", F.expr(job)).withColumn("half", F.col("id") >= 100)
    reports = model.evaluate(scoring, by="half")
    assert [report.unseenLevelShares for report in reports.values()] == [{"job": 0.5}, {"job": 0}]
    merged = reports[False].merge(reports[True])
    assert type(merged).fromJson(merged.toJson()).unseenLevelShares == {"job": 0.25}
    assert "unseen level" in str(merged)
    assert "unseen level" not in str(reports[True])
    with pytest.raises(ValueError, match="classes 'no' and 'no '"):
        model.evaluate(rows.withColumn("label", F.rpad("label", 3, " ")))


@pytest.mark.classic
def test_label_among_slots_is_refused(frame):
    with pytest.raises(ValueError, match="'label' is among the features of column 'features'"):
        SGDClassifier().fit(assemble_columns(frame, "age", "label"))


@pytest.mark.contract
def test_times_are_cast_in_the_training_time_zone(spark, set_conf):
    set_conf("spark.sql.session.timeZone", LOS_ANGELES)
    start = datetime.datetime(2024, 3, 9, tzinfo=zoneinfo.ZoneInfo(LOS_ANGELES)).timestamp()
    # The hours span a change to daylight saving time.
    rows = spark.range(0, 72, 1, 1).selectExpr(
        "id", f"timestamp_seconds({start:.0f} + id * 3600 + 0.25) AS t", "id * 1D AS label"
    )
    types = ["timestamp", "timestamp_ntz", "date"]
    models = {
        name: SGDRegressor(featuresCols=["t"]).fit(rows.withColumn("t", F.col("t").cast(name)))
        for name in types
    }
    for scored_type in types:
        set_conf("spark.sql.session.timeZone", LOS_ANGELES)
        scoring = rows.withColumn("t", F.col("t").cast(scored_type))
        table, other_types = scoring.toPandas(), [name for name in types if name != scored_type]
        if scored_type == "timestamp":
            table["t"] = table["t"].dt.tz_localize(LOS_ANGELES)
        # Spark's own casts, in the training session, are the reference.
        casts = scoring.select(*(F.col("t").cast(name).alias(name) for name in other_types))
        cast_rows = casts.collect()
        stored = spark.createDataFrame(scoring.collect(), scoring.schema)
        set_conf("spark.sql.session.timeZone", "Asia/Tokyo")
        for name in other_types:
            model = models[name]
            expected = [model.predict([row[name]]) for row in cast_rows]
            np.testing.assert_allclose(to_local(model).predict(table), expected, atol=1e-6)
            np.testing.assert_allclose(values_of(model.transform(stored)), expected, atol=1e-6)


@pytest.mark.parametrize("column", ["cast(x AS float)", "array(cast(x AS float))"])
def test_float_features_are_rounded_as_in_training(spark, column):
    doubles = spark.range(0, 98, 1, 1).selectExpr("id", "(id % 49 + 1) / 10D AS x")
    training = doubles.selectExpr("id", f"{column} AS x", "id % 49 % 2 * 1D AS label")
    model = RandomForestRegressor(featuresCols=["x"], numTrees=1, bootstrap=False).fit(training)
    expected = values_of(model.transform(training))
    assert len(set(expected)) > 1
    values = (np.arange(98) % 49 + 1) / 10
    if column.startswith("array"):
        doubles, values = doubles.withColumn("x", F.array("x")), values[:, None]
    session = onnxruntime.InferenceSession(model.toOnnx().SerializeToString())
    for actual in (
        values_of(model.transform(doubles)),
        to_local(model).predict({"x": values}),
        to_local(model).predict(values.reshape(-1, 1)),
        [model.predict({"x": value}) for value in values],
        session.run(None, {"x": values})[0],
    ):
        np.testing.assert_allclose(actual, expected)


@pytest.mark.parametrize(
    ("trained", "scored"),
    [
        ("id % 2 = 1", "id % 2"),
        ("id % 4", "concat(id % 4, '.0')"),
        ("cast(id % 4 / 10 AS float)", "id % 4 / 10D"),
        ("concat('Café', id % 4)", "concat(' CAFE\u0301', id % 4, '  ')"),
        (
            "cast(12345678901234567890BD + id % 4 AS decimal(20, 0))",
            "cast(12345678901234567890BD + id % 4 AS decimal(25, 2))",
        ),
    ],
)
def test_codes_match_across_types_and_spellings(spark, trained, scored):
    def build_rows(code):
        return spark.range(0, 40, 1, 1).selectExpr("id", f"{code} AS c", "id % 2 * 8D AS label")

    model = SGDRegressor(featuresCols=["c"], categoricalCols=["c"], regParam=0)
    model, rows = model.fit(build_rows(trained)), build_rows(scored)
    expected = np.arange(40) % 2 * 8
    np.testing.assert_allclose(values_of(model.transform(rows)), expected, atol=0.01)
    codes = [row.c for row in rows.collect()]
    np.testing.assert_allclose(to_local(model).predict({"c": codes}), expected, atol=0.01)
    assert model.predict([codes[1]]) == pytest.approx(8, abs=0.01)
    if isinstance(codes[1], decimal.Decimal):
        assert to_local(model).predict({"c": [int(codes[1])]}) == pytest.approx([8], abs=0.01)


def test_postcodes_scored_as_integers_are_refused(spark):
    rows = spark.range(0, 40, 1, 1).selectExpr("concat('0', id % 4 + 10) AS c", "id * 1D AS label")
    estimator = SGDRegressor(featuresCols=["c"], categoricalCols=["c"])
    model, integers = estimator.fit(rows), rows.withColumn("c", F.col("c").cast("int"))
    with pytest.raises(TypeError, match=r"type string in training, .* '010', but now has type int"):
        model.transform(integers)
    with pytest.raises(ValueError, match="type int, but the model was trained on type string"):
        estimator.setInitialModel(model).fit(integers)


@pytest.mark.contract
def test_quoted_regex_column_names(frame, set_conf):
    rows = frame.select(
        "id",
        F.col("age").alias("unit price"),
        F.col("job").alias("job-title"),
        F.array("age").alias("a.b"),
        F.col("label").alias("the label"),
    )
    set_conf("spark.sql.parser.quotedRegexColumnNames", "true")
    names = ["unit price", "job-title", "a.b"]
    model = RandomForestClassifier(featuresCols=names, labelCol="the label", numTrees=3).fit(rows)
    assert model.evaluate(rows, by="job-title")["b"].accuracy > 0.9
    assert model.transform(rows).columns[:5] == rows.columns


def test_invalid_utf8_names_the_column(frame):
    rows = frame.withColumn("job", F.expr("if(id = 0, cast(X'636166E9' AS string), job)"))
    with pytest.raises(ValueError, match=r"Column 'job' holds b'caf\\xe9', which is not valid"):
        SGDClassifier(featuresCols=["job"]).fit(rows)
