"""What every estimator promises. The estimators are found, not listed."""

import datetime
import decimal
import inspect
import pickle

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import classification as mllib_classification
from pyspark.ml import regression as mllib_regression
from pyspark.ml.feature import StringIndexer, VectorAssembler
from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.sql import Row
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkml_ext.classification import RandomForestClassifier
from tests.spark.helpers import (
    CLASSIFIERS,
    REGRESSORS,
    main_output,
    people,
    quick,
    sparse_vector,
    values_of,
    vectors,
)

COLUMNS = {"featuresCols": ["age", "job"]}
every_estimator = pytest.mark.parametrize("kind", CLASSIFIERS + REGRESSORS)
every_classifier = pytest.mark.parametrize("kind", CLASSIFIERS)


@pytest.fixture(scope="module")
def frame(spark):
    return spark.createDataFrame(people())


@pytest.mark.contract
@every_estimator
def test_fit_transform_predict_evaluate_save_load(kind, frame, tmp_path):
    classify = kind in CLASSIFIERS
    model = quick(kind, **COLUMNS, labelCol="label" if classify else "score").fit(frame)
    scored = model.transform(frame)
    assert scored.columns == frame.columns + ["rawPrediction", "probability"] * classify + [
        "prediction"
    ]
    assert model.evaluate(scored)["accuracy" if classify else "r2"] > 0.9
    assert (model.featureNames[0], model.summary.numInstances) == ("age", 200)
    assert model.numFeatures == len(model.featureNames)
    for row in scored.collect()[:5]:
        assert model.predict(row) == pytest.approx(row.prediction, abs=1e-5)
        if classify:
            np.testing.assert_allclose(
                model.predictProbability([row.age, row.job]), row.probability, atol=1e-6
            )
    assert "age" in str(model.describe())

    model.save(tmp_path / "model")
    loaded = type(model).load(tmp_path / "model")
    np.testing.assert_array_equal(main_output(loaded, frame), main_output(model, frame))
    assert (loaded.uid, loaded.summary.toDict()) == (model.uid, model.summary.toDict())
    assert pickle.loads(pickle.dumps(model)).predict([30, "a"]) == model.predict([30, "a"])


@every_estimator
def test_dense_sparse_and_mixed_vectors_give_one_model(kind, spark):
    random = np.random.default_rng(0)
    x = random.normal(size=(60, 4)) * (random.random((60, 4)) < 0.5)
    makers = (
        Vectors.dense,
        sparse_vector,
        lambda row: (sparse_vector if row[0] else Vectors.dense)(row),
    )
    frames = [vectors(spark, x, x[:, 0] + x[::-1, 1] > 0, make) for make in makers]
    outputs = [main_output(quick(kind).fit(frame), frame) for frame in frames]
    np.testing.assert_allclose(outputs[1:], [outputs[0]] * 2, atol=1e-4)


@every_estimator
def test_few_rows_in_many_partitions(kind, spark):
    rows = spark.range(0, 20, 1, 64).select("id", (F.col("id") >= 10).cast("double").alias("label"))
    model = quick(kind, featuresCols=["id"]).fit(rows)
    assert model.predict([0]) < 0.5 < model.predict([19])


@every_estimator
def test_constant_features_predict_the_prior(kind, spark):
    rows = spark.range(400).select(
        "id", F.lit(3.0).alias("x"), (F.col("id") % 4 == 0).cast("double").alias("label")
    )
    outputs = main_output(quick(kind, featuresCols=["x"]).fit(rows), rows)
    assert np.ravel(outputs[0])[-1] == pytest.approx(0.25, abs=0.03)


@every_classifier
def test_a_single_class(kind, frame):
    model = quick(kind, **COLUMNS).fit(frame.withColumn("label", F.lit("only")))
    assert (model.predict([1, "a"]), list(model.predictProbability([1, "a"]))) == ("only", [1.0])


@every_classifier
@pytest.mark.parametrize(
    ("low", "high", "classes"),
    [
        (-1, 1, [-1, 1]),
        (2, 5, [0, 1, 2, 3, 4, 5]),
        (False, True, [False, True]),
        ("no", "yes", ["no", "yes"]),
    ],
)
def test_labels_of_any_type(kind, frame, low, high, classes):
    rows = frame.withColumn("label", F.when(F.col("label") > 0, high).otherwise(low))
    model = quick(kind, **COLUMNS).fit(rows)
    assert model.classes == classes
    assert (model.predict([10, "a"]), model.predict([70, "b"])) == (low, high)
    report = model.evaluate(rows)
    assert (report.classes, report.positiveLabel) == ([low, high], high)
    assert min(report.accuracy, report.areaUnderROC) > 0.9


@every_estimator
def test_params_are_documented_and_mllibs_are_known(kind):
    ours = {param.name for param in kind().params}
    assert set(inspect.signature(kind).parameters) == ours
    assert all(name in kind.__doc__ for name in ours)
    namesake = getattr(mllib_classification, kind.__name__, None) or getattr(
        mllib_regression, kind.__name__, None
    )
    assert set(inspect.signature(namesake or kind).parameters) <= ours
    with pytest.raises(TypeError, match="Did you mean seed"):
        kind(sead=1)


@pytest.mark.contract
@every_estimator
def test_invalid_rows(kind, frame):
    rows = frame.withColumn("label", F.when(F.col("id") >= 3, F.col("label")))
    rows = rows.withColumn("w", F.when(F.col("id") == 9, -1).otherwise(1))
    estimator = quick(kind, **COLUMNS, weightCol="w")
    with pytest.raises(
        ValueError, match=r"^labelCol 'label' has 3 null values\. weightCol 'w' has 1 negative"
    ):
        estimator.fit(rows)
    assert estimator.setHandleInvalid("skip").fit(rows).summary.skippedRows == 4


@pytest.mark.classic
@every_estimator
def test_the_input_is_computed_once_and_nothing_is_left(kind, spark):
    context = spark.sparkContext
    computed = context.accumulator(0)

    @F.pandas_udf("double")
    def costly(ids):
        computed.add(len(ids))
        return ids % 7 * 1.0

    mine = spark.range(300_000).cache()
    mine.count()
    cached, settings = set(context._jsc.getPersistentRDDs()), spark.sql("SET").collect()
    rows = mine.select(costly("id").alias("x"), (F.rand() > 0.5).cast("double").alias("label"))
    quick(kind, featuresCols=["x"], **{"maxIter": 3} if kind().hasParam("maxIter") else {}).fit(
        rows
    )
    assert computed.value == 300_000
    with pytest.raises(ValueError, match="null values"):
        quick(kind, featuresCols=["x"]).fit(rows.withColumn("label", F.when(F.col("x") > 0, 1.0)))
    assert set(context._jsc.getPersistentRDDs()) == cached
    assert (spark.sql("SET").collect(), context.getLocalProperty("spark.job.description")) == (
        settings,
        None,
    )
    mine.unpersist()


# The rest is done by code that all estimators share, so one stands for all.


def forest(**params):
    return quick(RandomForestClassifier, **params)


@pytest.mark.contract
def test_columns_of_every_type_and_name(spark):
    day = datetime.datetime(2024, 1, 1)
    schema = "id int, `a.b` decimal(9,2), `unit price` float, `年龄` boolean, D date, "
    schema += "t timestamp, a array<int>, code int"
    rows = [
        (
            n,
            decimal.Decimal(n) / 4,
            n / 2,
            n % 2 == 0,
            day.date() + datetime.timedelta(n),
            day + datetime.timedelta(0, n),
            [n, None],
            n % 3,
        )
        for n in range(60)
    ]
    frame = spark.createDataFrame(rows, schema).withColumn("label", F.col("id") >= 30)
    names = ["a.b", "unit price", "年龄", "d", "t", "a", "code"]
    model = forest(featuresCols=names, categoricalCols=["code"], featureSubsetStrategy="1").fit(
        frame
    )
    assert model.featureNames == ["a.b", "unit price", "年龄", "D", "t", "a[0]", "a[1]", "code"]
    for row in model.transform(
        frame.select(*(f"`{name}`" for name in frame.columns[::-1]))
    ).collect():
        assert model.predictProbability(row) == row.probability


@pytest.mark.classic
def test_metadata_of_mllibs_transformers_is_honoured(frame):
    indexed = (
        StringIndexer(inputCols=["job", "label"], outputCols=["code", "index"])
        .fit(frame)
        .transform(frame)
    )
    rows = VectorAssembler(inputCols=["age", "code"], outputCol="features").transform(indexed)
    model = forest(labelCol="index").fit(rows)
    assert model.featureNames == ["age", "code"]
    assert "code in {" in model.toDebugString


@pytest.mark.contract
def test_vectors_that_cannot_be_used(spark):
    schema = T.StructType().add("id", "integer").add("features", VectorUDT()).add("label", "double")
    good = [(n, Vectors.dense(n, 1), n % 2 * 1.0) for n in range(10)]
    with_null, with_long = (
        spark.createDataFrame([*good, (10, v, 0.0)], schema) for v in (None, Vectors.dense(1, 2, 3))
    )
    with pytest.raises(ValueError, match="'features' has 1 null vector"):
        forest().fit(with_null)
    with pytest.raises(
        ValueError,
        match=r"^Column 'features' should hold vectors of length 2, but one has length 3",
    ):
        forest().fit(with_long)
    model = forest(handleInvalid="skip").fit(with_null)
    last = model.transform(with_null).collect()[-1]
    assert (last.id, last.prediction, last.probability) == (10, None, None)
    with pytest.raises(Exception, match="length 2, but one has length 3"):
        model.transform(with_long).collect()
    with pytest.raises(ValueError, match="length 2, but one has length 1"):
        model.predict(Vectors.dense(1))


@pytest.mark.parametrize(
    ("params", "error", "message"),
    [
        (
            {"featuresCols": ["agee"]},
            ValueError,
            r"'agee' does not exist. The columns are \['id', 'age'",
        ),
        ({"featuresCol": "age"}, TypeError, "Pass plain columns as featuresCols"),
        ({"featuresCols": ["age", "label"]}, ValueError, "among the features"),
        ({**COLUMNS, "weightCol": "job"}, TypeError, "weightCol 'job' should hold numbers"),
        ({**COLUMNS, "numTrees": 0}, ValueError, "numTrees must be a whole number, at least 1"),
        ({**COLUMNS, "labelCol": "score"}, ValueError, "use the regressor"),
        ({**COLUMNS, "classWeight": {"x": 2}}, ValueError, "classWeight names 'x'"),
    ],
)
def test_mistakes_get_a_short_error(frame, params, error, message):
    with pytest.raises(error, match=message) as caught:
        forest(**params).fit(frame)
    assert len(str(caught.value)) < 300


def test_a_summary_is_of_the_model_as_fitted(frame):
    model = forest(**COLUMNS, maxDepth=1).fit(frame)
    expected = model.evaluate(frame)
    summary = model.setThresholds([0.01, 0.99]).summary
    assert (summary.labels, summary.recallByLabel) == ([0, 1], expected.byClass.recall.tolist())
    assert summary.weightedFMeasure() == pytest.approx(expected.f1)
    stored = pickle.loads(pickle.dumps(model))
    assert (model.hasSummary, stored.hasSummary, hasattr(stored.summary, "accuracy")) == (
        True,
        False,
        False,
    )


def test_a_single_row_is_read_by_name(frame):
    nested = frame.select(F.struct("age").alias("person"), "job", "label")
    model = forest(featuresCols=["person.age", "job"]).fit(nested)
    expected = model.predictProbability([20, None])
    for row in (Row(job=None, person=Row(age=20)), pd.Series({"job": pd.NA, "person.age": 20})):
        assert model.predictProbability(row) == expected


@pytest.mark.parametrize("kind", CLASSIFIERS[1:])
def test_names_that_mean_something_in_sql_stay_names(kind, frame):
    names = ["${system:user.name}", "a` + `b", "{0}'"]
    rows = frame.select(
        F.col("age").alias(names[0]),
        F.array("score").alias(names[1]),
        F.col("label").alias(names[2]),
    )
    model = quick(kind, featuresCols=names[:2], labelCol=names[2]).fit(rows)
    assert model.evaluate(rows).accuracy > 0.9
    assert model.transform(rows).columns == [*names, "rawPrediction", "probability", "prediction"]


def test_vectors_from_parquet_pass_through_a_transform(spark, frame, tmp_path):
    VectorAssembler(inputCols=["age"], outputCol="other").transform(frame).write.parquet(
        str(tmp_path / "rows")
    )
    rows = spark.read.parquet(str(tmp_path / "rows"))
    row = forest(**COLUMNS).fit(rows).transform(rows).collect()[0]
    assert list(row.other) == [row.age]


@pytest.mark.contract
def test_outputs_can_be_filtered_on_whatever_the_scan(spark, frame, tmp_path):
    assembled = VectorAssembler(inputCols=["score"], outputCol="features").transform(frame)
    assembled.write.parquet(str(tmp_path / "rows"))
    rows = spark.read.parquet(str(tmp_path / "rows"))
    for features in ("features", "score"):
        model = RandomForestClassifier(featuresCols=[features], numTrees=3).fit(rows)
        ones = sum(row.prediction for row in model.transform(rows).collect())
        assert 0 < ones == model.transform(rows).where("prediction = 1").count()
    constant = model.transform(rows.withColumn("score", F.lit(1.0))).collect()
    assert {row.probability for row in constant} == {model.predictProbability([1.0])}


@pytest.mark.classic
def test_a_filter_on_other_columns_still_reaches_the_scan(spark, frame, tmp_path):
    frame.write.parquet(str(tmp_path / "rows"))
    rows = spark.read.parquet(str(tmp_path / "rows"))
    scored = RandomForestClassifier(**COLUMNS, numTrees=1).fit(rows).transform(rows)
    plan = scored.where("job = 'a'")._jdf.queryExecution().executedPlan().toString()
    assert "EqualTo(job,a)" in plan


def test_no_rows(frame):
    with pytest.raises(ValueError, match="at least one row, but there are 0"):
        forest(**COLUMNS).fit(frame.limit(0))


def test_outputs_can_be_turned_off_and_thresholds_move_predictions(frame):
    model = forest(**COLUMNS, rawPredictionCol="", probabilityCol="").fit(frame)
    assert model.transform(frame).columns == [*frame.columns, "prediction"]
    eager = model.transform(frame, {model.thresholds: [1, 0.01]})
    assert values_of(eager).sum() > values_of(model.transform(frame)).sum()
    with pytest.raises(ValueError, match="'prediction' already exists"):
        model.transform(eager)


@pytest.mark.contract
def test_transform_works_on_a_stream(spark, frame, tmp_path):
    model = forest(**COLUMNS).fit(frame)
    frame.write.parquet(str(tmp_path / "in"))
    stream = model.transform(spark.readStream.schema(frame.schema).parquet(str(tmp_path / "in")))
    stream.writeStream.format("memory").queryName("scored").trigger(
        availableNow=True
    ).start().awaitTermination()
    np.testing.assert_array_equal(
        values_of(spark.table("scored"), "probability"), main_output(model, frame)
    )


def test_names_stay_text_in_html(spark):
    rows = spark.createDataFrame(
        [Row(**{"<script>x": n, "label": f"<script>{n % 2}"}) for n in range(9)]
    )
    assert "<script>" not in forest(featuresCols=["<script>x"]).fit(rows).describe()._repr_html_()
