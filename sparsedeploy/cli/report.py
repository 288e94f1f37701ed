"""`sparsedeploy report`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from sparsedeploy.cli import model_arguments, options
from sparsedeploy.errors import require


@options.add_reading_options()
def report(
    model: model_arguments.Model = model_arguments.DEFAULT_MODEL,
    data: options.Data = None,
    label: options.TestLabel = None,
    group: options.TestGroup = None,
    prevalence: options.Prevalence = None,
    normal: options.Normal = None,
    *,
    reading: options.ReadingOptions,
    output: Annotated[
        Path, Option("-o", "--output", metavar="FILE", help="The page to write.")
    ] = Path("report.html"),
) -> None:
    """Write one HTML page on a model's scores, assumptions, inputs and cost."""
    from sparsedeploy.report.page import write_report

    network, arguments = model_arguments.load_compacted_network(model), dict[str, Any]()
    reader_options = {"label": label, "group": group} | reading
    rows = model_arguments.read_optional_data(network, data, reader_options, labels=True)
    if rows:
        require(rows.y is not None or not label, f"--label {label} is not a column of the data")
        arguments = {
            "X": rows.values,
            "y": rows.y,
            "groups": rows.groups,
            "recordings": rows.recordings,
            "order": rows.order,
            "rate": rows.rate,
            "data_files": rows.paths,
            "notes": rows.notes,
        }
    write_report(
        network, output, name=model.stem, prevalence=prevalence, normal=normal, **arguments
    )
    print(f"Wrote {output}")
