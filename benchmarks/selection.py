"""Model selection: on genes against L1 logistic regression, on noise, and over a ladder of budgets.

python benchmarks/selection.py [genes] [noise] [ladder]
"""

import sys

import numpy as np
import pandas as pd
from common import FRESH_SEED, get_shared_path, load_table, print_table
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import sparsedeploy as sd
from sparsedeploy.estimators.folds import compute_standard_error, make_folds
from sparsedeploy.training.options import parse_options
from sparsedeploy.training.search.search import prepare_search

TABLE_CYCLES, RECORDING_CYCLES = (250, 500, 1000, 2000, 4000, 8000), (1000, 2000, 4000, 8000, 16000)
LADDER_OPTIONS = {"unknown_rate": 0, "random_state": 0}


def run_gene_benchmark(n_repeats=2):
    """Everything, the choice of genes included, is learned inside the outer folds."""
    l1 = LogisticRegression(l1_ratio=1, solver="liblinear", random_state=0)
    methods = {
        "L1 logistic, C = 1": make_pipeline(StandardScaler(), OneVsRestClassifier(l1)).fit,
        "--max-inputs 10": lambda X, y: sd.search(X, y, max_inputs=10, random_state=0),
    }

    def count_errors(fit, name):
        X = load_table(f"{name}.csv.gz")
        y, errors = X.pop("target").to_numpy(), np.zeros(n_repeats, dtype=int)
        for repeat in range(n_repeats):
            for train, test in make_folds(len(y), 5, classes=y, seed=FRESH_SEED + repeat):
                errors[repeat] += np.sum(
                    fit(X.iloc[train], y[train]).predict(X.iloc[test]) != y[test]
                )
        return f"{', '.join(map(str, errors))} of {len(y)}"

    names = ["srbct", "prostate"]
    rows = ([title, *(count_errors(fit, name) for name in names)] for title, fit in methods.items())
    print_table(["errors in each repeat", *names], rows)


def run_noise_benchmark():
    """With labels that are independent of the inputs, an unbiased AUC is 0.5."""

    def measure_auc(shape, limit, table_count):
        scores = []
        for seed in range(FRESH_SEED, FRESH_SEED + table_count):
            X, y = np.random.default_rng(seed).normal(size=shape), np.arange(shape[0]) % 2
            network = sd.search(X, y, max_inputs=limit, unknown_rate=0, random_state=seed)
            scores.append(network.training["validation"]["score"])
        return "{} × {}".format(*shape), limit or "", table_count, format_mean(np.array(scores))

    cases = [((250, 20), None, 100), ((60, 100), None, 40), ((60, 100), 30, 40)]
    print_table(
        ["table", "--max-inputs", "tables", "mean AUC ± standard error"],
        (measure_auc(*case) for case in cases),
    )


def hold_out_subjects(frame):
    """Return the rows of a random two thirds of the subjects, and those of the others."""
    subjects = np.random.default_rng(FRESH_SEED).permutation(frame["subject"].unique())
    is_test = frame["subject"].isin(subjects[::3])
    return frame[~is_test], frame[is_test]


def generate_table_ladder():
    """Yield each limit, its network, whether each test row is correct, and the rows' subjects."""
    train, test = hold_out_subjects(load_table("myo_emg.csv.gz"))
    options = LADDER_OPTIONS | {"encoder": False, "groups": train["subject"]}
    X, y = train.drop(columns=["gesture", "subject"]), train["gesture"]
    # The searches differ only in their limits, so they share a cache of fits.
    prepared_search = prepare_search(X, y, parse_options(**options, max_cycles=max(TABLE_CYCLES)))
    for limit in TABLE_CYCLES:
        network = prepared_search.select_network(parse_options(**options, max_cycles=limit))
        yield limit, network, network.predict(test) == test["gesture"], test["subject"]


def generate_recording_ladder():
    train, test = hold_out_subjects(pd.read_csv(get_shared_path("signals/myo.csv.gz")))
    classes, codes = np.unique(test["label"], return_inverse=True)
    options = LADDER_OPTIONS | {"window": 52, "hop": 26, "recordings": train["recording"]}
    for limit in RECORDING_CYCLES:
        X, y = train.iloc[:, 3:], train["label"]
        network = sd.search(X, y, train["subject"], max_cycles=limit, progress=str, **options)
        windows = network.windows.segment_table(test, codes, test["recording"])
        is_correct = network.predict(windows.X) == classes[windows.y]
        yield limit, network, is_correct, test["subject"].to_numpy()[windows.rows]


def run_ladder_benchmark():
    """The standard errors are over the test subjects."""

    def generate_rows(ladder):
        previous = None
        for limit, network, is_correct, subjects in ladder:
            accuracies = pd.Series(is_correct).groupby(subjects).mean().to_numpy()
            (row,) = (row for row in network.training["tradeoff"]["candidates"] if row["chosen"])
            change = "" if previous is None else format_mean(accuracies - previous, "+")
            yield f"{limit:,}", f"{row['cycles']:,}", row["model"], format_mean(accuracies), change
            previous = accuracies

    for ladder in generate_table_ladder(), generate_recording_ladder():
        header = ["--max-cycles", "cycles", "model", "accuracy", "change"]
        print_table(header, generate_rows(ladder))


def format_mean(values, sign=""):
    return f"{values.mean():{sign}.3f} ± {compute_standard_error(values):.3f}"


if __name__ == "__main__":
    benchmarks = {
        "genes": run_gene_benchmark,
        "noise": run_noise_benchmark,
        "ladder": run_ladder_benchmark,
    }
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
