"""Lookup tables for tanh and sigmoid: piecewise linear to 16 bits, or quintic to 27 bits."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.fixed.parameters import INT16_MAX

# (middle, half) such that activation(a) = middle + half * tanh(half * a).
TANH_COEFFICIENTS = {"sigmoid": (0.5, 0.5), "tanh": (0.0, 1.0)}
POLYNOMIAL_SPACING = 0.0  # The knot spacing that selects a PolynomialLookupTable.

_MAX_FRACTION_BITS = 24  # More bits would widen the sums without improving accuracy.
_MAX_CURVATURE = 0.77  # The maximum of |tanh''|.
_DOMAIN_LIMITS = (2, 6)  # Limits on the table's extent; beyond 6, tanh is constant in 16 bits.
# A quintic approximates tanh to 1e-8 on a segment of this length.
_SEGMENT_LENGTH, _POLYNOMIAL_DEGREE = 0.25, 5
_POLYNOMIAL_DOMAIN = 9.5  # Beyond this, tanh is within 1.2e-8 of 1.


@dataclass(frozen=True, eq=False)
class LinearLookupTable:
    """An odd function with a knot every `2**fraction_bits`, constant beyond the last of `knots`.

    Between knots it is `low + (slope * fraction >> 16)`, with a 16-bit fraction. An input
    represents `input_scale * input`, and a result represents `(result + 1/2) / full_scale`.
    """

    knots: Array
    fraction_bits: int
    input_scale: float

    full_scale: ClassVar = INT16_MAX
    bound: ClassVar = INT16_MAX

    @property
    def error(self) -> float:
        """A bound on the difference from tanh: the interpolation error or the truncated tail."""
        spacing = self.input_scale * 2**self.fraction_bits
        tail = 1 - np.tanh(spacing * (len(self.knots) - 1))
        return float(max(_MAX_CURVATURE * spacing**2 / 8, tail) + 2 / self.full_scale)

    def get_segments(self, index: Array) -> tuple[Array, Array]:
        """Return the initial value and slope of each segment. `index` may be negative."""
        low, high = (
            np.sign(end) * self.knots[np.minimum(np.abs(end), len(self.knots) - 1)]
            for end in (index, index + 1)
        )
        return low, high - low

    def __call__(self, sums: Array) -> Array:
        extent = len(self.knots)
        low, slope = self.get_segments(np.arange(-extent, extent + 1))
        index = np.clip(sums >> self.fraction_bits, -extent, extent) + extent
        fraction = (sums << 16 >> self.fraction_bits) & 0xFFFF
        return low[index] + (slope[index] * fraction >> 16)


@dataclass(frozen=True, eq=False)
class PolynomialLookupTable:
    """An odd function with one polynomial for each segment of length `2**fraction_bits`.

    `coefficients` has one row per segment, highest power first, in the distance from the segment's
    midpoint. The last segment is constant and unbounded. No partial result exceeds `bound`.
    """

    coefficients: Array
    fraction_bits: int
    input_scale: float

    full_scale: ClassVar = 2**30

    @property
    def bound(self) -> int:
        return int(np.abs(self.coefficients).sum(axis=1).max()) + _POLYNOMIAL_DEGREE

    @property
    def error(self) -> float:
        is_accurate = self.input_scale * 2**self.fraction_bits <= _SEGMENT_LENGTH
        return 2.5e-8 if is_accurate else np.inf

    def __call__(self, sums: Array) -> Array:
        magnitude = np.abs(sums)
        index = np.minimum(magnitude >> self.fraction_bits, len(self.coefficients) - 1)
        distance = (magnitude << 32 - self.fraction_bits & 0xFFFFFFFF) - 2**31
        value = np.zeros_like(magnitude)
        for column in self.coefficients.T:
            value = column[index] + (value * distance >> 32)
        return np.where(sums < 0, -value, value)


def get_min_input_scale(spacing: float) -> float:
    """Return the smallest input scale that a table with this knot spacing can resolve."""
    if spacing == POLYNOMIAL_SPACING:
        return _SEGMENT_LENGTH / 2**30
    return spacing / 2**_MAX_FRACTION_BITS


def build_lookup_table(
    input_scale: float, spacing: float
) -> LinearLookupTable | PolynomialLookupTable:
    """Build a table of tanh(input_scale * input), with knots at most `spacing` apart.

    The table ends where the error of a constant tail equals the interpolation error.
    """
    if spacing == POLYNOMIAL_SPACING:
        return _build_polynomial_table(input_scale)
    fraction_bits = int(np.clip(np.floor(np.log2(spacing / input_scale)), 0, 30))
    spacing = input_scale * 2**fraction_bits
    # The tail error is 2 exp(-2 extent); a centered chord's error is curvature * spacing**2 / 12.
    extent = np.clip(-np.log(_MAX_CURVATURE * spacing**2 / 24) / 2, *_DOMAIN_LIMITS)
    values = np.tanh(spacing * np.arange(np.ceil(extent / spacing) + 1))
    # Chords lie below a concave function, so raising the knots centers the error on zero.
    values += min(spacing, 0.5) ** 2 / 6 * values * (1 - values**2)
    knots = np.rint(INT16_MAX * values).astype(np.int64)
    return LinearLookupTable(knots, fraction_bits, input_scale)


def _build_polynomial_table(input_scale: float) -> PolynomialLookupTable:
    """Interpolate tanh at the Chebyshev nodes of each segment."""
    fraction_bits = int(np.clip(np.floor(np.log2(_SEGMENT_LENGTH / input_scale)), 1, 30))
    spacing = min(input_scale * 2**fraction_bits, _SEGMENT_LENGTH)
    n_terms = _POLYNOMIAL_DEGREE + 1
    nodes = np.cos(np.pi * (np.arange(n_terms) + 0.5) / n_terms) / 2
    midpoints = np.arange(np.ceil(_POLYNOMIAL_DOMAIN / spacing)) + 0.5
    polynomials = np.linalg.solve(np.vander(nodes), np.tanh(spacing * (nodes[:, None] + midpoints)))
    coefficients = np.vstack([polynomials.T, np.eye(n_terms)[-1]])
    coefficients = np.rint(PolynomialLookupTable.full_scale * coefficients).astype(np.int64)
    return PolynomialLookupTable(coefficients, fraction_bits, input_scale)
