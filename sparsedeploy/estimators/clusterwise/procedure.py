"""The clusterwise procedure, and its cross-validation to select K, gate and rule."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from statistics import fmean

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.clusterwise.algorithms import ClusteringProblem
from sparsedeploy.estimators.clusterwise.gates import NO_GATE, Clustering, predict_with_rule
from sparsedeploy.estimators.clusterwise.partition import find_partition
from sparsedeploy.estimators.folds import (
    N_FOLDS,
    assign_fold_indices,
    build_test_masks,
    compute_standard_error,
)
from sparsedeploy.estimators.pls.local import LocalModel
from sparsedeploy.parallel import run_tasks

# A more complex gate or rule, and a larger K, cost more on a device. Each is selected only if its
# squared error is below this ratio to that of the simpler one.
GATE_ERROR_RATIO, CLUSTER_ERROR_RATIO = 0.98, 0.9


@dataclass(frozen=True, eq=False)
class ClusterTrial:
    """One K with one gate and rule, cross-validated."""

    n_clusters: int
    gate: str
    rule: str
    residuals: Array  # (rows, responses), held out
    fold: Array  # The index of each row's test fold.
    fit_mse: float  # The mean training error, under the fitted assignments.

    @property
    def losses(self) -> Array:
        return np.square(self.residuals).mean(axis=1)


@dataclass(frozen=True)
class ClusterwiseProcedure:
    """The settings of a fit. `gates` and `rules` are the candidates, ordered from the simplest."""

    model: LocalModel
    algorithm: str
    in_sample: bool
    n_starts: int
    gates: Sequence[str]
    rules: Sequence[str]
    seed: int

    def fit(
        self, X: Array, Y: Array, groups: Array | None, n_clusters: int, n_jobs: int | None = None
    ) -> Clustering:
        """Find the clusters, number them by decreasing size, and tune and fit their models."""
        if n_clusters == 1:
            expert = self.model.tune_and_fit(X, Y, np.ones(len(X), dtype=bool), groups)
            zeros = np.zeros(len(X), dtype=int)
            return Clustering(X, Y, zeros, zeros, [expert], [np.square(Y - expert(X)).sum()])
        groups = groups if groups is not None and np.ptp(groups) else None
        fold = assign_fold_indices(len(X), N_FOLDS, groups, self.seed)
        problem = ClusteringProblem(X, Y, self.model, n_clusters, fold, groups, self.in_sample)
        best = find_partition(problem, self.algorithm, self.n_starts, self.seed, n_jobs)
        order = np.argsort(-np.bincount(best.labels), kind="stable")
        experts = [problem.fit_cluster(weights, N_FOLDS) for weights in best.weights[order]]
        return Clustering(X, Y, order.argsort()[best.labels], fold, experts, best.history)

    def get_gates_and_rules(self, n_clusters: int) -> tuple[Sequence[str], Sequence[str]]:
        return ([NO_GATE], ["hard"]) if n_clusters == 1 else (self.gates, self.rules)

    def cross_validate(
        self,
        X: Array,
        Y: Array,
        groups: Array | None,
        fold: Array,
        cluster_counts: Sequence[int],
        n_jobs: int | None,
    ) -> Iterator[ClusterTrial]:
        """Yield the best gate and rule for each K. Each fold repeats the cluster search.

        A gate is scored by its total error under all rules: gates with identical hard assignments
        can differ in their margins, which the soft rule measures and which affect generalization.
        """
        masks = build_test_masks(fold)
        tasks = [(X, Y, groups, test, count) for count in cluster_counts for test in masks]
        results = batched(run_tasks(self._run_fold, tasks, n_jobs), len(masks), strict=True)
        for count, by_fold in zip(cluster_counts, results, strict=True):
            gates, rules = self.get_gates_and_rules(count)
            residuals = np.empty((len(gates), len(rules), *Y.shape))
            for test, (predicted, _) in zip(masks, by_fold, strict=True):
                residuals[:, :, test] = Y[test] - predicted
            errors = np.square(residuals).mean(axis=(2, 3))
            gate = _find_first_within_tolerance(errors.sum(axis=1))
            rule = _find_first_within_tolerance(errors[gate])
            fit_mse = fmean(mse for _, mse in by_fold)
            yield ClusterTrial(
                count, gates[gate], rules[rule], residuals[gate, rule], fold, fit_mse
            )

    def _run_fold(
        self, X: Array, Y: Array, groups: Array | None, test: Array, n_clusters: int
    ) -> tuple[Array, float]:
        """Return the test predictions (gates, rules, rows, responses), and the training MSE."""
        fit = self.fit(X[~test], Y[~test], None if groups is None else groups[~test], n_clusters)
        gates, rules = self.get_gates_and_rules(n_clusters)
        predicted = [
            [predict_with_rule(X[test], logits, fit.experts, rule, self.seed) for rule in rules]
            for logits in (fit.fit_gate(gate)(X[test]) for gate in gates)
        ]
        return np.array(predicted), np.square(fit.Y - fit.predict_training_rows()).mean()


def _find_first_within_tolerance(errors: Array) -> int:
    return int(np.argmax(GATE_ERROR_RATIO * errors <= errors.min()))


def select_cluster_count(trials: Sequence[ClusterTrial], groups: Array | None) -> ClusterTrial:
    """Return the smallest K on which no larger K improves significantly.

    The MSE ratio is tested against CLUSTER_ERROR_RATIO, and the absolute error at two standard
    errors, because a few outliers dominate the variance of squared errors. The most favourable fold
    is excluded, because one poor local optimum affects all rows of a fold.
    """
    selected = trials[0]
    for trial in trials[1:]:
        error_decreases = np.sqrt(selected.losses) - np.sqrt(trial.losses)
        rows = trial.fold != np.bincount(trial.fold, error_decreases).argmax()
        max_mse = CLUSTER_ERROR_RATIO * selected.losses[rows].mean() - 1e-12
        min_decrease = 2 * compute_grouped_standard_error(error_decreases, groups)
        if trial.losses[rows].mean() < max_mse and error_decreases[rows].mean() > min_decrease:
            selected = trial
    return selected


def compute_grouped_standard_error(values: Array, groups: Array | None) -> float:
    """Return the cluster-robust standard error of the mean, with independent `groups`."""
    sums = values if groups is None else np.bincount(groups, values - values.mean())
    return float(compute_standard_error(sums) * len(sums) / len(values))
