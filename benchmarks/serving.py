"""Saved forests on one core without Spark: scoring beside scikit-learn, explaining beside shap."""

import itertools
import tempfile

import numpy as np
import pandas as pd
import shap
from sklearn import ensemble

from benchmarks.data import nonlinear
from benchmarks.harness import OURS, Bench, median_time
from benchmarks.real import read_split
from sparkml_ext import local
from sparkml_ext.classification import RandomForestClassifier
from sparkml_ext.regression import RandomForestRegressor

NAMES = [f"x{at}" for at in range(28)]


def served(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/model")
        return local.load(f"{folder}/model")


def twins(spark, rows, depth):
    """Ours and scikit-learn's, on the same rows, and their numbers of nodes."""
    x, y = nonlinear(2)(np.random.default_rng(0), rows)
    frame = spark.createDataFrame(pd.DataFrame(x, columns=NAMES).assign(label=y))
    ours = RandomForestClassifier(featuresCols=NAMES, maxDepth=depth).fit(frame)
    theirs = ensemble.RandomForestClassifier(max_depth=depth, max_features=6, n_jobs=-1).fit(x, y)
    nodes = sum(tree.tree_.node_count for tree in theirs)
    return served(ours), theirs.set_params(n_jobs=1), f"{ours.totalNumNodes:,} and {nodes:,} nodes"


def race(work, count, ours, peer, theirs):
    ours()
    mine, other = (median_time(run)[0] / count * 1e6 for run in (ours, theirs))
    print(
        f"| {work} | {OURS} {mine:,.1f} µs | {peer} {other:,.1f} µs ({other / mine:.1f}x) |",
        flush=True,
    )


def forests(bench, spark):
    x = nonlinear(2)(np.random.default_rng(1), 100_000)[0]
    for depth in (10, None):
        one_forest(x, f"depth {depth}", *twins(spark, 50_000, depth))


def one_forest(x, name, ours, theirs, sizes):
    print(f"| 100 trees on 50k x 28, {name}: {sizes} |")
    records, few = pd.DataFrame(x[:200], columns=NAMES).to_dict("records"), x[:200, None]

    def one_by_one(score, rows):
        fresh = itertools.cycle(rows)
        return lambda: [score(next(fresh)) for _ in range(200)]

    peer_row = one_by_one(theirs.predict_proba, few)
    race("one row, an array", 200, one_by_one(ours.predictProbability, x), "scikit-learn", peer_row)
    race("one row, a dict", 200, one_by_one(ours.predict, records), "scikit-learn", peer_row)
    race(
        "a row of 100k",
        len(x),
        lambda: ours.predictProbability(x),
        "scikit-learn",
        lambda: theirs.predict_proba(x),
    )
    explainer = shap.TreeExplainer(theirs)
    race(
        "contributions, a row of 32",
        32,
        lambda: ours.predictContributions(x[:32]),
        "shap",
        lambda: explainer.shap_values(x[:32]),
    )


def intervals(bench, spark):
    """The share of held-out labels within the 5% and 95% quantiles, by band. Needs --data."""
    for name in ("bike_hourly", "flights") if bench.options.data else ():
        train, test = read_split(bench.options.data, name)
        forest = RandomForestRegressor(
            featuresCols=list(train.columns.drop("label")), quantiles=[0.05, 0.95]
        )
        model = served(forest.fit(spark.createDataFrame(train)))
        low, high = model.predictQuantiles(test).T
        bands = pd.qcut(model.predict(test), 5, labels=False)
        shares = test.label.between(low, high).groupby(bands).mean()
        print(f"| {name} | {' | '.join(f'{share:.1%}' for share in shares)} |", flush=True)


if __name__ == "__main__":
    Bench(__doc__).run(forests, intervals)
