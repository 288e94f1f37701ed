"""Adaptation to a new wearer, against one nearest neighbour, and its cost on the device.

    python benchmarks/adaptation.py [TASK ...] [--peer-folds] [--keep DIRECTORY]

For each held-out subject and session, the examples are the first windows of the first recording of
each class, and the test is every window of the other recordings.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from common import FRESH_SEED, assign_folds, get_shared_path, print_table
from sklearn.neighbors import KNeighborsClassifier

import sparsedeploy as sd
from sparsedeploy.fixed import simulator
from sparsedeploy.fixed.quantize import quantize
from sparsedeploy.verification.cost import measure_network

TASKS = {
    "myo": ("myo.csv.gz", 52),
    "emg_days": ("emg_days.parquet", 52),
    "hapt": ("hapt.csv.gz", 128),
}
METADATA = ["subject", "session", "recording", "label"]
FOLD_COUNT, EXAMPLE_COUNTS = 3, (0, 1, 3, 5)


def load_task(name):
    path = get_shared_path(f"signals/{TASKS[name][0]}")
    table = pd.read_parquet(path) if path.suffix == ".parquet" else pd.read_csv(path)
    return table if "session" in table else table.assign(session=0)


def train_model(rows, window):
    return sd.search(
        rows.drop(columns=METADATA),
        rows["label"],
        rows["subject"],
        adaptive=True,
        sessions=rows["session"],
        recordings=rows["recording"],
        window=window,
        random_state=0,
        n_jobs=1,
    )


def score_session(network, fixed, rows, random):
    """Return balanced accuracies by column title."""
    y = pd.Index(network.outputs).get_indexer(rows["label"].astype(str))
    windows = network.windows.segment_table(rows, y, rows["recording"])
    X, y, recordings = np.asarray(windows.X), windows.y, windows.segments
    first_recordings = {k: recordings[y == k][0] for k in np.unique(y)}
    examples = {k: np.flatnonzero(recordings == first) for k, first in first_recordings.items()}
    test = ~np.isin(recordings, list(first_recordings.values()))
    x, status = fixed.encoder.encode(X)

    def compute_recalls(predicted):
        return pd.Series(predicted == y[test]).groupby(y[test]).mean()

    def run_adapted(classes, count):
        state = fixed.adapter.create_state()
        for class_index in classes:
            for row in examples[class_index][:count]:
                fixed.adapter.add_example(state, x[row], class_index)
        return simulator.run_encoded(fixed, x[test], status[test], state)

    runs = {count: run_adapted(examples, count) for count in EXAMPLE_COUNTS}
    recalls = {count: compute_recalls(run.index) for count, run in runs.items()}
    scores = {
        f"examples of each class: {count}": recall.mean() for count, recall in recalls.items()
    }
    features = network.transform(X)[:, network.adapter.discriminant.features]
    rows = np.concatenate([indices[:5] for indices in examples.values()])
    peer = KNeighborsClassifier(1).fit(features[rows], y[rows])
    scores["nearest neighbour"] = compute_recalls(peer.predict(features[test])).mean()
    adapted_classes = random.permutation(list(examples))[:3]
    changes = compute_recalls(run_adapted(adapted_classes, 5).index) - recalls[0]
    return scores | {
        "3 classes taught: their recall": changes.reindex(adapted_classes).mean(),
        "the others' recall": changes.drop(adapted_classes, errors="ignore").mean(),
        "unknown before": runs[0].unknown.mean(),
        "unknown after": runs[5].unknown.mean(),
    }


def measure_costs(name, network):
    rows = []
    for core in ("m4", "m0plus"):
        cycles, plain = [], replace(network, adapter=None)
        for entry in ("stream", "predict"):
            models = [m if entry == "stream" else m.without_preprocessing for m in (network, plain)]
            adapted, unadapted = (measure_network(m, core, None, [entry]).max_cost for m in models)
            cycles.append(f"{adapted.cycles:,} / {unadapted.cycles:,}")
        costs = measure_network(network, core).costs
        shape = f"{len(network.adapter.discriminant.features)} × {len(network.outputs)}"
        sizes = quantize(network).adapter.state_size, costs["stream"].ram, costs["stream"].flash
        figures = [f"{figure:,}" for figure in (costs["add_example"].cycles, *sizes)]
        rows.append([name, shape, core, *cycles, *figures])
    return rows


def main(names, seed, model_directory):
    scores, costs, random = {}, [], np.random.default_rng(0)
    for name in names:
        table, by_fold = load_task(name), {}
        folds = assign_folds(table["subject"], seed, FOLD_COUNT)
        for fold in range(FOLD_COUNT):
            if not (path := model_directory / f"{name}-{seed}-{fold}.json").exists():
                start = time.process_time()
                sd.save(train_model(table[folds != fold], TASKS[name][1]), path)
                print(f"{name}, fold {fold}: trained in {time.process_time() - start:.0f} CPU s")
            network = sd.load(path)
            fixed, sessions = quantize(network), table[folds == fold].groupby(METADATA[:2])
            by_fold[fold] = pd.DataFrame(
                score_session(network, fixed, r, random) for _, r in sessions
            ).mean()
            costs += measure_costs(name, network) if fold == 0 else []
        scores[name] = pd.DataFrame(by_fold).mean(axis=1)
    rows = [[title, *(f"{x:.3f}" for x in row)] for title, row in pd.DataFrame(scores).iterrows()]
    print_table(["", *names], rows)
    header = ["task", "features × classes", "core", "hop, adapted / plain", "NAME_predict"]
    print_table([*header, "example", "adapter's RAM", "all RAM", "all flash"], costs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--keep", type=Path, help="a directory that caches the models")
    parser.add_argument("--peer-folds", action="store_true", help="assign sorted subjects in turn")
    arguments = parser.parse_args()
    seed = None if arguments.peer_folds else FRESH_SEED
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments.tasks, seed, arguments.keep or Path(scratch))
