"""What becomes a feature, a label or a group, and what stops the reading."""

import numpy as np
import pandas as pd
import pytest
from tables import FEATURES, assert_reads_as, make_small_table, read_rows, write_text

from sparsedeploy import InputError, read_table

N = 48


@pytest.fixture
def read(tmp_path):
    def read(frame, label="class", **options):
        frame.to_csv(tmp_path / "t.csv", index=False)
        return read_table(tmp_path / "t.csv", label=label, **options)

    return read


@pytest.fixture
def frame():
    return make_small_table(N)


def draw_distinct_integers(seed=1):
    return np.random.default_rng(seed).choice(10_000, N, replace=False)


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("k", np.arange(N) + 1, "row counter"),
        ("frame", np.arange(N) + 17, "row counter"),
        ("k", np.arange(N) % 24, "row counter"),
        ("PatientID", draw_distinct_integers(), "id"),
        ("record_no", draw_distinct_integers(), "id"),
        ("tube id", [f"A{i / 100:.2f}" for i in draw_distinct_integers()], "id"),
        ("Unnamed: 0", draw_distinct_integers(), "id"),
        ("year", 2000 + np.arange(N) // 12, "date or time"),
        ("Zeit (s)", np.sort(draw_distinct_integers()) / 7, "date or time"),
        ("Laufzeit", np.arange(N) % 24 * 0.02 + 3, "date or time"),
        ("uptime", 40 * np.arange(N) + draw_distinct_integers() % 7, "date or time"),
        ("k", 1_700_000_000_000 + 1000 * np.sort(draw_distinct_integers()), "date or time"),
        ("k", pd.date_range("2024-01-01", periods=N).strftime("%d %b %Y"), "date or time"),
        ("k", [f"plate{i % 4}" for i in range(N)], "text"),
        ("t", np.arange(N) / 50, "date or time"),
        ("taken time", 1_700_000_000 + draw_distinct_integers(), "date or time"),
        ("k", pd.date_range("2024-01-01", periods=N).strftime("%d.%m.%Y"), "date or time"),
        ("k", np.resize(["left", "right", "both"], N), "text"),
        ("k", np.nan, "empty"),
    ],
)
def test_non_measurement_is_excluded_with_reason(read, frame, name, values, reason):
    frame.insert(2, name, values)
    data = read(frame)
    assert_reads_as(data, frame)
    assert f"{name} ({reason})" in data.summary


@pytest.mark.parametrize(
    "name",
    [
        "ID1",
        "lipid",
        "NO",
        "T",
        "UV index",
        "reaction time",
        "%",
        "day",
        "x_idx",
        "date_diff",
    ],
)
def test_names_that_only_resemble_id_are_features(read, frame, name):
    assert name in read(frame.assign(**{name: draw_distinct_integers()})).X


def test_features_and_drop_patterns_override_inference(read, frame):
    frame = frame.assign(
        **{"year": 2000 + np.arange(N) // 12, "dose [mg]": draw_distinct_integers() / 7}
    )
    assert list(read(frame, features=["*t", "year"]).X) == ["weight", "count", "year"]
    assert list(read(frame, drop=["TEMP*", "dose [*]"]).X) == ["weight", "count"]
    with pytest.raises(InputError, match="no column 'wieght'; did you mean 'weight'"):
        read(frame, drop="wieght")


def test_summary_is_one_line(read, frame):
    frame.loc[[1, 2], "class"] = ["", "NA"]
    assert read(frame, drop="count").summary == (
        "Read 46 samples (in rows), 2 features and 1 missing value. "
        "Left out: sample (id); count (--drop); 2 samples without a label."
    )


@pytest.mark.parametrize("rows", [[0], [30], range(3, 40)])
def test_non_numeric_cell_error_has_location(read, frame, rows):
    frame["weight"] = frame["weight"].astype(object)
    frame.loc[rows, "weight"] = "lost"
    with pytest.raises(InputError, match=f"row {rows[0] + 2}, column 'weight' holds 'lost'"):
        read(frame)
    assert read(frame, missing="lost").X["weight"].isna().sum() == len(rows)


def test_sentinel_is_missing_in_features_and_labels(read, frame):
    frame.loc[:3, "weight"] = -200
    frame.loc[5, "count"] = -200
    assert "--missing -200" in read(frame).notes[0]
    data = read(frame, label="count", missing=["-200"])
    assert (len(data.X), data.X["weight"].isna().sum(), data.missing) == (N - 1, 4, (-200,))


def test_repeated_name_is_error_unless_dropped(read, frame):
    frame = frame.assign(again=draw_distinct_integers()).rename(columns={"again": "count "})
    with pytest.raises(InputError, match="2 columns 'count'"):
        read(frame)
    assert list(read(frame, drop="count").X) == FEATURES[:2]


def test_non_spectral_columns_are_excluded(read):
    names = [*(f"nm{nm}" for nm in range(1100, 1340, 2)), "oil", "starch"]
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(10, 122)), columns=names)
    assert list(read(frame, label="oil").X) == names[:120]
    assert "starch" in read(frame, label="oil", features="*").X
    genes = frame.set_axis([*(f"g{i}" for i in range(120)), "oil", "age"], axis=1)
    assert "age" in read(genes, label="oil").X


@pytest.mark.parametrize(
    ("written", "classes"),
    [
        ([" a", "a ", "b  c", "b c"], ["a", "a", "b c", "b c"]),
        (["01", "02", "01", "02"], ["01", "02", "01", "02"]),
        (["-1", "1", "-1.0", "1.0"], [-1, 1, -1, 1]),
        (["None", "-", "+", "None"], ["None", "-", "+", "None"]),
        (["AA", "Aa", "aa", "Aa"], ["AA", "Aa", "aa", "Aa"]),
    ],
)
def test_class_spelling_is_preserved(read, frame, written, classes):
    data = read(frame.assign(**{"class": written * 12}))
    assert (data.task, data.y.tolist()) == ("classification", classes * 12)


def test_integer_labels_report_inferred_task(read, frame):
    codes = frame.assign(**{"class": np.arange(N) % 4})
    data = read(codes)
    assert (data.task, "--task regression" in data.notes[0]) == ("classification", True)
    data = read(frame, label="count")
    assert (data.task, "--task classification" in data.notes[0]) == ("regression", True)
    data = read(codes, task="regression")
    assert (data.task, data.notes, data.y.dtype) == ("regression", (), float)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a"] * N, "single class, 'a'"),
        (
            ["a", "b"] * 23 + ["A", "b"],
            "row 48, column 'class' holds 'A', where other rows have 'a'",
        ),
        ([0, 1] * 23 + ["x", 1], "row 48, column 'class' holds 'x', among numbers"),
        ([*draw_distinct_integers()[1:] / 7, "lost"], "row 49, column 'class' holds 'lost'"),
        ([f"n{i}" for i in range(N)], "48 classes in 48 samples"),
        ([""] * N, "no sample .* has a value for class"),
    ],
)
def test_invalid_label_error_names_cause(read, frame, labels, message):
    with pytest.raises(InputError, match=message):
        read(frame.assign(**{"class": labels}))


@pytest.mark.parametrize(
    ("label", "recode"),
    [
        ("class", lambda y: (y == "healthy") * 7.5),
        ("class", lambda y: (y == "healthy").astype(float).mask(y.index % 7 == 0)),
        ("weight", lambda y: y),
        ("weight", lambda y: 3 - y / 1000),
        ("weight", np.log),
        ("weight", lambda y: y.round()),
    ],
)
def test_recoded_label_is_rejected(read, frame, label, recode):
    frame["leak"] = recode(frame[label])
    with pytest.raises(InputError, match=r"'leak' is a copy or recoding .* --drop 'leak'"):
        read(frame, label=label)
    assert "leak" not in read(frame, label=label, drop="leak").X


def test_strong_sparse_and_constant_features_are_not_copies(read, frame):
    noise = np.random.default_rng(0).normal(size=N)
    frame = frame.assign(
        separating=(frame["class"] == "healthy") * 10 + noise,
        close=frame["weight"] + 100 * noise,
        rare=(frame["weight"] == frame["weight"].max()) * 1,
        constant=3,
    )
    assert read(frame).X.shape[1] == 7
    assert read(frame, label="weight").X.shape[1] == 6


def test_replicates_are_grouped_by_their_stem(read, frame):
    mice = [f"m{i % 8}" for i in range(N)]
    frame["sample"] = [f"{mouse}_{i // 8}" for i, mouse in enumerate(mice)]
    data = read(frame)
    assert (data.groups.tolist(), "8 groups" in data.notes[0]) == (mice, True)
    assert read(frame, group="sample").groups.tolist() == mice
    assert read(frame, group="none").groups is None
    frame["sample"] = [f"{mouse}-left-{i}" for i, mouse in enumerate(mice)]
    assert read(frame, group="sample:1").groups.tolist() == mice


@pytest.mark.parametrize("pattern", ["sample_{i}", "{kind}_{i}", "s{i}"])
def test_too_few_stems_make_no_groups(read, frame, pattern):
    frame["sample"] = [pattern.format(i=i, kind=kind) for i, kind in enumerate(frame["class"])]
    data = read(frame)
    assert (data.groups, data.notes) == (None, ())


def test_group_column_is_not_feature(read, frame):
    batches = np.arange(N) // 6
    for name, group in [("batch", "batch"), ("subject", None)]:
        data = read(frame.assign(**{name: batches}), group=group)
        assert_reads_as(data, frame)
        assert data.groups.tolist() == list(map(str, batches))
    with pytest.raises(InputError, match="row 2, column 'batch' holds '', but --group needs"):
        read(frame.assign(batch=["", *batches[1:]]), group="batch")


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("k", np.arange(N) + 17),
        ("k", np.linspace(10, 69.5, N)),
        ("k", np.random.default_rng(0).permutation(N)),
        ("k", 1_700_000_000 + draw_distinct_integers()),
        ("time", draw_distinct_integers() / 1000),
        ("OS.time", draw_distinct_integers()),
        ("days_to_last_follow_up", draw_distinct_integers()),
    ],
)
def test_ambiguous_column_stops_until_option_names_it(read, frame, name, values):
    frame[name] = values
    with pytest.raises(InputError, match=f"--drop '{name}'.*--features '{name}'"):
        read(frame)
    assert list(read(frame, drop=name).X) == FEATURES
    assert read(frame, features=["*", name]).X[name].tolist() == values.tolist()


def test_shuffled_sweep_and_large_values_are_features(read, frame):
    rng = np.random.default_rng(0)
    frame["dose"] = rng.permutation(np.linspace(10, 69.5, N))
    frame["genome_size"] = rng.integers(10**9, 2 * 10**9, N)
    assert list(read(frame).X) == [*FEATURES, "dose", "genome_size"]


@pytest.mark.parametrize("bins", [["<=2cm", ">2cm"], ["<30", "30-50", "50-70", ">70"]])
def test_intervals_are_category(read, frame, bins):
    sizes = np.random.default_rng(0).choice(bins, N)
    data = read(frame.assign(size=sizes))
    assert (data.X["size"].dtype, data.X["size"].tolist()) == ("category", sizes.tolist())


def test_record_lists_inferences_but_not_options(read, frame):
    frame["marker"] = ["<0.4", *draw_distinct_integers()[1:] / 7]
    limit, excluded = read(frame, drop="count").reading["assumptions"]
    assert ("'<0.4'" in limit, excluded) == (True, "Left out: sample (id).")


def test_anomaly_table_needs_no_label(read, frame):
    data = read(frame.drop(columns="class"), label=None, task="anomaly")
    assert (list(data.X), data.y, data.task) == (FEATURES, None, "anomaly")
    data = read(frame.assign(**{"class": "ok"}), task="anomaly", normal="ok")
    assert (set(data.y), data.normal) == ({"ok"}, "ok")


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("digits", [0, 2])
def test_measurement_is_kept_when_table_is_sorted_by_it(read, seed, digits):
    rng = np.random.default_rng(seed)
    n_rows = [25, 60, 400, 3000][seed % 4]
    size = rng.uniform(20, 90, n_rows).round(digits)
    frame = pd.DataFrame(size[:, None] / 9 + rng.normal(size=(n_rows, 4)), columns=list("abcd"))
    frame.insert(0, "size", size)
    frame["class"] = np.where(size + rng.normal(0, 9, n_rows) > 55, "u", "v")
    data = read(frame.sort_values("size", ascending=seed < 4))
    assert (list(data.X), data.groups, data.order) == (["size", *"abcd"], None, None)


@pytest.mark.parametrize("form", ["{};", "{} mg/l", "{}°C", "${}", "ax:{}", "ch1={}", "pH {}"])
def test_common_prefix_and_suffix_are_stripped(read, frame, tmp_path, form):
    data = read(frame.assign(weight=frame["weight"].map(form.format)))
    assert_reads_as(data, frame)
    reread = read_rows(tmp_path / "t.csv", ["weight"], record=data.reading)
    assert reread["weight"].tolist() == frame["weight"].tolist()


def test_another_unit_is_refused(read, frame, tmp_path):
    record = read(frame.assign(weight=frame["weight"].map("{} mg".format))).reading
    with pytest.raises(InputError, match=r"holds '2\.5 g'"):
        read_rows(
            write_text(tmp_path / "new.csv", "k,weight\n1,2.5 g\n"), ["weight"], record=record
        )


@pytest.mark.parametrize("words", [("TRUE", "FALSE"), ("WAHR", "FALSCH"), ("yes", "No")])
def test_true_and_false_are_one_and_zero(read, frame, words):
    smokes = draw_distinct_integers() % 2
    frame["smoker"] = np.where(smokes, *words)
    assert read(frame).X["smoker"].tolist() == smokes.tolist()
    assert set(read(frame, label="smoker").y) == set(words)


@pytest.mark.parametrize(
    ("word", "value"),
    [("<0.40", 0.4), ("> 99", 99), ("<LOD", 20), ("n.d.", 20), (">ULOQ", 33), ("Undetermined", 40)],
)
@pytest.mark.parametrize("n_beyond", [1, 40])
def test_detection_limit_is_parsed_and_recorded(read, frame, tmp_path, word, value, n_beyond):
    measured = [*(20.5 + draw_distinct_integers()[: N - n_beyond - 2] % 1000 / 100), 33, 20]
    data = read(frame.assign(marker=[word] * n_beyond + measured))
    assert data.X["marker"].tolist() == [value] * n_beyond + measured
    assert "limit of detection" in data.notes[0]
    new = write_text(tmp_path / "new.csv", f"count,marker\n1,{word}\n2,25\n")
    assert read_rows(new, ["marker"], record=data.reading)["marker"].tolist() == [value, 25]
    assert (
        read(frame.assign(marker=[word] * n_beyond + measured), missing=word)
        .X["marker"]
        .isna()
        .sum()
        == n_beyond
    )


def test_numbers_that_differ_only_in_spelling_are_classes_of_their_own(read, frame):
    data = read(frame.assign(**{"class": ["1.1", "1.10", "1.2"] * 16}))
    assert (data.task, data.y[:3].tolist()) == ("classification", ["1.1", "1.10", "1.2"])


def test_named_text_is_category_from_data_or_sheet(read, frame, tmp_path):
    frame["site"] = np.resize(["Oslo", "Bern", "", "Bern "], N)
    sheet = frame[["sample"]].assign(
        sex=np.resize(list("FMM"), N), age=draw_distinct_integers() % 60
    )
    sheet[::-1].to_csv(tmp_path / "sheet.csv", index=False)
    options = {"features": ["*", "site"], "covariates": ["sex", "AGE"]}
    data = read(frame, samples=tmp_path / "sheet.csv", **options)
    assert (list(data.X), data.covariates) == ([*FEATURES, "site", "sex", "age"], ("sex", "age"))
    assert data.X["site"].cat.codes[:4].tolist() == [1, 0, -1, 0]
    assert data.X[["sex", "age"]].to_dict("list") == sheet[["sex", "age"]].to_dict("list")


@pytest.mark.parametrize(
    ("name", "message"),
    [("class", "is the label"), ("sample", "too many for a category"), ("void", "holds no value")],
)
def test_named_column_that_cannot_be_used_is_error(read, frame, name, message):
    with pytest.raises(InputError, match=message):
        read(frame.assign(void=np.nan), features=["*", name])
