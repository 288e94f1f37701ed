"""Simulation of `NAME_stream_push` on a recording."""

from dataclasses import replace
from typing import Any

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.fixed import simulator
from sparsedeploy.fixed.network import IntNetwork
from sparsedeploy.fixed.stream import IntStream
from sparsedeploy.network.window_view import WindowView


def run_stream(network: IntNetwork, counts: Array) -> simulator.SimulationResult:
    """Return one row per window of a recording of int16 frames, with the postprocessed class."""
    windows = network.source.windows
    assert windows is not None
    # Sentinels are not applied, since the C stream has none.
    starts = np.arange(0, len(counts) - windows.window + 1, windows.hop)
    # For |count| <= 2**15, the round trip through float32 is exact.
    samples = windows.convert_to_samples(counts).astype(np.float32)
    run = run_windows(network, WindowView(samples, starts, windows.window))
    run = replace(run, unknown=run.unknown | (run.status < 0))  # Saturation gives NAME_UNKNOWN.
    return replace(run, index=network.source.postprocess_decisions(run.index))


def run_windows(
    network: IntNetwork, X: Any, recordings: Array | None = None
) -> simulator.SimulationResult:
    """Simulate consecutive windows, with a periodic model's tracker."""
    if (tracker := network.source.rate_tracker) and isinstance(network.encoder, IntStream):
        features = tracker.track_features(network.encoder.windows, X, recordings)
        return simulator.run_encoded(network, *network.encoder.rescale(features))
    return simulator.run_network(network, X)


def get_push_results(network: IntNetwork, run: simulator.SimulationResult) -> Array:
    """Return the results of `NAME_stream_push`, in which a status never replaces an event."""
    detector = network.source.event_detector
    is_replaced = run.unknown & (run.index == detector.background) if detector else run.unknown
    return np.where(is_replaced, simulator.UNKNOWN, run.index)
