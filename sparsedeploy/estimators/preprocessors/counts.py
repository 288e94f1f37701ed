"""Tables of counts, in which a row's total is only its sequencing depth."""

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.training_set import TrainingSet

MIN_COLUMNS, MIN_COUNT_FRACTION = 12, 0.8  # Of the columns that are counts.
# Unlike ratings and flags, at least MIN_ABUNDANT columns reach MIN_MAXIMUM. Unlike a converter's
# readings or vital signs, those have a median coefficient of variation of MIN_VARIATION.
MIN_ABUNDANT, MIN_MAXIMUM, MIN_VARIATION = 8, 40, 0.25
# Unlike pixels and clipped intensities, few share the table's maximum or a positive minimum. Unlike
# ratings, few share any maximum from MIN_SCALE_MAXIMUM up.
MAX_AT_LIMIT, MIN_SCALE_MAXIMUM, MAX_AT_SCALE_MAXIMUM = 0.1, 3, 0.3
# A sensor's integers come in few columns of one magnitude, or in far more rows than columns. Among
# few markers, the logarithms of the means have at least this standard deviation.
FEW_COLUMNS, MIN_LOG_MEAN_STD, MAX_ROWS_PER_COLUMN = 40, 0.5, 50
# Up to this many columns may be clinical measurements, unless they correlate through the depth.
MAX_CLINICAL_COLUMNS, MIN_DEPTH_CORRELATION = 100, 0.4
# The counts of a transcriptome may be estimates, of which this fraction are still integers.
MIN_TRANSCRIPTOME_COLUMNS, MIN_INTEGER_FRACTION = 500, 0.3
MAX_COVARIATE_LOG_STD = 0.5  # Of a column that may not be a count, such as age.
REFERENCE_COUNT = 3  # Enough to average their noise, and few enough for a panel of ten markers.
CANDIDATE_COUNT = 200  # The most stable markers, from which the references are selected.
ABSENCE_PENALTY = 10  # Absence from a tenth of the rows is penalized like a variance of 1.
SHALLOW_QUANTILE = 0.1  # The quantile of the depth that sets the limit of detection.


def find_counts(training_set: TrainingSet, eligible: Array) -> Array | None:
    """Return the mask of the count columns, or None unless the mask `eligible` is a count table."""
    if eligible.sum() < max(MIN_COLUMNS, len(training_set.X) / MAX_ROWS_PER_COLUMN):
        return None
    X = np.nan_to_num(training_set.X[:, eligible])
    is_count = X.min(axis=0) >= 0
    if not (len(is_count) >= MIN_TRANSCRIPTOME_COLUMNS and _are_read_counts(X)):
        is_count &= (X.round() == X).all(axis=0)
    present = X[:, is_count & X.any(axis=0)]
    if is_count.mean() < MIN_COUNT_FRACTION or not _has_count_distribution(present):
        return None
    is_count[is_count] = ~_find_depth_independent(X[:, is_count], training_set.targets)
    if is_count.mean() < MIN_COUNT_FRACTION:
        return None
    mask = eligible.copy()
    mask[eligible] = is_count
    return mask


def _are_read_counts(amounts: Array) -> bool:
    positive = amounts[amounts > 0]
    return bool(np.sum(positive == positive.round()) > MIN_INTEGER_FRACTION * len(positive))


def _has_count_distribution(counts: Array) -> bool:
    maxima, means = counts.max(axis=0), counts.mean(axis=0)
    abundant = counts[:, maxima >= MIN_MAXIMUM]
    if len(maxima) < MIN_COLUMNS or abundant.shape[1] < MIN_ABUNDANT:
        return False
    _, frequencies = np.unique(maxima[maxima >= MIN_SCALE_MAXIMUM], return_counts=True)
    minimum = counts.min()
    return bool(
        frequencies[-1] <= 1 + MAX_AT_LIMIT * len(maxima)
        and frequencies.max() <= MAX_AT_SCALE_MAXIMUM * len(maxima)
        and (minimum <= 1 or np.mean(counts == minimum) <= MAX_AT_LIMIT)
        and np.median(abundant.std(axis=0) / abundant.mean(axis=0)) >= MIN_VARIATION
        and (len(means) >= FEW_COLUMNS or np.log(means).std() >= MIN_LOG_MEAN_STD)
        and (len(means) > MAX_CLINICAL_COLUMNS or _have_common_depth_factor(abundant))
    )


def _have_common_depth_factor(counts: Array) -> bool:
    """Whether the median column's logarithm correlates with the sum of the other columns'."""
    logs = np.log(counts + 0.5)
    logs -= logs.mean(axis=0)
    others = logs.sum(axis=1, keepdims=True) - logs
    norms = np.linalg.norm(logs, axis=0) * np.linalg.norm(others, axis=0) + 1e-12
    return bool(np.median((logs * others).sum(axis=0) / norms) >= MIN_DEPTH_CORRELATION)


def _find_depth_independent(counts: Array, targets: Array) -> Array:
    """Return the mask of the columns, such as age, that are independent of the depth.

    The slope of a count's logarithm on that of the depth is 1. These are within three standard
    errors of 0, and over five from 1.
    """
    logs = np.log(counts + 0.5)
    logs, depth = (v - _fit_linear(v, targets) for v in (logs, _compute_log_size_factors(counts)))
    squares = depth @ depth + 1e-12
    slopes = depth @ logs / squares
    residual_std = (logs - np.outer(depth, slopes)).std(axis=0)
    errors = residual_std / np.sqrt(squares)
    return (
        counts.all(axis=0)
        & (residual_std < MAX_COVARIATE_LOG_STD)
        & (np.abs(slopes) < 3 * errors)
        & (slopes + 5 * errors < 1)
    )


def _fit_linear(values: Array, targets: Array) -> Array:
    """Return the least-squares fit of `values` on the targets."""
    design = np.column_stack([np.ones(len(targets)), targets])
    return design @ np.linalg.lstsq(design, values)[0]


def _compute_log_size_factors(counts: Array) -> Array:
    """Return each row's mean logarithm over the most prevalent markers.

    Unlike the total, it is robust to one dominant marker.
    """
    prevalence = np.count_nonzero(counts, axis=0)
    common = prevalence >= (np.median(prevalence[prevalence > 0]) if prevalence.any() else 0)
    return np.log(counts[:, common] + _get_resolution(counts) / 2).mean(axis=1)


def _get_resolution(counts: Array) -> float:
    """Return the minimum measurable amount."""
    return 1.0 if _are_read_counts(counts) or not counts.any() else float(counts[counts > 0].min())


def equalize_depth(counts: Array, training_set: TrainingSet, rng: np.random.Generator) -> Array:
    """Subsample reads binomially, so that the expected depth is independent of the target.

    Dividing by depth is not enough. A shallow row also has more zeros and more noise, and a model
    of many rare markers would learn those.
    """
    if not _are_read_counts(counts):
        return counts
    expected = _fit_linear(np.log(counts.sum(axis=1) + 1), training_set.targets)
    target_depth = np.quantile(expected, 0 if training_set.is_classification else SHALLOW_QUANTILE)
    probabilities = np.exp(target_depth - expected).clip(max=1)
    return rng.binomial(counts.round().astype(np.int64), probabilities[:, None])


def select_references(counts: Array) -> Array:
    """Return the mask of a few markers whose sum follows the depth most closely."""
    log_size, pseudocount = _compute_log_size_factors(counts)[:, None], _get_resolution(counts) / 2
    absent = np.mean(counts == 0, axis=0)  # An absent marker has a spuriously low variance.
    variances = (np.log(counts + pseudocount) - log_size).var(axis=0) + ABSENCE_PENALTY * absent
    candidates = np.argsort(variances, kind="stable")[:CANDIDATE_COUNT]
    selected = np.zeros(counts.shape[1], dtype=bool)
    for _ in range(min(REFERENCE_COUNT, len(selected))):
        sums = counts[:, selected].sum(axis=1, keepdims=True) + counts[:, candidates]
        # A row without any reference could not be measured at all.
        errors = (np.log(sums + pseudocount) - log_size).var(axis=0) + (sums == 0).sum(axis=0)
        selected[candidates[errors.argmin()]] = True
        candidates = np.delete(candidates, errors.argmin())
    return selected


def compute_detection_limit(counts: Array, references: Array) -> float:
    """Return half a count in a shallow row, as a ratio to the references' mean.

    Every smaller ratio is raised to it, so that a zero means the same at any depth.
    """
    means = counts[:, references].mean(axis=1)
    shallow_mean = np.quantile(means[means > 0], SHALLOW_QUANTILE) if means.any() else 1
    return _get_resolution(counts) / 2 / shallow_mean
