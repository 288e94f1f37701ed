"""The operation counts of a stream and its window features, which guide feature selection."""

from collections import ChainMap
from collections.abc import Hashable, Sequence

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.costs import COST_TABLES, CYCLES, FLASH, RAM, OperationCounts, price_operations
from sparsedeploy.estimators.windows.sampling import crosses_hops
from sparsedeploy.network.preprocessing.band_features import BandFeature
from sparsedeploy.network.preprocessing.window_features import (
    WindowFeature,
    compute_history_lengths,
)
from sparsedeploy.network.preprocessing.windows import Windows

_FRAME_POOLING_FACTOR = 1.7  # Cycles of pooling frame by frame, relative to pooling a whole hop.


def _pools_each_frame(windows: Windows, block_size: int) -> bool:
    """Whether frames are pooled one at a time, rather than by loops over a hop or a buffer."""
    # Before any feature is selected, the geometry decides whether lags may cross hops.
    may_cross = windows.crosses_hops if windows.units else crosses_hops(windows.window, windows.hop)
    return may_cross or (block_size > 0 and not windows.buffer_length)


def count_feature_operations(
    feature: WindowFeature, windows: Windows, block_size: int
) -> OperationCounts:
    """Count one feature's operations per hop. The sample history is shared, and is excluded.

    Unless the buffer holds a hop, the C has a second form of the feature, for other block sizes.
    """
    counts: dict[str, float] = {
        "integer_logarithm": feature.pool == "magnitude",
        "hop_merge": feature.n_hops - 1,
        "state_byte": 4 * windows.n_hops,
    }
    if isinstance(feature, BandFeature):
        return counts | _count_band_operations(feature, windows, block_size)
    per_frame = _pools_each_frame(windows, block_size)
    has_second_form = windows.buffer_length < windows.hop and not _pools_each_frame(windows, 0)
    sample_count = len(feature.times) * (_FRAME_POOLING_FACTOR if per_frame else 1)
    return counts | {
        "window_feature": 1,
        "tap_code": feature.n_taps,
        "second_tap_code": feature.n_taps * has_second_form,
        "tap_sample": feature.n_taps * sample_count,
        f"pool_{feature.pool}": sample_count,
        "vector_norm": feature.norm_count * sample_count,
        "frame_feature": windows.hop * per_frame,
    }


def _count_band_operations(
    band: BandFeature, windows: Windows, block_size: int
) -> dict[str, float]:
    """Each segment of a hop checks the band's table row, and filters if the two overlap."""
    shape, output_count = band.shape, len(band.times)
    segment_length = windows.hop
    if block_size and windows.buffer_length < windows.hop:
        length = max(windows.buffer_length, windows.get_min_band_buffer(0))
        segment_length = max(length - windows.max_lag, 1)
    input_count = output_count * shape.span
    if 1 < shape.decimation <= band.stride:  # Overlapping outputs share their sums of inputs.
        ring_count = output_count * shape.length * (2 if shape.envelope_lag else 4)
        input_count = min(input_count, shape.span + (output_count - 1) * band.stride + ring_count)
    has_simd = len(windows.channels) == 1 and not shape.envelope_lag
    input_operation = "band_simd_input" if has_simd else "band_input"
    return {
        "band_feature": 1,
        "band_check": -((band.start - windows.hop) // segment_length),
        "band_segment": min(output_count, 1 + (band.stop - band.start - 1) // segment_length),
        "band_output": output_count,
        "band_weight": output_count * shape.length,
        "band_decimated_weight": output_count * shape.length * (shape.decimation > 1),
        "band_envelope_input" if shape.envelope_lag else input_operation: input_count,
    }


def estimate_shared_flash(feature: WindowFeature, dialect: str) -> dict[Hashable, float]:
    """The bytes of code and constants that features share, by a key that identifies each part."""
    if not isinstance(feature, BandFeature):
        return {}
    return {
        feature.shape: COST_TABLES[dialect]["band_shape_code"].flash,
        (feature.shape, feature.weights): 2 * len(feature.weights),
    }


def estimate_feature_costs(
    features: Sequence[WindowFeature],
    windows: Windows,
    dialect: str,
    weight_count: int = 0,
    block_size: int = 0,
) -> Array:
    """Return a row of (flash, RAM, cycles per hop) for each feature and its `weight_count` weights.

    Each call of NAME_stream_push passes `block_size` frames, or with 0 a whole hop.
    """
    counts = (count_feature_operations(feature, windows, block_size) for feature in features)
    costs = np.reshape([price_operations(row, dialect) for row in counts], (-1, 3))
    return costs + price_operations({"weight": weight_count}, dialect)


def estimate_frame_cycles(windows: Windows, dialect: str, block_size: int) -> float:
    """Return the additional cycles per hop of a stream that is not pooled in the caller's block."""
    call_count = -(-windows.hop // block_size) if 0 < block_size < windows.hop else 0
    value_count = windows.hop * len(windows.channels) * bool(call_count)
    if _pools_each_frame(windows, block_size):
        counts = {"frame": windows.hop, "frame_call": call_count}
    elif block_size == 1:
        counts = {"buffered_frame": call_count, "buffered_count": value_count}
    else:
        counts = {"buffered_block": call_count, "buffered_block_count": value_count}
    return price_operations(counts, dialect)[CYCLES]


def estimate_stream_cost(windows: Windows, dialect: str, block_size: int = 0) -> Array:
    """Return flash, RAM and cycles per hop, from the samples to the first layer's inputs."""
    features = windows.pooled_features
    cost = price_operations({"stream_call": 1, "buffer_code": windows.buffer_length > 0}, dialect)
    cost += estimate_feature_costs(features, windows, dialect, 0, block_size).sum(axis=0)
    cost[CYCLES] += estimate_frame_cycles(windows, dialect, block_size)
    shared_parts = ChainMap(*(estimate_shared_flash(feature, dialect) for feature in features))
    cost[FLASH] += sum(shared_parts.values())
    history_length = compute_history_lengths(features, len(windows.channels)).sum()
    cost[RAM] += 2 * (windows.buffer_length * len(windows.channels) or history_length)
    return cost
