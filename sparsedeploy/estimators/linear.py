"""Lasso and ridge regression and their logistic counterparts."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from sparsedeploy.estimators.base import NetworkClassifier, NetworkRegressor
from sparsedeploy.estimators.readout import Alpha, PenalizedReadout, Penalty
from sparsedeploy.estimators.validation import OptionalCount


@dataclass(eq=False, repr=False)
class _Linear(PenalizedReadout):
    penalty: Penalty = "l1"
    alpha: Alpha = "scale"
    _: KW_ONLY
    standardize: bool = True
    max_iter: OptionalCount = None
    random_state: Any = None


class LinearRegressor(_Linear, NetworkRegressor):
    """Lasso or ridge: minimises `mean squared error / 2 + (alpha / m) * penalty` on m rows.

    Parameters
    ----------
    penalty : {"l1", "l2", None}, default="l1"
        "l1" is the sum of the absolute weights, and removes inputs; with several responses an
        input is removed for all at once. "l2" is the sum of the squared weights.
    alpha : float, "scale" or "auto", default="scale"
        The penalty's strength. "scale" acts as 1 does on a response of unit variance, whatever
        the response's units. "auto" selects the sparsest model whose cross-validated error is
        within one standard error of the best.
    standardize : bool, default=True
        Whether the inputs are scaled to unit variance.
    max_iter : int, default=None
        The maximum number of Newton steps. None means 500.
    random_state : int, RandomState or None, default=None
        The seed of the folds.

    Attributes
    ----------
    coef_ : array of shape (n_responses, n_features)
        The coefficients, in the data's own units.
    intercept_ : array of shape (n_responses,)
    alpha_ : float
        The fitted strength.
    path_ : dict or None
        The cross-validated error of each strength, if `alpha="auto"`.
    converged_ : bool
    """


@dataclass(eq=False, repr=False)
class LinearClassifier(_Linear, NetworkClassifier):
    """Logistic regression: minimises `mean log-loss + (alpha / m) * penalty` on m rows.

    Parameters
    ----------
    penalty : {"l1", "l2", None}, default="l1"
        "l1" is the sum of the absolute weights, and removes inputs; with more than two classes an
        input is removed for all at once. "l2" is the sum of the squared weights.
    alpha : float or "auto", default=1.0
        The penalty's strength. "auto" selects the sparsest model whose cross-validated score is
        within one standard error of the best.
    standardize : bool, default=True
        Whether the inputs are scaled to unit variance.
    max_iter : int, default=None
        The maximum number of Newton steps. None means 500.
    random_state : int, RandomState or None, default=None
        The seed of the folds.
    class_weight : "balanced", dict or None, default=None
        Each class's weight. "balanced" gives every class the same total.

    Attributes
    ----------
    coef_ : array of shape (1, n_features) or (n_classes, n_features)
        The coefficients, in the data's own units.
    intercept_ : array of shape (1,) or (n_classes,)
    classes_ : array of shape (n_classes,)
    alpha_, path_, converged_
        As in `LinearRegressor`.
    """

    alpha: Alpha = 1.0
    _: KW_ONLY
    class_weight: Any = None
