"""Rows far from the mean, which can each decide a weight. No other row can stand for them."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from sparkml_ext._core.features.dataset import Dataset
from sparkml_ext._core.features.moments import Moments
from sparkml_ext._core.features.onehot import OneHot
from sparkml_ext._core.features.schema import FeatureSchema
from sparkml_ext._training.neural.outliers import MIN_DENSITY, extract_columns

_TIER_DEVIATIONS = (5, 25)  # a row's tier is how many of these its largest deviation exceeds
TIER_COUNT = len(_TIER_DEVIATIONS) + 1


def find_dense_numbers(dataset: Dataset, features: Moments) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions in `features`, and the feature indices, of the dense numeric columns."""
    indices = OneHot(dataset.schema, features.selected_columns).features
    is_number = ~np.isin(indices, list(dataset.schema.arities()))
    columns = np.flatnonzero(is_number & (features.densities >= MIN_DENSITY))
    return columns, indices[columns]


@dataclass(frozen=True)
class Leverage:
    schema: FeatureSchema
    indices: np.ndarray  # of the features that have a value beyond the first tier
    means: np.ndarray
    deviations: np.ndarray

    @classmethod
    def from_moments(cls, dataset: Dataset, features: Moments) -> "Leverage | None":
        columns, indices = find_dense_numbers(dataset, features)
        features = features.take_columns(columns)
        means, deviations = features.summarize_features()
        has_tail = features.compute_max_distances(means) > _TIER_DEVIATIONS[0] * deviations
        has_tail &= deviations > 0
        arrays = (indices[has_tail], means[has_tail], deviations[has_tail])
        return cls(dataset.schema, *arrays) if has_tail.any() else None

    def compute_tiers(self, batch: pa.RecordBatch) -> np.ndarray:
        values = extract_columns(self.schema.encode(batch), self.indices).T
        distances = np.nan_to_num(np.abs(values - self.means) / self.deviations).max(axis=1)
        return np.searchsorted(_TIER_DEVIATIONS, distances)
