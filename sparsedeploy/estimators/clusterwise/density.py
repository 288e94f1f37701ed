"""A low-rank-plus-diagonal Gaussian for each cluster, fitted on all folds at once."""

from dataclasses import dataclass

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.folds import build_test_masks

MAX_RANK = 3
# The minimum unique variance, for columns of unit variance. It bounds the precisions, so that a
# column that is constant within a cluster cannot dominate, and the gate fits in fixed point.
VARIANCE_FLOOR = 0.02
INVERSE_TEMPERATURES = np.append(0, np.geomspace(2**-8, 1, 9))


@dataclass(frozen=True, eq=False)
class ClusterGaussians:
    """The fields of a `Quadratic`, with (clusters, folds) along the first axes."""

    means: Array
    precisions: Array
    projections: Array
    bias: Array

    @classmethod
    def fit(cls, X: Array, members: Array, train: Array) -> ClusterGaussians:
        """Fit from the masks `members` (clusters, rows) and `train` (folds, rows)."""
        moments = [_compute_moments(X[mask], train[:, mask]) for mask in members]
        sizes, means, covariances = map(np.array, zip(*moments, strict=True))
        variances = np.diagonal(covariances, axis1=2, axis2=3)
        stds = np.sqrt(variances + 1e-12)[..., None]
        loadings = stds * _fit_factor_loadings(covariances / stds / stds.mT, sizes)
        unique_variances = variances - np.square(loadings).sum(axis=3)
        # Shrink towards the overall variance of 1, with a prior weight of one row.
        precisions = 1 / np.maximum((sizes * unique_variances + 1) / (sizes + 1), VARIANCE_FLOOR)

        # The Woodbury identity reduces the inversion to a (rank, rank) matrix.
        weighted = (loadings * precisions[..., None]).mT
        cholesky_factor = np.linalg.cholesky(weighted @ loadings + np.eye(loadings.shape[3]))
        bias = np.log(precisions).sum(axis=2) / 2
        bias -= np.log(np.diagonal(cholesky_factor, axis1=2, axis2=3)).sum(axis=2)
        return cls(means, precisions, np.linalg.inv(cholesky_factor) @ weighted, bias)

    def compute_log_densities(self, X: Array, fold: int) -> Array:
        """Return the log-densities (clusters, rows) under one fold's Gaussians."""
        deviations = X.T - self.means[:, fold, :, None]
        explained = np.square(self.projections[:, fold] @ deviations).sum(axis=1)
        distances = (self.precisions[:, fold, None] @ deviations**2)[:, 0]
        return self.bias[:, fold, None] + (explained - distances) / 2


def _compute_moments(X: Array, train: Array) -> tuple[Array, Array, Array]:
    sizes = train.sum(axis=1, keepdims=True)
    row_weights = train / np.maximum(sizes, 1)
    means = row_weights @ X
    return sizes, means, (X.T * row_weights[:, None]) @ X - means[:, :, None] * means[:, None]


def _fit_factor_loadings(correlations: Array, sizes: Array) -> Array:
    """Return the probabilistic PCA loadings of the components above the Marchenko-Pastur edge."""
    n_features = correlations.shape[-1]
    rank = min(MAX_RANK, n_features - 1)
    # Subspace iteration from the columns of largest norm costs a tenth of a full eigh.
    column_order = np.argsort(np.square(correlations).sum(axis=2))[..., None, ::-1]
    basis = np.take_along_axis(correlations, column_order[..., : rank + 2], axis=3)
    basis = np.linalg.qr(correlations @ (correlations @ basis))[0]
    values, vectors = np.linalg.eigh(basis.mT @ correlations @ basis)
    values, vectors = values[..., ::-1][..., :rank], vectors[..., ::-1][..., :rank]
    significant = values > (1 + np.sqrt(n_features / np.maximum(sizes, 1))) ** 2
    explained_variance = (values * significant).sum(axis=2)
    residual_variance = np.trace(correlations, axis1=2, axis2=3) - explained_variance
    noise_variance = residual_variance / (n_features - significant.sum(axis=2))
    scales = np.sqrt(significant * (values - noise_variance[..., None]).clip(0))
    return basis @ vectors * scales[..., None, :]


def cross_validate_gate(X: Array, members: Array, fold: Array) -> tuple[Array, float]:
    """Return the out-of-fold log-probabilities (clusters, rows) at the best inverse temperature.

    That multiplies the log-densities, and is also returned. It is near 0 if X is independent of the
    clusters, and 1 if the Gaussians are well specified.
    """
    test_masks = build_test_masks(fold)
    densities = ClusterGaussians.fit(X, members, ~test_masks)
    scores = np.empty(members.shape)
    for fold_index, test in enumerate(test_masks):
        scores[:, test] = densities.compute_log_densities(X[test], fold_index)
    log_priors = np.log(members.mean(axis=1, keepdims=True))
    logits = INVERSE_TEMPERATURES[:, None, None] * scores + log_priors
    logits -= logits.max(axis=1, keepdims=True)
    logits -= np.log(np.exp(logits.clip(-50)).sum(axis=1, keepdims=True))
    best = (logits * members).sum(axis=(1, 2)).argmax()
    return logits[best], INVERSE_TEMPERATURES[best]
