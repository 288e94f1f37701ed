"""Parquet files."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.parquet import ParquetFile

from sparsedeploy.data.formats import grid
from sparsedeploy.data.formats.grid import Batch, Grid, Header, Record
from sparsedeploy.errors import InputError
from sparsedeploy.names import normalize_name

# The preview holds several copies of each cell, so long cells count that many times.
LONG_CELL_BYTES, PREVIEW_COPY_COUNT = 1000, 4


class ParquetGrid(Grid):
    """A Parquet file, whose first record is the column names."""

    decimal = "."

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        with self._open_file() as file:
            metadata, self.fields = file.metadata, list(file.schema_arrow)
            groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
            size = sum(group.total_byte_size for group in groups)
            grid.check_decompressed_size(self.name, size, path.stat().st_size)
            grid.check_shape(self.name, metadata.num_rows, metadata.num_columns)
            self.max_rows = metadata.num_rows
            chunks = [group.column(c) for group in groups for c in range(metadata.num_columns)]
            text_chunks = [chunk for chunk in chunks if chunk.physical_type == "BYTE_ARRAY"]
            deltas = {c.path_in_schema for c in text_chunks if "DELTA" in "".join(c.encodings)}
        # pandas stores the levels of an unnamed index last, under names of its own.
        index = re.compile(r"^__index_level_\d+__$")
        self.fields.sort(key=lambda field: not index.match(field.name))
        self.header = Header([normalize_name(index.sub("", item.name)) for item in self.fields], 1)
        # Lists, structs and bytes are not measurements, and are never decoded.
        scalar = "u?int|.*float|double|decimal|bool|time|date|duration|dict|(large_)?string"
        self.scalar_names = [item.name for item in self.fields if re.match(scalar, str(item.type))]
        # Dictionary encoding stores a string once, so sum the decoded size before decoding.
        for name in {chunk.path_in_schema for chunk in text_chunks} & set(self.scalar_names):
            with self._open_file(None if name in deltas else [name]) as file:
                row_count = min(max(1, 2**28 // (size + 1)), 2**16) if name in deltas else 2**16
                for batch in file.iter_batches(row_count, columns=[name], use_threads=False):
                    cells = batch.column(0).dictionary_encode()
                    lengths = pc.binary_length(cells.dictionary).take(cells.indices).drop_null()
                    size += int((lengths := lengths.to_numpy()).sum())
                    size += (PREVIEW_COPY_COUNT - 1) * int(lengths[lengths > LONG_CELL_BYTES].sum())
                    grid.check_decompressed_size(self.name, size, path.stat().st_size)

    def iter_records(self) -> Iterator[Record]:
        yield [field.name for field in self.fields]
        for table in self._iter_tables(dict.fromkeys(range(len(self.fields)), True), 20_000):
            yield from map(list, zip(*table.to_pydict().values(), strict=True))

    def iter_batches(self, header: Header, as_text: dict[int, bool]) -> Iterator[Batch]:
        return self._iter_tables(as_text, grid.BATCH_CELLS)

    def _iter_tables(self, as_text: dict[int, bool], cell_count: int) -> Iterator[pa.Table]:
        def convert_column(field: pa.Field, is_text: bool) -> pa.Array:
            if field.name not in stored:
                return pa.repeat(f"({field.type})", len(batch))
            if is_text or not (pa.types.is_floating(field.type) or pa.types.is_integer(field.type)):
                return stored[field.name].cast(pa.string()).fill_null("")
            return stored[field.name].cast(pa.float64(), safe=False)

        with self._open_file() as file:
            row_count = cell_count // min(len(self.fields), 1000)
            for batch in file.iter_batches(row_count, columns=self.scalar_names, use_threads=False):
                batch.validate(full=True)
                stored = dict(zip(batch.schema.names, batch.columns, strict=True))
                columns = [convert_column(self.fields[c], flag) for c, flag in as_text.items()]
                yield pa.table(columns, list(map(str, as_text)))

    @contextmanager
    def _open_file(self, as_dictionary: list[str] | None = None) -> Iterator[ParquetFile]:
        try:
            with ParquetFile(self.name, read_dictionary=as_dictionary) as file:
                yield file
        except MemoryError:
            raise
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise InputError(f"{self.name} is not a readable Parquet file ({error})") from None
