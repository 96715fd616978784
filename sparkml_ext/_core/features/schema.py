"""The feature columns of a model, and how their values become one matrix."""

import dataclasses
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkml_ext._core.arrays import offsets_of
from sparkml_ext._core.features.columns import (
    FeatureColumn,
    doubles,
    key_of,
    null_vectors,
    read_vectors,
)
from sparkml_ext._core.features.matching import LevelCodes
from sparkml_ext._core.features.matrix import Matrix, side_by_side
from sparkml_ext._core.records import FieldsOnly, build_record, get_stored_values


@dataclasses.dataclass(frozen=True)
class FeatureSchema(FieldsOnly):
    """In the matrix a category is its index in `levels`. NaN is missing, or an unknown level."""

    columns: tuple[FeatureColumn, ...]
    unseen_code: ClassVar[float] = math.nan  # of a level that is not in `levels`

    @cached_property
    def starts(self) -> np.ndarray:
        """Each column's first feature, then the number of features."""
        return offsets_of([column.width or 0 for column in self.columns])

    @property
    def width(self) -> int:
        return int(self.starts[-1])

    def feature_names(self) -> list[str]:
        return [name for column in self.columns for name in column.feature_names()]

    def get_names(self, features: np.ndarray) -> list[str]:
        """Return the names of `features`, which are sorted indices, without building the others."""
        groups = np.split(features, np.searchsorted(features, self.starts[1:-1]))
        return [
            name
            for column, start, group in zip(self.columns, self.starts, groups, strict=False)
            if len(group)
            for name in column.feature_names((group - start).tolist())
        ]

    def arities(self) -> dict[int, int]:
        """The number of levels of each categorical feature."""
        arities = {}
        for start, column in zip(self.starts.tolist(), self.columns, strict=False):
            if column.kind == "category":
                arities[start] = len(column.levels)
            arities.update({start + slot: arity for slot, arity in column.nominal_slots})
        return arities

    def levels(self) -> dict[int, tuple[str, ...]]:
        """The names of the levels of each categorical feature that has them."""
        pairs = zip(self.starts.tolist(), self.columns, strict=False)
        return {start: column.levels for start, column in pairs if column.kind == "category"}

    @property
    def has_categories(self) -> bool:
        return any(column.kind == "category" or column.nominal_slots for column in self.columns)

    def null_vectors(self, batch: pa.RecordBatch) -> dict[str, np.ndarray]:
        """For each vector column, the rows that have no vector."""
        return {
            column.name: null_vectors(batch, key_of(position))
            for position, column in enumerate(self.columns)
            if column.kind == "vector"
        }

    def parts(self, batch: pa.RecordBatch) -> list[Matrix]:
        """One matrix for each column of a batch that has rows, and no null vectors."""
        return [self._part(batch, position) for position in range(len(self.columns))]

    def encode(self, batch: pa.RecordBatch) -> Matrix:
        return side_by_side(self.parts(batch))

    def _part(self, batch: pa.RecordBatch, position: int) -> Matrix:
        column, key = self.columns[position], key_of(position)
        if column.kind == "vector":
            return read_vectors(batch, key, column)
        if column.kind == "category":
            return self._encode_levels(batch.column(key).cast(pa.string()), position)[:, None]
        return doubles(batch.column(key))[:, None]

    def _encode_levels(self, values: pa.Array, position: int) -> np.ndarray:
        indices = pc.index_in(values, value_set=self._level_arrays[position])
        codes = doubles(indices)
        if indices.null_count > values.null_count and self.columns[position].levels:
            is_unmatched = np.isnan(codes) & values.is_valid().to_numpy(zero_copy_only=False)
            unmatched = values.filter(pa.array(is_unmatched))
            codes[is_unmatched] = self.level_codes[position].match_array(unmatched)
        return codes

    def find_unseen_levels(self, batch: pa.RecordBatch, position: int) -> np.ndarray:
        """Return which rows of the category column at `position` hold an unknown level."""
        is_valid = batch.column(key_of(position)).is_valid().to_numpy(zero_copy_only=False)
        return np.asarray(is_valid & np.isnan(self._part(batch, position)[:, 0]))

    @cached_property
    def _level_arrays(self) -> list[pa.Array]:
        return [pa.array(column.levels, pa.string()) for column in self.columns]

    @cached_property
    def level_codes(self) -> list[LevelCodes]:
        return [LevelCodes(column, self.unseen_code) for column in self.columns]

    @cached_property
    def float32_mask(self) -> np.ndarray | None:
        """For each feature, whether training saw it as a 32-bit number; None if it saw none."""
        flags = [column.is_float32 and column.kind != "category" for column in self.columns]
        return np.repeat(flags, np.diff(self.starts)) if any(flags) else None

    @cached_property
    def kinds(self) -> tuple[str, ...]:
        return tuple(column.kind for column in self.columns)

    def to_json(self) -> list[dict[str, Any]]:
        return [get_stored_values(column) for column in self.columns]

    @classmethod
    def from_json(cls, stored: Sequence[dict[str, Any]]) -> "FeatureSchema":
        return cls(tuple(build_record(FeatureColumn, column) for column in stored))
