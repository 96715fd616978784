"""One row of Python values as a matrix, with the meaning that Spark's casts would give them."""

import ctypes
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from pandas import NA
from scipy import sparse

from sparkml_ext._core.features.columns import FeatureColumn
from sparkml_ext._core.features.matching import BOOLEAN_TYPES, LevelCodes, format_code
from sparkml_ext._core.features.matrix import Matrix, side_by_side
from sparkml_ext._core.features.schema import FeatureSchema
from sparkml_ext._core.features.times import convert_time


def encode_row(schema: FeatureSchema, row: Any) -> Matrix:
    """From a vector, a value for each column, or a mapping by name."""
    columns, named = schema.columns, as_named(schema, row)
    if named is not None:
        row = [named[c.name] if c.name in named else _by_name(named, c) for c in columns]
    elif schema.kinds == ("vector",) or not holds_values(row):
        if not hasattr(row, "__len__"):
            raise TypeError(f"Expected a row or rows of features, not a {type(row).__name__}.")
        if "category" in schema.kinds:
            raise TypeError("This model has categories: pass a Row, a dict or a list.")
        return round_floats(
            schema, vector_row(row, FeatureColumn("features", "vector", schema.width))
        )
    if len(row) != len(columns):
        names = [column.name for column in columns]
        raise ValueError(f"Expected a value for each of {names}, but got {len(row)} values.")
    values = list(map(encode_value, row, columns, schema.level_codes))
    if "vector" not in schema.kinds:
        return np.array([values], np.float64)
    parts = [np.array([[v]], np.float64) if np.isscalar(v) else v for v in values]
    return round_floats(schema, side_by_side(parts))


def as_named(schema: FeatureSchema, row: Any) -> Mapping[str, Any] | None:
    """A row's values by name, if it has names. They mean nothing to a vector that has none."""
    if isinstance(row, Mapping):
        return None if "values" in row and "indices" in row and schema.kinds == ("vector",) else row
    if hasattr(type(row), "asDict"):
        return dict(row.asDict(recursive=True))
    if hasattr(type(row), "_asdict"):
        named = row._asdict()
    elif hasattr(type(row), "iloc") and any(isinstance(name, str) for name in row.index):
        named = row.to_dict()
    else:
        return None
    first = schema.columns[0]
    nameless = schema.kinds == ("vector",) and not first.slot_names and first.name not in named
    return None if nameless else dict(named)


def holds_values(row: Any) -> bool:
    """Whether it has a value for each column, and is not one vector of all the features."""
    return isinstance(row, list | tuple) or (isinstance(row, np.ndarray) and row.dtype == object)


def encode_value(value: Any, column: FeatureColumn, codes: LevelCodes) -> Any:
    """A number, or for a vector a matrix of one row."""
    kind = column.kind
    if kind == "vector":
        return vector_row(value, column)
    if value is None or value is NA or value != value:
        return math.nan
    if kind == "category":
        return codes[value if isinstance(value, str) else _code_text(value, column, codes)]
    if kind == "time":
        return convert_time(value, column)
    if isinstance(value, str):
        raise TypeError(f"Feature '{column.name}' should be a number, but got {value!r}.")
    return ctypes.c_float(value).value if column.data_type == "float" else float(value)


def round_floats(schema: FeatureSchema, matrix: Matrix) -> Matrix:
    """Return `matrix` with the features that training saw as float32 rounded to that type."""
    mask = schema.float32_mask
    if mask is None:
        return matrix
    with np.errstate(over="ignore"):
        if isinstance(matrix, np.ndarray):
            return np.where(mask, matrix.astype(np.float32), matrix)
        values = np.where(mask[matrix.indices], matrix.data.astype(np.float32), matrix.data)
    return sparse.csr_matrix((values, matrix.indices, matrix.indptr), matrix.shape)


def _by_name(row: Mapping[str, Any], column: FeatureColumn) -> Any:
    if slots := slots_among(column, row):
        return [lookup(row, name) for name in slots]
    return lookup(row, column.name)


def slots_among(column: FeatureColumn, names: Any) -> list[str]:
    """The columns that a VectorAssembler made this one from, if they are here in its place."""
    if not column.slot_names or column.name in names:
        return []
    slots, here = column.feature_names(), {str(name).lower() for name in names}
    if column.name.lower() in here or not any(name.lower() in here for name in slots):
        return []
    if column.nominal_slots:
        raise ValueError(
            f"Some features in '{column.name}' are an indexer's codes, which the columns behind "
            "them may not be. Pass the vectors, or train on the columns with featuresCols."
        )
    return slots


def lookup(row: Mapping[str, Any], name: str) -> Any:
    matches = [name] if name in row else [key for key in row if str(key).lower() == name.lower()]
    if not matches and "." in name:  # a field of a struct
        struct, _, field = name.partition(".")
        return lookup(lookup(row, struct) or {field: None}, field)
    if len(matches) != 1:
        raise ValueError(f"The input needs one value named '{name}', but has {list(row)[:30]}.")
    return row[matches[0]]


def vector_row(vector: Any, column: FeatureColumn) -> Matrix:
    if vector is None:
        raise ValueError(f"Column '{column.name}' is null, so the row cannot be scored.")
    if isinstance(vector, Mapping):  # as Parquet readers give Spark's vectors
        size, indices, values = (vector[key] for key in ("size", "indices", "values"))
    elif hasattr(vector, "indices") and hasattr(vector, "values"):
        size, indices, values = vector.size, vector.indices, vector.values
    else:
        size, indices, values = 0, None, vector.toArray() if hasattr(vector, "toArray") else vector
    matrix = np.array(values, np.float64).reshape(1, -1)
    if indices is not None:
        matrix = sparse.csr_matrix((matrix[0], indices, [0, matrix.size]), shape=(1, int(size)))
        matrix.check_format()  # the kernels check no bounds
    if matrix.shape[1] != column.width:
        raise column.wrong_width(column.width or 0, matrix.shape[1])
    return matrix


def _code_text(value: Any, column: FeatureColumn, codes: LevelCodes) -> str:
    """The text that Spark's cast gives a code."""
    if not column.declared_categorical:
        raise TypeError(f"Feature '{column.name}' should be a string, but got {value!r}.")
    codes.check_scoring_type(type(value).__name__, isinstance(value, BOOLEAN_TYPES))
    return format_code(value, column)
