"""Calibration transfer between instruments and cohorts, and the coverage of prediction intervals.

python benchmarks/transfer.py [corn] [simulations] [lupus] [coverage]
"""

import sys

import numpy as np
import pandas as pd
from common import get_shared_path, print_table
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import sparsedeploy as sd
from sparsedeploy.fixed import simulator
from sparsedeploy.fixed.quantize import quantize

STANDARD_COUNT, DRAW_COUNT, HALF_WINDOW = 10, 10, 5
# The peer is given the best of these penalties on the test rows.
PEER_PENALTIES = (10, 1, 1e-1, 1e-2, 1e-3)
HEADER = ["first instrument", "not adapted", "bias", "PDS", "reference", "labels", "flagged"]
DIFFERENCES = {
    "gain": (0.08, 0, 0),
    "shift": (0, 2, 0),
    "broadening": (0, 0, 6),
    "all": (0.08, 2, 6),
}


def compute_rmse(predictions, y):
    return np.sqrt(np.mean(np.square(np.ravel(predictions) - y)))


def run_integer_model(network, X):
    """The responses or probabilities of the default C export, and the rows with a status."""
    run = simulator.run_network(quantize(network), network.source.select(X))
    return run.values, run.unknown | (run.status < 0)


def standardize_piecewise(first, second, X, penalty):
    """Map `X` to the first instrument by a ridge regression on a window at each wavelength."""
    mapped = np.empty_like(X)
    for channel in range(X.shape[1]):
        window = slice(max(channel - HALF_WINDOW, 0), channel + HALF_WINDOW + 1)
        center, differences = second[:, window].mean(axis=0), first[:, channel] - second[:, channel]
        centered = second[:, window] - center
        gram = centered @ centered.T
        dual = np.linalg.solve(
            gram + penalty * gram.diagonal().mean() * np.eye(len(gram)),
            differences - differences.mean(),
        )
        mapped[:, channel] = (
            X[:, channel] + differences.mean() + (X[:, window] - center) @ centered.T @ dual
        )
    return mapped


def compare_corrections(network, first, second, y, is_test, draw_count):
    """Return the columns of HEADER, as means over the draws of standards."""
    results, peers, X, expected = [], [], second[is_test], y[is_test]
    for seed in range(draw_count):
        rows = np.random.default_rng(seed).choice(np.flatnonzero(~is_test), STANDARD_COUNT, False)
        old, new = first.iloc[rows], second.iloc[rows]
        bias = np.mean(network.predict(old) - network.predict(new))
        mapped = (
            standardize_piecewise(old.values, new.values, X.values, p) for p in PEER_PENALTIES
        )
        peers.append([compute_rmse(network.predict(item), expected) for item in mapped])
        paired, paired_flags = run_integer_model(sd.adapt_network(network, new, reference=old), X)
        labelled, labelled_flags = run_integer_model(sd.adapt_network(network, new, y[rows]), X)
        predictions = network.predict(first[is_test]), network.predict(X), network.predict(X) + bias
        errors = [compute_rmse(item, expected) for item in (*predictions, paired, labelled)]
        results.append([*errors, paired_flags.mean(), labelled_flags.mean()])
    *errors, paired_rate, labelled_rate = np.mean(results, axis=0)
    errors.insert(3, np.mean(peers, axis=0).min())
    return [*(f"{error:.3f}" for error in errors), f"{paired_rate:.1%}, {labelled_rate:.1%}"]


def measure_corn():
    first, is_test, rows = (
        pd.read_csv(get_shared_path("data/corn_m5.csv")),
        np.arange(80) % 4 == 3,
        [],
    )
    spectra = first.filter(like="nm")
    for name in ("oil", "protein"):
        y = first[name].to_numpy()
        network = sd.search(spectra[~is_test], y[~is_test], model="spls", random_state=0)
        for instrument in ("mp5", "mp6"):
            second = pd.read_csv(get_shared_path(f"data/corn_{instrument}.csv.gz"))[spectra.columns]
            cells = compare_corrections(network, spectra, second, y, is_test, DRAW_COUNT)
            rows.append([f"{instrument}, {name}", *cells])
    print_table(["corn", *HEADER], rows)


def simulate_instruments(seed, constituent_count, row_count=240):
    """Return the first instrument's spectra, each other instrument's by name, and the responses."""
    rng, grid = np.random.default_rng(seed), np.arange(1100, 1500, 2)
    centers, widths, heights = rng.uniform(
        [1130, 8, 0.2], [1470, 25, 1], (3, constituent_count, 3)
    ).T[..., None]
    concentrations = rng.uniform(0.5, 1.5, (row_count, constituent_count))
    ramp = np.linspace(0, 1, len(grid))
    baseline = rng.normal(0, [0.05, 0.02], (row_count, 2)) @ [ramp**0, ramp]

    def measure_spectra(gain, shift, broadening, offset):
        broadened = np.hypot(widths, broadening)
        bands = (
            heights
            * widths
            / broadened
            * np.exp(-0.5 * ((grid + shift - centers) / broadened) ** 2)
        )
        spectra = (concentrations @ bands.sum(axis=1) + baseline) * (1 + gain * (1 + ramp))
        spectra += offset * (1 + ramp**2) + rng.normal(0, 1e-3, spectra.shape)
        return pd.DataFrame(spectra, columns=[f"nm{value}" for value in grid])

    others = {name: measure_spectra(*values, 0.05) for name, values in DIFFERENCES.items()}
    y = 10 * concentrations[:, 0] + rng.normal(0, 0.03, row_count)
    return measure_spectra(0, 0, 0, 0), others, y


def measure_simulations():
    is_test, rows = np.arange(240) >= 140, []
    for count in (5, 12):
        first, others, y = simulate_instruments(100 + count, count)
        network = sd.search(first[~is_test], y[~is_test], model="spls", random_state=0)
        rows += [
            [
                f"{count} constituents, {name}",
                *compare_corrections(network, first, second, y, is_test, 3),
            ]
            for name, second in others.items()
        ]
    print_table(["simulation", *HEADER], rows)


def measure_lupus():
    table = sd.read_table(get_shared_path("data/lupus_blood_1.csv"), label="status")
    network, rows = sd.train(table, max_inputs=10, random_state=0), []
    peer = make_pipeline(StandardScaler(), SelectKBest(k=10), LogisticRegression())
    peer.fit(table.X, table.y == "SLE")
    print(f"The default model is {network.training['model']}.\n")
    for name in ("lupus_blood_2", "lupus_pbmc"):
        cohort = pd.read_csv(get_shared_path(f"data/{name}.csv"))
        X, is_case = cohort[table.X.columns], cohort["status"] == "SLE"
        adapted = sd.adapt_network(network, X, match_batch=True)
        values, is_flagged = run_integer_model(adapted, X)
        index, standardized = network.outputs.index("SLE"), StandardScaler().fit_transform(X)
        scores = (
            peer.decision_function(X),
            peer[1:].decision_function(standardized),
            network.scores(X) @ (2 * np.eye(2)[index] - 1),
            values[:, index],
        )
        accuracies = (
            balanced_accuracy_score(cohort["status"], n.predict(X)) for n in (network, adapted)
        )
        cells = [*(roc_auc_score(is_case, item) for item in scores), *accuracies]
        rows.append([name, *(f"{cell:.3f}" for cell in cells), f"{is_flagged.mean():.1%}"])
    header = ["peer", "peer, standardised", "not adapted", "adapted"]
    print_table(["AUC", *header, "balanced accuracy before", "after", "flagged"], rows)


def measure_coverage(repeat_count=10, row_count=200):
    rows, cases = [], ("normal", "skewed", "heteroscedastic", "log response", "40 groups")
    for case in cases:
        rates = []
        for seed in range(repeat_count):
            rng, size = np.random.default_rng(seed), row_count + 2000
            X, noise, groups = rng.random((size, 4)), rng.normal(size=size), np.arange(size) // 5
            mean = X @ [3, 2, 1, 0]
            y = {
                "normal": mean + noise,
                "skewed": mean + np.exp(noise),
                "heteroscedastic": mean + noise * mean / 3,
                "log response": np.exp((mean + noise) / 2),
                "40 groups": mean + 0.5 * noise + rng.normal(size=size)[groups],
            }[case]
            network = sd.search(
                X[:row_count],
                y[:row_count],
                groups[:row_count] if case == "40 groups" else None,
                model="ridge",
                transform="none",
                log_response=case == "log response",
                coverage=0.95,
                random_state=seed,
            )
            X, y, fixed = X[row_count:], y[row_count:], quantize(network)
            scores = simulator.run_network(fixed, network.source.select(X)).scores
            intervals = (
                network.predict_interval(X),
                fixed.interval.compute_bounds(scores)[:, 0, :, 0].T,
            )
            rates.append([np.mean((low <= y) & (y <= high)) for low, high in intervals])
        rows.append(
            [case, *(f"{x:.3f}" for x in (*np.mean(rates, axis=0), np.std(rates, axis=0)[0]))]
        )
    print_table(["errors", "float64", "C", "standard deviation"], rows)


if __name__ == "__main__":
    parts = {
        "corn": measure_corn,
        "simulations": measure_simulations,
        "lupus": measure_lupus,
        "coverage": measure_coverage,
    }
    for part in sys.argv[1:] or parts:
        parts[part]()
