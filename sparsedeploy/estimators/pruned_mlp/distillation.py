"""Knowledge distillation: synthetic rows with soft targets from a forest of extra trees."""

from dataclasses import replace

import numpy as np
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.solver.losses import LogLoss, Loss, SquaredLoss

N_TREES = 40  # The student averages over many rows, so few trees suffice.
SYNTHETIC_ROWS_PER_ROW = 16
MAX_ROWS, MAX_VALUES = 30_000, 8_000_000  # Bound the forest's time, and the memory to 64 MB.
# A mixup fraction above 0.5 crosses the midpoint between two rows. The noise is in standard
# deviations of the inputs.
MAX_MIXUP_FRACTION, NOISE_STD = 0.6, 0.1
TEACHER_WEIGHT = 0.8  # The forest's weight in a target; the mixup target has the remainder.


def _predict_classes(rows: Array, loss: Loss, new_rows: Array, seed: int) -> Array:
    forest = ExtraTreesClassifier(N_TREES, random_state=seed).fit(rows, loss.strata, loss.weights)
    votes = np.zeros((len(new_rows), len(loss.targets)))
    # Squaring sharpens the forest's underconfident probabilities.
    votes[:, forest.classes_] = forest.predict_proba(new_rows) ** 2
    return votes / votes.sum(axis=1, keepdims=True)


def _predict_responses(rows: Array, loss: Loss, new_rows: Array, seed: int) -> Array:
    forest = ExtraTreesRegressor(N_TREES, max_features=0.33, min_samples_leaf=2, random_state=seed)
    forest.fit(rows, loss.targets.T if len(loss.targets) > 1 else loss.targets[0])
    return forest.predict(new_rows).reshape(len(new_rows), -1)


TEACHERS = {LogLoss: _predict_classes, SquaredLoss: _predict_responses}


def generate_distillation_set(
    rows: Array, loss: Loss, rng: np.random.Generator
) -> tuple[Array, Loss]:
    """Sample standardised rows by weight, augment them, and return them with soft targets."""
    targets, weights = loss.targets.T, loss.weights
    count = min(SYNTHETIC_ROWS_PER_ROW * len(rows), MAX_ROWS, MAX_VALUES // rows.shape[1])
    first, second = rng.choice(len(rows), (2, count), p=weights / weights.sum())
    mixup_fractions = rng.uniform(0, MAX_MIXUP_FRACTION, (count, 1))
    synthetic_rows = rows[first] + mixup_fractions * (rows[second] - rows[first])
    synthetic_rows += rng.normal(0, NOISE_STD, synthetic_rows.shape)
    mixup_targets = targets[first] + mixup_fractions * (targets[second] - targets[first])

    sampled, seed = np.unique(first), int(rng.integers(2**31))
    predicted = TEACHERS[type(loss)](rows[sampled], loss.select_rows(sampled), synthetic_rows, seed)
    soft_targets = TEACHER_WEIGHT * predicted + (1 - TEACHER_WEIGHT) * mixup_targets
    return synthetic_rows, replace(loss, targets=soft_targets.T, weights=np.ones(count))
