"""The estimators that meet on a shape, at matched params."""

from pyspark.ml import classification as mllib_classification
from pyspark.ml import regression as mllib_regression
from pyspark.sql.utils import is_remote

from benchmarks.forests import MLLIB_AT_ITS_BEST, xgboost_forest
from benchmarks.harness import OURS
from sparkml_ext import classification, regression

FOREST = {"numTrees": 30, "maxDepth": 9, "maxBins": 32}
HIDDEN = [32, 16]


def forests(shape):
    if shape.classes:
        ours, theirs = (
            classification.RandomForestClassifier,
            mllib_classification.RandomForestClassifier,
        )
    else:
        ours, theirs = regression.RandomForestRegressor, mllib_regression.RandomForestRegressor
    if shape.defaults == "each":
        return {OURS: ours(), "MLlib": theirs()}
    if shape.defaults == "ours":
        nearest = {"numTrees": 100, "maxDepth": 30, "maxBins": 255}
        return {OURS: ours(), "MLlib": theirs(**nearest, **MLLIB_AT_ITS_BEST)}
    found = {
        OURS: ours(**FOREST, **shape.params, featureSubsetStrategy="auto"),
        "MLlib": theirs(**FOREST, **MLLIB_AT_ITS_BEST),
    }
    # xgboost grows a forest for each class, would make sparse rows dense, and needs a SparkContext.
    if shape.classes <= 2 and shape.layout != "sparse" and not is_remote():
        found["xgboost"] = xgboost_forest(2, shape.width, **FOREST, classes=shape.classes)
    return found


def linear_models(shape):
    if shape.classes:
        ours, theirs = classification.SGDClassifier, mllib_classification.LogisticRegression
    else:
        ours, theirs = regression.SGDRegressor, mllib_regression.LinearRegression
    penalty = {"regParam": 0.01} if shape.width > 1000 else {}
    return {OURS: ours(**penalty, **shape.params), "MLlib": theirs(**penalty)}


def networks(shape):
    layers = [shape.width, *HIDDEN, shape.classes or 1]
    if not shape.classes:  # Spark has no other
        return {OURS: regression.MultilayerPerceptronRegressor(layers=layers, **shape.params)}
    return {
        OURS: classification.MultilayerPerceptronClassifier(layers=layers, **shape.params),
        "MLlib": mllib_classification.MultilayerPerceptronClassifier(layers=layers),
    }


FAMILIES = {"forest": forests, "linear": linear_models, "network": networks}
