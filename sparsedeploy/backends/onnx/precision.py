"""The ONNX export: the graph in the lowest precision that meets the tolerance."""

from dataclasses import dataclass

import numpy as np
import onnxruntime

from sparsedeploy.arrays import Array
from sparsedeploy.backends.onnx.graph import build_model
from sparsedeploy.errors import ToleranceError
from sparsedeploy.fixed import probes
from sparsedeploy.fixed.tolerance import compute_errors, get_head_tolerance, get_tolerances
from sparsedeploy.network.model import Network, predict_values
from sparsedeploy.network.preprocessing.base import Status

TOLERANCE = 1e-4
# A margin for other summation orders, and for real rows, which outnumber the synthetic ones.
_TOLERANCE_FRACTION = 0.4
_BATCH_VALUES = 2**22


@dataclass(frozen=True, eq=False)
class OnnxRun:
    """Probabilities or responses, labels or clusters, and novelty flags; None if absent."""

    values: Array
    labels: Array | None
    unknown: Array | None


def open_session(content: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4  # Errors are raised as exceptions.
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def run_session(session: onnxruntime.InferenceSession, X: Array) -> OnnxRun:
    names = [output.name for output in session.get_outputs()]
    batches = np.array_split(X.astype(np.float32), min(len(X), X.size // _BATCH_VALUES + 1))
    results = zip(*(session.run(names, {"X": batch}) for batch in batches), strict=True)
    outputs = {name: np.concatenate(parts) for name, parts in zip(names, results, strict=True)}
    [name] = outputs.keys() & {"probabilities", "variable", "anomaly_score"}
    values = outputs[name].reshape(len(X), -1)
    return OnnxRun(values, outputs.get("label", outputs.get("cluster")), outputs.get("unknown"))


def is_plain(session: onnxruntime.InferenceSession) -> bool:
    return bool(session.get_modelmeta().custom_metadata_map.get("form") == "plain")


def get_onnx_tolerances(network: Network, plain: bool = False) -> Array:
    """Return the tolerance of each output. A plain graph has the tolerance of the C export."""
    return get_tolerances(network) if plain else TOLERANCE * get_head_tolerance(network).scales


def find_near_ties(network: Network, X: Array) -> Array:
    """Return the mask of rows on which float32 rounding can change a hard gate's cluster."""
    if not (network.switch and network.switch.rule == "hard"):
        return np.zeros(len(X), dtype=bool)
    logits = np.sort(network.switch.gate(network.transform(X)), axis=1)
    return logits[:, -1] - logits[:, -2] < 1e-3 + 1e-5 * np.abs(logits[:, -1])


def serialize_graph(
    network: Network, name: str, rows: Array | None = None, plain: bool = False
) -> bytes:
    """Use float32 if it meets the tolerance on synthetic rows and `rows`, and else float64.

    The plain form does not support float64, and raises ToleranceError instead.
    """
    sampler = probes.select_sampler(network)
    synthetic = [sampler.generate_typical_rows(0), sampler.generate_outlying_rows(0)]
    synthetic.append(sampler.generate_correlated_rows())
    exact = np.concatenate(synthetic if rows is None else [*synthetic, rows])
    if Status.GAP in network.source.status_flags and not plain:  # The graph imputes missing values.
        exact = np.concatenate([exact, np.full_like(exact[:1], np.nan)])
    else:
        exact = exact[~np.isnan(exact).reshape(len(exact), -1).any(axis=1)]
    inputs, max_error = exact.astype(np.float32), get_onnx_tolerances(network, plain)
    expected = predict_values(network, inputs)
    input_error = compute_errors(network, expected, predict_values(network, exact))
    input_error /= get_tolerances(network)
    spacing = np.spacing(np.abs(np.median(expected, axis=0)).astype(np.float32))
    if not (np.quantile(input_error.max(axis=1), 0.95) <= 1 and (spacing <= max_error).all()):
        raise ToleranceError(
            "float32 cannot hold this model's inputs or responses precisely enough; "
            "subtract an offset from columns whose variance is small relative to their mean"
        )
    content: bytes = build_model(network, name, "plain" if plain else "float32").SerializeToString()
    errors = compute_errors(network, run_session(open_session(content), inputs).values, expected)
    if (errors[~find_near_ties(network, inputs)] <= _TOLERANCE_FRACTION * max_error).all():
        return content
    if plain:
        raise ToleranceError("this model needs float64, which a plain graph lacks; omit --plain")
    return build_model(network, name, "float64").SerializeToString()
