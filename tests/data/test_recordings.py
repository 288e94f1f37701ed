"""Logs as devices save them: paths, recordings, clocks and rates."""

import numpy as np
import pandas as pd
import pytest

from sparsedeploy import InputError, read_table


def make_log(n_rows=60, seed=0, **columns):
    values = np.random.default_rng(seed).normal(size=(n_rows, 2)).round(3)
    return pd.DataFrame(values, columns=["x", "y"]).assign(**columns)


def save_logs(directory, names, **columns):
    for seed, name in enumerate(names):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        make_log(seed=seed, **columns).to_csv(directory / name, index=False)
    return directory


@pytest.fixture
def read(tmp_path):
    def read(frame, **options):
        labelled = frame if "act" in frame else frame.assign(act=np.arange(len(frame)) // 30 % 2)
        labelled.to_csv(tmp_path / "t.csv", index=False)
        return read_table(tmp_path / "t.csv", label="act", **{"raw": True, **options})

    return read


@pytest.mark.parametrize(
    "layout",
    [
        "{c}/acc.csv",
        "{c}.171000000{i}.csv",
        "{c}/{i}.csv",
        "{c}/{c}_{i}.csv",
        "s{i}/{c}.csv",
        "{c}/take{i}/acc.csv",
    ],
)
def test_clear_layouts_need_no_option(tmp_path, layout):
    names = sorted(
        {layout.format(c=c, i=i): c for c in ("gehen", "sitzen") for i in range(3)}.items()
    )
    (tmp_path / "README.txt").write_text("about")
    data = read_table(save_logs(tmp_path, dict(names)))
    assert data.y[::60].tolist() == [label for _, label in names]
    n_groups = 0 if len(names) == 2 else 3 if "{i}/" in layout else 6
    assert (0 if data.groups is None else len(set(data.groups))) == n_groups


@pytest.mark.parametrize(
    "layout", ["{c}_{i}.csv", "{c}{i}.csv", "s{i}-{c}.csv", "{c}-2024-0{i}/acc.csv", "{c}/{p}.csv"]
)
def test_names_that_share_pattern_get_suggestion_that_works(tmp_path, layout):
    people = enumerate(["ann", "bob", "cy"])
    save_logs(tmp_path, [layout.format(c=c, i=i, p=p) for i, p in people for c in ("run", "walk")])
    with pytest.raises(InputError, match="--from-path") as error:
        read_table(tmp_path)
    data = read_table(tmp_path, from_path=str(error.value).split("'")[1])
    assert data.y.value_counts().to_dict() == {"run": 180, "walk": 180}


def test_from_path_makes_columns_and_picks_files(tmp_path):
    save_logs(
        tmp_path, [f"{c}/{p}_{i}.csv" for c in "uv" for p in "abc" for i in (1, 2)] + ["u/x.csv"]
    )
    data = read_table(tmp_path, from_path="{label}/{Proband}_*.csv", raw=True)
    assert (data.y[::60].tolist(), list(data.X)) == (list("uuuuuuvvvvvv"), ["x", "y"])
    assert (data.groups[::60].tolist(), data.recordings.max()) == (list("aabbccaabbcc"), 11)
    with pytest.raises(InputError, match=r"x\.csv does not fit"):
        read_table(sorted(tmp_path.glob("*/*")), from_path="{label}/{Proband}_*.csv")


def test_sheet_may_label_files(tmp_path):
    save_logs(tmp_path, [f"rec{i}.csv" for i in range(6)])
    sheet = pd.DataFrame({"name": [f"rec{i}" for i in range(6)], "act": list("uvuvvu")})
    sheet[::-1].to_csv(tmp_path / "sheet.csv", index=False)
    data = read_table(tmp_path, samples=tmp_path / "sheet.csv", label="act")
    assert (data.y[::60].tolist(), len(set(data.groups))) == (list("uvuvvu"), 6)


TICKS = np.arange(300)
JITTER = np.random.default_rng(0).uniform(-0.4, 0.4, 300)


@pytest.mark.parametrize(
    ("name", "times"),
    [
        ("Zeit", TICKS / 50),
        ("uptime", (20 * (TICKS + JITTER)).round()),
        ("t [us]", 20_000 * TICKS),
        ("k", 1_710_000_000_000 + 80 * (TICKS // 4)),
        ("k", pd.date_range("2024-03-09", periods=300, freq="20ms")),
        ("k", pd.date_range("2024-03-09", periods=300, freq="20ms").strftime("%H:%M:%S.%f")),
    ],
    ids=["seconds", "jitter", "unit", "bursts", "dates", "time of day"],
)
def test_rate_comes_from_clock_and_break_ends_recording(read, name, times):
    frame = make_log(300, **{name: times})
    data = read(frame.drop(range(100, 130)))
    assert (list(data.X), data.rate) == (["x", "y"], pytest.approx(50, rel=0.03))
    assert data.recordings.tolist() == [0] * 100 + [1] * 170
    np.testing.assert_array_equal(read(frame[::-1]).X["x"].sort_values(), frame["x"].sort_values())
    assert read(frame, rate=25).rate == 25


def test_recordings_at_different_rates_are_refused(read):
    times = np.concatenate([TICKS / 50, TICKS / 100])
    with pytest.raises(InputError, match=r"50 Hz from .*row 2.*100 Hz from .*row 302"):
        read(make_log(600, t=times))


def test_id_change_ends_recording_but_label_change_does_not(read):
    frame = make_log(720, Proband=np.arange(720) // 120 * 7, Lauf=np.arange(720) // 60 % 2)
    frame["pulse"] = 60 + np.arange(720) // 25 % 3
    frame["act"] = np.arange(720) // 60 % 2
    with pytest.raises(InputError, match="--recording 'Lauf'"):
        read(frame)
    data = read(frame, recording="Lauf")
    assert (list(data.X), data.recordings.max(), len(set(data.groups))) == (
        ["x", "y", "pulse"],
        11,
        6,
    )
    assert read(frame.drop(columns="Lauf")).recordings.max() == 5


def test_interleaved_or_reversed_rows_are_put_in_order(read):
    frame = make_log(
        240,
        dev=np.repeat(["a", "b"], 120),
        t=np.tile(np.arange(120) / 10, 2),
        act=np.repeat([0, 1], 120),
    )
    for mixed in (
        frame.sort_values("t", kind="stable"),
        frame.sort_values(["dev", "t"], ascending=[True, False]),
    ):
        data = read(mixed, recording="dev")
        assert (data.X["x"].tolist(), data.recording_names) == (frame["x"].tolist(), ("a", "b"))


def test_unlabelled_samples_end_recording(read):
    data = read(make_log(90, act=["u"] * 30 + [""] * 30 + ["v"] * 30))
    assert data.recordings.tolist() == [0] * 30 + [1] * 30


def test_raw_samples_get_note_that_suggests_windows(read):
    assert "--window" in read(make_log(300, t=TICKS / 50), raw=False).notes[-1]
    assert not any(
        "--window" in note for note in read(make_log(300, act=TICKS % 2), raw=False).notes
    )


def test_drifting_sensor_is_channel_and_metadata_is_not(read):
    rows = np.arange(600)
    pressure = 101_325 - rows / 2 + np.random.default_rng(0).normal(0, 0.1, 600)
    frame = make_log(600, pressure=pressure, recording=rows // 100, speed=800 + rows // 200 * 400)
    assert list(read(frame).X) == ["x", "y", "pressure"]
    with pytest.raises(InputError, match="--features 'temp'"):
        read(frame.assign(temp=20 + rows // 70))
