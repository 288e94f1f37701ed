"""`sparsedeploy predict`."""

import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from sparsedeploy import files
from sparsedeploy.cli import model_arguments, options
from sparsedeploy.cli.printing import print_note
from sparsedeploy.errors import InputError

if TYPE_CHECKING:
    from sparsedeploy.arrays import Array
    from sparsedeploy.data.layout.parsed import Table
    from sparsedeploy.evaluation.evaluator import Columns
    from sparsedeploy.network.model import Network

# Indexed by is_out_of_range + 2 * is_unknown.
FLAGS = ("", "out of range", "unknown", "out of range and unknown")
# The last columns, `filled` and `flag`, are written only if some row has a value in them.
OPTIONAL_COLUMN_COUNT = 2


@options.add_reading_options()
def predict(
    data: options.Data,
    model: model_arguments.Model = model_arguments.DEFAULT_MODEL,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="FILE", help="Write here, not to stdout.")
    ] = None,
    *,
    reading: options.ReadingOptions,
) -> None:
    """Predict each sample of a table, or each window of raw samples, as CSV."""
    from sparsedeploy.data.formats.grid import convert_memory_error
    from sparsedeploy.data.predictions import write_predictions

    network, counts = model_arguments.load_compacted_network(model), Counter[str]()
    predict_blocks = _predict_windows if network.windows else _predict_rows
    blocks = predict_blocks(network, data or [], **reading)
    batches = (_build_batch(columns, counts) for columns in blocks)
    with convert_memory_error():
        if output is None:
            write_predictions(batches, OPTIONAL_COLUMN_COUNT, sys.stdout.buffer)
            sys.stdout.flush()
        else:
            with files.replace_table_atomically(output, "predictions") as stream:
                write_predictions(batches, OPTIONAL_COLUMN_COUNT, stream)
            print_note(f"Wrote {counts['rows']:,} predictions to {output}.")
    total = f"{counts['rows']:,} {'windows' if network.windows else 'rows'}"
    if counts["filled"]:
        print_note(
            f"Missing values in {counts['filled']:,} of {total} took the training median "
            f"(see 'filled')."
        )
    if kinds := ", ".join(f"{counts[flag]:,} {flag}" for flag in FLAGS[1:] if counts[flag]):
        print_note(f"Flagged {counts['rows'] - counts['']:,} of {total} ({kinds}); see 'flag'.")


def _build_batch(columns: Columns, counts: Counter[str]) -> Any:
    """Convert one block to an Arrow record batch, and add its rows and flags to `counts`."""
    import pyarrow as pa

    (_, filled), (_, flags) = columns[-OPTIONAL_COLUMN_COUNT:]
    counts.update(rows=len(flags), filled=int((filled > 0).sum()))
    counts.update({flag: int((flags == code).sum()) for code, flag in enumerate(FLAGS)})
    names, cells = zip(*columns[:-1], ("flag", pa.array(FLAGS).take(flags)), strict=True)
    return pa.record_batch(list(cells), names=names)


def _predict_rows(network: Network, data: list[Path], **reader_options: Any) -> Iterator[Columns]:
    import numpy as np

    from sparsedeploy.cli.reading import build_reading, encode_inputs, print_notes
    from sparsedeploy.data.inputs import stream_inputs

    reading = build_reading(network, **reader_options)
    for block in stream_inputs(data, reading):
        X = encode_inputs(network, block.table)
        *columns, flags = _compute_columns(network, X, block.table, None)
        yield [*block.ids, *columns, ("filled", np.isnan(X).sum(axis=1)), flags]
    print_notes(reading)


def _predict_windows(
    network: Network, data: list[Path], **reader_options: Any
) -> Iterator[Columns]:
    import numpy as np
    import pyarrow as pa

    from sparsedeploy.cli.reading import read_for_model

    rows = read_for_model(network, data, **reader_options)
    windows = rows.segmentation
    assert windows and rows.recordings is not None
    *columns, flags = _compute_columns(network, windows.X, None, windows.segments)
    names = pa.array(rows.recording_names).take(rows.recordings[windows.rows])
    filled = np.zeros(len(names), int)
    yield [("recording", names), ("start", windows.offsets), *columns, ("filled", filled), flags]


def _compute_columns(
    network: Network, X: Array, table: Table | None, recordings: Array | None
) -> Columns:
    """The task's columns, and last each row's index into FLAGS."""
    import numpy as np

    from sparsedeploy.evaluation.evaluation import get_evaluator

    with np.errstate(all="ignore"):
        inference = network.infer(X, recordings)
        flags = network.is_out_of_range(X) + 2 * inference.is_unknown
    if table and (overflows := ~np.isfinite(inference.values).all(axis=1)).any():
        row = int(overflows.argmax())
        cell = table.describe_cell(row, int(np.nan_to_num(abs(X[row])).argmax()))
        raise InputError(f"{cell}, which is too large for the model")
    return [*get_evaluator(network).build_columns(X, inference), ("flag", flags)]
