"""Metrics, shared by the search, cross-validation and the evaluation of a test set."""

from collections.abc import Callable

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.network.training import RocCurve

# False-positive rates, densest near 0, where the curves of accurate models differ.
ROC_GRID = np.round(np.linspace(0, 1, 41) ** 2, 6)

# Sums an array of shape (rows, columns) over the rows. The metrics are functions of such sums, so
# a reducer that returns the sums of several resamples yields the metrics of each.
type RowReducer = Callable[[Array], Array]


def sum_rows(values: Array) -> Array:
    return values.sum(axis=0)


def divide_or_nan(numerator: Array, denominator: Array) -> Array:
    """Return the quotient, or NaN where the denominator is not positive."""
    return numerator / np.where(denominator > 0, denominator, np.nan)


def compute_nan_mean(values: Array) -> Array:
    """Return the mean along the last axis, ignoring NaN, without a warning if all are NaN."""
    return divide_or_nan(np.nansum(values, axis=-1), (~np.isnan(values)).sum(axis=-1))


def compute_class_metrics(
    y_true: Array, y_pred: Array, class_count: int, reduce_rows: RowReducer = sum_rows
) -> dict[str, Array]:
    """Score class indices. Recall, precision and specificity have a last axis of classes."""
    is_true, is_predicted = (codes[:, None] == np.arange(class_count) for codes in (y_true, y_pred))
    true_counts, predicted_counts, correct_counts = (
        reduce_rows(is_true),
        reduce_rows(is_predicted),
        reduce_rows(is_true & is_predicted),
    )
    row_count, recall = true_counts.sum(axis=-1), divide_or_nan(correct_counts, true_counts)
    return {
        "accuracy": divide_or_nan(correct_counts.sum(axis=-1), row_count),
        "balanced accuracy": compute_nan_mean(recall),
        "recall": recall,
        "precision": divide_or_nan(correct_counts, predicted_counts),
        "specificity": 1
        - divide_or_nan(predicted_counts - correct_counts, row_count[..., None] - true_counts),
    }


def compute_regression_metrics(
    y_true: Array, y_pred: Array, reduce_rows: RowReducer = sum_rows
) -> dict[str, Array]:
    """Return metrics with a last axis of responses. The bias is mean(y_pred - y_true)."""
    errors, shifted = y_pred - y_true, y_true - y_true[0]
    row_count, squared_error_sum = reduce_rows(np.ones((len(y_true), 1))), reduce_rows(errors**2)
    total_sum_of_squares = reduce_rows(shifted**2) - divide_or_nan(
        reduce_rows(shifted) ** 2, row_count
    )
    return {
        "RMSE": np.sqrt(divide_or_nan(squared_error_sum.clip(0), row_count)),
        "bias": divide_or_nan(reduce_rows(errors), row_count),
        "R²": 1 - divide_or_nan(squared_error_sum, total_sum_of_squares),
    }


def compute_confusion_matrix(y_true: Array, y_pred: Array, class_count: int) -> Array:
    """Return counts, with a row for each true class and a column for each predicted class."""
    counts = np.bincount(y_true * class_count + y_pred, minlength=class_count**2)
    return counts.reshape(class_count, class_count)


def compute_roc_curve(label: str, is_positive: Array, scores: Array) -> RocCurve:
    """Interpolate the curve on ROC_GRID, so that the model file holds no row's score."""
    ranks = np.unique(-scores, return_inverse=True)[1]
    cumulative_counts = [
        np.r_[0, np.bincount(ranks, rows).cumsum()] for rows in (~is_positive, is_positive)
    ]
    true_positive_rates = np.interp(
        ROC_GRID, *(counts / max(counts[-1], 1) for counts in cumulative_counts)
    ).round(4)
    return RocCurve(
        label=label,
        false_positive_rate=ROC_GRID.tolist(),
        true_positive_rate=true_positive_rates.tolist(),
    )
