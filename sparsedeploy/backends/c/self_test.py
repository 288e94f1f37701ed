"""The synthetic inputs and expected results of `NAME_self_test`."""

from functools import reduce
from itertools import accumulate
from typing import Any

import numpy as np

from sparsedeploy.fixed import probes, simulator
from sparsedeploy.fixed.network import IntNetwork
from sparsedeploy.fixed.replay import get_push_results, run_stream
from sparsedeploy.network.preprocessing.windows import Windows

_MAX_CLASSES, _MAX_CLUSTERS = 2, 8  # Classes share their code; clusters do not.
# A linear congruential generator draws the stream's counts, and hashes the results.
_MULTIPLIER, _INCREMENT = 1664525, 1013904223
_MAX_BLOCK_COUNTS = 512  # Limits the stack usage.
_TESTED_HOPS = 2


def build_self_test_context(network: IntNetwork) -> dict[str, Any]:
    windows = network.source.windows
    return _build_stream_test(network, windows) if windows else _build_row_test(network)


def _build_stream_test(network: IntNetwork, windows: Windows) -> dict[str, Any]:
    """Use uniform noise at the amplitude that saturates the fewest features."""
    width, block = len(windows.channels), windows.hop
    if block * width > _MAX_BLOCK_COUNTS:
        block = max(1, _MAX_BLOCK_COUNTS // width)
    n_blocks = -(-(windows.window + _TESTED_HOPS * windows.hop) // block)
    states = accumulate([_INCREMENT] * (n_blocks * block * width), _advance_state)
    draws = np.array(list(states)).reshape(-1, width)
    noises = {bits: (draws >> 32 - bits) - 2 ** (bits - 1) for bits in range(2, 17)}
    units = windows(windows.convert_to_samples(np.array([*noises.values()])[:, : windows.window]))
    low, high = network.encoder.limits
    bits = [*noises][((units > low) & (units < high)).sum(axis=1).argmax()]
    run = run_stream(network, noises[bits].astype(np.int16))
    results = np.c_[get_push_results(network, run), run.scores]
    return {
        "test_generator": (_MULTIPLIER, _INCREMENT),
        "test_bits": bits,
        "test_block": block,
        "test_frames": len(draws),
        "test_hash": reduce(_advance_state, results.ravel().tolist(), 0),
    }


def _advance_state(state: int, value: int) -> int:
    return (state * _MULTIPLIER + value) % 2**32


def _build_row_test(network: IntNetwork) -> dict[str, Any]:
    """Use one row for each of a few classes or clusters, and one row that saturates."""
    typical = probes.generate_typical_rows(network.source)[::2][:128].astype(np.float32)
    first_indices = np.unique(simulator.run_network(network, typical).index, return_index=True)[1]
    first_indices = first_indices[: _MAX_CLUSTERS if network.switch else _MAX_CLASSES]
    extreme = probes.generate_extreme_rows(network.source)[2]
    rows = np.vstack([typical[first_indices], extreme], dtype=np.float32)
    run = simulator.run_network(network, rows)
    return {
        "test_inputs": rows.view(np.uint32).ravel().tolist(),
        "test_expected": np.c_[run.status, run.index, run.scores].tolist(),
    }
