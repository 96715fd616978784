"""The passes that training makes over the rows."""

import math
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sparkml_ext._core.features.dataset import Dataset
from sparkml_ext._core.features.encoder import Block, Encoder, joined
from sparkml_ext._core.linear.epoch import Epoch
from sparkml_ext._core.linear.hessian import build_hessian
from sparkml_ext._core.linear.memory import Quadratic
from sparkml_ext._core.linear.recipe import MAX_NEWTON_WEIGHTS, Recipe
from sparkml_ext._core.linear.shrinkage import ObservationSample, RowAverages, Shrinkage
from sparkml_ext._core.linear.sums import PassRequest, loss_sums, sum_inlier_losses
from sparkml_ext._core.local_runner import brought_here
from sparkml_ext._core.optim.descent import Point
from sparkml_ext._core.optim.losses import ROUNDING, VALUE, Loss
from sparkml_ext._core.optim.spectrum import Hessian
from sparkml_ext._core.optim.sums import Sums
from sparkml_ext._core.runner import MB, Blocks, Shared, T

# The matrix of curvatures comes from as many rows as this many multiplications allow.
_CURVATURE_WORK = 2e9
_ROWS_PER_WEIGHT = (30, 4000)  # at least, and at most
_SKETCH_ROWS, _SKETCH_SIZE = 4096, 24
_BLOCK_BYTES = 4 * MB
_CHEAPER_THAN_A_PASS = 32 * MB  # blocks up to this size are fetched at once
_NEARBY_BYTES = 512 * MB  # counted once for each output, since the work grows with them


class Details(NamedTuple):
    """What a Point knows besides its value."""

    loss: Loss
    means: np.ndarray  # of the loss's totals
    held_out_loss: float
    mean_quadratic: Quadratic  # of the mean loss
    total_weight: float
    mean_loss: Point  # without penalties
    averages: RowAverages
    inlier_loss: float  # the part of the mean loss that is not due to outlying labels

    @property
    def unpenalised(self) -> Quadratic:
        """Of the summed loss."""
        return self.mean_quadratic.times(self.total_weight)

    def exact(self, value: float) -> float:
        """The value if the loss's corner were not rounded."""
        return value - float(self.means[ROUNDING])


class Objective:
    """The mean loss of the rows plus the penalties."""

    def __init__(
        self,
        recipe: Recipe,
        batches: Blocks[pa.RecordBatch],
        exact_curvature: bool = False,
    ) -> None:
        self.past: Quadratic | None = None  # a stream's, for its earlier rows
        self.l2 = recipe.l2
        self.recipe, self.passes = recipe, 0
        self.subspace: np.ndarray | None = None  # with many weights: the columns of the Hessian
        self.row_ellipsoid: np.ndarray | None = None  # known after an epoch on whitened columns
        self._batches, self._samples_rows = batches, not exact_curvature
        self._encode_batches(precise=False)

    def _encode_batches(self, precise: bool) -> None:
        recipe, self.runner, self._precise = self.recipe, self._batches.runner, precise
        encoder = replace(recipe.encoder, dtype=np.float64 if precise else np.float32)
        self.blocks = self._batches.transform(partial(_encode, self.runner.share(encoder)))
        cells = 4 * recipe.shape[0] if recipe.scaling.dense else 8 * recipe.moments.densities.sum()
        row_count = recipe.dataset.rows + recipe.dataset.held_out_rows
        self._size = row_count * (cells * (2 if precise else 1) + 24) * recipe.shape[1]
        # Narrow numbers seldom need a third pass, so keeping them as blocks would be wasted.
        narrow = recipe.scaling.dense and recipe.size <= MAX_NEWTON_WEIGHTS
        plain = narrow and not recipe.dataset.schema.arities()
        few = self.runner.is_local or self._size <= _CHEAPER_THAN_A_PASS
        self._keep_at = self.passes + (2 if plain and not few else 0)

    def increase_precision(self) -> bool:
        """Go on to float64 rows, then to a Hessian of all rows. Return False after both."""
        if not self._precise:
            self._encode_batches(precise=True)
        elif self._get_stride(len(self._get_hessian_indices())) > 1:
            self._samples_rows = False
        else:
            return False
        return True

    def estimate_margin_error(self, weights: np.ndarray) -> float:
        """Return about how far rounding the features to float32 moves a margin."""
        return 0.0 if self._precise else 2.0**-24 * float(np.linalg.norm(weights[:-1]))

    def _get_hessian_indices(self) -> np.ndarray:
        width, outputs = self.recipe.shape
        if self.subspace is None:
            return np.arange(self.recipe.size if self.recipe.size <= MAX_NEWTON_WEIGHTS else 0)
        return (np.append(self.subspace, width - 1)[:, None] * outputs + np.arange(outputs)).ravel()

    def _get_stride(self, hessian_size: int) -> int:
        if hessian_size == 0:
            return 0
        rows = hessian_size * np.clip(_CURVATURE_WORK / hessian_size**3, *_ROWS_PER_WEIGHT)
        return math.ceil(self.recipe.dataset.rows / rows) if self._samples_rows else 1

    def _pass(self, work: Any, argument: Any) -> Sums:
        if self.passes == self._keep_at:
            self.blocks = here_if_few(self.blocks, self._size) or self.blocks.cache()
            self.runner = self.blocks.runner
        self.passes += 1
        shared = self.runner.share(argument)
        sums = self.blocks.transform(partial(work, shared)).merged(self.recipe.settings.depth)
        shared.release()
        return sums or Sums()

    def after(self, epoch: Epoch) -> tuple[np.ndarray, float]:
        """The weights that the epoch gives, and the mean loss where it started."""
        sums, recipe = self._pass(_run_epoch, epoch), self.recipe
        self.row_ellipsoid = epoch.build_row_ellipsoid(sums)
        return epoch.averaged(sums) * recipe.free, sums["start_loss"] / recipe.moments.weight

    def sketch_columns(self, columns: np.ndarray) -> np.ndarray:
        """Return random projections of the centered columns, which keep their correlations."""
        stride = math.ceil(self.recipe.dataset.rows / _SKETCH_ROWS)
        sums = self._pass(_sketch_columns, (columns, stride))
        projections, totals = sums["projections"], sums["totals"]
        centered = projections - np.outer(projections[:, -1], totals / totals[-1])
        return np.asarray(centered[:, :-1])

    def at(self, loss: Loss, weights: np.ndarray) -> Point:
        recipe, indices = self.recipe, self._get_hessian_indices()
        row_count = recipe.moments.rows
        row_weight, stride = recipe.moments.weight / row_count, self._get_stride(len(indices))
        request = PassRequest(
            weights.reshape(recipe.shape), loss, row_weight, stride, self.subspace, self._precise
        )
        sums = self._pass(_sum_losses, request)
        with np.errstate(over="ignore", invalid="ignore"):
            means = sums["totals"] / row_count
            gradient, diagonal = sums["by_weight"].T.astype(np.float64, order="C") / row_count
            hessian = None
            if stride:
                resolutions = recipe.resolutions[indices // recipe.shape[1]]
                hessian = build_hessian(sums, row_count, diagonal[indices], resolutions)
            is_complete = hessian is not None and self.subspace is None
            curvature = hessian.matrix if hessian and is_complete else diagonal
            mean = Quadratic(weights, means[VALUE], gradient, curvature)
            if self.past:
                mean = mean.plus(self.past.times(1 / recipe.moments.weight))
                hessian = Hessian(mean.curvature) if is_complete else None
                diagonal = diagonal if is_complete else mean.curvature
            typical_loss, inlier_loss = (
                min(means[VALUE] - means[ROUNDING], sum_inlier_losses(sums, share) / row_count)
                for share in (None, recipe.size / row_count)
            )
            squares = sums["squared_derivatives"] / row_count + np.zeros(recipe.shape[1])
            details = Details(
                loss,
                means,
                sums["held_out_loss"] / (sums["held_out_weight"] or math.nan),
                mean,
                recipe.moments.weight,
                Point(weights, mean.value, mean.gradient, diagonal, hessian, indices),
                RowAverages(diagonal[-recipe.shape[1] :], squares, typical_loss),
                inlier_loss,
            )
            return self.penalize(details)

    def penalize(self, details: Details) -> Point:
        """Return the point of these details under the present penalties, without a pass."""
        weights, value, gradient, diagonal, hessian, indices, _ = details.mean_loss
        pull = self.l2 * weights
        value += float(pull @ weights / 2 + self.recipe.l1 @ np.abs(weights))
        hessian = hessian and hessian.add_diagonal(self.l2[indices])
        return Point(weights, value, gradient + pull, diagonal + self.l2, hessian, indices, details)


def build_shrinkage(recipe: Recipe, batches: Blocks[pa.RecordBatch]) -> Shrinkage:
    """If some categories are to be shrunk, one pass finds how often observations are repeated."""
    shrinkage = Shrinkage(recipe)
    if shrinkage.column_groups:
        dataset = batches.runner.share(replace(recipe.dataset, class_weights=None))
        samples = batches.transform(partial(_sample_observations, dataset))
        if sample := samples.merged(recipe.settings.depth):
            shrinkage.discount_copies(sample)
        dataset.release()
    return shrinkage


def _sample_observations(
    dataset: Shared[Dataset], _: int, batches: Iterator[pa.RecordBatch]
) -> list[ObservationSample]:
    sample = ObservationSample(dataset.value.classes is not None)
    for examples in filter(None, map(dataset.value.examples, batches)):
        sample.update(examples)
    return [sample]


def here_if_few(blocks: Blocks[T], size: float) -> Blocks[T] | None:
    """For many passes. Sending cached blocks to Python takes longer than summing them."""
    runner = blocks.runner
    if runner.is_local or size > min(runner.result_bytes, _NEARBY_BYTES):
        return None
    return brought_here(blocks, threads=min(runner.slots, os.cpu_count() or 1))


def _encode(encoder: Shared[Encoder], _: int, batches: Iterator[pa.RecordBatch]) -> Iterator[Block]:
    blocks = encoder.value.blocks(batches)
    return blocks if encoder.value.scaling.dense else joined(blocks, _BLOCK_BYTES)


def _run_epoch(epoch: Shared[Epoch], partition: int, blocks: Iterator[Block]) -> list[Sums]:
    return [epoch.value.run(partition, blocks)]


def _sketch_columns(
    shared: Shared[tuple[np.ndarray, int]], partition: int, blocks: Iterator[Block]
) -> list[Sums]:
    (columns, stride), sums, random = shared.value, Sums(), np.random.default_rng(partition)
    for features in (block.features[::stride] for block in blocks if not block.held_out):
        factors = random.normal(size=(features.shape[0], _SKETCH_SIZE + 1))
        factors[:, -1] = 1  # gives the sampled means
        sums["projections"] += features[:, columns].T @ factors
        sums["totals"] += factors.sum(axis=0)
    return [sums]


def _sum_losses(shared: Shared[PassRequest], _: int, blocks: Iterator[Block]) -> list[Sums]:
    with np.errstate(over="ignore", invalid="ignore"):  # the line search steps back from these
        return [loss_sums(blocks, shared.value)]
