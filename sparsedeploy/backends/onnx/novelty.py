"""The novelty detector as ONNX nodes."""

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper

from sparsedeploy.backends.onnx.nodes import STEP_SLOPE, Graph, Tensor
from sparsedeploy.network.heads import Head
from sparsedeploy.network.model import Network


def add_novelty_output(
    graph: Graph, network: Network, features: Tensor, scores: str, invalid: str
) -> ValueInfoProto:
    """Add the output `unknown`, which is also set in the rows where `invalid` is NaN."""
    detector, head = network.novelty_detector, network.head
    assert detector
    indices = detector.features
    x = Tensor(
        graph.gather_indices(features.x, indices), features.scale[indices], features.shift[indices]
    )
    reference_count, residual_count, _ = detector.weights.shape
    weights = np.einsum("krt,rtf->fkr", detector.weights, detector.terms[..., None] == indices)
    residuals = graph.add_affine(x, weights.reshape(len(indices), -1), detector.bias.ravel())
    summation = np.repeat(np.eye(reference_count), residual_count, axis=0)
    excess = graph("Gemm", graph("Mul", residuals, residuals), summation, -detector.limits)
    if detector.is_per_class:
        reference = argmax = graph.encode_argmax(scores)
        if detector.follows_threshold and head.threshold is not None:
            reference = _add_thresholded_class(graph, head, reference_count)
        row_sum = np.ones((reference_count, 1))
        excess = graph("MatMul", graph("Mul", excess, reference), row_sum)
    if detector.margin_penalty:
        # max(lowered) - lowered[argmax] is max(detector.margin - the row's margin, 0).
        lowered = graph(
            "Sub", graph.cast_to_precision(scores), graph("Mul", argmax, [detector.margin])
        )
        selector = graph("Sub", graph.encode_argmax(graph.cast_to_float32(lowered)), argmax)
        hinge = graph("MatMul", graph("Mul", selector, lowered), row_sum)
        penalties = detector.margin_penalty / detector.margin * detector.limits[:, None]
        excess = graph("Add", excess, graph("Mul", hinge, graph("MatMul", reference, penalties)))

    violations = []  # (tensor, column count). A column is positive where its bound is violated.
    if len(detector.bounded_features):
        one_hot = (indices[:, None] == detector.bounded_features) * 1.0
        bounds = np.r_[detector.low, -detector.high]
        violations.append(
            (graph.add_affine(x, np.hstack([-one_hot, one_hot]), bounds), len(bounds))
        )
    for bound in detector.norm_bounds:
        axes = graph.add_affine(x, (indices[:, None] == bound.axes) * bound.weights, bound.bias)
        signs = np.tile([-1.0, 1.0], (len(bound.axes), 1))
        bounds = np.array([bound.low**2, -(bound.high**2)])
        violations.append((graph("Gemm", graph("Mul", axes, axes), signs, bounds), len(bounds)))
    for tensor, column_count in violations:
        total = graph("MatMul", graph("Relu", tensor), np.ones((column_count, 1)))
        penalty = graph("Mul", graph.is_positive(total), 2 * detector.limits.max())
        excess = graph("Add", excess, penalty)

    excess = graph("Add", graph.cast_to_float32(excess), invalid)
    if graph.is_plain:
        graph("Add", graph.is_positive(excess), graph("Sub", excess, excess), name="unknown")
        return helper.make_tensor_value_info("unknown", TensorProto.FLOAT, ["N", 1])
    known = graph(
        "Less", graph("Squeeze", excess, axes=[1]), graph.add_float32_constant(1 / STEP_SLOPE)
    )
    graph("Not", known, name="unknown")
    return helper.make_tensor_value_info("unknown", TensorProto.BOOL, ["N"])


def _add_thresholded_class(graph: Graph, head: Head, class_count: int) -> str:
    """The one-hot class after the threshold, without the Boolean tensors that `plain` lacks."""
    one_hot = 1.0 * (np.arange(class_count) == head.positive)
    probabilities = graph.cast_to_precision("probabilities")
    deficit = graph("Gemm", probabilities, -one_hot[:, None], np.float32(head.threshold))
    offsets = graph("Gemm", graph.is_positive(deficit), -4 * one_hot, 2 * one_hot)
    return graph.encode_argmax(graph.cast_to_float32(graph("Add", probabilities, offsets)))
