"""Categories as indicator columns, for the models that multiply features by weights."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from sparkml_ext._core.arrays import offsets_of, ranges
from sparkml_ext._core.errors import DataError
from sparkml_ext._core.features.matrix import Matrix
from sparkml_ext._core.features.schema import FeatureSchema
from sparkml_ext._core.features.selection import (
    ColumnSelector,
    check_selection,
    find_positions,
    list_columns,
    select_columns,
    take_rows,
)
from sparkml_ext._core.records import FieldsOnly

MAX_DENSE_WEIGHTS = 2**27  # in an array that has a row for each nominal column


@dataclass(frozen=True, eq=False)
class OneHot(FieldsOnly):
    """A number keeps one column. A category gets one for "missing", then one for each level.

    Those are the nominal columns. A model has weights only for `selected_columns`, which include
    every indicator, and a column outside them has no effect.
    """

    schema: FeatureSchema
    selected_columns: np.ndarray | None = None

    @cached_property
    def _arities(self) -> dict[int, int]:
        return dict(sorted(self.schema.arities().items()))

    @cached_property
    def _categories(self) -> np.ndarray:
        return np.array(list(self._arities), np.int64)

    @cached_property
    def _level_offsets(self) -> np.ndarray:
        """The number of levels before each category, then the total."""
        return offsets_of(list(self._arities.values()))

    @cached_property
    def _category_starts(self) -> np.ndarray:
        return self._get_first_columns(self._categories)

    @cached_property
    def _indicator_columns(self) -> np.ndarray:
        return ranges(self._category_starts, np.diff(self._level_offsets) + 1)

    @cached_property
    def _selector(self) -> ColumnSelector | None:
        selection = self.selected_columns
        return None if selection is None else ColumnSelector(selection, self.nominal_width)

    @cached_property
    def nominal_width(self) -> int:
        return self.schema.width + int(self._level_offsets[-1])

    @property
    def width(self) -> int:
        return self.nominal_width if self.selected_columns is None else len(self.selected_columns)

    @property
    def columns(self) -> np.ndarray:
        """The nominal index of each selected column."""
        return list_columns(self.selected_columns, self.nominal_width)

    @property
    def features(self) -> np.ndarray:
        """The feature index of each selected column."""
        return self._get_features(self.columns)

    @cached_property
    def category_slices(self) -> dict[int, slice]:
        """By feature index, the positions of a category's indicators among the selected columns."""
        starts = find_positions(self.selected_columns, self._category_starts).tolist()
        return {
            feature: slice(start, start + arity + 1)
            for start, (feature, arity) in zip(starts, self._arities.items(), strict=True)
        }

    def _get_first_columns(self, features: np.ndarray) -> np.ndarray:
        return features + self._level_offsets[np.searchsorted(self._categories, features)]

    def _get_features(self, columns: np.ndarray) -> np.ndarray:
        category_counts = np.searchsorted(self._category_starts, columns, side="right")
        last_categories = np.append(0, self._categories)[category_counts]
        return np.maximum(columns - self._level_offsets[category_counts], last_categories)

    def select(self, *index_arrays: np.ndarray | None) -> "OneHot":
        """Return the encoding that has every indicator and these nominal columns."""
        selection = select_columns([self._indicator_columns, *index_arrays], self.nominal_width)
        return OneHot(self.schema, selection)

    def check_selection(self) -> None:
        """Raise ValueError if a stored `selected_columns` does not fit the schema."""
        check_selection(self.selected_columns, self.nominal_width)
        if (find_positions(self.selected_columns, self._indicator_columns) < 0).any():
            raise ValueError("selected_columns lacks some indicators of a category")

    def names(self) -> list[str]:
        """One for each selected column."""
        levels, names = self.schema.levels(), []
        features = np.unique(self.features)
        for feature, name in zip(features.tolist(), self.schema.get_names(features), strict=True):
            if feature in self._arities:
                own = levels.get(feature, range(self._arities[feature]))
                names += [f"{name} is missing", *(f"{name}={level}" for level in own)]
            else:
                names.append(name)
        return names

    def apply(self, features: Matrix) -> Matrix:
        columns = self._add_indicators(features) if self._arities else features
        return self._selector.apply(columns) if self._selector else columns

    def _add_indicators(self, features: Matrix) -> Matrix:
        categories, rows = self._categories, features.shape[0]
        numbers = sparse.csr_matrix(features, copy=True)
        category_counts = np.searchsorted(categories, numbers.indices)
        is_code = np.append(categories, -1)[category_counts] == numbers.indices
        # Indexing a sparse matrix by column would allocate an array of the nominal width.
        code_rows = np.repeat(np.arange(rows), np.diff(numbers.indptr))[is_code]
        codes = np.zeros((rows, len(categories)))
        codes[code_rows, category_counts[is_code]] = numbers.data[is_code]
        known = (codes >= 0) & (codes < np.diff(self._level_offsets)) & (codes == np.floor(codes))
        hot = self._category_starts + np.where(known, codes + 1, 0).astype(np.int64)
        indicators = (np.ones(hot.size), hot.ravel(), np.arange(rows + 1) * len(categories))
        numbers.data[is_code] = 0
        columns = numbers.indices + self._level_offsets[category_counts]
        moved, shape = (numbers.data, columns, numbers.indptr), (rows, self.nominal_width)
        return sparse.csr_matrix(moved, shape) + sparse.csr_matrix(indicators, shape)

    def expand(self, weights: np.ndarray) -> np.ndarray:
        """Convert rows for the selected columns to rows for the nominal columns."""
        expanded = np.zeros((self.nominal_width, *weights.shape[1:]))
        expanded[self.columns] = weights
        return expanded

    def include_weighted(self, source: "OneHot", weights: np.ndarray) -> "OneHot":
        """Return this encoding with every feature for which another model has nonzero `weights`."""
        self.check_compatible(source)
        features = source.features[weights.any(axis=1)]
        return self.select(self.selected_columns, self._get_first_columns(features))

    def carried_over(self, source: "OneHot", weights: np.ndarray) -> np.ndarray:
        """Another model's weights for these columns. A level that it lacks was missing to it."""
        self.check_compatible(source)
        sources = self.find_columns(source, self.features)
        return take_rows(weights, source.selected_columns, sources)

    def find_columns(self, other: "OneHot", other_features: np.ndarray) -> np.ndarray:
        """Return the nominal column of `other` for each selected column, or -1 if it has none.

        `other_features` gives each selected column's feature in `other`, or -1. A level that
        `other` lacks maps to its category's "missing" column.
        """
        levels, other_levels = self.schema.levels(), other.schema.levels()
        columns = other._get_first_columns(other_features)
        for feature, indicators in self.category_slices.items():
            if (other_feature := int(other_features[indicators.start])) >= 0:
                known = other_levels.get(other_feature, range(other._arities[other_feature]))
                offsets = {level: offset for offset, level in enumerate(known, 1)}
                names = levels.get(feature, range(self._arities[feature]))
                columns[indicators] += np.array([0, *(offsets.get(name, 0) for name in names)])
        return np.where(other_features < 0, -1, columns)

    def check_compatible(self, source: "OneHot") -> None:
        if (
            self.schema.width != source.schema.width
            or self._arities.keys() != source._arities.keys()
        ):
            raise DataError(
                f"initialModel has {source.schema.width:,} features, {len(source._arities):,} of "
                f"them categories, but the rows have {self.schema.width:,} and "
                f"{len(self._arities):,}."
            )

    def fill_unseen(self, weights: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """Give each indicator that training never saw set the mean weight of its category."""
        weights = weights.copy()
        for own in self.category_slices.values():
            weights[own][shares[own] == 0] = shares[own] @ weights[own]
        return weights
