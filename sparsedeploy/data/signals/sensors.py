"""Joining of several sensors by time, from separate files or from a table's sensor column."""

import posixpath
import re
from dataclasses import replace

import numpy as np
import pandas as pd

from sparsedeploy.data.hints import RECORDING, SENSOR_COLUMN, SENSOR_NAME, SUBJECT, get_name_hint
from sparsedeploy.data.layout.parsed import Table, concatenate_tables
from sparsedeploy.data.layout.paths import extract_fields, get_stem
from sparsedeploy.data.record import ReaderState
from sparsedeploy.data.roles.columns import EMPTY, ColumnRoles
from sparsedeploy.data.signals import timebase
from sparsedeploy.errors import require
from sparsedeploy.names import format_list, match_pattern

MAX_SENSORS = 16


def join_sensor_files(tables: dict[str, Table], reading: ReaderState) -> dict[str, Table]:
    """Join each recording's files. The keys are paths, from which the sensor's name is removed."""
    recordings: dict[str, dict[str, str]] = {}
    for path, sensor in _find_file_sensors(tables, reading.from_path or "").items():
        stem = re.sub(rf"{re.escape(sensor)}[-_ .]?([\d.]+Hz)?", "", get_stem(path), count=1)
        key = posixpath.join(posixpath.dirname(path), stem.strip("-_ .") or "sensors")
        recordings.setdefault(key, {})[sensor] = path
    if sum(map(len, recordings.values())) < len(tables) or len(recordings) == len(tables):
        return tables
    joined = {}
    for key, paths in recordings.items():
        if reading.from_path and not extract_fields([key], reading.from_path, must_match=False):
            key = min(paths.values())
        joined[key] = _join_by_time({sensor: tables[paths[sensor]] for sensor in paths}, reading)
    return joined


def _find_file_sensors(tables: dict[str, Table], pattern: str) -> dict[str, str]:
    """Return each file's sensor name; empty if there are none. `pattern` is --from-path."""
    if "{sensor}" in pattern:
        sensors = extract_fields(list(tables), pattern, must_match=False).get("sensor", [])
        return dict(zip(tables, sensors, strict=False))
    stems = {path: get_stem(path) for path in tables}
    matches = {path: match[0] for path in tables if (match := SENSOR_NAME.search(stems[path]))}
    if len(matches) == len(tables):
        return matches
    directories = pd.Series(stems).groupby(posixpath.dirname).agg(tuple)
    if directories.nunique() > 1 or len(names := directories.iloc[0]) < 2:
        return {}
    columns = [set(table.names) for table in list(tables.values())[: len(names)]]
    is_disjoint = 2 * len(set.intersection(*columns)) < min(map(len, columns)) + 1
    if is_disjoint and (matches or len(set(map(frozenset, columns))) == len(names)):
        return stems
    require(
        not re.search(r"/\*(\.\w+)?$", pattern) or any(re.search(r"\d", name) for name in names),
        f"each directory has the files {format_list(names, 4)}; in --from-path {pattern!r}, "
        "replace the last * by {sensor} if they were recorded together, or else by {subject}",
    )
    return {}


def join_sensor_column(table: Table, reading: ReaderState) -> Table:
    """If a column names each row's sensor, return the table with all sensors in each row."""
    if (column := _find_sensor_column(table, reading)) is None:
        return table
    reading.sensor = table.names[column]
    codes, sensors = table.factorize_column(column)
    table, recordings = table.drop_names([reading.sensor]), []
    keys = [
        table.factorize_column(c)[0]
        for c, name in enumerate(table.names)
        if name in reading.group_columns or get_name_hint(name) in (SUBJECT, RECORDING)
    ]
    for _, rows in pd.Series(np.arange(len(table))).groupby([*keys, 0 * codes], sort=False):
        parts = {name: rows[codes[rows] == code].to_numpy() for code, name in enumerate(sensors)}
        for name, indices in parts.items():
            require(len(indices), f"{table.locate(rows.iloc[0], 0)}: the recording lacks {name!r}")
        recordings.append(_join_by_time({n: table.take_rows(i) for n, i in parts.items()}, reading))
    table = concatenate_tables([part.select_names(recordings[0].names) for part in recordings])
    return replace(table, lines=np.arange(len(table)))


def _find_sensor_column(table: Table, reading: ReaderState) -> int | None:
    if reading.sensor:
        return table.find_column(reading.sensor)
    assigned = table.find_columns([*reading.label, *reading.group_columns])
    assigned += [c for name in reading.named_columns for c in match_pattern(name, table.names)]
    preview = table.take_rows(np.arange(min(len(table), 100_000)))
    for column, name in enumerate(table.names):
        is_named = SENSOR_COLUMN.fullmatch(name)
        if column in assigned or not (is_named or np.isinf(table.numbers[0, column])):
            continue
        codes, levels = preview.factorize_column(column)
        if not 1 < len(levels) <= min(MAX_SENSORS, len(preview) / 8) or not all(levels):
            continue
        is_interleaved = 8 * np.count_nonzero(np.diff(codes)) > len(codes)
        is_text = np.isinf(preview.numbers[:, column]).all()
        if all(map(SENSOR_NAME.search, levels)) or (is_named and is_text and is_interleaved):
            return column
        is_cyclic = 2 * np.count_nonzero(np.diff(codes)) > len(codes) and not reading.folds
        is_numeric = re.search(r"\d[.,]\d", levels[0])
        require(
            not is_cyclic or is_numeric or get_name_hint(name) in (SUBJECT, RECORDING),
            f"the rows of {table.source} alternate between {format_list(list(levels), 4)} in "
            f"{name!r}; pass --sensor {name!r} to join them by time, --recording {name!r} if they "
            f"are separate recordings, or --drop {name!r}",
        )
    return None


def _join_by_time(tables: dict[str, Table], reading: ReaderState) -> Table:
    """Return the rows of the fastest sensor, with the latest values of the other sensors.

    Rows at which some sensor has no recent value are removed. Sensors without clocks are joined by
    row index.
    """
    source = " + ".join(dict.fromkeys(table.source for table in tables.values()))
    roles = {sensor: ColumnRoles(tables[sensor], reading) for sensor in sorted(tables)}
    times = _align_clocks(source, roles)
    periods = {name: np.median(np.diff(times[name][:10_000], append=np.inf)) for name in times}
    fastest = next(name for name in periods if periods[name] <= 1.02 * min(periods.values()))
    grid, is_complete, rows = times[fastest], np.ones(len(times[fastest]), bool), {}
    for sensor, sensor_times in times.items():
        order = np.argsort(sensor_times, kind="stable")
        latest = timebase.find_latest_rows(sensor_times[order], grid, periods[fastest])
        rows[sensor] = np.arange(len(grid)) if sensor == fastest else order[latest]
        max_age = timebase.BREAK_RATIO * timebase.measure_tick(sensor_times) or np.inf
        is_complete &= (latest >= 0) & (grid - sensor_times[rows[sensor]] <= max_age)
    require(is_complete.any(), f"the sensors in {source} have no time range in common")
    if not is_complete.all():
        reading.skipped.append("the samples at which some sensor has no value")

    channels = {sensor: sensor_roles.get_channels() for sensor, sensor_roles in roles.items()}
    names = [tables[sensor].names[c] for sensor, columns in channels.items() for c in columns]
    base = roles[fastest]
    shared = [c for c in range(len(base.table.names)) if c not in channels[fastest]]
    joined = base.table.select_columns([c for c in shared if base.reasons.get(c) != EMPTY])
    joined = joined.take_rows(is_complete)
    for sensor, columns in channels.items():
        part = tables[sensor].take_rows(rows[sensor][is_complete])
        prefix = f"{sensor}_" * (len(set(names)) < len(names))
        labels = [c for c in roles[sensor].labels if part.names[c] not in joined.names]
        prefixed = [prefix + part.names[c] for c in columns] + [part.names[c] for c in labels]
        part = replace(part.select_columns(columns + labels), names=prefixed)
        joined = joined.append_columns(part)
    sensors = format_list(list(roles))
    reading.add_assumption(f"Joined the sensors {sensors} at the sample times of {fastest}.")
    return replace(joined, lines=np.arange(len(joined)))


def _align_clocks(source: str, roles: dict[str, ColumnRoles]) -> dict[str, np.ndarray]:
    """Return each sensor's sample times, in a common unit."""
    clocks = {sensor: sensor_roles.choose_clock() for sensor, sensor_roles in roles.items()}
    if None in clocks.values():
        lengths = {len(sensor_roles.table) for sensor_roles in roles.values()}
        require(len(lengths) == 1, f"{source} differ in length, and need a --clock to be joined")
        return dict.fromkeys(roles, np.arange(lengths.pop(), dtype=float))
    # Clocks of different names may have different origins, so prefer one that all sensors have.
    name = next(roles[sensor].table.names[c] for sensor, c in clocks.items() if c is not None)
    same_name = {sensor: roles[sensor].table.find_column(name) for sensor in roles}
    if all(column in roles[sensor].clocks for sensor, column in same_name.items()):
        clocks = same_name
    parsed = {sensor: roles[sensor].clocks[c] for sensor, c in clocks.items() if c is not None}
    has_units = all(unit for _, unit in parsed.values())
    times = {}
    for sensor, (values, unit) in parsed.items():
        values = timebase.smooth_clock(values)
        require(
            (np.diff(values) >= -timebase.BREAK_RATIO * timebase.measure_tick(values)).all(),
            f"the clock of {sensor!r} in {source} runs backwards, so it cannot be joined by time; "
            "sort the rows, or name the column that separates recordings with --recording",
        )
        times[sensor] = values * (unit if has_units else 1)
    return times
