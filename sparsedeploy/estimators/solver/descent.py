"""The ELM paper's solver: batch subgradient descent on the mean cost, with a history."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.solver.newton import MAX_STEPS, Solution
from sparsedeploy.estimators.solver.problem import PenalizedProblem
from sparsedeploy.network.layers import Dense

LEARNING_RATE = 0.1
N_RECORDS = 200


def run_gradient_descent(
    problem: PenalizedProblem,
    alpha: float,
    n_steps: int,
    rng: np.random.Generator,
    compute_metrics: Callable[[Dense], dict[str, float]],
) -> tuple[Solution, dict[str, Array]]:
    """Descend from zero coefficients. Convergence means within 1e-6 of the optimal objective.

    The history holds `step`, `cost`, `zeros` and the results of `compute_metrics`, at log-spaced
    steps. Subgradient descent gives no exact zeros, so, as in the paper, `zeros` counts the units
    whose weights are all smaller than LEARNING_RATE.
    """
    optimum = problem.find_optimum(alpha, MAX_STEPS)[0]
    design, loss, penalty = problem.design, problem.loss, problem.penalty
    total_weight, learning_rate = loss.weights.sum(), LEARNING_RATE
    if loss.is_quadratic:  # Stability requires a rate below 1 / curvature.
        curvature = np.einsum("n,nj,nj->", loss.weights, design, design) + total_weight + 2 * alpha
        learning_rate = min(learning_rate, total_weight / curvature)
    coef, intercept = np.zeros_like(optimum.coef), rng.uniform(-1, 1, len(optimum.coef))
    state = Solution(coef, intercept, np.inf)  # Aliases coef and intercept, updated in place.
    records, completed_steps = [], 0
    for step in np.unique(np.geomspace(1, n_steps, N_RECORDS).round().astype(int)):
        for _ in range(step - completed_steps):
            predictions = loss.compute_loss(state.compute_scores(design))[1]
            score_gradient = loss.compute_gradient(predictions)
            gradient = score_gradient @ design + alpha * penalty.compute_gradient(coef)
            coef -= learning_rate / total_weight * gradient
            intercept -= learning_rate / total_weight * score_gradient.sum(axis=1)
        completed_steps = step
        objective = loss.compute_loss(state.compute_scores(design))[0]
        objective += alpha * penalty.compute_value(coef)
        readout = loss.unscale_layer(problem.build_readout(state))
        zero_count = np.sum(np.abs(readout.weights).max(axis=1) < LEARNING_RATE)
        record = {"step": step, "cost": objective / total_weight, "zeros": zero_count}
        records.append(record | compute_metrics(readout))
    converged = optimum.converged and bool(objective <= optimum.objective * (1 + 1e-6))
    history = {key: np.array([record[key] for record in records]) for key in records[0]}
    return replace(state, objective=objective, n_steps=n_steps, converged=converged), history
