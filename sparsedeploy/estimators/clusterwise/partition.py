"""Multi-start search for the partition of minimum criterion."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.extmath import randomized_svd

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.clusterwise.algorithms import (
    Algorithm,
    Assignment,
    ClusteringProblem,
    iterate_batch,
    iterate_em,
    iterate_spaeth,
)
from sparsedeploy.estimators.pls.local_linear import LEAST_SQUARES
from sparsedeploy.estimators.pls.moments import invert_where
from sparsedeploy.parallel import run_tasks

# The starts run on a subsample of at most this size, which bounds their cost.
MAX_ROWS = 1000
MAX_COLUMNS = 500
MAX_RESPONSES = 2


@dataclass(frozen=True)
class Phase:
    """An algorithm and its early stopping.

    It stops when `n_iter_no_change` consecutive steps fail to decrease the criterion by the
    fraction `min_improvement`.
    """

    algorithm: Algorithm
    max_steps: int
    min_improvement: float = 0
    n_iter_no_change: int = 2


iterate_stochastic = partial(iterate_batch, minibatches=True)
# (algorithm, in_sample) -> (the phase for every start, the phase for the best start).
PHASES = {
    ("stochastic", False): (Phase(iterate_batch, 15, 0.02), Phase(iterate_stochastic, 20, 0.01)),
    ("batch", False): (Phase(iterate_batch, 15, 0.02), Phase(iterate_batch, 20, 0.01)),
    ("em", False): (Phase(iterate_em, 15, 0.002), Phase(iterate_em, 50, 0.0001)),
    ("stochastic", True): (Phase(iterate_spaeth, 50),) * 2,
    ("batch", True): (Phase(iterate_batch, 100),) * 2,
    ("em", True): (Phase(iterate_em, 50, 0.0001), Phase(iterate_em, 500)),
}


def find_partition(
    problem: ClusteringProblem, algorithm: str, n_starts: int, seed: int, n_jobs: int | None
) -> Assignment:
    n_rows = len(problem.X)
    if algorithm == "em" and problem.is_overdetermined:  # The in-sample likelihood is reliable.
        problem = replace(problem, in_sample=True)
    initial_phase, final_phase = PHASES[algorithm, problem.in_sample]
    if not problem.in_sample:
        problem = _reduce_problem(problem)
    rng = np.random.default_rng(seed)
    rows = rng.permutation(n_rows)[: max(MAX_ROWS, 100 * problem.n_clusters)]
    sample = problem if len(rows) == n_rows else problem.select_rows(rows)

    n_restarts = n_starts // 2 if problem.n_clusters > 2 else 0
    starts = islice(_generate_initial_labels(sample, rng), n_starts - n_restarts)
    tasks = [(sample, initial_phase, labels, seed) for labels in starts]
    best = min(run_tasks(run_phase, tasks, n_jobs))
    for _ in range(n_restarts):
        labels = _perturb_labels(sample, best.labels, rng)
        best = min(best, run_phase(sample, initial_phase, labels, seed))
    if sample is problem:
        final = run_phase(problem, final_phase, best.labels, seed)
        final_history = (min(value, best.criterion) for value in final.history[1:])
        return replace(min(final, best), history=(*best.history, *final_history))
    layers = map(sample.fit_cluster, sample.build_membership(best.labels))
    predicted = np.array([layer(problem.X) for layer in layers])
    squared_errors = problem.compute_squared_errors(predicted).T
    return run_phase(problem, final_phase, problem.assign_clusters(squared_errors), seed)


def run_phase(problem: ClusteringProblem, phase: Phase, labels: Array, seed: int) -> Assignment:
    states = phase.algorithm(problem, labels, np.random.default_rng(seed))
    best = next(states)
    history, no_improvement_count = [best.criterion], 0
    for state in islice(states, phase.max_steps):
        has_improved = state.criterion < (1 - phase.min_improvement) * best.criterion
        no_improvement_count = 0 if has_improved else no_improvement_count + 1
        best = min(best, state)
        history.append(best.criterion)
        if no_improvement_count == phase.n_iter_no_change:
            break
    return replace(best, history=tuple(history))


def _generate_initial_labels(
    problem: ClusteringProblem, rng: np.random.Generator
) -> Iterator[Array]:
    """Yield a k-means partition, then quantile bins of the response, then random partitions."""
    n_rows = len(problem.X)
    yield _run_k_means(problem, int(rng.integers(2**31)))
    yield problem.Y[:, -1].argsort(kind="stable").argsort() * problem.n_clusters // n_rows
    while True:
        yield rng.permutation(n_rows) % problem.n_clusters


def _perturb_labels(problem: ClusteringProblem, labels: Array, rng: np.random.Generator) -> Array:
    """Randomly redistribute the rows of the two clusters with the largest out-of-fold error."""
    members = problem.build_membership(labels)
    squared_errors = problem.compute_squared_errors(problem.fit_out_of_fold(members)[1])
    worst = np.mean(squared_errors, axis=1, where=members).argsort()[-2:]
    rows = rng.permutation(np.flatnonzero(np.isin(labels, worst)))
    labels = labels.copy()
    labels[rows] = np.resize(worst, len(rows))
    return labels


def _run_k_means(problem: ClusteringProblem, seed: int) -> Array:
    """Run k-means on the leading principal components, which excludes most of the noise."""
    left, values, _ = randomized_svd(problem.X, problem.n_clusters, n_iter=3, random_state=seed)
    with warnings.catch_warnings():
        # Too few distinct rows; assign_clusters fills empty clusters.
        warnings.simplefilter("ignore", ConvergenceWarning)
        k_means = KMeans(problem.n_clusters, n_init=3, random_state=seed)
        return problem.assign_clusters(k_means.fit_transform(left * values))


def _reduce_problem(problem: ClusteringProblem) -> ClusteringProblem:
    """Screen the variables, project Y on its principal components, and simplify the model."""
    X, Y, roles = problem.X, problem.Y, problem.model.roles
    if Y.shape[1] > MAX_RESPONSES:
        Y = Y @ np.linalg.eigh(Y.T @ Y)[1][:, -MAX_RESPONSES:]
    if X.shape[1] > MAX_COLUMNS:
        # Absolute values detect a variable whose effects cancel between clusters.
        relevance = np.maximum(_compute_correlations(X, Y), _compute_correlations(abs(X), abs(Y)))
        columns = roles.select_top_columns(relevance, MAX_COLUMNS)
        X, roles = X.take(columns, axis=1), roles.select_columns(columns)
    if problem.is_overdetermined and problem.model.needs_tuning:
        return replace(problem, X=X, Y=Y, model=LEAST_SQUARES)
    return replace(problem, X=X, Y=Y, model=problem.model.simplify_for_search().with_roles(roles))


def _compute_correlations(X: Array, Y: Array) -> Array:
    """Return each column's correlation with the responses, up to a common factor."""
    std = X.std(axis=0)
    return np.linalg.norm((Y - Y.mean(axis=0)).T @ X, axis=0) * invert_where(std, std > 0)
