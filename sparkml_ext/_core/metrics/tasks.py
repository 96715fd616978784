"""How each kind of tally is read from Arrow batches.

A batch has the fields LABEL, PREDICTION, SCORE, WEIGHT, MASK and GROUP, as far as they are needed.
A vector travels as the three fields that `features.columns` describes.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkml_ext._core.errors import DataError
from sparkml_ext._core.features.columns import (
    FeatureColumn,
    doubles,
    null_vectors,
    read_vectors,
    rows_where,
    vector_fields,
)
from sparkml_ext._core.features.faults import (
    LABEL,
    WEIGHT,
    Faults,
    Findings,
    nulls_of,
    screened,
    unusable,
)
from sparkml_ext._core.features.labels import Label, listed
from sparkml_ext._core.features.matrix import dense
from sparkml_ext._core.metrics.classification import ClassificationTally, Scores
from sparkml_ext._core.metrics.confusion import Confusion, encoded, positions
from sparkml_ext._core.metrics.multilabel import MultilabelTally
from sparkml_ext._core.metrics.regression import RegressionTally
from sparkml_ext._core.predictor import PREDICTION

SCORE, MASK, GROUP = "score", "mask", "group"
EPS = 1e-15  # by default, log loss clips probabilities this far from 0 and 1
_ROUNDING = 1e-6


class Tally(Protocol):
    """`budget` is the number of buckets that all of its sketches share."""

    @property
    def rows(self) -> int: ...
    def merge(self, other: Self, budget: int) -> Self: ...
    def within(self, budget: int) -> Self: ...


@dataclass(frozen=True)
class Task(ABC):
    names: dict[str, str]  # for each field read, the column as the user named it

    def usable(self, batch: pa.RecordBatch) -> tuple[pa.RecordBatch, Faults]:
        findings: Findings = {}
        for key, name in self.names.items():
            if key in (LABEL, PREDICTION, MASK, SCORE):
                findings |= self._findings(batch, key, name)
        return screened(batch, findings, self.names.get(WEIGHT))

    def _findings(self, batch: pa.RecordBatch, key: str, name: str) -> Findings:
        return unusable(batch, key, name)

    def tally(self, batch: pa.RecordBatch, budget: int) -> Tally:
        """Of a batch of usable rows."""
        weighted = WEIGHT in self.names
        weights = doubles(batch.column(WEIGHT)) if weighted else np.ones(batch.num_rows)
        return self._tally(batch, weights, budget)

    @abstractmethod
    def _tally(self, batch: pa.RecordBatch, weights: np.ndarray, budget: int) -> Any: ...

    def _matrix(self, batch: pa.RecordBatch, key: str, width: int | None = None) -> np.ndarray:
        if key in batch.schema.names:
            return doubles(batch.column(key))[:, None]
        try:
            return dense(read_vectors(batch, key, FeatureColumn(key, "vector", width)))
        except DataError:
            sizes = batch.column(vector_fields(key)[0]).unique().to_pylist()
            lengths = sorted({*sizes, sizes[0] if width is None else width})
            raise DataError(
                f"{self.names[key]} should hold one value for each class or output, but lengths of "
                f"{listed(lengths)} meet here. For sequences of several lengths, set maskCol."
            ) from None


@dataclass(frozen=True)
class RegressionTask(Task):
    quantiles: bool = True

    def _tally(self, batch: pa.RecordBatch, weights: np.ndarray, budget: int) -> RegressionTally:
        truth = self._matrix(batch, LABEL)
        predicted = self._matrix(batch, PREDICTION, truth.shape[1])
        if predicted.shape != truth.shape or truth.size == 0:
            raise DataError(
                f"{self.names[LABEL]} has {truth.shape[1]} outputs, and {self.names[PREDICTION]} "
                f"has {predicted.shape[1]}. They need the same number, and at least one."
            )
        return RegressionTally.of(truth, predicted, weights, budget if self.quantiles else None)


@dataclass(frozen=True)
class MultilabelTask(Task):
    def _findings(self, batch: pa.RecordBatch, key: str, name: str) -> Findings:
        if key == MASK:
            return super()._findings(batch, key, name)
        sets = batch.column(key)
        items = pa.record_batch([sets.flatten()], [key])
        bad = np.logical_or.reduce(list(unusable(items, key, name).values()))
        has_bad = np.bincount(pc.list_parent_indices(sets).to_numpy()[bad], minlength=len(sets)) > 0
        return {(name, "null value"): nulls_of(sets), (name, "null or NaN label"): has_bad}

    def _tally(self, batch: pa.RecordBatch, weights: np.ndarray, budget: int) -> MultilabelTally:
        return MultilabelTally.of(batch.column(LABEL), batch.column(PREDICTION), weights)


@dataclass(frozen=True)
class ClassificationTask(Task):
    order: tuple[Label, ...] | None = None  # of the scores; None for MLlib's 0, 1, 2, ...
    declared: tuple[Label, ...] = ()
    positive: Label | None = None
    eps: float | None = None  # None if the scores are not probabilities
    admits_unknown: bool = False  # whether a label may be missing from `order`

    def _findings(self, batch: pa.RecordBatch, key: str, name: str) -> Findings:
        is_vector = key not in batch.schema.names
        if key == SCORE:
            nulls = null_vectors(batch, key) if is_vector else nulls_of(batch.column(key))
            findings = {(name, "null value"): nulls}
            findings[name, "NaN value"] = rows_where(batch, key, np.isnan) & ~nulls
            if self.eps is not None:
                outside = rows_where(batch, key, lambda p: np.abs(p - 0.5) > 0.5 + _ROUNDING)
                findings[name, "value outside 0 to 1"] = outside
            return findings
        if key == LABEL and is_vector:
            ones = rows_where(batch, key, lambda v: v == 1, count=True)
            nonzeros = rows_where(batch, key, lambda v: v != 0, count=True)
            return {(name, "null or not one-hot value"): (ones != 1) | (nonzeros != 1)}
        return super()._findings(batch, key, name)

    def _tally(
        self, batch: pa.RecordBatch, weights: np.ndarray, budget: int
    ) -> ClassificationTally:
        truth, predicted = self._truth(batch), PREDICTION in self.names
        confusion = Confusion.of(truth, batch.column(PREDICTION) if predicted else truth, weights)
        scores = self._scores(batch, truth, weights, budget) if SCORE in self.names else None
        return ClassificationTally(
            batch.num_rows, confusion, predicted, scores, self.declared, self.positive
        )

    def _truth(self, batch: pa.RecordBatch) -> pa.Array:
        if LABEL in batch.schema.names:
            return batch.column(LABEL)
        hot = self._matrix(batch, LABEL, (self.order and len(self.order)) or None).argmax(axis=1)
        return pa.array(self.order).take(hot) if self.order else pa.array(hot.astype(np.float64))

    def _scores(
        self, batch: pa.RecordBatch, truth: pa.Array, weights: np.ndarray, budget: int
    ) -> Scores:
        labels, codes = encoded(truth)
        scores = self._matrix(batch, SCORE, (self.order and len(self.order)) or None)
        if self.eps is not None:
            scores = np.clip(scores, 0, 1)
        if SCORE in batch.schema.names:  # one number: the score of the positive class
            assert self.positive is not None
            both = np.concatenate([(self.eps is not None) - scores, scores], axis=1)
            columns = np.array([label == self.positive for label in labels], np.int64)
            return Scores.of(both, columns[codes], weights, {self.positive: 1}, self.eps, budget)

        order = self.order or tuple(map(float, range(scores.shape[1])))
        columns = positions(labels, order)
        if columns.min() < 0 and not self.admits_unknown:
            raise DataError(
                f"{self.names[LABEL]} holds {labels[columns.argmin()]!r}, but the {len(order)} "
                f"places of {self.names[SCORE]} stand for {listed(list(order))}. Say which class "
                "is in which place with classes=[...]."
            )
        pair = self.declared or order
        if self.eps is None and len(pair) == 2:
            scores = _center_pair(scores, *positions(pair, order))
        wanted = self.declared or (order[1:] if len(order) == 2 else order)
        wanted = wanted if self.positive not in order else (self.positive,)
        curves = dict(zip(wanted, positions(wanted, order).tolist(), strict=True))
        return Scores.of(scores, columns[codes], weights, curves, self.eps, budget)


def _center_pair(scores: np.ndarray, first_index: int, second_index: int) -> np.ndarray:
    """Subtract each row's mean from the raw scores of two classes.

    Two logits share an arbitrary offset, so only their difference ranks the rows.
    """
    first, second = scores[:, first_index] / 2, scores[:, second_index] / 2
    margins = np.subtract(second, first, out=np.zeros(len(scores)), where=second != first)
    centered = np.full(scores.shape, -np.inf)
    centered[:, first_index], centered[:, second_index] = -margins, margins
    return centered
