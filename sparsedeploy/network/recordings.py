"""Tables of samples: recording boundaries and imputation.

`recordings` has a value for each row, which changes where a new recording starts. None means
a single recording.
"""

from collections.abc import Sequence

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.errors import require


def find_recording_edges(row_count: int, recordings: Array | None) -> Array:
    """The first row of each recording, and then the number of rows."""
    if recordings is None:
        return np.array([0, row_count])
    recordings = np.asarray(recordings)
    require(
        len(recordings) == row_count,
        f"recordings has {len(recordings):,} values for {row_count:,} rows",
    )
    return np.concatenate([[0], np.flatnonzero(recordings[1:] != recordings[:-1]) + 1, [row_count]])


def impute_missing_samples(
    samples: Array, recordings: Array | None, channels: Sequence[str]
) -> Array:
    """Replace NaN with the previous reading of its recording, as a sensor's register would.

    NaN at the start of a recording takes the first reading.
    """
    if np.isfinite(samples).all():
        return samples
    columns = [
        _impute_channel(column, recordings, name)
        for column, name in zip(samples.T, channels, strict=True)
    ]
    return np.column_stack(columns)


def _impute_channel(samples: Array, recordings: Array | None, channel: str) -> Array:
    require(not np.isinf(samples).any(), f"channel {channel!r} holds an infinity")
    present_rows = np.flatnonzero(~np.isnan(samples))
    edges = find_recording_edges(len(samples), recordings)
    first_readings = np.append(present_rows, len(samples))[
        np.searchsorted(present_rows, edges[:-1])
    ]
    empty_recordings = np.flatnonzero(first_readings >= edges[1:]) + 1
    require(
        not len(empty_recordings),
        f"channel {channel!r} has no reading in recording {empty_recordings[:1].sum()}",
    )
    sources = np.zeros(len(samples), dtype=int)
    sources[present_rows], sources[edges[:-1]] = present_rows, first_readings
    return samples[np.maximum.accumulate(sources)]
