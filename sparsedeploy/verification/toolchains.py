"""Finding and running compilers and linkers."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from sparsedeploy.backends.cores import CORES, find_core
from sparsedeploy.backends.rendering import render_template
from sparsedeploy.errors import CheckError, InputError

FLASH = 0x0800_0000
RAM = 0x2000_0000
TIMEOUT_SECONDS = 600  # For each compiler, linker or test program.


def has_compiler(core: str) -> bool:
    return shutil.which(get_program_name(core, "gcc")) is not None


def get_program_name(core: str, program: str) -> str:
    """Return the name of a GNU program for the core, such as gcc or objdump."""
    return find_core(core).toolchain.prefix + program


def describe_missing_compiler(core: str) -> str:
    package = CORES[core].toolchain.package
    return f"{get_program_name(core, 'gcc')} is not on PATH; install the package {package}"


def require_compiler(core: str) -> None:
    if not has_compiler(core):
        reason = describe_missing_compiler(core)
        raise InputError(f"cannot compile for {CORES[core].title}: {reason}")


def find_host_compiler() -> list[str] | None:
    """Return the command in CC, by default cc, or None if it is not on PATH."""
    command = split_command(os.environ.get("CC", ""), windows=os.name == "nt") or ["cc"]
    return command if shutil.which(command[0]) else None


def split_command(text: str, windows: bool) -> list[str]:
    """Split a command into arguments. On Windows, a backslash is not an escape character."""
    try:
        return shlex.split(text.replace("\\", "\\\\") if windows else text)
    except ValueError as error:
        raise InputError(f"cannot read the command {text!r}: {error}") from None


def run_command(
    command: Sequence[str | Path], description: str, directory: Path | None = None
) -> str:
    """Run `command` in `directory` and return its output. `description` describes it in errors."""
    try:
        process = subprocess.run(
            command,
            cwd=directory,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        message = f"{description} exceeded the timeout of {TIMEOUT_SECONDS} seconds"
        raise CheckError(message) from None
    if process.returncode:
        details = process.stderr.strip()[:2000]
        raise CheckError(f"{description} failed with exit status {process.returncode}:\n{details}")
    return process.stdout


def compile_object(
    core: str, source: Path, build_directory: Path, flags: Sequence[str] = ("-O2",)
) -> Path:
    """Compile to an object file with one section per function and table, as firmware builds do."""
    require_compiler(core)
    output = build_directory / f"{source.stem}.{core}.o"
    options = ["-std=c99", "-ffreestanding", "-ffunction-sections", "-fdata-sections", *flags]
    return _run_gcc(core, [*options, "-c", source.absolute()], output, f"compiling {source.name}")


def link_image(
    core: str, objects: Sequence[Path], entry: str, build_directory: Path, flags: Sequence[str] = ()
) -> Path:
    """Link `entry` and its callees without a C library. `flags` are needed for -flto."""
    script, image = build_directory / "image.ld", build_directory / f"{entry}.{core}.elf"
    script.write_text(render_template("verification/image.ld", flash=FLASH, ram=RAM))
    options = [*flags, "-nostdlib", f"-Wl,--gc-sections,-e,{entry}"]
    return _run_gcc(core, [*options, "-T", script, *objects, "-lgcc"], image, "linking")


def _run_gcc(core: str, arguments: Sequence[str | Path], output: Path, description: str) -> Path:
    command = [get_program_name(core, "gcc"), *CORES[core].flags, *arguments, "-o", output]
    run_command(command, f"{description} for {CORES[core].title}")
    return output
