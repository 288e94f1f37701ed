"""`sparsedeploy import`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sparsedeploy.cli import options
from sparsedeploy.cli.printing import print_note
from sparsedeploy.task import CLASSIFICATION, REGRESSION


@options.add_reading_options("label", "task", "features", "drop", recordings=False)
def import_(
    file: Annotated[Path, Argument(metavar="FILE.onnx", help="A chain of dense layers.")],
    data: Annotated[
        list[Path],
        Option("--data", metavar="DATA", help="Training rows, with columns in the model's order."),
    ],
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="Where to write the model.")
    ] = Path("model.json"),
    classes: Annotated[
        str | None,
        Option(metavar="A,B,...", help="Each output's class, if they are not in sorted order."),
    ] = None,
    graph_output: Annotated[
        str | None,
        Option(metavar="NAME", help="The graph's output to import, if it has several."),
    ] = None,
    *,
    reading: options.ReadingOptions,
) -> None:
    """Make a model file of an ONNX network from PyTorch, Keras or scikit-learn."""
    from dataclasses import replace

    from sparsedeploy.data.table import read_table
    from sparsedeploy.network.backup import check_output_path, save_with_backup

    check_output_path(output)
    table = read_table(data, **reading)
    print_note(table.summary)

    from sklearn.metrics import accuracy_score, r2_score

    from sparsedeploy.fixed.calibrate import calibrate
    from sparsedeploy.importers.onnx_file import from_onnx

    names, task = [*map(str.strip, classes.split(","))] if classes else None, reading.get("task")
    network = from_onnx(file, table.X, table.y, task=task, classes=names, graph_output=graph_output)
    input_names = network.inputs  # Before compaction removes the unused inputs.
    source = replace(network.features, missing=table.missing)
    network = replace(network, preprocessing=(source,), reading=table.reading)
    network = calibrate(network, network.source.select(table.X))
    previous = save_with_backup(network, output)

    head, counts = network.head, network.counts
    title, metric, compute_score = {
        CLASSIFICATION: ("Classes: ", "accuracy", accuracy_score),
        REGRESSION: ("Predicts:", "R²", r2_score),
    }[head.task]
    print(f"Model:    {counts['inputs']} inputs, {counts['units']} hidden units, ", end="")
    print(f"{counts['weights']:,} weights; it agrees with onnxruntime")
    if len(input_names) > 12:
        input_names = [*input_names[:3], "...", *input_names[-3:]]
    print(f"Inputs:   {', '.join(input_names)}\n{title} {', '.join(head.outputs)}")
    if table.y is not None:
        y_pred = head.decide_rows(network.scores(table.X))
        score = compute_score(head.encode_labels(table.y)[0], y_pred)
        print(f"Score:    {metric} {score:.3f} on these rows, which it may have been trained on")
    elif not head.class_count:
        print_note("The outputs were imported as responses; for logits, pass --label or --classes.")
    print(f"Wrote {output}" + (f"; the model it replaces is now {previous}" if previous else ""))
