"""The integer form of row scaling, in block floating point."""

from typing import ClassVar

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.fixed.parameters import compute_bit_length
from sparsedeploy.fixed.preprocessing.base import IntStep, scatter_limits
from sparsedeploy.fixed.preprocessing.floats import (
    MANTISSA_BIAS,
    UnpackedFloat,
    high_product,
    pack_float,
    unpack_float,
)
from sparsedeploy.network.preprocessing.base import Limits
from sparsedeploy.network.preprocessing.rows import RowScaling


class IntRowScaling(IntStep[RowScaling]):
    """One pass sums the members, each aligned to 30 bits below the running maximum exponent.

    When that exponent increases, the sums are shifted to match. So no term exceeds 2**31, and n
    terms fit 64 bits; a term is shifted right by `square_shift` before it is squared, so that n
    squares do too. SNV sums differences from the first member, which avoids cancellation.
    """

    step_class = RowScaling
    template = "row_scaling"
    # An output is (value - center) * gain, with `power` added to its exponent.
    state_fields = ("int32_t center", "uint32_t gain", "int max_exponent", "int power")
    # 1/sqrt(a) is within 9% of 2.13 - 1.22 a on [1/4, 1), in Q30. Four Newton steps give 28 bits.
    initial_estimate: ClassVar = (round(2.13 * 2**30), round(1.22 * 2**30))
    newton_iterations: ClassVar = 4

    def __init__(self, step: RowScaling) -> None:
        super().__init__(step)
        self.member_count, is_snv = step.shared_input_count, step.method == "snv"
        count = max(self.member_count, 1)  # A step that scales no column has no members.
        self.square_shift = ((count - 1).bit_length() + 1) // 2
        # The sum, shifted right by twice `square_shift`, times this in Q29 is the mean.
        self.mean_multiplier = 2 ** (29 + 2 * self.square_shift) // count
        # The count for a total, or sqrt(count - 1) for SNV, is `factor * 2**(length - 32)`.
        fraction, length = np.frexp(np.sqrt(count - 1) if is_snv else count)
        self.factor = int(fraction * 2**32)
        # The constant part of a scaled value's exponent, which undoes the intermediate shifts.
        self.power = MANTISSA_BIAS + 2 + int(length) - self.square_shift * is_snv

    def __call__(self, bits: Array) -> Array:
        result, scaled = bits[:, self.step.kept], self.step.scaled[self.step.kept]
        if scaled.any():
            scale = self._apply_snv if self.step.method == "snv" else self._divide_by_mean
            members = unpack_float(bits[:, self.step.members])
            result[:, scaled] = pack_float(scale(members, unpack_float(result[:, scaled])))
        return result

    def _divide_by_mean(self, members: UnpackedFloat, operand: UnpackedFloat) -> UnpackedFloat:
        max_exponents = np.maximum.accumulate(members.exponent, axis=1)
        total = _sum_aligned(_align_mantissas(members, max_exponents), max_exponents, 1)
        root, half_exponent = self._compute_inverse_root(total)
        gain = high_product(high_product(root, root), self.factor)
        magnitude = high_product(operand.mantissa * (operand.exponent > 0), gain)
        power = self.power - 2 * half_exponent - max_exponents[:, -1:]
        return UnpackedFloat(operand.negative, operand.exponent + power, magnitude)

    def _apply_snv(self, members: UnpackedFloat, operand: UnpackedFloat) -> UnpackedFloat:
        max_exponents = np.maximum.accumulate(members.exponent, axis=1)
        values = _align_mantissas(members, max_exponents)
        first = values[:, :1] >> np.minimum(max_exponents - max_exponents[:, :1], 31)
        total = _sum_aligned(values - first, max_exponents, 1) >> 2 * self.square_shift
        squares = _sum_aligned(np.square(values - first >> self.square_shift), max_exponents, 2)
        mean = total * self.mean_multiplier >> 29
        root, half_exponent = self._compute_inverse_root(squares - total * mean)

        # A scaled column need not be a member, so its exponent may exceed theirs.
        max_exponent = np.maximum(max_exponents[:, -1:], operand.exponent)
        increase = max_exponent - max_exponents[:, -1:]
        center = first[:, -1:] + mean >> np.minimum(increase, 31)
        deviation = _align_mantissas(operand, max_exponent) - center
        magnitude = high_product(np.abs(deviation), high_product(root, self.factor))
        return UnpackedFloat(deviation < 0, self.power - half_exponent + increase, magnitude)

    def _compute_inverse_root(self, sums: Array) -> tuple[Array, Array]:
        """Return `1 / sqrt(sum)` as `root * 2**-(30 + half_exponent)`; 0 unless sum > 0."""
        positive = np.maximum(sums, 1)
        high = positive >> 32
        length = np.where(high, 32 + compute_bit_length(high), compute_bit_length(positive))
        half_exponent = (length + 1) // 2
        shift = 2 * half_exponent - 32
        a = np.where(shift > 0, positive >> shift, positive << -shift)
        root = self.initial_estimate[0] - high_product(a, self.initial_estimate[1])
        for _ in range(self.newton_iterations):
            correction = (3 << 28) - high_product(high_product(a, root), root)
            root = high_product(root, correction << 2) << 1
        return root * (sums > 0), half_exponent

    def propagate_error(self, input_error: Array) -> Array:
        """There is no bound over the members' ranges, within which the divisor may be near zero."""
        return np.where(self.step.scaled, np.inf, input_error)[self.step.kept]

    def get_input_limits(self, low: Array, high: Array) -> Limits:
        unchanged = ~self.step.scaled[self.step.kept]
        indices = np.flatnonzero(self.step.kept)[unchanged]
        return scatter_limits(self.step.n_inputs, indices, low[unchanged], high[unchanged])


def _align_mantissas(parts: UnpackedFloat, max_exponent: Array) -> Array:
    """Return signed values in units of `2**(max_exponent + 2 - MANTISSA_BIAS)`."""
    shift = np.minimum(max_exponent - parts.exponent + 2, 32)
    magnitude = parts.mantissa * (parts.exponent > 0) >> shift
    return np.where(parts.negative, -magnitude, magnitude)


def _sum_aligned(terms: Array, max_exponents: Array, power: int) -> Array:
    """Return each row's sum, shifted right by `power` bits per increment of its exponent."""
    total, previous = np.zeros_like(terms[:, :1]), max_exponents[:, :1]
    for max_exponent in np.flatnonzero(np.bincount(max_exponents.ravel())):
        current = max_exponents[:, -1:].clip(max=np.maximum(previous, max_exponent))
        total >>= np.minimum(power * (current - previous), 63)
        total += terms.sum(axis=1, keepdims=True, where=max_exponents == max_exponent)
        previous = current
    return total
