"""The novelty detector: its false alarms on new subjects, its detection of faults and of unseen
classes, and its cost.

    python benchmarks/guard.py [subjects] [signals] [spectra] [tables] [unseen] [--model KIND]
"""

import argparse
import sys
from functools import cache

import numpy as np
import pandas as pd
from common import FRESH_SEED, assign_folds, get_shared_path, load_table, print_table
from sklearn.cluster import KMeans
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler

import sparsedeploy as sd
from sparsedeploy.datasets.spectra import simulate_spectra
from sparsedeploy.estimators.folds import make_folds
from sparsedeploy.fixed import simulator
from sparsedeploy.fixed.quantize import quantize
from sparsedeploy.training.novelty.fitting import add_novelty_detector
from sparsedeploy.verification.cost import measure_network

WINDOWS = {"hapt": 128, "simulated": 100, "myo": 52}
FOLD_COUNT = 3
GAINS = (0.001, 0.1, 0.5, 2, 4, 10)
COLUMNS = ["ordinary", "dead", "noise only", "stuck", "first three dead"]
COLUMNS += [f"× {gain}" for gain in GAINS]
SUBJECT_COUNTS = {"simulated": (3, 10), "hapt": (3, 10)}
TEST_SUBJECT_COUNT, FAULT_WINDOW_COUNT = 20, 400


def read_recordings(name, subject_count=12, seed=FRESH_SEED):
    if name == "simulated":
        return sd.simulate_motion(subject_count, seed=seed).rename(columns={"activity": "label"})
    return read_signals(name)


@cache
def read_signals(name):
    return pd.read_csv(get_shared_path(f"signals/{name}.csv.gz"))


def split_subjects(frame, fold):
    is_test = assign_folds(frame["subject"], FRESH_SEED, FOLD_COUNT) == fold
    return frame[~is_test], frame[is_test]


def train_model(name, frame, **options):
    X = frame.drop(columns=["subject", "recording", "label", "time"], errors="ignore")
    options |= {"window": WINDOWS[name], "recordings": frame["recording"], "random_state": 0}
    return sd.search(X, frame["label"], frame["subject"], n_jobs=1, **options)


def segment_frame(network, frame):
    labels, y = np.unique(frame["label"].to_numpy(str), return_inverse=True)
    channels = frame[list(network.windows.channels)].to_numpy()
    windows = network.windows.segment_table(channels, y, frame["recording"].to_numpy())
    return np.asarray(windows.X), labels[windows.y]


def measure_flag_rates(network, X):
    """The integer detector's rate for each of COLUMNS."""
    fixed, sample = quantize(network), X[:: 1 + len(X) // FAULT_WINDOW_COUNT]
    noise = np.random.default_rng(0).integers(-1, 2, sample.shape)
    faults = [
        0 * sample,
        network.windows.convert_to_samples(noise),
        sample[:, :1] + 0 * sample,
        np.where(np.arange(X.shape[2]) < 3, 0, sample),
        *(sample * gain for gain in GAINS),
    ]
    return [simulator.run_network(fixed, rows).unknown.mean() for rows in (X, *faults)]


def format_means(rates):
    return [f"{rate:.1%}" for rate in np.mean(rates, axis=0)]


def benchmark_subjects(arguments):
    """Each draw trains the whole model on a random set of subjects, and tests on 20 others."""
    rows = []
    for name, counts in SUBJECT_COUNTS.items():
        for count in counts:
            rates = []
            for seed in FRESH_SEED + 1000 * count + np.arange(arguments.draws):
                frame = read_recordings(name, count + TEST_SUBJECT_COUNT, seed)
                subjects = np.random.default_rng(seed).permutation(frame["subject"].unique())
                train, test = (
                    frame[frame["subject"].isin(subset)]
                    for subset in (subjects[:count], subjects[-TEST_SUBJECT_COUNT:])
                )
                network = train_model(name, train, model=arguments.model)
                rates.append(measure_flag_rates(network, segment_frame(network, test)[0]))
            rows.append([name, count, f"{np.max(rates, axis=0)[0]:.1%}", *format_means(rates)])
            print(*rows[-1], file=sys.stderr)
    print_table(["data", "subjects", "ordinary, worst draw", *COLUMNS], rows)


def benchmark_signals(arguments):
    rate_rows, cost_rows = [], []
    cases = [("hapt", {}), ("hapt", {"max_flash": 4096, "core": "m0plus"})]
    for name, budget in cases:
        frame, rates, title = read_recordings(name), [], name + " in 4 KB" * bool(budget)
        for fold in range(FOLD_COUNT):
            train, test = split_subjects(frame, fold)
            network = train_model(name, train, model=arguments.model, **budget)
            X = segment_frame(network, test)[0]
            rates.append(measure_flag_rates(network, X))
        rate_rows.append([title, f"{np.max(rates, axis=0)[0]:.1%}", *format_means(rates)])
        unguarded = sd.guard(network, *segment_frame(network, train), rate=0)
        cost_rows.append([title])
        for core in ("m4", "m0plus"):
            before, after = (
                measure_network(model, core, None, ["stream"]).max_cost
                for model in (unguarded, network)
            )
            cost_rows[-1].append(f"{before.cycles:,} + {after.cycles / before.cycles - 1:.0%}")
        cost_rows[-1].append(f"{before.flash:,} + {after.flash - before.flash:,}")
        print(*rate_rows[-1], *cost_rows[-1], file=sys.stderr)
    print_table(["data", "ordinary, worst fold", *COLUMNS], rate_rows)
    print_table(["data", "Cortex-M4 cycles", "Cortex-M0+ cycles", "Cortex-M0+ flash, B"], cost_rows)


def benchmark_spectra(_arguments):
    corn, cassava, rows = load_table("corn_m5.csv"), load_table("cassava_nir.csv.gz"), []
    meat = simulate_spectra(240).select_dtypes("number")
    for name, X, y in (
        ("corn", corn.drop(columns=["moisture", "oil", "protein", "starch"]), corn["starch"]),
        ("cassava", cassava.drop(columns=["pigment", "year"]), cassava["pigment"]),
        ("simulated", meat.drop(columns="fat"), meat["fat"]),
    ):
        for options in (
            {"model": "spls", "transform": "none"},
            {"model": "spls", "transform": "snv"},
            {"model": "lasso", "transform": "none", "max_inputs": 6},
        ):
            rates = []
            for fold in range(FOLD_COUNT):
                is_test = assign_folds(np.arange(len(X)), FRESH_SEED, FOLD_COUNT) == fold
                network = sd.search(X[~is_test], y[~is_test], random_state=0, **options)
                fixed, X_test = quantize(network), X[is_test].to_numpy()
                variants = map(network.source.select, (X_test, 0 * X_test, X_test[:, ::-1]))
                rates.append(
                    [simulator.run_network(fixed, inputs).unknown.mean() for inputs in variants]
                )
            rows.append([", ".join(map(str, (name, *options.values()))), *format_means(rates)])
    print_table(["data, model, transform, inputs", "ordinary", "zeroed", "reversed"], rows)


def benchmark_tables(_arguments):
    """The cost of the default and of the minimal detector in a model of a table."""
    X, y = load_breast_cancer(return_X_y=True)
    rows = []
    for count in (3, 30):
        network = sd.search(X, y, model="lasso", max_inputs=count, unknown_rate=0, random_state=0)
        inputs, folds = network.source.select(X), make_folds(len(X), 5)
        guarded = (
            add_novelty_detector(network, inputs, y, folds, is_minimal=lean)
            for lean in (False, True)
        )
        before, *costs = (
            measure_network(model, "m4", None, ["predict_float"]).max_cost
            for model in (network, *guarded)
        )
        rows.append([len(network.inputs), f"{before.flash} B, {before.cycles} cycles"])
        rows[-1] += [
            f"{cost.flash - before.flash} B, {cost.cycles - before.cycles} cycles" for cost in costs
        ]
    print_table(["inputs", "without a guard", "the guard adds", "the minimal guard adds"], rows)


def compute_statistics(X):
    differences = np.abs(np.diff(X, axis=1)).mean(axis=1)
    return np.hstack([X.mean(axis=1), X.std(axis=1), X.min(axis=1), X.max(axis=1), differences])


def benchmark_unseen(arguments):
    """Every second class is in turn left out of training, and detected among a fold's subjects."""
    rows = []
    for name in ("hapt", "myo"):
        frame, results = read_recordings(name), []
        for index, label in enumerate(np.unique(frame["label"])[::2]):
            train, test = split_subjects(frame, index % FOLD_COUNT)
            train = train[train["label"] != label]
            network = train_model(name, train, model=arguments.model)
            X, y = segment_frame(network, test)
            statistics = compute_statistics(segment_frame(network, train)[0])
            scaler = StandardScaler().fit(statistics)
            k_means = KMeans(32, random_state=0).fit(scaler.transform(statistics))
            x, logits = network.transform(X), network.scores(X)
            novelty = network.novelty_detector.compute_novelty_scores(
                x, logits, logits.argmax(axis=1)
            )
            scores = (
                novelty.clip(max=1e9),
                k_means.transform(scaler.transform(compute_statistics(X))).min(axis=1),
                -network.predict_proba(X).max(axis=1),
            )
            results.append([roc_auc_score(y == label, score) for score in scores])
            results[-1].append(network.is_unknown(X[y == label]).mean())
        rows.append([name, *(f"{mean:.3f}" for mean in np.mean(results, axis=0))])
    print_table(["data", "guard", "k-means", "confidence", "fraction flagged"], rows)


if __name__ == "__main__":
    benchmarks = {
        "subjects": benchmark_subjects,
        "signals": benchmark_signals,
        "spectra": benchmark_spectra,
        "tables": benchmark_tables,
        "unseen": benchmark_unseen,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(benchmarks))
    parser.add_argument("--model", default="ridge", help="the model on the window features")
    parser.add_argument("--draws", type=int, default=5, help="training sets per subject count")
    arguments = parser.parse_args()
    for part in arguments.parts:
        benchmarks[part](arguments)
