"""Anomaly detection from normal windows alone, against detectors on FFT features.

python benchmarks/anomalies.py [uestc] [ecg] [modes] [--peer-folds]
"""

import argparse
import time

import numpy as np
import pandas as pd
from common import FRESH_SEED, assign_folds, get_shared_path, print_table
from peer_meter import measure_peer_cycles
from scipy.signal import welch
from sklearn.cluster import KMeans
from sklearn.covariance import LedoitWolf
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler

import sparsedeploy as sd
from sparsedeploy.fixed import simulator
from sparsedeploy.fixed.quantize import quantize
from sparsedeploy.verification.cost import measure_network

# The file, its groups, the normal label, the window and the number of folds.
TASKS = {
    "uestc": ("uestc.parquet", "speed", "healthy", 1024, 4),
    "ecg": ("ecg.csv.gz", "subject", "other", 128, 3),
}
BASELINE_COUNT, MIN_ANOMALY_COUNT = 16, 3
PEERS = ("k-means", "isolation forest", "Mahalanobis")


def compute_spectra(X):
    """The log powers of 64-sample FFTs, and the log standard deviation."""
    samples = np.asarray(X)[:, :, 0]
    return np.log(np.c_[welch(samples, nperseg=64, noverlap=0)[1], samples.std(axis=1)] + 1e-9)


def score_peers(normal, test):
    return [
        KMeans(32, random_state=0).fit(normal).transform(test).min(axis=1),
        -IsolationForest(random_state=0).fit(normal).score_samples(test),
        LedoitWolf().fit(normal).mahalanobis(test),
    ]


def score_baselines(fixed, X, spectra, y, groups):
    """For each group: the AUC without and with its baseline, the peer's, and the alarm rates."""
    for group in np.unique(groups):
        rows = np.flatnonzero(groups == group)
        baseline = rows[y[rows] == 0][:BASELINE_COUNT]
        rows, state = np.setdiff1d(rows, baseline), fixed.adapter.create_state()
        if y[rows].sum() < MIN_ANOMALY_COUNT or y[rows].all():
            continue
        for example in fixed.encoder.encode(X[baseline])[0]:
            fixed.adapter.add_example(state, example, 0)
        plain, adapted = (simulator.run_network(fixed, X[rows], s).scores for s in (None, state))
        peer = np.square(spectra[rows] - spectra[baseline].mean(axis=0)).sum(axis=1)
        alarms = fixed.head.apply_threshold(adapted, fixed.head.baseline_threshold)
        aucs = [roc_auc_score(y[rows], scores) for scores in (plain[:, 0], adapted[:, 0], peer)]
        yield [*aucs, *(alarms[y[rows] == label].mean() for label in (0, 1))]


def run_task(name, seed):
    file, group, normal, window, fold_count = TASKS[name]
    path = get_shared_path(f"signals/{file}")
    table = pd.read_parquet(path) if path.suffix == ".parquet" else pd.read_csv(path)
    channels, is_anomaly = table.columns[-1:], (table["label"] != normal).to_numpy(int)
    folds = assign_folds(table[group], seed if name == "ecg" else None, fold_count)
    rows, baselines, costs = [], [], []
    for fold in range(fold_count):
        train, test = table[(folds != fold) & (is_anomaly == 0)], table[folds == fold]
        options = {"window": window, "hop": window, "recordings": train["recording"]}
        start = time.process_time()
        network = sd.search(
            train[channels], None, train[group], task="anomaly", random_state=0, **options
        )
        seconds, fixed = time.process_time() - start, quantize(network)
        windows = network.windows.segment_table(test, is_anomaly[folds == fold], test["recording"])
        run, y = simulator.run_network(fixed, windows.X), windows.y
        spectra = compute_spectra(network.windows.segment_table(train, None, train["recording"]).X)
        scaler = StandardScaler().fit(spectra)
        test_spectra = scaler.transform(compute_spectra(windows.X))
        scores = [run.scores[:, 0], *score_peers(scaler.transform(spectra), test_spectra)]
        is_alarm = (run.index == 1) | (run.status < 0)
        aucs = [roc_auc_score(y, values) for values in scores]
        rows.append([*aucs, is_alarm[y == 0].mean(), is_alarm[y == 1].mean()])
        groups = test[group].to_numpy()[windows.rows]
        baselines += score_baselines(fixed, windows.X, test_spectra, y, groups)
        cost = measure_network(network, "m4", None, ["stream"]).max_cost
        cycles = [measure_peer_cycles(network, core, None, "stream") for core in ("m4", "m0plus")]
        costs.append(
            [*cycles, cost.flash, cost.ram, round(seconds), len(network.head.centers) or 1]
        )

    print(f"{name}, by {group}\n")
    print_table(
        ["fold", "AUC", *PEERS, "false alarms", "detection rate"],
        [
            [title, *(f"{value:.3f}" for value in row)]
            for title, row in [*enumerate(rows), ("mean", np.mean(rows, axis=0))]
        ],
    )
    print_table(
        ["groups", "AUC", "with a baseline", "z-scores", "false alarms", "detection rate"],
        [[len(baselines), *(f"{value:.3f}" for value in np.mean(baselines, axis=0))]],
    )
    print_table(
        ["M4 cycles", "M0+ cycles", "flash", "RAM", "training CPU seconds", "modes"],
        [[f"{value:,}" for value in np.max(costs, axis=0)]],
    )


def run_modes():
    """The lowest and the highest speed of uestc are normal, and the two between are anomalies.

    The first half of each recording is for training, and the second for the test.
    """
    table = pd.read_parquet(get_shared_path("signals/uestc.parquet")).query("label == 'healthy'")
    is_between = table["speed"].between(*table["speed"].agg(["min", "max"]), inclusive="neither")
    recordings = table.groupby("recording")
    is_test = 2 * recordings.cumcount() >= recordings["speed"].transform("size")
    train, test = table[~is_test & ~is_between], table[is_test]
    options = {"window": 1024, "recordings": train["recording"], "random_state": 0}
    network = sd.search(train[table.columns[-1:]], task="anomaly", **options)
    segment = network.windows.segment_table
    windows = segment(test, is_between[is_test].to_numpy(int), test["recording"])
    run = simulator.run_network(quantize(network), windows.X)
    gaussian = LedoitWolf().fit(network.transform(segment(train, None, train["recording"]).X))
    scores = run.scores[:, 0], gaussian.mahalanobis(network.transform(windows.X))
    figures = [roc_auc_score(windows.y, values) for values in scores]
    figures += [run.index[windows.y == label].mean() for label in (0, 1)]
    cycles = measure_peer_cycles(network, "m4", None, "stream")
    print_table(
        ["modes", "M4 cycles", "AUC", "one Gaussian", "false alarms", "detection rate"],
        [[len(network.head.centers) or 1, cycles, *(f"{value:.3f}" for value in figures)]],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", default=[*TASKS, "modes"])
    parser.add_argument("--peer-folds", action="store_true", help="assign sorted subjects in turn")
    arguments = parser.parse_args()
    for task in arguments.tasks:
        if task == "modes":
            run_modes()
        else:
            run_task(task, None if arguments.peer_folds else FRESH_SEED)
