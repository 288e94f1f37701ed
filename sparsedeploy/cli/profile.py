"""`sparsedeploy profile`."""

import json
from dataclasses import asdict, astuple
from typing import Annotated

from typer import Option

from sparsedeploy.backends.cores import CHIPS, CORES
from sparsedeploy.cli import model_arguments
from sparsedeploy.cli.printing import print_note, print_table
from sparsedeploy.verification.entries import ADAPTER_ENTRIES, ENTRIES


def profile(
    model: model_arguments.Model = model_arguments.DEFAULT_MODEL,
    core: Annotated[
        str | None,
        Option(metavar="|".join(CORES), help="One core.  [default: those that the export is for]"),
    ] = None,
    chip: model_arguments.Chip = None,
    export: model_arguments.ExportDirectory = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Measure the exported C's flash, RAM, stack and cycles on emulated cores."""
    from sparsedeploy.verification.profiling import profile_export

    network = model_arguments.load_compacted_network(model)
    directory = model_arguments.find_export_directory(network, model, export)
    result = profile_export(
        network, directory if directory.is_dir() else None, core=core, chip=chip
    )
    for message in result.notes:
        print_note(f"{message}.")

    method = _describe_method(network.windows is not None, result.chip)
    if as_json:
        report = {"method": method, "chip": result.chip, "cores": result.cores}
        print(json.dumps(report, indent=1, default=asdict))
        return
    rows = [
        [core_name, entry, *(f"{number:,}" for number in astuple(cost))]
        for core_name, costs in result.cores.items()
        for entry, cost in costs.items()
    ]
    print_table(["core", "entry point", "flash", "RAM", "stack", "cycles"], rows)
    print()
    for entry in next(iter(result.cores.values())):
        print(f"{entry}: {(ENTRIES | ADAPTER_ENTRIES)[entry].replace('NAME', result.name)}")
    print(method)


def _describe_method(windowed: bool, chip: str | None) -> str:
    unit, state = ("hop", "the stream's state") if windowed else ("row", "the caller's inputs")
    memory = f"for the {CHIPS[chip].title}, with warm caches" if chip else "at zero wait states"
    return (
        f"Sizes are in bytes, at -O2. RAM counts the stack, {state} and the outputs. "
        f"Cycles are for the slowest {unit} tried, and are an estimate {memory}."
    )
