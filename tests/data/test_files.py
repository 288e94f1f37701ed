"""One table reads the same however it was saved, or the error names the cause."""

import csv
import random
from inspect import signature

import numpy as np
import openpyxl
import pandas as pd
import pytest
from tables import (
    ARFF,
    FEATURES,
    assert_reads_as,
    make_small_table,
    read_rows,
    save_text,
    save_workbook,
    to_cells,
    write_text,
)

from sparsedeploy import InputError, read_table
from sparsedeploy.data.formats import delimited


def draw_dialect(rng):
    separator = rng.choice(",;\t|")
    return {
        "separator": separator,
        "decimal": rng.choice(".,"),
        "encoding": rng.choice(
            ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
        ),
        "ending": rng.choice(["\n", "\r\n", "\r", "\r\r\n"]),
        "quoting": rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        "missing_token": rng.choice(["", "NA", "n/a", "?", "-", "#N/A", "NaN"]),
        "title": rng.choice([[], [["Study 7, run 2"], []], [["Exported", "2024-05-01"], ["v", 2]]]),
        "margin": rng.choice([0, 0, 1, 2]),
        "padding": rng.choice(["", "", " "]),
        "below": rng.choice([0, 3]),
        "compressed": rng.random() < 0.2,
    }


@pytest.mark.parametrize("seed", range(60))
def test_all_dialects_give_equal_values(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    # Small chunks put their ends everywhere.
    monkeypatch.setattr(delimited, "CHUNK_CHARACTERS", rng.choice([100, 700, 10**6]))
    frame = make_small_table(rng.choice([6, 40]), seed)
    frame = frame[rng.sample(list(frame), 5)]
    path = save_text(tmp_path / "table.csv", frame, **draw_dialect(rng))

    data = read_table(path, label="class")
    assert_reads_as(data, frame, [name for name in frame if name in FEATURES])
    rows = read_rows(path, ["count", "temp °C"])
    np.testing.assert_array_equal(rows, frame[["count", "temp °C"]])
    assert rows.index.tolist() == data.ids.tolist() == frame["sample"].tolist()


@pytest.mark.parametrize("separator", [" ", "\t", ","])
def test_header_that_is_one_cell_short(tmp_path, separator):
    frame = make_small_table()
    text = frame.set_index("sample").to_csv(
        sep=separator, index_label=False, na_rep="NA", quoting=csv.QUOTE_NONNUMERIC
    )
    data = read_table(write_text(tmp_path / "r.txt", text), label="class")
    assert_reads_as(data, frame)
    assert data.ids.tolist() == frame["sample"].tolist()


def test_quoted_separators_and_line_breaks_stay_in_their_cell(tmp_path, monkeypatch):
    frame = make_small_table(20).assign(remark=["fine"] * 15 + ['a, "b"\n1,2,3,4,5,6\nc'] * 5)
    path = save_text(tmp_path / "table.csv", frame)
    for size in range(30, 100, 7):
        monkeypatch.setattr(delimited, "CHUNK_CHARACTERS", size)
        assert_reads_as(read_table(path, label="class"), frame)


def test_groups_units_and_totals_are_not_samples(tmp_path):
    frame = make_small_table()
    header, *rows = to_cells(frame)
    rows = [["", "body", "body", "blood", ""], header, ["", "°C", "g", "1/µl", ""], *rows]
    path = save_workbook(tmp_path / "t.xlsx", Data=[*rows, ["Total", 1.5, 2.5, 3, "healthy"]])
    data = read_table(path, label="class")
    assert_reads_as(data, frame)
    assert "row 16 (Total); 1 row below the header" in data.summary


@pytest.mark.parametrize(
    ("above", "below"),
    [
        ("# a long remark\n" * 300, ""),
        ("".join(f"Setting {i},{i}\n" for i in range(30)), ""),
        ("sep=,\n", "\n* measured twice\nSource: own work,,,,\n"),
        ("Study 7\n", "Mean,1,2,3,healthy\nSD,1,2,3,healthy\n"),
        ("Study 7\n", "".join(f"pending{i},,,,\n" for i in range(30))),
        ("# ", ""),
    ],
    ids=range(6),
)
def test_preamble_and_footer_are_skipped(tmp_path, above, below):
    frame = make_small_table()
    path = write_text(tmp_path / "t.csv", above + frame.to_csv(index=False) + below)
    assert_reads_as(read_table(path, label="class"), frame)


def test_wavelengths_can_be_names(tmp_path):
    path = write_text(
        tmp_path / "t.csv", "Spectra\nfat,400,402.5\n1.5,0.1,0.2\n2.5,0.3,0.1\n3,0.2,0.4\n"
    )
    assert read_table(path, label="fat").X.to_dict("list") == {
        "400": [0.1, 0.3, 0.2],
        "402.5": [0.2, 0.1, 0.4],
    }


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1,234.5", "−2.5", " 3 ", "１２", "50%", "1e3"], [1234.5, -2.5, 3, 12, 0.5, 1000]),  # noqa: RUF001
        (
            ["1.234,5", "1\xa0234,5", "1.234", "0,125", "1,5E-01"],
            [1234.5, 1234.5, 1234, 0.125, 0.15],
        ),
    ],
)
def test_formatted_numbers(tmp_path, cells, numbers):
    path = write_text(tmp_path / "t.csv", "name;x\n" + "".join(f"a;{cell}\n" for cell in cells))
    assert read_rows(path, ["x"]).to_numpy()[:, 0].tolist() == numbers


def test_mixed_decimal_marks_take_precedence_in_error(tmp_path):
    rows = [f"{'Undetermined' if n % 2 == 0 else f'3{n}.5'};{n},25;{n},5" for n in range(8)]
    path = write_text(tmp_path / "t.csv", "\n".join(["ct;a;b", *rows]))
    with pytest.raises(InputError, match=r"holds '31\.5'.*--decimal"):
        read_table(path)


def test_single_column_with_decimal_commas_is_not_two(tmp_path):
    assert read_rows(
        write_text(tmp_path / "t.csv", "x\n1,5\n2,25\n"), ["x"]
    ).to_numpy().tolist() == [
        [1.5],
        [2.25],
    ]


def test_ambiguous_comma_needs_option(tmp_path):
    path = write_text(tmp_path / "t.tsv", "a\tb\n1,234\t7\n12,500\t9\n")
    with pytest.raises(InputError, match=r"'1,234' may have .* --decimal"):
        read_table(path)
    assert read_table(path, decimal="comma").X["a"].tolist() == [1.234, 12.5]
    assert read_table(path, decimal="point").X["a"].tolist() == [1234, 12500]


def test_ambiguous_comma_after_preview_is_rejected(tmp_path):
    path = write_text(tmp_path / "t.csv", "a;b\n" + "5;7\n" * 5000 + "1,234;7\n")
    with pytest.raises(InputError, match=r"row 5002, column 'a' holds '1,234'.*--decimal"):
        read_table(path)


def test_worksheet_is_inferred_or_required(tmp_path):
    frame, other = make_small_table(), make_small_table(seed=1)
    notes, peaks = [["Measured in May"]], [["peak", "ppm"], *([f"p{i}", i / 3] for i in range(30))]
    path = save_workbook(tmp_path / "one.xlsx", Notes=notes, Peaks=peaks, Data=to_cells(frame))
    assert_reads_as(read_table(path, label="class"), frame)

    path = save_workbook(tmp_path / "two.xlsx", May=to_cells(frame), June=to_cells(other))
    with pytest.raises(InputError, match="'May', 'June'; choose one with --sheet"):
        read_table(path, label="class")
    with pytest.raises(InputError, match="did you mean 'June'"):
        read_table(path, label="class", sheet="Jnue")
    assert_reads_as(read_table(path, label="class", sheet="June"), other)


def test_workbook_may_mix_numbers_with_text_and_merge_its_classes(tmp_path):
    rows = [["x", "class"], [1.234, "a"], ["2,5", ""], [3, "b"], ["1.234,5", ""]]
    path = save_workbook(tmp_path / "t.xlsx", Data=rows)
    book = openpyxl.load_workbook(path)
    book.active.merge_cells("B2:B3")
    book.active.merge_cells("B4:B5")
    book.save(path)
    data = read_table(path, label="class")
    assert (data.X["x"].tolist(), data.y.tolist()) == ([1.234, 2.5, 3, 1234.5], list("aabb"))


def test_parquet_with_index_dates_and_categories(tmp_path):
    frame = make_small_table()
    stored = frame.set_index("sample").rename_axis(None).astype({"class": "category"})
    stored.assign(seen=pd.date_range("2024-01-01", periods=12)).to_parquet(tmp_path / "t.parquet")
    data = read_table(tmp_path / "t.parquet", label="class")
    assert_reads_as(data, frame)
    assert data.ids.tolist() == frame["sample"].tolist()


def test_arff_declares_its_classes(tmp_path):
    data = read_table(write_text(tmp_path / "t.arff", ARFF), label="kind")
    np.testing.assert_array_equal(
        data.X[["cell size", "shape"]], [[1.5, 2], [np.nan, 4.25], [3, 0.01]]
    )
    assert (data.task, data.y.tolist()) == ("classification", [1, 7, 2])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"a,b,y\n", "no rows below its header"),
        (b"a,b,y\n1,2,u\n3,4,v\n5,u\n6,7,v\n", "row 4, which starts with '5', has 2 cells"),
        (b'a,b,y\n1,2,u\n3,4,v\n5,6,"u\n6,7,v\n', "quote that is never closed"),
        (b"i,a,b,y\ns,fail,fail,u\nt,3,4,v\nu,5,6,u\nv,7,8,u\n", "row 2, column 'a' holds 'fail'"),
        (b"a,b,c,d,y\n" + b"k,1,2,3,4,u\nk,5,6,7,8,v\n" * 3, "6 cells, but the header has 5"),
        (b"1.5,2,u\n3,4,v\n5,6,u\n", "no header: row 1 holds 1.5, 2, u.* --columns"),
        (b"\x1f\x8b\x08\0\0\0\0\0\0\x03K\xd4", "damaged or incomplete gzip"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(256)), "not a text table"),
        (b"PK\x03\x04broken", "not a readable Excel workbook"),
        (b'[{"a": 1, "y": 2}]', "is not a table"),
    ],
)
def test_invalid_file_error_names_cause(tmp_path, content, message):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_table(tmp_path / "t.csv", label="y")


def test_missing_file_error_suggests_closest_name(tmp_path):
    write_text(tmp_path / "mice.csv", "a\n1\n")
    with pytest.raises(InputError, match=r"does not exist; did you mean 'mice\.csv'"):
        read_table(tmp_path / "mouse.csv")


@pytest.mark.parametrize(
    ("below_header", "footer"),
    [
        ("s,c,c,c,d\nmeta,,,,class\n", ""),
        ("string,continuous,continuous,continuous,discrete\nm\n", ""),
        (
            "Uniprot,P1,P2,P3,\nCode,X1,X2,X3,\n,,,,\n",
            ",,,,\nNachweisgrenze,1,2,3,\nAnteil,0,0,0,\n",
        ),
        ("LOD,1,2,3,\n", "Summe,1,2,3,\n"),
    ],
)
def test_rows_that_describe_columns_are_not_samples(tmp_path, below_header, footer):
    frame = make_small_table()
    header, rows = frame.to_csv(index=False).split("\n", 1)
    path = write_text(tmp_path / "t.csv", f"{header}\n{below_header}{rows}{footer}")
    assert_reads_as(read_table(path, label="class"), frame)
    assert read_rows(path, FEATURES).index.tolist() == frame["sample"].tolist()


def test_second_axis_is_not_sample(tmp_path):
    spectra = np.random.default_rng(0).random((6, 6)).round(3)
    rows = [["1/cm", *range(9000, 8700, -50)], ["nm", *1e7 / np.arange(9000, 8700, -50)]]
    rows += [[f"s{i}", *spectrum] for i, spectrum in enumerate(spectra)]
    path = write_text(tmp_path / "t.csv", "".join(",".join(map(str, row)) + "\n" for row in rows))
    np.testing.assert_array_equal(read_table(path).X, spectra)


def test_spaces_in_comments_and_cells_do_not_separate(tmp_path):
    frame = make_small_table().assign(site="left wrist", **{"class": ["lying down", "on foot"] * 6})
    path = write_text(
        tmp_path / "t.csv", "# From: a band\n# On: a day\n" + frame.to_csv(index=False)
    )
    assert_reads_as(read_table(path, label="class"), frame)


def test_columns_names_file_without_header_and_is_remembered(tmp_path):
    frame = make_small_table()
    path = write_text(tmp_path / "t.csv", frame.to_csv(index=False, header=False))
    with pytest.raises(InputError, match="Name its 5 columns with --columns"):
        read_table(path, label="class", columns="a,b")
    data = read_table(path, label="class", columns=",".join(frame))
    assert_reads_as(data, frame)
    other_order = save_text(tmp_path / "other.csv", frame.iloc[:, ::-1])
    for file in (path, other_order):
        assert read_rows(file, ["count"], record=data.reading)["count"].tolist() == [
            *frame["count"]
        ]


def test_record_disambiguates_later_file(tmp_path):
    path = write_text(tmp_path / "t.csv", "a;b\n0,5;7\n2,25;none yet\n3;1\n4;9\n")
    record = read_table(path, missing="none yet").reading
    later = read_rows(write_text(path, "a;b\n1,234;none yet\n7;2\n"), ["a", "b"], record=record)
    np.testing.assert_array_equal(later, [[1.234, np.nan], [7, 2]])
    assert read_rows(write_text(path, "a,b\n1.234,5\n"), ["a"], record=record)["a"].item() == 1.234


def test_arff_has_escapes_and_comments(tmp_path):
    text = "@relation r\n@attribute x real\n@attribute k {'it\\'s 5%',b} % two\n@data\n"
    path = write_text(tmp_path / "t.arff", text + "1.5,'it\\'s 5%'\n2,b % it's a note\n0.5,b\n")
    assert read_table(path, label="k").y.tolist() == ["it's 5%", "b", "b"]


def test_no_level_of_parquet_index_is_feature(tmp_path):
    frame = make_small_table()
    frame.set_index(["sample", np.arange(12) * 7 % 5]).rename_axis([None, None]).to_parquet(
        tmp_path / "t.parquet"
    )
    assert_reads_as(read_table(tmp_path / "t.parquet", label="class"), frame)


@pytest.mark.parametrize("offset", [-1, 0])
def test_utf8_character_across_chunk_boundary(tmp_path, offset):
    text = "x,y\n" + "1.5,ok\n2.5,ok\n" * 18_000
    text += " " * (2**18 - len(text) - len("3,d") + offset) + "3,défaut\n" * 9
    assert set(read_table(write_text(tmp_path / "t.csv", text), label="y").y) == {"ok", "défaut"}


def test_signature_lists_options_and_others_are_rejected(tmp_path):
    assert {"paths", "label", "samples", "time_blocks"} <= signature(read_table).parameters.keys()
    with pytest.raises(TypeError, match="'limits'"):
        read_table(tmp_path, limits={"x": (0, 1)})


def test_record_cannot_name_files_to_read(tmp_path):
    path = write_text(tmp_path / "t.csv", "a,b\n1.5,2\n")
    record = {"samples": "absent.csv", "annotations": "absent.txt"}
    assert read_rows(path, ["a"], record=record)["a"].item() == 1.5
    with pytest.raises(InputError, match="reading record is damaged"):
        read_rows(path, ["a"], record={"label": 5})
