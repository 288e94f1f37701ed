"""The heads as ONNX nodes: one registered function for each head."""

from functools import singledispatch
from typing import Any

import numpy as np
from onnx import TensorProto

from sparsedeploy.backends.onnx.nodes import Graph
from sparsedeploy.network.heads import AnomalyHead, ClassificationHead, Head, RegressionHead


@singledispatch
def add_head(head: Head, graph: Graph, scores: str) -> None:
    """Add the head's outputs. `scores` is float32, with NaN in an invalid row."""
    raise NotImplementedError(f"{type(head).__name__} has no ONNX form")


@add_head.register
def _(head: ClassificationHead, graph: Graph, scores: str) -> None:
    """Add `label`, except to a plain graph, and `probabilities`."""
    probabilities = graph("Softmax", scores, axis=1, name="probabilities")
    if not graph.is_plain:
        ranks = scores
        if head.threshold is not None:
            is_positive = np.arange(head.class_count) == head.positive
            positive = graph.gather_indices(probabilities, [head.positive])
            below = graph("Less", positive, graph.add_float32_constant(head.threshold))
            first, last = (graph.add_float32_constant(rank * is_positive) for rank in (2, -2))
            ranks = graph("Add", probabilities, graph("Where", below, last, first))
        is_invalid = graph("IsNaN", graph("ReduceSum", probabilities, axes=[1], keepdims=0))
        best = graph("ArgMax", ranks, axis=1, keepdims=0)
        _add_label_output(graph, "label", head.labels, best, is_invalid)
    graph.declare_output(probabilities, head.class_count)


@add_head.register
def _(head: RegressionHead, graph: Graph, scores: str) -> None:
    """Add `variable`, and `cluster` if the graph computes it."""
    graph.declare_output(graph("Identity", scores, name="variable"), len(head.outputs))
    if graph.cluster:
        graph.declare_output(graph.cluster, data_type=TensorProto.INT64)


@add_head.register
def _(head: AnomalyHead, graph: Graph, scores: str) -> None:
    """Add `label`, `anomaly_score` and `anomaly_source`; a plain graph has only the score."""
    residuals = scores
    if head.centers:
        centers = np.array(head.centers)
        operands = centers.T, -np.square(centers).sum(axis=1)[None] / 2, centers
        weights, bias, values = map(graph.add_float32_constant, operands)
        nearest = graph.encode_argmax(graph("Gemm", residuals, weights, bias))
        residuals = graph("Sub", residuals, graph("MatMul", graph.cast_to_float32(nearest), values))
    squares = graph("Mul", residuals, residuals)
    mean = graph("ReduceMean", squares, axes=[1], keepdims=int(graph.is_plain))
    score = graph("Sqrt", mean, name="anomaly_score")
    if graph.is_plain:
        graph.declare_output(score, 1)  # Small runtimes may lack tensors of rank 1.
        return
    is_invalid = graph("IsNaN", score)
    is_normal = graph("Less", score, graph.add_float32_constant(head.threshold))
    class_index = graph("Cast", graph("Not", is_normal), to=TensorProto.INT64)
    _add_label_output(graph, "label", head.outputs, class_index, is_invalid)
    graph.declare_output(score)
    largest = graph("ArgMax", squares, axis=1, keepdims=0)
    _add_label_output(graph, "anomaly_source", head.sources, largest, is_invalid)


def add_interval_outputs(graph: Graph, head: Head, sums: str, nan_if_invalid: str) -> None:
    """Add any `low` and `high` around the last layer's `sums`, by cluster or by their envelope."""
    if (interval := head.interval) is None:
        return
    start, stop = (graph("Relu", graph("Sub", sums, knot)) for knot in interval.knots)
    scales = graph("Add", graph("Mul", graph("Sub", start, stop), interval.slopes), [1.0])
    for end, name in enumerate(("low", "high")):
        quantiles: Any = interval.envelope[end]
        if graph.cluster:
            quantiles = graph("Gather", interval.quantiles[:, end], graph.cluster)
        bound = graph("Add", sums, graph("Mul", scales, quantiles))
        bound = graph.cast_to_float32(graph("Exp", bound) if head.log else bound)
        graph.declare_output(graph("Add", bound, nan_if_invalid, name=name), len(head.outputs))


def _add_label_output(graph: Graph, name: str, labels: Any, index: str, is_invalid: str) -> None:
    """An invalid row gets a value of the labels' type that is no label; or the second Boolean."""
    invalid_label = {"U": "", "f": np.nan, "b": labels[-1]}.get(np.array(labels).dtype.kind)
    table = np.array([*labels, min(*labels, 0) - 1 if invalid_label is None else invalid_label])
    index = graph("Where", is_invalid, graph.add_constant(len(labels), np.int64), index)
    values = graph.add_constant(table, object if table.dtype.kind == "U" else table.dtype)
    graph("Gather", values, index, name=name)
    graph.declare_output(name, data_type=graph.constants[-1].data_type)
