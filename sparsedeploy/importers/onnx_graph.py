"""Symbolic execution of an ONNX graph.

Each tensor is a constant array, a `Chain` of layers on the input, a `ClassifierOutput`, an
`InputColumn` or `SHAPE`.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from sparsedeploy.errors import InputError, require
from sparsedeploy.importers.chain import Chain

ACTIVATIONS: dict[str, Any] = {"Relu": "relu", "Sigmoid": "sigmoid", "Tanh": "tanh"}
ARITHMETIC = {"Add", "Sub", "Mul", "Div"}
CASTS = {"Identity", "Cast", "CastLike"}
# Assumed to preserve each row's values and their order. The check against onnxruntime verifies it.
RESHAPING = {"Dropout", "FeatureVectorizer", "Flatten", "Reshape", "Squeeze", "Unsqueeze", *CASTS}
# Constant-folded. Exporters apply them to weights, as in batch normalization.
FOLDED_OPERATORS = {"Constant", "Transpose", "Sqrt", "Reciprocal", "Neg", "Max", "Concat", "Equal"}
SHAPE_OPERATORS = {"Gather", "Slice", "Concat", "ReduceProd", *RESHAPING, *ARITHMETIC}
DOMAINS = ("", "ai.onnx", "ai.onnx.ml")
FLOAT_TYPES = (TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)
SHAPE = object()
JOINED_BRANCHES = "it joins two branches, and a Network is a single chain"
SUPPORTED = (
    "import takes a chain of dense layers with Relu, Sigmoid or Tanh, with scaling and batch "
    "normalisation between them, and an optional final Softmax"
)


@dataclass(frozen=True, eq=False)
class ClassifierOutput:
    """A tensor of the given `form`, derived from `logits`. `labels` are the graph's classes."""

    logits: Chain
    form: Literal["probabilities", "log-probabilities", "label"]
    labels: tuple | None = None


@dataclass(frozen=True)
class InputColumn:
    """One of several graph inputs, before they are concatenated."""

    name: str


def trace_graph(
    model: onnx.ModelProto, inputs: list[str], identity: Chain
) -> dict[str, Chain | ClassifierOutput]:
    """The symbolic value of each output that depends on the input."""
    graph, columns = model.graph, [InputColumn(name) for name in inputs]
    values: dict[str, Any] = {item.name: numpy_helper.to_array(item) for item in graph.initializer}
    values |= dict(zip(inputs, columns if len(inputs) > 1 else [identity], strict=True))
    values[""] = None  # An omitted optional operand.
    versions = {item.domain: item.version for item in model.opset_import}
    for node in graph.node:
        operands = [values[name] for name in node.input]
        try:
            require(node.domain in DOMAINS, SUPPORTED)
            if operands and isinstance(operands[0], InputColumn) and node.op_type in CASTS:
                results: list[Any] = operands[:1]
            elif node.op_type != "CastLike" and any(isinstance(x, InputColumn) for x in operands):
                require(
                    node.op_type in ("Concat", "FeatureVectorizer")
                    and [x for x in operands if isinstance(x, InputColumn)] == columns
                    and len(operands) == len(columns),
                    f"one Concat or FeatureVectorizer must join the inputs {inputs}, in that order",
                )
                results = [identity]
            elif all(isinstance(value, np.ndarray | None) for value in operands):
                require(node.op_type in FOLDED_OPERATORS | RESHAPING | ARITHMETIC, SUPPORTED)
                feeds = dict(zip(node.input, operands, strict=True))
                computed = ReferenceEvaluator(node, opsets=versions).run(None, feeds)
                results = [np.asarray(value) for value in computed]
            else:
                results = _trace_node(node, operands)
        except InputError as error:
            location = f"{node.op_type} (node {node.name!r})" if node.name else node.op_type
            raise InputError(f"cannot import the operator {location}: {error}") from None
        values |= dict.fromkeys(node.output) | dict(zip(node.output, results, strict=False))
    outputs = {item.name: values[item.name] for item in graph.output}
    return {name: x for name, x in outputs.items() if isinstance(x, Chain | ClassifierOutput)}


def _trace_node(node: onnx.NodeProto, operands: list[Any]) -> list[Any]:
    operator = node.op_type
    attributes = {item.name: helper.get_attribute_value(item) for item in node.attribute}
    data = [value for value in operands if isinstance(value, Chain | ClassifierOutput)]
    if operator == "CastLike":  # The second operand supplies only a type.
        return operands[:1]
    if operator == "Shape" or not data:
        require(operator in {"Shape", *SHAPE_OPERATORS}, SUPPORTED)
        return [SHAPE]
    if operator == "Concat" and len(operands) == len(data) == 2:
        return [_join_binary_probabilities(*data)]
    if operator in ("Abs", "ReduceSum", "Where", "ZipMap") and isinstance(data[-1], Chain):
        return [_trace_normalization(operator, attributes, operands)]
    require(len(data) == 1, JOINED_BRANCHES)
    if isinstance(data[0], ClassifierOutput):
        return [_trace_postprocessing(operator, attributes, data[0], operands)]
    if operator in RESHAPING:
        require(attributes.get("to", TensorProto.FLOAT) in FLOAT_TYPES, "it rounds the values")
        require(operator != "FeatureVectorizer" or len(operands) == 1, JOINED_BRANCHES)
        return data
    require(not any(value is SHAPE for value in operands), SUPPORTED)
    if operator in ARITHMETIC:
        return [_append_arithmetic(operator, *operands)]
    require(operands[0] is data[0], "the data must be its first operand")
    if operator in ("Clip", "Max"):
        low, high = (*operands[1:], None, None)[:2]
        low = attributes.get("min", -np.inf) if low is None else low
        high = attributes.get("max", np.inf) if high is None else high
        is_relu = not np.any(low) and np.all(high >= np.finfo(np.float32).max)
        require(is_relu, f"its range is {low} to {high}; only 0 to infinity (Relu) is supported")
        return [data[0].append_activation("relu")]
    if operator in ("Gather", "Slice"):
        return [data[0].select_outputs(_read_column_indices(operator, attributes, *operands))]
    if operator == "LinearClassifier":
        output = _append_linear_classifier(data[0], attributes)
        return [replace(output, form="label"), output]
    return [_append_operator(operator, attributes, *operands)]


def _read_column_indices(
    operator: str, attributes: dict[str, Any], chain: Chain, *constants: Any
) -> np.ndarray:
    if operator == "Gather":
        require(attributes.get("axis", 0) in (1, -1), "it operates across rows")
        return np.ravel(constants[0])
    padded: list[Any] = [*constants, None, None, None, None]
    starts, ends, axes, steps = padded[:4]
    require(axes is not None and axes.tolist() in ([1], [-1]), "it must slice only axis 1")
    return np.arange(chain.width)[starts[0] : ends[0] : None if steps is None else steps[0]]


def _trace_normalization(operator: str, attributes: dict[str, Any], operands: list[Any]) -> Any:
    """skl2onnx L1-normalizes `sigmoid([-z, z])`, which is positive and already sums to 1."""
    chain = operands[-1 if operator == "Where" else 0]
    is_binary = isinstance(chain, Chain) and chain.width == 2
    if not (is_binary and (output := match_binary_classifier(chain))):
        raise InputError(SUPPORTED)
    if operator == "Where":
        require(isinstance(operands[0], np.ndarray) and not operands[0].any(), JOINED_BRANCHES)
        return output
    if operator == "ZipMap":
        return replace(output, labels=_read_labels(attributes))
    return chain if operator == "Abs" else np.ones((1, 1))


def _append_arithmetic(operator: str, first: Any, second: Any) -> Chain:
    chain, constant = (first, second) if isinstance(first, Chain) else (second, first)
    constant = constant.astype(np.float64)
    if operator == "Div":
        require(chain is first and constant.all(), "it divides by the data, or by zero")
        return chain.append_affine(1 / constant, 0)
    if operator == "Mul":
        return chain.append_affine(constant, 0)
    sign = -1 if operator == "Sub" else 1
    if chain is first:
        return chain.append_affine(1, sign * constant)
    return chain.append_affine(sign, constant)


def _append_operator(
    operator: str, attributes: dict[str, Any], chain: Chain, *constants: Any
) -> Chain | ClassifierOutput:
    constants = tuple(np.asarray(0 if item is None else item, np.float64) for item in constants)
    if operator in ACTIVATIONS:
        return chain.append_activation(ACTIVATIONS[operator])
    if operator in ("MatMul", "Gemm"):
        weights, bias = (*constants, np.zeros(1))[:2]
        require(weights.ndim in (1, 2) and not attributes.get("transA"), "it operates across rows")
        weights = weights.T if attributes.get("transB") else weights.reshape(len(weights), -1)
        product = chain.append_dense(attributes.get("alpha", 1) * weights)
        return product.append_affine(1, attributes.get("beta", 1) * bias)
    if operator == "BatchNormalization":
        require(not attributes.get("training_mode"), "it is in training mode; export after eval()")
        scale, bias, mean, variance = constants
        gain = scale / np.sqrt(variance + attributes.get("epsilon", 1e-5))
        return chain.append_affine(gain, bias - gain * mean)
    if operator == "Scaler":
        chain = chain.append_affine(1, np.negative(attributes.get("offset", 0)))
        return chain.append_affine(attributes.get("scale", 1), 0)
    if operator == "Imputer":
        replaced_value = attributes.get("replaced_value_float", 0)
        require(np.isnan(replaced_value), f"replaced_value_float must be NaN, not {replaced_value}")
        return chain.append_imputer(attributes["imputed_value_floats"])
    if operator == "LinearRegressor":
        require(attributes.get("post_transform", b"NONE") == b"NONE", "post_transform must be NONE")
        return _append_coefficients(chain, attributes, attributes.get("targets", 1))
    require(operator in ("Softmax", "LogSoftmax", "ArgMax"), SUPPORTED)
    axis = attributes.get("axis", 0 if operator == "ArgMax" else 1)
    require(axis in (1, -1), "it operates across rows")
    forms: Any = {"Softmax": "probabilities", "LogSoftmax": "log-probabilities", "ArgMax": "label"}
    return ClassifierOutput(chain, forms[operator])


def _append_coefficients(chain: Chain, attributes: dict[str, Any], n_outputs: int) -> Chain:
    weights = np.reshape(attributes["coefficients"], (n_outputs, -1)).T
    return chain.append_dense(weights).append_affine(1, attributes.get("intercepts", 0))


def _append_linear_classifier(chain: Chain, attributes: dict[str, Any]) -> ClassifierOutput:
    """With two classes and the logistic link, the scores are (-z, z) for the logit z."""
    labels, link = _read_labels(attributes), attributes.get("post_transform", b"NONE")
    logits = _append_coefficients(chain, attributes, len(attributes.get("intercepts", labels)))
    if link == b"LOGISTIC" and len(labels) == 2:
        logits = logits.select_outputs(np.array([-1])).expand_binary_logit()
    else:
        require(link == b"SOFTMAX", "its scores are not the probabilities of exclusive classes")
    return ClassifierOutput(logits, "probabilities", labels)


def match_binary_classifier(chain: Chain) -> ClassifierOutput | None:
    """The two-class output of a chain that ends in `sigmoid(z)` or `sigmoid([-z, z])`."""
    if not (chain.is_folded and chain.layers and chain.layers[-1].activation == "sigmoid"):
        return None
    *layers, last = chain.layers
    parameters = np.vstack([last.weights, last.bias])
    if chain.width > 2 or (chain.width == 2 and parameters.sum(axis=1).any()):
        return None
    logits = Chain(chain.features, (*layers, replace(last, activation="identity")))
    logit = logits.select_outputs(np.array([-1]))
    return ClassifierOutput(logit.expand_binary_logit(), "probabilities")


def _join_binary_probabilities(first: Any, second: Any) -> ClassifierOutput:
    """Match `[1 - p, p]`, the form in which skl2onnx writes two classes."""
    output = match_binary_classifier(second) if isinstance(second, Chain) else None
    is_same_chain = output and isinstance(first, Chain) and first.layers is second.layers
    if output and is_same_chain and np.all(first.gain == -1) and np.all(first.shift == 1):
        return output
    raise InputError(JOINED_BRANCHES)


def _trace_postprocessing(
    operator: str, attributes: dict[str, Any], output: ClassifierOutput, operands: list[Any]
) -> ClassifierOutput:
    if operator == "ArgMax":
        return replace(output, form="label")
    if operator == "ZipMap":
        return replace(output, labels=_read_labels(attributes))
    if operator in ("ArrayFeatureExtractor", "Gather") and output.form == "label":
        return replace(output, labels=tuple(operands[0].ravel().tolist()))
    if operator == "Log" and output.form == "probabilities":
        return replace(output, form="log-probabilities")
    is_identity = operator in RESHAPING or attributes.get("norm") == b"L1"
    require(is_identity, "it modifies the probabilities")
    return output


def _read_labels(attributes: dict[str, Any]) -> tuple:
    (labels,) = (value for name, value in attributes.items() if name.startswith("classlabels"))
    return tuple(label.decode() if isinstance(label, bytes) else label for label in labels)
