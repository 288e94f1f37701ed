"""What the commands that take a model share: the model, its export directory and test data."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from sparsedeploy.backends.cores import CHIPS
from sparsedeploy.errors import require

if TYPE_CHECKING:
    from sparsedeploy.cli.reading import ModelData
    from sparsedeploy.network.model import Network

ExportDirectory = Annotated[
    Path | None,
    Option("--export", metavar="DIR", help="The export directory.  [default: generated/NAME]"),
]
Model = Annotated[Path, Argument(help="The model file.")]
Chip = Annotated[
    str | None,
    Option(metavar="|".join(CHIPS), help="A chip, with its flash wait states and caches."),
]
DEFAULT_MODEL = Path("model.json")


def load_compacted_network(path: Path) -> Network:
    from sparsedeploy.network.compaction import compact
    from sparsedeploy.network.file import load

    return compact(load(path))


def get_default_directory(name: str) -> Path:
    from sparsedeploy.backends.rendering import make_identifier

    return Path("generated", make_identifier(name))


def find_export_directory(network: Network, model: Path, directory: Path | None) -> Path:
    """`directory`; else the default one, or the one to which `export --name` wrote this model."""
    from sparsedeploy.verification.exported import contains_model

    if directory is not None:
        require(directory.is_dir(), f"--export {str(directory)!r} is not a directory")
        return directory
    default = get_default_directory(model.stem)
    candidates = [] if default.exists() else sorted(default.parent.glob("*"))
    return next((path for path in candidates if contains_model(path, network)), default)


def read_optional_data(
    network: Network, data: list[Path] | None, options: dict[str, Any], labels: bool = False
) -> ModelData | None:
    """Read `data`. Without it, every value in `options` must be None."""
    if not data:
        flags = [format_flag(name) for name, value in options.items() if value is not None]
        require(not flags, f"{' and '.join(flags)} can only be used with --data")
        return None
    from sparsedeploy.cli.reading import read_for_model

    return read_for_model(network, data, labels=labels, **options)


def format_flag(parameter: str) -> str:
    return "--" + parameter.replace("_", "-")
