"""Layouts whose rows are not samples.

These are a file for each sample, long tables, a recording in each line, and serial monitor
captures, which have a frame in each row and a blank line after each gesture.
"""

import posixpath
import re
from dataclasses import replace
from itertools import groupby, product

import numpy as np
import pandas as pd

from sparsedeploy.data import hints
from sparsedeploy.data.hints import FEATURE_KEY, SPECTRAL_AXIS, get_name_hint, split_words
from sparsedeploy.data.layout.parsed import SAMPLE_METADATA, Table
from sparsedeploy.data.layout.paths import get_relative_paths, get_stem
from sparsedeploy.data.markers import match_marker
from sparsedeploy.data.record import IN_FILES, IN_LINES, IN_LONG_FORM, ReaderState
from sparsedeploy.errors import require
from sparsedeploy.names import format_count, format_list, get_name_key

MIN_LINE_FRAMES, MIN_FILE_FEATURES = 8, 5


def reshape_sample_files(tables: dict[str, Table], reading: ReaderState) -> dict[str, Table] | None:
    """Return a one-row table for each file if each file is one sample, and else None."""
    first = next(iter(tables.values()))
    if reading.folds:
        key = first.find_column(reading.feature_names) if reading.orientation == IN_FILES else None
    else:
        key = _find_file_key(list(tables.values()), reading)
    is_optional = bool(reading.samples or reading.label)  # the columns may be samples
    if key is None or _find_value_column(first, {key}, reading, is_optional) is None:
        return None
    reading.orientation, reading.feature_names, reading.id = IN_FILES, first.names[key], "sample"
    rows = {}
    for (path, table), name in zip(tables.items(), get_relative_paths(list(tables)), strict=True):
        key = table.require_column(reading.feature_names)
        value = _find_value_column(table, {key}, reading) or 0
        sample = Table.from_text(path, SAMPLE_METADATA, {"sample": [posixpath.splitext(name)[0]]})
        features = _pivot_values(table, np.zeros(len(table), int), key, value, reading)
        rows[path] = replace(sample.append_columns(features), notation=table.notation)
    return rows


def _find_file_key(tables: list[Table], reading: ReaderState) -> int | None:
    """Return the column that lists the same features in every file: an axis, or feature names."""
    table = tables[0]
    has_label = table.find_columns(reading.label)
    if len(tables) < 2 or has_label or reading.values == "none" or len(table) < MIN_FILE_FEATURES:
        return None
    for column, name in enumerate(table.names[:2]):
        words, values = split_words(name), table.numbers[:, column]
        if (other_column := tables[1].find_column(name)) is None:
            continue
        is_monotonic = np.isfinite(values).all() and abs(np.sign(np.diff(values)).mean()) == 1
        if is_monotonic and SPECTRAL_AXIS.search(words):
            return column
        if not (is_monotonic or np.isinf(values).mean() > 0.5 or FEATURE_KEY.fullmatch(words)):
            continue
        keys = table.factorize_column(column)[1]
        other_keys = tables[1].factorize_column(other_column)[1]
        common_keys = set(map(get_name_key, keys)).intersection(map(get_name_key, other_keys))
        is_unassigned = not (get_name_hint(name) or hints.TIME_WORD.search(words))
        is_pair = is_unassigned and column == 0 and len(table.names) == 2
        has_quantity = any(match_marker("value column", other) for other in table.names)
        is_key = FEATURE_KEY.fullmatch(words) or (words == "name" and has_quantity)
        if (is_key or is_pair or reading.values) and len(common_keys) > 0.9 * len(table):
            return column
    return None


def pivot_long_table(table: Table, reading: ReaderState) -> Table | None:
    """Return a row for each sample if each row holds one feature of one sample, and else None."""
    if reading.values == "none" or (reading.folds and reading.orientation != IN_LONG_FORM):
        return None
    names = {c: split_words(n) for c, n in enumerate(table.names[:100]) if n not in reading.label}
    keys = [c for c in names if FEATURE_KEY.fullmatch(names[c])]
    keys += [c for c in names if SPECTRAL_AXIS.search(names[c])]
    id_hints = hints.SAMPLE, hints.SUBJECT
    ids = [c for hint in id_hints for c in names if get_name_hint(table.names[c]) == hint]
    for sample, key in product(ids, keys):
        sample_codes, samples = table.factorize_column(sample)
        key_codes, features = table.factorize_column(key)
        pair_count = len(pd.unique(sample_codes * len(features) + key_codes))
        if len(samples) < 2 or 2 * pair_count < len(samples) * max(len(features), 3):
            continue  # samples and features are not crossed
        is_named = (samples[sample_codes] != "") & (features[key_codes] != "")
        rows = table.take_rows(is_named)
        sample_codes = rows.factorize_column(sample)[0]
        firsts = np.unique(sample_codes, return_index=True)[1]
        constant = [
            column
            for column in range(len(table.names))
            if ((codes := rows.factorize_column(column)[0]) == codes[firsts][sample_codes]).all()
        ]
        if not len(rows) or set(table.find_columns(reading.label)) - {*constant}:
            continue
        if (value := _find_value_column(rows, {key, *ids, *constant}, reading)) is None:
            continue
        reading.skip_items(len(table) - len(rows), "row", "without a sample or a feature name")
        reading.orientation, reading.id = IN_LONG_FORM, table.names[sample]
        metadata = rows.take_rows(firsts).select_columns(constant)
        metadata = replace(metadata, origins=[SAMPLE_METADATA] * len(constant))
        return metadata.append_columns(_pivot_values(rows, sample_codes, key, value, reading))
    return None


def _find_value_column(
    table: Table, excluded: set[int], reading: ReaderState, is_optional: bool = False
) -> int | None:
    """Return the --values column, the only numeric one, or the only one named as a quantity."""
    if reading.values:
        return table.require_column(reading.values)
    is_numeric = np.isfinite(table.numbers).any(axis=0)
    columns = [
        column
        for column, name in enumerate(table.names)
        if is_numeric[column] and column not in excluded
        if len(table.names) == 2
        or not (get_name_hint(name) or match_marker("column of features", name) == "description")
    ]
    quantities = [c for c in columns if match_marker("value column", table.names[c])]
    if len(candidates := quantities or columns) == 1:
        if columns[1:]:
            reading.values = table.names[candidates[0]]
            reading.add_assumption(f"The values are the column {reading.values!r} (--values).")
        return candidates[0]
    require(
        is_optional or not columns,
        f"{table.source} seems to hold one feature of a sample in each row; choose among "
        f"{format_list([repr(table.names[c]) for c in candidates])} with --values, or pass "
        "--values=none if each row is a sample",
    )
    return None


def _pivot_values(
    table: Table, sample_codes: np.ndarray, key: int, value: int, reading: ReaderState
) -> Table:
    """Return the samples-by-features table of `value`. Replicates are averaged.

    A detection-limit marker such as Undetermined is retained only if no replicate has a number.
    """
    feature_codes, levels = table.factorize_column(key)
    names = levels.tolist()
    if np.isfinite(axis := table.numbers[:, key]).all():  # rename 9.0E+02 and 1,000.5 by value
        for index, x in enumerate(axis[np.unique(feature_codes, return_index=True)[1]]):
            if not (re.fullmatch(r"\d+(\.\d*)?", names[index]) and float(names[index]) == x):
                names[index] = f"{x:.12g}"
    shape, values = (sample_codes.max() + 1, len(names)), table.numbers[:, value]
    cells = np.ravel_multi_index((sample_codes, feature_codes), shape)
    is_number = np.isfinite(values)
    counts = np.bincount(cells[is_number], minlength=np.prod(shape))
    with np.errstate(invalid="ignore"):
        numbers = np.bincount(cells[is_number], values[is_number], len(counts)) / counts
    codes, source_rows = np.zeros(len(counts), np.int32), np.zeros(len(counts), int)
    source_rows[cells] = np.arange(len(table))
    for row in np.flatnonzero(np.isinf(values)):
        code, cell = table.codes[row, value], cells[row]
        if not (counts[cell] and match_marker("cell", table.strings[code].as_py())):
            numbers[cell], codes[cell], source_rows[cell] = np.inf, code, row
    if counts.max() > 1:
        reading.add_assumption("Replicate values of one sample and feature were averaged.")
    numbers, codes, rows = (array.reshape(shape) for array in (numbers, codes, source_rows))
    return table.replace_cells(names, numbers, codes, lambda r, c: table.locate(rows[r, c], value))


def reshape_line_recordings(tables: dict[str, Table], reading: ReaderState) -> dict[str, Table]:
    """Return frames for headerless files with one recording in each line.

    Either each file of a directory is one axis, or each line interleaves the --columns.
    """
    reading.orientation, recordings, channels = IN_LINES, {}, list(reading.columns)
    if len(tables) == 1 or not all(hints.AXIS_NAME.search(get_stem(path)) for path in tables):
        for path, table in tables.items():
            require(
                channels and len(table.names) % len(channels) == 0,
                f"{table.source} has no header and {len(table.names)} values in each line; name "
                "the channels of one frame with --columns A,B,..., whose count must divide that",
            )
            recordings[path] = _build_frames(table, table.get_finite_numbers(), channels)
        return recordings
    for directory, group in groupby(sorted(tables, key=posixpath.split), posixpath.dirname):
        paths = list(group)
        axes, stems = [tables[path] for path in paths], [get_stem(path) for path in paths]
        shapes = {axis.numbers.shape for axis in axes}
        require(len(shapes) == 1, f"the axis files {format_list(paths, 4)} differ in shape")
        suffix = posixpath.commonprefix([stem[::-1] for stem in stems])[::-1]  # such as _train
        numbers = np.stack([axis.get_finite_numbers() for axis in axes], axis=2)
        channels = [stem.removesuffix(suffix) for stem in stems]
        reading.add_assumption(f"Each of the files {format_list(channels)} is one channel.")
        recordings[posixpath.join(directory, "axes")] = _build_frames(axes[0], numbers, channels)
    return recordings


def _build_frames(table: Table, numbers: np.ndarray, channels: list[str]) -> Table:
    frames = numbers.reshape(-1, len(channels))
    rows = np.arange(len(frames)) // (len(frames) // len(table))
    reshaped = table.replace_cells(channels, frames, None, lambda r, _: table.locate(rows[r], 0))
    return replace(reshaped, lines=reshaped.lines + rows)  # a skipped line ends a recording


def number_gestures(tables: list[Table], reading: ReaderState) -> np.ndarray | None:
    """Return each row's gesture number, or None if blank lines do not delimit gestures."""
    runs = []
    for table in tables:
        steps = np.diff(table.lines)  # some programs put a blank line after every row
        runs.append(np.diff([-1, *np.flatnonzero(steps > steps.min(initial=2)), len(table) - 1]))
    lengths, counts = np.unique(np.concatenate(runs), return_counts=True)
    if not reading.gesture_length:
        if 2 * counts.max() > counts.sum() > len(tables) and counts.max() >= 2 * len(tables):
            reading.gesture_length = int(lengths[counts.argmax()])
        elif min(map(len, runs)) <= 2:
            return None
    require(
        reading.raw or reading.gesture_length,
        f"the gestures between the blank lines of {tables[0].source} have from {lengths[0]} to "
        f"{lengths[-1]} readings; pass --window, or remove the blank lines if rows are samples",
    )
    sizes: list[int] = []
    for file_runs in runs:
        for index, run in enumerate(file_runs.tolist()):
            # A spurious blank line may split one gesture in two.
            is_continuation = index and sizes[-1] + run == reading.gesture_length
            sizes.append(sizes.pop() + run if is_continuation else run)
    return np.repeat(np.arange(1, len(sizes) + 1), sizes)


def flatten_gestures(
    table: Table, gestures: np.ndarray, channels: list[int], reading: ReaderState
) -> Table:
    """Return a row for each complete gesture: its path columns, then its frames."""
    length, width = reading.gesture_length, len(channels)
    _, starts, sizes = np.unique(gestures, return_index=True, return_counts=True)
    for start, size in zip(starts[sizes != length], sizes[sizes != length], strict=True):
        location = table.locate(start, 0).rpartition(", column")[0]
        reading.skipped.append(f"the gesture at {location} ({size} readings, not {length})")
    require((sizes == length).any(), f"{table.source} has no gesture of {length} readings")
    frames = table.take_rows(np.repeat(sizes == length, sizes)).select_columns(channels)
    names = [f"{name}_{index}" for index in range(length) for name in frames.names]
    numbers = frames.get_finite_numbers().reshape(-1, len(names))
    features = table.replace_cells(
        names, numbers, None, lambda row, c: frames.locate(row * length + c // width, c % width)
    )
    shape = f"{format_count(length, 'reading')} x {format_count(width, 'channel')}"
    reading.orientation = f"gestures of {shape}"
    others = [column for column, origin in enumerate(table.origins) if origin]
    return table.take_rows(starts[sizes == length]).select_columns(others).append_columns(features)
