"""Kernel ridge regression onto the classes, over a fixed set of basis vectors (the Nyström method)."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from chipnode.imaging.arrays import BoolArray, FloatArray
from chipnode_export.levels.base import UNKNOWN_LABEL, LabelArray

_CHUNK_ROWS = 2048
"""The maximum number of rows whose kernel is in memory at once."""


class KernelRidge:
    """Kernel ridge regression by normal equations. They are sums over rows, so rows are held out by subtraction.

    There is one output per class and, if some rows are `UNKNOWN_LABEL`, a last one for those. Each output's rows have
    the same total weight, which balances rare and common classes.
    """

    def __init__(
        self,
        kernel: Callable[[FloatArray], FloatArray],
        vectors: FloatArray,
        points: FloatArray,
        labels: LabelArray,
        jitter: float,
    ) -> None:
        """Prepare the targets and the penalty matrix.

        Args:
            kernel: Computes the kernel between its argument's rows and `vectors`.
            vectors: The basis vectors.
            points: The training rows.
            labels: Each row's class index.
            jitter: Added to the penalty's diagonal, to keep it nonsingular if `vectors` has near duplicates.
        """
        self.kernel = kernel
        self.points = points
        self.targets = np.eye(labels.max() + 1 + (UNKNOWN_LABEL in labels))[labels]
        self.row_weights = (1 / self.targets.mean(axis=0) / self.targets.shape[1])[labels, None]
        self.penalty = kernel(vectors) + jitter * np.eye(len(vectors))

    def build_equations(self, mask: BoolArray) -> FloatArray:
        """Return the normal equations of the rows in `mask`: the Gram matrix, then the right-hand side columns."""
        vector_count = len(self.penalty)
        indices = np.flatnonzero(mask)
        sums = np.zeros((vector_count, vector_count + self.targets.shape[1]))
        for chunk in np.split(indices, range(_CHUNK_ROWS, len(indices), _CHUNK_ROWS)):
            # The weights are float64, as they must be: the normal equations square the condition number.
            sqrt_weights = np.sqrt(self.row_weights[chunk])
            kernel = self.kernel(self.points[chunk]) * sqrt_weights
            sums[:, :vector_count] += kernel.T @ kernel
            sums[:, vector_count:] += kernel.T @ (self.targets[chunk] * sqrt_weights)
        return sums

    def solve(self, equations: FloatArray, ridge_penalty: float, vector_mask: BoolArray) -> FloatArray:
        """Solve `equations` with `ridge_penalty`, and return the weights `[vectors, outputs]`.

        Vectors outside `vector_mask` get the weight 0.
        """
        gram, moments = np.hsplit(equations, [len(equations)])
        weights = np.zeros_like(moments)
        system = (gram + ridge_penalty * self.penalty)[np.ix_(vector_mask, vector_mask)]
        weights[vector_mask] = cho_solve(cho_factor(system, overwrite_a=True), moments[vector_mask])
        return weights


def compute_whitening(covariance: FloatArray, shrinkage: float, reference_variance: float | None = None) -> FloatArray:
    """Return a whitening matrix for `covariance`.

    Each eigenvalue is first raised by `shrinkage` times `reference_variance`, which defaults to their mean.
    """
    variances, axes = np.linalg.eigh(covariance.astype(np.float64))
    added_variance = shrinkage * (reference_variance or variances.mean())
    shrunk_variances = variances + added_variance + 1e-12
    whitening: FloatArray = axes / np.sqrt(shrunk_variances)
    return whitening
