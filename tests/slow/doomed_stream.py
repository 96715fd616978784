"""A streaming job that kills itself and its JVM with SIGKILL at a chosen moment.

Arguments: the kind of stream, its directory, the moment, and a batch number or a delay.
"""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
from pyspark.sql import Row

from sparkml_ext._training.stream.store import Store
from sparkml_ext._training.stream.writer import Writer
from sparkml_ext.regression import SGDRegressor
from sparkml_ext.session import getSession
from sparkml_ext.streaming import StreamingLearner

kind, folder, moment, when = sys.argv[1], Path(sys.argv[2]), sys.argv[3], float(sys.argv[4])
batches = len(list((folder / "waiting").iterdir()))
learn, write, begun = Writer.learn, Store.write, []


def die():
    os.killpg(0, signal.SIGKILL)


def die_at(name):
    if moment == name and len(begun) == when:
        die()


def watched_learn(writer, batch, *arguments):
    begun.append(batch)
    if moment == "random" and len(begun) == 2:
        threading.Timer(when, die).start()
    die_at("before learning")
    is_new = (kind == "dstream" or batch < batches) and learn(writer, batch, *arguments)
    die_at("before the commit")
    return is_new


def watched_write(store, name, *parts):
    die_at("before storing")
    write(store, name, parts[0][: len(parts[0]) // 2])
    die_at("while storing")
    write(store, name, *parts)
    die_at("before pruning")


def learner():
    return StreamingLearner(
        SGDRegressor(featuresCols=["x", "k"], loss="huber"), folder / "state", 500
    )


def run_query():
    """Not files: killed while it plans a batch, the file source joins it to the next one."""
    spark = getSession(conf={"spark.ui.enabled": "false"})
    ticks = spark.readStream.format("rate-micro-batch").option("rowsPerBatch", 40).load()
    rows = ticks.selectExpr(
        "value", "sin(value) AS x", "concat('k', value % (2 + value div 400)) AS k"
    )
    query = learner().trainOn(
        rows.selectExpr("*", "2 * x + length(k) + cos(value * value) AS label")
    )
    while moment != "never" or not begun or begun[-1] < batches:
        query.awaitTermination(0.1)
    query.stop()


def run_dstream():
    from pyspark.streaming import StreamingContext

    def parse(line):
        x, k, label = line.split(",")
        return Row(x=float(x), k=k, label=float(label))

    def new_context():
        context = StreamingContext(getSession(conf={"spark.ui.enabled": "false"}).sparkContext, 2)
        context.checkpoint(str(folder / "graph"))
        learner().trainOn(context.textFileStream(str(folder / "in")).map(parse))
        return context

    os.environ["PYSPARK_PYTHON"] = sys.executable
    context = StreamingContext.getOrCreate(str(folder / "graph"), new_context)
    context.start()
    for number, file in enumerate(sorted((folder / "waiting").iterdir()), 1):
        if not (folder / "in" / file.name).exists():
            (folder / "in" / ".part").write_bytes(file.read_bytes())
            (folder / "in" / ".part").rename(folder / "in" / file.name)
        while not (model := learner().latestModel()) or model.summary.numBatches < number:
            context.awaitTerminationOrTimeout(0.2)
    time.sleep(5)  # a batch that was going to be learned twice would be by now
    context.stop()


Writer.learn, Store.write = watched_learn, watched_write
run_query() if kind == "query" else run_dstream()
model = learner().latestModel()
np.save(
    folder / "result.npy",
    [*model.coefficients, model.intercept, model.summary.numInstances, learner().metrics().rmse],
)
