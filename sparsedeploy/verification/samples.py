"""Synthetic inputs for the compiled C, for worst-case timing and for stress tests."""

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.fixed import probes, simulator
from sparsedeploy.fixed.network import IntNetwork
from sparsedeploy.fixed.parameters import INT32_MAX
from sparsedeploy.fixed.preprocessing.floats import MAX_DECIMALS
from sparsedeploy.fixed.preprocessing.steps import MISSING_READING
from sparsedeploy.network.model import Network
from sparsedeploy.network.preprocessing.features import Features
from sparsedeploy.network.preprocessing.ranges import as_float32
from sparsedeploy.network.preprocessing.windows import MAX_COUNT, MIN_COUNT, Windows

_TIMED_MULTIPLICATIONS = 2**14  # Per group of timed rows, since counting cycles is slow.
_INPUT_OVERHEAD = 10  # The cost of encoding one input, in multiplications.
_NOISE_BITS = (9, 3, 5, 7, 11, 13, 15)
_SYNTHETIC_HOPS = 3


def generate_worst_case_rows(network: IntNetwork) -> Array:
    """Cover every branch: each class or cluster, near ties, missing values and saturation.

    Cycles depend on the data only through a few branches, so a large model uses fewer rows.
    """
    model = network.source
    pool = np.vstack([probes.generate_typical_rows(model), probes.generate_outlying_rows(model)])
    run = simulator.run_network(network, pool)
    multiplications = model.counts["weights"] + _INPUT_OVERHEAD * len(model.inputs) + 1
    count = int(np.clip(_TIMED_MULTIPLICATIONS // multiplications, 2, 32))
    selected = [pool[np.unique(run.index, return_index=True)[1]], pool[:count], pool[-count:]]
    # Near ties give every class a non-zero weight, and run every expert under the soft rule.
    logits = model.switch.gate(model.transform(pool)) if model.switch else run.scores
    selected.append(pool[np.argsort(np.ptp(logits, axis=1))[:4]])
    others = [
        probes.generate_corner_rows(model, count),
        probes.generate_extreme_rows(model),
        0 * pool[:1],
    ]
    return as_float32(np.vstack([*selected, *others]))


def choose_decimals(model: Network) -> list[int]:
    """Return 0, and the maximum decimals at which the training ranges fit 32-bit readings."""
    assert isinstance(model.source, Features)
    largest = np.abs([model.source.low, model.source.high]).max(initial=1)
    return [0, int(np.clip(np.log10(INT32_MAX / largest), 1, MAX_DECIMALS))]


def convert_to_readings(rows: Array, decimals: int) -> Array:
    """Convert measurements to the integer readings of `NAME_encode_int`."""
    readings = np.rint(rows.astype(np.float64) * 10.0**decimals).clip(-INT32_MAX, INT32_MAX)
    return np.where(np.isnan(readings), MISSING_READING, readings).astype(np.int32)


def generate_recordings(windows: Windows, seed: int = 0, vote_length: int = 1) -> list[Array]:
    """Return counts of uniform noise at several amplitudes, then of the limits of int16.

    If `vote_length` > 1, a last recording repeats all others for more than 2 * `vote_length`
    windows, so that the vote buffer wraps while the class changes.
    """
    random = np.random.RandomState(seed)
    shape = (windows.window + _SYNTHETIC_HOPS * windows.hop + 1, len(windows.channels))
    noise = [random.randint(-(2**bits), 2**bits, shape) for bits in _NOISE_BITS]
    limits = np.array([MIN_COUNT, MAX_COUNT])
    alternating = np.broadcast_to(limits[np.arange(shape[0]) % 2, None], shape)
    extremes = [
        random.choice(limits, shape),
        alternating,
        *(np.full(shape, limit) for limit in limits),
    ]
    recordings = [counts.astype(np.int16) for counts in (*noise, *extremes)]
    if vote_length > 1:
        frame_count = max(len(recordings) * shape[0], shape[0] + 2 * vote_length * windows.hop)
        recordings.append(np.resize(np.vstack(recordings), (frame_count, shape[1])))
    return recordings
