"""Forests beside MLlib and xgboost.spark, from a cached DataFrame to a model, at equal params."""

import math
import os
import subprocess
import sys
import tempfile
from functools import partial

import numpy as np
from pyspark.ml import Pipeline, classification, regression
from pyspark.ml.feature import StringIndexer, VectorAssembler
from pyspark.ml.functions import vector_to_array
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F
from sklearn import datasets, metrics
from xgboost.spark import SparkXGBClassifier, SparkXGBRegressor

from benchmarks.data import cached, generated, nonlinear
from benchmarks.harness import OURS, Bench, Contender, bare_arrow_pass, consume, median_time
from examples.flights import NUMBERS, STRINGS, read_flights
from sparkml_ext.classification import RandomForestClassifier
from sparkml_ext.regression import RandomForestRegressor

MLLIB_AT_ITS_BEST = {"cacheNodeIds": True, "maxMemoryInMB": 1024}


def quality_on(test, classes=2):
    """AUC for two classes, accuracy for more, and R² for none."""

    def quality(model):
        rows = model.transform(test).select(
            "label", "probability" if classes == 2 else "prediction"
        )
        labels, outputs = zip(*rows.collect(), strict=True)
        if classes == 2:
            return metrics.roc_auc_score(labels, [output[1] for output in outputs])
        return (metrics.accuracy_score if classes else metrics.r2_score)(labels, outputs)

    return quality


def xgboost_forest(workers, width, numTrees, maxDepth, maxBins, classes=2):
    return (SparkXGBClassifier if classes else SparkXGBRegressor)(
        n_estimators=1,
        num_parallel_tree=numTrees,
        max_depth=maxDepth,
        max_bin=maxBins,
        learning_rate=1,
        subsample=1 - 1 / math.e,
        colsample_bynode=math.ceil(width**0.5 if classes else width / 3) / width,
        reg_lambda=1e-5,
        min_child_weight=0.2,
        num_workers=workers,
    )


def compare_fits(bench, spark, work, rows, classes, variants=(), xgboost=False, **params):
    train, test = (
        generated(spark, n, nonlinear(classes), seed) for seed, n in enumerate([rows, 50_000])
    )
    ours = RandomForestClassifier if classes else RandomForestRegressor
    theirs = classification.RandomForestClassifier if classes else regression.RandomForestRegressor
    matched = params | {"minInstancesPerNode": 1, "featureSubsetStrategy": "auto"}
    estimators = {OURS: ours(**matched)}
    estimators |= {f"{OURS} {mb} MB": ours(**matched, maxLocalMemoryInMB=mb) for mb in variants}
    estimators["MLlib"] = theirs(**matched, **MLLIB_AT_ITS_BEST)
    if xgboost:
        estimators["xgboost.spark"] = xgboost_forest(
            spark.sparkContext.defaultParallelism, 28, **params
        )
    models = {}

    def contender(name):
        def fit(frame):
            models[name] = estimators[name].fit(frame)
            return models[name]

        return Contender(fit, quality_on(test, classes))

    bench.compare(work, train, {name: contender(name) for name in estimators})
    return train, models


def shallow(bench, spark):
    params = {"numTrees": 50, "maxDepth": 10, "maxBins": 32}
    work = "fit 1M x 28, 50 trees, depth 10"
    train, models = compare_fits(bench, spark, work, 1_000_000, 2, [0], True, **params)
    scorers = {
        name: Contender(lambda frame, m=model: consume(m.transform(frame).drop("features")))
        for name, model in models.items()
        if "MB" not in name
    }
    bench.compare(
        "transform 1M x 28, 50 trees", train, scorers | {"floor": Contender(bare_arrow_pass)}
    )


def without_spark(bench, spark):
    """Ours from a cached DataFrame, the others from arrays in this process, on the same cores."""
    import lightgbm
    import ydf

    train, test = (
        generated(spark, n, nonlinear(2), seed) for seed, n in enumerate([1_000_000, 50_000])
    )
    table, held_out = (
        frame.select(vector_to_array("features"), "label").toPandas() for frame in (train, test)
    )
    (x, y), (new_x, new_y) = (
        (np.stack(t.iloc[:, 0]), t.label.to_numpy(int)) for t in (table, held_out)
    )
    ours = RandomForestClassifier(numTrees=50, maxDepth=10, maxBins=32)
    light = lightgbm.LGBMClassifier(
        boosting_type="rf",
        n_estimators=50,
        max_depth=10,
        num_leaves=1024,
        max_bin=32,
        min_child_samples=1,
        subsample=1 - 1 / math.e,
        subsample_freq=1,
        feature_fraction_bynode=6 / 28,
        verbose=-1,
    )
    yggdrasil = ydf.RandomForestLearner(
        label="label",
        num_trees=50,
        max_depth=11,
        min_examples=1,
        num_candidate_attributes=6,
        winner_take_all=False,
        compute_oob_performances=False,
        discretize_numerical_columns=True,
        num_discretized_numerical_bins=32,
    )
    ours.fit(test)
    fits = {
        OURS: (lambda: ours.fit(train), quality_on(test)),
        "LightGBM": (
            lambda: light.fit(x, y),
            lambda m: metrics.roc_auc_score(new_y, m.predict_proba(new_x)[:, 1]),
        ),
        "YDF": (
            lambda: yggdrasil.train({"x": x, "label": y}, verbose=0),
            lambda m: metrics.roc_auc_score(new_y, m.predict({"x": new_x})),
        ),
    }
    for name, (fit, quality) in fits.items():
        seconds, model = median_time(fit)
        print(
            f"| fit 1M x 28, 50 trees, depth 10 | {name} {seconds:.2f} s ({quality(model):.4f}) |",
            flush=True,
        )


def deep(bench, spark):
    params = {"numTrees": 20, "maxDepth": 20, "maxBins": 32}
    compare_fits(bench, spark, "fit 200k x 28, 20 trees, depth 20", 200_000, 2, [], True, **params)


def large(bench, spark):
    params = {"numTrees": 20, "maxDepth": 20, "maxBins": 32}
    compare_fits(bench, spark, "fit 1M x 28, 20 trees, depth 20", 1_000_000, 2, [4], **params)


def regress(bench, spark):
    params = {"numTrees": 50, "maxDepth": 10, "maxBins": 32}
    compare_fits(bench, spark, "regression, 500k x 28, 50 trees, depth 10", 500_000, 0, **params)


def multiclass(bench, spark):
    params = {"numTrees": 50, "maxDepth": 10, "maxBins": 32}
    compare_fits(bench, spark, "26 classes, 500k x 28, 50 trees, depth 10", 500_000, 26, **params)


def flights(bench, spark):
    rows = read_flights(spark).withColumn("label", (F.col("arr_delay") > 15).cast("double"))
    train, test = map(cached, rows.dropna(subset="label").randomSplit([0.9, 0.1], seed=0))
    params = {"numTrees": 50, "maxDepth": 14, "maxBins": 128}  # MLlib needs a bin for each airport
    codes = [f"{name}_code" for name in STRINGS]
    stages = [
        StringIndexer(inputCols=STRINGS, outputCols=codes, handleInvalid="keep"),
        VectorAssembler(inputCols=NUMBERS + codes, outputCol="features"),
        classification.RandomForestClassifier(**params, **MLLIB_AT_ITS_BEST),
    ]
    estimators = {
        OURS: RandomForestClassifier(featuresCols=NUMBERS + STRINGS, **params),
        "MLlib": Pipeline(stages=stages),
    }
    contenders = {name: Contender(e.fit, quality_on(test)) for name, e in estimators.items()}
    bench.compare("fit flights, 50 trees, depth 14", train, contenders)


def iris(bench, spark):
    x, y = datasets.load_iris(return_X_y=True)
    rows = [(Vectors.dense(row), float(label)) for row, label in zip(np.array(x), y, strict=True)]
    train = cached(spark.createDataFrame(rows, ["features", "label"]))
    kinds = {OURS: RandomForestClassifier, "MLlib": classification.RandomForestClassifier}
    contenders = {
        name: Contender(kind(numTrees=20, maxDepth=5, maxBins=32).fit)
        for name, kind in kinds.items()
    }
    bench.compare("fit iris, 20 trees", train, contenders)


def compiling(bench, spark):
    """A first fit in a new process, with an empty cache of kernels and then with a full one."""
    code = "import numpy; from tests.local import forest; forest(numpy.eye(4), [0, 1, 0, 1])"
    with tempfile.TemporaryDirectory() as cache:
        options = {"env": os.environ | {"NUMBA_CACHE_DIR": cache}, "check": True}
        fit = partial(subprocess.run, [sys.executable, "-c", code], **options)
        cold, warm = (median_time(fit, most=1)[0] for _ in range(2))
    print(f"| compiling | {cold - warm:.1f} s |")


if __name__ == "__main__":
    Bench(__doc__).run(
        shallow, without_spark, deep, flights, regress, multiclass, iris, large, compiling
    )
