"""The integer forms of the steps that transform each column independently."""

from typing import ClassVar

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.fixed.preprocessing.base import IntStep, scatter_limits
from sparsedeploy.fixed.preprocessing.floats import SIGN, pack_integers, to_bits
from sparsedeploy.network.preprocessing.base import Limits
from sparsedeploy.network.preprocessing.columns import Clip, Indicators, Logarithm

_MIN_NORMAL = 2.0**-126
_FRACTION_BITS = 24  # With this many, the logarithm of any float32 fits in int32.
_MIDPOINTS = 1 + (np.arange(16) + 0.5) / 16  # Of the 16 equal intervals of [1, 2).


class IntClip(IntStep[Clip]):
    """Compares floats by integer keys that have the same order."""

    step_class = Clip
    template = "clip"

    def __init__(self, step: Clip) -> None:
        super().__init__(step)
        self.lower_keys, self.upper_keys = _to_order_key(to_bits(np.array(step.output_bounds)))

    def __call__(self, bits: Array) -> Array:
        keys = np.clip(_to_order_key(bits), self.lower_keys, self.upper_keys)
        return np.where(keys >= SIGN, keys - SIGN, 2 * SIGN - 1 - keys)

    def propagate_error(self, input_error: Array) -> Array:
        """Clipping is a contraction, and commutes with rounding to float32."""
        return input_error


def _to_order_key(bits: Array) -> Array:
    """Invert all bits of a negative float, and the sign bit of any other."""
    return np.where(bits >= SIGN, 2 * SIGN - 1 - bits, bits + SIGN)


class IntLogarithm(IntStep[Logarithm]):
    """With `x = m * 2**e`, and `r` from a table so that `t = m * r - 1` is within 0.035 of zero,

    `ln x = e * ln 2 - ln r + ln(1 + t)`, where four terms of a series give the last.
    """

    step_class = Logarithm
    template = "logarithm"
    reciprocals: ClassVar = np.rint(256 / _MIDPOINTS).astype(np.int64)
    logarithms: ClassVar = np.rint(np.log(256 / reciprocals) * 2**_FRACTION_BITS).astype(np.int64)
    ln2: ClassVar = round(np.log(2) * 2**_FRACTION_BITS)
    # The maximum absolute error. It includes rounding x to float32, but not rounding the result.
    accuracy: ClassVar = 6e-7

    @property
    def floors(self) -> Array:
        """The bit patterns, which order like positive floats; 0 for a pass-through column."""
        floor = self.step.floor
        return to_bits(np.where(floor > 0, floor.clip(_MIN_NORMAL, np.finfo("f4").max), 0))

    def __call__(self, bits: Array) -> Array:
        floors = self.floors
        clamped = np.where((bits >= SIGN) | (bits < floors), floors, bits)
        interval = clamped >> 19 & 15
        t = ((clamped & 0x7FFFFF) | 0x800000) * self.reciprocals[interval] - 2**31  # Q31
        coarse = t >> 11  # Q20, so that products fit 32 bits
        series = 32768 - (coarse * (21845 - (coarse >> 6)) >> 20)  # 1/2 - t/3 + t**2/4 in Q16
        fine = t - ((coarse * coarse >> 15) * series >> 10)
        log = ((clamped >> 23) - 127) * self.ln2 + self.logarithms[interval] + (fine + 64 >> 7)
        return np.where(floors > 0, pack_integers(log, _FRACTION_BITS), bits)

    def propagate_error(self, input_error: Array) -> Array:
        error = np.where(input_error > 0, np.inf, self.accuracy)
        return np.where(self.step.floor > 0, error, input_error)

    def get_input_limits(self, low: Array, high: Array) -> Limits:
        with np.errstate(over="ignore"):
            lower, upper = np.where(self.step.floor > 0, np.exp([low, high]), [low, high])
        return np.where(np.isinf(low), low, lower), upper


class IntIndicators(IntStep[Indicators]):
    """A level's code is a small integer, so equal codes have equal bit patterns."""

    step_class = Indicators
    template = "indicators"

    @property
    def codes(self) -> Array:
        """The bit pattern of each code, up to the largest that an output matches."""
        return to_bits(np.arange(self.step.level.max(initial=0) + 1))

    def __call__(self, bits: Array) -> Array:
        inputs = bits[:, self.step.source]
        matches = np.where(inputs == SIGN, 0, inputs) == self.codes[self.step.level]
        return np.where(self.step.level < 0, inputs, to_bits(matches))

    def propagate_error(self, input_error: Array) -> Array:
        error = input_error[self.step.source]
        return np.where((self.step.level >= 0) & (error > 0), np.inf, error)

    def get_input_limits(self, low: Array, high: Array) -> Limits:
        unchanged = self.step.level < 0
        indices = self.step.source[unchanged]
        return scatter_limits(self.step.n_inputs, indices, low[unchanged], high[unchanged])
