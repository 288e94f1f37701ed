"""The Hessian of a loss on a subset of columns, as a sum of weighted Gram matrices."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.jit import make_jit_decorator
from sparsedeploy.estimators.solver.losses import Loss, SquaredLoss

BLOCK_ROWS = 2048
MAX_CACHED_UNITS = 500


@dataclass(frozen=True, eq=False)
class HessianBuilder:
    """Builds the Hessian of `loss` on `design - means`. Centring avoids cancellation."""

    design: Array
    means: Array
    loss: Loss

    def compute_hessian(self, predictions: Array, columns: Array, n_terms: float) -> Array:
        """Return the Hessian of shape (k, columns + 1, k, columns + 1), with the intercept last.

        For the log-loss it is estimated from about `n_terms` terms. The gradient is exact, so this
        affects the rate of convergence but not the optimum.
        """
        if isinstance(self.loss, SquaredLoss):
            if self.design.shape[1] > min(len(self.design), MAX_CACHED_UNITS):
                return self._compute_gram(self.loss.weights, columns)[None, :, None]
            indices = np.append(columns, -1)
            return self._full_gram.take(indices, 0).take(indices, 1)[None, :, None]
        curvatures = _subsample_curvatures(self.loss.compute_curvatures(predictions), n_terms)
        grams = np.empty((len(curvatures), len(columns) + 1, len(columns) + 1))
        for term, weights in enumerate(curvatures):
            grams[term] = self._compute_gram(weights, columns)
        return np.tensordot(self.loss.couplings, grams, (0, 0)).transpose(0, 2, 1, 3)

    @cached_property
    def _full_gram(self) -> Array:
        return self._compute_gram(self.loss.weights, np.arange(self.design.shape[1]))

    def _compute_gram(self, weights: Array, columns: Array) -> Array:
        rows = np.flatnonzero(weights)
        gram = np.zeros((len(columns) + 1, len(columns) + 1))
        for start in range(0, len(rows), BLOCK_ROWS):
            block_rows = rows[start : start + BLOCK_ROWS]
            block = np.empty((len(block_rows), len(gram)))
            means, scales = self.means[columns], np.sqrt(weights[block_rows])
            _gather_centred_block(self.design, block_rows, columns, means, scales, block)
            gram += block.T @ block
        return gram


def _subsample_curvatures(curvatures: Array, n_terms: float) -> Array:
    """Keep the large terms, and replace the rest by a systematic sample with the same total."""
    sampling_threshold = curvatures.sum() / n_terms
    if curvatures.min() >= sampling_threshold:
        return curvatures
    small = curvatures < sampling_threshold
    totals = np.rint(np.cumsum(curvatures * small, axis=1) / sampling_threshold)
    return np.where(small, np.diff(totals, axis=1, prepend=0) * sampling_threshold, curvatures)


@make_jit_decorator(nogil=True)
def _gather_centred_block(
    design: Array, rows: Array, columns: Array, means: Array, scales: Array, out: Array
) -> None:
    for i in range(len(rows)):
        row, scale = design[rows[i]], scales[i]
        for j in range(len(columns)):
            out[i, j] = (row[columns[j]] - means[j]) * scale
        out[i, len(columns)] = scale
