"""Partition refinement: the batch (Charles), stochastic (Späth) and EM algorithms.

Each algorithm yields the initial assignment and then each iterate, until convergence.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.clusterwise.density import cross_validate_gate
from sparsedeploy.estimators.clusterwise.gates import select_gate_columns
from sparsedeploy.estimators.pls.local import FoldFits, LocalModel
from sparsedeploy.network.layers import Dense

SEARCH_GATE_VARIABLES = 16  # Per cluster.
MINIBATCHES_PER_PASS = 6
# Relative to a response's variance; keeps an exact fit's likelihood finite.
MIN_NOISE_VARIANCE = 1e-10
MIN_SIZES = (3, 8)  # Rows per cluster: to fit a model, and to cross-validate it.
MAX_IMBALANCE = 10  # A cluster under 1 / 10 of the mean size would hold only outliers.
ROWS_PER_COEFFICIENT = 10  # Above this ratio, least squares does not overfit.


@dataclass(frozen=True, eq=False)
class ClusteringProblem:
    """Standardised rows to partition. `fold` is the index of each row's test fold.

    With `in_sample`, rows are assigned by their in-sample residuals, as published. Otherwise they
    are assigned out of fold, since with few rows per variable any partition fits in sample.
    """

    X: Array
    Y: Array
    model: LocalModel
    n_clusters: int
    fold: Array
    groups: Array | None = None
    in_sample: bool = False

    @property
    def min_size(self) -> int:
        """The minimum cluster size, reduced for small tables."""
        mean_size = len(self.X) // self.n_clusters
        to_fit, to_validate = min(MIN_SIZES[0], mean_size), min(MIN_SIZES[1], mean_size // 2)
        return max(1, to_fit, to_validate, mean_size // MAX_IMBALANCE)

    @property
    def is_overdetermined(self) -> bool:
        return len(self.X) >= ROWS_PER_COEFFICIENT * self.n_clusters * (self.X.shape[1] + 1)

    def build_membership(self, labels: Array) -> Array:
        return labels == np.c_[: self.n_clusters]

    def assign_clusters(self, costs: Array) -> Array:
        """Assign by minimum cost, then fill undersized clusters by minimum cost increase."""
        labels = costs.argmin(axis=1)
        for cluster in range(self.n_clusters):
            surplus = np.bincount(labels, minlength=self.n_clusters) - self.min_size
            if surplus[cluster] < 0:
                order = np.argsort(costs[:, cluster] - costs.min(axis=1), kind="stable")
                counts = self.build_membership(labels[order]).cumsum(axis=1)
                ranks = counts[labels[order], np.arange(len(order))]
                labels[order[ranks <= surplus[labels[order]]][: -surplus[cluster]]] = cluster
        return labels

    def compute_squared_errors(self, predicted: Array, rows: Array | slice = slice(None)) -> Array:
        return np.square(self.Y[rows] - predicted).sum(axis=-1)

    def fit_out_of_fold(self, weights: Array) -> tuple[list[FoldFits], Array]:
        """Return each cluster's fits and out-of-fold predictions (clusters, rows, responses)."""
        fits = [self.model.fit_folds(self.X, self.Y, w, self.fold) for w in weights]
        return fits, np.array([fit.predict_out_of_fold(self.X, self.fold) for fit in fits])

    def fit_clusters(self, weights: Array, labels: Array) -> tuple[Array, Array, list[LocalModel]]:
        """Return each cluster's predictions, gate costs (clusters, rows) and tuned model.

        A gate cost is the density gate's negative out-of-fold log-probability, or 0 in sample.
        """
        if self.in_sample:
            predicted = np.array([self.fit_cluster(w)(self.X) for w in weights])
            return predicted, np.zeros(weights.shape), []
        fits, predicted = self.fit_out_of_fold(weights)
        coefs, members = [fit.coefs.mean(axis=0) for fit in fits], self.build_membership(labels)
        columns = select_gate_columns(self.X, members, coefs, SEARCH_GATE_VARIABLES)
        log_probabilities = cross_validate_gate(self.X[:, columns], members, self.fold)[0]
        return predicted, -log_probabilities, [fit.model for fit in fits]

    def fit_cluster(self, weights: Array, n_folds: int = 10) -> Dense:
        """Tune and fit one cluster's model on all its rows."""
        return self.model.tune_and_fit(self.X, self.Y, weights, self.groups, n_folds)

    def select_rows(self, rows: Array) -> ClusteringProblem:
        groups = None if self.groups is None else self.groups[rows]
        return replace(self, X=self.X[rows], Y=self.Y[rows], fold=self.fold[rows], groups=groups)


@dataclass(frozen=True, eq=False)
class Assignment:
    """A partition and its criterion to minimise.

    `weights` (clusters, rows) are the membership masks, or EM's responsibilities. `history` is the
    best criterion up to each step of the run that found it.
    """

    labels: Array
    criterion: float
    weights: Array
    history: tuple[float, ...] = ()

    def __lt__(self, other: Assignment) -> bool:
        return self.criterion < other.criterion


Algorithm = Callable[[ClusteringProblem, Array, np.random.Generator], Iterator[Assignment]]


def iterate_batch(
    problem: ClusteringProblem, labels: Array, rng: np.random.Generator, minibatches: bool = False
) -> Iterator[Assignment]:
    """Reassign all rows to the cluster of minimum cost, simultaneously or in `minibatches`.

    The criterion is `RSS * exp(2 * total gate cost / Y.size)`, whose logarithm is an affine
    function of the negative log-likelihood of (Y, labels) given X.
    """
    while True:
        members, n_values = problem.build_membership(labels), problem.Y.size
        predicted, gate_costs, models = problem.fit_clusters(members, labels)
        squared_errors = problem.compute_squared_errors(predicted)
        rss = max(squared_errors[members].sum(), MIN_NOISE_VARIANCE * n_values)
        yield Assignment(labels, rss * np.exp(2 * gate_costs[members].sum() / n_values), members)
        gate_costs *= 2 * rss / n_values  # In the unit of the squared errors.
        labels, previous = problem.assign_clusters((squared_errors + gate_costs).T), labels
        if minibatches:
            candidates = rng.permutation(np.flatnonzero(labels != previous))
            labels = _reassign_minibatches(problem, previous, candidates, models, gate_costs)
        if np.array_equal(labels, previous):
            return


def _reassign_minibatches(
    problem: ClusteringProblem,
    labels: Array,
    candidates: Array,
    models: list[LocalModel],
    gate_costs: Array,
) -> Array:
    """Refit the tuned `models` without each minibatch of `candidates`, and reassign its rows."""
    for rows in filter(len, np.array_split(candidates, MINIBATCHES_PER_PASS)):
        members = problem.build_membership(labels)
        members[:, rows] = False
        predicted = [
            model.fit(problem.X, problem.Y, cluster_weights)(problem.X[rows])
            for model, cluster_weights in zip(models, members, strict=True)
        ]
        costs = problem.compute_squared_errors(np.array(predicted), rows) + gate_costs[:, rows]
        new_labels = labels.copy()
        new_labels[rows] = costs.argmin(axis=0)
        if problem.build_membership(new_labels).sum(axis=1).min() >= problem.min_size:
            labels = new_labels
    return labels


def iterate_spaeth(
    problem: ClusteringProblem, labels: Array, rng: np.random.Generator
) -> Iterator[Assignment]:
    """Run Späth's algorithm in sample: retune and refit with each row in each cluster in turn."""

    def compute_rss(members: Array) -> Array:
        predicted = problem.fit_clusters(members, labels)[0]
        return problem.compute_squared_errors(predicted).sum(axis=1, where=members)

    cluster_rss = compute_rss(problem.build_membership(labels))
    while True:
        yield Assignment(labels, cluster_rss.sum(), problem.build_membership(labels))
        previous, labels = labels, labels.copy()
        for row in rng.permutation(len(labels)):
            members, current = problem.build_membership(labels), labels[row]
            if members[current].sum() <= problem.min_size:
                continue
            members[:, row] ^= True  # Remove the row from its cluster, and add it to all others.
            toggled_rss = compute_rss(members)
            changes = toggled_rss - cluster_rss + toggled_rss[current] - cluster_rss[current]
            changes[current] = -MIN_NOISE_VARIANCE
            labels[row] = best = changes.argmin()
            if best != current:
                cluster_rss[[current, best]] = toggled_rss[[current, best]]
        if np.array_equal(labels, previous):
            return


def iterate_em(
    problem: ClusteringProblem, labels: Array, rng: np.random.Generator
) -> Iterator[Assignment]:
    """Alternate E and M steps until convergence, or until a cluster's weight is below `min_size`.

    In sample this is DeSarbo and Cron's maximum likelihood EM. Otherwise the density gate gives the
    mixing proportions. The criterion is the RSS at which a single Gaussian regression has the
    mixture's log-likelihood.
    """
    weights = problem.build_membership(labels).astype(float)
    while True:
        predicted, gate_costs, _ = problem.fit_clusters(weights, labels)
        prior = np.log(weights.mean(axis=1, keepdims=True)) if problem.in_sample else -gate_costs
        squared_errors = np.square(problem.Y - predicted)
        normalized_weights = weights / weights.sum(axis=1, keepdims=True)
        variances = np.maximum(normalized_weights[:, None] @ squared_errors, MIN_NOISE_VARIANCE)
        joint = prior - (squared_errors / variances + np.log(2 * np.pi * variances)).sum(axis=2) / 2
        marginal, n_values = np.logaddexp.reduce(joint), problem.Y.size
        equivalent_rss = n_values * np.exp(-2 * marginal.sum() / n_values - 1) / (2 * np.pi)
        yield Assignment(labels, equivalent_rss, weights)
        weights, previous = np.exp(joint - marginal), weights
        weights[weights < 1e-12] = 0
        labels = problem.assign_clusters(-joint.T)
        if np.abs(weights - previous).max() < 1e-6 or weights.sum(axis=1).min() < problem.min_size:
            return
