"""A robust Gaussian mixture with one covariance, whose components are the modes of normal data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.cluster.vq import vq
from scipy.special import chdtri
from sklearn.covariance import ledoit_wolf_shrinkage

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.folds import compute_standard_error

MAX_MODE_COUNT = 8
MIN_MODE_ROW_COUNT = 10  # Of total weight, so that no mean discloses a row.
SHRINKAGE = 0.05  # The minimum weight of the identity in a correlation matrix.
# A row's weight is min(1, cutoff / distance)**4, so an outlier's term in the covariance tends to 0.
# The cutoff is CUTOFF_RATIO times the BULK_QUANTILE of the distances.
BULK_QUANTILE, CUTOFF_RATIO = 0.95, 2.0
OUTLIER_PENALTY = 100  # Times the fraction of outliers, it is added to the log volume.
LOSS_TOLERANCE = 0.25  # Fewer modes are preferred within this difference of the loss.
MAX_ITERATION_COUNT, MAX_SPLIT_ROW_COUNT = 8, 2048


@dataclass(frozen=True, eq=False)
class Mixture:
    """The modes' `means` and `weights`; within a mode, the standard deviations and correlation.

    `scale` is at least the resolution, and `fine_scale` has SHRINKAGE times that minimum variance.
    The first keeps levels from counting as modes or outliers, and the second is for the score.
    """

    means: Array
    weights: Array
    scale: Array
    fine_scale: Array
    correlation: Array

    @cached_property
    def whitening(self) -> Array:
        """Standardization, and then the symmetric inverse square root (ZCA) of the correlation.

        Its squared outputs partition the Mahalanobis distance among the features (Garthwaite and
        Koch, 2016).
        """
        variances, axes = np.linalg.eigh(self.correlation)
        return (axes / np.sqrt(variances)) @ axes.T / self.scale[:, None]

    def assign_rows(self, x: Array) -> tuple[Array, Array]:
        """Return each row's nearest mode, and its Mahalanobis distance from it."""
        modes, distances = vq(x @ self.whitening, self.means @ self.whitening)
        return modes, distances.clip(1e-9)

    def merge_modes(self) -> Mixture:
        """Return the Gaussian with the mean and the covariance of the whole mixture."""
        mean = np.average(self.means, axis=0, weights=self.weights)
        between = np.cov(self.means / self.scale, rowvar=False, ddof=0, aweights=self.weights)
        correlation = self.correlation + between
        return Mixture(mean[None], np.ones(1), self.scale, self.fine_scale, correlation)


def fit_mixtures(x: Array, min_variances: Array) -> list[Mixture]:
    """Return mixtures of 1, 2, ... modes. Each starts from the last, with one mode bisected.

    The rows `x` are in random order. No variance within a mode is below `min_variances`.
    """
    low, median, high = np.quantile(x, [1 - BULK_QUANTILE, 0.5, BULK_QUANTILE], axis=0)
    scale = np.maximum(high - low, np.sqrt(min_variances))
    start = Mixture(median[None], np.ones(1), scale, scale, np.eye(len(scale)))
    mixtures = [_refine_mixture(start, x, min_variances)]
    # Dither, so that the levels of a discrete feature are not split before the real modes.
    sample = np.random.default_rng(0).normal(x[:MAX_SPLIT_ROW_COUNT], np.sqrt(min_variances))
    while len(mixtures) < MAX_MODE_COUNT:
        # Outliers may be a rare mode, or may hide the modes of the other rows, so both are tried.
        inliers = sample[_compute_weights(mixtures[-1].assign_rows(sample)[1]) == 1]
        candidates = [
            _refine_mixture(_bisect_mode(mixtures[-1], rows), x, min_variances)
            for rows in ([sample, inliers] if len(inliers) < len(sample) else [sample])
        ]
        candidates = [item for item in candidates if item.weights.min() >= MIN_MODE_ROW_COUNT]
        if not candidates:
            break
        mixtures.append(min(candidates, key=lambda item: _compute_loss(item, sample)))
    return mixtures


def select_mode_count(paths: Sequence[Sequence[Mixture]], held_out: Sequence[Array]) -> int:
    """Select by the loss on each fold's `held_out` rows. `paths` are from `fit_mixtures`.

    The change from one mode counts with its upper confidence bound. Clusters of machines or
    subjects, which a new one may or may not be near, are then not taken for modes.
    """
    losses = np.array(
        [
            [_compute_loss(path[:count][-1], x) for path, x in zip(paths, held_out, strict=True)]
            for count in range(1, max(map(len, paths)) + 1)
        ]
    )
    bounds = np.array([row.mean() + 2 * compute_standard_error(row) for row in losses - losses[0]])
    return int(np.argmax(bounds <= bounds.min() + LOSS_TOLERANCE)) + 1


def _compute_loss(mixture: Mixture, x: Array) -> float:
    """The log volume of the ellipsoids that hold the bulk of `x`, relative to that of one.

    The smaller the normal region, the more anomalies lie outside it. Overlaps count twice, so only
    separate modes lower the loss. The penalty on outliers gives a rare mode its own ellipsoid.

    The single ellipsoid is from `merge_modes`, so that the shrinkage cancels. If `x` is more
    dispersed than the training rows, the modes are first widened to match it. Dither gives
    each feature at least its resolution.
    """
    x = np.random.default_rng(0).normal(x, np.sqrt(mixture.scale**2 - mixture.fine_scale**2))
    distances = mixture.assign_rows(x)[1]
    radius = np.quantile(distances, BULK_QUANTILE)
    inflation = max(radius / chdtri(x.shape[1], 1 - BULK_QUANTILE) ** 0.5, 1)
    merged = replace(mixture, scale=inflation * mixture.scale).merge_modes()
    merged_radius = np.quantile(merged.assign_rows(x)[1], BULK_QUANTILE)
    loss = np.log(len(mixture.means)) - np.linalg.slogdet(mixture.whitening / radius)[1]
    loss += np.linalg.slogdet(merged.whitening / merged_radius)[1]
    return float(loss + OUTLIER_PENALTY * np.mean(distances > CUTOFF_RATIO * radius))


def _compute_weights(distances: Array) -> Array:
    return np.minimum(CUTOFF_RATIO * np.quantile(distances, BULK_QUANTILE) / distances, 1) ** 4


def _refine_mixture(mixture: Mixture, x: Array, min_variances: Array) -> Mixture:
    """Classification EM, with the row weights of an M-estimator."""
    memberships = np.zeros((len(mixture.means), len(x)))
    for _ in range(MAX_ITERATION_COUNT):
        modes, distances = mixture.assign_rows(x)
        weights = _compute_weights(distances)
        previous, memberships = memberships, weights * (modes == np.c_[: len(memberships)])
        if np.abs(memberships - previous).mean() < 1e-3 / len(memberships):
            break
        totals = memberships.sum(axis=1).clip(1e-9)
        means = memberships @ x / totals[:, None]
        residuals = (x - means[modes]) * np.sqrt(weights / weights.mean())[:, None]
        variances = np.square(residuals).mean(axis=0)
        scale, fine_scale = np.sqrt(np.maximum(variances, np.outer([1, SHRINKAGE], min_variances)))
        residuals /= scale
        shrinkage = max(ledoit_wolf_shrinkage(residuals, assume_centered=True), SHRINKAGE)
        correlation = (1 - shrinkage) * residuals.T @ residuals / len(x)
        np.fill_diagonal(correlation, 1)
        mixture = Mixture(means, totals, scale, fine_scale, correlation)
    return mixture


def _bisect_mode(mixture: Mixture, x: Array) -> Mixture:
    """Split by Otsu's method the mode and the plain or whitened feature that gain the most."""
    modes, _ = mixture.assign_rows(x)
    residuals = x - mixture.means[modes]
    values = np.hstack([residuals / mixture.scale, residuals @ mixture.whitening])
    values /= values.std(axis=0).clip(1)
    cuts = []
    for mode in np.flatnonzero(np.bincount(modes) > 1):
        subset = values[modes == mode]
        counts = np.c_[1 : len(subset)]
        sums = np.sort(subset - subset.mean(axis=0), axis=0).cumsum(axis=0)[:-1]
        gains = sums**2 * len(subset) / (counts * counts[::-1])
        cuts.append((gains.max(), mode, *np.unravel_index(gains.argmax(), gains.shape)))
    _, mode, index, column = max(cuts)
    parts = np.split(x[modes == mode][values[modes == mode, column].argsort()], [index + 1])
    medians = [np.median(part, axis=0) for part in parts]
    return replace(mixture, means=np.vstack([np.delete(mixture.means, mode, axis=0), medians]))
