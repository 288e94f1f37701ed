"""The solver on a reparametrised design, and the layer that its solution stands for."""

from dataclasses import replace
from typing import Literal

import numpy as np
from scipy.linalg import block_diag

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.solver.losses import Loss
from sparsedeploy.estimators.solver.newton import Solution, Solver
from sparsedeploy.estimators.solver.penalties import L1, L2
from sparsedeploy.network.layers import Dense

PenaltyName = Literal["l1", "l2"] | None

# The L2 strength that replaces no penalty if the classes are separable.
SEPARABLE_ALPHA = 1e-4
# A covariate's column is multiplied by this and its weight divided by it, so its penalty is
# negligible, yet keeps the weight finite if the covariate alone separates the classes.
UNPENALIZED_GAIN = 1e7


class PenalizedProblem(Solver):
    """A solver on `(design @ axes) * gains`, where None stands for the identity.

    The optional mask marks the columns that are not penalised. The L2 penalty is
    rotation-invariant, so principal axes reduce a wide design to at most one column per row.
    Without a penalty they select the minimum-norm optimum.
    """

    axes: Array | None = None

    def __init__(
        self, design: Array, loss: Loss, penalty: PenaltyName, unpenalized: Array | None = None
    ) -> None:
        if unpenalized is None or penalty is None:
            unpenalized = np.zeros(design.shape[1], dtype=bool)
        if penalty is None or (penalty == "l2" and (~unpenalized).sum() > len(design)):
            penalized = design[:, ~unpenalized] if unpenalized.any() else design
            principal = _compute_principal_axes(penalized)
            axes = block_diag(principal, np.eye(unpenalized.sum()))
            self.axes = axes[np.argsort(unpenalized, kind="stable").argsort()]
            unpenalized = np.arange(axes.shape[1]) >= principal.shape[1]
        self.gains = np.where(unpenalized, UNPENALIZED_GAIN, 1) if unpenalized.any() else None
        design = self.transform_design(design)
        super().__init__(design, loss, L1() if penalty == "l1" else L2(), unpenalized)

    def transform_design(self, design: Array) -> Array:
        """Apply `axes` and `gains`."""
        design = design if self.axes is None else design @ self.axes
        return design if self.gains is None else design * self.gains

    def find_optimum(self, alpha: float, max_steps: int) -> tuple[Solution, float]:
        """Return the optimum and its alpha: SEPARABLE_ALPHA if alpha=0 has no finite optimum."""
        loss = self.loss
        if alpha > 0 or loss.is_quadratic:
            return self.solve(alpha, max_steps=max_steps), alpha
        # Newton's method is unstable where the loss is flat, so alpha decreases by continuation.
        solution = self.null_solution
        for continuation_alpha in self.alpha_max * np.logspace(-2, -24, 12):
            solution = self.solve(continuation_alpha, solution, max_steps=max_steps)
            logits = loss.basis @ solution.compute_scores(self.design)
            if (logits.argmax(axis=0) == loss.strata).all():
                separated = self.solve(SEPARABLE_ALPHA, max_steps=max_steps)
                return replace(separated, converged=False), SEPARABLE_ALPHA
            penalty = continuation_alpha * self.penalty.compute_value(solution.coef)
            if not solution.converged or penalty <= 1e-9 * solution.objective:
                return solution, alpha
        return replace(solution, converged=False), alpha

    def build_readout(self, solution: Solution) -> Dense:
        """Return the layer from the original design's columns to logits or the loss's responses."""
        basis = self.loss.basis
        weights = (basis @ (solution.coef * (1 if self.gains is None else self.gains))).T
        weights = weights if self.axes is None else self.axes @ weights
        return Dense(weights, basis @ solution.intercept)


def _compute_principal_axes(design: Array) -> Array:
    """Return an orthonormal basis of the centred rows' span, up to the numerical rank."""
    centred = design - design[0]  # A constant column becomes exactly zero.
    centred -= centred.mean(axis=0)
    is_wide = design.shape[1] > len(design)
    variances, vectors = np.linalg.eigh(centred @ centred.T if is_wide else centred.T @ centred)
    significant = variances > 1e-13 * variances[-1]
    if is_wide:
        return centred.T @ (vectors[:, significant] / np.sqrt(variances[significant]))
    return vectors[:, significant]
