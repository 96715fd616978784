"""The variance of the training labels in a row's leaves of a regression forest."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Spread(NamedTuple):
    leaf_variances: np.ndarray  # beside the forest's values
    leaf_means: np.ndarray = np.empty(0)  # the same; empty without shrinkage, as the values serve

    def is_valid(self, value_count: int) -> bool:
        return len(self.leaf_variances) == value_count and len(self.leaf_means) in (0, value_count)


class Votes:
    """Sums over the trees that vote on each row. They are taken about `origin`, for precision."""

    def __init__(self, origin: np.ndarray) -> None:
        self._origin = origin
        self.trees, self._sum, self._squares, self._within = np.zeros((4, len(origin)))

    def add(self, rows: np.ndarray | slice, values: np.ndarray, variances: np.ndarray) -> None:
        offsets = values - self._origin[rows]
        self.trees[rows] += 1
        self._sum[rows] += offsets
        self._squares[rows] += offsets * offsets
        self._within[rows] += variances

    def variances(self, between_factor: np.ndarray | float = 1.0) -> np.ndarray:
        between = np.maximum(self._squares - self._sum * self._sum / self.trees, 0)
        return np.asarray((self._within + between * between_factor) / self.trees)


class PooledErrors(NamedTuple):
    """What format 1 stores for quantiles: one distribution of errors, scaled to each row."""

    error_quantiles: np.ndarray  # in deviations, at even steps from 0 to 1
    label_range: np.ndarray  # (2,)
    least_variance: np.ndarray  # (1,): even where all trees agree, the label may differ

    def predict_quantiles(
        self, predictions: np.ndarray, votes: Votes, quantiles: Sequence[float]
    ) -> np.ndarray:
        grid = np.linspace(0, 1, len(self.error_quantiles))
        steps = np.interp(quantiles, grid, self.error_quantiles)
        student_correction = (votes.trees + 1) / np.maximum(votes.trees - 1, 1)
        deviations = np.sqrt(votes.variances(student_correction) + self.least_variance)
        return np.asarray(
            np.clip(predictions[:, None] + deviations[:, None] * steps, *self.label_range)
        )
