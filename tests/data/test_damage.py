"""Damaged and oversized files get a clear error, and nothing worse."""

import gzip
import random
import subprocess
import sys
import zipfile
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.io import wavfile
from tables import (
    ARFF,
    CLS,
    FEATURES,
    GCT,
    GEO,
    assert_reads_as,
    format_capture,
    make_small_table,
    read_rows,
    save_text,
    save_workbook,
    to_cells,
    write_text,
)

from sparsedeploy import InputError, read_table

ROUNDS = 30
INSERTIONS = [
    b",",
    b";",
    b"\t",
    b" ",
    b"\n",
    b"\n\n",
    b"\r",
    b'"',
    b"\0",
    b"\xff",
    b"#",
    b"NA",
    b"9",
]


def mutate_bytes(content, rng):
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(content) + 1)
        end = start + rng.choice([0, 0, 1, 1, 5, 40, len(content)])
        fragment = rng.choice(
            [b"", rng.choice(INSERTIONS), content[start:end] * 2, rng.randbytes(1)]
        )
        content = content[:start] + fragment + content[end:]
    return content


def write_each_format(directory):
    """For each: the file to damage, the files to read, the options, and a model's inputs."""
    frame = make_small_table(6)
    table = save_text(directory / "t.csv", frame)
    european = save_text(directory / "e.csv", frame, separator=";", decimal=",", title=[["Study"]])
    book = save_workbook(directory / "t.xlsx", Data=to_cells(frame))
    frame.to_parquet(parquet := directory / "t.parquet")
    frame.set_index("sample")[["weight", "count"]].T.to_csv(genes := directory / "genes.csv")
    sheet = save_text(directory / "sheet.csv", frame[["sample", "class"]])
    arff, geo = write_text(directory / "t.arff", ARFF), write_text(directory / "geo.txt", GEO)
    gct, cls = write_text(directory / "t.gct", GCT), write_text(directory / "t.cls", CLS)
    gestures = np.arange(36).reshape(2, 3, 3, 2) % 7
    punch, flex = (
        write_text(directory / f"{i}.csv", format_capture(g)) for i, g in enumerate(gestures)
    )
    joined = {"label": "class", "samples": sheet}
    return {
        "csv": (table, [table], {"label": "class", "group": "sample"}, ["count"]),
        "european": (european, [european], {"label": "weight"}, ["count", "temp °C"]),
        "xlsx": (book, [book], {"label": "class"}, ["count"]),
        "parquet": (parquet, [parquet], {"label": "class"}, ["count"]),
        "genes": (genes, [genes], joined, ["count"]),
        "sheet": (sheet, [genes], joined, ["count"]),
        "arff": (arff, [arff], {"label": "kind"}, ["shape"]),
        "geo": (geo, [geo], {"label": "state"}, ["7"]),
        "gct": (gct, [gct], {"samples": cls}, ["g2"]),
        "cls": (cls, [gct], {"samples": cls}, ["g2"]),
        "capture": (punch, [punch, flex], {}, ["gX_1"]),
    }


def try_reading(paths, options, inputs, record):
    """Return whether `read_table` accepts the files. The only permitted error is InputError."""
    with suppress(InputError):
        X = read_rows(paths[0], inputs, record=record).to_numpy()
        assert X.shape[1] == len(inputs) and not np.isinf(X).any()
    with suppress(InputError):
        data = read_table(paths, **options)
        assert len(data.X) == len(data.y) > 0 and not np.isinf(data.X.to_numpy()).any()
        return True
    return False


def test_fuzzed_files_are_read_or_refused(tmp_path):
    outcomes = []
    for name, (damaged, paths, options, inputs) in write_each_format(tmp_path).items():
        record = read_table(paths, **options).reading
        content, rng = damaged.read_bytes(), random.Random(name)
        for _ in range(ROUNDS):
            damaged.write_bytes(mutate_bytes(content, rng))
            outcomes.append(try_reading(paths, options, inputs, record))
        damaged.write_bytes(content)
    assert 0.1 < np.mean(outcomes) < 0.9


@pytest.mark.parametrize("dialect", [{}, {"separator": ";", "decimal": ","}, {"separator": "\t"}])
def test_damage_in_one_row_changes_no_other_row(tmp_path, dialect):
    frame = make_small_table(30).rename(columns={"temp °C": "temp"}).replace("traité", "ill")
    path, features = save_text(tmp_path / "t.csv", frame, **dialect), ["temp", *FEATURES[1:]]
    lines, rng, accepted_count = path.read_bytes().split(b"\n"), random.Random(0), 0
    for _ in range(ROUNDS):
        row = rng.randrange(len(frame))
        damaged_line = mutate_bytes(lines[row + 1], rng)
        path.write_bytes(b"\n".join([*lines[: row + 1], damaged_line, *lines[row + 2 :]]))
        with suppress(InputError):
            data = read_table(path, label="class")
            actual = data.X.assign(y=data.y, sample=data.ids).to_csv(index=False)
            expected = frame.drop(row).astype({"count": float})[[*features, "class", "sample"]]
            assert set(expected.to_csv(index=False).split()[1:]) <= set(actual.split())
            accepted_count += 1
    assert ROUNDS / 8 <= accepted_count < ROUNDS


@pytest.mark.parametrize("name", ["t.csv.gz", "t.xlsx"])
def test_damaged_file_with_checksum_is_refused_or_read_exactly(tmp_path, name):
    frame, path, rng = make_small_table(), tmp_path / name, random.Random(0)
    save_workbook(path, Data=to_cells(frame)) if "xlsx" in name else save_text(
        path, frame, compressed=True
    )
    content, refused_count = path.read_bytes(), 0
    for index in rng.sample(range(4, len(content)), ROUNDS):
        path.write_bytes(content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :])
        try:
            assert_reads_as(read_table(path, label="class"), frame)
        except InputError:
            refused_count += 1
    assert refused_count > ROUNDS / 2


CAPPED_READER = """
import resource, sys
import sparsedeploy as sd, sparsedeploy.data.formats.workbook, sparsedeploy.data.formats.parquet
import scipy.io.wavfile
sd.read_table, sd.load
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**29,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (15, 15))
for path in sys.argv[1:]:
    try:
        if ".labels" in path:
            sd.read_table(path.partition(".labels")[0], raw=True, rate=50, annotations=path)
        else:
            sd.load(path) if path.endswith(".json") else sd.read_table(path, raw=True)
    except sd.InputError as error:
        print(error)
"""


def write_oversized_files(directory):
    """Each file, with the limit that it passes. Repeated gzip members are quick to make."""

    def write_repeated_gzip(name, fragment, count):
        (directory / name).write_bytes(gzip.compress(fragment) * count)
        return directory / name

    def write_edited_workbook(name, edit):
        with zipfile.ZipFile(small) as old, zipfile.ZipFile(directory / name, "w") as new:
            for part in old.namelist():
                new.writestr(part, old.read(part))
            edit(new)
        return directory / name

    small = save_workbook(directory / "small.xlsx", Data=[["a", "b"], [1, 2]])
    far = '<sheetData><row><c r="XFD1048576"><v>1</v></c></row></sheetData>'
    for name in ("large.csv", "large.json"):
        with (directory / name).open("wb") as stream:
            stream.truncate(2**33)
    yield directory / "large.csv", "4,294,967,296 bytes"
    yield write_repeated_gzip("line.gz", b"0" * 2**22, 2000), "bytes in a line"
    yield write_repeated_gzip("rows.gz", b"1,2\n" * 2**20, 2000), "20,000,000 rows"
    yield write_repeated_gzip("bytes.gz", (b"1" * 1023 + b"\n") * 2**12, 2000), "250 times its size"
    yield (
        write_repeated_gzip(
            "cells.gz", b"a," * 1023 + b"a\n" + (b"1," * 1023 + b"1\n") * 20 + b"\n" * 10**6, 1
        ),
        "400,000,000 cells",
    )
    yield write_repeated_gzip("columns.gz", b"1," * 2**21 + b"\n", 3), "1,000,000 columns"
    yield (
        write_edited_workbook("far.xlsx", lambda z: z.writestr("xl/far.xml", far)),
        "cells in a workbook",
    )
    yield (
        write_edited_workbook(
            "large.xlsx", lambda z: setattr(z.infolist()[0], "file_size", 2**31 - 1)
        ),
        "bytes unpacked in a workbook",
    )
    long = pa.DictionaryArray.from_arrays(np.zeros(20_000, np.int32), ["x" * 10**6])
    pq.write_table(pa.table({"a": long}), directory / "long.parquet", store_schema=False)
    yield directory / "long.parquet", "bytes unpacked"
    wavfile.write(directory / "long.wav", 8000, np.zeros(20_000_001, np.uint8))
    yield directory / "long.wav", "20,000,000 rows"
    with (directory / "large.wav").open("wb") as stream:
        stream.write(b"RIFF\0\0\0\0WAVE")
        stream.truncate(2**31)
    yield directory / "large.wav", "bytes in a WAV"
    payload = '{"payload":{"interval_ms":1,"sensors":[{"name":"x"}],"values":['
    yield write_text(directory / "frames.ei", payload + "[0]," * 2 * 10**6), "JSON frames"
    yield write_text(directory / "large.ei", payload + "0," * 10**7), "bytes in a JSON file"
    yield (
        write_text(directory / "large.jdx", "##TITLE=\n" + "1 2 3 4 5 6 7 8\n" * 2**21),
        "JCAMP-DX",
    )
    points = "##TITLE=\n##NPOINTS=9999999999\n##XYDATA=(X++(Y..Y))\n1 2\n##END="
    yield write_text(directory / "points.jdx", points), "1,000,000 points"
    for name, opening in ("rows.rcc", "<Header>"), ("rows.adat", "^HEADER"):
        yield write_repeated_gzip(name, opening.encode() + b"\n" * 2**20, 30), "20,000,000 rows"
    write_text(directory / "log", "x,y\n" + "1,2\n3,5\n" * 50)
    yield write_repeated_gzip("log.labels.gz", b"1.5\t2.5\twalk\n" * 10**5, 20), "16,777,216 bytes"
    yield write_text(directory / "log.labels1", "1\t2\ta\n" * 2_500_000), "100,000 intervals"
    yield write_text(directory / "log.labels2", ("1\t" * 10**5 + "a\n") * 80), "100 columns"
    yield write_text(directory / "log.labels3", '[{"start":1},' + "{}," * 5 * 10**6), "and objects"
    yield directory / "large.json", "256 MB"
    yield write_text(directory / "lists.json", "[" + "[]," * 10**7), "lists and objects"


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
def test_files_past_limit_are_refused_within_caps_on_memory_and_time(tmp_path):
    paths, limits = zip(*write_oversized_files(tmp_path), strict=True)
    process = subprocess.run(
        [sys.executable, "-c", CAPPED_READER, *paths], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    for message, limit in zip(process.stdout.splitlines(), limits, strict=True):
        assert "the limit" in message and limit in message


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
def test_memory_error_becomes_input_error(tmp_path):
    header, rows = ",".join(f"x{i}" for i in range(100)) + "\n", ("1," * 99 + "2\n") * 10_000
    path = tmp_path / "t.csv.gz"
    path.write_bytes(gzip.compress(header.encode()) + gzip.compress(rows.encode()) * 80)
    process = subprocess.run(
        [sys.executable, "-c", CAPPED_READER, path], capture_output=True, text=True
    )
    assert (process.returncode, "does not fit in the memory" in process.stdout) == (0, True), (
        process.stderr
    )
