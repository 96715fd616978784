"""The tally of predicted sets of labels."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from sparkml_ext._core.arrays import offsets_of
from sparkml_ext._core.features.labels import Label
from sparkml_ext._core.metrics.confusion import encoded, positions, united

ROW_SCORES = ("subsetAccuracy", "accuracy", "precision", "recall", "f1Measure")


@dataclass(frozen=True)
class MultilabelTally:
    rows: int
    weight: float
    labels: tuple[Label, ...]
    counts: np.ndarray  # (3, labels): the weight where each is in both sets, true, and predicted
    row_scores: np.ndarray  # weighted sums, in the order of ROW_SCORES

    @classmethod
    def of(cls, truth: pa.Array, predicted: pa.Array, weights: np.ndarray) -> "MultilabelTally":
        labels, codes = encoded(truth.flatten(), predicted.flatten())
        lengths = np.concatenate([pc.list_value_length(sets) for sets in (truth, predicted)])
        offsets = offsets_of(lengths)
        shape = (len(lengths), max(len(labels), 1))
        members = sparse.csr_matrix((np.ones(len(codes), bool), codes, offsets), shape)
        members.sum_duplicates()
        true, said = members[: len(truth)], members[len(truth) :]
        sets = (true.multiply(said).tocsr(), true, said)
        common, actual, claimed = (np.diff(own.indptr) for own in sets)
        union = actual + claimed - common
        scores = [
            common == union,
            *(common / np.maximum(size, 1) for size in (union, claimed, actual)),
            2 * common / np.maximum(actual + claimed, 1),
        ]
        counts = np.stack([weights @ own for own in sets])[:, : len(labels)]
        return cls(len(truth), float(weights.sum()), labels, counts, np.stack(scores) @ weights)

    def merge(self, other: "MultilabelTally", budget: int) -> "MultilabelTally":
        labels = united(self.labels, other.labels)
        counts = np.zeros((3, len(labels)))
        for own in (self, other):
            counts[:, positions(own.labels, labels)] += own.counts
        sums = (self.rows + other.rows, self.weight + other.weight)
        return MultilabelTally(*sums, labels, counts, self.row_scores + other.row_scores)

    def within(self, budget: int) -> "MultilabelTally":
        return self
