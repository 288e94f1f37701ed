"""Window features and segmentation, against plain loops."""

import math
import tracemalloc
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from deployed import make_linear_network
from support import ROOT

import sparsedeploy as sd
from sparsedeploy.estimators.windows.sampling import FeatureSampler
from sparsedeploy.fixed.quantize import quantize
from sparsedeploy.fixed.replay import run_stream
from sparsedeploy.network.preprocessing.window_features import WindowFeature, compute_integer_log
from sparsedeploy.network.preprocessing.windows import Windows, transpose_to_channel_major
from sparsedeploy.network.segmentation import compute_window_classes, compute_window_responses
from sparsedeploy.network.window_view import WindowView

DIFFERENCE = WindowFeature("magnitude", ((2, 0, 1), (2, 1, -1)), 1, 4, n_hops=2)
LEVEL = WindowFeature("sum", ((0, 0, 1),), 0, 4, n_hops=2)
SMALL = Windows(("ax", "ay", "az"), 8, 4, [1, 1, 10], (LEVEL, DIFFERENCE), missing=(-99.0,))


def compute_reference_feature(window_feature, window, hop):
    """In Python's integers, which cannot overflow."""

    def sum_taps(taps, t):
        return sum(weight * window[t - lag][channel] for channel, lag, weight in taps)

    hops = range(window_feature.first_hop, window_feature.first_hop + window_feature.n_hops)
    times = [
        k * hop + t
        for k in hops
        for t in range(window_feature.start, window_feature.stop, window_feature.stride)
    ]
    assert min(times) >= window_feature.max_lag
    values = [sum_taps(window_feature.taps, t) - window_feature.level for t in times]
    if window_feature.pool == "magnitude":
        total = 1 + sum(math.floor(abs(v + 0.5)) for v in values)
        power = total.bit_length() - 1
        return 256 * power + 256 * (total - 2**power) // 2**power
    return {
        "sum": sum(values),
        "maximum": max(values),
        "negative": sum(v < 0 for v in values),
        "opposite": sum(
            (v < 0) != (sum_taps(window_feature.others, t) < 0)
            for v, t in zip(values, times, strict=True)
        ),
    }[window_feature.pool]


@pytest.mark.parametrize(("window", "hop"), [(4, 1), (4, 2), (5, 9), (40, 3), (45, 30), (119, 59)])
def test_sampled_features_fit_the_window_and_match_the_definition(window, hop):
    random = np.random.default_rng(window)
    X = random.integers(-(2**15), 2**15, (3, window, 3)) >> np.array([0, 6, 13])[:, None, None]
    sampler = FeatureSampler(transpose_to_channel_major(X.astype(np.int16)), hop, [0, 1, 2], random)
    units = [sampler.sample_feature() for _ in range(100)]
    units += [
        sampler.mutate_feature(sampler.mutate_feature(window_feature)) for window_feature in units
    ]
    values = replace(SMALL, window=window, hop=hop, counts_per_unit=[1] * 3, units=tuple(units))(X)
    assert values.tolist() == [
        [compute_reference_feature(u, item, hop) for u in units] for item in X.tolist()
    ]
    low, high = np.transpose([window_feature.bounds for window_feature in units])
    assert ((low <= values) & (values <= high)).all()


def test_the_integer_logarithm_is_near_the_true_one():
    n = np.unique(np.geomspace(1, 2**30, 5000).astype(int))
    shortfall = np.log2(n) - compute_integer_log(n) / 256
    assert shortfall.min() == 0 and shortfall.max() < 0.091


@pytest.mark.parametrize(
    "change",
    [
        {"start": 0},
        {"n_hops": 3},
        {"stop": 5},
        {"stride": 0},
        {"taps": ((3, 0, 1),)},
        {"pool": "x"},
    ],
)
def test_invalid_feature_is_rejected(change):
    with pytest.raises(sd.InputError):
        replace(SMALL, units=(replace(DIFFERENCE, **change),))


def test_feature_descriptions():
    minimum = WindowFeature("maximum", ((0, 0, -1), (1, 2, 2)), 3, 4, first_hop=1)
    assert replace(SMALL, units=(LEVEL, DIFFERENCE, minimum)).unit_names == (
        "sum of ax[t], t = 0 to 7",
        "log magnitude of az[t] - az[t-1], t = 1 to 3 of each hop",
        "minimum of ax[t] - 2 ay[t-2], at t = 7",
    )


def test_compaction_switches_channels_off_and_keeps_the_frames_layout(tmp_path):
    X = np.random.default_rng(0).normal(0, 50, (20, 8, 3))
    network = make_linear_network((SMALL,), X, guarded=False)
    (layer,) = network.layers
    network = replace(network, layers=(replace(layer, weights=layer.weights * [[0], [1]]),))
    sd.save(sd.compact(network), tmp_path / "model.json")
    small = sd.load(tmp_path / "model.json")
    assert small.inputs == ["az"] and small.windows.channels == ("ax", "ay", "az")
    for inputs in (X, X[..., 2:], np.where([True, True, False], np.nan, X)):
        np.testing.assert_allclose(small.scores(inputs), network.scores(X))
    table = pd.DataFrame({"az": X[:2, :, 2].ravel()})
    np.testing.assert_allclose(small.scores(table)[::2], network.scores(X[:2]))


def test_windows_start_each_recording_and_never_span_two():
    names = np.repeat(["a", "b", "c", "a"], [13, 7, 8, 9])
    X, starts = SMALL.cut(np.arange(37)[:, None].repeat(3, axis=1), names)
    assert starts.tolist() == [0, 4, 20, 28] and X[2, :, 0].tolist() == [*range(20, 28)]
    assert SMALL.segment_table(np.zeros((37, 3)), None, names).offsets.tolist() == [0, 4, 0, 0]
    with pytest.raises(sd.InputError, match="longest recording has only 7"):
        SMALL.cut(np.zeros((7, 3)))


def test_a_window_takes_the_label_of_most_samples_or_the_mean_response():
    random = np.random.default_rng(0)
    labels, responses = random.integers(3, size=60), random.normal(size=(60, 2))
    starts = np.arange(0, 55, 2)
    votes = [Counter(labels[start : start + 6]) for start in starts]
    expected = [max(sorted(item), key=item.get) for item in votes]
    assert compute_window_classes(labels, starts, 6).tolist() == expected
    means = [responses[start : start + 6].mean(axis=0) for start in starts]
    np.testing.assert_allclose(compute_window_responses(responses, starts, 6), means)


@pytest.mark.parametrize("is_classification", [True, False])
def test_unlabelled_rows_end_a_segment(is_classification):
    table = np.arange(40.0)[:, None].repeat(3, axis=1)
    y = np.repeat([0, -1, 1, 0, -1, 1], [13, 2, 7, 9, 4, 5])
    if not is_classification:
        y = np.where(y < 0, np.nan, y)[:, None]
    segmentation = SMALL.segment_table(table, y)
    assert segmentation.rows.tolist() == [0, 4, 15, 19, 23] == segmentation.X[:, 0, 0].tolist()
    assert segmentation.segments.tolist() == [0, 0, 1, 1, 1]
    assert segmentation.short_rows.tolist() == [35]
    assert segmentation.y.ravel().tolist() == (
        [0, 0, 1, 0, 0] if is_classification else [0, 0, 7 / 8, 3 / 8, 0]
    )


def test_padding_extends_short_recordings_with_zero_counts():
    windows = replace(SMALL, pad=True, count_offsets=[100, 0, 0])
    table, names = np.full((12, 3), 7.0), np.repeat(["a", "b"], [3, 9])
    segmentation = windows.segment_table(table, np.repeat([1, 0], [3, 9]), names)
    assert windows.convert_to_counts(segmentation.X)[..., 0].tolist() == [
        [-93] * 3 + [0] * 5,
        [-93] * 8,
    ]
    assert segmentation.y.tolist() == [1, 0] and segmentation.rows.tolist() == [0, 3]
    assert windows.segment_table(table, np.full((12, 1), 2.5), names).y.tolist() == [[2.5], [2.5]]
    assert np.array_equal(windows.select([table[:3], table[:8]]), segmentation.X)
    with pytest.raises(sd.InputError, match="one length, but those of X have 3 to 8 samples"):
        SMALL.select([table[:3], table[:8]])


def test_window_view_indexes_as_an_array_does():
    samples, starts = np.random.default_rng(0).normal(size=(30, 3)), np.array([0, 2, 9, 22])
    view, expected = WindowView(samples, starts, 8), samples[starts[:, None] + np.arange(8)]
    key = np.s_
    for index in (
        1,
        key[1:],
        key[:0],
        [3, 0],
        starts > 1,
        key[..., [2, 0]],
        key[..., 1],
        key[:, -1],
    ):
        np.testing.assert_array_equal(view[index], expected[index], strict=False)
    np.testing.assert_array_equal(2 * view[::2], 2 * expected[::2])


def test_prediction_memory_does_not_grow_with_the_overlap():
    feature = WindowFeature("sum", ((0, 0, 1),), 0, 1, n_hops=4)
    windows, random = Windows(("a",), 256, 1, [1], (feature,)), np.random.default_rng(0)
    network = make_linear_network((windows,), random.normal(0, 50, (20, 256, 1)), guarded=False)
    recording = random.normal(0, 50, (100_000, 1))
    tracemalloc.start()
    network.predict(recording), network.is_out_of_range(recording)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 4 * 256 * len(recording) / 3  # a third of one float32 copy of the windows


def test_a_missing_sample_repeats_a_reading_of_its_own_recording():
    table = pd.DataFrame({"ax": [1, np.nan, 3, -99, np.nan, 6, np.nan], "az": 0})
    assert SMALL.read_samples(table, [0, 0, 0, 1, 1, 1, 1])[:, 0].tolist() == [1, 1, 3, 6, 6, 6, 6]
    with pytest.raises(sd.InputError, match="'ax' has no reading in recording 2"):
        SMALL.read_samples(table, [0, 0, 0, 1, 1, 2, 2])


def test_a_recordings_labels_are_the_devices():
    network = sd.load(ROOT / "tests" / "fixtures" / "format2" / "windows.json")
    samples = sd.simulate_motion(1, 8, seed=3)[list(network.windows.channels)]
    on_device = run_stream(
        quantize(network), network.windows.convert_to_counts(samples.to_numpy())
    ).index
    labels = network.predict(samples)
    assert labels.tolist() == [network.outputs[index] for index in on_device]
    assert (labels != network.predict(network.windows.cut(samples)[0])).any()
