"""Least squares, ridge, lasso and scikit-learn's linear regressors as local models.

The cluster search fits the regularization paths of thousands of small problems. On these, LARS is 2
to 4 times faster than the Newton solver's path, and an SVD 5 to 30 times.
"""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import lars_path
from sklearn.utils.validation import has_fit_parameter

from sparsedeploy.arrays import Array
from sparsedeploy.errors import InputError, require
from sparsedeploy.estimators.pls.local import (
    FoldFits,
    LocalModel,
    PathModel,
    compute_training_weights,
)
from sparsedeploy.estimators.pls.moments import invert_where
from sparsedeploy.estimators.scaling import TargetScaler

LARS_RESPONSE_SCALE = 1e3
SEARCH_PENALTY_COUNT = 15  # The largest penalties, down to 0.005, suffice for cluster assignment.


@dataclass(frozen=True)
class Ridge(PathModel):
    """Minimises `RSS / 2n + λ Σb² / 2` for each λ; at λ = 0, minimum-norm least squares."""

    settings: tuple[float, ...] = tuple(np.geomspace(1e3, 1e-6, 19))

    def fit_path(self, X: Array, Y: Array, total_weight: float) -> Array:
        left, values, right = np.linalg.svd(X, full_matrices=False)
        denominators = values**2 + total_weight * np.array(self.settings)[:, None]
        factors = values * invert_where(denominators, values > 1e-7 * values[0])
        return right.T @ (factors[:, :, None] * (left.T @ Y))


LEAST_SQUARES = Ridge((0,))


@dataclass(frozen=True)
class Lasso(PathModel):
    """Minimises `RSS / 2n + λ Σ|b|` for each λ, response by response."""

    settings: tuple[float, ...] = tuple(np.geomspace(1, 1e-4, 25))

    def simplify_for_search(self) -> LocalModel:
        return replace(self, settings=self.settings[:SEARCH_PENALTY_COUNT])

    def fit_path(self, X: Array, Y: Array, total_weight: float) -> Array:
        coefs = np.empty((len(self.settings), X.shape[1], Y.shape[1]))
        for response, y in enumerate(Y.T):
            penalties, knots = _compute_lasso_knots(X, y, total_weight, min(self.settings))
            # The path is linear between its knots.
            indices = np.arange(len(penalties))
            positions = np.interp(np.negative(self.settings), -penalties, indices)
            weights = (1 - np.abs(positions[:, None] - indices)).clip(0)
            coefs[:, :, response] = weights @ knots
        return coefs


@dataclass(frozen=True)
class LassoBIC(PathModel):
    """The lasso at the λ that minimises `RSS / nσ² + df log(n) / n`.

    If n >= 2p, σ² is that of the full model. Otherwise it starts at the response's variance and is
    re-estimated from each selected model, among those with at most n / 2 variables.
    """

    settings: tuple[str, ...] = ("bic",)

    def fit_path(self, X: Array, Y: Array, total_weight: float) -> Array:
        return np.column_stack([self._select_by_bic(X, y, total_weight) for y in Y.T])[None]

    def _select_by_bic(self, X: Array, y: Array, total_weight: float) -> Array:
        knots = _compute_lasso_knots(X, y, total_weight, 0, max_steps=int(total_weight))[1]
        knots = knots[np.count_nonzero(knots, axis=1) <= total_weight / 2]
        df, rss = np.count_nonzero(knots, axis=1), np.square(y - knots @ X.T).sum(axis=1)
        noise_variances = rss / np.maximum(total_weight - df - 1, 1)
        criteria = rss + noise_variances[:, None] * df * np.log(total_weight)
        if total_weight >= 2 * X.shape[1]:
            return knots[criteria[-1].argmin()]
        best = 0
        while (candidate := int(criteria[best].argmin())) > best:
            best = candidate
        return knots[best]


def _compute_lasso_knots(
    X: Array, y: Array, total_weight: float, min_penalty: float, max_steps: int = 500
) -> tuple[Array, Array]:
    """Return the path's decreasing penalties and its coefficients (knots, features)."""
    # lars_path has an absolute tolerance on the penalty, so y is scaled up. It also divides by
    # len(X), which differs from total_weight for weighted or compressed rows.
    penalty_scale = len(X) / total_weight / LARS_RESPONSE_SCALE
    with warnings.catch_warnings():
        # Raised on skipping a duplicated column.
        warnings.simplefilter("ignore", ConvergenceWarning)
        options = {"method": "lasso", "alpha_min": min_penalty / penalty_scale}
        penalties, _, knots = lars_path(X, LARS_RESPONSE_SCALE * y, max_iter=max_steps, **options)
    # A variable that leaves the active set retains rounding error.
    knots[np.abs(knots) < 1e-12] = 0
    return penalties * penalty_scale, knots.T / LARS_RESPONSE_SCALE


@dataclass(frozen=True, eq=False)
class ScikitLearnModel(LocalModel):
    """An adapter for a regressor with `coef_`, which is fitted in the data's units."""

    estimator: Any
    x_center: Array
    x_scale: Array
    target_scaler: TargetScaler

    @property
    def needs_tuning(self) -> bool:
        return False

    def _fit_folds(self, X: Array, Y: Array, weights: Array | None, fold: Array | None) -> FoldFits:
        weights = np.ones(len(X)) if weights is None else weights
        fits = [self._fit_estimator(X, Y, w) for w in compute_training_weights(weights, fold)]
        coefs, intercepts = zip(*fits, strict=True)
        return FoldFits(np.array(coefs), np.array(intercepts), self)

    def _fit_estimator(self, X: Array, Y: Array, weights: Array) -> tuple[Array, Array]:
        rows = np.flatnonzero(weights)
        if len(rows) < 2:
            return np.zeros((X.shape[1], Y.shape[1])), Y[rows].sum(axis=0)
        X = X[rows] * self.x_scale + self.x_center
        Y = Y[rows] * self.target_scaler.scale + self.target_scaler.center
        estimator, weights, options = clone(self.estimator), weights[rows], {}
        if (weights != 1).any() and has_fit_parameter(estimator, "sample_weight"):
            options["sample_weight"] = weights
        elif (weights != 1).any():
            X, Y = _absorb_weights(X, weights), _absorb_weights(Y, weights)
        name = type(estimator).__name__
        try:
            estimator.fit(X, Y[:, 0] if Y.shape[1] == 1 else Y, **options)
        except ValueError as error:
            raise InputError(f"{name} cannot fit a cluster of {len(X)} rows: {error}") from None
        require(hasattr(estimator, "coef_"), f"local_model must be linear; {name} has no coef_")
        coef = np.reshape(estimator.coef_, (Y.shape[1], -1)) * self.x_scale
        at_center = np.ravel(estimator.predict(self.x_center[None]))
        return coef.T / self.target_scaler.scale, self.target_scaler.transform(at_center)


def _absorb_weights(values: Array, weights: Array) -> Array:
    """Return rows whose unweighted mean and scatter matrix are the weighted ones of `values`."""
    mean = np.average(values, axis=0, weights=weights)
    sqrt_weights = np.sqrt(weights)
    deviations = sqrt_weights[:, None] * (values - mean)
    # The deviations are orthogonal to sqrt_weights; a Householder reflection makes them orthogonal
    # to the constant vector instead.
    householder = sqrt_weights / np.linalg.norm(sqrt_weights) + 1 / np.sqrt(len(sqrt_weights))
    reflection = np.outer(householder, householder @ deviations) * 2 / (householder @ householder)
    return mean + deviations - reflection
