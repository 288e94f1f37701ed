"""Quantisation and the integer simulator, against float64 and exact arithmetic."""

from dataclasses import replace

import numpy as np
import pytest
from networks import make_dense_network, make_random_network, make_regression, make_switch_network

import sparsedeploy as sd
from sparsedeploy.fixed import simulator, tolerance
from sparsedeploy.fixed.dense import FormatOverflowError
from sparsedeploy.fixed.lookup import POLYNOMIAL_SPACING, build_lookup_table
from sparsedeploy.fixed.quantize import quantize
from sparsedeploy.fixed.rounding import round_with_error_feedback
from sparsedeploy.fixed.softmax import PROBABILITY_ONE, build_softmax
from sparsedeploy.network.layers import Dense, compute_softmax
from sparsedeploy.network.model import predict_values


def compute_absolute_errors(fixed, X):
    """On the training rows, which `quantize` never saw."""
    actual = simulator.simulate_values(fixed, X) - predict_values(fixed.source, X)
    return np.abs(actual)[~tolerance.compare_with_float(fixed, X).flipped]


@pytest.mark.parametrize("seed", range(30))
def test_random_networks_stay_within_the_tolerance(seed):
    network, X = make_random_network(seed)
    small = sd.compact(network)
    fixed = quantize(small)
    assert (
        compute_absolute_errors(fixed, small.features.select(X)) <= tolerance.get_tolerances(small)
    ).all()


def test_a_layer_that_could_overflow_cannot_be_built():
    layer = quantize(make_dense_network(0, [9, 2])[0]).layers[0]
    with pytest.raises(FormatOverflowError):
        replace(layer, weights=np.full_like(layer.weights, 8000), sum_bits=32)


def test_weights_are_as_narrow_as_the_tolerance_allows():
    network, X = make_dense_network(0, [20, 10, 2])
    loose, tight = (quantize(network, tolerance=max_error) for max_error in (0.05, 0.0005))
    assert (loose.layers[0].weight_bits, tight.layers[0].weight_bits) == (8, 16)
    assert compute_absolute_errors(tight, X).max() <= 0.0005


def test_infeasible_tolerance_reports_the_minimum_error():
    with pytest.raises(sd.ToleranceError, match=r"within 1e-09 .* the minimum error is \d"):
        quantize(make_dense_network(0, [20, 10, 2])[0], tolerance=1e-9)


def test_weights_on_a_grid_are_kept_exactly():
    network, _ = make_dense_network(0, [30, 12, 2])
    levels = np.random.default_rng(0).integers(-127, 128, (30, 12))
    hidden = replace(network.layers[0], weights=levels * 0.1 / 127)
    fixed = quantize(replace(network, layers=(hidden, network.layers[1])))
    np.testing.assert_array_equal(fixed.layers[0].weights, levels)


def test_thousands_of_inputs_get_wide_sums():
    network, X = make_dense_network(0, [3000, 1], classes=False)
    fixed = quantize(network)
    assert fixed.layers[0].sum_bits == 64
    assert (compute_absolute_errors(fixed, X) <= tolerance.get_tolerances(network)).all()


def test_error_feedback_is_more_accurate_than_nearest_rounding():
    random = np.random.default_rng(0)
    weights, next_weights = random.uniform(-99, 99, (40, 30)), random.normal(size=(30, 1))
    slopes = random.uniform(0.2, 0.25, (50, 30))
    together, nearest = (
        np.std((rounded - weights) @ (slopes.T * next_weights))
        for rounded in (round_with_error_feedback(weights, slopes, next_weights), np.rint(weights))
    )
    assert together < nearest / 4


def test_inputs_that_float32_cannot_resolve_are_refused(tmp_path):
    X = 1e9 + np.random.default_rng(0).normal(size=(50, 1))
    for target in ("c", "onnx"):
        with pytest.raises(sd.ToleranceError):
            sd.export(make_regression(X, (Dense([[1.0]], [0.0]),)), target, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("spacing", [POLYNOMIAL_SPACING, 1 / 256, 1 / 32, 1 / 4])
@pytest.mark.parametrize("scale", [2.0**-18, 2.9e-6, 3.1e-8])
def test_lookup_table_matches_tanh_within_its_error_bound(scale, spacing):
    lookup, sums = (
        build_lookup_table(scale, spacing),
        np.linspace(-12 / scale, 12 / scale, 90_001).astype(int),
    )
    worst = np.abs((lookup(sums) + 0.5) / lookup.full_scale - np.tanh(sums * scale)).max()
    assert lookup.error / 5 < worst <= lookup.error


def test_integer_probabilities_are_the_softmax_and_sum_to_one():
    logits = np.random.default_rng(0).integers(-80_000, 80_000, (5000, 4))
    logits[0] = [2**31 - 1, -(2**31) + 1, 0, 0]
    probabilities = build_softmax(1e-4)(logits)
    assert (probabilities.sum(axis=1) == PROBABILITY_ONE).all()
    assert np.abs(probabilities / PROBABILITY_ONE - compute_softmax(logits * 1e-4)).max() < 2e-4


@pytest.mark.parametrize("gate", ["dense", "density"])
def test_hard_gate_changes_cluster_only_on_near_ties(gate):
    network, X = make_switch_network(0, 8, 3, 1, gate)
    X = X.mean(axis=0) + X.std(axis=0) * np.random.default_rng(0).normal(size=(40_000, 8))
    fixed = quantize(network)
    flipped = simulator.run_network(fixed, X).index != network.predict_cluster(X)
    logits = network.switch.gate(network.transform(X))
    close = fixed.switch.find_near_ties(fixed.encoder.encode(X)[0], logits)
    assert flipped.any()
    assert not (flipped & ~close).any()
    assert close.mean() < 0.05
