"""200 fits in one application leave nothing behind."""

import gc
import time
from pathlib import Path

import psutil
import pytest
from pyspark.sql import functions as F

from tests.spark.test_runners import FITS, distributed  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.classic]


def leftovers(context):
    """Spark frees its own broadcasts, such as the tasks' code, when the JVM collects garbage."""
    for _ in range(4):
        gc.collect()
        context._jvm.System.gc()
        time.sleep(1)
    memory = context._jsc.sc().getExecutorMemoryStatus().values().head()
    stored = memory._1() - memory._2()
    files = sum(
        path.is_file() for path in Path(context.getConf().get("spark.local.dir")).rglob("*")
    )
    return len(context._jsc.getPersistentRDDs()), stored // 2**20, files


def megabytes(context):
    runtime, driver = context._jvm.Runtime.getRuntime(), psutil.Process()
    found = (child.as_dict(["cmdline", "memory_info"]) for child in driver.children(recursive=True))
    worker = max(
        own["memory_info"].rss for own in found if "pyspark.daemon" in (own["cmdline"] or ())
    )
    sizes = (driver.memory_info().rss, worker, runtime.totalMemory() - runtime.freeMemory())
    return [size / 2**20 for size in sizes]


def test_two_hundred_fits(spark, distributed):  # noqa: F811
    context = spark.sparkContext
    rows = spark.range(0, 3000, 1, 2).select(
        F.array(F.randn(1)).alias("features"), (F.rand(20) > 0.5).alias("label")
    )

    def fit(times):
        for estimator in list(FITS.values()) * (times // len(FITS)):
            estimator.fit(rows)
        return leftovers(context), megabytes(context)

    (early, early_sizes), (late, late_sizes) = fit(40), fit(160)
    assert all(after <= before for before, after in zip(early, late, strict=True)), (early, late)
    assert all(
        after < before + 50 for before, after in zip(early_sizes, late_sizes, strict=True)
    ), (early_sizes, late_sizes)
