"""Detection of the header row and the first data row among titles, comments and units."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice, pairwise

import numpy as np

from sparsedeploy.data.formats.cells import MISSING_TOKENS, NUMBER, is_number, is_word
from sparsedeploy.data.formats.grid import Grid, Header, Record
from sparsedeploy.data.hints import get_name_hint
from sparsedeploy.data.layout.parsed import get_edge_columns
from sparsedeploy.data.markers import match_marker
from sparsedeploy.data.record import ReaderState
from sparsedeploy.errors import require
from sparsedeploy.names import format_list, normalize_name

# The preview has PREVIEW_CELLS cells, plus extra rows so that wide tables have enough rows.
PREVIEW_CELLS, EXTRA_PREVIEW_ROWS = 10_000, 16

MIN_AXIS_LENGTH = 5  # fewer numbers may be in order by chance
_EVENT_COLUMN = re.compile(r"(?i)(element|event|marker|annotation|comment|note|remark|tag)s?")
_DECLARED_RATE = re.compile(
    r"(?i)sampl(?:e|ing)[ _]?(?:rate|freq\w*)(?:\W*Hz)?\W+"
    r"(\d+(?:[.,]\d\d?)?)(?![.,]?\d) ?(k)?(?(2)Hz|(?:Hz|$))"
)


def is_value(cell: str) -> bool:
    is_limit = match_marker("cell", cell) in ("below", "never crossed")
    return is_limit or is_number(cell.lstrip("<>≤≥= "))


def read_preview_rows(grid: Grid) -> list[Record]:
    """Return the first rows, trimmed. Where the format declares its header, they are data rows."""
    records = islice(grid.iter_records(), grid.header.start if grid.header else 0, None)
    rows, cell_count = [], 0
    while cell_count < PREVIEW_CELLS and (row := next(records, None)) is not None:
        rows.append(row)
        cell_count += len(row) + 1
    return [list(map(str.strip, row)) for row in [*rows, *islice(records, EXTRA_PREVIEW_ROWS)]]


def find_header(source: str, rows: list[Record], reading: ReaderState) -> Header:
    require(any(map(any, rows)), f"{source} is empty")
    profile = _DataProfile.from_preview(rows)
    header = _find_header_row(rows, profile)
    names = list(map(normalize_name, profile.align_header(rows[header])))
    # The header and the data may differ in width only by empty cells.
    size = min(profile.width, len(rows[header])) if profile.is_last_filled else profile.width
    while len(names) > size and not names[-1]:
        names.pop()
    requested, rate = list(reading.columns), _find_declared_rate(rows[:header])
    is_data = profile.numeric_columns and profile.is_data(profile.align_header(rows[header]))
    if profile.resembles_data(names) or (requested and is_data):
        while not names[-1] and not any(row[len(names) - 1] for row in profile.rows):
            names.pop()
        if len(requested) >= len(names) > len(requested) - 2:
            # Empatica's first two rows repeat a Unix time and the rate in every column.
            cells = " ".join(row[0] if len(set(row)) == 1 else "" for row in rows[header:][:2])
            if match := re.fullmatch(r"[12]\d{9}(?:\.\d*)? ([1-9]\d{0,3}(?:\.\d*)?)", cells):
                reading.skipped.append("the first two rows (start time and rate)")
                header, rate = header + 2, float(match[1])
            return Header(requested, header, rate=rate)
        error = (
            f"{source} seems to have no header: row {header + 1} holds {format_list(names, 6)}. "
            f"Name its {len(names)} columns with --columns A,B,..."
        )
        return Header([f"column {c + 1}" for c in range(len(names))], header, error=error)
    pairs = zip(names, requested, strict=False)
    if len(requested) == len(names) and all(a == b or a not in requested for a, b in pairs):
        names = requested
    start, declared = header + 1, dict[str, str]()
    for row in rows[start:]:
        types, flags = ([match_marker(kind, c) for c in row] for kind in ("type row", "flag row"))
        if start == header + 1 and profile.numeric_columns and row[1:] and all(types):
            declared = dict(zip(names, map(str, types), strict=False))
        elif declared and start == header + 2 and flags.count(None) == row.count(""):
            declared |= {n: f for n, f in zip(names, flags, strict=False) if f == "no feature"}
        elif any(row) and not profile.is_metadata(row, names):
            break
        start += 1
    metadata_rows = list(filter(any, rows[header + 1 : start]))
    # A logger may write its last column only in the rows that report an event.
    has_event_column = len(names) == profile.width + 1 and _EVENT_COLUMN.fullmatch(names[-1])
    return Header(names, start, metadata_rows, False, declared, rate, int(bool(has_event_column)))


def _find_declared_rate(preamble: list[Record]) -> float | None:
    rates = {
        float(match[1].replace(",", ".")) * (1000 if match[2] else 1)
        for row in preamble
        if (match := _DECLARED_RATE.search(" ".join(row[:4])))
    }
    return (rates.pop() or None) if len(rates) == 1 else None


@dataclass(frozen=True)
class _DataProfile:
    """Sample data rows, with the columns that are mostly filled and mostly numeric."""

    rows: list[Record]
    width: int
    filled_columns: list[int]
    numeric_columns: list[int]
    is_last_filled: bool

    @classmethod
    def from_preview(cls, rows: list[Record]) -> _DataProfile:
        filled = [row for row in rows if any(row)]
        width = Counter(map(len, _take_last_rows(filled))).most_common(1)[0][0]
        filled = [row for row in filled if len(row) == width]
        min_empty_count = min(row.count("") for row in filled)
        full_rows = [row for row in filled if 2 * row.count("") <= width + min_empty_count]
        cells = np.array(_take_last_rows(full_rows), object).T
        filled_columns = [c for c in get_edge_columns(width) if np.mean(cells[c] != "") >= 0.5]
        numeric = [c for c in filled_columns if np.mean(list(map(is_number, cells[c]))) >= 0.5]
        is_last_filled = any(row[-1] for row in filled)
        return cls(filled[1:200], width, filled_columns or [0], numeric, is_last_filled)

    def align_header(self, row: Record) -> Record:
        """Align `row` with the columns. R omits the row-name cell, and NumPy prefixes #."""
        if row[0] == "#" and len(row) == self.width + 1:
            return row[1:]
        ids = [other[0] for other in _take_last_rows(self.rows)]
        if len(row) == self.width - 1 and len(set(ids)) == len(ids) and self.is_last_filled:
            return ["", *row]
        return [row[0].removeprefix("# "), *row[1:], *[""] * (self.width - len(row))]

    def is_data(self, row: Record) -> bool:
        return 2 * sum(is_value(row[c]) for c in self.numeric_columns) >= len(self.numeric_columns)

    def resembles_data(self, names: Record) -> bool:
        """Whether `names` have the format of the data cells and are not a numeric axis."""
        other_rows = [row for row in self.rows if row != names]

        def has_data_format(column: int, cell: str) -> bool:
            if column in self.numeric_columns:
                return is_value(cell) or (column > 0 and cell in MISSING_TOKENS)
            if match_marker("feature", cell) or (self.width == 2 and self.numeric_columns == [1]):
                return not get_name_hint(cell)  # a feature's name, before its value
            return _mask_numbers(cell) in (_mask_numbers(row[column]) for row in other_rows)

        is_index = names == list(map(str, range(len(names))))
        is_match = all(has_data_format(c, names[c]) for c in self.filled_columns if c < len(names))
        return is_match and not (is_index or self._find_axis(names).size)

    def is_metadata(self, row: Record, names: Record) -> bool:
        """Whether a row below the header holds units or classes, and is not a sample."""
        if len(row) not in (self.width, len(names)) or match_marker("row", row[0]) == "limit":
            return len(row) == self.width
        if self._find_axis(names).size and (axis := self._find_axis(row)).size:  # in another unit
            cells = [other[c] for other in self.rows[-4:] for c in self.numeric_columns]
            sizes = abs(_parse_numbers(cells))
            is_titled_axis = len(axis) > 8 and re.fullmatch(r"\D+", row[0])
            is_only_axis = not any(self._find_axis(other).size for other in self.rows[-8:])
            return bool(is_titled_axis and is_only_axis) or min(abs(axis)) > 3 * max([0, *sizes])
        values = [row[c] for c in self.numeric_columns if row[c] not in MISSING_TOKENS]
        text = [c for c in self.filled_columns if c not in self.numeric_columns and row[c]]
        others = [other for other in _take_last_rows(self.rows) if other is not row]
        if any(map(is_value, values)) or any(row[c] == other[c] for c in text for other in others):
            return False
        if len(self.numeric_columns) < 2:
            return any(word[0] in "([" for word in values)
        if not values:
            return "-" in row and not text
        has_infinity = {"inf", "-inf"}.intersection(map(str.lower, values))
        return 2 * len(values) >= len(self.numeric_columns) and not has_infinity

    def _find_axis(self, row: Record) -> np.ndarray:
        """Return the row's numbers if they are strictly monotonic, and else an empty array."""
        numbers = _parse_numbers([row[c] for c in self.numeric_columns if c < len(row)])
        is_axis = len(numbers) >= MIN_AXIS_LENGTH and abs(np.sign(np.diff(numbers)).mean()) == 1
        return numbers if is_axis else numbers[:0]


def _parse_numbers(cells: Record) -> np.ndarray:
    plain = (cell for cell in cells if re.fullmatch(r"-?\d+([.,]\d*)?([eE][-+]?\d+)?", cell))
    return np.array([float(cell.replace(",", ".")) for cell in plain])


def _mask_numbers(cell: str) -> str:
    return re.sub(NUMBER, "0", cell)


def _take_last_rows(rows: list[Record]) -> list[Record]:
    return rows[len(rows) // 2 :][-EXTRA_PREVIEW_ROWS:]


def _find_header_row(rows: list[Record], profile: _DataProfile) -> int:
    """Return the non-numeric row above the data that has the most distinct names.

    If there is none (numeric names, or a table of text), return the first complete row.
    """
    if profile.numeric_columns == [0, 1] and profile.width == 2:
        # A spectrum may follow its preamble after a single cell, such as XYDATA, with no header.
        for index, (above, row) in enumerate(pairwise(rows), 1):
            if len(row) == 2 and all(map(is_number, row)):
                if len(above) == 1 and above[0] and (index > 1 or not row[0].isdecimal()):
                    return index
                break
    scores = {}
    columns = profile.filled_columns[1:] or profile.filled_columns  # row names often have no header
    for index, cells in enumerate(rows):
        if not any(cells) or (cells[0].startswith(("#", "%")) and len(cells) < profile.width):
            continue
        if len(cells) == 1 and profile.width == 2 and not profile.numeric_columns:
            # One cell above two columns of values is R's header only if a sample follows at once.
            first, *classes = [row[-1:] for row in rows[index + 1 :]] or [[]]
            if not first or first not in classes:
                continue
        row = profile.align_header(cells)
        if (fraction := sum(bool(row[c]) for c in columns) / len(columns)) < 0.75:
            continue
        if not profile.is_data(row):
            scores[index] = len(set(row) - {""}), any(map(any, rows[index + 1 : index + 2]))
        elif cells[0].endswith((":", "=")):
            continue  # a numeric setting in the preamble
        elif scores:
            if not (0 in profile.numeric_columns and is_word(cells[0])):  # else a named setting
                break
        elif fraction == 1:
            return index
    return max(scores, key=scores.__getitem__, default=list(map(any, rows)).index(True))
