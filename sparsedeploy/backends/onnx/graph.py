"""The ONNX model of a network: its input, its outputs and its metadata."""

import json
from typing import Any

from onnx import ModelProto, TensorProto, helper

from sparsedeploy.backends.onnx.heads import add_head, add_interval_outputs
from sparsedeploy.backends.onnx.layers import add_layer
from sparsedeploy.backends.onnx.nodes import Form, Graph
from sparsedeploy.backends.onnx.novelty import add_novelty_output
from sparsedeploy.backends.onnx.preprocessing import add_preprocessing
from sparsedeploy.backends.rendering import MARKER
from sparsedeploy.network.file import compute_fingerprint
from sparsedeploy.network.model import Network

# The oldest versions that have every required operator. onnxruntime loads them since 1.4.
OPSET, IR_VERSION = 11, 6


def build_model(network: Network, name: str, form: Form) -> ModelProto:
    """Build the model. Its input and outputs are float32, whatever the internal precision."""
    graph, head = Graph(form), network.head
    features, nan_if_invalid = add_preprocessing(graph, network.preprocessing)
    tensor = features
    for layer in network.layers:
        tensor = add_layer(graph, layer, tensor)
    scores = graph("Exp", tensor.x) if head.log else tensor.x
    scores = graph("Add", graph.cast_to_float32(scores), nan_if_invalid)
    add_head(head, graph, scores)
    if network.novelty_detector:
        graph.outputs.append(add_novelty_output(graph, network, features, scores, nan_if_invalid))
    add_interval_outputs(graph, head, tensor.x, nan_if_invalid)

    X = helper.make_tensor_value_info("X", TensorProto.FLOAT, ["N", *network.source.row_shape])
    model = helper.make_model(
        helper.make_graph(graph.nodes, name, [X], graph.outputs, graph.constants),
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="sparsedeploy",
        doc_string=MARKER,
    )
    helper.set_model_props(model, _build_metadata(network, form))
    return model


def _build_metadata(network: Network, form: Form) -> dict[str, str]:
    layout, head = network.source.layout, network.head
    metadata: dict[str, Any] = {"inputs": network.inputs, "outputs": network.outputs}
    metadata |= {key: layout[key] for key in ("channels", "hop", "rate", "levels") if key in layout}
    if head.threshold is not None:
        metadata |= {"positive": head.positive, "threshold": head.threshold}
    texts = {key: json.dumps(value) for key, value in metadata.items()}
    return texts | {"form": form, "model_sha256": compute_fingerprint(network)}
