"""Heart rate on troika: the default integer model against a forest on the spectrum.

    python benchmarks/rates.py [--fresh] [--model periodic]

`--fresh` assigns the subjects to new folds. `--model periodic` skips the other kinds of model,
which the default also tries.
"""

import argparse
import resource
import time

import numpy as np
import pandas as pd
from common import FRESH_SEED, assign_folds, get_shared_path, print_table
from peer_meter import measure_peer_cycles
from scipy.signal import butter, lfilter
from sklearn.ensemble import RandomForestRegressor

import sparsedeploy as sd
from sparsedeploy.fixed.quantize import quantize
from sparsedeploy.fixed.replay import run_windows
from sparsedeploy.fixed.simulator import run_network
from sparsedeploy.verification.cost import measure_network

CHANNELS = ["ppg1", "ppg2", "ax", "ay", "az"]
RATE, WINDOW, HOP, FOLD_COUNT = 125, 1000, 250, 3
FFT_CYCLES = {"m4f": 64_600, "m0plus": 228_800}  # five q15 FFTs of 256 samples, with CMSIS-DSP


def cut_windows(table):
    """Return the windows, their mean labels, and their recordings."""
    windows = [
        (
            rows[CHANNELS].to_numpy(np.float32)[span],
            rows["label"].to_numpy()[span].mean(),
            recording,
        )
        for recording, rows in table.groupby("recording")
        for start in range(0, len(rows) - WINDOW + 1, HOP)
        for span in [slice(start, start + WINDOW)]
    ]
    return map(np.array, zip(*windows, strict=True))


def compute_peer_features(X):
    decimated = X.reshape(len(X), -1, 5, len(CHANNELS)).mean(axis=2)
    centered = decimated - decimated.mean(axis=1, keepdims=True)
    tapered = centered * np.hanning(centered.shape[1])[:, None]
    magnitudes = np.abs(np.fft.rfft(tapered, 256, axis=1))[:, 3:44]
    return (magnitudes / (magnitudes.max(axis=1, keepdims=True) + 1e-9)).reshape(len(X), -1)


def measure_fold(train, test, options):
    start = time.process_time()
    network = sd.search(
        train[CHANNELS],
        train["label"],
        train["subject"],
        recordings=train["recording"],
        window=WINDOW,
        hop=HOP,
        rate=RATE,
        random_state=0,
        n_jobs=1,
        **options,
    )
    seconds = time.process_time() - start
    (X_train, y_train, _), (X, y, recordings) = cut_windows(train), cut_windows(test)
    forest = RandomForestRegressor(30, max_depth=10, random_state=0)
    forest.fit(compute_peer_features(X_train), y_train)
    fixed = quantize(network)
    tracked, untracked = run_windows(fixed, X, recordings), run_network(fixed, X)
    white = np.random.default_rng(0).normal(0, X.std(), X.shape)
    noises = {
        "white": white,
        "Brownian": white.cumsum(axis=1) / 10,
        "4 Hz low-pass": lfilter(*butter(2, 4, fs=RATE), white, axis=1),
    }
    costs = [
        measure_network(network, core, entries=["stream"]).costs["stream"]
        for core in ("m4", "m0plus")
    ]
    print(f"{network.training['model']} on {', '.join(network.inputs)}", flush=True)
    return {
        "forest's MAE": np.abs(forest.predict(compute_peer_features(X)) - y).mean(),
        "MAE, untracked": np.abs(untracked.values[:, 0] - y).mean(),
        "MAE": np.abs(tracked.values[:, 0] - y).mean(),
        "MAE of the known windows": np.abs(tracked.values[:, 0] - y)[~tracked.unknown].mean(),
        "unknown windows, %": 100 * tracked.unknown.mean(),
        "cross-validated in training, %": 100 * network.training["guard"]["held_out_rate"],
        **{
            f"unknown {name} noise, %": 100 * run_network(fixed, np.float32(noise)).unknown.mean()
            for name, noise in noises.items()
        },
        **{
            f"{core} cycles (FFTs: {cycles:,})": measure_peer_cycles(network, core, entry="stream")
            for core, cycles in FFT_CYCLES.items()
        },
        "m4 cycles by profile": costs[0].cycles,
        "flash, the larger of both cores": max(cost.flash for cost in costs),
        "RAM, the larger of both cores": max(cost.ram for cost in costs),
        "training, CPU seconds": seconds,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="auto")
    parser.add_argument("--fresh", action="store_true")
    arguments = parser.parse_args()
    options = {"model": arguments.model}
    table = pd.read_parquet(get_shared_path("signals/troika.parquet"))
    folds = assign_folds(table["subject"], FRESH_SEED if arguments.fresh else None, FOLD_COUNT)
    results = pd.DataFrame(
        measure_fold(table[folds != k], table[folds == k], options) for k in range(FOLD_COUNT)
    )
    print_table(
        ["", *(f"fold {k}" for k in range(FOLD_COUNT)), "mean"],
        [
            [name, *(f"{x:,.{0 if values.max() > 200 else 1}f}" for x in (*values, values.mean()))]
            for name, values in results.items()
        ],
    )
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GB")


if __name__ == "__main__":
    main()
