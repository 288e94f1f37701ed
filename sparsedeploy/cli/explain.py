"""`sparsedeploy explain`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from sparsedeploy import files
from sparsedeploy.cli import model_arguments
from sparsedeploy.cli.printing import print_note


def explain(
    model: model_arguments.Model = model_arguments.DEFAULT_MODEL,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="FILE", help="Write here, not to stdout.")
    ] = None,
) -> None:
    """List each selected input's direction, coefficient, importance and stability, as CSV."""
    from sparsedeploy.data.predictions import escape_cells
    from sparsedeploy.evaluation.explanation import get_effect_columns, list_effects

    network = model_arguments.load_compacted_network(model)
    effects = list_effects(network)
    columns = []
    for name in get_effect_columns(effects):
        cells = [effect.get(name, "") for effect in effects]
        texts = [f"{cell + 0:.10g}" if isinstance(cell, float) else str(cell) for cell in cells]
        columns.append(escape_cells([name, *texts]))
    content = "".join(",".join(row) + "\n" for row in zip(*columns, strict=True)).encode()
    if output is None:
        sys.stdout.buffer.write(content)
        sys.stdout.flush()
    else:
        with files.replace_table_atomically(output, "effects") as stream:
            stream.write(content)
        print_note(f"Wrote the effects of {len(network.inputs):,} inputs to {output}.")
    if fits := network.training.get("resampling", {}).get("fits"):
        print_note(
            f"Selection frequencies are fractions of {fits} fits on subsets of the training rows."
        )
    else:
        print_note("The model file has no selection frequencies; train records them.")
