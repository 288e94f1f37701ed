"""The C export: the two source files, the manifest, and the files that make it a library."""

import hashlib
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from sparsedeploy import __version__
from sparsedeploy.backends.c.context import ExportOptions, build_template_context
from sparsedeploy.backends.c.layout import build_layout, describe_changes, hash_layout
from sparsedeploy.backends.rendering import MARKER, render_template
from sparsedeploy.fixed.network import IntNetwork
from sparsedeploy.network.file import compute_fingerprint
from sparsedeploy.network.model import Network

# From a file that is absent, or that is not an export's manifest.
_MANIFEST_ERRORS = OSError, ValueError, LookupError, TypeError, AttributeError
_SOURCES = {"src/{name}.h": "c/model.h", "src/{name}.c": "c/model.c"}
_LIBRARY = {
    "README.md": "firmware/README.md",
    "CMakeLists.txt": "firmware/CMakeLists.txt",
    "library.properties": "firmware/library.properties",
    "library.json": "firmware/library.json",
    "idf_component.yml": "firmware/idf_component.yml",
    "zephyr/module.yml": "firmware/module.yml",
    "examples/{name}_serial/{name}_serial.ino": "firmware/sketch.ino",
    "extras/qemu/Makefile": "firmware/qemu/Makefile",
    "extras/qemu/main.c": "firmware/qemu/main.c",
    "extras/qemu/link.ld": "firmware/qemu/link.ld",
}


def render_c_files(
    network: IntNetwork, name: str, options: ExportOptions, origin: tuple[str, ...] = ("MODEL",)
) -> dict[str, str]:
    """The text of every file, by its path in the export directory. `name` is an identifier.

    `origin` is the part of the export command that names the model's file and any data.
    """
    context = build_template_context(network, name, options, origin)
    files = {
        path.format(name=name): render_template(template, **context)
        for path, template in (_SOURCES | _LIBRARY).items()
    }
    sources, manifest = get_source_paths(name), _build_manifest(network, name, options)
    manifest["code_sha256"] = compute_code_digest(files[path] for path in sources)
    other_paths = sorted(files.keys() - sources)
    manifest["other_files"] = {path: compute_code_digest([files[path]]) for path in other_paths}
    return files | {f"{name}.manifest.json": json.dumps(manifest, indent=1) + "\n"}


def get_source_paths(name: str) -> list[str]:
    return [path.format(name=name) for path in _SOURCES]


def find_edited_files(output_directory: Path, contents: dict[str, bytes]) -> set[str]:
    """Return the files that were modified after an earlier export wrote them.

    A file that already has its new content comes from an export interrupted before its manifest.
    """
    written: dict[str, set[str]] = {}
    for manifest in output_directory.glob("*.manifest.json"):
        with suppress(*_MANIFEST_ERRORS):
            for path, digest in json.loads(manifest.read_bytes())["other_files"].items():
                written.setdefault(path, set()).add(digest)
    return {
        path
        for path in written.keys() & contents.keys()
        if (output_directory / path).is_file()
        and read_digest([output_directory / path]) not in written[path]
        and (output_directory / path).read_bytes() != contents[path]
    }


def read_digest(paths: Iterable[Path]) -> str:
    texts = (path.read_text("utf-8", "replace") for path in paths if path.is_file())
    return compute_code_digest(texts)


def compute_code_digest(sources: Iterable[str]) -> str:
    """A hash that ignores comments and layout, which a firmware's formatter may change."""
    code = re.sub(r"/\*.*?\*/|\\$", "", "\n".join(sources), flags=re.DOTALL | re.MULTILINE)
    return hashlib.sha256("".join(code.split()).encode()).hexdigest()


def describe_layout_changes(model: Network, output_directory: Path, name: str) -> list[str]:
    """How the model's layout differs from that of the export which it would replace."""
    with suppress(*_MANIFEST_ERRORS):
        old = json.loads((output_directory / f"{name}.manifest.json").read_bytes())
        return describe_changes(old, build_layout(model))
    return []


def _build_manifest(network: IntNetwork, name: str, options: ExportOptions) -> dict[str, Any]:
    model, layout = network.source, build_layout(network.source)
    manifest = {
        "generator": f"{MARKER} {__version__}",
        "name": name,
        "model_sha256": compute_fingerprint(model),
        "options": vars(options),
        "plan": network.plan.to_json(),
        "tolerance_evidence": network.evidence,
        "layout": f"0x{hash_layout(layout):08X}",
        **layout,
    }
    if model.windows:
        manifest["window"] = model.windows.window
    elif len(model.preprocessing) == 1:  # else a measurement is not a linear function of one value
        manifest["input_step"] = _round_values(network.encoder.raw.scale)
        manifest["input_offset"] = _round_values(network.encoder.raw.offset)
    score = "log_score" if "score_transform" in layout else "score"
    return manifest | {
        f"{score}_scale": _round_values(network.scores.scale),
        f"{score}_offset": _round_values(network.scores.offset),
    }


def _round_values(values: np.ndarray) -> list[float]:
    """Round to 10 digits, since later digits differ between processors."""
    return [float(f"{value:.10g}") for value in values]
