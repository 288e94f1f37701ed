"""Reading large tables beside pandas, and the memory that `predict` takes.

python benchmarks/reading.py [SCALE]     # SCALE multiplies the number of samples; default 1
"""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from common import measure_best_time, print_table
from scipy.io import wavfile

import sparsedeploy as sd

UNTIDY = bytes.maketrans(b",.", b";,")


def write_csv(path, columns):
    options = pyarrow.csv.WriteOptions(quoting_style="none")
    pyarrow.csv.write_csv(pa.table(columns), path, options)


def write_tables(directory, n_samples, n_features):
    """The same values as a clean file, as a European spreadsheet saves them, and transposed."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_features, n_samples)).round(4)
    ids = [f"s{i}" for i in range(n_samples)]
    names = [f"g{j}" for j in range(n_features)]
    classes = rng.choice(["case", "control"], n_samples)
    write_csv(
        directory / "clean.csv", {"id": ids, **dict(zip(names, X, strict=True)), "y": classes}
    )
    with (
        (directory / "clean.csv").open("rb") as clean,
        (directory / "untidy.csv").open("wb") as untidy,
    ):
        untidy.write("Étude 7\r\n\r\n".encode("cp1252"))
        while chunk := clean.read(2**24):
            chunk = chunk.translate(UNTIDY).replace(b";0,5;", b";n/a;")
            untidy.write(chunk.replace(b"\n", b"\r\n"))
    cases = {"clean CSV": ("clean.csv", None), "untidy CSV": ("untidy.csv", None)}
    if n_features > n_samples:
        write_csv(directory / "genes.csv", {"gene": names, **dict(zip(ids, X.T, strict=True))})
        write_csv(directory / "sheet.csv", {"id": ids, "y": classes})
        cases["genes in rows"] = ("genes.csv", directory / "sheet.csv")
    model = sd.PLSDA().fit(pd.DataFrame(X[:20, :500].T, columns=names[:20]), classes[:500])
    sd.save(model.to_network(), directory / "model.json")
    return cases


def measure_predict(directory, name):
    """CPU seconds and peak megabytes of the command, start-up included."""
    # A small process starts it, since a child's peak memory counts its parent's at the fork.
    measuring_script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "used = resource.getrusage(resource.RUSAGE_CHILDREN); "
        "print(used.ru_utime + used.ru_stime, used.ru_maxrss)"
    )
    command = [Path(sys.executable).with_name("sparsedeploy"), "predict", "--data", name]
    process = subprocess.run(
        [sys.executable, "-c", measuring_script, *command, "-o", "predicted.csv"],
        cwd=directory,
        capture_output=True,
        check=True,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    seconds, kilobytes = map(float, process.stdout.split())
    return f"{seconds:.1f}", f"{kilobytes / 1024:.0f}"


def measure_reading(directory, n_samples, n_features):
    def read(name, sheet):
        data = sd.read_table(directory / name, label="y", samples=sheet)
        assert data.X.shape == (n_samples, n_features)

    cases = write_tables(directory, n_samples, n_features)
    readers = [partial(pd.read_csv, directory / "clean.csv")]
    readers += [partial(read, *files) for files in cases.values()]
    # The readers take turns, so that a busy spell slows them all.
    peer, *ours = np.min([[measure_best_time(r, 1)[0] for r in readers] for _ in range(2)], axis=0)
    for (case, (name, _)), seconds in zip(cases.items(), ours, strict=True):
        times = f"{peer:.1f}", f"{seconds:.1f}", f"{seconds / peer:.2f}"
        yield f"{n_samples:,} × {n_features:,}", case, *times, *measure_predict(directory, name)


def measure_wav_files(directory, file_count, frame_count):
    """`read_table` against a loop that reads each file and concatenates samples and labels."""
    rng = np.random.default_rng(0)
    for index in range(file_count):
        (subdirectory := directory / ["hum", "whine"][index % 2]).mkdir(exist_ok=True)
        samples = rng.integers(-3000, 3000, frame_count, np.int16)
        wavfile.write(subdirectory / f"{index}.wav", 8000, samples)

    def read_in_loop():
        paths = sorted(directory.rglob("*.wav"))
        clips = [wavfile.read(path)[1] for path in paths]
        labels = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
        return np.concatenate(clips, dtype=float), labels.repeat(list(map(len, clips)))

    readers = read_in_loop, partial(sd.read_table, directory, raw=True)
    loop, ours = np.min([[measure_best_time(r, 1)[0] for r in readers] for _ in range(5)], axis=0)
    return f"{file_count:,} × {frame_count:,}", f"{loop:.2f}", f"{ours:.2f}", f"{ours / loop:.2f}"


def main(scale=1.0):
    rows = []
    for n_samples, n_features in [(1_000_000, 50), (500, 60_000)]:
        with tempfile.TemporaryDirectory() as directory:
            rows += measure_reading(Path(directory), int(n_samples * scale), n_features)
    header = "table", "file", "pandas, clean (s)", "read_table (s)", "ratio"
    print_table([*header, "predict (s)", "predict (MB)"], rows)
    rows = []
    for frame_count in (256, 2000):
        with tempfile.TemporaryDirectory() as directory:
            rows.append(measure_wav_files(Path(directory), int(10_000 * scale), frame_count))
    print_table(["WAV files × samples", "plain loop (s)", "read_table (s)", "ratio"], rows)


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
