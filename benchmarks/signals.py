"""From raw samples to a label, against forests, spectral features, CNNs and MiniRocket.

    python benchmarks/signals.py [TASK ...] [--fresh] [--keep DIRECTORY] [--scaling]

The windows and folds are those of the peers' recorded results. `--fresh` reassigns the subjects to
folds, and trains MiniRocket on the same folds in place of the recorded peers.
"""

import argparse
import resource
import tempfile
import time
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
from common import FRESH_SEED, assign_folds, get_shared_path, print_table
from peer_meter import measure_peer_cycles
from sklearn.linear_model import RidgeClassifierCV
from sklearn.metrics import balanced_accuracy_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import sparsedeploy as sd
from sparsedeploy.fixed import simulator
from sparsedeploy.fixed.quantize import quantize
from sparsedeploy.verification.cost import measure_network

# Each task's file, window, hop and training options. The budget's cycles are a fifth of
# those of the 30-tree forest.
BUDGET = {"core": "m0plus", "max_cycles": 8000, "max_flash": 8192, "entry": "stream"}
TASKS = {
    "hapt-budget": ("hapt", 128, 64, BUDGET),
    "hapt": ("hapt", 128, 64, {}),
    "myo": ("myo", 52, 26, {}),
    "ecg": ("ecg", 128, 128, {}),
}
CORES = {"m0plus": "m0plus", "m4": "m4f"}  # and their names in the peers' table
N_FOLDS = 3


def compute_minirocket_features(X, is_training):
    """2,016 features of MiniRocket (Dempster, Schmidt and Webb, 2021), with random quantiles."""
    rng, (_, window, channel_count) = np.random.default_rng(0), X.shape
    X = np.ascontiguousarray((X / X[is_training].std(axis=(0, 1))).T)
    X -= X[:, :, is_training].mean(axis=(1, 2), keepdims=True)
    dilations = np.unique(np.geomspace(1, (window - 1) / 8, 24).astype(int), return_counts=True)
    features = []
    for dilation, count in zip(*dilations, strict=True):
        for index, positive_taps in enumerate(combinations(range(9), 3)):
            size = int((channel_count + 1) ** rng.random())
            x = X[rng.choice(channel_count, size, replace=False)].sum(axis=0)
            x = np.pad(x, ((4 * dilation * ((index + dilation) % 2),) * 2, (0, 0)))
            taps = [x[k * dilation : len(x) - (8 - k) * dilation] for k in range(9)]
            values = 3 * sum(taps[k] for k in positive_taps) - sum(taps)
            example = values[:, rng.choice(np.flatnonzero(is_training))]
            biases = np.float32(np.quantile(example, rng.random(count)))
            features += [(values > bias).mean(axis=0, dtype=np.float32) for bias in biases]
    return np.transpose(features)


@dataclass(frozen=True)
class Task:
    name: str
    seed: int | None
    model_directory: Path

    @cached_property
    def table(self):
        return pd.read_csv(get_shared_path(f"signals/{TASKS[self.name][0]}.csv.gz"))

    @cached_property
    def fold_indices(self):
        return assign_folds(self.table["subject"], self.seed, N_FOLDS)

    def train_network(self, rows, **options):
        _, window, hop, task_options = TASKS[self.name]
        X, y, groups = rows.iloc[:, 3:], rows["label"], rows["subject"]
        options |= {"window": window, "hop": hop, "class_weight": "balanced", "random_state": 0}
        return sd.search(X, y, groups, recordings=rows["recording"], **task_options | options)

    def load_network(self, fold):
        """Train on the other folds, or load the cached model."""
        path = self.model_directory / f"{self.name}-{self.seed}-{fold}.json"
        if not path.exists():
            start = time.process_time()
            sd.save(self.train_network(self.table[self.fold_indices != fold], n_jobs=1), path)
            print(f"{path.stem}: {time.process_time() - start:.0f} CPU seconds", flush=True)
        return sd.load(path)

    def segment_rows(self, network):
        """Return all windows with all channels, and each window's fold."""
        y = pd.Categorical(self.table["label"], network.outputs).codes
        samples = self.table.iloc[:, 3:].to_numpy(np.float32)
        windows = network.windows.segment_samples(samples, y, self.table["recording"], None)
        return np.asarray(windows.X), windows.y, self.fold_indices[windows.rows]

    def score_minirocket(self, fold):
        X, y, folds = self.segment_rows(self.load_network(fold))
        if self.name == "ecg":  # The recorded peer also removes the baseline.
            X = X - X.mean(axis=1, keepdims=True)
        features, is_test = compute_minirocket_features(X, folds != fold), folds == fold
        ridge = RidgeClassifierCV(np.geomspace(0.1, 10_000, 6), class_weight="balanced")
        peer = make_pipeline(StandardScaler(), ridge).fit(features[~is_test], y[~is_test])
        return balanced_accuracy_score(y[is_test], peer.predict(features[is_test]))

    def run_fold(self, fold):
        """Return the fold's score, fraction of unknown windows, cycles, flash and RAM."""
        network = self.load_network(fold)
        X, y, folds = self.segment_rows(network)
        run = simulator.run_network(quantize(network), X[folds == fold])
        costs = [measure_network(network, core, None, ["stream"]).max_cost for core in CORES]
        return [
            balanced_accuracy_score(y[folds == fold], run.index),
            np.mean((run.status != 0) | run.unknown),
            *(measure_peer_cycles(network, core, None, "stream") for core in CORES),
            *(cost.flash for cost in costs),
            max(cost.ram for cost in costs),
        ]


def measure_scaling(task):
    """Default training on hapt, and on ten copies of it with noise of one count."""
    rows = []
    for copies in (1, 10):
        table = pd.concat([task.table] * copies, ignore_index=True)
        table["recording"] += 1000 * (table.index // len(task.table))
        table.iloc[:, 3:] += np.random.default_rng(0).integers(-1, 2, table.iloc[:, 3:].shape)
        start = time.process_time()
        task.train_network(table, n_jobs=1)
        seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF)
        rows.append([f"{len(table):,}", f"{seconds:.0f}", f"{peak.ru_maxrss / 2**20:.2f}"])
    print_table(["samples", "CPU seconds", "peak memory (GB)"], rows)


def print_task(task):
    """Print our mean scores and maximum costs over the folds, and the peers'."""
    results = np.array([task.run_fold(fold) for fold in range(N_FOLDS)])
    score, unknown_fraction = results[:, :2].mean(axis=0)
    peers = pd.read_csv(get_shared_path("peers/signals.csv"))
    peers = peers[peers["task"] == TASKS[task.name][0]]
    columns = [f"{core}_{figure}" for figure in ("cycles", "flash") for core in CORES.values()]
    rows = [("sparsedeploy", score, *results[:, 2:].max(axis=0))]
    if task.seed is None:
        rows += peers[["model", "balanced_accuracy", *columns, "ram"]].itertuples(index=False)
    else:
        peer_score = np.mean([task.score_minirocket(fold) for fold in range(N_FOLDS)])
        rows.append(("minirocket-2016-ridge", peer_score, *[np.nan] * 5))
    cells = [
        [name, f"{score:.3f}", *("" if np.isnan(cost) else f"{cost:,.0f}" for cost in costs)]
        for name, score, *costs in rows
    ]
    print(f"{task.name}: {unknown_fraction:.1%} of the held-out windows are unknown")
    print(f"The folds score {results[:, 0].round(3)}\n")
    costs = [f"{figure} on {core}" for figure in ("cycles", "flash") for core in CORES]
    print_table(["model", "balanced accuracy", *costs, "RAM"], cells)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--fresh", action="store_true", help="assign the subjects to other folds")
    parser.add_argument("--keep", type=Path, help="a directory that caches the models")
    parser.add_argument("--scaling", action="store_true", help="time training, and nothing else")
    arguments = parser.parse_args()
    seed = FRESH_SEED if arguments.fresh else None
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.scaling:
            measure_scaling(Task("hapt", None, Path(scratch)))
        else:
            for name in arguments.tasks:
                print_task(Task(name, seed, arguments.keep or Path(scratch)))
