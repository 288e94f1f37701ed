"""`sparsedeploy train`, as a user runs it."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from inspect import signature

import numpy as np
import pandas as pd
import psutil
import pytest
from sklearn.model_selection import cross_val_predict
from support import get_shared_path, require_program, run_cli

import sparsedeploy as sd
from sparsedeploy.cli.train import TOPICS
from sparsedeploy.estimators.folds import make_folds
from sparsedeploy.estimators.validation import draw_seed
from sparsedeploy.training.hyperparameters import HYPERPARAMETERS, MODELS


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    """Of eight features, f0 and f1 decide both the classes and the response."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(80, 8)).round(4), columns=[f"f{j}" for j in range(8)])
    signal = 3 * frame["f0"] - 2 * frame["f1"]
    frame["state"] = np.where(signal + rng.normal(size=80) > 0, "ill", "well")
    frame["dose"] = (signal + 0.3 * rng.normal(size=80)).round(4)
    frame.loc[::9, "f3"] = np.nan
    frame.to_csv("table.csv", index=False)
    return frame


def run_train(capsys, arguments, data="table.csv"):
    return run_cli(capsys, "train", data, "--features", "f*", "--jobs", 1, *arguments.split())


@pytest.mark.parametrize(
    ("arguments", "settings"),
    [
        ("--label state --model elm --units 30", {"n_hidden": 30, "penalty": "l1"}),
        (
            "--label state --model elm --units 20 --penalty l2 --alpha 0.1 --activation tanh "
            "--class-weight balanced",
            {"penalty": "l2", "alpha": 0.1, "activation": "tanh", "class_weight": "balanced"},
        ),
        ("--label dose --model elm --units 20 --penalty none", {"penalty": None}),
        (
            "--label state --model elm --units 30 --hidden sparse --refine --alpha 1",
            {"hidden": "sparse", "refine": True},
        ),
        ("--label dose --model mlp --units 8", {"n_hidden": 8}),
        ("--label state --model lasso", {"penalty": "l1"}),
        ("--label dose --model ridge --no-standardize", {"penalty": "l2", "standardize": False}),
        ("--label state --model spls --components 2", {"max_components": 2}),
        ("--label dose --model spls", {"max_components": "auto"}),
        ("--label dose --model spls --eta 0.5 --components 3", {"eta": 0.5, "n_components": 3}),
        ("--label dose --model spls --method le-cao --keep-x 2", {"keep_x": 2}),
        (
            "--label dose --model cw-spls --clusters 2 --local ridge --algorithm batch "
            "--gate plsda --rule soft",
            {"n_clusters": 2, "algorithm": "batch", "gate": "plsda", "rule": "soft"},
        ),
    ],
)
def test_each_model_kind_fits_with_explicit_hyperparameters(capsys, arguments, settings):
    status, out, err = run_train(capsys, f"{arguments} --folds 3")
    assert status == 0, err
    network = sd.load("model.json")
    assert settings.items() <= network.training["settings"].items()
    validation = network.training["validation"]
    if network.head.class_count:
        assert validation["score"] > 0.9
    else:
        assert validation["score"] < validation["baseline"] / 3
    assert "Main inputs:       f0" in out
    assert f"{validation['metric']} {validation['score']:.3f} ±" in out


def test_the_default_searches_and_shows_the_trade_off(capsys):
    status, out, err = run_train(capsys, "--label state --folds 2 --class-weight balanced")
    assert status == 0, err
    network = sd.load("model.json")
    assert "f0" in network.inputs and network.training["validation"]["folds"] == 2
    assert "Score against estimated cost on m4" in out
    assert f"{network.training['model']} *" in out


def test_a_budget_is_met_or_ends_with_status_1(capsys, tmp_path):
    require_program("arm-none-eabi-gcc")
    search = "--label dose --model ridge --folds 2 --core m0plus --no-encoder"
    status, _, err = run_train(capsys, f"{search} --max-flash 8")
    assert status == 1 and "the smallest" in err
    assert not (tmp_path / "model.json").exists()

    status, out, _ = run_train(capsys, f"{search} --max-flash 1K")
    assert status == 0 and "on m0plus, for predict" in out
    assert sd.load("model.json").training["settings"]["max_flash"] == 1024


def test_the_score_is_that_of_the_estimator_refitted_in_each_fold(capsys, table):
    run_train(capsys, "--label dose --model spls --eta 0.2 --components 2 --seed 4")
    X, folds = table.filter(regex="^f"), make_folds(80, 5, seed=draw_seed(4))
    held_out = cross_val_predict(sd.SparsePLS(2, 0.2), X, table["dose"], cv=folds)
    rmse = np.sqrt(np.mean((held_out - table["dose"]) ** 2))
    network = sd.load("model.json")
    assert [network.training["validation"]["score"], *network.head.rmse] == pytest.approx(
        [rmse] * 2
    )


def test_feature_selection_on_noise_scores_at_baseline(capsys):
    rng = np.random.default_rng(1)
    noise = pd.DataFrame(rng.normal(size=(40, 500))).add_prefix("f").assign(y=rng.normal(size=40))
    noise.to_csv("noise.csv", index=False)
    _, out, _ = run_train(capsys, "--label y --model spls --eta 0.7 --components 3", "noise.csv")
    assert "no better than the no-skill baseline" in out


@pytest.mark.parametrize("split_option", ["--group subject", "--time-blocks"])
def test_grouped_folds_prevent_leakage(capsys, split_option):
    rng = np.random.default_rng(2)
    subject = np.repeat(np.arange(10), 8)
    X = rng.normal(size=(10, 20))[subject] + 0.01 * rng.normal(size=(80, 20))
    frame = pd.DataFrame(X).add_prefix("f").assign(y=rng.normal(size=10)[subject], subject=subject)
    frame.to_csv("subjects.csv", index=False)
    scores = []
    for option in ("--group none", split_option):
        _, out, _ = run_train(capsys, f"--label y --model ridge --alpha 1 {option}", "subjects.csv")
        scores.append(sd.load("model.json").training["validation"]["score"])
    assert scores[1] > 10 * scores[0]
    assert "keeping together" in out


def test_score_is_labelled_within_subjects_if_folds_split_a_subject(capsys, table):
    table.assign(subject=[f"s{index // 8}" for index in range(80)]).to_csv("table.csv", index=False)
    for group, is_within_subjects in (("subject", False), ("none", True)):
        _, out, _ = run_train(capsys, f"--label state --model ridge --alpha 1 --group {group}")
        validation = sd.load("model.json").training["validation"]
        assert validation.get("within_subjects", False) == is_within_subjects
        assert ("within subjects" in out) == is_within_subjects


def test_a_class_of_one_row_is_noted_and_two_such_classes_are_refused(capsys, table):
    table.loc[5, "state"] = "odd"
    table.to_csv("table.csv", index=False)
    status, _, err = run_train(capsys, "--label state --model lasso --alpha 1")
    assert status == 0 and "'odd' cannot be predicted" in err
    assert np.sum(sd.load("model.json").training["validation"]["confusion"]) == 80

    table[table["state"] != "ill"].to_csv("table.csv", index=False)
    status, _, err = run_train(capsys, "--label state --model lasso")
    assert status == 2 and "only one row of 'odd'" in err


def test_summary_reports_a_constant_model(capsys):
    status, out, _ = run_train(capsys, "--label state --model elm --units 10 --alpha 1e6")
    assert status == 0 and "is a constant" in out and "units 10 -> 0, inputs 8 -> 0" in out


def test_summary_reports_non_convergence(capsys):
    _, out, err = run_train(capsys, "--label state --model elm --alpha 0.1 --solver gd --steps 200")
    assert "did not converge" in out
    assert "Note:" in err


def test_model_stores_the_missing_value_sentinel(capsys, table):
    table.assign(f0=table["f0"].mask(table.index < 4, -200)).to_csv("table.csv", index=False)
    run_train(capsys, "--label dose --model lasso --alpha 1 --missing -200")
    network = sd.load("model.json")
    assert network.predict(table.assign(f0=-200.0)) == pytest.approx(
        network.predict(table.assign(f0=np.nan))
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model lasso", "--label"),
        ("--label state --alpha 1", "--alpha does not apply to --model auto"),
        ("--label state --model elm --clusters 2", "--clusters does not apply to --model elm"),
        ("--label state --model elm --core m4", "apply to a budget"),
        ("--label state --model elm --max-inputs 2 --units 9", "--units does not apply"),
        ("--label state --model elm --penalty none --alpha 1", "--alpha does not apply"),
        ("--label state --model elm --alpha much", "'much' is not"),
        ("--label state --model cw-spls", "does not apply to a classification"),
        ("--label state --max-inputs 0", "Invalid value"),
        ("--label state --max-flash lots", "number of bytes"),
        ("--label state --time-blocks --group f0", "mutually exclusive"),
        ("--label dose --model lasso --class-weight balanced", "--class-weight does not apply"),
        ("--label dose --model spls --keep-x 2", "--keep-x does not apply"),
        ("--label dose --model spls --eta 1.5", "eta must be"),
        ("--label dose --model cw-spls --local ols --eta 0.5", "--eta does not apply"),
        ("--label dose --model cw-spls --gate neighbours", "is not one of"),
        ("--label dose --model lasso -o table.csv", "not a model"),
    ],
)
def test_usage_error_prints_one_message_and_changes_no_file(capsys, tmp_path, arguments, message):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, out, err = run_train(capsys, arguments)
    assert (status, out) == (2, "")
    assert message in err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_backup_of_the_model_never_overwrites_another_file(capsys, tmp_path):
    model, previous = tmp_path / "model.json", tmp_path / "model.previous.json"
    run_train(capsys, "--label dose --model lasso --alpha 1")
    first = model.read_bytes()
    _, out, _ = run_train(capsys, "--label dose --model ridge --alpha 1")
    assert previous.read_bytes() == first != model.read_bytes()
    assert previous.name in out

    previous.write_text("my notes")
    assert run_train(capsys, "--label dose --model lasso")[0] == 2
    assert previous.read_text() == "my notes"


def test_replicates_are_grouped_by_default(capsys):
    arguments = "--label Genotype --drop Treatment --drop Behavior --drop class --model elm"
    data = get_shared_path("data/mice_protein.csv")
    _, out, _ = run_cli(capsys, "train", data, *arguments.split(), "--alpha", 0.1, "--jobs", 1)
    assert "72 groups" in out
    assert 0.8 < sd.load("model.json").training["validation"]["score"] < 0.96


def test_two_jobs_write_the_same_file_as_one(capsys, tmp_path):
    run_train(capsys, "--label state --model elm --seed 3 -o one.json")
    run_train(capsys, "--label state --model elm --seed 3 -o two.json --jobs 2")
    run_train(capsys, "--label state --model elm --seed 4 -o other.json")
    serial, parallel, other = (
        (tmp_path / f"{name}.json").read_bytes() for name in ("one", "two", "other")
    )
    assert serial == parallel != other


def test_python_trains_as_the_command_does(capsys, tmp_path):
    run_train(capsys, "--label state --model ridge --folds 2 --positive well --sensitivity 0.9")
    table = sd.read_table("table.csv", label="state", features="f*")
    options = {"folds": 2, "positive": "well", "sensitivity": 0.9, "random_state": 0}
    sd.save(sd.train(table, model="ridge", **options), "own.json")
    assert (tmp_path / "own.json").read_bytes() == (tmp_path / "model.json").read_bytes()


def test_threshold_and_novelty_options_are_applied(capsys):
    _, out, _ = run_train(
        capsys, "--label state --model lasso --alpha 9 --positive ill --specificity 0.97"
    )
    network = sd.load("model.json")
    assert network.novelty_detector and network.training["validation"]["recall"]["well"] == 1
    assert re.search(r"Recall: +ill 0\.\d+, well 1.000\nThreshold: +ill from", out)
    run_train(capsys, "--label state --model lasso --alpha 9 --unknown-rate 0")
    assert sd.load("model.json").novelty_detector is None


def test_covariates_are_retained_and_block_importance_is_reported(capsys):
    roles = "--covariate f7 --block early=f0 --transform none"
    status, out, err = run_train(capsys, f"--label dose --model lasso --folds 2 {roles}")
    assert status == 0, err
    network = sd.load("model.json")
    assert "f7" in network.inputs and network.training["blocks"]["early"] == pytest.approx(
        9 / 13, abs=0.1
    )
    assert "Block importance:" in out


def test_a_clusterwise_model_has_one_score(capsys):
    options = "--clusters 2 --local ols --algorithm batch --folds 2"
    _, out, _ = run_train(capsys, f"--label dose --model cw-spls {options}")
    in_table = re.search(r"2 \* +\S+ +(\S+) ±", out)[1]
    assert f"Cross-validated:   RMSE {in_table} ±" in out


def test_help_is_grouped_by_topic_and_lists_supported_values(capsys):
    out = run_cli(capsys, "train", "--help")[1]
    assert out.index("Raw signals:") < out.index("--hop") < out.index("Budget:")
    assert "|".join(MODELS) in out and "neighbours|" not in out and "|random" not in out


def test_help_in_python_lists_every_keyword_with_its_default():
    search, train = (signature(function).parameters for function in (sd.search, sd.train))
    assert list(search)[:3] == ["X", "y", "groups"]
    assert search.keys() - {"X", "y"} == train.keys() - {"table"}
    assert (search["model"].default, search["unknown_rate"].default) == ("auto", 0.01)
    other_options = {"output", "jobs", "scheduler", "clusters_output"}
    assert TOPICS.keys() - signature(sd.read_table).parameters.keys() - other_options < train.keys()
    documented = set(re.findall(r"\w+", sd.search.__doc__))
    assert search.keys() - HYPERPARAMETERS.keys() <= documented


def test_a_terminal_gets_a_bar_with_the_time_left_and_a_pipe_gets_lines(capsys, monkeypatch):
    _, _, err = run_train(capsys, "--label dose --model ridge --alpha 1")
    assert "Training ridge on all rows and in 5 folds\n" in err and "\x1b" not in err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    _, _, err = run_train(capsys, "--label dose --model ridge --alpha 1")
    assert re.search(r"━.*100%.*\d:\d\d:\d\d", err)


@pytest.mark.skipif(os.name != "posix", reason="signals a process group")
def test_ctrl_c_stops_the_workers_and_leaves_no_file(tmp_path):
    nonterminating_options = "--model elm --alpha 1 --solver gd --steps 1000000000 --jobs 2"
    # A shell's background job, as a test run may be, passes on an ignored SIGINT.
    program = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
    program += "from sparsedeploy.cli.app import main; main()"
    command = [sys.executable, "-c", program, "train"]
    command += [
        "table.csv",
        "--label",
        "state",
        "--features",
        "f*",
        *nonterminating_options.split(),
    ]
    process = psutil.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)
    try:
        children = []
        while sum(sum(child.cpu_times()[:2]) > 0.3 for child in children) < 2:
            assert process.poll() is None
            time.sleep(0.05)
            children = process.children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        process.communicate(timeout=60)  # ends when no worker holds the pipe
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 130
    assert [path.name for path in tmp_path.iterdir()] == ["table.csv"]
