"""The manual's code blocks run, and print the lines that their pages show.

A `bash` block takes files of the reader's own, which `user_files` writes. Those that call make or a
benchmark are not run.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, get_shared_path
from user_files import WRITERS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SHELL = ["bash", "-euo", "pipefail", "-c"]
RUNNERS = {"sh": SHELL, "bash": SHELL, "python": [sys.executable, "-c"]}
# A block, and the `text` block right after it, which shows its output.
SAMPLE = re.compile(
    r"^```(sh|bash|python)\n(?!make |python benchmarks/)(.*?)^```\n(?:\n```text\n(.*?)^```)?",
    re.M | re.S,
)
# A line's heading, and its first figure if it has one.
SHOWN_LINE = re.compile(r"^([A-Z][A-Za-z -]+):(?:.*?(?<![\w.])(\d[\d,]*(?:\.\d+)?))?", re.M)


def parse_figure(text):
    return float(text.replace(",", "") or "nan")


def get_page_id(page):
    return page.relative_to(ROOT).with_suffix("").as_posix()


def find_samples(page):
    return SAMPLE.findall(page.read_text("utf-8"))


def iter_public_files():
    """The path of each file that docs/data.md credits."""
    sections = (ROOT / "docs" / "data.md").read_text("utf-8").split("\n## ")
    for section in sections:
        if directory := re.match(r".*, in `(\w+)/`", section):
            for names in re.findall(r"^\| (`.*?`) \|", section, re.M):
                yield from (Path(directory[1], name) for name in re.findall(r"`(.+?)`", names))


@pytest.mark.docs
@pytest.mark.parametrize("page", [*filter(find_samples, PAGES)], ids=get_page_id)
def test_samples_run(page, tmp_path):
    for path in iter_public_files():
        if any(path.name in code for _, code, _ in find_samples(page)):
            (tmp_path / path.name).symlink_to(get_shared_path(path))
    if write_files := WRITERS.get(get_page_id(page)):
        write_files(tmp_path)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for language, code, expected_output in find_samples(page):
        process = subprocess.run(
            [*RUNNERS[language], code],
            cwd=tmp_path,
            env=os.environ | {"PATH": path},
            capture_output=True,
            text=True,
            check=False,
        )
        assert process.returncode == 0, f"{code}\n{process.stderr}"
        output = process.stdout + process.stderr
        for heading, figure in SHOWN_LINE.findall(expected_output):
            actual = [match[1] for match in SHOWN_LINE.findall(output) if match[0] == heading]
            assert actual, f"{code}\ndoes not print {heading!r}:\n{output}"
            if figure:  # Training varies slightly with the processor and the libraries.
                expected = pytest.approx(parse_figure(figure), rel=0.1)
                assert expected in map(parse_figure, actual), f"{code}\n{heading}\n{output}"


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_links_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8"))
    for path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
