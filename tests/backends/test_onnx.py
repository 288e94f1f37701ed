"""The ONNX export, against the checker, onnxruntime and ONNX's reference evaluator."""

import json
from dataclasses import replace
from functools import partial

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
from networks import (
    EXAMPLES,
    make_dense,
    make_dense_network,
    make_random_network,
    make_regression,
    set_positive_class,
)
from onnx.reference import ReferenceEvaluator

import sparsedeploy as sd
from sparsedeploy.backends.onnx.graph import build_model
from sparsedeploy.network.heads import ClassificationHead
from sparsedeploy.network.layers import Dense
from sparsedeploy.network.model import Network
from sparsedeploy.network.novelty import NoveltyDetector
from sparsedeploy.network.preprocessing.columns import Indicators, Logarithm
from sparsedeploy.network.preprocessing.features import Features
from sparsedeploy.network.preprocessing.rows import RowScaling
from sparsedeploy.network.preprocessing.steps import apply_pipeline
from sparsedeploy.network.preprocessing.window_features import WindowFeature
from sparsedeploy.network.preprocessing.windows import Windows


def assert_agrees(content, network, X):
    onnx.checker.check_model(content, full_check=True)
    session = onnxruntime.InferenceSession(content)
    names = json.loads(session.get_modelmeta().custom_metadata_map["inputs"])
    X = X.astype(np.float32)
    results = session.run(None, {"X": X[:, [network.inputs.index(name) for name in names]]})
    outputs = dict(zip([output.name for output in session.get_outputs()], results, strict=True))
    if network.head.class_count:
        assert list(outputs) == ["label", "probabilities"]
        assert outputs["label"].tolist() == network.predict(X).tolist()
        assert np.abs(outputs["probabilities"] - network.predict_proba(X)).max() <= 1e-4
        return
    spread = np.maximum(network.head.spread, 1e-2)
    assert (np.abs(outputs["variable"] - network.scores(X)) <= 1e-4 * spread).all()
    if network.switch:
        assert (outputs["cluster"] == network.predict_cluster(X)).all()


@pytest.mark.parametrize("case", [*EXAMPLES, *range(15)])
def test_both_precisions_agree_with_float64(case, tmp_path):
    network, X = EXAMPLES[case]() if case in EXAMPLES else make_random_network(case)
    X[0], X[2, -1] = np.nan, np.nan
    if X.shape[1] % 2:
        network = replace(network, preprocessing=(replace(network.features, missing=(-200,)),))
        X[1, 0] = -200
    assert_agrees(sd.export(network, "onnx", tmp_path).read_bytes(), network, X)
    assert_agrees(build_model(sd.compact(network), "m", "float64").SerializeToString(), network, X)


@pytest.mark.parametrize("labels", [(-1, 1), (False, True), (0.5, 2.0), ("µ", 'a "b"')])
def test_labels_keep_their_type(labels, tmp_path):
    network, X = make_dense_network(0, [4, 2])
    network = replace(network, head=ClassificationHead("y", labels))
    assert_agrees(sd.export(network, "onnx", tmp_path).read_bytes(), network, X)


def test_weights_that_cancel_get_double_precision(tmp_path):
    random = np.random.default_rng(0)
    X = random.normal(size=(200, 1)) + 3e-4 * random.normal(size=(200, 2))
    network = make_regression(X, (Dense([[1e4], [-1e4]], [0.0]),))
    with pytest.raises(AssertionError):
        assert_agrees(build_model(network, "m", "float32").SerializeToString(), network, X)
    assert_agrees(sd.export(network, "onnx", tmp_path).read_bytes(), network, X)


def test_only_standard_operators_that_a_second_runtime_agrees_on(tmp_path):
    network, X = EXAMPLES["soft-density"]()
    X[0, 0] = np.nan
    model = onnx.load(sd.export(network, "onnx", tmp_path))
    assert {node.domain for node in model.graph.node} == {""}
    assert (model.ir_version, model.opset_import[0].version) == (6, 11)
    (actual,) = ReferenceEvaluator(model).run(["variable"], {"X": X.astype(np.float32)})
    np.testing.assert_allclose(actual, network.scores(X), atol=1e-4)


def run_graph(network, X, form="float32"):
    session = onnxruntime.InferenceSession(build_model(network, "m", form).SerializeToString())
    results = session.run(None, {"X": X.astype(np.float32)})
    return dict(zip([output.name for output in session.get_outputs()], results, strict=True))


@pytest.mark.parametrize("form", ["float32", "float64", "plain"])
@pytest.mark.parametrize("case", ["sigmoid", "relu-powers", "relu-deep", "hard-dense"])
def test_infinite_input_gives_nan(case, form):
    network, X = EXAMPLES[case]()
    X[0, 0], X[1, 1], X[2, :2] = np.inf, -np.inf, [np.inf, -np.inf]
    outputs = run_graph(network, X[:9], form)
    values = outputs["probabilities" if network.head.class_count else "variable"]
    assert np.isnan(values[:3]).all()
    assert np.isfinite(values[3:]).all()
    if "label" in outputs:
        assert outputs["label"].tolist() == ["", "", "", *network.predict(X[3:9])]


@pytest.mark.parametrize(
    ("labels", "invalid_label"), [((0, 1), -1), ((-1, 1), -2), ((0.5, 2.0), np.nan)]
)
def test_invalid_row_gets_a_label_outside_the_classes(labels, invalid_label):
    network = replace(make_dense_network(0, [4, 2])[0], head=ClassificationHead("y", labels))
    np.testing.assert_equal(run_graph(network, np.full((1, 4), np.inf))["label"], [invalid_label])


@pytest.mark.parametrize(("classes", "positive"), [(2, 0), (2, 1), (4, 2)])
def test_the_threshold_decides_the_label(classes, positive):
    network, X = make_dense_network(3, [6, classes])
    moved = set_positive_class(network, positive, 0.15)
    assert (moved.predict(X) != network.predict(X)).any()
    assert run_graph(moved, X)["label"].tolist() == moved.predict(X).tolist()


def make_preprocessed_regression(steps):
    """Positive columns from 1 to a million, a category, a flat row and a row of zeros."""
    random = np.random.default_rng(0)
    X = np.c_[np.exp(random.uniform(0, 14, (80, 5))), random.integers(3, size=80)].astype("f4")
    X[0, :5], X[1, :5] = 7, 0
    source = replace(Features.from_data(X, standardize=False), missing=(-999.9,))
    Z = apply_pipeline((source, *steps), X)
    network = make_regression(Z, (make_dense(random, Z.shape[1], 2),))
    X[2, 1], X[3, 5] = -999.9, -1
    return replace(network, preprocessing=(source, *steps, network.features)), X


FIVE = np.arange(6) < 5
PREPROCESSING = {
    "log": [Logarithm(FIVE * 0.5)],
    "snv": [RowScaling("snv", FIVE, FIVE, np.arange(6) != 2)],
    "total-log": [RowScaling("total", np.arange(6) < 3, FIVE, FIVE), Logarithm(np.full(5, 1e-7))],
    "category": [Indicators(6, [0, 5, 5], [-1, 0, 2])],
}


@pytest.mark.parametrize("case", PREPROCESSING)
def test_every_preprocessing_step_agrees_with_float64(case):
    network, X = make_preprocessed_regression(PREPROCESSING[case])
    X[4, 0] = np.nan
    for form in ("float32", "float64"):
        assert_agrees(build_model(network, "m", form).SerializeToString(), network, X)


def test_log_response_is_exponentiated():
    network, X = make_dense_network(1, [5, 1], classes=False)
    logs = network.scores(X)
    network = replace(network, head=replace(network.head, log=True))
    np.testing.assert_allclose(run_graph(network, X)["variable"], np.exp(logs), rtol=1e-4)


UNITS = (
    WindowFeature("sum", ((0, 0, 1),), 0, 8, n_hops=2, level=40),
    WindowFeature("magnitude", ((2, 0, 1), (2, 1, -2), (2, 2, 1)), 2, 8, n_hops=2),
    WindowFeature("magnitude", ((0, 0, 1), (2, 0, -1)), 0, 8, 2, level=-3),
    WindowFeature("maximum", ((0, 0, -1), (0, 3, 1)), 0, 8, first_hop=1),
    WindowFeature("negative", ((2, 0, 1),), 1, 7, n_hops=2, level=2),
    WindowFeature("opposite", ((0, 0, 1),), 1, 8, n_hops=2, level=1, others=((2, 1, -1),)),
)


def make_windowed_network():
    """Windows from still to saturated, on three channels of which the second is not read."""
    random = np.random.default_rng(0)
    X = (random.normal(size=(90, 16, 3)) * np.logspace(-2, 4, 90)[:, None, None]).astype("f4")
    windows = Windows(("a", "b", "c"), 16, 8, [1, 1, 12.5], UNITS, missing=(-200.0,))
    steps = (windows, Features.from_data(windows(X), windows.unit_names))
    return Network(steps, (make_dense(random, 6, 3),), ClassificationHead("y", (0, 1, 2))), X


@pytest.mark.parametrize("form", ["float32", "float64", "plain"])
def test_window_features_agree_and_a_missing_sample_gives_nan(form):
    network, X = make_windowed_network()
    onnx.checker.check_model(build_model(network, "m", form), full_check=True)
    expected = network.predict_proba(X)
    X[0, 3, 0], X[1, 0, 2], X[2, 15, 0], X[3, :, 1] = np.nan, -200, np.inf, np.nan
    expected[:3] = np.nan
    np.testing.assert_allclose(run_graph(network, X, form)["probabilities"], expected, atol=1e-6)


def make_guarded_network(references):
    network, X = make_dense_network(0, [5, 4, 3])
    random = np.random.default_rng(0)
    weights, bias = random.normal(size=(references, 2, 2)), random.normal(size=(references, 2))
    limits = random.uniform(2, 6, references)
    guard = NoveltyDetector(
        [[0, 3], [4, 4]], weights, bias, limits, [1], [-1.0], [1.5], (), 0.6 * (references > 1)
    )
    return replace(network, novelty_detector=guard), X


@pytest.mark.parametrize("form", ["float32", "float64"])
@pytest.mark.parametrize("references", [1, 3])
def test_novelty_flag_is_the_last_output(references, form):
    network, X = make_guarded_network(references)
    onnx.checker.check_model(build_model(network, "m", form), full_check=True)
    expected = network.is_unknown(X)
    assert 0.2 < expected.mean() < 0.8
    X[0, 2], X[1, 0], expected[:2] = np.inf, 1e36, True
    name, actual = run_graph(network, X, form).popitem()
    assert (name, actual.dtype, actual.tolist()) == ("unknown", bool, expected.tolist())


PLAIN = {
    **{name: partial(make_preprocessed_regression, steps) for name, steps in PREPROCESSING.items()},
    **{name: EXAMPLES[name] for name in ("sigmoid", "tanh-links", "hard-dense", "soft-density")},
    "windows": make_windowed_network,
    "guard": partial(make_guarded_network, 3),
}


@pytest.mark.parametrize("case", PLAIN)
def test_opencv_runs_the_plain_form(case):
    network, X = PLAIN[case]()
    model = build_model(network, "m", "plain")
    onnx.checker.check_model(model, full_check=True)
    rare = {"ArgMax", "Cast", "Equal", "IsNaN", "ThresholdedRelu", "Where"}
    assert not rare & {node.op_type for node in model.graph.node}
    net = cv2.dnn.readNetFromONNX(np.frombuffer(model.SerializeToString(), np.uint8))
    net.setInput(X.astype(np.float32))
    actual = net.forward("probabilities" if network.head.class_count else "variable")
    expected = network.predict_proba(X) if network.head.class_count else network.scores(X)
    assert (np.abs(actual - expected) <= 1e-4 * expected.std(axis=0).clip(1)).all()
    if network.novelty_detector:
        assert (net.forward("unknown")[:, 0] == network.is_unknown(X)).all()
