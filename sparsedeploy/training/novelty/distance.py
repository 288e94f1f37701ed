"""A Mahalanobis distance: one Gaussian per reference, with a sparse inverse Cholesky factor."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.network.novelty import NoveltyDetector

# Added to the diagonal, so that a residual's standard deviation is at least 3% of its feature's.
# 16-bit inputs resolve that, and finer structure may not hold for another sensor of the same type.
VARIANCE_FLOOR = 1e-3
PRIOR_ROW_COUNT = 20  # Weight of the pooled covariance in each reference's covariance.
MIN_ROW_COUNT = 3  # The mean of fewer rows would disclose them, so the overall mean replaces it.


@dataclass(frozen=True, eq=False)
class Moments:
    """The means and covariances of the features, each divided by its standard deviation `scale`."""

    scale: Array
    means: Array
    covariances: Array
    within_covariance: Array
    total_covariance: Array

    @classmethod
    def from_rows(cls, x: Array, references: Array, reference_count: int) -> Moments:
        scale = x.std(axis=0)
        scale[scale < 1e-9] = 1
        x, floor = x / scale, VARIANCE_FLOOR * np.eye(x.shape[1])
        subsets = [x[references == k] for k in range(reference_count)]
        scatters = np.array([_compute_scatter(subset) for subset in subsets])
        dof = np.array([max(len(subset) - 1, 0) for subset in subsets])
        within, total = scatters.sum(axis=0) / max(dof.sum(), 1), _compute_scatter(x) / len(x)
        covariances = (scatters + PRIOR_ROW_COUNT * within) / (dof + PRIOR_ROW_COUNT)[:, None, None]
        covariances[dof < MIN_ROW_COUNT - 1] = total
        means = [(subset if len(subset) >= MIN_ROW_COUNT else x).mean(axis=0) for subset in subsets]
        return cls(scale, np.array(means), covariances + floor, within + floor, total + floor)


def fit_mahalanobis(moments: Moments, priorities: Array, shape: tuple[int, int]) -> NoveltyDetector:
    """Fit a detector with limits of 1 and no bounds.

    `priorities` weights the features in `rank_features`. `shape` is the number of residuals and of
    terms in each. The distance is exact if both are the feature count.
    """
    terms, reference_count = _select_terms(moments, priorities, *shape), len(moments.means)
    weights = np.zeros((reference_count, *terms.shape))
    for index, row in enumerate(terms):
        distinct = row[: len(set(row.tolist()))]  # The remaining terms are padding of weight 0.
        precisions = np.linalg.inv(moments.covariances[:, distinct[:, None], distinct])[:, 0]
        weights[:, index, : len(distinct)] = precisions / np.sqrt(precisions[:, :1])
    bias = -(weights * moments.means[:, terms]).sum(axis=2)
    limits, empty = np.ones(reference_count), np.empty(0)
    return NoveltyDetector(terms, weights / moments.scale[terms], bias, limits, empty, empty, empty)


def rank_features(moments: Moments, priorities: Array) -> Iterator[tuple[int, float]]:
    """Yield (feature, variance ratio) by forward selection on `variance ratio * priorities`.

    The ratio is of the total to the within-class variance, both conditional on the earlier
    features: an unseen class tends to differ along the features that separate the known classes.
    With one reference, it is the conditional variance alone. The caller rejects the feature just
    yielded by setting its priority to 0.
    """
    within, total = moments.within_covariance, moments.total_covariance
    remaining = np.ones(len(priorities), dtype=bool)
    while (priorities * remaining).any():
        ratios = np.diag(total) / (np.diag(within) if len(moments.means) > 1 else 1)
        best = int((ratios * priorities * remaining).argmax())
        yield best, float(ratios[best])
        remaining[best] = False
        if priorities[best]:
            within, total = _condition_on(within, best), _condition_on(total, best)


def _select_terms(
    moments: Moments, priorities: Array, residual_count: int, term_count: int
) -> Array:
    """For each residual, its feature and then its best predictors among the earlier features."""
    selected = [
        feature for feature, _ in islice(rank_features(moments, priorities), residual_count)
    ]
    terms = np.repeat(np.array(selected)[:, None], min(term_count, len(selected)), axis=1)
    for index in range(1, len(selected)):
        covariance = moments.within_covariance[np.ix_(selected, selected)]
        candidates = list(range(index))
        for term in range(1, min(terms.shape[1], index + 1)):
            gains = covariance[index, candidates] ** 2 / covariance[candidates, candidates]
            best = candidates.pop(int(gains.argmax()))
            terms[index, term], covariance = selected[best], _condition_on(covariance, best)
    return terms


def _condition_on(covariance: Array, index: int) -> Array:
    """The Schur complement of variable `index`, whose variance is set to 1 to stay a divisor."""
    row = covariance[index]
    conditional = covariance - np.outer(row, row) / row[index]
    conditional[index, index] = 1
    return conditional


def _compute_scatter(x: Array) -> Array:
    centered = x - x.sum(axis=0) / max(len(x), 1)
    return centered.T @ centered
