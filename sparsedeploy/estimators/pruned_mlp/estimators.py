"""The pruned multi-layer perceptron as scikit-learn estimators."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated, Any, Self

import numpy as np

from sparsedeploy.estimators.base import NetworkClassifier, NetworkEstimator, NetworkRegressor
from sparsedeploy.estimators.pruned_mlp.path import MLPHyperparameters, fit_pruning_path
from sparsedeploy.estimators.pruned_mlp.pruning import PRUNING_SIZES
from sparsedeploy.estimators.solver.paths import expand_inputs
from sparsedeploy.estimators.validation import (
    Allowed,
    Count,
    NonNegative,
    OptionalCount,
    build_column_mask,
    draw_seed,
)
from sparsedeploy.network.training import Training


@dataclass(eq=False, repr=False)
class _PrunedMLP(NetworkEstimator):
    n_hidden: Annotated[int, Allowed(minimum=0)] = 48
    max_weights: Count = 300
    _: KW_ONLY
    max_inputs: OptionalCount = None
    noise: NonNegative = 1.0
    mixing: NonNegative = 0.0
    l1: NonNegative = 3e-4
    l2: NonNegative = 1e-4
    distil: bool = False
    random_state: Any = None

    def fit(self, X: Any, y: Any, covariates: Any = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : array or data frame of shape (n_samples, n_features)
            Missing values are imputed with the training median.
        y : array of shape (n_samples,) or (n_samples, n_responses)
        covariates : names, indices or a mask of columns, default=None
            These columns' skip connections are never pruned, and have no L1 penalty.
        """
        loss = self._build_loss(self._prepare_fit(X, y)[1])
        X, features = self.features_.select(X), self.features_
        hyperparameters = MLPHyperparameters(
            self.n_hidden, self.noise, self.mixing, self.l2, self.l1, self.distil
        )
        (pruned,) = fit_pruning_path(
            X,
            loss.standardize_targets(),
            hyperparameters,
            names=features.names,
            sizes=[next(size for size in PRUNING_SIZES if size <= self.max_weights)],
            max_inputs=self.max_inputs,
            covariates=build_column_mask("covariates", covariates, features.names),
            seed=draw_seed(self.random_state),
        )
        first, *others = pruned.layers
        screened, scale = np.isin(features.names, pruned.features.names), features.scale.copy()
        scale[screened] = pruned.features.scale
        self.features_ = replace(features, scale=scale)
        self.layers_ = [expand_inputs(first, screened), *others]
        self.support_ = self.layers_[0].get_used_inputs()
        self._fit_head(self.features_.standardize(X), loss)
        return self

    def _build_training_record(self) -> Training:
        return Training(model="mlp")


@dataclass(eq=False, repr=False)
class PrunedMLPClassifier(_PrunedMLP, NetworkClassifier):
    """A small sparse network with one hidden layer of ReLU units, and skip connections.

    It is trained by Adam on the log-loss, and pruned gradually. Up to 600 weights are then rounded
    to powers of two, which need no multiplication.

    Parameters
    ----------
    n_hidden : int, default=48
        The initial number of hidden units, reduced below 400 rows. 0 gives a linear model.
    max_weights : int, default=300
        The maximum number of non-zero weights. Values above 1,200 act as 1,200.
    max_inputs : int, default=None
        The maximum number of inputs.
    noise : float, default=1.0
        The standard deviation of the input noise, as a multiple of `min(sqrt(p / n), 1)` for n rows
        and p inputs. A regressor halves it.
    mixing : float, default=0.0
        The maximum mixup fraction: the weight of a second row in each training row and its target.
    l1, l2 : float, default=3e-4 and 1e-4
        The penalties on the weights.
    distil : bool, default=False
        Whether to train on synthetic rows with soft targets from a forest of extra trees.
    random_state : int, RandomState or None, default=None
    class_weight : "balanced", dict or None, default=None
        Each class's weight. "balanced" gives every class the same total.

    Attributes
    ----------
    support_ : array of shape (n_features,)
        The mask of the inputs that are used.
    classes_ : array of shape (n_classes,)
    """

    _: KW_ONLY
    class_weight: Any = None


class PrunedMLPRegressor(_PrunedMLP, NetworkRegressor):
    """A small sparse network for one response or several, trained on the squared error.

    Parameters
    ----------
    n_hidden, max_weights, max_inputs, noise, mixing, l1, l2, distil, random_state
        As in `PrunedMLPClassifier`. Responses are trained at unit variance, so no setting depends
        on their units.

    Attributes
    ----------
    support_ : array of shape (n_features,)
        The mask of the inputs that are used.
    """
