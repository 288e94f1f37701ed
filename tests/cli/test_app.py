"""What all commands share: the version, the console, and the public names."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
from support import ROOT, run_cli

import sparsedeploy as sd


def test_the_version_is_the_changelogs_newest(capsys):
    status, out, _ = run_cli(capsys, "--version")
    lines = (ROOT / "CHANGELOG.md").read_text("utf-8").splitlines()
    newest = next(line for line in lines if line.startswith("## "))
    assert (status, out.split()) == (0, ["sparsedeploy", newest.split()[1]])


def test_unencodable_characters_are_printed_as_escapes(tmp_path):
    x = np.random.default_rng(0).normal(size=(40, 3))
    table = pd.DataFrame({"IL-1β": x[:, 0], "other": x[:, 1], "Δ": x[:, 0] + x[:, 2] / 3})
    table.to_csv(tmp_path / "t.csv", index=False)
    program = "from sparsedeploy.cli.app import main; main()"
    process = subprocess.run(
        [sys.executable, "-c", program, "train", "t.csv", "--label", "Δ", "--model", "spls"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
        capture_output=True,
        check=False,
    )
    assert process.returncode == 0, process.stderr
    assert rb"IL-1\u03b2" in process.stdout


def test_every_public_name_is_documented():
    reference = (ROOT / "docs" / "python.md").read_text("utf-8")
    assert [name for name in sd.__all__ if not getattr(sd, name).__doc__] == []
    assert [name for name in sd.__all__ if f"`{name}" not in reference] == []
