"""Parsing of class labels and responses, and detection of features that leak the label."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from sparsedeploy.data.formats.cells import MISSING_LABEL_TOKENS, MISSING_TOKENS
from sparsedeploy.data.layout.parsed import Table
from sparsedeploy.data.record import ReaderState
from sparsedeploy.data.roles.measurements import parse_measurements
from sparsedeploy.errors import InputError, require
from sparsedeploy.names import format_list
from sparsedeploy.task import CLASSIFICATION, MAX_CODES, REGRESSION, infer_task

# A relation between a feature and the label could be chance on fewer rows.
MIN_COPY_ROWS = 8
_TASK_ASSUMPTIONS = {
    CLASSIFICATION: "Assumed that the {} numbers in {!r} are classes; "
    "pass --task regression if they are amounts.",
    REGRESSION: "Assumed that the {} whole numbers in {!r} are amounts; "
    "pass --task classification if they are classes.",
}


def is_labelled(table: Table, column: int) -> np.ndarray:
    """Return the mask of labelled rows. Among text classes, None and - are class names."""
    numbers = table.numbers[:, column]
    is_missing = np.isnan(numbers)
    if not is_missing.any() or np.isfinite(numbers).sum() > np.isinf(numbers).sum():
        return ~is_missing
    codes, levels = table.factorize_column(column)
    class_names = {t for t in MISSING_TOKENS if t not in MISSING_LABEL_TOKENS and t[0] != "#"}
    return ~is_missing | pd.Index(levels).isin(class_names)[codes]


def parse_responses(table: Table, columns: Sequence[int]) -> Table:
    """Return `columns` with units removed and limits of detection converted to values."""
    part = replace(table.select_columns(columns), numbers=table.numbers[:, list(columns)])
    parse_measurements(part, range(len(columns)), ReaderState())
    return part


def parse_target(table: Table, columns: Sequence[int], reading: ReaderState) -> tuple[Any, str]:
    """Return the labels (a Series, or a DataFrame of several responses) and the task."""
    column, responses = columns[0], parse_responses(table, columns)
    task, numbers = reading.task or (REGRESSION if columns[1:] else None), responses.numbers[:, 0]
    if task is None and _holds_class_names(table, column, numbers):
        task = CLASSIFICATION
    elif task is None:
        task = infer_task(known := numbers[np.isfinite(numbers)])
        values, name = np.unique(known), table.names[column]
        if task == CLASSIFICATION or not (values % 1).any():
            reading.add_assumption(_TASK_ASSUMPTIONS[task].format(len(values), name))
    if task == REGRESSION:
        frame = pd.DataFrame(responses.get_finite_numbers(), columns=responses.names)
        if (is_constant := frame.min() == frame.max()).any():
            raise InputError(f"the response {is_constant.idxmax()!r} is the same in every sample")
        return frame.squeeze("columns"), task
    require(len(columns) == 1, f"--task={task} takes one --label, not {len(columns)}")
    y = _parse_classes(table, column)
    if task == CLASSIFICATION:  # an anomaly model may have only normal rows
        _check_classes(table, column, y, check_typos=reading.task is None)
    return y, task


def _holds_class_names(table: Table, column: int, responses: np.ndarray) -> bool:
    """Words such as <5 or 10 mg name classes where there are few, and so do 1.1 and 1.10."""
    known, is_plain = responses[np.isfinite(responses)], np.isfinite(table.numbers[:, column])
    if 2 * len(known) <= len(table) or table.origins[column] == "nominal":
        return True
    if (value_count := len(np.unique(known))) > min(MAX_CODES, len(table) / 3):
        return False
    has_respellings = is_plain.all() and _parse_classes(table, column).nunique() > value_count
    return bool(has_respellings or is_plain.mean() <= 0.5)


def _parse_classes(table: Table, column: int) -> pd.Series:
    """Return the classes as integers if that is lossless, and else as text."""
    codes, levels = table.factorize_column(column)
    numbers = table.numbers[:, column]
    if np.isfinite(numbers).all() and not (numbers % 1).any():
        # 1 and 1.0 are one class, in its first spelling.
        _, firsts, by_value = np.unique(numbers, return_index=True, return_inverse=True)
        codes, levels = by_value, levels[codes[firsts]]
        if all(re.fullmatch(r"0|-?[1-9][0-9]{0,14}", level) for level in levels):
            levels = levels.astype(int)
    return pd.Series(levels, name=table.names[column]).take(codes).reset_index(drop=True)


def _check_classes(table: Table, column: int, y: pd.Series, check_typos: bool) -> None:
    counts = y.value_counts()
    require(len(counts) > 1, f"{y.name!r} holds a single class, {y[:1].item()!r}; it needs two")
    require(
        2 * len(counts) <= max(len(y), 8),
        f"{y.name!r} has {len(counts):,} classes in {len(y):,} samples "
        f"({format_list(list(map(repr, counts.index[:4])), 3)}); is it the right --label?",
    )
    is_word = ~np.isfinite(table.numbers[:, column])
    common_spellings: dict[str, str] = {}
    for level, count in counts.items() if check_typos else ():
        plain = unicodedata.normalize("NFKC", str(level)).casefold().rstrip(".")
        other = common_spellings.setdefault(re.sub(r"(\.\d+?)0+$", r"\1", plain), level)
        if other != level and count <= max(2, counts[other] // 20) and count < counts[other]:
            problem = f"where other rows have {other!r}"
        elif count == 1 == is_word.sum() and level == y[is_word].iloc[0]:
            problem = "among numbers"
        else:
            continue
        raise InputError(
            f"{table.describe_cell(int((y == level).argmax()), column)}, {problem}; correct it, "
            "or pass --task=classification if it is a class of its own"
        )


def find_label_copies(y: np.ndarray, X: np.ndarray) -> list[int]:
    """Return the columns of `X` that are constant in each class or monotonic in `y`."""
    # Screen on a subset of rows: every copy passes, and few other columns do.
    subset = np.unique(np.linspace(0, len(y) - 1, 64, dtype=int))
    subset = subset[np.argsort(y[subset])]
    steps, tied = np.diff(X[subset], axis=0), np.diff(y[subset]) == 0
    if y.dtype.kind == "i":
        may_be_copy = ~(abs(steps[tied]) > 0).any(axis=0)
    else:
        may_be_copy = ~((steps[~tied] > 0).any(axis=0) & (steps[~tied] < 0).any(axis=0))
    order = np.argsort(y, kind="stable") if may_be_copy.any() else subset
    return [c for c in np.flatnonzero(may_be_copy).tolist() if _is_copy(y[order], X[order, c])]


def _is_copy(y: np.ndarray, x: np.ndarray) -> bool:
    """Whether `x` is a recoding of `y`, which must be sorted."""
    known = ~np.isnan(x)
    if known.sum() < max(MIN_COPY_ROWS, len(x) / 2) or not np.ptp(x[known]):
        return False
    y, x = y[known], x[known]
    steps, tied = np.diff(x), np.diff(y) == 0
    if y.dtype.kind == "i":
        return bool(2 * tied.sum() >= len(y) and not steps[tied].any())
    monotonic = (steps[~tied] >= 0).all() or (steps[~tied] <= 0).all()
    recoded = not steps[tied].any() and 2 * np.count_nonzero(steps) >= (~tied).sum()
    return bool(monotonic and (~tied).any() and (recoded or abs(np.corrcoef(x, y)[0, 1]) > 0.9999))
