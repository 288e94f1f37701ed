"""The penalised linear output layer of ELMs and linear models."""

import warnings
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.base import NetworkEstimator
from sparsedeploy.estimators.scaling import compute_weighted_moments
from sparsedeploy.estimators.solver.losses import Loss
from sparsedeploy.estimators.solver.newton import MAX_STEPS, Solution
from sparsedeploy.estimators.solver.problem import SEPARABLE_ALPHA, PenalizedProblem, PenaltyName
from sparsedeploy.estimators.solver.tuning import select_alpha
from sparsedeploy.estimators.validation import (
    Allowed,
    build_column_mask,
    draw_seed,
    validate_groups,
    validate_sample_weight,
)
from sparsedeploy.network.layers import Dense, apply_layers
from sparsedeploy.network.preprocessing.features import Features
from sparsedeploy.network.training import Training

Penalty = Annotated[PenaltyName, Allowed(("l1", "l2", None))]
Alpha = Annotated[float | str, Allowed(("auto", "scale"), 0.0)]

SEPARABLE_WARNING = (
    "the classes are separable, so without a penalty there is no finite optimum; "
    f"an L2 penalty with alpha={SEPARABLE_ALPHA} keeps the weights finite"
)


class PenalizedReadout(NetworkEstimator):
    """Minimises `mean loss + (alpha / m) * penalty` on m rows, or on rows of total weight m.

    The loss is the log-loss or half the squared error, and the intercept is not penalised.
    """

    _unit_variance_alpha: ClassVar[float] = 1.0  # alpha="scale" for a response of unit variance.
    _max_coef_norm: ClassVar[float] = np.inf
    penalty: PenaltyName
    alpha: Any
    standardize: bool
    max_iter: int | None
    random_state: Any
    layers_: list[Dense]

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        groups: Any = None,
        *,
        covariates: Any = None,
    ) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : array or data frame of shape (n_samples, n_features)
            Missing values are imputed with the training median.
        y : array of shape (n_samples,) or (n_samples, n_responses)
        sample_weight : array of shape (n_samples,), default=None
            A row of weight 2 counts as two rows.
        groups : array of shape (n_samples,), default=None
            Rows of one group share a fold when `alpha="auto"`.
        covariates : names, indices or a mask of columns, default=None
            These columns have unpenalised skip connections to the outputs.
        """
        self._fit_readout(X, y, sample_weight, groups, covariates)
        return self

    def _build_training_record(self) -> Training:
        record = Training(
            model="lasso" if self.penalty == "l1" else "ridge",
            settings={"alpha": self.alpha_, "converged": self.converged_},
        )
        return record if self.path_ is None else record | Training(path=self.path_)

    def _fit_readout(
        self, X: Any, y: Any, sample_weight: Any, groups: Any, covariates: Any, **options: Any
    ) -> None:
        tune_alpha = self.alpha == "auto" and self.penalty is not None
        rows, y = self._prepare_fit(X, y, standardize=self.standardize, min_rows=1 + tune_alpha)
        groups = validate_groups(groups, len(y))
        weights = validate_sample_weight(sample_weight, len(y))
        self._covariate_mask = build_column_mask("covariates", covariates, self.features_.names)
        if tune_alpha or sample_weight is not None:
            X = self.features_.select(X)
        if sample_weight is not None:  # Zero-weight rows must not affect imputation or scaling.
            positive = weights > 0
            X, y, weights = X[positive], y[positive], weights[positive]
            self.n_samples_ = len(X)
            groups = None if groups is None else groups[positive]
            self.features_ = self._fit_features(X, weights)
            rows = self.features_.standardize(X)
        seed = draw_seed(self.random_state)
        unscaled_loss = self._build_loss(y, weights)
        loss, alpha = self._scale_objective(unscaled_loss)
        hidden, problem = self._build_problem(rows, loss, seed)

        def build_fold(
            train: Array, train_loss: Loss, test: Array
        ) -> tuple[PenalizedProblem, Array]:
            """Refit the imputation, the scaling and the hidden layer."""
            features = self._fit_features(X[train], weights[train])
            hidden, problem = self._build_problem(features.standardize(X[train]), train_loss, seed)
            held_out = apply_layers(hidden, features.standardize(X[test]))
            return problem, problem.transform_design(held_out)

        self.path_ = None
        if tune_alpha:
            self.path_ = select_alpha(problem, build_fold, groups, seed, self._max_coef_norm)
            alpha = self.path_["chosen"]
        solution, self.alpha_ = self._solve_readout(hidden, problem, alpha, seed, **options)
        self.n_iter_, self.converged_ = solution.n_steps, solution.converged
        layers = [*hidden, loss.unscale_layer(problem.build_readout(solution))]
        self.layers_ = self._refine_layers(layers, rows, unscaled_loss, seed)
        self._fit_head(rows, unscaled_loss)
        readout = self.layers_[-1]
        coef, intercept = (
            (readout.weights.T, readout.bias) if hidden else self._convert_to_data_units(readout)
        )
        self.coef_, self.intercept_ = coef[loss.free_outputs], intercept[loss.free_outputs]
        if not self.converged_:
            message = f"the solver had not converged after {self.n_iter_} steps"
            message = SEPARABLE_WARNING if self.alpha_ != alpha else message
            warnings.warn(message, ConvergenceWarning, 3)

    def _scale_objective(self, loss: Loss) -> tuple[Loss, float]:
        """Return the loss and the numeric alpha, which is 0 for `alpha="auto"`.

        Unless alpha is a number, multiple responses are scaled to unit variance, so that their
        units do not affect the selection of columns.
        """
        alpha = {"auto": 0.0, "scale": self._unit_variance_alpha}.get(self.alpha, self.alpha)
        alpha = float(alpha) if self.penalty else 0.0
        if not isinstance(self.alpha, str):
            return loss, alpha
        scaled = loss.standardize_targets(with_mean=False)
        if len(loss.targets) > 1:
            return scaled, alpha
        return loss, alpha * (scaled.scaler.scale.item() if self.penalty == "l1" else 1)

    def _build_problem(
        self, rows: Array, loss: Loss, seed: int
    ) -> tuple[list[Dense], PenalizedProblem]:
        """Return the hidden layers (none or one) and the optimization problem of the readout."""
        penalty = self.penalty if self.alpha != 0 else None
        hidden, unpenalized = self._build_hidden_layers(rows, loss, seed)
        return hidden, PenalizedProblem(apply_layers(hidden, rows), loss, penalty, unpenalized)

    def _fit_features(self, X: Array, weights: Array) -> Features:
        """Fit the imputation, and the scaling with `weights` as frequency weights."""
        features = Features.from_data(X, self.features_.names, standardize=self.standardize)
        if not self.standardize or np.ptp(weights) == 0:
            return features
        shift, std = compute_weighted_moments(features.standardize(X), weights)
        center = features.center + shift * features.scale
        return replace(features, center=center, scale=features.scale * std)

    def _build_hidden_layers(self, rows: Array, loss: Loss, seed: int) -> tuple[list[Dense], Array]:
        """Return the layers before the readout, and the mask of its unpenalised columns."""
        return [], self._covariate_mask

    def _solve_readout(
        self, hidden: list[Dense], problem: PenalizedProblem, alpha: float, seed: int
    ) -> tuple[Solution, float]:
        return problem.find_optimum(alpha, self.max_iter or MAX_STEPS)

    def _refine_layers(
        self, layers: list[Dense], rows: Array, loss: Loss, seed: int
    ) -> list[Dense]:
        return layers
