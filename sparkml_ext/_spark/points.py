"""Labelled points, as MLlib's RDD API has them, in the form of a DataFrame."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from pyspark.ml.linalg import DenseVector, SparseVector, VectorUDT
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import DoubleType, StructType

from sparkml_ext._spark.guard import Guarded
from sparkml_ext._spark.interpreter import use_driver_interpreter

_SCHEMA = StructType().add("label", DoubleType()).add("features", VectorUDT())


def as_frame(data: Any) -> DataFrame:
    """`data` is a DataFrame already, or an RDD of LabeledPoint or of (label, vector)."""
    if not hasattr(type(data), "mapPartitions"):
        return data
    session = SparkSession.builder.getOrCreate()
    with use_driver_interpreter(session):
        return session.createDataFrame(data.map(Guarded(_as_row)), _SCHEMA, verifySchema=False)


class _Dense(DenseVector):
    """Spark iterates over a vector to send it, and DenseVector serves each number by a call."""

    def __iter__(self) -> Iterator[float]:
        return iter(self.array.tolist())


def _as_row(point: Any) -> tuple[float | None, Any]:
    label, vector = (point.label, point.features) if hasattr(point, "features") else point
    if hasattr(vector, "asML"):
        vector = vector.asML()
    if vector is not None and not isinstance(vector, SparseVector):
        values = np.asarray(getattr(vector, "array", vector))
        if values.ndim != 1:
            raise TypeError(
                f"A point's features must be a vector or a flat list, not {vector!r:.80}."
            )
        vector = _Dense(values)
    return None if label is None else float(label), vector
