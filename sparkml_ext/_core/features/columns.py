"""Feature columns, and how their values are read from an Arrow batch.

The JVM has cast every column already, so a batch holds only these fields:

    number, time    <key>: double (time in seconds since 1970)
    category        <key>: string
    vector          <key>_size: int, null for a null vector
                    <key>_indices: list of int, empty in dense rows
                    <key>_values: list of double
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from sparkml_ext._core.arrays import offsets_of, ranges
from sparkml_ext._core.errors import DataError
from sparkml_ext._core.features.matrix import Matrix, entries_of

Kind = Literal["number", "time", "category", "vector"]

MAX_FEATURES = 2**24


@dataclass(frozen=True)
class FeatureColumn:
    """One input column. A vector's width and a category's levels are filled in by a survey."""

    name: str
    kind: Kind
    width: int | None = 1
    levels: tuple[str, ...] = ()
    # From ML metadata: (position, name), and (position, number of codes or 0 if not stated).
    slot_names: tuple[tuple[int, str], ...] = ()
    nominal_slots: tuple[tuple[int, int], ...] = ()
    declared_categorical: bool = False
    wall_clock: bool = False  # a date, or a timestamp without a zone: counted as if in UTC
    # What training saw, which scoring must agree with. Version 1 models lack these.
    data_type: str | None = None  # Spark's name of the type; "string" for all string types
    time_zone: str | None = None  # of the session, for a column of dates or times
    indexer_labels: tuple[tuple[int, tuple[str, ...]], ...] = ()  # (slot, the label of each code)

    @property
    def is_float32(self) -> bool:
        return self.data_type in ("float", "array<float>")

    def feature_names(self, slots: Iterable[int] | None = None) -> list[str]:
        """The names of `slots`; by default, of all."""
        if self.kind != "vector":
            return [self.name]
        named = dict(self.slot_names)
        slots = range(self.width or 0) if slots is None else slots
        return [named.get(slot, f"{self.name}[{slot}]") for slot in slots]

    def wrong_width(self, expected: int, actual: int) -> DataError:
        return DataError(
            f"Column '{self.name}' should hold vectors of length {expected:,}, but one has length "
            f"{actual:,}. Build all rows with the same features."
        )


def key_of(position: int) -> str:
    """The name under which a feature column travels, whatever the user calls it."""
    return f"f{position}"


def vector_fields(key: str) -> tuple[str, str, str]:
    return f"{key}_size", f"{key}_indices", f"{key}_values"


def vector_arrays(key: str, matrix: Matrix) -> dict[str, pa.Array]:
    """The fields in which a matrix would arrive."""
    entries = entries_of(matrix)
    offsets = entries.offsets.astype(np.int32)
    sizes = pa.array(np.full(matrix.shape[0], matrix.shape[1], np.int32))
    indices = pa.ListArray.from_arrays(offsets * (not entries.dense), entries.features)
    values = pa.ListArray.from_arrays(offsets, entries.values)
    return dict(zip(vector_fields(key), (sizes, indices, values), strict=True))


def doubles(array: pa.Array) -> np.ndarray:
    """The values, with NaN for null."""
    return array.to_numpy(zero_copy_only=False).astype(np.float64, copy=False)


def null_vectors(batch: pa.RecordBatch, key: str) -> np.ndarray:
    return batch.column(vector_fields(key)[0]).is_null().to_numpy(zero_copy_only=False)


def rows_where(
    batch: pa.RecordBatch, key: str, test: Callable[[np.ndarray], np.ndarray], count: bool = False
) -> np.ndarray:
    """For a column of numbers or vectors, which rows store a value that passes, or how many."""
    if key in batch.schema.names:
        return test(doubles(batch.column(key)))
    values = batch.column(vector_fields(key)[2])
    passed = np.flatnonzero(test(doubles(values.flatten())))
    ends = np.cumsum(pc.list_value_length(values).to_numpy()) if len(passed) else passed
    counts = np.bincount(np.searchsorted(ends, passed, side="right"), minlength=len(values))
    return counts if count else counts > 0


def read_vectors(batch: pa.RecordBatch, key: str, column: FeatureColumn) -> Matrix:
    """A vector column without nulls, as a matrix: dense if every row is."""
    sizes, indices, values = (batch.column(field) for field in vector_fields(key))
    sizes = sizes.to_numpy()
    width = int(sizes[0]) if column.width is None else column.width
    if (sizes != width).any():
        raise column.wrong_width(width, int(sizes[sizes != width][0]))
    if width > MAX_FEATURES:
        raise DataError(
            f"Column '{column.name}' has {width:,} features; the limit is {MAX_FEATURES:,}."
        )

    flat = doubles(values.flatten())
    if len(flat) == len(sizes) * width:
        return flat.reshape(len(sizes), width)
    lengths = pc.list_value_length(values).to_numpy()
    features = indices.flatten().to_numpy()
    if len(features) < len(flat):  # dense rows among the sparse ones carry no indices
        is_sparse = pc.list_value_length(indices).to_numpy() > 0
        listed, features = features, ranges(0, lengths)
        features[np.repeat(is_sparse, lengths)] = listed
    if len(features) and not 0 <= features.min() <= features.max() < width:
        raise DataError(f"Column '{column.name}' has a sparse vector with an index out of range.")
    return sparse.csr_matrix((flat, features, offsets_of(lengths)), shape=(len(sizes), width))
