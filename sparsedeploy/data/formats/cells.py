"""Parsing of cells into numbers, missing values and non-numeric text."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress, filterfalse, zip_longest

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparsedeploy.errors import require
from sparsedeploy.names import PADDING

# A parsed cell is NaN if it is missing, and infinite if it is non-numeric.
NON_NUMERIC = np.inf
_NOT_AVAILABLE = ("NA", "na", "N/A", "n/a", "<NA>", "#N/A")
MISSING_LABEL_TOKENS = ("", "?", "NaN", "nan", "NULL", "null", *_NOT_AVAILABLE)
# The additional tokens could be class names, so they are missing values only in numeric columns.
MISSING_TOKENS = (
    *MISSING_LABEL_TOKENS,
    *("-", "--", "–", "—", ".", "None", "none", "Na", "Nan", "NAN", "-nan", "Null", "\\N"),
    *("N.A.", "n.a.", "N/a", "missing", "Missing", "MISSING"),
    *("#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NAME?", "#NULL!", "#NV"),
)

PLAIN_NUMBER = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?$"
NUMBER = r"[-+−]?(?:\d+(?:[.,'’\s]\d{3})*(?:[.,]\d*)?|[.,]\d+)(?:[eE][-+]?\d+)?"
_NUMBER = re.compile(rf"{NUMBER}(?: ?%|-)?|\({NUMBER}\)")
_WITH_UNIT = re.compile(rf"(?:[<>≤≥]=? ?)?({NUMBER})(?: ?[^\d.,]{{1,12}})?")
_GROUPED = r"^[+-]?[1-9][0-9]{0,2}([, '’][0-9]{3})+(\.[0-9]*)?$"
_AMBIGUOUS_MARK = re.compile(r"[-+−]?[1-9]\d{0,2}([.,])\d{3}")
_SINGLE_MARK = re.compile(r"[-+−]?(?:\d*|\d{1,3}(?:[.,'’\s]\d{3})+)([.,])\d+(?:[eE][-+]?\d+)?")


def is_number(cell: str) -> bool:
    """Whether `cell` is a number in any supported notation; used to detect the layout."""
    return _NUMBER.fullmatch(cell) is not None


def is_word(cell: str) -> bool:
    return cell not in MISSING_TOKENS and not is_number(cell)


@dataclass(frozen=True)
class Notation:
    """A file's decimal mark (empty if unknown), missing-value tokens and sentinel values."""

    decimal: str = "."
    missing_tokens: tuple[str, ...] = MISSING_TOKENS
    sentinels: tuple[float, ...] = ()

    @classmethod
    def from_options(cls, decimal: str, missing: Sequence[str]) -> Notation:
        if not (tokens := list(map(str.strip, missing))):
            return cls(decimal)
        numbers = cls(_infer_decimal_mark(tokens) or ".").parse_numbers(pa.array(tokens))
        words = compress(tokens, numbers == NON_NUMERIC)
        sentinels = dict.fromkeys(filter(math.isfinite, numbers.tolist()))
        return cls(decimal, (*MISSING_TOKENS, *words), tuple(sentinels))

    def parse_numbers(self, cells: pa.Array) -> np.ndarray:
        """Return a float for each trimmed cell: its value, NaN if missing, or NON_NUMERIC."""
        is_missing = pc.is_in(cells, pa.array(self.missing_tokens, cells.type)).to_numpy(False)
        numbers = np.where(is_missing, np.nan, NON_NUMERIC)
        if not len(cells) or "A" <= pc.min(cells).as_py() <= pc.max(cells).as_py() < "{":
            return numbers  # all start with a letter, as most ids do
        if self.decimal == ",":
            for old, new in (".", "\0"), (",", "."), ("\0", ","):
                cells = pc.replace_substring(cells, old, new)
        plain = _parse_plain_numbers(cells)
        remaining = np.flatnonzero((plain == NON_NUMERIC) & (numbers == NON_NUMERIC))
        text_pattern = "[A-DF-Za-df-z:]" if self.decimal else "[A-DF-Za-df-z:,]"
        if len(remaining := remaining[~match_cells(cells.take(remaining), text_pattern)]):
            plain[remaining] = _parse_formatted_numbers(cells.take(remaining))
        return self.mask_sentinels(np.minimum(numbers, plain))

    def cast_numbers(self, cells: pa.Array, indices: np.ndarray) -> np.ndarray | None:
        """Fast path of `parse_numbers` on `cells[indices]`. None if any is non-numeric."""
        if " " in "".join(filter(None, cells.take(indices.ravel()[:100]).to_pylist())):
            cells = pc.ascii_trim_whitespace(cells)
        _, offsets, content = cells.buffers()
        if not (content and content.size):
            return None
        ends = np.frombuffer(offsets, np.int32, len(cells) + 1)
        is_selected = np.zeros(len(cells), bool)
        is_selected[indices.ravel()] = True
        ends_in_digit = np.frombuffer(content, np.uint8).take(ends[1:] - 1) - ord("0") < 10
        is_plain = is_selected & ends_in_digit & (ends[1:] > ends[:-1])
        if self.decimal == ",":
            content = pa.py_buffer(content.to_pybytes().translate(bytes.maketrans(b",.", b".,")))
        # A cast skips null cells, so a validity mask selects the cells without copying them.
        validity = pa.py_buffer(np.packbits(is_plain, bitorder="little"))
        masked = pa.Array.from_buffers(cells.type, len(cells), [validity, offsets, content])
        try:
            numbers = np.frombuffer(masked.cast(pa.float64()).buffers()[1], count=len(cells))
        except pa.ArrowInvalid:
            return None
        if len(others := np.flatnonzero(is_selected & ~is_plain)):
            numbers[others] = self.parse_numbers(trim_cells(cells.take(others).fill_null("")))
        return None if np.isinf(numbers[others]).any() else numbers.take(indices)

    def mask_sentinels(self, numbers: np.ndarray) -> np.ndarray:
        for sentinel in self.sentinels:
            numbers[numbers == sentinel] = np.nan
        return numbers


def trim_cells(cells: pa.Array) -> pa.Array:
    return pc.utf8_trim(cells, PADDING)


def match_cells(cells: pa.Array, pattern: str) -> np.ndarray:
    """Return the mask of the cells that contain a match of the regular expression."""
    return pc.match_substring_regex(cells, pattern).to_numpy(zero_copy_only=False)


def _parse_plain_numbers(cells: pa.Array) -> np.ndarray:
    is_plain, numbers = match_cells(cells, PLAIN_NUMBER), np.full(len(cells), NON_NUMERIC)
    numbers[is_plain] = cells.filter(is_plain).cast(pa.float64()).to_numpy()
    return numbers


def _parse_formatted_numbers(cells: pa.Array) -> np.ndarray:
    """Parse full-width digits, thousands separators, percentages, −1, 1- and (1)."""
    cells = pc.replace_substring(pc.utf8_normalize(cells, "NFKC"), "−", "-")
    cells = pc.replace_substring_regex(cells, r"^\((.+)\)$|^(.+)-$", r"-\1\2")
    is_percent = match_cells(cells, "%$")
    cells = pc.utf8_rtrim(cells, " %")
    ungrouped = pc.replace_substring_regex(cells, "[, '’]", "")
    cells = pc.if_else(match_cells(cells, _GROUPED), ungrouped, cells)
    return _parse_plain_numbers(cells) / np.where(is_percent, 100, 1)


def _infer_decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the most frequent mark among the unambiguous cells, or None."""
    matches = map(_SINGLE_MARK.fullmatch, filterfalse(_AMBIGUOUS_MARK.fullmatch, cells))
    marks = [match[1] for match in matches if match and match[0].count(match[1]) == 1]
    return max(".,", key=marks.count) if marks else None


def choose_decimal_mark(source: str, rows: list[list[str]], separator: str, default: str) -> str:
    """Return the decimal mark, or "" if no cell has one. A cell such as 1,234 needs `default`."""
    rows = [[m[1] if (m := _WITH_UNIT.fullmatch(c)) else "" for c in row[:500]] for row in rows]
    if mark := _infer_decimal_mark(cell for row in rows for cell in row):
        return mark
    for column in zip_longest(*rows, fillvalue=""):
        if match := next(filter(None, map(_AMBIGUOUS_MARK.fullmatch, column)), None):
            # Semicolon files use either mark; integers in the column suggest that 1.234 is 1234.
            is_ambiguous = any(map(str.isdecimal, column)) if separator == ";" else match[1] == ","
            require(
                default or not is_ambiguous,
                f"{source}: {match[0]!r} may have a decimal mark or a thousands separator; "
                "pass --decimal=point or --decimal=comma",
            )
            mark = default if is_ambiguous else match[1]
    return mark or ""
