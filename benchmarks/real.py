"""The real data sets, which docs/benchmarks.md lists and credits."""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_svmlight_file

from benchmarks.data import cached

REAL_SETS = {
    "iris": "classification",
    "adult": "classification",
    "a9a": "classification",
    "telco": "classification",
    "bank": "classification",
    "airlines": "classification",
    "letter": "classification",
    "mnist_10k": "classification",
    "kddcup99": "classification",
    "bike_hourly": "regression",
    "flights": "regression",
}
_NOT_FEATURES = ["split", "arr_time", "air_time"]  # the flights' times leak the label


def read_split(folder, name, seed=0):
    """Training and test rows: the official split if there is one, else a random 80 to 20."""
    if folder is None:
        raise SystemExit("This benchmark needs --data.")
    if name == "a9a":
        files = sorted(Path(folder).glob("a9a_*"), key=lambda path: "train" not in path.name)
        pairs = (load_svmlight_file(str(path), n_features=123) for path in files)
        return [pd.DataFrame(x.toarray()).add_prefix("x").assign(label=y) for x, y in pairs]
    rows = pd.read_parquet(Path(folder, f"{name}.parquet")).dropna(subset="label")
    is_train = (
        rows["split"] == "train"
        if "split" in rows
        else np.random.default_rng(seed).random(len(rows)) < 0.8
    )
    rows = rows.drop(columns=_NOT_FEATURES, errors="ignore")
    return rows[is_train], rows[~is_train]


def to_spark(spark, rows, partitions=2):
    return cached(spark.createDataFrame(rows).repartition(partitions))
