"""Helpers for all tests: reference data, toolchains and the command line."""

import os
import shutil
from pathlib import Path

import pytest

from sparsedeploy.cli.app import main

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"


def get_shared_path(name):
    """Return a file of the reference data. The test is skipped only if there is no such data."""
    if not SHARED.exists():
        pytest.skip(f"the reference data in ../shared is absent, so there is no {name}")
    assert (SHARED / name).exists(), f"../shared lacks {name}"
    return SHARED / name


def require_program(program):
    """A program's path. Its absence skips the test, except in CI, where it fails."""
    path = shutil.which(program)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
    return path


def run_cli(capsys, *arguments):
    """Run a command in this process; return its exit status, standard output and error."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as exit_info:
        main([str(argument) for argument in arguments])
    captured = capsys.readouterr()
    return exit_info.value.code, captured.out, captured.err
