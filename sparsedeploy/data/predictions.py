"""Predictions as CSV, written in bounded memory."""

from collections.abc import Iterable, Sequence
from tempfile import TemporaryFile
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

from sparsedeploy.data.formats.cells import PLAIN_NUMBER

NUMBER_FORMAT = "%#.12g"


def write_predictions(blocks: Iterable[Any], optional_count: int, output: BinaryIO) -> None:
    """Write Arrow batches, omitting those of the last `optional_count` columns that are empty.

    Blocks are buffered on disk, since the header depends on all of them, and so that an invalid
    row leaves no partial output.
    """
    with TemporaryFile() as buffer:
        writer, retained = None, set[int]()
        for block in blocks:
            writer = writer or pa.ipc.new_stream(buffer, block.schema)
            writer.write_batch(block)
            for index, cells in enumerate(block.columns):
                if index < block.num_columns - optional_count or pc.max(cells).as_py():
                    retained.add(index)
        buffer.seek(0)
        reader = pa.ipc.open_stream(buffer)
        fields = [reader.schema[index] for index in sorted(retained)]
        output.write((",".join(escape_cells([field.name for field in fields])) + "\n").encode())
        line = ",".join(NUMBER_FORMAT if f.type == pa.float64() else "%s" for f in fields) + "\n"
        for batch in reader:
            cells = [
                column.to_numpy().tolist()
                if pa.types.is_primitive(column.type)
                else escape_cells(column)
                for column in batch.select(sorted(retained)).columns
            ]
            output.write("".join(map(line.__mod__, zip(*cells, strict=True))).encode())


def escape_cells(text: Sequence[str] | pa.Array) -> list[str]:
    """Quote `text` for CSV, with an apostrophe before anything a spreadsheet would evaluate."""
    text = text.cast(pa.string()) if isinstance(text, pa.Array) else pa.array(text, pa.string())
    # Where the list separator is a semicolon, a spreadsheet starts a new cell after one.
    escaped = pc.replace_substring_regex(text, r"(^|[;\t\r\n])([\s\x22]*(?:[=@]|[-+].))", r"\1'\2")
    text = pc.if_else(pc.match_substring_regex(text, PLAIN_NUMBER), text, escaped)
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
    text = pc.if_else(pc.match_substring_regex(text, r'[,;"\t\r\n]'), quoted, text)
    return text.to_numpy(zero_copy_only=False).tolist()
