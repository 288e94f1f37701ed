"""The bounds and status flags that steps declare, against their results and the C header."""

import re

import numpy as np
import pytest
from deployed import NUMERIC, SENTINEL, make_stream_network, make_table_network

import sparsedeploy as sd
from sparsedeploy.fixed.quantize import quantize
from sparsedeploy.network.preprocessing.base import Status
from sparsedeploy.network.preprocessing.columns import NO_LIMIT, Clip, Indicators, Logarithm

STEPS = {
    "clip": Clip(np.array([-1, -NO_LIMIT, 3]), np.array([2, 5, NO_LIMIT])),
    "logarithm": Logarithm(np.array([0.5, 0, 2])),
    "indicators": Indicators(3, np.array([0, 1, 1]), np.array([-1, 0, 2])),
}


@pytest.mark.parametrize("name", STEPS)
def test_outputs_are_within_their_bounds_and_reach_the_finite_ones(name):
    step = STEPS[name]
    outputs = step(np.random.default_rng(0).integers(-9, 10, (500, 3)).astype(float))
    (low, high), minimum, maximum = step.output_bounds, outputs.min(axis=0), outputs.max(axis=0)
    assert np.where(low > -NO_LIMIT, minimum == low, minimum == -9).all()
    assert np.where(high < NO_LIMIT, maximum == high, maximum > 2).all()


def test_a_limit_that_a_step_cannot_reach_is_not_reported():
    lower, upper = np.full(5, -NO_LIMIT), np.full(5, NO_LIMIT)
    lower[0], upper[1] = 20, 150
    network = make_table_network(Clip(lower, upper), guarded=False)[0]
    low, high = quantize(sd.compact(network)).encoder.limits
    assert np.isinf(low).tolist() == [True, False, False, False, False]
    assert np.isinf(high).tolist() == [False, True, False, False, False]


def test_a_source_flags_missing_values_infinities_and_unseen_levels():
    network, X = make_table_network(guarded=False)
    X = X[:6].copy()
    X[1, 0], X[2, 1], X[3, 2], X[4, 4], X[5, :2] = np.nan, SENTINEL, np.inf, 3, (np.nan, -np.inf)
    assert network.source.get_status(X).tolist() == [0, 1, 1, 2, 2, 3]


def test_the_simulator_and_the_range_check_use_the_flags_of_any_step(monkeypatch):
    network, X = make_table_network(Logarithm(1.0 * NUMERIC), guarded=False)
    fixed, expected = quantize(sd.compact(network)), X[:, 0] > 60
    monkeypatch.setattr(
        Logarithm, "get_status", lambda _, x: Status.OUT_OF_RANGE.flag_rows(x[:, :1] > 60)
    )
    assert 0 < expected.mean() < 1
    np.testing.assert_array_equal(network.is_out_of_range(X), expected)
    np.testing.assert_array_equal(fixed.encoder.encode(X)[1], -2 * expected)


@pytest.mark.parametrize(
    ("make_network", "expected"),
    [
        (make_table_network, {"GAP": 1, "OUT_OF_RANGE": 2, "BAD_DECIMALS": 4, "UNKNOWN": 8}),
        (make_stream_network, {"UNKNOWN": 8, "NOT_READY": 16, "TOO_MANY_FRAMES": 32}),
    ],
)
def test_the_header_defines_the_declared_flags(make_network, expected, tmp_path):
    source = sd.export(make_network(guarded=False)[0], "c", tmp_path)
    defined = re.findall(r"#define MODEL_(\w+) \(-(\d+)\) ", source.with_suffix(".h").read_text())
    assert {name: int(value) for name, value in defined} == expected
