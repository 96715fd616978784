"""A classic DataFrame as a JVM RDD of serialized Arrow batches of bounded size in bytes.

The JVM ends a batch only at a row count, and the lengths of arrays are not known before the rows
are read. So each row of a batch gets an equal share of the bytes, and a row whose arrays need n
shares is followed by n - 1 padding rows with empty arrays, which `decode_batch` drops.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import types as T

from sparkml_ext._core.runner import MB
from sparkml_ext._spark.columns import is_vector

_MAX_BYTES_KEY = "spark.sql.execution.arrow.maxBytesPerBatch"
_MAX_ROWS_KEY = "spark.sql.execution.arrow.maxRecordsPerBatch"
_DEFAULT_MAX_BYTES = "64m"
_LARGEST_BATCH_BYTES = 1024 * MB  # a JVM array holds under 2 GB
_MIN_SHARE_BYTES = 512  # with smaller shares, padding rows would cost more than the data
_ITEM_BYTES = 8
_IS_PADDING = "is_padding"


def get_max_item_count(schema: T.StructType) -> float:
    """Return the most array items that a row sends, or infinity if ML metadata does not tell."""
    widths = (
        (field.metadata or {}).get("ml_attr", {}).get("num_attrs", math.inf)
        for field in schema
        if is_vector(field.dataType) or isinstance(field.dataType, T.ArrayType)
    )
    return float(2 * sum(widths))  # a sparse vector sends an index and a value for each entry


def build_batch_rdd(frame: DataFrame, max_item_count: float) -> tuple[DataFrame, Any]:
    """Return `frame` with its padding rows, and the JavaRDD of its batches."""
    session: Any = frame.sparkSession
    byte_limit, session_row_limit = _get_byte_limit(session), int(session.conf.get(_MAX_ROWS_KEY))
    row_limit = max(1, byte_limit // max(_ITEM_BYTES * len(frame.schema), _MIN_SHARE_BYTES))
    if 0 < session_row_limit < row_limit:
        row_limit = session_row_limit
    share_items = max(1, byte_limit // row_limit // _ITEM_BYTES)
    if max_item_count > share_items:
        frame = _pad_rows(frame, share_items, row_limit)
    converter = frame._jdf
    if row_limit != session_row_limit:
        # A Dataset takes the limit from its session, and other threads share the caller's.
        converter_session = session._jsparkSession.newSession()
        converter_session.conf().set(_MAX_ROWS_KEY, str(row_limit))
        no_rows = session._jvm.java.util.ArrayList()
        converter = converter_session.createDataFrame(no_rows, frame._jdf.schema())
    # `mapInArrow` gives the same batches, but they could be cached only after a trip through
    # Python and back.
    batches = converter.toArrowBatchRdd(frame._jdf.queryExecution().executedPlan())
    return frame, batches.toJavaRDD()


def _get_byte_limit(session: Any) -> int:
    utils = getattr(session._jvm, "org.apache.spark.network.util.JavaUtils")
    limit = utils.byteStringAsBytes(session.conf.get(_MAX_BYTES_KEY, _DEFAULT_MAX_BYTES))
    return int(min(limit, _LARGEST_BATCH_BYTES))


def _pad_rows(frame: DataFrame, share_items: int, row_limit: int) -> DataFrame:
    arrays = [field.name for field in frame.schema if isinstance(field.dataType, T.ArrayType)]
    if not arrays:
        return frame
    items = " + ".join(f"greatest(size(`{name}`), 0)" for name in arrays)
    padding = f"array_repeat(true, least(int(({items} - 1) div {share_items}), {row_limit}))"
    flags = f"if({items} <= {share_items}, array(false), concat(array(false), {padding}))"
    columns = [
        f"if({_IS_PADDING}, slice(`{name}`, 1, 0), `{name}`) AS `{name}`"
        if name in arrays
        else f"`{name}`"
        for name in frame.schema.names
    ]
    flagged = frame.selectExpr("*", f"explode({flags}) AS {_IS_PADDING}")
    return flagged.selectExpr(*columns, _IS_PADDING)


def decode_batch(schema: pa.Schema, message: bytes) -> Iterator[pa.RecordBatch]:
    """Yield the batch without its padding rows, unless it has no others."""
    batch = pa.ipc.read_record_batch(pa.py_buffer(message), schema)
    if schema.names[-1] != _IS_PADDING:
        yield batch
        return
    *columns, is_padding = batch.columns
    if is_padding.true_count == len(is_padding):
        return
    if is_padding.true_count:
        row_indices = np.flatnonzero(~is_padding.to_numpy(zero_copy_only=False))
        columns = [_take_rows(column, row_indices) for column in columns]
    yield pa.RecordBatch.from_arrays(columns, schema.names[:-1])


def _take_rows(column: pa.Array, row_indices: np.ndarray) -> pa.Array:
    """The lists of the other rows are empty, so a list column keeps its values without a copy."""
    if not pa.types.is_list(column.type):
        return column.take(row_indices)
    offsets = column.offsets.take(np.append(row_indices, len(column)))
    return pa.ListArray.from_arrays(offsets, column.values, mask=column.is_null().take(row_indices))
