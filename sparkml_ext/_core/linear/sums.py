"""The loss, gradient and curvature of a partition's rows at one set of weights."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from sparkml_ext._core.features.encoder import Block
from sparkml_ext._core.features.matrix import Entries, Matrix, entries_of, look_ahead
from sparkml_ext._core.jit import frozen, kernel
from sparkml_ext._core.linear.hessian import sample_rows, sum_matrix, sum_root
from sparkml_ext._core.optim.losses import (
    HUBER,
    LOGISTIC,
    QUANTILE,
    ROUNDING,
    VALUE,
    Derivatives,
    Loss,
)
from sparkml_ext._core.optim.sums import Sums

CHUNK_CELLS = 2**16  # rows are widened to float64 this many cells at a time, within the cache
_MAX_MARGINS = 2**20  # in a chunk: rows times outputs
# Residuals are counted by their binary exponent, in units of the label's scale.
_MIN_EXPONENT, _EXPONENT_COUNT = -64, 128
_INLIER_EXPONENTS = 4  # an outlier is over 2 to this power times the upper quartile
_MAX_INTERPOLATED_SHARE = 0.8


class PassRequest(NamedTuple):
    weights: np.ndarray  # (columns + 1, outputs)
    loss: Loss
    mean_row_weight: float  # all sums are divided by it, which keeps them in float32's range
    stride: int  # every `stride`-th row adds to the Hessian; 0 gives only its diagonal
    subspace: np.ndarray | None  # the columns of the Hessian, if not all
    precise: bool  # whether to sum the Hessian's root, and to send the gradient in float64


def _get_kernel_arguments(features: Matrix) -> tuple[Entries, np.ndarray]:
    """The values go separately: numba 0.57 confuses named tuples that differ only in a dtype."""
    entries = entries_of(features, features.dtype.type)
    return entries, entries.values


def margins_of(features: Matrix, weights: np.ndarray) -> np.ndarray:
    if isinstance(features, np.ndarray):
        return features @ weights[:-1] + weights[-1]
    margins = np.tile(weights[-1], (features.shape[0], 1))
    _add_products(*_get_kernel_arguments(features), frozen(weights), margins)
    return margins


def loss_sums(blocks: Iterable[Block], request: PassRequest) -> Sums:
    weights, loss, stride = request.weights, request.loss, request.stride
    sums, by_weight = Sums(), np.zeros((*weights.shape, 2))  # the gradient and the diagonal
    for chunk in (c for block in blocks for c in _chunks(block, stride > 0, weights.shape[1])):
        features, labels, row_weights = *chunk[:2], chunk.weights / request.mean_row_weight
        margins = margins_of(features, weights)
        totals, slopes, bends = derivatives = loss.derive(margins, labels, row_weights)
        if chunk.held_out:
            sums["held_out_loss"] += totals[VALUE] - totals[ROUNDING]
            sums["held_out_weight"] += row_weights.sum()
            continue
        sums["totals"] += totals
        if not np.isfinite(totals[VALUE]) or totals[VALUE] > 1e100:
            continue
        if loss.kind in (HUBER, QUANTILE):
            sums["residuals"] += _build_residual_histogram(loss, margins[:, 0], labels, row_weights)
        sums["squared_derivatives"] += (1 / row_weights) @ np.square(slopes)
        by_weight[-1] += np.stack([slopes.sum(axis=0), bends.sum(axis=0)], axis=1)
        if isinstance(features, np.ndarray):
            by_weight[:-1, :, 0] += features.T @ slopes
            by_weight[:-1, :, 1] += 0 if stride == 1 else np.square(features).T @ bends
        else:
            _add_derivatives(*_get_kernel_arguments(features), slopes, bends, by_weight)
        if stride:
            _add_hessian(sums, Block(features, labels, row_weights), derivatives, request)
    if not stride and not request.precise:
        # The weights are many, and sending their sums takes as long as finding them.
        by_weight = by_weight.astype(np.float32)
    return sums.merge(Sums(by_weight=by_weight.reshape(-1, 2)))


def _chunks(block: Block, matrix: bool, outputs: int) -> Iterator[Block]:
    rows, width = block.features.shape
    is_dense = isinstance(block.features, np.ndarray)
    step = max(1, _MAX_MARGINS // outputs)
    if is_dense:
        step = min(step, max(4096 if matrix else 64, CHUNK_CELLS // max(width, 1)))
    for start in range(0, rows, step):
        chunk = block if step >= rows else block.take(slice(start, start + step))
        yield chunk._replace(features=np.asarray(chunk.features, np.float64)) if is_dense else chunk


def _add_hessian(sums: Sums, block: Block, derivatives: Derivatives, request: PassRequest) -> None:
    features = block.features if request.subspace is None else block.features[:, request.subspace]
    rows, counts = sample_rows(features, derivatives.bends, block.weights, request.stride)
    if len(rows) == 0:
        return
    probabilities = None
    if request.loss.kind == LOGISTIC and request.weights.shape[1] > 1:
        probabilities = derivatives.slopes[rows] / block.weights[rows, None]
        probabilities[np.arange(len(rows)), block.labels[rows].astype(int)] += 1
    name, add_up = ("root", sum_root) if request.precise else ("matrix", sum_matrix)
    sums[name] += add_up(
        features if request.stride == 1 else features[rows],
        derivatives.bends[rows] * counts[:, None],
        probabilities,
        block.weights[rows] * counts,
    )


def _build_residual_histogram(
    loss: Loss, margins: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the rows' weight, count and approximate loss for each exponent of the residual."""
    residuals = margins - labels
    exponents = np.where(residuals == 0, _MIN_EXPONENT, np.frexp(residuals)[1])
    bins = np.clip(exponents - _MIN_EXPONENT, 0, _EXPONENT_COUNT - 1)
    slopes = loss.shape if loss.kind == HUBER else (residuals > 0) - loss.shape
    # A label that most rows share, such as 0, is fitted exactly, and the rest are no outliers.
    is_counted = labels != np.median(labels)
    addends = weights * is_counted, is_counted, weights * np.abs(slopes * residuals)
    return np.stack([np.bincount(bins, values, _EXPONENT_COUNT) for values in addends])


def sum_inlier_losses(sums: Sums, interpolated_share: float | None = None) -> float:
    """Return the loss of the rows whose residual is not far above the upper quartile.

    With `interpolated_share`, that quartile is unweighted and ignores this share of the smallest
    residuals, which the model can make 0. Without a histogram the result is infinite.
    """
    if not np.any(sums["residuals"]) or not sums["residuals"][1].any():
        return np.inf
    weights, counts, losses = sums["residuals"]
    totals = np.cumsum(weights if interpolated_share is None else counts)
    share = 0.75 + 0.25 * min(interpolated_share or 0.0, _MAX_INTERPOLATED_SHARE)
    quartile_bin = np.searchsorted(totals, share * totals[-1])
    return float(losses[: quartile_bin + _INLIER_EXPONENTS + 1].sum())


@kernel
def _add_products(
    entries: Entries, values: np.ndarray, weights: np.ndarray, margins: np.ndarray
) -> None:
    for row in range(len(margins)):
        for output in range(margins.shape[1]):
            total = 0.0
            for at in range(np.uint64(entries.offsets[row]), np.uint64(entries.offsets[row + 1])):
                look_ahead(entries, at, weights)
                total += values[at] * weights[np.uint32(entries.features[at]), output]
            margins[row, output] += total


@kernel
def _add_derivatives(
    entries: Entries,
    values: np.ndarray,
    slopes: np.ndarray,
    bends: np.ndarray,
    by_weight: np.ndarray,
) -> None:
    for row in range(len(slopes)):
        for output in range(slopes.shape[1]):
            slope, bend = slopes[row, output], bends[row, output]
            for at in range(np.uint64(entries.offsets[row]), np.uint64(entries.offsets[row + 1])):
                look_ahead(entries, at, by_weight)
                column, value = np.uint32(entries.features[at]), np.float64(values[at])
                by_weight[column, output, 0] += slope * value
                by_weight[column, output, 1] += bend * value * value
