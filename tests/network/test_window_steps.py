"""Preprocessing steps that follow a window, in Python, ONNX and C."""

from dataclasses import replace

import numpy as np
import pytest
from compiled import STRICT, get_sanitizer_command
from deployed import make_linear_network
from support import require_program

import sparsedeploy as sd
from sparsedeploy.backends.onnx.precision import open_session, run_session, serialize_graph
from sparsedeploy.fixed import tolerance
from sparsedeploy.network.compaction import compact
from sparsedeploy.network.preprocessing.columns import NO_LIMIT, Clip, Logarithm
from sparsedeploy.network.preprocessing.rows import RowScaling
from sparsedeploy.network.preprocessing.window_features import WindowFeature
from sparsedeploy.network.preprocessing.windows import Windows
from sparsedeploy.verification.bit_exact import build_stream_cases, run_cases
from sparsedeploy.verification.execution import create_emulated_device, create_host_device
from sparsedeploy.verification.exported import export_temporarily

FEATURES = tuple(WindowFeature("sum", ((channel, 0, 1),), 0, 8, n_hops=2) for channel in range(3))
WINDOWS = Windows(("a", "b", "c"), 16, 8, np.ones(3), FEATURES)
LOGARITHM = Logarithm(np.full(3, 10.0))
STEPS = {
    "logarithm": ((LOGARITHM,), lambda sums: np.log(sums)),
    "clip": (
        (Clip(np.full(3, -NO_LIMIT), np.full(3, 9000)),),
        lambda sums: np.minimum(sums, 9000),
    ),
    "log-ratio": (
        (RowScaling("total", *np.ones((3, 3), bool)), Logarithm(np.full(3, 1e-3))),
        lambda sums: np.log(sums / sums.mean(axis=1, keepdims=True)),
    ),
}


def make_windows():
    random = np.random.default_rng(0)
    return (random.uniform(100, 900, (80, 1, 3)) + random.normal(0, 20, (80, 16, 3))).round()


@pytest.mark.parametrize("name", STEPS)
def test_a_step_after_a_window_agrees_in_every_form(name):
    (steps, reference), X = STEPS[name], make_windows()
    network = make_linear_network((WINDOWS, *steps), X)
    expected = network.features.standardize(reference(X.sum(axis=1)))
    np.testing.assert_allclose(network.transform(X), expected, atol=1e-12)
    graph = open_session(serialize_graph(network, "model"))
    np.testing.assert_allclose(run_session(graph, X).values, network.predict_proba(X), atol=1e-4)

    require_program("gcc")
    require_program("arm-none-eabi-gcc")
    extremes = np.random.default_rng(1).choice([-32768, 0, 32767], (64, 3))
    recordings = [np.int16(X[:8].reshape(-1, 3)), np.int16(extremes)]
    with export_temporarily(sd.calibrate(network, X)) as export:
        assert (
            tolerance.compare_with_float(export.network, X).max_errors
            <= tolerance.get_tolerances(network)
        ).all()
        trials = build_stream_cases(export.network, recordings)
        for device in (
            create_host_device(export, [*get_sanitizer_command("gcc"), *STRICT]),
            create_emulated_device(export, "m0plus"),
        ):
            assert run_cases(export.network, trials, device)[1] is None


def test_compaction_removes_a_step_that_no_remaining_feature_needs():
    X = make_windows()
    network = make_linear_network((WINDOWS, Logarithm([10.0, 0, 0])), X, guarded=False)
    layer = replace(network.layers[0], weights=network.layers[0].weights * [[0], [1], [1]])
    network = replace(network, layers=(layer,))
    compacted = compact(network)
    assert [step.TAG for step in compacted.preprocessing] == ["windows", "features"]
    np.testing.assert_allclose(compacted.scores(X), network.scores(X))


def test_a_window_cannot_follow_a_step():
    network = make_linear_network((WINDOWS,), make_windows(), guarded=False)
    with pytest.raises(sd.InputError, match="step 3 takes windows of int16 samples but is given"):
        replace(network, preprocessing=(WINDOWS, LOGARITHM, *network.preprocessing))
