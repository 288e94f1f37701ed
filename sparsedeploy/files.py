"""Atomic writes that never overwrite a file of another origin."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

from sparsedeploy.errors import InputError


def check_writable(path: Path, is_own_output: Callable[[Path], bool], description: str) -> None:
    """Refuse a path that holds anything but an earlier output of the same kind."""
    if path.exists() and not (path.is_file() and (path.stat().st_size == 0 or is_own_output(path))):
        raise InputError(
            f"{path} exists and is not {description} written by sparsedeploy; "
            "move it or choose another output with -o"
        )


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` if the block raises no exception."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent, prefix=".sparsedeploy-") as directory:
        temporary_path = Path(directory, path.name)
        yield temporary_path
        with temporary_path.open("rb+") as stream:
            os.fsync(stream.fileno())
        temporary_path.replace(path)


@contextmanager
def replace_table_atomically(path: Path, description: str) -> Iterator[BinaryIO]:
    """Yield a stream for a table, which may overwrite only an unmodified earlier output.

    CSV has no field for a checksum, so a hidden sidecar file stores it.
    """
    checksum_path = path.resolve().with_name(f".{path.resolve().name}.sha256")

    def is_unchanged(existing_path: Path) -> bool:
        return checksum_path.is_file() and has_marker(
            checksum_path, compute_sha256(existing_path).encode()
        )

    check_writable(path, is_unchanged, f"an unchanged table of {description}")
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as stream:
        yield stream
    with replace_atomically(checksum_path) as temporary_path:
        temporary_path.write_bytes(compute_sha256(path).encode())


def compute_sha256(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def has_marker(path: Path, marker: bytes, prefix_length: int = 512) -> bool:
    """Whether `marker` is among the first bytes of the file."""
    with path.open("rb") as stream:
        return marker in stream.read(prefix_length)
