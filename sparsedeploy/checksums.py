"""SHA-256 checksums that identify the data files of a model or a report."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from sparsedeploy.files import compute_sha256

# More files than this get one combined checksum, so the record stays small.
MAX_LISTED_FILES = 8


def compute_checksums(paths: Sequence[Path]) -> list[tuple[str, str]]:
    """Return each file's name, without its directory, and its SHA-256 digest.

    The combined checksum of many files is the SHA-256 of their sorted hexadecimal digests, each
    followed by a newline.
    """
    checksums = [(path.name, compute_sha256(path)) for path in paths]
    if len(checksums) <= MAX_LISTED_FILES:
        return checksums
    lines = sorted(f"{digest}\n" for _, digest in checksums)
    return [(f"{len(paths):,} files", hashlib.sha256("".join(lines).encode()).hexdigest())]
