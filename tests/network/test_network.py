"""Evaluating, compacting, saving and loading a network."""

import json
from dataclasses import replace
from typing import get_args

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from networks import make_dense_network, make_random_network, make_switch_network
from scipy.special import expit
from scipy.stats import multivariate_normal
from support import ROOT

import sparsedeploy as sd
from sparsedeploy.network.calibration import compute_weights_hash
from sparsedeploy.network.file import VERSION, compute_fingerprint
from sparsedeploy.network.heads import ClassificationHead
from sparsedeploy.network.layers import Activation, Dense, Quadratic
from sparsedeploy.network.preprocessing.columns import Indicators, Logarithm
from sparsedeploy.network.preprocessing.features import Features
from sparsedeploy.network.preprocessing.rows import RowScaling
from sparsedeploy.network.preprocessing.steps import apply_pipeline

quick = settings(max_examples=120, deadline=None, derandomize=True, database=None)


def test_elm_matches_formula():
    network, X = make_dense_network(0, [4, 6, 2])
    hidden, readout = network.layers
    activations = expit((X - X.mean(axis=0)) / X.std(axis=0) @ hidden.weights + hidden.bias)
    expected = expit(activations @ readout.weights[:, 1] + readout.bias[1])
    np.testing.assert_allclose(network.predict_proba(X)[:, 1], expected, rtol=1e-10)


def test_a_quadratic_layer_is_a_gaussian_log_density():
    gate = make_switch_network(0, 5, 2, 1, "density")[0].switch.gate
    x = np.random.default_rng(0).normal(size=(9, 5))
    precision = np.diag(gate.precisions[0]) - gate.projections[0].T @ gate.projections[0]
    expected = multivariate_normal(gate.means[0], np.linalg.inv(precision)).logpdf(x)
    assert isinstance(gate, Quadratic)
    assert np.ptp(gate(x)[:, 0] - expected) < 1e-10


def sample_matrices(*shape, values=(0, 0, 0, 1, -0.5, 2)):
    return arrays(float, shape, elements=st.sampled_from(values), fill=st.nothing())


@st.composite
def sample_steps(draw, width):
    masks = arrays(bool, width)
    source = draw(st.lists(st.integers(0, width - 1), min_size=1, max_size=4))
    level = [draw(st.integers(-1, 1)) for _ in source]
    method, members = draw(st.sampled_from(["snv", "total"])), draw(masks)
    scaled = draw(masks) & (members.sum() > 1)
    scaling = RowScaling(method, members, scaled, draw(masks.filter(any)))
    choices = [Logarithm(0.5 * draw(masks)), Indicators(width, source, level), scaling]
    return draw(st.sampled_from(choices))


@st.composite
def sample_networks(draw):
    """Any chain of steps and layers, mostly zeros, so that a failure shrinks to a tiny one."""
    X = draw(sample_matrices(6, draw(st.integers(1, 4)), values=(0, 1, 2, 7)))
    preprocessing = [Features.from_data(X, standardize=False)]
    for _ in range(draw(st.integers(0, 2))):
        preprocessing.append(draw(sample_steps(preprocessing[-1].n_outputs)))
    Z = apply_pipeline(preprocessing, X).round(6)
    preprocessing, layers, width = [*preprocessing, Features.from_data(Z)], [], Z.shape[1]
    for units in draw(st.lists(st.integers(1, 4), max_size=3)):
        kind, n_linear = draw(st.sampled_from(get_args(Activation))), draw(st.integers(0, units))
        layers.append(
            Dense(draw(sample_matrices(width, units)), draw(sample_matrices(units)), kind, n_linear)
        )
        width = units
    last = Dense(draw(sample_matrices(width, 2)), draw(sample_matrices(2)))
    return sd.Network(tuple(preprocessing), (*layers, last), ClassificationHead("y", (0, 1))), X


@quick
@given(sample_networks())
def test_compaction_keeps_predictions_and_reaches_a_fixed_point(case):
    network, X = case
    compacted = sd.compact(network)
    np.testing.assert_allclose(compacted.scores(X), network.scores(X), rtol=1e-9, atol=1e-9)
    assert compacted.layers[0].get_used_inputs().all()
    for layer, next_layer in zip(compacted.layers, compacted.layers[1:], strict=False):
        assert layer.weights.any(axis=0).all()
        assert next_layer.get_used_inputs().all()
    assert compute_fingerprint(sd.compact(compacted)) == compute_fingerprint(compacted)


@pytest.mark.parametrize("seed", range(0, 30, 3))
def test_compaction_keeps_a_switchs_predictions(seed):
    network, X = make_random_network(seed)
    np.testing.assert_allclose(sd.compact(network).scores(X), network.scores(X), atol=1e-9)


def test_compaction_removes_input_of_dead_unit():
    network, _ = make_dense_network(0, [3, 3, 2])
    layers = (Dense(np.eye(3), np.ones(3), "tanh"), Dense([[0, 1], [0, 0], [0, 2]], [0, 0]))
    compacted = sd.compact(replace(network, layers=layers))
    assert compacted.inputs == ["x0", "x2"]
    assert compacted.training == {
        "before": {"inputs": 3, "units": 3, "weights": 5},
        "removed_inputs": ["x1"],
    }


def test_missing_values_are_imputed_with_training_median():
    network, X = make_dense_network(0, [3, 4, 2])
    network = replace(network, preprocessing=(replace(network.features, missing=(-200,)),))
    incomplete, filled = X[:2].copy(), X[:2].copy()
    incomplete[:, 1], filled[:, 1] = [np.nan, -200], np.median(X[:, 1])
    np.testing.assert_allclose(network.scores(incomplete), network.scores(filled))


def test_statistics_match_pandas_with_missing_and_constant_columns():
    X = np.random.default_rng(0).normal(size=(11, 4))
    X[:3, 0], X[:, 1], X[:, 2] = np.nan, 0.1, np.nan
    features, frame = Features.from_data(X), pd.DataFrame(X)
    filled = frame.fillna(frame.median()).fillna(0)
    np.testing.assert_allclose(features.fill, filled.median())
    np.testing.assert_allclose(features.spread, filled.std(ddof=0), atol=1e-15)
    np.testing.assert_allclose(features.high, filled.max())
    assert not features.standardize(X)[:, 1:3].any()


def test_frames_are_matched_by_name():
    network, X = make_dense_network(0, [3, 4, 2])
    frame = pd.DataFrame({"note": "text", " x2": X[:, 2], "x0": X[:, 0], "x1": X[:, 1]})
    assert (network.predict(frame) == network.predict(X)).all()
    with pytest.raises(sd.InputError, match="no column 'x1'"):
        network.predict(frame.drop(columns="x1"))
    with pytest.raises(sd.InputError, match="'x0' holds an infinity"):
        network.predict(frame.assign(x0=np.inf))


@pytest.mark.parametrize("seed", range(12))
def test_save_and_load_round_trip(seed, tmp_path):
    network, X = make_random_network(seed)
    network = sd.compact(network)
    sd.save(network, tmp_path / "model.json")
    loaded = sd.load(tmp_path / "model.json")
    assert compute_fingerprint(loaded) == compute_fingerprint(network)
    assert loaded.training == network.training
    np.testing.assert_array_equal(loaded.scores(X), network.scores(X))


def test_save_does_not_overwrite_other_file(tmp_path):
    path = tmp_path / "notes.json"
    path.write_text('{"mine": 1}')
    with pytest.raises(sd.InputError, match="is not a model"):
        sd.save(make_dense_network(0, [2, 2])[0], path)
    assert path.read_text() == '{"mine": 1}'


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_every_format_version_still_opens(version, tmp_path):
    directory = ROOT / "tests" / "fixtures" / f"format{version}"
    for name, case in json.loads((directory / "answers.json").read_text()).items():
        network = sd.load(directory / name)
        rows = np.array(case["rows"], float)
        np.testing.assert_allclose(network.scores(rows), case["scores"])
        assert network.is_unknown(rows).tolist() == case.get("unknown", [False] * len(rows))
        if "labels" in case:
            assert network.predict(rows).tolist() == case["labels"]
        assert sd.export(network, "c", tmp_path / name).is_file()
        if network.calibration:  # A migration keeps it valid.
            weights_hash = compute_weights_hash([network.features, *network.layers])
            assert network.calibration["model"] == weights_hash
        assert network.training == json.loads((directory / name).read_text())["training"]


@pytest.mark.parametrize(("name", "expected"), [("anomaly", "0a6887"), ("periodic", "a308a6")])
def test_migration_keeps_the_fingerprint_of_version_3(name, expected):
    """Release 0.3.0 gave these values, and its exports and saved adapters are tied to them."""
    network = sd.load(ROOT / "tests" / "fixtures" / "format3" / f"{name}.json")
    assert compute_fingerprint(network).startswith(expected)


def test_migration_does_not_validate_a_calibration_of_other_weights(tmp_path):
    document = json.loads((ROOT / "tests" / "fixtures" / "format2" / "counts.json").read_text())
    document["layers"][-1]["bias"][-1] += 1
    (tmp_path / "model.json").write_text(json.dumps(document))
    network = sd.load(tmp_path / "model.json")
    assert network.calibration["model"] != compute_weights_hash([network.features, *network.layers])
