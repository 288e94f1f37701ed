"""Delimited text files, plain or gzipped."""

import gzip
import io
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import chardet
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from sparsedeploy import files
from sparsedeploy.data.formats import grid
from sparsedeploy.data.formats.cells import is_number
from sparsedeploy.data.formats.grid import Batch, Grid, Header, Record, TextRows
from sparsedeploy.errors import InputError, require

# A table has too few words for chardet to discriminate among all encodings.
ENCODINGS: tuple[str, ...] = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")
ENCODINGS += ("cp1252", "cp1250", "cp1251", "gb18030", "cp932")
MAX_LINE_BYTES, DETECTION_BYTES = 32 * 2**20, 16 * 2**20
CHUNK_CHARACTERS, PREVIEW_CHARACTERS, MAX_QUOTED_CHARACTERS = 2**21, 2**15, 2**17
COMMENT_PREFIXES = ("#", "%")
_QUOTED = re.compile(r'"([^"]*)"')
_ROW_END = "\x1e"  # ASCII record separator


class TextGrid(Grid):
    """Each match of `ignored_pattern` is replaced by its first group before a line is split."""

    quote = '"'
    escape: str | None = None
    ignored_pattern: re.Pattern[str] | None = None

    def __init__(self, path: Path) -> None:
        """Scan the file once, so that the size limits are checked before anything is stored."""
        self.name, self.path, self.max_rows = str(path), path, 1
        self.byte_count, line_length = 0, 0
        grid.check_limit(self.name, path.stat().st_size, grid.MAX_BYTES, "bytes")
        with self._open_binary() as (stream, file):
            while chunk := stream.read(2**18):
                codes = np.frombuffer(chunk, np.uint8)
                is_line_end = codes == ord("\n")
                if b"\r" in chunk:  # a line may end in CR alone
                    is_line_end |= (codes == ord("\r")) & ~np.append(is_line_end[1:], False)
                self.max_rows += int(np.count_nonzero(is_line_end))
                self.byte_count += len(chunk)
                line_length = 0 if is_line_end.any() else line_length + len(chunk)
                grid.check_decompressed_size(self.name, self.byte_count, file.tell())
                grid.check_limit(self.name, line_length, MAX_LINE_BYTES, "bytes in a line")
                grid.check_limit(self.name, self.max_rows - 1, grid.MAX_ROWS, "rows")
            stream.seek(0)
            guess = chardet.detect(
                stream.read(DETECTION_BYTES), max_bytes=DETECTION_BYTES, include_encodings=ENCODINGS
            )
        require(guess["encoding"], f"{path} is not a text table, a workbook or a Parquet file")
        self.encoding = str(guess["encoding"]).replace("ascii", "utf-8")  # its superset

    def iter_lines(self) -> Iterator[str]:
        with self._open_binary() as (content, _), io.TextIOWrapper(content, self.encoding) as text:
            yield from map(self._remove_ignored, text)

    def iter_records(self) -> Iterator[Record]:
        for rows in self._iter_chunks(PREVIEW_CHARACTERS):
            yield from rows.to_records()

    def iter_batches(self, header: Header, as_text: dict[int, bool]) -> Iterator[Batch]:
        skip_count = header.start
        for rows in self._iter_chunks(CHUNK_CHARACTERS):
            yield rows.take_rows(slice(skip_count, None))
            skip_count = max(skip_count - len(rows), 0)

    @contextmanager
    def _open_binary(self) -> Iterator[tuple[Any, BinaryIO]]:
        """Yield the decompressed stream and the underlying file."""
        is_gzip = files.has_marker(self.path, b"\x1f\x8b", 2)
        try:
            with self.path.open("rb") as file, gzip.open(file) if is_gzip else file as stream:
                yield stream, file
        except (gzip.BadGzipFile, zlib.error, EOFError) as cause:
            raise InputError(f"{self.name} is a damaged or incomplete gzip ({cause})") from None
        except UnicodeError:
            raise InputError(f"{self.name} mixes text encodings; save it as UTF-8") from None

    def _remove_ignored(self, text: str) -> str:
        return self.ignored_pattern.sub(r"\1", text) if self.ignored_pattern else text

    def _iter_chunks(self, character_count: int) -> Iterator[TextRows]:
        """Split the file in chunks of whole lines. A quoted line break extends its chunk."""
        with self._open_binary() as (content, _), io.TextIOWrapper(content, self.encoding) as text:
            while chunk := text.read(character_count) + text.readline():
                cells, max_length = self._split_cells(chunk), len(chunk) + MAX_QUOTED_CHARACTERS
                while (unclosed := cells[-1].as_py()) is not None:
                    extension = text.read(PREVIEW_CHARACTERS) + text.readline()
                    require(
                        extension and len(chunk) < max_length,
                        f"{self.name} has a quote that is never closed (before {unclosed[:20]!r})",
                    )
                    cells = self._split_cells(chunk := chunk + extension)
                has_quotes = self.quote in chunk
                yield self._restore_quoted(cells) if has_quotes else TextRows.from_cells(cells)

    def _split_cells(self, text: str) -> pa.Array:
        """Return all cells in row-major order, with a null after each row.

        Every separator becomes a line break, so Arrow parses a single column. Rows may then differ
        in length, and the cost does not depend on the column count.
        """
        content, separator = self._remove_ignored(text).encode(), self.separator.encode()
        if separator == b" ":
            content = re.sub(rb"(?m)^ +|(?<= ) +", b"", content)
        elif (quote := self.quote.encode()) in content and b" " + quote in content:
            padded_cell = rb'(?m)(^|[%b]) *("(?:[^"]|"")*+")'.replace(b'"', quote) % separator
            content = re.sub(padded_cell, rb"\1\2", content)
        content += b"" if content.endswith(b"\n") else b"\n"
        if self.quote not in text and not self.escape:
            return _split_unquoted(content, separator)
        content = content.replace(b"\n", f"\n{_ROW_END}\n".encode()).replace(separator, b"\n")
        return pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(
                column_names=["cell"], block_size=len(content) + 1, use_threads=False
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.separator,
                quote_char=self.quote,
                escape_char=self.escape or False,
                newlines_in_values=True,
                ignore_empty_lines=False,
            ),
            pyarrow.csv.ConvertOptions(
                column_types={"cell": pa.string()},
                null_values=[_ROW_END],
                strings_can_be_null=True,
                check_utf8=False,
            ),
        )["cell"].combine_chunks()

    def _restore_quoted(self, cells: pa.Array) -> TextRows:
        """Undo the replacements of `_split_cells` inside quoted cells."""
        if b"\n" not in (content := cells.buffers()[2].to_pybytes()):
            return TextRows.from_cells(cells)
        for old, new in (f"\n{_ROW_END}\n", _ROW_END), ("\n", self.separator), (_ROW_END, "\n"):
            cells = pc.replace_substring(cells, old, new)
        if _ROW_END.encode() not in content:
            return TextRows.from_cells(cells)
        records = []
        for record in TextRows.from_cells(cells).to_records():
            # Complete rows between two quotes are not one cell: the quotes are literal characters.
            rows = [line.split(self.separator) for line in self.separator.join(record).split("\n")]
            records += rows if set(map(len, rows)) == {max(len(record), 2)} else [record]
        return TextRows.from_records(records)


def _split_unquoted(content: bytes, separator: bytes) -> pa.Array:
    """Without quotes, the cell boundaries are exactly the separators and line breaks."""
    codes = np.frombuffer(content.replace(b"\n", separator + b"\n"), np.uint8)
    ends = np.flatnonzero(is_end := (codes == ord(separator)) | (codes == ord("\n")))
    offsets = np.concatenate([[-1], ends], dtype=np.int32)
    offsets -= np.arange(-1, len(ends), dtype=np.int32)
    validity = pa.py_buffer(np.packbits(codes[ends] != ord("\n"), bitorder="little"))
    # Arrow's filter takes a bit mask, and is faster than NumPy's or than `bytes.translate`.
    mask = [None, pa.py_buffer(~np.packbits(is_end, bitorder="little"))]
    characters = pa.array(codes).filter(pa.Array.from_buffers(pa.bool_(), len(codes), mask))
    buffers = [validity, pa.py_buffer(offsets), characters.buffers()[1]]
    return pa.Array.from_buffers(pa.string(), len(ends), buffers)


def find_separator(source: str, lines: Iterable[str]) -> str:
    """Return the separator that gives the most rows of one width and, on a tie, most numbers."""
    nonblank_lines = filter(str.strip, lines)
    preview, character_count = [], 0
    while character_count < 2**13 and (line := next(nonblank_lines, "")):
        preview.append(line)
        is_comment = line.startswith(COMMENT_PREFIXES) and len(preview) < 10_000
        character_count += 0 if is_comment else len(line)
    uncommented = [line for line in preview if not line.startswith(COMMENT_PREFIXES)]
    preview = uncommented + list(islice(nonblank_lines, 8)) or preview
    for line in preview:
        grid.check_limit(source, max(map(line.count, "\t;|,")), grid.MAX_COLUMNS, "columns")
    comma_lines = [line.strip() for line in preview if "," in line]
    has_decimal_commas = all(re.fullmatch(r"-?\d+,\d+", line) for line in comma_lines)
    if comma_lines and "," not in preview[0] and has_decimal_commas:
        return "\t"  # a single column
    preview = [_QUOTED.sub(lambda m: "0" if is_number(m[1]) else "text", line) for line in preview]

    def score_separator(separator: str) -> tuple[float, int]:
        rows = [line.split(separator) for line in preview]
        rows = [list(filter(None, row)) for row in rows] if separator == " " else rows
        widths = Counter(map(len, rows[len(rows) // 2 :][-8:]))
        width = max(widths, key=widths.__getitem__, default=0)
        rows = [row for row in rows if len(row) > 1 and abs(len(row) - width) <= 1 < width]
        cells = [cell.strip() for row in rows[-16:] for cell in row[:50]]
        # Titles and names contain spaces too, so halve their score if other separators remain.
        other_separator = re.compile(r"[\t;|]|,.*,|,\D|,$")
        is_mixed = separator == " " and any(map(other_separator.search, cells[-5:]))
        return len(rows) / (1 + is_mixed), sum(map(is_number, cells))

    return max("\t;|, ", key=score_separator)
