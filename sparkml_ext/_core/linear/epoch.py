"""An epoch of local SGD: each partition steps through its own rows, then all are averaged."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparkml_ext._core.features.encoder import Block
from sparkml_ext._core.features.matrix import Entries, entries_of
from sparkml_ext._core.features.moments import Products
from sparkml_ext._core.jit import frozen, helper, kernel, prefetch_row
from sparkml_ext._core.linear.recipe import Recipe
from sparkml_ext._core.linear.sums import CHUNK_CELLS
from sparkml_ext._core.optim.losses import (
    HINGE,
    LOGISTIC,
    ROUNDING,
    TOTALS,
    VALUE,
    Loss,
    derive_row,
)
from sparkml_ext._core.optim.sums import Sums

# What the kernel keeps of a weight, side by side so that one cache line serves a sparse entry.
_WEIGHT, _GRADIENT, _SQUARES = range(3)
# What it knows of a column. The penalties are those due for each row in which it is not zero.
_RATE, _L1, _L2 = range(3)


class _Scratch(NamedTuple):
    margins: np.ndarray
    slopes: np.ndarray
    bends: np.ndarray
    totals: np.ndarray
    touched: np.ndarray  # the columns of the present mini-batch
    shares: np.ndarray  # (columns + 1,) the weight of its rows that hold each column


@dataclass(frozen=True)
class _Maximum:
    """A value of `Sums` that merges to the larger of two."""

    value: float

    def __add__(self, other: "_Maximum | float") -> "_Maximum":
        return _Maximum(max(self.value, other.value)) if isinstance(other, _Maximum) else self

    __radd__ = __add__


@dataclass(frozen=True)
class Epoch:
    """Steps are AdaGrad's, on columns that `rotation` has made uncorrelated if there is one."""

    loss: Loss
    start: np.ndarray  # (columns + 1, outputs)
    columns: np.ndarray  # (columns + 1, 3)
    rotation: np.ndarray | None
    mean_weight: float
    batch_size: int
    seed: int

    @classmethod
    def of(
        cls,
        recipe: Recipe,
        l2: np.ndarray,
        loss: Loss,
        start: np.ndarray,
        products: Products | None,
    ) -> "Epoch":
        settings, first = recipe.settings, slice(None, None, recipe.shape[1])
        reach = np.append(recipe.reach, 1)
        rates = recipe.free[first] / reach
        column_l2 = l2[first]
        l1, l2 = recipe.l1[first] * reach**2, column_l2 * reach**2
        rotation = None
        if products is not None and recipe.scaling.dense:
            width = len(recipe.reach)
            spreads, axes = np.linalg.eigh(recipe.scaled_products(products)[:width, :width])
            rotation = axes * (spreads > 1e-9) / np.sqrt(np.maximum(spreads, 1e-9))
            rates[:-1], l1[:-1], l2[:-1] = 1, 0, column_l2[:-1] @ rotation**2
        columns = np.stack([rates * settings.step_size, l1, l2], axis=1)
        mean_weight = recipe.moments.weight / recipe.moments.rows
        start, seed = start.reshape(recipe.shape), settings.seed % 2**64
        return cls(loss, start, columns, rotation, mean_weight, settings.batch_size, seed)

    def run(self, partition: int, blocks: Iterable[Block]) -> Sums:
        """The partition's weights, each times its confidence. Later blocks count more in them."""
        shape, random = self.start.shape, np.random.default_rng([self.seed, partition])
        state, mean, mass = np.zeros((*shape, 3)), np.zeros(shape), 0
        state[-1, :, _WEIGHT] = self.start[-1]
        margins, slopes, bends = np.zeros((3, shape[1]))
        touched, shares = np.zeros(shape[0], np.int64), np.zeros(shape[0])
        scratch = _Scratch(margins, slopes, bends, np.zeros(TOTALS), touched, shares)
        rotation = None if self.rotation is None else self.rotation.astype(np.float32)
        rows, sums = 0, Sums()
        for features, labels, weights, _ in (block for block in blocks if not block.held_out):
            sums["start_loss"] += self._loss_at_the_start(labels, weights)
            if rotation is not None:
                features = features @ rotation
                squared_norms = np.einsum("ij,ij->i", features, features)
                sums["squared_radius"] += _Maximum(float(squared_norms.max(initial=0)))
            entries = entries_of(features, np.float32)
            own = (frozen(labels), weights / self.mean_weight, random.permutation(len(labels)))
            _descend(
                entries, *own, self.batch_size, self.loss, frozen(self.columns), state, scratch
            )
            rows += len(labels)
            mass += rows * len(labels)
            with np.errstate(over="ignore", invalid="ignore"):
                mean += (state[:, :, _WEIGHT] - mean) * (rows * len(labels) / mass)
        with np.errstate(over="ignore", invalid="ignore"):
            confidence = np.sqrt(state[:, :, _SQUARES] * rows)
            return sums.merge(Sums(weights=mean * confidence, confidence=confidence))

    def _loss_at_the_start(self, labels: np.ndarray, weights: np.ndarray) -> float:
        """There all rows have the same margins, so rows of one class can be taken together."""
        if self.loss.kind in (LOGISTIC, HINGE):
            weights = np.bincount(labels.astype(np.int64), weights)
            labels = np.arange(len(weights))
        total, step = 0.0, max(1, CHUNK_CELLS // self.start.shape[1])
        for rows in (slice(start, start + step) for start in range(0, len(labels), step)):
            margins = np.tile(self.start[-1], (len(labels[rows]), 1))
            totals = self.loss.derive(margins, labels[rows], weights[rows]).totals
            total += float(totals[VALUE] - totals[ROUNDING])
        return total

    def build_row_ellipsoid(self, sums: Sums) -> np.ndarray | None:
        """Return a matrix E such that `norm(E @ step)` bounds a step's change of every margin.

        It is (columns + 1, columns + 1). There is none unless the rotation has full rank.
        """
        if self.rotation is None or not self.rotation.any(axis=0).all():
            return None
        ellipsoid = np.eye(len(self.start))
        ellipsoid[:-1, :-1] = (self.rotation / np.square(self.rotation).sum(axis=0)).T
        radius = np.sqrt((sums["squared_radius"] + _Maximum(0.0)).value + 1)
        return ellipsoid * radius if np.isfinite(radius) else None

    def averaged(self, sums: Sums) -> np.ndarray:
        """A partition that never saw a column has no say in its weight."""
        with np.errstate(over="ignore", invalid="ignore"):
            weights = np.divide(
                sums["weights"],
                sums["confidence"],
                out=self.start.copy(),
                where=sums["confidence"] > 0,
            )
            if self.rotation is not None:
                weights[:-1] = self.rotation @ weights[:-1]
        return np.asarray(np.nan_to_num(weights, posinf=0, neginf=0)).ravel()


@kernel
def _descend(
    entries: Entries,
    labels: np.ndarray,
    weights: np.ndarray,
    order: np.ndarray,
    batch_size: int,
    loss: Loss,
    columns: np.ndarray,
    state: np.ndarray,
    scratch: _Scratch,
) -> None:
    """`state` is (columns + 1, outputs, 3). A step costs in proportion to its batch's entries."""
    bias, margins, slopes = len(columns) - 1, scratch.margins, scratch.slopes
    for first in range(0, len(order), batch_size):
        scratch.touched[0], touched = bias, 1
        for row in order[first : first + batch_size]:
            start, stop = np.uint64(entries.offsets[row]), np.uint64(entries.offsets[row + 1])
            for at in range(start, start if entries.dense else stop):  # these lie far apart
                prefetch_row(state, np.int64(entries.features[at]), 0)
                prefetch_row(columns, np.int64(entries.features[at]), 0)
            for output in range(len(margins)):
                margin = state[bias, output, _WEIGHT]
                for at in range(start, stop):
                    margin += (
                        entries.values[at] * state[_column(entries, at, start), output, _WEIGHT]
                    )
                margins[output] = margin
            derive_row(
                loss, margins, labels[row], weights[row], scratch.totals, slopes, scratch.bends
            )
            for output in range(len(margins)):
                slope = slopes[output]
                state[bias, output, _GRADIENT] += slope
                for at in range(start, stop):
                    state[_column(entries, at, start), output, _GRADIENT] += (
                        slope * entries.values[at]
                    )
            share = max(weights[row], 1e-300)
            scratch.shares[bias] += share
            for at in range(start, start if entries.dense else stop):
                column = entries.features[at]
                if scratch.shares[column] == 0:
                    scratch.touched[touched] = column
                    touched += 1
                scratch.shares[column] += share
        for column in range(bias if entries.dense else 0):
            _step(state[column], columns[column], scratch.shares[bias])
        for column in scratch.touched[:touched]:
            _step(state[column], columns[column], scratch.shares[column])
            scratch.shares[column] = 0


@helper
def _column(entries: Entries, at: np.uint64, start: np.uint64) -> np.uint64:
    return at - start if entries.dense else np.uint64(entries.features[at])


@helper
def _step(state: np.ndarray, column: np.ndarray, share: float) -> None:
    """The penalties are applied as proximal steps, which no size of them can make unstable."""
    for output in range(len(state)):
        gradient, state[output, _GRADIENT] = state[output, _GRADIENT], 0.0
        state[output, _SQUARES] += gradient * gradient
        if state[output, _SQUARES] > 0:
            rate = column[_RATE] / np.sqrt(state[output, _SQUARES])
            moved, pull = state[output, _WEIGHT] - rate * gradient, rate * share * column[_L1]
            moved -= min(max(moved, -pull), pull)
            state[output, _WEIGHT] = moved / (1 + rate * share * column[_L2])
