"""Writing an export directory."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal, get_args
from warnings import warn

from sparsedeploy import files
from sparsedeploy.backends.c import library
from sparsedeploy.backends.c.context import ExportOptions
from sparsedeploy.backends.c.program import Optimize
from sparsedeploy.backends.cores import select_dialects
from sparsedeploy.backends.rendering import MARKER, make_identifier
from sparsedeploy.errors import InputError, require
from sparsedeploy.fixed.quantize import quantize
from sparsedeploy.network.compaction import compact, select_retained_inputs
from sparsedeploy.network.model import Network

Target = Literal["c", "onnx"]


def export(
    network: Network,
    target: Target,
    folder: str | PathLike[str],
    name: str = "model",
    *,
    data: Any = None,
    tolerance: float | None = None,
    headroom: float | None = None,
    optimize: Optimize = "speed",
    core: str | None = None,
    chip: str | None = None,
    plain: bool = False,
    origin: Sequence[str] = ("MODEL",),
    notify: Callable[[str], object] = warn,
) -> Path:
    """Compact a network, and write it into a directory as C or as an ONNX graph.

    Parameters
    ----------
    network : Network
        The model.
    target : {"c", "onnx"}
        What to write.
    folder : path
        Where to write. Only the files of an earlier export are replaced.
    name : str, default="model"
        The prefix of files and symbols. It is made a C identifier.
    data : data frame or array, optional
        Rows, or windows, on which the tolerance must hold too.
    tolerance : float, optional
        C only. The error allowed, in probability or in the response's units.
    headroom : float, optional
        C only. Each input's representable range, as a multiple of its range in training.
    optimize : {"speed", "size"}, default="speed"
        C only. Whether the kernels save cycles or flash.
    core : str, optional
        C only. Print only this core's version of each kernel, or only the "portable" one.
    chip : str, optional
        C only. Tune the kernels for this chip's flash wait states and caches.
    plain : bool, default=False
        ONNX only. Use only float32 and the commonest operators.
    origin : sequence of str, default=("MODEL",)
        The words that stand for the model's file and the data in the banner's command.
    notify : callable, default=warnings.warn
        Is given a message if the layout differs from that of the export that is replaced.

    Returns
    -------
    path : Path
        The C source file, or the graph.
    """
    require(target in get_args(Target), f"--target must be 'c' or 'onnx', not {target!r}")
    message = f"--optimize must be 'speed' or 'size', not {optimize!r}"
    require(optimize in get_args(Optimize), message)
    options = ExportOptions(tolerance, headroom, optimize, core, chip)
    compacted, name, directory = compact(network), make_identifier(name), Path(folder)
    rows = None if data is None else select_retained_inputs(network, compacted, data)
    if target == "onnx":
        from sparsedeploy.backends.onnx.precision import serialize_graph

        c_options = "--tolerance, --headroom, --optimize, --core and --chip"
        require(options == ExportOptions(), f"{c_options} apply only to the C target")
        graph = serialize_graph(compacted, name, rows, plain)
        write_export_files(directory, {f"{name}.onnx": graph})
        return directory / f"{name}.onnx"
    require(not plain, "--plain applies only to the ONNX target")
    select_dialects(core, chip)  # Validates both names before quantization, which is slow.
    fixed = quantize(compacted, rows, tolerance=tolerance, headroom=headroom)
    texts = library.render_c_files(fixed, name, options, tuple(origin))
    changes = library.describe_layout_changes(compacted, directory, name)
    write_export_files(directory, {path: text.encode() for path, text in texts.items()})
    if changes:
        heading = f"The layout differs from that of the export which was in {directory}:"
        notify("\n  ".join([heading, *changes]) + "\nCheck the firmware that calls it.")
    return directory / "src" / f"{name}.c"


def write_export_files(directory: Path, contents: dict[str, bytes]) -> None:
    """Replace files only after all paths are checked and all contents are written."""
    has_marker = partial(files.has_marker, marker=MARKER.encode())
    for path in contents:
        files.check_writable(directory / path, has_marker, "an export")
    if edited := library.find_edited_files(directory, contents):
        path = min(edited)
        raise InputError(
            f"{directory / path} was edited after the last export; move it or delete it"
        )
    # Files are renamed in reverse order: the source first and the manifest last. If the process is
    # killed in between, the new source refuses to compile with the old header.
    order = sorted(contents, key=lambda path: (path.endswith(".c"), "manifest" not in path))
    with ExitStack() as pending:
        for path in order:
            temporary = pending.enter_context(files.replace_atomically(directory / path))
            temporary.write_bytes(contents[path])
