"""`sparsedeploy evaluate`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from sparsedeploy.cli import model_arguments, options
from sparsedeploy.cli.printing import print_note, print_table
from sparsedeploy.errors import require

# More rows would scroll the scores off the screen. The JSON has every group.
MAX_PRINTED_GROUPS = 40


@options.add_reading_options()
def evaluate(
    data: Annotated[
        list[Path],
        Option("--data", metavar="DATA", help="Labelled data, not used in training; repeatable."),
    ],
    model: model_arguments.Model = model_arguments.DEFAULT_MODEL,
    label: options.TestLabel = None,
    group: options.TestGroup = None,
    prevalence: options.Prevalence = None,
    normal: options.Normal = None,
    *,
    reading: options.ReadingOptions,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Score a model on new labelled data, with 95% intervals."""
    from sparsedeploy.cli.reading import read_for_model
    from sparsedeploy.evaluation.evaluation import evaluate as evaluate_model
    from sparsedeploy.report import evaluation_tables as tables

    network = model_arguments.load_compacted_network(model)
    rows = read_for_model(network, data, labels=True, label=label, group=group, **reading)
    require(
        rows.y is not None,
        f"the data has no column {', '.join(map(repr, label or network.label_columns))} to compare "
        "the predictions with; name it with --label, or pass a sample sheet with --samples",
    )
    evaluation = evaluate_model(
        network,
        rows.values,
        rows.y,
        rows.groups,
        recordings=rows.recordings,
        order=rows.order,
        rate=rows.rate,
        prevalence=prevalence,
        normal=normal,
    )
    for text in evaluation.notes:
        print_note(f"Note: {text}")
    if as_json:
        print(json.dumps(evaluation.to_json(), indent=1, allow_nan=False))
        return
    print(*tables.describe_evaluation(network, evaluation), sep="\n")
    for table in (
        *tables.build_score_tables(evaluation),
        *tables.build_confusion_tables(evaluation),
        tables.build_calibration_table(network, evaluation),
        tables.build_group_table(evaluation, MAX_PRINTED_GROUPS),
    ):
        if table:
            print(f"\n{table.title}:")
            print_table(table.header, table.rows)
