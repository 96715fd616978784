"""How the columns of one schema correspond to those of a later one. They are matched by name."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
from scipy import sparse

from sparkml_ext._core.errors import DataError
from sparkml_ext._core.features.columns import FeatureColumn, key_of, vector_arrays, vector_fields
from sparkml_ext._core.features.compatibility import check_same_features
from sparkml_ext._core.features.onehot import OneHot
from sparkml_ext._core.features.schema import FeatureSchema
from sparkml_ext._core.features.selection import find_positions

# An absent vector counts as missing values up to this width. A wider one is sparse, so as zeros.
_MAX_MISSING_VECTOR_WIDTH = 1024


def match_columns(schema: FeatureSchema, other: FeatureSchema) -> list[int]:
    """Return the position in `other` of each column of `schema`, or -1."""
    if [column.name for column in schema.columns] == [column.name for column in other.columns]:
        return list(range(len(schema.columns)))  # a case-sensitive session may have "a" and "A"
    positions = {column.name.lower(): index for index, column in enumerate(other.columns)}
    return [positions.get(column.name.lower(), -1) for column in schema.columns]


def check_matched_columns(trained: FeatureSchema, actual: FeatureSchema) -> None:
    """Raise unless the columns that both have agree in their kinds, types and metadata."""
    for column, position in zip(trained.columns, match_columns(trained, actual), strict=True):
        if position < 0:
            continue
        other = actual.columns[position]
        if other.kind != column.kind:
            raise DataError(
                f"Column '{other.name}' is of the kind {other.kind}, but the model was trained on "
                f"the kind {column.kind}. Cast it to the type that training saw."
            )
        check_same_features(FeatureSchema((column,)), FeatureSchema((other,)))


def align_batch(
    batch: pa.RecordBatch, source: FeatureSchema, target: FeatureSchema
) -> pa.RecordBatch:
    """Return `batch` with the feature fields of `target`. A column that it lacks is missing."""
    positions = match_columns(target, source)
    if positions == list(range(len(source.columns))):
        return batch
    fields = dict(zip(batch.schema.names, batch.columns, strict=True))
    arrays = [
        [fields.pop(name) for name in _get_field_names(column, position)]
        for position, column in enumerate(source.columns)
    ]
    for index, (column, position) in enumerate(zip(target.columns, positions, strict=True)):
        values = arrays[position] if position >= 0 else _build_absent(column, batch.num_rows)
        fields.update(zip(_get_field_names(column, index), values, strict=True))
    return pa.RecordBatch.from_pydict(fields)


def _get_field_names(column: FeatureColumn, position: int) -> tuple[str, ...]:
    return vector_fields(key_of(position)) if column.kind == "vector" else (key_of(position),)


def _is_missing_when_absent(column: FeatureColumn) -> bool:
    return (column.width or 0) <= _MAX_MISSING_VECTOR_WIDTH


def _build_absent(column: FeatureColumn, row_count: int) -> list[pa.Array]:
    if column.kind != "vector":
        return [pa.nulls(row_count, pa.string() if column.kind == "category" else pa.float64())]
    shape = (row_count, column.width or 0)
    matrix = np.full(shape, np.nan) if _is_missing_when_absent(column) else sparse.csr_matrix(shape)
    return list(vector_arrays("", matrix).values())


@dataclass(frozen=True)
class ColumnMapping:
    """Between two one-hot encodings. Positions count selected columns, and -1 means none."""

    source: OneHot
    target: OneHot

    @cached_property
    def targets(self) -> np.ndarray:
        """For each source column, the target column that now holds its values."""
        return _find_counterparts(self.source, self.target)

    @cached_property
    def sources(self) -> np.ndarray:
        """For each target column, the source column that held its values."""
        return _find_counterparts(self.target, self.source)

    @cached_property
    def constants(self) -> np.ndarray:
        """For each target column of an added feature, its value in the source's rows; else 0."""
        target, schema = self.target, self.target.schema
        is_absent = np.array(match_columns(schema, self.source.schema)) < 0
        constants = np.zeros(target.width)
        if is_absent.any():
            is_missing = list(map(_is_missing_when_absent, schema.columns))
            column_indices = _find_column_indices(target)
            constants[(is_absent & is_missing)[column_indices]] = np.nan
            for indicators in target.category_slices.values():
                if is_absent[index := column_indices[indicators.start]]:
                    constants[indicators] = 0
                    constants[indicators.start + (not is_missing[index])] = 1
        return constants

    def move_weights(self, weights: np.ndarray, means: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `weights` for the target columns, and the mean effect of the dropped columns."""
        moved = weights[self.sources]
        moved[self.sources < 0] = 0
        is_dropped = self.targets < 0
        return moved, means[is_dropped] @ weights[is_dropped]


def extend_selection(one_hot: OneHot, source: OneHot) -> OneHot:
    """Return `one_hot` with all columns that `source` selects."""
    if one_hot.selected_columns is None:
        return one_hot
    columns = _find_counterparts(source, OneHot(one_hot.schema))
    return one_hot.select(one_hot.selected_columns, columns[columns >= 0])


def _find_column_indices(one_hot: OneHot) -> np.ndarray:
    return np.searchsorted(one_hot.schema.starts, one_hot.features, side="right") - 1


def _find_counterparts(one_hot: OneHot, other: OneHot) -> np.ndarray:
    indices, schema = _find_column_indices(one_hot), one_hot.schema
    positions = np.array(match_columns(schema, other.schema))[indices]
    features = one_hot.features - schema.starts[indices] + other.schema.starts[positions]
    columns = one_hot.find_columns(other, np.where(positions < 0, -1, features))
    return find_positions(other.selected_columns, columns)
