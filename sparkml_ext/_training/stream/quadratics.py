"""Second-order expansions of a linear model's summed loss, and changes of their variables.

The variables are those of `Memory`: one row of weights for each scaled column, for each indicator
of a missing value, and for the intercept.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from sparkml_ext._core.features.column_mapping import ColumnMapping
from sparkml_ext._core.features.encoder import Block, Encoder
from sparkml_ext._core.features.matrix import dense, side_by_side
from sparkml_ext._core.linear.memory import Memory, Quadratic
from sparkml_ext._core.linear.model import Linear
from sparkml_ext._core.linear.recipe import MAX_NEWTON_WEIGHTS, Recipe, get_objective_units
from sparkml_ext._core.linear.sums import PassRequest, loss_sums
from sparkml_ext._core.optim.losses import LOGISTIC, VALUE, Loss
from sparkml_ext._core.optim.sums import Sums
from sparkml_ext._core.runner import Blocks, Shared

_MIN_RESIDUAL_SHARE = 0.01
_MIN_ROW_CURVATURE = 0.01
_MIN_DIAGONAL_SHARE = 0.01


@dataclass(frozen=True)
class Variables:
    recipe: Recipe

    @property
    def has_matrix(self) -> bool:
        return self.recipe.size <= MAX_NEWTON_WEIGHTS

    @cached_property
    def missing_columns(self) -> np.ndarray:
        return self.recipe.moments.find_missing_columns()[: None if self.has_matrix else 0]

    @cached_property
    def _weight_indices(self) -> np.ndarray:
        """The variables that are the recipe's weights. The indicators' are 0 in any model."""
        indices, outputs = np.arange(self.recipe.size), self.recipe.shape[1]
        indices[-outputs:] += len(self.missing_columns) * outputs
        return indices

    def _extend_weights(self, weights: np.ndarray) -> np.ndarray:
        extended = np.zeros(self._weight_indices[-1] + 1)
        extended[self._weight_indices] = weights
        return extended

    def restrict(self, quadratic: Quadratic) -> Quadratic:
        """Return the quadratic as a function of the recipe's weights."""
        if len(self.missing_columns) == 0:
            return quadratic
        indices = self._weight_indices
        anchor, gradient = quadratic.anchor[indices], quadratic.gradient[indices]
        curvature = quadratic.curvature[np.ix_(indices, indices)]
        return Quadratic(anchor, quadratic.value, gradient, curvature)

    def expand_loss(
        self, batches: Blocks[pa.RecordBatch], loss: Loss, weights: np.ndarray
    ) -> Quadratic:
        """Return the expansion of the rows' summed loss about the recipe's `weights`."""
        recipe, anchor = self.recipe, self._extend_weights(weights)
        row_weight = recipe.moments.weight / recipe.moments.rows
        request = PassRequest(
            anchor.reshape(-1, recipe.shape[1]),
            loss,
            row_weight,
            stride=int(self.has_matrix),
            subspace=None,
            precise=not self.has_matrix,
        )
        encoder = replace(recipe.encoder, dtype=np.float64)
        shared = batches.runner.share((encoder, self.missing_columns, request))
        sums = batches.transform(partial(_sum_losses, shared)).merged(recipe.settings.depth)
        shared.release()
        assert sums is not None
        gradient, curvature = sums["by_weight"].T
        if self.has_matrix:
            curvature = sums["matrix"] + np.zeros((len(anchor), len(anchor)))
        value = float(sums["totals"][VALUE]) if "totals" in sums else 0.0
        return Quadratic(anchor, value, gradient, curvature).times(row_weight)

    def build_prior(self, expansion: Quadratic, weights: np.ndarray, row_count: float) -> Quadratic:
        """Return a quadratic with the curvature of `expansion` that makes `weights` optimal.

        The rows behind `expansion` may be few, so every weight gets a least curvature of its own.
        """
        recipe, curvature = self.recipe, expansion.curvature
        diagonal = np.diag(curvature) if self.has_matrix else curvature
        row_curvature = max(diagonal[-recipe.shape[1] :].mean(), _MIN_ROW_CURVATURE * row_count)
        added = np.maximum(row_curvature / 2 - diagonal, _MIN_DIAGONAL_SHARE * row_curvature)
        penalty_gradient = recipe.l2 * weights + recipe.l1 * np.sign(weights)
        return Quadratic(
            expansion.anchor,
            expansion.value,
            self._extend_weights(-row_count * penalty_gradient),
            curvature + (np.diag(added) if self.has_matrix else added),
        )

    def convert_weights(self, model: Linear) -> np.ndarray:
        """Return the recipe's weights that predict as `model` does."""
        recipe = self.recipe
        mapping = ColumnMapping(model.one_hot, recipe.one_hot)
        coefficients, offsets = mapping.move_weights(model.coefficients, model.means)
        outputs = np.linalg.pinv(_map_outputs(recipe, len(model.intercepts)))
        return recipe.scale_weights(coefficients @ outputs, (model.intercepts + offsets) @ outputs)

    def convert_quadratic(
        self, past: Quadratic, memory: Memory, model: Linear, weights: np.ndarray
    ) -> Quadratic:
        """Return a quadratic of `memory`, which was stored with `model`, about `weights`."""
        recipe = self.recipe
        shift, scale, unit = get_objective_units(recipe.kind, *memory.label_units)
        columns = self._map_columns(memory, model) * (recipe.margin_scale / scale)
        outputs = _map_outputs(recipe, len(model.intercepts))
        # The old variables are `change` times the new ones, plus a shift of the intercept.
        change = sparse.kron(columns, outputs.T, format="csr")
        anchor = self._extend_weights(weights)
        old_weights = change @ anchor
        old_weights[-1] += (recipe.margin_shift - shift) / scale
        past = past.about(old_weights)
        if past.curvature.ndim == 2 and self.has_matrix:
            curvature = change.T @ (change.T @ past.curvature).T
        elif past.curvature.ndim == 2:
            curvature = np.asarray(change.multiply(past.curvature @ change).sum(axis=0)).ravel()
        elif self.has_matrix:
            curvature = (change.T @ sparse.diags(past.curvature) @ change).toarray()
        else:
            curvature = change.power(2).T @ past.curvature
        converted = Quadratic(anchor, past.value, change.T @ past.gradient, curvature)
        return converted.times(unit / recipe.unit)

    def _map_columns(self, memory: Memory, model: Linear) -> sparse.csr_matrix:
        """Return (old, new) rows of variables: the old that give the earlier rows equal margins."""
        recipe, scaling, old_width = self.recipe, self.recipe.scaling, len(memory.scales)
        mapping, width = ColumnMapping(model.one_hot, recipe.one_hot), recipe.one_hot.width
        old_missing = np.empty(0, int) if memory.missing_columns is None else memory.missing_columns
        shape = (old_width + len(old_missing) + 1, width + len(self.missing_columns) + 1)
        targets, indicator_of = mapping.targets, np.full(width + 1, -1)
        indicator_of[self.missing_columns] = width + np.arange(len(self.missing_columns))

        # The earlier rows' value of each new column where all old scaled columns are 0.
        values = mapping.constants + np.bincount(targets + 1, memory.shifts, width + 1)[1:]
        absent = np.flatnonzero(np.isnan(values))
        values[absent] = scaling.means[absent]

        moved, indicators = targets[old_missing], old_width + np.arange(len(old_missing))
        mean_changes = (scaling.means[moved] - model.means[old_missing]) / scaling.scales[moved]
        entries: list[tuple[Any, Any, Any]] = [
            (np.arange(old_width), targets, memory.scales / scaling.scales[targets]),
            (indicators, moved, mean_changes),
            (indicators, indicator_of[moved], 1.0),
            (shape[0] - 1, np.arange(width), (values - scaling.shifts) / scaling.scales),
            (shape[0] - 1, np.append(indicator_of[absent], shape[1] - 1), 1.0),
        ]
        parts = zip(*(np.broadcast_arrays(*entry) for entry in entries), strict=True)
        rows, columns, factors = map(np.concatenate, parts)
        exists = columns >= 0
        return sparse.csr_matrix((factors[exists], (rows[exists], columns[exists])), shape)


def build_products(recipe: Recipe, quadratic: Quadratic) -> np.ndarray:
    """Return the `Recipe.scaled_products` of rows with this sum of squared errors."""
    at_zero, label = quadratic.about(np.zeros(recipe.size)), recipe.size - 1
    sums = np.insert(at_zero.curvature, label, -at_zero.gradient, axis=0)
    sums = np.insert(sums, label, np.insert(-at_zero.gradient, label, 2 * at_zero.value), axis=1)
    return sums / recipe.moments.weight


def make_convex(residual: Quadratic, total: Quadratic) -> Quadratic:
    """Return `residual` with at least a small share of the curvature of `total` everywhere.

    A difference of two expansions is indefinite, and would push the weights away without bound.
    """
    floor = _MIN_RESIDUAL_SHARE * total.curvature
    if floor.ndim == 1:
        return replace(residual, curvature=np.maximum(residual.curvature, floor))
    eigenvalues, axes = np.linalg.eigh(residual.curvature - floor)
    return replace(residual, curvature=floor + axes * np.maximum(eigenvalues, 0) @ axes.T)


def _map_outputs(recipe: Recipe, count: int) -> np.ndarray:
    """(new, old). The one margin of two classes is the difference of their margins among many."""
    outputs = np.eye(recipe.shape[1], count)
    if count == 1 < recipe.shape[1]:
        outputs[:2, 0] = np.array([-1, 1]) / (1 if recipe.kind == LOGISTIC else 2)
    return outputs


def _sum_losses(
    shared: Shared[tuple[Encoder, np.ndarray, PassRequest]],
    _: int,
    batches: Iterator[pa.RecordBatch],
) -> list[Sums]:
    encoder, missing_columns, request = shared.value

    def encode_blocks() -> Iterator[Block]:
        for examples in filter(None, map(encoder.dataset.examples, batches)):
            block = encoder.encode_examples(examples)
            if len(missing_columns):
                values = dense(examples.features[:, encoder.one_hot.features[missing_columns]])
                block = block._replace(
                    features=side_by_side([block.features, np.isnan(values) * 1.0])
                )
            yield block

    with np.errstate(over="ignore", invalid="ignore"):  # the caller rejects non-finite weights
        return [loss_sums(encode_blocks(), request)]
