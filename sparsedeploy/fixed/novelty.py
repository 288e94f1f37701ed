"""The novelty detector in integers, as `NAME_is_unknown` computes it."""

from dataclasses import dataclass

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.fixed.parameters import (
    INT16_MAX,
    INT32_MAX,
    QuantizationParameters,
    compute_bit_length,
)
from sparsedeploy.network.model import Network
from sparsedeploy.network.novelty import NormBound, NoveltyDetector, compute_margins

# Residuals are scaled so that every reference's limit is RADIUS**2. The rounding error of a
# residual is then 0.2% of RADIUS, and a bias of 128 * RADIUS fits 16 bits.
RADIUS = 256
# Inputs and the sum of a residual's |weights| are each within 2**15, so a sum is within 2**30.
MAX_BIAS = 2**29
MARGIN_BITS = 9  # Resolution of the margin. The penalty's multiplier gets the remaining bits.


@dataclass(frozen=True, eq=False)
class IntNormBound:
    """`axis = ((x[axes] >> input_shift) * gains >> 15) + bias`, and `low <= sum(axis**2) <= high`.

    Gains are within 2**14 and biases within 2**13, so three squares fit 31 bits.
    """

    axes: Array
    gains: Array
    bias: Array
    low: int
    high: int

    @classmethod
    def from_float(cls, bound: NormBound, scale: Array, offset: Array) -> IntNormBound:
        slopes = bound.weights * scale[bound.axes]
        intercepts = bound.weights * offset[bound.axes] + bound.bias
        axis_scale = max(2 * np.abs(slopes).max(), np.abs(intercepts).max() / (2**13 - 1))
        gains, bias = np.rint([2**15 * slopes / axis_scale, intercepts / axis_scale + 0.5])
        low, high = (
            int(min(norm / axis_scale, INT32_MAX**0.5 - 1) ** 2) for norm in (bound.low, bound.high)
        )
        return cls(bound.axes, gains.astype(np.int64), bias.astype(np.int64), low, high)

    def is_violated(self, shifted: Array) -> Array:
        squares = np.square((shifted[:, self.axes] * self.gains >> 15) + self.bias).sum(axis=1)
        return (squares < self.low) | (squares > self.high)


@dataclass(frozen=True, eq=False)
class IntNoveltyDetector:
    """`residual = (sum(weights * (x[terms] >> input_shift)) >> shifts) + bias`, in 32 bits.

    A row is unknown if it is out of bounds, or if RADIUS**2 is exceeded by
    `sum(residual**2) + margin_penalty * max(margin - compute_margins(scores >> margin_shift), 0)`.
    `input_scale` is the real value of one count of a shifted input.
    """

    source: NoveltyDetector
    input_scale: Array
    input_bits: int
    input_shift: int
    weights: Array
    shifts: Array
    bias: Array
    low: Array
    high: Array
    norm_bounds: tuple[IntNormBound, ...]
    margin_shift: int
    margin: int
    margin_penalty: int

    radius = RADIUS

    def is_unknown(
        self, x: Array, scores: Array, predicted: Array, state: Array | None = None
    ) -> Array:
        """Each row's flag, from the input, the scores and the result of `NAME_predict`.

        An adapter's `state` offsets the biases, and widens each bound by the largest shift.
        """
        bias, shifts = self.bias, np.zeros((1, x.shape[1]), np.int64)
        if state is not None:
            bias = bias + state["residual_offsets"][:, : bias.shape[1]]
            shifts = state["shifts"].astype(np.int64) << self.input_shift
        x = x.astype(np.int64, copy=False)
        shifted = x >> self.input_shift
        references = self.source.select_references(scores, predicted)
        sums = (shifted[:, self.source.terms] * self.weights[references]).sum(axis=2)
        residuals = np.minimum(np.abs((sums >> self.shifts) + bias[references]), RADIUS + 1)
        distances = np.square(residuals).sum(axis=1)
        if self.margin_penalty:
            margins = compute_margins(scores >> self.margin_shift)
            distances += self.margin_penalty * np.maximum(self.margin - margins, 0)
        unknown = distances > RADIUS**2
        for index, operator, bound in self.comparisons:
            sign = -1 if operator == "<" else 1
            unknown |= sign * (x[:, index] - bound) > (sign * shifts[:, index]).max(initial=0)
        for norm_bound in self.norm_bounds:
            unknown |= norm_bound.is_violated(shifted)
        return unknown

    def is_borderline(self, scaled: Array, scores: Array, predicted: Array | None) -> Array:
        """Whether quantization could change each row's flag. The arguments are in float64."""
        error, relative_error = 4 * self.input_scale, (1 + len(self.shifts) ** 0.5) / RADIUS
        return self.source.is_borderline(scaled, scores, predicted, error, relative_error)

    @property
    def comparisons(self) -> list[tuple[int, str, int]]:
        """(input index, operator, bound) for each bound within the range of the input type."""
        return [
            (index, operator, bound)
            for operator, bounds in (("<", self.low), (">", self.high))
            for index, bound in zip(
                self.source.bounded_features.tolist(), bounds.tolist(), strict=True
            )
            if abs(bound) < 2 ** (self.input_bits - 1) - 1
        ]

    @property
    def weight_table(self) -> Array:
        """For each reference and residual, its weights and then its bias."""
        return np.dstack([self.weights, self.bias])

    @property
    def weight_bits(self) -> int:
        return 16 if np.abs(self.bias).max() <= INT16_MAX else 32

    @property
    def index_table(self) -> Array:
        """For each residual, the indices of its inputs and then its shift."""
        return np.column_stack([self.source.terms, self.shifts])

    @property
    def index_bits(self) -> int:
        return next(bits for bits in (8, 16, 32) if self.index_table.max() < 2**bits)


def quantize_novelty_detector(
    network: Network, inputs: QuantizationParameters, scores: QuantizationParameters
) -> IntNoveltyDetector | None:
    """Quantize the detector, if any, for the first layer's `inputs` and the last's `scores`."""
    detector = network.novelty_detector
    if detector is None:
        return None
    terms, bounded = detector.terms, detector.bounded_features
    input_shift = max(int(compute_bit_length(inputs.bound[detector.features].max() - 1)) - 15, 0)
    scale = inputs.scale * 2**input_shift
    offset = inputs.offset + (scale - inputs.scale) / 2  # A right shift rounds down.

    gains = RADIUS / np.sqrt(detector.limits)[:, None]
    real_weights = detector.weights * gains[..., None] * scale[terms]
    max_weight_sum = INT16_MAX - terms.shape[1]  # Each weight may round up.
    headroom = max_weight_sum / np.abs(real_weights).sum(axis=2).max(axis=0).clip(2.0**-30)
    shifts = np.floor(np.log2(headroom)).clip(0, 30).astype(np.int64)
    attenuation = np.minimum(headroom, 1)  # Below 1 only if one input count exceeds the limit.
    gains, real_weights = gains * attenuation, real_weights * attenuation[:, None]
    weights = np.rint(real_weights * 2.0 ** shifts[:, None]).astype(np.int64)

    # The bias cancels the weights' rounding error at the training mean.
    mean = network.features.standardize(network.features.mean[None])[0]
    mean_residuals = gains * ((detector.weights * mean[terms]).sum(axis=2) + detector.bias)
    sums = (weights * ((mean - offset) / scale)[terms]).sum(axis=2) / 2.0**shifts
    bias = np.rint(mean_residuals - sums + 0.5 * (shifts > 0))
    bias = bias.clip(-MAX_BIAS, MAX_BIAS).astype(np.int64)

    bounds = np.array([detector.low, detector.high]) - inputs.offset[bounded]
    bounds /= inputs.scale[bounded]
    low, high = np.clip([np.ceil(bounds[0]), np.floor(bounds[1])], -(2**31), 2**31).astype(np.int64)
    norm_bounds = tuple(
        IntNormBound.from_float(bound, scale, offset) for bound in detector.norm_bounds
    )

    # A shift of at least 1 keeps the difference of two scores within 32 bits.
    real_margin = detector.margin / scores.scale[0]
    margin_shift = int(np.clip(compute_bit_length(real_margin) - MARGIN_BITS, 1, 31))
    margin = int(np.clip(round(real_margin / 2**margin_shift), 1, 2**MARGIN_BITS))
    penalty = margin_shift, margin, round(detector.margin_penalty * RADIUS**2 / margin)
    distance = inputs.bits, input_shift, weights, shifts, bias
    return IntNoveltyDetector(detector, scale, *distance, low, high, norm_bounds, *penalty)
