"""Choice of the cross-validation split: by group, by blocks of time, or random."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from sparsedeploy.data.hints import SUBJECT, get_name_hint
from sparsedeploy.data.layout.parsed import GENERATED, PATH
from sparsedeploy.data.roles import group_candidates
from sparsedeploy.data.roles.clocks import COUNTER
from sparsedeploy.data.roles.columns import ID, TEXT, ColumnRoles
from sparsedeploy.data.roles.dependence import DependenceTest
from sparsedeploy.data.roles.group_candidates import REPLICATES, SUBJECTS, Candidate
from sparsedeploy.data.roles.groups import MIN_GROUPS, Grouping, parse_group_option

MAX_ORDERS = 4  # maximum number of clocks and counters to test


@dataclass(frozen=True, eq=False)
class SplitStrategy:
    """Folds contain whole `groups` or contiguous blocks of `order`; otherwise they are random."""

    groups: Grouping | None = None
    order: np.ndarray | None = None
    correlation: float = 0
    notes: tuple[str, ...] = ()

    @property
    def description(self) -> str:
        by_order = "random" if self.order is None else "blocks of time"
        return self.groups.description if self.groups else by_order


def choose_split_strategy(roles: ColumnRoles, columns: list[int], y: np.ndarray) -> SplitStrategy:
    """`columns` are the features, and `y` holds class codes or responses."""
    table, reading, recordings = roles.table, roles.reading, roles.recordings
    group, time_blocks = reading.group, reading.time_blocks
    classes = y if y.dtype.kind == "i" else np.zeros(len(y), int)
    features = [column for column in columns if column not in roles.text_columns]
    test = None if recordings else DependenceTest(table.numbers, features, y)
    candidates = group_candidates.find_candidates(roles, y, test)
    if group and (group != "none" or table.find_column(group) is not None):
        return SplitStrategy(parse_group_option(table, group, reading.is_training))
    candidates = [] if group or time_blocks else candidates
    usable = [item for item in candidates if group_candidates.has_enough_groups(item, classes)]
    best = group_candidates.choose_groups(usable, test) if usable else None
    # One file or stem for each class only duplicates the label, and needs no warning.
    too_few = [
        groups
        for groups, priority, _ in ([] if best else candidates)
        if priority == SUBJECTS or len(groups.levels) > classes.max() + 1
    ][:1]
    warning = "too few in each class to make folds, so the score is too good for new ones"
    notes = tuple(f"The rows form {groups.description}, {warning}." for groups in too_few)
    if recordings and not best:
        if time_blocks or recordings.count_by_class(classes).min() < MIN_GROUPS:
            notes += ("There are few recordings, so folds are blocks of time.",) * (not time_blocks)
            return SplitStrategy(None, np.arange(len(table)), notes=notes)
        best = Candidate(recordings, REPLICATES, 0)

    may_drift = best is None
    if best and test and not best.priority:  # numbered blocks of one series correlate
        adjacent = test.correlate_adjacent_groups(best.groups.codes, best.groups.column)[0]
        may_drift = adjacent > best.correlation / 2
    if time_blocks or (time_blocks is None and not group and may_drift):
        features = [c for c in features if c not in roles.reasons or c not in roles.unassigned]
        order, clock, correlation = _find_time_order(roles, features, y, too_few)
        ordering = f"in order of {clock!r}" if clock else "in the file"
        reason = f"Neighbours {ordering} are similar (correlation {correlation:.2f})"
        if time_blocks or correlation:
            note = f"{reason}, so folds are blocks of time (--no-time-blocks)."
            return SplitStrategy(None, order, correlation, () if time_blocks else (*notes, note))
    if not best:
        return SplitStrategy(notes=notes)
    note = f"Folds keep together {best.groups.description}"
    if test and not best.priority:
        note += f", as their rows are similar (correlation {best.correlation:.2f})"
    note += "; pass --group none if the rows are independent." if test else "."
    return SplitStrategy(best.groups, notes=(*notes, note))


def splits_subjects(roles: ColumnRoles, split_strategy: SplitStrategy) -> bool:
    """Whether a subject's rows can fall on both sides of a split."""
    table = roles.table
    for column in roles.unassigned:
        is_name = roles.reasons.get(column) in (ID, TEXT) or table.origins[column] == PATH
        if is_name and get_name_hint(table.names[column]) == SUBJECT:
            subjects = Grouping.from_column(table, column)
            if len(subjects.levels) < len(table):
                return not (split_strategy.groups and subjects.is_nested_in(split_strategy.groups))
    return False


def splits_runs(classes: np.ndarray, split_strategy: SplitStrategy) -> bool:
    """Whether folds are blocks of time, and most classes are a single run. -1 means no class."""
    if split_strategy.order is None:
        return False
    ordered = classes[split_strategy.order]
    ordered = ordered[ordered >= 0]
    run_classes = ordered[np.diff(ordered, prepend=-1) != 0]
    return bool(np.median(np.bincount(run_classes)) < 2)


def _find_time_order(
    roles: ColumnRoles, features: list[int], y: np.ndarray, groups: list[Grouping]
) -> tuple[np.ndarray, str | None, float]:
    """Return the row order with the highest autocorrelation, its clock, and that value.

    Time may restart in each file, and in each of `groups`.
    """
    table, series = roles.table, np.zeros(len(y), int)
    files = [column for column in roles.unassigned if table.origins[column] == GENERATED][:1]
    for codes in [item.codes for item in groups] + [table.factorize_column(c)[0] for c in files]:
        series = series * len(y) + codes
    clocks = {column: times for column, (times, _) in roles.clocks.items()}
    clocks |= {c: table.numbers[:, c] for c, reason in roles.reasons.items() if reason == COUNTER}
    trials: list[tuple[np.ndarray, str | None, float]] = []
    for column, times in [*list(clocks.items())[:MAX_ORDERS], (None, np.arange(len(y)))]:
        if np.isnan(times).mean() > 0.5:
            continue
        steps = np.diff(times := pd.Series(times).ffill().bfill().to_numpy())[np.diff(series) == 0]
        is_newest_first = (steps < 0).any() and not (steps > 0).any()
        order = np.lexsort((-np.arange(len(y)) if is_newest_first else times, series))
        if not any(np.array_equal(order, other) for other, _, _ in trials):
            test = DependenceTest(table.numbers, features, y, order)
            correlation = test.correlate_neighbours(series, has_clock=column in roles.clocks)
            trials.append((order, None if column is None else table.names[column], correlation))
    return max(trials, key=lambda entry: round(entry[2], 1) + bool(entry[2]))
