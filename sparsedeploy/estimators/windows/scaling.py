"""Fitting the scale and the offset that convert a channel's samples to int16 counts."""

import math
from collections.abc import Sequence

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.errors import require
from sparsedeploy.estimators.windows.vectors import find_named_vectors
from sparsedeploy.network.preprocessing.vector_features import Vector
from sparsedeploy.network.preprocessing.windows import MAX_COUNT, MIN_COUNT

HEADROOM = 2  # A scaled channel's range, as a multiple of its range in training.
# The 1-2-5 series. Its powers of ten keep readings with a few decimals exact.
ROUND_SCALES = np.array([float(f"{m}e{e}") for e in range(-35, 35) for m in (1, 2, 5)])
# The trimmed range excludes this fraction of the distinct values at each end.
TRIMMED_FRACTION = 0.01
# A scale that rounds the samples must leave this many counts across the trimmed range.
MIN_TRIMMED_COUNTS = 64
# Samples within this many trimmed ranges of the median never saturate. At most
# MOST_COUNT / (2.5 * HEADROOM * MIN_TRIMMED_COUNTS), so that a scale exists for them.
INLIER_RANGES = 64
# While |sample| * scale is below this, float32 samples resolve a quarter of a count.
MAX_SCALED_MAGNITUDE = 2**22
MIN_SHARED_COUNTS = 1024  # across an axis's range, at the scale that it shares with other axes


def fit_channel_scalings(
    samples: Array, channels: Sequence[str], rotating_vectors: Sequence[Vector]
) -> tuple[Array, Array]:
    """Return each channel's scale and offset. A norm needs one scale and no offset in its axes.

    A rotating vector always gets that; HEADROOM exceeds sqrt(3), so it covers any rotation. A
    vector that is inferred from its names gets it if every axis keeps MIN_SHARED_COUNTS.
    """
    scales, offsets = np.transpose([*map(fit_count_scaling, samples.T, channels, strict=True)])
    for axes in map(list, find_named_vectors(channels)):
        if not offsets[axes].any() and np.ptp(scales[axes]):
            ranges = np.fmax.reduce(samples[:, axes]) - np.fmin.reduce(samples[:, axes])
            if ranges.min() * scales[axes].min() >= MIN_SHARED_COUNTS:
                scales[axes] = scales[axes].min()
    for axes in map(list, rotating_vectors):
        scales[axes], offsets[axes] = fit_count_scaling(samples[:, axes], channels[axes[0]], False)
    return scales, offsets


def fit_count_scaling(
    samples: Array, channel: str, allow_offset: bool = True
) -> tuple[float, float]:
    """Return the (scale, offset) of the first of these that preserves the channel's resolution.

    1. The range of all samples, with no offset.
    2. The same about an offset near the median.
    3. The range of the inliers, without and then with the offset. Outliers then saturate.
    """
    values = np.unique(samples[np.isfinite(samples)]).astype(np.float64)
    if not len(values):
        return 1.0, 0.0
    trimmed_count = min(math.ceil(TRIMMED_FRACTION * len(values)), (len(values) - 1) // 3)
    trimmed_range = values[-1 - trimmed_count] - values[trimmed_count]
    median = values[len(values) // 2]
    inliers = values[np.abs(values - median) <= INLIER_RANGES * trimmed_range]
    # A multiple of a power of ten, and exact in float32.
    decimals = -math.floor(math.log10(trimmed_range)) if trimmed_range else 0
    center = float(np.float32(round(median, decimals))) if allow_offset else 0.0
    for covered, offset in ((values, 0.0), (values, center), (inliers, 0.0), (inliers, center)):
        scale, is_exact = _fit_scale(covered, offset, channel)
        if is_exact or not trimmed_range or trimmed_range * scale >= MIN_TRIMMED_COUNTS:
            break
    return scale, offset


def _fit_scale(values: Array, offset: float, channel: str) -> tuple[float, bool]:
    """Return a scale for the sorted `values`, and whether it makes them all integers.

    It is 1 for integers within int16, else the smallest power of ten that is exact, else the
    largest round scale that leaves the headroom.
    """
    centered, magnitude = values - offset, np.abs(values).max()
    is_int16 = centered[0] >= MIN_COUNT and centered[-1] <= MAX_COUNT
    if is_int16 and (centered % 1 == 0).all() and magnitude <= MAX_SCALED_MAGNITUDE:
        return 1.0, True
    scales = ROUND_SCALES[
        (HEADROOM * np.abs(centered).max() * ROUND_SCALES <= MAX_COUNT)
        & (magnitude * ROUND_SCALES <= MAX_SCALED_MAGNITUDE)
    ]
    require(
        len(scales), f"channel {channel!r} has a sample of {magnitude:g}, too large for float32"
    )
    for scale in scales[::3]:
        counts = centered * scale
        tolerance = np.finfo(np.float32).eps * np.abs(values) * scale
        is_integer = (np.abs(counts - np.rint(counts)) <= tolerance).all()
        if is_integer and np.diff(np.rint(counts)).all():
            return float(scale), True
    return float(scales[-1]), False
