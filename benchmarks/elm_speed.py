"""Complete L1 fits against peers that solve the same problem: `elm_speed.py [CASE ...]`.

Both timings include scaling, and sampling and evaluating the hidden layer. A peer receives the
centred activations, and the loosest tolerance that comes within 1e-6 of our objective. glmnet runs
if Rscript can load it.
"""

import multiprocessing
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import skglm
from common import load_mice, load_table, measure_best_time, print_table
from scipy.special import logsumexp
from sklearn.base import is_classifier
from sklearn.datasets import make_classification
from sklearn.linear_model import Lasso, LassoLars, LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

from sparsedeploy import ELMClassifier, ELMRegressor
from sparsedeploy.estimators.linear import LinearClassifier

ALPHA = 0.01
OBJECTIVE_TOLERANCE = 1e-6
TIMEOUT_SECONDS = 15  # CPU seconds for one fit of a peer

GLMNET = """
suppressMessages(library(glmnet))
arguments <- commandArgs(TRUE); setwd(arguments[1]); family <- arguments[2]
y <- scan("y", quiet = TRUE)
H <- matrix(readBin("H", "double", file.size("H") / 8), nrow = length(y), byrow = TRUE)
lambda <- as.numeric(arguments[3]) * 10^seq(4, 0, length.out = 20)
glmnet.control(fdev = 0, devmax = 1, pmin = 1e-15, mxit = 1000)
fit <- function(lambda) glmnet(H, y, family, lambda = lambda, standardize = FALSE, maxit = 1e8,
                               type.multinomial = "grouped", thresh = as.numeric(arguments[4]))
invisible(fit(1e6))
seconds <- system.time(model <- fit(lambda))[["user.self"]]
coefficients <- c(coef(model, s = min(lambda)))
writeBin(c(seconds, unlist(lapply(coefficients, as.vector))), "result")
"""


def build_cases():
    X, y, _ = load_mice()
    X, _, y, _ = train_test_split(X, y, train_size=701, random_state=0)
    myo, prostate = load_table("myo_emg.csv.gz"), load_table("prostate.csv.gz")
    cassava = load_table("cassava_nir.csv.gz")
    genes = prostate.drop(columns="target")
    elm = partial(ELMClassifier, alpha=ALPHA, random_state=0)
    return {
        "paper, unscaled": (elm(standardize=False), X, y),
        "paper, standardised": (elm(), X, y),
        "2,000 units": (elm(n_hidden=2000), X, y),
        "prostate, ELM": (elm(), genes, prostate["target"]),
        "prostate, lasso": (LinearClassifier(alpha=ALPHA), genes, prostate["target"]),
        "cassava, regression": (
            ELMRegressor(alpha=ALPHA, random_state=0),
            cassava.filter(like="nm"),
            cassava["pigment"],
        ),
        "myo, 7 classes": (elm(), myo.filter(like="ch"), myo["gesture"]),
        "100,000 rows": (
            elm(),
            *make_classification(100_000, 50, n_informative=20, random_state=0),
        ),
    }


def build_peers(y, is_classification):
    """Map each peer's name to a function of (activations, tol) that returns seconds and weights."""
    per_row = ALPHA / len(y)

    def fit_in_python(make_estimator, H, tol):
        # Under a CPU limit the process's clock moves in coarse ticks; the thread's does not.
        timed = partial(
            measure_best_time, lambda: make_estimator(tol).fit(H, y), clock=time.thread_time
        )
        seconds, model = timed(repeats=1)
        if seconds < 0.5:
            seconds, model = timed(repeats=10 if seconds < 0.05 else 3)
        return seconds, np.atleast_2d(model.coef_), model.intercept_

    def make_liblinear(tol):  # intercept_scaling makes its intercept penalty negligible.
        return LogisticRegression(
            l1_ratio=1, alpha=ALPHA, solver="liblinear", intercept_scaling=1e3, tol=tol
        ).set_params(max_iter=10_000, random_state=0)

    if not is_classification:
        family, factories = "gaussian", {
            "Lasso": lambda tol: Lasso(per_row, tol=tol, precompute=True, max_iter=10**7),
            "LassoLars": lambda tol: LassoLars(per_row, max_iter=10**5, fit_path=False),
            "skglm": lambda tol: skglm.Lasso(per_row, tol=tol, max_iter=1000),
        }  # fmt: skip
    elif y.max() == 1:
        family, factories = "binomial", {
            "liblinear": make_liblinear,
            "skglm": lambda tol: skglm.SparseLogisticRegression(per_row, tol=tol, max_iter=1000),
        }  # fmt: skip
    else:  # only glmnet has a group penalty under a softmax
        family, factories = "multinomial", {}
    if "skglm" in factories:  # Compile before timing.
        factories["skglm"](1e-4).fit(np.eye(4), np.arange(4) % 2)
    fit_functions = {
        name: partial(fit_in_python, make_estimator) for name, make_estimator in factories.items()
    }
    probe = ["Rscript", "-e", "library(glmnet)"]
    if shutil.which("Rscript") and subprocess.run(probe, capture_output=True).returncode == 0:
        fit_functions["glmnet"] = partial(fit_glmnet, family, y)
    return fit_functions


def fit_glmnet(family, y, H, tol):
    with tempfile.TemporaryDirectory() as directory:
        H.tofile(Path(directory, "H"))
        np.savetxt(Path(directory, "y"), y)
        Path(directory, "fit.R").write_text(GLMNET)
        arguments = [f"{directory}/fit.R", directory, family, str(ALPHA / len(y)), str(tol**2)]
        run = subprocess.run(["Rscript", *arguments], capture_output=True)
        if run.returncode == -signal.SIGKILL:
            return None
        run.check_returncode()
        result = np.fromfile(Path(directory, "result"))
    weights = result[1:].reshape(-1, H.shape[1] + 1)
    return result[0], weights[:, 1:], weights[:, 0]


def compute_objective(H, y, is_classification, coef, intercept):
    scores = H @ coef.T + intercept
    penalty = ALPHA * np.linalg.norm(coef, axis=0).sum()
    if not is_classification:
        return np.sum((scores[:, 0] - y) ** 2) / 2 + penalty
    logits = np.c_[np.zeros(len(y)), scores] if len(coef) == 1 else scores
    return np.sum(logsumexp(logits, axis=1) - logits[np.arange(len(y)), y]) + penalty


def run_with_timeout(function):
    """Return the function's result from a child process, or None on a CPU timeout."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def run_child():
        resource.setrlimit(resource.RLIMIT_CPU, (TIMEOUT_SECONDS, TIMEOUT_SECONDS))
        sender.send(function())

    child = multiprocessing.get_context("fork").Process(target=run_child)
    child.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        child.join()
        assert child.exitcode == -signal.SIGKILL, "the peer failed"
        return None


def time_peer(peer, fit, compute_suboptimality):
    """Return a peer's seconds to the optimum, or infinity if it does not reach it in time."""
    for tol in 10.0 ** -np.arange(2, 13):
        result = run_with_timeout(partial(fit, tol))
        if result is None:
            break
        seconds, suboptimality = result[0], compute_suboptimality(*result[1:])
        print(
            f"{peer}, tolerance {tol:.0e}: {seconds:.3g} s, suboptimality {suboptimality:.1e}",
            file=sys.stderr,
        )
        assert suboptimality > -OBJECTIVE_TOLERANCE, f"{peer} found a better optimum"
        if suboptimality <= OBJECTIVE_TOLERANCE:
            return seconds
    return np.inf


def compare_solvers(name, model, X, y):
    is_classification = is_classifier(model)
    X = np.ascontiguousarray(X, dtype=float)
    y = np.unique(y, return_inverse=True)[1] if is_classification else np.asarray(y)
    repeats = 2 if len(X) > 5000 else 20
    our_seconds, model = measure_best_time(lambda: model.fit(X, y), repeats)
    assert model.converged_

    def compute_activations():
        rows = StandardScaler().fit_transform(X) if model.standardize else X
        if isinstance(model, LinearClassifier):
            return rows
        # Times the peer's sampling.
        np.random.default_rng(0).uniform(-0.1, 0.1, model.hidden_.weights.shape)
        return model.hidden_(rows)

    shared_seconds, H = measure_best_time(compute_activations, repeats)
    # A linear model's coef_ is in the data's units, whereas its layer applies to H.
    readout, n_scores = model.layers_[-1], len(model.coef_)
    coef, intercept = readout.weights.T[-n_scores:], readout.bias[-n_scores:]
    optimum = compute_objective(H, y, is_classification, coef, intercept)
    H = H - H.mean(axis=0)

    def compute_suboptimality(coef, intercept):
        return compute_objective(H, y, is_classification, coef, intercept) / optimum - 1

    times = {
        peer: shared_seconds + time_peer(peer, partial(fit, H), compute_suboptimality)
        for peer, fit in build_peers(y, is_classification).items()
    }
    cells = [f"{peer} {f'{t:.3g}' if t < np.inf else 'not reached'}" for peer, t in times.items()]
    best = min(times.values(), default=np.inf)
    ratio = f"{best / our_seconds:.1f}x" if best < np.inf else f"no peer within {TIMEOUT_SECONDS} s"
    return name, "{} × {}".format(*X.shape), f"{our_seconds:.3g}", "; ".join(cells), ratio


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    rows = (
        compare_solvers(name, *case)
        for name, case in build_cases().items()
        if name.startswith(tuple(sys.argv[1:]) or "")
    )
    print_table(["problem", "table", "ours, s", "peers, s", "faster by"], rows)
