"""Generated data sets, made on the executors and cached."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
from pyspark.ml.functions import array_to_vector
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import StructType

Maker = Callable[[np.random.Generator, int], tuple[np.ndarray, np.ndarray]]


def nonlinear(classes: int, width: int = 28) -> Maker:
    """A noisy function of half of the normal features, cut into equal classes unless 0."""

    def make(random, rows):
        x = random.normal(size=(rows, width))
        used = x[:, : width // 2]
        signal = used[:, 0::3].sum(axis=1) * 0.6 + np.sin(2 * used[:, 1::3]).sum(axis=1)
        signal += (used[:, 2::3] * np.roll(used, 1, axis=1)[:, 2::3]).sum(axis=1) * 0.7
        y = signal + random.normal(size=rows) * 0.7
        edges = np.quantile(y, np.linspace(0, 1, classes + 1)[1:-1]) if classes else None
        return x, y if edges is None else np.searchsorted(edges, y).astype(float)

    return make


def generated(
    spark: SparkSession,
    rows: int,
    make: Maker,
    seed: int = 0,
    partitions: int = 0,
    cache: bool = True,
) -> DataFrame:
    def fill(batches):
        for batch in batches:
            x, y = make(np.random.default_rng([seed, batch.column(0)[0].as_py()]), batch.num_rows)
            offsets = np.arange(len(x) + 1, dtype=np.int32) * x.shape[1]
            yield pa.record_batch([pa.ListArray.from_arrays(offsets, x.ravel()), y], ["x", "label"])

    ids = spark.range(0, rows, 1, partitions or spark.sparkContext.defaultParallelism)
    arrays = ids.mapInArrow(fill, "x array<double>, label double")
    frame = arrays.select(array_to_vector("x").alias("features"), "label")
    return cached(frame) if cache else frame


def cached(frame: DataFrame) -> DataFrame:
    frame.cache().count()
    return frame


def linear_signal(classes: int, width: int, correlated: bool) -> Maker:
    """Labels drawn from a linear model. Correlated features also get scales from 0.01 to 1,000."""
    fixed = np.random.default_rng(7)
    weights = fixed.normal(size=(width, max(classes, 1))) * 1.5 / np.sqrt(width)
    mixing = np.eye(width)
    scales, offsets = np.ones(width), np.zeros(width)
    if correlated:
        mixing = 0.3 * mixing + fixed.normal(size=(width, 5)) @ fixed.normal(
            size=(5, width)
        ) / np.sqrt(5 * width)
        scales = 10 ** fixed.uniform(-2, 3, width)
        offsets = fixed.normal(size=width) * 3

    def make(random, rows):
        x = random.normal(size=(rows, width)) @ mixing
        noisy = x @ weights + random.gumbel(size=(rows, weights.shape[1]))
        return (x + offsets) * scales, noisy.argmax(axis=1).astype(float) if classes else noisy[
            :, 0
        ]

    return make


def long_tailed(
    spark: SparkSession,
    rows: int,
    width: int = 2**20,
    draws: int = 44,
    start: int = 0,
    cache: bool = True,
) -> DataFrame:
    """Sparse rows of ones. The k-th commonest feature has a frequency of about 1 / k."""

    def fill(batches):
        fixed = np.random.default_rng(7)
        weights, places = fixed.normal(size=width) * 0.4, fixed.permutation(width).astype(np.int32)
        for batch in batches:
            random, count = np.random.default_rng(batch.column(0)[0].as_py()), batch.num_rows
            drawn = np.sort(
                places[(width ** random.random((count, draws))).astype(int) - 1], axis=1
            )
            distinct = np.diff(drawn, axis=1, prepend=-1) > 0
            y = (weights[drawn] * distinct).sum(axis=1) + random.logistic(size=count) > 0
            offsets = np.append(0, distinct.sum(axis=1).cumsum()).astype(np.int32)
            fields = {
                "type": np.zeros(count, np.int8),
                "size": np.full(count, width, np.int32),
                "indices": pa.ListArray.from_arrays(offsets, drawn[distinct]),
                "values": pa.ListArray.from_arrays(offsets, np.ones(offsets[-1])),
            }
            vectors = pa.StructArray.from_arrays(list(fields.values()), list(fields))
            yield pa.record_batch([vectors, y * 1.0], ["features", "label"])

    schema = StructType().add("features", VectorUDT()).add("label", "double")
    frame = spark.range(start, start + rows).mapInArrow(fill, schema)
    return cached(frame) if cache else frame
