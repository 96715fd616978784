"""The eigendecomposition of a Hessian, and the directions that its precision resolves."""

from typing import NamedTuple

import numpy as np

# Below this eigenvalue, float32 features and the ridge of a Newton step distort the step.
MIN_MATRIX_EIGENVALUE = 1e-7
# Relative to the root mean square derivative of a row's loss, a smaller gradient is rounding error.
GRADIENT_RESOLUTION = 1e-12


class Hessian(NamedTuple):
    """`root.T @ root` is `matrix`. A root keeps the digits that forming the product would lose."""

    matrix: np.ndarray
    root: np.ndarray | None = None
    resolutions: np.ndarray | None = None  # with a root: the rounding error of each weight's column

    def select(self, indices: np.ndarray) -> "Hessian":
        matrix = self.matrix[np.ix_(indices, indices)]
        if self.root is None or self.resolutions is None:
            return Hessian(matrix)
        return Hessian(matrix, self.root[:, indices], self.resolutions[indices])

    def add_diagonal(self, diagonal: np.ndarray) -> "Hessian":
        root = None if self.root is None else np.vstack([self.root, np.diag(np.sqrt(diagonal))])
        return Hessian(self.matrix + np.diag(diagonal), root, self.resolutions)

    def multiply(self, vectors: np.ndarray) -> np.ndarray:
        product = (
            self.matrix @ vectors if self.root is None else self.root.T @ (self.root @ vectors)
        )
        return np.asarray(product)

    def change_basis(self, basis: np.ndarray) -> np.ndarray:
        """Return `basis.T @ matrix @ basis`."""
        if self.root is None:
            return np.asarray(basis.T @ self.matrix @ basis)
        factor = self.root @ basis
        return np.asarray(factor.T @ factor)


class Spectrum:
    """Of a Hessian whose last weight is an intercept, if it has one."""

    def __init__(self, hessian: Hessian, min_eigenvalue: float = MIN_MATRIX_EIGENVALUE) -> None:
        # A penalty can make a diagonal entry huge. Small entries are not scaled up, so that a
        # column whose rows have lost their curvature has a small eigenvalue.
        diagonal = np.diag(hessian.matrix)
        scales = 1 / np.sqrt(np.maximum(diagonal, diagonal[-1:]) + 1e-100)
        self._resolutions = np.full(len(scales), GRADIENT_RESOLUTION)
        if hessian.root is None or hessian.resolutions is None:
            eigenvalues, vectors = np.linalg.eigh(hessian.matrix * np.outer(scales, scales))
            self._resolved = eigenvalues > min_eigenvalue
        else:
            _, singular_values, transposed = np.linalg.svd(
                hessian.root * scales, full_matrices=False
            )
            eigenvalues, vectors = singular_values**2, transposed.T
            self._resolutions += hessian.resolutions @ np.abs(vectors)
            self._resolved = singular_values > self._resolutions
        self._directions = vectors * scales[:, None]
        self.rank = int(self._resolved.sum())
        # Its columns span the resolved directions, and the Hessian in this basis is the identity.
        self.basis = self._directions[:, self._resolved] / np.sqrt(eigenvalues[self._resolved])

    def solve(self, vector: np.ndarray) -> np.ndarray:
        """Multiply by the pseudoinverse."""
        return np.asarray(self.basis @ (vector @ self.basis))

    def has_unresolved_gradient(self, gradient: np.ndarray, derivative_scale: float) -> bool:
        """Return whether the objective has a slope in a direction of unknown curvature.

        Exactly collinear columns give such a direction, but no slope in it.
        """
        directions = self._directions[:, ~self._resolved]
        slopes = np.abs(gradient @ directions) / np.linalg.norm(directions, axis=0)
        return bool((slopes > self._resolutions[~self._resolved] * derivative_scale).any())
