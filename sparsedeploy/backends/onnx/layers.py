"""The layers as ONNX nodes."""

from dataclasses import replace

import numpy as np

from sparsedeploy.backends.onnx.nodes import Graph, Tensor
from sparsedeploy.network.layers import Dense, Layer, Quadratic, Switch


def add_layer(graph: Graph, layer: Layer, tensor: Tensor) -> Tensor:
    if isinstance(layer, Switch):
        return _add_switch(graph, layer, tensor)
    return _add_dense(graph, layer, tensor)


def _add_dense(graph: Graph, layer: Dense, tensor: Tensor) -> Tensor:
    """A sigmoid is computed as a scaled tanh, whose zero-centered values reduce cancellation."""
    activation = layer.activation if layer.n_activated else "identity"
    split = layer.n_outputs if activation == "identity" else layer.n_activated
    half = 0.5 if activation == "sigmoid" else 1.0
    result = graph.add_affine(tensor, half * layer.weights[:, :split], half * layer.bias[:split])
    if activation != "identity":
        result = graph("Relu" if activation == "relu" else "Tanh", result)
    if split < layer.n_outputs:
        linear = graph.add_affine(tensor, layer.weights[:, split:], layer.bias[split:])
        result = graph("Concat", result, linear, axis=1)
    factor = np.where(np.arange(layer.n_outputs) < split, half, 1)
    return Tensor(result, factor, 1 - factor)


def _add_switch(graph: Graph, switch: Switch, tensor: Tensor) -> Tensor:
    """Add a gate and its experts. Except in the plain form, also add the tensor `cluster`."""
    if isinstance(switch.gate, Quadratic):
        logits = _add_quadratic(graph, switch.gate, tensor)
    else:
        logits = graph.add_affine(tensor, switch.gate.weights, switch.gate.bias)
    if graph.is_double:  # Subtracting the maximum preserves the differences in float32.
        logits = graph.cast_to_float32(graph("Sub", logits, graph("ReduceMax", logits, axes=[1])))
    if not graph.is_plain:
        graph.cluster = graph("ArgMax", logits, axis=1, keepdims=0, name="cluster")
    if switch.rule == "hard":
        memberships = graph.encode_argmax(logits)
    else:
        memberships = graph.cast_to_precision(graph("Softmax", logits, axis=1))
    experts, count = switch.stacked_experts, len(switch.experts)
    expert_outputs = graph.add_affine(tensor, experts.weights, experts.bias)
    # Repeat each membership for each response of its expert, multiply, and sum over the experts.
    memberships = graph("MatMul", memberships, np.repeat(np.eye(count), switch.n_outputs, axis=1))
    summing = np.tile(np.eye(switch.n_outputs), (count, 1))
    mixture = graph("MatMul", graph("Mul", expert_outputs, memberships), summing)
    return Tensor.from_unscaled(mixture, switch.n_outputs)


def _add_quadratic(graph: Graph, gate: Quadratic, tensor: Tensor) -> str:
    gate = replace(
        gate,
        means=(gate.means - tensor.shift) / tensor.scale,
        precisions=gate.precisions * tensor.scale**2,
        projections=gate.projections * tensor.scale,
    )
    logits = graph.add_constant(gate.bias[None])
    for k, column in enumerate(np.eye(gate.n_outputs) / 2):
        deviations = graph("Sub", tensor.x, gate.means[k])
        terms = [(deviations, -gate.precisions[k])]
        if rank := len(gate.projections[k]):
            terms.append((graph("MatMul", deviations, gate.projections[k].T), np.ones(rank)))
        for values, weights in terms:
            contribution = graph("MatMul", graph("Mul", values, values), np.outer(weights, column))
            logits = graph("Add", contribution, logits)
    return logits
