"""Sample sheets, genes in rows, GEO, GCT and captures."""

import re

import numpy as np
import pandas as pd
import pytest
from tables import (
    CLS,
    FEATURES,
    GCT,
    GEO,
    assert_reads_as,
    format_capture,
    make_small_table,
    read_rows,
    write_text,
)

from sparsedeploy import InputError, read_table
from sparsedeploy.data.formats import delimited
from sparsedeploy.data.record import ReaderState
from sparsedeploy.data.samples import read_samples


@pytest.fixture
def frame():
    return make_small_table()


def save_csv(frame, path, **options):
    frame.to_csv(path, **{"index": False, **options})
    return path


def transpose_genes(frame, names=FEATURES):
    return frame.set_index("sample")[names].T.rename_axis("gene").reset_index()


@pytest.mark.parametrize("layout", ["rows", "columns", "columns, names last", "columns, numbered"])
def test_sheet_is_joined_by_name(tmp_path, frame, layout):
    table = frame.drop(columns="class") if layout == "rows" else transpose_genes(frame)
    table = table.iloc[:, [*range(1, 13), 0]] if "last" in layout else table
    path = save_csv(table, tmp_path / "data.csv", index="numbered" in layout)
    # Its row numbers match the data's too, and its other columns are no features.
    shuffled = frame[["class", "sample"]].assign(age=3.5).sample(frac=1, random_state=0)
    sheet = save_csv(shuffled.reset_index(drop=True), tmp_path / "sheet.csv", index=True)

    data = read_table(path, label="class", samples=sheet)
    assert_reads_as(data, frame)
    rows = read_rows(path, ["count", "temp °C"], samples=sheet)
    np.testing.assert_array_equal(rows, frame[["count", "temp °C"]])
    assert rows.index.tolist() == data.ids.tolist() == frame["sample"].tolist()


def test_samples_that_sheet_lacks_are_counted(tmp_path, frame):
    path = save_csv(transpose_genes(frame), tmp_path / "data.csv")
    sheet = save_csv(frame[["sample", "class"]][2:], tmp_path / "sheet.csv")
    data = read_table(path, label="class", samples=sheet)
    assert_reads_as(data, frame[2:])
    assert "(in columns)" in data.summary and "2 samples without a label" in data.summary


@pytest.mark.parametrize("header", ["Sheet\nsample,class", "Sheet\n\nsample,class", "class"])
def test_sheet_of_words_only_finds_its_header(tmp_path, frame, header):
    path = save_csv(frame.drop(columns="class"), tmp_path / "data.csv")
    rows = frame[["sample", "class"]].to_csv(index=False, header=False)
    sheet = write_text(tmp_path / "sheet.csv", f"{header}\n{rows}")
    assert_reads_as(read_table(path, label="class", samples=sheet), frame)


def test_numbers_can_be_samples_names(tmp_path, frame):
    frame = frame.assign(sample=np.arange(12) * 37 % 101).rename(columns={"sample": "tube"})
    path = save_csv(frame[[*FEATURES, "tube"]], tmp_path / "data.csv")
    sheet = save_csv(frame[["tube", "class"]][::-1], tmp_path / "sheet.csv")
    assert_reads_as(read_table(path, label="class", samples=sheet), frame)


def test_names_that_r_respelled_still_match(tmp_path, frame):
    respelled = frame.assign(sample=[f"X{i}.A" for i in range(12)])
    path = save_csv(transpose_genes(respelled), tmp_path / "data.csv")
    named = frame[["sample", "class"]].assign(sample=[f"{i}-a" for i in range(12)])
    sheet = save_csv(named[::-1], tmp_path / "sheet.csv")
    assert_reads_as(read_table(path, label="class", samples=sheet), frame)


def test_sheet_is_never_joined_by_position(tmp_path, frame):
    path = save_csv(frame.drop(columns="class"), tmp_path / "data.csv", index=True)
    renamed = frame[["sample", "class"]].assign(sample=frame["sample"] + "x")
    with pytest.raises(InputError, match=r"s10x, s11x.*s10, s11.*never by position"):
        read_table(path, label="class", samples=save_csv(renamed, tmp_path / "s.csv", index=True))
    twice = frame[["sample", "class"]].iloc[[*range(12), 3]]
    with pytest.raises(
        InputError, match="row 14, column 'sample' holds 's3', a sample listed twice"
    ):
        read_table(path, label="class", samples=save_csv(twice, tmp_path / "s.csv"))


@pytest.mark.parametrize("names", [["class", *FEATURES], [*FEATURES, "class"]])
def test_label_may_be_row(tmp_path, frame, names):
    path = save_csv(transpose_genes(frame, names), tmp_path / "data.csv")
    assert_reads_as(read_table(path, label="class"), frame)
    np.testing.assert_array_equal(read_rows(path, FEATURES).to_numpy(), frame[FEATURES])


def test_duplicate_genes_are_order_independent(tmp_path):
    rows = ["TP53,p1,1,2,3", "MYC,p2,4,5,7", "TP53,p3,7,8,9"]
    sheet = write_text(tmp_path / "sheet.csv", "sample,y\na,1.5\nb,0.5\nc,2.5\n")
    for drop, name, values in [("^$", "p3", [7, 8, 9]), (r",p\w+", "TP53", [4, 5, 6])]:
        lines = [re.sub(drop, "", line) for line in ["gene,probe,a,b,c", *rows]]
        data = read_table(
            write_text(tmp_path / "a.csv", "\n".join(lines)), label="y", samples=sheet
        )
        other = write_text(tmp_path / "b.csv", "\n".join([lines[0], *lines[:0:-1]]))
        assert data.X[name].tolist() == values
        assert read_rows(other, [name], record=data.reading)[name].tolist() == values
    with pytest.raises(InputError, match="1 row 'TP53', but training had 2"):
        read_rows(write_text(other, "\n".join(lines[:3])), ["TP53"], record=data.reading)


def test_invalid_cell_in_transposed_table_is_located(tmp_path):
    path = write_text(tmp_path / "data.csv", "gene,a,b,c\nTP53,1,2,3\nMYC,4,oops,6\nKRAS,7,8,9\n")
    with pytest.raises(InputError, match="row 3, column 'b' holds 'oops'"):
        read_rows(path, ["MYC"])
    with pytest.raises(InputError, match="no column 'MYCN'; did you mean 'MYC'"):
        read_rows(path, ["TP53", "MYCN"])


def test_genes_without_names_are_not_features(tmp_path, frame):
    path = save_csv(transpose_genes(frame).assign(gene=""), tmp_path / "data.csv")
    sheet = save_csv(frame[["sample", "class"]], tmp_path / "sheet.csv")
    with pytest.raises(InputError, match="no column of measurements"):
        read_table(path, label="class", samples=sheet)


def test_geo_characteristics_are_matched_by_key(tmp_path):
    path = write_text(tmp_path / "series_matrix.txt", GEO)
    data = read_table(path, label="state")
    assert data.y.tolist() == ["ill", "ill", "well", "well"]
    np.testing.assert_array_equal(data.X[["121_at", "7"]].T, [[1.5, 2, np.nan, 4], [5, 6.25, 7, 8]])
    assert read_table(path, label="age").y.tolist() == [60.5, 31, 44]
    assert read_rows(path, ["7"]).index.tolist() == ["GSM1", "GSM2", "GSM3", "GSM4"]


def test_gct_with_cls(tmp_path):
    path, classes = write_text(tmp_path / "t.gct", GCT), write_text(tmp_path / "t.cls", CLS)
    data = read_table(path, samples=classes)
    np.testing.assert_array_equal(data.X[["g1", "g2"]].T, [[1, 2, 3, 4.5], [5, np.nan, 7, 8]])
    assert data.y.tolist() == ["Normal", "Normal", "Tumor", "Tumor"]
    with pytest.raises(InputError, match="GSEA and GenePattern disagree"):
        read_table(path, samples=write_text(tmp_path / "t.cls", CLS.replace("0 0 1 1", "1 1 0 0")))
    with pytest.raises(InputError, match="lists 3 samples"):
        read_table(path, samples=write_text(tmp_path / "t.cls", "3 2 1\n# a b\na b a\n"))
    with pytest.raises(InputError, match="does not hold the 9 rows"):
        read_table(write_text(tmp_path / "t.gct", GCT.replace("2\t4", "9\t4")))


def test_each_gesture_is_sample(tmp_path, monkeypatch):
    punches, flexes = np.random.default_rng(0).normal(size=(2, 4, 5, 2)).round(2)
    punch = write_text(tmp_path / "punch.csv", format_capture(punches))
    flex = write_text(tmp_path / "flex.csv", format_capture([*flexes, flexes[0, :3]]))
    data = read_table([punch, flex])
    assert data.y.tolist() == ["punch"] * 4 + ["flex"] * 4
    np.testing.assert_array_equal(data.X, np.vstack([punches, flexes]).reshape(8, 10))
    assert "(3 readings, not 5)" in data.summary

    for size in (20, 45, 10**6):
        monkeypatch.setattr(delimited, "CHUNK_CHARACTERS", size)
        rows = read_rows(punch, ["gX_3", "aX_0"], record=data.reading)
        np.testing.assert_array_equal(rows, punches[:, [3, 0], [1, 0]])
        rows = read_rows(flex, ["aX_0"], record=data.reading)
        np.testing.assert_array_equal(rows, flexes[:, :1, 0])

    write_text(punch, format_capture([punches[0, :2], punches[0, 2:], *punches[1:]]))
    assert read_table([punch, flex]).X.equals(data.X)


def test_gestures_of_all_lengths_are_refused(tmp_path):
    text = format_capture([np.ones((length, 2)) for length in (3, 4, 5, 6)])
    with pytest.raises(InputError, match="from 3 to 6 readings"):
        read_table([write_text(tmp_path / name, text) for name in ("a.csv", "b.csv")])


def test_files_without_blank_lines_are_class_each(tmp_path, frame):
    frame = frame.sort_values("class")
    (first, first_class), (second, other) = frame.groupby("class")
    paths = [
        save_csv(first_class[FEATURES].assign(remark="fine"), tmp_path / f"{first}.csv"),
        save_csv(other[FEATURES[::-1]], tmp_path / f"{second}.csv.gz"),
    ]
    assert_reads_as(read_table(paths), frame)
    save_csv(other[FEATURES[1:]], paths[1])
    with pytest.raises(InputError, match="has no column 'temp °C'"):
        read_table(paths)


def save_genes(path, header, extra_rows=(), n_samples=8):
    """Five genes. `header` has {} where the samples' columns go, as a pattern for each family."""
    before, *families, after = header
    names = [family.format(f"s{i}x") for family in families for i in range(n_samples)]
    rng = np.random.default_rng(0)
    rows = [
        [gene, *rng.integers(1, 999, len(before) + len(names)), *[flag] * len(after)]
        for gene, flag in [*((f"G{i}", "") for i in range(5)), *extra_rows]
    ]
    pd.DataFrame(rows, columns=["Gen", *before, *names, *after]).to_csv(path, sep="\t", index=False)
    return path


@pytest.mark.parametrize(
    ("header", "extra_rows", "sample"),
    [
        ([["Länge", "Güte"], "run/{}.sorted.bam", []], [("__ambiguous", "")], "run/{}.sorted.bam"),
        (
            [["Score"], "Intensity {}", "LFQ intensity {}", "Spektren {}", ["Reverse"]],
            [("Q1", "+"), ("CON__P1", "")],
            "LFQ intensity {}",
        ),
        ([["Mittel"], "{}", "{} SD", []], [("N_unmapped", "")], "{}"),
    ],
)
def test_only_samples_and_genes_are_taken_from_tools_table(tmp_path, header, extra_rows, sample):
    path = save_genes(tmp_path / "genes.txt", header, extra_rows)
    sheet = "name,class\n" + "".join(f"s{i}x,{'uv'[i % 2]}\n" for i in reversed(range(8)))
    data = read_table(path, label="class", samples=write_text(tmp_path / "sheet.csv", sheet))
    expected = pd.read_csv(path, sep="\t", index_col=0)[[sample.format(f"s{i}x") for i in range(8)]]
    assert (list(data.X), data.y.tolist()) == ([f"G{i}" for i in range(5)], list("uv" * 4))
    np.testing.assert_array_equal(data.X, expected[:5].T)
    assert all(name in data.summary for name in [*header[0], *dict(extra_rows)])
    more = read_rows(save_genes(path, header, n_samples=11), ["G3"], record=data.reading)
    assert more.index.tolist() == [sample.format(f"s{i}x") for i in range(11)]


def test_ambiguous_column_pattern_is_rejected(tmp_path):
    path = save_genes(tmp_path / "genes.txt", [[], "{}_count", "{}_fpkm", []])
    sheet = "name,class\n" + "".join(f"s{i}x,{'uv'[i % 2]}\n" for i in range(8))
    with pytest.raises(InputError, match="several forms"):
        read_table(path, label="class", samples=write_text(tmp_path / "sheet.csv", sheet))


def test_tables_are_joined_by_name_into_blocks(tmp_path, frame):
    genes = save_csv(transpose_genes(frame[::-1], FEATURES[1:]), tmp_path / "genes.csv")
    clinic = save_csv(frame[["sample", FEATURES[0], "class"]][:-1], tmp_path / "clinic.csv")
    data = read_table([clinic, genes], label="class", blocks=["rna=genes.csv", "lab=temp*"])
    assert_reads_as(data, frame[:-1])
    assert data.blocks == {"rna": ("weight", "count"), "lab": ("temp °C",)}
    assert "1 sample not in every table" in data.summary
    rows = read_rows([genes, clinic], FEATURES, record=data.reading)
    np.testing.assert_array_equal(rows.loc[frame["sample"][:-1]], frame[FEATURES][:-1])
    assert read_table(clinic, label="class", blocks=["a=temp*", "a=temp °C"]).blocks == {
        "a": ("temp °C",)
    }
    for blocks, message in [(["a=nm*"], "no column 'nm"), (["a=t*", "b=*C"], "in two blocks")]:
        with pytest.raises(InputError, match=message):
            read_table(clinic, label="class", blocks=blocks)


def test_geo_channels_get_distinct_names(tmp_path):
    second = (
        '!Sample_characteristics_ch2\t"state: x"\t"state: x"\t"state: x"\t"state: {}"\n!series_m'
    )
    path = write_text(tmp_path / "geo.txt", GEO.replace("!series_m", second.format("x"), 1))
    assert read_table(path, label="state").y.tolist() == ["ill", "ill", "well", "well"]
    write_text(path, GEO.replace("!series_m", second.format("y"), 1))
    with pytest.raises(InputError, match="'state ch1', 'state ch2'"):
        read_table(path, label="state")


def test_unpaired_quotes_do_not_merge_rows(tmp_path):
    text = GCT.replace("2\t4", "3\t4").replace("17", '"5 end') + 'g3\t3" end\t1\t1\t2\t3\n'
    data = read_table(write_text(tmp_path / "t.gct", text))
    assert (list(data.X), data.X["g3"].tolist()) == (["g1", "g2", "g3"], [1, 1, 2, 3])


@pytest.mark.parametrize("stamp", ["12:00:01.250 -> ", "[2024-05-01 12:00:01.250] "])
def test_serial_monitors_time_stamps_are_not_part_of_capture(tmp_path, stamp):
    gestures = np.random.default_rng(0).normal(size=(2, 4, 5, 2)).round(2)
    paths = [tmp_path / "punch.csv", tmp_path / "flex.csv"]
    for path, class_gestures in zip(paths, gestures, strict=True):
        write_text(
            path,
            "".join(
                stamp + line for line in format_capture(class_gestures).splitlines(keepends=True)
            ),
        )
    np.testing.assert_array_equal(read_table(paths).X, gestures.reshape(8, 10))
    raw = read_table(paths, raw=True)
    np.testing.assert_array_equal(raw.X, gestures.reshape(40, 2))
    assert raw.recordings.tolist() == np.repeat(range(8), 5).tolist()


def test_prediction_loads_only_input_rows(tmp_path, monkeypatch):
    rows = "".join(f"g{gene},{gene},1,{gene % 7}\n" for gene in range(3000))
    path = write_text(tmp_path / "genes.csv", f"gene,a,b,c\ny,1.5,2,4\n{rows}")
    reading = ReaderState.from_record(read_table(path, label="y").reading, inputs=["g2999"])
    monkeypatch.setattr(delimited, "CHUNK_CHARACTERS", 500)
    table = read_samples([path], reading)
    assert table.numbers[:, table.require_column("g2999")].tolist() == [2999, 1, 3]
    assert len(table.names) < 100
