"""Rows that are more than one call: streams, and spark-submit from start to end."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyspark

from benchmarks.forests import MLLIB_AT_ITS_BEST
from benchmarks.harness import OURS, median_time
from benchmarks.matrix.contenders import FOREST
from benchmarks.matrix.shapes import SHAPES, clusters
from benchmarks.matrix.timing import row_of
from benchmarks.streams import update_seconds

_JOB = """
from pyspark.ml.feature import VectorAssembler
from pyspark.sql import SparkSession
from {package}.classification import RandomForestClassifier
from {package}.evaluation import BinaryClassificationEvaluator
rows = SparkSession.builder.getOrCreate().read.parquet("rows.parquet")
{prepare}
model = RandomForestClassifier(**{params}).fit(rows)
print(BinaryClassificationEvaluator().evaluate(model.transform(rows)))
model.write().overwrite().save("model")
"""


def _row(work, shape, ours, peer):
    return row_of(work, shape, {OURS: {"seconds": ours}, "MLlib": {"seconds": peer}})


def streams(spark):
    for rows, logistic in [(1000, False), (100_000, False), (10_000, True)]:
        update, _, namesake, peer = update_seconds(spark, rows, logistic)
        shape = f"{rows:,} x 28{', logistic' * logistic}"
        yield _row("stream update", shape, update, peer)
        yield _row("DStream namesake update", shape, namesake, peer)


def cold_starts():
    """Read Parquet, fit a forest, evaluate it and save it."""
    columns = SHAPES[0].columns
    assembler = f"VectorAssembler(inputCols={columns}, outputCol='features')"
    ours = _JOB.format(package=OURS, prepare="", params=FOREST | {"featuresCols": columns})
    theirs = _JOB.format(
        package="pyspark.ml",
        prepare=f"rows = {assembler}.transform(rows)",
        params=FOREST | MLLIB_AT_ITS_BEST,
    )
    for rows in (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            x, y = clusters(2, len(columns))(np.random.default_rng(0), rows)
            table = pd.DataFrame(x, columns=columns).assign(label=y)
            table.to_parquet(f"{folder}/rows.parquet", row_group_size=rows // 8)
            first, again, peer = (_submit(folder, job) for job in (ours, ours, theirs))
        yield _row("cold spark-submit", f"{rows:,} rows", again, peer)
        yield _row("cold spark-submit, compiling", f"{rows:,} rows", first, peer)


def _submit(folder, job):
    Path(folder, "job.py").write_text(job)
    home = Path(pyspark.__file__).parent
    env = {"SPARK_HOME": home, "PYSPARK_PYTHON": sys.executable, "NUMBA_CACHE_DIR": folder}
    command = [home / "bin" / "spark-submit", "--driver-memory", "4g", "job.py"]
    options = {"cwd": folder, "env": os.environ | env, "check": True, "capture_output": True}
    return median_time(partial(subprocess.run, command, **options), most=1)[0]
