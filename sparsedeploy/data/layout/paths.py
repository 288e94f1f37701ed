"""Expansion of directories into data files, and the columns that their paths encode."""

# Paths are strings with forward slashes: pathlib costs more than reading a small file does.
# ruff: noqa: PTH100, PTH122, RUF071

import os
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

from sparsedeploy.data.formats.clips import is_clip
from sparsedeploy.data.hints import AXIS_NAME, SENSOR_NAME
from sparsedeploy.data.options import File
from sparsedeploy.data.record import ReaderState
from sparsedeploy.errors import InputError, format_suggestion, require
from sparsedeploy.names import format_list

_EXTENSION = r"(?:\.[^\W\d]\w{0,7})?(?:\.gz)?$"
_WITH_ID = re.compile(r"[^.]*[^.\d]\.[^.]*\d.*|[^.]+\.(?=\w*\d)\w{6,}.*")  # idle.1710000000
_NON_LETTERS = re.compile(r"[\W\d_]+")
_TABLE_FILE = re.compile(
    r"(?i)(?!readme|licen[sc]e|~\$).*"
    r"\.(csv|tsv|txt|tab|dat|log|xlsx?|parquet|arff|gct|sf|results|jdx|dx|rcc|adat|dpt|lvm|asc|xy)"
    r"(\.gz)?"
)
# Files of these formats hold one sample each, so generic files beside them are logs or metadata.
_SAMPLE_FILE = re.compile(r"(?i).*\.(sf|results|jdx|dx|rcc|dpt)(\.gz)?")
_METADATA_FILE = re.compile(r"(?i).*/(meta/.*|metadata\.csv|annotations?\.csv)")


def require_path(file: File) -> Path:
    if not (path := Path(file)).exists():
        closest = format_suggestion(path.name, (other.name for other in path.parent.glob("*")))
        raise InputError(f"the file {path} does not exist{closest}")
    require(path.is_file() or path.is_dir(), f"{path} is not a regular file")
    return path


def get_stem(path: str) -> str:
    return re.sub(_EXTENSION, "", path.rpartition("/")[2], count=1)


def get_relative_paths(files: Sequence[str]) -> list[str]:
    """Return the paths relative to their deepest common directory."""
    paths = _make_absolute(files)
    prefix_length = os.path.commonprefix(paths).rfind("/") + 1
    return [path[prefix_length:] for path in paths]


def _make_absolute(files: Sequence[str]) -> list[str]:
    parts = [file.rpartition("/") for file in files]
    directories = {head + slash for head, slash, _ in parts}
    absolute = {name: Path(os.path.abspath(name)).as_posix().rstrip("/") for name in directories}
    return [f"{absolute[head + slash]}/{name}" for head, slash, name in parts]


def expand_paths(paths: Sequence[File], reading: ReaderState) -> list[str]:
    """Return each data file once, replacing a directory by the data files below it."""
    require(paths, "no data file was given")
    excluded = {os.path.realpath(file) for file in (reading.samples, reading.annotations) if file}
    files: dict[str, str] = {}
    for path in map(require_path, paths):
        name, real_path = path.as_posix(), str(path.resolve())
        if path.is_file():
            files.setdefault(real_path, name)
            continue
        descendants = [file for file in _walk_files(name, "") if real_path + file not in excluded]
        for file in _select_data_files(name, descendants, reading):
            files.setdefault(real_path + file, name + file)
    return list(files.values())


def _walk_files(root: str, directory: str) -> Iterator[str]:
    with os.scandir(root + directory) as entries:
        visible = sorted((entry.name, entry) for entry in entries if entry.name[0] != ".")
    for name, entry in visible:
        if entry.is_file():
            yield f"{directory}/{name}"
        elif entry.is_dir(follow_symlinks=False):
            yield from _walk_files(root, f"{directory}/{name}")


def _select_data_files(root: str, descendants: list[str], reading: ReaderState) -> list[str]:
    """Return the files that match --from-path: the clips, else sample files, else all tables."""
    clips = [file for file in descendants if file[-4:].lower() == ".wav"]
    clips += [file for file in descendants if file[-5:].lower() == ".json" and is_clip(root + file)]
    others = sorted(set(descendants).difference(clips), key=lambda file: file.split("/"))
    tables = [file for file in others if _TABLE_FILE.fullmatch(file.rpartition("/")[2])]
    extensions = sorted({os.path.splitext(file)[1] for file in others} - {""})
    require(
        clips or tables,
        f"the directory {root} holds no table, WAV or Edge Impulse JSON file"
        + f"; convert its {format_list(extensions)} files to CSV or WAV" * bool(extensions),
    )
    data_tables = [file for file in tables if not _METADATA_FILE.fullmatch(file)]
    choices = [clips, list(filter(_SAMPLE_FILE.fullmatch, tables)), data_tables, tables]
    if pattern := reading.from_path:
        search = _compile_pattern(pattern)[1].search
        prefix = Path(os.path.abspath(root)).as_posix()
        choices = [[file for file in files if search(prefix + file)] for files in choices] + choices
    selected = next(filter(None, choices))
    if skipped := sorted({*clips, *tables}.difference(selected)):
        reason = "not as in --from-path" if pattern else "metadata"
        reading.skipped.append(f"{format_list([root + file for file in skipped], 3)} ({reason})")
    return selected


@lru_cache
def _compile_pattern(pattern: str) -> tuple[list[str], re.Pattern[str]]:
    """Return the fields of --from-path and its regular expression. # matches a number."""
    names = re.findall(r"\{([^{}/]+)\}", pattern)
    require(
        len(set(names)) == len(names) > 0,
        f"--from-path needs parts in braces, each once, as in '{{label}}/*.csv'; not {pattern!r}",
    )
    wildcards = {"*": "[^/]*?", "#": r"(?:\d+|#)", "?": "[^/]", "**": ".*"}
    tokens = re.findall(r"\{[^{}/]+\}|\*\*?|.", pattern.removeprefix("./"))
    body = "".join("([^/]+?)" if t[1:-1] else wildcards.get(t) or re.escape(t) for t in tokens)
    return names, re.compile(rf"/{body}{_EXTENSION}", re.IGNORECASE)


def extract_fields(files: Sequence[str], pattern: str, must_match: bool) -> dict[str, list[str]]:
    """Return each field of `pattern` for all files; empty if some file does not match."""
    (names, expression), rows = _compile_pattern(pattern), []
    depth = 0 if "**" in pattern else pattern.count("/") + 1
    for file, path in zip(files, _make_absolute(files), strict=True):
        if not (match := expression.search(path, len(path.rsplit("/", depth)[0]) if depth else 0)):
            require(not must_match, f"{file} does not fit --from-path {pattern!r}")
            return {}
        rows.append(match.groups())
    return dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))


def infer_path_pattern(files: Sequence[str]) -> str:
    """Return the pattern that locates the class in the paths, or raise if that is ambiguous."""
    parts = [path.split("/")[::-1] for path in _make_absolute(files)]
    levels = [list(names) for names in zip(*parts, strict=False)]  # level 0 is the file name
    stems = list(map(get_stem, levels[0]))
    has_ids = all(map(_WITH_ID.fullmatch, stems))
    stems = levels[0] = [stem.split(".")[0] for stem in stems] if has_ids else stems
    varying = [level for level, names in enumerate(levels) if len(set(names)) > 1] or [0]
    # The class is at a level whose names differ in more than their digits.
    alphabetic = [level for level in varying if len(_find_letter_variants(levels[level])) > 1]
    if alphabetic[:2] == [0, 1]:
        is_unique = len(set(stems)) == len(files)
        are_serial = is_unique and all(re.search(r"\d", stem) for stem in stems)
        if has_ids or (is_unique and len(set(levels[1])) == len(files)):
            alphabetic = [0]
        elif are_serial or all(map(str.startswith, stems, levels[1], strict=True)):
            alphabetic = alphabetic[1:]
    level = (alphabetic or varying)[-1]
    classes = list(dict.fromkeys(levels[level]))
    require(
        not all(SENSOR_NAME.search(name) or AXIS_NAME.search(name) for name in classes),
        f"{format_list(classes, 4)} seem to be sensors or axes, and not classes; pass --window to "
        "join them as channels, or --from-path '{label}' if each file is a class",
    )
    if hint := "{label}" if alphabetic[1:] else _suggest_pattern(classes):
        raise InputError(
            f"the paths ({format_list(files, 4)}) do not show which part is the class; name it "
            f"with a pattern such as --from-path '{hint}{'/*' * level}', or '{{label}}' if each "
            "file is a class"
        )
    pattern = ["*"] * (max(varying) + 1)
    if not has_ids and (numbered := sorted(set(varying) - {0, level, *alphabetic})):
        pattern[numbered[-1]] = "{directory}"  # such as a directory for each subject
    pattern[level] = "{class}.*" if has_ids and not level else "{class}"
    return "/".join(pattern[::-1]).lstrip("*/")


def _find_letter_variants(names: list[str]) -> set[str]:
    return {_NON_LETTERS.sub("", name) for name in set(names)}


def _suggest_pattern(names: list[str]) -> str | None:
    """Return a pattern for distinct names such as walk_1, walk_2 and run_1; else None."""
    tokenized = [re.findall(r"[^\W\d_]+|\d+|.", name) for name in names]
    columns = [set(tokens) for tokens in zip(*tokenized, strict=False)]
    varying = [index for index, tokens in enumerate(columns) if len(tokens) > 1]
    repeated = [i for i in varying if len(columns[i]) <= len(names) / 2]
    repeated = [i for i in repeated if all(map(str.isalpha, columns[i]))]
    are_numbered = 1 < len(_find_letter_variants(names)) < len(names)
    if not (repeated or (are_numbered and all(re.search(r"\d", name) for name in names))):
        return None
    index, tokens = (repeated or varying or [0])[0], tokenized[0]
    before = "".join("*" if i in varying else tokens[i] for i in range(index))
    after = "".join(tokens[index + 1 : index + 2])
    return f"{before}{{label}}{'#' if after.isdecimal() else after}{'*' * bool(after)}"
