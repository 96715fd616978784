"""A model's weights as MLlib's vectors and matrices, with a position for each nominal column."""

import numpy as np
from pyspark.ml.linalg import DenseMatrix, DenseVector, SparseMatrix, SparseVector

from sparkml_ext._core.features.onehot import MAX_DENSE_WEIGHTS, OneHot
from sparkml_ext._core.neural.model import Network


def build_coefficient_matrix(
    one_hot: OneHot, coefficients: np.ndarray
) -> DenseMatrix | SparseMatrix:
    """`coefficients` is (output_count, one_hot.width)."""
    row_count, width = len(coefficients), one_hot.nominal_width
    if row_count * width <= MAX_DENSE_WEIGHTS:
        return DenseMatrix(row_count, width, one_hot.expand(coefficients.T).T.ravel(), True)
    offsets, columns = np.arange(row_count + 1) * one_hot.width, np.tile(one_hot.columns, row_count)
    return SparseMatrix(row_count, width, offsets, columns, coefficients.ravel(), True)


def build_weight_vector(network: Network) -> DenseVector | SparseVector:
    values = np.concatenate([layer.ravel() for layer in network.in_input_units()])
    if network.selected_columns is None:
        return DenseVector(values)
    size, (input_count, unit_count) = network.nominal_shape.size, network.shape.sizes[:2]
    if size >= 2**31:
        raise ValueError(
            f"weights would have length {size:,}, but a vector's limit is {2**31 - 1:,}. Pass the "
            "model itself as initialModel, or export it with toOnnx."
        )
    first_layer = network.selected_columns[:, None] * unit_count + np.arange(unit_count)
    remaining_count = len(values) - input_count * unit_count
    indices = np.append(first_layer, np.arange(size - remaining_count, size))
    vector = SparseVector(size, indices, values)
    return DenseVector(vector.toArray()) if size <= MAX_DENSE_WEIGHTS else vector
