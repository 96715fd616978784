"""Generated tables. Hypothesis draws and shrinks a TableSpec, and numpy fills in the values."""

from dataclasses import dataclass, replace

import numpy as np
from hypothesis import strategies as st
from scipy import special


def insert_outlier(values, random):
    values = values.copy()
    values[random.integers(len(values))] = random.choice([-1, 1]) * 10.0 ** random.integers(3, 10)
    return values


def generate_rounding_noise(latent, random):
    factors = random.uniform(1, 100, len(latent))
    return factors * 0.19 / factors


def generate_levels(latent, level_count, skew=1):
    """Return level names that partition `latent`. A `skew` above 1 makes most levels rare."""
    codes = (special.ndtr(latent) ** skew * level_count).astype(int)
    return np.array([f"level {code * 37 % 401}" for code in codes], object)


def generate_vectors(latent, random):
    matrix = np.column_stack([latent, *random.normal(size=(3, len(latent)))])
    return np.where(random.random(matrix.shape) < [0.1, 0.5, 0.9, 1], 0.0, matrix)


# Each maps a standard normal variable, on which the label depends, to a feature column.
NUMERIC_COLUMNS = {
    "normal": lambda latent, random: latent,
    "integer": lambda latent, random: np.round(3 * latent),
    "offset": lambda latent, random: latent + 1.7e9,
    "tiny": lambda latent, random: latent * 1e-12,
    "huge": lambda latent, random: latent * 1e15,
    "heavy_tail": lambda latent, random: np.exp(3 * latent),
    "outlier": insert_outlier,
    "constant": lambda latent, random: np.full(len(latent), 0.1),
    "near_constant": generate_rounding_noise,
    "rare_flag": lambda latent, random: (latent > 2) * 1.0,
    "mostly_zero": lambda latent, random: np.maximum(latent - 1, 0),
    "collinear": lambda latent, random: np.c_[
        latent, latent + 1e-4 * random.normal(size=len(latent))
    ],
    "redundant": lambda latent, random: np.c_[latent, 2 * latent + 1],
    "vector": generate_vectors,
}
STRING_COLUMNS = {
    "few_levels": lambda latent, random: generate_levels(latent, 4),
    "rare_levels": lambda latent, random: generate_levels(latent, 12, skew=8),
    "many_levels": lambda latent, random: generate_levels(latent, 40),
}
COLUMNS = NUMERIC_COLUMNS | STRING_COLUMNS

# Each maps the signal plus noise to labels.
REGRESSION_LABELS = {
    "normal": lambda signal, random: signal,
    "offset": lambda signal, random: signal + 1e9,
    "tiny": lambda signal, random: signal * 1e-12,
    "huge": lambda signal, random: signal * 1e12,
    "heavy_tail": lambda signal, random: np.exp(signal),
    "outlier": insert_outlier,
    "mostly_zero": lambda signal, random: np.maximum(signal - np.quantile(signal, 0.8), 0),
    "count": lambda signal, random: random.poisson(np.exp(signal / 2)) * 1.0,
}
# The quantiles of the signal that separate the classes.
CLASS_BOUNDARIES = {
    "binary": [0.5],
    "rare_positive": [0.97],
    "multiclass": [0.3, 0.6],
    "rare_class": [0.4, 0.7, 0.99],
}
CLASS_VALUES = {
    "index": [0.0, 1.0, 2.0, 3.0],
    "from_one": [1.0, 2.0, 3.0, 4.0],
    "signed": [-1.0, 1.0, 500.0, 1e12],
    "string": ["yes", "no", "", "größer"],
    "boolean": [False, True, False, True],
}
WEIGHTS = {
    "none": lambda count, random: None,
    "integer": lambda count, random: random.choice([1.0, 2.0, 9.0], count, p=[0.6, 0.3, 0.1]),
    "with_zeros": lambda count, random: random.uniform(size=count) * (np.arange(count) % 7 > 0),
    "heavy_tail": lambda count, random: np.exp(1.5 * random.normal(size=count)),
    "tiny": lambda count, random: random.uniform(1, 2, count) * 1e-9,
}


@dataclass(frozen=True)
class Table:
    """`features` has arrays of numbers (NaN is null), of strings, and matrices for vectors."""

    features: list[np.ndarray]
    labels: np.ndarray
    weights: np.ndarray | None
    is_classification: bool

    @property
    def row_count(self):
        return len(self.labels)

    @property
    def row_weights(self):
        return np.ones(self.row_count) if self.weights is None else self.weights

    def take_rows(self, indices):
        return replace(
            self,
            features=[column[indices] for column in self.features],
            labels=self.labels[indices],
            weights=None if self.weights is None else self.weights[indices],
        )


@dataclass(frozen=True)
class TableSpec:
    seed: int
    row_count: int
    columns: tuple[tuple[str, float], ...]  # a key of COLUMNS, and the fraction of nulls
    label: str  # a key of REGRESSION_LABELS or CLASS_BOUNDARIES
    class_values: str | None  # a key of CLASS_VALUES; None for regression
    weights: str
    has_duplicates: bool

    def build_table(self):
        random = np.random.default_rng(self.seed)
        latents = random.normal(size=(len(self.columns), self.row_count))
        features = []
        for (kind, null_fraction), latent in zip(self.columns, latents, strict=True):
            column = COLUMNS[kind](latent, random).copy()
            is_null = random.random(column.shape) < null_fraction
            column[is_null] = None if column.dtype == object else np.nan
            features.append(column)
        signal = latents.sum(axis=0) / len(latents) ** 0.5 + random.normal(size=self.row_count)
        if self.class_values is None:
            labels = REGRESSION_LABELS[self.label](signal, random)
        else:
            class_indices = np.digitize(signal, np.quantile(signal, CLASS_BOUNDARIES[self.label]))
            labels = np.array(CLASS_VALUES[self.class_values])[class_indices]
        weights = WEIGHTS[self.weights](self.row_count, random)
        table = Table(features, labels, weights, self.class_values is not None)
        if not self.has_duplicates:
            return table
        copies = random.integers(self.row_count // 4 + 1, size=self.row_count // 2)
        return table.take_rows(np.r_[np.arange(self.row_count), copies])


def sample_from(values):
    return st.sampled_from(list(values))


seeds = st.integers(0, 2**32 - 1)
partition_counts = st.sampled_from([1, 2, 7])


def table_specs(
    is_classification,
    *,
    labels=None,
    columns=COLUMNS,
    null_fractions=(0.0, 0.05, 0.5),
    weights=WEIGHTS,
    row_counts=(60, 200, 1000),
):
    """Return a strategy for TableSpec. Each keyword restricts the values of one field."""
    column_specs = st.tuples(sample_from(columns), sample_from(null_fractions))
    return st.builds(
        TableSpec,
        seed=seeds,
        row_count=sample_from(row_counts),
        columns=st.lists(column_specs, min_size=1, max_size=5).map(tuple),
        label=sample_from(labels or (CLASS_BOUNDARIES if is_classification else REGRESSION_LABELS)),
        class_values=sample_from(CLASS_VALUES) if is_classification else st.none(),
        weights=sample_from(weights),
        has_duplicates=st.booleans(),
    )


def any_table_specs(**restrictions):
    return table_specs(False, **restrictions) | table_specs(True, **restrictions)
