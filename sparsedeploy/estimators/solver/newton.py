"""A proximal Newton method for `loss(coef @ design.T + intercept) + alpha * penalty(coef)`.

Each step minimises the penalty plus a quadratic model of the loss on a working set of columns.
Under L1, continuation lowers alpha in stages, which keeps that set small and the model accurate.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg.blas import dgemm

from sparsedeploy.arrays import Array
from sparsedeploy.errors import require
from sparsedeploy.estimators.solver.gram import HessianBuilder
from sparsedeploy.estimators.solver.losses import Loss
from sparsedeploy.estimators.solver.penalties import L1, L2, Penalty, compute_column_norms
from sparsedeploy.estimators.solver.proximal import solve_proximal_step

MAX_STEPS = 500
PATH_TOLERANCE = 1e-2  # On the last step's predicted decrease; the remaining error is far smaller.
# A matrix-free step is tried if a direct step costs at least the first count of its iterations.
MIN_PROXIMAL_ITERATIONS, MAX_PROXIMAL_ITERATIONS = 30, 1000
ITERATION_OVERHEAD_FLOPS = 500_000
MAX_UNKNOWNS = 12_000  # In one direct step, whose Hessian then takes 1.2 GB.
CONTINUATION_FACTOR = 0.3  # The ratio of alpha between consecutive stages.
TERMS_PER_UNKNOWN = 20  # The initial sample size of the Hessian estimate.
STEP_LENGTHS = 0.5 ** np.arange(100)


@dataclass(frozen=True, eq=False)
class Solution:
    """`coef` is (scores, columns); `loss.basis` maps scores to logits or responses."""

    coef: Array
    intercept: Array
    objective: float
    n_steps: int = 0
    converged: bool = False

    @property
    def active_count(self) -> int:
        return int(self.coef.any(axis=0).sum())

    def compute_scores(self, design: Array) -> Array:
        return self.coef @ design.T + self.intercept[:, None]


class Solver:
    """Solves one problem for any alpha. `design` is (rows, columns), and is not modified.

    `unpenalized` marks columns that are scaled up until their penalty is negligible.
    `null_solution` is the fit on the intercept and those columns, and is the start of a path.
    """

    def __init__(
        self, design: Array, loss: Loss, penalty: Penalty, unpenalized: Array | None = None
    ) -> None:
        self.design, self.loss, self.penalty = np.ascontiguousarray(design), loss, penalty
        self._means = loss.weights @ self.design / loss.weights.sum()
        self._hessian_builder = HessianBuilder(self.design, self._means, loss)
        self._failed_iteration_limit = 0
        intercept = loss.fit_intercept()
        value, self._null_predictions = loss.compute_loss(intercept[:, None].repeat(len(design), 1))
        self.null_solution = Solution(np.zeros((len(intercept), design.shape[1])), intercept, value)
        self.unpenalized = np.zeros(design.shape[1], bool) if unpenalized is None else unpenalized
        if self.unpenalized.any():
            covariate_fit = Solver(self.design[:, unpenalized], loss, L2()).solve(1.0)
            self.null_solution.coef[:, unpenalized] = covariate_fit.coef
            self.null_solution = Solution(self.null_solution.coef, covariate_fit.intercept, value)
            scores = self.null_solution.compute_scores(self.design)
            self._null_predictions = loss.compute_loss(scores)[1]

    @cached_property
    def alpha_max(self) -> float:
        """The first alpha of a path.

        Under L1 it is the minimum alpha with no active column. Under L2 it shrinks the fit to under
        a tenth in every direction.
        """
        if isinstance(self.penalty, L1):
            gradient = self._compute_gradient(self._null_predictions)[0]
            return float(compute_column_norms(gradient)[~self.unpenalized].max(initial=0))
        design, means = self.design, self._means[~self.unpenalized]
        design = design[:, ~self.unpenalized] if self.unpenalized.any() else design
        squared_norms = np.einsum("nj,nj->n", design, design) - means @ means
        return 5 * abs(float(squared_norms @ self.loss.weights))

    def solve_path(self, alphas: Iterable[float], tol: float = 1e-10) -> Iterator[Solution]:
        solution = None
        for alpha in alphas:
            solution = self.solve(alpha, solution, tol=tol)
            yield solution

    def solve(
        self,
        alpha: float,
        start: Solution | None = None,
        *,
        tol: float = 1e-10,
        max_steps: int = MAX_STEPS,
    ) -> Solution:
        """Minimise the objective, warm-started from `start`.

        Convergence means that a step at the target alpha, with every KKT violator in the working
        set, predicted a relative decrease of the objective below `tol`.
        """
        start = start or self.null_solution
        coef, intercept = start.coef.copy(), start.intercept.copy()
        scores = start.compute_scores(self.design)
        value, predictions = self.loss.compute_loss(scores)
        # A bound on the rounding error of the loss, including that of scores with a large mean.
        null, total_weight = self.null_solution, self.loss.weights.sum()
        rounding_error = 1e-14 * null.objective
        rounding_error += 1e-28 * np.square(null.intercept).sum() * total_weight
        stage_alpha, step_length, terms_per_unknown = np.inf, 1.0, float(TERMS_PER_UNKNOWN)
        penalty, n_steps, converged = self.penalty, 0, False
        while n_steps < max_steps and not converged:
            gradient, intercept_gradient = self._compute_gradient(predictions)
            if isinstance(self.penalty, L1):
                gradient_norms = np.where(self.unpenalized, 0, compute_column_norms(gradient))
                if step_length == 1:
                    max_gradient = min(stage_alpha, gradient_norms.max())
                    stage_alpha = max(alpha, CONTINUATION_FACTOR * max_gradient)
                active = (compute_column_norms(coef) > 0) | self.unpenalized
                columns, is_complete = _select_working_set(active, gradient_norms, stage_alpha)
            else:
                stage_alpha, columns, is_complete = alpha, np.arange(coef.shape[1]), True
            old_coef, gradient = coef[:, columns], gradient[:, columns]
            update = self._try_proximal_step(
                predictions, columns, gradient, intercept_gradient, old_coef, stage_alpha
            )
            if update is None:
                hessian = self._compute_hessian(predictions, columns, terms_per_unknown)
                update = _solve_direct_step(
                    hessian, gradient, intercept_gradient, old_coef, penalty, stage_alpha
                )
            new_coef, intercept_step = update

            old_penalty = penalty.compute_value(old_coef)
            objective = value + stage_alpha * old_penalty
            predicted_decrease = stage_alpha * (old_penalty - penalty.compute_value(new_coef))
            step = new_coef - old_coef
            predicted_decrease -= np.vdot(gradient, step) + intercept_gradient @ intercept_step
            intercept_step -= step @ self._means[columns]
            direction = self._compute_scores(step, columns) + intercept_step[:, None]
            for step_length in STEP_LENGTHS:
                value, predictions = self.loss.compute_loss(scores + step_length * direction)
                trial_penalty = stage_alpha * penalty.compute_value(old_coef + step_length * step)
                armijo_bound = objective - 1e-4 * step_length * predicted_decrease
                if value + trial_penalty <= armijo_bound + rounding_error:
                    break
            scores += step_length * direction
            coef[:, columns] += step_length * step
            intercept += step_length * intercept_step

            n_steps += 1
            is_stationary = abs(predicted_decrease) <= tol * objective + rounding_error
            converged = stage_alpha == alpha and is_complete and is_stationary
            if step_length < 1 or (stage_alpha == alpha and predicted_decrease < 1e-2 * objective):
                terms_per_unknown = min(4 * terms_per_unknown, 1e12)
        objective = value + alpha * self.penalty.compute_value(coef)
        return Solution(coef, intercept, objective, n_steps, bool(converged))

    def _try_proximal_step(
        self,
        predictions: Array,
        columns: Array,
        gradient: Array,
        intercept_gradient: Array,
        coef: Array,
        alpha: float,
    ) -> tuple[Array, Array] | None:
        """Spend at most the cost of one direct step on a matrix-free step, for 3 or more classes.

        After a failure, the next attempt requires over twice the iteration limit, which bounds
        the overhead on ill-conditioned designs.
        """
        if self.loss.coupled_count == 1:
            return None
        direct_flops = coef.size**3 + len(coef) ** 4 * (len(columns) + 1) ** 2
        iteration_flops = 4 * len(self.design) * coef.size + ITERATION_OVERHEAD_FLOPS
        max_iter = min(direct_flops // iteration_flops, MAX_PROXIMAL_ITERATIONS)
        if max_iter <= max(MIN_PROXIMAL_ITERATIONS, 2 * self._failed_iteration_limit):
            return None
        design = self.design.take(columns, axis=1) - self._means[columns]
        gradient = np.column_stack([gradient, intercept_gradient])
        update = solve_proximal_step(
            design, self.loss, predictions, gradient, coef, self.penalty, alpha, max_iter
        )
        if update is None:
            self._failed_iteration_limit = max_iter
        return update

    def _compute_scores(self, coef: Array, columns: Array) -> Array:
        """Multiply by the design, gathering `columns` only if they are under a tenth of it."""
        if 10 * len(columns) < self.design.shape[1]:
            return coef @ self.design.take(columns, axis=1).T
        padded = np.zeros_like(self.null_solution.coef)
        padded[:, columns] = coef
        return padded @ self.design.T

    def _compute_gradient(self, predictions: Array) -> tuple[Array, Array]:
        """Return the gradients in the centred design's coefficients and in the intercept."""
        score_gradient = self.loss.compute_gradient(predictions)
        intercept_gradient = score_gradient.sum(axis=1)
        gradient = score_gradient @ self.design - np.outer(intercept_gradient, self._means)
        return gradient, intercept_gradient

    def _compute_hessian(
        self, predictions: Array, columns: Array, terms_per_unknown: float
    ) -> Array:
        n_coupled = self.loss.coupled_count
        require(
            n_coupled * len(columns) <= MAX_UNKNOWNS,
            f"the Newton step has {n_coupled * len(columns):,} weights, and the maximum is "
            f"{MAX_UNKNOWNS:,} weights; use fewer units, inputs or classes, or a larger L1 alpha",
        )
        n_terms = terms_per_unknown * n_coupled * (len(columns) + 20)
        return self._hessian_builder.compute_hessian(predictions, columns, n_terms)


def _select_working_set(active: Array, gradient_norms: Array, alpha: float) -> tuple[Array, bool]:
    """Return the active and largest-gradient columns, and whether they hold every KKT violator."""
    n_active = int(active.sum())
    candidates = np.flatnonzero(active | (gradient_norms > 0.9 * alpha))
    size = n_active + max(30, n_active)
    if len(candidates) <= size:
        return candidates, True
    order = np.argpartition(np.where(active, -np.inf, -gradient_norms)[candidates], size)
    is_complete = gradient_norms[candidates[order[size]]] <= alpha * (1 + 1e-9)
    return np.sort(candidates[order[:size]]), is_complete


def _solve_direct_step(
    hessian: Array,
    gradient: Array,
    intercept_gradient: Array,
    coef: Array,
    penalty: Penalty,
    alpha: float,
) -> tuple[Array, Array]:
    """Return the quadratic model's optimal coefficients and the intercept's change.

    The intercept is eliminated first, by a Schur complement.
    """
    k, n_columns = len(hessian), coef.shape[1]
    intercept_block = hessian[:, -1, :, -1]
    damping = _compute_damping(intercept_block.trace()) * np.eye(k)
    whiten = np.linalg.inv(np.linalg.cholesky(intercept_block + damping))
    intercept_step = -intercept_gradient.reshape(-1, k) @ whiten.T
    if n_columns == 0:
        return coef, (intercept_step @ whiten).ravel()
    cross_block = whiten @ hessian[:, -1, :, :-1].reshape(k, -1)
    reduced = hessian[:, :-1, :, :-1].copy().reshape(k * n_columns, -1)
    reduced.flat[:: len(reduced) + 1] += _compute_damping(reduced.diagonal())
    reduced = dgemm(-1.0, cross_block.T, cross_block, 1.0, reduced.T, overwrite_c=True).T
    gradient = gradient + (intercept_step @ cross_block).reshape(coef.shape)
    reduced = reduced.reshape(k, n_columns, k, n_columns)
    new_coef = penalty.solve_step(reduced, gradient, coef, alpha)
    intercept_step -= (new_coef - coef).reshape(len(intercept_step), -1) @ cross_block.T
    return new_coef, (intercept_step @ whiten).ravel()


def _compute_damping(diagonal: Array) -> Array:
    """Return a diagonal that keeps the Hessian positive definite; the optimum is unaffected."""
    return 1e-12 * diagonal + 1e-100
