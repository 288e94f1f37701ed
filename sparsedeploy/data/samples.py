"""Assembly of the data files into one table with a sample in each row."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from sparsedeploy.data.formats.cells import Notation
from sparsedeploy.data.formats.clips import is_clip, read_clips
from sparsedeploy.data.formats.grid import check_shape
from sparsedeploy.data.layout import joins, paths, reshaping
from sparsedeploy.data.layout.parsed import CHANNEL, GENERATED, PATH, Table, concatenate_tables
from sparsedeploy.data.layout.preview import FilePreview
from sparsedeploy.data.layout.transposed import orient_table, read_needed_rows
from sparsedeploy.data.options import File
from sparsedeploy.data.record import IN_FILES, IN_LINES, ReaderState
from sparsedeploy.data.roles.columns import ColumnRoles
from sparsedeploy.data.roles.measurements import parse_measurements
from sparsedeploy.data.signals.annotations import append_annotations
from sparsedeploy.data.signals.sensors import join_sensor_column, join_sensor_files
from sparsedeploy.errors import require
from sparsedeploy.names import format_list, get_name_key, match_pattern, require_names
from sparsedeploy.task import ANOMALY

MAX_JOINED_FILES = 16  # more files are recordings, and not tables of different columns
TRUNCATED_FRAME_COUNT = 4


def read_samples(data: Sequence[File], reading: ReaderState) -> Table:
    """Read files and directories, with the columns of the sample sheet and of the paths."""
    raw, samples = reading.raw, reading.samples
    require(raw or not reading.annotations, "--annotations labels raw samples, so needs --window")
    sheet = joins.read_sheet(paths.require_path(samples), reading) if samples else None
    files = paths.expand_paths(data, reading)
    reading.source_files = [*map(Path, [*files, *filter(None, (samples, reading.annotations))])]
    is_unsupervised = reading.task == ANOMALY and not reading.label and reading.normal is None
    needs_label = reading.is_training and not (sheet or reading.annotations or is_unsupervised)
    if is_clip(files[0]):
        require(raw, f"{files[0]} holds the raw samples of a recording, so it needs --window")
        table = _append_file_columns(*_read_clip_files(files, reading), reading, needs_label)
        return joins.join_sheet(table, sheet, reading)

    tables, join_target = _read_tables(files, reading, sheet)
    parts = list(tables.values())
    may_join = (join_target or reading.joined) and not reading.has_frames
    if may_join and _have_different_columns(parts):
        return joins.join_sheet(joins.inner_join(parts, reading), sheet, reading)
    needs_label &= not any(part.find_columns(reading.label[:1]) for part in parts)
    parts = _align_columns(parts, reading)
    table = concatenate_tables(parts) if parts[1:] else parts[0]
    table = replace(table, source=format_list(files, 2)) if files[1:] else table
    row_counts = {file: len(part) for file, part in tables.items()}
    table = _append_file_columns(table, row_counts, reading, needs_label)
    is_labelled_by_path = needs_label and len(table.names) > len(parts[0].names)
    may_be_capture = reading.has_frames or is_labelled_by_path
    gestures = reshaping.number_gestures(parts, reading) if may_be_capture else None
    if gestures is not None and raw:
        numbers = {"gesture": list(map(str, range(gestures[-1] + 1)))}
        table = table.append_columns(Table.from_text("", GENERATED, numbers).take_rows(gestures))
        if sheet and reading.orientation == IN_LINES and len(sheet) == gestures[-1]:
            return table.append_columns(sheet.take_rows(gestures - 1))  # lines have no names
    elif gestures is not None and not table.find_columns(reading.inputs[:1]):
        channels = _find_gesture_channels(table, reading)
        table = reshaping.flatten_gestures(table, gestures, channels, reading)
    return joins.join_sheet(table, sheet, reading)


def _find_gesture_channels(table: Table, reading: ReaderState) -> list[int]:
    if not reading.is_training:  # the inputs are named aX_0, aY_0, and so on
        names = list(dict.fromkeys(name.rpartition("_")[0] or name for name in reading.inputs))
        channels = require_names(table.source, names, table.names)
        parse_measurements(table, channels, reading)
        return channels
    reasons = ColumnRoles(table, reading).get_exclusions()
    excluded = [column for column in reasons if table.names[column] and not table.origins[column]]
    reading.skipped += [f"{table.names[column]} ({reasons[column]})" for column in excluded]
    channels = [c for c, origin in enumerate(table.origins) if not origin and c not in reasons]
    require(channels, f"{table.source} has no column of measurements")
    return channels


def _read_clip_files(files: list[str], reading: ReaderState) -> tuple[Table, dict[str, int]]:
    """Return the concatenated frames, and each file's row count.

    In training without annotations the table has only the first frames of each file, which suffice
    to infer labels and folds. Its `lines` then index `reading.clip_frames`.
    """
    clips, is_truncated = read_clips(files), reading.is_training and not reading.annotations
    rates, channels = [clip.rate for clip in clips], list(clips[0].channels)
    reading.declared_rates = dict(zip(paths.get_relative_paths(files), rates, strict=True))
    reading.clip_frames = [clip.frames for clip in clips] if is_truncated else []
    frames = [clip.frames[: TRUNCATED_FRAME_COUNT if is_truncated else None] for clip in clips]
    row_counts = dict(zip(files, map(len, frames), strict=True))
    lines = np.repeat(np.arange(len(files)), list(row_counts.values()))
    notation = Notation.from_options(".", reading.missing)
    numbers = notation.mask_sentinels(np.concatenate(frames, dtype=float))
    table = Table.from_text(format_list(files, 2), "", {"": [""]}, notation)
    table = table.replace_cells(channels, numbers, None, lambda row, _: files[lines[row]])
    return replace(table, origins=[CHANNEL] * len(channels), lines=lines), row_counts


def _read_tables(
    files: list[str], reading: ReaderState, sheet: Table | None
) -> tuple[dict[str, Table], Table | None]:
    """Return tables with samples in rows, by path, and the table that the others join."""
    previews = {f: FilePreview.open_file(Path(f), reading, reading.expected_names) for f in files}
    first, row_count = previews[files[0]], sum(p.grid.max_rows for p in previews.values())
    check_shape("the data", row_count, width := len(first.header.names))
    has_frames, named = reading.has_frames, reading.named_columns
    may_be_sample_files = not has_frames and (len(files) > 1 or reading.orientation == IN_FILES)
    errors = [preview.header.error for preview in previews.values() if preview.header.error]
    min_line_width = reshaping.MIN_LINE_FRAMES * (len(reading.columns) or 2)
    has_line_recordings = has_frames and len(errors) == len(files) and width >= min_line_width
    if errors and not has_line_recordings:
        require(may_be_sample_files and width == 2, errors[0])

    key = first.find_id_column()
    reading.id = None if key is None else first.header.names[key]
    verbatim_names = [*reading.label, *reading.group_columns]
    verbatim_names += filter(None, sheet.names[:1] if sheet else ())
    is_single_source, tables = not (files[1:] or sheet or has_frames or reading.from_path), {}
    for file, preview in previews.items():
        verbatim = [key, *[0] * may_be_sample_files, *preview.find_columns(verbatim_names)]
        verbatim += [c for name in named for c in match_pattern(name, preview.header.names)]
        tables[file] = read_needed_rows(preview, verbatim, is_single_source)
    if has_line_recordings:
        return reshaping.reshape_line_recordings(tables, reading), None
    if may_be_sample_files and (rows := reshaping.reshape_sample_files(tables, reading)):
        return rows, None
    require(not errors, "".join(errors[:1]))
    if has_frames:
        rates = zip(paths.get_relative_paths(files), previews.values(), strict=True)
        reading.declared_rates = {name: p.header.rate for name, p in rates if p.header.rate}
        if reading.sensor and reading.is_training and reading.sensor != "none":
            tables[files[0]].require_column(reading.sensor)
        tables = {file: join_sensor_column(table, reading) for file, table in tables.items()}
        return join_sensor_files(tables, reading), None

    labelled = [table for table in tables.values() if table.find_columns(reading.label[:1])]
    is_join = labelled and _have_different_columns(list(tables.values()))
    join_target = sheet or (labelled[0] if is_join else None)
    for file, table in tables.items():
        other = join_target if len(files) <= MAX_JOINED_FILES and join_target is not table else None
        pivoted = reshaping.pivot_long_table(table, reading)
        tables[file] = pivoted or orient_table(previews[file], table, other, len(files) == 1)
    return tables, join_target


def _have_different_columns(tables: list[Table]) -> bool:
    names = [{n for c, n in enumerate(t.names) if t.is_data_column(c)} for t in tables[:2]]
    return 2 * len(names[0] & names[-1]) < max(map(len, names))


def _append_file_columns(
    table: Table, row_counts: dict[str, int], reading: ReaderState, needs_label: bool
) -> Table:
    """Append the --from-path fields, a column that identifies the file, and annotated labels."""
    files, counts = list(row_counts), list(row_counts.values())
    infers_label = needs_label and len(files) > 1 and not reading.from_path
    if infers_label and reading.label in ([], ["class"], ["label"]):
        reading.label = reading.label or ["class"]
        reading.from_path = paths.infer_path_pattern(files).replace("class", reading.label[0])
        reading.add_assumption(f"The paths give the classes: --from-path {reading.from_path!r}.")
    pattern, is_training = reading.from_path, reading.is_training
    columns = paths.extract_fields(files, pattern, is_training) if pattern else {}
    reading.label = reading.label or sorted(columns.keys() & {"label", "class"})[-1:]
    for name in [name for name in columns if table.find_columns([name])]:
        require(not is_training, f"--from-path repeats the column {name!r} of {table.source}")
        del columns[name]
    origins = ["nominal" if infers_label and name in reading.label else PATH for name in columns]
    file_names = paths.get_relative_paths(files)
    if files[1:] or reading.has_frames:
        is_taken = table.find_columns(["file"]) or "file" in columns
        columns["data file" if is_taken else "file"] = file_names
    if columns:
        fields = Table.from_text(table.source, PATH, columns)
        fields = replace(fields, origins=[*origins, GENERATED][: len(columns)])
        table = table.append_columns(fields.take_rows(np.repeat(np.arange(len(files)), counts)))
    if not reading.annotations:
        return table
    slices = [slice(*bounds) for bounds in pairwise(np.cumsum([0, *counts]))]
    return append_annotations(table, dict(zip(file_names, slices, strict=True)), reading)


def _align_columns(tables: list[Table], reading: ReaderState) -> list[Table]:
    """Give the tables equal columns. Text columns that some tables lack are excluded."""
    if all(table.names == tables[0].names for table in tables):
        return tables
    shared = set(tables[0].names).intersection(*(table.names for table in tables)) - {""}
    names: dict[str, str] = {}
    for table in tables:
        is_numeric = np.isfinite(table.numbers).any(axis=0)
        for name, has_numbers in zip(table.names, is_numeric, strict=True):
            if name in shared or (name and has_numbers):
                names.setdefault(name if name in shared else get_name_key(name), name)
            elif name:
                reading.skipped.append(f"{name} (text in some files only)")
    return [table.select_names(list(names.values())) for table in tables]
