"""The Hessian of a linear model's loss."""

import numpy as np
import pytest
from scipy import sparse

from sparkml_ext._core.linear.hessian import sum_matrix


@pytest.mark.parametrize("density", [0.02, 0.2])
@pytest.mark.parametrize("is_softmax", [False, True])
def test_sparse_rows_give_the_hessian_of_dense_rows(density, is_softmax):
    random = np.random.default_rng(0)
    features = random.normal(size=(200, 30)) * (random.random((200, 30)) < density)
    weights, probabilities = random.random(200), random.dirichlet(np.ones(3), 200)
    curvatures = weights[:, None] * probabilities * (1 - probabilities)
    arguments = (curvatures, probabilities if is_softmax else None, weights)
    actual = sum_matrix(sparse.csr_matrix(features), *arguments)
    np.testing.assert_allclose(actual, sum_matrix(features, *arguments), atol=1e-12)
