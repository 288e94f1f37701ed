"""Raw counts and raw spectra: python benchmarks/preprocessing.py [PART ...] [--seed N]

The parts are simulations, microbes and spectra.
"""

import argparse
import warnings

import numpy as np
import pandas as pd
from common import FRESH_SEED, get_shared_path, load_table, print_table
from scipy.signal import savgol_filter
from sklearn.compose import TransformedTargetRegressor
from sklearn.cross_decomposition import PLSRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, KFold, LeaveOneGroupOut, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR

import sparsedeploy as sd

SEARCH_OPTIONS = {
    "default": {},
    "--model lasso": {"model": "lasso"},
    "--max-inputs 10": {"max_inputs": 10},
}
PEER = "log counts per million, lasso"


def compute_log_cpm(counts):
    """As limma's voom defines it."""
    return np.log2((counts + 0.5) / (counts.sum(axis=1, keepdims=True) + 1) * 1e6)


def fit_count_models(X, y, seed):
    """Yield each model's name, its predict_proba function, and its number of inputs."""
    for name, options in SEARCH_OPTIONS.items():
        network = sd.search(X, y, random_state=seed, **options)
        yield name, network.predict_proba, len(network.inputs)
    peer = sd.LinearClassifier(alpha="auto", random_state=seed).fit(compute_log_cpm(X), y)
    yield PEER, lambda new: peer.predict_proba(compute_log_cpm(new)), X.shape[1]


def simulate_cohorts(seed, n_markers, depth, effect):
    """100 rows whose cases are four times deeper; 1,000 more; and 1,000 whose controls are."""
    rng = np.random.default_rng(seed)
    baseline, shift = rng.normal(0, 1.5, n_markers), np.zeros(n_markers)
    shift[rng.choice(np.flatnonzero(baseline > 0), 8, replace=False)] = effect * rng.choice(
        [-1, 1], 8
    )
    for n_rows, deeper in ((100, 1), (1000, 1), (1000, 0)):
        y = np.arange(n_rows) % 2
        amounts = np.exp(baseline + y[:, None] * shift + rng.normal(0, 0.7, (n_rows, n_markers)))
        depths = depth * np.where(y == deeper, 4, 1) * rng.lognormal(0, 0.3, n_rows)
        yield rng.poisson(amounts * (depths / amounts.sum(axis=1))[:, None]), y


def benchmark_simulations(seed, repeats):
    cases = {
        "200 markers, 20,000 reads": (200, 20_000, 0.8),
        "400 markers, 1,500 reads": (400, 1500, 0.8),
        "the same, differing only in depth": (400, 1500, 0),
    }
    rows = []
    for case, settings in cases.items():
        results = {}
        for draw in range(seed, seed + repeats):
            training, *tests = simulate_cohorts(draw, *settings)
            for name, predict, n_inputs in fit_count_models(*training, draw):
                aucs = [roc_auc_score(y, predict(X)[:, 1]) for X, y in tests]
                results.setdefault(name, []).append([*aucs, n_inputs])
        for name, values_by_run in results.items():
            same, opposite, n_inputs = np.transpose(values_by_run)
            rows.append(
                [case, name, format_mean(same), format_mean(opposite), f"{np.median(n_inputs):.0f}"]
            )
    print_table(["table", "model", "AUC, same depths", "AUC, opposite depths", "inputs"], rows)


def benchmark_microbes(seed, repeats):
    def read_table(name, **options):
        return pd.read_csv(get_shared_path(f"wild/{name}"), **options)

    tables = {
        "oaks": (
            read_table("oaks_counts.tsv", sep=" "),
            read_table("oaks_metadata.tsv", sep=" ")["tree"],
        ),
        "coral": (
            read_table("coral_ASVs_counts.tsv", sep="\t", index_col=0).T,
            read_table("coral_Metadata.txt", sep="\t").iloc[:, 1],
        ),
    }
    rows = []
    for title, (counts, labels) in tables.items():
        X, y, results = counts.to_numpy(), labels.factorize()[0], {}
        for draw in range(seed, seed + max(repeats // 3, 1)):
            for train, test in StratifiedKFold(5, shuffle=True, random_state=draw).split(X, y):
                for name, predict, n_inputs in fit_count_models(X[train], y[train], draw):
                    accuracy = np.mean(predict(X[test]).argmax(axis=1) == y[test])
                    results.setdefault(name, []).append([accuracy, n_inputs])
        for name, values_by_run in results.items():
            accuracy, n_inputs = np.transpose(values_by_run)
            rows.append([title, name, format_mean(accuracy), f"{np.median(n_inputs):.0f}"])
    print_table(["table", "model", "accuracy", "inputs"], rows)


def apply_standard_preprocessors(X):
    snv = (X - X.mean(axis=1, keepdims=True)) / X.std(axis=1, keepdims=True)
    for name, values in (("raw", X), ("SNV", snv)):
        yield name, values
        for order in (1, 2):
            yield f"{name}, derivative {order}", savgol_filter(values, 15, 2, order)


def build_peers(groups):
    svm = TransformedTargetRegressor(SVR(epsilon=0.03), transformer=StandardScaler())
    folds = KFold(5, shuffle=True, random_state=0) if groups is None else LeaveOneGroupOut()
    options = {"cv": folds, "scoring": "neg_mean_squared_error"}
    components = {"n_components": [2, 4, 6, 8, 10, 13, 16, 20]}
    yield "PLS", GridSearchCV(PLSRegression(scale=False), components, **options)
    grid = {"C": [3, 30, 300], "gamma": [3e-5, 3e-4]}
    grid = {f"transformedtargetregressor__regressor__{k}": v for k, v in grid.items()}
    yield "RBF SVM", GridSearchCV(make_pipeline(StandardScaler(), svm), grid, **options)


def benchmark_spectra(seed, repeats):
    """The peer is selected in two ways: by cross-validation, and on the test rows."""
    corn, cassava = load_table("corn_m5.csv"), load_table("cassava_nir.csv.gz")
    tasks = {f"corn, {y}": (corn, y, None) for y in ("moisture", "oil", "protein", "starch")}
    tasks["cassava, by year"] = (cassava, "pigment", cassava["year"].to_numpy())
    rows = []
    for title, (frame, label, years) in tasks.items():
        X, y = frame.filter(regex=r"^nm").to_numpy(), frame[label].to_numpy()
        outer = KFold(4, shuffle=True, random_state=seed) if years is None else LeaveOneGroupOut()
        predicted, selections = {}, []
        for train, test in outer.split(X, y, years):
            groups = None if years is None else years[train]
            network = sd.search(X[train], y[train], groups, random_state=seed)
            selections.append(
                f"{network.training['model']}; {network.training.get('transform', '')}"
            )
            values_by_run, inner = {"default": network.predict(X[test])}, {}
            for preprocessor, values in apply_standard_preprocessors(X):
                for kind, peer in build_peers(groups):
                    peer.fit(values[train], y[train], groups=groups)
                    name = f"{kind}, {preprocessor}"
                    values_by_run[name], inner[name] = peer.predict(values[test]), peer.best_score_
            values_by_run["chosen"] = values_by_run[max(inner, key=inner.get)]
            for name, values in values_by_run.items():
                predicted.setdefault(name, np.empty(len(y)))[test] = values
        errors = {name: np.sqrt(np.mean((values - y) ** 2)) for name, values in predicted.items()}
        ours, selected_peer, best = (
            errors.pop("default"),
            errors.pop("chosen"),
            min(errors, key=errors.get),
        )
        usual_choice = max(selections, key=selections.count)
        rows.append(
            [
                title,
                f"{ours:.3g}",
                f"{selected_peer:.3g}",
                f"{errors[best]:.3g} ({best})",
                usual_choice,
            ]
        )
    print_table(["RMSE", "default", "peer chosen by its folds", "best peer", "usual choice"], rows)


def format_mean(values):
    return f"{np.mean(values):.3f} ± {np.std(values, ddof=1) / np.sqrt(len(values)):.3f}"


if __name__ == "__main__":
    parts = {
        "simulations": benchmark_simulations,
        "microbes": benchmark_microbes,
        "spectra": benchmark_spectra,
    }
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--seed", type=int, default=FRESH_SEED)
    parser.add_argument("--repeats", type=int, default=8)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for part in arguments.parts:
        parts[part](arguments.seed, arguments.repeats)
