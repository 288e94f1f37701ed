"""A quantized density gate."""

from dataclasses import dataclass

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.fixed.dense import FormatOverflowError, IntDense
from sparsedeploy.fixed.parameters import INT16_MAX, QuantizationParameters, compute_bit_length
from sparsedeploy.network.layers import Quadratic

LOGIT_FLOOR = 2**30
_LOGIT_SCALE = 2.0**-16  # Finer than the resolution of the softmax.
_SCORE_LIMIT = 2**62  # The difference of two scores must also fit 64 bits.
_MAX_SHIFT = {16: 24, 32: 31}  # By input width; limits the shift of a near-zero projection.


@dataclass(frozen=True, eq=False)
class IntQuadratic:
    """`bias + sum(projection**2) - distance` for each cluster, in 64 bits.

    For 16-bit inputs the distance is `sum(weights * (x - means)**2)`. For 32-bit inputs the weights
    are square roots, and it is `sum((((x >> 1) - means) * weights >> 32)**2)`.

    `projections` has `rank` outputs per cluster. The logits are the scores minus their maximum,
    shifted right and clamped at `-LOGIT_FLOOR`, so that 32 bits resolve those near the maximum.
    """

    means: Array
    weights: Array
    projections: IntDense
    bias: Array
    shift: int

    def __post_init__(self) -> None:
        max_mean = 2**30 - 1 if self.is_wide else INT16_MAX
        if np.abs(self.means).max(initial=0) > max_mean or self.sum_bound >= _SCORE_LIMIT:
            raise FormatOverflowError

    @property
    def is_wide(self) -> bool:
        return self.projections.source.bits == 32

    @property
    def rank(self) -> int:
        return len(self.projections.bias) // len(self.bias)

    @property
    def sum_bound(self) -> float:
        squares = self._sum_by_cluster(self.projections.shifted_bound[None] ** 2)[0]
        if self.is_wide:
            terms = np.square((2.0**30 + np.abs(self.means)) * self.weights / 2**32 + 1)
        else:
            terms = self.weights * (2.0**15 + np.abs(self.means)) ** 2
        return float((np.abs(self.bias) + squares + terms.sum(axis=1)).max())

    def _sum_by_cluster(self, values: Array) -> Array:
        return values.reshape(len(values), len(self.bias), self.rank).sum(axis=2)

    def __call__(self, x: Array) -> Array:
        scores = self.bias + self._sum_by_cluster(self.projections(x) ** 2)
        for k, (mean, weights) in enumerate(zip(self.means, self.weights, strict=True)):
            if self.is_wide:
                scores[:, k] -= np.square(((x >> 1) - mean) * weights >> 32).sum(axis=1)
            else:
                scores[:, k] -= (x - mean) ** 2 @ weights
        margins = (scores.max(axis=1, keepdims=True) - scores) >> self.shift
        return -np.minimum(margins, LOGIT_FLOOR)

    def bound_rounding_error(self, x: Array, input_error: Array) -> Array:
        """Return a first-order bound on the rounding error of each logit."""
        projected = self.projections(x).astype(np.float64)
        axes = self.projections.weights / np.exp2(self.projections.shift)
        # `spacing` is the scale of the means.
        error, spacing = np.ones((len(x), len(self.bias))), 1 + self.is_wide
        for k, (mean, weights) in enumerate(zip(self.means, self.weights, strict=True)):
            axis_slice = slice(k * self.rank, (k + 1) * self.rank)
            deviations = (x - spacing * mean).astype(np.float64)
            if self.is_wide:  # The square root of each term has an error of at most 2.
                precisions = np.square(weights / 2**33)
                term_error = 4 * np.abs(deviations) @ (weights / 2**33)
            else:
                precisions, term_error = weights, np.square(deviations).sum(axis=1) / 2
            projection = projected[:, axis_slice]
            gradient = 2 * (projection @ axes[:, axis_slice].T - deviations * precisions)
            propagated_error = np.abs(gradient) @ (input_error + spacing / 2)
            weight_error = bound_weight_error(self.projections, deviations)[:, axis_slice]
            projection_error = (2 * np.abs(projection) * weight_error).sum(axis=1)
            error[:, k] += (propagated_error + term_error + projection_error) / 2**self.shift
        return error


def bound_weight_error(layer: IntDense, deviations: Array) -> Array:
    """Bound the weight rounding error at `deviations` from the bias-corrected input."""
    return np.abs(deviations).sum(axis=1, keepdims=True) / 2 / np.exp2(layer.shift) + 1


def quantize_quadratic(
    gate: Quadratic, source: QuantizationParameters
) -> tuple[IntQuadratic, float]:
    """Return the quantized gate and the scale of its logits."""
    is_wide, rank = source.bits == 32, gate.projections.shape[1]
    spacing = 1 + is_wide
    means = np.rint((gate.means - source.offset) / source.scale / spacing)
    precisions = gate.precisions * source.scale**2 / 2
    projections = (gate.projections * source.scale).reshape(-1, gate.n_inputs).T / np.sqrt(2)

    # Both terms use one score scale, so that they are subtracted without rescaling.
    if is_wide:  # The maximum score is half the limit, since |deviation| <= 2**32.
        squares = np.square(np.abs(projections).sum(axis=0)).reshape(len(means), rank).sum(axis=1)
        score_scale = (precisions.sum(axis=1) + squares).max() * 2.0**64 / (_SCORE_LIMIT / 2)
        # Keeps each square root below 1/4.
        score_scale = max(score_scale, 17 * precisions.max(initial=0))
    else:
        score_scale = max(precisions.max(initial=0), np.square(projections).max(initial=0)) / 65535
    score_scale = max(score_scale, np.ptp(gate.bias) / (_SCORE_LIMIT / 4)) or 1.0
    weights = np.sqrt(precisions / score_scale) * 2**33 if is_wide else precisions / score_scale

    projections = projections / np.sqrt(score_scale)
    largest = np.abs(projections).max(axis=0, initial=0) * (1 + 1 / INT16_MAX) ** 2
    shift = np.minimum(source.bits - 1 - compute_bit_length(largest), _MAX_SHIFT[source.bits])
    integer_weights = np.rint(projections * np.exp2(shift))
    centers = np.repeat(spacing * means, rank, axis=0).T
    bias = np.rint(0.5 - (integer_weights * centers).sum(axis=0) / np.exp2(shift)).astype(np.int64)
    logit_shift = int(np.clip(np.floor(np.log2(_LOGIT_SCALE / score_scale)), 0, 60))
    result = IntQuadratic(
        means.astype(np.int64),
        np.rint(weights).astype(np.int64),
        IntDense(integer_weights.astype(np.int64), bias << shift, shift, 64, source),
        np.rint((gate.bias - gate.bias.max()) / score_scale).astype(np.int64),
        logit_shift,
    )
    return result, float(score_scale * 2**logit_shift)
