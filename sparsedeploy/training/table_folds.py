"""The cross-validation folds of a table."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from sparsedeploy.errors import require
from sparsedeploy.estimators.folds import Fold, assign_time_blocks, make_folds
from sparsedeploy.estimators.training_set import TrainingSet

USER_FOLDS_DESCRIPTION = "as given"


def make_table_folds(
    training_set: TrainingSet, folds: int | Sequence[Fold], order: Any, seed: int
) -> tuple[TrainingSet, list[Fold], str]:
    """Return the training set, its folds and a description of the split.

    If the rows have an `order` and no groups, the groups become blocks of time.
    """
    n_rows = len(training_set.X)
    classes = training_set.strata
    if not isinstance(folds, int | np.integer):
        user_folds = [(np.asarray(train), np.asarray(test)) for train, test in folds]
        held_out = sorted(row for _, test in user_folds for row in test)
        is_partition = len(user_folds) > 1 and np.array_equal(held_out, np.arange(n_rows))
        require(is_partition, "folds must be two or more that hold out each row once")
        overlap = any(np.isin(test, train).any() for train, test in user_folds)
        require(not overlap, "a fold trains on a row that it holds out")
        return training_set, user_folds, USER_FOLDS_DESCRIPTION
    require(folds > 1, f"cross-validation needs at least two folds, not {folds}")
    split = "rows split at random" + ", classes in proportion" * (classes is not None)
    if training_set.groups is not None:
        split = describe_groups(training_set)
    elif order is not None:
        require(sorted(order) == list(range(n_rows)), "order must list each row once")
        blocks = np.empty(n_rows, dtype=int)
        blocks[order] = assign_time_blocks(
            n_rows, int(folds), None if classes is None else classes[order]
        )
        training_set = replace(training_set, groups=blocks)
        split = "keeping together blocks of consecutive rows"
    generated = make_folds(
        n_rows, int(folds), classes=classes, groups=training_set.groups, seed=seed
    )
    return training_set, generated, split


def describe_groups(training_set: TrainingSet) -> str:
    return f"keeping together {len(np.unique(np.asarray(training_set.groups)))} groups"


def check_classes(training_set: TrainingSet, log: Callable[[str], None]) -> None:
    """A class in a single row or group is never in training and test rows at once."""
    if training_set.classes is None:
        return
    groups = training_set.groups
    unit_ids = pd.Series(np.arange(len(training_set.X)) if groups is None else groups)
    counts = unit_ids.groupby(training_set.y_true).nunique()
    singletons = ", ".join(
        repr(training_set.classes[code]) for code in counts.index[counts < 2][:10]
    )
    unit = "row" if groups is None else "group"
    require(
        (counts >= 2).sum() >= 2,
        f"cross-validation needs two classes with at least two {unit}s each, and there is only "
        f"one {unit} of {singletons}",
    )
    if singletons:
        log(f"Note: with only one {unit}, {singletons} cannot be predicted in cross-validation")
