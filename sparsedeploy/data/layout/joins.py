"""Joins of sample sheets and further tables to the data, keyed by sample name."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from sparsedeploy.data.formats.cells import MISSING_LABEL_TOKENS
from sparsedeploy.data.formats.declared import read_cls
from sparsedeploy.data.hints import NAMING_HINTS, get_name_hint
from sparsedeploy.data.layout import parsed
from sparsedeploy.data.layout.parsed import CHANNEL, JOINED, SAMPLE_METADATA, SHEET, Table
from sparsedeploy.data.layout.preview import FilePreview
from sparsedeploy.data.markers import match_marker
from sparsedeploy.data.record import ReaderState
from sparsedeploy.errors import InputError, require
from sparsedeploy.names import format_list

MAX_NAME_COMPARISONS = 10**8  # names times names, for finding one within another
type KeyColumns = dict[int, list[str]]
type KeyPairs = Iterator[tuple[list[str], list[str]]]


def is_cls(path: str | Path) -> bool:
    return ".cls" in Path(path).name.lower()


def read_sheet(path: Path, reading: ReaderState) -> Table:
    """Read a sample sheet. The single column of a CLS file takes the label's name."""
    if is_cls(path):
        reading.label = reading.label or ["class"]
        return Table.from_text(str(path), SHEET, {reading.label[0]: read_cls(path)})
    sheet_reading = ReaderState(decimal=reading.decimal, missing=reading.missing)
    preview = FilePreview.open_file(path, sheet_reading, reading.label)
    if preview.header.error:
        require(
            len(preview.header.names) == 1,
            f"the sample sheet {path} needs a header; if it holds start and end times, pass it to "
            "--annotations",
        )
        reading.label = reading.label or ["class"]
        preview = replace(preview, header=replace(preview.header, names=[reading.label[0]]))
    table = preview.read_all(range(len(preview.header.names)))
    return replace(table, origins=[SHEET] * len(table.names))


def join_sheet(table: Table, sheet: Table | None, reading: ReaderState) -> Table:
    """Append the sample sheet by name. Only a CLS file, which has no names, joins by position."""
    if sheet and is_cls(sheet.source):
        sheet_size = f"{sheet.source} lists {len(sheet)} samples"
        require(len(sheet) == len(table), f"{sheet_size}, but {table.source} has {len(table)}")
        return table.append_columns(sheet)
    return left_join(table, sheet, reading)[0] if sheet else table


def find_key_columns(table: Table, extra_name: str = "") -> KeyColumns:
    """Return the candidate key columns. Row numbers are excluded: no positional joins."""
    keys = {}
    for column in parsed.get_edge_columns(len(table.names)):
        name, numbers = table.names[column], table.numbers[:, column]
        if table.origins[column] == CHANNEL:
            continue
        if name.casefold() in ("", "index", "idx", "row", "unnamed: 0"):
            is_key = not (numbers[0] in (0, 1) and np.array_equal(numbers[1:], numbers[:-1] + 1))
        else:
            is_key = column == 0 or name == extra_name or get_name_hint(name) in NAMING_HINTS
        if is_key or 2 * np.isinf(numbers).sum() > len(table) or np.isinf(numbers[:3]).any():
            codes, levels = table.factorize_column(column)
            levels = np.where(pd.Index(levels).isin(MISSING_LABEL_TOKENS), "", levels)
            keys[column] = levels[codes].tolist()
    return keys


def match_samples(source: str, candidates: KeyColumns, sheet: Table) -> tuple[int, int, np.ndarray]:
    """Return the best candidate key, the sheet's key column, and each sheet row or -1."""
    keys = {c: v for c, v in find_key_columns(sheet).items() if 2 * len(set(v)) > sum(map(bool, v))}
    best = None
    for iter_keys in (_iter_exact_keys, _iter_substring_keys):
        for (candidate, cells), (key, names) in product(candidates.items(), keys.items()):
            for data_keys, sheet_keys in iter_keys(source, cells, names):
                if count := len((set(data_keys) - {""}).intersection(sheet_keys)):
                    # Prefer text keys, since small integers may match by chance.
                    fractions = count / len(sheet_keys), count / len(set(cells) - {""})
                    is_text = np.isinf(sheet.numbers[:, key]).any()
                    score = max(fractions) > 0.5, is_text, sum(fractions)
                    if best is None or score > best[0]:
                        best = score, candidate, key, data_keys, pd.Index(sheet_keys)
        if best and best[0][0]:
            break
    if best is None:
        sheet_examples, data_examples = map(_format_key_examples, (keys, candidates))
        raise InputError(
            f"the sample names in {sheet.source} ({sheet_examples}) are not those in {source} "
            f"({data_examples}); samples are joined by name, never by position"
        )
    _, candidate, key, data_keys, index = best
    rows = np.flatnonzero((index != "") & index.isin(data_keys))
    if (repeats := index[rows].duplicated()).any():
        cell = sheet.describe_cell(rows[repeats.argmax()], key)
        raise InputError(f"{cell}, a sample listed twice")
    return candidate, key, np.append(rows, -1)[index[rows].get_indexer(data_keys)]


def _format_key_examples(keys: KeyColumns) -> str:
    """Format the last two keys of the first and of the last column."""
    examples = [f"{format_list(cells[-2:])}, ..." for cells in keys.values()]
    return " or ".join(examples[:1] + examples[1:][-1:])


def left_join(table: Table, other: Table, reading: ReaderState) -> tuple[Table, np.ndarray]:
    """Append the columns of `other`, replacing equal names; also return the match mask."""
    column, key, rows = match_samples(table.source, find_key_columns(table, other.names[0]), other)
    reading.id = table.names[column] if len(set(rows)) > len(rows) / 2 else reading.id
    is_matched, part = rows >= 0, other.take_rows(rows.clip(0))
    numbers = np.where(is_matched[:, None], part.numbers, np.nan)
    codes = part.codes * is_matched[:, None]
    origins = [origin or "id" if c == key else origin for c, origin in enumerate(part.origins)]
    part = replace(part, numbers=numbers, codes=codes, origins=origins)
    part = part.drop_names(("", table.names[column]))
    replaced = {name for name in part.names if origins[0] == SHEET or name in reading.label}
    return table.drop_names(replaced).append_columns(part), is_matched


def inner_join(tables: list[Table], reading: ReaderState) -> Table:
    """Join tables of different columns, retaining the samples that all of them contain."""
    tables = [replace(t, origins=[o or JOINED + t.source for o in t.origins]) for t in tables]
    table, *others = sorted(tables, key=lambda table: table.origins[0] == SAMPLE_METADATA)
    reading.joined = True
    for other in others:
        table, is_matched = left_join(table, other, reading)
        table = replace(table.take_rows(is_matched), source=f"{table.source} + {other.source}")
    reading.skip_items(max(map(len, tables)) - len(table), "sample", "not in every table")
    return table


def _iter_exact_keys(source: str, cells: list[str], names: list[str]) -> KeyPairs:
    """Yield the keys as written, then casefolded and without R's mangling (X1.a for 1-a)."""
    yield cells, names
    if not set(cells) <= set(names) and len(set(keys := _unmangle_names(cells))) == len(set(cells)):
        yield keys, _unmangle_names(names)


def _unmangle_names(names: list[str]) -> list[str]:
    return [re.sub(r"^x(?=\d)", "", re.sub(r"\W", ".", name.casefold())) for name in names]


def _iter_substring_keys(source: str, cells: list[str], names: list[str]) -> KeyPairs:
    if len(set(cells)) * len(names) < MAX_NAME_COMPARISONS:
        yield _extract_short_names(source, cells, names), names
        yield cells, _extract_short_names(source, names, cells)


def _extract_short_names(source: str, long_names: list[str], short_names: list[str]) -> list[str]:
    """Map aligned/ctl1.bam to ctl1. Of several column patterns, one must rank first."""
    usable = {name for name in short_names if name[2:] or name.strip("0123456789")}
    alternatives = "|".join(map(re.escape, sorted(usable, key=len, reverse=True))) or "$^"
    search = re.compile(rf"(?<![^\W_])({alternatives})(?![^\W_])").search
    matches = {cell: m[1] for cell in dict.fromkeys(long_names) if cell and (m := search(cell))}
    forms = {cell: re.sub(r"\d+", "#", cell.replace(name, "*")) for cell, name in matches.items()}
    if len(usable) / 2 < len(set(matches.values())) < len(matches):
        scores = {
            form: (count, match_marker("column of features", form) == "quantity")
            for form, count in Counter(forms.values()).items()
        }
        best, *others = sorted(scores, key=scores.__getitem__, reverse=True)
        require(
            not others or scores[best] > scores[others[0]],
            f"{source} has each name in several forms ({format_list([best, *others])}); "
            "write the names in the sample sheet in full",
        )
        matches = {cell: name for cell, name in matches.items() if forms[cell] == best}
    return [matches.get(cell, "") for cell in long_names]
