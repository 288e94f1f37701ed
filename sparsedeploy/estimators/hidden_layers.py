"""ELM hidden layers: dense random weights, or sparse units selected from random candidates."""

from collections.abc import Callable

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.solver.losses import Loss
from sparsedeploy.estimators.solver.problem import PenalizedProblem
from sparsedeploy.network.layers import Activation, Dense, apply_activation

MAX_WEIGHT_LEVEL = 127  # Dense weights are multiples of range / 127, so each is exact in int8.
WEIGHT_RANGE, BIAS_RANGE = 0.1, 0.75  # The published values.
MIN_TOTAL_WEIGHT_RANGE = 3  # Below this weight_range * n_inputs, a unit is almost linear.
MAX_FAN_IN = 4
RESAMPLING_ROUNDS = 6
CANDIDATES_PER_UNIT = 8
MAX_ROWS = 2000  # Candidates are scored on a sample of this size.
ROWS_PER_INPUT = 3
MAX_SCREENED_INPUTS = 2000  # The maximum number of columns in the screening lasso.
BIAS_NOISE = 0.5  # Standard deviation of the noise that keeps a bias from revealing a training row.
RESAMPLING_ALPHA_FRACTION = 0.01  # Of alpha_max; large enough to deactivate many units per round.

FitReadout = Callable[[Array], tuple[Array, Array]]


def sample_dense_layer(
    rows: Array,
    n_hidden: int,
    activation: Activation,
    weight_range: float | str,
    rng: np.random.Generator,
) -> Dense:
    """Sample weights uniformly within ±`weight_range`, which is a number or "auto"."""
    shape = rows.shape[1], n_hidden
    levels = rng.integers(-MAX_WEIGHT_LEVEL, MAX_WEIGHT_LEVEL + 1, shape, np.int16)
    levels[np.ptp(rows, axis=0) == 0] = 0  # Compaction then removes constant inputs.
    bias = rng.uniform(-BIAS_RANGE, BIAS_RANGE, n_hidden)
    if weight_range == "auto":
        weight_range = max(WEIGHT_RANGE, MIN_TOTAL_WEIGHT_RANGE / len(levels))
    return Dense(levels * (float(weight_range) / MAX_WEIGHT_LEVEL), bias, activation)


def add_skip_connections(hidden: Dense, input_mask: Array | None) -> tuple[Dense, Array]:
    """Append an identity unit for each input in `input_mask`; also return those units' mask."""
    skip_inputs = np.flatnonzero(False if input_mask is None else input_mask)
    weights = np.hstack([hidden.weights, np.arange(hidden.n_inputs)[:, None] == skip_inputs])
    bias = np.append(hidden.bias, np.zeros(len(skip_inputs)))
    layer = Dense(weights, bias, hidden.activation, len(skip_inputs))
    return layer, np.arange(layer.n_outputs) >= hidden.n_outputs


def fit_sparse_layer(
    rows: Array,
    loss: Loss,
    n_hidden: int,
    activation: Activation,
    rng: np.random.Generator,
    alpha: float = 0.0,
) -> Dense:
    """Select units with at most MAX_FAN_IN weights of ±1, for standardised `rows`.

    Each round fits a lasso with a strength of at least `alpha`, and replaces its inactive units
    with the random candidates that correlate most with the residuals.
    """

    def fit_readout(design: Array) -> tuple[Array, Array]:
        problem = PenalizedProblem(design, loss, "l1")
        resampling_alpha = max(RESAMPLING_ALPHA_FRACTION * problem.alpha_max, alpha)
        solution = problem.solve(resampling_alpha or 1.0, tol=1e-3)
        predictions = loss.compute_loss(solution.compute_scores(design))[1]
        return problem.build_readout(solution).weights, (loss.targets - predictions).T

    residuals = loss.targets.T - np.average(loss.targets, axis=1, weights=loss.weights)
    weights, bias = np.zeros((rows.shape[1], n_hidden)), np.zeros(n_hidden)
    inactive = np.ones(n_hidden, dtype=bool)
    candidate_inputs = _screen_inputs(rows, residuals, fit_readout)
    for remaining in reversed(range(RESAMPLING_ROUNDS)):
        if not (len(candidate_inputs) and inactive.any()):
            break
        sample = rng.permutation(len(rows))[:MAX_ROWS]
        sample_rows = rows[np.ix_(sample, candidate_inputs)]
        count = inactive.sum()
        candidates = _sample_sparse_units(sample_rows, CANDIDATES_PER_UNIT * count, activation, rng)
        relevance = compute_relevance(candidates(sample_rows), residuals[sample])
        best = np.argsort(-relevance, kind="stable")[:count]
        weights[:, inactive] = 0
        weights[np.ix_(candidate_inputs, inactive)] = candidates.weights[:, best]
        bias[inactive] = candidates.bias[best]
        if remaining:
            readout, residuals = fit_readout(apply_activation(rows @ weights + bias, activation))
            inactive = np.count_nonzero(readout, axis=1) == 0
    return Dense(weights, bias, activation)


def compute_relevance(columns: Array, targets: Array, weights: Array | None = None) -> Array:
    """Return each column's squared covariance with the targets, divided by its variance."""
    centred = targets - np.average(targets, axis=0, weights=weights)
    weighted = centred if weights is None else centred * weights[:, None]
    return np.square(weighted.T @ columns).sum(axis=0) / (columns.var(axis=0) + 1e-12)


def _screen_inputs(rows: Array, residuals: Array, fit_readout: FitReadout) -> Array:
    """Return the non-constant inputs, or a lasso's selection if there are too few rows per input.

    Screening runs once, because repeating it on each round's residuals overfits.
    """
    varying = np.flatnonzero(np.ptp(rows, axis=0) > 0)
    max_inputs = max(min(len(rows), MAX_ROWS) // ROWS_PER_INPUT, MAX_FAN_IN)
    if len(varying) <= max_inputs:
        return varying
    relevance = compute_relevance(rows, residuals)[varying]
    screened = varying[np.argsort(-relevance, kind="stable")[:MAX_SCREENED_INPUTS]]
    coef_norms = np.linalg.norm(fit_readout(rows[:, screened])[0], axis=1)
    count = min(max_inputs, np.count_nonzero(coef_norms))
    return screened[np.argsort(-coef_norms, kind="stable")[:count]]


def _sample_sparse_units(
    rows: Array, count: int, activation: Activation, rng: np.random.Generator
) -> Dense:
    """Sample units whose pre-activation is near 0 at a random row, so they are nonlinear there."""
    weights, units = np.zeros((rows.shape[1], count)), np.arange(count)
    for _ in range(MAX_FAN_IN):  # Sampling with replacement can give a smaller fan-in.
        weights[rng.integers(rows.shape[1], size=count), units] = rng.choice([-1, 1], count)
    anchor_rows = rows[rng.integers(len(rows), size=count)]
    bias = rng.normal(0, BIAS_NOISE, count) - np.einsum("up,pu->u", anchor_rows, weights)
    return Dense(weights, bias, activation)
