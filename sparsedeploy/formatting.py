"""Formatting of numbers and tables, for both the console and the report."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class TextTable:
    title: str
    header: list[str]
    rows: list[list[str]]


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Aligned columns that never wrap or truncate a cell, whatever the terminal's width."""
    table = [list(header), *([str(cell) for cell in row] for row in rows)]
    first_width, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return "\n".join(
        "  ".join([first.ljust(first_width), *map(str.rjust, cells, widths, strict=True)]).rstrip()
        for first, *cells in table
    )


def format_number(value: float, error: float | None = None) -> str:
    """At least three significant digits, and `error` with the same number of decimals."""
    exponent = math.floor(math.log10(abs(value) or 1))
    spec = f".{3 if exponent == 0 else max(0, 2 - exponent)}f" if -6 <= exponent <= 9 else ".2e"
    return f"{value:{spec}}" + ("" if error is None else f" ± {error:{spec}}")


def format_named_values(values: Mapping[str, float], spec: str = ".3f") -> str:
    return ", ".join(f"{name} {value:{spec}}" for name, value in values.items())
