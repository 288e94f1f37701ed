"""The schedule of a stream's C: loops over a hop or a segment of one, or branches for a frame."""

import re
from functools import partial
from typing import Any

from sparsedeploy.backends.c import bands, buffer, schedule
from sparsedeploy.backends.cores import select_dialects
from sparsedeploy.network.preprocessing.band_features import BandFeature
from sparsedeploy.network.preprocessing.window_features import LOG_BITS, compute_history_lengths
from sparsedeploy.network.preprocessing.windows import Windows

MAX_LINE_LENGTH = 100


class StreamSchedule:
    """What the stream's templates print."""

    def __init__(self, windows: Windows, optimize: str, has_simd: bool) -> None:
        self.features = features = windows.pooled_features
        self.tap_indices = [k for k, f in enumerate(features) if not isinstance(f, BandFeature)]
        hop, channel_count, indices = windows.hop, len(windows.channels), self.tap_indices
        has_loops = windows.has_bands or (
            optimize == "speed" and bool(features) and not windows.crosses_hops
        )
        self.buffer_length = windows.buffer_length if has_loops else 0
        self.buffers_hop = self.buffer_length == hop
        self.frame_copy = buffer.plan_frame_copy(features, channel_count)
        self.segments = buffer.plan_segments(windows) if self.buffer_length else []
        self.has_segments = len(self.segments) > 1

        # The loops over a whole hop. If a window ends within the buffered hop, a first part has
        # the features whose times all precede that.
        parts = [indices] if has_loops else []
        if self.buffers_hop and self.has_segments:
            early = [k for k in indices if features[k].times[-1] < windows.last_hop_length]
            parts = [early, [k for k in indices if k not in early]]
        self.hop_parts = [
            schedule.plan_hop_loops(features, part, channel_count, has_simd) for part in parts
        ]
        # The loops over a buffer that is shorter than the hop. Those of the bands serve both.
        self.segment_loops = schedule.plan_scalar_loops(features, indices, share_start=True)
        self.band_loops = bands.plan_band_loops(features, channel_count, optimize)
        self.has_simd = any(part.simd_loops for part in self.hop_parts)
        # Where SIMD code has no scalar fallback, misaligned frames must be buffered.
        self.needs_alignment = (self.has_simd and self.buffers_hop) or any(
            loop.loads_words for loop in self.band_loops
        )

        # Without a buffer, frames are pooled one at a time, and lags read ring buffers.
        unbuffered = () if self.buffer_length else features
        self.branches = schedule.plan_branches(unbuffered, hop)
        lengths = compute_history_lengths(unbuffered, channel_count).tolist()
        self.history_lengths = {channel: length for channel, length in enumerate(lengths) if length}


def build_stream_context(
    windows: Windows | None, optimize: str, core: str | None, chip: str | None
) -> dict[str, Any]:
    """The stream's template variables; none for a table model."""
    if windows is None:
        return {}
    return {
        "stream": StreamSchedule(windows, optimize, "dsp" in select_dialects(core, chip)),
        "log_bits": LOG_BITS,
        # A positive first term needs no negation.
        "sort_taps": partial(sorted, key=lambda tap: tap[2] < 0),
        "wrap_statement": _wrap_statement,
    }


def _wrap_statement(statement: str, indent: int) -> str:
    """Break a statement between its terms, so that it fits MAX_LINE_LENGTH after `indent`."""
    lines = [" " * indent]
    for term in re.split(r"(?<=\))(?= [-+] )|(?<=\),)", statement):
        if len(lines[-1] + term) > MAX_LINE_LENGTH and lines[-1].strip():
            lines.append(" " * (indent + 3))
        lines[-1] += term
    return "\n".join(lines).lstrip()
