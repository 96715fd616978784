"""Streaming updates beside MLlib's, their cost over a long run, and their error beside river's."""

import statistics
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
from pyarrow import parquet
from pyspark.mllib.classification import StreamingLogisticRegressionWithSGD
from pyspark.mllib.regression import LabeledPoint, StreamingLinearRegressionWithSGD
from pyspark.streaming import StreamingContext

from benchmarks.data import linear_signal
from benchmarks.harness import OURS, Bench
from sparkml_ext import streaming
from sparkml_ext.classification import SGDClassifier
from sparkml_ext.regression import SGDRegressor

MAKE = linear_signal(0, 28, correlated=False)
MAKE_CLASSES = linear_signal(2, 28, correlated=False)


def through_files(spark, tables, estimator, after_each=lambda folder: None):
    """The learner's metrics, and each batch's seconds: of the update, and in all."""
    with tempfile.TemporaryDirectory() as folder:
        for number, table in enumerate(tables):
            parquet.write_table(table, f"{folder}/{number:05d}.parquet")
            time.sleep(0.002)  # files are taken in the order of their times
        files = spark.readStream.schema(spark.read.parquet(f"{folder}/00000.parquet").schema)
        learner, times = streaming.StreamingLearner(estimator, f"{folder}/_state"), {}
        query = learner.trainOn(
            files.option("maxFilesPerTrigger", 1).parquet(folder), {"availableNow": True}
        )
        done = False
        while not done:
            done = query.awaitTermination(5)
            times |= {p["batchId"]: p["durationMs"] for p in query.recentProgress}
            after_each(Path(folder, "_state"))
        return learner.metrics(), np.array(
            [[t["addBatch"], t["triggerExecution"]] for _, t in sorted(times.items())]
        ) / 1000


def through_dstream(spark, algorithm, rows, batches, make):
    """The median seconds of an update from a cached RDD of LabeledPoints."""
    x, y = make(np.random.default_rng(0), rows)
    points = spark.sparkContext.parallelize(list(map(LabeledPoint, y, x))).cache()
    points.count()
    context, starts, times = StreamingContext(spark.sparkContext, 1), [], []
    stream = context.queueStream([points] * batches)
    stream.foreachRDD(lambda _: starts.append(time.perf_counter()))
    algorithm.setInitialWeights(np.zeros(28)).trainOn(stream)
    stream.foreachRDD(lambda _: times.append(time.perf_counter() - starts[-1]))
    context.start()
    while len(times) < batches:
        context.awaitTerminationOrTimeout(0.2)
    context.stop(stopSparkContext=False)
    return statistics.median(times[1:batches])


def tables_of(rows, count, make=MAKE):
    for seed in range(count):
        x, y = make(np.random.default_rng(seed), rows)
        yield pa.table({"features": pa.FixedSizeListArray.from_arrays(x.ravel(), 28), "label": y})


def update_seconds(spark, rows, logistic=False):
    """Of our update, of its whole trigger, of our namesake's update, and of MLlib's."""
    warnings.simplefilter("ignore", FutureWarning)
    make, estimator = (MAKE_CLASSES, SGDClassifier()) if logistic else (MAKE, SGDRegressor())
    times = through_files(spark, tables_of(rows, 30, make), estimator)[1]
    peer = StreamingLogisticRegressionWithSGD if logistic else StreamingLinearRegressionWithSGD
    kinds = (getattr(streaming, peer.__name__), peer)
    on_dstreams = (through_dstream(spark, kind(), rows, 4, make) for kind in kinds)
    return *np.median(times[10:], axis=0), *on_dstreams


def updates(bench, spark):
    for rows in (1000, 100_000):
        update, whole, namesake, peer = update_seconds(spark, rows)
        print(
            f"| {rows:,} rows | {OURS} {update:.3f} s, {rows / whole:,.0f} rows/s | our namesake "
            f"on a DStream {namesake:.2f} s | MLlib {peer:.2f} s ({peer / update:.1f}x, "
            f"{peer / namesake:.1f}x) |",
            flush=True,
        )


def endurance(bench, spark):
    sizes = []

    def measure(state):
        stored = sum(file.stat().st_size for file in (state / "model").iterdir())
        sizes.append((psutil.Process().memory_info().rss / 2**20, stored / 2**10))

    times = through_files(spark, tables_of(1000, 1000), SGDRegressor(), measure)[1][:, 0]
    for name, own, (memory, disk) in [
        ("100 to 200", times[100:200], sizes[len(sizes) // 6]),
        ("900 to 1,000", times[900:], sizes[-1]),
    ]:
        print(
            f"| batches {name} | {np.median(own):.3f} s | driver {memory:.0f} MB | records "
            f"{disk:.0f} kB |",
            flush=True,
        )


def bikes(bench, spark):
    """RMSE of each day's rows before they are learned. Needs --data."""
    from river import linear_model, preprocessing

    if bench.options.data:
        rows = pd.read_parquet(Path(bench.options.data, "bike_hourly.parquet")).drop(columns="ts")
        rows = pd.get_dummies(rows).astype(float)
        days = [rows[start : start + 24] for start in range(0, len(rows), 24)]
        features = list(rows.columns.drop("label"))
        tables = (pa.Table.from_pandas(day, preserve_index=False) for day in days)
        ours = through_files(spark, tables, SGDRegressor(featuresCols=features))[0].rmse
        errors = {}
        for manner in ("by batch", "by row"):
            peer, own = (
                preprocessing.StandardScaler() | linear_model.LinearRegression(),
                errors.setdefault(manner, []),
            )
            for number, day in enumerate(days):
                records = day[features].to_dict("records")
                own += (
                    [peer.predict_one(x) - y for x, y in zip(records, day.label, strict=True)]
                    if number
                    else []
                )
                if manner == "by batch":
                    peer.learn_many(day[features], day.label)
                else:
                    for pair in zip(records, day.label, strict=True):
                        peer.learn_one(*pair)
        theirs = " | ".join(
            f"river {manner} {np.sqrt(np.mean(np.square(own))):.4g}"
            for manner, own in errors.items()
        )
        print(f"| bike_hourly | {OURS} {ours:.4g} | {theirs} |")


if __name__ == "__main__":
    Bench(__doc__).run(updates, endurance, bikes)
