"""The affine map from a vector of integers to real values."""

from dataclasses import dataclass

import numpy as np

from sparsedeploy.arrays import Array

INT16_MAX = 2**15 - 1
INT32_MAX = 2**31 - 1


@dataclass(frozen=True, eq=False)
class QuantizationParameters:
    """The integer i represents `offset + scale * i`, and `|i| <= bound` for every model input."""

    scale: Array
    offset: Array
    bound: Array

    def dequantize(self, integers: Array) -> Array:
        return self.offset + self.scale * integers

    @property
    def bits(self) -> int:
        """The width of the C type. Only an encoded input can equal the type's minimum."""
        return 16 if self.bound.max(initial=0) <= 2**15 else 32


def compute_bit_length(values: Array) -> Array:
    return np.frexp(np.asarray(values, dtype=np.float64))[1].astype(np.int64)


def select_unsigned_width(maximum: int) -> int:
    """Return the bits of the narrowest unsigned C type that holds `maximum`."""
    return next(bits for bits in (8, 16, 32) if maximum < 2**bits)
