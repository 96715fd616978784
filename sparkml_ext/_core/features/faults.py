"""Rows that cannot be used, and why."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from sparkml_ext._core.errors import DataError, NoRowsError, counted
from sparkml_ext._core.features.columns import doubles, null_vectors, rows_where

LABEL, WEIGHT, HELD_OUT = "label", "weight", "held_out"

# For each (column, fault), which rows have it.
Findings = dict[tuple[str, str], np.ndarray]


@dataclass(frozen=True)
class Faults:
    """A mergeable state."""

    rows: int = 0
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)

    def merge(self, other: "Faults") -> "Faults":
        return Faults(self.rows + other.rows, self.counts + other.counts)

    def __str__(self) -> str:
        return " ".join(
            f"{column} has {counted(count, fault)}."
            for (column, fault), count in sorted(self.counts.items())
        )

    def check(self, skip: bool, rows_left: int, work: str, weighted: bool) -> None:
        if self.rows and not skip:
            raise DataError(f'{self} Drop those rows, or pass handleInvalid="skip".')
        if rows_left == 0:
            needed = "one row with a weight above 0" if weighted else "one row"
            error = NoRowsError(
                f"{work} needs at least {needed}, but there are 0 rows. {self}".strip()
            )
            error.skipped_rows = self.rows
            raise error


def nulls_of(values: pa.Array) -> np.ndarray:
    return values.is_null().to_numpy(zero_copy_only=False)


def check_utf8(subject: str, values: pa.Array | pa.ChunkedArray) -> None:
    """Raise if a string is not valid UTF-8, which Spark does not check."""
    try:
        values.validate(full=True)
    except pa.ArrowInvalid:
        texts = values.cast(pa.large_binary()).drop_null().to_pylist()
        invalid = next(text for text in texts if text.decode(errors="ignore").encode() != text)
        raise DataError(
            f"{subject} holds {invalid[:50]!r}, which is not valid UTF-8. Read the file with its "
            "encoding, or convert the column with decode()."
        ) from None


def unusable(batch: pa.RecordBatch, key: str, column: str) -> Findings:
    """Where a column of labels or predictions, single or as vectors, holds none."""
    if key not in batch.schema.names:
        not_finite = rows_where(batch, key, lambda values: ~np.isfinite(values))
        return {
            (column, "null value"): null_vectors(batch, key),
            (column, "NaN or infinite value"): not_finite,
        }
    values = batch.column(key)
    is_null = nulls_of(values)
    findings = {(column, "null value"): is_null}
    if pa.types.is_floating(values.type):
        findings[column, "NaN or infinite value"] = ~np.isfinite(doubles(values)) & ~is_null
    return findings


def screened(
    batch: pa.RecordBatch, findings: Mapping[tuple[str, str], np.ndarray], weight: str | None
) -> tuple[pa.RecordBatch, Faults]:
    """The sound rows. One of weight 0 is dropped too, and nothing in it counts as a fault."""
    matters = np.ones(batch.num_rows, bool)
    if weight is not None:
        weights = doubles(batch.column(WEIGHT))
        bad = ~np.isfinite(weights) | (weights < 0)
        findings = {
            **findings,
            (f"weightCol '{weight}'", "negative, null or non-finite value"): bad,
        }
        matters = weights != 0
    invalid = np.logical_or.reduce(list(findings.values())) & matters
    keep = matters & ~invalid
    if keep.all():
        return batch, Faults()
    counts = +Counter({fault: int((rows & matters).sum()) for fault, rows in findings.items()})
    return batch.filter(pa.array(keep)), Faults(int(invalid.sum()), counts)
