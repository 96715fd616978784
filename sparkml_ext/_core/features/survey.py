"""The first pass over the training rows: what is in them, and what is wrong with them."""

import dataclasses
import math
from collections import Counter
from typing import Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np
import pyarrow as pa

from sparkml_ext._core.errors import DataError
from sparkml_ext._core.features.columns import FeatureColumn, doubles, key_of
from sparkml_ext._core.features.dataset import Dataset, Problem
from sparkml_ext._core.features.faults import LABEL, WEIGHT, Faults
from sparkml_ext._core.features.labels import BOOLEAN_CLASSES, Classes, ClassTotals
from sparkml_ext._core.features.levels import LevelCounts, RowKeys
from sparkml_ext._core.features.matrix import Matrix, side_by_side
from sparkml_ext._core.features.nominal import NominalCodes
from sparkml_ext._core.features.row_sample import hash_categories
from sparkml_ext._core.features.schema import FeatureSchema


class FeatureSummary(Protocol):
    """What a model family wants to know of the numeric features.

    Categories arrive as NaN and classes as None, or both as hashes if `samples_rows` is true.
    """

    def update(
        self, features: Matrix, targets: np.ndarray | None, weights: np.ndarray | None, /
    ) -> None: ...
    def merge(self, other: Self) -> Self: ...


class NoSummary:
    def update(self, *_: object) -> None:
        pass

    def merge(self, other: Self) -> Self:
        return self


S = TypeVar("S", bound=FeatureSummary)

# The first rows of a stream are too few to show that its labels are measurements.
_MIN_STREAM_ROWS = 2000


class StreamPosition(NamedTuple):
    """What a stream has seen before the surveyed batch."""

    row_count: int
    classes: Classes | None


class Survey(Generic[S]):
    """A mergeable state. It also keeps the batches themselves, until they exceed `keep_bytes`."""

    def __init__(
        self, problem: Problem, features: S, keep_bytes: int = 0, partition: int = 0
    ) -> None:
        self.problem = problem
        self.features = features
        self.rows = self.held_out_rows = 0
        self.partition_rows: Counter[int] = Counter()
        self.faults = Faults()
        self.widths: list[int] | None = None
        self.levels = {
            position: LevelCounts(column.name)
            for position, column in enumerate(problem.schema.columns)
            if column.kind == "category"
        }
        self.nominal_codes = {
            position: NominalCodes(column)
            for position, column in enumerate(problem.schema.columns)
            if column.nominal_slots
        }
        self.class_totals = ClassTotals(problem.label)
        self.label_range = self.weight_range = (math.inf, -math.inf)
        self.batches: dict[int, list[pa.RecordBatch]] | None = {}  # by partition
        self._keep_bytes, self.nbytes, self._partition = keep_bytes, 0, partition

    def _keep(self, batches: dict[int, list[pa.RecordBatch]] | None, size: int) -> None:
        self.nbytes += size
        if self.batches is None or batches is None or self.nbytes > self._keep_bytes:
            self.batches = None
        else:
            for partition, own in batches.items():
                self.batches.setdefault(partition, []).extend(own)

    def update(self, batch: pa.RecordBatch) -> None:
        self._keep({self._partition: [batch]}, batch.nbytes)
        batch, faults = self.problem.usable(batch)
        self.faults = self.faults.merge(faults)
        usable, batch = batch.num_rows, self.problem.part(batch, held_out=False)
        self.held_out_rows += usable - batch.num_rows
        if batch.num_rows == 0:
            return
        self.rows += batch.num_rows
        self.partition_rows[self._partition] += batch.num_rows
        weights = None if self.problem.weight is None else doubles(batch.column(WEIGHT))
        self.weight_range = _span(self.weight_range, (1.0,) if weights is None else weights)
        targets = None if self.problem.classification else self.problem.targets(batch)
        if targets is None:
            self.class_totals.update(batch.column(LABEL), weights)
        elif targets.size:
            self.label_range = _span(self.label_range, targets)
        parts = self.problem.schema.parts(batch)
        outputs = 1 if targets is None else targets[0].size
        self._agree_on([*(part.shape[1] for part in parts), outputs])
        if getattr(self.features, "samples_rows", False):
            for position in self.levels:
                parts[position] = hash_categories(batch.column(key_of(position)))[:, None]
            targets = hash_categories(batch.column(LABEL)) if targets is None else targets
        self.features.update(side_by_side(parts), targets, weights)
        self._update_categories(batch, parts, targets, weights)

    def _update_categories(
        self,
        batch: pa.RecordBatch,
        parts: list[Matrix],
        targets: np.ndarray | None,
        weights: np.ndarray | None,
    ) -> None:
        for position, codes in self.nominal_codes.items():
            codes.update(parts[position])
        if not self.levels:
            return
        numeric_parts = [part for index, part in enumerate(parts) if index not in self.levels]
        labels = hash_categories(batch.column(LABEL)) if targets is None else targets
        rows = RowKeys.from_rows(numeric_parts, labels, weights)
        for position, counts in self.levels.items():
            counts.update(batch.column(key_of(position)), rows)

    def _agree_on(self, widths: list[int]) -> None:
        """The widths are those of the feature columns, then the label's."""
        self.widths = self.widths or widths
        columns = (*self.problem.schema.columns, FeatureColumn(self.problem.label, "vector"))
        for column, *pair in zip(columns, self.widths, widths, strict=True):
            if pair[0] != pair[1]:
                raise column.wrong_width(*pair)

    def merge(self, other: Self) -> Self:
        self._keep(other.batches, other.nbytes)
        self.faults = self.faults.merge(other.faults)
        self.held_out_rows += other.held_out_rows
        if other.widths is None:
            return self
        self._agree_on(other.widths)
        self.rows += other.rows
        self.partition_rows += other.partition_rows
        self.features.merge(other.features)
        for position, counts in self.levels.items():
            counts.merge(other.levels[position])
        for position, codes in self.nominal_codes.items():
            codes.merge(other.nominal_codes[position])
        self.class_totals.merge(other.class_totals)
        self.weight_range = _span(self.weight_range, other.weight_range)
        if not self.problem.classification:
            self.label_range = _span(self.label_range, other.label_range)
        return self

    def check_rows(self) -> None:
        problem = self.problem
        self.faults.check(problem.skip_invalid, self.rows, "Training", problem.weight is not None)

    def conclude(self, stream: StreamPosition | None = None) -> Dataset:
        """Describe the rows, or raise what is wrong with them."""
        problem = self.problem
        self.check_rows()
        assert self.widths is not None

        if self.widths[-1] == 0:
            raise DataError(f"labelCol '{problem.label}' holds empty arrays.")
        if problem.validated and self.held_out_rows == 0:
            raise DataError("validationIndicatorCol is true in no row. Mark some, or unset it.")

        classes = class_weights = totals = None
        lightest, heaviest = self.weight_range
        if problem.classification:
            classes = self._build_classes(stream)
            totals = np.array([self.class_totals.weights[label] for label in classes.seen_values])
            if problem.class_weight is not None:
                class_weights = self.class_totals.multipliers(
                    classes, problem.class_weight, more_to_come=stream is not None
                )
                totals = totals * class_weights
                lightest, heaviest = lightest * class_weights.min(), heaviest * class_weights.max()
        columns = tuple(self._column(*pair) for pair in enumerate(self.widths[:-1]))
        if not any(column.width for column in columns):
            raise DataError("Training needs at least one feature, but the vectors have length 0.")
        return Dataset(
            problem=problem,
            schema=FeatureSchema(columns),
            classes=classes,
            class_weights=class_weights,
            class_totals=totals,
            rows=self.rows,
            partition_rows=tuple(
                self.partition_rows[at] for at in range(max(self.partition_rows) + 1)
            ),
            held_out_rows=self.held_out_rows,
            skipped_rows=self.faults.rows,
            label_range=self.label_range,
            weight_range=(lightest, heaviest),
        )

    def get_schema(self) -> FeatureSchema:
        """Return the columns with their widths, but without their levels."""
        assert self.widths is not None
        pairs = zip(self.problem.schema.columns, self.widths, strict=False)
        return FeatureSchema(tuple(dataclasses.replace(c, width=width) for c, width in pairs))

    def _build_classes(self, stream: StreamPosition | None) -> Classes:
        problem = self.problem
        row_count = max(self.rows + stream.row_count, _MIN_STREAM_ROWS) if stream else self.rows
        classes = Classes.of(self.class_totals.labels(row_count), problem.indexed_classes, None)
        classes = dataclasses.replace(classes, indexer_labels=problem.label_indexer_labels)
        if stream and isinstance(classes.values[0], bool):
            classes = BOOLEAN_CLASSES.append_classes(classes)
        if stream and stream.classes:
            classes = stream.classes.append_classes(classes)
        return classes.with_positive(problem.positive_label, more_to_come=stream is not None)

    def _column(self, position: int, width: int) -> FeatureColumn:
        column = self.problem.schema.columns[position]
        if position in self.nominal_codes:
            column = self.nominal_codes[position].resolve_slots(column)
        if position in self.levels:
            initial = self.problem.initial_schema.columns if self.problem.initial_schema else ()
            known_levels = initial[position].levels if position < len(initial) else ()
            levels = self.levels[position].levels(column, known_levels)
            column = dataclasses.replace(column, levels=levels)
        return dataclasses.replace(column, width=width)


def _span(span: tuple[float, float], values: np.ndarray | tuple[float, ...]) -> tuple[float, float]:
    return min(span[0], float(np.min(values))), max(span[1], float(np.max(values)))
