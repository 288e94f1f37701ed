"""Candidate group columns, and the selection among them."""

from typing import NamedTuple

import numpy as np

from sparsedeploy.data.hints import BATCH, SUBJECT, get_name_hint
from sparsedeploy.data.layout.parsed import GENERATED, PATH, Table
from sparsedeploy.data.roles.columns import GROUP, ID, METADATA, TEXT, ColumnRoles
from sparsedeploy.data.roles.dependence import MIN_CORRELATION, DependenceTest
from sparsedeploy.data.roles.groups import MIN_GROUPS, Grouping, iter_groupings

type OptionalTest = DependenceTest | None  # Raw samples are dependent without a test.

# Columns with fewer levels, such as sex or dose, are conditions common to later samples, unless
# they are named as batches or are confounded with the label.
MIN_LEVELS = 6
# Candidate priorities. Only TESTED candidates require a significant correlation.
TESTED, REPLICATES, SUBJECTS = range(3)
MAX_AGE = 120
# Intraclass correlations of the label.
PURE_LABEL_CORRELATION, MIXED_LABEL_CORRELATION, CONFOUNDED_LABEL_CORRELATION = 0.9, 0.4, 0.1


class Candidate(NamedTuple):
    groups: Grouping
    priority: int
    correlation: float


def find_candidates(roles: ColumnRoles, y: np.ndarray, test: OptionalTest) -> list[Candidate]:
    """Return the candidates (all, without a test). Updates `roles` for numeric ids."""
    table, candidates = roles.table, []
    for column in roles.unassigned:
        name, origin, reason = table.names[column], table.origins[column], roles.reasons.get(column)
        if reason not in (ID, TEXT, METADATA) and origin not in (PATH, GENERATED):
            continue
        if roles.recordings and table.find_changes(column).sum() > len(table) / 3:
            continue  # a window must lie within one group
        for index, groups in enumerate(iter_groupings(table, column)):
            if not 1 < len(groups.levels) <= 0.9 * len(table):
                continue
            is_whole_value = index == 0 and groups.option == name
            priority = _get_priority(roles, groups, y) if is_whole_value else TESTED
            is_batch = reason in (ID, METADATA) or get_name_hint(name) == BATCH
            is_batch |= len(groups.levels) >= MIN_LEVELS
            correlation = test.correlate_within_groups(groups.codes) if test else 1
            label_correlation = test.correlate_labels(groups.codes) if test else 0
            is_confounded = label_correlation > CONFOUNDED_LABEL_CORRELATION
            if priority or (correlation and (is_batch or is_confounded)):
                candidates.append(Candidate(groups, priority, correlation))
    if test is None:
        return candidates
    numeric = [c for c in roles.unassigned if table.origins[c] != GENERATED]
    tested = (_test_numeric_id(table, c, test) for c in numeric if c not in roles.reasons)
    numeric_ids = list(filter(None, tested))
    # Age is also constant within a subject, but is a feature. Beside an id, age is not the finest
    # grouping; else it is at most MAX_AGE, is not consecutive, and does not determine the label.
    correlated = [candidate for candidate in candidates if candidate.correlation]
    finest = max(correlated + numeric_ids, key=_count_groups, default=None)
    for candidate in numeric_ids:
        values = np.unique(table.numbers[:, column := candidate.groups.column])
        is_consecutive = np.ptp(values) < len(values)
        may_be_age = values[-1] <= MAX_AGE and not is_consecutive
        if may_be_age and test.correlate_labels(candidate.groups.codes) < PURE_LABEL_CORRELATION:
            continue
        if is_consecutive and values[0] in (0, 1) and not (values % 1).any():
            roles.reasons[column] = GROUP
        elif candidate is finest and not (values % 1).any():
            roles.ambiguities[column] = "has equal values in similar rows, as an id has", "--group"
    return candidates + numeric_ids


def _get_priority(roles: ColumnRoles, groups: Grouping, y: np.ndarray) -> int:
    origin = roles.table.origins[groups.column]
    if get_name_hint(groups.option) == SUBJECT or origin == PATH:
        return SUBJECTS
    is_recording = origin == GENERATED and not np.diff(y, axis=0)[np.diff(groups.codes) == 0].any()
    return REPLICATES if is_recording or groups.option == roles.reading.id else TESTED


def _test_numeric_id(table: Table, column: int, test: DependenceTest) -> Candidate | None:
    """Return a candidate if the column's values identify clusters of rows.

    For a measurement, rows with adjacent values correlate nearly as much as rows with equal values.
    """
    numbers = table.numbers[:, column]
    sizes = np.unique(numbers[test.rows], return_counts=True)[1]
    if len(sizes) < MIN_LEVELS or 3 * sizes.max() > sizes.sum() or np.median(sizes) < 2:
        return None
    correlation = test.correlate_within_values(numbers, column)
    is_pure = (label := test.correlate_labels(numbers)) >= PURE_LABEL_CORRELATION
    if not (correlation or is_pure):
        return None
    adjacent, adjacent_label = test.correlate_adjacent_groups(numbers, column)
    is_id = correlation >= MIN_CORRELATION / 2 and adjacent < correlation / 2
    is_id |= is_pure and adjacent_label < MIXED_LABEL_CORRELATION
    if numbers[0] in (0, 1) and np.isin(np.diff(numbers), (0, 1)).all():  # it counts the runs
        is_id |= len(sizes) >= 2 * MIN_LEVELS and (is_pure or adjacent < 0.7 * correlation)
    if not is_id:
        return None
    return Candidate(Grouping.from_column(table, column), TESTED, correlation or label)


def choose_groups(usable: list[Candidate], test: OptionalTest) -> Candidate:
    """Return the best candidate, or a coarser one that it is nested in."""
    best = max(usable, key=_rank_candidate)
    for coarser in sorted(usable, key=_count_groups, reverse=True):
        inner, outer = best.groups, coarser.groups
        may_widen = get_name_hint(inner.option) != SUBJECT and len(outer.levels) < len(inner.levels)
        if may_widen and inner.is_nested_in(outer):
            is_correlated = not test or test.correlate_across_subgroups(outer, inner)
            best = coarser if coarser.priority or is_correlated else best
    return best


def has_enough_groups(candidate: Candidate, classes: np.ndarray) -> bool:
    """Subjects stay apart whenever cross-validation is possible: most classes have two of them."""
    groups, counts = candidate.groups, candidate.groups.count_by_class(classes)
    if candidate.priority == SUBJECTS:
        return bool(2 * (counts >= 2).sum() > len(counts))
    is_crossed_batch = get_name_hint(groups.option) == BATCH and counts.sum() > len(groups.levels)
    return bool(counts.min() >= (2 if is_crossed_batch else MIN_GROUPS))


def _rank_candidate(candidate: Candidate) -> tuple[bool, float, int, int]:
    is_subject = candidate.priority == SUBJECTS
    return is_subject, round(candidate.correlation, 1), candidate.priority, _count_groups(candidate)


def _count_groups(candidate: Candidate) -> int:
    return len(candidate.groups.levels)
