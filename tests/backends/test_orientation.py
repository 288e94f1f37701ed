"""Features of vector norms, and models whose scores do not depend on the sensor's orientation."""

import math
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from deployed import make_linear_network
from scipy.spatial.transform import Rotation
from streams import EXTREMES, assert_bit_exact

import sparsedeploy as sd
from sparsedeploy.estimators.windows.preprocessor import fit_window_scaling
from sparsedeploy.estimators.windows.vectors import VectorSampler, find_named_vectors, parse_vectors
from sparsedeploy.network.preprocessing.vector_features import VectorFeature, approximate_root
from sparsedeploy.network.preprocessing.windows import Windows, transpose_to_channel_major

CHANNELS = ("ax", "ay", "az", "gx", "gy", "gz")
VECTORS = ((0, 1, 2), (5, 3, 4))


def make_vector_windows(window, hop, deviation=400):
    random = np.random.default_rng([window, hop])
    X = random.normal(50, random.uniform(20, deviation, (60, 1, 1)), (60, window, 6)).round()
    windows = Windows(CHANNELS, window, hop, np.ones(6), rotating_vectors=VECTORS)
    counts = transpose_to_channel_major(windows.convert_to_counts(X))
    sampler = VectorSampler(counts, hop, [0, 5], random, VECTORS)
    features = [sampler.sample_feature() for _ in range(10)]
    features += map(sampler.mutate_feature, features[:])
    return replace(windows, units=tuple(dict.fromkeys(features))), X


def test_root_is_monotonic_and_within_its_error_bound():
    n = np.unique(np.r_[0:5000, np.geomspace(1, 3 * 2**30, 5000)].astype(np.uint32))
    roots = approximate_root(n)
    assert (np.diff(roots) >= 0).all()
    assert (roots >= [math.isqrt(value) for value in n.tolist()]).all()
    assert (roots <= 1.061 * np.sqrt(n)).all()


def test_feature_has_the_expected_value_and_description():
    peak = VectorFeature("maximum", ((0, 0, 1), (0, 1, -1)), 1, 4, vectors=VECTORS)
    minimum = VectorFeature("maximum", (), 0, 4, others=((0, 0, 1),), vectors=VECTORS)
    windows = Windows(CHANNELS, 4, 4, np.ones(6), (peak, minimum))
    X = np.zeros((1, 4, 6))
    X[0, :, :3] = [[0, 0, 64], [0, 0, -64], [0, 32, 0], [32, 0, 0]]
    assert windows(X).tolist() == [[128, -32]]
    assert windows.unit_names[1] == "minimum of |(ax, ay, az)[t]|, t = 0 to 3"
    assert windows.names == CHANNELS[:3]


@pytest.mark.parametrize(("window", "hop", "core"), [(72, 12, "m4"), (50, 31, None)])
def test_c_is_bit_exact(window, hop, core):
    windows, X = make_vector_windows(window, hop)
    assert_bit_exact(make_linear_network((windows,), X), core)


def test_onnx_is_exact_at_the_limits_of_int16(tmp_path):
    windows, X = make_vector_windows(32, 16, deviation=20_000)
    X[0], X[1] = np.random.default_rng(0).choice(EXTREMES, X.shape[1:]), 0
    network = make_linear_network((windows,), X, guarded=False)
    session = onnxruntime.InferenceSession(sd.export(network, "onnx", tmp_path))
    (probabilities,) = session.run(["probabilities"], {"X": np.float32(X)})
    np.testing.assert_allclose(probabilities, network.predict_proba(X), atol=1e-5)


def test_trained_model_and_its_guard_ignore_rotation(tmp_path):
    table = sd.simulate_motion(n_subjects=3)
    options = {"window": 100, "model": "ridge", "folds": 2, "recordings": table["recording"]}
    X, y = table[list(CHANNELS)], table["activity"]
    network = sd.search(X, y, table["subject"], any_orientation=["ax,ay,az", "gx,gy,gz"], **options)
    sd.save(network, tmp_path / "model.json")
    network = sd.load(tmp_path / "model.json")
    assert network.novelty_detector and network.training["validation"]["score"] > 0.7
    windows = network.windows.cut(table, table["recording"])[0]

    def rotate_vectors(matrix):
        return (windows.reshape(-1, 3) @ matrix).reshape(windows.shape)

    upside_down = rotate_vectors(np.array([[0, 1, 0], [1, 0, 0], [0, 0, -1]], np.float32))
    np.testing.assert_array_equal(network.transform(upside_down), network.transform(windows))
    rotated = rotate_vectors(Rotation.random(rng=0).as_matrix())
    assert np.mean(network.predict(rotated) == network.predict(windows)) > 0.99
    assert np.mean(network.is_unknown(rotated) == network.is_unknown(windows)) > 0.99


def test_axes_get_one_scale_and_no_offset():
    samples = np.random.default_rng(0).normal([0, 0, 1e5], [1, 10, 2], (500, 3))
    windows = fit_window_scaling(samples, "abc", 8, 4, any_orientation="a,b,c")
    assert windows.has_common_scale((0, 1, 2))
    samples[:, 2] -= 1e5
    assert fit_window_scaling(samples, "xyz", 8, 4).has_common_scale((0, 1, 2))
    assert not fit_window_scaling(samples, "abc", 8, 4).has_common_scale((0, 1, 2))


def test_max_channels_counts_a_rotating_vector_as_three():
    random = np.random.default_rng(0)
    X, y = random.normal(0, 100, (80, 6, 16)), np.arange(80) % 2
    X[y == 1, 3:] *= 3
    model = sd.WindowClassifier(n_units=4, channels=CHANNELS, any_orientation="gx,gy,gz")
    assert model.set_params(max_channels=3).fit(X, y).windows_.names == CHANNELS[3:]
    with pytest.raises(sd.InputError, match="below the 3 channels"):
        model.set_params(max_channels=2, channels=CHANNELS[3:]).fit(X[:, 3:], y)


def test_vectors_are_found_by_name():
    names = ["max_Y", "temp", "max_X", "max_Z", "x", "y", "ax", "az"]
    assert find_named_vectors(names) == [(2, 0, 3)]


@pytest.mark.parametrize(
    ("value", "message"),
    [("ax,ay", "three channels"), ("ax,ay,aq", "'aq'"), (["ax,ay,az", "az,gy,gz"], "once")],
)
def test_invalid_vectors_are_refused(value, message):
    assert parse_vectors(["ax", "ay", "az"], CHANNELS) == ((0, 1, 2),)
    with pytest.raises(sd.InputError, match=message):
        parse_vectors(value, CHANNELS)
