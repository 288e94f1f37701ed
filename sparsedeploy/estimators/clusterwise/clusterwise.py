"""Clusterwise regression: latent clusters of rows, each with a separate linear model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from sparsedeploy.arrays import Array
from sparsedeploy.errors import InputError, require
from sparsedeploy.estimators.blocks import ColumnRoles, compute_block_importance
from sparsedeploy.estimators.clusterwise.gates import (
    EXPORT_ERRORS,
    NeighboursGate,
    predict_with_rule,
)
from sparsedeploy.estimators.clusterwise.procedure import (
    ClusterTrial,
    ClusterwiseProcedure,
    compute_grouped_standard_error,
    select_cluster_count,
)
from sparsedeploy.estimators.folds import N_FOLDS, assign_fold_indices
from sparsedeploy.estimators.pls.local import LocalModel
from sparsedeploy.estimators.pls.local_linear import (
    LEAST_SQUARES,
    Lasso,
    LassoBIC,
    Ridge,
    ScikitLearnModel,
)
from sparsedeploy.estimators.pls.local_pls import ChunKeles, LeCao
from sparsedeploy.estimators.pls.regressor import ScaledResponseRegressor
from sparsedeploy.estimators.pls.spls import SparsePLS, SparsePLSCV
from sparsedeploy.estimators.validation import (
    Allowed,
    Count,
    CountOrAuto,
    draw_seed,
    validate_groups,
    validate_parameters,
)
from sparsedeploy.network.layers import Switch, compute_softmax
from sparsedeploy.network.model import Network
from sparsedeploy.network.training import ClusterCount, Clusters, Training
from sparsedeploy.parallel import limit_threads

LOCAL_MODELS: dict[str, LocalModel] = {
    "spls": ChunKeles(etas=(0.2, 0.6, 0.8, 0.9), max_iter=5, sparsest=True),
    "spls-le-cao": LeCao.from_grid(keep_x=(3, 10, 25, 50, 200), max_components=8),
    "pls": ChunKeles(etas=(0,)),
    "lasso": Lasso(),
    "lasso-bic": LassoBIC(),
    "ridge": Ridge(),
    "ols": LEAST_SQUARES,
}
ALGORITHMS = ("stochastic", "batch", "em")
MAX_CLUSTERS = 4  # The largest K that n_clusters="auto" evaluates.
MIN_ROWS = 3  # Per cluster.
MIN_ROWS_AUTO = 10
MAX_ROWS_REFITTED = 2000


@dataclass(eq=False, repr=False)
class ClusterwiseRegressor(ScaledResponseRegressor):
    """K local regressions, and a gate that predicts a new row's cluster from X.

    Any of K, gate and rule that is "auto" is selected among the exportable values by
    cross-validating the whole procedure. Multiple responses are scaled to unit variance.

    Parameters
    ----------
    local_model : str or linear regressor, default="spls"
        "spls", "spls-le-cao", "pls", "lasso", "lasso-bic", "ridge" or "ols", tuned in each cluster.
    n_clusters : int or "auto", default=2
        K. "auto" tries 1 to 4, and a larger K must be significantly better than a smaller one.
    algorithm : {"stochastic", "batch", "em"}, default="stochastic"
    gate : {"auto", "plsda", "density", "neighbours"}, default="auto"
        "neighbours" holds the training rows, and cannot be exported.
    rule : {"auto", "hard", "soft", "random"}, default="auto"
        The most probable cluster's prediction, the mean under the gate's probabilities, or the
        prediction of a cluster sampled from them. "random" cannot be exported.
    in_sample : bool, default=False
        Whether rows are assigned by in-sample residuals, as published, or by out-of-fold residuals.
    n_starts : int, default=6
        The number of starting partitions.
    random_state : int, RandomState or None, default=None
    n_jobs : int, default=None
        The number of processes. The result does not depend on it.

    Attributes
    ----------
    n_clusters_, gate_, rule_
        The selected values.
    labels_ : array of shape (n_samples,)
        Each training row's cluster. 0 is the largest.
    coef_ : array of shape (n_clusters, n_responses, n_features)
        The coefficients, in the data's own units.
    intercept_ : array of shape (n_clusters, n_responses)
    history_ : array
        The criterion after each step.
    table_ : list of dict
        The training and cross-validated errors of each K.
    block_importances_ : dict
        Each block's fraction of the prediction's variance.
    """

    local_model: Any = "spls"
    n_clusters: CountOrAuto = 2
    algorithm: Annotated[str, Allowed(ALGORITHMS)] = "stochastic"
    gate: Annotated[str, Allowed(("auto", "plsda", "density", "neighbours"))] = "auto"
    rule: Annotated[str, Allowed(("auto", "hard", "soft", "random"))] = "auto"
    in_sample: bool = False
    n_starts: Count = 6
    random_state: Any = None
    n_jobs: int | None = None

    def fit(
        self,
        X: Any,
        y: Any,
        groups: Any = None,
        covariates: Any = None,
        blocks: Mapping[str, Any] | None = None,
    ) -> Self:
        """Fit the model. The arguments are those of `SparsePLSCV.fit`, and hold in each cluster."""
        X, Y = self._prepare_regression(X, y, scale_y=True)
        groups = validate_groups(groups, len(X))
        roles = ColumnRoles.from_columns(self.features_.names, covariates, blocks)
        local_model = self._resolve_local_model(X.shape[1], Y.shape[1]).with_roles(roles)
        procedure = self._build_procedure(len(X), local_model)
        with limit_threads():
            trials = self._cross_validate_cluster_counts(procedure, X, Y, groups)
            selected = trials[-1] if trials else None
            if self.n_clusters == "auto":
                selected = select_cluster_count(trials, groups)
            n_clusters = selected.n_clusters if selected else int(self.n_clusters)
            clustering = procedure.fit(X, Y, groups, n_clusters, self.n_jobs)
            if selected:
                self.gate_, self.rule_ = selected.gate, selected.rule
                self._describe_target(Y, Y - selected.residuals)
            else:
                (self.gate_,), (self.rule_,) = procedure.get_gates_and_rules(n_clusters)
                self._describe_target(Y, clustering.predict_training_rows())
            self.gate_layer_ = clustering.fit_gate(self.gate_)

        self.n_clusters_, self._seed = n_clusters, procedure.seed
        self.labels_, self.history_ = clustering.labels, np.array(clustering.history)
        self.table_ = [self._summarize_trial(trial, groups) for trial in trials]
        self.experts_ = tuple(map(self._target_scaler.unscale_layer, clustering.experts))
        coefs, intercepts = zip(*map(self._convert_to_data_units, self.experts_), strict=True)
        self.coef_, self.intercept_ = np.array(coefs), np.array(intercepts)
        self.block_importances_ = compute_block_importance(self._compute_outputs, X, roles.blocks)
        return self

    def predict_cluster_proba(self, X: Any) -> Array:
        """Return the gate's probability of each cluster."""
        scaled = self._standardize_inputs(X)
        return compute_softmax(self.gate_layer_(scaled))

    def predict_cluster(self, X: Any) -> Array:
        """Return each row's most probable cluster."""
        return self.predict_cluster_proba(X).argmax(axis=1)

    def to_network(self) -> Network:
        """Return the model as a `Network`, unless gate="neighbours" or rule="random"."""
        check_is_fitted(self)
        if isinstance(self.gate_layer_, NeighboursGate):
            raise InputError(EXPORT_ERRORS["neighbours"])
        require(self.rule_ != "random", EXPORT_ERRORS["random"])
        switch = Switch(self.gate_layer_, self.experts_, "soft" if self.rule_ == "soft" else "hard")
        return self._build_network([switch] if self.n_clusters_ > 1 else self.experts_)

    def _compute_outputs(self, rows: Array) -> Array:
        logits = self.gate_layer_(rows)
        return predict_with_rule(rows, logits, self.experts_, self.rule_, self._seed)

    def _build_training_record(self) -> Training:
        sizes = np.bincount(self.labels_).tolist()
        return Training(
            model="cw-spls",
            settings={"n_clusters": self.n_clusters_, "gate": self.gate_, "rule": self.rule_},
            clusters=Clusters(
                labels=self.labels_.tolist(),
                sizes=sizes,
                history=self.history_.tolist(),
                table=self.table_,
            ),
        )

    def _build_procedure(self, n_rows: int, model: LocalModel) -> ClusterwiseProcedure:
        if self.n_clusters != "auto":
            min_rows = MIN_ROWS * int(self.n_clusters)
            require(
                self.n_clusters == 1 or n_rows >= min_rows,
                f"n_clusters={self.n_clusters} needs at least {min_rows} rows; X has {n_rows}",
            )
        require(
            not (self.in_sample and self.algorithm == "stochastic" and n_rows > MAX_ROWS_REFITTED),
            "algorithm='stochastic' with in_sample=True refits every cluster for every row, and "
            f"accepts at most {MAX_ROWS_REFITTED} rows; X has {n_rows}",
        )
        return ClusterwiseProcedure(
            model,
            self.algorithm,
            bool(self.in_sample),
            self.n_starts,
            ("plsda", "density") if self.gate == "auto" else (self.gate,),
            ("hard", "soft") if self.rule == "auto" else (self.rule,),
            draw_seed(self.random_state),
        )

    def _resolve_local_model(self, n_features: int, n_responses: int) -> LocalModel:
        model = self.local_model
        if isinstance(model, SparsePLS | SparsePLSCV):
            validate_parameters(model)
            return model.build_local_model(n_features, n_responses)
        if hasattr(model, "fit"):
            features = self.features_
            return ScikitLearnModel(model, features.center, features.scale, self._target_scaler)
        Allowed(tuple(LOCAL_MODELS)).validate_value("local_model", model)
        return LOCAL_MODELS[model]

    def _cross_validate_cluster_counts(
        self, procedure: ClusterwiseProcedure, X: Array, Y: Array, groups: Array | None
    ) -> list[ClusterTrial]:
        """Cross-validate K = 1 and each candidate K, unless K, gate and rule are all fixed."""
        is_auto = self.n_clusters == "auto"
        if not is_auto and (self.n_clusters == 1 or "auto" not in (self.gate, self.rule)):
            return []
        fold = assign_fold_indices(len(X), N_FOLDS, groups, procedure.seed)
        min_train_rows = len(X) - int(np.bincount(fold).max())
        max_clusters = max(1, min(MAX_CLUSTERS, min_train_rows // MIN_ROWS_AUTO))
        cluster_counts = range(1, max_clusters + 1) if is_auto else [1, int(self.n_clusters)]
        require(
            min_train_rows >= 2 * cluster_counts[-1],
            f"n_clusters={cluster_counts[-1]} is too large for a fold of {min_train_rows} rows",
        )
        return list(procedure.cross_validate(X, Y, groups, fold, cluster_counts, self.n_jobs))

    def _summarize_trial(self, trial: ClusterTrial, groups: Array | None) -> ClusterCount:
        unit, rmse = self._error_unit, float(trial.losses.mean()) ** 0.5
        standard_error = compute_grouped_standard_error(trial.losses, groups)
        return ClusterCount(
            n_clusters=trial.n_clusters,
            fit_rmse=unit * trial.fit_mse**0.5,
            cv_rmse=unit * rmse,
            cv_error=unit * standard_error / (2 * rmse) if rmse else 0.0,
            gate=trial.gate,
            rule=trial.rule,
        )
