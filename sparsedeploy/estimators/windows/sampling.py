"""Sampling random window features, and mutating selected ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.network.preprocessing.window_features import (
    MAX_LEVEL,
    MAX_TERMS,
    Pooling,
    Tap,
    WindowFeature,
)

Taps = tuple[Tap, ...]

SUBWINDOW_FRACTION = 0.3  # of features that pool over a sub-window, for aligned events
MAX_SAMPLED_TERMS = MAX_TERMS // 4  # more values add cycles, and barely reduce the variance
SHORT_HOP = 16


def crosses_hops(window: int, hop: int) -> bool:
    """Whether the hop is too short to contain the lags, which then read earlier hops."""
    return hop < min(SHORT_HOP, window // 2)


@dataclass(frozen=True, eq=False)
class FeatureSampler:
    """Samples features on `channels`, for `counts` shaped (channels, window, windows).

    A few dozen windows suffice, since they only determine the levels.
    """

    # Each pooling is repeated in proportion to its sampling probability.
    POOLINGS: ClassVar[Sequence[Pooling]] = (
        *("sum", "maximum", "negative", "opposite"),
        *("magnitude", "magnitude", "magnitude"),
    )

    counts: Array
    hop: int
    channels: Sequence[int]
    random: np.random.Generator

    @property
    def window(self) -> int:
        return self.counts.shape[1]

    @property
    def span(self) -> int:
        """The number of a hop's samples that lie in a window."""
        return min(self.hop, self.window)

    @property
    def crosses_hops(self) -> bool:
        return crosses_hops(self.window, self.hop)

    @property
    def max_sampled_lag(self) -> int:
        return self.window // 4 if self.crosses_hops else self.span // 2

    def build_feature(self, pool: Pooling, taps: Taps, others: Taps = ()) -> WindowFeature:
        return WindowFeature(pool, taps, 0, self.span, others=others)

    def sample_feature(self) -> WindowFeature:
        pool = self._sample_option(self.POOLINGS)
        taps, others = self._sample_taps(pool, self._sample_option(self.channels))
        feature = self.build_feature(pool, taps, others)
        # An incomplete last hop can be covered only if `stop` equals its length.
        remainder = self.window % self.span
        stop = self._sample_option([self.span] + [remainder] * (4 * remainder >= self.span))
        feature = replace(feature, stop=stop, stride=self._sample_stride(stop), n_hops=self.window)
        if self.random.random() < SUBWINDOW_FRACTION:
            length = self._sample_log_uniform(self.window // 2)
            feature = self._position_stretch(feature, length)
            feature = replace(feature, stride=self._sample_stride(min(length, self.span)))
        return self._sample_level(self.fit_to_window(feature))

    def mutate_feature(self, feature: WindowFeature) -> WindowFeature:
        """Return the feature with one random attribute changed."""
        covers_hop = feature.start < feature.max_lag + feature.stride and feature.stop == self.span
        feature = replace(feature, start=0) if covers_hop else feature
        match self._sample_option(["stride", "times", "lags", "channel", "pool", "taps", "level"]):
            case "stride":
                stride = self._sample_option([feature.stride * 2, max(1, feature.stride // 2)])
                return self.fit_to_window(replace(feature, stride=stride))
            case "times" if not covers_hop:
                size = (feature.stop - feature.start) // 2
                start = self._perturb_integer(feature.start, size)
                stop = self._perturb_integer(feature.stop, size)
                return self.fit_to_window(replace(feature, start=start, stop=stop))
            case "times" | "lags":
                lags = sorted({lag for _, lag, _ in feature.scalar_taps if lag})
                perturbed = [self._perturb_integer(lag, lag // 2) for lag in lags]
                clipped = np.clip(perturbed, 1, self.max_sampled_lag).tolist()
                new_lags = dict(zip(lags, clipped, strict=True))
                feature = _map_taps(feature, lambda c, lag, w: (c, lag and new_lags[lag], w))
            case "channel":
                old = self._sample_option(sorted({tap[0] for tap in feature.taps + feature.others}))
                new = self._sample_option(self.channels)
                feature = _map_taps(feature, lambda c, lag, w: (new if c == old else c, lag, w))
            case "pool":
                feature = self._change_pooling(feature)
            case "taps":
                channel = (feature.taps + feature.others)[0][0]
                taps, others = self._sample_taps(feature.pool, channel)
                feature = replace(feature, taps=taps, others=others)
        sums = feature.taps, feature.others
        if any(len({tap[:2] for tap in taps}) < len(taps) for taps in sums):
            return self.sample_feature()  # two taps read the same sample
        return self._sample_level(self.fit_to_window(feature))

    def fit_to_window(self, feature: WindowFeature) -> WindowFeature:
        """Return the nearest feature that lies in the window and whose last time is stop - 1."""
        start = min(max(feature.start, 0 if self.crosses_hops else feature.max_lag), self.span - 1)
        stop = min(max(feature.stop, start + 1), self.span)
        last_hop = (self.window - stop) // self.hop
        first_hop = min(max(feature.first_hop, -((start - feature.max_lag) // self.hop)), last_hop)
        n_hops = min(feature.n_hops, last_hop + 1 - first_hop)
        # The stride is a power of two, so that frame-by-frame code needs no division.
        minimum = -((start - stop) // (MAX_SAMPLED_TERMS // n_hops))
        stride = 1 << max(feature.stride.bit_length() - 1, (minimum - 1).bit_length())
        start += (stop - 1 - start) % stride
        stride = stride if stop - start > 1 else 1
        return replace(
            feature, start=start, stop=stop, stride=stride, first_hop=first_hop, n_hops=n_hops
        )

    def _position_stretch(self, feature: WindowFeature, length: int) -> WindowFeature:
        """Cover about `length` samples of the window, at a random time."""
        first_hop, start = divmod(self._sample_integer(0, self.window - length), self.hop)
        n_hops = max(1, length // self.hop)
        start *= n_hops == 1
        return replace(
            feature, start=start, stop=start + length, first_hop=first_hop, n_hops=n_hops
        )

    def _change_pooling(self, feature: WindowFeature) -> WindowFeature:
        if feature.others:
            return feature
        pool = self._sample_option([pool for pool in self.POOLINGS if pool != "opposite"])
        polarity = feature.taps[0][2] * (self._sample_option([-1, 1]) if pool == "maximum" else 1)
        return _map_taps(replace(feature, pool=pool), lambda c, lag, w: (c, lag, polarity * w))

    def _sample_taps(self, pool: Pooling, a: int) -> tuple[Taps, Taps]:
        """Sample `taps`, on channel `a` and possibly a second one, and `others`."""
        b, sign = self._sample_option(self.channels), self._sample_option([-1, 1])
        lag = self._sample_log_uniform(self.max_sampled_lag)
        if pool == "opposite":
            delay = self._sample_log_uniform(self.max_sampled_lag) * (a == b or sign > 0)
            lag = min(lag, self.max_sampled_lag - delay)
            if lag == 0 or self.random.random() < 0.25:
                return ((a, 0, 1),), ((b, delay, 1),)
            return ((a, 0, 1), (a, lag, -1)), ((b, delay, 1), (b, delay + lag, -1))
        difference = ((a, 0, 1), (a, lag, -1))
        kernels: list[Taps] = [((a, 0, 1),), difference] * 3
        kernels += [((a, 0, 1), (b, 0, sign))] * (a != b)
        if pool != "sum":  # a longer sum is a linear combination of shorter ones
            kernels += [((a, 0, 1), (a, lag, 1))]
            kernels += [((a, 0, 1), (a, lag // 2, -2), (a, lag // 2 * 2, 1))] * (lag > 1)
            weights, spacing = (1, 1, sign, sign), lag // 3  # a low-pass or a band-pass filter
            kernels += [tuple((a, k * spacing, w) for k, w in enumerate(weights))] * 3 * (lag > 2)
            kernels += [(*difference, (b, 0, sign), (b, lag, -sign))] * (a != b)
        if pool == "negative" and lag > 2:  # As in MiniRocket, a random kernel whose sum is zero.
            lags = [0, *np.sort(self.random.choice(lag, 3, replace=False) + 1).tolist()]
            signs = self.random.permutation([1, 1, -1, -1]).tolist()
            kernels += [tuple(zip([a] * 4, lags, signs, strict=True))] * len(kernels)
        polarity = self._sample_option([-1, 1]) if pool == "maximum" else 1
        return tuple((c, lag, polarity * w) for c, lag, w in self._sample_option(kernels)), ()

    def _sample_level(self, feature: WindowFeature) -> WindowFeature:
        """Set the level to the median for "magnitude", and to a random quantile for "negative".

        A level near zero becomes zero, which saves an instruction.
        """
        if feature.pool not in ("magnitude", "negative"):
            return replace(feature, level=0)
        values = np.sort(feature.compute_values(self.counts, self.hop), axis=None)
        quantile = self.random.uniform(0.05, 0.95) if feature.pool == "negative" else 0.5
        low, level, high = values[(len(values) * np.array([0.1, quantile, 0.9])).astype(int)]
        if abs(level) <= (high - low) / (4 if feature.pool == "magnitude" else 16):
            level = 0
        return replace(feature, level=min(max(int(level), -MAX_LEVEL), MAX_LEVEL))

    def _sample_stride(self, length: int) -> int:
        """A power of two that leaves at least four evaluation times, where possible."""
        return 2 ** self._sample_integer(0, max(0, length.bit_length() - 3))

    def _perturb_integer(self, value: int, size: int) -> int:
        return value + self._sample_integer(-1, 1) * self._sample_log_uniform(max(1, size))

    def _sample_log_uniform(self, maximum: int) -> int:
        return int((maximum + 1) ** self.random.random())

    def _sample_integer(self, minimum: int, maximum: int) -> int:
        return minimum + int(self.random.random() * (maximum - minimum + 1))

    def _sample_option[Option](self, options: Sequence[Option]) -> Option:
        return options[self._sample_integer(0, len(options) - 1)]


def _map_taps(feature: WindowFeature, function: Callable[[int, int, int], Tap]) -> WindowFeature:
    taps, others = (
        tuple(function(*tap) for tap in tap_list) for tap_list in (feature.taps, feature.others)
    )
    return replace(feature, taps=taps, others=others)
