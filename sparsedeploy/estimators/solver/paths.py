"""Warm-started regularization paths: one linear output layer for each penalty strength."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from sklearn.linear_model import LogisticRegression

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.solver.losses import Loss
from sparsedeploy.estimators.solver.newton import PATH_TOLERANCE
from sparsedeploy.estimators.solver.problem import PenalizedProblem
from sparsedeploy.network.layers import Dense

MAX_NEWTON_WEIGHTS = 1200  # The cost of a direct Newton step is cubic in the weight count.
BISECTION_COUNT = 8
# For L-BFGS a covariate is scaled up only until its alpha per row is this, to bound the iterations.
MAX_COVARIATE_ALPHA = 1e-3
# Below this fraction of the null model's log-loss, the training classes count as separated.
SEPARATION_LOSS_FRACTION = 0.01


def fit_l1_path(
    design: Array,
    loss: Loss,
    alpha_fractions: Array,
    max_inputs: int | None = None,
    unpenalized: Array | None = None,
) -> Iterator[Dense]:
    """Yield the lasso at each decreasing fraction of `alpha_max`.

    The path ends at non-convergence, at separation, or at `max_inputs` active columns. Tied
    columns enter together, so the interval of alpha that crosses `max_inputs` is bisected.
    """
    problem = PenalizedProblem(design, loss, "l1", unpenalized)
    max_active = MAX_NEWTON_WEIGHTS // len(loss.targets)
    feasible, feasible_alpha = problem.null_solution, problem.alpha_max or 1
    separated_objective = SEPARATION_LOSS_FRACTION * problem.null_solution.objective
    alphas = alpha_fractions * feasible_alpha
    for alpha, solution in zip(alphas, problem.solve_path(alphas, PATH_TOLERANCE), strict=True):
        if max_inputs and solution.active_count > max_inputs:
            for _ in range(BISECTION_COUNT):
                midpoint = (feasible_alpha + alpha) / 2
                trial = problem.solve(midpoint, feasible, tol=PATH_TOLERANCE**3)
                if trial.active_count > max_inputs:
                    alpha = midpoint
                else:
                    feasible, feasible_alpha = trial, midpoint
            yield problem.build_readout(feasible)
            return
        if solution.active_count > max_active or not solution.converged:
            return
        yield problem.build_readout(solution)
        if not loss.is_quadratic and solution.objective < separated_objective:
            return
        feasible, feasible_alpha = solution, alpha


def fit_l2_path(
    design: Array, loss: Loss, alphas_per_row: Array, unpenalized: Array | None = None
) -> Iterator[Dense]:
    """Yield the ridge fit at each alpha, by Newton's method or, where that is slow, by L-BFGS."""
    n_classes, alphas = len(loss.targets), alphas_per_row * len(design)
    if not loss.is_quadratic and min(design.shape) * loss.coupled_count > MAX_NEWTON_WEIGHTS:
        model = LogisticRegression(warm_start=True, tol=PATH_TOLERANCE / 10, max_iter=1000)
        for alpha in alphas:
            gain = max(1, np.sqrt(alpha / len(design) / MAX_COVARIATE_ALPHA))
            gains = np.where(False if unpenalized is None else unpenalized, gain, 1)
            model.set_params(alpha=2 * alpha).fit(design * gains, loss.strata, loss.weights)
            padding = (n_classes - len(model.coef_), 0)  # A binary model omits the first logit.
            weights = np.pad((model.coef_ * gains).T, ((0, 0), padding))
            yield Dense(weights, np.pad(model.intercept_, padding))
        return
    problem = PenalizedProblem(design, loss, "l2", unpenalized)
    for solution in problem.solve_path(alphas, PATH_TOLERANCE):
        if not solution.converged:
            return
        yield problem.build_readout(solution)


def expand_inputs(layer: Dense, mask: Array) -> Dense:
    """Convert a layer on the columns in `mask` to one on all columns, with zeros elsewhere."""
    weights = np.zeros((len(mask), layer.n_outputs))
    weights[mask] = layer.weights
    return replace(layer, weights=weights)
