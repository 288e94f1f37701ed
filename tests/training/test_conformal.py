"""Prediction intervals: their coverage by simulation, and their agreement in every export."""

import io
import json
import subprocess
from dataclasses import replace

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from backends.test_misra import list_undocumented_violations
from compiled import STRICT, export_c, get_sanitizer_command
from deployed import make_stream_network
from networks import make_dense_network, make_switch_network
from support import require_program, run_cli

import sparsedeploy as sd
from sparsedeploy.fixed import simulator
from sparsedeploy.fixed.interval import quantize_interval
from sparsedeploy.network.interval import PredictionInterval
from sparsedeploy.training.conformal import fit_interval
from sparsedeploy.verification.cost import measure_network
from sparsedeploy.verification.toolchains import get_program_name

NOISE = {
    "normal": lambda rng, mean: rng.normal(size=mean.shape),
    "skewed": lambda rng, mean: rng.lognormal(size=mean.shape),
    "heteroscedastic": lambda rng, mean: (0.1 + mean) * rng.standard_t(4, mean.shape),
}


def compute_coverage(low, high, y):
    return np.mean((low <= y) & (y <= high))


def test_the_ends_are_the_conformal_order_statistics():
    residuals = np.random.default_rng(0).permutation(np.arange(1.0, 100))[:, None]
    assert fit_interval(residuals, 0 * residuals, 0.9).quantiles.ravel().tolist() == [5, 95]
    few = residuals[:19]
    assert fit_interval(few, 0 * few, 0.95).quantiles.ravel().tolist() == [-few.max(), few.max()]
    with pytest.raises(sd.InputError, match="at least 19 independent rows, but there are 18"):
        fit_interval(few[:18], 0 * few[:18], 0.95)


@pytest.mark.parametrize("noise", NOISE)
@pytest.mark.parametrize(("row_count", "coverage"), [(25, 0.95), (60, 0.8), (200, 0.95)])
def test_the_mean_coverage_is_nominal(noise, row_count, coverage):
    rng, rates = np.random.default_rng(0), []
    for _ in range(200):
        mean = rng.random((row_count + 300, 1))
        y = mean + NOISE[noise](rng, mean)
        interval = fit_interval(y[:row_count], mean[:row_count], coverage)
        rates.append(compute_coverage(*interval.compute_bounds(mean[-300:], None), y[-300:]))
    assert np.mean(rates) == pytest.approx(coverage, abs=0.02)


@pytest.mark.parametrize("correlation", [0, 0.5, 0.9, 1])
def test_the_coverage_holds_for_new_groups(correlation):
    rng, groups, rates = np.random.default_rng(0), np.arange(300) % 30, []
    for _ in range(300):
        y = correlation**0.5 * rng.normal(size=(30, 1))[groups]
        y += (1 - correlation) ** 0.5 * rng.normal(size=y.shape)
        interval = fit_interval(y, 0 * y, 0.9, groups)
        rates.append(compute_coverage(*interval.envelope, rng.normal(size=500)))
    assert np.mean(rates) == pytest.approx(0.9, abs=0.02)


def test_replicates_of_few_samples_are_too_few_rows():
    y = np.repeat(np.arange(10.0), 10)[:, None]
    with pytest.raises(sd.InputError, match="100 rows, which count as 10"):
        fit_interval(y, 0 * y, 0.95, y[:, 0])


@pytest.mark.parametrize("log_response", [False, True])
def test_a_trained_interval_follows_the_size_of_the_errors(log_response):
    rng = np.random.default_rng(0)
    X = rng.random((12_000, 2))
    y = np.exp(2 * X[:, 0] + rng.normal(0, 0.2, len(X)))
    options = {"model": "ridge", "transform": "none", "log_response": log_response}
    network = sd.search(X[:2000], y[:2000], coverage=0.9, random_state=0, **options)
    (low, high), is_large, y = network.predict_interval(X[2000:]), X[2000:, 0] > 0.5, y[2000:]
    assert compute_coverage(low, high, y) == pytest.approx(0.9, abs=0.02)
    assert np.mean((high - low)[is_large]) > 1.3 * np.mean((high - low)[~is_large])


def test_each_cluster_has_its_own_interval_and_no_label_is_saved(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, clusters = np.random.default_rng(0), np.arange(6600) % 2
    X = pd.DataFrame(rng.normal(size=(6600, 2)) + np.outer(clusters, [10, 0]), columns=["a", "b"])
    y = np.where(clusters, 5, -5) * X["b"] + np.where(clusters, 1, 0.1) * rng.normal(size=6600)
    options = {"model": "cw-spls", "clusters": 2, "local": "ols", "random_state": 0}
    network = sd.search(X[:600], y[:600], coverage=0.9, **options)
    low, high = network.predict_interval(X[600:])
    for cluster, std in enumerate((0.1, 1)):
        rows = clusters[600:] == cluster
        assert np.median((high - low)[rows]) == pytest.approx(2 * 1.645 * std, rel=0.15)
    assert abs(np.corrcoef(network.training_clusters, clusters[:600])[0, 1]) > 0.9
    sd.save(network, "model.json")
    assert sd.load("model.json").training_clusters is None

    X.assign(y=y)[:100].to_csv("data.csv", index=False)
    command = ["train", "data.csv", "--label", "y", "--clusters-output", "clusters.csv"]
    assert run_cli(capsys, *command)[0] == 2
    assert run_cli(capsys, *command, "--model", "cw-spls", "--clusters", 2, "--jobs", 1)[0] == 0
    assert abs(np.corrcoef(pd.read_csv("clusters.csv")["cluster"], clusters[:100])[0, 1]) > 0.8


def test_the_commands_report_the_intervals(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(80, 4)), columns=["a", "b", "u", "v"])
    table[["u", "v"]] += 3 * table[["a", "b"]].to_numpy()
    table.to_csv("data.csv", index=False)
    command = ["train", "data.csv", "--label", "u", "--label", "v", "--model", "ridge"]
    assert "80% coverage" in run_cli(capsys, *command, "--coverage", 0.8)[1]
    assert "at least 99" in run_cli(capsys, *command, "--coverage", 0.99)[2]
    predicted = pd.read_csv(io.StringIO(run_cli(capsys, "predict", "--data", "data.csv")[1]))
    low, high = sd.load("model.json").predict_interval(table)
    assert predicted[["u_low", "v_low"]].to_numpy() == pytest.approx(low)
    assert predicted[["u_high", "v_high"]].to_numpy() == pytest.approx(high)
    result = json.loads(run_cli(capsys, "evaluate", "--data", "data.csv", "--json")[1])
    expected = compute_coverage(low, high, table[["u", "v"]].to_numpy())
    assert result["scores"]["coverage"]["value"] == pytest.approx(expected)
    assert "coverage" in run_cli(capsys, "evaluate", "--data", "data.csv")[1]


def test_a_periodic_model_has_its_interval_around_the_tracked_rate():
    rng = np.random.default_rng(0)
    rates = np.repeat(rng.uniform(1, 3, 24), 600)
    X = pd.DataFrame({"pulse": np.sin(np.cumsum(2 * np.pi * rates / 25))})
    X += rng.normal(0, 1.5, X.shape)
    options = {"window": 200, "hop": 50, "rate": 25, "recordings": np.arange(len(X)) // 600}
    network = sd.search(X, 60 * rates, model="periodic", coverage=0.8, random_state=0, **options)
    tracked = network.predict(X)
    assert (tracked != network.predict(network.windows.select(X))).any()
    expected = network.head.interval.compute_bounds(tracked[:, None], None)[..., 0]
    assert np.array(network.predict_interval(X)) == pytest.approx(expected)
    assert sd.verify_export(network, recordings=[X[:1200].to_numpy()]).failures == []
    with pytest.raises(sd.InputError, match="cannot be adapted"):
        sd.adapt_network(network, X, 60 * rates)


def test_invalid_requests_are_refused():
    network, X = make_dense_network(0, [3, 1], classes=False)
    with pytest.raises(sd.InputError, match="train it with coverage"):
        network.predict_interval(X)
    with pytest.raises(sd.InputError, match="needs a regression"):
        sd.search(X, np.arange(len(X)) % 2 == 0, coverage=0.9)
    with pytest.raises(sd.InputError, match="not 95"):
        sd.search(X, X[:, 0], coverage=95)


def add_interval(example, slope=1.0, log=False):
    network, X = example
    if network.windows:
        X = np.concatenate([network.windows.cut(recording)[0] for recording in X])
    outputs = network.forward(network.transform(X))
    std, cluster_count = outputs.std(axis=0), len(network.switch.experts) if network.switch else 1
    quantiles = np.arange(1, cluster_count + 1)[:, None, None] * np.outer([-0.2, 0.3], std)
    interval = PredictionInterval(0.9, quantiles, np.quantile(outputs, [0.1, 0.9], 0), slope / std)
    return replace(network, head=replace(network.head, interval=interval, log=log)), X


EXPORTS = {
    "constant": lambda: add_interval(make_dense_network(0, [4, 1], classes=False), 0),
    "dense": lambda: add_interval(make_dense_network(1, [4, 3, 2], "tanh", classes=False)),
    "log": lambda: add_interval(make_stream_network(log=True, n_classes=0), log=True),
    "clusters": lambda: add_interval(make_switch_network(2, 4, 3, 2)),
}


@pytest.mark.parametrize("kind", EXPORTS)
def test_the_exports_give_the_interval(kind, tmp_path):
    network, X = EXPORTS[kind]()
    expected = np.reshape(network.predict_interval(X), (2, len(X), -1))
    session = onnxruntime.InferenceSession(sd.export(network, "onnx", tmp_path))
    assert [output.name for output in session.get_outputs()][-2:] == ["low", "high"]
    actual = session.run(["low", "high"], {"X": np.asarray(X, np.float32)})
    assert np.array(actual) == pytest.approx(expected, abs=1e-3 * expected.std())

    export = export_c(network, tmp_path, core="portable")
    scores = simulator.run_network(export.network, X).scores
    bounds = export.network.interval.compute_bounds(scores)
    low, high = bounds[np.arange(len(X)), network.predict_cluster(X)].swapaxes(0, 1)
    assert (low <= expected[0]).all() and (high >= expected[1]).all()
    assert np.mean(high - low) < np.mean(expected[1] - expected[0]) + 6 * export.max_error.mean()
    result = sd.verify_export(network, tmp_path, X)
    assert (result.failures, result.stages[-1].name) == ([], "intervals")
    assert list_undocumented_violations(export.source) == []

    # The extreme scores must not overflow.
    score = export.network.scores.bound.min()
    (tmp_path / "main.c").write_text(
        f'#include "model.h"\nstatic const int32_t scores[2] = {{{score}, -{score}}};\n'
        "int main(void) { float low[2], high[2]; model_get_interval(scores, low, high);\n"
        "return low[0] > high[0]; }\n"
    )
    sources = [export.source, tmp_path / "main.c", f"-I{export.source.parent}"]
    command = [*get_sanitizer_command("gcc"), *STRICT, *sources, "-o", tmp_path / "main"]
    subprocess.run(command, check=True)
    subprocess.run(tmp_path / "main", check=True)


def test_verify_finds_an_interval_that_omits_the_fixed_point_error(monkeypatch):
    network, X = EXPORTS["dense"]()
    original = quantize_interval
    monkeypatch.setattr(
        "sparsedeploy.fixed.network.quantize_interval",
        lambda a, b, error: original(a, b, 0 * error),
    )
    assert "narrower" in sd.verify_export(network, data=X).failures[0]


def test_a_plain_graph_has_the_envelope_of_the_clusters(tmp_path):
    network, X = EXPORTS["clusters"]()
    session = onnxruntime.InferenceSession(sd.export(network, "onnx", tmp_path, plain=True))
    actual = np.array(session.run(["low", "high"], {"X": X.astype(np.float32)}))
    expected = network.head.interval.compute_bounds(network.scores(X), np.full(len(X), 2))
    assert actual == pytest.approx(expected, abs=1e-3 * expected.std())


@pytest.mark.parametrize(("kind", "entry"), [("dense", "encode_int"), ("log", "stream")])
def test_the_measured_cost_includes_the_interval(kind, entry):
    require_program(get_program_name("m4", "gcc"))
    network, _ = EXPORTS[kind]()
    plain = replace(network, head=replace(network.head, interval=None))
    cost, baseline = (measure_network(n, "m4", None, [entry]).max_cost for n in (network, plain))
    assert cost.flash > baseline.flash + 50 and cost.cycles > baseline.cycles + 20
