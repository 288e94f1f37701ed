"""Cross-validation of alpha: the sparsest model within one standard error of the best."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.errors import require
from sparsedeploy.estimators.folds import (
    N_FOLDS,
    compute_standard_error,
    is_within_one_standard_error,
    make_folds,
)
from sparsedeploy.estimators.solver.losses import Loss
from sparsedeploy.estimators.solver.newton import PATH_TOLERANCE, Solution, Solver
from sparsedeploy.estimators.solver.penalties import L1, L2
from sparsedeploy.network.training import PenaltyPath

MAX_ROWS = 50_000  # All folds are in memory at once, so a taller table is subsampled.
DECADES = 10
# The slope of the held-out outcomes on the predicted probabilities is 1 for a calibrated model, and
# grows without bound as the penalty shrinks all probabilities to the class priors. Under L1 a
# smaller slope costs more active columns, so only a severe miscalibration is excluded.
MAX_CALIBRATION_SLOPES = {L1: 2.0, L2: 1.25}
# Once the score stops improving, a path ends at any of: this ratio of the validation loss to its
# minimum, this fraction of the null model's training loss, or this fraction of active columns.
OVERFIT_LOSS_RATIO, MIN_TRAINING_LOSS_FRACTION, MAX_ACTIVE_FRACTION = 1.1, 1e-3, 0.9


@dataclass(frozen=True, eq=False)
class _ValidationFold:
    """The solver on one fold's training rows, and the design and loss of its validation rows."""

    solver: Solver
    design: Array
    loss: Loss

    @cached_property
    def _null_predictions(self) -> Array:
        return self.loss.compute_loss(self.solver.null_solution.compute_scores(self.design))[1]

    def score_solution(self, solution: Solution) -> tuple[float, float, float]:
        """Return the mean validation loss, the score that selects alpha, and underconfidence."""
        loss, max_slope = self.loss, MAX_CALIBRATION_SLOPES[type(self.solver.penalty)]
        value, predictions = loss.compute_loss(solution.compute_scores(self.design))
        return (
            value / loss.weights.sum(),
            loss.compute_validation_score(predictions),
            loss.measure_underconfidence(predictions, self._null_predictions, max_slope),
        )


def select_alpha(
    solver: Solver,
    build_fold: Callable[[Array, Loss, Array], tuple[Solver, Array]],
    groups: Array | None,
    seed: int,
    max_coef_norm: float,
) -> PenaltyPath:
    """Select among the calibrated models. The scores and unit counts are means over the folds.

    `build_fold(train, train_loss, test)` returns a fold's solver and its test rows' design.
    """
    loss, folds = solver.loss, []
    rows = np.sort(np.random.default_rng(seed).permutation(len(loss.weights))[:MAX_ROWS])
    strata, groups = loss.select_rows(rows).strata, None if groups is None else groups[rows]
    for train, test in make_folds(len(rows), N_FOLDS, classes=strata, groups=groups, seed=seed):
        if split := loss.split_rows(rows[train], rows[test]):
            train_loss, test_loss, scored = split
            folds.append(_ValidationFold(*build_fold(rows[train], train_loss, scored), test_loss))
    require(
        folds, "the classes have too few rows or groups for alpha='auto'; set alpha to a number"
    )
    steps = zip(*_cross_validate_path(solver, folds, max_coef_norm), strict=True)
    alphas, fold_scores, active_counts, calibrated = map(np.array, steps)
    scores = fold_scores.mean(axis=1)
    calibrated[-1] = True  # No better calibrated model exists on the path.
    candidates = np.flatnonzero(calibrated)
    candidates = candidates[is_within_one_standard_error(fold_scores[candidates])]
    best = candidates[loss.select_sparsest(scores[candidates], active_counts[candidates])]
    return PenaltyPath(
        metric=loss.validation_metric,
        alphas=alphas.tolist(),
        scores=scores.tolist(),
        errors=compute_standard_error(fold_scores).tolist(),
        units=active_counts.tolist(),
        chosen=float(alphas[best]),
    )


def _cross_validate_path(
    solver: Solver, folds: Sequence[_ValidationFold], max_coef_norm: float
) -> Iterator[tuple[float, Array, int, bool]]:
    """Yield each alpha, its fold scores, its active column count, and whether it is calibrated.

    A fold's alpha is scaled by its fraction of the weight, which preserves the penalty per row. The
    coefficient norm stays below `max_coef_norm` times the loss's output unit.
    """
    is_l1, loss = isinstance(solver.penalty, L1), solver.loss
    fractions = {fold: fold.solver.loss.weights.sum() / loss.weights.sum() for fold in folds}
    alpha_max = max(solver.alpha_max, *(fold.solver.alpha_max / fractions[fold] for fold in folds))
    alphas = (alpha_max or 1.0) * np.logspace(0, -DECADES, DECADES * (4 if is_l1 else 2) + 1)
    if (solver.design == solver.design[0]).all():  # Every column is constant.
        alphas = np.ones(1)
    paths = [fold.solver.solve_path(alphas * fractions[fold], PATH_TOLERANCE) for fold in folds]
    history: list[float] = []
    min_loss = np.inf
    for alpha, *solutions in zip(alphas.tolist(), *paths, strict=True):
        fits = list(zip(folds, solutions, strict=True))
        losses, scores, underconfidence = np.transpose([fold.score_solution(s) for fold, s in fits])
        history.append(scores.mean())
        coef_norm = max(np.linalg.norm(solution.coef, axis=1).max() for solution in solutions)
        norm_limit = max_coef_norm * loss.compute_output_unit(history[-1], history[0])
        if history[1:] and (coef_norm > norm_limit or not all(s.converged for s in solutions)):
            return
        active_count = round(np.mean([solution.active_count for solution in solutions]))
        yield alpha, scores, active_count, underconfidence.sum() < 1e-6

        # A plateau alone does not end the path: hidden units are nearly linear, and their nonlinear
        # part improves the score only at much smaller alphas.
        min_loss = min(min_loss, losses.mean())
        max_loss = OVERFIT_LOSS_RATIO * min_loss + compute_standard_error(losses) / 2
        interpolating = all(
            s.objective <= MIN_TRAINING_LOSS_FRACTION * fold.solver.null_solution.objective
            for fold, s in fits
        )
        saturated = is_l1 and active_count > MAX_ACTIVE_FRACTION * solver.design.shape[1]
        score_decrease = min(history[:-2], default=np.inf) - min(history[-2:])
        stalled = score_decrease <= loss.min_score_decrease + compute_standard_error(scores) / 2
        if stalled and (losses.mean() > max_loss or interpolating or saturated):
            return
