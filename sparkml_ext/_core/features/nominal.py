"""Whether the features that ML metadata marks as nominal hold codes."""

from dataclasses import replace

import numpy as np

from sparkml_ext._core.errors import DataError
from sparkml_ext._core.features.columns import FeatureColumn
from sparkml_ext._core.features.levels import MAX_LEVELS
from sparkml_ext._core.features.matrix import Matrix


class NominalCodes:
    """The values in one column's nominal slots. A mergeable state.

    A TargetEncoder marks its averages as nominal, so the mark alone does not make a category.
    """

    def __init__(self, column: FeatureColumn) -> None:
        self._slots = [slot for slot, _ in column.nominal_slots]
        self._max_values = np.zeros(len(self._slots))
        self._has_non_codes = np.zeros(len(self._slots), bool)

    def update(self, features: Matrix) -> None:
        block = features[:, self._slots]
        values = block if isinstance(block, np.ndarray) else block.data
        values = np.nan_to_num(values, posinf=0, neginf=0)
        is_non_code = (values != np.floor(values)) | (values < -1)  # -1 may stand for missing
        if isinstance(block, np.ndarray):
            self._max_values = np.maximum(self._max_values, values.max(axis=0))
            self._has_non_codes |= is_non_code.any(axis=0)
        else:
            np.maximum.at(self._max_values, block.indices, values)
            self._has_non_codes[block.indices[is_non_code]] = True

    def merge(self, other: "NominalCodes") -> "NominalCodes":
        self._max_values = np.maximum(self._max_values, other._max_values)
        self._has_non_codes |= other._has_non_codes
        return self

    def resolve_slots(self, column: FeatureColumn) -> FeatureColumn:
        """Return `column` with only the nominal slots that hold codes, each with its arity."""
        arities = {}
        for index, (slot, arity) in enumerate(column.nominal_slots):
            max_code = int(self._max_values[index])
            # A Bucketizer gives NaN the code `arity`, which is read as missing.
            if not (self._has_non_codes[index] or 0 < arity < max_code):
                arities[slot] = arity or max_code + 1
        if max(arities.values(), default=0) > MAX_LEVELS:
            raise DataError(
                f"The metadata of column '{column.name}' marks a feature as nominal with more than "
                f"{MAX_LEVELS:,} codes, the limit. Pass the strings themselves in featuresCols."
            )
        numeric_slots = set(self._slots) - arities.keys()
        labels = tuple(pair for pair in column.indexer_labels if pair[0] not in numeric_slots)
        return replace(column, nominal_slots=tuple(arities.items()), indexer_labels=labels)
