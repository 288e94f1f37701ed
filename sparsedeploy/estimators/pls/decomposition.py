"""The scores, loadings and diagnostics of a fitted PLS model, under scikit-learn's names."""

from typing import Any

import numpy as np
from scipy.linalg import solve_triangular
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.base import NetworkEstimator
from sparsedeploy.estimators.blocks import compute_block_importance
from sparsedeploy.estimators.pls.local_pls import ChunKeles, LeCao
from sparsedeploy.estimators.pls.moments import invert_where
from sparsedeploy.estimators.scaling import TargetScaler, compute_weighted_moments
from sparsedeploy.network.layers import Dense
from sparsedeploy.network.training import Training


class PLSDecomposition(ClassNamePrefixFeaturesOutMixin, TransformerMixin, NetworkEstimator):
    """The decomposition `X = T P' + E`, `Y = T Q' + F`, with orthogonal scores `T = X R`.

    X and Y are centred and divided by their sample standard deviations (`ddof=1`), as in
    scikit-learn and mixOmics. A component beyond the rank of the data is zero.
    """

    def transform(self, X: Any) -> Array:
        """Return the scores of X, of shape (n_samples, n_components)."""
        return self._scale_inputs(X) @ self.x_rotations_

    def compute_hotelling_t2(self, X: Any) -> Array:
        """Return each row's Hotelling's T², `sum(score² / explained_variance_)`."""
        squared_scores = np.square(self._scale_inputs(X) @ self.x_rotations_)
        return squared_scores @ invert_where(self.explained_variance_, self.explained_variance_ > 0)

    def compute_q_residuals(self, X: Any) -> Array:
        """Return each row's Q residual, `|x - x R P'|²`, over all scaled input columns."""
        scaled = self._scale_inputs(X)
        return np.square(scaled - scaled @ self.x_rotations_ @ self.x_loadings_.T).sum(axis=1)

    @property
    def _n_features_out(self) -> int:
        return self.x_rotations_.shape[1]

    def _build_training_record(self) -> Training:
        return Training(model="spls")

    def _scale_inputs(self, X: Any) -> Array:
        return self._standardize_inputs(X) * np.sqrt(1 - 1 / self.n_samples_)

    def _fit_decomposition(
        self, X: Array, Y: Array, model: ChunKeles | LeCao, layer: Dense, targets: Array
    ) -> None:
        """Set the attributes from standardised X, and the `layer` that `model` fitted to `targets`.

        Deflation is Gram-Schmidt orthogonalization, so one QR factorization of `X W` gives T and R.
        With covariates, the components are those of the residuals of X on these columns.
        """
        self.support_, covariates = layer.get_used_inputs(), model.roles.covariates
        self.block_importances_ = compute_block_importance(layer, X, model.roles.blocks)
        weights = model.compute_weights(X, targets, self.support_)
        n_rows, n_components = len(X), weights.shape[1]
        sample_scale = np.sqrt(1 - 1 / n_rows)
        Y = TargetScaler(*compute_weighted_moments(Y)).transform(Y)
        weights = weights * np.sign(weights[np.abs(weights).argmax(axis=0), range(n_components)])
        rotations, rank = weights.copy(), int(weights.any(axis=0).sum())
        if covariates is not None:
            rotations[covariates] = -np.linalg.lstsq(X[:, covariates], X @ weights)[0]
        triangle = np.linalg.qr(X @ rotations[:, :rank], mode="r")
        triangle /= triangle.diagonal()[:, None].copy()
        rotations[:, :rank] = solve_triangular(triangle, rotations[:, :rank].T, trans="T").T
        scores = X @ rotations
        variances = np.square(scores).mean(axis=0)
        projection = scores * invert_where(n_rows * variances, variances > 0)
        self.x_weights_, self.x_rotations_ = weights, rotations
        self.x_scores_, self.explained_variance_ = scores * sample_scale, variances
        self.x_loadings_, self.y_loadings_ = X.T @ projection, Y.T @ projection
        x_variances = variances * np.square(self.x_loadings_).sum(axis=0)
        y_variances = variances * np.square(self.y_loadings_).sum(axis=0)
        self.explained_variance_ratio_ = x_variances / max(X.any(axis=0).sum(), 1)
        self.y_explained_variance_ratio_ = y_variances / max(Y.any(axis=0).sum(), 1)
        self.vip_ = np.sqrt(X.shape[1] * weights**2 @ y_variances / (y_variances.sum() or 1))
