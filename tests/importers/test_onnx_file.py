"""Importing ONNX, on files from PyTorch's, Keras's and skl2onnx's own exporters."""

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from scipy.special import softmax
from skl2onnx import to_onnx
from sklearn import linear_model as linear
from sklearn.cross_decomposition import PLSRegression
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, RobustScaler, StandardScaler
from support import ROOT, run_cli

import sparsedeploy as sd
from sparsedeploy.errors import CheckError

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

FIXTURES = ROOT / "tests" / "fixtures" / "onnx"
X, X_TEST = np.random.default_rng(0).normal(3, 2, (2, 90, 4)).astype(np.float32)
Y_MULTICLASS = np.array(["idle", "run", "walk"])[X[:, :3].argmax(axis=1)]
Y_BINARY = (X[:, 0] > X[:, 1]).astype(int)


def run_onnxruntime(path, rows):
    session = onnxruntime.InferenceSession(path)
    (graph_input,) = session.get_inputs()
    batches = rows.reshape(-1, 1, *graph_input.shape[1:])
    return np.concatenate([session.run(None, {graph_input.name: row})[0] for row in batches])


def write_graph(tmp_path, body, outputs="float[N, 4] y", input_type="float"):
    header = '<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 1]>'
    text = f"{header} g ({input_type}[N, 4] x) => ({outputs}) {{ {body} }}"
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.mark.parametrize(
    ("name", "probabilities"),
    [
        ("torch_logits", lambda logits: softmax(logits, axis=1)),
        ("torch_traced", lambda logits: softmax(logits, axis=1)),
        ("torch_log_softmax", np.exp),
        ("torch_sigmoid", lambda p: np.hstack([1 - p, p])),
        ("keras_softmax", lambda p: p),
    ],
)
def test_framework_classifier_folds_into_two_layers(name, probabilities):
    path = FIXTURES / f"{name}.onnx"
    network = sd.from_onnx(path, X, task="classification")
    assert len(network.layers) == 2
    expected = probabilities(run_onnxruntime(path, X_TEST))
    np.testing.assert_allclose(network.predict_proba(X_TEST), expected, atol=1e-5)


def test_regression_takes_names_and_rmse_from_y():
    path = FIXTURES / "keras_responses.onnx"
    y = pd.DataFrame(run_onnxruntime(path, X) + np.array([0.5, 2]), columns=["fat", "water"])
    network = sd.from_onnx(path, X, y)
    assert network.outputs == ["fat", "water"]
    np.testing.assert_allclose(network.head.rmse, [0.5, 2], atol=1e-5)
    np.testing.assert_allclose(network.predict(X_TEST), run_onnxruntime(path, X_TEST), atol=1e-5)


@pytest.mark.parametrize(
    ("steps", "y"),
    [
        ([StandardScaler(), MLPClassifier((4, 3), max_iter=5, random_state=0)], Y_MULTICLASS),
        ([MinMaxScaler(), MLPClassifier(4, "logistic", max_iter=5, random_state=0)], Y_BINARY),
        ([SimpleImputer(), RobustScaler(), PCA(3), MLPRegressor(max_iter=5)], X[:, 0]),
        ([linear.LogisticRegression()], Y_MULTICLASS),
        ([linear.LogisticRegression()], Y_BINARY),
        ([linear.Ridge()], X[:, :2]),
        ([PLSRegression()], X[:, 0]),
    ],
)
def test_skl2onnx_models_predict_as_their_pipelines(steps, y, tmp_path):
    pipeline = make_pipeline(*steps).fit(X, y)
    onnx.save(to_onnx(pipeline, X[:1], target_opset=17), tmp_path / "model.onnx")
    network = sd.from_onnx(tmp_path / "model.onnx", X)
    if network.head.class_count:
        assert network.predict(X_TEST).tolist() == pipeline.predict(X_TEST).tolist()
        expected = pipeline.predict_proba(X_TEST)
        np.testing.assert_allclose(network.predict_proba(X_TEST), expected, atol=1e-5)
    else:
        np.testing.assert_allclose(network.predict(X_TEST), pipeline.predict(X_TEST), atol=1e-5)


@pytest.mark.parametrize("y", [Y_BINARY, Y_MULTICLASS])
@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize(
    "model", [linear.LogisticRegression(), MLPClassifier(4, max_iter=5, random_state=0)]
)
@pytest.mark.parametrize("layout", ["float64", "frame", "float64 frame", "integer column"])
def test_skl2onnx_input_layouts(layout, model, zipmap, y, tmp_path):
    frame = pd.DataFrame(X, columns=list("abcd"))
    rows = {
        "float64": X.astype(np.float64),
        "frame": frame,
        "float64 frame": frame.astype(np.float64),
        "integer column": frame.astype({"b": np.int64}),
    }[layout]
    pipeline = make_pipeline(StandardScaler(), model).fit(rows, y)
    graph = to_onnx(pipeline, rows[:1], target_opset=17, options={"zipmap": zipmap})
    onnx.save(graph, tmp_path / "model.onnx")
    network = sd.from_onnx(tmp_path / "model.onnx", rows)
    assert network.predict(rows).tolist() == pipeline.predict(rows).tolist()
    np.testing.assert_allclose(network.predict_proba(rows), pipeline.predict_proba(rows), atol=1e-5)


@pytest.mark.parametrize(
    ("body", "outputs", "expected"),
    [
        ("y = ai.onnx.ml.Scaler <scale = [2.0], offset = [1.0]> (x)", "[N, 4]", 2 * (X_TEST - 1)),
        ("y = ai.onnx.ml.Scaler <scale = [2.0]> (x)", "[N, 4]", 2 * X_TEST),
        ("c = Constant <value = float {0}> () y = Clip(x, c)", "[N, 4]", X_TEST.clip(0)),
        ("c = Constant <value = float {0}> () y = Max(x, c)", "[N, 4]", X_TEST.clip(0)),
        (
            "i = Constant <value = int64 {2}> () h = Tanh(x) y = Gather <axis = 1> (h, i)",
            "[N]",
            np.tanh(X_TEST[:, 2]),
        ),
        (
            "a = Constant <value_ints = [1]> () b = Constant <value_ints = [3]> () "
            "y = Slice(x, a, b, a)",
            "[N, 2]",
            X_TEST[:, 1:3],
        ),
    ],
    ids=["scaler", "scaler without offset", "clip", "max", "gather", "slice"],
)
def test_operator_matches_numpy(body, outputs, expected, tmp_path):
    network = sd.from_onnx(write_graph(tmp_path, body, f"float{outputs} y"), X)
    np.testing.assert_allclose(network.predict(X_TEST), expected, atol=1e-5)


def test_float16_input_is_imported_and_string_input_is_rejected(tmp_path):
    network = sd.from_onnx(write_graph(tmp_path, "y = Softmax(x)", "float16[N, 4] y", "float16"), X)
    np.testing.assert_allclose(network.predict_proba(X_TEST), softmax(X_TEST, axis=1), atol=1e-6)
    with pytest.raises(sd.InputError, match="input 'x' has the type STRING"):
        sd.from_onnx(write_graph(tmp_path, "y = Cast <to = 1> (x)", input_type="string"), X)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("a = Relu(x) b = Tanh(x)", np.tanh(X_TEST)),
        ("a = Tanh(x) b = Softmax(x)", softmax(X_TEST, axis=1)),
        ("a = Softmax(x) h = Relu(x) b = Softmax(h)", softmax(X_TEST.clip(0), axis=1)),
    ],
    ids=["two regressions", "embedding and softmax", "two classifiers"],
)
def test_one_of_several_distinct_outputs_must_be_named(body, expected, tmp_path):
    path = write_graph(tmp_path, body, "float[N, 4] a, float[N, 4] b")
    with pytest.raises(sd.InputError, match=r"outputs \['a', 'b'\].*graph_output"):
        sd.from_onnx(path, X)
    network = sd.from_onnx(path, X, graph_output="b")
    actual = network.predict_proba(X_TEST) if network.head.class_count else network.predict(X_TEST)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_logits_and_their_softmax_are_one_classifier(tmp_path):
    path = write_graph(tmp_path, "a = Relu(x) b = Softmax(a)", "float[N, 4] a, float[N, 4] b")
    actual = sd.from_onnx(path, X).predict_proba(X_TEST)
    np.testing.assert_allclose(actual, softmax(X_TEST.clip(0), axis=1), atol=1e-5)


def test_graph_output_option_ignores_the_other_branch(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write_graph(tmp_path, "a = Sin(x) b = Softmax(x)", "float[N, 4] a, float[N, 4] b")
    pd.DataFrame(X, columns=list("abcd")).assign(kind=X.argmax(axis=1)).to_csv("x.csv", index=False)
    arguments = "import", path, "--data", "x.csv", "--label", "kind", "--graph-output"
    assert "accuracy 1.000" in run_cli(capsys, *arguments, "b")[1]
    status, _, error = run_cli(capsys, *arguments, "c")
    assert status == 2 and "'c' is not among the graph's outputs ['a', 'b']" in error


@pytest.mark.parametrize("labels", [[0, 1, 2, 3], [0.0, 1.0, 2.0, 3.0], list("0123"), list("abcd")])
@pytest.mark.parametrize("class_count", [4, 2])
def test_permuted_classes_are_rejected_for_every_label_type(labels, class_count, tmp_path):
    path, rows = write_graph(tmp_path, "y = Softmax(x)"), X[X.argmax(axis=1) < class_count]
    classes = np.array(labels)[[1, 0, 2, 3]]
    y = classes[rows.argmax(axis=1)]
    with pytest.raises(sd.InputError, match="name each output's class"):
        sd.from_onnx(path, rows, y)
    assert (sd.from_onnx(path, rows, y, classes=classes).predict(rows) == y).all()


def test_gemm_follows_its_attributes(tmp_path):
    body = """w = Constant <value = float[2, 4] {1, 2, 3, 4, 5, 6, 7, 8}> ()
        c = Constant <value = float[1] {10}> ()
        negated = Sub(c, x)
        y = Gemm <alpha = 0.5, beta = -2.0, transB = 1> (negated, w, c)"""
    network = sd.from_onnx(write_graph(tmp_path, body, "float[N, 2] y"), X)
    expected = 0.5 * (10 - X_TEST) @ np.arange(1, 9).reshape(2, 4).T - 20
    np.testing.assert_allclose(network.predict(X_TEST), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = LeakyRelu(x)", "operator LeakyRelu"),
        ("c = Constant <value = float {1}> () y = Clip(x, c)", "operator Clip: its range is 1"),
        ("c = Constant <value = float {0}> () y = Clip(x, c, c)", "its range is 0.0 to 0.0"),
        ("h = Sigmoid(x) y = Abs(h)", "operator Abs"),
        ("h = Relu(x) y = Add(h, x)", "operator Add: it joins two branches"),
        ("y = Softmax <axis = 0> (x)", "operator Softmax: it operates across rows"),
        ("h = Cast <to = 6> (x) y = Cast <to = 1> (h)", "operator Cast: it rounds"),
        ("h = Softmax(x) y = Tanh(h)", "operator Tanh: it modifies the probabilities"),
    ],
)
def test_unsupported_operator_is_rejected_by_name(body, message, tmp_path):
    with pytest.raises(sd.InputError, match=message):
        sd.from_onnx(write_graph(tmp_path, body), X)


def test_misread_graph_fails_the_check_against_onnxruntime(tmp_path):
    body = """pairs = Constant <value = int64[2] {-1, 2}> ()
        back = Constant <value = int64[2] {-1, 4}> ()
        a = Reshape(x, pairs) b = Softmax(a) y = Reshape(b, back)"""
    with pytest.raises(CheckError, match="differs from onnxruntime"):
        sd.from_onnx(write_graph(tmp_path, body), X)


def test_command_requires_class_order_and_writes_a_verifiable_model(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write_graph(tmp_path, "h = Relu(x) y = Identity(h)")
    arguments = "import", path, "--data", "data.csv", "--label", "kind"
    frame = pd.DataFrame(X, columns=list("abcd"))
    frame.assign(kind=np.array(list("nesw"))[X.argmax(axis=1)]).to_csv("data.csv", index=False)
    assert "not the probabilities" in run_cli(capsys, *arguments)[2]
    write_graph(tmp_path, "y = Softmax(x)")
    status, _, error = run_cli(capsys, *arguments)
    assert status == 2 and "--classes n,e,s,w" in error
    status, stdout, _ = run_cli(capsys, *arguments, "--classes", "n,e,s,w")
    assert status == 0 and "accuracy 1.000" in stdout
    assert sd.load("model.json").inputs == list("abcd")
    assert run_cli(capsys, "verify", "--data", "data.csv")[0] == 0

    status, _, error = run_cli(capsys, *arguments, "--drop", "a")
    assert status == 2 and "takes 4 values, but the data has 3" in error
    status, _, error = run_cli(capsys, "import", "data.csv", *arguments[2:])
    assert status == 2 and "not a valid ONNX model" in error


def test_column_inputs_are_matched_by_name(tmp_path):
    text = """<ir_version: 8, opset_import: ["": 17]>
        g (float[N, 1] c, float[N, 1] a) => (float[N, 2] y) { y = Concat <axis = 1> (c, a) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    frame = pd.DataFrame(X, columns=list("abcd"))
    network = sd.from_onnx(tmp_path / "model.onnx", frame)
    np.testing.assert_allclose(network.predict(frame), frame[["c", "a"]])
