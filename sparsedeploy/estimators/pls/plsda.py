"""PLS discriminant analysis: regression on the classes' indicators, dense or sparse."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.base import NetworkClassifier
from sparsedeploy.estimators.blocks import ColumnRoles
from sparsedeploy.estimators.folds import assign_fold_indices
from sparsedeploy.estimators.pls.decomposition import PLSDecomposition
from sparsedeploy.estimators.pls.local import LocalModel
from sparsedeploy.estimators.pls.local_pls import MAX_COMPONENTS, ChunKeles, LeCao, validate_etas
from sparsedeploy.estimators.solver.losses import LogLoss
from sparsedeploy.estimators.solver.problem import PenalizedProblem
from sparsedeploy.estimators.validation import Allowed, Count, draw_seed, validate_groups
from sparsedeploy.network.layers import Dense

LINK_ALPHA = 0.004  # Makes the optimum unique, although the predicted indicators sum to 1.
INVERSE_TEMPERATURE_BOUNDS = (1, 50)  # From raw indicators as logits to saturated probabilities.


def fit_discriminant(
    X: Array, indicators: Array, model: LocalModel, fold: Array, weights: Array | None = None
) -> tuple[Dense, LocalModel]:
    """Return the logit layer, whose first output is 0, and the cross-validated setting of `model`.

    Predicted indicators are uncalibrated, and mask a class that lies between two others. A logistic
    regression on the out-of-fold predictions corrects both, and keeps the layer linear.
    """
    Y = encode_indicators(indicators)
    fits = model.fit_folds(X, Y, None, fold)
    link = fit_logistic_link(fits.predict_out_of_fold(X, fold), indicators, weights)
    return compose_layers(fits.model.fit(X, Y), link), fits.model


def encode_indicators(indicators: Array) -> Array:
    """Return `(indicator - prior) / sqrt(prior)` per class; of two, only the second."""
    priors = indicators.mean(axis=0)
    return ((indicators - priors) / np.sqrt(priors))[:, int(len(priors) == 2) :]


def compose_layers(first: Dense, second: Dense) -> Dense:
    """Return the linear layer that computes `second(first(X))`."""
    return Dense(first.weights @ second.weights, second(first.bias[None])[0])


def _smooth_labels(indicators: Array) -> Array:
    """Apply Platt's label smoothing, which keeps the logits of separable classes finite."""
    smoothing = indicators @ (0.5 / (indicators.sum(axis=0) + 1))
    return indicators + smoothing[:, None] * (1 / indicators.shape[1] - indicators)


def fit_logistic_link(scores: Array, indicators: Array, weights: Array | None = None) -> Dense:
    """Fit multinomial logits, the first fixed at 0, on a few columns of about unit variance."""
    weights = np.ones(len(scores)) if weights is None else weights
    loss = LogLoss(_smooth_labels(indicators).T, weights)
    problem = PenalizedProblem(scores, loss, "l2")
    return _subtract_first_logit(problem.build_readout(problem.solve(LINK_ALPHA, tol=1e-6)))


def _subtract_first_logit(logits: Dense) -> Dense:
    return Dense(logits.weights - logits.weights[:, :1], logits.bias - logits.bias[0])


@dataclass(eq=False, repr=False)
class PLSDA(PLSDecomposition, NetworkClassifier):
    """PLS discriminant analysis, as in mixOmics: the argmax of the predicted class indicators.

    Probabilities are the softmax of the indicators, at a temperature fitted on the training rows.

    Parameters
    ----------
    n_components : int, default=2

    Attributes
    ----------
    classes_ : array of shape (n_classes,)
    x_scores_, x_weights_, x_rotations_, x_loadings_, y_loadings_, vip_
        As in `SparsePLS`, with the class indicators as responses; so is the explained variance.
    """

    n_components: Count = 2

    def fit(self, X: Any, y: Any) -> Self:
        """Fit the model. Missing values are imputed with the training median."""
        X, y = self._prepare_fit(X, y)
        Y = self._build_loss(y).targets.T
        model = LeCao(((X.shape[1],) * self.n_components,))
        self.indicators_ = layer = model.fit(X, Y)
        self._fit_decomposition(X, Y, model, layer, Y)
        fitted, targets = layer(X), _smooth_labels(Y)
        inverse_temperature = minimize_scalar(
            lambda factor: -np.sum(targets * log_softmax(factor * fitted, axis=1)),
            bounds=INVERSE_TEMPERATURE_BOUNDS,
        ).x
        logits = Dense(inverse_temperature * layer.weights, inverse_temperature * layer.bias)
        self.layers_ = [_subtract_first_logit(logits)]
        return self

    def predict_indicators(self, X: Any) -> Array:
        """Return the PLS regression's predictions of the class indicators."""
        scaled = self._standardize_inputs(X)
        return self.indicators_(scaled)


@dataclass(eq=False, repr=False)
class SparsePLSDA(PLSDecomposition, NetworkClassifier):
    """Chun and Keleş's sparse PLS on the class indicators, followed by a logistic regression.

    It selects the smallest support whose error is within one standard error of the best.

    Parameters
    ----------
    etas : sequence of float, default=(0.3, 0.5, 0.7, 0.8, 0.9)
        The sparsities to try, each from 0, which keeps every variable, to less than 1.
    max_components : int, default=20
    cv : int, default=5
        The number of folds.
    class_weight : "balanced", dict or None, default=None
        Each class's weight. "balanced" gives the classes equal priors.
    random_state : int, RandomState or None, default=0
        The seed of the folds.

    Attributes
    ----------
    eta_ : float
    n_components_ : int
    support_ : array of shape (n_features,)
        The mask of the selected variables.
    block_importances_ : dict
        Each block's fraction of the prediction's variance.
    classes_ : array of shape (n_classes,)
    x_scores_, x_weights_, x_rotations_, x_loadings_, y_loadings_, vip_
        As in `SparsePLS`, with the class indicators as responses; so is the explained variance.
    """

    etas: Sequence[float] = (0.3, 0.5, 0.7, 0.8, 0.9)
    max_components: Count = MAX_COMPONENTS
    cv: Annotated[int, Allowed(minimum=2)] = 5
    class_weight: str | dict | None = None
    random_state: Any = 0

    def fit(
        self,
        X: Any,
        y: Any,
        groups: Any = None,
        covariates: Any = None,
        blocks: Mapping[str, Any] | None = None,
    ) -> Self:
        """Fit the model to rows X and classes y. The arguments are those of `SparsePLSCV.fit`."""
        X, y = self._prepare_fit(X, y)
        loss = self._build_loss(y)
        Y = loss.targets.T
        groups, seed = validate_groups(groups, len(X)), draw_seed(self.random_state)
        fold = assign_fold_indices(len(X), self.cv, groups, seed, classes=loss.strata)
        roles = ColumnRoles.from_columns(self.features_.names, covariates, blocks)
        etas = validate_etas(self.etas)
        model = ChunKeles(etas, max_components=self.max_components, sparsest=True, roles=roles)
        layer, selected = fit_discriminant(X, Y, model, fold, loss.weights)
        assert isinstance(selected, ChunKeles)
        self.eta_, self.n_components_ = selected.etas[0], selected.max_components
        self.layers_ = [layer]
        self._fit_decomposition(X, Y, selected, layer, encode_indicators(Y))
        return self
