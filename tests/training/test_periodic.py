"""The periodic model, from training to the compiled C."""

import json
import subprocess
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from compiled import export_c, get_sanitizer_command
from scipy.signal import lfilter
from streams import assert_bit_exact
from support import ROOT, require_program, run_cli

import sparsedeploy as sd
from sparsedeploy.datasets.ppg import RATE, simulate_ppg
from sparsedeploy.fixed.heads import round_responses
from sparsedeploy.network.preprocessing.features import Features
from sparsedeploy.network.preprocessing.rate_features import (
    ConfidenceFeature,
    RateFeature,
    Spectrum,
)
from sparsedeploy.network.rate_tracker import RateTracker

CHANNELS = ["ppg", "ax", "ay", "az"]
# Sampling rate, window, hop, range in hertz, response per hertz, and the harmonics' amplitudes.
RATES = {
    "breaths": (10, 307, 53, (0.15, 0.6), 60, [1, 0.3]),
    "cadence": (50, 200, 300, (1.2, 3.0), 30, [1, 0.5]),
    "shaft": (2000, 2048, 512, (20, 45), 2 * np.pi, [1, 0.4, 0.3]),
    "tone": (1000, 101, 37, (150, 380), 1, [1]),
    "pulses": (100, 800, 200, (0.7, 3.0), 60, [0.8, 1, 0.3]),
}


def train_ppg(**options):
    table = simulate_ppg(n_subjects=4, seconds=160)
    options = {"model": "periodic", "folds": 2, "random_state": 0} | options
    windows = {"window": "8s", "hop": "2s", "rate": RATE, "recordings": table["subject"]}
    return sd.search(table[CHANNELS], table["heart_rate"], table["subject"], **windows, **options)


@cache
def get_ppg_network():
    return train_ppg()


def simulate_rate(name, seed):
    """A sweep over the whole range, with an offset, noise, and a channel of noise alone."""
    rate, window, hop, (low, high), unit, amplitudes = RATES[name]
    rng, count = np.random.default_rng(seed), 120 * max(hop, window // 2)
    frequency = low + (high - low) * (1 + np.sin(np.linspace(0, 13, count) + seed)) / 2
    phase = 2 * np.pi * np.cumsum(frequency) / rate
    signal = sum(a * np.sin(k * phase + rng.uniform(0, 7)) for k, a in enumerate(amplitudes, 1))
    X = rng.normal(0, 0.3, (count, 2)) + np.c_[np.zeros(count), signal + 5]
    return pd.DataFrame(X, columns=["noise", "sensor"]), unit * frequency


@cache
def get_rate_network(name):
    rate, window, hop, *_ = RATES[name]
    options = {"window": window, "hop": hop, "rate": rate, "folds": 2, "random_state": 0}
    return sd.search(*simulate_rate(name, 0), model="periodic", **options)


def compute_errors(network, X, y):
    windows = network.windows
    expected = np.lib.stride_tricks.sliding_window_view(y, windows.window)[:: windows.hop].mean(1)
    return np.abs(network.predict(X) - expected)


def test_the_accelerometer_cancels_motion_and_tracking_lowers_the_error():
    network, table = get_ppg_network(), simulate_ppg(n_subjects=4, seed=1)
    untracked = replace(network, postprocessor=RateTracker(0))
    errors = [
        np.mean([compute_errors(model, rows[CHANNELS], rows["heart_rate"]) for _, rows in subjects])
        for model in (network, untracked, train_ppg(max_inputs=1))
        for subjects in [table.groupby("subject")]
    ]
    assert errors[0] < 3
    assert errors[0] < errors[1]
    assert 2 * errors[0] < errors[2]


@pytest.mark.parametrize("name", RATES)
def test_other_rates_are_found_in_their_own_units(name):
    network, (X, y) = get_rate_network(name), simulate_rate(name, 1)
    assert network.inputs == ["sensor"]
    assert compute_errors(network, X, y).mean() < 0.025 * y.mean()
    strongest_harmonic = 1 + np.argmax(RATES[name][5])
    unit = float(network.training["assumptions"][0].split()[2])
    assert unit == pytest.approx(RATES[name][4] / strongest_harmonic, rel=0.01)
    assert network.is_unknown(X).mean() < 0.05
    assert network.is_unknown(X.assign(sensor=X["noise"])).mean() > 0.95


def test_noise_drift_and_a_constant_are_unknown():
    network, rng = get_ppg_network(), np.random.default_rng(0)
    moving = simulate_ppg(n_subjects=1, seed=2)[CHANNELS]
    noise = rng.normal(size=len(moving))
    assert network.is_unknown(moving).mean() < 0.05
    for ppg in (200 * noise, np.rint(noise), 10 * noise.cumsum(), 9000):
        unknown = network.is_unknown(moving.assign(ppg=ppg))
        assert unknown.mean() > 0.9
        assert unknown[network.get_confidence(moving.assign(ppg=ppg)) < 128].all()


@pytest.mark.parametrize("pole", [0, 0.9, 0.99, 1])
def test_a_training_recording_of_noise_does_not_let_coloured_noise_pass(pole):
    noise = lfilter([1], [1, -pole], np.random.default_rng(1).normal(size=300_000))
    assert get_network_with_poor_recording().is_unknown(noise[:, None] / noise.std()).mean() > 0.97


@cache
def get_network_with_poor_recording():
    (X, y), rng = simulate_rate("shaft", 0), np.random.default_rng(0)
    signal, subjects = X[["sensor"]].to_numpy(copy=True), np.arange(len(X)) * 4 // len(X)
    signal[subjects == 0, 0] = rng.normal(0, 0.02, len(X) // 4).cumsum()
    options = {"window": 2048, "hop": 512, "recordings": subjects, "folds": 2}
    return sd.search(signal, y, subjects, model="periodic", **options)


def assert_correct_or_unknown(network, recording, expected):
    is_wrong = np.abs(network.predict(recording) / expected - 1) > 0.05
    assert not (is_wrong & ~network.is_unknown(recording)).any(), f"at a rate of {expected}"


@pytest.mark.parametrize("harmonic", [0, 0.3, 0.5, 0.8, 1])
def test_a_heart_rate_outside_the_trained_range_is_correct_or_unknown(harmonic):
    lowest = simulate_ppg(n_subjects=4, seconds=160)["heart_rate"].min()
    for beats_per_minute in (*np.arange(14, lowest, 2), *range(150, 350, 6)):
        recording = simulate_pulse(beats_per_minute, harmonic=harmonic)
        assert_correct_or_unknown(get_ppg_network(), recording, beats_per_minute)


@pytest.mark.parametrize("name", RATES)
def test_a_rate_outside_the_trained_range_is_correct_or_unknown(name):
    """These have a harmonic or an alias among the candidates, or leak into the outermost bin."""
    rate, window, hop, (low, high), unit, amplitudes = RATES[name]
    rng, times = np.random.default_rng(0), np.arange(window + 5 * hop) / rate
    highest = min(3 * high, rate / 2 / len(amplitudes))
    for frequency in np.r_[np.geomspace(low / 4, low, 25), np.geomspace(high, highest, 25)]:
        phases = 2 * np.pi * frequency * times
        signal = sum(a * np.sin(k * phases + k * k) for k, a in enumerate(amplitudes, 1))
        recording = pd.DataFrame({"sensor": signal + 5 + rng.normal(0, 0.3, len(times))})
        assert_correct_or_unknown(get_rate_network(name), recording, unit * frequency)


@pytest.mark.parametrize("beats_per_minute", [170, 200, 230])
def test_a_rate_above_the_candidates_is_unknown(beats_per_minute):
    recording = pd.DataFrame(np.random.default_rng(0).normal(0, 15, (500, 4)), columns=CHANNELS)
    recording["ppg"] += 200 * np.sin(2 * np.pi * beats_per_minute / 60 * np.arange(500) / RATE)
    assert get_ppg_network().is_unknown(recording).all()


def simulate_pulse(beats_per_minute, breaths_per_minute=15, wander_amplitude=0, harmonic=0.3):
    recording = pd.DataFrame(np.random.default_rng(0).normal(0, 15, (500, 4)), columns=CHANNELS)
    phase = 2 * np.pi * np.arange(500) / (60 * RATE)
    pulse = np.sin(beats_per_minute * phase) + harmonic * np.sin(2 * beats_per_minute * phase)
    recording["ppg"] += 200 * (pulse + wander_amplitude * np.sin(breaths_per_minute * phase))
    return recording.round()


@pytest.mark.parametrize("beats_per_minute", [30, 35, 40])
def test_a_rate_below_the_candidates_is_unknown(beats_per_minute):
    assert get_ppg_network().is_unknown(simulate_pulse(beats_per_minute)).all()


@pytest.mark.parametrize(("beats_per_minute", "breaths_per_minute"), [(60, 15), (70, 20), (90, 25)])
def test_a_rate_with_baseline_wander_is_reported(beats_per_minute, breaths_per_minute):
    network, recording = get_ppg_network(), simulate_pulse(beats_per_minute, breaths_per_minute, 2)
    assert not network.is_unknown(recording).any()
    np.testing.assert_allclose(network.predict(recording), beats_per_minute, atol=3)


def test_the_summary_states_the_cross_validated_unknown_rate():
    rate = get_ppg_network().training["guard"]["held_out_rate"]
    assert f"called {rate:.1%} of held-out windows unknown" in repr(get_ppg_network())


def test_the_integer_spectrum_matches_an_fft():
    spectrum, rng = Spectrum(16, 63, 98, 5, 44), np.random.default_rng(0)
    counts = np.rint(900 * np.sin(0.11 * np.arange(1024)) + rng.normal(0, 300, 1024))
    differences = np.diff(counts.reshape(64, 16).sum(axis=1))
    expected = np.abs(np.fft.rfft(differences, 98))[5:45] * 15 * 2048 / np.abs(differences).sum()
    actual = spectrum(counts.astype(np.int16)[:, None], 256)[0][0]
    # A twiddle factor is rounded by up to 1 / 30, and a magnitude is approximated to 3%.
    np.testing.assert_allclose(actual, expected, rtol=0.04, atol=0.025 * expected.max())


def test_the_tracker_scores_the_best_path_and_restarts():
    scores = np.array([[9, 0, 0], [0, 0, 4], [0, 8, 0], [0, 0, 4]])
    paths = RateTracker(2).accumulate_scores(scores, np.array([0, 0, 1, 0]), np.array([0, 3, 4]))
    assert paths.tolist() == [[9, 0, 0], [0, -2, -2], [0, 7, -1], [0, 0, 4]]
    paths = RateTracker(2, 1).accumulate_scores(scores, np.array([0, 0, 1, 1]), np.array([0, 4]))
    assert paths.tolist() == [[9, 0, 0], [0, -2, -2], [0, 6, -2], [-1, 0, 3]]


@pytest.mark.parametrize("name", RATES)
def test_the_c_is_bit_exact_under_sanitizers_for_full_scale_signals(name):
    network = get_rate_network(name)
    windows, feature = network.windows, network.windows.units[0]
    times = np.arange(windows.window + 3 * windows.hop)[:, None].repeat(2, axis=1)
    frequencies = feature.spectrum.get_frequency(feature.candidate_bins[[0, -1]], windows.hop)
    waves = [np.where(np.sin(2 * np.pi * f * times) < 0, -32768, 32767) for f in frequencies]
    phase = np.pi * frequencies[0] * 1.5 * times  # The fundamental is below the candidates.
    waves += [24000 * np.sin(phase) + 8000 * np.sin(2 * phase)]
    waves += [
        np.where(
            times // (windows.hop // feature.spectrum.block_count // 2 or 1) % 2, -32768, 32767
        )
    ]
    waves += [np.where(times < windows.window // 2, -32768, 32767)]
    waves += [windows.convert_to_counts(simulate_rate(name, 1)[0].to_numpy()[: 3 * len(times)])]
    assert_bit_exact(network, recordings=[wave.astype(np.int16) for wave in waves])


@pytest.mark.parametrize("options", [{}, {"unknown_rate": 0, "coverage": 0.8}])
def test_every_export_verifies_after_saving(options, tmp_path):
    require_program("arm-none-eabi-gcc")
    sd.save(train_ppg(**options) if options else get_ppg_network(), tmp_path / "model.json")
    recording = simulate_ppg(n_subjects=1, seconds=40, seed=3)[CHANNELS].to_numpy()
    recording = np.vstack([recording, simulate_pulse(40).to_numpy(recording.dtype)])
    result = sd.verify_export(sd.load(tmp_path / "model.json"), recordings=[recording])
    assert result.failures == []
    assert len(result.stages) >= 5


@pytest.mark.parametrize("name", ["pulses", "cadence"])
def test_every_export_verifies_with_decimation_and_subharmonics(name):
    require_program("arm-none-eabi-gcc")
    network = get_rate_network(name)
    rate, window, hop, (low, high), _, amplitudes = RATES[name]
    phases = 2 * np.pi * np.geomspace(low / 3, 4 * high, window + 160 * hop).cumsum() / rate
    sweep = sum(a * np.sin(k * phases) for k, a in enumerate(amplitudes, 1))
    assert 0.2 < network.is_unknown(sweep[:, None]).mean() < 0.8
    assert sd.verify_export(network, recordings=[sweep[:, None]]).failures == []


@pytest.mark.parametrize("seed", range(8))
def test_the_c_is_bit_exact_for_random_spectra(seed):
    rng, network = np.random.default_rng(seed), get_ppg_network()
    block_count, length = rng.integers(3, 12).item(), 4 * rng.integers(1, 10).item() + 3
    hop = block_count * rng.integers(1, 6).item() + rng.integers(block_count).item()
    period = 4 * round(1.5 * length / 4) + 2
    first_bin = rng.integers(1, period // 2 - 2).item()
    last_bin = rng.integers(first_bin + 2, period // 2).item()
    spectrum = Spectrum(block_count, length, period, first_bin, last_bin)
    rate = RateFeature(spectrum, len(spectrum.bins), ((0, 1, -90), (2, 1, 255)))
    weights = tuple(map(tuple, rng.integers(0, 30, (len(spectrum.bins), 2)).tolist()))
    thresholds = (9000, 500, 70)[: 2 + (hop // block_count > 1)]
    confidence = ConfidenceFeature(spectrum, 2, thresholds, weights, seed % 3)
    window = (length + 2) * hop // block_count + seed
    windows = replace(network.windows, window=window, hop=hop, units=(rate, confidence))
    features = Features.from_data(np.array([rate.bounds, confidence.bounds], float).T)
    preprocessing = windows, replace(features, names=windows.unit_names)
    tracker = RateTracker(128, seed % 3)
    network = replace(network, preprocessing=preprocessing, postprocessor=tracker, calibration={})
    noise = rng.integers(-32768, 32768, (window + 30 * hop, 4), np.int16)
    core = "m4" if seed % 2 else None
    assert_bit_exact(network, core, [noise, (noise // 64).cumsum(0, np.int16)])


def test_predict_and_evaluate_track_each_recording(tmp_path, capsys):
    network, table = get_ppg_network(), simulate_ppg(n_subjects=2, seed=1)
    subjects = [rows for _, rows in table.groupby("subject")]
    errors = [compute_errors(network, rows[CHANNELS], rows["heart_rate"]) for rows in subjects]
    evaluation = sd.evaluate(
        network, table[CHANNELS], table["heart_rate"], recordings=table["subject"]
    )
    assert evaluation.to_json()["scores"]["mae"]["value"] == pytest.approx(
        np.mean(errors), rel=1e-4
    )
    sd.save(network, tmp_path / "model.json")
    subjects[0][CHANNELS].to_csv(tmp_path / "new.csv", index=False)
    arguments = tmp_path / "model.json", "--data", tmp_path / "new.csv", "-o", tmp_path / "out.csv"
    assert run_cli(capsys, "predict", *arguments)[0] == 0
    written = pd.read_csv(tmp_path / "out.csv")
    np.testing.assert_allclose(written["heart_rate"], network.predict(subjects[0]), rtol=1e-5)
    assert written["confidence"].tolist() == network.get_confidence(subjects[0]).tolist()


def test_auto_selects_the_periodic_model_only_for_a_rate():
    assert train_ppg(model="auto").training["model"] == "periodic"
    rng = np.random.default_rng(0)
    amplitude = np.repeat(rng.uniform(1, 3, 100), 32)
    X = (amplitude * np.sin(np.arange(3200.0)) + rng.normal(0, 0.1, 3200))[:, None]
    assert sd.search(X, amplitude, window=32, hop=32, folds=2).training["model"] != "periodic"
    with pytest.raises(sd.InputError, match="found no frequency"):
        sd.search(X, amplitude, window=32, hop=32, model="periodic")


def test_a_budget_drops_channels_or_is_refused():
    require_program("arm-none-eabi-gcc")
    assert len(train_ppg(max_cycles=10_000).inputs) == 1
    with pytest.raises(sd.BudgetError, match="no periodic model fits 500 cycles"):
        train_ppg(max_cycles=500)


def test_unsupported_uses_are_refused(tmp_path):
    X, y = simulate_rate("tone", 0)
    with pytest.raises(sd.InputError, match="needs window"):
        sd.search(X, y, model="periodic")
    with pytest.raises(sd.InputError, match="needs one numeric response"):
        sd.search(X, np.arange(len(X)) < len(X) // 2, window=100, model="periodic")
    with pytest.raises(sd.InputError, match="needs float64"):
        sd.export(get_ppg_network(), "onnx", tmp_path, plain=True)


@pytest.mark.parametrize(("field", "value"), [("length", 1023), ("period", 96), ("last_bin", 999)])
def test_a_damaged_spectrum_is_refused(field, value, tmp_path):
    sd.save(get_ppg_network(), path := tmp_path / "model.json")
    document = json.loads(path.read_text())
    document["preprocessing"][0]["units"][0]["spectrum"][field] = value
    path.write_text(json.dumps(document))
    with pytest.raises(sd.InputError, match="is invalid"):
        sd.load(path)


def test_integer_responses_round_half_away_from_zero_and_saturate():
    responses = np.float32([[71.25, -0.25, 0, 3e8, -3e8]])
    assert round_responses(responses, 1).tolist() == [[713, -3, 0, 2**31 - 1, 1 - 2**31]]


def test_the_portable_c_has_only_the_documented_misra_deviations(tmp_path):
    from backends.test_misra import list_undocumented_violations

    export = export_c(get_rate_network("shaft"), tmp_path, core="portable")
    assert list_undocumented_violations(export.source) == []


def test_the_firmware_loop_of_the_guide_reports_the_tracked_rates(tmp_path):
    network, recording = get_ppg_network(), simulate_ppg(1, 60, seed=4)[CHANNELS]
    recording.loc[1000:, "ppg"] = 9000
    source = export_c(network, tmp_path, "pulse").source
    guide = (ROOT / "docs" / "guides" / "heart-rate.md").read_text("utf-8")
    (tmp_path / "main.c").write_text(
        guide.split("```c\n")[1].split("```")[0]
        + """
        #include <stdio.h>
        void show_heart_rate(int32_t rate) { printf("%d ", (int)rate); }
        void show_no_signal(void) { printf("nan "); }
        int main(void) {
            int16_t frames[10 * PULSE_N_CHANNELS];
            start_measuring();
            while (fread(frames, sizeof frames, 1, stdin)) on_frames(frames, 10);
        }"""
    )
    command = [*get_sanitizer_command("gcc"), "-I", source.parent, source, "main.c", "-o", "main"]
    subprocess.run(command, cwd=tmp_path, check=True)
    frames = np.ascontiguousarray(recording, np.int16).tobytes()
    output = subprocess.run(tmp_path / "main", input=frames, capture_output=True, check=True).stdout
    expected = np.where(network.is_unknown(recording), np.nan, network.predict(recording))
    assert np.isnan(expected[-1])
    np.testing.assert_allclose(np.array(output.split(), float), expected, atol=0.6)
