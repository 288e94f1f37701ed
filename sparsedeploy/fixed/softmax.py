"""Probabilities from integer logits, with no division and no product wider than 32 bits."""

from dataclasses import dataclass

import numpy as np

from sparsedeploy.arrays import Array

PROBABILITY_ONE = 2**15
_NEWTON_STEPS = 2  # Each step squares the error, and (1/17)**4 < 2**-16.
_BOUNDARY_MARGIN = 4  # In logits (odds of 55 to 1); a larger margin is far from the boundary.
_MAX_POWER = 15.5  # A weight below 2**-15 is 0, and a power below 16 fits 32 bits in Q28.


@dataclass(frozen=True)
class Softmax:
    """`(margin >> shift) * multiplier` is a difference of logits divided by ln(2), in Q28.

    The weight is 0 for a margin above the maximum.
    """

    multiplier: int
    shift: int
    max_margin: int

    # 2**16 * 2**-f = 2**16 - f*(a - f*(b - f*(c - f*d))) on [0, 1), to 4e-5 with its truncations.
    exp2_coefficients = (45418, 15689, 3487, 448)
    # The line 48/17 - 32/17 * d is within 1/17 of 1/d on [1/2, 1]. Both terms are in Q15.
    reciprocal_line = (92521, 61681)

    def compute_weights(self, margins: Array) -> Array:
        """`exp(-margin)` in Q15."""
        powers = (np.minimum(margins, self.max_margin) >> self.shift) * self.multiplier >> 12
        decrement = np.zeros_like(powers)  # 1 - 2**-f for the fraction f of a power, in Q16.
        for coefficient in reversed(self.exp2_coefficients):
            decrement = (coefficient - decrement) * (powers & 0xFFFF) >> 16
        weights = 2**16 - decrement >> (powers >> 16) + 1
        return np.where(margins > self.max_margin, 0, weights)

    def __call__(self, logits: Array) -> Array:
        """Return Q15 probabilities that sum to 1; the argmax absorbs the rounding error."""
        weights = self.compute_weights(logits.max(axis=1, keepdims=True) - logits)
        total = weights.sum(axis=1, keepdims=True)
        # Reduces the total to at most 2**16.
        normalization_shift = np.frexp(total)[1] - 16 if logits.shape[1] > 2 else 0
        total >>= normalization_shift
        inverse = self.reciprocal_line[0] - (self.reciprocal_line[1] * total >> 16)
        for _ in range(_NEWTON_STEPS):
            inverse = inverse * (2**32 - total * inverse >> 16) >> 15
        probabilities = weights * inverse >> 16 + normalization_shift
        remainders = PROBABILITY_ONE - probabilities.sum(axis=1)
        probabilities[np.arange(len(probabilities)), logits.argmax(axis=1)] += remainders
        return probabilities


def build_softmax(scale: float) -> Softmax:
    """Build the softmax for logits that represent `scale * logit`."""
    power = scale / np.log(2)
    max_margin = int(min(_MAX_POWER / power, 2**32 - 2))
    shift = max(max_margin.bit_length() - 17, 0)  # Leaves 15 bits for the multiplier.
    return Softmax(round(min(power, _MAX_POWER) * 2 ** (28 + shift)), shift, max_margin)


def estimate_boundary_errors(actual: Array, logits: Array, discount: bool) -> Array:
    """Return each row's error in probability, as if it lay on a decision boundary.

    It is a quarter of the largest error in a logit difference. `discount` favors large margins.
    """
    errors = actual - logits
    if discount:
        errors -= np.take_along_axis(errors, logits.argmax(axis=1)[:, None], axis=1)
        errors /= np.maximum((logits.max(axis=1, keepdims=True) - logits) / _BOUNDARY_MARGIN, 1)
    return np.ptp(errors, axis=1) / 4
