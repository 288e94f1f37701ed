"""Locating a model's exports, and rebuilding the quantized network from the manifest."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory

from sparsedeploy.arrays import Array
from sparsedeploy.backends.c.context import ExportOptions
from sparsedeploy.backends.c.library import get_source_paths, read_digest
from sparsedeploy.backends.cores import select_dialects
from sparsedeploy.backends.export import export
from sparsedeploy.backends.rendering import make_identifier
from sparsedeploy.errors import CheckError, InputError
from sparsedeploy.fixed.dense import FormatOverflowError
from sparsedeploy.fixed.network import IntNetwork, IntNetworkBuilder, QuantizationPlan
from sparsedeploy.fixed.tolerance import get_tolerances
from sparsedeploy.network.file import compute_fingerprint
from sparsedeploy.network.model import Network


@dataclass(frozen=True, eq=False)
class CExport:
    name: str
    source: Path
    network: IntNetwork
    max_error: Array
    digest: str
    options: ExportOptions

    @property
    def is_intact(self) -> bool:
        directory = self.source.parent.parent
        return read_digest(directory / path for path in get_source_paths(self.name)) == self.digest


def validate_directory(directory: str | PathLike[str] | None) -> Path | None:
    if directory is not None and not Path(directory).is_dir():
        raise InputError(f"the export directory {str(directory)!r} does not exist")
    return None if directory is None else Path(directory)


def contains_model(directory: Path, network: Network) -> bool:
    expected_hash = compute_fingerprint(network).encode()
    paths = [*directory.glob("*.manifest.json"), *directory.glob("*.onnx")]
    return any(expected_hash in path.read_bytes() for path in paths)


def find_onnx(network: Network, directory: Path) -> Path | None:
    """Return the graph of this model; otherwise any graph, which then fails verification."""
    expected_hash = compute_fingerprint(network).encode()
    paths = _list_newest_first(directory, "*.onnx")
    return min(paths, key=lambda path: expected_hash not in path.read_bytes(), default=None)


def find_c(network: Network, directory: Path) -> CExport | None:
    """Return the C export of this compacted network, or None. Another model's raises CheckError."""
    expected_hash = compute_fingerprint(network)
    paths = _list_newest_first(directory, "*.manifest.json")
    for path in paths:
        try:
            manifest = json.loads(path.read_bytes())
            if manifest["model_sha256"] != expected_hash:
                continue
            name, digest = make_identifier(manifest["name"]), manifest["code_sha256"]
            fixed = IntNetworkBuilder(network)(QuantizationPlan.from_json(manifest["plan"]))
            options = ExportOptions(**manifest["options"])
            select_dialects(options.core, options.chip)
            max_error = get_tolerances(network, options.tolerance).astype(float)
        except (ValueError, TypeError, LookupError, ArithmeticError, FormatOverflowError) as error:
            raise InputError(f"{path} is damaged ({error!r}); export again") from None
        fixed = replace(fixed, max_error=max_error)
        return CExport(name, directory / "src" / f"{name}.c", fixed, max_error, digest, options)
    if paths:
        raise CheckError(f"{paths[0]} was exported from another model; export again")
    return None


@contextmanager
def export_temporarily(network: Network, chip: str | None = None) -> Iterator[CExport]:
    """Yield a temporary C export of a compacted network."""
    with TemporaryDirectory() as directory:
        export(network, "c", directory, chip=chip)
        c_export = find_c(network, Path(directory))
        assert c_export is not None
        yield c_export


def _list_newest_first(directory: Path, pattern: str) -> list[Path]:
    return sorted(directory.glob(pattern), key=lambda path: -path.stat().st_mtime)
