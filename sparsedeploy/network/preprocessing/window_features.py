"""A window feature: a weighted sum of a few samples, pooled over a window into one integer.

A feature is evaluated at the same times in each hop that it covers, so a device pools every hop
once, and overlapping windows share the results.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.errors import InputError

Pooling = Literal["sum", "magnitude", "maximum", "negative", "opposite"]
Tap = tuple[int, int, int]  # the channel, the lag in samples, and the weight

# With these limits a sum of taps is within +-2**18, and a pooled one within +-2**30.
MAX_TAP_WEIGHT = 4
MAX_LEVEL = 2**17 - 1
MAX_TERMS = 2**12
LOG_BITS = 8  # a magnitude is 2**LOG_BITS times a base-2 logarithm


@dataclass(frozen=True)
class WindowFeature:
    """At time t, the value is `v = sum(weight * x[t - lag, channel]) - level`, over the `taps`.

    The times are `range(start, stop, stride)` in each of `n_hops` hops of the window, from
    `first_hop`. The values at those times are pooled:

    - "sum": their sum;
    - "magnitude": `compute_integer_log(1 + sum(max(v, -v - 1)))`, where the maximum is
      `floor(|v + 1/2|)`, which takes one instruction fewer than `abs`;
    - "maximum": their maximum;
    - "negative": the number of times with v < 0;
    - "opposite": the number of times at which exactly one of v and the sum over `others` is < 0.
    """

    TAG = "unit"

    pool: Pooling
    taps: tuple[Tap, ...]
    start: int
    stop: int
    stride: int = 1
    first_hop: int = 0
    n_hops: int = 1
    level: int = 0
    others: tuple[Tap, ...] = ()

    def _check_invariant(self, condition: object, requirement: str) -> None:
        if not condition:
            raise InputError(f"invalid window feature: {requirement}, in {self}")

    def _check_taps(self) -> None:
        self._check_invariant(
            self.taps and bool(self.others) == (self.pool == "opposite"),
            "taps must not be empty, and only 'opposite' has others",
        )

    def check_geometry(self, window: int, hop: int, channel_count: int) -> None:
        """Raise InputError unless the feature lies in the window and cannot overflow."""
        check_invariant = self._check_invariant
        check_invariant(self.pool in get_args(Pooling), f"pool must be one of {get_args(Pooling)}")
        check_invariant(self.taps + self.others, "taps must not be empty")
        self._check_taps()
        check_invariant(
            all(w and lag >= 0 and 0 <= c < channel_count for c, lag, w in self.scalar_taps),
            f"each tap needs a channel below {channel_count}, a lag >= 0 and a nonzero weight",
        )
        for taps in (self.taps, self.others):
            check_invariant(
                sum(abs(weight) for _, _, weight in taps) <= MAX_TAP_WEIGHT,
                f"the absolute tap weights must sum to at most {MAX_TAP_WEIGHT}",
            )
        check_invariant(abs(self.level) <= MAX_LEVEL, f"|level| must be at most {MAX_LEVEL}")
        check_invariant(
            0 <= self.start < self.stop <= hop and self.stride > 0 and self.n_hops > 0,
            f"0 <= start < stop <= {hop} must hold, with stride and n_hops positive",
        )
        check_invariant(
            self.first_hop * hop + self.start >= self.max_lag
            and (self.first_hop + self.n_hops - 1) * hop + self.times[-1] < window,
            f"every sample that it reads must lie in the window of {window}",
        )
        check_invariant(self.n_terms <= MAX_TERMS, f"at most {MAX_TERMS} values may be pooled")

    @property
    def times(self) -> range:
        """The evaluation times within a hop."""
        return range(self.start, self.stop, self.stride)

    @property
    def n_terms(self) -> int:
        return self.n_hops * len(self.times)

    @property
    def scalar_taps(self) -> tuple[Tap, ...]:
        """Taps that cover every channel that the feature reads, and its maximum lag in each."""
        return self.taps + self.others

    @property
    def n_taps(self) -> int:
        return len(self.scalar_taps)

    @property
    def norm_count(self) -> int:
        """The number of vector norms in one value."""
        return 0

    @property
    def channels(self) -> set[int]:
        return {channel for channel, _, _ in self.scalar_taps}

    @property
    def max_lag(self) -> int:
        return max(lag for _, lag, _ in self.scalar_taps)

    @property
    def max_value(self) -> int:
        """An upper bound on |v|."""
        return 2**15 * sum(abs(weight) for _, _, weight in self.taps) + abs(self.level)

    def get_window_times(self, hop: int) -> Array:
        """The times, counted from the start of the window."""
        hops = np.arange(self.first_hop, self.first_hop + self.n_hops)
        return (hop * hops[:, None] + np.arange(self.start, self.stop, self.stride)).ravel()

    def sum_taps(self, counts: Array, hop: int, taps: Sequence[Tap] | None = None) -> Array:
        """The taps' sum at each time, for `counts` shaped (channels, window, windows)."""
        positions = self.get_window_times(hop)
        total = np.zeros((len(positions), counts.shape[2]), np.int32)
        for channel, lag, weight in taps or self.taps:
            samples = counts[channel, positions - lag]
            for _ in range(abs(weight)):
                (np.add if weight > 0 else np.subtract)(total, samples, out=total)
        return total

    def compute_values(self, counts: Array, hop: int) -> Array:
        """`v + level` as int32, shaped (times, windows)."""
        return self.sum_taps(counts, hop)

    def __call__(self, counts: Array, hop: int) -> Array:
        """One int32 for each window, from int16 `counts` shaped (channels, window, windows)."""
        v = self.compute_values(counts, hop)
        if self.level:
            v -= self.level
        match self.pool:
            case "sum":
                return v.sum(axis=0, dtype=np.int32)
            case "magnitude":
                v ^= v >> 31
                return compute_integer_log(1 + v.sum(axis=0, dtype=np.int32))
            case "maximum":
                return v.max(axis=0)
            case "opposite":
                v ^= self.sum_taps(counts, hop, self.others)
        v >>= 31
        return -v.sum(axis=0, dtype=np.int32)

    @property
    def bounds(self) -> tuple[int, int]:
        """A lower and an upper bound on the feature, over all int16 windows."""
        max_magnitude = self.max_value
        match self.pool:
            case "sum":
                return -max_magnitude * self.n_terms, max_magnitude * self.n_terms
            case "magnitude":
                return 0, int(compute_integer_log(np.array(1 + max_magnitude * self.n_terms)))
            case "maximum":
                return -max_magnitude, max_magnitude
        return 0, self.n_terms

    def describe_value(self, channels: Sequence[str]) -> tuple[str, bool]:
        """The formula of `v + level`, and whether it is negated to describe a minimum."""
        is_negated = self.pool == "maximum" and self.taps[0][2] < 0
        return describe_sum(self.taps, channels, -1 if is_negated else 1), is_negated

    def describe_quantity(self, channels: Sequence[str], rate: float | None) -> str:
        value, is_negated = self.describe_value(channels)
        centered = value + (
            f" {'-+'[(self.level < 0) != is_negated]} {abs(self.level)}" * bool(self.level)
        )
        return {
            "sum": f"sum of {centered}",
            "magnitude": f"log magnitude of {centered}",
            "maximum": f"{'minimum' if is_negated else 'maximum'} of {centered}",
            "negative": f"how often {value} is below {self.level}",
            "opposite": f"how often {centered} and {describe_sum(self.others, channels)} "
            "differ in sign",
        }[self.pool]

    def describe_formula(
        self, channels: Sequence[str], window: int, hop: int, rate: float | None = None
    ) -> str:
        quantity = self.describe_quantity(channels, rate)
        positions = self.get_window_times(hop)
        if len(positions) == 1:
            return f"{quantity}, at t = {positions[0]}"
        time_range = f"t = {positions[0]} to {positions[-1]}"
        if self.n_hops > 1 and len(set(np.diff(positions))) > 1:
            time_range = f"t = {self.start} to {self.times[-1]} of each hop"
            if self.n_hops < window // hop:
                time_range += f" from hop {self.first_hop + 1} to {self.first_hop + self.n_hops}"
        return f"{quantity}, {time_range}" + f" in steps of {self.stride}" * (self.stride > 1)


def compute_history_lengths(features: Sequence[WindowFeature], channel_count: int) -> Array:
    """Each channel's ring buffer length: its maximum lag, rounded up to a power of two."""
    lengths = [0] * channel_count
    for feature in features:
        for channel, lag, _ in feature.scalar_taps:
            lengths[channel] = max(lengths[channel], lag and 1 << (lag - 1).bit_length())
    return np.array(lengths)


def compute_integer_log(n: Array) -> Array:
    """`2**LOG_BITS * log2(n)` for n >= 1: linear between powers of two, and rounded down."""
    fraction, exponent = np.frexp(n.astype(np.float64))
    return ((exponent - 2 + 2 * fraction) * 2**LOG_BITS).astype(np.int32)


def describe_sum(taps: Sequence[Tap], channels: Sequence[str], sign: int = 1) -> str:
    terms = [
        f"{'-+'[sign * weight > 0]} {f'{abs(weight)} ' * (abs(weight) > 1)}"
        f"{channels[channel]}[t{f'-{lag}' * (lag > 0)}]"
        for channel, lag, weight in taps
    ]
    return " ".join(terms).removeprefix("+ ")
