"""Excel workbooks."""

import re
import zipfile
from collections.abc import Iterator, Sequence
from datetime import datetime, time
from pathlib import Path
from typing import Any

from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from sparsedeploy.data.formats import grid
from sparsedeploy.data.formats.cells import choose_decimal_mark
from sparsedeploy.data.options import DECIMAL_MARKS
from sparsedeploy.data.record import ReaderState
from sparsedeploy.errors import InputError, format_suggestion, require
from sparsedeploy.names import find_names, get_name_key

PREVIEW_ROWS = 50
MAX_BYTES, MAX_CELLS = 2**30, 25_000_000
_CELL = re.compile(rb"""\sr=["']([A-Za-z]+)([0-9]+)["'][^<>/]*>""")  # a cell with content


class SheetGrid(grid.Grid):
    """A worksheet. Numeric cells are formatted with the decimal mark of its text cells."""

    def __init__(self, path: Path, reading: ReaderState, expected_names: Sequence[str]) -> None:
        """Select the --sheet, else the one with most `expected_names`, else one with numbers."""
        try:
            if zipfile.is_zipfile(path):
                _check_archive(path)
            with path.open("rb") as stream:
                book = CalamineWorkbook.from_filelike(stream)
            names = _list_candidate_sheets(path, book, reading.sheet)
            sheets = {name: _read_rows(book, name) for name in names}
        except InputError, KeyboardInterrupt, MemoryError:
            raise
        except BaseException as error:  # a panic in the reader's Rust code is not an Exception
            raise InputError(f"{path} is not a readable Excel workbook ({error})") from None
        name_keys = set(map(get_name_key, expected_names))

        def score_sheet(name: str) -> tuple[int, bool, bool, bool]:
            preview_rows = sheets[name][:PREVIEW_ROWS]
            matches = (name_keys & set(map(get_name_key, row)) for row in preview_rows)
            cells = [cell for row in preview_rows for cell in row if cell != ""]
            has_numbers = sum(type(cell) is float for cell in cells) > 2
            return max(map(len, matches), default=0), has_numbers, len(cells) > 10, bool(cells)

        best = max(map(score_sheet, sheets), default=None)
        names = [name for name in sheets if score_sheet(name) == best]
        if names[1:] and reading.worksheet in names:
            names = [str(reading.worksheet)]
            reading.notes.append(f"Read the sheet {names[0]!r} again; --sheet names another.")
        sheet_list = ", ".join(map(repr, names))
        require(len(names) == 1, f"{path} has the sheets {sheet_list}; choose one with --sheet")
        self.name = f"{path} (sheet {sheet_list})" if book.sheet_names[1:] else str(path)
        reading.worksheet, self.rows = names[0], sheets[names[0]]
        if len(sheets) > 1:
            reading.add_assumption(f"The table is the sheet {sheet_list} (--sheet).", False)
        self.max_rows = len(self.rows)
        texts = [[c.strip() for c in row if type(c) is str] for row in self.rows[:PREVIEW_ROWS]]
        mark = DECIMAL_MARKS.get(str(reading.decimal))
        self.decimal = mark or choose_decimal_mark(self.name, texts, "", "") or "."

    def iter_records(self) -> Iterator[grid.Record]:
        return ([c if type(c) is str else self._format_cell(c) for c in row] for row in self.rows)

    def _format_cell(self, value: Any) -> str:
        if type(value) is float:
            return repr(value).removesuffix(".0").replace(".", self.decimal)
        if isinstance(value, datetime) and value.time() == time():
            return str(value.date())
        return str(value).upper() if isinstance(value, bool) else str(value)


def _list_candidate_sheets(path: Path, book: CalamineWorkbook, sheet: str | None) -> list[str]:
    sheets = [entry for entry in book.sheets_metadata if entry.typ == SheetTypeEnum.WorkSheet]
    if sheet is None:
        return [entry.name for entry in sheets if entry.visible == SheetVisibleEnum.Visible]
    names = [entry.name for entry in sheets]
    if (index := find_names(str(path), [sheet], names)[0]) is None:
        hint = format_suggestion(sheet, names) or f"; it has {', '.join(map(repr, names))}"
        raise InputError(f"{path} has no sheet {sheet!r}{hint}")
    return [names[index]]


def _read_rows(book: CalamineWorkbook, name: str) -> list[list[Any]]:
    """Return the cell values. A vertically merged cell is repeated in each of its rows."""
    sheet = book.get_sheet_by_name(name, load_merged_cells=True)
    rows: list[list[Any]] = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges:
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return rows


def _check_archive(path: Path) -> None:
    """Check the size limits. The library allocates each sheet's whole bounding rectangle."""
    with zipfile.ZipFile(path) as archive:
        size = sum(part.file_size for part in archive.infolist())
        grid.check_limit(path, size, MAX_BYTES, "bytes unpacked in a workbook")
        grid.check_decompressed_size(str(path), size, path.stat().st_size)
        is_workbook = "xl/workbook.xml" in archive.namelist()
        require(is_workbook, f"{path} is an archive but no .xlsx workbook; unpack or convert it")
        cell_count = 0
        for part in archive.infolist():
            height, width, tail = 0, 0, b""
            with archive.open(part) as stream:
                while chunk := stream.read(2**22):
                    if references := _CELL.findall(tail + chunk):
                        columns, rows = map(set, zip(*references, strict=True))
                        height = max(height, *map(int, rows))
                        width = max(width, *map(_parse_column_letters, columns))
                    tail = chunk[-256:]
            cell_count += height * width
            grid.check_limit(path, cell_count, MAX_CELLS, "cells in a workbook")


def _parse_column_letters(letters: bytes) -> int:
    return sum((letter - 64) * 26**index for index, letter in enumerate(letters[:8].upper()[::-1]))
