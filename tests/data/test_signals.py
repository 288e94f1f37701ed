"""The time base, sensor joins, annotations, resampling, and the formats of single recordings."""

import json
import random
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from scipy.io import wavfile

from sparsedeploy import InputError, read_table
from sparsedeploy.data.inputs import read_inputs
from sparsedeploy.data.record import ReaderState

INDEX = np.arange(600)


def make_frames(row_count=600, seed=0, names="xyz"):
    values = np.random.default_rng(seed).normal(size=(row_count, len(names))).round(3)
    return pd.DataFrame(values, columns=list(names))


def save_csv(path, frame, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    frame.to_csv(path, index=False, **options)
    return path


def read_log(directory, frame, **options):
    return read_table(save_csv(directory / "log.csv", frame), raw=True, **options)


def read_later(paths, data, **options):
    """Read the channels of `data` from other files, as a model that was trained on it does."""
    reading = ReaderState.from_record(
        data.reading, inputs=list(data.X), raw=True, model_rate=data.rate, **options
    )
    return read_inputs(paths, reading), reading


def delay_packets(times):
    for first in (100, 310, 470):
        times[first : first + 12] = times[first + 11] + np.arange(12) / 4
    return times


def format_times(seconds, pattern):
    return (pd.Timestamp("2024-03-09 23:59:55") + pd.to_timedelta(seconds, "s")).strftime(pattern)


CLOCKS = {
    "late packets": ("epoch", delay_packets(1.7e12 + 40.0 * INDEX), 25),
    "all in packets": ("epoch", 1.7e12 + INDEX // 20 * 800 + INDEX % 20, 25),
    "one wrong stamp": ("time_ms", 20 * INDEX + 900 * (INDEX == 200), 50),
    "whole seconds at midnight": ("time", format_times((INDEX + 17) / 50, "%H:%M:%S"), 50),
    "colon before fraction": ("time", format_times(INDEX / 50, "%H:%M:%S:%f").str[:-3], 50),
    "rounded to ms": ("time", (INDEX / 256).round(3), 256),
    "16-bit overflow": ("micros", 5000 * INDEX % 2**16, 200),
    "32-bit overflow": ("micros", (2**32 - 10**6 + 5000 * INDEX) % 2**32, 200),
    "day numbers": ("time", 46_085.51 + INDEX / 50 / 86_400, 50),
    "audio": ("time", INDEX / 48_000, 48_000),
    "audio in us": ("time_us", 125 * INDEX, 8000),
}


@pytest.mark.parametrize("kind", CLOCKS)
def test_clock_gives_true_rate_and_only_lost_samples_end_recording(tmp_path, kind):
    name, times, rate = CLOCKS[kind]
    frame = make_frames().assign(**{name: times})
    data = read_log(tmp_path, frame)
    assert (data.rate, data.recordings.max()) == (rate, 0)
    np.testing.assert_array_equal(data.X, frame[list("xyz")])
    data = read_log(tmp_path, frame.drop(range(240, 440)))
    assert data.rate == pytest.approx(rate, rel=0.002)
    assert data.recordings.tolist() == [0] * 240 + [1] * 160


def test_isolated_lost_samples_change_neither_rate_nor_recording(tmp_path):
    data = read_log(tmp_path, make_frames().assign(time=INDEX / 50).drop(range(30, 600, 70)))
    assert (data.rate, data.recordings.max()) == (50, 0)


def test_clock_of_ambiguous_unit_needs_rate(tmp_path):
    frame = make_frames().assign(timestamp=125 * INDEX)
    with pytest.raises(InputError, match="8 Hz or 8000 Hz; pass --rate"):
        read_log(tmp_path, frame)
    data = read_log(tmp_path, frame, rate=8000)
    assert read_later([tmp_path / "log.csv"], data)[1].rate == data.rate == 8000


def test_rate_overrides_inconsistent_clock(tmp_path):
    frame = make_frames().assign(time=np.append(INDEX[:300] / 50, INDEX[:300] / 100))
    assert read_log(tmp_path, frame, rate=50).X.shape == (600, 3)


def test_clock_option_names_unrecognized_clock(tmp_path):
    frame = make_frames().assign(k=20 * INDEX)
    with pytest.raises(InputError, match="--clock 'k'"):
        read_log(tmp_path, frame)
    assert read_log(tmp_path, frame, clock="k").rate == 50


@pytest.mark.parametrize(
    ("name", "counter"),
    [
        ("", INDEX),
        ("Sample Index", INDEX % 256),
        ("packet", 140 + INDEX // 20),
        ("pkt", (250 + INDEX // 4) % 256),
        ("seq", INDEX % 16),
    ],
)
def test_counter_is_neither_channel_nor_group(tmp_path, name, counter):
    for seed, label in enumerate(["run", "walk"]):
        save_csv(
            tmp_path / f"{label}.csv",
            make_frames(seed=seed).assign(**{name: counter})[[name, *"xyz"]],
        )
    data = read_table(tmp_path, raw=True)
    assert (list(data.X), data.groups, data.recordings.max()) == (list("xyz"), None, 1)


def test_channel_named_sample_placeholders_and_event_rows(tmp_path):
    values = np.random.default_rng(0).integers(0, 500, 600)
    lines = [f"1.70001E+12, {value}, 0, 0" for value in values]
    lines.insert(40, "1.70001E+12, , , , /blink")
    header = "%Sample Rate = 250 Hz\ntimestamp, Sample, Not Used, Not Used, Marker\n"
    (tmp_path / "log.txt").write_text(header + "\n".join(lines))
    data = read_table(tmp_path / "log.txt", raw=True)
    assert (data.X.to_dict("list"), data.rate) == ({"Sample": values.tolist()}, 250)


def make_sensors():
    accelerometer = make_frames().assign(time=INDEX / 50)
    gyroscope = make_frames(300, seed=1).assign(time=INDEX[:300] / 25 + 0.004)
    expected = np.hstack([make_frames(), make_frames(300, seed=1).to_numpy().repeat(2, axis=0)])
    return accelerometer, gyroscope, expected


@pytest.mark.parametrize(
    ("layout", "sensors", "pattern"),
    [
        ("{label}/{sensor}.csv", ["Accelerometer", "Gyroscope"], None),
        ("{label}_{sensor}.csv", ["acc", "gyro"], None),
        ("{label}/{sensor}.csv", ["ankle", "wrist"], "{label}/{sensor}"),
    ],
)
def test_sensor_files_are_joined_by_time(tmp_path, layout, sensors, pattern):
    *frames, expected = make_sensors()
    for label in ("run", "walk"):
        for sensor, frame in zip(sensors, frames, strict=True):
            save_csv(tmp_path / layout.format(label=label, sensor=sensor), frame)
    data = read_table(tmp_path, raw=True, from_path=pattern)
    assert list(data.X) == [f"{sensor}_{axis}" for sensor in sensors for axis in "xyz"]
    assert (data.rate, data.y[::600].tolist()) == (50, ["run", "walk"])
    np.testing.assert_array_equal(data.X, np.vstack([expected, expected]))
    np.testing.assert_array_equal(read_later([tmp_path], data)[0].table.numbers, data.X)
    if pattern:
        with pytest.raises(InputError, match=r"by \{sensor\}"):
            read_table(tmp_path, raw=True, from_path="{label}/*")


def test_sensor_column_is_joined_by_time(tmp_path):
    first, second, expected = make_sensors()
    log = pd.concat([first.assign(part="ankle"), second.assign(part="wrist")]).sort_values("time")
    log = pd.concat([log.assign(subject=1), log.assign(subject=2)])
    with pytest.raises(InputError, match="--sensor 'part'"):
        read_log(tmp_path, log)
    for data in (
        read_log(tmp_path, log.rename(columns={"part": "sensor"})),
        read_log(tmp_path, log, sensor="part"),
    ):
        np.testing.assert_array_equal(data.X, np.vstack([expected, expected]))
        assert (data.X.columns[3], data.rate, data.recordings.max()) == ("wrist_x", 50, 1)
    np.testing.assert_array_equal(read_later([tmp_path / "log.csv"], data)[0].table.numbers, data.X)


@pytest.mark.parametrize("holds_values", [False, True])
def test_row_for_each_report_is_sampled_on_grid(tmp_path, holds_values):
    first, second = make_frames(names="ab"), make_frames(seed=1, names="cd")
    log = pd.concat([first.assign(time=INDEX / 50), second.assign(time=INDEX / 50 + 0.0002)])
    log = log.sort_values("time")
    data = read_log(tmp_path, log.ffill().fillna(0) if holds_values else log)
    np.testing.assert_array_equal(data.X, np.hstack([first, second]))
    assert data.rate == 50


def test_later_data_is_resampled_to_model_rate(tmp_path):
    def make_tone(rate, interference):
        times = np.arange(10 * rate) / rate
        tone = 1000 + np.sin(2 * np.pi * 3 * times) + interference * np.sin(2 * np.pi * 45 * times)
        return pd.DataFrame({"time": times, "x": tone})

    data = read_log(tmp_path, make_tone(50, 0))
    paths = [save_csv(tmp_path / f"{r}.csv", make_tone(r, r > 100)) for r in (20, 50, 128)]
    inputs, reading = read_later(paths, data)
    for frames in inputs.table.numbers.reshape(3, 500):
        np.testing.assert_allclose(frames[30:-30], data.X["x"][30:-30], atol=0.01)
    assert "Resampled from 20, 128 Hz" in reading.notes[-1]


REGIONS = [
    {"start": 1, "end": 3.5, "timeserieslabels": ["walk"]},
    {"start": 3.5, "end": 8, "timeserieslabels": ["run"]},
]
ANNOTATIONS = {
    "audacity": "1.000000\t3.500000\twalk\n3.500000\t8.000000\trun\n",
    "elan": "tier\t\t00:00:01.000\t1.0\t00:00:03.500\t3.5\t00:00:02.500\t2.5\twalk\n"
    "tier\t\t00:00:03.500\t3.5\t00:00:08.000\t8.0\t00:00:04.500\t4.5\trun\n",
    "milliseconds": "label,start_ms,end_ms\nwalk,1000,3500\nrun,3500,8000\n",
    "durations": "onset\tduration\ttrial_type\n1.0\t2.5\twalk\n3.5\t4.5\trun\n",
    "elan milliseconds": "tier\tP1\t1000\t3500\t2500\twalk\ntier\tP1\t3500\t8000\t4500\trun\n",
    "elan header": "Begin Time - msec\tEnd Time - msec\ttier\n1000\t3500\twalk\n3500\t8000\trun\n",
    "samples": "start,end,activity\n50,175,walk\n175,400,run\n",
    "inclusive samples": "1 2 walk 51 175\n1 2 run 176 400\n2 2 run 1 90\n",
    "file column": "file,start,end,label\nexp01_user02.csv,1,3.5,walk\nother.csv,0,9,run\n"
    "exp01_user02.csv,3.5,8,run\n",
    "label studio": json.dumps(
        [
            {
                "data": {"csv": "/data/upload/3/0a1b2c3d-exp01_user02.csv"},
                "annotations": [{"result": [{"value": region} for region in REGIONS]}],
            }
        ]
    ),
    "label studio csv": pd.DataFrame({"id": [1], "label": [json.dumps(REGIONS)]}).to_csv(),
}


@pytest.mark.parametrize("kind", ANNOTATIONS)
@pytest.mark.parametrize("has_clock", [False, True])
def test_annotations_label_intervals(tmp_path, kind, has_clock):
    frame = make_frames().assign(time=1.7e9 + INDEX / 50) if has_clock else make_frames()
    save_csv(tmp_path / "exp01_user02.csv", frame)
    (labels := tmp_path / "labels.txt").write_text(ANNOTATIONS[kind])
    data = read_table(tmp_path, raw=True, annotations=labels, rate=None if has_clock else 50)
    assert data.y.tolist() == ["walk"] * 125 + ["run"] * 225
    np.testing.assert_array_equal(data.X, make_frames()[50:400])


def test_integer_annotations_are_milliseconds_only_if_unambiguous(tmp_path):
    (labels := tmp_path / "labels.txt").write_text("10\t30\ta\n30\t70\tb\n")
    data = read_log(tmp_path, make_frames(), annotations=labels, rate=8000)
    assert data.y.tolist() == ["a"] * 160 + ["b"] * 320
    labels.write_text("100\t300\ta\n300\t500\tb\n")
    with pytest.raises(InputError, match="sample indices or milliseconds"):
        read_log(tmp_path, make_frames(), annotations=labels, rate=500)


def test_sensor_clock_is_preferred_to_arrival_time(tmp_path):
    clocks = {"phone time (ms)": 5 * INDEX + INDEX // 36 % 3 * 9, "sensor time (us)": 5000 * INDEX}
    data = read_log(tmp_path, make_frames().assign(**clocks))
    assert (data.rate, len(data.recording_names)) == (200, 1)


def test_clock_without_zero_padding(tmp_path):
    times = [f"2024-3-5 9:7:{index // 20}:{index % 20 * 50}" for index in INDEX]
    assert read_log(tmp_path, make_frames().assign(time=times)).rate == 20


def test_numeric_settings_above_header_are_skipped(tmp_path):
    rows = make_frames(names="xy").set_index(INDEX / 2000).to_csv(sep="\t", header=False)
    preamble = "Measurement\t\nVersion\t2\nSamples\t600\t600\t\nTime\tx\ty\tComment\n"
    (tmp_path / "log.lvm").write_text(preamble.replace("Version", "Separator\tTab\nVersion") + rows)
    data = read_table(tmp_path, raw=True)
    assert (list(data.X), len(data.X), data.rate) == (["x", "y"], 600, 2000)


def test_annotations_of_one_class_have_background(tmp_path):
    (labels := tmp_path / "labels.txt").write_text("1.0\t1.5\tfall\n")
    data = read_log(tmp_path, make_frames(), annotations=labels, rate=50)
    assert data.y.tolist() == ["none"] * 50 + ["fall"] * 25 + ["none"] * 525


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1,5.5,a\n4,7,b", "overlaps"),
        ("1,0.5,a\n4,7,b", "after the interval's start"),
        ("1,2.5,a\n4,70,b", "end at 70"),
        ("soon,2.5,a\n4,7,b", "holds 'soon'"),
        ("1,2.5,Walk\n4,7,walk", "two ways"),
        ("0,2,a\n" * 3 * 10**6, "16,777,216 bytes"),
        ("0,2,a\n" * 100_001, "100,000 intervals"),
        ("0,2,a" + ",1" * 100, "100 columns"),
    ],
    ids=range(8),
)
def test_invalid_annotations_are_rejected(tmp_path, rows, message):
    (labels := tmp_path / "labels.txt").write_text(f"start,end,label\n{rows}\n")
    with pytest.raises(InputError, match=message):
        read_log(tmp_path, make_frames(), annotations=labels, rate=50)


@pytest.mark.parametrize("start", ["n/a", "", "about 1"])
def test_invalid_first_interval_is_not_taken_for_header(tmp_path, start):
    (labels := tmp_path / "labels.txt").write_text(f"{start}\t2.5\ta\n3\t5.5\tb\n6\t7.5\ta\n")
    with pytest.raises(InputError, match=f"interval 1, 'column 1' holds '{start}'"):
        read_log(tmp_path, make_frames(), annotations=labels, rate=50)


def test_wav_files_of_any_sample_format_give_16_bit_counts(tmp_path):
    counts = 256 * np.random.default_rng(0).integers(-128, 128, (900, 2))
    encodings = [
        counts.astype(np.int16),
        (counts[:500] << 16).astype(np.int32),
        (counts[:3] / 2**15).astype(np.float32),
        (counts[:700] // 256 + 128).astype(np.uint8),
    ]
    for label in ("hum", "whine"):
        (tmp_path / label).mkdir()
        for index, samples in enumerate(encodings):
            wavfile.write(tmp_path / label / f"{index}.wav", 44_100, samples)
    data, lengths = read_table(tmp_path, raw=True), 2 * list(map(len, encodings))
    np.testing.assert_array_equal(data.X, np.vstack([counts[:length] for length in lengths]))
    assert (list(data.X), data.rate) == (["audio1", "audio2"], 44_100)
    assert data.y.tolist() == ["hum"] * 2103 + ["whine"] * 2103
    assert np.bincount(data.recordings).tolist() == lengths
    assert data.groups[900] == "hum/1.wav"
    np.testing.assert_array_equal(read_later([tmp_path], data)[0].table.numbers, data.X)
    wavfile.write(tmp_path / "hum" / "0.wav", 88_200, encodings[0])
    assert len(read_later([tmp_path / "hum" / "0.wav"], data)[0].table) == 450
    with pytest.raises(InputError, match="different rates"):
        read_table(tmp_path, raw=True)


def format_acquisition(frame):
    sensors = [{"name": name, "units": "m/s2"} for name in frame]
    payload = {"interval_ms": 16, "sensors": sensors, "values": frame.to_numpy().tolist()}
    return json.dumps({"protected": {"ver": "v1"}, "payload": payload})


def test_edge_impulse_json(tmp_path):
    for name in ("run.a0x4q1", "run.a1x4q1", "walk.a0x1q1"):
        (tmp_path / f"{name}.json").write_text(format_acquisition(make_frames(20)))
    (tmp_path / "model.json").write_text("{}")
    data = read_table(tmp_path, raw=True)
    assert (data.rate, data.y[::20].tolist()) == (62.5, ["run", "run", "walk"])
    pd.testing.assert_frame_equal(data.X[:20], make_frames(20))
    with pytest.raises(InputError, match="needs --window"):
        read_table(tmp_path)


@pytest.mark.parametrize("name", ["clip.wav", "clip.json"])
def test_damaged_clip_raises_only_input_error(tmp_path, name):
    path, rng = tmp_path / name, random.Random(0)
    wavfile.write(path, 8000, np.arange(40, dtype=np.int16))
    content = path.read_bytes() if "wav" in name else format_acquisition(make_frames(4)).encode()
    for index in range(12, 44 if "wav" in name else len(content)):
        path.write_bytes(
            content[:index] + bytes([rng.choice(b"\0\xff\x030")]) + content[index + 1 :]
        )
        with suppress(InputError):
            assert 0 < read_table(path, raw=True).X.size <= 80
    path.write_bytes(content[:-10])
    with pytest.raises(InputError, match="is not a readable"):
        read_table(path, raw=True)


def test_opensignals_header_gives_channels_and_rate(tmp_path):
    device = {"sampling rate": 100, "column": ["nSeq", "I1", "A1"], "label": ["A1"]}
    header = f"# OpenSignals Text File Format\n# {json.dumps({'0': device})}\n# EndOfHeader\n"
    rows = "".join(f"{row % 16}\t1\t{row * 37 % 101}\t\n" for row in range(50))
    (tmp_path / "log.txt").write_text(header + rows)
    data = read_table(tmp_path / "log.txt", raw=True)
    assert (data.X.to_dict("list"), data.rate) == ({"A1": list(INDEX[:50] * 37 % 101)}, 100)
