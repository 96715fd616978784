"""The training input: what is known before it is read, and after."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkml_ext._core.features.columns import (
    FeatureColumn,
    doubles,
    key_of,
    null_vectors,
    read_vectors,
    rows_where,
)
from sparkml_ext._core.features.faults import (
    HELD_OUT,
    LABEL,
    WEIGHT,
    Faults,
    Findings,
    screened,
    unusable,
)
from sparkml_ext._core.features.labels import Classes, Label
from sparkml_ext._core.features.matrix import Matrix, dense
from sparkml_ext._core.features.schema import FeatureSchema

MAX_MAGNITUDE = 1e150  # of a value whose square is summed
_TOO_LARGE = "huge (beyond 1e150) value"


@dataclass(frozen=True)
class Problem:
    """What is known of the training input before it is read. Names are the user's."""

    schema: FeatureSchema
    label: str
    classification: bool
    weight: str | None = None
    skip_invalid: bool = False
    indexed_classes: int | None = None
    positive_label: Label | None = None
    class_weight: str | dict[Label, float] | None = None
    array_label: bool = False
    held_out: str | None = None  # the column behind the field HELD_OUT, if batches have it
    counts: bool = False  # whether a negative label is a fault
    finite: bool = False  # whether a feature or label beyond MAX_MAGNITUDE is a fault
    complete: bool = False  # whether a missing feature is too
    label_indexer_labels: tuple[str, ...] = ()
    initial_schema: FeatureSchema | None = None  # of initialModel, whose levels are no singletons

    @property
    def validated(self) -> bool:
        return self.held_out is not None

    def usable(self, batch: pa.RecordBatch) -> tuple[pa.RecordBatch, Faults]:
        """The sound rows, and the faults of the others."""
        findings = unusable(batch, LABEL, f"labelCol '{self.label}'")
        if self.finite and not self.classification:
            name = f"labelCol '{self.label}'"
            findings[name, _TOO_LARGE] = _find_huge_values(batch, LABEL, name)[name, _TOO_LARGE]
        if self.counts:
            negative = rows_where(batch, LABEL, lambda labels: labels < 0)
            findings[f"For the poisson loss, labelCol '{self.label}'", "negative value"] = negative
        for position, column in enumerate(self.schema.columns):
            key, name = key_of(position), f"Column '{column.name}'"
            if column.kind == "vector":
                findings[name, "null vector"] = null_vectors(batch, key)
            if self.finite and column.kind != "category":
                findings |= _find_huge_values(batch, key, name)
            if self.complete:
                findings[name, "missing value"] = rows_where(batch, key, np.isnan)
        return screened(batch, findings, self.weight)

    def part(self, batch: pa.RecordBatch, held_out: bool) -> pa.RecordBatch:
        """The training rows, or the validation rows."""
        return batch.filter(pc.equal(batch.column(HELD_OUT), held_out)) if self.validated else batch

    def targets(self, batch: pa.RecordBatch, outputs: int | None = None) -> np.ndarray:
        """The labels of a regression: (rows,), or (rows, outputs) if they are arrays."""
        if not self.array_label:
            return doubles(batch.column(LABEL))
        return dense(read_vectors(batch, LABEL, FeatureColumn(self.label, "vector", outputs)))


def _find_huge_values(batch: pa.RecordBatch, key: str, name: str) -> Findings:
    is_huge = rows_where(batch, key, _exceeds_max_magnitude)
    is_infinite = rows_where(batch, key, np.isinf) if is_huge.any() else is_huge
    return {(name, "infinite value"): is_infinite, (name, _TOO_LARGE): is_huge & ~is_infinite}


def _exceeds_max_magnitude(values: np.ndarray) -> np.ndarray:
    return (values > MAX_MAGNITUDE) | (values < -MAX_MAGNITUDE)


class Examples(NamedTuple):
    features: Matrix
    labels: np.ndarray  # values, or a rank among the classes seen
    weights: np.ndarray | None


@dataclass(frozen=True)
class Dataset:
    """What the survey found: all that is needed to turn batches into examples."""

    problem: Problem
    schema: FeatureSchema
    classes: Classes | None
    class_weights: np.ndarray | None
    class_totals: np.ndarray | None  # with class weights applied
    rows: int
    partition_rows: tuple[int, ...]
    held_out_rows: int
    skipped_rows: int
    label_range: tuple[float, float]
    weight_range: tuple[float, float]  # with class weights applied

    def numbers_among(self, features: np.ndarray) -> int:
        """How many of these features are not columns of strings, whose gaps are a level."""
        return len(np.setdiff1d(features, list(self.schema.levels())))

    def examples(self, batch: pa.RecordBatch, held_out: bool = False) -> Examples | None:
        batch = self.problem.part(self.problem.usable(batch)[0], held_out)
        if held_out and self.classes is not None:  # a class that training lacks has no loss
            batch = batch.filter(pc.is_in(batch.column(LABEL), pa.array(self.classes.seen_values)))
        if batch.num_rows == 0:
            return None
        if self.classes is None:
            labels = self.problem.targets(batch)
        else:
            labels = self.classes.encode(batch.column(LABEL))
        weights = None if self.problem.weight is None else doubles(batch.column(WEIGHT))
        if self.class_weights is not None:
            weights = self.class_weights[labels] * (1.0 if weights is None else weights)
        return Examples(self.schema.encode(batch), labels, weights)
