"""Writes one small model of each kind, a stream's state, and what they predict, to a new folder.

`tests/stored` was written this way, and every later version must open it: never write it again.
To keep a new format, add a folder beside it.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from sparkml_ext.regression import SGDRegressor
from sparkml_ext.session import getSession
from sparkml_ext.streaming import StreamingLearner
from tests.spark.helpers import CLASSIFIERS, REGRESSORS, people

SMALL = {
    "numTrees": 3,
    "maxDepth": 3,
    "hiddenLayers": [3],
    "maxIter": 20,
    "computeOob": True,
    "quantiles": [0.1, 0.9],
}
PROBES = [[30.0, "a"], [45.0, "b"], [None, "new"]]


def learner_at(location):
    return StreamingLearner(SGDRegressor(featuresCols=["age", "job"], labelCol="score"), location)


def outputs_of(model):
    classifies = getattr(model, "classes", None)
    return [
        list(model.predictProbability(row)) if classifies else model.predict(row) for row in PROBES
    ]


def learn(spark, learner, seeds, inbox):
    for seed in seeds:
        people(50, seed).to_parquet(inbox / f"{seed}.parquet")
    events = spark.readStream.schema("age double, job string, score double").option(
        "maxFilesPerTrigger", 1
    )
    query = learner.trainOn(events.parquet(str(inbox)), {"availableNow": True}, newStream=True)
    query.awaitTermination()


def main(folder):
    spark, expected = getSession(), {}
    rows = spark.createDataFrame(people(100)).selectExpr("*", "if(label > 0, 'yes', 'no') AS name")
    for kind in CLASSIFIERS + REGRESSORS:
        params = {name: value for name, value in SMALL.items() if kind().hasParam(name)}
        model = kind(
            featuresCols=["age", "job"],
            labelCol="name" if kind in CLASSIFIERS else "score",
            **params,
        ).fit(rows)
        model.save(folder / type(model).__name__)
        expected[type(model).__name__] = outputs_of(model)
    with tempfile.TemporaryDirectory() as inbox:
        learn(spark, learner := learner_at(folder / "stream"), [0, 1], Path(inbox))
    shutil.rmtree(folder / "stream" / "offsets")  # Spark's own, and tied to the source's path
    expected["stream"] = outputs_of(learner.latestModel())
    for extra in (*folder.rglob(".*.crc"), *folder.rglob("_SUCCESS")):
        extra.unlink()
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
