"""The inputs. Each differs from the plain one, 100k x 40 in cached vectors, as its name says."""

from dataclasses import dataclass

import numpy as np
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.functions import array_to_vector, vector_to_array
from pyspark.sql import functions as F

from benchmarks.data import cached, generated, long_tailed

ALL = ("forest", "linear", "network")
TWO = ALL[:2]


def clusters(classes, width):
    """Each class is three overlapping clouds, in features of unlike scales.

    With no classes, the label is a cloud's number plus noise.
    """
    fixed, telling = np.random.default_rng(11), min(width, 20)
    centres = fixed.normal(size=(3 * (classes or 2), width)) * 2.5 / np.sqrt(telling)
    centres[:, telling:] = 0
    scales = 10 ** fixed.uniform(-1, 1, width)

    def make(random, rows):
        clouds = random.integers(len(centres), size=rows)
        features = (centres[clouds] + random.normal(size=(rows, width))) * scales
        return features, clouds % classes * 1.0 if classes else clouds + random.normal(size=rows)

    return make


@dataclass(frozen=True)
class Shape:
    name: str
    families: tuple[str, ...] = TWO
    rows: int = 100_000
    width: int = 40
    classes: int = 2
    partitions: int = 2
    layout: str = "vector"
    in_parquet: bool = False
    passing_columns: int = 0
    works: tuple[str, ...] = ("fit", "transform")
    defaults: str = ""  # whose default params the contenders have: "ours", or "each" its own
    quick: bool = False

    @property
    def columns(self):
        return [f"x{at}" for at in range(self.width)]

    @property
    def params(self):
        return {"featuresCols": self.columns} if self.layout == "columns" else {}

    def frame(self, spark, folder, rows=None, seed=0):
        rows = rows or self.rows
        if self.layout == "sparse":
            frame = long_tailed(spark, rows, self.width, start=seed * 10**9, cache=False)
        else:
            frame = generated(
                spark, rows, clusters(self.classes, self.width), seed, self.partitions, cache=False
            )
        values = vector_to_array("features")
        if self.layout == "array":
            frame = frame.withColumn("features", values)
        if self.layout == "columns":
            frame = frame.withColumn("features", values)
            frame = frame.select(
                *(frame.features[at].alias(name) for at, name in enumerate(self.columns)), "label"
            )
        frame = frame.select(
            "*", *(F.rand(at).alias(f"other{at}") for at in range(self.passing_columns))
        )
        if seed or not self.in_parquet:  # the rows that are held out are always cached
            return cached(frame)
        frame.write.parquet(path := f"{folder}/{rows}-{seed}")
        return spark.read.parquet(path)

    def as_vectors(self, frame):
        """What a peer must do first."""
        if self.layout == "columns":
            return VectorAssembler(inputCols=self.columns, outputCol="features").transform(frame)
        return (
            frame.withColumn("features", array_to_vector("features"))
            if self.layout == "array"
            else frame
        )


SCORED = ("fit", "transform", "evaluate")
SHAPES = [
    Shape("plain", ALL, works=(*SCORED, "serve"), quick=True),
    Shape("150 x 5", ALL, rows=150, width=5, partitions=1, works=SCORED, quick=True),
    Shape("regression", ALL, classes=0, works=(*SCORED, "descend"), quick=True),
    Shape("1M rows", rows=1_000_000, works=SCORED),
    Shape("10M x 5", rows=10_000_000, width=5, partitions=8),
    Shape("10k x 5,000", rows=10_000, width=5000, partitions=8),
    Shape("sparse, 5,000 wide", width=5000, layout="sparse", quick=True),
    Shape("sparse, 262,144 wide", width=2**18, layout="sparse"),
    Shape("100 classes", classes=100, works=SCORED),
    Shape("arrays", layout="array"),
    Shape("plain columns", layout="columns", quick=True),
    Shape("1 partition", partitions=1),
    Shape("200 partitions", partitions=200, works=SCORED),
    Shape("Parquet", in_parquet=True),
    Shape("100 other columns", passing_columns=100, works=("transform",)),
    Shape("our defaults", ("forest",), defaults="ours", works=("fit",)),
    Shape("each on its defaults", ("forest",), defaults="each", works=("fit",)),
]
