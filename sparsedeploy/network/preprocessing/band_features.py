"""Band-energy features: the log magnitude of a short FIR filter's output, at a stride."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.network.preprocessing.window_features import Tap, WindowFeature, describe_sum

# With these limits the filter's output fits int32, v is within +-2**20, and a sum of |v| 2**30.
MAX_WEIGHT, MAX_SPAN, MAX_BAND_TERMS = 127, 512, 2**10
KERNEL_LENGTHS, DECIMATIONS = (8, 16, 32, 64), (1, 2, 4, 8, 16, 32)
FREQUENCY_COUNT = 1024  # at which a kernel's response is evaluated


class FilterShape(NamedTuple):
    """The parameters of a filter that its code depends on. `envelope_lag` is 0 for no envelope."""

    length: int
    decimation: int = 1
    envelope_lag: int = 0

    @property
    def span(self) -> int:
        """The number of consecutive input values in one output."""
        return self.length * self.decimation

    @property
    def max_lag(self) -> int:
        return self.span - 1 + self.envelope_lag

    @property
    def shift(self) -> int:
        return self.span.bit_length() + 1


@dataclass(frozen=True)
class BandFeature(WindowFeature):
    """Pools, as "magnitude", `v = (sum(kernel[j] * u[j]) >> shift)`.

    The input is one channel, or with two `taps` its envelope `|x[t] - x[t - lag]|`. `u` holds the
    sums of `decimation` consecutive inputs, oldest first, and the last sum ends at time t. The
    kernel is antisymmetric, so it rejects a constant exactly; `weights` are its first half.
    """

    TAG = "band_feature"

    weights: tuple[int, ...] = ()
    decimation: int = 1

    def _check_taps(self) -> None:
        channel, shape = (self.taps + self.others)[0][0], self.taps and self.shape
        self._check_invariant(
            shape and self.taps == make_input_taps(channel, shape.envelope_lag),
            "the input of a band must be x[t] or x[t] - x[t - lag]",
        )
        self._check_invariant(
            (self.pool, self.level, self.others) == ("magnitude", 0, ()),
            "a band is pooled as 'magnitude', without level or others",
        )
        self._check_invariant(
            self.shape.length in KERNEL_LENGTHS
            and self.decimation in DECIMATIONS
            and self.shape.span <= MAX_SPAN
            and max(map(abs, self.weights)) <= MAX_WEIGHT,
            f"a kernel has {KERNEL_LENGTHS} taps of at most {MAX_WEIGHT}, a decimation of "
            f"{DECIMATIONS}, and a span of at most {MAX_SPAN} samples",
        )
        self._check_invariant(
            self.stride.bit_count() == 1 and self.stride < 2**15 and self.start >= self.max_lag,
            "a band's stride must be a power of two, and its samples must lie in one hop",
        )
        self._check_invariant(
            self.n_terms <= MAX_BAND_TERMS, f"a band pools at most {MAX_BAND_TERMS} values"
        )

    @property
    def shape(self) -> FilterShape:
        return FilterShape(2 * len(self.weights), self.decimation, self.taps[-1][1])

    @property
    def channel(self) -> int:
        return self.taps[0][0]

    @property
    def kernel(self) -> Array:
        """The weight of each of the `span` inputs, oldest first."""
        return _expand_kernel(self.weights, self.decimation)

    @property
    def scalar_taps(self) -> tuple[Tap, ...]:
        return (self.taps[0], (self.channel, self.shape.max_lag, 1))

    @property
    def max_value(self) -> int:
        return 2**20

    def get_input_times(self, hop: int) -> Array:
        """The time of each input of each output, shaped (times, span)."""
        return np.add.outer(self.get_window_times(hop), np.arange(1 - self.shape.span, 1))

    def compute_values(self, counts: Array, hop: int) -> Array:
        times, shape = self.get_input_times(hop), self.shape
        inputs = counts[self.channel][times].astype(np.float64)  # exact, and faster than integers
        if shape.envelope_lag:
            inputs = np.abs(inputs - counts[self.channel][times - shape.envelope_lag])
        return (self.kernel @ inputs).astype(np.int32) >> shape.shift

    def describe_quantity(self, channels: Sequence[str], rate: float | None) -> str:
        def format_band(low: float, high: float) -> str:
            edges = (float(f"{edge * (rate or 1):.3g}") for edge in (low, high))
            unit = "Hz" if rate else "cycles per sample"
            return "{:,g} to {:,g} ".format(*edges) + unit

        source, shape = channels[self.channel], self.shape
        if lag := shape.envelope_lag:
            carrier = format_band(0.25 / lag, min(0.75 / lag, 0.5))
            source = f"the envelope of {describe_sum(self.taps, channels)} ({carrier})"
        band = format_band(*find_passband(self.weights, self.decimation))
        decimation = f", decimated by {self.decimation}" * (self.decimation > 1)
        return f"log magnitude of {source} at {band} ({shape.length} taps{decimation})"


def make_input_taps(channel: int, envelope_lag: int) -> tuple[Tap, ...]:
    return ((channel, 0, 1), (channel, envelope_lag, -1))[: 1 + bool(envelope_lag)]


@lru_cache(maxsize=1024)
def find_passband(weights: tuple[int, ...], decimation: int) -> tuple[float, float]:
    """The lowest and highest frequency with half the peak power, in cycles per sample."""
    size = 2 * FREQUENCY_COUNT * decimation
    power = np.abs(np.fft.rfft(_expand_kernel(weights, decimation), size)) ** 2
    indices = np.flatnonzero(power >= power.max() / 2)
    return float(indices[0] / size), float(indices[-1] / size)


def _expand_kernel(weights: tuple[int, ...], decimation: int) -> Array:
    return np.repeat([*weights, *(-weight for weight in reversed(weights))], decimation)
