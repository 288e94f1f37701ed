"""What the benchmarks share: the reference data, a timer and a Markdown table."""

import time
from pathlib import Path

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"
FRESH_SEED = 2027  # Of the splits that are only reported. Nothing may be tuned on them.
MICE_DROPPED = ["BAD_N", "BCL2_N", "pCFOS_N", "H3AcK18_N", "EGR1_N", "H3MeK4_N"]


def get_shared_path(name):
    """A file of the reference data. Without it the benchmark stops, and says what it lacks."""
    if not (SHARED / name).exists():
        raise SystemExit(f"This benchmark needs ../shared/{name}; docs/data.md says what that is.")
    return SHARED / name


def load_table(name):
    return pd.read_csv(get_shared_path(f"data/{name}"))


def load_mice():
    """The ELM paper's 1047 × 71 table, its genotypes, and each row's mouse."""
    frame = (
        load_table("mice_protein.csv").drop(columns=MICE_DROPPED).dropna().reset_index(drop=True)
    )
    mouse = frame["MouseID"].str.split("_").str[0].to_numpy(str)
    return frame.filter(regex="_N$"), frame["Genotype"], mouse


def measure_best_time(function, repeats=5, clock=time.process_time):
    """The least CPU seconds of several calls on one thread, and the last call's result."""
    times = []
    with threadpool_limits(1):
        for _ in range(repeats):
            start = clock()
            result = function()
            times.append(clock() - start)
    return min(times), result


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()


def assign_folds(groups, seed=None, fold_count=3):
    """Each row's fold. The groups go to the folds in turn: sorted, or shuffled with `seed`."""
    names, indices = np.unique(groups, return_inverse=True)
    if seed is not None:
        indices = np.random.default_rng(seed).permutation(len(names))[indices]
    return indices % fold_count
