"""Penalties on coefficients of shape (scores, columns), and their Newton steps.

`solve_step` minimises `gradient . d + d . hessian . d / 2 + alpha * penalty(x)` over x, where `d =
x - start`; for the group penalty it returns an iterate towards that minimum. The Hessian is (k,
columns, k, columns), where k is the number of scores, or 1 if independent scores share it.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_factor, cho_solve, solve_triangular

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.solver.active_set import solve_lasso_quadratic


def compute_column_norms(coef: Array) -> Array:
    return np.sqrt(np.einsum("kj,kj->j", coef, coef))


@dataclass(frozen=True)
class L2:
    """The sum of the squared coefficients."""

    def compute_value(self, coef: Array) -> float:
        return float(np.vdot(coef, coef))

    def compute_gradient(self, coef: Array) -> Array:
        return 2 * coef

    def apply_proximal(self, coef: Array, alphas: Array) -> Array:
        """Minimise `|x - coef|^2 / 2 + alpha * penalty(x)`, with one alpha per column."""
        return coef / (1 + 2 * alphas)

    def solve_step(self, hessian: Array, gradient: Array, start: Array, alpha: float) -> Array:
        size = hessian.shape[0] * hessian.shape[1]
        factor = _factorize_cholesky(hessian.reshape(size, size).copy(), 2 * alpha)
        total_gradient = (gradient + alpha * self.compute_gradient(start)).reshape(-1, size)
        return start - cho_solve((factor, True), total_gradient.T).T.reshape(start.shape)


@dataclass(frozen=True)
class L1:
    """`sum_j |coef[:, j]|`: the lasso or, for several scores, the group lasso."""

    def compute_value(self, coef: Array) -> float:
        return float(compute_column_norms(coef).sum())

    def compute_gradient(self, coef: Array) -> Array:
        """Return the subgradient of minimum norm."""
        norms = compute_column_norms(coef)
        return coef / np.where(norms > 0, norms, 1)

    def apply_proximal(self, coef: Array, alphas: Array) -> Array:
        """Soft-threshold each column's norm by its alpha."""
        return self.compute_gradient(coef) * np.maximum(compute_column_norms(coef) - alphas, 0)

    def solve_step(self, hessian: Array, gradient: Array, start: Array, alpha: float) -> Array:
        costs = np.full(start.shape[1], alpha)
        if len(start) == 1:
            return solve_lasso_quadratic(hessian[0, :, 0], gradient[0], start[0], costs)[None]
        return _solve_group_step(hessian, gradient, start, costs)


Penalty = L1 | L2


def _factorize_cholesky(matrix: Array, ridge: Array | float) -> Array:
    """Return the lower Cholesky factor of `matrix + diag(ridge)`, overwriting `matrix`."""
    matrix.flat[:: len(matrix) + 1] += ridge
    return cho_factor(matrix.T, lower=True, overwrite_a=True, check_finite=False)[0]


class _VariationalBound:
    """The minimum of the quadratic model with `|x|` replaced by its bound `(|x|^2 / r + r) / 2`.

    The bound is tight at the radius r = |x|, and `value` is smooth and convex in the radii, also at
    zero. The group lasso's minimum is therefore the minimum of `value` over r >= 0.
    """

    def __init__(
        self, hessian: Array, gradient: Array, start: Array, costs: Array, radii: Array
    ) -> None:
        k, n_columns = hessian.shape[:2]
        self.matrix, self.costs, self.radii = hessian.reshape(k * n_columns, -1), costs, radii
        self.active = active = np.flatnonzero(np.tile(radii > 0, k))
        ridges = costs / np.where(radii > 0, radii, np.inf)
        block = np.empty((len(active), len(active)))
        for row in range(0, len(active), 64):  # A block of 64 rows fits in the CPU cache.
            self.matrix[active[row : row + 64]].take(active, 1, block[row : row + 64], "clip")
        self.factor = _factorize_cholesky(block, np.tile(ridges, k)[active])

        # Solving for the change rather than for x avoids cancellation near the optimum.
        change = (-start * (radii == 0)).reshape(-1, len(self.matrix))
        residual = (gradient + ridges * start).reshape(change.shape) + change @ self.matrix
        solved = cho_solve((self.factor, True), residual[:, active].T, check_finite=False)
        change[:, active] = -solved.T
        self.x = start + change.reshape(start.shape)
        self.slopes = gradient + (change @ self.matrix).reshape(start.shape)
        self.value = np.vdot(gradient + self.slopes, change) / 2
        self.value += (ridges @ compute_column_norms(self.x) ** 2 + costs @ radii) / 2

    def compute_radius_step(self) -> tuple[Array, float]:
        """Return the Newton step in the radii, and its predicted decrease."""
        n_columns = len(self.radii)
        k = len(self.matrix) // n_columns
        directions = (self.slopes / self.costs).reshape(-1, k, n_columns)
        curvature = np.zeros((n_columns, n_columns))
        for direction in directions:
            product = np.einsum("ij,ija->ja", direction, self.matrix.reshape(k, n_columns, -1))
            curvature += np.einsum("jil,il->jl", product.reshape(n_columns, k, -1), direction)
            product = product.take(self.active, 1).T
            whitened = solve_triangular(self.factor, product, lower=True, check_finite=False)
            curvature -= whitened.T @ whitened
        gradient = -(compute_column_norms(self.slopes) ** 2) / self.costs / 2
        costs = self.costs / 2
        radii = solve_lasso_quadratic(curvature, gradient, self.radii, costs, positive=True)
        return radii - self.radii, (gradient + costs) @ (self.radii - radii)


def _solve_group_step(hessian: Array, gradient: Array, start: Array, costs: Array) -> Array:
    """Take one Newton step in the radii, from the column norms of `start`.

    One step suffices for quadratic convergence of the outer iteration.
    """
    bound = _VariationalBound(hessian, gradient, start, costs, compute_column_norms(start))
    step, predicted_decrease = bound.compute_radius_step()
    rounding_error = 1e-14 * costs @ bound.radii
    for step_length in 0.5 ** np.arange(30):
        trial = _VariationalBound(hessian, gradient, start, costs, bound.radii + step_length * step)
        if trial.value <= bound.value - 1e-4 * step_length * predicted_decrease + rounding_error:
            return trial.x
    return bound.x
