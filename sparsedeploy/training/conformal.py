"""Fitting prediction intervals to out-of-fold residuals, by cross-conformal prediction."""

import math
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.errors import require
from sparsedeploy.estimators.training_set import TrainingSet
from sparsedeploy.network.heads import RegressionHead
from sparsedeploy.network.interval import PredictionInterval
from sparsedeploy.network.model import Network
from sparsedeploy.training.fold_models import FoldModels

KNOT_QUANTILES = (0.05, 0.95)  # Of the predictions. The width is constant outside them.
MIN_SLOPE_STANDARD_ERRORS = 3.0  # A smaller trend of the absolute residuals gives a constant width.
MIN_RELATIVE_SCALE = 0.2  # Of the mean absolute residual.
_EPSILON = 1e-9  # Keeps a rank that is an integer, such as 20 * (1 - 0.95), from rounding down.


@dataclass(frozen=True)
class IntervalOptions:
    """The probability that a new row's response is inside its interval."""

    coverage: float | None = None

    def __post_init__(self) -> None:
        require(
            self.coverage is None or (isinstance(self.coverage, Real) and 0 < self.coverage < 1),
            f"--coverage must be between 0 and 1, exclusive, not {self.coverage!r}",
        )

    def check_training_set(self, training_set: TrainingSet) -> None:
        """Refuse before the search what `add_interval` would refuse for independent rows."""
        if self.coverage is not None:
            message = f"--coverage {self.coverage} needs a regression, but the labels are classes"
            require(not training_set.is_classification, message)
            _check_row_count(self.coverage, len(training_set.X), 1)

    def add_interval(self, network: Network, nested: FoldModels) -> Network:
        """`nested` are the models that were selected and fitted without each fold."""
        if self.coverage is None:
            return network
        training_set, predictions = nested.training_set, nested.predictions
        head, y_true = network.head, training_set.y_true
        assert isinstance(head, RegressionHead)
        if head.log:  # A fold may have selected a model of the response itself.
            predictions = np.log(np.maximum(predictions, y_true.min(axis=0) / 10))
            y_true = np.log(y_true)
        clusters = network.predict_cluster(training_set.select_inputs(network))
        cluster_count = len(network.switch.experts) if network.switch else 1
        interval = fit_interval(
            y_true, predictions, float(self.coverage), training_set.groups, clusters, cluster_count
        )
        return replace(network, head=replace(head, interval=interval))


def fit_interval(
    y_true: Array,
    predictions: Array,
    coverage: float,
    groups: Array | None = None,
    clusters: Array | None = None,
    cluster_count: int = 1,
) -> PredictionInterval:
    """Fit the scale, and then each cluster's quantiles of the scaled residuals.

    A cluster with too few rows takes the pooled quantiles, extended to all of its own residuals.
    """
    residuals, knots = y_true - predictions, np.quantile(predictions, KNOT_QUANTILES, axis=0)
    groups = np.arange(len(y_true)) if groups is None else groups
    clusters = np.zeros(len(y_true)) if clusters is None else clusters
    design_effect = _estimate_design_effect(residuals, groups)
    _check_row_count(coverage, len(y_true), design_effect)
    slopes = _fit_slopes(predictions.clip(*knots) - knots[0], np.abs(residuals), design_effect)
    interval = PredictionInterval(coverage, np.zeros((1, *knots.shape)), knots, slopes)
    residuals /= interval.compute_scales(predictions)
    pooled, quantiles = _compute_quantiles(residuals, coverage, design_effect), []
    assert pooled is not None
    for cluster in range(cluster_count):
        rows = clusters == cluster
        effect = _estimate_design_effect(residuals[rows], groups[rows])
        ends = (
            _compute_quantiles(residuals[rows], coverage, effect) if cluster_count > 1 else pooled
        )
        extended = np.vstack([pooled, residuals[rows]])
        quantiles.append([extended.min(axis=0), extended.max(axis=0)] if ends is None else ends)
    return replace(interval, quantiles=np.array(quantiles))


def _check_row_count(coverage: float, row_count: int, design_effect: float) -> None:
    minimum = math.ceil(1 / (1 - coverage) - 1 - _EPSILON)
    effective_count = int(row_count / design_effect + _EPSILON)
    grouped = (
        f", which count as {effective_count} because the errors within a group are correlated"
    ) * (effective_count < row_count)
    require(
        effective_count >= minimum,
        f"--coverage {coverage} needs at least {minimum:,} independent rows, but there are "
        f"{row_count:,} rows{grouped}; lower the coverage, or add data",
    )


def _estimate_design_effect(residuals: Array, groups: Array) -> float:
    """Return the number of rows that tell as much about a tail as one independent row.

    It is Kish's 1 + (m - 1) * rho. The intraclass correlation rho of a tail's indicator is about
    the square of that of the residuals, which is estimated by a one-way analysis of variance.
    """
    _, indices, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(sizes) in (0, 1, len(groups)):
        return 1.0
    means = np.column_stack([np.bincount(indices, column) / sizes for column in residuals.T])
    within = np.square(residuals - means[indices]).sum(axis=0) / (len(groups) - len(sizes))
    between = sizes @ np.square(means - residuals.mean(axis=0)) / (len(sizes) - 1)
    weighted_size = sizes @ sizes / len(groups)
    variance = (between - within).clip(0) * (len(sizes) - 1) / (len(groups) - weighted_size)
    correlation = (variance / (variance + within).clip(1e-300)).max()
    return float(1 + (weighted_size - 1) * correlation**2)


def _fit_slopes(positions: Array, magnitudes: Array, design_effect: float) -> Array:
    """Regress `magnitudes` on `positions`, which start at 0, and divide by the intercept."""
    centered, mean = positions - positions.mean(axis=0), magnitudes.mean(axis=0)
    squares = np.square(centered).sum(axis=0).clip(1e-150)
    slopes = (centered * magnitudes).sum(axis=0) / squares
    errors = magnitudes - mean - slopes * centered
    standard_errors = np.sqrt(design_effect * np.square(centered * errors).sum(axis=0)) / squares
    slopes *= np.abs(slopes) > MIN_SLOPE_STANDARD_ERRORS * standard_errors
    ends = mean + slopes * np.array([centered.min(axis=0), centered.max(axis=0)])
    first, last = np.maximum(ends, MIN_RELATIVE_SCALE * mean).clip(1e-150)
    return (last / first - 1) / positions.max(axis=0).clip(1e-150)


def _compute_quantiles(residuals: Array, coverage: float, design_effect: float) -> Array | None:
    """Return the order statistics between which a new residual lies, or None for too few rows.

    A new value is below the kth of n independent ones with probability k / (n + 1). With blocks of
    `design_effect` equal values, k counts blocks, and the rank is the middle of the kth block. If
    only one block may be excluded, the ends are symmetric.
    """
    block_count = (len(residuals) / design_effect + 1) * (1 - coverage) + _EPSILON
    if block_count < 1:
        return None

    def compute_rank(blocks: float) -> int:
        return int(blocks * design_effect - (design_effect - 1) / 2)

    if not (lower_count := block_count // 2):
        radius = np.sort(np.abs(residuals), axis=0)[-compute_rank(block_count)]
        return np.array([-radius, radius])
    indices = [compute_rank(lower_count) - 1, -compute_rank(block_count - lower_count)]
    return np.sort(residuals, axis=0)[indices]
