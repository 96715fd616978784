"""Weighted means and spreads of features and labels. All are mergeable states."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from sparkml_ext._core.errors import DataError
from sparkml_ext._core.features.column_mapping import ColumnMapping
from sparkml_ext._core.features.dataset import MAX_MAGNITUDE
from sparkml_ext._core.features.matrix import (
    Entries,
    Matrix,
    dense,
    entries_of,
    look_ahead,
    stacked,
)
from sparkml_ext._core.features.onehot import OneHot
from sparkml_ext._core.features.schema import FeatureSchema
from sparkml_ext._core.features.selection import (
    ColumnSelector,
    find_positions,
    list_columns,
    select_columns,
    take_rows,
)
from sparkml_ext._core.jit import frozen, helper, kernel

# Sums cover a column's non-zero values, and are taken about the first of them, the origin. They
# are in units of the range of those values, so that squares of tiny values do not underflow.
_ORIGIN, _STORED, _WEIGHT, _SUM, _SQUARES, _MISSING_WEIGHT, _LOWEST, _HIGHEST = range(8)
_FIELD_COUNT = 8
_MIN_RANGE = 1e-300
_MIN_PRODUCT_SCALE = 1e-140
MAX_PRODUCT_WIDTH = 256


@dataclass
class Moments:
    """Of each column, leaving out its missing values."""

    rows: float = 0
    weight: float = 0.0
    weight_squares: float = 0.0  # of the weights divided by `weight_unit`
    table: np.ndarray = field(default_factory=lambda: np.zeros((0, _FIELD_COUNT)))
    weight_unit: float = 1.0
    # The columns that have a row in `table`, out of `nominal_width`. All others are 0 throughout.
    selected_columns: np.ndarray | None = None
    nominal_width: int = 0

    def __post_init__(self) -> None:
        if self.table.shape[1] < _FIELD_COUNT:
            self.table = _add_ranges(self.table)
        if self.selected_columns is None:
            self.nominal_width = len(self.table)

    def update(self, matrix: Matrix, weights: np.ndarray) -> None:
        if self.rows == 0:
            self.selected_columns, self.nominal_width = np.empty(0, np.int64), matrix.shape[1]
        if self.selected_columns is not None:
            stored = None if isinstance(matrix, np.ndarray) else matrix.indices
            selection = select_columns([self.selected_columns, stored], self.nominal_width)
            self.table, self.selected_columns = self._copy_table(selection), selection
            if selection is not None:
                matrix = ColumnSelector(selection, self.nominal_width).apply(matrix)
        _accumulate(entries_of(matrix), frozen(weights), self.table)
        self.rows += len(weights)
        self.weight += float(weights.sum())
        shares = weights / self.weight
        self.weight_squares = self._sum_squared_weights(self.weight) + float(shares @ shares)
        self.weight_unit = self.weight

    def merge(self, other: "Moments") -> "Moments":
        if self.rows == 0 or other.rows == 0:
            return self if self.rows else other
        width, weight = self.nominal_width, self.weight + other.weight
        selection = select_columns([self.selected_columns, other.selected_columns], width)
        table = self._copy_table(selection)
        positions = find_positions(selection, list_columns(other.selected_columns, width))
        _merge_tables(table, frozen(other.table), frozen(positions))
        squares = self._sum_squared_weights(weight) + other._sum_squared_weights(weight)
        return Moments(self.rows + other.rows, weight, squares, table, weight, selection, width)

    def _copy_table(self, selection: np.ndarray | None) -> np.ndarray:
        """Return the table for `selection`, a superset of `selected_columns`."""
        columns = list_columns(self.selected_columns, self.nominal_width)
        row_count = self.nominal_width if selection is None else len(selection)
        return _scatter_rows(self.table, find_positions(selection, columns), row_count)

    def _sum_squared_weights(self, unit: float) -> float:
        return (math.sqrt(self.weight_squares) * self.weight_unit / unit) ** 2

    @classmethod
    def from_summary(
        cls, row_count: float, means: np.ndarray, deviations: np.ndarray, densities: np.ndarray
    ) -> "Moments":
        """Return moments of rows of weight 1. A density is raised to the least that is possible."""
        sizes = np.maximum(np.hypot(means, deviations), _MIN_RANGE)
        densities = np.maximum(densities, (means / sizes) ** 2)
        densities[densities > 1 - 1e-9] = 1
        inverses = np.divide(1, densities, out=np.zeros(len(means)), where=densities > 0)
        variances = (deviations**2 - means**2 * (1 - densities) * inverses) * inverses
        origins, radii = means * inverses, np.sqrt(np.maximum(variances, 0))
        table = np.zeros((len(means), _FIELD_COUNT))
        table[:, _STORED] = table[:, _WEIGHT] = densities * row_count
        table[:, _SQUARES] = table[:, _WEIGHT] / 4 * (radii > 0)
        table[:, _ORIGIN], table[:, _LOWEST], table[:, _HIGHEST] = origins + np.outer(
            [0, -1, 1], radii
        )
        return cls(row_count, row_count, row_count, table)

    def decay(self, factor: float) -> "Moments":
        """Return the moments if each row counted `factor` times."""
        table = self.table.copy()
        table[:, _STORED : _MISSING_WEIGHT + 1] *= factor
        weights = {"weight": self.weight * factor, "weight_unit": self.weight_unit * factor}
        return replace(self, rows=self.rows * factor, table=table, **weights)  # type: ignore[arg-type]

    def move_columns(self, mapping: ColumnMapping) -> "Moments":
        """Return the moments of the same rows in the columns of `mapping.target`."""
        table, is_kept = np.zeros((mapping.target.width, _FIELD_COUNT)), mapping.targets >= 0
        _merge_tables(table, frozen(self.table[is_kept]), frozen(mapping.targets[is_kept]))
        is_missing, is_one = np.isnan(mapping.constants), mapping.constants == 1
        table[is_missing | is_one, _STORED] = self.rows
        table[is_missing, _MISSING_WEIGHT] = table[is_one, _WEIGHT] = self.weight
        table[np.ix_(is_one, np.array([_ORIGIN, _LOWEST, _HIGHEST]))] = 1
        return self.with_table(table, mapping.target)

    def take_columns(self, positions: np.ndarray) -> "Moments":
        return replace(self, table=self.table[positions], selected_columns=None)

    def sum_ranges(self) -> "Moments":
        """Return one column whose range holds the sum of all columns. It has no other moments."""
        table = np.zeros((1, _FIELD_COUNT))
        table[0, _STORED] = self.table[:, _STORED].min(initial=self.rows)
        table[0, _LOWEST:] = self.table[:, _LOWEST:].sum(axis=0)
        return replace(self, table=table, selected_columns=None)

    def reindex(self, one_hot: OneHot) -> "Moments":
        """Return the moments of the columns that `one_hot` selects."""
        if self.selected_columns is None and one_hot.selected_columns is None:
            return self
        table = take_rows(self.table, self.selected_columns, one_hot.columns)
        return self.with_table(table, one_hot)

    def with_table(self, table: np.ndarray, one_hot: OneHot) -> "Moments":
        selection, width = one_hot.selected_columns, one_hot.nominal_width
        return replace(self, table=table, selected_columns=selection, nominal_width=width)

    @property
    def nonzero_columns(self) -> np.ndarray:
        """The nominal indices of the columns that are nonzero or missing in some row."""
        return list_columns(self.selected_columns, self.nominal_width)[self.table[:, _STORED] > 0]

    @property
    def densities(self) -> np.ndarray:
        return self.table[:, _STORED] / self.rows

    @property
    def columns_with_missing(self) -> int:
        return len(self.find_missing_columns())

    def find_missing_columns(self) -> np.ndarray:
        """Return the positions of the columns that are missing in some row."""
        return np.flatnonzero(self.table[:, _MISSING_WEIGHT])

    def compute_means_and_deviations(self) -> tuple[np.ndarray, np.ndarray]:
        """The standard deviation is that of the column with its mean for each missing value."""
        origin, stored, weight, total, squares, missing, lowest, highest = self.table.T
        zeros = np.where(stored < self.rows, np.maximum(self.weight - weight - missing, 0), 0)
        with np.errstate(over="ignore", invalid="ignore"):
            offset, unit = total / np.where(weight > 0, weight, 1), highest - lowest
            share = weight / np.where(weight > 0, weight + zeros, 1)
            nonzero_means = origin + offset * unit
            deviations = np.hypot(
                np.sqrt(np.maximum(squares - total * offset, 0) / self.weight) * unit,
                np.sqrt(zeros / self.weight * share) * nonzero_means,
            )
        means = nonzero_means * share
        if not (np.maximum(np.abs(means), deviations) <= MAX_MAGNITUDE).all():
            raise DataError("A feature or label holds values beyond 1e150. Take their logarithm.")
        return means, deviations

    def compute_max_distances(self, centers: np.ndarray) -> np.ndarray:
        """Return each column's largest absolute difference from its entry in `centers`."""
        distances = np.abs(self.table[:, [_LOWEST, _HIGHEST]] - centers[:, None]).max(axis=1)
        return np.asarray(np.maximum(distances, np.abs(centers) * (self.densities < 1)))

    def summarize_features(self) -> tuple[np.ndarray, np.ndarray]:
        """Return means and deviations. A column that is constant up to rounding has deviation 0."""
        means, deviations = self.compute_means_and_deviations()
        without_zeros = np.flatnonzero(self.table[:, _STORED] == self.rows)
        bounds = self.table[without_zeros, _LOWEST:].T
        deviations[without_zeros[_differ_by_rounding(bounds)]] = 0
        return means, deviations

    @property
    def sample_correction(self) -> float:
        """What turns a variance into the unbiased one."""
        freedom = 1 - self._sum_squared_weights(self.weight)
        return 1 / freedom if freedom > 1e-12 else 1.0


def _scatter_rows(table: np.ndarray, positions: np.ndarray, row_count: int) -> np.ndarray:
    scattered = np.zeros((row_count, _FIELD_COUNT))
    scattered[positions] = table
    return scattered


def _differ_by_rounding(bounds: np.ndarray) -> np.ndarray:
    """Return which columns' lowest and highest values, (2, column_count), are one number rounded.

    Integers below 2**53, such as epoch microseconds, are exact. Values that are all float32 were
    rounded to that precision, but large ones may as well be exact halves or quarters.
    """
    magnitudes = np.abs(bounds).max(axis=0)
    with np.errstate(over="ignore"):
        is_float32 = (bounds.astype(np.float32) == bounds).all(axis=0)
    is_exact = (np.floor(bounds) == bounds).all(axis=0) & (magnitudes < 2**53)
    tolerances = np.maximum(
        64 * np.finfo(np.float64).eps * magnitudes + _MIN_RANGE,
        np.minimum(8 * np.finfo(np.float32).eps * magnitudes, 0.01) * is_float32,
    )
    return np.asarray((bounds[1] - bounds[0] <= tolerances) & ~is_exact)


def _add_ranges(table: np.ndarray) -> np.ndarray:
    """Convert a stored table that has no ranges. The root mean square offset approximates them."""
    radii = np.sqrt(np.maximum(table[:, _SQUARES], 0) / np.maximum(table[:, _WEIGHT], _MIN_RANGE))
    table = np.column_stack([table, table[:, _ORIGIN] - radii, table[:, _ORIGIN] + radii])
    units = table[:, _HIGHEST] - table[:, _LOWEST]
    inverses = np.divide(1, units, out=np.zeros(len(units)), where=units > 0)
    table[:, _SUM] *= inverses
    table[:, _SQUARES] = table[:, _SQUARES] * inverses * inverses
    return table


@helper
def _get_unit(table: np.ndarray, column: int) -> float:
    return float(max(table[column, _HIGHEST] - table[column, _LOWEST], _MIN_RANGE))


@helper
def _extend_range(table: np.ndarray, column: int, lowest: float, highest: float) -> None:
    """Make the column's range include these bounds, and convert its sums to the new unit."""
    old_unit = _get_unit(table, column)
    table[column, _LOWEST] = min(table[column, _LOWEST], lowest)
    table[column, _HIGHEST] = max(table[column, _HIGHEST], highest)
    ratio = old_unit / _get_unit(table, column)
    table[column, _SUM] *= ratio
    table[column, _SQUARES] *= ratio * ratio


@kernel
def _accumulate(entries: Entries, weights: np.ndarray, table: np.ndarray) -> None:
    for row in range(len(weights)):
        start, weight = entries.offsets[row], weights[row]
        for at in range(start, entries.offsets[row + 1]):
            look_ahead(entries, at, table)
            value = entries.values[np.uint64(at)]
            if value == 0:
                continue
            column = np.uint64(at - start if entries.dense else entries.features[np.uint64(at)])
            table[column, _STORED] += 1
            if np.isnan(value):
                table[column, _MISSING_WEIGHT] += weight
                continue
            if table[column, _WEIGHT] == 0:
                table[column, _ORIGIN] = table[column, _LOWEST] = table[column, _HIGHEST] = value
            elif value < table[column, _LOWEST] or value > table[column, _HIGHEST]:
                _extend_range(table, column, value, value)
            offset = (value - table[column, _ORIGIN]) / _get_unit(table, column)
            table[column, _WEIGHT] += weight
            table[column, _SUM] += weight * offset
            table[column, _SQUARES] += weight * offset * offset


@kernel
def _merge_tables(table: np.ndarray, other: np.ndarray, positions: np.ndarray) -> None:
    """Add each row of `other` to the row of `table` that `positions` gives, in place."""
    for source, column in enumerate(positions):
        table[column, _STORED] += other[source, _STORED]
        table[column, _MISSING_WEIGHT] += other[source, _MISSING_WEIGHT]
        weight, origin = other[source, _WEIGHT], other[source, _ORIGIN]
        if weight == 0:
            continue
        if table[column, _WEIGHT] == 0:
            table[column, _ORIGIN] = table[column, _LOWEST] = table[column, _HIGHEST] = origin
        _extend_range(table, column, other[source, _LOWEST], other[source, _HIGHEST])
        unit = _get_unit(table, column)
        gap, ratio = (origin - table[column, _ORIGIN]) / unit, _get_unit(other, source) / unit
        total, squares = other[source, _SUM] * ratio, other[source, _SQUARES] * ratio * ratio
        table[column, _WEIGHT] += weight
        table[column, _SUM] += total + weight * gap
        table[column, _SQUARES] += squares + gap * (2 * total + weight * gap)


@dataclass(frozen=True)
class Products:
    """The sums of products of all pairs of columns, about `origin`. The last column is all 1."""

    origin: np.ndarray
    sums: np.ndarray

    @classmethod
    def of(cls, parts: list[np.ndarray], weights: np.ndarray | None) -> "Products":
        columns = np.concatenate([*parts, np.ones((len(parts[0]), 1))], axis=1)
        origin = np.append(columns[:64, :-1].mean(axis=0), 0)
        columns -= origin
        if weights is not None:
            columns *= np.sqrt(weights)[:, None]
        return cls(origin[:-1], columns.T @ columns)

    def about(self, origin: np.ndarray) -> np.ndarray:
        gap, totals = np.append(self.origin - origin, 0), self.sums[-1]
        return self.sums + np.outer(gap, totals + totals[-1] * gap) + np.outer(totals, gap)

    def merge(self, other: "Products") -> "Products":
        return Products(self.origin, self.sums + other.about(self.origin))


class Statistics:
    """The moments of the features and of numeric labels, and for narrow data their products."""

    def __init__(self, with_products: bool) -> None:
        self.features, self.labels = Moments(), Moments()
        self._buffer: list[tuple[Matrix, np.ndarray]] = []
        self._with_products = with_products
        self._products: Products | None = None

    def update(
        self, features: Matrix, labels: np.ndarray | None, weights: np.ndarray | None
    ) -> None:
        each = np.ones(features.shape[0]) if weights is None else weights
        self._buffer.append((features, each))
        # An update copies the table of a selection, so it waits for entries in proportion.
        entry_count = sum(matrix.size for matrix, _ in self._buffer)
        if self.features.selected_columns is None or entry_count >= self.features.table.size:
            self._flush()
        targets = [] if labels is None else [labels.reshape(len(labels), -1)]
        for target in targets:
            self.labels.update(target, each)
        if self._with_products and features.shape[1] <= MAX_PRODUCT_WIDTH:
            with np.errstate(over="ignore", invalid="ignore"):
                self._add(Products.of([dense(features), *targets], weights))

    def _flush(self) -> None:
        if self._buffer:
            matrices, weights = map(list, zip(*self._buffer, strict=True))
            matrix = matrices[0] if len(matrices) == 1 else stacked(matrices)
            self.features.update(matrix, np.concatenate(weights))
            self._buffer = []

    def __getstate__(self) -> dict[str, object]:
        self._flush()
        return vars(self)

    def conclude(self, schema: FeatureSchema) -> "Statistics":
        """Complete `features`, for the one-hot columns of `schema` that need weights."""
        self._flush()
        if self.features.rows:
            one_hot = OneHot(schema).select(self.features.nonzero_columns)
            self.features = self.features.reindex(one_hot)
        return self

    def _add(self, products: Products | None) -> None:
        if products is not None:
            self._products = products if self._products is None else self._products.merge(products)

    def merge(self, other: "Statistics") -> "Statistics":
        self._flush()
        other._flush()
        self.features = self.features.merge(other.features)
        self.labels = self.labels.merge(other.labels)
        with np.errstate(over="ignore", invalid="ignore"):
            self._add(other._products)
        return self

    @property
    def products(self) -> Products | None:
        """None if the features are many, some values are missing, or products have underflowed."""
        if self._products is None or not np.isfinite(self._products.sums).all():
            return None
        min_scale = _MIN_PRODUCT_SCALE / math.sqrt(min(self.features.weight, 1))
        for moments in (self.features, self.labels):
            means, deviations = moments.compute_means_and_deviations()
            scales = np.where(deviations > 0, deviations, np.abs(means))
            if ((scales > 0) & (scales < min_scale)).any():
                return None
        return self._products
