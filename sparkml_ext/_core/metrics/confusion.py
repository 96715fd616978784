"""The weight of each pair of true and predicted class."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from sparkml_ext._core.errors import DataError
from sparkml_ext._core.features.labels import MAX_CLASSES, Label


@dataclass(frozen=True)
class Confusion:
    labels: tuple[Label, ...]  # sorted
    pairs: np.ndarray  # (2, cells): the true and the predicted label, as positions in `labels`
    weights: np.ndarray  # (cells,)

    @classmethod
    def of(cls, truth: pa.Array, predicted: pa.Array, weights: np.ndarray) -> "Confusion":
        labels, codes = encoded(truth, predicted)
        return cls._summed(labels, codes.reshape(2, -1), weights)

    def merge(self, other: "Confusion") -> "Confusion":
        labels = united(self.labels, other.labels)
        pairs = [positions(own.labels, labels)[own.pairs] for own in (self, other)]
        weights = np.concatenate([self.weights, other.weights])
        return self._summed(labels, np.concatenate(pairs, axis=1), weights)

    @classmethod
    def _summed(
        cls, labels: tuple[Label, ...], pairs: np.ndarray, weights: np.ndarray
    ) -> "Confusion":
        cells = pairs[0] * len(labels) + pairs[1]
        if len(labels) ** 2 <= 4 * len(cells):
            sums = np.bincount(cells, weights)
            cells = np.flatnonzero(sums)
            sums = sums[cells]
        else:
            cells, which = np.unique(cells, return_inverse=True)
            sums = np.bincount(which, weights)
        return cls(labels, np.stack(np.divmod(cells, len(labels))), sums)

    def matrix(self, order: tuple[Label, ...]) -> sparse.csr_matrix:
        """Rows are true classes. `order` holds all of `labels`, and may hold more."""
        pairs = positions(self.labels, order)[self.pairs]
        return sparse.csr_matrix((self.weights, tuple(pairs)), shape=(len(order), len(order)))

    def support(self) -> dict[Label, float]:
        totals = np.bincount(self.pairs[0], self.weights, len(self.labels))
        return dict(zip(self.labels, totals.tolist(), strict=True))


def encoded(*arrays: pa.Array) -> tuple[tuple[Label, ...], np.ndarray]:
    """The distinct labels of all arrays, sorted, and the position of each value among them."""
    dictionaries = [values.dictionary_encode() for values in arrays]
    _check_count(max(len(array.dictionary) for array in dictionaries))
    distinct = [tuple(map(to_label, array.dictionary.to_pylist())) for array in dictionaries]
    labels = reduce(united, distinct, distinct[0])
    codes = [
        positions(array_labels, labels)[array.indices.to_numpy()]
        for array_labels, array in zip(distinct, dictionaries, strict=True)
    ]
    return labels, np.concatenate(codes)


def to_label(value: Any) -> Label:
    """Convert a number to a float, or to an int if it is an integer that a float would round."""
    if isinstance(value, str | bool | float):
        return value
    return int(value) if abs(value) >= 2**53 and value == int(value) else float(value)


def united(left: tuple[Label, ...], right: tuple[Label, ...]) -> tuple[Label, ...]:
    labels = {*left, *right}
    _check_count(len(labels))
    if len({isinstance(label, str) for label in labels}) > 1:
        raise DataError("Strings and numbers cannot be mixed as classes.")
    return tuple(sorted(labels))


def positions(labels: tuple[Label, ...], order: tuple[Label, ...]) -> np.ndarray:
    """Where each label is in `order`; -1 if it is not."""
    place = {label: at for at, label in enumerate(order)}
    return np.array([place.get(label, -1) for label in labels], np.int64)


def _check_count(classes: int) -> None:
    if classes > MAX_CLASSES:
        raise DataError(
            f"The labels and predictions have more than {MAX_CLASSES:,} distinct values, the "
            "limit for classes. If they are quantities, use RegressionEvaluator."
        )
