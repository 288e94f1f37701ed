"""Transposition of tables with features in rows and samples in columns."""

import os
import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import islice

import numpy as np
import pandas as pd

from sparsedeploy.data.formats.cells import MISSING_TOKENS, is_word
from sparsedeploy.data.hints import CODE, SAMPLE, get_name_hint
from sparsedeploy.data.layout import joins, parsed
from sparsedeploy.data.layout.header import is_value
from sparsedeploy.data.layout.parsed import SAMPLE_METADATA, Table, get_edge_columns
from sparsedeploy.data.layout.preview import FilePreview
from sparsedeploy.data.markers import match_marker
from sparsedeploy.data.record import IN_COLUMNS, IN_ROWS, ReaderState
from sparsedeploy.errors import InputError, require
from sparsedeploy.names import format_list, get_name_key, match_pattern, normalize_name

_FEATURE_ID = re.compile(r"(?i)\D*(\bids?\b|_id$|gene|probe|entrez|otu|feature)\D*")
_HEADER_KEY = -1  # represents the header among the candidate key columns


def read_needed_rows(preview: FilePreview, verbatim: list, is_single_source: bool) -> Table:
    """Read the file. If features are in rows, retain only the first block and a model's inputs."""
    reading, inputs = preview.reading, preview.reading.inputs
    is_transposed = preview.is_transposed(inputs)
    is_transposed |= is_single_source and not preview.find_columns(inputs)
    if reading.is_training or reading.orientation not in (IN_ROWS, IN_COLUMNS) or not is_transposed:
        return preview.read_all(verbatim)
    key, name_keys = _find_name_columns(preview)[0], {*map(get_name_key, [*inputs, *reading.label])}
    blocks = preview.iter_blocks(range(len(preview.header.names)), [*verbatim, key])
    retained = [next(blocks)]
    for block in blocks:
        is_input = [get_name_key(name) in name_keys for name in block.get_text(key).to_pylist()]
        retained.append(block.take_rows(np.array(is_input)))
    return parsed.concatenate_tables(retained)


def orient_table(
    preview: FilePreview, table: Table, other: Table | None, is_single_file: bool
) -> Table:
    """Transpose `table` if its rows have more expected names, or its header matches `other`."""
    reading, key, sheet_names = preview.reading, _find_name_columns(preview)[0], {}
    expected, metadata_rows = reading.expected_names, preview.header.metadata_rows
    is_transposed = preview.is_transposed(expected)
    if not is_transposed and (match_count := len(preview.find_columns(expected))) < len(expected):
        titles = [row[key] for row in metadata_rows if row[key:]]
        name_keys = set(map(get_name_key, titles + table.get_text(key).unique().to_pylist()))
        is_transposed = sum(get_name_key(name) in name_keys for name in expected) > match_count
    if other and joins.is_cls(other.source):
        is_transposed |= not expected and len(other) != len(table)
    elif other:
        candidates = {} if is_transposed else joins.find_key_columns(table, other.names[0])
        candidates[_HEADER_KEY] = [name * (c != key) for c, name in enumerate(table.names)]
        # With several files, the sheet may name the files and none of their samples.
        with suppress(*() if is_single_file else (InputError,)):
            key_column, column, rows = joins.match_samples(table.source, candidates, other)
            if key_column == _HEADER_KEY:
                is_transposed, names = True, other.get_text(column).to_pylist()
                sheet_names = {c: names[row] for c, row in enumerate(rows) if row >= 0}
    reading.orientation = IN_COLUMNS if is_transposed else IN_ROWS
    if not is_transposed and metadata_rows:
        reading.skip_items(len(metadata_rows), "row", "below the header (no samples)")
    return _transpose_table(preview, table, sheet_names) if is_transposed else table


def _find_name_columns(preview: FilePreview) -> list[int]:
    """Return the candidate columns of feature names, best first."""
    names, rows = preview.header.names, preview.rows[:20]
    if preview.reading.feature_names in names:
        return [names.index(str(preview.reading.feature_names))]
    filled = [c for c in get_edge_columns(len(names)) if names[c] or any(r[c] for r in rows)] or [0]
    text_columns = [c for c in filled if 2 * len({r[c] for r in rows if is_word(r[c])}) > len(rows)]
    named = [c for c in filled[:4] if _FEATURE_ID.fullmatch(names[c])]
    candidates = [*(c for c in named if c == filled[0]), *text_columns, *named]
    return [c for c in dict.fromkeys(candidates) if names[c] or c == filled[0]] or filled[:1]


def _transpose_table(preview: FilePreview, table: Table, sheet_names: dict[int, str]) -> Table:
    """Return the table with samples in rows. `sheet_names` maps columns to sample names."""
    reading, keys = preview.reading, _find_name_columns(preview)
    candidates = {key: [*map(normalize_name, table.get_text(key).to_pylist())] for key in keys}
    # Prefer unique names, which identify features in any row order.
    key = next((key for key in keys if len(set(candidates[key])) == len(table)), keys[0])
    names, columns = candidates[key], _find_sample_columns(preview, key, sheet_names)
    reading.feature_names, reading.id = table.names[key], "sample"
    others = [name for c, name in enumerate(table.names) if name and c not in {key, *columns}]
    reading.skipped += [f"{format_list(others)} (no sample)"] * bool(others)

    cells = table.select_columns(columns)
    locate = cells.locate
    features = cells.replace_cells(names, cells.numbers.T, cells.codes.T, lambda r, c: locate(c, r))
    for column in get_edge_columns(len(table.names)):
        if meaning := match_marker("flag column", table.names[column]):
            for row, cell in enumerate(table.get_text(column).to_pylist()):
                if cell == "+" or match_marker("cell", cell) == "true":
                    features.origins[row] = meaning
    # A row of labels is read as written, as are the rows above the features.
    rows = features.find_columns(reading.label)
    records = [next(islice(preview.grid.iter_records(), table.lines[row], None)) for row in rows]
    metadata = {"sample": [sheet_names.get(column, table.names[column]) for column in columns]}
    for record in [*preview.header.metadata_rows, *records]:
        if len(record) > max(key, *columns):
            metadata.setdefault(normalize_name(record[key]), [record[column] for column in columns])
    described = Table.from_text(table.source, SAMPLE_METADATA, metadata, preview.notation)
    return described.append_columns(_average_duplicates(features, rows, reading))


def _find_sample_columns(preview: FilePreview, key: int, sheet_names: dict[int, str]) -> list[int]:
    """Return the sample columns, excluding feature metadata."""
    names, reading = preview.header.names, preview.reading
    if sheet_names:
        # Beside "LFQ intensity a" and "LFQ intensity b", "Peptides a" is metadata.
        shared = len(os.path.commonprefix(list(sheet_names.values())).rpartition(" ")[0])  # noqa: RUF071
        short = [name[shared:].strip() for name in sheet_names.values()]
        unlisted = {name for c, name in enumerate(names) if c not in sheet_names and c != key}
        forms = [name.replace(short[0], "*", 1) for name in sorted(unlisted) if short[0] in name]
        candidates = [f for f in forms if all(f.replace("*", name) in unlisted for name in short)]
        if shared or all(re.search(r"\d", names[column]) for column in sheet_names):
            prefix = names[next(iter(sheet_names))][:shared] or "\0"
            unnumbered = [name for name in sorted(unlisted) if re.fullmatch(r"\D+", name)]
            candidates += [name for name in unnumbered if not name.startswith(prefix)]
        reading.descriptions = list(dict.fromkeys(reading.descriptions + candidates))
    described = {column for form in reading.descriptions for column in match_pattern(form, names)}

    def is_sample(column: int) -> bool:
        name = names[column]
        cells = [row[column] for row in preview.rows[:20] if row[column] not in MISSING_TOKENS]
        return not (
            column in (key, *described)
            or preview.header.declared.get(name) == "no feature"
            or get_name_hint(name) in (SAMPLE, CODE)
            or match_marker("column of features", name) == "description"
            or match_marker("flag column", name)
            or 2 * sum(map(is_value, cells)) < len(cells)
        )

    columns = list(filter(is_sample, range(len(names))))
    columns = [c for c in columns if match_marker("column of features", names[c])] or columns
    require(columns or sheet_names, f"{preview.grid.name} has no column of numbers")
    return sorted({*columns, *sheet_names})


def _average_duplicates(table: Table, dropped: list[int], reading: ReaderState) -> Table:
    """Replace features of equal name by their mean, which is independent of row order."""
    counts = Counter(name for name in table.names if name)
    reading.repeats |= (repeats := {name: n for name, n in counts.items() if n > 1})
    is_later = pd.Index(table.names).duplicated() & (np.array(table.names) != "")
    if repeats:
        note = f"Rows of the same name were averaged: {format_list(list(repeats))}."
        reading.add_assumption(note, print_note=not reading.folds)  # in training
        by_name = {"by": np.array(table.names), "sort": False}
        numbers = pd.DataFrame(table.numbers.T).groupby(**by_name).transform("mean").to_numpy().T
        codes = pd.DataFrame(table.codes.T).groupby(**by_name).transform("max").to_numpy().T
        table = replace(table, numbers=numbers, codes=codes * ~np.isfinite(numbers))
    is_later[dropped] = True
    return table.select_columns(np.flatnonzero(~is_later).tolist())
