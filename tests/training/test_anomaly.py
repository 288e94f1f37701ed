"""Anomaly models: training, scores, thresholds, exports and the guide's firmware loop."""

import json
import re
import subprocess
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from backends.test_misra import list_undocumented_violations
from compiled import STRICT, export_c, get_sanitizer_command
from scipy.spatial.distance import mahalanobis
from scipy.stats import chi2
from sklearn.covariance import LedoitWolf
from sklearn.metrics import roc_auc_score
from streams import assert_bit_exact, make_recordings
from support import ROOT, require_program, run_cli

import sparsedeploy as sd
from sparsedeploy.backends.onnx.graph import build_model
from sparsedeploy.backends.onnx.precision import open_session
from sparsedeploy.datasets.pumps import CONDITIONS, simulate_pumps
from sparsedeploy.errors import BudgetError, InputError
from sparsedeploy.fixed import simulator
from sparsedeploy.fixed.quantize import quantize
from sparsedeploy.network.file import compute_fingerprint
from sparsedeploy.network.postprocessing import MajorityVote
from sparsedeploy.verification.cost import measure_network

CHANNELS = ["vibration", "current"]


def make_table(row_count, seed=0, width=5):
    """Correlated normal rows, from the same distribution for every seed."""
    mixing, rng = np.random.default_rng(9).normal(size=(2, width)), np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 2)) @ mixing + 0.5 * rng.normal(size=(row_count, width))
    return pd.DataFrame(X + 10).add_prefix("x")


def train_model(X, y=None, groups=None, **options):
    return sd.search(X, y, groups, task="anomaly", random_state=0, progress=[].append, **options)


def train_on_pumps(pumps, **options):
    return train_model(pumps[CHANNELS], groups=pumps["pump"], window=256, **options)


@cache
def get_table_model():
    return train_model(make_table(2000))


def make_modes(row_count, positions, seed=0, width=5):
    """Rows of `make_table`, displaced along one direction by each of `positions` in turn."""
    direction = np.random.default_rng(8).normal(size=width)
    return make_table(row_count, seed, width) + np.resize(positions, row_count)[:, None] * direction


@cache
def get_mode_model():
    return train_model(make_modes(900, [0, 10, 30]))


@cache
def get_pump_model():
    return train_on_pumps(simulate_pumps(range(1, 9)))


def test_the_score_is_the_mahalanobis_distance_over_the_root_of_the_feature_count():
    X, test = make_table(30).to_numpy(), 1.5 * make_table(20, seed=1).to_numpy()
    reference = LedoitWolf().fit((X - X.mean(axis=0)) / X.std(axis=0))
    assert reference.shrinkage_ > 0.05
    rows = (test - X.mean(axis=0)) / X.std(axis=0)
    expected = [mahalanobis(row, 0 * row, reference.precision_) / 5**0.5 for row in rows]
    np.testing.assert_allclose(train_model(X).get_anomaly_scores(test), expected)


@pytest.mark.parametrize("specificity", [0.9, 0.99])
def test_new_normal_rows_have_the_requested_specificity(specificity):
    X = np.random.default_rng(0).normal(size=(24_000, 4))
    network = train_model(X[:4000], specificity=specificity)
    assert network.head.threshold == pytest.approx((chi2.ppf(specificity, 4) / 4) ** 0.5, rel=0.05)
    false_alarm_rate = (network.predict(X[4000:]) == "anomaly").mean()
    assert 0.6 < false_alarm_rate / (1 - specificity) < 1.2


def test_the_threshold_allows_for_new_groups_and_the_baseline_threshold_is_lower():
    rng, rates = np.random.default_rng(0), []
    for _ in range(5):
        groups = np.arange(108).repeat(40)
        X = 2 * rng.normal(size=(108, 4))[groups] + rng.normal(size=(len(groups), 4))
        models = [train_model(X[:320], groups=key) for key in (groups[:320], None)]
        rates.append([(model.predict(X[320:]) == "anomaly").mean() for model in models])
        assert models[0].head.baseline_threshold < 0.6 * models[0].head.threshold
    grouped, ungrouped = np.mean(rates, axis=0)
    assert grouped < 0.02 < 0.08 < ungrouped


@pytest.mark.parametrize("width", [5, 80])
def test_the_source_is_the_column_that_deviates(width):
    network, test = train_model(make_table(400, width=width)), make_table(5, 1, width)
    test.iloc[:, :5] += 30 * np.eye(5)
    assert network.predict(test).tolist() == ["anomaly"] * 5
    if width == 5:
        assert network.get_anomaly_sources(test).tolist() == list(test)
    run = simulator.run_network(quantize(network), test.to_numpy())
    assert np.array(network.inputs)[run.scores[:, 1]].tolist() == list(
        network.get_anomaly_sources(test)
    )
    np.testing.assert_allclose(run.scores[:, 0] / 4096, network.get_anomaly_scores(test), rtol=0.01)


def test_labelled_anomalies_score_the_model_and_do_not_change_it():
    X, y = make_table(200), np.where(np.arange(200) % 10, "ok", "bad")
    X.loc[y == "bad", "x2"] += 6
    labelled, unlabelled = train_model(X, y, normal="ok"), train_model(X[y == "ok"])
    assert labelled.outputs == ["normal", "anomaly"]
    assert labelled.head.threshold == unlabelled.head.threshold
    np.testing.assert_array_equal(labelled.get_anomaly_scores(X), unlabelled.get_anomaly_scores(X))
    assert labelled.training["validation"]["score"] > 0.99


def test_labelled_windows_that_are_like_normal_ones_have_a_chance_auc():
    pumps = simulate_pumps(range(6), ["healthy", "also healthy"], 4096)
    network = train_model(
        pumps[CHANNELS], pumps["condition"], pumps["pump"], normal="healthy", window=256, smooth=3
    )
    assert network.postprocessor == MajorityVote(3)
    assert network.training["n_samples"] == 6 * 31
    assert network.training["validation"]["score"] == pytest.approx(0.5, abs=0.1)


def test_unseen_faults_of_new_pumps_are_detected_on_their_channel():
    network, test = get_pump_model(), simulate_pumps(range(9, 12), CONDITIONS, 2048)
    scores = {}
    for condition, channel in zip(CONDITIONS, (None, *CHANNELS), strict=True):
        recordings = [rows for _, rows in test[test["condition"] == condition].groupby("pump")]
        scores[condition] = np.concatenate(list(map(network.get_anomaly_scores, recordings)))
        sources = np.concatenate(list(map(network.get_anomaly_sources, recordings)))
        assert channel is None or (sources == channel).mean() > 0.9
    assert scores["healthy"].max() < network.head.threshold
    assert roc_auc_score(np.arange(135) >= 45, np.concatenate(list(scores.values()))) > 0.98


def test_no_samples_saturate_a_window_and_sensor_failures_are_anomalies():
    network = get_pump_model()
    extremes = make_recordings(network.windows)[1][:256]
    X = np.array([extremes, 0 * extremes, 0 * extremes + 32767], dtype=float)
    run = simulator.run_network(quantize(network), X)
    assert (run.status.tolist(), run.index.tolist()) == ([0] * 3, [1] * 3)
    np.testing.assert_allclose(run.values[:, 0], network.get_anomaly_scores(X), rtol=0.01)


def test_a_baseline_learnt_on_a_pc_removes_an_offset_and_keeps_the_valid_range():
    network, offset = get_table_model(), [5, 0, -5, 0, 0]
    adapted = sd.adapt_network(network, make_table(64, seed=4) + offset)
    X = make_table(200, seed=5)
    assert (network.predict(X + offset) == "anomaly").all()
    expected = network.get_anomaly_scores(X)
    np.testing.assert_allclose(adapted.get_anomaly_scores(X + offset), expected, atol=0.25)
    assert quantize(adapted).plan.headroom == quantize(network).plan.headroom == 32


def test_a_limit_on_inputs_leaves_out_redundant_columns():
    X = np.random.default_rng(0).normal(size=(100, 3))[:, [0, 0, 1, 1, 2, 2]]
    inputs = train_model(X, max_inputs=3).inputs
    assert [int(name[1:]) // 2 for name in inputs] == [0, 1, 2]


def test_any_orientation_makes_the_score_invariant_to_a_rotation():
    samples = np.random.default_rng(0).normal([0, 0, 900], [200, 60, 20], (4096, 3)).round()
    X = pd.DataFrame(samples, columns=["x", "y", "z"])
    network = train_model(X, window=64, any_orientation="x,y,z")
    rotated = samples @ [[0.6, 0, 0.8], [0, 1, 0], [-0.8, 0, 0.6]]
    expected = network.get_anomaly_scores(X)
    np.testing.assert_allclose(network.get_anomaly_scores(rotated), expected, atol=0.2)
    assert (network.predict(samples * [3, 1, 1]) == "anomaly").all()
    assert_bit_exact(network)


def test_categories_and_missing_values_are_scored():
    X = make_table(200).assign(mode=pd.Categorical(["a", "b"] * 100))
    X["x0"] += 20 * (X["mode"] == "b")
    X.iloc[3, 1] = np.nan
    network = train_model(X)
    swapped = X.assign(mode=pd.Categorical(["b", "a"] * 100))
    assert (network.predict(swapped) == "anomaly").all()
    assert (network.predict(X) == "anomaly").mean() < 0.02


@pytest.mark.parametrize("core", [None, "m0plus"])
def test_the_compiled_stream_matches_the_simulator(core):
    assert_bit_exact(replace(get_pump_model(), postprocessor=MajorityVote(3)), core)


@pytest.mark.parametrize("get_model", [get_table_model, get_mode_model])
def test_a_saved_table_model_verifies(tmp_path, get_model):
    require_program("gcc")
    sd.save(get_model(), tmp_path / "model.json")
    network, X = sd.load(tmp_path / "model.json"), make_table(60, seed=2)
    assert compute_fingerprint(network) == compute_fingerprint(get_model())
    X["x1"] += np.linspace(0, 200, 60) ** 2 / 400
    result = sd.verify_export(network, data=X)
    assert {stage.failure for stage in result.stages} == {""}
    assert {stage.label_agreement for stage in result.stages} - {None} == {1}


@pytest.mark.parametrize("get_model", [get_table_model, get_mode_model])
def test_the_c_has_only_the_documented_misra_deviations(tmp_path, get_model):
    export = export_c(get_model(), tmp_path, core="portable")
    assert list_undocumented_violations(export.source) == []


@pytest.mark.parametrize("form", ["float32", "float64", "plain"])
@pytest.mark.parametrize("get_model", [get_table_model, get_mode_model])
def test_the_onnx_graph_gives_the_score(form, get_model):
    network, X = get_model(), make_modes(40, [0, 4, 10, 30], seed=3).to_numpy(np.float32, copy=True)
    X[20:, 3] += 5
    session = open_session(build_model(network, "m", form).SerializeToString())
    [scores] = session.run(["anomaly_score"], {"X": X})
    np.testing.assert_allclose(scores.ravel(), network.get_anomaly_scores(X), rtol=1e-4)
    if form != "plain":
        expected = [network.predict(X).tolist(), network.get_anomaly_sources(X).tolist()]
        X[0, 0] = np.inf
        actual = session.run(["label", "anomaly_source"], {"X": X})
        assert [texts.tolist() for texts in actual] == [["", *texts[1:]] for texts in expected]


def test_the_firmware_loop_of_the_guide_learns_a_baseline_and_names_the_channel(tmp_path):
    guide = (ROOT / "docs" / "guides" / "anomalies.md").read_text("utf-8")
    source = export_c(get_pump_model(), tmp_path, "pump").source
    (tmp_path / "main.c").write_text(
        re.search(r"```c\n(.*?)```", guide, re.S)[1]
        + """#include <stdio.h>
        int main(void) {
            int16_t frames[PUMP_HOP * PUMP_N_CHANNELS];
            start_monitoring();
            while (fread(frames, sizeof frames, 1, stdin)) {
                printf("%d ", on_frames(frames, PUMP_HOP));
            }
        }"""
    )
    command = [*get_sanitizer_command("gcc"), *STRICT, f"-I{source.parent}", "main.c", source]
    subprocess.run(command, cwd=tmp_path, check=True)
    # A sensor with another gain makes this healthy pump an anomaly for the model as trained.
    pump = simulate_pumps([9], CONDITIONS)[CHANNELS] * [3, 1]
    assert (get_pump_model().predict(pump[:8192]) == "anomaly").all()
    frames = pump.to_numpy(np.int16).tobytes()
    output = subprocess.run([tmp_path / "a.out"], input=frames, capture_output=True, check=True)
    results = np.array(output.stdout.split(), dtype=int).reshape(3, -1)[:, 2:]
    assert ((results == [[-1], [0], [1]]).mean(axis=1) > 0.9).all()


def test_budgets_hold_for_the_compiled_model():
    require_program("arm-none-eabi-gcc")
    pumps = simulate_pumps(range(5), sample_count=2048)
    network = train_on_pumps(pumps, max_cycles=1500, max_flash=2500, max_inputs=1, entry="stream")
    cost = measure_network(network, "m4", None, ["stream"]).max_cost
    assert (cost.cycles <= 1500, cost.flash <= 2500, len(network.inputs)) == (True, True, 1)
    assert "Measured cost" in repr(network)
    with pytest.raises(BudgetError, match="no model fits 100 bytes of flash"):
        train_model(make_table(100), max_flash=100)


def test_the_commands_train_predict_evaluate_and_report(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    make_table(200).to_csv("normal.csv", index=False)
    test = make_table(90, seed=1).assign(state=[0, 1, 2] * 30)
    test["x2"] += 1.5 * test["state"]
    test.to_csv("test.csv", index=False)
    assert run_cli(capsys, "train", "normal.csv", "--task", "anomaly")[0] == 0
    assert run_cli(capsys, "predict", "--data", "test.csv", "-o", "scores.csv")[0] == 0
    predictions, is_anomaly = pd.read_csv("scores.csv"), test["state"] > 0
    expected = sd.load("model.json").get_anomaly_scores(test)
    np.testing.assert_allclose(predictions["anomaly_score"], expected)

    options = "--data", "test.csv", "--label", "state", "--normal"
    scores = json.loads(run_cli(capsys, "evaluate", *options, "0", "--json")[1])["scores"]
    assert scores["auc"]["value"] == pytest.approx(roc_auc_score(is_anomaly, expected))
    detection_rate = (predictions["label"][is_anomaly] == "anomaly").mean()
    assert scores["sensitivity"]["value"] == scores["device_sensitivity"]["value"] == detection_rate
    assert "one of 0, 1, 2" in run_cli(capsys, "evaluate", *options[:-1])[2]
    assert "--normal 7 is not a label" in run_cli(capsys, "evaluate", *options, "7")[2]
    assert run_cli(capsys, "report", *options, "0")[0] == 0
    assert "The score over time" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": ["a", "b"] * 20}, "must name one of a, b"),
        ({"y": ["a", "b"] * 20, "normal": "c"}, "no row has the label 'c'"),
        ({"y": ["a"] * 5 + ["b"] * 35, "normal": "a"}, "at least 10 normal rows, not 5"),
        ({"normal": "a"}, "needs"),
        ({"sensitivity": 0.9}, "sensitivity.* does not apply"),
        ({"model": "elm"}, "elm.* does not apply"),
    ],
)
def test_invalid_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        train_model(make_table(40), **options)


def test_a_channel_that_is_constant_in_the_normal_windows_is_monitored():
    normal = simulate_pumps(range(6), sample_count=2048)
    X = normal[CHANNELS].assign(leak=0)
    network = train_model(X, groups=normal["pump"], window=256)
    recording = X[:2048]
    assert set(network.predict(recording)) == {"normal"}
    assert set(network.predict(recording.assign(leak=100))) == {"anomaly"}
    assert set(network.get_anomaly_sources(recording.assign(leak=100))) == {"leak"}


@pytest.mark.parametrize(
    ("positions", "width"),
    [([0, 10], 5), ([0, 10, 20, 30], 5), ([0] * 32 + [10], 5), ([0, 10], 70)],
)
def test_a_row_between_two_modes_is_an_anomaly(positions, width):
    network = train_model(make_modes(1000, positions, width=width), folds=3)
    assert len(network.head.centers) == len(set(positions))
    assert (network.predict(make_modes(200, [5], 1, width)) == "anomaly").all()
    assert (network.predict(make_modes(3000, positions, 2, width)) == "anomaly").mean() < 0.02


def test_the_score_is_the_distance_from_the_nearest_mode_with_the_pooled_covariance():
    X, test = make_modes(900, [0, 10, 30]).to_numpy(), make_modes(50, np.arange(50), 1).to_numpy()
    means = X.reshape(-1, 3, 5).mean(axis=0)
    covariance = np.cov((X.reshape(-1, 3, 5) - means).reshape(-1, 5).T, ddof=0)
    precision = np.linalg.inv(0.95 * covariance + 0.05 * np.diag(covariance.diagonal()))
    expected = [min(mahalanobis(row, mean, precision) for mean in means) / 5**0.5 for row in test]
    np.testing.assert_allclose(get_mode_model().get_anomaly_scores(test), expected)


@pytest.mark.parametrize("distribution", ["normal", "uniform", "exponential", "laplace"])
def test_unimodal_rows_have_no_centers(distribution):
    X = getattr(np.random.default_rng(0), distribution)(size=(600, 4))
    assert train_model(X).head.centers == ()


def test_machines_that_differ_are_not_modes():
    groups, counts = np.arange(6).repeat(50), []
    for rng in map(np.random.default_rng, range(5)):
        X = 10 * rng.normal(size=(6, 4))[groups] + rng.normal(size=(300, 4))
        counts.append([len(train_model(X, groups=key).head.centers) for key in (None, groups)])
    assert counts == [[6, 0]] * 5


@pytest.mark.parametrize("glitch_count", [1, 3, 30])
def test_glitches_hide_no_anomaly_and_are_not_saved(glitch_count):
    X, test = make_table(1000), make_table(500, seed=1)
    X.loc[: glitch_count - 1, "x2"] = np.random.default_rng(0).uniform(100, 9999, glitch_count)
    network, clean = train_model(X), train_model(X[glitch_count:])
    test.loc[250:, "x2"] += 5
    scores = network.get_anomaly_scores(test)
    np.testing.assert_allclose(scores, clean.get_anomaly_scores(test), rtol=0.02)
    assert network.head.threshold == pytest.approx(clean.head.threshold, rel=0.15)
    assert network.head.centers == () and network.features.high.max() < 100
    assert network.training["validation"]["score"] <= 1 - glitch_count / 1000
    assert network.training["assumptions"][0].startswith(f"{glitch_count} of the 1,000 normal")


def test_the_specificity_holds_for_a_skewed_column_and_rare_categories():
    rng = np.random.default_rng(0)
    X = np.c_[rng.lognormal(size=23_000), rng.random((23_000, 8)) < 0.003, rng.normal(size=23_000)]
    assert (train_model(X[:3000]).predict(X[3000:]) == "anomaly").mean() < 0.015


@pytest.mark.parametrize("positions", [[0], [30], [0, 10, 30]])
def test_a_baseline_in_any_mode_moves_all_modes(positions):
    network, offset = get_mode_model(), np.array([3, 0, -3, 0, 3])
    examples, X = make_modes(64, positions, 4) + offset, make_modes(200, [0, 5, 10, 30], 5)
    expected = network.get_anomaly_scores(X)
    assert (network.predict(X + offset) == "anomaly").mean() > 0.9
    adapted = sd.adapt_network(network, examples)
    np.testing.assert_allclose(adapted.get_anomaly_scores(X + offset), expected, atol=0.3)
    fixed = quantize(network)
    state = fixed.adapter.create_state()
    for example in fixed.encoder.encode(examples.to_numpy())[0]:
        fixed.adapter.add_example(state, example, 0)
    run = simulator.run_network(fixed, (X + offset).to_numpy(), state)
    np.testing.assert_allclose(run.values[:, 0], adapted.get_anomaly_scores(X + offset), atol=0.1)


def test_a_pump_between_idle_and_running_is_an_anomaly_in_the_compiled_stream():
    def simulate_load(pumps, loads):
        table = pd.concat([simulate_pumps(pumps, sample_count=4096).assign(load=x) for x in loads])
        table[CHANNELS] = table[CHANNELS].mul(table["load"], axis=0).round()
        return table

    pumps = simulate_load(range(8), [0.1, 1])
    network = train_on_pumps(pumps, recordings=pumps["load"])
    assert len(network.head.centers) == 2
    for load, expected in ((0.1, "normal"), (0.3, "anomaly"), (1, "normal")):
        assert (network.predict(simulate_load([9], [load])) == expected).mean() > 0.9
    assert_bit_exact(network, "m0plus")


def test_binary_columns_are_not_modes_and_hide_none():
    flags = np.random.default_rng(0).integers(2, size=(1000, 5))
    assert train_model(np.c_[flags, make_table(1000)]).head.centers == ()
    assert len(train_model(np.c_[flags, make_modes(1000, [0, 10])]).head.centers) == 2
