"""Training on raw samples: folds, lengths in seconds, and the three commands."""

import json

import numpy as np
import pandas as pd
import pytest
from support import require_program, run_cli

import sparsedeploy as sd
from sparsedeploy.estimators.windows import selection
from sparsedeploy.training import windows
from sparsedeploy.training.windows import build_windowed_training_set, parse_sample_count

CHANNELS = ["ax", "ay", "az", "gx", "gy", "gz"]


@pytest.fixture(autouse=True)
def limit_candidates(monkeypatch):
    monkeypatch.setattr(selection, "CANDIDATE_COUNT", 400)
    monkeypatch.setattr(selection, "MUTATION_COUNT", 100)


@pytest.mark.parametrize("groups", [None, np.arange(3000) // 500])
def test_no_sample_is_on_both_sides_of_a_fold(groups):
    X, y = pd.DataFrame({"row": np.arange(3000)}), np.arange(3000) // 170 % 2
    windowed = build_windowed_training_set(
        X, y, is_classification=True, window=40, hop=7, groups=groups
    )
    rows = windowed.training_set.X[..., 0]
    held_out = np.sort(np.concatenate([test for _, test in windowed.folds]))
    assert held_out.tolist() == [*range(len(rows))]
    for train, test in windowed.folds:
        assert len(train) > len(rows) / 2 and not np.isin(rows[train], rows[test]).any()


def test_labels_that_the_signal_cannot_predict_score_no_better_than_chance():
    """Selecting among thousands of features on all the windows would fit this noise."""
    X, recordings = np.random.default_rng(0).normal(size=(60 * 64, 2)), np.arange(60 * 64) // 64
    options = {"window": 32, "hop": 8, "model": "ridge", "unknown_rate": 0, "random_state": 0}
    network = sd.search(X, recordings % 2, recordings, recordings=recordings, **options)
    assert network.training["validation"]["score"] < 0.65


def test_lengths_in_seconds_need_the_rate():
    assert [parse_sample_count("--hop", text, 62.5) for text in (7, "7", "2s", "80ms")] == [
        7,
        7,
        125,
        5,
    ]
    with pytest.raises(sd.InputError, match=r"window.*2s.* needs the rate"):
        parse_sample_count("--window", "2s", None)
    with pytest.raises(sd.InputError, match="takes samples"):
        parse_sample_count("--window", "2.5", 50)


def test_short_recordings_are_noted_and_a_lost_class_is_refused():
    recordings = np.repeat(np.arange(5), [200, 200, 20, 200, 200])
    X, options = (
        np.ones((820, 1)),
        {"is_classification": True, "window": 32, "recordings": recordings},
    )
    (note,) = build_windowed_training_set(X, recordings % 2, **options).notes
    assert note.startswith("1 of 5 recordings are shorter than the window")
    with pytest.raises(sd.InputError, match="no window of 32 samples is mostly 2"):
        build_windowed_training_set(X, recordings % 3, **options)


def test_padding_keeps_short_recordings():
    recordings = np.repeat(np.arange(5), [200, 200, 20, 200, 200])
    options = {"is_classification": True, "window": 32, "recordings": recordings, "pad": True}
    windowed = build_windowed_training_set(np.ones((820, 1)), recordings % 2, **options)
    assert np.bincount(windowed.recordings).tolist() == [11, 11, 1, 11, 11]
    assert windowed.windows.pad


def test_training_excludes_unlabelled_rows():
    rows = np.arange(2000)
    y = pd.Series(np.where(rows // 100 % 2, "walk", "rest")).mask(rows % 100 >= 60)
    training_set = build_windowed_training_set(
        rows[:, None], y, is_classification=True, window=50
    ).training_set
    assert training_set.X[:, 0, 0].tolist() == [*range(0, 2000, 100)]
    assert training_set.classes == ("rest", "walk") and training_set.y_true.tolist() == [0, 1] * 10


def test_runs_that_label_no_window_stop_training_unless_events_is_false():
    y = np.repeat(np.tile(["adl", "fall"], 20), np.tile([200, 60, 200, 10], 10))
    X, options = np.ones((len(y), 1)), {"is_classification": True, "window": 50}
    with pytest.raises(sd.InputError, match=r"10 of the 20 runs of 'fall'.*events"):
        build_windowed_training_set(X, y, **options)
    (note,) = build_windowed_training_set(X, y, events=False, **options).notes
    assert note.startswith("10 of the 20 runs of 'fall'")


def test_a_glitch_saturates_and_is_reported():
    X = pd.DataFrame({"ax": np.random.default_rng(0).normal(0, 0.1, 2000).round(3)})
    X.loc[77, "ax"] = 9999
    windowed = build_windowed_training_set(
        X, np.arange(2000) // 200 % 2, is_classification=True, window=50
    )
    assert windowed.windows.counts_per_unit == [1000] and windowed.windows.count_offsets == [0]
    assert windowed.notes[0].endswith("in 1 of 2,000 samples: 9999 in row 78")


def test_windows_that_nearly_coincide_are_thinned(monkeypatch):
    monkeypatch.setattr(windows, "MAX_WINDOW_SAMPLES", 10_000)
    X = np.arange(2000)[:, None]
    windowed = build_windowed_training_set(
        X, X[:, 0] // 1000, is_classification=True, window=20, hop=1
    )
    assert windowed.windows.hop == 1 and windowed.training_set.X.size <= 10_000


def test_from_samples_to_verified_c_within_a_budget(tmp_path, monkeypatch, capsys):
    require_program("arm-none-eabi-gcc")
    monkeypatch.chdir(tmp_path)
    table = sd.simulate_motion(n_subjects=4, seconds=10)
    table[["ax", "ay", "az"]] /= 1000
    table.to_csv("motion.csv", index=False)
    train = "train motion.csv --label activity --window 2s --model ridge --smooth 3 --jobs 1"
    budget = "--max-inputs 2 --max-cycles 2500 --core m0plus"
    status, summary, _ = run_cli(capsys, *train.split(), *budget.split())
    assert status == 0 and "can be switched off" in summary and "smoothed over 3" in summary
    network = sd.load("model.json")
    assert (network.windows.window, network.windows.hop) == (100, 50) and len(network.inputs) <= 2
    assert network.training["validation"]["score"] > 0.8

    assert run_cli(capsys, "export", "--target", "c", "--core", "m0plus")[0] == 0
    assert run_cli(capsys, "verify", "--data", "motion.csv")[0] == 0
    manifest = json.loads(next(tmp_path.rglob("*.manifest.json")).read_text())
    assert manifest["channels"] == CHANNELS
    assert manifest["counts_per_unit"] == [1000, 1000, 1000, 1, 1, 1]
