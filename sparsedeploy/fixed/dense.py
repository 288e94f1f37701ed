"""A quantized dense layer, with the proof that its accumulators cannot overflow."""

from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.fixed.lookup import LinearLookupTable, PolynomialLookupTable
from sparsedeploy.fixed.parameters import INT32_MAX, QuantizationParameters, select_unsigned_width
from sparsedeploy.network.layers import Activation

SUM_LIMITS = {32: INT32_MAX, 64: 2**62}
_EXACT_IN_FLOAT64 = 2**53
# Products with 16-bit input halves are then exact in float64.
MAX_WEIGHT_SUM = _EXACT_IN_FLOAT64 >> 16


class FormatOverflowError(Exception):
    """A weight or an accumulator bound of the layer exceeds the requested format."""


@dataclass(frozen=True)
class LayerFormat:
    """A layer's bit widths. With `exact`, the weights must be representable without rounding.

    `input_bits` is 16 or 32 for the first layer. For a later layer it limits the previous layer's
    outputs, unless a lookup table bounds them. Weights are no wider than the type of their inputs.
    """

    weight_bits: Literal[8, 16, 32]
    sum_bits: Literal[32, 64]
    input_bits: Annotated[int, msgspec.Meta(ge=16, le=32)] = 16
    exact: bool = False


@dataclass(frozen=True, eq=False)
class IntDense:
    """`activation((x @ weights + bias) >> shift)`, with the last `n_linear` units left linear.

    With 64-bit sums the bias is a multiple of `2**shift`, so that C can store it in 32 bits.
    """

    weights: Array
    bias: Array
    shift: Array
    sum_bits: int
    source: QuantizationParameters
    activation: Activation = "identity"
    n_linear: int = 0
    lookup: LinearLookupTable | PolynomialLookupTable | None = None

    def __post_init__(self) -> None:
        if not (
            np.abs(self.weights).max(initial=0) < 2 ** (self.source.bits - 1)
            and np.abs(self.weights).sum(axis=0).max(initial=0) <= MAX_WEIGHT_SUM
            and (self.sum_bound <= SUM_LIMITS[self.sum_bits]).all()
            and (self.shifted_bound <= INT32_MAX).all()
        ):
            raise FormatOverflowError

    @property
    def sum_bound(self) -> Array:
        """A bound on the magnitude of every partial sum, for any inputs and any order of terms."""
        return compute_sum_bound(self.weights, self.bias, self.source.bound)

    @property
    def shifted_bound(self) -> Array:
        return np.ceil(self.sum_bound / np.exp2(self.shift))

    @property
    def n_activated(self) -> int:
        return len(self.bias) - self.n_linear

    @property
    def weight_bits(self) -> int:
        return select_unsigned_width(2 * np.abs(self.weights).max(initial=0))

    def take_units(self, start: int, stop: int) -> IntDense:
        """Return the units from `start` to `stop`, which must be all activated or all linear."""
        units = slice(start, stop)
        arrays = self.weights[:, units], self.bias[units], self.shift[units]
        if start >= self.n_activated:
            return IntDense(*arrays, self.sum_bits, self.source)
        return IntDense(*arrays, self.sum_bits, self.source, self.activation, lookup=self.lookup)

    def __call__(self, x: Array) -> Array:
        values = (self._multiply_inputs(x) + self.bias) >> self.shift
        activated = values[:, : self.n_activated]
        if self.lookup:
            activated[:] = self.lookup(activated)
        elif self.activation == "relu":
            np.maximum(activated, 0, out=activated)
        return values

    def _multiply_inputs(self, x: Array) -> Array:
        """Compute x @ weights with BLAS in float64, in 16-bit halves if sums can exceed 2**53."""
        weights = self.weights.astype(np.float64)
        if self.sum_bound.max(initial=0) <= _EXACT_IN_FLOAT64:
            return (x.astype(np.float64) @ weights).astype(np.int64)
        high, low = (
            (half.astype(np.float64) @ weights).astype(np.int64) for half in divmod(x, 2**16)
        )
        return (high << 16) + low


def compute_sum_bound(weights: Array, bias: Array, bound: Array) -> Array:
    """Return bound @ |weights| + |bias|. Its rounding error is within the margin of SUM_LIMITS."""
    return bound.astype(np.float64) @ np.abs(weights) + np.abs(bias)
