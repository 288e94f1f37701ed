"""Detection of a file's format from its content."""

import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from sparsedeploy import files
from sparsedeploy.data.formats.declared import HEADER_READERS, JcampGrid
from sparsedeploy.data.formats.delimited import TextGrid, find_separator
from sparsedeploy.data.formats.grid import Grid
from sparsedeploy.data.markers import TIME_STAMP
from sparsedeploy.data.record import ReaderState
from sparsedeploy.errors import require

_MARKUP = re.compile(r'\[?\{"|[\[{]$|<(\?xml|!doctype|html)', re.IGNORECASE)


def open_grid(path: Path, reading: ReaderState, expected_names: Sequence[str]) -> Grid:
    """Open `path`. In a workbook, `expected_names` identify the worksheet."""
    if any(files.has_marker(path, magic, 4) for magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        from sparsedeploy.data.formats.workbook import SheetGrid

        return SheetGrid(path, reading, expected_names)
    if files.has_marker(path, b"PAR1\x15", 5):
        from sparsedeploy.data.formats.parquet import ParquetGrid

        return ParquetGrid(path)
    grid = TextGrid(path)
    if not grid.encoding.lower().startswith("utf"):
        reading.add_assumption(f"The text encoding is {grid.encoding}.", print_note=False)
    lines = (line.strip() for line in islice(grid.iter_lines(), 1000))
    first_line = next((line for line in lines if line and line[0] != "%"), "")
    if first_line.startswith("##TITLE"):
        return JcampGrid(grid)
    is_markup = "\0" in first_line[:2] or _MARKUP.match(first_line)
    require(not is_markup, f"{path} is not a table; save it as CSV in UTF-8, or as .xlsx")
    for signature, read_header in HEADER_READERS.items():
        if re.match(signature, first_line):
            grid.header = read_header(grid)
            return grid
    if any(map(TIME_STAMP.match, islice(lines, 4))):
        grid.ignored_pattern, grid.skipped = TIME_STAMP, "the serial monitor's time stamps"
    grid.separator = find_separator(grid.name, grid.iter_lines())
    return grid
