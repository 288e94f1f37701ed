"""Opening of a tabular file, and block-wise reading of its rows."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparsedeploy.data.formats import cells
from sparsedeploy.data.formats.cells import MISSING_TOKENS, Notation, is_number, is_word, trim_cells
from sparsedeploy.data.formats.grid import Batch, Grid, Header, Record, TextRows, check_shape
from sparsedeploy.data.formats.opening import open_grid
from sparsedeploy.data.hints import DATE, NAMING_HINTS, SAMPLE, get_name_hint
from sparsedeploy.data.layout.header import find_header, read_preview_rows
from sparsedeploy.data.layout.parsed import Table, concatenate_tables, get_edge_columns, parse_cells
from sparsedeploy.data.markers import match_marker
from sparsedeploy.data.options import DECIMAL_MARKS
from sparsedeploy.data.record import ReaderState
from sparsedeploy.errors import require
from sparsedeploy.names import find_present_names

MAX_FOOTER_ROWS = 8


@dataclass(frozen=True)
class FilePreview:
    """An opened file, of which only `rows`, the first complete data rows, have been read."""

    grid: Grid
    header: Header
    rows: list[Record]
    notation: Notation
    reading: ReaderState

    @classmethod
    def open_file(cls, path: Path, reading: ReaderState, names: Sequence[str]) -> FilePreview:
        """`names` are the expected columns, which identify a workbook's sheet."""
        grid = open_grid(path, reading, names)
        reading.skipped += [grid.skipped] * bool(grid.skipped)
        rows = read_preview_rows(grid)
        header = grid.header or find_header(grid.name, rows, reading)
        check_shape(grid.name, grid.max_rows, len(header.names))
        rows = rows[0 if grid.header else header.start :]
        default_mark = reading.decimal_mark if reading.separator == grid.separator else ""
        mark = grid.decimal or DECIMAL_MARKS.get(str(reading.decimal))
        mark = mark or cells.choose_decimal_mark(grid.name, rows, grid.separator, default_mark)
        reading.separator, reading.decimal_mark = grid.separator, mark or default_mark
        if mark == "," and not reading.decimal:
            reading.add_assumption("The decimal mark is a comma (--decimal).", print_note=False)
        rows = [row + [""] * header.optional_count for row in rows[:200] if any(row)]
        rows = [row for row in rows if len(row) >= len(header.names)]
        return cls(grid, header, rows, Notation.from_options(mark, reading.missing), reading)

    def find_columns(self, names: Sequence[str]) -> list[int]:
        return find_present_names(self.grid.name, names, self.header.names)

    def is_transposed(self, expected_names: Sequence[str]) -> bool:
        """Whether the format or the reading record specifies samples in columns."""
        has_key = self.reading.feature_names in self.header.names and bool(self.reading.folds)
        is_recorded = has_key and not (self.reading.joined or self.find_columns(expected_names))
        return self.header.samples_in_columns or is_recorded

    def find_id_column(self) -> int | None:
        """Return the sample id column: the recorded one, or else one inferred from `rows`."""
        names, reading, scores = self.header.names, self.reading, {}
        if reading.id is not None and names.count(reading.id) == 1:
            return names.index(reading.id)
        excluded = self.find_columns([*reading.inputs, *reading.label, *reading.units])
        for column in set(get_edge_columns(len(names))).difference(excluded):
            ids = [row[column] for row in self.rows if row[column] not in MISSING_TOKENS]
            hint, is_unique = get_name_hint(names[column]), len(set(ids)) == len(ids)
            if 2 * len(ids) <= len(self.rows) or not (is_unique or hint == SAMPLE):
                continue
            is_text = not any(map(is_number, ids)) and not any(map(DATE.fullmatch, ids))
            are_codes = len(ids) > 5 and all(re.fullmatch(r"[^\W\d]\S*", cell) for cell in ids)
            is_measured = all(map(is_number, ids)) and not all(map(str.isdecimal, ids))
            is_named = hint in NAMING_HINTS and not is_measured
            if is_named or (is_text and hint is None and (column == 0 or are_codes)):
                scores[column] = is_unique, is_text, is_named, bool(names[column]), -column
        return max(scores, key=scores.__getitem__, default=None)

    def read_all(self, verbatim: Collection[int | None]) -> Table:
        """Read all columns. Those in `verbatim` retain the text of their numbers."""
        blocks = self.iter_blocks(range(len(self.header.names)), verbatim)
        return concatenate_tables(blocks, self.grid.max_rows)

    def iter_blocks(
        self, columns: Sequence[int], verbatim: Collection[int | None], keep_empty: bool = False
    ) -> Iterator[Table]:
        """Yield blocks of `columns`. With `keep_empty`, a row of separators is a sample."""
        edges, start = get_edge_columns(len(self.header.names)), self.header.start
        text_columns = {c for c in edges if any(is_word(row[c]) for row in self.rows)}
        # Conversion to float would lose a leading zero, or the digits of a long id.
        is_lossy = re.compile(r"0\d|\d{16,18}$").match
        verbatim = {*verbatim, *(c for c in edges if any(is_lossy(r[c]) for r in self.rows[:20]))}
        as_text = {c: c in verbatim or c in text_columns for c in sorted({0, *columns})}
        positions = np.searchsorted(list(as_text), columns).tolist()
        parse_batch = self._build_parser(as_text, verbatim)
        pending: list[Table] = []  # the footer may start in the block before the last
        for batch in self.grid.iter_batches(self.header, as_text):
            lines, start = np.arange(start, start + len(batch)), start + len(batch)
            if isinstance(batch, TextRows):
                lines, batch = self._filter_rows(batch, lines, keep_empty)
            if len(lines):
                pending.append(parse_batch(batch, lines))
            if len(pending) > 2:
                yield self._drop_descriptions(pending.pop(0)).select_columns(positions)
        require(pending, f"{self.grid.name} has no rows below its header")
        last = concatenate_tables(pending) if pending[1:] else pending[0]
        yield self._drop_descriptions(self._drop_footer(last)).select_columns(positions)

    def _filter_rows(
        self, rows: TextRows, lines: np.ndarray, keep_empty: bool
    ) -> tuple[np.ndarray, TextRows]:
        """Remove blank rows and comments. Only empty cells of unnamed columns may be absent."""
        names, width = self.header.names, len(self.header.names)
        min_width = max((column + 1 for column, name in enumerate(names) if name), default=0)
        min_width -= self.header.optional_count

        def filter_blank(indices: np.ndarray, column: int) -> np.ndarray:
            if not len(indices):
                return indices
            text = trim_cells(rows.take_rows(indices).take_columns([column]))
            return indices[pc.equal(text, "").to_numpy(False)]

        # Only rows of another length, or with no value after their first cell, are inspected.
        lengths = rows.ends - rows.starts
        is_irregular = (lengths < min_width) | (lengths > width)
        is_irregular[filter_blank(np.flatnonzero(lengths == width + 1), width)] = False
        sparse_rows = np.arange(len(rows))
        for column in range(1, width, 1 + width // 16):
            sparse_rows = filter_blank(sparse_rows, column)
        if width == 1:
            text = trim_cells(rows.take_columns([0]))
            sparse_rows = sparse_rows[cells.match_cells(text, "^([#`]|$)")]
        indices = np.union1d(np.flatnonzero(is_irregular), sparse_rows)
        is_sample, last_blank = np.ones(len(rows), bool), -2
        for row, record in zip(indices, rows.take_rows(indices).to_records(), strict=True):
            first, has_one_cell = "".join(record[:1]).strip(), not any(map(str.strip, record[1:]))
            # A phrase on its own below a blank row is a footnote or a subheading.
            is_phrase = last_blank == row - 1 and width > 1 and " " in first and is_word(first)
            is_comment = first.startswith(("#", "```", ">>>")) and first not in MISSING_TOKENS
            if has_one_cell and (not first or is_phrase or is_comment):
                last_blank = int(row)
                is_sample[row] = keep_empty and not first and max(len(record), 1) == width
                continue
            require(
                len(record) >= min_width and not any(map(str.strip, record[width:])),
                f"{self.grid.name}: row {lines[row] + 1}, which starts with {first[:30]!r}, has "
                f"{len(record)} cells, but the header has {width}",
            )
        return lines[is_sample], rows.take_rows(is_sample)

    def _build_parser(self, as_text: dict[int, bool], verbatim: set) -> Callable[..., Table]:
        columns, is_text = np.array(list(as_text)), np.array(list(as_text.values()))
        source, names = self.grid.name, [self.header.names[column] for column in as_text]
        origins = [self.header.declared.get(name, "").replace("other", "") for name in names]
        is_verbatim, notation = np.array([c in verbatim for c in as_text]), self.notation

        def parse_batch(batch: Batch, lines: np.ndarray) -> Table:
            shape, is_string = (len(columns), len(lines)), is_text
            numbers, codes = np.empty(shape), np.zeros(shape, np.int32)
            if isinstance(batch, TextRows):
                values = notation.cast_numbers(batch.cells, batch.get_indices(columns[~is_text]))
                if values is None:
                    is_string = np.ones_like(is_text)
                else:
                    numbers[~is_text] = values
                text = batch.take_columns(columns[is_string])
            else:
                is_string = np.array([dtype == pa.string() for dtype in batch.schema.types])
                for index in np.flatnonzero(~is_string).tolist():
                    numbers[index] = batch[index].to_numpy()
                chunks = [c for column in compress(batch.columns, is_string) for c in column.chunks]
                text = pa.chunked_array(chunks, pa.string()).combine_chunks()
            *parsed, strings = parse_cells(text, is_verbatim[is_string].repeat(shape[1]), notation)
            numbers[is_string], codes[is_string] = (part.reshape(-1, shape[1]) for part in parsed)

            def locate_cell(row: int, column: int) -> str:
                return f"{source}: row {lines[row] + 1}, column {names[column]!r}"

            parts = notation.mask_sentinels(numbers.T), codes.T, strings, lines, locate_cell
            return Table(source, names, origins, *parts, notation)

        return parse_batch

    def _drop_descriptions(self, table: Table) -> Table:
        """Remove the rows that training identified as column metadata."""
        reading = self.reading
        if not reading.descriptions or reading.id not in table.names:
            return table
        ids = table.get_text(table.names.index(reading.id))
        is_description = pc.is_in(ids, pa.array(reading.descriptions, ids.type)).to_numpy(False)
        reading.skipped += [f"{name} (no sample)" for name in ids.filter(is_description).tolist()]
        return table.take_rows(~is_description)

    def _drop_footer(self, table: Table) -> Table:
        """Remove trailing empty rows, and trailing rows of totals or detection limits."""
        filled = np.flatnonzero(~np.isnan(table.numbers[-5000:]).all(axis=1)[::-1])
        end = len(table) - (filled[0] if len(filled) and filled[0] > 1 else 0)
        tail = table.take_rows(np.arange(max(0, end - 200), end))
        text_columns = np.flatnonzero(np.isinf(tail.numbers).any(axis=0))[:MAX_FOOTER_ROWS]
        rows = zip(*(tail.get_text(c).to_pylist() for c in sorted({0, *text_columns})), strict=True)
        titles = [next(filter(None, row), "") for row in rows]
        first, numbered = len(titles), [bool(re.search(r"\d", title)) for title in titles]
        for row in reversed(range(max(1, len(titles) - MAX_FOOTER_ROWS), len(titles))):
            # Below numbered samples, unnumbered rows after a blank row are a footer.
            is_separated = tail.lines[row] > tail.lines[row - 1] + 1 and row > MAX_FOOTER_ROWS
            is_separated &= 0 in text_columns and all(numbered[:row]) and not any(numbered[row:])
            is_total = match_marker("row", titles[row]) != "statistic"
            is_known = all(match_marker("row", title) for title in titles[row:first])
            if is_separated or (is_known and is_total and titles.count(titles[row]) == 1):
                first = row
        for line, title in zip(tail.lines[first:], titles[first:], strict=True):
            self.reading.skipped.append(f"row {line + 1} ({title})")
        return table.take_rows(np.arange(end - len(titles) + first))
