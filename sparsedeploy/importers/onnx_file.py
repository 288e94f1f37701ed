"""An ONNX chain of dense layers as a Network, checked against onnxruntime."""

import math
from collections.abc import Sequence
from os import PathLike
from typing import Any

import numpy as np
import onnx
import onnxruntime
import pandas as pd
from google.protobuf.message import DecodeError
from onnx import TensorProto
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import confusion_matrix

from sparsedeploy.arrays import Array
from sparsedeploy.errors import CheckError, InputError, require
from sparsedeploy.importers.chain import Chain, sample_rows, start_chain
from sparsedeploy.importers.onnx_graph import (
    FLOAT_TYPES,
    ClassifierOutput,
    match_binary_classifier,
    trace_graph,
)
from sparsedeploy.network.layers import compute_softmax
from sparsedeploy.network.model import Network
from sparsedeploy.task import CLASSIFICATION, REGRESSION, infer_task

# The original's rounding error, relative to its largest output. A misread operator exceeds it.
TOLERANCE, FLOAT16_TOLERANCE = 1e-3, 2e-2
MAX_PERMUTATION_GAIN = 0.1  # In accuracy. A class permutation that gains more is the true order.
INPUT_TYPES = (*FLOAT_TYPES, TensorProto.INT32, TensorProto.INT64)


def from_onnx(
    path: str | PathLike[str],
    X: Any,
    y: Any = None,
    *,
    task: str | None = None,
    classes: Sequence[Any] | None = None,
    graph_output: str | None = None,
) -> Network:
    """Convert an ONNX chain of dense layers. Any other operator is refused by name.

    Scaling and batch normalisation are folded into the weights. The result is compared with
    onnxruntime on the rows of X.

    Parameters
    ----------
    path : str or path
        The ONNX file, as PyTorch, Keras or skl2onnx wrote it.
    X : array or data frame of shape (n_samples, n_features)
        The training rows, with their columns in the model's order. They give the inputs' names,
        ranges and fill values.
    y : array, series or data frame, default=None
        It gives the classes' names, or the responses' names and RMSE.
    task : {"classification", "regression"}, default=None
        What the outputs are, if the graph ends in no Softmax or Sigmoid and y does not show it.
    classes : sequence, default=None
        The class of each output. By default they are the graph's own, or else y's, sorted.
    graph_output : str, default=None
        The name of the output to import. It is required if the graph has several outputs, unless
        they are the logits, probabilities and label of one classifier.

    Returns
    -------
    network : Network
    """
    require(
        task in (None, CLASSIFICATION, REGRESSION),
        f"--task is {task!r}; expected {CLASSIFICATION!r} or {REGRESSION!r}",
    )
    model = _load_model(path)
    if graph_output is not None:
        _prune_graph(model.graph, graph_output)
    constants = {tensor.name for tensor in model.graph.initializer}
    inputs = [tensor for tensor in model.graph.input if tensor.name not in constants]
    names = [tensor.name for tensor in inputs]
    require(
        len(inputs) == 1 or {tuple(_get_shape(tensor)[1:]) for tensor in inputs} == {(1,)},
        f"the graph must take one input, or one for each column, but it takes {names}",
    )
    identity, rows = start_chain(X, names if len(names) > 1 else None)
    if y is not None:
        require(len(y) == len(rows), f"X has {len(rows)} rows, but y has {len(y)}")
    width = sum(math.prod(_get_shape(tensor)[1:]) for tensor in inputs)
    require(
        width in (0, identity.width),
        f"the model takes {width} values, but the data has {identity.width} features; name the "
        "label with --label, exclude a column with --drop, or include one with "
        "--features '*' --features NAME",
    )
    outputs, sample = trace_graph(model, names, identity), identity.features(sample_rows(rows))
    name = _select_output(outputs, sample)
    types = [tensor.data_type for tensor in model.graph.initializer]
    types += [tensor.type.tensor_type.elem_type for tensor in inputs]
    tolerance = FLOAT16_TOLERANCE if TensorProto.FLOAT16 in types else TOLERANCE
    output = outputs[name]
    _check_agreement(output, sample, _run_onnxruntime(model, inputs, name, sample), tolerance)

    if isinstance(output, ClassifierOutput):
        require(task != REGRESSION, f"--task is {task!r}, but the output {name!r} gives classes")
        logits: Chain | None = output.logits
    else:
        logits = _extract_logits(output, y, task if classes is None else CLASSIFICATION)
        if logits is None:
            return output.build_network("imported", rows, y)
    assert logits
    if classes is None:
        graph_labels = (getattr(value, "labels", None) for value in outputs.values())
        classes = _infer_classes(next(filter(None, graph_labels), None), logits(rows), y)
    require(
        len(classes) == logits.width,
        f"the model has {logits.width} classes, but --classes has {len(classes)}",
    )
    return logits.build_network("imported", rows, y, classes)


def _prune_graph(graph: onnx.GraphProto, output: str) -> None:
    """Remove the other outputs, and the nodes that `output` does not depend on."""
    names = [tensor.name for tensor in graph.output]
    require(output in names, f"--graph-output {output!r} is not among the graph's outputs {names}")
    for index in reversed(range(len(names))):
        if names[index] != output:
            del graph.output[index]
    required = {output}
    for index, node in reversed(list(enumerate(graph.node))):
        if required.isdisjoint(node.output):
            del graph.node[index]
        else:
            required.update(node.input)


def _select_output(outputs: dict[str, Chain | ClassifierOutput], rows: Array) -> str:
    """The only output, or the probabilities of a classifier from which all the others follow."""
    require(outputs, "none of the graph's outputs depends on its input")
    forms = {name: getattr(value, "form", "logits") for name, value in outputs.items()}
    preference = ["probabilities", "log-probabilities", "label", "logits"]
    selected = min(outputs, key=lambda name: preference.index(forms[name]))
    chains = {name: x if isinstance(x, Chain) else x.logits for name, x in outputs.items()}
    values = {name: compute_softmax(chain(rows)) for name, chain in chains.items()}

    def is_redundant(name: str) -> bool:
        if forms[selected] == "logits" or values[name].shape != values[selected].shape:
            return False
        if forms[name] == "label":
            return np.array_equal(values[name].argmax(axis=1), values[selected].argmax(axis=1))
        return np.allclose(values[name], values[selected])

    require(
        all(name == selected or is_redundant(name) for name in outputs),
        f"the graph has the outputs {list(outputs)}; choose one with --graph-output",
    )
    return selected


def _load_model(path: str | PathLike[str]) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf")
        onnx.checker.check_model(model)
    except (DecodeError, onnx.checker.ValidationError) as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"{path} is not a valid ONNX model: {reason}") from None
    return model


def _get_shape(tensor: onnx.ValueInfoProto) -> list[int]:
    """The batch size first, with 0 for a dynamic size. A vector of fixed length is one row."""
    element_type = tensor.type.tensor_type.elem_type
    require(
        element_type in INPUT_TYPES,
        f"the input {tensor.name!r} has the type {TensorProto.DataType.Name(element_type)}; "
        f"expected one of {', '.join(map(TensorProto.DataType.Name, INPUT_TYPES))}",
    )
    shape = [max(dimension.dim_value, 0) for dimension in tensor.type.tensor_type.shape.dim]
    return [1, *shape] if len(shape) == 1 and shape[0] else shape


def _adapt_for_onnxruntime(graph: onnx.GraphProto) -> None:
    """Rewrite the nodes that onnxruntime rejects: a float64 ZipMap, and a Scaler without offset."""
    for node in graph.node:
        if node.op_type == "ZipMap":
            node.CopyFrom(onnx.helper.make_node("Identity", node.input, node.output))
        elif node.op_type == "Scaler" and [item.name for item in node.attribute] == ["scale"]:
            zeros = [0.0] * len(node.attribute[0].floats)
            node.attribute.append(onnx.helper.make_attribute("offset", zeros))
    for value in graph.output:
        value.ClearField("type")
    del graph.value_info[:]


def _run_onnxruntime(model: onnx.ModelProto, inputs: list[Any], output: str, rows: Array) -> Array:
    """The graph's output, computed in batches of its static batch size. Modifies `model`."""
    batch_size = _get_shape(inputs[0])[0] or len(rows)
    padded = np.resize(rows, (-(-len(rows) // batch_size), batch_size, rows.shape[1]))
    _adapt_for_onnxruntime(model.graph)
    results = []
    try:
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), providers=["CPUExecutionProvider"]
        )
        for batch in padded:
            feeds = {}
            for value, part in zip(inputs, np.hsplit(batch, len(inputs)), strict=True):
                tensor, shape = value.type.tensor_type, [n or -1 for n in _get_shape(value)[1:]]
                part = part.astype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
                feeds[value.name] = part.reshape([batch_size, *shape][-len(tensor.shape.dim) :])
            (result,) = session.run([output], feeds)
            results.append(np.reshape(result, (batch_size, -1)))
    except Exception as error:  # onnxruntime's errors have no common base class
        raise InputError(f"onnxruntime cannot run the model on these rows: {error}") from None
    return np.concatenate(results)[: len(rows)]


def _check_agreement(
    output: Chain | ClassifierOutput, rows: Array, expected: Array, tolerance: float
) -> None:
    if isinstance(output, Chain):
        actual = output(rows)
    else:
        actual = compute_softmax(output.logits(rows))
        if output.form == "label":  # Compare the probabilities of the two predicted classes.
            one_hot = expected == np.array(output.labels or range(actual.shape[1]))
            actual, expected = actual.max(axis=1), (actual * one_hot).sum(axis=1)
        elif output.form == "log-probabilities":
            expected = np.exp(expected)
    error = np.abs(actual - expected).max() if actual.shape == expected.shape else np.inf
    if not error <= (limit := tolerance * np.abs(expected).max()):
        raise CheckError(
            f"the imported model differs from onnxruntime by {error:.3g}, above {limit:.3g}"
        )


def _extract_logits(output: Chain, y: Any, task: str | None) -> Chain | None:
    """A classifier's logits, or None for a regression. PyTorch's models usually end in logits."""
    distinct_count = 0 if y is None else len(pd.DataFrame(y).drop_duplicates())
    if task is None and y is not None:
        task = infer_task(y)
        if output.width == 1 and distinct_count > 2:
            task = REGRESSION
        elif output.width > 1 and np.size(y) == len(y):
            task = CLASSIFICATION
    if task != REGRESSION and (classifier := match_binary_classifier(output)):
        return classifier.logits
    if task != CLASSIFICATION:
        return None
    require(output.has_linear_output, "the outputs are not the probabilities of exclusive classes")
    return output.expand_binary_logit()


def _infer_classes(graph_labels: tuple | None, logits: Array, y: Any) -> Sequence[Any]:
    """The class of each output: the graph's label, or else the sorted values of `y`.

    The labels 0 to K - 1 may be only indices, so their order is checked against `y`.
    """
    indices = tuple(range(logits.shape[1]))
    labels = graph_labels or indices
    if y is None:
        return labels
    require(np.size(y) == len(y), f"y has the shape {np.shape(y)}; expected one label for each row")
    observed, codes = np.unique(np.ravel(y), return_inverse=True)
    is_indexed, observed_labels = labels == indices, tuple(observed.tolist())
    if not set(map(str, observed_labels)) <= set(map(str, labels)):
        require(
            is_indexed and len(observed) == len(indices),
            f"the model's classes are {', '.join(map(str, labels))}, but the data has "
            f"{len(observed)}: {', '.join(map(str, observed_labels[:10]))}; name each output's "
            "class with --classes",
        )
        labels = observed_labels
    if is_indexed:
        names = list(map(str, labels))
        y_true = np.array([names.index(str(label)) for label in observed_labels])[codes]
        confusion = confusion_matrix(logits.argmax(axis=1), y_true, labels=indices, normalize="all")
        order = linear_sum_assignment(confusion, maximize=True)[1]
        accuracy, best_accuracy = confusion.trace(), confusion[indices, order].sum()
        require(
            best_accuracy < accuracy + MAX_PERMUTATION_GAIN,
            f"the accuracy is {accuracy:.3f} with the classes in sorted order, and "
            f"{best_accuracy:.3f} in another; name each output's class, as in "
            f"--classes {','.join(names[index] for index in order)}",
        )
    return labels
