"""The stream's C against the simulator, for random features and several block sizes."""

import json
import operator
from dataclasses import replace
from itertools import product

import numpy as np
import onnxruntime
import pytest
from compiled import get_sanitizer_command
from deployed import WARNINGS, build_program, make_linear_network, make_stream_network, run_program
from streams import EXTREMES, assert_bit_exact
from support import require_program

import sparsedeploy as sd
from sparsedeploy.backends.c.buffer import plan_frame_copy, plan_segments
from sparsedeploy.backends.c.schedule import plan_branches, plan_simd_loops
from sparsedeploy.estimators.windows.sampling import FeatureSampler
from sparsedeploy.fixed.network import IntNetworkBuilder
from sparsedeploy.fixed.quantize import quantize
from sparsedeploy.fixed.replay import run_stream
from sparsedeploy.fixed.stream import design_stream
from sparsedeploy.network.compaction import compact
from sparsedeploy.network.preprocessing.columns import Clip, Logarithm
from sparsedeploy.network.preprocessing.features import Features
from sparsedeploy.network.preprocessing.ranges import Ranges
from sparsedeploy.network.preprocessing.rows import RowScaling
from sparsedeploy.network.preprocessing.window_features import MAX_LEVEL, MAX_TERMS, WindowFeature
from sparsedeploy.network.preprocessing.windows import Windows, transpose_to_channel_major
from sparsedeploy.verification.bit_exact import build_stream_cases, run_cases
from sparsedeploy.verification.cost import measure_network
from sparsedeploy.verification.execution import create_host_device
from sparsedeploy.verification.exported import export_temporarily
from sparsedeploy.verification.toolchains import run_command
from sparsedeploy.verification.verification import verify_export


def make_random_windows(window, hop, channel_count, feature_count=14):
    random = np.random.default_rng([window, hop])
    X = random.normal(50, random.uniform(20, 400, (60, 1, 1)), (60, window, channel_count)).round()
    windows = Windows(tuple("abcd"[:channel_count]), window, hop, np.ones(channel_count))
    sampler = FeatureSampler(
        transpose_to_channel_major(windows.convert_to_counts(X)), hop, range(channel_count), random
    )
    return replace(
        windows, units=tuple({sampler.sample_feature(): 0 for _ in range(feature_count)})
    ), X


@pytest.mark.parametrize(
    ("window", "hop", "channel_count", "smooth", "core"),
    [
        (64, 32, 3, 1, "m0plus"),
        (50, 31, 2, 3, None),  # the last hop is incomplete
        (70, 17, 4, 2, "m4"),
        (24, 5, 2, 4, None),  # lags read earlier hops
        (8, 1, 1, 1, None),
        (20, 33, 1, 5, None),  # some samples are in no window
    ],
)
def test_random_features_are_bit_exact(window, hop, channel_count, smooth, core):
    windows, X = make_random_windows(window, hop, channel_count)
    windows = replace(windows, missing=(32767.0,))  # which the device takes as any other count
    assert_bit_exact(make_linear_network((windows,), X, smooth=smooth), core)


@pytest.mark.parametrize(
    ("window", "hop", "channel_count", "max_ram", "buffer_length", "core"),
    [
        (64, 32, 2, 300, 0, "m4"),
        (50, 31, 3, 300, 0, None),
        (200, 100, 1, 500, 54, "m4"),
        (230, 100, 3, 900, 74, "m0plus"),  # a window ends within the first segment
        (170, 100, 4, 800, 50, None),  # and within the second
        (40, 150, 2, 500, 40, None),
        (4200, 2100, 1, None, 520, None),
    ],
)
def test_ram_limits_the_buffer_and_results_are_bit_exact(
    window, hop, channel_count, max_ram, buffer_length, core
):
    _, X = make_random_windows(window, hop, channel_count)
    windows, _ = make_random_windows(window, hop, channel_count, feature_count=80)
    short_lags = [feature for feature in windows.units if feature.max_lag < 8][:13]
    lagged = WindowFeature("magnitude", ((0, 0, 1), (0, 8, -1)), 8, min(window, hop))
    windows = replace(windows, units=(*short_lags, lagged), max_ram=max_ram)
    assert windows.buffer_length == buffer_length
    assert_bit_exact(make_linear_network((windows,), X), core)


def test_single_frames_cost_under_50_more_cycles_each_than_a_whole_hop():
    require_program("arm-none-eabi-gcc")
    windows, X = make_random_windows(128, 64, 3)
    costs = measure_network(make_linear_network((windows,), X), "m4").costs
    assert costs["stream_by_frame"].cycles < costs["stream"].cycles + 50 * windows.hop


def test_blocks_of_16_cost_under_half_as_much_again_for_a_cheap_model():
    require_program("arm-none-eabi-gcc")
    units = tuple(
        WindowFeature(pool, ((channel, 0, 1), (channel, 2, -1)), 15, 64, 16, n_hops=2)
        for pool in ("sum", "magnitude", "maximum")
        for channel in range(6)
    )
    windows, X = make_sparse_windows(6, [0], window=128)
    network = make_linear_network((replace(windows, units=units),), X)
    costs = measure_network(network, "m4", entries=["stream", "stream_by_block"]).costs
    assert costs["stream_by_block"].cycles < 1.5 * costs["stream"].cycles < 1.5 * 2000


def make_sparse_windows(channel_count, used_channels, window=64, max_ram=None):
    """A cheap model, which reads its channels at odd times, and the first also at even ones."""
    _, X = make_random_windows(window, 64, 1)
    first = used_channels[0]
    units = [WindowFeature("magnitude", ((c, 0, 1), (c, 4, -1)), 7, 64, 8) for c in used_channels]
    units.append(WindowFeature("sum", ((first, 0, 1), (first, 3, 1)), 3, 64, 4))
    channels = tuple(f"c{index}" for index in range(channel_count))
    X = np.stack([np.roll(X[..., 0], shift, axis=1) for shift in range(channel_count)], axis=2)
    return Windows(channels, window, 64, np.ones(channel_count), tuple(units), max_ram=max_ram), X


@pytest.mark.parametrize(
    ("channel_count", "used_channels", "window", "max_ram", "core"),
    [
        (1, [0], 64, None, "m0plus"),
        (3, [1, 2], 100, None, "rv32imc"),
        (6, [3, 0, 5], 64, None, "m4"),
        (6, [0, 1, 2, 3, 4, 5], 64, 600, "m0plus"),
        (9, [8, 2], 70, 800, "m4"),
        (40, [39, 7, 20], 64, 3000, None),
    ],
)
def test_skipping_unread_counts_is_bit_exact(channel_count, used_channels, window, max_ram, core):
    windows, X = make_sparse_windows(channel_count, used_channels, window, max_ram)
    assert 0 < windows.buffer_length <= 64 - bool(max_ram)
    assert_bit_exact(make_linear_network((windows,), X), core)


def test_only_words_with_a_count_that_is_read_are_copied():
    copy = plan_frame_copy(make_sparse_windows(6, [3, 0])[0].units, 6)
    assert copy.list_offsets(2, width=1) == [3, 6, 9]
    assert copy.list_offsets(2, width=2) == [1, 3, 4]
    assert copy.list_offsets(1, width=1) == [0, 3]  # a single frame may be at any time


def test_a_full_buffer_keeps_only_the_frames_that_are_read_later():
    rare = WindowFeature("sum", ((0, 0, 1), (0, 60, -1)), 130, 131)
    frequent = WindowFeature("sum", ((0, 0, 1), (0, 2, -1)), 2, 400)
    windows = Windows(("a",), 400, 400, [1], (rare, frequent), max_ram=440)
    assert windows.buffer_length == 100
    expected = [(0, 0, 100), (70, 100, 170), (168, 170, 268), (266, 268, 366), (364, 366, 400)]
    assert plan_segments(windows) == expected


def test_stream_without_features_is_bit_exact():
    windows, X = make_random_windows(16, 8, 2)
    network = make_linear_network((windows,), X, guarded=False)
    assert_bit_exact(
        compact(replace(network, layers=(replace(network.layers[0], weights=np.zeros((14, 3))),)))
    )


@pytest.mark.parametrize(("channel_count", "loop_count"), [(1, 8), (2, 7), (3, 0)])
def test_simd_loops_are_aligned_and_bit_exact(channel_count, loop_count):
    shapes = [
        ("sum", ((0, 1),), 0),
        ("maximum", ((0, 1),), 0),
        *((pool, ((0, 1),), -70) for pool in ("magnitude", "negative")),
        *((pool, ((2, w), (0, 1)), 0) for pool in ("magnitude", "negative") for w in (-1, 1)),
    ]
    features = tuple(
        WindowFeature(
            pool,
            tuple((c, *tap) for tap in taps),
            3 + k % 2,
            16 - k // 4,
            1,
            0,
            2,
            level * (1 - 3 * c),
        )
        for k, (pool, taps, level) in enumerate(shapes)
        for c in range(min(channel_count, 2))
    )
    assert len(plan_simd_loops(features, channel_count)) == loop_count
    windows, X = make_random_windows(32, 16, channel_count)
    assert_bit_exact(
        make_linear_network((replace(windows, units=features),), X, guarded=False), "m4"
    )


@pytest.mark.parametrize("channel_count", [1, 2, 3])
def test_simd_loops_load_only_even_indices(channel_count):
    features = [
        WindowFeature("magnitude", ((c, 0, 1), (c, lag, -1)), start, 40, stride)
        for c, lag, start, stride in product(range(channel_count), (1, 2), (4, 5), (1, 2))
    ]
    loops = plan_simd_loops(features, channel_count)
    indices = [
        (t + loop.feature.start - lag) * channel_count + channel
        for loop in loops
        for t in loop.times
        for channel, lag, _ in loop.feature.taps
    ]
    assert indices and not np.any(np.array(indices) % 2)


def test_largest_features_do_not_overflow():
    """Under the sanitizer, over more frames than any counter in the state can hold."""
    taps, hop = ((0, 0, 2), (1, 0, 2)), MAX_TERMS // 2
    units = tuple(
        WindowFeature(pool, taps, 0, hop, n_hops=2, level=level)
        for pool in ("sum", "magnitude")
        for level in (-MAX_LEVEL, MAX_LEVEL)
    )
    lagged = WindowFeature("maximum", ((0, 0, 1), (0, 9, -1)), 0, hop, first_hop=1)
    windows = Windows(("a", "b"), 2 * hop, hop, np.ones(2), (*units, lagged))
    X = np.random.default_rng(0).normal(0, 3000, (30, 1, 2)) + np.zeros((2 * hop, 1))
    X[:, ::50] *= 0.5
    network = make_linear_network((windows,), X.round(), guarded=False)
    counts = np.repeat(np.tile(EXTREMES, 4), 4 * hop + 70)[:, None].repeat(2, axis=1)
    assert len(counts) > 2**16
    with export_temporarily(network) as export:
        trials = build_stream_cases(export.network, [counts.astype(np.int16)])[:1]
        assert (
            run_cases(
                export.network, trials, create_host_device(export, get_sanitizer_command("gcc"))
            )[1]
            is None
        )


def test_branches_pool_each_feature_at_exactly_its_times():
    windows, _ = make_random_windows(96, 48, 2, feature_count=60)
    operators = {"==": operator.eq, ">=": operator.ge, "<=": operator.le}

    def collect_features(branch, t):
        indices = list(branch.feature_indices)
        for (symbol, value, modulus), child in branch.children:
            if operators[symbol](t % modulus if modulus else t, value):
                indices += collect_features(child, t)
        return indices

    branches = plan_branches(windows.units, windows.hop)
    for t in range(windows.hop):
        expected = [k for k, feature in enumerate(windows.units) if t in feature.times]
        assert sorted(collect_features(branches, t)) == expected


@pytest.mark.parametrize("half_range", [0.5, 3, 10_000, 32_767, 250_001, 10**8])
def test_rescaling_is_within_one_step_and_saturates(half_range):
    windows = Windows(("a",), 4096, 4096, [1], (WindowFeature("sum", ((0, 0, 4),), 0, 4096),))
    values = np.rint(1234.5 + half_range * np.linspace(-1, 1, 999))[:, None]
    ranges = Ranges.from_features(Features.from_data(values), 1)
    encoder, scales = design_stream(windows, ranges, np.array([half_range / 2**15]), False)
    x, status = encoder.rescale(values)
    assert not status.any()
    assert encoder.raw.scale == pytest.approx(scales, rel=2**-13)
    assert np.abs(encoder.raw.dequantize(x) - values).max() <= scales
    x, status = encoder.rescale(np.array([[-(2**29)], [2**29]]))
    assert status.all() and x[0] <= 0 <= x[1] and np.abs(x).max() == encoder.raw.bound < 2**15


@pytest.mark.parametrize("steps", ["free", "octaves", "shared"])
def test_stream_saturates_exactly_where_python_is_out_of_range(steps):
    network = make_stream_network(guarded=False)[0]
    plan = replace(quantize(network).plan, steps=steps)
    encoder, ranges = (
        IntNetworkBuilder(network)(plan).encoder,
        Ranges.from_features(network.features, plan.headroom),
    )
    assert encoder.can_saturate.sum() >= 3
    for index, limit, shift in product(
        np.flatnonzero(encoder.can_saturate), encoder.limits, (-1, 0, 1)
    ):
        values = encoder.origin.copy()
        values[index] = limit[index] + shift
        lower_bound, upper_bound = network.windows.units[index].bounds
        x, status = encoder.rescale(values[None])
        if lower_bound <= values[index] <= upper_bound:
            assert (status == 0) == ranges.contains(values).all() and np.abs(x).max() < 2**15


def test_accessors_report_the_newest_window_and_excess_frames_are_refused(tmp_path):
    network, recordings = make_stream_network(guarded=False)
    samples = np.vstack([recordings[1][:60], 30 * recordings[1][:40], recordings[0][:60]])
    counts = network.windows.convert_to_counts(samples)
    main = f"""#include <stdio.h>
        #include "model.h"
        static const int16_t frames[] = {{{", ".join(map(str, counts.ravel()))}}};
        int main(void) {{
            int32_t scores[MODEL_N_OUTPUTS];
            model_stream stream;
            model_input x;
            model_stream_init(&stream);
            if (model_stream_get_class(&stream) != MODEL_NOT_READY) return 1;
            if (model_stream_get_status(&stream) != MODEL_NOT_READY) return 2;
            for (int t = 0; t < {len(counts)}; t += MODEL_HOP) {{
                const int16_t *hop = &frames[t * MODEL_N_CHANNELS];
                if (model_stream_push(&stream, hop, MODEL_HOP + 1, scores) != -32) return 3;
                const int result = model_stream_push(&stream, hop, MODEL_HOP, scores);
                if (result == MODEL_NOT_READY) continue;
                model_stream_get_input(&stream, &x);
                printf("%d %d %d %d ", result, model_stream_get_status(&stream),
                    model_stream_get_class(&stream), model_predict(&x, scores));
            }}
            return 0;
        }}"""
    output = run_program(build_program(tmp_path, main, sd.export(network, "c", tmp_path)))
    results, statuses, classes, repeated = np.array(output.split(), int).reshape(-1, 4).T
    is_saturated = network.is_out_of_range(samples)
    assert 0 < is_saturated.sum() < len(is_saturated)
    assert statuses.tolist() == (-8 * is_saturated).tolist()
    assert results.tolist() == np.where(is_saturated, -8, classes).tolist()
    assert (
        classes.tolist()
        == repeated.tolist()
        == run_stream(quantize(network), counts).index.tolist()
    )


@pytest.mark.parametrize("kind", ["logarithm", "clip and scale"])
def test_preprocessing_steps_can_follow_a_window(kind, tmp_path):
    require_program("gcc")
    network, recordings = make_stream_network(guarded=False)
    windows, is_scaled = network.windows, np.array([True, False, True, True])
    steps = {
        "logarithm": [Logarithm(np.array([1.0, 0, 0, 0.5]))],
        "clip and scale": [
            Clip(np.array([0, -300, 0, 1]), np.array([4000, 300, 600, 9])),
            RowScaling("total", is_scaled, is_scaled, np.ones(4, bool)),
        ],
    }[kind]
    X = np.concatenate([windows.cut(recording)[0] for recording in recordings])
    network = make_linear_network((windows, *steps), X, guarded=False)
    verdict = verify_export(network, tmp_path, recordings=recordings)
    assert not any(stage.failure for stage in verdict.stages)
    assert verdict.out_of_range_count == 0 and any(stage.is_bit_exact for stage in verdict.stages)
    source = sd.export(network, "c", tmp_path)
    run_command(
        [require_program("gcc"), *WARNINGS, "-std=c99", "-fsyntax-only", source], "compiling"
    )


def test_count_offsets_reach_the_header_the_manifest_and_the_graph(tmp_path):
    network, recordings = make_stream_network(guarded=False)
    offsets = np.array([20_000, 0, -3, 0])
    windows = replace(network.windows, count_offsets=offsets)
    shifted = replace(network, preprocessing=(windows, *network.preprocessing[1:]))
    samples = recordings[1] + offsets
    np.testing.assert_array_equal(shifted.scores(samples), network.scores(recordings[1]))
    header = sd.export(shifted, "c", tmp_path).with_suffix(".h").read_text()
    assert "MODEL_COUNT_OFFSETS {20000.0f, 0.0f, -3.0f, 0.0f}" in header
    assert "MODEL_COUNT_SCALES" in header and "COUNTS_PER_UNIT" not in header
    manifest = json.loads((tmp_path / "model.manifest.json").read_text())
    assert manifest["count_offsets"] == offsets.tolist()
    session = onnxruntime.InferenceSession(sd.export(shifted, "onnx", tmp_path))
    (probabilities,) = session.run(["probabilities"], {"X": windows.cut(samples)[0]})
    np.testing.assert_allclose(probabilities, shifted.predict_proba(samples), atol=1e-5)
