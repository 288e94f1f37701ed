"""Measurements to the first layer's integers, with integer operations only."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.errors import ToleranceError
from sparsedeploy.fixed.parameters import QuantizationParameters, compute_bit_length
from sparsedeploy.fixed.preprocessing import floats
from sparsedeploy.fixed.preprocessing.steps import IntPipeline
from sparsedeploy.network.preprocessing.base import Limits, Status
from sparsedeploy.network.preprocessing.features import Features
from sparsedeploy.network.preprocessing.ranges import (
    FLOAT32_ROUNDING,
    MAGNITUDE_BITS,
    MIN_POWER,
    Ranges,
)

# How the inputs' scales relate, in standardised units. A shared scale keeps a first layer of small
# integers exact; scales that differ by powers of two keep it exact in larger integers.
ScalePolicy = Literal["shared", "octaves", "free"]

_MAX_POWER = 254 - floats.MANTISSA_BIAS  # so that an infinity or a NaN is outside every range
_MAX_GAIN = 2**16 - 1
_LEVELS = 2**16 - 4  # The 16-bit range, less a margin for a gain that is rounded up.


@dataclass(frozen=True, eq=False)
class Encoder:
    """The `pipeline` gives each feature as a float, whose mantissa is shifted to count `2**power`.

    That count is clamped to its range in `ranges`. Its distance from the midpoint, times `gain`,
    fits 32 bits, and the input is the upper `bits` of that product.
    """

    pipeline: IntPipeline
    ranges: Ranges
    gain: Array
    bits: int

    @property
    def exponent(self) -> Array:
        """The biased exponent at which a 32-bit mantissa needs no shift."""
        return self.ranges.power + floats.MANTISSA_BIAS

    @property
    def raw(self) -> QuantizationParameters:
        """The inputs in the features' units. Both shifts round down."""
        unit, midpoint = np.exp2(self.ranges.power), self.ranges.start + self.ranges.length // 2
        scale = unit * 2 ** (32 - self.bits) / self.gain
        offset = (midpoint + 0.5) * unit + scale / 2 * (self.bits < 32)
        return QuantizationParameters(scale, offset, np.full(len(scale), 2 ** (self.bits - 1)))

    @property
    def error(self) -> Array:
        """The maximum rounding error of each input, in the feature's units."""
        return (np.exp2(self.ranges.power) + self.raw.scale * (self.bits < 32)) / 2

    @property
    def limits(self) -> Limits:
        """Each measurement's valid range, which is unbounded where the row's scale is removed."""
        return self.pipeline.get_input_limits(*self.ranges.limits)

    @property
    def fill(self) -> Array:
        """The inputs that are imputed for missing values, if the pipeline has no steps."""
        return self.rescale(self.pipeline.columns.fill[None])[0][0]

    def encode(self, X: Array) -> tuple[Array, Array]:
        """`NAME_encode`: the inputs, and each row's status."""
        return self.rescale(*self.pipeline(X))

    def encode_integers(self, readings: Array, decimals: int) -> tuple[Array, Array]:
        """`NAME_encode_int`, where a measurement is `reading / 10**decimals`."""
        if decimals > floats.MAX_DECIMALS:
            x, status = self.encode(np.full(readings.shape, np.nan))
            return x, np.full_like(status, -Status.BAD_DECIMALS)
        if not self.pipeline.is_plain:
            return self.rescale(*self.pipeline.apply_to_readings(readings, decimals))
        # The reading is shifted so that its product with 10**-decimals is at least 4 * count.
        left_shift = 3 - floats.DECIMAL_SHIFTS[decimals] - self.ranges.power
        shifted = (np.abs(readings.astype(np.int64)) << left_shift.clip(0, 32)).clip(max=2**32 - 1)
        magnitude = floats.high_product(shifted, floats.DECIMAL_MANTISSAS[decimals])
        magnitude >>= (2 - left_shift).clip(2, 31)
        x, is_outside = self._quantize_counts(np.where(readings < 0, ~magnitude, magnitude))
        missing = self.pipeline.find_missing_readings(readings, decimals)
        flags = Status.GAP.flag_rows(missing) | Status.OUT_OF_RANGE.flag_rows(is_outside & ~missing)
        return np.where(missing, self.fill, x), np.negative(flags)

    def rescale(self, features: Array, flags: Array | int = 0) -> tuple[Array, Array]:
        """Return the inputs for rows of features, and each row's status, which includes `flags`."""
        values = floats.as_float32(features)
        # The C inverts the bits of a negative count's magnitude: it truncates, then subtracts 1.
        counts = (values * np.exp2(-self.ranges.power)).clip(-(2**30), 2**30).astype(np.int64)
        x, is_outside = self._quantize_counts(counts - np.signbit(values))
        return x, np.negative(flags | Status.OUT_OF_RANGE.flag_rows(is_outside))

    def _quantize_counts(self, counts: Array) -> tuple[Array, Array]:
        half = self.ranges.length // 2
        distance = counts - (self.ranges.start + half)
        is_outside = (distance < -half) | (distance >= half)
        return np.clip(distance, -half, half) * self.gain >> 32 - self.bits, is_outside


def design_encoder(
    pipeline: IntPipeline, features: Features, ranges: Ranges, bits: int, target_scales: Array
) -> Encoder:
    """Return an encoder with 16-bit inputs near `target_scales`, or full-range 32-bit inputs."""
    if (too_large := ranges.power > _MAX_POWER).any():
        name = features.names[too_large.argmax()]
        raise ToleranceError(f"input {name!r} is too large for a 32-bit float")
    if bits == 16:
        max_gain = np.minimum((2**32 - 1) // ranges.length, _MAX_GAIN)
        gain = np.rint(np.exp2(ranges.power + 16) / target_scales).clip(1, max_gain).astype(int)
        return Encoder(pipeline, ranges, gain, bits)
    ends = np.maximum(-ranges.start, ranges.start + ranges.length)
    shift = np.minimum(MAGNITUDE_BITS - compute_bit_length(ends), ranges.power - MIN_POWER)
    finer = Ranges(
        ranges.power - shift, ranges.start << shift, ranges.cells, ranges.cell_bits + shift
    )
    return Encoder(pipeline, finer, 1 << 24 - np.asarray(finer.cell_bits), bits)


def compute_input_scales(features: Features, ranges: Ranges, policy: ScalePolicy) -> Array:
    """Return the scales, in the features' units, at which 16 bits cover their ranges."""
    low, high = ranges.limits
    spacing = FLOAT32_ROUNDING * np.maximum(-low, high) / 8  # finer than this, a gain overflows
    target_scales = np.maximum((high - low) / _LEVELS, spacing) / features.scale
    max_scale = target_scales.max(initial=0)
    if policy == "shared":
        target_scales = np.full_like(target_scales, max_scale)
    elif policy == "octaves":
        target_scales = max_scale / np.exp2(np.floor(np.log2(max_scale / target_scales)))
    return target_scales * features.scale
