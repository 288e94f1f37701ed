"""Time and peak memory of a default ELM against rows, and the time of `alpha="auto"`."""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from common import load_mice, load_table, measure_best_time, print_table

from sparsedeploy import ELMClassifier
from sparsedeploy.estimators.linear import LinearClassifier


def measure_tall_table(n_rows):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, 50))
    y = X[:, :10].sum(axis=1) + X[:, 10] * X[:, 11] + rng.logistic(size=n_rows) > 0
    ELMClassifier().fit(X[:100], y[:100])  # loads the compiled loops
    seconds, model = measure_best_time(lambda: ELMClassifier(random_state=0).fit(X, y), repeats=1)
    assert model.converged_
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return f"{n_rows:,} × 50", f"{seconds:.1f}", f"{gigabytes:.2f}"


def measure_alpha_selection(name, estimator_class, X, y, groups=None):
    model = estimator_class(alpha="auto", random_state=0)
    seconds, _ = measure_best_time(lambda: model.fit(X, y, groups=groups), repeats=2)
    active = model.coef_.any(axis=0)
    return name, f"{seconds:.2f}", f"{model.alpha_:.3g}", f"{active.sum()} of {len(active)}"


if __name__ == "__main__":
    # A new process for each size, so that each peak is its own.
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        print_table(
            ["table", "seconds", "peak GB"], pool.map(measure_tall_table, [100_000, 1_000_000])
        )

    myo, wisdm, prostate = (
        load_table(f"{name}.csv.gz") for name in ("myo_emg", "wisdm", "prostate")
    )
    gestures = myo.filter(like="ch"), myo["gesture"]
    activities = wisdm.drop(columns=["user", "class"]), wisdm["class"], wisdm["user"]
    tumours = prostate.drop(columns="target"), prostate["target"]
    rows = [
        measure_alpha_selection("mice, by mouse", ELMClassifier, *load_mice()),
        measure_alpha_selection("wisdm, by user", ELMClassifier, *activities),
        measure_alpha_selection("myo, by subject", ELMClassifier, *gestures, myo["subject"]),
        measure_alpha_selection("myo, by row", ELMClassifier, *gestures),
        measure_alpha_selection("prostate, lasso", LinearClassifier, *tumours),
    ]
    print_table(['alpha="auto"', "seconds", "alpha", "active columns"], rows)
