"""The preprocessing steps as ONNX nodes: one registered function for each step."""

from functools import singledispatch
from typing import Any

import numpy as np

from sparsedeploy.backends.onnx.nodes import Graph, Tensor
from sparsedeploy.backends.onnx.windows import print_windows
from sparsedeploy.network.preprocessing.base import Step
from sparsedeploy.network.preprocessing.columns import Clip, Indicators, Logarithm
from sparsedeploy.network.preprocessing.features import FLOAT32_MAX, Features
from sparsedeploy.network.preprocessing.rows import RowScaling
from sparsedeploy.network.preprocessing.steps import Pipeline
from sparsedeploy.network.preprocessing.windows import Windows


def add_preprocessing(graph: Graph, pipeline: Pipeline) -> tuple[Tensor, str]:
    """Return the first layer's inputs, and a float32 column to add to the outputs.

    That column is NaN for the rows with a value that the graph cannot process, and else 0.
    """
    source, *steps = pipeline
    tensor, invalid_rows = _add_source(source, graph, is_last=not steps)
    for step in steps if len(tensor.scale) else ():
        tensor = _add_step(step, graph, tensor)
    return tensor, invalid_rows


@singledispatch
def _add_source(source: Any, graph: Graph, *, is_last: bool) -> tuple[Tensor, str]:
    """The default is for `Features`."""
    if not source.names:  # Runtimes mishandle empty products, so supply a column of zeros.
        zeros = graph("Pad", "X", graph.add_constant([0, 0, 0, 1], np.int64))
        return Tensor.from_unscaled(graph.cast_to_precision(zeros), 0), zeros
    # Centring preserves digits before a product, but loses those of small values before a log.
    tensor = _add_imputation(graph, source, centred=is_last)
    if graph.is_plain:
        marks = graph("Mul", "X", 1 / source.n_inputs)
    else:
        marks = graph("ThresholdedRelu", graph("Abs", "X"), alpha=FLOAT32_MAX)
    total = graph("MatMul", marks, graph.add_float32_constant(np.ones((source.n_inputs, 1))))
    return tensor, graph("Sub", total, total)


@_add_source.register
def _(source: Windows, graph: Graph, *, is_last: bool) -> tuple[Tensor, str]:
    return print_windows(graph, source)


def _add_imputation(graph: Graph, source: Features, *, centred: bool) -> Tensor:
    centre = source.fill.astype(np.float32) * centred
    x = graph.cast_to_precision("X")
    x = graph("Sub", x, centre) if centred else x
    fill, mask = source.fill - centre, source.uses_sentinels
    if graph.is_plain:
        for sentinel in source.missing:
            matches = graph.is_zero(graph("Sub", "X", [sentinel]))
            x = graph.select_values(matches if mask.all() else graph("Mul", matches, mask), fill, x)
    elif centred and not (graph.is_double or source.missing):
        # "x if x > alpha, else 0" sends NaN to the centre, several times faster than Where does.
        x = graph("ThresholdedRelu", x, alpha=-FLOAT32_MAX)
    else:
        missing = graph("IsNaN", "X")
        for sentinel in source.missing:
            values = sentinel if mask.all() else np.where(mask, sentinel, np.nan)
            missing = graph("Or", missing, graph("Equal", "X", graph.add_float32_constant(values)))
        x = graph("Where", missing, fill, x)
    return Tensor(x, 1 / source.scale, (centre - source.center) / source.scale)


@singledispatch
def _add_step(step: Step, graph: Graph, tensor: Tensor) -> Tensor:
    raise NotImplementedError(f"{type(step).__name__} has no ONNX form")


@_add_step.register
def _(step: Features, graph: Graph, tensor: Tensor) -> Tensor:
    centre = step.mean.astype(np.float32)
    x = graph("Sub", graph.apply_scaling(tensor), centre)
    return Tensor(x, 1 / step.scale, (centre - step.center) / step.scale)


@_add_step.register
def _(step: Clip, graph: Graph, tensor: Tensor) -> Tensor:
    """`limit +- relu(+-(x - limit))` is exact for a clipped value of any magnitude."""
    x = graph.apply_scaling(tensor)
    if step.has_lower.any():
        lower = step.lower * step.has_lower
        clipped = graph("Add", graph("Relu", graph("Sub", x, lower)), lower)
        x = graph.select_values(step.has_lower, clipped, x)
    if step.has_upper.any():
        upper = step.upper * step.has_upper
        clipped = graph("Sub", upper, graph("Relu", graph("Sub", upper, x)))
        x = graph.select_values(step.has_upper, clipped, x)
    return Tensor.from_unscaled(x, step.n_outputs)


@_add_step.register
def _(step: Logarithm, graph: Graph, tensor: Tensor) -> Tensor:
    x, logged = graph.apply_scaling(tensor), step.floor > 0
    floor = np.where(logged, step.floor, 1)
    logs = graph("Log", graph("Add", graph("Relu", graph("Sub", x, floor)), floor))
    x = logs if logged.all() else graph.select_values(logged, logs, x)
    return Tensor.from_unscaled(x, step.n_outputs)


@_add_step.register
def _(step: Indicators, graph: Graph, tensor: Tensor) -> Tensor:
    x = graph.gather_indices(graph.apply_scaling(tensor), step.source)
    matches = graph.is_zero(graph("Sub", x, step.level))
    return Tensor.from_unscaled(graph.select_values(step.level >= 0, matches, x), step.n_outputs)


@_add_step.register
def _(step: RowScaling, graph: Graph, tensor: Tensor) -> Tensor:
    x, scaled = graph.apply_scaling(tensor), step.scaled[step.kept]
    count, kept = int(step.members.sum()), graph.gather_indices(x, np.flatnonzero(step.kept))
    if not scaled.any():
        return Tensor.from_unscaled(kept, step.n_outputs)
    members, values = graph.gather_indices(x, np.flatnonzero(step.members)), kept
    if step.method == "snv":
        # Subtracting the first member makes a constant row exactly 0, and avoids cancellation.
        first = graph.gather_indices(members, [0])
        members, values = graph("Sub", members, first), graph("Sub", values, first)
    divisor = graph("MatMul", members, np.full((count, 1), 1 / count))
    if step.method == "snv":
        deviations, values = graph("Sub", members, divisor), graph("Sub", values, divisor)
        squares = graph("Mul", deviations, deviations)
        divisor = graph("Sqrt", graph("MatMul", squares, np.full((count, 1), 1 / (count - 1))))
    usable = graph.is_positive(divisor)
    values = graph("Mul", values, graph("Div", usable, graph.select_values(usable, divisor, [1.0])))
    values = values if scaled.all() else graph.select_values(scaled, values, kept)
    return Tensor.from_unscaled(values, step.n_outputs)
