"""Reading of an existing model's inputs, by name, from any files that `read_table` accepts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from sparsedeploy.data.layout.parsed import GENERATED, Table
from sparsedeploy.data.layout.paths import expand_paths
from sparsedeploy.data.layout.preview import FilePreview
from sparsedeploy.data.options import File
from sparsedeploy.data.record import ReaderState
from sparsedeploy.data.roles.columns import ColumnRoles
from sparsedeploy.data.roles.groups import Grouping
from sparsedeploy.data.roles.measurements import parse_measurements
from sparsedeploy.data.roles.splitting import SplitStrategy, choose_split_strategy
from sparsedeploy.data.samples import read_samples
from sparsedeploy.data.signals.recordings import select_samples
from sparsedeploy.errors import require
from sparsedeploy.names import format_count, require_names
from sparsedeploy.task import CLASSIFICATION, infer_task


@dataclass(frozen=True, eq=False)
class Inputs:
    """`table` holds the inputs in the model's order; `ids` are the columns that name rows."""

    table: Table
    ids: Sequence[tuple[str, pa.Array]] = ()
    labels: Table | None = None
    split_strategy: SplitStrategy = SplitStrategy()  # noqa: RUF009
    recordings: Grouping | None = None


def stream_inputs(paths: Sequence[File], reading: ReaderState) -> Iterator[Inputs]:
    """Yield the inputs in blocks if one file has all their columns, and else in one block."""
    files, names = expand_paths(paths, reading), reading.inputs
    preview = FilePreview.open_file(Path(files[0]), reading, names)
    header, columns = preview.header.names, preview.find_columns(names)
    if files[1:] or reading.samples or preview.is_transposed(names) or len(columns) < len(names):
        yield read_inputs(paths, reading)
        return
    keys = [] if (key := preview.find_id_column()) is None else [key]
    verbatim, row_count, first = [key, *preview.find_columns(reading.features)], 0, None
    # Without ids, predictions are matched by position, so an empty row gets one too.
    for block in preview.iter_blocks([*columns, *keys], verbatim, keep_empty=not keys):
        table = _parse_inputs(block.select_columns(range(len(names))), reading)
        row_count, first = row_count + len(table), table.lines[0] if first is None else first
        yield Inputs(table, [(header[key] or "id", block.get_text(len(names))) for key in keys])
    empty_count = table.lines[-1] - first + 1 - row_count
    reading.skip_items(empty_count, "row", "with no sample (empty, or a remark)")


def read_inputs(paths: Sequence[File], reading: ReaderState, with_labels: bool = False) -> Inputs:
    """Read `reading.inputs` and, if they are requested and present, the labels and groups."""
    repeats, reading.repeats = reading.repeats, {}
    table = read_samples(paths, reading)
    columns = require_names(table.source, reading.inputs, table.names)
    for name in (table.names[column] for column in columns):
        actual, expected = reading.repeats.get(name, 1), repeats.get(name, 1)
        rows = f"{format_count(actual, 'row')} {name!r}"
        require(actual == expected, f"{table.source} has {rows}, but training had {expected}")

    labels, split_strategy, recordings = None, SplitStrategy(), None
    with_labels &= len(table.find_columns(reading.label)) == len(reading.label) > 0
    if reading.raw or with_labels:
        roles = ColumnRoles(table, reading)
        roles.unassigned = sorted(set(roles.unassigned).difference(columns))
        select_samples(roles)
        table, recordings = roles.table, roles.recordings
    if with_labels:
        labels = table.select_columns(roles.labels)
        y = np.nan_to_num(labels.numbers, posinf=0)
        y = labels.factorize_column(0)[0] if infer_task(y) == CLASSIFICATION else y
        has_group = table.find_columns(ReaderState(group=reading.group).group_columns)
        reading.group = reading.group if has_group or reading.group == "none" else None
        split_strategy = choose_split_strategy(roles, columns, y)
    # With several files, the file name is part of each row's id.
    keys = [c for c, origin in enumerate(table.origins) if origin == GENERATED and not reading.raw]
    keys = [column for column in keys if table.find_changes(column).any()][:1]
    keys += [table.names.index(reading.id)] if reading.id in table.names else []
    ids = [(table.names[key] or "id", table.get_text(key)) for key in keys]
    table = _parse_inputs(table.select_columns(columns), reading)
    return Inputs(table, ids, labels, split_strategy, recordings)


def _parse_inputs(table: Table, reading: ReaderState) -> Table:
    categorical = table.find_columns(reading.features)
    columns = [column for column in table.find_text_columns() if column not in categorical]
    parse_measurements(table, columns, reading)
    return table
