"""One worker's mini-batch steps between two averages."""

import math
import time
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import sparse, special

from sparkml_ext._core.features.encoder import Block
from sparkml_ext._core.features.matrix import Matrix
from sparkml_ext._core.neural.layers import Shape
from sparkml_ext._core.neural.optimizer import Optimizer, State
from sparkml_ext._core.optim.losses import LOGISTIC, SQUARED, VALUE, Loss
from sparkml_ext._core.optim.sums import Sums

# After these fractions of a worker's steps, its weights enter the mean of the iterates.
_SNAPSHOT_FRACTIONS = np.arange(1, 9) / 8


@dataclass(frozen=True)
class Worker:
    shape: Shape
    classification: bool
    optimizer: Optimizer
    dropout: float
    batch_size: int
    returns_moments: bool
    returns_iterates: bool = False
    max_visit_weight: float = 1.0  # a heavier row is visited several times, with its weight split

    def train(self, start: State, block: Block, random: np.random.Generator) -> Sums:
        """Step once through the rows of nonzero weight. A visit's mean weight is about 1.

        A gradient is divided by its number of visits. Dividing it by their weight would discount
        every batch that holds a heavy row. In the sums, the state counts once for each visit.
        """
        began, values, loss, steps = time.perf_counter(), start.values.copy(), 0.0, start.steps
        layers = [list(own) for own in zip(*map(self.shape.layers, values), strict=True)]
        weights = [layer[0] for layer in layers]
        rows = [np.arange(len(own)) for own in weights]
        thin = partial(self._kept, random) if self.dropout else None
        weight = float(block.weights.sum())
        visits = np.ceil(block.weights / self.max_visit_weight).astype(np.int64)
        order = random.permutation(np.repeat(np.arange(len(visits)), visits))
        if len(order) == 0:
            return Sums()
        block = block._replace(weights=block.weights / np.maximum(visits, 1))
        batches = np.array_split(order, math.ceil(len(order) / self.batch_size))
        snapshot_steps = np.unique(np.ceil(_SNAPSHOT_FRACTIONS * len(batches))).tolist()
        iterates = np.zeros(values.shape[1] if self.returns_iterates else 0, np.float32)
        with np.errstate(over="ignore", invalid="ignore"):  # the caller checks for divergence
            for step, batch in enumerate(map(block.take, batches), 1):
                features, used = batch.features, weights
                if not isinstance(features, np.ndarray):
                    features, rows[0] = _only_columns_in_use(features)
                    used = [weights[0][rows[0]], *weights[1:]]
                margins, backward = self.shape.forward(used, features, thin)
                total, slopes = self.loss(margins, batch)
                gradients = backward((slopes / len(slopes)).astype(np.float32))
                loss, steps = loss + total, steps + 1
                for arguments in zip(layers, rows, gradients, strict=True):
                    self.optimizer.update(*arguments, steps)
                if self.returns_iterates and step in snapshot_steps:
                    iterates += values[0] * np.float32(len(order) * step / sum(snapshot_steps))
            values = values[: None if self.returns_moments else 1] * np.float32(len(order))
        return Sums(
            values=values,
            iterates=iterates,
            steps=steps * len(order),
            visits=len(order),
            loss=loss,
            weight=weight,
            rows=int(np.count_nonzero(visits)),
            workers=1,
            seconds=time.perf_counter() - began,
        )

    def averaged(self, sums: Sums) -> State:
        values = sums["values"] / np.float32(sums["visits"])
        if self.returns_moments:
            return State(values, sums["steps"] / sums["visits"])
        return State.fresh(values[0], self.optimizer.solver)

    def validate(self, weights: np.ndarray, block: Block, max_log_loss: float) -> Sums:
        with np.errstate(over="ignore", invalid="ignore"):
            margins = self.shape.forward(self.shape.layers(weights), block.features)[0]
            if not self.classification:
                return Sums(loss=self.loss(margins, block)[0], weight=block.weights.sum())
            log_probabilities = special.log_softmax(margins.astype(np.float64), axis=1)
        losses = -log_probabilities[np.arange(len(margins)), block.labels.astype(np.int64)]
        loss = block.weights @ np.minimum(losses, max_log_loss)
        return Sums(loss=loss, weight=block.weights.sum())

    def loss(self, margins: np.ndarray, block: Block) -> tuple[float, np.ndarray]:
        """The weighted sum of the rows' losses, and its slopes."""
        if self.classification:
            found = Loss(LOGISTIC).derive(margins, block.labels, block.weights)
        else:
            weights = np.repeat(block.weights, margins.shape[1])
            found = Loss(SQUARED).derive(margins.reshape(-1, 1), block.labels.ravel(), weights)
        return float(found.totals[VALUE]), found.slopes.reshape(margins.shape)

    def _kept(self, random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        kept = random.random(shape, np.float32) >= self.dropout
        return kept * np.float32(1 / (1 - self.dropout))


def _only_columns_in_use(features: sparse.csr_matrix) -> tuple[Matrix, np.ndarray]:
    """A narrower matrix and its rows of the first layer, so a step costs only its entries."""
    columns, narrow = np.unique(features.indices, return_inverse=True)
    matrix = sparse.csr_matrix(
        (features.data, narrow, features.indptr), (features.shape[0], len(columns))
    )
    return matrix, np.append(columns.astype(np.int64), features.shape[1])
