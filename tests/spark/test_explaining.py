"""What explains a model, through Spark."""

import numpy as np
import pytest
from pyspark.sql import functions as F

from sparkml_ext import local
from sparkml_ext.classification import RandomForestClassifier, SGDClassifier
from sparkml_ext.regression import RandomForestRegressionModel, RandomForestRegressor
from tests.spark.helpers import CLASSIFIERS, REGRESSORS, people, quick, values_of

COLUMNS = {"featuresCols": ["age", "job", "noise"]}


@pytest.fixture(scope="module")
def frame(spark):
    return spark.createDataFrame(people(400).assign(noise=np.random.default_rng(1).random(400)))


@pytest.mark.contract
def test_a_regression_forest_with_every_output_survives_saving(spark, tmp_path):
    rows = spark.range(30_000).select(
        "id", F.randn(0).alias("x"), (F.randn(0) + F.randn(9)).alias("label")
    )
    outputs = {"contributionsCol": "why", "varianceCol": "variance", "quantiles": [0.1, 0.9]}
    forest = RandomForestRegressor(
        featuresCols=["x"], numTrees=20, maxDepth=5, computeOob=True, **outputs
    )
    forest.fit(rows).save(tmp_path / "model")
    model = RandomForestRegressionModel.load(tmp_path / "model")
    assert model.summary.oob.rmse == pytest.approx(1, abs=0.03)
    assert "Out of the bag" in str(model.describe())
    scored = model.transform(rows.limit(2000)).toPandas()
    low, high = np.stack(scored.quantiles).T
    assert scored.label.between(low, high).mean() == pytest.approx(0.8, abs=0.03)
    assert scored.variance.mean() == pytest.approx(1, abs=0.05)
    np.testing.assert_allclose(np.stack(scored.why).sum(axis=1), scored.prediction, atol=1e-9)
    alone = local.load(tmp_path / "model")
    np.testing.assert_array_equal(alone.predictQuantiles(scored), np.stack(scored.quantiles))
    np.testing.assert_array_equal(alone.predictVariance(scored), scored.variance)
    np.testing.assert_allclose(alone.predictContributions(scored), np.stack(scored.why), atol=1e-12)


@pytest.mark.parametrize(
    ("kind", "column"), [(RandomForestClassifier, "probability"), (SGDClassifier, "rawPrediction")]
)
def test_contributions_are_about_the_positive_class(kind, column, frame):
    model = quick(kind, featuresCols=["age", "noise"], positiveLabel=0).fit(frame)
    scored = model.setContributionsCol("why").transform(frame)
    np.testing.assert_allclose(
        values_of(scored, "why").sum(axis=1), values_of(scored, column)[:, 0], atol=1e-9
    )
    with pytest.raises(ValueError, match="contributionsLabel is 7"):
        model.setContributionsLabel(7).transform(frame)


@pytest.mark.parametrize("kind", CLASSIFIERS + REGRESSORS)
def test_permutation_importances_tell_signal_from_noise(kind, frame):
    model = quick(kind, **COLUMNS, labelCol="label" if kind in CLASSIFIERS else "score").fit(frame)
    importances = model.permutationImportances(frame)
    assert list(importances)[-1] == "noise"
    assert importances["job"] > 0.1 > abs(importances["noise"])


@pytest.mark.contract
def test_permutation_importances_take_any_metric_and_refuse_bad_rows(frame):
    model = quick(RandomForestClassifier, **COLUMNS).fit(frame)
    assert model.permutationImportances(frame, "areaUnderROC")["age"] > 0.1
    with pytest.raises(ValueError, match="none of the model's classes"):
        model.permutationImportances(frame.withColumn("label", frame.label + 7))
    with pytest.raises(ValueError, match="'label' has 3 null values"):
        model.permutationImportances(frame.withColumn("label", F.when(frame.id > 2, frame.label)))


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"computeOob": True, "bootstrap": False}, "computeOob needs rows that trees leave out"),
        ({"quantiles": [0.5], "bootstrap": False}, "quantiles needs rows that trees leave out"),
        ({"quantilesCol": "q"}, "quantilesCol needs quantiles"),
    ],
)
def test_params_that_cannot_work_are_refused(frame, params, message):
    with pytest.raises(ValueError, match=message):
        RandomForestRegressor(**COLUMNS, **params).fit(frame)


def test_a_tree_is_plotted_with_its_conditions(frame):
    model = quick(RandomForestClassifier, featuresCols=["job"]).fit(frame)
    figure = model.plotTree(maxDepth=1)
    texts = [text.get_text() for text in figure.axes[0].texts]
    assert sum("of weight" in text for text in texts) == 3
    assert sum(text.startswith("job") for text in texts) == 2
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_leaves_are_numbered_alike_for_a_row_and_a_column(frame):
    model = quick(RandomForestClassifier, **COLUMNS, leafCol="leaves").fit(frame)
    row = model.transform(frame).first()
    assert (model.predictLeaf(row), model.treeWeights) == (row.leaves, [1.0] * 8)
