"""95% confidence intervals from the delete-one-cluster jackknife.

A percentile bootstrap undercovers with few subjects, and has zero width at a perfect score. The
jackknife variance is instead applied on a scale that suits the score, with Student's t quantile.
"""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import scipy  # loads scipy.special on first use, which `predict` never reaches

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.auc import compute_auc
from sparsedeploy.training.scores import divide_or_nan

UPPER_QUANTILE = 0.975
NORMAL_QUANTILE = NormalDist().inv_cdf(UPPER_QUANTILE)
# More clusters are merged at random, which bounds the memory and changes a width by about 1%.
MAX_CLUSTER_COUNT = 5000
# The variance of the AUC of n + n rows is bounded below by that of a proportion of 3 n rows.
AUC_SAMPLE_SIZE_FACTOR = 1.5


@dataclass(frozen=True)
class Interval:
    """A score and its 95% confidence limits, which are None if the data cannot estimate them."""

    value: float
    low: float | None = None
    high: float | None = None


type Scores = dict[str, Interval]


class Jackknife:
    """`replicates` holds a statistic on all rows, and then with each cluster deleted in turn.

    A cluster is a set of rows with the same value of `groups`, or a single row.
    """

    def __init__(self, row_count: int, groups: Array | None = None) -> None:
        clusters = np.arange(row_count)
        if groups is not None:
            clusters = np.unique(groups, return_inverse=True)[1]
        self.is_grouped = bool(clusters.max() + 1 < row_count)
        if clusters.max() >= MAX_CLUSTER_COUNT:
            permutation = np.random.RandomState(0).permutation(clusters.max() + 1)
            clusters = permutation[clusters] % MAX_CLUSTER_COUNT
        self.clusters, self._order = clusters, np.argsort(clusters, kind="stable")
        self._cluster_starts = np.flatnonzero(np.diff(clusters[self._order], prepend=-1))

    def sum_by_cluster(self, values: Array) -> Array:
        return np.add.reduceat(values[self._order], self._cluster_starts, axis=0, dtype=np.float64)

    def replicate_sum(self, values: Array) -> Array:
        sums = self.sum_by_cluster(values)
        return sums.sum(axis=0) - np.concatenate([np.zeros_like(sums[:1]), sums])

    def replicate_mean(self, values: Array) -> Array:
        return divide_or_nan(self.replicate_sum(values), self.replicate_sum(np.ones(values.shape)))

    def replicate_auc(self, is_positive: Array, scores: Array) -> Array:
        """Deleting a cluster removes its rows' concordant pairs; those within it count once."""
        ranks = np.unique(scores, return_inverse=True)[1]
        as_positive = _count_lower_keys(ranks, ~is_positive) * is_positive
        as_negative = _count_lower_keys(-ranks, is_positive) * ~is_positive
        # Keys ordered by cluster and then rank also count the negatives of all earlier clusters.
        negative_counts = self.sum_by_cluster(~is_positive)
        earlier_counts = (negative_counts.cumsum() - negative_counts)[self.clusters]
        keys = self.clusters * len(ranks) + ranks
        within_cluster = (_count_lower_keys(keys, ~is_positive) - earlier_counts) * is_positive
        removed = self.sum_by_cluster(as_positive + as_negative - within_cluster)
        pair_counts = (self.replicate_sum(is_positive) * self.replicate_sum(~is_positive))[1:]
        return np.r_[
            compute_auc(is_positive, scores),
            divide_or_nan(as_positive.sum() - removed, pair_counts),
        ]

    def estimate_proportion(self, events: Array, mask: Array | None = None) -> Interval:
        """The fraction of the rows in `mask`, by default all rows, for which `events` is true."""
        mask = np.ones(len(events), bool) if mask is None else mask
        replicates = divide_or_nan(self.replicate_sum(events & mask), self.replicate_sum(mask))
        return self.compute_wilson_interval(replicates, mask)

    def compute_wilson_interval(
        self, replicates: Array, mask: Array, sample_size_factor: float = 1
    ) -> Interval:
        """Wilson's interval at the effective sample size, p (1 - p) / variance.

        The statistic is the mean of one proportion for each column of `mask`, which selects that
        proportion's denominator. At zero variance, the sample size is the number of clusters.
        """
        value = float(np.clip(replicates[0], 0, 1))
        counts = self.sum_by_cluster(mask.reshape(len(mask), -1))
        counts = counts[:, counts.any(axis=0)]
        variance, t = _estimate_variance(replicates, counts.any(axis=1), is_skewed=self.is_grouped)
        sizes = counts.sum(axis=0) if variance or not self.is_grouped else (counts > 0).sum(axis=0)
        sample_size = sample_size_factor * len(sizes) ** 2 / (1 / sizes).sum()
        if variance and 0 < value < 1:
            sample_size = min(sample_size, value * (1 - value) / variance)
        shrinkage = (t if self.is_grouped and variance else NORMAL_QUANTILE) ** 2 / sample_size
        center = (value + shrinkage / 2) / (1 + shrinkage)
        half_width = np.sqrt(shrinkage * (value * (1 - value) + shrinkage / 4)) / (1 + shrinkage)
        low, high = np.clip(center - half_width, 0, value), np.clip(center + half_width, value, 1)
        return Interval(value, float(low), float(high))

    def estimate_rate(self, events: Array, durations: Array) -> Interval:
        """The exact Poisson interval, at the event count that gives the jackknife variance."""
        replicates = divide_or_nan(self.replicate_sum(events), self.replicate_sum(durations))
        count, (variance, t) = float(events.sum()), _estimate_variance(replicates, is_skewed=True)
        if variance:
            count = min(count, (replicates[0] * NORMAL_QUANTILE / t) ** 2 / variance)
        rate_per_event = replicates[0] / count if count else 1 / durations.sum()
        low = scipy.special.gammaincinv(count, 1 - UPPER_QUANTILE) * rate_per_event if count else 0
        high = scipy.special.gammaincinv(count + 1, UPPER_QUANTILE) * rate_per_event
        return Interval(float(replicates[0]), float(low), float(high))


def compute_t_interval(replicates: Array) -> Interval:
    """A symmetric interval, for a mean or a slope."""
    value = float(replicates[0])
    if np.isnan(replicates).any():
        return Interval(value)
    variance, t = _estimate_variance(replicates)
    return Interval(value, value - t * variance**0.5, value + t * variance**0.5)


def compute_log_interval(replicates: Array, maximum: float = np.inf) -> Interval:
    """An interval that is symmetric in the logarithm, for a positive statistic."""
    value = float(replicates[0])
    if np.isnan(replicates).any() or value <= 0:
        return Interval(value)
    variance, t = _estimate_variance(replicates / value, is_skewed=True)
    with np.errstate(over="ignore"):
        factor = float(np.exp(t * variance**0.5))
    if not np.isfinite(value * factor):
        return Interval(value)
    return Interval(value, value / factor, min(value * factor, maximum))


def compute_complement(interval: Interval) -> Interval:
    """The interval of 1 - x."""
    limits = [None if limit is None else 1 - limit for limit in (interval.high, interval.low)]
    return Interval(1 - interval.value, *limits)


def compute_posterior(true_rate: Interval, false_rate: Interval, prior: float) -> Interval | None:
    """Bayes' rule: prior * true_rate / (prior * true_rate + (1 - prior) * false_rate).

    The limits of the likelihood ratio come from those of the two rates, by the method of variance
    estimates recovery (MOVER). Returns None if both rates are 0.
    """
    if not true_rate.value and not false_rate.value:
        return None
    odds = prior / (1 - prior)
    low_odds = odds * _compute_lower_ratio_limit(true_rate, false_rate)
    high = odds / (odds + _compute_lower_ratio_limit(false_rate, true_rate))
    value = odds * true_rate.value / (odds * true_rate.value + false_rate.value)
    return Interval(value, min(low_odds / (1 + low_odds), value), max(high, value))


def _compute_lower_ratio_limit(numerator: Interval, denominator: Interval) -> float:
    """The root r of (a - r b)² = (a - a_low)² + r² (b_high - b)² that is below a / b."""
    assert numerator.low is not None and denominator.high is not None
    constant = numerator.low * (2 * numerator.value - numerator.low)
    quadratic = denominator.high * (2 * denominator.value - denominator.high)
    product = numerator.value * denominator.value
    return constant and constant / (product + max(product**2 - constant * quadratic, 0) ** 0.5)


def _estimate_variance(
    replicates: Array, mask: Array | None = None, is_skewed: bool = False
) -> tuple[float, float]:
    """The jackknife variance over the clusters in `mask`, and Student's t quantile.

    With `is_skewed`, Satterthwaite's approximation lowers the degrees of freedom.
    """
    deleted = replicates[1:] if mask is None else replicates[1:][mask]
    deleted = deleted[~np.isnan(deleted)]
    count = len(deleted)
    if count < 2 or np.ptp(deleted) < 1e-12 * abs(replicates[0]):
        return 0.0, NORMAL_QUANTILE
    squares, degrees = (deleted - deleted.mean()) ** 2, count - 1.0
    if is_skewed and squares.var():
        degrees = min(degrees, 2 * count * squares.mean() ** 2 / squares.var())
    t = scipy.special.stdtrit(degrees, UPPER_QUANTILE)
    return float(squares.sum() * (count - 1) / count), float(t)


def _count_lower_keys(keys: Array, mask: Array) -> Array:
    """For each row, the number of rows in `mask` with a lower key. A tie counts one half."""
    ordered = np.sort(keys[mask])
    return (ordered.searchsorted(keys, "left") + ordered.searchsorted(keys, "right")) / 2
