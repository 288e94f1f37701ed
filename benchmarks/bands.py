"""Sound and vibration, against log-mel bands with a logistic regression and a forest on spectra.

    python benchmarks/bands.py [TASK ...] [--fresh] [--keep DIRECTORY]

The folds hold out whole groups. Scores are of the integer model, and costs include the guard.
"""

import argparse
import resource
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
from block_sizes import create_block_meter
from common import FRESH_SEED, assign_folds, get_shared_path, print_table
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import sparsedeploy as sd
from sparsedeploy.fixed import simulator
from sparsedeploy.verification.cost import measure_export
from sparsedeploy.verification.exported import export_temporarily

BLOCK_SIZE = 256
# A fifth of the peer's 817,000 cycles in blocks of 256. `stream_by_block` measures blocks of 16,
# whose 468 further calls take about 50 cycles each.
SOUND_BUDGET = {
    "core": "m4",
    "entry": "stream_by_block",
    "max_cycles": 817_000 // 5 + 23_000,
    "max_flash": 16_000,
    "max_ram": 2000,
}
# Each task's file, group column, fold count, rate, window and budget.
TASKS = {
    "audiomnist": ("audiomnist", "subject", 3, 8000, 8000, {}),
    "audiomnist-budget": ("audiomnist", "subject", 3, 8000, 8000, SOUND_BUDGET),
    "cwru": ("cwru", "fault_size", 3, 12_000, 1024, {}),
    "uestc": ("uestc", "speed", 4, 20_000, 1024, {}),
}


def compute_powers(X, size):
    """Spectra of Hann-windowed frames that overlap by half: (N, frames, channels, bins)."""
    frames = sliding_window_view(X, size, axis=1)[:, :: size // 2]
    return np.abs(np.fft.rfft(frames * np.float32(np.hanning(size)))) ** 2


def compute_log_mel(X):
    """The log powers of about 20 mel bands, averaged in 15 stretches of 4 frames."""
    hertz = np.geomspace(700 + 60, 700 + 4000, 21)[:-1] - 700
    edges = np.unique(np.rint(hertz / 8000 * 256).astype(int))
    bands = np.log1p(np.add.reduceat(compute_powers(X, 256)[:, :60, 0], edges, axis=2))
    return bands.reshape(len(X), 15, 4, -1).mean(axis=2).reshape(len(X), -1)


def compute_log_spectrum(X):
    return np.log1p(compute_powers(X, 128).mean(axis=1)).reshape(len(X), -1)


def build_peer(is_sound):
    if is_sound:
        steps = StandardScaler(), LogisticRegression(max_iter=1000)
        return make_pipeline(FunctionTransformer(compute_log_mel), *steps)
    forest = RandomForestClassifier(30, max_depth=10, random_state=0)
    return make_pipeline(FunctionTransformer(compute_log_spectrum), forest)


def run_fold(name, table, is_test, path):
    """Train, or load the cached model, and return the fold's figures."""
    _, group, _, rate, window, budget = TASKS[name]
    channels, rows = list(table.select_dtypes(np.int16)), table[~is_test]
    channels = [name for name in channels if name not in ("recording", "subject", group)]
    if not path.exists():
        options = {"window": window, "hop": window, "rate": rate, "pad": True, **budget}
        options |= {"recordings": rows["recording"], "random_state": 0}
        start = time.process_time()
        sd.save(sd.search(rows[channels], rows["label"], rows[group], n_jobs=1, **options), path)
        path.with_suffix(".seconds").write_text(str(time.process_time() - start))
    network = sd.load(path)
    y = pd.Categorical(table["label"], network.outputs).codes
    windows = network.windows.segment_samples(
        table[channels].to_numpy(np.float32), y, table["recording"], None
    )
    X, y, is_test = np.asarray(windows.X), windows.y, is_test[windows.rows]
    peer = build_peer(name.startswith("audiomnist")).fit(X[~is_test], y[~is_test])
    with export_temporarily(network) as export, tempfile.TemporaryDirectory() as directory:
        run = simulator.run_network(export.network, X[is_test])
        cost = measure_export(export, "m4", None, ["stream"]).max_cost
        cycles = create_block_meter(export, "m4", Path(directory))(BLOCK_SIZE)
    return {
        "score": balanced_accuracy_score(y[is_test], run.index),
        "peer": balanced_accuracy_score(y[is_test], peer.predict(X[is_test])),
        "unknown": np.mean((run.status != 0) | run.unknown),
        "cycles": cycles,
        "flash": cost.flash,
        "ram": cost.ram,
        "seconds": float(path.with_suffix(".seconds").read_text()),
        "features": network.windows.n_outputs,
        "bands": Counter(feature.TAG for feature in network.windows.units)["band_feature"],
    }


def run_task(name, seed, model_directory):
    file, group, fold_count, *_ = TASKS[name]
    table = pd.read_parquet(get_shared_path(f"signals/{file}.parquet"))
    table["label"] = table["label"].astype("category")
    folds = assign_folds(table[group], seed, fold_count)
    results = pd.DataFrame(
        run_fold(name, table, folds == fold, model_directory / f"{name}-{seed}-{fold}.json")
        for fold in range(fold_count)
    )
    scores = (
        f"{results[key].mean():.3f} ({', '.join(f'{score:.3f}' for score in results[key])})"
        for key in ("score", "peer")
    )
    costs = (f"{value:,.0f}" for value in results.loc[:, "cycles":].max())
    return [name, *scores, f"{results['unknown'].mean():.1%}", *costs]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--keep", type=Path, help="a directory that caches the models")
    parser.add_argument("--fresh", action="store_true", help="assign the groups to other folds")
    arguments = parser.parse_args()
    seed = FRESH_SEED if arguments.fresh else None
    with tempfile.TemporaryDirectory() as scratch:
        rows = [run_task(name, seed, arguments.keep or Path(scratch)) for name in arguments.tasks]
    costs = ["cycles", "flash", "RAM", "CPU seconds", "features", "bands"]
    print_table(["task", "balanced accuracy", "peer", "unknown", *costs], rows)
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GB")
