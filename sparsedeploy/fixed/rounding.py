"""Rounding weights: exactly if they lie on a grid, and otherwise with error feedback."""

import numpy as np

from sparsedeploy.arrays import Array

_BLOCK_SIZE = 128  # Units that compensate for each other; the time per unit is quadratic in it.
_DAMPING = 1e-4  # Stabilizes the Cholesky factorization for nearly collinear units.
_MAX_GRID_MULTIPLE = 255  # Of the smallest weight; a finer grid has no advantage over rounding.
# Every scale is tested on this many weights, and only those that pass on all weights.
_SCREENING_SIZE = 32
_FLOAT32_NOISE = 3e-7  # The relative error of imported weights after a few float32 operations.


def find_grid_scale(weights: Array) -> float | None:
    """Return any largest scale of which the weights, not all 0, are integer multiples."""
    magnitudes = np.abs(weights[weights != 0])
    scales = magnitudes.min() / np.arange(1, _MAX_GRID_MULTIPLE + 1)
    for scale in scales[_are_integers(magnitudes[:_SCREENING_SIZE] / scales[:, None])]:
        if _are_integers(magnitudes / scale):
            return float(scale)
    return None


def _are_integers(values: Array) -> Array:
    return (np.abs(values - np.rint(values)) <= _FLOAT32_NOISE * values).all(axis=-1)


def round_with_error_feedback(weights: Array, slopes: Array, next_weights: Array) -> Array:
    """Round a hidden layer's weights so that the units' errors cancel in the next layer.

    A unit's error propagates through its activation's `slopes` (rows, units) and `next_weights`
    (units, next units). Units are rounded sequentially, and the remaining units compensate for each
    error (Babai's nearest-plane algorithm). Blocks keep the time linear in the number of units.
    """
    remaining = weights.T.copy()
    # Units with the smallest effect are rounded last.
    order = np.argsort(-np.abs(next_weights).sum(axis=1), kind="stable")
    n_blocks = -(-len(order) // _BLOCK_SIZE)
    for block in (order[start::n_blocks] for start in range(n_blocks)):
        hessian = slopes[:, block].T @ slopes[:, block]
        hessian = hessian * (next_weights[block] @ next_weights[block].T)
        hessian += (_DAMPING * hessian.diagonal().mean() or 1) * np.eye(len(block))
        factor = np.linalg.cholesky(np.linalg.inv(hessian))
        factor /= factor.diagonal()
        units, errors = remaining[block], np.zeros((len(block), len(weights)))
        for index, unit in enumerate(units):
            unit -= factor[index, :index] @ errors[:index]
            errors[index] = unit - np.rint(unit)
        remaining[block] = np.rint(units)
    return remaining.T
