"""Both errors of the folds that the reader chooses: leaks, and real signal lost.

python benchmarks/folds.py [N_SEEDS] [FIRST_SEED]     # default 40 seeds, from 2000
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from common import print_table
from scipy.signal import lfilter
from sklearn.linear_model import RidgeClassifier
from threadpoolctl import threadpool_limits

import sparsedeploy as sd
from sparsedeploy.estimators.auc import compute_auc
from sparsedeploy.estimators.training_set import TrainingSet
from sparsedeploy.training.table_folds import make_table_folds

N_RUNS, RUN_LENGTH, WIDTH = 30, 12, 20
N = N_RUNS * RUN_LENGTH
RUN_INDEX = np.repeat(np.arange(N_RUNS), RUN_LENGTH)
EFFECT = 1.5  # standard deviations between the classes in one feature, where there is a signal
LONG_RUNS = "random walk, 8 long runs"
DATES = pd.date_range("2024-01-01", periods=N).strftime("%d.%m.%Y")


def simulate_clusters(rng, variance_fraction):
    runs, noise = rng.normal(size=(N_RUNS, WIDTH))[RUN_INDEX], rng.normal(size=(N, WIDTH))
    return variance_fraction**0.5 * runs + (1 - variance_fraction) ** 0.5 * noise


def simulate_drift(rng, autocorrelation):
    noise = rng.normal(size=(N + 500, WIDTH)) * (1 - autocorrelation**2) ** 0.5
    return lfilter([1], [1, -autocorrelation], noise, axis=0)[500:]


def draw_ids(rng):
    return rng.choice(9000, N_RUNS, replace=False)[RUN_INDEX]


# For each case: the features, the other columns, and the order of the file's rows.
CASES = {
    "named ids, shuffled": lambda r: (
        simulate_clusters(r, 0.8),
        {"Kuh": [f"K{i}" for i in RUN_INDEX]},
        "random",
    ),
    "numbers as ids, shuffled": lambda r: (
        simulate_clusters(r, 0.5),
        {"vache": draw_ids(r)},
        "random",
    ),
    "ids, rows slightly alike": lambda r: (
        simulate_clusters(r, 0.1),
        {"lote": RUN_INDEX + 1},
        "as made",
    ),
    "runs without an id": lambda r: (simulate_clusters(r, 0.5), {}, "as made"),
    "drift, newest first": lambda r: (simulate_drift(r, 0.98), {"Tag": DATES}, "reversed"),
    "drift, shuffled": lambda r: (
        simulate_drift(r, 0.9),
        {"time": 1.7e9 + 60 * np.arange(N)},
        "random",
    ),
    "drift, sorted by class": lambda r: (simulate_drift(r, 0.9), {"Tag": DATES}, "by class"),
    "drift without a clock": lambda r: (simulate_drift(r, 0.9), {}, "as made"),
    LONG_RUNS: lambda r: (r.normal(size=(N, WIDTH)).cumsum(axis=0) / 8, {"Tag": DATES}, "reversed"),
    "independent, with dates": lambda r: (simulate_clusters(r, 0), {"Tag": DATES}, "as made"),
    "independent, with ids": lambda r: (
        simulate_clusters(r, 0),
        {"Box": [f"B{i % 40}" for i in range(N)]},
        "by class",
    ),
}


def simulate_table(case, seed, effect):
    """Each run of rows has a random class."""
    rng = np.random.default_rng(seed)
    X, others, order = CASES[case](rng)
    run_count = 8 if case == LONG_RUNS else N_RUNS
    y = rng.permutation(np.arange(run_count) % 2).repeat(N // run_count)
    X[:, 0] += effect * y
    frame = pd.DataFrame(X.round(3)).add_prefix("f").assign(**others, y=np.array(["a", "b"])[y])
    rows = {"random": rng.permutation(N), "reversed": np.arange(N)[::-1], "by class": y.argsort()}
    return frame.iloc[rows.get(order, slice(None))]


def cross_validate_auc(data, groups, order):
    """Ridge, in the folds that `train` draws."""
    X, y = data.X.to_numpy(), (data.y == "b").to_numpy()
    _, folds, _ = make_table_folds(
        TrainingSet.from_data(data.X, data.y, groups, is_classification=True), 5, order, 0
    )
    return np.mean(
        [
            compute_auc(y[test], RidgeClassifier().fit(X[fit], y[fit]).decision_function(X[test]))
            for fit, test in folds
            if 0 < y[test].mean() < 1
        ]
    )


def measure_case(case, seed, path):
    scores = []
    for effect in (0, EFFECT):
        simulate_table(case, seed, effect).to_csv(path, index=False)
        try:
            data = sd.read_table(path, label="y")
        except sd.InputError as error:  # an arbitrary numeric id is ambiguous
            assert "group='vache'" in str(error), error
            data = sd.read_table(path, label="y", group="vache")
        scores += [
            cross_validate_auc(data, None, None),
            cross_validate_auc(data, data.groups, data.order),
        ]
    # The reference is the score on new runs, of a model fitted on all these rows.
    new = simulate_table(case, seed + 10**6, EFFECT)[[*data.X, "y"]]
    fitted = RidgeClassifier().fit(data.X, data.y)
    expected = compute_auc((new.pop("y") == "b").to_numpy(), fitted.decision_function(new))
    is_together = data.groups is not None or data.order is not None
    return [is_together, *scores[:2], scores[3], expected]


def main(n_seeds=40, first_seed=2000):
    rows = []
    with tempfile.TemporaryDirectory() as directory, threadpool_limits(1):
        for case in CASES:
            seeds = range(first_seed, first_seed + n_seeds)
            grouped_fraction, *means = np.mean(
                [measure_case(case, s, Path(directory, "t.csv")) for s in seeds], axis=0
            )
            rows.append([case, f"{grouped_fraction:.0%}", *(f"{mean:.3f}" for mean in means)])
    header = ["no signal: random folds", "no signal: chosen", "signal: chosen", "signal: new rows"]
    print_table(["case", "kept together", *header], rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
