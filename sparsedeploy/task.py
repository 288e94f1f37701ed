"""Inference of the task from labels, for files and arrays."""

from typing import Any

TASKS = CLASSIFICATION, REGRESSION, ANOMALY = "classification", "regression", "anomaly"
# Codes count up from -1, 0 or 1. Other whole numbers, such as ages or doses, are classes only if
# they are few and each recurs often.
MAX_CODES, ROWS_PER_CODE = 30, 3
MAX_VALUES, ROWS_PER_VALUE = 10, 10


def infer_task(y: Any) -> str:
    """Return CLASSIFICATION for text, two values, consecutive codes or few repeated integers.

    Several columns are always responses.
    """
    import numpy as np  # Deferred, since `--help` imports this module.

    labels = np.asarray(y)
    if labels.ndim > 1 and labels.shape[1] > 1:
        return REGRESSION
    is_number = labels.dtype.kind in "iuf" or (
        labels.dtype == object and all(isinstance(x, int | float | np.number) for x in labels.flat)
    )
    if not is_number or str(getattr(y, "dtype", "")) == "category":
        return CLASSIFICATION
    numbers = labels.astype(np.float64)
    values = np.unique(numbers[np.isfinite(numbers)])
    if len(values) <= 2:
        return CLASSIFICATION
    is_run = values[0] in (-1, 0, 1) and values[-1] - values[0] < len(values)
    max_count, min_rows = (MAX_CODES, ROWS_PER_CODE) if is_run else (MAX_VALUES, ROWS_PER_VALUE)
    are_few = len(values) <= min(max_count, len(numbers) / min_rows)
    return CLASSIFICATION if are_few and (values % 1 == 0).all() else REGRESSION
