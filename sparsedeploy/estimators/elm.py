"""Extreme learning machines: a frozen random hidden layer under a penalised readout."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.metrics import roc_auc_score, root_mean_squared_error

from sparsedeploy.arrays import Array
from sparsedeploy.errors import require
from sparsedeploy.estimators.base import NetworkClassifier, NetworkRegressor
from sparsedeploy.estimators.hidden_layers import (
    add_skip_connections,
    fit_sparse_layer,
    sample_dense_layer,
)
from sparsedeploy.estimators.pruned_mlp.refine import refine_layers
from sparsedeploy.estimators.readout import Alpha, PenalizedReadout, Penalty
from sparsedeploy.estimators.solver.descent import run_gradient_descent
from sparsedeploy.estimators.solver.losses import Loss
from sparsedeploy.estimators.solver.newton import Solution
from sparsedeploy.estimators.solver.problem import PenalizedProblem
from sparsedeploy.estimators.validation import Allowed, Count, OptionalCount
from sparsedeploy.network.layers import Activation, Dense, apply_layers, compute_softmax
from sparsedeploy.network.training import Training

PUBLISHED_ALPHA = 0.01
DESCENT_STEPS = 10_000


@dataclass(eq=False, repr=False)
class _ELM(ClassNamePrefixFeaturesOutMixin, TransformerMixin, PenalizedReadout):
    _unit_variance_alpha: ClassVar[float] = PUBLISHED_ALPHA
    # Quantizing the activations to 16 bits changes a probability by up to 1e-5 times the readout's
    # norm. `alpha="auto"` stays below this norm, so that the model can be exported.
    _max_coef_norm: ClassVar[float] = 1000.0

    n_hidden: Count = 250
    penalty: Penalty = "l1"
    alpha: Alpha = "scale"
    hidden: Annotated[str, Allowed(("dense", "sparse"))] = "dense"
    standardize: bool = True
    random_state: Any = None
    _: KW_ONLY
    activation: Annotated[Activation, Allowed(("sigmoid", "tanh", "relu"))] = "sigmoid"
    weight_range: Annotated[float | str, Allowed(("auto",), 0.0)] = 0.1
    refine: bool = False
    solver: Annotated[str, Allowed(("newton", "gd"))] = "newton"
    max_iter: OptionalCount = None

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        groups: Any = None,
        validation: tuple[Any, Any] | None = None,
        *,
        covariates: Any = None,
    ) -> Self:
        """Fit the model.

        Parameters
        ----------
        X, y, sample_weight, groups, covariates
            As in `LinearRegressor.fit`.
        validation : pair of X and y, default=None
            With `solver="gd"`, `history_` also gets the AUC or RMSE of these rows.
        """
        require(
            validation is None or self.solver == "gd",
            f"validation requires solver='gd', not {self.solver!r}",
        )
        require(self.weight_range != 0, "weight_range must be positive, not 0")
        self._fit_readout(X, y, sample_weight, groups, covariates, validation=validation)
        return self

    def transform(self, X: Any) -> Array:
        """Return the activations of all hidden units, including those with zero output weights."""
        rows = self._standardize_inputs(X)
        return self.hidden_(rows)

    @property
    def hidden_(self) -> Dense:
        return self.layers_[0]

    @property
    def _n_features_out(self) -> int:
        return self.hidden_.n_outputs

    def _build_training_record(self) -> Training:
        return super()._build_training_record() | Training(model="elm")

    def _build_hidden_layers(self, rows: Array, loss: Loss, seed: int) -> tuple[list[Dense], Array]:
        require(
            not (self._covariate_mask.any() and (self.refine or self.solver == "gd")),
            "covariates require refine=False and solver='newton', "
            f"not refine={self.refine!r} and solver={self.solver!r}",
        )
        rng = np.random.default_rng(seed)
        if self.hidden == "dense":
            layer = sample_dense_layer(rows, self.n_hidden, self.activation, self.weight_range, rng)
        else:
            alpha = 0.0 if isinstance(self.alpha, str) else self.alpha
            layer = fit_sparse_layer(rows, loss, self.n_hidden, self.activation, rng, alpha)
        layer, unpenalized = add_skip_connections(layer, self._covariate_mask)
        return [layer], unpenalized

    def _solve_readout(
        self,
        hidden: list[Dense],
        problem: PenalizedProblem,
        alpha: float,
        seed: int,
        validation: tuple[Any, Any] | None = None,
    ) -> tuple[Solution, float]:
        if self.solver == "newton":
            return super()._solve_readout(hidden, problem, alpha, seed)
        if validation is not None:
            activations = apply_layers(hidden, self._standardize_inputs(validation[0]))

        def compute_metrics(readout: Dense) -> dict[str, float]:
            if validation is None:
                return {}
            return self._score_outputs(np.asarray(validation[1]), readout(activations))

        n_steps, rng = self.max_iter or DESCENT_STEPS, np.random.default_rng([seed, 1])
        solution, self.history_ = run_gradient_descent(
            problem, alpha, n_steps, rng, compute_metrics
        )
        return solution, alpha

    def _score_outputs(self, y: Array, outputs: Array) -> dict[str, float]:
        raise NotImplementedError

    def _refine_layers(
        self, layers: list[Dense], rows: Array, loss: Loss, seed: int
    ) -> list[Dense]:
        if not self.refine:
            return layers
        return refine_layers(rows, loss, layers[0], layers[1], np.random.default_rng(seed))


@dataclass(eq=False, repr=False)
class ELMClassifier(_ELM, NetworkClassifier):
    """An extreme learning machine: a logistic readout on a random hidden layer.

    The readout minimises `mean log-loss + (alpha / m) * penalty` on m rows.

    Parameters
    ----------
    n_hidden : int, default=250
        The number of random units before regularization.
    penalty : {"l1", "l2", None}, default="l1"
        "l1" is the sum of the absolute output weights, and removes units; with more than two
        classes it is the sum of each unit's Euclidean norm. "l2" is the sum of their squares.
    alpha : float or "auto", default=0.01
        The penalty's strength. "auto" selects the sparsest model whose cross-validated score is
        within one standard error of the best.
    hidden : {"dense", "sparse"}, default="dense"
        A dense unit has a weight on every input. A sparse unit has at most four.
    standardize : bool, default=True
        Whether the inputs are scaled to unit variance.
    random_state : int, RandomState or None, default=None
        The seed of the hidden layer and of the folds.
    activation : {"sigmoid", "tanh", "relu"}, default="sigmoid"
    weight_range : float or "auto", default=0.1
        Dense weights are uniform within plus or minus this. "auto" is
        `max(0.1, 3 / n_features)`, since 0.1 leaves units with few inputs almost linear.
    refine : bool, default=False
        Whether the non-zero weights of both layers are then trained and pruned.
    solver : {"newton", "gd"}, default="newton"
        "gd" is the paper's gradient descent, which records `history_`.
    max_iter : int, default=None
        The maximum number of Newton steps (500), or the number of descent steps (10,000).
    class_weight : "balanced", dict or None, default=None
        Each class's weight. "balanced" gives every class the same total.

    Attributes
    ----------
    coef_ : array of shape (1, n_hidden) or (n_classes, n_hidden)
        The readout's weights on `transform(X)`.
    intercept_ : array of shape (1,) or (n_classes,)
    classes_ : array of shape (n_classes,)
    alpha_ : float
        The fitted strength.
    path_ : dict or None
        The cross-validated score of each strength, if `alpha="auto"`.
    converged_ : bool
        False, after a warning, if the solver did not converge.
    """

    alpha: Alpha = PUBLISHED_ALPHA
    _: KW_ONLY
    class_weight: Any = None

    def _score_outputs(self, y: Array, outputs: Array) -> dict[str, float]:
        return {"auc": roc_auc_score(y[:, None] == self.classes_, compute_softmax(outputs))}


class ELMRegressor(_ELM, NetworkRegressor):
    """An extreme learning machine for one response or several.

    The readout minimises `mean squared error / 2 + (alpha / m) * penalty` on m rows. Under L1, a
    unit is removed for all responses at once.

    Parameters
    ----------
    alpha : float, "scale" or "auto", default="scale"
        The penalty's strength. "scale" acts as 0.01 does on a response of unit variance, whatever
        the response's units. "auto" selects the sparsest model whose cross-validated error is
        within one standard error of the best.
    n_hidden, penalty, hidden, standardize, random_state
        As in `ELMClassifier`.
    activation, weight_range, refine, solver, max_iter
        As in `ELMClassifier`.

    Attributes
    ----------
    coef_ : array of shape (n_responses, n_hidden)
        The readout's weights on `transform(X)`.
    intercept_ : array of shape (n_responses,)
    alpha_, path_, converged_
        As in `ELMClassifier`.
    """

    def _score_outputs(self, y: Array, outputs: Array) -> dict[str, float]:
        return {"rmse": root_mean_squared_error(y, outputs)}
