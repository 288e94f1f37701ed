"""Fall detection on wedafall from the compiled stream, against a forest.

    python benchmarks/events.py [--keep DIRECTORY] [--scaling]

`--keep` stores the trained models, and reuses them. `--scaling` instead times training on ten hours
of simulated recordings at 50 Hz.
"""

import argparse
import ctypes
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from common import FRESH_SEED, assign_folds, get_shared_path, print_table
from scipy.spatial.transform import Rotation
from scipy.special import expit, logit
from sklearn.ensemble import RandomForestClassifier

import sparsedeploy as sd
from sparsedeploy.datasets.falls import simulate_falls
from sparsedeploy.network.event_detector import EventDetector
from sparsedeploy.network.segmentation import segment_samples
from sparsedeploy.training.event_timeline import EventTimeline
from sparsedeploy.verification.cost import measure_network
from sparsedeploy.verification.exported import export_temporarily
from sparsedeploy.verification.toolchains import run_command

CHANNELS = ["ax", "ay", "az"]
RATE, WINDOW, HOP, REFRACTORY_HOPS = 25, 72, 12, 11
FALL, BACKGROUND = 0, 1
FOLD_COUNT, RECALLS = 3, (0.9, 0.95)
FOREST_CYCLES = 12_000  # Scaled from the measured forests by the number of samples.
OPTIONS = {"window": WINDOW, "hop": HOP, "rate": RATE, "events": True, "refractory": "5s"}
VARIANTS = {
    "default": {},
    "--max-cycles 6000": {"max_cycles": FOREST_CYCLES // 2, "entry": "stream"},
    "--any-orientation": {"any_orientation": "ax,ay,az"},
}
DRIVER = """#include "model.h"
/* Writes the result and the two scores of each window. */
void replay(const int16_t *frames, int frame_count, int32_t *rows) {
    model_stream stream;
    int32_t scores[2];
    model_stream_init(&stream);
    for (int t = 0; t < frame_count; t++) {
        const int result = model_stream_push(&stream, frames + 3 * t, 1, scores);
        if (result != MODEL_NOT_READY) {
            *rows++ = result; *rows++ = scores[0]; *rows++ = scores[1];
        }
    }
}"""


def build_timeline(table):
    y = np.where(table["label"] == "fall", FALL, BACKGROUND)
    samples = table[CHANNELS].to_numpy(np.float32)
    segmentation = segment_samples(
        samples, CHANNELS, WINDOW, HOP, y=y, recordings=table["recording"]
    )
    return EventTimeline.from_segmentation(segmentation, BACKGROUND, RATE)


def rotate_recordings(table):
    """Apply an independent, uniformly random rotation to each recording."""
    indices = pd.factorize(table["recording"])[0]
    rotations = Rotation.random(indices.max() + 1, rng=0)[indices]
    rotated = np.rint(rotations.apply(table[CHANNELS].to_numpy(float, copy=True)))
    return table.assign(**dict(zip(CHANNELS, rotated.T, strict=True)))


def compute_forest_features(X):
    """Seven statistics of each axis and of the magnitude."""
    X = np.asarray(X)
    X = np.dstack([X, np.linalg.norm(X, axis=2)])
    centered = X - X.mean(axis=1, keepdims=True)
    addends = [
        X,
        abs(np.diff(X, axis=1)),
        centered**2,
        abs(centered),
        np.diff(centered < 0, axis=1),
    ]
    return np.hstack([X.min(axis=1), X.max(axis=1), *(item.sum(axis=1) for item in addends)])


def train_forest(table):
    timeline = build_timeline(table)
    is_used = timeline.window_labels >= 0
    forest = RandomForestClassifier(30, max_depth=8, class_weight="balanced", random_state=0)
    features = compute_forest_features(timeline.segmentation.X[is_used])
    return forest.fit(features, timeline.window_labels[is_used])


def replay_compiled_stream(network, timelines):
    """For each timeline, return the stream's result and the log-odds of a fall in each window."""
    with export_temporarily(sd.compact(network)) as export:
        driver, library = (export.source.with_name(name) for name in ("driver.c", "driver.so"))
        driver.write_text(DRIVER)
        run_command(["cc", "-O1", "-shared", "-fPIC", export.source, driver, "-o", library], "cc")
        replay, scale = ctypes.CDLL(str(library)).replay, export.network.scores.scale[0]

    def replay_recording(samples):
        counts = np.ascontiguousarray(network.windows.convert_to_counts(samples))
        rows = np.empty(((len(counts) - WINDOW) // HOP + 1, 3), np.int32)
        replay(counts.ctypes, len(counts), rows.ctypes)
        return rows.astype(np.int64)

    outputs = [np.vstack([*map(replay_recording, item.segmentation.frames)]) for item in timelines]
    return [(rows[:, 0], scale * (rows[:, 1] - rows[:, 2])) for rows in outputs]


def count_detections(timeline, detections):
    """Return the hits, the false alarms and the summed latency."""
    matches = timeline.match_detections(detections, np.full(len(timeline.window_labels), FALL))
    hit_count = (matches >= 0).sum()
    return hit_count, len(detections) - hit_count, timeline.compute_latencies(matches).sum()


def sweep_refractory_only(timeline, log_odds, thresholds):
    """The peer's rule: any window above the threshold, unless an alarm is under 5 s old."""
    times = np.arange(len(log_odds)) + REFRACTORY_HOPS * timeline.segmentation.segments
    counts = []
    for threshold in thresholds:
        detections = []
        for index in np.flatnonzero(log_odds >= threshold):
            if not detections or times[index] - times[detections[-1]] >= REFRACTORY_HOPS:
                detections.append(index)
        counts.append(count_detections(timeline, np.array(detections, dtype=int)))
    return np.transpose(counts)


def compute_false_alarm_rates(timelines, log_odds, detectors):
    """Sweep one threshold over all folds; return the lowest rate at each of RECALLS."""
    quantiles = np.r_[np.arange(0.3, 0.8, 0.005), np.linspace(0.8, 1, 400)]
    thresholds = np.quantile(np.concatenate(log_odds), quantiles)
    hits, false_alarms, _ = sum(
        timeline.sweep_thresholds(detector, expit(np.c_[values, -values]), thresholds)
        if detector
        else sweep_refractory_only(timeline, values, thresholds)
        for timeline, values, detector in zip(timelines, log_odds, detectors, strict=True)
    )
    hours, recalls = sum(item.hours for item in timelines), hits / sum(map(len, timelines))
    return [false_alarms[recalls >= recall].min(initial=np.inf) / hours for recall in RECALLS]


def load_or_train(table, path, **options):
    if not path.exists():
        X, y, groups = table[CHANNELS], table["label"], table["subject"]
        keywords = OPTIONS | options | {"sensitivity": 0.95, "random_state": 0}
        sd.save(sd.search(X, y, groups, recordings=table["recording"], **keywords), path)
    return sd.load(path)


def compare_with_forest(directory):
    table = pd.read_parquet(get_shared_path("signals/wedafall.parquet"))
    folds = assign_folds(table["subject"], FRESH_SEED, FOLD_COUNT)
    training_tables = [table[folds != fold] for fold in range(FOLD_COUNT)]
    tests = {
        name: [build_timeline(variant[folds == fold]) for fold in range(FOLD_COUNT)]
        for name, variant in (("as worn", table), ("rotated", rotate_recordings(table)))
    }
    sweeps, operating_points = [], []

    def add_sweep(name, test, log_odds, detectors):
        rates = compute_false_alarm_rates(tests[test], log_odds, detectors)
        durations = ", ".join(str(item.min_windows) for item in detectors if item) or "none"
        sweeps.append([name, test, durations, *(f"{rate:.1f}" for rate in rates)])

    forests = list(map(train_forest, training_tables))
    for test, timelines in tests.items():
        features = [compute_forest_features(item.segmentation.X) for item in timelines]
        log_odds = [
            logit(forest.predict_proba(rows)[:, FALL].clip(1e-9, 1 - 1e-9))
            for forest, rows in zip(forests, features, strict=True)
        ]
        for detector in (None, EventDetector(BACKGROUND, 4, REFRACTORY_HOPS)):
            add_sweep("forest", test, log_odds, [detector] * FOLD_COUNT)

    for index, (name, options) in enumerate(VARIANTS.items()):
        networks = [
            load_or_train(rows, directory / f"{index}-{fold}.json", **options)
            for fold, rows in enumerate(training_tables)
        ]
        profiles = [measure_network(network, "m4", entries=["stream"]) for network in networks]
        cycles = max(profile.max_cost.cycles for profile in profiles)
        replays = map(
            replay_compiled_stream, networks, zip(*tests.values(), strict=True), strict=True
        )
        for (test, timelines), outputs in zip(
            tests.items(), zip(*replays, strict=True), strict=True
        ):
            results, log_odds = zip(*outputs, strict=True)
            add_sweep(name, test, log_odds, [network.postprocessor for network in networks])
            detections = [np.flatnonzero(result == FALL) for result in results]
            hits, alarms, latency = np.sum(
                [*map(count_detections, timelines, detections, strict=True)], axis=0
            )
            recall, hours = hits / sum(map(len, timelines)), sum(item.hours for item in timelines)
            scores = f"{recall:.3f}", f"{alarms / hours:.1f}", f"{latency / hits:.1f}"
            operating_points.append([name, test, *scores, f"{cycles:,}"])
    header = [f"false alarms per hour at recall {recall:.2f}" for recall in RECALLS]
    print_table(["model", "test", "minimum windows", *header], sweeps)
    header = ["recall", "false alarms per hour", "latency, s", "Cortex-M4 cycles"]
    print_table(["model", "test", *header], operating_points)


def measure_scaling():
    """The simulated rows are at 25 Hz, so twenty hours of them are ten hours at 50 Hz."""
    table, start = simulate_falls(20, 3600), time.process_time()
    options = OPTIONS | {"window": "3s", "hop": "0.5s", "rate": 50, "random_state": 0, "n_jobs": 1}
    network = sd.search(table[CHANNELS], table["label"], table["subject"], **options)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{time.process_time() - start:.0f} CPU seconds and {peak:.2f} GB")
    print(network.training["validation"]["events"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path)
    parser.add_argument("--scaling", action="store_true")
    arguments = parser.parse_args()
    if arguments.scaling:
        measure_scaling()
    else:
        with tempfile.TemporaryDirectory() as temporary_directory:
            compare_with_forest(arguments.keep or Path(temporary_directory))
