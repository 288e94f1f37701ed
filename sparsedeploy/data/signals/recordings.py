"""Selection of the rows to use, and division of raw samples into recordings."""

import re

import numpy as np
import pandas as pd

from sparsedeploy.data.formats.cells import match_cells
from sparsedeploy.data.hints import RECORDING, SUBJECT, get_name_hint
from sparsedeploy.data.layout.parsed import GENERATED, Table
from sparsedeploy.data.layout.preview import MAX_FOOTER_ROWS
from sparsedeploy.data.roles.clocks import COUNTER
from sparsedeploy.data.roles.columns import ID, METADATA, TEXT, ColumnRoles
from sparsedeploy.data.roles.groups import Grouping
from sparsedeploy.data.roles.labels import is_labelled
from sparsedeploy.data.signals import resampling, timebase
from sparsedeploy.errors import require
from sparsedeploy.names import format_count, format_list

MIN_MEAN_RUN_LENGTH = 16  # rows between the changes of a column that may identify recordings


def select_samples(roles: ColumnRoles) -> None:
    """Restrict `roles` to the rows to use. Raw samples are sorted and divided into recordings."""
    reading, keys = roles.reading, _find_boundary_columns(roles) if roles.reading.raw else []
    is_start = _order_samples(roles, keys) if reading.raw else None
    table, is_used = roles.table, np.ones(len(roles.table), bool)
    for column in roles.labels if reading.is_training else ():
        is_used &= is_labelled(table, column)
    label = format_list(reading.label)
    require(is_used.any(), f"no sample in {table.source} has a value for {label}")
    reading.skip_items(int((~is_used).sum()), "sample", "without a label")
    roles.table = table.take_rows(is_used)
    if is_start is not None:
        is_start = (is_start | ~np.append(False, is_used[:-1]))[is_used]
        reading.breaks, roles.clocks = [table.names[column] for column in keys], {}
        names = _name_recordings(roles.table, keys, is_start)
        roles.recordings = Grouping(np.cumsum(is_start) - 1, names, "recording", "", -1)
        return
    roles.clocks = {c: (times[is_used], unit) for c, (times, unit) in roles.clocks.items()}
    if not is_used.all() and reading.id in table.names:
        # If all samples are numbered, an unnumbered row without a label is column metadata.
        is_numbered = match_cells(ids := table.get_text(table.names.index(reading.id)), r"\d")
        others = ids.filter(~is_numbered).unique().to_pylist() if is_numbered[is_used].all() else []
        reading.descriptions += filter(None, others[:MAX_FOOTER_ROWS])


def _find_boundary_columns(roles: ColumnRoles) -> list[int]:
    """Return the columns whose change ends a recording, and classify slowly changing columns."""
    table, reading, reasons = roles.table, roles.reading, roles.reasons
    named = table.find_columns([*reading.group_columns, *reading.breaks])
    hints = (SUBJECT,) if reading.recording else (SUBJECT, RECORDING)
    ids = [c for c in reasons if reasons[c] == ID and get_name_hint(table.names[c]) in hints]
    keys = [c for c in roles.unassigned if c in (*named, *ids) or table.origins[c] == GENERATED]
    others = [c for c in roles.unassigned if reasons.get(c) in (None, ID, TEXT) and c not in keys]
    changes = {c: table.find_changes(c) for c in others if table.is_data_column(c)}
    max_count = len(table) / MIN_MEAN_RUN_LENGTH
    if not (changes := {c: mask for c, mask in changes.items() if 0 < mask.sum() < max_count}):
        return keys
    restarts = [np.diff(times) < 0 for times, _ in roles.clocks.values()]
    restarts = [is_restart for is_restart in restarts if is_restart.sum() < max_count]
    is_boundary = np.any([*map(table.find_changes, keys), *restarts], axis=0)
    is_label_boundary = np.any([is_boundary, *map(table.find_changes, roles.labels)], axis=0)
    for column, is_change in changes.items():
        runs = table.take_rows(np.append(True, is_change))
        values = runs.numbers[:, column]
        has_unique_runs = len(runs.factorize_column(column)[1]) == len(runs)
        follows_label = not (is_change & ~is_label_boundary).any()
        is_run_counter = values[0] in (0, 1) and (values == values[0] + np.arange(len(runs))).all()
        is_stepped = len(runs) > 10 and (values[1:] == values[:-1] + 1).mean() > 0.8
        if not (is_change & ~is_boundary).any():
            reasons.setdefault(column, METADATA)
        elif re.search(r"(?i)pack(et|age)|counter", table.names[column]):
            reasons[column] = COUNTER
        elif column in reasons or (is_run_counter and not roles.clocks):
            reasons.setdefault(column, ID)
            keys += [column] * ((has_unique_runs or follows_label) and not reading.recording)
        elif follows_label or is_stepped or (has_unique_runs and not (values % 1).any()):
            evidence = "is constant over long runs of rows, as a recording's number is"
            roles.ambiguities[column] = evidence, "--recording"
    return sorted(keys)


def _order_samples(roles: ColumnRoles, keys: list[int]) -> np.ndarray:
    """Put `roles.table` in order of time at a uniform rate, and return the mask of starts."""
    table, reading, clock = roles.table, roles.reading, roles.choose_clock()
    is_change = np.any([table.find_changes(column) for column in keys], axis=0)
    run_ids, rows = np.append(0, np.cumsum(is_change)), np.arange(len(table))
    if 3 * is_change.sum() >= len(table) and not reading.clip_frames:  # interleaved recordings
        codes = pd.DataFrame({column: table.factorize_column(column)[0] for column in keys})
        run_ids = codes.groupby(keys, sort=False).ngroup().to_numpy()
        rows = np.argsort(run_ids, kind="stable")
    if clock is not None:
        times = timebase.interpolate_clock(roles.clocks[clock][0])
        steps = np.diff(times[rows])[np.diff(run_ids[rows]) == 0]
        if (steps < 0).sum() > (steps > 0).sum() / 2:  # newest first, or shuffled
            rows = np.lexsort((-np.arange(len(table)), times, run_ids))
    rows = _remove_event_rows(roles, rows)
    is_start = np.diff(run_ids[rows], prepend=-1) != 0
    roles.table, boundary_count = table.take_rows(rows), is_start.sum()
    if clock is not None:
        times = times[rows]
        for first, stop in resampling.get_bounds(is_start):
            times[first:stop] = timebase.unwrap_clock(times[first:stop])
            is_start[first:stop][timebase.find_breaks(times[first:stop])] = True
    else:  # a row counter still shows lost samples
        for column in [c for c in roles.unassigned if roles.reasons.get(c) == COUNTER][:1]:
            is_start[1:] |= np.diff(table.numbers[rows, column]) > timebase.BREAK_RATIO
    if break_count := int(is_start.sum() - boundary_count):
        reading.add_assumption(f"{format_count(break_count, 'break')} in time ended a recording.")
    if clock is None:
        return resampling.apply_rate(roles, is_start, [])
    is_start, times = resampling.sample_on_grid(roles, clock, is_start, times)
    segments = resampling.fit_rates(roles, clock, times, is_start)
    return resampling.apply_rate(roles, is_start, segments)


def _remove_event_rows(roles: ColumnRoles, rows: np.ndarray) -> np.ndarray:
    """Remove rows that have no measurement, but text in a column that is empty in other rows."""
    numbers = roles.table.numbers
    for column in roles.text_columns:
        is_event = ~np.isnan(numbers[:, column])
        if 2 * is_event.sum() < len(numbers):
            is_event[is_event] = np.isnan(numbers[is_event][:, roles.get_channels()]).all(axis=1)
            rows = rows[~is_event[rows]]
    roles.reading.skip_items(len(numbers) - len(rows), "row", "of events")
    return rows


def _name_recordings(table: Table, keys: list[int], is_start: np.ndarray) -> np.ndarray:
    """Name each recording by the columns that distinguish it, with a part number if needed."""
    cells = [table.get_text(column, is_start).to_pylist() for column in keys]
    cells = [column for column in cells if len(set(column)) > 1] or cells[:1]
    if unique := [column for column in cells if len(set(column)) == len(column)]:
        return np.array(unique[0], object)
    names = pd.Series(list(map(" ".join, zip(*cells, strict=True))))
    parts = names + " part " + (names.groupby(names).cumcount() + 1).astype(str)
    return names.mask(names.duplicated(keep=False), parts).to_numpy(object)


def resembles_frames(roles: ColumnRoles, y: np.ndarray, width: int, correlation: float) -> bool:
    """Whether the rows seem to be frames: few features, and a fast clock or long runs."""
    run_length = len(y) / (1 + np.count_nonzero(np.diff(y))) if y.dtype.kind == "i" else 0
    is_sequential = run_length > MIN_MEAN_RUN_LENGTH / 4 or correlation
    for times, unit in roles.clocks.values() if is_sequential and width <= 64 else ():
        steps = abs(np.diff(times[:1000]))
        step = np.median(steps[steps > 0]) * (steps > 0).mean() if (steps > 0).any() else 0
        if 0 < step * unit <= 0.2 if unit else 0 < step < 0.2 or step > 1:
            return True
    has_recordings = any(get_name_hint(roles.table.names[c]) == RECORDING for c in roles.unassigned)
    has_long_runs = run_length > 2 * MIN_MEAN_RUN_LENGTH and (has_recordings or correlation > 0.5)
    return bool(width <= 16 and has_long_runs)
