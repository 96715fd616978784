"""A fitted network."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from sparkml_ext._core.features.labels import Classes
from sparkml_ext._core.features.matrix import Matrix
from sparkml_ext._core.features.onehot import OneHot
from sparkml_ext._core.features.scaling import Scaling
from sparkml_ext._core.features.schema import FeatureSchema
from sparkml_ext._core.neural.layers import ACTIVATIONS, Shape
from sparkml_ext._core.predictor import PREDICTION, Arrays, Predictor, class_outputs
from sparkml_ext._core.records import build_record, get_stored_values, split_arrays


@dataclass(frozen=True, eq=False)
class Network(Predictor):
    """A classifier has an output for each class seen, and at least two."""

    schema: FeatureSchema
    classes: Classes | None
    scaling: Scaling
    shape: Shape
    weights: np.ndarray  # float32, for scaled features and labels
    label_shifts: np.ndarray  # (outputs,)
    label_scales: np.ndarray  # (outputs,)
    array_label: bool = False
    selected_columns: np.ndarray | None = None  # of `one_hot`; the first layer has a row for each

    @cached_property
    def one_hot(self) -> OneHot:
        return OneHot(self.schema, self.selected_columns)

    @property
    def nominal_shape(self) -> Shape:
        return self._resize_input(self.one_hot.nominal_width)

    def _resize_input(self, input_count: int) -> Shape:
        return replace(self.shape, sizes=(input_count, *self.shape.sizes[1:]))

    def outputs(self, features: Matrix, wanted: Sequence[str]) -> Arrays:
        scaled = self.scaling.apply(self.one_hot.apply(features))
        margins = self.shape.forward(self.shape.layers(self.weights), scaled)[0]
        margins = margins * self.label_scales + self.label_shifts
        if self.classes is not None:
            return class_outputs(self.classes, margins)
        return {PREDICTION: margins if self.array_label else margins[:, 0]}

    def count_row_cells(self, keys: Sequence[str]) -> int:
        dense_sizes = self.shape.sizes if self.scaling.dense else self.shape.sizes[1:]
        return max(super().count_row_cells(keys), *dense_sizes)

    def in_input_units(self) -> list[np.ndarray]:
        """The layers of the same function for features and labels as they come."""
        layers = self.shape.layers(self.weights.astype(np.float64))
        layers[0][:-1] /= self.scaling.scales[:, None]
        layers[0][-1] -= self.scaling.shifts @ layers[0][:-1]
        layers[-1] *= self.label_scales
        layers[-1][-1] += self.label_shifts
        return layers

    def with_input_units(self, layers: Sequence[np.ndarray]) -> "Network":
        """The reverse of `in_input_units`."""
        weights = np.concatenate([layer.ravel() for layer in layers])
        own = self.shape.layers(weights)
        own[-1][-1] -= self.label_shifts
        own[-1] /= self.label_scales
        own[0][-1] += self.scaling.shifts @ own[0][:-1]
        own[0][:-1] *= self.scaling.scales[:, None]
        return replace(self, weights=weights.astype(np.float32))

    def with_first_layer(self, source: OneHot, layers: Sequence[np.ndarray]) -> "Network":
        """As `with_input_units`, for `layers` whose first has a row for each column of `source`.

        An input with nonzero weights is kept, even if it never occurs in the training rows.
        """
        first, *rest = layers
        one_hot = self.one_hot.include_weighted(source, first[:-1])
        network = replace(
            self,
            scaling=self.scaling.reindex(self.selected_columns, one_hot.columns),
            shape=self._resize_input(one_hot.width),
            selected_columns=one_hot.selected_columns,
        )
        carried = one_hot.carried_over(source, first[:-1])
        return network.with_input_units([np.vstack([carried, first[-1]]), *rest])

    def with_weights(self, weights: np.ndarray) -> "Network":
        """A level that training never saw gets the mean weights of its category."""
        weights = weights.copy()
        first = self.shape.layers(weights)[0][:-1]
        first[:] = self.one_hot.fill_unseen(first, self.scaling.means)
        return replace(self, weights=weights)

    def state(self) -> tuple[dict[str, Any], Arrays]:
        own = get_stored_values(self, exclude=("schema", "classes", "scaling", "shape"))
        return split_arrays(get_stored_values(self.shape) | get_stored_values(self.scaling) | own)

    @classmethod
    def restore(
        cls,
        schema: FeatureSchema,
        classes: Classes | None,
        facts: Mapping[str, Any],
        arrays: Arrays,
    ) -> "Network":
        stored = {**facts, **arrays, "schema": schema, "classes": classes}
        scaling, shape = build_record(Scaling, stored), build_record(Shape, stored)
        network = build_record(cls, stored | {"scaling": scaling, "shape": shape})
        network.one_hot.check_selection()
        scaling_arrays = (scaling.means, scaling.shifts, scaling.scales)
        widths = {shape.sizes[0], network.one_hot.width, *map(len, scaling_arrays)}
        if (
            len(widths) > 1
            or len(network.weights) != shape.size
            or set(shape.activations) - set(ACTIVATIONS)
        ):
            raise ValueError("its layers do not fit together")
        return network
