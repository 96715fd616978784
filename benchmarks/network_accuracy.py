"""Networks on their defaults beside linear models on theirs, on real data. Needs --data."""

import numpy as np

from benchmarks.harness import Bench
from benchmarks.real import REAL_SETS, read_split, to_spark
from sparkml_ext.classification import MultilayerPerceptronClassifier, SGDClassifier
from sparkml_ext.regression import MultilayerPerceptronRegressor, SGDRegressor

TASKS = {
    "classification": ("logLoss", MultilayerPerceptronClassifier, SGDClassifier),
    "regression": ("rmse", MultilayerPerceptronRegressor, SGDRegressor),
}
SPLIT_COUNTS = {"iris": 20, "telco": 5, "bike_hourly": 4}  # one split of these is too noisy


def compute_test_losses(spark, task, train, test):
    """Return the network's test loss and the linear model's."""
    metric, *estimator_classes = TASKS[task]
    if task == "classification":  # a class that training lacks has no finite loss
        test = test[test.label.isin(train.label)]
    feature_names = list(train.columns.drop("label"))
    train, test = to_spark(spark, train), to_spark(spark, test)
    models = (cls(featuresCols=feature_names).fit(train) for cls in estimator_classes)
    return [getattr(model.evaluate(test), metric) for model in models]


def build_case(name, task):
    def print_row(bench, spark):
        seeds = range(SPLIT_COUNTS.get(name, 1))
        splits = (read_split(bench.options.data, name, seed) for seed in seeds)
        network, linear = np.mean([compute_test_losses(spark, task, *pair) for pair in splits], 0)
        cells = [name, TASKS[task][0], f"{network:.4g}", f"{linear:.4g}", f"{network / linear:.3f}"]
        print(f"| {' | '.join(cells)} |", flush=True)

    print_row.__name__ = name
    return print_row


if __name__ == "__main__":
    print("| data | test metric | network | linear | ratio |\n|---|---|---|---|---|")
    Bench(__doc__).run(*(build_case(*pair) for pair in REAL_SETS.items()))
