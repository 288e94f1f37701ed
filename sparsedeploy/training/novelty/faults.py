"""Fault injection: training rows as a dead, stuck or wrongly scaled sensor would give them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.network.model import Network
from sparsedeploy.network.novelty import MAX_AXIS_COUNT
from sparsedeploy.network.preprocessing.windows import Windows

UNIT_ERROR = 1e-3  # The gain of a wrong unit, such as g for mg.
SEVERE_GAIN_ERRORS, MILD_GAIN_ERRORS = (0.1, 0.25, 4, 10), (0.5, 2)  # Of wrong range settings.
# The weight of a fault, by the channels that it affects.
ALL_CHANNELS, ONE_SENSOR, ONE_CHANNEL = 1.0, 0.5, 0.1
MAX_VALUE_COUNT, MAX_ROW_COUNT = 2**18, 128  # For each type of fault, to bound the running time.


@dataclass(frozen=True, eq=False)
class Faults:
    """Faulty rows: their `features`, and `weights` that sum to the weight of each type of fault.

    Each type has `row_count` rows. `is_severe` marks the faults of all channels other than
    MILD_GAIN_ERRORS. `is_signal_loss` marks channels that are constant or scaled by UNIT_ERROR.
    `flat_features` are those of rows without any variation: stuck windows, or a table's zeros.
    """

    row_count: int
    flat_features: Array
    features: Array
    weights: Array
    is_severe: Array
    is_signal_loss: Array


def list_sensors(windows: Windows) -> list[list[int]]:
    """The used channels of each possible motion sensor, which has consecutive channels as axes."""
    count, size = len(windows.channels), MAX_AXIS_COUNT
    starts = range(0, max(count - size, 0) + 1, 1 if count % size else size)
    sensors = (
        [c for c in windows.used_channel_indices if start <= c < start + size] for start in starts
    )
    return [channels for channels in sensors if len(channels) > 1]


def simulate_faults(network: Network, X: Array) -> Faults:
    count = np.clip(MAX_VALUE_COUNT // X[0].size, 8, MAX_ROW_COUNT)
    rows = np.random.default_rng(0).permutation(len(X))[:count]
    X = np.asarray(network.source.select(X[rows]))
    faults = [
        (network.transform(faulty), weight / len(X), *flags)
        for faulty, weight, *flags in _inject_faults(network.windows, X)
    ]
    features, *attributes = zip(*faults, strict=True)
    by_row = (np.repeat(values, len(X)) for values in attributes)
    flat = 0 * X + (X[:, :1] if network.windows else 0)
    return Faults(len(X), network.transform(flat), np.concatenate(features), *by_row)


def _inject_faults(windows: Windows | None, X: Array) -> Iterator[tuple[Array, float, bool, bool]]:
    """Yield (rows, weight, is_severe, is_signal_loss) for each type of fault."""
    if windows is None:
        yield from ((X * gain, ALL_CHANNELS, True, True) for gain in (0, UNIT_ERROR))
        return
    used = windows.used_channel_indices
    scopes = [(ALL_CHANNELS, used)]
    if len(windows.channels) % MAX_AXIS_COUNT == 0:
        scopes += [(ONE_SENSOR, axes) for axes in list_sensors(windows) if axes != used]
    scopes += [(ONE_CHANNEL, [channel]) for channel in used if len(used) > 1]
    # A disconnected sensor gives about one count of noise.
    noise = windows.convert_to_samples(np.random.default_rng(0).integers(-1, 2, X.shape))
    for weight, channels in scopes:
        mask = np.isin(np.arange(len(windows.channels)), channels)
        is_global = weight == ALL_CHANNELS
        yield np.where(mask, 0, X), weight, is_global, True
        yield np.where(mask, X[:, :1], X), weight, is_global, True
        if weight > ONE_CHANNEL:
            yield np.where(mask, X * UNIT_ERROR, X), weight / 2, is_global, True
            for readings in (noise, *(X * gain for gain in SEVERE_GAIN_ERRORS)):
                yield np.where(mask, readings, X), weight / 2, is_global, False
            for gain in MILD_GAIN_ERRORS:
                yield np.where(mask, X * gain, X), weight / 2, False, False
