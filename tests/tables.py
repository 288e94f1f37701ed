"""Small tables for the readers' tests, and the ways people save them."""

import csv
import gzip
import io

import numpy as np
import openpyxl
import pandas as pd

from sparsedeploy.data.inputs import stream_inputs
from sparsedeploy.data.record import ReaderState

FEATURES = ["temp °C", "weight", "count"]


def make_small_table(n_rows=12, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "sample": [f"s{i}" for i in range(n_rows)],
            "temp °C": rng.normal(0, 30, n_rows).round(2),
            "weight": rng.uniform(500, 3000, n_rows).round(1),
            "count": rng.integers(1, 3000, n_rows),
            "class": np.resize(["healthy", "traité"], n_rows),
        }
    )
    frame.loc[n_rows // 3, "temp °C"] = np.nan
    return frame


def to_cells(frame):
    return [list(frame), *frame.astype(object).where(frame.notna(), "").to_numpy().tolist()]


def save_text(
    path,
    frame,
    *,
    separator=",",
    decimal=".",
    encoding="utf-8",
    ending="\n",
    quoting=csv.QUOTE_MINIMAL,
    missing_token="",
    title=(),
    margin=0,
    padding="",
    below=0,
    compressed=False,
):
    """`margin` and `below` are empty columns on each side and rows of bare separators."""

    def format_cell(cell):
        if isinstance(cell, float):
            return padding + repr(cell).replace(".", decimal)
        return f"{missing_token if cell == '' else cell}{padding}"

    rows = [[""] * margin + list(map(format_cell, row)) + [""] * margin for row in to_cells(frame)]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=ending, quoting=quoting)
    writer.writerows([*title, *rows, *[[""] * len(rows[0])] * below])
    content = text.getvalue().encode(encoding)
    path.write_bytes(gzip.compress(content) if compressed else content)
    return path


def save_workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append([None if cell == "" else cell for cell in row])
    book.save(path)
    return path


def write_text(path, text):
    path.write_text(text, encoding="utf-8")
    return path


def assert_reads_as(data, frame, features=FEATURES):
    assert list(data.X) == list(features)
    np.testing.assert_array_equal(data.X, frame[list(features)])
    assert data.y.tolist() == frame["class"].tolist()


ARFF = """% remark
@RELATION cells
@attribute 'cell size' numeric
@attribute shape REAL
@attribute kind {1,2,7}
@data
1.5, 2, 1
% remark, with, commas
?, 4.25, 7
3, 1e-2, 2
"""
GEO = """!Series_title\t"A study, of sorts"

!Sample_title\t"one"\t"two"\t"three"\t"four"
!Sample_characteristics_ch1\t"state: ill"\t"age: 31"\t"state: well"\t"state: well"
!Sample_characteristics_ch1\t"age: 60.5"\t"state: ill"\t"age: 44"\t""
!series_matrix_table_begin
"ID_REF"\t"GSM1"\t"GSM2"\t"GSM3"\t"GSM4"
"121_at"\t1.5\t2\tnull\t4
"7"\t5\t6.25\t7\t8
!series_matrix_table_end
"""
GCT = "#1.2\n2\t4\nName\tDescription\tA\tB\tC\tD\ng1\t17\t1\t2\t3\t4.5\ng2\t18\t5\t\t7\t8\n"
CLS = "4 2 1\n# Normal Tumor\n0 0 1 1\n"


def format_capture(gestures):
    """Readings of two channels, as a serial monitor shows them."""
    blocks = ["".join(f"{a},{g}\n" for a, g in gesture) + "\n" for gesture in gestures]
    return "Accelerometer sample rate = 119.00 Hz\n\naX,gX\n" + "".join(blocks)


def read_rows(paths, names, samples=None, record=None, **options):
    """The inputs of these names as a data frame, indexed by the ids, as a model would get them."""
    reading = ReaderState.from_record(record or {}, inputs=names, samples=samples, **options)
    paths = paths if isinstance(paths, list) else [paths]
    frames = [
        pd.DataFrame(
            block.table.get_finite_numbers(),
            columns=names,
            index=block.ids[-1][1].to_pylist() if block.ids else None,
        )
        for block in stream_inputs(paths, reading)
    ]
    return pd.concat(frames)
