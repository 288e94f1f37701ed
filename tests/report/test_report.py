"""The report: its figures, its refusals, and the page in a real browser."""

import hashlib
import json
import os
import re
import subprocess
from dataclasses import replace
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pytest
from deployed import make_stream_network
from support import require_program, run_cli

import sparsedeploy as sd
from sparsedeploy.errors import InputError
from sparsedeploy.network import summary
from sparsedeploy.network.heads import RegressionHead
from sparsedeploy.network.layers import Dense
from sparsedeploy.network.model import Network
from sparsedeploy.network.preprocessing.features import Features
from sparsedeploy.report import plots
from sparsedeploy.verification.cost import measure_network

UNSAFE_NAMES = [
    "<script>document.title = 'broken'</script>",
    '"><img src=x onerror=alert(1)>',
    "</td></table><!--",
    r"$\frac{a$ & {{ 7 * 7 }}",
    "_基因 µ\u200b",
    "w" * 300,
]
TRADEOFF = {
    "metric": "AUC",
    "core": "m4",
    "measured": False,
    "candidates": [
        {"model": UNSAFE_NAMES[0], "score": 0.8, "error": 0.02, "cycles": 90, "chosen": True},
        {"model": "elm", "score": 0.9, "error": 0.01, "cycles": 4000, "fits": False},
    ],
}


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(90, len(UNSAFE_NAMES)))
    cluster = np.arange(90) % 2
    X[:, 0] += 6 * cluster
    frame = pd.DataFrame(X, columns=UNSAFE_NAMES)
    frame["<b>state"] = np.array(UNSAFE_NAMES[2:5])[X[:, 1:4].argmax(axis=1)]
    frame["$y$"] = np.where(cluster, 3, -3) * X[:, 1] + X[:, 2] + 0.1 * rng.normal(size=90)
    return frame


@pytest.fixture(scope="module")
def elm(table):
    network = sd.search(
        table[UNSAFE_NAMES], table["<b>state"], model="elm", units=20, folds=2, random_state=0
    )
    return replace(network, training=network.training | {"tradeoff": TRADEOFF})


@pytest.fixture(scope="module")
def clusterwise(table):
    options = {"model": "cw-spls", "clusters": 2, "local": "ols", "folds": 2, "random_state": 0}
    return sd.search(table[UNSAFE_NAMES], table["$y$"], **options)


def render_in_browser(directory, width):
    """What a frame of this width makes of report.html, with every table expanded."""
    (directory / "probe.html").write_text(
        f"""<iframe src="report.html" width="{width}" height="800"></iframe><pre></pre><script>
        onload = () => {{
          const page = frames[0].document, all = (selector) => [...page.querySelectorAll(selector)];
          all("details").forEach((details) => details.open = true);
          document.querySelector("pre").textContent = encodeURIComponent(JSON.stringify({{
            title: page.title,
            text: page.body.innerText,
            drawn: all("img").map((image) => image.naturalWidth > 0),
            foreign: all("script, b, [onerror], [href], [src]:not([src^='data:'])").length,
            clipped: all(".scroll, .wide").filter((e) => e.scrollWidth > e.clientWidth).length,
            overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
          }}));
        }}</script>"""
    )
    flags = """--headless --disable-gpu --disable-quic --no-first-run --disable-sync --dump-dom
        --disable-background-networking --disable-component-update --allow-file-access-from-files"""
    command = [
        require_program("chromium"),
        *flags.split(),
        f"--user-data-dir={directory / 'profile'}",
    ]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    command.append((directory / "probe.html").as_uri())
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    return json.loads(unquote(re.search("<pre>(.*?)</pre>", dom)[1]))


@pytest.mark.parametrize(
    ("model", "width", "plot_count"), [("elm", 360, 10), ("clusterwise", 1200, 7)]
)
def test_the_page_shows_unsafe_names_as_text(
    request, capsys, monkeypatch, tmp_path, table, model, width, plot_count
):
    network = request.getfixturevalue(model)
    monkeypatch.chdir(tmp_path)
    sd.save(network, "<b>.json")
    table.iloc[:, ::-1].to_csv("rows.csv", index=False)
    with monkeypatch.context() as without_compilers:
        without_compilers.setenv("PATH", "")
        status, _, err = run_cli(capsys, "report", "<b>.json", "--data", "rows.csv")
    assert status == 0, err

    page = render_in_browser(tmp_path, width)
    assert page["title"] == "<b>: model report"
    assert (page["foreign"], page["overflow"], page["drawn"]) == (0, 0, [True] * plot_count)
    assert width < 1200 or page["clipped"] == 0
    for text in (*UNSAFE_NAMES, summary.describe_score(network), "90 rows of the data"):
        assert text in page["text"]
    assert re.search("Not measured on Cortex-M4.*gcc-arm-none-eabi", page["text"])


def test_the_page_of_a_bare_model_gives_the_measured_cost(capsys, monkeypatch, tmp_path, elm):
    require_program("arm-none-eabi-gcc")
    monkeypatch.chdir(tmp_path)
    sd.save(replace(elm, training={}), "model.json")
    assert run_cli(capsys, "report")[0] == 0
    page, cost = (
        (tmp_path / "report.html").read_text("utf-8"),
        measure_network(elm, "m4").costs["predict"],
    )
    cells = "".join(f"<td>{n:,}</td>" for n in (cost.flash, cost.ram, cost.stack, cost.cycles))
    assert cells in page
    assert "no cross-validated score" in page


def test_a_report_never_replaces_another_page(capsys, tmp_path, elm):
    sd.save(elm, tmp_path / "model.json")
    (tmp_path / "mine.html").write_text("<html>")
    status, _, err = run_cli(
        capsys, "report", tmp_path / "model.json", "-o", tmp_path / "mine.html"
    )
    assert (status, (tmp_path / "mine.html").read_text()) == (2, "<html>")
    assert "not a report" in err


@pytest.mark.parametrize(
    ("part", "damage"),
    [
        ("validation", {"score": "high"}),
        ("path", {"chosen": 1e308}),
        ("validation", {"confusion": [[1, 2], [3]]}),
        (
            "validation",
            {"roc": [{"label": "", "false_positive_rate": [0], "true_positive_rate": []}]},
        ),
        ("path", {"units": []}),
        ("path", {"chosen": -1}),
    ],
)
def test_a_damaged_training_block_is_named(capsys, tmp_path, elm, part, damage):
    training = elm.training | {part: elm.training[part] | damage}
    sd.save(replace(elm, training=training), tmp_path / "model.json")
    status, _, err = run_cli(capsys, "report", tmp_path / "model.json", "-o", tmp_path / "r.html")
    assert status == 2 and f"training.{part}" in err
    assert not (tmp_path / "r.html").exists()


def test_the_page_leads_with_the_score_on_the_data_given(capsys, monkeypatch, tmp_path):
    """Its response is whole, and written with a decimal comma."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "")
    X = np.random.default_rng(0).normal(size=(120, 2))
    table = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "age": (100 - 9 * X[:, 0]).round()})
    table[:80].to_csv("train.csv", sep=";", decimal=",", index=False)
    table = table[80:].assign(age=table["age"] + 7)
    table.to_csv("test.csv", sep=";", decimal=",", index=False)
    assert run_cli(capsys, "train", "train.csv", "--label", "age", "--model", "ridge")[0] == 0
    assert run_cli(capsys, "report", "--data", "test.csv")[0] == 0
    page, network = (tmp_path / "report.html").read_text("utf-8"), sd.load("model.json")
    error = np.sqrt(np.mean((network.predict(table) - table["age"]) ** 2))
    assert re.search('class="headline">(.*?) [(]', page)[1] == f"RMSE {error:.3f}"
    for name in ("train.csv", "test.csv"):
        digest = hashlib.sha256((tmp_path / name).read_bytes()).hexdigest()
        assert f"{name}, SHA-256 <code>{digest}<" in page
    assert re.search("<td>a</td><td>age</td><td>negative</td><td>-[89]", page)


def test_a_recording_is_drawn_with_its_labels(capsys, monkeypatch, tmp_path):
    network, recordings = make_stream_network(smooth=3)
    samples = recordings[1]
    *channels, strips = plots.recording(network, samples, ["walk"] * 48).axes
    assert channels[2].lines[0].get_ydata().max() == pytest.approx(samples[:, 2].max())
    assert strips.get_xlim() == pytest.approx((0, len(samples) / 50))
    y_pred = [network.outputs.index(label) for label in network.predict(samples)]
    drawn = [len(bars.get_paths()) for bars in strips.collections]
    assert drawn == [
        48,
        *np.unique(y_pred, return_counts=True)[1],
        network.is_unknown(samples).sum(),
    ]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "")
    sd.save(network, "model.json")
    table = pd.DataFrame(samples, columns=network.windows.channels)
    table.assign(state=np.where(table.index < 200, "rest", "run")).to_csv("rows.csv", index=False)
    status, _, err = run_cli(capsys, "report", "--data", "rows.csv")
    assert status == 0, err
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "Scored on 48 windows" in page and "A stretch of one recording" in page


def test_figures_plot_the_recorded_values(elm, clusterwise, table):
    path = elm.training["path"]
    assert plots.penalty_path(elm).axes[1].lines[0].get_ydata().tolist() == path["units"]
    bars = plots.beta_histogram(elm).axes[0].patches
    assert sum(bar.get_height() for bar in bars) == elm.layers[-1].n_weights

    axes = plots.predicted_against_observed(clusterwise, table, table["$y$"]).axes[0]
    points = np.vstack([line.get_xydata() for line in axes.lines[1:]])
    expected = np.column_stack([table["$y$"], clusterwise.predict(table)])
    assert np.sort(points, axis=0) == pytest.approx(np.sort(expected, axis=0))
    with pytest.raises(InputError, match=r"no training\.validation\.roc"):
        plots.roc(clusterwise)


def read_report(network, directory, *arguments, **options):
    return sd.write_report(network, directory / "report.html", *arguments, **options).read_text(
        "utf-8"
    )


def test_the_page_has_checksums_assumptions_and_the_kind_of_error(
    monkeypatch, tmp_path, elm, table
):
    monkeypatch.setenv("PATH", "")
    validation = elm.training["validation"] | {"within_subjects": True}
    training = elm.training | {"assumptions": ["Counts <b> 0."], "validation": validation}
    reading = {"assumptions": ["t is a clock."], "files": [["train.csv", "ab12"]]}
    network = replace(elm, training=training, reading=reading)
    (path := tmp_path / "test.csv").write_bytes(b"rows")
    page = read_report(network, tmp_path, table, table["<b>state"], data_files=[path])
    for text in (
        "<li>t is a clock.</li>",
        "<li>Counts &lt;b&gt; 0.</li>",
        "train.csv, SHA-256 <code>ab12<",
        f"test.csv, SHA-256 <code>{hashlib.sha256(b'rows').hexdigest()}<",
        "within subjects (± standard deviation over folds;",
        "± standard error)",
        "device accuracy",
    ):
        assert text in page
    assert re.findall("<h2>(.*)</h2>", page)[-1] == "On the chip"

    settings = training["settings"] | {"max_flash": 4096}
    page = read_report(replace(network, training=training | {"settings": settings}), tmp_path)
    assert page.index("On the chip") < page.index("What the inputs do")


def test_a_network_prints_as_its_summary(elm):
    assert f"Cross-validated:   {summary.describe_score(elm)}" in repr(elm).splitlines()
    assert "Compaction:" in repr(replace(elm, training={}))


@pytest.mark.parametrize(
    ("template", "first", "positions"),
    [("nm{}", 1100, [1104, 1138]), ("{}", 850, [854, 888]), ("gene{}", 100, [1, 2])],
)
def test_spectral_coefficients_are_drawn_against_wavelength(template, first, positions):
    names = [template.format(first + 2 * index) for index in range(30)]
    features = Features.from_data(np.random.default_rng(0).normal(size=(9, 30)), names)
    weights = np.zeros((30, 2))
    weights[[2, 19]] = [[1, -2], [3, 4]]
    target = RegressionHead(("u", "v"), np.ones(2), np.ones(2))
    network = sd.compact(Network((features,), (Dense(weights, np.zeros(2)),), target))
    network.training["removed_inputs"] = [name for name in names if name not in network.inputs]
    panels = plots.coefficients(network).axes
    for axes, expected in zip(panels, weights[[2, 19]].T, strict=True):
        tips = np.array(axes.collections[0].get_segments())[:, 1]
        assert tips == pytest.approx(np.c_[positions, expected])


def test_a_windowed_regression_has_residuals_and_limits_of_agreement(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", "")
    network, recordings = make_stream_network(n_classes=0)
    samples, y = recordings[1], np.full(len(recordings[1]), 2.0)
    errors = network.predict(samples) - 2
    assert plots.plot_residuals(network, samples, y).axes[0].lines[1].get_ydata() == pytest.approx(
        -errors
    )
    lines = plots.plot_bland_altman(network, samples, y).axes[0].lines[:3]
    expected = errors.mean() + np.array([0, -1.96, 1.96]) * errors.std(ddof=1)
    assert [line.get_ydata()[0] for line in lines] == pytest.approx(expected, rel=1e-3)
    page = read_report(network, tmp_path, samples, y)
    assert all(text in page for text in ("Bland–Altman", "<td>SEP<", "<td>MAE<", "Over time"))
    assert "The data has no labels" in read_report(network, tmp_path, samples)
