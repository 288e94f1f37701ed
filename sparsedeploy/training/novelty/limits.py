"""Prediction bounds: the limits that a new row, from a new group, exceeds at a given rate."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, stdtr

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.discriminant import average_rows
from sparsedeploy.estimators.folds import Fold

# The references' limits are proportional to this quantile of their distances, shrunk towards the
# overall quantile with the weight of PRIOR_ROW_COUNT rows.
SCALE_QUANTILE, PRIOR_ROW_COUNT = 0.9, 30
PRIOR_DOF = 8
TIE_PENALTY = 2.5  # The margin penalty at a margin of 0, in median distances.
MIN_TAIL_COUNT = 3  # With fewer values above a quantile, it is extrapolated from a Pareto tail.
MAX_LOG_GROWTH = 20  # Bounds log(limit / empirical quantile), so that any limit is finite.
# Distances of discrete features can equal the limit. This factor keeps them below it in integers.
ROUNDING_FACTOR = 1.03
# Quadrature over the within-group distribution: probabilities that are uniform in the logit.
_EDGES = np.linspace(-8, 8, 25)
_NODES, _NODE_WEIGHTS = expit((_EDGES[1:] + _EDGES[:-1]) / 2), np.diff(expit(_EDGES))


@dataclass(frozen=True, eq=False)
class CalibrationSet:
    """A guard's features `x`, and masks of its folds. A regression counts as one class."""

    x: Array
    classes: Array
    class_count: int
    groups: Array | None
    splits: Sequence[Fold]


def calibrate_limits(
    data: CalibrationSet, distances: Array, references: Array, hinge_losses: Array, rate: float
) -> tuple[Array, float]:
    """Each reference's limit and the margin penalty, from the distances of held-out rows."""
    rows = np.any([test for _, test in data.splits], axis=0)
    distances, references = distances[rows].clip(1e-6), references[rows]
    overall, scales = np.quantile(distances, SCALE_QUANTILE), np.ones(data.class_count)
    for k, count in zip(*np.unique(references, return_counts=True), strict=True):
        ratio = np.quantile(distances[references == k], SCALE_QUANTILE) / overall
        scales[k] = ratio ** (count / (count + PRIOR_ROW_COUNT))
    distances = distances / scales[references]
    penalty = TIE_PENALTY * float(np.median(distances)) * bool(np.any(hinge_losses))
    distances = distances + penalty * hinge_losses[rows]
    groups = None if data.groups is None else data.groups[rows]
    limit = max(estimate_limit(distances, rate, data.classes[rows], groups), ROUNDING_FACTOR)
    return np.maximum(scales * limit, 1), float(penalty / limit)


def estimate_limit(distances: Array, rate: float, classes: Array, groups: Array | None) -> float:
    """The squared distance that a row of a new group exceeds at `rate`.

    It is the larger of the empirical quantile and, with `groups`, the prediction bound of
    `estimate_exceedance` on the log distances. `classes` holds each row's true class index.
    """
    limit = ROUNDING_FACTOR * estimate_upper_quantile(distances, rate)
    if groups is None or not has_group_effect(groups):
        return limit

    def compute_excess_rate(log_limit: float) -> float:
        # Each group's distances depend on the other groups' mean, so they are not independent.
        arguments = np.log(distances)[:, None], classes, groups, np.array([[log_limit]])
        return estimate_exceedance(*arguments, fitted_dof=1).item() - rate

    low, high = np.log(limit), np.log(limit) + MAX_LOG_GROWTH
    if compute_excess_rate(low) <= 0:
        return limit
    is_bracketed = compute_excess_rate(high) < 0
    return float(
        np.exp(brentq(compute_excess_rate, low, high, xtol=1e-3) if is_bracketed else high)
    )


def has_group_effect(groups: Array) -> bool:
    """One group, or one row for each group, leaves no group effect to estimate."""
    return 1 < len(np.unique(groups)) < len(groups)


def estimate_upper_quantile(values: Array, rate: float) -> float:
    """The value that a new, independent value exceeds with probability `rate`."""
    descending, rank = np.sort(values)[::-1], (len(values) + 1) * rate
    if rank >= MIN_TAIL_COUNT or len(values) < 3:
        return float(descending[max(int(rank), 1) - 1])
    # The predictive quantile of a Pareto tail, which includes the error of its Hill estimator.
    count = int(np.clip(len(values) // 5, min(MIN_TAIL_COUNT + 1, len(values) - 1), 20))
    log_excess = np.log(descending[:count] / descending[count]).sum()
    growth = log_excess * (((count + 1) / rank) ** (1 / count) - 1)
    return float(descending[count] * np.exp(min(growth, MAX_LOG_GROWTH)))


def estimate_exceedance(
    values: Array, classes: Array, groups: Array, thresholds: Array, fitted_dof: int = 0
) -> Array:
    """The probability that a row of a new group exceeds each of `thresholds` (any, columns).

    Each column of `values` follows a random-effects model: class mean + group effect + residual.
    The residuals have their empirical distribution. If G groups have the class, and their means
    have the standard deviation s, a new group's effect is `s * sqrt(1 + 1 / G)` times Student's t
    with G - 1 degrees of freedom. A class that some groups lack takes the missing degrees of
    freedom from the variance pooled over the classes. `fitted_dof` more are subtracted, down to 1,
    if `values` come from a model that was fitted to the same groups.

    A caller that selects among the columns would favour those whose variance is low by chance. So a
    low variance is shrunk, with PRIOR_DOF degrees of freedom, towards the median over the columns
    of its ratio to the residual variance.
    """
    classes, groups = (np.unique(labels, return_inverse=True)[1] for labels in (classes, groups))
    group_count = groups.max() + 1
    cells, cell_indices = np.unique(classes * group_count + groups, return_inverse=True)
    cell_classes = cells // group_count
    class_dof = np.bincount(cell_classes) - 1
    if not class_dof.any():  # Each class is in one group, so the two effects are confounded.
        return estimate_exceedance(values, np.zeros_like(classes), groups, thresholds, fitted_dof)

    cell_means = average_rows(values, cell_indices)
    effects = cell_means - average_rows(cell_means, cell_classes)[cell_classes]
    centered = values - effects[cell_indices]
    pooled_variance = np.square(effects).sum(axis=0) / class_dof.sum()
    dof, probabilities = min(group_count - 1, class_dof.sum()), np.zeros(thresholds.shape)
    for k, observed_dof in enumerate(class_dof):
        sum_of_squares = np.square(effects[cell_classes == k]).sum(axis=0)
        variance = (sum_of_squares + (dof - observed_dof) * pooled_variance) / dof
        residual_variance = centered[classes == k].var(axis=0).clip(1e-12)
        prior = residual_variance * np.median(variance / residual_variance)
        variance += (prior - variance).clip(0) * PRIOR_DOF / (PRIOR_DOF + dof)
        scale = np.sqrt(variance * (1 + 1 / (observed_dof + 1))).clip(1e-12)
        nodes = np.quantile(centered[classes == k], _NODES, axis=0)
        tails = stdtr(max(dof - fitted_dof, 1), (nodes[:, None] - thresholds) / scale)
        probabilities += np.mean(classes == k) * np.tensordot(_NODE_WEIGHTS, tails, 1)
    return probabilities
