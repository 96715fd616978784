"""Time and peak memory as the rows grow tenfold, on two real executors reading Parquet."""

import os
import tempfile
import threading
import time

import psutil
import pyspark

from benchmarks.data import generated, nonlinear
from benchmarks.harness import Bench
from sparkml_ext.classification import RandomForestClassifier, SGDClassifier

CLUSTER = {
    "spark.master": "local-cluster[2,1,2048]",
    "spark.executor.memory": "2g",
    "spark.driver.memory": "2g",
}


def peaks_during(work):
    """Seconds, and the largest resident size of the driver's Python and of any Python worker."""
    driver, done, peaks = psutil.Process(), threading.Event(), [0, 0]

    def watch():
        while not done.wait(0.1):
            workers = [
                p
                for p in driver.children(recursive=True)
                if "pyspark.daemon" in (p.as_dict(["cmdline"])["cmdline"] or ())
            ]
            sizes = (
                info.rss for p in workers if (info := p.as_dict(["memory_info"])["memory_info"])
            )
            peaks[:] = max(peaks[0], driver.memory_info().rss), max(peaks[1], *sizes, 0)

    watcher, start = threading.Thread(target=watch), time.perf_counter()
    watcher.start()
    work()
    done.set()
    watcher.join()
    return time.perf_counter() - start, *(size / 2**20 for size in peaks)


def scale(spark, work, estimator):
    first = None
    for rows in (1_000_000, 10_000_000):
        with tempfile.TemporaryDirectory() as folder:
            generated(spark, rows, nonlinear(2), cache=False).write.mode("overwrite").parquet(
                folder
            )
            frame = spark.read.parquet(folder)
            if first is None:
                estimator.fit(frame)
            seconds, driver, worker = peaks_during(lambda: estimator.fit(frame))  # noqa: B023
        first = first or seconds
        print(
            f"| {work} | {rows:,} | {seconds:.1f} s ({seconds / first:.1f}x) | driver "
            f"{driver:.0f} MB | worker {worker:.0f} MB |",
            flush=True,
        )


def forest(bench, spark):
    estimator = RandomForestClassifier(
        numTrees=10, maxDepth=14, maxBins=32, maxLocalMemoryInMB=16, maxMemoryInMB=64
    )
    scale(spark, "forest, 10 trees, depth 14", estimator)


def linear(bench, spark):
    scale(spark, "logistic regression", SGDClassifier())


if __name__ == "__main__":
    os.environ["SPARK_HOME"] = os.path.dirname(pyspark.__file__)
    Bench(__doc__, CLUSTER).run(forest, linear)
