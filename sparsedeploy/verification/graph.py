"""An exported ONNX graph, run by onnxruntime, against the float64 model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from sparsedeploy.arrays import Array
from sparsedeploy.backends.onnx import precision
from sparsedeploy.fixed import tolerance
from sparsedeploy.network.file import compute_fingerprint
from sparsedeploy.network.heads import LabelHead
from sparsedeploy.network.model import Network, predict_values
from sparsedeploy.network.preprocessing.features import Features
from sparsedeploy.network.preprocessing.ranges import as_float32
from sparsedeploy.verification.reference import Predictions, Reference, StageResult, describe_rows

_NAME = "onnxruntime"
_FLOAT32_ERROR = 1e-6  # Relative: a few roundings of an interval's end, or of its exponential.


def check_graph(path: Path, reference: Reference) -> StageResult:
    network, content = reference.network, path.read_bytes()
    try:
        onnx.checker.check_model(content, full_check=True)
        session = precision.open_session(content)
        metadata = session.get_modelmeta().custom_metadata_map
        if metadata.get("model_sha256") != compute_fingerprint(network):
            failure = f"{path} was exported from another model; export again"
            return StageResult(_NAME, failure=failure)
        X = _prepare_rows(reference, session)
        max_error = precision.get_onnx_tolerances(network, precision.is_plain(session))
        run = precision.run_session(session, X)
        special_value_error = _check_special_values(network, session, X[:1], max_error)
    except Exception as error:  # onnx and onnxruntime have no common base class for theirs
        return StageResult(_NAME, failure=f"{path} does not run: {error}")

    index, is_flipped = run.labels, precision.find_near_ties(network, X)
    if index is not None:
        if isinstance(network.head, LabelHead):  # Any other label maps to the number of classes.
            matches = np.array(network.head.labels) == index[:, None]
            index = np.where(matches.any(axis=1), matches.argmax(axis=1), network.head.class_count)
        is_flipped &= index != reference.index
    # Exclude synthetic rows whose response is so large that float32 spacing exceeds the tolerance.
    is_resolved = (np.spacing(as_float32(np.abs(reference.values))) <= max_error).all(axis=1)
    is_included = is_resolved & ~is_flipped & ~network.is_out_of_range(X)
    actual = Predictions(
        run.values, index, None if run.unknown is None else run.unknown.ravel() != 0
    )
    guard = network.novelty_detector
    result = reference.check_predictions(_NAME, actual, max_error, is_included, guard)
    return replace(result, failure=result.failure or special_value_error)


def check_intervals(path: Path, reference: Reference, bounds: Array, is_included: Array) -> str:
    """Return a failure message or "". The graph's ends must equal float64's, and the integer
    model's `bounds` must contain them."""
    network, interval = reference.network, reference.network.head.interval
    assert interval
    is_included = is_included & ~precision.find_near_ties(network, reference.X)
    clusters = np.zeros(len(bounds), dtype=int) if reference.index is None else reference.index
    expected, envelope = (
        tolerance.decode_sums(network, interval.compute_bounds(reference.scores, indices))
        for indices in (clusters, None)
    )
    low, high = bounds[np.arange(len(bounds)), clusters].swapaxes(0, 1)
    rounding = _FLOAT32_ERROR * np.abs(expected)
    is_narrower = (low > expected[0] + rounding[0]) | (high < expected[1] - rounding[1])
    if (is_narrower := is_narrower.any(axis=1) & is_included).any():
        return describe_rows("the integer interval is narrower than", is_narrower)
    try:
        session = precision.open_session(path.read_bytes())
        X = np.asarray(_prepare_rows(reference, session), np.float32)
        actual = np.array(session.run(["low", "high"], {"X": X}))
    except Exception as error:  # onnxruntime has no common base class for its exceptions.
        return f"{path} gives no interval: {error}"
    is_plain = precision.is_plain(session)
    expected = envelope if is_plain else expected
    # An end's error is the response's, times the end's derivative with respect to the response.
    gains = 1 + np.abs(interval.quantiles * interval.slopes).max(axis=(0, 1))
    gains = gains * (np.maximum(expected / reference.values, 1) if network.head.log else 1)
    errors = tolerance.compute_errors(network, actual, expected) - _FLOAT32_ERROR * np.abs(expected)
    is_different = (errors > gains * precision.get_onnx_tolerances(network, is_plain)).any(
        axis=(0, 2)
    )
    return describe_rows("the ONNX interval differs from", is_different & is_included)


def _prepare_rows(reference: Reference, session: Any) -> Array:
    """A plain graph does not impute NaN."""
    X, source = reference.X, reference.network.source
    if precision.is_plain(session) and isinstance(source, Features):
        return np.where(np.isnan(X), source.fill, X)
    return X


def _check_special_values(network: Network, session: Any, row: Array, max_error: Array) -> str:
    """Set all inputs to infinity, to each sentinel and to NaN; return a failure message or "".

    A table's missing values are imputed with the medians. Infinities, and missing samples of a
    window, must give NaN.
    """
    if not network.inputs:
        return ""
    source, is_plain = network.source, precision.is_plain(session)
    for value in (np.inf, *source.missing, np.nan):
        inputs, expected = np.full_like(row, value), None
        if isinstance(source, Features) and np.isfinite(value):
            expected = predict_values(network, np.where(source.uses_sentinels, np.nan, inputs))
        elif isinstance(source, Features) and np.isnan(value) and not is_plain:
            expected = predict_values(network, inputs)
        actual = precision.run_session(session, inputs).values
        if expected is None and not np.isnan(actual).all():
            return f"inputs of {value:g} do not give NaN"
        if expected is not None and not (np.abs(actual - expected) <= max_error).all():
            return f"inputs of {value:g} are not imputed as missing values"
    return ""
