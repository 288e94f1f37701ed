"""Unpacking and packing the bit patterns of float32 with integer operations.

An unpacked number is `mantissa * 2**(exponent - MANTISSA_BIAS)`, with a 32-bit mantissa.
"""

from typing import NamedTuple

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.fixed.parameters import compute_bit_length
from sparsedeploy.network.preprocessing.features import as_float32

MANTISSA_BIAS = 158  # The float32 bias of 127, plus 31 fraction bits.
SIGN = 2**31
INFINITY = 0x7F800000

MAX_DECIMALS = 9
# 10**-d as mantissa * 2**(-31 - shift), with the mantissa in [2**31, 2**32).
DECIMAL_SHIFTS = [(10**d - 1).bit_length() for d in range(MAX_DECIMALS + 1)]
DECIMAL_MANTISSAS = [2 ** (31 + shift) // 10**d for d, shift in enumerate(DECIMAL_SHIFTS)]


class UnpackedFloat(NamedTuple):
    negative: Array
    exponent: Array
    mantissa: Array


def to_bits(values: Array) -> Array:
    return as_float32(np.asarray(values)).view(np.uint32).astype(np.int64)


def from_bits(bits: Array) -> Array:
    return bits.astype(np.uint32).view(np.float32)


def high_product(a: Array | int, b: Array | int) -> Array:
    """Return the upper half of the product of two unsigned 32-bit numbers."""
    return (np.asarray(a, np.uint64) * np.asarray(b, np.uint64) >> np.uint64(32)).astype(np.int64)


def unpack_float(bits: Array) -> UnpackedFloat:
    """The leading 1 is set even for zero, which is identified by its exponent of 0."""
    return UnpackedFloat(bits >= SIGN, bits >> 23 & 255, (bits << 8 & 0xFFFFFFFF) | SIGN)


def pack_float(parts: UnpackedFloat) -> Array:
    """Round to the nearest float32. Underflow gives 0, and from 2**127 the result saturates."""
    zeros = 32 - compute_bit_length(parts.mantissa)
    exponent = parts.exponent - zeros
    bits = (exponent - 1 << 23) + ((parts.mantissa << zeros >> 7) + 1 >> 1)
    bits = np.where(exponent < 254, bits, INFINITY - 1) + SIGN * parts.negative
    return np.where((parts.mantissa > 0) & (exponent > 0), bits, 0)


def pack_integers(values: Array, fraction_bits: int = 0) -> Array:
    exponent = np.array(MANTISSA_BIAS - fraction_bits)
    return pack_float(UnpackedFloat(values < 0, exponent, np.abs(values)))


def unpack_readings(readings: Array, decimals: int) -> UnpackedFloat:
    """`reading / 10**decimals`, with a mantissa of at least 31 bits unless it is zero."""
    magnitude = np.abs(readings.astype(np.int64))
    zeros = 32 - compute_bit_length(magnitude)
    mantissa = high_product(magnitude << zeros, DECIMAL_MANTISSAS[decimals])
    exponent = MANTISSA_BIAS + 1 - DECIMAL_SHIFTS[decimals] - zeros
    return UnpackedFloat(readings < 0, np.where(magnitude > 0, exponent, 0), mantissa)
