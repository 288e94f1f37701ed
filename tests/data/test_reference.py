"""Public files, against the readings that their SOURCES.md lists."""

import numpy as np
import pandas as pd
import pytest
from support import get_shared_path
from tables import read_rows

from sparsedeploy import read_table

MICE = dict.fromkeys(["c-CS-m", "c-SC-m"], 150) | {"t-CS-s": 105}
MICE |= dict.fromkeys(["c-CS-s", "c-SC-s", "t-CS-m", "t-SC-m", "t-SC-s"], 135)
OAKS = {"susceptible": 39, "resistant": 39, "intermediate": 38}
CORAL = dict.fromkeys(["control", "mid way", "cold", "heat"], 5)
GASTRIC = {"GC": 43, "BN": 40, "HE": 40, "QC": 17}
# fmt: off
WILD = [
    ("Data_Cortex_Nuclear.xls", None, "class", 77, MICE, 0.503643884),
    ("GSE19161_series_matrix.txt.gz", None, "event indicator", 658, {"event": 32, "censored": 29},
     10.03559303),
    ("miGCM_expressed.gct", "miGCM_218.mal.slice.cls", None, 187, {"Normal": 32, "Tumor": 43},
     7.56507),
    ("oaks_counts.tsv", "oaks_metadata_shuffled.tsv", "tree", 114, OAKS, 0),
    ("coral_ASVs_counts.tsv", "coral_Metadata.txt", "Heat Stress", 3226, CORAL, 53315),
    ("conn-bench-sonar-mines-rocks.arff", None, "clase", 60, {-1: 111, 1: 97}, -0.39859),
    ("punch.csv flex.csv", None, None, 714, {"punch": 10, "flex": 10}, 0.497),
    ("GastricCancer_NMR.xlsx", None, "Class", 149, GASTRIC, 90.1),
]
# fmt: on


@pytest.mark.parametrize(("files", "sheet", "label", "n_features", "classes", "first"), WILD)
def test_wild_files(files, sheet, label, n_features, classes, first):
    paths = [get_shared_path(f"wild/{name}") for name in files.split()]
    data = read_table(paths, label=label, samples=sheet and get_shared_path(f"wild/{sheet}"))
    assert data.X.shape == (sum(classes.values()), n_features)
    assert (data.y.value_counts().to_dict(), data.X.iloc[0, 0]) == (classes, first)
    names = list(data.X)[::-50]
    rows = pd.DataFrame(read_rows(paths[0], names, record=data.reading).to_numpy(), columns=names)
    pd.testing.assert_frame_equal(rows, data.X[names][: len(rows)])


def test_order_of_sheet_does_not_matter():
    counts = get_shared_path("wild/oaks_counts.tsv")
    ordered, shuffled = (
        read_table(
            counts, label="tree", samples=get_shared_path(f"wild/oaks_metadata{suffix}.tsv")
        ).y
        for suffix in ("", "_shuffled")
    )
    assert ordered.tolist() == shuffled.tolist()


def test_air_quality():
    path = get_shared_path("wild/AirQualityUCI.csv")
    data = read_table(path, missing=-200)
    assert (data.X.shape, data.X.isna().sum().sum()) == ((9357, 13), 16701)
    assert data.X.iloc[0, :2].tolist() == [2.6, 1360]
    data = read_table(path, label="C6H6(GT)", drop="*(GT)", missing=-200)
    assert data.X.shape == (9357 - 366, 8)


@pytest.mark.parametrize(
    ("name", "label", "sheet", "n_features", "n_groups"),
    [
        ("mice_protein.csv", "Genotype", None, 77, 72),
        ("liver_genes.csv.gz", "ALT.IU.L.", "liver_clinic.csv", 3116, 0),
        ("srbct.csv.gz", "target", None, 2308, 0),
        ("prostate.csv.gz", "target", None, 6033, 0),
        ("wisdm.csv.gz", "class", None, 43, 36),
        ("myo_emg.csv.gz", "gesture", None, 32, 18),
        ("corn_m5.csv", "oil", None, 700, 0),
        ("cassava_nir.csv.gz", "pigment", None, 1050, 0),
        ("tone.csv", "tuned", None, 1, 0),
    ],
)
def test_tidy_tables_agree_with_pandas(name, label, sheet, n_features, n_groups):
    path = get_shared_path(f"data/{name}")
    data = read_table(path, label=label, samples=sheet and get_shared_path(f"data/{sheet}"))
    expected = pd.read_csv(path)[list(data.X)].to_numpy(float)
    assert data.X.shape[1] == n_features
    np.testing.assert_allclose(data.X, expected, rtol=1e-15)
    assert (0 if data.groups is None else len(set(data.groups))) == n_groups
