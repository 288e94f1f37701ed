"""Sampling band-energy features, and computing thousands of them for selection."""

from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.jit import make_jit_decorator
from sparsedeploy.estimators.windows.sampling import FeatureSampler
from sparsedeploy.network.preprocessing.band_features import (
    KERNEL_LENGTHS,
    MAX_WEIGHT,
    BandFeature,
    FilterShape,
    make_input_taps,
)
from sparsedeploy.network.preprocessing.window_features import WindowFeature, compute_integer_log

# Each shape is repeated in proportion to its sampling probability. Few distinct ones mean that
# features share their code.
SHAPES = (
    *(FilterShape(length) for length in KERNEL_LENGTHS for _ in range(6)),
    *(FilterShape(32, decimation) for decimation in (4, 16)),
    *(FilterShape(32, decimation, lag) for decimation in (4, 16) for lag in (1, 3)),
)
MIN_PERIOD_COUNT = 1  # in a kernel; the count is a multiple of 1/2, so that features share kernels
WHOLE_WINDOW_FRACTION = 0.25
MAX_STRETCH_COUNT = 32  # A shorter stretch of the window has too few outputs to measure energy.


@cache
def design_kernel(length: int, period_count: float) -> tuple[int, ...]:
    """The first half of a Hann-windowed sine with `period_count` periods in `length` taps."""
    offsets = np.arange(length // 2) - (length - 1) / 2
    weights = np.cos(np.pi * offsets / (length + 1)) ** 2
    weights *= np.sin(2 * np.pi * offsets * period_count / length)
    return tuple(np.rint(weights * MAX_WEIGHT / np.abs(weights).max()).astype(int).tolist())


def list_kernels(shape: FilterShape) -> list[tuple[int, ...]]:
    """By increasing frequency, up to half the Nyquist frequency if decimation aliases the rest."""
    max_period_count = shape.length // (2 if shape.decimation == 1 else 4)
    counts = range(2 * MIN_PERIOD_COUNT, 2 * max_period_count + 1)
    return [design_kernel(shape.length, count / 2) for count in counts]


@dataclass(frozen=True, eq=False)
class BandSampler(FeatureSampler):
    """Samples bands, if `shapes` is not empty."""

    @cached_property
    def shapes(self) -> list[FilterShape]:
        """Those that leave a third of a hop for the outputs."""
        fitting = [shape for shape in SHAPES if 3 * shape.max_lag < 2 * self.span]
        return [] if self.crosses_hops else fitting

    def build_band(self, channel: int, shape: FilterShape, weights: tuple[int, ...]) -> BandFeature:
        """A band that covers the window, with about one output for each span."""
        taps, geometry = make_input_taps(channel, shape.envelope_lag), (0, self.span, shape.span)
        feature = BandFeature("magnitude", taps, *geometry, n_hops=self.window)
        return replace(feature, weights=weights, decimation=shape.decimation)

    def sample_feature(self) -> WindowFeature:
        shape = self._sample_option(self.shapes)
        kernels = list_kernels(shape)
        weights = kernels[int(len(kernels) * self.random.random() ** 2)]  # favors low frequencies
        feature: WindowFeature = self.build_band(self._sample_option(self.channels), shape, weights)
        length = self.window
        if self.random.random() > WHOLE_WINDOW_FRACTION:
            length = int(self.window / 2 / (MAX_STRETCH_COUNT / 2) ** self.random.random())
            feature = self._position_stretch(feature, length)
        stride = min(shape.span, min(length, self.span) // 16) << self._sample_integer(0, 2) >> 1
        return self.fit_to_window(replace(feature, stride=max(stride, shape.span // 8, 2)))

    def mutate_feature(self, feature: WindowFeature) -> WindowFeature:
        assert isinstance(feature, BandFeature)
        match self._sample_option(["stride", "start", "stop", "frequency", "shape", "channel"]):
            case "stride":
                stride = self._sample_option([feature.stride * 2, feature.stride // 2])
                feature = replace(feature, stride=min(max(stride, 2), self.span))
            case "start":
                start = self._perturb_integer(feature.start, feature.stop - feature.start)
                feature = replace(feature, start=start)
            case "stop":
                stop = self._perturb_integer(feature.stop, feature.stop - feature.start)
                feature = replace(feature, stop=stop)
            case "channel" if len(self.channels) > 1:
                taps = make_input_taps(self._sample_option(self.channels), feature.taps[-1][1])
                feature = replace(feature, taps=taps)
            case attribute:
                shape = self._sample_option(self.shapes) if attribute == "shape" else feature.shape
                old_index = list_kernels(feature.shape).index(feature.weights)
                periods = (old_index / 2 + MIN_PERIOD_COUNT) * shape.span / feature.shape.span
                index = round(2 * (periods - MIN_PERIOD_COUNT)) + self._sample_integer(-2, 2)
                kernels = list_kernels(shape)
                feature = replace(
                    feature,
                    taps=make_input_taps(feature.channel, shape.envelope_lag),
                    weights=kernels[min(max(index, 0), len(kernels) - 1)],
                    decimation=shape.decimation,
                )
        return self.fit_to_window(feature)

    def fit_to_window(self, feature: WindowFeature) -> WindowFeature:
        """Each time plus 1 is a multiple of the stride where possible, and is always even.

        Bands then share their inputs, and every output starts at an aligned pair of samples.
        """
        stop = min(max(feature.stop, feature.max_lag + 2), self.span) // 2 * 2
        stride = 1 << max(feature.stride.bit_length() - 1, 1)
        if stop // stride * stride > max(feature.start, feature.max_lag):
            stop -= stop % stride
        start = min(feature.start, stop - 1)
        return super().fit_to_window(replace(feature, start=start, stop=stop, stride=stride))


def compute_band(feature: BandFeature, counts: Array, hop: int) -> Array:
    """The same as `feature(counts, hop)`, several times faster."""
    shape, half_kernel = feature.shape, feature.kernel[: feature.shape.span // 2].astype(np.int32)
    times, samples = feature.get_window_times(hop), counts[feature.channel]
    sums = _sum_magnitudes(samples, times, half_kernel, shape.envelope_lag, shape.shift)
    return compute_integer_log(1 + sums)


@make_jit_decorator()
def _sum_magnitudes(
    samples: Array, times: Array, half_kernel: Array, lag: int, shift: int
) -> Array:
    window_count = samples.shape[1]
    sums, v = np.zeros(window_count, np.int32), np.zeros(window_count, np.int32)
    for t in times:
        for j, weight in enumerate(half_kernel):
            first, last = t + 1 - 2 * len(half_kernel) + j, t - j
            a, b, c, d = samples[first], samples[last], samples[first - lag], samples[last - lag]
            if lag:
                for k in range(window_count):
                    v[k] += weight * np.int32(
                        abs(np.int32(a[k] - c[k])) - abs(np.int32(b[k] - d[k]))
                    )
            else:
                for k in range(window_count):
                    v[k] += weight * np.int32(a[k] - b[k])
        for k in range(window_count):
            sums[k] += (v[k] ^ (v[k] >> 31)) >> shift
            v[k] = 0
    return sums
