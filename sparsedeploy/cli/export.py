"""`sparsedeploy export`."""

import json
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from sparsedeploy.backends.cores import CORES, PORTABLE
from sparsedeploy.cli import model_arguments, options
from sparsedeploy.cli.printing import print_note


@options.add_reading_options()
def export(
    target: Annotated[Literal["c", "onnx"], Option(case_sensitive=False, help="What to write.")],
    model: model_arguments.Model = model_arguments.DEFAULT_MODEL,
    name: Annotated[
        str | None, Option(help="The prefix of files and symbols.  [default: the model's stem]")
    ] = None,
    data: options.Data = None,
    tolerance: Annotated[
        float | None,
        Option(metavar="X", help="C: the error allowed, in probability or the response's units."),
    ] = None,
    headroom: Annotated[
        float | None,
        Option(metavar="X", help="C: each input's range, as a multiple of its range in training."),
    ] = None,
    optimize: Annotated[
        Literal["speed", "size"], Option(help="C: whether to save cycles or flash.")
    ] = "speed",
    core: Annotated[
        str | None,
        Option(
            metavar="|".join([*CORES, PORTABLE]),
            help="C: print only this version of each kernel.  [default: all]",
        ),
    ] = None,
    chip: model_arguments.Chip = None,
    plain: Annotated[
        bool,
        Option(
            "--plain",
            help="ONNX: only float32 and the commonest operators, for runtimes such as OpenCV.",
        ),
    ] = False,
    *,
    reading: options.ReadingOptions,
    output: Annotated[
        Path | None,
        Option("-o", "--output", metavar="DIR", help="Where to write.  [default: generated/NAME]"),
    ] = None,
) -> None:
    """Write a model as fixed-point C or as an ONNX graph."""
    from sparsedeploy.backends.export import export

    network = model_arguments.load_compacted_network(model)
    rows = model_arguments.read_optional_data(network, data, reading)
    name = model.stem if name is None else name
    directory = output or model_arguments.get_default_directory(name)
    origin = [_format_argument(model)]
    for option, values in ({"data": data} | reading).items():
        for value in values if isinstance(values, list) else [values] * bool(values):
            origin += [model_arguments.format_flag(option), _format_argument(value)]
    path = export(
        network,
        target,
        directory,
        name,
        data=rows.X if rows else None,
        tolerance=tolerance,
        headroom=headroom,
        optimize=optimize,
        core=core,
        chip=chip,
        plain=plain,
        origin=origin,
        notify=print_note,
    )
    if path.stem != name:
        print_note(f"The name {name!r} became {path.stem}, which is safe in C and in build files.")
    if target == "onnx":
        print(f"Wrote {path}")
        return
    manifest = json.loads((directory / f"{path.stem}.manifest.json").read_bytes())
    if manifest["tolerance_evidence"] == "synthetic rows":
        print_note(
            "The tolerance was measured on synthetic rows only; give --data to use real ones."
        )
    print(f"Wrote {path}, its header and {directory / 'README.md'}")


def _format_argument(value: object) -> str:
    """Make an absolute path relative, so that the banner of the C is the same on every machine."""
    if not isinstance(value, Path):
        return str(value)
    if value.is_absolute():
        is_inside = value.is_relative_to(Path.cwd())
        value = value.relative_to(Path.cwd()) if is_inside else Path(value.name)
    return value.as_posix()
