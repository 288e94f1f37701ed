"""The `sparsedeploy` command. Each command imports what it needs as it runs, so help is quick."""

import gc
import io
import sys
from importlib import import_module
from typing import Annotated

import typer

from sparsedeploy import __version__
from sparsedeploy.errors import CheckError, UserError, is_command_line

COMMANDS = (
    *("demo", "train", "import_", "adapt", "evaluate", "explain", "predict"),
    *("export", "verify", "profile", "report"),
)

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for name in COMMANDS:
    module = import_module(f"sparsedeploy.cli.{name}")
    app.command(name.rstrip("_"), cls=getattr(module, "Command", None))(getattr(module, name))


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"sparsedeploy {__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """From sensor recordings or a table to verified ONNX and fixed-point C."""


def main(arguments: list[str] | None = None) -> None:
    gc.set_threshold(50_000)  # a command makes many objects as it starts, and few cycles
    if isinstance(sys.stdout, io.TextIOWrapper):  # a console may lack a letter of a column's name
        sys.stdout.reconfigure(errors="backslashreplace")
    with is_command_line.set(True):
        try:
            app(arguments, prog_name="sparsedeploy")
        except (UserError, OSError) as error:
            print(f"sparsedeploy: {error}", file=sys.stderr)
            sys.exit(1 if isinstance(error, CheckError) else 2)
        except MemoryError:
            advice = "use fewer rows or columns, fewer --jobs, or a machine with more memory"
            print(f"sparsedeploy: the job ran out of memory; {advice}", file=sys.stderr)
            sys.exit(2)
