"""Quantization of a dense layer: each unit's scale, then the weights, then the shifts."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.fixed.dense import (
    MAX_WEIGHT_SUM,
    SUM_LIMITS,
    FormatOverflowError,
    IntDense,
    LayerFormat,
    compute_sum_bound,
)
from sparsedeploy.fixed.lookup import TANH_COEFFICIENTS, build_lookup_table, get_min_input_scale
from sparsedeploy.fixed.parameters import QuantizationParameters, compute_bit_length
from sparsedeploy.fixed.rounding import find_grid_scale
from sparsedeploy.network.layers import Dense

Rounder = Callable[[Array, Array], Array]

# The fraction of an integer type that a bound may use. The remainder is reserved for the rounding
# offset of the shift, and for the coarser bias of a 64-bit sum.
_RANGE_FRACTION = 0.999
_ROUNDING_HEADROOM = 1.01  # Error feedback can increase the largest weight by more than 1/2.
_SCALE_GROWTH = 1.02  # An extra factor on the scales when the rounded weights overflow.


@dataclass(frozen=True)
class RequantizationConfig:
    """A hidden layer's outputs: at most `bits` wide, or from a lookup table with `knot_spacing`.

    `rounder(weights, scales)` replaces rounding each weight to the nearest integer.
    """

    bits: int
    knot_spacing: float
    rounder: Rounder | None = None


class _Accumulators:
    """A layer's real-valued sums, as a function of integer inputs with |input| <= `bound`.

    The sums are `mean_sum` at `mean_input`. Only units in the mask `has_bias` get a bias, and units
    with the same number in `groups` share a scale.
    """

    def __init__(
        self,
        layer: Dense,
        source: QuantizationParameters,
        mean: Array,
        layer_format: LayerFormat,
        has_bias: Array,
        groups: Array,
    ) -> None:
        self.weights, self.bound = layer.weights * source.scale[:, None], source.bound
        self.mean_input = (mean - source.offset) / source.scale
        self.mean_sum = mean @ layer.weights + layer.bias
        self.max_weight = 2 ** (min(layer_format.weight_bits, source.bits) - 1) - 1
        self.max_sum = _RANGE_FRACTION * SUM_LIMITS[layer_format.sum_bits]
        self.has_bias, self.groups = has_bias, groups

    def compute_bias(self, scales: Array, weights: Array) -> Array:
        """Return the bias that cancels the integer weights' rounding error at the mean input."""
        return np.rint(self.mean_sum / scales - self.mean_input @ weights) * self.has_bias

    def get_group_maximum(self, values: Array) -> Array:
        """Return, for each unit, the maximum of `values` over its group."""
        maxima = np.zeros(self.groups.max(initial=0) + 1, dtype=values.dtype)
        np.maximum.at(maxima, self.groups, values)
        return maxima[self.groups]

    def find_min_scales(self, min_scales: Array) -> Array:
        """Return the smallest scales at which the weights and the sums fit their types."""
        magnitudes = np.abs(self.weights)
        bias = (self.mean_sum - self.mean_input @ self.weights) * self.has_bias
        lower_bounds = (
            magnitudes.max(axis=0, initial=0) / self.max_weight,
            magnitudes.sum(axis=0) / (_RANGE_FRACTION * MAX_WEIGHT_SUM),
            compute_sum_bound(self.weights, bias, self.bound) / self.max_sum,
            min_scales,
        )
        scales = self.get_group_maximum(np.maximum.reduce(lower_bounds))
        return np.where(scales > 0, scales, 1)

    def find_exact_weights(self, min_scales: Array) -> tuple[Array, Array]:
        """Return scales of which the weights are integer multiples, and those integers."""
        scales = min_scales.copy()
        for group in np.unique(self.groups[self.weights.any(axis=0)]):
            units = self.groups == group
            scale, minimum = find_grid_scale(self.weights[:, units]), min_scales[units][0]
            if scale is None or (scale < minimum and not np.isclose(scale / minimum, 1)):
                raise FormatOverflowError
            scales[units] = scale
        return scales, np.rint(self.weights / scales)

    def round_weights(self, scales: Array, rounder: Rounder | None) -> tuple[Array, Array]:
        """Return the scales and the integer weights. Scales increase until the rounded sums fit."""
        scales = scales * (_ROUNDING_HEADROOM if rounder else 1)
        while True:
            scaled = self.weights / scales
            weights = rounder(scaled, scales) if rounder else np.rint(scaled)
            weights = weights.clip(-self.max_weight, self.max_weight)
            bound = compute_sum_bound(weights, self.compute_bias(scales, weights), self.bound)
            excess = self.get_group_maximum(bound / self.max_sum)
            if (excess <= 1).all():
                return scales, weights
            scales = scales * np.where(excess > 1, _SCALE_GROWTH * excess, 1)

    def find_shifts(self, weights: Array, bias: Array, bits: Array) -> Array:
        """Return the minimum shifts at which each unit's sum fits `bits` after rounding."""
        bound = compute_sum_bound(weights, bias, self.bound) / np.sqrt(_RANGE_FRACTION)
        return self.get_group_maximum(np.maximum(compute_bit_length(bound) - (bits - 1), 0))


def quantize_dense(
    layer: Dense,
    source: QuantizationParameters,
    mean: Array,
    layer_format: LayerFormat,
    hidden: RequantizationConfig | None = None,
    groups: Array | None = None,
    min_scale: float = 0.0,
) -> tuple[IntDense, QuantizationParameters]:
    """Return the integer layer, and the quantization of its outputs at `min_scale` or coarser.

    `mean` is the mean input. Units with the same number in `groups` share a scale; by default,
    those with a lookup table do.
    """
    units, sum_bits = np.arange(layer.n_outputs), layer_format.sum_bits
    is_activated = (units < layer.n_activated) & (layer.activation != "identity")
    uses_lookup = is_activated & (layer.activation in TANH_COEFFICIENTS)
    # The bias of a linear hidden unit moves to the next layer, so a skip connection is a copy.
    has_bias = is_activated | (hidden is None)
    groups = np.where(uses_lookup, 0, units) if groups is None else groups
    sums = _Accumulators(layer, source, mean, layer_format, has_bias, groups)
    # A lookup table cannot resolve scales below `min_scales`. A 32-bit sum then needs no shift.
    min_scales = uses_lookup * (get_min_input_scale(hidden.knot_spacing) if hidden else 0.0)
    scales = sums.find_min_scales(min_scales * (sum_bits == 32))
    if layer_format.exact:
        scales, weights = sums.find_exact_weights(scales)
    else:
        scales, weights = sums.round_weights(scales, hidden.rounder if hidden else None)

    bias = sums.compute_bias(scales, weights)
    offset = np.where(has_bias, 0, sums.mean_sum - sums.mean_input @ weights * scales)
    shift = sums.find_shifts(
        weights, bias, np.where(uses_lookup, 32, hidden.bits if hidden else 32)
    )
    min_shift = compute_bit_length(np.floor(np.maximum(min_scales / 2, min_scale) / scales))
    shift = np.maximum(shift, min_shift)
    if shift.max(initial=0) >= sum_bits - 1:
        raise FormatOverflowError
    if not layer_format.exact and not uses_lookup.any() and np.ptp(shift) <= 1:
        shift[:] = shift.max()  # A common shift needs no table.
    weights, bias = weights.astype(np.int64), _add_rounding_offset(bias, shift, sum_bits)
    fixed = IntDense(weights, bias, shift, sum_bits, source, layer.activation, layer.n_linear)
    outputs = QuantizationParameters(scales * np.exp2(shift), offset, fixed.shifted_bound)
    if hidden and uses_lookup.any():
        return _add_lookup_table(fixed, outputs, uses_lookup, hidden.knot_spacing)
    return fixed, outputs


def _add_rounding_offset(bias: Array, shift: Array, sum_bits: int) -> Array:
    """Add 2**(shift - 1), so that the shift rounds. A 64-bit bias is a multiple of `2**shift`."""
    if sum_bits == 32:
        return (bias + np.exp2(shift) // 2).astype(np.int64)
    return np.rint(bias / np.exp2(shift) + (shift > 0) / 2).astype(np.int64) << shift


def _add_lookup_table(
    fixed: IntDense, source: QuantizationParameters, uses_lookup: Array, spacing: float
) -> tuple[IntDense, QuantizationParameters]:
    middle, half = TANH_COEFFICIENTS[fixed.activation]
    lookup = build_lookup_table(half * source.scale[0], spacing)
    scale = half / lookup.full_scale
    return replace(fixed, lookup=lookup), QuantizationParameters(
        np.where(uses_lookup, scale, source.scale),
        # The offset of scale / 2 compensates for the truncation in the interpolation.
        np.where(uses_lookup, middle + scale / 2, source.offset),
        np.where(uses_lookup, lookup.bound, source.bound),
    )
