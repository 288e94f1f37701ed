"""Model families: each fits a path of models on one design matrix, for the folds to select from.

A path maps a key, which means the same in every fold, to a model.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.hidden_layers import (
    add_skip_connections,
    compute_relevance,
    fit_sparse_layer,
    sample_dense_layer,
)
from sparsedeploy.estimators.pls.paths import fit_plsda_path, fit_sparse_pls_path
from sparsedeploy.estimators.preprocessors.base import FittedPreprocessor
from sparsedeploy.estimators.pruned_mlp.path import MLPHyperparameters, fit_pruning_path
from sparsedeploy.estimators.solver.losses import Loss
from sparsedeploy.estimators.solver.paths import expand_inputs, fit_l1_path, fit_l2_path
from sparsedeploy.estimators.stepwise import fit_forward_selection_path
from sparsedeploy.estimators.validation import draw_seed
from sparsedeploy.network.layers import Dense
from sparsedeploy.network.training import Training
from sparsedeploy.training.fitted_model import FittedModel, average_models
from sparsedeploy.training.tasks import Task

type ModelPath = dict[Any, FittedModel]

# L1 strengths are fractions of the smallest alpha that selects no input. L2 strengths are per row.
LASSO_ALPHAS, RIDGE_ALPHAS = np.geomspace(1.01, 1e-4, 25), np.geomspace(100, 1e-6, 9)
RELAXED_LASSO_ALPHAS, REFIT_ALPHAS = np.geomspace(0.99, 0.01, 40), np.array([1e-3])
ELM_L1_ALPHAS, ELM_L2_ALPHAS = np.geomspace(0.3, 1e-6, 12), np.geomspace(0.1, 1e-7, 7)
SPLIT_LASSO_COUNT, SPLIT_LASSO_ALPHAS = 4, np.array([0.3, 0.1, 0.03, 0.01])
# Recursive feature elimination starts from this multiple of the largest input count, and retains
# this fraction of the inputs in each step.
RFE_START_RATIO, RFE_RETAINED_FRACTION, RFE_ALPHAS = 10, 0.85, np.array([0.3, 0.03, 0.003, 1e-5])
ETAS, MAX_COMPONENTS, ROWS_PER_COMPONENT, MAX_PLS_ITERATIONS = (0.0, 0.5, 0.8, 0.9), 20, 3, 5
EXTRA_COMPONENTS = (0, 1, 2, 4, 6)  # Of PLS-DA, beyond the class count minus 1.
STEPWISE_INPUT_COUNTS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 15, 18, 22, 26, 30, 40)
DENSE_UNIT_COUNT, SPARSE_UNIT_COUNT = 250, 100
# The covariance's shrinkage, and factors of the log likelihoods, which are otherwise overconfident.
LDA_SHRINKAGES, LDA_LIKELIHOOD_SCALES = (0.02, 0.1), (0.25, 0.4, 0.65)


@dataclass(frozen=True, eq=False)
class PathProblem:
    """`design` and `loss` are those of a sample of the rows, with standardized targets."""

    task: Task
    preprocessing: FittedPreprocessor
    seed: int
    max_inputs: int | None
    design: Array
    loss: Loss
    unpenalized: Array

    def get_column_limit(self, max_inputs: int | None = None) -> int | None:
        """Return the limit on inputs, minus those that preprocessing needs for every column."""
        shared_count = sum(step.shared_input_count for step in self.preprocessing.steps)
        max_inputs = max_inputs or self.max_inputs
        return max_inputs and max(max_inputs - shared_count, 1)

    def select_columns(self, mask: Array) -> PathProblem:
        return replace(self, design=self.design[:, mask], unpenalized=self.unpenalized[mask])

    def fit_l1(self, alphas: Array) -> Iterator[Dense]:
        limit = self.get_column_limit()
        return fit_l1_path(self.design, self.loss, alphas, limit, self.unpenalized)

    def fit_l2(self, alphas: Array) -> Iterator[Dense]:
        return fit_l2_path(self.design, self.loss, alphas, self.unpenalized)

    def fit_l2_subset(self, alphas: Array, mask: Array) -> Iterator[Dense]:
        return (expand_inputs(layer, mask) for layer in self.select_columns(mask).fit_l2(alphas))

    def build_model(self, name: str, layer: Dense, **settings: Any) -> FittedModel:
        training = Training(settings=settings) if settings else Training()
        return FittedModel(name, (self.loss.unscale_layer(layer),), None, training)


def fit_path(
    fit: Callable[..., ModelPath],
    arguments: Sequence[Any],
    max_inputs: int | None,
    task: Task,
    preprocessing: FittedPreprocessor,
    seed: int,
) -> ModelPath:
    """Build the problem of one training set, and return `fit(problem, *arguments)`."""
    rows, loss = task.build_loss(seed)
    design, mask = preprocessing.design[rows], preprocessing.unpenalized
    mask = np.zeros(design.shape[1], dtype=bool) if mask is None else mask
    return fit(PathProblem(task, preprocessing, seed, max_inputs, design, loss, mask), *arguments)


def fit_lasso(problem: PathProblem) -> ModelPath:
    path = problem.fit_l1(LASSO_ALPHAS)
    return _pad_path((problem.build_model("lasso", layer) for layer in path), len(LASSO_ALPHAS))


def fit_relaxed_lasso(problem: PathProblem) -> ModelPath:
    """Refit each active set of a fine lasso path with a negligible penalty."""
    models, active = [], np.empty(0, dtype=bool)
    for layer in problem.fit_l1(RELAXED_LASSO_ALPHAS):
        if not np.array_equal(active, layer.get_used_inputs()):
            active = layer.get_used_inputs()
            refitted = (
                next(problem.fit_l2_subset(REFIT_ALPHAS, active), layer) if active.any() else layer
            )
            model = problem.build_model("lasso", refitted, relaxed=True)
        models.append(model)
    return _pad_path(models, len(RELAXED_LASSO_ALPHAS))


def fit_split_lasso(problem: PathProblem) -> ModelPath:
    """Average lassos on disjoint random subsets of the columns.

    This reduces the variance of a single lasso's selection among many correlated columns.
    """
    rng, paths = np.random.default_rng(problem.seed), []
    subsets = rng.permutation(problem.design.shape[1]) % SPLIT_LASSO_COUNT
    for subset in range(SPLIT_LASSO_COUNT):
        mask = (subsets == subset) | problem.unpenalized
        path = problem.select_columns(mask).fit_l1(SPLIT_LASSO_ALPHAS)
        models = (problem.build_model("split lasso", expand_inputs(layer, mask)) for layer in path)
        paths.append(_pad_path(models, len(SPLIT_LASSO_ALPHAS)))
    return {key: average_models([path[key] for path in paths]) for key in min(paths, key=len)}


def fit_rfe_ridge(problem: PathProblem, input_counts: Sequence[int]) -> ModelPath:
    """Fit ridge after recursive feature elimination to each of the decreasing `input_counts`.

    A lasso that is limited to so few inputs shrinks their weights too far to separate many classes.
    """

    def select_top(importances: Array, count: int) -> Array:
        importances = np.where(problem.unpenalized, np.inf, importances)
        return np.argsort(-importances, kind="stable").argsort() < count

    models: ModelPath = {}
    relevances = compute_relevance(problem.design, problem.loss.targets.T, problem.loss.weights)
    mask = select_top(relevances, RFE_START_RATIO * input_counts[0])
    for count in input_counts:
        limit = max(problem.get_column_limit(count) or 1, problem.unpenalized.sum())
        while mask.sum() > limit and (layer := next(problem.fit_l2_subset(RFE_ALPHAS, mask), None)):
            norms = np.where(mask, np.linalg.norm(layer.weights, axis=1), -1)
            mask = select_top(norms, max(limit, int(RFE_RETAINED_FRACTION * mask.sum())))
        for index, layer in enumerate(problem.fit_l2_subset(RFE_ALPHAS, mask)):
            models[count, index] = problem.build_model("ridge", layer)
    return models


def fit_ridge(problem: PathProblem) -> ModelPath:
    path = problem.fit_l2(RIDGE_ALPHAS)
    return _pad_path((problem.build_model("ridge", layer) for layer in path), len(RIDGE_ALPHAS))


def fit_elm(problem: PathProblem, hidden: str) -> ModelPath:
    """Fit an L1 path over dense sigmoid units, as published, or over sparse ReLU units.

    Under `max_inputs`, the units read only the inputs that the lasso selects.
    """
    design, loss, rng = problem.design, problem.loss, np.random.default_rng(problem.seed)
    if problem.max_inputs and problem.max_inputs < design.shape[1]:
        *_, lasso = problem.fit_l1(LASSO_ALPHAS)
        design = design * lasso.get_used_inputs()
    if hidden == "dense":
        hidden_layer = sample_dense_layer(design, DENSE_UNIT_COUNT, "sigmoid", "auto", rng)
    else:
        hidden_layer = fit_sparse_layer(design, loss, SPARSE_UNIT_COUNT, "relu", rng)
    hidden_layer, skip_mask = add_skip_connections(hidden_layer, problem.preprocessing.unpenalized)
    activations = hidden_layer(design)

    def build_models(readouts: Iterable[Dense], penalty: str) -> Iterator[FittedModel]:
        for readout in readouts:
            model = problem.build_model("elm", readout, hidden=hidden, penalty=penalty)
            yield replace(model, layers=(hidden_layer, *model.layers))

    alphas = ELM_L1_ALPHAS
    if hidden == "sparse" and not loss.is_quadratic:
        alphas = alphas[alphas >= LASSO_ALPHAS[-1]]  # Only collinear dense units need less.
    l1_path = fit_l1_path(activations, loss, alphas, None, skip_mask)
    models = _pad_path(build_models(l1_path, "l1"), len(alphas))
    if hidden == "dense" and loss.is_quadratic:  # This approximates kernel ridge.
        l2_path = fit_l2_path(activations, loss, ELM_L2_ALPHAS, skip_mask)
        models |= dict(enumerate(build_models(l2_path, "l2"), len(alphas)))
    return models


def fit_mlp(
    problem: PathProblem, preset: MLPHyperparameters, pruning: dict[str, Any], linear_name: str
) -> ModelPath:
    """Train and prune once. A model without hidden units is named `linear_name`."""
    path = fit_pruning_path(
        problem.preprocessing.design,
        problem.task.training_set.loss,
        preset,
        max_inputs=problem.get_column_limit(),
        covariates=problem.unpenalized,
        seed=draw_seed(problem.seed),
        **pruning,
    )
    names = {1: linear_name, 2: "mlp"}
    return {
        index: FittedModel(names[len(pruned.layers)], pruned.layers, pruned.features)
        for index, pruned in enumerate(path)
    }


def fit_stepwise(problem: PathProblem) -> ModelPath:
    """Fit least squares with forward selection, whose lack of shrinkage suits spectra."""
    limit = problem.get_column_limit() or STEPWISE_INPUT_COUNTS[-1]
    input_counts = np.unique(np.minimum(STEPWISE_INPUT_COUNTS, limit))
    path = fit_forward_selection_path(
        problem.design, problem.loss.targets.T, input_counts, problem.unpenalized
    )
    return dict(enumerate(problem.build_model("stepwise linear", layer) for layer in path))


def fit_sparse_pls(problem: PathProblem) -> ModelPath:
    row_count, column_count = problem.design.shape
    max_components = max(1, min(row_count // ROWS_PER_COMPONENT, MAX_COMPONENTS, column_count))
    path = fit_sparse_pls_path(
        problem.design, problem.loss.targets.T, ETAS, max_components, MAX_PLS_ITERATIONS
    )
    return {
        (eta, count): problem.build_model("spls", layer, eta=eta, n_components=count)
        for (eta, count), layer in path.items()
    }


def fit_plsda(problem: PathProblem) -> ModelPath:
    """Fit PLS-DA, which shrinks like a strong ridge but keeps its probabilities calibrated."""
    indicators, weights = problem.loss.targets.T, problem.loss.weights
    path = fit_plsda_path(problem.design, indicators, weights, EXTRA_COMPONENTS)
    return {key: FittedModel("pls", (layer,)) for key, layer in path.items()}


def fit_lda(problem: PathProblem) -> ModelPath:
    """With many nearly Gaussian features, such as log energies, it has less variance than ridge."""
    loss, models = problem.loss, {}
    priors = loss.targets @ loss.weights / loss.weights.sum()
    log_odds = np.log(priors / priors[0])
    # The covariance needs more rows than there are classes.
    for shrinkage in LDA_SHRINKAGES if len(problem.design) > len(priors) else ():
        lda = LinearDiscriminantAnalysis("lsqr", shrinkage, priors).fit(problem.design, loss.strata)
        # Two classes have one row, which is already relative to the first class.
        parameters = np.c_[lda.coef_, lda.intercept_]
        parameters = np.r_[0 * parameters, parameters] if len(priors) == 2 else parameters
        weights, (bias,) = np.split((parameters - parameters[0]).T, [-1])
        for scale in LDA_LIKELIHOOD_SCALES:
            layer = Dense(scale * weights, scale * (bias - log_odds) + log_odds)
            models[shrinkage, scale] = FittedModel("lda", (layer,))
    return models


def _pad_path(path: Iterable[FittedModel], length: int) -> ModelPath:
    """Repeat the last model of a path that ended early, so that every fold has the same keys."""
    models = list(path)
    return dict(enumerate(models + models[-1:] * (length - len(models))))
