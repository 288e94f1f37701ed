"""Labels given as intervals of time, as Audacity, ELAN and Label Studio export them."""

import csv
import posixpath
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, product, zip_longest
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from sparsedeploy.data.formats.cells import Notation, choose_decimal_mark
from sparsedeploy.data.formats.delimited import TextGrid
from sparsedeploy.data.formats.grid import check_limit
from sparsedeploy.data.formats.opening import open_grid
from sparsedeploy.data.hints import split_words
from sparsedeploy.data.layout.parsed import SHEET, Table
from sparsedeploy.data.layout.paths import get_stem, require_path
from sparsedeploy.data.options import DECIMAL_MARKS
from sparsedeploy.data.record import ReaderState
from sparsedeploy.data.roles.clocks import parse_clock
from sparsedeploy.data.roles.columns import ColumnRoles
from sparsedeploy.data.signals.timebase import fit_period, infer_unit, smooth_clock
from sparsedeploy.errors import InputError, require
from sparsedeploy.names import get_name_key

MAX_ANNOTATION_BYTES, MAX_INTERVALS, MAX_ANNOTATION_COLUMNS = 16 * 2**20, 100_000, 100
# The fraction of a log that intervals must span for their unit to be plausible.
MIN_SPAN = 0.25
BACKGROUND = "none"
_START, _END = r"\b(start|begin|onset|from)", r"\b(end|stop|offset|to)\b"
_DURATION = r"\b(duration|dur|length)\b"
_UNIT_ADVICE = "name the columns start_sample and end_sample, or start_ms and end_ms"
_LABEL = r"label|class|activity|annotation|event|description|trial type"


def append_annotations(table: Table, file_rows: dict[str, slice], reading: ReaderState) -> Table:
    """Append the label column. `file_rows` maps each data file to its rows of `table`."""
    path = require_path(reading.annotations or "")
    annotations = _read_annotations(path, reading)
    start_column, end_column, label_column, key_columns = _find_columns(annotations, reading)
    starts, unit = parse_clock(annotations, start_column)
    ends, end_unit = parse_clock(annotations, end_column)
    ends = ends * (end_unit / unit if unit and end_unit else 1)
    if re.search(_DURATION, split_words(annotations.names[end_column])):
        ends, unit = starts + ends, unit or end_unit
    if not (is_valid := starts <= ends).all():
        row = int(is_valid.argmin())
        cell = annotations.describe_cell(row, start_column if np.isnan(starts[row]) else end_column)
        raise InputError(f"{cell}; expected two times, the end at or after the interval's start")
    codes, classes = annotations.factorize_column(label_column)
    spellings = {get_name_key(name).rstrip(".") for name in classes}
    require(len(spellings) == len(classes), f"{path} spells a class in two ways: {[*classes]}")
    keys = [annotations.factorize_column(column) for column in key_columns]
    key_rows = list(zip(*(levels[key_codes] for key_codes, levels in keys), strict=True))
    selections = _match_files(annotations, key_rows, list(file_rows))
    roles, row_codes = ColumnRoles(table, reading), np.full(len(table), len(classes))
    clock, start_name = roles.choose_clock(), split_words(annotations.names[start_column])
    is_index = re.search("sample|index|idx|frame|row", start_name)
    is_integer = not unit and not (np.append(starts, ends) % 1).any()
    for (file, rows), selected in zip(file_rows.items(), selections, strict=True):
        if not len(selected):
            continue
        times, clock_unit = _get_sample_times(roles, clock, file, rows)
        bounds, edges = np.array([starts[selected], ends[selected]]), None
        if not is_index and (clock_unit or not is_integer):
            require(clock_unit, f"the intervals in {path} are times, so the data needs --rate")
            edges = _find_edges(path, bounds, unit, times, clock_unit, is_integer, reading)
        if edges is None:
            # HAPT and MATLAB count from 1 and include the end, so adjacent intervals differ by 1.
            is_inclusive = (starts[1:] - ends[:-1] == 1).any() and not np.isin(starts, ends).any()
            edges = bounds.astype(int) + is_inclusive * (np.array([[0], [1]]) - (starts.min() > 0))
            reading.add_assumption(f"The intervals in {path.name} are sample indices.")
        for row, first, stop in zip(selected, *edges.clip(0), strict=True):
            interval = row_codes[rows][first : max(stop, first + 1)]
            if np.isin(interval[1:-1], (codes[row], len(classes)), invert=True).any():
                cell = annotations.describe_cell(row, label_column)
                raise InputError(f"{cell}, whose interval overlaps one with another label")
            interval[:] = codes[row]
    require((row_codes < len(classes)).any(), f"no interval in {path} lies within {table.source}")
    if len(classes) == 1 and reading.is_training:
        reading.background = BACKGROUND
        reading.add_assumption(f"Samples outside the intervals have the class {BACKGROUND!r}.")
    reading.label = reading.label or ["label"]
    column = {reading.label[0]: [*classes, reading.background]}
    labels = Table.from_text(str(path), SHEET, column).take_rows(row_codes)
    return table.drop_names(column).append_columns(labels)


def _read_annotations(path: Path, reading: ReaderState) -> Table:
    grid = TextGrid(path) if path.suffix.lower() not in (".xlsx", ".xls", ".parquet") else None
    check_limit(path, grid.byte_count if grid else 0, MAX_ANNOTATION_BYTES, "bytes")
    text = "".join(grid.iter_lines()) if grid else ""
    if not re.search(r'"start"+ ?:', text):
        return _read_interval_table(path, reading)
    # Label Studio: a list of tasks as JSON, or as CSV with JSON in a cell.
    check_limit(path, text.count("[") + text.count("{"), 10**6, "lists and objects")
    try:
        is_json = text.lstrip().startswith("[")
        tasks = msgspec.json.decode(text) if is_json else csv.DictReader(text.splitlines())
        rows = [row for task in tasks for row in _iter_task_intervals(task)]
    except (msgspec.DecodeError, csv.Error, RecursionError) as error:
        raise InputError(f"{path} is not a readable Label Studio export ({error})") from None
    check_limit(path, len(rows), MAX_INTERVALS, "intervals")
    require(rows, f"{path} holds no interval with a start, an end and a label")
    columns = pd.DataFrame(rows, columns=["file", "start", "end", "label"]).to_dict("list")
    return Table.from_text(str(path), "", columns)


def _read_interval_table(path: Path, reading: ReaderState) -> Table:
    """Rows without a digit are headers or comments. Audacity's frequency rows start with \\."""
    grid = open_grid(path, ReaderState(), ())
    check_limit(path, grid.max_rows - 2, MAX_INTERVALS, "intervals")
    records = []
    for record in filter(any, grid.iter_records()):
        check_limit(path, len(record), MAX_ANNOTATION_COLUMNS, "columns of annotations")
        records.append(list(map(str.strip, record)))
    number_counts = [sum(bool(re.match(r"[-.]?\d", cell)) for cell in row) for row in records]
    first = next((index for index, count in enumerate(number_counts) if count > 1), -1)
    require(first >= 0, f"{path} holds no interval with a start, an end and a label")
    headers = [i for i, row in enumerate(records) if re.search(_START, split_words(" ".join(row)))]
    first = min([first, *(index + 1 for index in headers)])
    while first and number_counts[first - 1] and len(records[first - 1]) == len(records[first]):
        first -= 1  # an interval with an invalid time, which must not pass for a header
    header = dict(enumerate(records[first - 1] if first else ()))
    rows = [row for row in records[first:] if row[0] != "\\" and re.search(r"\d", "".join(row))]
    columns = enumerate(zip_longest(*rows, fillvalue=""))
    cells = {header.get(index) or f"column {index + 1}": list(column) for index, column in columns}
    decimal = grid.decimal or DECIMAL_MARKS.get(str(reading.decimal))
    decimal = decimal or choose_decimal_mark(grid.name, rows[:200], grid.separator, "")
    table = Table.from_text(grid.name, "", cells, Notation(decimal))
    return replace(table, locate=lambda row, c: f"{path}: interval {row + 1}, {table.names[c]!r}")


def _iter_task_intervals(task: Any) -> Iterator[tuple[str, ...]]:
    """Yield (file, start, end, label) for each labelled region of a Label Studio task."""
    file, regions, pending = "", [], [task]
    while pending:
        if isinstance(node := pending.pop(0), dict):
            regions += [node] * ({"start", "end"} <= node.keys())
            pending += [node[key] for key in node if key not in ("predictions", "drafts")]
        elif isinstance(node, list):
            pending += node
        elif isinstance(node, str) and node.startswith("[{"):
            pending.append(msgspec.json.decode(node))
        elif isinstance(node, str) and re.search(r"(?i)\.(csv|tsv|txt|wav|json)$", node):
            file = file or node
    for region in regions:
        for key, labels in region.items():
            if key.endswith("labels") and isinstance(labels, list) and labels:
                yield file, str(region["start"]), str(region["end"]), str(labels[0])


def _find_columns(table: Table, reading: ReaderState) -> tuple[int, int, int, list[int]]:
    """Return the start, end and label columns, and those that may identify the file."""
    names = list(map(split_words, table.names))
    filled = np.flatnonzero(~np.isnan(table.numbers).all(axis=0)).tolist()
    start, end = ([c for c in filled if re.search(form, names[c])] for form in (_START, _END))
    end += [c for c in filled if re.search(_DURATION, names[c])]
    times = {column: parse_clock(table, column)[0] for column in filled}
    times = {column: t for column, t in times.items() if np.isfinite(t).mean() > 0.5}

    def score_pair(pair: tuple[int, int]) -> tuple:
        starts, ends = map(times.__getitem__, pair)
        return 2 * len(set(starts)) > len(table), (starts[1:] >= ends[:-1]).sum(), len(set(starts))

    # Without names, the start and the end are the pair of columns with the fewest overlaps.
    pairs = [
        (a, b)
        for a, b in combinations(list(times)[:16], 2)
        if not (times[a] > times[b]).any()
        if (times[a] < times[b]).any() or (b == a + 1 and len(times) < 4)
    ]
    best_pair = max(pairs, key=score_pair, default=(0, 0))
    first, last = (start[0], end[0]) if start and end else best_pair
    others = [column for column in filled if column not in (first, last, *start, *end)]
    require(first != last and others, f"{table.source} needs the columns start, end and label")
    named = table.find_columns(reading.label) + [c for c in others if re.search(_LABEL, names[c])]
    trailing = [c for c in others if c > last and c not in times]
    label = (named or trailing[-1:] or [c for c in others if c < first][-1:] or others[-1:])[0]
    keys = [c for c in others if c != label and (c < first or c not in times)]
    return first, last, label, keys


def _match_files(table: Table, keys: list[tuple[str, ...]], files: list[str]) -> list[np.ndarray]:
    """Return each file's annotation rows. A key is the end of its path, or its name's numbers."""
    codes, distinct_keys = pd.factorize(pd.Series(keys or [()] * len(table)))

    def is_match(key: tuple[str, ...], file: str) -> bool:
        stem, numbers = get_stem(file), [int(cell) for cell in key if cell.isdecimal()]
        for cell in key:
            parent = posixpath.basename(posixpath.dirname(cell := cell.replace("\\", "/")))
            # Label Studio prefixes an uploaded file's name with eight hexadecimal digits.
            name = re.sub(r"^[0-9a-f]{8}-", "", get_stem(cell))
            is_other_directory = parent in directories and f"/{parent}/" not in f"/{file}"
            is_joined_directory = stem == "sensors" and name in file.split("/")
            if (name == stem and not is_other_directory) or is_joined_directory:
                return True
        return bool(numbers) and numbers == list(map(int, re.findall(r"\d+", stem)))[: len(numbers)]

    directories = {posixpath.basename(posixpath.dirname(file)) for file in files} - {""}
    matches = np.array([[is_match(key, file) for key in distinct_keys] for file in files])
    has_file_names = any("." in "".join(key) for key in distinct_keys[1:])
    if len(files) == 1 and not (matches.any() or has_file_names):
        return [np.arange(len(table))]
    require(
        matches.any() and matches.sum(axis=0).max() == 1,
        f"{table.source} needs a column that names one data file in each row, as {files[0]!r}",
    )
    return [np.flatnonzero(is_matched[codes]) for is_matched in matches]


def _get_sample_times(
    roles: ColumnRoles, clock: int | None, file: str, rows: slice
) -> tuple[np.ndarray, float]:
    """Return a file's sample times, and their unit in seconds, or 0 if that is unknown."""
    reading, indices = roles.reading, np.arange(rows.stop - rows.start, dtype=float)
    rate = reading.rate or reading.declared_rates.get(file)
    if clock is not None:
        values, unit = roles.clocks[clock]
        times = smooth_clock(values[rows])
        if (period := fit_period(times[:1000])) > 0:
            require((np.diff(times) >= 0).all(), f"--annotations needs increasing times in {file}")
            return times, unit or infer_unit(roles.table.names[clock], times, period, rate)
    rate = rate or reading.model_rate
    return indices, 1 / rate if rate else 0


def _find_edges(
    path: Path,
    bounds: np.ndarray,
    unit: float | None,
    times: np.ndarray,
    clock_unit: float,
    is_integer: bool,
    reading: ReaderState,
) -> np.ndarray | None:
    """Return the row indices of `bounds`, or None if they are sample indices themselves.

    Times are readings of the log's clock, or offsets from its first sample. Without a `unit`, the
    first interpretation is used under which all intervals end within the log. Other integers are
    indices or milliseconds, whichever span more of the log.
    """
    period, margin = np.ptp(times) / max(len(times) - 1, 1), 0.1 * np.ptp(times)
    scales = [unit / clock_unit] if unit else [1 / clock_unit, 1]
    for scale, origin in product(scales[: 1 if period == 1 and not times[0] else 2], (0, times[0])):
        candidate = bounds * scale + origin
        if times[0] - margin <= candidate.min() and candidate.max() <= times[-1] + margin:
            require(
                not (is_integer and scale != scales[0] and bounds.max() <= len(times) + 1),
                f"the integers in {path} may be sample indices or clock readings; {_UNIT_ADVICE}",
            )
            return np.searchsorted(times, candidate - period / 100)
    duration = np.ptp(times) * clock_unit
    index_span, millisecond_span = bounds.max() / (len(times) + 1), bounds.max() / 1000 / duration
    spans = [span for span in (index_span, millisecond_span / 1.01) if span <= 1]
    require(
        is_integer and spans,
        f"the intervals in {path} end at {bounds.max():g}, but the data has {len(times):,} samples "
        f"over {duration:g} s",
    )
    require(
        not MIN_SPAN < min(spans) < 0.98 * max(spans),
        f"the integers in {path} may be sample indices or milliseconds; {_UNIT_ADVICE}",
    )
    if max(spans) != index_span:
        reading.add_assumption(f"The intervals in {path.name} are milliseconds.")
        return np.searchsorted(times, times[0] + bounds / 1000 / clock_unit - period / 100)
    return None
