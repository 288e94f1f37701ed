"""Options that several commands share. All default to None."""

from collections.abc import Callable
from dataclasses import fields
from functools import wraps
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from sparsedeploy.data.options import File, Names, ReaderOptions

type ReadingOptions = dict[str, Any]
type Command = Callable[..., None]

_FIELDS = {item.name: item for item in fields(ReaderOptions)}
# The command-line type of each type of field that is not a string.
_TYPES: dict[Any, Any] = {Names: list[str], Any: list[str], File | None: Path, float | None: float}


def _build_option(name: str, suffix: str = "") -> Any:
    metadata = _FIELDS[name].metadata
    flag = metadata["flag"] or "--" + name.replace("_", "-")
    return Option(flag, metavar=metadata["metavar"], help=metadata["help"] + suffix)


def declare_options(*names: str) -> dict[str, Any]:
    """Return Typer's annotation for each of these fields of `ReaderOptions`."""

    def get_type(name: str) -> Any:
        return _TYPES.get(_FIELDS[name].type, str if _FIELDS[name].metadata["metavar"] else bool)

    return {name: Annotated[get_type(name) | None, _build_option(name)] for name in names}


DataFiles = Annotated[
    list[Path],
    Argument(
        metavar="DATA...", help="A table, or several files, or a directory.", show_default=False
    ),
]
Data = Annotated[
    list[Path] | None,
    Option("--data", metavar="DATA", help="A table or a directory of files; may be repeated."),
]
TestLabel = Annotated[list[str] | None, _build_option("label", "  [default: as in training]")]
TestGroup = Annotated[
    str | None,
    Option(
        "--group",
        metavar="COL",
        help="The subjects, which the intervals resample: a column, COL:N, or none.  "
        "[default: as in training]",
    ),
]
Normal = Annotated[str | None, _build_option("normal")]
Prevalence = Annotated[
    float | None,
    Option(
        "--prevalence",
        metavar="X",
        help="The fraction of positive rows, for the predictive values.  [default: as in the data]",
    ),
]

# The options that say how to parse the files of any table, and of raw samples.
TABLE_OPTIONS = declare_options(
    "samples", "missing", "sheet", "decimal", "columns", "from_path", "values", "clock"
)
RECORDING_OPTIONS = declare_options("recording", "rate", "sensor", "annotations")


def add_reading_options(*names: str, recordings: bool = True) -> Callable[[Command], Command]:
    """Expand a command's keyword-only parameter `reading` into the reader's options.

    These are `names`, TABLE_OPTIONS and, with `recordings`, RECORDING_OPTIONS. The command receives
    in `reading` those that the user passed.
    """
    annotations = declare_options(*names, *TABLE_OPTIONS, *list(RECORDING_OPTIONS) * recordings)
    expanded = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in annotations.items()
    ]

    def decorate_command(command: Command) -> Command:
        @wraps(command)
        def run_command(**arguments: Any) -> None:
            values = {name: arguments.pop(name) for name in annotations}
            reading = {name: value for name, value in values.items() if value is not None}
            command(**arguments, reading=reading)

        parameters = list(signature(command).parameters.values())
        index = [parameter.name for parameter in parameters].index("reading")
        parameters[index : index + 1] = expanded
        run_command.__annotations__ = {item.name: item.annotation for item in parameters}
        run_command.__dict__["__signature__"] = signature(command).replace(parameters=parameters)
        return run_command

    return decorate_command
