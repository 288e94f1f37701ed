"""Executing an export's compiled C on the host or on an emulated core."""

from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from sparsedeploy.backends.cores import CORES
from sparsedeploy.backends.rendering import render_template
from sparsedeploy.verification.emulator import Emulator
from sparsedeploy.verification.exported import CExport
from sparsedeploy.verification.requests import Command, Request, build_record_type
from sparsedeploy.verification.toolchains import compile_object, link_image, run_command

# Maps requests to replies. The integer is how many initial requests trap misaligned accesses.
Device = Callable[[Sequence[Request], int], list[bytes]]


def write_harness(export: CExport, build_directory: Path, template: str = "harness") -> Path:
    """Render a C harness for the export into `build_directory`, and return its path."""
    header, model = export.source.with_suffix(".h"), export.network.source
    (build_directory / header.name).write_bytes(header.read_bytes())
    path = build_directory / f"_{template}.c"  # A model name never starts with an underscore.
    text = render_template(
        f"verification/{template}.c",
        name=export.name,
        NAME=export.name.upper(),
        model=model,
        record=build_record_type(export.network),
        commands=[command.name for command in Command],
    )
    path.write_text(text, "ascii")
    return path


def create_host_device(
    export: CExport, compiler: Sequence[str], launcher: Sequence[str] = ()
) -> Device:
    """Run the C in a subprocess, which isolates crashes.

    `launcher` is the command prefix that runs the output of a cross compiler.
    """

    def run_requests(requests: Sequence[Request], _trapped_count: int) -> list[bytes]:
        with TemporaryDirectory() as directory:
            build_directory = Path(directory)
            sources = export.source.absolute(), write_harness(export, build_directory)
            # Windows requires the suffix, and other systems ignore it.
            program = build_directory / "harness.exe"
            description = f"compiling {export.source.name} for this machine"
            run_command([*compiler, "-std=c99", "-DHOSTED", *sources, "-o", program], description)
            with (build_directory / "requests").open("wb") as stream:
                for data, reply_size in requests:
                    stream.write(np.array([len(data), reply_size], "<u4").tobytes() + data)
            run_command([*launcher, program], "running the compiled C", build_directory)
            with (build_directory / "replies").open("rb") as stream:
                return [stream.read(request.reply_size) for request in requests]

    return run_requests


def create_emulated_device(export: CExport, core: str, flags: Sequence[str] = ("-O2",)) -> Device:
    """Compile as firmware does, and trap misaligned loads and stores in the initial requests.

    On a core that allows them, those requests run a second build with -mno-unaligned-access.
    """

    def run_requests(requests: Sequence[Request], trapped_count: int) -> list[bytes]:
        with TemporaryDirectory() as directory:
            build_directory = Path(directory)
            harness = write_harness(export, build_directory)
            aligned_flags = [*flags, *["-mno-unaligned-access"] * (CORES[core].dialect == "dsp")]
            harness_object = compile_object(core, harness, build_directory, aligned_flags)

            def build_image(flags: Sequence[str]) -> Path:
                model_object = compile_object(core, export.source, build_directory, flags)
                return link_image(core, [model_object, harness_object], "serve", build_directory)

            image = build_image(flags)
            fast = Emulator(image, core)
            if trapped_count and aligned_flags != list(flags):
                image = build_image(aligned_flags)
            trapping = Emulator(image, core)
        trapping.trap_misalignment()
        return [
            (trapping if n < trapped_count else fast)(*request)
            for n, request in enumerate(requests)
        ]

    return run_requests
