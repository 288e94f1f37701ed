"""Rows that depend on each other stay together in folds, and independent rows do not."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import roc_auc_score

from sparsedeploy import InputError, read_table
from sparsedeploy.estimators.folds import assign_time_blocks

N_HERDS, SIZE = 24, 10
N = N_HERDS * SIZE
HERD = np.repeat(np.arange(N_HERDS), SIZE)


@pytest.fixture
def read(tmp_path):
    def read(frame, **options):
        frame.to_csv(tmp_path / "t.csv", index=False)
        return read_table(tmp_path / "t.csv", label="y", **options)

    return read


def make_herd_table(seed, variance_fraction=0.5, n_features=12):
    """Each herd has a class, and `variance_fraction` of the features' variance."""
    rng = np.random.default_rng(seed)
    herds, noise = rng.normal(size=(N_HERDS, n_features))[HERD], rng.normal(size=(N, n_features))
    frame = (
        pd.DataFrame(variance_fraction**0.5 * herds + (1 - variance_fraction) ** 0.5 * noise)
        .add_prefix("f")
        .round(3)
    )
    return frame.assign(y=rng.permutation(np.resize(["a", "b"], N_HERDS))[HERD])


def make_random_walk(seed):
    rng = np.random.default_rng(seed)
    walk = pd.DataFrame(rng.normal(size=(N, 5)).cumsum(axis=0)).add_prefix("f").round(2)
    return walk.assign(y=np.resize(np.repeat(["a", "b"], 20), N))


def is_same_partition(groups, expected):
    return len(set(zip(groups, expected, strict=True))) == len(set(groups)) == len(set(expected))


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(
    "ids",
    [
        HERD + 1,
        [f"Kuh {herd}" for herd in HERD],
        [f"K{herd}-{row}" for row, herd in enumerate(HERD)],
    ],
    ids=["numbered", "named", "stems"],
)
def test_correlated_rows_are_grouped_regardless_of_column_name(read, ids, shuffled):
    frame = make_herd_table(0).assign(
        Tier=ids, age=np.random.default_rng(1).integers(2, 14, N_HERDS)[HERD]
    )
    rows = np.random.default_rng(0).permutation(N) if shuffled else np.arange(N)
    data = read(frame.iloc[rows])
    assert is_same_partition(data.groups, HERD[rows])
    assert ("Tier" in data.X, "age" in data.X, "Tier" in data.notes[0]) == (False, True, True)


def test_subjects_take_precedence_over_nested_recordings(read):
    frame = make_herd_table(0).assign(Tier=[f"K{herd}" for herd in HERD], Lauf=np.arange(N) // 5)
    frame.iloc[:, :12] += np.random.default_rng(1).normal(0, 0.5, (N // 5, 12)).repeat(5, axis=0)
    data = read(frame)
    assert is_same_partition(data.groups, HERD) and "Lauf" not in data.X


@pytest.mark.parametrize("seed", range(6))
def test_independent_rows_keep_random_folds(read, seed):
    frame = make_herd_table(seed, variance_fraction=0).assign(
        cage=[f"c{row % 30}" for row in range(N)]
    )
    frame["when"] = pd.date_range("2024-01-01", periods=N)
    frame["f0"] += 3 * (frame["y"] == "a")
    data = read(frame.sort_values("y", kind="stable") if seed % 2 else frame)
    assert (data.groups, data.order, data.reading["folds"]) == (None, None, "random")


def test_table_sorted_by_its_response_keeps_random_folds(read):
    x = np.linspace(0, 3, N) ** 2
    frame = pd.DataFrame({"a": np.sin(x), "b": np.cos(x), "y": x + 0.5})
    assert read(frame).order is None


def test_correlated_counts_are_features(read):
    rng = np.random.default_rng(0)
    counts = rng.poisson(8 * np.exp(rng.normal(0, 0.6, (N, 1))), (N, 10))
    data = read(pd.DataFrame(counts).add_prefix("g").assign(y=rng.choice(["a", "b"], N)))
    assert (data.X.shape[1], data.groups) == (10, None)


@pytest.mark.parametrize("order", ["oldest first", "newest first", "shuffled"])
@pytest.mark.parametrize("clock", ["dates", "seconds"])
def test_neighbours_in_time_are_found_in_any_order(read, order, clock):
    dates = pd.date_range("2024-01-20", periods=N).strftime("%d/%m/%Y")
    frame = make_random_walk(0).assign(
        stamp=dates if clock == "dates" else 1.7e9 + 60 * np.arange(N)
    )
    rows = {"oldest first": np.arange(N), "newest first": np.arange(N)[::-1]}
    rows = rows.get(order, np.random.default_rng(0).permutation(N))
    data = read(frame.iloc[rows])
    assert (rows[data.order].tolist(), "stamp" in data.X) == (list(range(N)), False)


def test_neighbours_in_file_need_no_clock_and_options_override(read):
    assert (
        read(make_random_walk(0)).order.tolist()
        == read(make_herd_table(0)).order.tolist()
        == list(range(N))
    )
    assert read(make_random_walk(0), time_blocks=False).order is None
    assert read(make_random_walk(0), group="none").order is None
    assert read(make_herd_table(0, variance_fraction=0), time_blocks=True).order.tolist() == list(
        range(N)
    )


def test_mixed_id_formats_have_separate_stems(read):
    ids = [f"AB_{i}" for i in range(120)] + [f"CD_{i // 2}_V{i % 2}" for i in range(120)]
    assert (
        len(set(read(make_herd_table(0, variance_fraction=0).assign(patient=ids)).groups))
        == 120 + 60
    )


def test_arbitrary_numeric_id_stops_until_option_names_it(read):
    frame = make_herd_table(0).assign(
        Tier=np.random.default_rng(0).choice(9000, N_HERDS, False)[HERD]
    )
    with pytest.raises(InputError, match="--group 'Tier'"):
        read(frame)
    assert is_same_partition(read(frame, group="Tier").groups, HERD)


def test_subjects_stay_apart_or_score_is_within_subjects(read):
    frame = make_herd_table(0).assign(sample=[f"s{herd}" for herd in HERD])
    is_case = frame["y"] == "a"
    for subjects in (HERD % 2, HERD % 2 + 2 * is_case):
        data = read(frame.assign(patient=subjects))
        assert is_same_partition(data.groups, subjects) and not data.within_subjects
    assert read(frame.assign(patient=HERD % 2), group="sample").within_subjects
    data = read(frame.assign(patient=1 * is_case))
    assert data.within_subjects and "within subjects" in " ".join(data.reading["assumptions"])


@pytest.mark.parametrize(("run_count", "expected"), [(2, True), (8, False)])
def test_one_run_of_each_class_is_scored_within_subjects(read, run_count, expected):
    drift = np.random.default_rng(0).normal(size=(240, 4)).cumsum(axis=0)
    labels = np.array(["a", "b"])[np.arange(240) * run_count // 240 % 2]
    data = read(pd.DataFrame(drift, columns=list("pqrs")).assign(y=labels))
    assert data.order is not None and data.within_subjects is expected


@pytest.mark.parametrize(("name", "levels"), [("study", [3, 5, 6, 9]), ("origin", list("wxyz"))])
def test_few_confounded_batches_are_groups(read, name, levels):
    rng, batches = np.random.default_rng(0), np.arange(N) % 4
    frame = make_herd_table(0, variance_fraction=0).assign(**{name: np.array(levels)[batches]})
    frame.iloc[:, :12] += rng.normal(size=(4, 12))[batches]
    frame["y"] = np.where(rng.random(N) < 0.2 + 0.6 * (batches % 2), "a", "b")
    data = read(frame)
    assert is_same_partition(data.groups, batches) and name not in data.X


@pytest.mark.parametrize(("patient_count", "is_too_few"), [(4, True), (6, False)])
def test_two_patients_in_each_class_are_too_few(tmp_path, patient_count, is_too_few):
    patients = np.arange(60) % patient_count
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 2)), columns=["a", "b"])
    frame.assign(patient=patients, y=patients % 2).to_csv(tmp_path / "t.csv", index=False)
    assert read_table(tmp_path / "t.csv", label="y").has_few_groups is is_too_few


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        ("aaaaaabbbbbb", "001122001122"),
        ("aabbaabbaabb", "000011112222"),
        ("aaabbbaaabbb", "000000222222"),
        ("aaaaabbbabbb", "000110001111"),
    ],
)
def test_time_blocks_cut_run_only_if_it_holds_most_of_its_class(classes, expected):
    blocks = assign_time_blocks(len(classes), 3, np.array(list(classes)))
    assert is_same_partition(blocks, expected)


def test_drift_does_not_leak_labels_of_long_runs():
    """The labels are independent of the features. Blocks that cut the runs give an AUC over 0.8."""
    scores = []
    for rng in map(np.random.default_rng, range(30)):
        X, y = rng.normal(size=(400, 30)).cumsum(axis=0), rng.permutation(8).repeat(50) % 2
        blocks = assign_time_blocks(len(y), 5, y)
        for is_test in blocks == np.unique(blocks)[:, None]:
            model = RidgeClassifier().fit(X[~is_test], y[~is_test])
            scores.append(roc_auc_score(y[is_test], model.decision_function(X[is_test])))
    assert np.mean(scores) < 0.6
