"""Writes stream checkpoints, report JSON and their expected outputs to a new directory.

Commit 4ca5099 wrote `tests/stored_streams_v1` with this script. Every later version must open
that directory, so never write it again.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

from sparkml_ext.classification import MultilayerPerceptronClassifier, SGDClassifier
from sparkml_ext.evaluation import MultilabelClassificationEvaluator
from sparkml_ext.regression import MultilayerPerceptronRegressor
from sparkml_ext.session import getSession
from sparkml_ext.streaming import StreamingLearner
from tests.spark.helpers import people
from tests.store_models import outputs_of

BATCH_ROW_COUNT = 100
ESTIMATORS = {
    "linear_classifier": (SGDClassifier, {"labelCol": "name"}),
    "network_classifier": (
        MultilayerPerceptronClassifier,
        {"labelCol": "name", "hiddenLayers": [8], "seed": 1},
    ),
    "network_regressor": (
        MultilayerPerceptronRegressor,
        {"labelCol": "score", "hiddenLayers": [8], "seed": 1},
    ),
}
MULTILABEL_ROWS = [
    ([0.0, 1.0], [0.0, 2.0]),
    ([0.0, 2.0], [0.0, 1.0]),
    ([], [0.0]),
    ([2.0], [2.0]),
    ([1.0], [1.0, 2.0]),
]


def create_learner(name, location):
    estimator_class, params = ESTIMATORS[name]
    return StreamingLearner(estimator_class(featuresCols=["age", "job"], **params), location)


def generate_batch(seed):
    table = people(BATCH_ROW_COUNT, seed)
    return table.assign(name=np.where(table.label > 0, "yes", "no"))


def train_stream(spark, learner, seeds, input_directory):
    for seed in seeds:
        generate_batch(seed).to_parquet(input_directory / f"{seed}.parquet")
    reader = spark.readStream.schema("age double, job string, score double, name string")
    events = reader.option("maxFilesPerTrigger", 1).parquet(str(input_directory))
    learner.trainOn(events, {"availableNow": True}, newStream=True).awaitTermination()


def compute_multilabel_report(spark):
    rows = spark.createDataFrame(MULTILABEL_ROWS, "prediction array<double>, label array<double>")
    return MultilabelClassificationEvaluator().report(rows)


def main(output_directory):
    spark, outputs, reports = getSession(), {}, {}
    for name in ESTIMATORS:
        learner = create_learner(name, output_directory / name)
        with tempfile.TemporaryDirectory() as input_directory:
            train_stream(spark, learner, [0, 1, 2], Path(input_directory))
        # Spark's offsets refer to the path of the input directory.
        shutil.rmtree(output_directory / name / "offsets")
        outputs[name], reports[name] = outputs_of(learner.latestModel()), learner.metrics()
    reports["multilabel"] = compute_multilabel_report(spark)
    for name, report in reports.items():
        (output_directory / f"{name}_report.json").write_text(report.toJson() + "\n")
    expected = {"outputs": outputs, "metrics": {name: r.toDict() for name, r in reports.items()}}
    (output_directory / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
