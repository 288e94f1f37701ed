"""The plan of a stream's buffer: which counts are copied to it, and when they are pooled."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.network.preprocessing.band_features import BandFeature
from sparsedeploy.network.preprocessing.window_features import WindowFeature
from sparsedeploy.network.preprocessing.windows import Windows

# One iteration of a copy loop takes at most this many frames, and this many loads of each size.
MAX_UNROLLED_FRAMES, MAX_UNROLLED_WORDS, MAX_UNROLLED_COUNTS = 16, 16, 8


class Segment(NamedTuple):
    """The frames of a hop from `begin` to before `end`, which are pooled together.

    `origin` is the time of the buffer's first frame. It is even, which preserves alignment.
    """

    origin: int
    begin: int
    end: int


@dataclass(frozen=True, eq=False)
class FrameCopy:
    """`is_read[parity, channel]` is whether a feature reads the channel at times of that parity.

    With a `period` of 2, a copy of several frames starts at an even time.
    """

    is_read: Array

    @property
    def period(self) -> int:
        """2 if only pairs of frames are word-aligned, or if a pair has fewer words to copy."""
        if self.is_read.shape[1] % 2:
            return 2
        is_word_read = self.is_read.reshape(2, -1, 2).any(axis=2)
        return 1 if np.array_equal(*is_word_read) else 2

    def list_offsets(self, frame_count: int, width: int) -> list[int]:
        """Return the indices of the items to copy, where an item is `width` adjacent counts."""
        is_read = self.is_read if frame_count >= self.period > 1 else self.is_read.any(axis=0)
        mask = np.resize(is_read, frame_count * self.is_read.shape[1])
        return np.flatnonzero(mask.reshape(-1, width).any(axis=1)).tolist()

    def list_steps(self, width: int) -> list[int]:
        """Return the frames of one iteration of the copy loop, and each smaller power of two."""
        steps = [self.period, 1][: self.period] if width == 2 else [1]
        max_count = MAX_UNROLLED_WORDS if width == 2 else MAX_UNROLLED_COUNTS
        while (
            2 * steps[0] <= MAX_UNROLLED_FRAMES
            and len(self.list_offsets(2 * steps[0], width)) <= max_count
        ):
            steps.insert(0, 2 * steps[0])
        return steps


def plan_frame_copy(features: Sequence[WindowFeature], channel_count: int) -> FrameCopy:
    is_read = np.zeros((2, channel_count), dtype=bool)
    for feature in features:
        # A band reads every time between its two taps, whose lags may have equal parities.
        offsets = (0, 1) if isinstance(feature, BandFeature) else feature.times[:2]
        for channel, lag, _ in feature.scalar_taps:
            is_read[np.subtract(offsets, lag) % 2, channel] = True
    return FrameCopy(is_read)


def plan_segments(windows: Windows) -> list[Segment]:
    """Divide a hop where a window ends, and where the buffer is full.

    A full buffer keeps only the frames from the oldest one that a later time reads.
    """
    hop, length = windows.hop, windows.buffer_length
    oldest_times = np.arange(hop)
    for feature in windows.pooled_features:
        np.minimum.at(oldest_times, feature.times, np.subtract(feature.times, feature.max_lag))
    origins = np.minimum.accumulate(oldest_times[::-1])[::-1] // 2 * 2
    segments, begin = [], 0
    while begin < hop:
        origin = int(origins[begin]) if length < hop else 0
        limit = windows.last_hop_length if begin < windows.last_hop_length else hop
        segments.append(Segment(origin, begin, min(origin + length, limit)))
        begin = segments[-1].end
    return segments
