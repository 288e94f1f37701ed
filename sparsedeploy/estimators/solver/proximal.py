"""A matrix-free Newton step for the multinomial log-loss, by accelerated proximal gradient.

One iteration costs O(rows * columns * classes), whereas factorizing the Hessian is cubic in
columns * classes. The iteration count grows with the condition number, so it is bounded.
"""

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.solver.losses import Loss
from sparsedeploy.estimators.solver.penalties import Penalty

# The optimality residual must fall below both fractions: of its initial value (the forcing term of
# an inexact Newton method), and of the penalty's gradient (a relative perturbation of alpha).
FORCING_TERM, PENALTY_TOLERANCE = 0.1, 0.02
# FISTA needs about this many iterations times the square root of the condition number, for which
# the Lipschitz constant under Jacobi scaling is an estimate from below.
ITERATIONS_PER_ROOT_CONDITION = 20


def solve_proximal_step(
    centred_design: Array,
    loss: Loss,
    probabilities: Array,
    gradient: Array,
    coef: Array,
    penalty: Penalty,
    alpha: float,
    max_iter: int,
) -> tuple[Array, Array] | None:
    """Minimise the quadratic model plus the penalty by FISTA with restarts and Jacobi scaling.

    The last column of `gradient` is the intercept's. Return the new coefficients and the
    intercept's change, or None if `max_iter` iterations do not reach the tolerance.
    """
    design = np.column_stack([centred_design, np.ones(len(centred_design))])
    weighted = probabilities * loss.weights
    row_curvatures = (weighted * (1 - probabilities)).sum(axis=0) / len(coef)
    diagonal = row_curvatures @ np.square(design) + 1e-100
    alphas = np.append(np.full(coef.shape[1], alpha), 0)

    def multiply_hessian(direction: Array) -> Array:
        logits = loss.basis @ direction @ design.T
        logits -= np.einsum("kn,kn->n", probabilities, logits)
        logits *= weighted
        return loss.basis.T @ (logits @ design)

    def compute_squared_norm(values: Array) -> float:
        return float(np.square(values).sum(axis=0) @ (1 / diagonal))

    current = point = np.column_stack([coef, np.zeros(len(coef))])
    current_gradient = point_gradient = gradient
    lipschitz, momentum_steps, initial_residual = 1.0, 0, None
    rounding_floor = 1e-24 * loss.weights.sum()
    for _ in range(max_iter):
        metric = lipschitz * diagonal
        trial = penalty.apply_proximal(point - point_gradient / metric, alphas / metric)
        step = trial - point
        gradient_change, scaled_step = multiply_hessian(step), metric * step
        if np.vdot(step, gradient_change) > np.vdot(step, scaled_step):
            lipschitz *= 1.5
            if ITERATIONS_PER_ROOT_CONDITION * lipschitz**0.5 > max_iter:
                return None
            continue
        initial_residual = initial_residual or compute_squared_norm(scaled_step)
        tolerance = min(
            FORCING_TERM**2 * initial_residual,
            PENALTY_TOLERANCE**2 * compute_squared_norm(alphas * penalty.compute_gradient(trial)),
        )
        if compute_squared_norm(gradient_change - scaled_step) <= tolerance + rounding_floor:
            return trial[:, :-1], trial[:, -1]
        trial_gradient = point_gradient + gradient_change
        momentum_steps = 0 if np.vdot(scaled_step, trial - current) < 0 else momentum_steps + 1
        momentum = momentum_steps / (momentum_steps + 3)
        point = trial + momentum * (trial - current)
        point_gradient = trial_gradient + momentum * (trial_gradient - current_gradient)
        current, current_gradient = trial, trial_gradient
    return None
