"""Local models: the linear regressions within a cluster, fitted on all folds as one batch."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.blocks import ColumnRoles
from sparsedeploy.estimators.folds import N_FOLDS, assign_fold_indices, build_test_masks
from sparsedeploy.estimators.pls.moments import MIN_VARIANCE, FoldMoments
from sparsedeploy.network.layers import Dense


@dataclass(frozen=True, eq=False)
class FoldFits:
    """One linear model for each fold, at the setting that cross-validation selected."""

    coefs: Array  # (folds, features, responses)
    intercepts: Array  # (folds, responses)
    model: LocalModel  # Restricted to the selected setting.
    errors: Array | None = None  # The out-of-fold RSS of every setting.

    def predict_out_of_fold(self, X: Array, fold: Array) -> Array:
        """Predict each row with the model that excluded its fold."""
        return (X @ self.coefs)[fold, np.arange(len(X))] + self.intercepts[fold]


@dataclass(frozen=True)
class LocalModel(ABC):
    """A regression with a grid of hyperparameter settings. X has columns of unit variance."""

    roles: ColumnRoles = field(default=ColumnRoles(), kw_only=True, repr=False)

    def with_roles(self, roles: ColumnRoles) -> Self:
        return replace(self, roles=roles)

    @abstractmethod
    def _fit_folds(self, X: Array, Y: Array, weights: Array | None, fold: Array | None) -> FoldFits:
        """Implement `fit_folds` without covariates."""

    def fit_folds(self, X: Array, Y: Array, weights: Array | None, fold: Array | None) -> FoldFits:
        """Fit on each training fold or, with one setting and `fold=None`, on all rows.

        Covariates are fitted by least squares, and the model on the residuals of X and Y. The
        setting is selected on residuals shared by all folds; each fold's final fit computes them
        separately.
        """
        covariates = self.roles.covariates
        if covariates is None:
            return self._fit_folds(X, Y, weights, fold)
        weights = np.ones(len(X)) if weights is None else weights
        model, errors = self, None
        if fold is not None:
            residuals = _regress_out_covariates(X, Y, weights, covariates)[0]
            tuned = self._fit_folds(*residuals, weights, fold)
            model, errors = tuned.model, tuned.errors
        coefs, intercepts = [], []
        for train in compute_training_weights(weights, fold):
            residuals, (x_coefs, y_coefs) = _regress_out_covariates(X, Y, train, covariates)
            fit = model._fit_folds(*residuals, train, None)
            coef = fit.coefs[0] * ~covariates[:, None]
            covariate_coefs = y_coefs - x_coefs @ coef
            coef[covariates] = covariate_coefs[1:]
            coefs.append(coef)
            intercepts.append(fit.intercepts[0] + covariate_coefs[0])
        return FoldFits(np.array(coefs), np.array(intercepts), model, errors)

    def remove_covariates(self, X: Array, Y: Array) -> tuple[Array, Array]:
        """Return the least-squares residuals of X and Y on the covariates, if there are any."""
        if self.roles.covariates is None:
            return X, Y
        return _regress_out_covariates(X, Y, np.ones(len(X)), self.roles.covariates)[0]

    @property
    @abstractmethod
    def needs_tuning(self) -> bool:
        """Whether there is more than one setting."""

    def simplify_for_search(self) -> LocalModel:
        """Return a cheaper model that is accurate enough for cluster assignment."""
        return self

    def fit(self, X: Array, Y: Array, weights: Array | None = None) -> Dense:
        fits = self.fit_folds(X, Y, weights, None)
        return Dense(fits.coefs[0], fits.intercepts[0])

    def tune_and_fit(
        self, X: Array, Y: Array, weights: Array, groups: Array | None, n_folds: int = N_FOLDS
    ) -> Dense:
        """Fit one cluster at its best setting, by grouped folds if it spans several groups."""
        if not self.needs_tuning:
            return self.fit(X, Y, weights)
        rows = np.flatnonzero(weights)
        if groups is not None:
            groups = groups[rows] if len(np.unique(groups[rows])) > 1 else None
        fold = np.zeros(len(X), dtype=int)
        fold[rows] = assign_fold_indices(len(rows), n_folds, groups, seed=0)
        return self.fit_folds(X, Y, weights, fold).model.fit(X, Y, weights)


def compute_training_weights(weights: Array, fold: Array | None) -> Array:
    """Return the training weights (folds, rows); with `fold=None`, one fold of all rows."""
    return weights[None] if fold is None else weights * ~build_test_masks(fold)


def _regress_out_covariates(
    X: Array, Y: Array, weights: Array, covariates: Array
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Regress X and Y on an intercept and `covariates`; return residuals and coefficients."""
    design = np.column_stack([np.ones(len(X)), X[:, covariates]])
    sqrt_weights = np.sqrt(weights, dtype=float)
    inverse = np.linalg.pinv(design * sqrt_weights[:, None], rcond=MIN_VARIANCE**0.5)
    x_coefs, y_coefs = inverse * sqrt_weights @ X, inverse * sqrt_weights @ Y
    return ((X - design @ x_coefs) * ~covariates, Y - design @ y_coefs), (x_coefs, y_coefs)


@dataclass(frozen=True)
class PathModel(LocalModel):
    """A local model that fits a path in each fold. `settings` are ordered from the simplest."""

    settings: tuple

    @abstractmethod
    def fit_path(self, X: Array, Y: Array, total_weight: float) -> Array:
        """Return coefficients (settings, features, responses), for standardised X, centred Y."""

    @property
    def needs_tuning(self) -> bool:
        return len(self.settings) > 1

    def _fit_folds(self, X: Array, Y: Array, weights: Array | None, fold: Array | None) -> FoldFits:
        moments = FoldMoments.from_data(X, Y, weights, fold)
        paths = np.zeros((len(moments.train), len(self.settings), X.shape[1], Y.shape[1]))
        for index, scaled in enumerate(moments.standardize_inputs()):
            train = moments.train[index] > 0
            inputs, responses = scaled[train], moments.y_centred[index].T[train]
            if inputs.any() and responses.any():
                paths[index] = self.fit_path(inputs, responses, moments.total_weight[index])
        paths *= np.sqrt(moments.x_precision)[:, None, :, None]
        errors = moments.compute_held_out_errors(moments.compute_scores(paths.mT)).sum(axis=0)
        best = find_first_minimum(errors)
        coefs, selected = paths[:, best], replace(self, settings=(self.settings[best],))
        return FoldFits(coefs, moments.compute_intercepts(coefs), selected, errors)


def find_first_minimum(errors: Array | Sequence[float]) -> int:
    """Return the first index whose error equals the minimum to within rounding."""
    errors = np.ravel(errors)
    return int(np.argmax(errors <= errors.min() + 1e-12 * errors.max()))
