"""A file for each sample, long tables, a recording in each line, and instrument formats."""

import numpy as np
import pandas as pd
import pytest
from tables import read_rows, write_text

from sparsedeploy import InputError, read_table

VALUES = np.random.default_rng(0).integers(1000, 9000, (8, 12)) / 10_000
AXIS = 900 + 10 * np.arange(12)
GENES = [f"GENE{index}" for index in range(12)]
SAMPLES, CLASSES = [f"P{index:02}" for index in range(8)], ["a"] * 4 + ["b"] * 4


def format_rows(*columns, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in zip(*columns, strict=True))


def format_jcamp(values):
    lines = [f"{AXIS[i]} " + " ".join(f"{v * 1e4:.0f}" for v in values[i : i + 6]) for i in (0, 6)]
    header = "##TITLE=x\n##YFACTOR=0.0001\n##FIRSTX=900\n##LASTX=1010\n##NPOINTS=12\n"
    return header + "##XYDATA=(X++(Y..Y)) $$ comment\n" + "\n".join(lines) + "\n##END=\n"


SAMPLE_FILES = {
    "spectrum.csv": lambda v: "Wavelength (nm),A\n" + format_rows(AXIS / 1, v),
    "exponent.csv": lambda v: "cm-1,%T\n" + format_rows([f"{x:.3E}" for x in AXIS], v),
    "headerless.txt": lambda v: format_rows(AXIS, v, separator="\t"),
    "scanner.csv": lambda v: (
        "Method:,Column,\nCoefficients:,-3.1,0.05,1e-4\nGain:,32,\n"
        "Wavelength (nm),Reference,Absorbance (AU)\n" + format_rows(AXIS, 1 / v, v)
    ),
    "preamble.txt": lambda v: (
        "Date: Mon Mar 04\nSpectrometer: USB2\n>>>>>Begin Spectral Data<<<<<\n"
        + format_rows(AXIS, v, separator="\t")
        + ">>>>>End Spectral Data<<<<<\n"
    ),
    "spectrum.jdx": format_jcamp,
    "quant.sf": lambda v: (
        "Name,Length,EffectiveLength,TPM,NumReads\n" + format_rows(GENES, AXIS, AXIS, v, 9 * v)
    ),
    "abundance.tsv": lambda v: (
        "target_id,length,eff_length,est_counts,tpm\n" + format_rows(GENES, AXIS, AXIS, 9 * v, v)
    ),
    "lane.RCC": lambda v: (
        "<Header>\nFileVersion,1.7\n</Header>\n<Code_Summary>\nCodeClass,Name,Accession,Count\n"
        "Positive,POS_A(128),C1,8954\n"
        + format_rows(["Endogenous"] * 12, GENES, ["NM_1"] * 12, v)
        + "</Code_Summary>\n"
    ),
}


@pytest.fixture
def sheet(tmp_path):
    return write_text(
        tmp_path / "sheet.csv", "sample,y\n" + format_rows(SAMPLES[::-1], CLASSES[::-1])
    )


def write_sample_files(directory, name, format_file):
    paths = [directory / "runs" / sample / name for sample in SAMPLES]
    for path, values in zip(paths, VALUES, strict=True):
        path.parent.mkdir(parents=True)
        write_text(path, format_file(values))
    return paths


def test_auxiliary_files_beside_sample_files_are_skipped(tmp_path, sheet):
    for path in write_sample_files(tmp_path, "quant.sf", SAMPLE_FILES["quant.sf"]):
        write_text(path.with_name("quant.log"), "[info] done\n")
    np.testing.assert_array_equal(read_table(tmp_path / "runs", samples=sheet, label="y").X, VALUES)


def test_first_gene_of_headerless_file_is_not_header(tmp_path, sheet):
    genes = ["A1BG", *GENES[1:]]
    write_sample_files(tmp_path, "counts.txt", lambda values: format_rows(genes, values))
    assert list(read_table(tmp_path / "runs", samples=sheet, label="y").X) == genes


@pytest.mark.parametrize("name", SAMPLE_FILES)
def test_file_for_each_sample_becomes_row(tmp_path, sheet, name):
    paths = write_sample_files(tmp_path, name, SAMPLE_FILES[name])
    data = read_table(tmp_path / "runs", samples=sheet, label="y")
    np.testing.assert_array_equal(data.X, VALUES)
    assert data.y.tolist() == CLASSES
    names = GENES[1::-1] if "GENE0" in data.X else ["910.00", "900"]
    assert read_rows(paths[3], names, record=data.reading).to_numpy().tolist() == [
        [*VALUES[3, 1::-1]]
    ]


def test_several_value_columns_need_option(tmp_path):
    write_sample_files(tmp_path, "s.csv", lambda v: "nm,dark,lit\n" + format_rows(AXIS, -v, v))
    with pytest.raises(InputError, match="'dark', 'lit' with --values"):
        read_table(tmp_path / "runs", from_path="{run}/*")
    np.testing.assert_array_equal(read_table(tmp_path, from_path="{run}/*", values="lit").X, VALUES)


def test_spectra_on_different_axes_are_rejected(tmp_path, sheet):
    paths = write_sample_files(tmp_path, "s.csv", SAMPLE_FILES["spectrum.csv"])
    write_text(paths[5], "Wavelength (nm),A\n" + format_rows(AXIS + 3, VALUES[5]))
    with pytest.raises(InputError, match="has no column '903'"):
        read_table(paths, samples=sheet, label="y")


def test_compressed_jcamp_is_rejected_by_name(tmp_path):
    text = "##TITLE=x\n##NPOINTS=3\n##XYDATA=(X++(Y..Y))\n900A12J3k\n##END=\n"
    with pytest.raises(InputError, match=r"JCAMP-DX file with compressed data.*CSV"):
        read_table(write_text(tmp_path / "s.jdx", text))


@pytest.mark.parametrize("has_sheet", [False, True])
def test_long_table_is_pivoted_and_replicates_are_averaged(tmp_path, sheet, has_sheet):
    cycles = 20 + 10 * VALUES
    rows = [
        [SAMPLES[row], GENES[column], CLASSES[row], cycles[row, column] + offset]
        for row, column in np.ndindex(8, 12)
        for offset in (-0.25, 0.25)
    ]
    rows[0][3] = rows[1][3] = rows[2][3] = "Undetermined"
    cycles[0, :2] = 40, cycles[0, 1] + 0.25
    frame = pd.DataFrame([*rows, ["", GENES[0], "", 38]], columns=["Sample", "Target", "y", "Cq"])
    frame.drop(columns=["y"] * has_sheet).rename_axis("Well").to_csv(path := tmp_path / "long.csv")
    data = read_table(path, label="y", samples=sheet if has_sheet else None)
    np.testing.assert_allclose(data.X, cycles)
    assert (list(data.X), data.y.tolist(), data.ids.tolist()) == (GENES, CLASSES, SAMPLES)
    np.testing.assert_allclose(read_rows(path, GENES, record=data.reading), cycles)


def test_adat_excludes_control_wells(tmp_path):
    header = "^HEADER\n^TABLE_BEGIN\n\t\t\tSeqId\t10-1\t11-2\nSampleId\tSampleType\tGroup\n"
    kinds = ["Sample"] * 6 + ["Buffer", "Calibrator"]
    rows = format_rows(SAMPLES, kinds, CLASSES, [""] * 8, *VALUES.T[:2], separator="\t")
    data = read_table(write_text(tmp_path / "p.adat", header + rows), label="Group")
    assert data.X.to_dict("list") == {"10-1": [*VALUES[:6, 0]], "11-2": [*VALUES[:6, 1]]}


WINDOWS = np.random.default_rng(0).integers(-500, 500, (12, 32, 3))


def test_recording_in_each_line(tmp_path):
    for name, windows in ("run", WINDOWS[:6]), ("walk", WINDOWS[6:]):
        np.savetxt(tmp_path / f"{name}.csv", windows.reshape(6, -1), "%d", newline=" \n")
    with pytest.raises(InputError, match=r"96 values in each line.*--columns"):
        read_table(tmp_path, raw=True)
    data = read_table(tmp_path, raw=True, columns="ax,ay,az")
    np.testing.assert_array_equal(data.X, WINDOWS.reshape(-1, 3))
    assert data.recordings.tolist() == np.repeat(range(12), 32).tolist()
    assert data.y[::32].tolist() == ["run"] * 6 + ["walk"] * 6


def test_file_for_each_axis(tmp_path):
    for index, axis in enumerate("xyz"):
        np.savetxt(tmp_path / f"body_acc_{axis}_train.txt", WINDOWS[..., index], "%12.4e")
    labels = write_text(tmp_path / "y_train.txt", "1\n2\n2\n" * 4)
    data = read_table(tmp_path, raw=True, samples=labels)
    assert list(data.X) == ["body_acc_x", "body_acc_y", "body_acc_z"]
    np.testing.assert_array_equal(data.X, WINDOWS.reshape(-1, 3))
    assert data.y[::32].tolist() == [1, 2, 2] * 4
    with pytest.raises(InputError, match="sensors or axes"):
        read_table(sorted(tmp_path.glob("body*")), columns=[f"c{index}" for index in range(32)])
