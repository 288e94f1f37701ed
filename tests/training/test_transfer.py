"""`adapt_network` and `sparsedeploy adapt`, on simulated instruments and cohorts."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from deployed import make_table_network
from networks import make_dense_network, make_switch_network
from support import run_cli

import sparsedeploy as sd
from sparsedeploy.fixed.quantize import quantize
from sparsedeploy.fixed.tolerance import compare_with_float, get_tolerances
from sparsedeploy.network.file import compute_fingerprint
from sparsedeploy.network.preprocessing.columns import NO_LIMIT, Clip, Logarithm

GRID = np.arange(1100, 1260, 2.0)
TRAIN, STANDARDS, TEST = slice(80), slice(10), slice(80, None)
CONCENTRATIONS = np.random.default_rng(0).uniform(0.5, 1.5, (400, 6))
RESPONSES = pd.Series(10 * CONCENTRATIONS[:, 0], name="fat")
RESPONSES += np.random.default_rng(1).normal(0, 0.05, 400)


def measure_spectra(seed, grid=GRID, offset=0.0, gain=0.0, shift=0.0, broadening=0.0):
    """Gaussian bands, which a Gaussian slit function broadens at a constant area."""
    centers, widths = np.linspace(1125, 1235, 6)[[2, 0, 1, 3, 4, 5], None], np.hypot(12, broadening)
    pure = 12 / widths * np.exp(-0.5 * ((grid + shift - centers) / widths) ** 2)
    ramp = (grid - 1000) / 200
    spectra = CONCENTRATIONS @ pure * (1 + gain * ramp) + offset * ramp**2
    spectra += np.random.default_rng(seed).normal(0, 1e-3, spectra.shape)
    return pd.DataFrame(spectra, columns=[f"nm{value:g}" for value in grid])


FIRST = measure_spectra(2)


@cache
def train_spectral_model(transform="none"):
    options = {"model": "spls", "eta": 0.3, "components": 6, "coverage": 0.9, "random_state": 0}
    return sd.search(FIRST[TRAIN], RESPONSES[TRAIN], transform=transform, **options)


def compute_rmse(predictions, expected=RESPONSES[TEST]):
    return float(np.sqrt(np.mean(np.square(predictions - np.asarray(expected)))))


def compute_flag_rate(network, X):
    return np.mean(network.is_unknown(X) | network.is_out_of_range(X))


@pytest.mark.parametrize("method", ["reference", "labels"])
@pytest.mark.parametrize("difference", [{"gain": 0.1}, {"shift": 2}, {"broadening": 6}], ids=str)
def test_standards_remove_most_of_the_error_that_a_bias_leaves(difference, method):
    network, second = train_spectral_model(), measure_spectra(3, offset=0.3, **difference)
    arguments = {"reference": FIRST[STANDARDS]} if method == "reference" else {"y": RESPONSES[:10]}
    adapted = sd.adapt_network(network, second[STANDARDS], **arguments)
    bias = np.mean(network.predict(FIRST[STANDARDS]) - network.predict(second[STANDARDS]))
    floor = compute_rmse(network.predict(FIRST[TEST]))
    excess = compute_rmse(network.predict(second[TEST]) + bias) - floor
    assert compute_rmse(adapted.predict(second[TEST])) - floor < excess / 2
    assert compute_flag_rate(network, second[TEST]) > 0.5
    assert compute_flag_rate(adapted, second[TEST]) < 0.05
    assert compute_flag_rate(adapted, 0 * second[TEST]) == 1  # The lamp is off.
    assert adapted.counts == network.counts
    low, high = adapted.predict_interval(second[TEST])
    assert np.mean((low <= RESPONSES[TEST]) & (high >= RESPONSES[TEST])) > 0.8


def test_an_offset_gets_the_bias_correction_and_its_leave_one_out_error():
    network = train_spectral_model()
    errors = np.array([1, -1, 1, -1, -1, 1]) / 10
    X = FIRST[:1].iloc[[0] * 6]  # Equal spectra leave nothing for any other candidate to fit.
    adapted = sd.adapt_network(network, X, network.predict(X) + 3 + errors)
    record = adapted.training["transfer"]
    assert next(iter(record["corrections"])) == "bias"
    assert record["errors_before"] == pytest.approx([np.hypot(3, 0.1)])
    assert record["errors_after"] == pytest.approx([0.1 * 6 / 5], rel=1e-3)
    assert adapted.predict(X) == pytest.approx(network.predict(X) + 3)


def test_the_error_after_is_that_of_adapting_without_each_standard():
    network, X = train_spectral_model(), measure_spectra(3, shift=2)[:6]
    y = network.predict(FIRST[:6]) + np.random.default_rng(0).normal(0, 0.1, 6)
    errors = [
        sd.adapt_network(network, X[mask], y[mask]).predict(X[~mask]) - y[~mask]
        for mask in ~np.eye(6, dtype=bool)
    ]
    record = sd.adapt_network(network, X, y).training["transfer"]
    assert record["errors_after"] == pytest.approx([np.sqrt(np.mean(np.square(errors)))], rel=1e-6)


@pytest.mark.parametrize("transform", ["none", "snv"])
@pytest.mark.parametrize("step", [1.5, 2, 3])
def test_another_grid_is_interpolated(transform, step):
    network = train_spectral_model(transform)
    second = measure_spectra(3, grid=np.arange(1100.7, 1260, step))
    adapted = sd.adapt_network(network, second[STANDARDS], reference=FIRST[STANDARDS])
    assert set(adapted.inputs) <= set(second.columns)
    floor = compute_rmse(network.predict(FIRST[TEST]))
    if transform == "none":  # The mean and the variance of SNV also depend on the grid's ends.
        assert adapted.training["transfer"]["errors_before"][0] < 0.15  # Interpolation alone.
    assert compute_rmse(adapted.predict(second[TEST])) < 1.2 * floor
    assert compute_flag_rate(adapted, second[TEST]) < 0.05


def test_distant_wavelengths_and_numbered_genes_are_not_interpolated():
    with pytest.raises(sd.InputError, match="nearest wavelength"):
        sd.adapt_network(train_spectral_model(), FIRST.iloc[:10, 45:], RESPONSES[:10])
    network, X, y = train_panel()
    with pytest.raises(sd.InputError, match="no column 'g2'"):
        sd.adapt_network(network, X.drop(columns="g2"), y)


@cache
def train_panel():
    rng = np.random.default_rng(0)
    y = rng.random(700) < 0.3
    X = pd.DataFrame(rng.normal(8, 1, (700, 20)) + np.outer(y, np.arange(20) < 4) * 1.5)
    X, y = X.add_prefix("g"), np.where(y, "case", "control")
    return sd.search(X[:300], y[:300], model="ridge", random_state=0), X[300:], y[300:]


def change_platform(X):
    return X * np.geomspace(0.02, 5, 20) + np.linspace(-30, 3, 20)


def test_batch_matching_must_be_named_and_undoes_an_affine_map():
    network, X, _ = train_panel()
    with pytest.raises(sd.InputError, match="match_batch"):
        sd.adapt_network(network, change_platform(X))
    adapted = sd.adapt_network(network, change_platform(X), match_batch=True)
    standardized = ((X - X.mean()) / X.std(ddof=0))[network.inputs]
    expected = network.predict_proba(standardized * network.source.spread + network.source.mean)
    assert adapted.predict_proba(change_platform(X)) == pytest.approx(expected)
    assert compute_flag_rate(adapted, change_platform(X)) < 0.03
    empty_row = X[:1] * np.nan
    assert adapted.predict_proba(empty_row) == pytest.approx(network.predict_proba(empty_row))


def test_labels_do_not_assume_the_training_mix_of_classes():
    network, X, y = train_panel()
    rows = np.r_[np.flatnonzero(y == "case")[:60], np.flatnonzero(y == "control")[:20]]
    adapted = sd.adapt_network(network, change_platform(X).iloc[rows], y[rows])
    assert np.mean(adapted.predict(change_platform(X)) == network.predict(X)) > 0.93


@pytest.mark.parametrize(
    "make_network",
    [
        lambda: make_dense_network(0, [5, 6, 2], "tanh", classes=False),
        lambda: make_dense_network(1, [5, 6, 3], "relu"),
        lambda: make_switch_network(2, 5, 2, 1),
        lambda: make_switch_network(3, 5, 2, 2, gate="density", rule="soft"),
    ],
    ids=["regression", "classifier", "switch", "density"],
)
def test_paired_standards_undo_gains_in_a_nonlinear_model(make_network):
    network, X = make_network()
    second = X * np.linspace(0.5, 2, 5) + 3 * X.std(axis=0)
    adapted = sd.adapt_network(network, second[:8], reference=X[:8])
    assert adapted.scores(second) == pytest.approx(network.scores(X), abs=1e-6)
    assert not adapted.is_out_of_range(second).any()


def test_a_windowed_model_adapts_to_a_sensor_gain():
    motion = sd.simulate_motion(3, seed=0)
    X, y = motion.drop(columns=["subject", "activity"]), motion["activity"]
    network = sd.search(X, y, window=50, hop=100, model="ridge", events=False, random_state=0)
    adapted = sd.adapt_network(network, 0.5 * X, reference=X)
    agreement, before = (
        np.mean(n.predict(0.5 * X) == network.predict(X)) for n in (adapted, network)
    )
    assert agreement > max(before, 0.95)
    assert adapted.is_unknown(0.5 * X).mean() < 0.05


def test_replicates_are_one_standard():
    network, second = train_spectral_model(), measure_spectra(3, shift=2)
    rows = np.repeat(np.arange(4), 3)
    single, repeated = (
        sd.adapt_network(network, second.iloc[r], reference=FIRST.iloc[r], groups=r)
        for r in (np.arange(4), rows)
    )
    assert repeated.training["transfer"]["sample_count"] == 4
    errors = [item.training["transfer"]["errors_after"][0] for item in (single, repeated)]
    assert errors[1] > errors[0] / 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"reference": FIRST[:9]}, "9 rows, but the data has 10"),
        ({"reference": FIRST[:10], "match_batch": True}, "not both"),
        ({"y": RESPONSES[:9]}, "y has 9 values"),
        ({"y": [1, 2] + [np.nan] * 8}, "2 labelled samples"),
        ({"y": RESPONSES[:10], "groups": [0, 1] * 5}, "2 samples"),
    ],
)
def test_invalid_arguments_are_refused(arguments, message):
    with pytest.raises(sd.InputError, match=message):
        sd.adapt_network(train_spectral_model(), FIRST[:10], **arguments)


def test_the_command_writes_a_model_that_verifies(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    network, second = train_spectral_model(), measure_spectra(3, GRID + 0.5, offset=0.3, gain=0.1)
    sd.save(network, "model.json")
    FIRST[STANDARDS].to_csv("first.csv", index=False)
    second[STANDARDS].to_csv("second.csv", index=False)
    command = ["adapt", "--data", "second.csv", "-o", "adapted.json"]
    status, _, error = run_cli(capsys, *command)
    assert (status, "--match-batch" in error) == (2, True)
    status, output, error = run_cli(capsys, *command, "--reference", "first.csv")
    assert (status, "another wavelength grid" in error) == (0, True)
    assert "Flagged: 10 of these 10 rows before, and 0 after" in output
    adapted = sd.load("adapted.json")
    expected = sd.adapt_network(network, second[STANDARDS], reference=FIRST[STANDARDS])
    assert adapted.predict(second) == pytest.approx(expected.predict(second))
    assert compute_fingerprint(sd.load("model.json")) == compute_fingerprint(network)
    assert sd.verify_export(adapted, data=second).failures == []


def test_three_standards_give_an_export_within_the_tolerance():
    second = measure_spectra(3, offset=0.3, shift=2)
    adapted = sd.adapt_network(train_spectral_model("snv"), second[:3], reference=FIRST[:3])
    comparison = compare_with_float(quantize(adapted), adapted.source.select(second))
    assert comparison.is_included.all()
    assert comparison.max_errors <= get_tolerances(adapted)


def test_clipping_limits_and_floors_follow_a_change_of_units():
    clip = Clip(np.r_[[20.0] * 4, -NO_LIMIT], np.r_[[120.0] * 4, NO_LIMIT])
    network, X = make_table_network(clip, Logarithm(np.r_[[30.0] * 4, 0]))
    second = X * np.r_[[1e-3] * 4, 1]
    adapted = sd.adapt_network(network, second[:20], reference=X[:20])
    assert adapted.predict_proba(second) == pytest.approx(network.predict_proba(X), abs=1e-6)


def test_an_adaptive_model_takes_the_devices_adapter():
    _, X, y = train_panel()
    subjects = np.arange(len(X)) % 8
    X = X + np.random.default_rng(0).normal(0, 1, (8, 20))[subjects]
    network = sd.search(X, y, subjects, adaptive=True, spare_classes=1, random_state=0)
    labels = ["case", "control", None] + ["other"] * 5
    adapted = sd.adapt_network(network, pd.concat([X[:3], X[3:8] + 4]), labels)
    assert adapted.outputs == ["case", "control", "other"]
    assert np.mean(adapted.predict(X[8:] + 4) == "other") > 0.9
    with pytest.raises(sd.InputError, match="on-device adapter"):
        sd.adapt_network(network, X, match_batch=True)
