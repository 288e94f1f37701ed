"""The in-memory table of parsed cells, with selection and concatenation."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from sparsedeploy.data.formats.cells import Notation, match_cells, trim_cells
from sparsedeploy.errors import InputError
from sparsedeploy.names import find_names, find_present_names, normalize_name, require_names

type Locator = Callable[[int, int], str]

DEFAULT_NOTATION = Notation()
# Origins of the non-data columns. A GENERATED column identifies the file or the gesture.
SHEET, PATH, SAMPLE_METADATA = "in the sample sheet", "from the path", "describes the samples"
GENERATED, JOINED = "generated", "file:"
CHANNEL = "channel"  # origin of a data column that the format declares to be a measurement
EDGE_COLUMN_COUNT = 250


def get_edge_columns(width: int) -> list[int]:
    """Return the first and last columns, where wide tables have ids, labels and dates."""
    return sorted({*range(width)[:EDGE_COLUMN_COUNT], *range(width)[-EDGE_COLUMN_COUNT:]})


@dataclass(frozen=True, eq=False)
class Table:
    """`numbers` holds every cell: NaN if it is missing, and infinity if it is non-numeric.

    `strings[codes]` is the text of those cells and of verbatim columns; other codes are 0.
    `lines` are the row indices in the file, and `locate(row, column)` formats a cell's location.
    `origins` is empty for a data column, and otherwise names the column's source.
    """

    source: str
    names: list[str]
    origins: list[str]
    numbers: np.ndarray
    codes: np.ndarray
    strings: pa.Array
    lines: np.ndarray
    locate: Locator
    notation: Notation

    @classmethod
    def from_text(
        cls, source: str, origin: str, columns: dict, notation: Notation = DEFAULT_NOTATION
    ) -> Table:
        """`columns` maps each name to a list of strings."""
        names, cells = list(columns), [cell for column in columns.values() for cell in column]
        shape = len(names), len(cells) // len(names)
        numbers, codes, strings = parse_cells(pa.array(cells, pa.string()), True, notation)
        parts = numbers.reshape(shape).T, codes.reshape(shape).T, strings, np.arange(shape[1])
        origins = [origin] * len(names)
        return cls(source, names, origins, *parts, lambda _, c: f"{source}: {names[c]!r}", notation)

    def __len__(self) -> int:
        return len(self.lines)

    def find_column(self, name: str | None) -> int | None:
        return None if name is None else find_names(self.source, [name], self.names)[0]

    def find_columns(self, names: Sequence[str]) -> list[int]:
        return find_present_names(self.source, names, self.names)

    def require_column(self, name: str) -> int:
        return require_names(self.source, [name], self.names)[0]

    def is_data_column(self, column: int) -> bool:
        origin = self.origins[column]
        return origin in ("", "nominal", CHANNEL) or origin.startswith(JOINED)

    def find_text_columns(self) -> list[int]:
        return np.flatnonzero(np.isinf(self.numbers).any(axis=0)).tolist()

    def find_changes(self, column: int) -> np.ndarray:
        """Return the mask of the rows, from the second on, whose value differs from the last."""
        if self.codes[:, column].any():
            return np.diff(self.factorize_column(column)[0]) != 0
        numbers = self.numbers[:, column]
        return (numbers[1:] != numbers[:-1]) & ~(np.isnan(numbers[1:]) & np.isnan(numbers[:-1]))

    def get_text(self, column: int, rows: slice | np.ndarray = np.s_[:]) -> pa.Array:
        codes, numbers = self.codes[rows, column], self.numbers[rows, column]
        text, lacks_text = self.strings.take(codes), (codes == 0) & ~np.isnan(numbers)
        if not lacks_text.any():
            return text
        are_integers = ((np.rint(numbers) == numbers) & (abs(numbers) < 2**63))[lacks_text].all()
        numbers = np.where(lacks_text, numbers, 0).astype(np.int64 if are_integers else np.float64)
        return pc.if_else(lacks_text, pa.array(numbers).cast(text.type), text)

    def get_words(self, column: int, max_count: int = 200) -> list[str]:
        """Return the column's first non-numeric cells."""
        rows = np.flatnonzero(np.isinf(self.numbers[:, column]))
        return self.get_text(column, rows[:max_count]).to_pylist()

    def factorize_column(self, column: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the codes and distinct texts of a column. Each run is converted only once."""
        numbers, codes = self.numbers[:, column], self.codes[:, column]
        is_start = np.append(True, (numbers[1:] != numbers[:-1]) | (codes[1:] != codes[:-1]))
        starts = np.flatnonzero(is_start[: len(self)])
        run_codes, levels = factorize_text(self.get_text(column, starts))
        return np.repeat(run_codes, np.diff(starts, append=len(self))), levels

    def describe_cell(self, row: int, column: int) -> str:
        text = self.get_text(column, slice(row, row + 1))[0].as_py()
        return f"{self.locate(row, column)} holds {text[:60]!r}"

    def take_rows(self, rows: np.ndarray) -> Table:
        """Return the rows selected by an index array or a Boolean mask."""
        rows, locate = np.flatnonzero(rows) if rows.dtype == bool else rows, self.locate
        if len(rows) == len(self) and (np.diff(rows) == 1).all():
            return self
        retained = {name: getattr(self, name)[rows] for name in ("numbers", "codes", "lines")}
        return replace(self, **retained, locate=lambda row, column: locate(rows[row], column))

    def select_columns(self, columns: Sequence[int]) -> Table:
        """Return the given columns. A contiguous range is a view."""
        if columns == list(range(len(self.names))):
            return self
        is_contiguous, locate = len(columns) > 0 and (np.diff(columns) == 1).all(), self.locate
        part = slice(columns[0], columns[-1] + 1) if is_contiguous else list(columns)
        return replace(
            self,
            names=[self.names[column] for column in columns],
            origins=[self.origins[column] for column in columns],
            numbers=self.numbers[:, part],
            codes=self.codes[:, part],
            locate=lambda row, column: locate(row, columns[column]),
        )

    def select_names(self, names: Sequence[str]) -> Table:
        return self.select_columns(require_names(self.source, names, self.names))

    def drop_names(self, names: Container[str]) -> Table:
        return self.select_columns([c for c, name in enumerate(self.names) if name not in names])

    def append_columns(self, other: Table) -> Table:
        """Return this table followed by the columns of `other`, which has the same rows."""
        width, left, right = len(self.names), self.locate, other.locate
        return replace(
            self,
            names=self.names + other.names,
            origins=self.origins + other.origins,
            numbers=np.hstack([self.numbers, other.numbers]),
            codes=np.hstack([self.codes, _offset_codes(other.codes, len(self.strings))]),
            strings=pa.concat_arrays([self.strings, other.strings]),
            locate=lambda row, c: left(row, c) if c < width else right(row, c - width),
        )

    def replace_cells(
        self, names: list[str], numbers: np.ndarray, codes: np.ndarray | None, locate: Locator
    ) -> Table:
        """Return a reshaped table of data columns, whose `codes` index this table's strings."""
        codes = np.zeros(numbers.shape, np.int32) if codes is None else codes
        cells = numbers, codes, self.strings, np.arange(len(numbers))
        return Table(self.source, names, [""] * len(names), *cells, locate, self.notation)

    def get_finite_numbers(self) -> np.ndarray:
        """Return `numbers`, or raise an InputError that locates a non-numeric cell."""
        if not (is_invalid := np.isinf(self.numbers)).any():
            return self.numbers
        has_mark = match_cells(self.strings, r"^[-+]?[0-9]*[.,][0-9.,]+$")[self.codes] & is_invalid
        cause = "a finite number; correct it or, if it marks a missing value, pass it to --missing"
        if has_mark.any():
            cause = "written like the other numbers; correct it, or pass --decimal=point or comma"
        row, column = divmod((has_mark if has_mark.any() else is_invalid).argmax(), len(self.names))
        raise InputError(f"{self.describe_cell(int(row), int(column))}, which is not {cause}")


def parse_cells(
    cells: pa.Array, is_verbatim: np.ndarray | bool, notation: Notation
) -> tuple[np.ndarray, np.ndarray, pa.Array]:
    """Return numbers, codes and strings. Cells under `is_verbatim` retain their text."""
    encoded = cells.dictionary_encode()
    distinct, indices = trim_cells(encoded.dictionary), encoded.indices.to_numpy()
    numbers = notation.parse_numbers(distinct)[indices]
    has_text = is_verbatim | ~np.isfinite(numbers)
    retained = np.bincount(indices[has_text], minlength=len(distinct)) > 0
    strings = pa.concat_arrays([pa.array([""]), distinct.filter(retained)]).cast(pa.large_string())
    return numbers, retained.cumsum(dtype=np.int32)[indices] * has_text, strings


def factorize_text(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the codes and the normalized distinct strings, in order of appearance."""
    encoded = text.dictionary_encode()
    names = np.array(list(map(normalize_name, encoded.dictionary.to_pylist())), object)
    codes, levels = pd.factorize(names)
    return codes[encoded.indices.to_numpy()], levels


def concatenate_tables(tables: Iterable[Table], max_rows: int | None = None) -> Table:
    """Concatenate tables of equal columns. An iterator needs `max_rows`, and is not retained."""
    max_rows = sum(map(len, tables)) if max_rows is None else max_rows
    parts, ends, string_count = list[Table](), [0], 0
    for table in tables:
        if not parts:
            shape = len(table.names), max_rows
            # The zero pages of numeric columns' codes are never written, so they take no memory.
            numbers, codes = (np.zeros(shape, dtype).T for dtype in (np.float64, np.int32))
        rows, text_columns = slice(ends[-1], ends[-1] + len(table)), table.codes.any(axis=0)
        numbers[rows] = table.numbers
        codes[rows, text_columns] = _offset_codes(table.codes[:, text_columns], string_count)
        parts.append(replace(table, numbers=numbers, codes=codes))
        ends.append(rows.stop)
        string_count += len(table.strings)
    locators = [part.locate for part in parts]

    def locate_cell(row: int, column: int) -> str:
        part = np.searchsorted(ends, row, side="right") - 1
        return locators[part](row - ends[part], column)

    strings = pa.concat_arrays([part.strings for part in parts])
    first, lines = parts[0], np.concatenate([part.lines for part in parts])
    cells = numbers[: ends[-1]], codes[: ends[-1]], strings, lines
    return Table(first.source, first.names, first.origins, *cells, locate_cell, first.notation)


def _offset_codes(codes: np.ndarray, string_count: int) -> np.ndarray:
    return np.where(codes > 0, codes + string_count, 0)
