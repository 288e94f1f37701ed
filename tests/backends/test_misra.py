"""cppcheck's MISRA C:2012 addon on the portable form of every kind of export."""

import re
import subprocess
from dataclasses import replace

import pytest
from compiled import export_c
from deployed import TABLES, make_stream_network
from networks import EXAMPLES, make_counts_network, make_dense_network
from streams import make_mixed_network
from support import ROOT, require_program

from sparsedeploy.network.event_detector import EventDetector

# The deviations that docs/chips.md explains, each with the code to which it is confined.
DEVIATIONS = {
    "2.3": "",
    "2.4": "",
    "2.5": "",
    "8.7": "",
    "8.9": r"^static const ",
    "10.1": r">>",
    "19.2": r"union|_input\b|\bx\b",
}
EXPORTS = {
    "dense": (EXAMPLES["sigmoid"], {}),
    "unrolled": (EXAMPLES["tanh-links"], {}),
    "sparse": (EXAMPLES["relu-powers"], {"optimize": "size"}),
    "clusters": (EXAMPLES["hard-dense"], {}),
    "density": (EXAMPLES["soft-density"], {}),
    "wide": (lambda: make_dense_network(4, [6, 4, 1], "tanh", classes=False), {"tolerance": 2e-5}),
    "counts": (make_counts_network, {}),
    "stream": (make_stream_network, {}),
    "events": (
        lambda: [replace(make_stream_network()[0], postprocessor=EventDetector(1, 2, 7))],
        {},
    ),
    "bands and norms": (make_mixed_network, {}),
    **{name: (make_network, {}) for name, make_network in TABLES.items()},
}


def iterate_violations(source):
    """Each violated rule with its line of code."""
    options = ["-q", "--addon=misra", "--std=c99", "--platform=unix32", "-U__AVR__"]
    command = [require_program("cppcheck"), *options, "--template={file}|{line}|{id}", source.name]
    process = subprocess.run(command, cwd=source.parent, capture_output=True, text=True, check=True)
    assert not process.stdout  # where cppcheck says that the addon did not run
    for file, line, rule in (item.split("|") for item in process.stderr.splitlines()):
        code = (source.parent / file).read_text().splitlines()[int(line) - 1]
        yield rule.removeprefix("misra-c2012-"), code.strip()


def list_undocumented_violations(source):
    return [
        (rule, code)
        for rule, code in iterate_violations(source)
        if not (rule in DEVIATIONS and re.search(DEVIATIONS[rule], code))
    ]


@pytest.mark.parametrize("kind", EXPORTS)
def test_the_portable_form_has_only_the_documented_deviations(kind, tmp_path):
    make_network, options = EXPORTS[kind]
    assert (
        list_undocumented_violations(
            export_c(make_network()[0], tmp_path, core="portable", **options).source
        )
        == []
    )


def test_a_violation_is_found(tmp_path):
    (tmp_path / "bad.c").write_text(
        "int f(int a);\nint f(int a) { if (a > 0) return 1; return 0; }"
    )
    assert "15.5" in dict(list_undocumented_violations(tmp_path / "bad.c"))


def test_the_manual_lists_the_deviations():
    listed = re.findall(
        r"^\| ([\d., ]+) \|", (ROOT / "docs" / "chips.md").read_text(), re.MULTILINE
    )
    assert ", ".join(listed).split(", ") == list(DEVIATIONS)
