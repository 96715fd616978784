"""A job that runs each kind of fit under one kind of trouble, and compares it with a clean run."""

import logging
import os
import sys
import time
from pathlib import Path

import numpy as np
import psutil
from pyspark import TaskContext
from pyspark.sql import functions as F

from sparkml_ext._spark import rdd
from sparkml_ext._training import reading
from sparkml_ext._training.forest import whole_trees
from sparkml_ext._training.linear import objective
from sparkml_ext._training.neural import shards
from sparkml_ext.classification import (
    MultilayerPerceptronClassifier,
    RandomForestClassifier,
    SGDClassifier,
)
from sparkml_ext.optimization import LogisticGradient, SimpleUpdater, runMiniBatchSGD
from sparkml_ext.session import getSession

# Small inputs would otherwise be fitted on the driver.
reading.SMALL_INPUT_BYTES = objective._NEARBY_BYTES = 0
whole_trees._NOT_WORTH_A_JOB = shards._NOT_WORTH_A_JOB = 0
FOREST = {"numTrees": 4, "maxDepth": 5, "computeOob": True}
ESTIMATORS = {
    "whole trees": RandomForestClassifier(**FOREST),
    "rounds": RandomForestClassifier(**FOREST, maxLocalMemoryInMB=0.2, cacheNodeIds=True),
    "linear": SGDClassifier(loss="hinge", maxIter=4),
    "network": MultilayerPerceptronClassifier(hiddenLayers=[8], maxIter=4, numWorkers=2),
}
PROBES = np.random.default_rng(0).normal(size=(50, 3))


def outcome(kind):
    if kind == "classic":
        return runMiniBatchSGD(rows, LogisticGradient(), SimpleUpdater(), 1.0, 4, 0.0, 0.5)[0]
    model = ESTIMATORS[kind].fit(rows)
    oob = [model.summary.oob.accuracy] if "oob" in model.summary.toDict() else []
    return np.append([model.predictRaw(probe) for probe in PROBES], oob)


def sabotaged(step, trouble, evidence):
    def run(partition, items):
        yield from step(partition, items)
        if trouble == "failure":
            if TaskContext.get().attemptNumber() == 0:
                evidence.touch()
                raise RuntimeError("This task fails once.")
            return
        try:
            evidence.touch(exist_ok=False)
        except FileExistsError:
            return
        worker = psutil.Process()
        (worker if trouble == "worker" else worker.parent().parent()).kill()
        time.sleep(60)

    return run


def counting_steps(kind, sabotage=lambda step, count: step):
    original, count = rdd.in_worker, 0

    def in_worker(step):
        nonlocal count
        count += 1
        return original(sabotage(step, count))

    rdd.in_worker = in_worker
    try:
        return outcome(kind), count
    finally:
        rdd.in_worker = original


def under(trouble, kind, steps):
    """Kills come late, when there are cached blocks and shuffle files to lose."""
    evidence, first = folder / f"{kind} {trouble}", 0 if trouble == "failure" else steps * 2 // 3
    found = counting_steps(
        kind, lambda step, count: sabotaged(step, trouble, evidence) if count > first else step
    )[0]
    assert evidence.exists()
    return found


class Dawdler(logging.Handler):
    """Before one stage of a fit, it waits until all executors have been given back."""

    def __init__(self, stage):
        super().__init__()
        self.stages_left = stage

    def emit(self, record):
        self.stages_left -= 1
        deadline = time.monotonic() + 60
        while self.stages_left == 0 and spark.sparkContext._jsc.sc().getExecutorIds().size():
            assert time.monotonic() < deadline
            time.sleep(0.2)


def with_executors_leaving(kind):
    log, dawdler = logging.getLogger("sparkml_ext"), Dawdler(4)
    log.setLevel(logging.INFO)
    log.addHandler(dawdler)
    found = outcome(kind)
    log.removeHandler(dawdler)
    assert dawdler.stages_left <= 0
    return found


spark, folder = getSession(conf={"spark.log.level": "OFF"}), Path(os.getcwd())
rows = spark.range(0, 20_000, 1, 4).select(
    F.array(*map(F.randn, (10, 200, 3000))).alias("features")
)
rows = rows.withColumn(
    "label", (rows.features[0] * rows.features[1] + rows.features[2] > 0).cast("double")
)
for kind in (*ESTIMATORS, "classic"):
    if sys.argv[1] == "leaving":
        clean, troubled = np.load(folder / f"{kind}.npy"), {"leaving": with_executors_leaving(kind)}
    else:
        clean, steps = counting_steps(kind)
        np.save(folder / f"{kind}.npy", clean)
        troubled = {trouble: under(trouble, kind, steps) for trouble in sys.argv[1:]}
    for trouble, found in troubled.items():
        print(f"{kind}\t{trouble}\t{np.abs(found - clean).max()}", flush=True)
