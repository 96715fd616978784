"""Rows that are held in this process, in any of the usual containers, as a matrix."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from sparkml_ext._core.features.columns import FeatureColumn, doubles, read_vectors, vector_fields
from sparkml_ext._core.features.matching import LevelCodes
from sparkml_ext._core.features.matrix import Matrix, dense, side_by_side, stacked
from sparkml_ext._core.features.schema import FeatureSchema
from sparkml_ext._core.features.single import (
    as_named,
    encode_row,
    encode_value,
    holds_values,
    lookup,
    round_floats,
    slots_among,
    vector_row,
)
from sparkml_ext._core.features.times import convert_times

_COLUMNS = (list, tuple, np.ndarray, pd.Series, pa.Array, pa.ChunkedArray)


def encode(schema: FeatureSchema, data: Any) -> tuple[Matrix, bool]:
    """The matrix, and whether the data is one row rather than a collection of rows."""
    if isinstance(data, dict) and _is_one_mapping(schema, data):  # first, since it must be quick
        return encode_row(schema, data), True
    if (table := _as_table(schema, data)) is not None:
        return round_floats(schema, _from_columns(schema, table)), False
    if sparse.issparse(data) and data.ndim == 1:
        return encode_row(schema, data.toarray()), True
    if sparse.issparse(data) or (
        isinstance(data, np.ndarray) and data.ndim > 1 and data.dtype.kind in "biuf"
    ):
        if "category" in schema.kinds:
            raise TypeError("This model has categories: pass a DataFrame, a Table or a dict.")
        matrix = _checked(data, FeatureColumn("features", "vector", schema.width))
        return round_floats(schema, matrix), False
    if _is_one_row(schema, data):
        return encode_row(schema, data), True
    return stacked([np.empty((0, schema.width)), *(encode_row(schema, row) for row in data)]), False


class _UnseenMarkingSchema(FeatureSchema):
    unseen_code = -1.0


def compute_unseen_shares(schema: FeatureSchema, data: Any) -> dict[str, float]:
    """Return, for each category column, the share of the rows of `data` with an unknown level."""
    marking_schema = _UnseenMarkingSchema(schema.columns)
    matrix, shares = encode(marking_schema, data)[0], {}
    for feature, column in zip(schema.starts.tolist(), schema.columns, strict=False):
        if column.kind == "category":
            is_unseen = dense(matrix[:, [feature]]) == marking_schema.unseen_code
            shares[column.name] = int(is_unseen.sum()) / max(len(is_unseen), 1)
    return shares


def _as_table(schema: FeatureSchema, data: Any) -> Mapping[str, Any] | pd.DataFrame | None:
    """The columns by name, if that is what the data holds."""
    if isinstance(data, pa.Array | pa.ChunkedArray) and schema.kinds == ("vector",):
        return {schema.columns[0].name: data}
    if isinstance(data, pa.Table | pa.RecordBatch):
        flat = pa.table(data).flatten()  # for the fields of structs
        return dict(
            zip(data.schema.names + flat.schema.names, data.columns + flat.columns, strict=True)
        )
    if isinstance(data, Mapping) and not _is_one_mapping(schema, data):
        by_index = any(isinstance(values, Mapping) for values in data.values())  # pandas' to_dict()
        return pd.DataFrame(data) if by_index else data
    if isinstance(data, np.ndarray) and data.dtype.names:
        return pd.DataFrame(data)
    if isinstance(data, pd.DataFrame) and data.columns.has_duplicates:
        raise ValueError(
            f"The columns {list(data.columns[data.columns.duplicated()])} occur twice."
        )
    return data if isinstance(data, pd.DataFrame) else None


def _is_one_mapping(schema: FeatureSchema, data: Mapping[str, Any]) -> bool:
    if as_named(schema, data) is None:
        return True
    column = schema.columns[0]
    slots = slots_among(column, data)
    return _depth(lookup(data, slots[0] if slots else column.name)) <= (
        column.kind == "vector" and not slots
    )


def _is_one_row(schema: FeatureSchema, data: Any) -> bool:
    if not isinstance(data, _COLUMNS) or as_named(schema, data) is not None:
        return True
    if len(data) == 0:
        return False
    first = next(iter(data))
    by_column = len(schema.columns) > 1 and holds_values(data)
    return as_named(schema, first) is None and _depth(first) <= (
        schema.kinds[0] == "vector" and by_column
    )


def _depth(value: Any) -> int:
    """0 for a single value, 1 for a vector or a column of values, 2 for a column of vectors."""
    if isinstance(value, _COLUMNS):
        first = next(iter(value), None)
        return 1 + _depth(first.as_py() if isinstance(first, pa.Scalar) else first)
    if isinstance(value, Mapping):
        return 1 if "indices" in value else 1 + _depth(next(iter(value.values()), None))
    return int(hasattr(value, "toArray"))


def _from_columns(schema: FeatureSchema, table: Any) -> Matrix:
    parts = []
    for column, codes in zip(schema.columns, schema.level_codes, strict=True):
        if slots := slots_among(column, table):
            parts += [
                _scalars(lookup(table, name), FeatureColumn(name, "number"), codes)
                for name in slots
            ]
        elif column.kind == "vector":
            parts.append(_vectors(lookup(table, column.name), column))
        else:
            parts.append(_scalars(lookup(table, column.name), column, codes))
    if len(lengths := {part.shape[0] for part in parts}) > 1:
        raise ValueError(f"The columns should be equally long, but have {sorted(lengths)} values.")
    return side_by_side(parts)


def _as_arrow(values: Any, column: FeatureColumn) -> pa.Array:
    try:
        array = (
            values
            if isinstance(values, pa.Array | pa.ChunkedArray)
            else pa.array(values, from_pandas=True)
        )
    except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
        raise TypeError(f"Column '{column.name}' mixes kinds of values: {error}") from None
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def _scalars(values: Any, column: FeatureColumn, codes: LevelCodes) -> np.ndarray:
    # Arrow would take naive datetimes for wall-clock times, and refuse codes above 2^63.
    has_decimal_codes = column.kind == "category" and str(column.data_type).startswith("decimal")
    if isinstance(values, list | tuple) and (column.kind == "time" or has_decimal_codes):
        encoded = [encode_value(value, column, codes) for value in values]
        return np.array(encoded, np.float64)[:, None]
    array = _as_arrow(values, column)
    kind = array.type
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    if pa.types.is_null(kind) or (column.kind == "number" and is_number):
        return doubles(array.cast(pa.float64(), safe=False))[:, None]
    if column.kind == "time" and pa.types.is_timestamp(kind):
        microseconds = array.cast(pa.timestamp("us", kind.tz), safe=False).cast(pa.int64())
        return convert_times(doubles(microseconds) / 1e6, kind.tz is None, column)[:, None]
    distinct = array.dictionary_encode()
    encoded = [encode_value(value, column, codes) for value in distinct.dictionary.to_pylist()]
    return doubles(pa.array(encoded, pa.float64()).take(distinct.indices))[:, None]


def _vectors(values: Any, column: FeatureColumn) -> Matrix:
    if isinstance(values, np.ndarray) and values.ndim == 2:
        return _checked(values, column)
    if not isinstance(values, pa.Array | pa.ChunkedArray) or len(values) == 0:
        return stacked([np.empty((0, column.width or 0)), *(vector_row(v, column) for v in values)])
    array = _as_arrow(values, column)
    if array.null_count:
        raise ValueError(f"Column '{column.name}' has {array.null_count:,} null vectors.")
    no_indices = pa.ListArray.from_arrays(
        np.zeros(len(array) + 1, np.int32), pa.array([], pa.int32())
    )
    if pa.types.is_struct(array.type):  # Spark's vectors, as Parquet holds them
        size, indices, stored = (array.field(name) for name in ("size", "indices", "values"))
        fields = [
            pc.coalesce(size, pc.list_value_length(stored)),
            pc.coalesce(indices, no_indices.cast(indices.type)),
            stored,
        ]
    else:
        fields = [pc.list_value_length(array), no_indices, array]
    return read_vectors(pa.record_batch(fields, list(vector_fields("own"))), "own", column)


def _checked(matrix: Any, column: FeatureColumn) -> Matrix:
    if matrix.ndim != 2 or matrix.shape[1] != column.width:
        raise column.wrong_width(column.width or 0, matrix.shape[-1])
    if not sparse.issparse(matrix):
        return np.asarray(matrix, np.float64)
    matrix = sparse.csr_matrix(matrix, dtype=np.float64, copy=True)
    matrix.check_format()
    matrix.sum_duplicates()
    return matrix
