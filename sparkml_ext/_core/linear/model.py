"""A fitted linear model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from sparkml_ext._core.features.labels import Classes
from sparkml_ext._core.features.matrix import Matrix, dense, filled
from sparkml_ext._core.features.onehot import OneHot
from sparkml_ext._core.features.schema import FeatureSchema
from sparkml_ext._core.linear.memory import FitHistory
from sparkml_ext._core.predictor import (
    CONTRIBUTIONS,
    PREDICTION,
    RAW,
    Arrays,
    Asked,
    Predictor,
    check_explainable,
    class_outputs,
)
from sparkml_ext._core.records import build_record, get_stored_values, pack, split_arrays, unpack

PROBABLE_LOSS = "logistic"  # the only one that gives probabilities


@dataclass(frozen=True, eq=False)
class Linear(Predictor):
    """Two classes have one output, the margin of the second that training saw."""

    schema: FeatureSchema
    classes: Classes | None
    loss: str
    coefficients: np.ndarray  # (columns, outputs), for the columns of `one_hot`
    intercepts: np.ndarray  # (outputs,)
    means: np.ndarray  # (columns,), which stand in for missing values
    selected_columns: np.ndarray | None = None  # of `one_hot`
    history: FitHistory | None = None

    def drop_history(self) -> "Linear":
        return replace(self, history=None) if self.history else self

    @cached_property
    def one_hot(self) -> OneHot:
        return OneHot(self.schema, self.selected_columns)

    @property
    def has_probabilities(self) -> bool:
        return self.loss == PROBABLE_LOSS

    def feature_names(self) -> list[str]:
        """One for each nominal column, so a category has one for each level."""
        return OneHot(self.schema).names()

    def outputs(self, features: Matrix, wanted: Sequence[str]) -> Arrays:
        columns = self.one_hot.apply(features)
        margins = columns @ self.coefficients
        if np.isnan(margins).any():
            margins = filled(columns, self.means) @ self.coefficients
        margins += self.intercepts
        if self.classes is not None:
            outputs = class_outputs(self.classes, margins)
            return outputs if self.has_probabilities else {RAW: outputs[RAW]}
        with np.errstate(over="ignore"):
            return {PREDICTION: np.exp(margins[:, 0]) if self.loss == "poisson" else margins[:, 0]}

    def count_row_cells(self, keys: Sequence[str]) -> int:
        return max(
            super().count_row_cells(keys), self.one_hot.width if CONTRIBUTIONS in keys else 1
        )

    def check(self, wanted: Sequence[str], asked: Asked) -> None:
        super().check(wanted, asked)
        if CONTRIBUTIONS in wanted:
            check_explainable(self.one_hot.nominal_width)

    def contributions(self, features: Matrix, ranks: np.ndarray) -> np.ndarray:
        """Of the margin, for each one-hot column, against the mean training row."""
        coefficients, intercepts = self.coefficients.T, self.intercepts
        if self.classes is not None and len(self.classes.seen) == 2:
            coefficients, intercepts = coefficients * [[-1], [1]], intercepts * [-1, 1]
        offsets = filled(dense(self.one_hot.apply(features)), self.means) - self.means
        bases = intercepts + coefficients @ self.means
        return np.column_stack([offsets * coefficients[ranks], bases[ranks]])

    def state(self) -> tuple[dict[str, Any], Arrays]:
        values, arrays = split_arrays(get_stored_values(self, exclude=("schema", "classes")))
        return values | {"history": pack(self.history, arrays)}, arrays

    @classmethod
    def restore(
        cls,
        schema: FeatureSchema,
        classes: Classes | None,
        facts: Mapping[str, Any],
        arrays: Arrays,
    ) -> "Linear":
        records = {"schema": schema, "classes": classes}
        records["history"] = unpack(facts.get("history"), arrays)
        model = build_record(cls, {**facts, **arrays, **records})
        model.one_hot.check_selection()
        shape = (model.one_hot.width, 1 if classes is None else classes.outputs)
        if not model.coefficients.shape == shape == model.means.shape + model.intercepts.shape:
            raise ValueError("its coefficients do not match its features")
        if model.history:
            model.history.check_shapes(*shape, len(classes.seen) if classes else 0)
        return model
