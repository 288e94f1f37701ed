"""Reading data files for an existing model: its inputs, and labels in its own encoding."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from sparsedeploy.arrays import Array
from sparsedeploy.cli.printing import print_note
from sparsedeploy.data.formats.grid import convert_memory_error
from sparsedeploy.data.inputs import read_inputs
from sparsedeploy.data.layout.parsed import DEFAULT_NOTATION, PATH, Table
from sparsedeploy.data.record import ReaderState
from sparsedeploy.data.roles.groups import Grouping
from sparsedeploy.data.roles.labels import is_labelled, parse_responses
from sparsedeploy.errors import require
from sparsedeploy.names import find_names, format_count, format_list
from sparsedeploy.network.heads import LabelHead
from sparsedeploy.network.model import Network
from sparsedeploy.network.preprocessing.features import Features
from sparsedeploy.network.preprocessing.windows import Windows
from sparsedeploy.network.segmentation import Segmentation


@dataclass(frozen=True, eq=False)
class ModelData:
    """`values`, `y`, `groups` and `recordings` have an entry for each row or raw sample.

    A classifier's `y` holds its own labels, the text of an unseen class, or None. A regression's
    has a column for each response, with NaN for none. `order` sorts the rows of a time series.
    `paths` are the files read, and `notes` says what the reader assumed or excluded.
    """

    values: Array
    y: Array | None
    groups: Array | None
    order: Array | None
    recordings: Array | None
    recording_names: Sequence[str]
    rate: float | None
    windows: Windows | None
    paths: list[Path]
    notes: list[str]

    @cached_property
    def segmentation(self) -> Segmentation | None:
        """The windows of the whole recordings, labelled or not."""
        if self.windows is None:
            return None
        return self.windows.segment_table(self.values, None, self.recordings)

    @property
    def X(self) -> Array:
        """The rows, or the windows."""
        return self.segmentation.X if self.segmentation else self.values

    @property
    def frames(self) -> Sequence[Array]:
        return self.segmentation.frames if self.segmentation else ()


@convert_memory_error()
def read_for_model(
    network: Network, data: Path | Sequence[Path], *, labels: bool = False, **options: Any
) -> ModelData:
    """`options` override the model's reading record. Notes are printed to standard error."""
    reading, windows = build_reading(network, **options), network.windows
    inputs = read_inputs([data] if isinstance(data, Path) else data, reading, labels)
    for option in ("group", "recording"):
        is_valid = options.get(option) in (None, "none", *reading.breaks, reading.group)
        require(is_valid, f"--{option} {options.get(option)!r} is not a column of the data")
    values, recordings = encode_inputs(network, inputs.table), inputs.recordings
    if windows and recordings:
        _check_recordings(windows, values, recordings, reading)
    return ModelData(
        values=values,
        y=None if inputs.labels is None else _encode_labels(network, inputs.labels),
        groups=inputs.split_strategy.groups.names if inputs.split_strategy.groups else None,
        order=inputs.split_strategy.order,
        recordings=recordings.codes if recordings else None,
        recording_names=tuple(recordings.levels) if recordings else (),
        rate=reading.rate,
        windows=windows,
        paths=reading.source_files,
        notes=print_notes(reading),
    )


def build_reading(network: Network, **options: Any) -> ReaderState:
    """Return the reader's state for the model's inputs, from its record and `options`."""
    source, windows, columns = network.source, network.windows, network.label_columns
    label = options["label"] = options.get("label") or columns
    require(
        len(label) == len(columns),
        f"--label names {format_count(len(label), 'column')}, but the model predicts "
        f"{len(columns)}: {format_list(columns)}",
    )
    options["missing"] = [*source.missing, *(options.get("missing") or ())]
    reading = ReaderState.from_record(network.reading, inputs=list(network.inputs), **options)
    reading.raw, reading.model_rate = bool(windows), windows.rate if windows else None
    if isinstance(source, Features):
        ranges = zip(source.low.tolist(), source.high.tolist(), strict=True)
        reading.limits = dict(zip(source.names, ranges, strict=True)) | reading.limits
        reading.features = list(source.levels)
    return reading


def encode_inputs(network: Network, table: Table) -> Array:
    """The inputs as numbers, with each category as the index of its level."""
    source = network.source
    if isinstance(source, Features):
        for column in map(source.names.index, source.levels):
            codes, levels = table.factorize_column(column)
            values = source.encode_levels(source.names[column], levels.tolist())[codes]
            table.numbers[:, column] = np.where(is_labelled(table, column), values, np.nan)
    return table.get_finite_numbers()


def print_notes(reading: ReaderState) -> list[str]:
    """Print the reader's exclusions and notes to standard error, and return them."""
    notes = list(dict.fromkeys(filter(None, [reading.format_exclusions([]), *reading.notes])))
    for line in notes:
        print_note(line)
    return notes


def _encode_labels(network: Network, table: Table) -> Array | None:
    head = network.head
    if not isinstance(head, LabelHead):
        return parse_responses(table, range(len(table.names))).get_finite_numbers()
    codes, levels = table.factorize_column(0)
    numbers = table.notation.parse_numbers(pa.array(levels))
    class_numbers, labels = DEFAULT_NOTATION.parse_numbers(pa.array(head.outputs)), levels.copy()
    for code, level in enumerate(levels):
        index = find_names("the model", [level], head.outputs)[0]
        # "1.0" matches the class 1, unless several classes have that numeric value.
        matches = np.flatnonzero((class_numbers == numbers[code]) & np.isfinite(class_numbers))
        if index is not None or len(matches) == 1:
            labels[code] = head.labels[matches[0] if index is None else index]
    is_class = (head.encode_labels([label])[0][0] < head.class_count for label in labels)
    if table.origins[0] == PATH and not any(is_class):
        return None  # the file names are not class labels
    (labels := labels[codes])[~is_labelled(table, 0)] = None
    return labels


def _check_recordings(windows: Windows, X: Array, runs: Grouping, reading: ReaderState) -> None:
    short = [] if windows.pad else list(runs.levels[np.bincount(runs.codes) < windows.window])
    reason = f"shorter than the window ({format_list(short, 4)})"
    reading.skip_items(len(short), "recording", reason)
    if count := int(np.isnan(X).sum()):
        reading.notes.append(f"{format_count(count, 'missing sample')} took the reading before.")
