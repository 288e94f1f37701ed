"""The row interface that all tabular formats implement, and the input size limits."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import batched, islice

import numpy as np
import pyarrow as pa

from sparsedeploy.errors import InputError

MAX_BYTES = 4 * 2**30
# Sparse tables compress about 50:1. A file with a far higher ratio has a lower size limit.
MAX_COMPRESSION_RATIO, MAX_HIGHLY_COMPRESSED_BYTES = 250, 256 * 2**20
MAX_ROWS, MAX_COLUMNS, MAX_CELLS = 20_000_000, 1_000_000, 400_000_000
BATCH_CELLS = 500_000

type Record = list[str]
# Rows of text, or only the requested columns, as strings or floats.
type Batch = TextRows | pa.Table


@dataclass(frozen=True, eq=False)
class TextRows:
    """Rows of unequal length. Row i is `cells[starts[i]:ends[i]]`; `cells[ends[i]]` is null."""

    cells: pa.Array
    starts: np.ndarray
    ends: np.ndarray

    @classmethod
    def from_cells(cls, cells: pa.Array) -> TextRows:
        ends = np.flatnonzero(cells.is_null().to_numpy(zero_copy_only=False))
        return cls(cells, np.append(0, ends + 1)[:-1], ends)

    @classmethod
    def from_records(cls, records: Iterable[Record]) -> TextRows:
        cells = [cell for record in records for cell in (*record, None)]
        return cls.from_cells(pa.array(cells, pa.string()))

    def __len__(self) -> int:
        return len(self.starts)

    def take_rows(self, rows: slice | np.ndarray) -> TextRows:
        return TextRows(self.cells, self.starts[rows], self.ends[rows])

    def get_indices(self, columns: Sequence[int] | np.ndarray) -> np.ndarray:
        """Return the (columns, rows) indices into `cells`. An absent cell gets its row's null."""
        indices = np.add.outer(np.asarray(columns, int), self.starts)
        return np.minimum(indices, self.ends, out=indices)

    def take_columns(self, columns: Sequence[int] | np.ndarray) -> pa.Array:
        """Return the cells in column-major order. An absent cell is empty."""
        cells = self.cells.take(self.get_indices(columns).ravel())
        return cells.fill_null("") if cells.null_count else cells

    def to_records(self) -> Iterator[Record]:
        for start, end in zip(self.starts.tolist(), self.ends.tolist(), strict=True):
            yield self.cells[start:end].to_pylist()


def check_limit(source: object, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise InputError(f"{source} is too large: the limit is {limit:,} {unit}")


def check_decompressed_size(source: str, size: int, packed_size: int) -> None:
    check_limit(source, size, MAX_BYTES, "bytes unpacked")
    if size > MAX_COMPRESSION_RATIO * packed_size:
        unit = f"bytes for a file that unpacks to over {MAX_COMPRESSION_RATIO} times its size"
        check_limit(source, size, MAX_HIGHLY_COMPRESSED_BYTES, unit)


def check_shape(source: str, row_count: int, width: int) -> None:
    check_limit(source, row_count, MAX_ROWS, "rows")
    check_limit(source, width, MAX_COLUMNS, "columns")
    check_limit(source, row_count * width, MAX_CELLS, "cells")


@contextmanager
def convert_memory_error() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise InputError(
            "the data does not fit in the memory that is available; "
            "a table takes about 12 bytes for each cell, and twice that while it is read"
        ) from None


@dataclass(frozen=True)
class Header:
    """The column names, the index of the first data row, and the metadata rows above it.

    `declared` maps column names to the role that the file declares: "nominal" or "no feature".
    `rate` is a declared sampling rate. Rows may omit the last `optional_count` cells. If the file
    has no header, the names are generated and `error` is the message for a layout that needs one.
    """

    names: list[str]
    start: int
    metadata_rows: Sequence[Record] = ()
    samples_in_columns: bool = False
    declared: dict[str, str] = field(default_factory=dict)
    rate: float | None = None
    optional_count: int = 0
    error: str = ""


class Grid:
    """A format implements `iter_records`, and may override `iter_batches` with a faster path."""

    name: str
    max_rows: int
    separator = ""
    decimal = ""  # where the format fixes the decimal mark
    header: Header | None = None  # where the format declares it
    skipped = ""  # describes the content that the format ignores

    def iter_records(self) -> Iterator[Record]:
        """Yield every row, including blank ones, so that indices match spreadsheet row numbers."""
        raise NotImplementedError

    def iter_batches(self, header: Header, as_text: dict[int, bool]) -> Iterator[Batch]:
        """Yield the data rows. `as_text` maps each required column to whether it is text."""
        records = islice(self.iter_records(), header.start, None)
        row_count = 1 + BATCH_CELLS // (1 + len(header.names))
        return map(TextRows.from_records, batched(records, row_count, strict=False))
