"""`sparsedeploy demo`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from sparsedeploy import files

# Each table's options for `train`. None needs a cross compiler. The ELM is the unmodified
# published method, so one export has neither preprocessing nor a novelty detector.
JOBS = {
    "motion": "--label activity --group subject --window 2s --max-inputs 3 --model lasso",
    "breast_cancer": "--label diagnosis --model elm --transform none --unknown-rate 0",
    "simulation": "--label y --model cw-spls --clusters 2",
}


def demo(
    context: Context,
    output: Annotated[
        Path, Option("-o", "--output", metavar="DIR", help="The directory to write in.")
    ] = Path("demo"),
    tables: Annotated[bool, Option("--tables", help="Only write the example tables.")] = False,
) -> None:
    """Write example tables, then train, export and verify three small models."""
    _write_tables(output)
    if tables:
        return
    for name, options in JOBS.items():
        data, model, directory = (output / f"{name}{suffix}" for suffix in (".csv", ".json", ""))
        for command in (
            ["train", data, *options.split(), "-o", model],
            ["export", model, "--target", "c", "-o", directory],
            ["export", model, "--target", "onnx", "-o", directory],
            ["verify", model, "--export", directory, "--data", data],
        ):
            arguments = list(map(str, command))
            print(f"\n$ sparsedeploy {shlex.join(arguments)}", flush=True)
            context.find_root().command.main(arguments, "sparsedeploy", standalone_mode=False)


def _write_tables(directory: Path) -> None:
    """An existing file is replaced only if its content is identical."""
    from sparsedeploy.datasets.demo import build_demo_tables

    contents = {
        directory / f"{name}.csv": table.to_csv(index=False, lineterminator="\n").encode()
        for name, table in build_demo_tables().items()
    }
    for path in contents:
        files.check_writable(path, lambda old: old.read_bytes() == contents[old], "a table")
    for path, content in contents.items():
        with files.replace_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)
    print(f"Wrote {len(contents)} tables in {directory}. All but breast_cancer.csv are simulated.")
