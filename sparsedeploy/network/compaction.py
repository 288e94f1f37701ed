"""Dead-unit and dead-input elimination, which leaves every prediction unchanged."""

from dataclasses import replace
from typing import Any

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.network.layers import Dense, Layer
from sparsedeploy.network.model import Network
from sparsedeploy.network.preprocessing.steps import prune_pipeline


def compact(network: Network) -> Network:
    """Return an equivalent network without dead units and unused inputs.

    A unit with no incoming weight is a constant, which is folded into the next layer's bias. A
    unit or input with no outgoing weight is removed. Constants propagate only forwards and
    liveness only backwards, so one pass in each direction reaches the fixed point.

    Parameters
    ----------
    network : Network
        The model, which is not changed.

    Returns
    -------
    Network
        Its ``training["removed_inputs"]`` names the inputs that it no longer needs.
    """
    layers: list[Layer] = list(network.layers)
    if switch := network.switch:
        if not switch.gate.n_weights:
            constant = Dense(np.zeros((switch.n_inputs, len(switch.experts))), switch.gate.bias)
            switch = replace(switch, gate=constant)
        layers = [switch.experts[0] if len(switch.experts) == 1 else switch]
    else:
        layers = list(_compact_dense(network.dense_layers))
    used, detector = layers[0].get_used_inputs(), network.novelty_detector
    if (adapter := network.adapter) and adapter.discriminant:
        used[adapter.discriminant.features] = True
    if detector:
        used[detector.features] = True
        detector = detector.take_features(used)
    layers[0] = layers[0].take_inputs(used)
    steps = prune_pipeline(network.preprocessing, used)
    compacted = replace(
        network,
        preprocessing=steps,
        layers=tuple(layers),
        novelty_detector=detector,
        adapter=adapter and adapter.take_features(used),
    )

    training, retained_names = network.training.copy(), set(compacted.inputs)
    original_inputs = network.source.columns
    training.setdefault("before", network.counts | {"inputs": len(original_inputs)})
    removed = [name for name in original_inputs if name not in retained_names]
    training["removed_inputs"] = list(dict.fromkeys(training.get("removed_inputs", []) + removed))
    return replace(compacted, training=training)


def select_retained_inputs(network: Network, compacted: Network, table: Any) -> Array:
    """Return the columns of `table`, an input of `network`, that `compacted` takes."""
    X, retained_names = network.source.select(table), set(compacted.source.columns)
    is_retained = [name in retained_names for name in network.source.columns]
    return X if all(is_retained) else X[:, is_retained]


def _compact_dense(layers: list[Dense]) -> list[Dense]:
    for index in range(len(layers) - 1):
        layer, next_layer = layers[index : index + 2]
        constant = np.count_nonzero(layer.weights, axis=0) == 0
        values = layer(np.zeros((1, layer.n_inputs)))[0] * constant
        weights = next_layer.weights * ~constant[:, None]
        bias = next_layer.bias + values @ next_layer.weights
        layers[index + 1] = replace(next_layer, weights=weights, bias=bias)
    for index in reversed(range(len(layers) - 1)):
        layer, next_layer = layers[index : index + 2]
        keep = next_layer.get_used_inputs()
        n_linear = int(keep[layer.n_activated :].sum())
        layers[index] = Dense(layer.weights[:, keep], layer.bias[keep], layer.activation, n_linear)
        layers[index + 1] = next_layer.take_inputs(keep)
    # If one hidden layer is empty, the output is constant and equals the last bias.
    if any(layer.n_outputs == 0 for layer in layers):
        return [Dense(np.zeros((layers[0].n_inputs, layers[-1].n_outputs)), layers[-1].bias)]
    return layers
