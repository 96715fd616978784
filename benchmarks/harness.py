"""Timing several contenders on one piece of work, and printing the result as a table row."""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pyspark.ml.functions import vector_to_array
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from sparkml_ext.session import getSession

OURS = "sparkml_ext"
_LONG_ENOUGH = 10.0  # seconds after which a contender is not repeated


@dataclass
class Contender:
    """`run` is timed on the data, after one untimed call on a small sample."""

    run: Callable[[Any], Any]
    quality: Callable[[Any], float] | None = None


class Bench:
    def __init__(self, description: str, conf: dict[str, str] | None = None) -> None:
        self._conf = conf or {}
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("only", nargs="*", help="run the cases whose name has one of these")
        parser.add_argument("--no-peers", action="store_true")
        parser.add_argument(
            "--data", help="a folder with the real data sets; see docs/benchmarks.md"
        )
        parser.add_argument("--quick", action="store_true", help="of the matrix, a few inputs")
        parser.add_argument("--connect", action="store_true", help="run under Spark Connect")
        self.options = parser.parse_args()

    def session(self) -> SparkSession:
        os.environ["OPENBLAS_NUM_THREADS"] = "1"  # for the JVM, as Spark advises for MLlib
        conf = {"spark.driver.memory": "10g", "spark.ui.showConsoleProgress": "false"}
        conf |= {"spark.log.level": "OFF"} | self._conf
        if self.options.connect:
            os.environ["PYSPARK_PYTHON"] = sys.executable
            conf["spark.remote"] = "local[*]"
        return getSession("benchmarks", conf)

    def run(self, *cases: Callable[["Bench", SparkSession], None]) -> None:
        spark = self.session()
        for case in cases:
            if not self.options.only or any(word in case.__name__ for word in self.options.only):
                case(self, spark)
                spark.catalog.clearCache()
        spark.stop()

    def compare(self, work: str, data: DataFrame, contenders: dict[str, Contender]) -> None:
        """The first contender is the one that ratios refer to."""
        cells, first = [], None
        for name, contender in contenders.items():
            if self.options.no_peers and not name.startswith((OURS, "floor")):
                continue
            contender.run(data.sample(min(1.0, 20_000 / data.count()), seed=0))
            seconds, result = median_time(lambda: contender.run(data))  # noqa: B023
            first = first or seconds
            quality = f", {contender.quality(result):.5g}" if contender.quality else ""
            cells.append(f"{name} {seconds:.2f} s ({seconds / first:.1f}x{quality})")
        print(f"| {work} | {' | '.join(cells)} |", flush=True)


def median_time(
    work: Callable[[], Any], most: int = 5, enough: float = _LONG_ENOUGH
) -> tuple[float, Any]:
    times: list[float] = []
    # The median of two runs would be their mean, which one disturbed run can spoil.
    while len(times) < most and (sum(times) < enough or len(times) == 2):
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return statistics.median(times), result


def consume(frame: DataFrame) -> None:
    """Compute every column, and keep nothing."""
    frame.write.format("noop").mode("overwrite").save()


def bare_arrow_pass(frame: DataFrame, sparse: bool = False) -> None:
    """The floor: send the features and the label to Python once, and do nothing with them."""

    def discard(batches):
        for _ in batches:
            pass
        yield from ()

    columns = [
        vector_to_array(field.name) if isinstance(field.dataType, VectorUDT) else field.name
        for field in frame.schema
        if not field.name.startswith("other")
    ]
    if sparse:
        columns = [F.unwrap_udt("features")[part].alias(part) for part in ("indices", "values")] + [
            "label"
        ]
    consume(frame.select(*columns).mapInArrow(discard, "n int"))
