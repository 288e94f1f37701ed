"""A linear discriminant for adaptation, whose covariance is mostly that within one session."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.sparse import csr_array
from scipy.special import log_softmax
from sklearn.covariance import ledoit_wolf_shrinkage

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.training_set import TrainingSet
from sparsedeploy.network.adapter import MAX_PRIOR_COUNT, Adapter, Discriminant

# The fraction of each session's deviation from the class mean that stays in the features. With 0
# they would suit only the adapted model, and with 1 only the model before adaptation.
RETAINED_SESSION_EFFECT = 1 / 3
MIN_SHRINKAGE, VARIANCE_FLOOR = 0.03, 1e-3  # Of the covariance of standardized features.
# Logits are scaled to fit new sessions, but not below this factor: adapted ones are more certain.
MIN_LOGIT_SCALE = 0.25
PENALTY_FRACTION = 0.3  # Of the mean squared Mahalanobis length of a session's shift.


def build_session_filter(training_set: TrainingSet) -> Callable[[Array], Array]:
    """Return a function that shrinks the session effects in values of shape (features, rows).

    A session effect is the mean of a class in one session, minus the mean of that class. Of a mean
    of n rows only (n - 1) / n is removed, so that a single row keeps its noise.
    """
    if training_set.sessions is None:
        return lambda values: values
    classes = training_set.y_true
    cells = np.unique(training_set.sessions * len(classes) + classes, return_inverse=True)[1]
    first_rows, counts = np.unique(cells, return_index=True, return_counts=True)[1:]
    fractions = (1 - RETAINED_SESSION_EFFECT) * (1 - 1 / counts[:, None])

    def shrink_effects(values: Array) -> Array:
        rows = np.ascontiguousarray(values.T)
        effects = average_rows(rows, cells) - average_rows(rows, classes)[classes[first_rows]]
        return values - (fractions * effects).T[:, cells]

    return shrink_effects


def average_rows(rows: Array, keys: Array) -> Array:
    """The mean of the rows with each key, or 0 for a key without rows."""
    counts = np.bincount(keys)
    entries = 1 / counts[keys], (keys, np.arange(len(keys)))
    return np.asarray(csr_array(entries, (len(counts), len(keys))) @ rows)


def fit_adapter(design: Array, features: Array, training_set: TrainingSet) -> Adapter:
    """Fit an adapter with a gain of 1 on the columns `features` of a centered design."""
    classes = training_set.y_true
    means, x = average_rows(design, classes), design[:, features]
    deviations = x - means[:, features][classes]
    residuals = build_session_filter(training_set)(deviations.T).T
    covariance = residuals.T @ residuals / len(x) + VARIANCE_FLOOR * np.eye(len(features))
    variances = covariance.diagonal()
    shrinkage = max(ledoit_wolf_shrinkage(residuals / np.sqrt(variances)), MIN_SHRINKAGE)
    precision = np.linalg.inv((1 - shrinkage) * covariance + shrinkage * np.diag(variances))
    intercepts = np.log(np.bincount(classes, training_set.weights) / training_set.weights.sum())

    # In whitened units a row's noise has variance 1, so the posterior mean of a session effect with
    # variance v is n / (n + 1 / v) times the mean deviation of n examples.
    effects = (deviations - residuals) / (1 - RETAINED_SESSION_EFFECT)
    squared_length = ((effects @ precision) * effects).sum(axis=1).mean()
    prior_count = int(len(features) / max(squared_length, len(features) / MAX_PRIOR_COUNT))
    adapter = Adapter(means, 1.0, prior_count, 0, Discriminant(features, precision, intercepts))

    weights, bias = adapter.compute_readout(0.0, np.zeros(len(means)))
    likelihoods = x @ weights.T + bias - intercepts

    def compute_log_loss(scale: float) -> float:
        log_probabilities = log_softmax(scale * likelihoods + intercepts, axis=1)
        return float(-training_set.weights @ log_probabilities[np.arange(len(x)), classes])

    scale = minimize_scalar(
        compute_log_loss, bounds=(MIN_LOGIT_SCALE, 1), options={"xatol": 0.05}
    ).x
    penalty = float(PENALTY_FRACTION * scale * squared_length)
    return replace(
        adapter, discriminant=Discriminant(features, scale * precision, intercepts, penalty)
    )


def replace_gain(adapter: Adapter, gain: float) -> Adapter:
    """Set the gain of an adapter from `fit_adapter`, and scale its penalty by the square."""
    assert adapter.discriminant
    discriminant = replace(adapter.discriminant, penalty=gain**2 * adapter.discriminant.penalty)
    return replace(adapter, gain=gain, discriminant=discriminant)
