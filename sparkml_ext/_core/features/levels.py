"""The levels of a categorical column.

A level with one observation, a singleton, cannot be told from an identifier. Singletons are pooled
as missing, which teaches the model what to predict for a level that it has not seen.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkml_ext._core.errors import DataError
from sparkml_ext._core.features.columns import FeatureColumn
from sparkml_ext._core.features.faults import check_utf8
from sparkml_ext._core.features.matrix import Matrix
from sparkml_ext._core.features.row_sample import hash_rows
from sparkml_ext._core.jit import frozen, kernel

MAX_DISTINCT = 5_000_000
MAX_LEVELS = 2**16 - 1
# A pool of so few rows would give every unseen level their noise, so they keep their own levels.
MAX_UNPOOLED_SINGLETONS = 10
_MAX_ROW_COUNT = 2**31  # of one row, so that sums of int64 cannot overflow
_LABEL_BITS = np.uint64(32)
_HASH_MULTIPLIER = np.uint64(1_000_003)
_AGGREGATIONS = [("rows", "sum"), ("min_key", "min"), ("max_key", "max")]
_FREQUENCY_ORDER = [("rows", "descending"), ("level", "ascending")]

# A number as files hold them: with a sign, a currency, digit groups, either decimal mark, a unit.
_NUMBER = (
    r"^\s*[-+(]?\p{Sc}?\s?[-+]?[.,]?\d[\d.,'\s\x{a0}\x{202f}]*([eE][-+]?\d+)?\s?[%\p{Sc})]?\s*$"
)
_FRACTION = r"\d[.,]\d"


class RowKeys(NamedTuple):
    """What level counts need to know of each row."""

    counts: np.ndarray  # int64: how many rows it stands for
    keys: np.ndarray  # uint64: a hash of its numeric features, then `_LABEL_BITS` of its label's

    @classmethod
    def from_rows(
        cls, numeric_parts: Sequence[Matrix], labels: np.ndarray, weights: np.ndarray | None
    ) -> "RowKeys":
        hashes = np.zeros(len(labels), np.uint64)
        for part in numeric_parts:
            hashes = hashes * _HASH_MULTIPLIER + hash_rows(part)
        label_hashes = hash_rows(labels.reshape(len(labels), -1))
        counts = np.ones(len(labels)) if weights is None else weights.clip(1, _MAX_ROW_COUNT)
        return cls(counts.astype(np.int64), hashes << _LABEL_BITS | label_hashes >> _LABEL_BITS)


class LevelCounts:
    """For each distinct value, its row count and the range of its row keys. A mergeable state."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._tables: list[pa.Table] = []

    def update(self, values: pa.Array, rows: RowKeys) -> None:
        encoded = values.dictionary_encode()
        level_count = len(encoded.dictionary)
        totals = {
            "rows": np.zeros(level_count, np.int64),
            "min_key": np.full(level_count, 2**64 - 1, np.uint64),
            "max_key": np.zeros(level_count, np.uint64),
        }
        codes = frozen(encoded.indices.fill_null(-1).to_numpy())
        _accumulate_rows(codes, frozen(rows.counts), frozen(rows.keys), *totals.values())
        totals["rows"] = totals["rows"].astype(np.float64)  # a stream's counts decay
        self._add([pa.table({"level": encoded.dictionary.cast(pa.large_string()), **totals})])

    def merge(self, other: "LevelCounts") -> "LevelCounts":
        self._add(other._tables)
        return self

    def add_earlier_counts(self, table: pa.Table, decay: float) -> None:
        """Add what `get_bounded_table` gave for earlier rows, which now count `decay` times."""
        self._add([table.set_column(1, "rows", pc.multiply(table["rows"], decay))])

    def get_bounded_table(self) -> pa.Table:
        """Return the counts of the commonest levels, and of as many others that occurred last."""
        total = self._total()  # in the order of first occurrence, so earlier counts come last
        if len(total) <= 2 * MAX_LEVELS:
            return total
        order = pc.sort_indices(total, _FREQUENCY_ORDER).to_numpy()
        recent = np.sort(order[MAX_LEVELS:])[:MAX_LEVELS]
        return total.take(np.sort(np.append(order[:MAX_LEVELS], recent)))

    def find_recurring_levels(self) -> pa.Array:
        total = self._total()
        return total["level"].filter(pa.array(~_find_singletons(total))).combine_chunks()

    def _add(self, tables: list[pa.Table]) -> None:
        self._tables += tables
        # Regrouping only when the new rows outnumber the old keeps the total cost linear.
        pending = sum(map(len, self._tables[1:]))
        if pending and pending >= max(len(self._tables[0]), 4096):
            self._total()

    def _total(self) -> pa.Table:
        grouped = pa.concat_tables(self._tables).group_by("level", use_threads=False)
        total = grouped.aggregate(_AGGREGATIONS)
        if len(total) > MAX_DISTINCT:
            raise DataError(
                f"Column '{self.name}' has more than {MAX_DISTINCT:,} distinct values, so it is "
                "an identifier rather than a category. Leave it out, or hash it into buckets."
            )
        totals = {name: total[f"{name}_{function}"] for name, function in _AGGREGATIONS}
        self._tables = [pa.table({"level": total["level"], **totals})]
        return self._tables[0]

    def levels(self, column: FeatureColumn, known_levels: Sequence[str] = ()) -> tuple[str, ...]:
        """The levels worth learning, sorted. A model takes the others as missing.

        `known_levels` were observed before these rows, so none of them is a singleton.
        """
        total = self._total()
        check_utf8(f"Column '{column.name}'", total["level"])
        if not column.declared_categorical:
            _refuse_misread_numbers(column.name, total["level"])
        is_known = pc.is_in(total["level"], pa.array(known_levels, pa.large_string()))
        is_singleton = _find_singletons(total) & ~is_known.to_numpy()
        if is_singleton.sum() > MAX_UNPOOLED_SINGLETONS:
            total = total.filter(pa.array(~is_singleton))
        total = total.sort_by(_FREQUENCY_ORDER)[:MAX_LEVELS]
        return tuple(sorted(total["level"].to_pylist()))


def build_level_table(levels: Sequence[str], row_counts: np.ndarray) -> pa.Table:
    """Return counts for the levels of a fitted model, none of which is a singleton."""
    return pa.table(
        {
            "level": pa.array(levels, pa.large_string()),
            "rows": np.maximum(row_counts, 2.0),
            "min_key": np.zeros(len(levels), np.uint64),
            "max_key": np.full(len(levels), 2**64 - 1, np.uint64),
        }
    )


@kernel
def _accumulate_rows(
    codes: np.ndarray,
    counts: np.ndarray,
    keys: np.ndarray,
    row_counts: np.ndarray,
    min_keys: np.ndarray,
    max_keys: np.ndarray,
) -> None:
    """Add each row to the totals of its level.

    codes, counts, keys : int32, int64, uint64, (row_count,); a code of -1 is null
    row_counts, min_keys, max_keys : int64, uint64, uint64, (level_count,); updated in place
    """
    for row in range(len(codes)):
        code = codes[row]
        if code >= 0:
            row_counts[code] += counts[row]
            min_keys[code] = min(min_keys[code], keys[row])
            max_keys[code] = max(max_keys[code], keys[row])


def _find_singletons(total: pa.Table) -> np.ndarray:
    """Return which levels have one row, or only copies of one record.

    Identical rows, or a weight, are separate events in aggregated data, but copies if a record was
    oversampled. They count as copies if their numeric features identify the record.
    """
    row_counts, min_keys, max_keys = (total[name].to_numpy() for name, _ in _AGGREGATIONS)
    is_singleton, is_uniform = row_counts <= 1, min_keys == max_keys
    features_vary = min_keys >> _LABEL_BITS != max_keys >> _LABEL_BITS
    only_labels_vary = ~is_uniform & ~features_vary
    # If rows of one level mostly differ in the label alone, the features describe the level.
    if only_labels_vary.sum() <= features_vary.sum() and (is_uniform & ~is_singleton).any():
        _, cells, sizes = np.unique(min_keys[is_uniform] >> _LABEL_BITS, False, True, True)
        is_singleton[is_uniform] |= sizes[cells] ** 2 < len(cells)
    return np.asarray(is_singleton)


def _refuse_misread_numbers(name: str, levels: pa.ChunkedArray) -> None:
    numbers = levels.filter(pc.match_substring_regex(levels, _NUMBER))
    has_fractions = pc.any(pc.match_substring_regex(numbers, _FRACTION)).as_py()
    if len(numbers) > (8 if has_fractions else 32) and len(numbers) >= 0.8 * len(levels):
        raise DataError(
            f"Column '{name}' holds strings, but {len(numbers):,} of its {len(levels):,} distinct "
            f"values look like numbers, such as {pc.max(numbers).as_py()!r}. Cast it to a number "
            "(for a CSV file, check inferSchema, nullValue and the decimal mark), or list it in "
            "categoricalCols if the values are codes."
        )
