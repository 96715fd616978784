"""Small DataFrames, and reading results back."""

import numpy as np
import pandas as pd
from pyspark.ml import Estimator
from pyspark.ml.linalg import Vectors

from sparkml_ext import classification, regression

QUICK = {"numTrees": 8, "hiddenLayers": [16]}


def estimators_in(module):
    members = (getattr(module, name) for name in module.__all__)
    return [kind for kind in members if issubclass(kind, Estimator)]


CLASSIFIERS, REGRESSORS = estimators_in(classification), estimators_in(regression)


def quick(kind, **params):
    return kind(**({k: v for k, v in QUICK.items() if kind().hasParam(k)} | params))


def people(rows=200, seed=0):
    """The label follows age and job; `score` is its continuous twin."""
    random = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "id": np.arange(rows),
            "age": random.normal(40, 10, rows),
            "job": random.choice(["a", "b", "c"], rows),
        }
    )
    table["score"] = (table.age - 40) / 10 + 2 * (table.job == "b") - 0.7
    return table.assign(label=(table.score > 0) * 1.0)


def vectors(spark, x, y, make=Vectors.dense):
    rows = [(at, make(row), float(label)) for at, (row, label) in enumerate(zip(x, y, strict=True))]
    return spark.createDataFrame(rows, ["id", "features", "label"])


def sparse_vector(row):
    return Vectors.sparse(len(row), np.flatnonzero(row), row[row != 0])


def values_of(frame, column="prediction"):
    rows = sorted(frame.select("id", column).collect(), key=lambda row: row[0])
    return np.array([row[1].toArray() if hasattr(row[1], "toArray") else row[1] for row in rows])


def main_output(model, frame):
    return values_of(
        model.transform(frame), "probability" if model.hasParam("probabilityCol") else "prediction"
    )
