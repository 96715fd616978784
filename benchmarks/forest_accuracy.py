"""Test loss of our default forest, of MLlib's, and of scikit-learn's by leaf size. Needs --data."""

import numpy as np
import pandas as pd
from pyspark.ml import classification as mllib_classification
from pyspark.ml import regression as mllib_regression
from pyspark.ml.functions import array_to_vector, vector_to_array
from sklearn import ensemble

from benchmarks.harness import Bench
from benchmarks.real import REAL_SETS, read_split, to_spark
from sparkml_ext.classification import RandomForestClassifier
from sparkml_ext.regression import RandomForestRegressor

LEAF_SIZES = (1, 5, 20)
SPLIT_COUNTS = {"iris": 20, "telco": 5}


def encode_features(train, test):
    """Strings become one-hot columns if they have few levels, else codes; gaps, the median."""
    both = pd.concat([train, test]).drop(columns="label")
    for name in both.select_dtypes(object):
        if both[name].nunique() > 20:
            both[name] = both[name].astype("category").cat.codes
    for name in both.select_dtypes(["datetime", "datetimetz"]):
        both[name] = both[name].rank(method="dense")
    both = pd.get_dummies(both).astype(np.float32)
    values = both.fillna(both[: len(train)].median()).to_numpy()
    return values[: len(train)], values[len(train) :]


def compute_loss(outputs, labels, classes=None):
    """Return the RMSE, or with `classes`, the log loss of probabilities in that order."""
    if classes is None:
        return float(np.sqrt(np.mean((outputs - np.asarray(labels)) ** 2)))
    is_label = np.asarray(labels)[:, None] == np.asarray(classes)
    return float(-np.log(np.maximum((outputs * is_label).sum(axis=1), 1e-15)).mean())


def score_model(model, frame, classes):
    output = "prediction" if classes is None else vector_to_array("probability")
    scored = model.transform(frame).select("label", output).toPandas()
    return compute_loss(np.array(scored.iloc[:, 1].tolist()), scored.label, classes)


def measure_ours(spark, classify, train, test):
    estimator = RandomForestClassifier if classify else RandomForestRegressor
    model = estimator(featuresCols=list(train.columns.drop("label"))).fit(to_spark(spark, train))
    return score_model(model, to_spark(spark, test), model.classes if classify else None)


def measure_mllib(spark, classify, train, test):
    labels = pd.concat([train.label, test.label])
    labels = pd.factorize(labels)[0] if classify else labels.to_numpy()
    train_frame, test_frame = (
        to_spark(spark, pd.DataFrame({"values": list(x), "label": y * 1.0})).select(
            array_to_vector("values").alias("features"), "label"
        )
        for x, y in zip(encode_features(train, test), np.split(labels, [len(train)]), strict=True)
    )
    if not classify:
        return score_model(
            mllib_regression.RandomForestRegressor().fit(train_frame), test_frame, None
        )
    model = mllib_classification.RandomForestClassifier().fit(train_frame)
    return score_model(model, test_frame, range(model.numClasses))


def measure_scikit_learn(classify, train, test, leaf_size):
    x, test_x = encode_features(train, test)
    estimator = ensemble.RandomForestClassifier if classify else ensemble.RandomForestRegressor
    model = estimator(min_samples_leaf=leaf_size, n_jobs=-1, random_state=0).fit(x, train.label)
    if classify:
        return compute_loss(model.predict_proba(test_x), test.label, model.classes_)
    return compute_loss(model.predict(test_x), test.label)


def make_case(name, classify):
    def run(bench, spark):
        losses = []
        for seed in range(SPLIT_COUNTS.get(name, 1)):
            split = read_split(bench.options.data, name, seed)
            losses.append([measure_ours(spark, classify, *split)])
            if not bench.options.no_peers:
                losses[-1].append(measure_mllib(spark, classify, *split))
                losses[-1] += [measure_scikit_learn(classify, *split, size) for size in LEAF_SIZES]
        ours, *peers = np.mean(losses, axis=0)
        cells = [f"{loss:.4g}" for loss in (ours, *peers)]
        ratio = f" {ours / min(peers):.3f} |" if peers else ""
        print(f"| {name} | {' | '.join(cells)} |{ratio}", flush=True)

    run.__name__ = name
    return run


if __name__ == "__main__":
    cases = (make_case(name, task == "classification") for name, task in REAL_SETS.items())
    Bench(__doc__).run(*cases)
