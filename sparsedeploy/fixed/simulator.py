"""The integer simulator: the specification that the generated C matches bit for bit."""

import math
from dataclasses import dataclass

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.fixed.network import IntNetwork
from sparsedeploy.network.preprocessing.base import Status
from sparsedeploy.network.window_view import WindowView

UNKNOWN = -Status.UNKNOWN  # The result of a row or window that the novelty detector flags.


@dataclass(frozen=True, eq=False)
class SimulationResult:
    """The results of the C functions for each row.

    `status` is from `NAME_encode`, `scores` and `index` are from `NAME_predict`, `values` are the
    probabilities or responses from `NAME_decode`, and `unknown` is from `NAME_is_unknown`.
    """

    status: Array
    scores: Array
    index: Array
    values: Array
    unknown: Array


def predict_integers(
    network: IntNetwork, x: Array, state: Array | None = None
) -> tuple[Array, Array]:
    """Simulate `NAME_predict` on encoded rows; return the scores, and the class or cluster.

    With an adapter's `state`, simulate `NAME_adapter_predict`.
    """
    if (adapter := network.adapter) and state is not None and state["example_count"].any():
        if adapter.discriminant:
            scores = adapter.compute_scores(state, x)
            return scores, network.head.select_class(scores)
        x = adapter.subtract_baseline(state, x)
    scores = x = x.astype(np.int64, copy=False)
    for layer in network.layers:
        scores = layer(scores)
    scores = network.head.compute_scores(scores)
    if network.switch:
        return scores, network.switch.gate(x).argmax(axis=1)
    return scores, network.head.select_class(scores)


def run_encoded(
    network: IntNetwork, x: Array, status: Array, state: Array | None = None
) -> SimulationResult:
    """Simulate the functions that follow the encoder, which returned `x` and `status`."""
    scores, index = predict_integers(network, x, state)
    guard = network.guard
    unknown = guard.is_unknown(x, scores, index, state) if guard else np.zeros(len(x), dtype=bool)
    return SimulationResult(status, scores, index, network.head.decode(scores), unknown)


def split_batches(network: IntNetwork, X: Array | WindowView) -> list[slice]:
    """Split the rows into batches, so that layers fit the cache and windows take little memory."""
    widest = max(max(layer.n_inputs, layer.n_outputs) for layer in network.source.layers)
    size = max(64, min(2**15 // widest, 2**20 // max(math.prod(X.shape[1:]), 1)))
    return [slice(start, start + size) for start in range(0, max(len(X), 1), size)]


def run_network(
    network: IntNetwork, X: Array | WindowView, state: Array | None = None
) -> SimulationResult:
    """Simulate rows of measurements in the order of the network's inputs, or windows."""
    encoded = (network.encoder.encode(X[rows]) for rows in split_batches(network, X))
    return concatenate_records([run_encoded(network, *batch, state) for batch in encoded])


def concatenate_records[Record](records: list[Record]) -> Record:
    """Concatenate each array field of dataclass instances."""
    columns = zip(*(vars(record).values() for record in records), strict=True)
    return type(records[0])(*map(np.concatenate, columns))


def simulate_values(network: IntNetwork, X: Array) -> Array:
    """Return probabilities or responses for rows of measurements."""
    return run_network(network, np.asarray(X)).values.astype(np.float64)
