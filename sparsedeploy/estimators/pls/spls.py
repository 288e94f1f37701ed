"""Sparse partial least squares regression, at one setting or tuned by cross-validation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Annotated, Any, Self

import numpy as np
from sklearn.model_selection import check_cv

from sparsedeploy.arrays import Array
from sparsedeploy.errors import require
from sparsedeploy.estimators.blocks import ColumnRoles
from sparsedeploy.estimators.folds import assign_fold_indices
from sparsedeploy.estimators.pls.decomposition import PLSDecomposition
from sparsedeploy.estimators.pls.local_pls import ETAS, ChunKeles, LeCao, validate_etas
from sparsedeploy.estimators.pls.regressor import ScaledResponseRegressor
from sparsedeploy.estimators.validation import (
    Allowed,
    Count,
    CountOrAuto,
    draw_seed,
    validate_groups,
)


class _SparsePLSRegressor(PLSDecomposition, ScaledResponseRegressor):
    def _fit_final_model(
        self, X: Array, Y: Array, model: ChunKeles | LeCao, out_of_fold: Array | None = None
    ) -> Self:
        layer = model.fit(X, Y)
        self._describe_target(Y, layer(X) if out_of_fold is None else out_of_fold)
        self.layers_ = [self._target_scaler.unscale_layer(layer)]
        self.coef_, self.intercept_ = self._convert_to_data_units(self.layers_[0])
        self._fit_decomposition(X, Y, model, layer, Y)
        return self


@dataclass(eq=False, repr=False)
class SparsePLS(_SparsePLSRegressor):
    """PLS regression on a few selected variables, for one response or several.

    Parameters
    ----------
    n_components : int, default=2
        Components beyond the data's rank add nothing.
    eta : float, default=0.9
        For "chun-keles": each component adds the variables whose covariance with the residuals is
        over `eta` times the largest. 0 gives plain PLS.
    method : {"chun-keles", "le-cao"}, default="chun-keles"
        The method of R's spls, which does not scale responses, or that of mixOmics, which does.
    keep_x, keep_y : int or sequence of int, default=None
        For "le-cao": the variables and the responses that each component keeps. None keeps all.

    Attributes
    ----------
    coef_ : array of shape (n_responses, n_features)
        The coefficients, in the data's own units.
    intercept_ : array of shape (n_responses,)
    support_ : array of shape (n_features,)
        The mask of the selected variables.
    block_importances_ : dict
        Each block's fraction of the prediction's variance.
    x_weights_, x_rotations_, x_loadings_ : arrays of shape (n_features, n_components)
        As in scikit-learn's `PLSRegression`. The loadings are dense.
    x_scores_ : array of shape (n_samples, n_components)
    y_loadings_ : array of shape (n_responses, n_components)
    vip_ : array of shape (n_features,)
        The variable importance in projection.
    explained_variance_ : array of shape (n_components,)
        The sample variance of each score.
    explained_variance_ratio_, y_explained_variance_ratio_ : arrays of shape (n_components,)
        The fractions of the variance of standardised X and y that each component explains.
    """

    n_components: Count = 2
    eta: float = 0.9
    method: Annotated[str, Allowed(("chun-keles", "le-cao"))] = "chun-keles"
    keep_x: int | Sequence[int] | None = None
    keep_y: int | Sequence[int] | None = None

    def fit(
        self, X: Any, y: Any, covariates: Any = None, blocks: Mapping[str, Any] | None = None
    ) -> Self:
        """Fit the model. The arguments are those of `SparsePLSCV.fit`."""
        X, Y = self._prepare_regression(X, y, scale_y=False)
        roles = ColumnRoles.from_columns(self.features_.names, covariates, blocks)
        model = self.build_local_model(X.shape[1], Y.shape[1]).with_roles(roles)
        return self._fit_final_model(X, Y, model)

    def build_local_model(self, n_features: int, n_responses: int) -> ChunKeles | LeCao:
        if self.method == "le-cao":
            keep_x = self._validate_keep_counts("keep_x", n_features)
            return LeCao((keep_x,), self._validate_keep_counts("keep_y", n_responses))
        require(
            self.keep_x is None and self.keep_y is None,
            f"keep_x={self.keep_x!r} and keep_y={self.keep_y!r} need method='le-cao'",
        )
        n_components = min(self.n_components, n_features)
        return ChunKeles(validate_etas([self.eta]), n_components, n_components)

    def _validate_keep_counts(self, name: str, default_count: int) -> tuple[int, ...]:
        value: Any = default_count if getattr(self, name) is None else getattr(self, name)
        counts = (value,) * self.n_components if np.ndim(value) == 0 else tuple(value)
        require(
            len(counts) == self.n_components,
            f"{name}={value!r} needs one number for each component ({self.n_components})",
        )
        for count in counts:
            Allowed(minimum=1).validate_value(name, count)
        return counts


@dataclass(eq=False, repr=False)
class SparsePLSCV(_SparsePLSRegressor):
    """Chun and Keleş's sparse PLS, with its sparsity and components chosen by cross-validation.

    Parameters
    ----------
    etas : sequence of float, default=(0.1, 0.2, ..., 0.9)
        The sparsities to try; see `SparsePLS`.
    max_components : int or "auto", default=5
        "auto" adds components, up to 20, until three consecutive ones do not improve the error.
    cv : int or splitter, default=10
        The number of folds, or a splitter that holds out each row once.
    scale_y : bool, default=False
        Whether several responses are scaled to unit variance.
    sparsest : bool, default=False
        Whether to select the smallest support within one standard error of the minimum error,
        rather than the minimum error as in R's cv.spls.
    random_state : int, RandomState or None, default=0
        The seed of the folds.

    Attributes
    ----------
    eta_ : float
    n_components_ : int
    mse_path_ : array of shape (n_etas, n_components)
        The cross-validated mean squared error of each setting.
    coef_, intercept_, support_, block_importances_
        As in `SparsePLS`, which also lists the scores, weights and loadings.
    """

    etas: Sequence[float] = ETAS
    max_components: CountOrAuto = 5
    cv: Any = 10
    scale_y: bool = False
    sparsest: bool = False
    random_state: Any = 0

    def fit(
        self,
        X: Any,
        y: Any,
        groups: Any = None,
        covariates: Any = None,
        blocks: Mapping[str, Any] | None = None,
    ) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : array or data frame of shape (n_samples, n_features)
            Missing values are imputed with the training median.
        y : array of shape (n_samples,) or (n_samples, n_responses)
        groups : array of shape (n_samples,), default=None
            Rows of one group share a fold.
        covariates : names, indices or a mask of columns, default=None
            These columns are always selected, and are fitted by least squares.
        blocks : dict from a name to names, indices or a mask of columns, default=None
            Each block selects its own variables, and has the same total variance. The columns that
            are in none form the block "other".
        """
        X, Y = self._prepare_regression(X, y, scale_y=self.scale_y)
        fold = self._assign_folds(X, validate_groups(groups, len(X)))
        roles = ColumnRoles.from_columns(self.features_.names, covariates, blocks)
        model = self.build_local_model(X.shape[1], Y.shape[1]).with_roles(roles)
        fits = model.fit_folds(X, Y, None, fold)
        assert isinstance(fits.model, ChunKeles) and fits.errors is not None
        self.eta_, self.n_components_ = fits.model.etas[0], fits.model.max_components
        eta_ranks = np.argsort(np.argsort(np.negative(self.etas)))
        self.mse_path_ = fits.errors.T[eta_ranks] * self._error_unit**2 / Y.size
        return self._fit_final_model(X, Y, fits.model, fits.predict_out_of_fold(X, fold))

    def build_local_model(self, n_features: int, n_responses: int) -> ChunKeles:
        model = ChunKeles(validate_etas(self.etas), sparsest=self.sparsest)
        if self.max_components == "auto":
            return model
        max_components = min(int(self.max_components), n_features)
        return replace(model, max_components=max_components, n_iter_no_change=None)

    def _assign_folds(self, X: Array, groups: Array | None) -> Array:
        if isinstance(self.cv, Integral):
            Allowed(minimum=2).validate_value("cv", self.cv)
            return assign_fold_indices(len(X), int(self.cv), groups, draw_seed(self.random_state))
        splits = list(check_cv(self.cv).split(X, groups=groups))
        tests = np.concatenate([test for _, test in splits])
        require(
            np.array_equal(np.sort(tests), np.arange(len(X)))
            and all(len(train) + len(test) == len(X) for train, test in splits),
            f"cv must hold out each row once and train on all other rows; {self.cv!r} does not",
        )
        return np.repeat(np.arange(len(splits)), [len(t) for _, t in splits])[tests.argsort()]
