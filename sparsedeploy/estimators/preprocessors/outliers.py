"""Extreme values: their detection, the limits for clipping, and robust pseudo-responses."""

from collections.abc import Sequence

import numpy as np
from sklearn.linear_model import RidgeCV

from sparsedeploy.arrays import Array
from sparsedeploy.network.preprocessing.features import Features

MIN_INLIERS = 15  # Fewer values do not determine a column's range.
MAX_FRACTION, MAX_CLUSTERS = 0.3, 6  # Of a column's values, and of their separate clusters.
# An extreme value is over MIN_DISTANCE * tail ratio * the inliers' range from the nearest inlier.
MIN_DISTANCE = 2
# A correction for multiple tests: above this column count, the distance grows as its square root.
REFERENCE_COLUMN_COUNT = 50
# A normal column's extreme is about this many times as far from the median as its quartile.
NORMAL_TAIL = 4
MIN_DISTINCT, MAX_TAIL_RATIO = 5, 50  # With fewer distinct values, the tail ratio is the maximum.
MAX_NAMED_COLUMNS = 5
RIDGE_PENALTIES = np.logspace(-3, 5, 9)


def find_inlier_range(X: Array) -> tuple[Array, Array]:
    """Return each column's minimum and maximum, without its extreme and missing values."""
    low, high = np.nan_to_num(np.fmin.reduce(X)), np.nan_to_num(np.fmax.reduce(X))
    min_distance = MIN_DISTANCE * max(1, X.shape[1] / REFERENCE_COLUMN_COUNT) ** 0.5
    for column in _find_candidate_columns(X, min_distance):
        low[column], high[column] = _find_inliers(X[:, column], min_distance)[[0, -1]]
    return low, high


def winsorize_residuals(X: Array, y: Array) -> Array:
    """Return the pseudo-responses of one step of Huber's M-estimator, for the outlying rows.

    If a row has an extreme value in X or y, its response becomes `prediction + clip(y - prediction,
    +-delta)`, within the inlier range. The prediction is by ridge regression on the other rows,
    whose leave-one-out RMSE is `delta`.
    """
    bounded = np.clip(X, *find_inlier_range(X))
    has_extreme_input = (np.abs(X - bounded) > 0).any(axis=1)
    design, result = Features.from_data(bounded)(bounded), y.copy()
    for response, low, high in zip(result.T, *find_inlier_range(y), strict=True):
        is_extreme = has_extreme_input | (response < low) | (response > high)
        if is_extreme.any() and np.sum(~is_extreme) > 1:
            ridge = RidgeCV(RIDGE_PENALTIES).fit(design[~is_extreme], response[~is_extreme])
            predictions, delta = ridge.predict(design[is_extreme]), np.sqrt(-ridge.best_score_)
            residuals = np.clip(response[is_extreme] - predictions, -delta, delta)
            response[is_extreme] = np.clip(predictions + residuals, low, high)
    return result


def describe_outliers(names: Sequence[str], X: Array, is_extreme: Array) -> list[str]:
    """Return a sentence for each of the first columns with a true value in `is_extreme`."""
    columns, sentences = np.flatnonzero(is_extreme.any(axis=0)), []
    for column in columns[:MAX_NAMED_COLUMNS]:
        first, *others = np.flatnonzero(is_extreme[:, column])
        location = f"sample {first + 1}" + f" and {len(others):,} more" * bool(others)
        sentences.append(
            f"{names[column]!r} is {X[first, column]:.10g} in {location}, far from its other "
            "values; if that is a code for a missing value, pass it to --missing"
        )
    if len(columns) > MAX_NAMED_COLUMNS:
        sentences.append(f"{len(columns) - MAX_NAMED_COLUMNS:,} more columns have extreme values")
    return sentences


def _find_candidate_columns(X: Array, min_distance: float) -> Array:
    """A vectorized necessary condition: a long interval between sorted values near either end."""
    if len(X) <= MIN_INLIERS or not X.size:
        return np.empty(0, dtype=int)
    imputed = Features.from_data(X, standardize=False)(X) if np.isnan(X).any() else X
    ordered = np.sort(np.ascontiguousarray(imputed.T), axis=1)
    tail_count, is_candidate = int(MAX_FRACTION * len(X)), np.zeros(X.shape[1], dtype=bool)
    for ascending in ordered, -ordered[:, ::-1]:
        tail, start = ascending[:, -1 - tail_count :], ascending[:, [tail_count]]
        inner_range = tail[:, :-1] - start
        is_long = np.diff(tail) > min_distance * inner_range
        is_candidate |= (is_long & ((inner_range > 0) | (ascending[:, [0]] < start))).any(axis=1)
    return np.flatnonzero(is_candidate)


def _find_inliers(values: Array, min_distance: float) -> Array:
    """Split the sorted values at their longest interval, and repeat on the larger part.

    The last split that separates all removed clusters counts, so that none can mask another.
    """
    inliers = remaining = np.sort(values[~np.isnan(values)])
    min_count = max(MIN_INLIERS, (1 - MAX_FRACTION) * len(remaining))
    removed = np.empty(0)
    for _ in range(MAX_CLUSTERS):
        if len(remaining) <= min_count:
            break
        cluster, remaining = sorted(np.split(remaining, [np.diff(remaining).argmax() + 1]), key=len)
        low, high = remaining[[0, -1]]
        if len(remaining) < min_count or low == high:
            break
        removed = np.r_[removed, cluster]
        distance = np.maximum(low - removed, removed - high).min()
        if distance > min_distance * (high - low) * _compute_tail_ratio(remaining):
            inliers = remaining
    return inliers


def _compute_tail_ratio(ordered: Array) -> float:
    """Return the length of the longer tail as a multiple of a normal column's, and at least 1."""
    if np.count_nonzero(np.diff(ordered)) + 1 < MIN_DISTINCT:
        return MAX_TAIL_RATIO
    low, first, median, third, high = ordered[np.arange(5) * (len(ordered) - 1) // 4]
    tails = np.array([median - low, high - median]) / NORMAL_TAIL
    quartiles = np.maximum([median - first, third - median], tails / MAX_TAIL_RATIO)
    return float(np.divide(tails, quartiles, out=np.ones(2), where=quartiles > 0).clip(1).max())
