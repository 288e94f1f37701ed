"""From integer window features to the first layer's inputs.

`IntStream` rescales them directly. If further preprocessing steps follow, an `Encoder` is used.
"""

from dataclasses import dataclass

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.fixed.parameters import INT16_MAX, QuantizationParameters
from sparsedeploy.network.preprocessing.base import Status
from sparsedeploy.network.preprocessing.ranges import Ranges
from sparsedeploy.network.preprocessing.windows import Windows

GAIN_BITS = 14
MAX_POST_SHIFT = 16  # an int16 before this shift still fits int32


@dataclass(frozen=True, eq=False)
class IntStream:
    """`x = ((clip(feature, low, high) - origin) >> pre_shift) * gain >> post_shift`.

    A feature outside [low, high] saturates, and the stream then returns NAME_UNKNOWN.
    """

    windows: Windows
    low: Array
    high: Array
    origin: Array
    pre_shift: Array
    gain: Array
    post_shift: Array

    @property
    def can_saturate(self) -> Array:
        """The mask of features that some int16 samples take outside [low, high]."""
        lower_bounds, upper_bounds = self.windows.output_bounds
        return (lower_bounds < self.low) | (upper_bounds > self.high)

    @property
    def raw(self) -> QuantizationParameters:
        """The quantization of x, in the features' units. Both shifts round down."""
        scale = np.exp2(self.pre_shift + self.post_shift) / self.gain
        bias = (np.exp2(self.pre_shift) - 1) / 2 + scale * (1 - np.exp2(-self.post_shift)) / 2
        bound = np.abs(self.rescale(np.array(self.limits))[0]).max(axis=0)
        return QuantizationParameters(scale, self.origin + bias, np.maximum(bound, 1))

    @property
    def limits(self) -> tuple[Array, Array]:
        return self.low, self.high

    def rescale(self, features: Array) -> tuple[Array, Array]:
        """Return the first layer's inputs for rows of features, and each row's status."""
        features = np.rint(features)
        clipped = features.clip(self.low, self.high).astype(np.int64)
        x = ((clipped - self.origin) >> self.pre_shift) * self.gain >> self.post_shift
        return x, -Status.OUT_OF_RANGE.flag_rows(clipped != features)

    def encode(self, X: Array) -> tuple[Array, Array]:
        """The same for windows of samples, in the data's units."""
        return self.rescale(self.windows(X))


def design_stream(
    windows: Windows, ranges: Ranges, scales: Array, keep_ratios: bool
) -> tuple[IntStream, Array]:
    """Return a stream that saturates exactly outside `ranges`, and its nominal scales.

    These are `scales`, enlarged where int16 would not cover a range: all by one factor if
    `keep_ratios`. The actual scales differ from the nominal ones by at most 2**-GAIN_BITS.
    """
    low, high = np.ceil(ranges.limits[0]), np.floor(ranges.limits[1])
    low, high = low + ~ranges.contains(low), high - ~ranges.contains(high)
    origin = np.rint((low + high) / 2)
    low, high, origin = np.clip([low, high, origin], *windows.output_bounds).astype(np.int64)
    # The margin covers the rounding of the gain and of both shifts.
    min_scales = np.maximum(high - origin, origin - low) * (1 + 2.0 ** (2 - GAIN_BITS)) / INT16_MAX
    factors = np.maximum(min_scales / scales, 1)
    scales = scales * (factors.max(initial=1) if keep_ratios else factors)

    total_shift = np.maximum(np.ceil(np.log2(scales)).astype(np.int64) + GAIN_BITS - 1, 0)
    post_shift = np.minimum(total_shift, MAX_POST_SHIFT)
    gain = np.rint(np.exp2(total_shift) / scales).astype(np.int64)
    return IntStream(windows, low, high, origin, total_shift - post_shift, gain, post_shift), scales
