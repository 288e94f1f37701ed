"""`sparsedeploy verify`."""

from typing import TYPE_CHECKING

from sparsedeploy.cli import model_arguments, options
from sparsedeploy.cli.printing import print_note, print_table
from sparsedeploy.errors import CheckError

if TYPE_CHECKING:
    from sparsedeploy.verification.reference import StageResult
    from sparsedeploy.verification.verification import VerificationResult


@options.add_reading_options()
def verify(
    model: model_arguments.Model = model_arguments.DEFAULT_MODEL,
    data: options.Data = None,
    export: model_arguments.ExportDirectory = None,
    *,
    reading: options.ReadingOptions,
) -> None:
    """Check the exported ONNX and C against the model."""
    from sparsedeploy.verification.verification import verify_export

    network = model_arguments.load_compacted_network(model)
    directory = model_arguments.find_export_directory(network, model, export)
    existing = directory if directory.is_dir() else None
    rows = model_arguments.read_optional_data(network, data, reading)
    X, recordings = (rows.X, rows.frames) if rows else (None, ())
    print_verification(verify_export(network, existing, X, recordings=recordings))


def print_verification(result: VerificationResult) -> None:
    """Print the table of stages, and then raise CheckError if any stage failed."""
    for message in result.notes:
        print_note(f"{message}.")
    rows, kind = "windows" if result.n_recordings else "rows", "synthetic " * result.synthetic
    recordings = f" (recordings: {result.n_recordings:,})" * bool(result.n_recordings)
    print(f"Against float64, on {result.n_rows:,} {kind}{rows}{recordings}:")
    table = [_format_cells(stage) for stage in result.stages]
    has_guard = any(stage.unknown_agreement is not None for stage in result.stages)
    header = [title for title in table[0] if has_guard or title != "novelty flag agreement"]
    print_table(header, [[cells[title] for title in header] for cells in table])
    if count := result.out_of_range_count:
        print(f"Excluded, outside the C's input range: {count:,} of the {rows}.")
    if count := result.near_tie_count:
        print(f"Excluded, gate margin below its rounding error: {count:,} of the {rows}.")
    for stage in result.not_run:
        print(f"Not run: {stage}.")
    if result.failures:
        raise CheckError("\n  ".join(["verification failed", *result.failures]))


def _format_cells(stage: StageResult) -> dict[str, str]:
    def format_value(value: float | None, specification: str) -> str:
        return "-" if value is None else format(value, specification)

    return {
        "stage": stage.name,
        "max error": format_value(stage.error, ".3g"),
        "tolerance": format_value(stage.tolerance, ".3g"),
        "label agreement": format_value(stage.label_agreement, ".2%"),
        "novelty flag agreement": format_value(stage.unknown_agreement, ".2%"),
        "bit-exact": {None: "-", True: "yes", False: "NO"}[stage.is_bit_exact],
        "result": "FAILED" if stage.failure else "ok",
    }
