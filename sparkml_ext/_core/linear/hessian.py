"""The Hessian of the loss, from a sample of the rows."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from sparkml_ext._core.features.matrix import Matrix, dense, side_by_side
from sparkml_ext._core.optim.spectrum import Hessian
from sparkml_ext._core.optim.sums import Sums

_CHUNK_CELLS = 2**21
_SPARSE_DENSITY = 0.04  # below it, sparse products are faster than dense ones


@dataclass(frozen=True)
class Root:
    """A triangular factor of a sum of outer products. Adding roots adds those sums."""

    factor: np.ndarray

    def __add__(self, other: "Root | float") -> "Root":
        if not isinstance(other, Root):  # the 0 of a name that Sums lacks
            return self
        return Root(np.asarray(np.linalg.qr(np.vstack([self.factor, other.factor]), mode="r")))

    __radd__ = __add__


def sample_rows(
    features: Matrix, curvatures: np.ndarray, weights: np.ndarray, stride: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the sampled rows, and how many rows each stands for.

    They are every `stride`-th row, and the outliers, any of which can dominate a direction.
    """
    if stride == 1:
        return np.arange(len(weights)), np.ones(len(weights))
    if isinstance(features, np.ndarray):
        norms = np.einsum("ij,ij->i", features, features) + 1
    else:
        norms = features.power(2) @ np.ones(features.shape[1]) + 1
    is_outlier = np.zeros(len(weights), bool)
    for influences in (norms * weights, norms * curvatures.sum(axis=1)):
        is_outlier |= influences > influences.mean() * min(max(stride, 16), 256)
    regular = np.flatnonzero(~is_outlier[::stride]) * stride
    outliers = np.flatnonzero(is_outlier)
    count = (len(weights) - len(outliers)) / max(len(regular), 1)
    return np.append(regular, outliers), np.repeat([count, 1], [len(regular), len(outliers)])


def sum_matrix(
    features: Matrix, curvatures: np.ndarray, probabilities: np.ndarray | None, weights: np.ndarray
) -> np.ndarray:
    """Outputs are independent, unless `probabilities` holds those of a softmax."""
    if not isinstance(features, np.ndarray) and features.nnz < _SPARSE_DENSITY * np.prod(
        features.shape
    ):
        return _sum_sparse_matrix(features, curvatures, probabilities, weights)
    outputs, width = curvatures.shape[1], features.shape[1] + 1
    matrix = np.zeros((width, outputs, width, outputs))
    for rows, columns in _iterate_dense_chunks(features, outputs):
        if probabilities is not None:
            roots = probabilities[rows] * np.sqrt(weights[rows])[:, None]
            crossed = (columns[:, :, None] * roots[:, None, :]).reshape(len(columns), -1)
            part = -(crossed.T @ crossed).reshape(matrix.shape)
            part[:, np.arange(outputs), :, np.arange(outputs)] = 0
            matrix += part
        for output in range(outputs):
            rooted = columns * np.sqrt(curvatures[rows, output, None])
            matrix[:, output, :, output] += rooted.T @ rooted
    return matrix.reshape(width * outputs, -1)


def _sum_sparse_matrix(
    features: Matrix, curvatures: np.ndarray, probabilities: np.ndarray | None, weights: np.ndarray
) -> np.ndarray:
    columns = side_by_side([features, np.ones((len(weights), 1))])
    outputs, width = curvatures.shape[1], columns.shape[1]
    matrix = np.zeros((width, outputs, width, outputs))
    for first, second in itertools.combinations_with_replacement(range(outputs), 2):
        if first == second:
            factors = curvatures[:, first]
        elif probabilities is not None:
            factors = -weights * probabilities[:, first] * probabilities[:, second]
        else:
            continue
        products = dense(columns.T @ (sparse.diags(factors) @ columns))
        matrix[:, first, :, second] = matrix[:, second, :, first] = products
    return matrix.reshape(width * outputs, -1)


def sum_root(
    features: Matrix, curvatures: np.ndarray, probabilities: np.ndarray | None, weights: np.ndarray
) -> Root:
    """Return the root of `sum_matrix`, by QR decomposition."""
    outputs = curvatures.shape[1]
    size, identity = (features.shape[1] + 1) * outputs, np.eye(outputs)
    root = Root(np.zeros((0, size)))
    for rows, columns in _iterate_dense_chunks(features, outputs**2):
        # (rows, outputs, outputs): for each row, a root of the Hessian by its margins.
        if probabilities is None:
            factors = np.sqrt(curvatures[rows])[:, :, None] * identity
        else:
            roots = np.sqrt(np.maximum(probabilities[rows], 0) * weights[rows, None])
            factors = roots[:, :, None] * (identity - probabilities[rows, None, :])
        root += Root((factors[:, :, None, :] * columns[:, None, :, None]).reshape(-1, size))
    return root


def _iterate_dense_chunks(features: Matrix, copies: int) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield rows with a last column of ones, few enough that `copies` of them are small."""
    step = max(1, _CHUNK_CELLS // ((features.shape[1] + 1) * copies))
    for rows in (slice(start, start + step) for start in range(0, features.shape[0], step)):
        chunk = dense(features[rows])
        yield rows, np.column_stack([chunk, np.ones(len(chunk))])


def build_hessian(
    sums: Sums, row_count: float, diagonal: np.ndarray, resolutions: np.ndarray
) -> Hessian:
    """Return the mean Hessian, with the exact `diagonal` for columns that the sample missed."""
    if "root" in sums:
        factor = sums["root"].factor / np.sqrt(row_count)
        hessian = Hessian(factor.T @ factor, factor, resolutions)
    else:
        hessian = Hessian(sums["matrix"] / row_count + np.zeros((len(diagonal), len(diagonal))))
    sampled = np.diag(hessian.matrix)
    return hessian.add_diagonal(np.where(sampled < diagonal / 2, diagonal - sampled, 0))
