"""Event models: detection, scoring, training, and the compiled stream."""

import io
import json
import re
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
import pandas as pd
import pytest
from compiled import export_c, get_sanitizer_command
from deployed import build_program, make_stream_network, run_program
from support import ROOT, run_cli

import sparsedeploy as sd
from sparsedeploy.datasets.falls import simulate_falls
from sparsedeploy.fixed.replay import get_push_results, run_stream
from sparsedeploy.network.event_detector import EventDetector
from sparsedeploy.network.heads import ClassificationHead
from sparsedeploy.network.layers import Dense
from sparsedeploy.network.model import Network
from sparsedeploy.network.preprocessing.features import Features
from sparsedeploy.network.preprocessing.window_features import WindowFeature
from sparsedeploy.network.preprocessing.windows import Windows
from sparsedeploy.network.segmentation import segment_samples
from sparsedeploy.training import event_timeline
from sparsedeploy.training.event_timeline import EventTimeline
from sparsedeploy.training.events import EventOptions, EventTuner
from sparsedeploy.training.windows import build_windowed_training_set
from sparsedeploy.verification.bit_exact import build_stream_cases, run_cases
from sparsedeploy.verification.execution import create_host_device

WINDOWS = {"window": 20, "hop": 5, "rate": 10, "events": True}


def detect_stepwise(detector, class_indices):
    """The detector's definition, one window at a time."""
    active, last_report, reports = detector.background, -np.inf, []
    for index, newest in enumerate(class_indices):
        recent = class_indices[max(index + 1 - detector.min_windows, 0) : index + 1]
        if list(recent) != [newest] * detector.min_windows or newest == active:
            continue
        if newest == detector.background:
            active = newest
        elif index - last_report >= detector.refractory_windows:
            active, last_report = newest, index
            reports.append(index)
    return reports


def make_timeline(labels, recordings=None, window=10, hop=5):
    samples = np.zeros((len(labels), 1), np.float32)
    segmentation = segment_samples(samples, ["x"], window, hop, y=labels, recordings=recordings)
    return EventTimeline.from_segmentation(segmentation, 0, 10.0)


def make_peak_network():
    """A window of 10 samples at 10 Hz is a tap if its maximum exceeds 50."""
    windows = Windows(
        ("x",), 10, 5, np.ones(1), (WindowFeature("maximum", ((0, 0, 1),), 0, 5, n_hops=2),), 10.0
    )
    features = Features.from_data(np.array([[0.0], [100.0]]))
    layer = Dense(np.array([[0.0, 4.0]]), np.zeros(2))
    head = ClassificationHead("label", ("none", "tap"), 1, 0.5)
    return Network((windows, features), (layer,), head, postprocessor=EventDetector(0, 1, 2))


def make_recordings(seed=0, subject_count=4):
    """Spikes with one labelled sample, and hums that are six windows long; 24 of each."""
    random, tables = np.random.default_rng(seed), []
    for subject in range(subject_count):
        x, labels = random.normal(0, 10, 3000), np.full(3000, "quiet", object)
        for start in np.arange(100, 2900, 480) + random.integers(40, size=6):
            x[start], labels[start] = 400, "spike"
            x[start + 200 : start + 320] -= 150
            labels[start + 200 : start + 320] = "hum"
        tables.append(pd.DataFrame({"subject": subject, "event": labels, "x": x.round()}))
    return pd.concat(tables, ignore_index=True)


def train_events(table, **options):
    return sd.search(table[["x"]], table["event"], random_state=0, **WINDOWS | options)


@cache
def get_trained_network():
    table = make_recordings()
    return train_events(table, groups=table["subject"], model="ridge", folds=3)


@pytest.mark.parametrize(("min_windows", "refractory"), list(product([1, 2, 3], [1, 4, 9])))
def test_detector_matches_its_definition_in_each_recording(min_windows, refractory):
    random = np.random.default_rng(min_windows)
    class_indices = random.integers(3, size=400).repeat(random.integers(1, 6, 400))[:900]
    detector = EventDetector(1, min_windows, refractory)
    expected = [
        start + index
        for start in range(0, 900, 100)
        for index in detect_stepwise(detector, class_indices[start : start + 100])
    ]
    assert len(expected) > 20
    assert detector.find_detections(class_indices, np.arange(900) // 100).tolist() == expected


def test_window_labels_cover_short_and_long_events():
    labels = np.zeros(80, int)
    labels[12], labels[33:58] = 1, 2
    # The windows start at 0, 5, 10 and so on. Those at 25 and 55 hold 2 and 3 samples of class 2.
    expected = [0, 1, 1, 0, 0, -1, 2, 2, 2, 2, 2, -1, 0, 0, 0]
    assert make_timeline(labels).window_labels.tolist() == expected


def test_subsampling_the_background_keeps_every_event_window(monkeypatch):
    monkeypatch.setattr(event_timeline, "MAX_CLASS_WINDOWS", 50)
    timeline = make_timeline((np.arange(5000) % 500 == 252).astype(int))
    selected = timeline.window_labels[timeline.select_training_windows()]
    assert np.bincount(selected).tolist() == [50, 20]


@pytest.mark.parametrize(
    ("detections", "class_index", "expected"),
    [
        ([0], 1, [-1, -1]),  # The window ends at sample 9, before the first event.
        ([1, 2], 1, [1, -1]),
        ([3], 1, [3, -1]),  # It ends at 24, one window after the event's last sample.
        ([4], 1, [-1, -1]),
        ([1], 2, [-1, -1]),
        ([8], 1, [-1, 8]),
        ([9], 1, [-1, -1]),  # It is in the next recording.
    ],
)
def test_a_detection_matches_only_an_event_of_its_class_and_time(detections, class_index, expected):
    labels = np.isin(np.arange(100), [13, 14, 49]).astype(int)
    timeline = make_timeline(labels, np.arange(100) // 50)
    matches = timeline.match_detections(np.array(detections), np.full(18, class_index))
    assert matches.tolist() == expected


def test_evaluation_counts_events():
    """Each subject has 360 s, taps at three samples, a missed tap and `subject` false alarms."""
    x, y = np.zeros((3, 3600)), np.full((3, 3600), "none", object)
    x[:, [102, 502, 902]], y[:, [102, 502, 902, 1300]] = 100, "tap"
    x[1:, 2000] = x[2, 3000] = 100
    result = sd.evaluate(
        make_peak_network(), x.reshape(-1, 1), y.ravel(), np.arange(3).repeat(3600)
    )
    assert {key: score.value for key, score in result.scores.items()} == pytest.approx(
        {
            "event_recall": 9 / 12,
            "event_precision": 9 / 12,
            "false_alarms_per_hour": 10,
            "latency_seconds": 0.2,
            "device_event_recall": 9 / 12,
            "device_false_alarms_per_hour": 10,
        }
    )
    rate = result.scores["false_alarms_per_hour"]
    assert result.resampled == "groups" and 0 < rate.low < 10 < rate.high
    assert [group["false_alarms"] for group in result.groups.values()] == [0, 1, 2]


def test_recordings_without_events_have_only_a_false_alarm_rate(tmp_path):
    X, y = np.zeros((3600, 1)), ["none"] * 3600
    result = sd.evaluate(make_peak_network(), X, y, device=False)
    assert list(result.scores) == ["false_alarms_per_hour"]
    assert result.scores["false_alarms_per_hour"].high == pytest.approx(36.89, abs=0.01)
    page = sd.write_report(make_peak_network(), tmp_path / "report.html", X, y).read_text()
    assert "false alarms per hour 0" in page


def test_report_plots_missed_events_and_false_alarms(tmp_path):
    x, y = np.zeros(600), np.full(600, "none", object)
    x[[102, 400]], y[[102, 300, 599]] = 100, "tap"
    page = sd.write_report(make_peak_network(), tmp_path / "report.html", x[:, None], y).read_text()
    for text in ("event recall 0.333", "2 of 2 missed events", "1 of 1 false alarms"):
        assert text in page


def test_detect_events_takes_any_length_and_needs_an_event_model():
    network, x = make_peak_network(), np.zeros((60, 1))
    x[22] = 100
    assert network.detect_events(x).to_dict("list") == {"sample": [24], "label": ["tap"]}
    assert network.detect_events(x[:4]).empty
    with pytest.raises(sd.InputError, match="trained with"):
        replace(network, postprocessor=None).detect_events(x)
    with pytest.raises(sd.InputError, match="a row for each sample"):
        sd.evaluate(network, x.reshape(6, 10, 1), ["none"] * 6)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        # 18 of 19 events give an expected recall of 18 / 20; the tie goes to the first detector.
        ({"sensitivity": 0.9}, (0, 2)),
        ({"sensitivity": 0.95}, (1, 0)),
        ({"false_alarms_per_hour": 12}, (0, 2)),  # (3 + 1) false alarms in 1/3 hour
        ({"false_alarms_per_hour": 11.9}, (1, 3)),
        ({}, (0, 2)),
    ],
)
def test_operating_point_meets_the_target_on_new_data(options, expected):
    y = np.where((np.arange(12000) % 600 == 599) & (np.arange(12000) < 11500), "tap", "none")
    X = np.random.default_rng(0).normal(size=(12000, 1))
    windowed = build_windowed_training_set(X, y, is_classification=True, **WINDOWS)
    tuner = EventTuner(windowed, windowed.timeline, EventOptions(**options))
    hits = np.array([[19, 18, 18, 10], [19, 18, 17, 12]])
    false_alarms = np.array([[30, 9, 3, 0], [20, 3, 3, 1]])
    assert tuner._select_operating_point(hits, false_alarms) == expected


def test_training_reports_each_short_and_long_event_once_with_its_class():
    network, table = get_trained_network(), make_recordings(seed=1)
    assert network.training["validation"]["events"]["event_count"] == 48
    result = sd.evaluate(network, table, table["event"], table["subject"])
    counts = {"events": 48, "missed_events": 0, "false_alarms": 0, "hours": pytest.approx(1 / 3)}
    assert (result.event_counts, list(result.classes), result.notes) == (
        counts,
        ["hum", "spike"],
        [],
    )
    assert network.detect_events(table[:3000])["label"].tolist() == ["spike", "hum"] * 6
    table = make_recordings()
    assert "training set" in sd.evaluate(network, table, table["event"], table["subject"]).notes[0]


def test_commands_print_events(capsys, tmp_path):
    network, model, data = get_trained_network(), tmp_path / "model.json", tmp_path / "test.csv"
    sd.save(network, model)
    table = make_recordings(seed=1, subject_count=1).drop(columns="subject")
    table.to_csv(data, index=False)
    rows = pd.read_csv(io.StringIO(run_cli(capsys, "predict", model, "--data", data)[1]))
    reports, expected = rows.dropna(subset="event"), network.detect_events(table)
    assert list(reports["start"] + 19) == list(expected["sample"])
    assert list(reports["event"]) == list(expected["label"])
    result = json.loads(run_cli(capsys, "evaluate", model, "--data", data, "--json")[1])
    assert result["scores"]["event_recall"]["value"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"false_alarms_per_hour": 0.1}, "needs 30 hours.*has 0.333 hours"),
        ({"false_alarms_per_hour": 0}, "must be a positive number"),
        ({"false_alarms_per_hour": 10, "sensitivity": 0.9}, "cannot set both"),
        ({"sensitivity": 0.99}, "at least 99 events.*has 48"),
        ({"specificity": 0.9}, "false.alarms.per.hour"),
        ({"positive": "quiet"}, "except the most frequent, 'quiet'"),
        ({"smooth": 3}, "conflicts"),
        ({"rate": None}, "needs .*rate"),
        ({"refractory": "1h"}, "takes samples"),
        ({"refractory": "99999s"}, "maximum is 65,535"),
        ({"events": False, "refractory": "5s"}, "needs .*events"),
    ],
)
def test_invalid_options_are_refused_before_the_search(options, message):
    with pytest.raises(sd.InputError, match=message):
        train_events(make_recordings(), **options)


@pytest.mark.parametrize("detector", [EventDetector(0, 1, 1), EventDetector(1, 2, 7)])
def test_compiled_stream_is_bit_exact_and_reports_unknown_events(detector, tmp_path):
    network = replace(make_stream_network()[0], postprocessor=detector)
    export, random = export_c(network, tmp_path), np.random.default_rng(0)
    amplitudes = random.choice([30, 100, 3000], 80).repeat(40)[:, None]
    counts = (amplitudes * random.normal(size=(3200, 4))).astype(np.int16)
    run = run_stream(export.network, counts)
    is_event = run.index != detector.background
    assert (is_event & run.unknown).any() and (is_event & ~run.unknown).any()
    assert (get_push_results(export.network, run) == run.index)[is_event].all()
    device = create_host_device(export, get_sanitizer_command("gcc"))
    assert (
        run_cases(export.network, build_stream_cases(export.network, [counts]), device)[1] is None
    )


def test_guide_firmware_raises_the_alarms_of_detect_events(tmp_path):
    table = simulate_falls(5, 400)
    training, recording = table[table["subject"] < 5], table[table["subject"] == 5]
    channels = ["ax", "ay", "az"]
    options = {"window": "3s", "hop": 12, "rate": 25, "events": True, "model": "ridge", "folds": 2}
    network = sd.search(training[channels], training["label"], random_state=0, **options)
    [firmware] = re.findall(r"```c\n(.*?)```", (ROOT / "docs/guides/events.md").read_text(), re.S)
    main = """
    #include <stdio.h>
    static int block_index;
    void raise_alarm(void) { printf("%d\\n", block_index); }
    int main(void) {
        int16_t frames[25 * 3];
        start_monitoring();
        for (int i = 0; scanf("%hd", &frames[i % 75]) == 1; i++) {
            if (i % 75 == 74) { on_frames(frames, 25); block_index++; }
        }
    }"""
    program = build_program(tmp_path, firmware + main, export_c(network, tmp_path, "falls").source)
    output = run_program(program, recording[channels].to_csv(sep=" ", header=False, index=False))
    expected = (network.detect_events(recording)["sample"] // 25).tolist()
    assert len(expected) > 1 and list(map(int, output.split())) == expected
