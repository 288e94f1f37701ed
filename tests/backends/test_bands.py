"""Band-energy features against SciPy's filters, and their compiled C against the simulator."""

import re
from dataclasses import replace

import cv2
import numpy as np
import onnxruntime
import pytest
from compiled import STRICT
from deployed import make_linear_network, make_stream_network
from scipy.signal import lfilter
from streams import EXTREMES, assert_bit_exact, make_mixed_network
from support import require_program

import sparsedeploy as sd
from sparsedeploy.backends.c.bands import plan_band_loops
from sparsedeploy.estimators.windows.bands import BandSampler, compute_band, design_kernel
from sparsedeploy.estimators.windows.sampling import FeatureSampler
from sparsedeploy.estimators.windows.vectors import VectorSampler
from sparsedeploy.network.preprocessing.band_features import (
    BandFeature,
    find_passband,
    make_input_taps,
)
from sparsedeploy.network.preprocessing.windows import Windows, transpose_to_channel_major
from sparsedeploy.verification.cost import measure_network
from sparsedeploy.verification.toolchains import compile_object, run_command


def make_band_windows(window, hop, channel_count, tap_feature_count=3, **fields):
    """One band of each shape that fits, their mutations, and some features that are not bands."""
    random = np.random.default_rng([window, hop])
    X = random.normal(50, random.uniform(20, 400, (30, 1, 1)), (30, window, channel_count)).round()
    windows = Windows(tuple("abcd"[:channel_count]), window, hop, np.ones(channel_count), **fields)
    counts = transpose_to_channel_major(windows.convert_to_counts(X))
    sampler, tap_sampler = (
        sampler_type(counts, hop, range(channel_count), random)
        for sampler_type in (BandSampler, FeatureSampler)
    )
    bands = {band.shape: band for band in (sampler.sample_feature() for _ in range(200))}
    features = [*bands.values(), *map(sampler.mutate_feature, bands.values())]
    others = (tap_sampler.sample_feature() for _ in range(50))
    features += [feature for feature in others if feature.max_lag < 16][:tap_feature_count]
    return replace(windows, units=tuple(dict.fromkeys(features))), X


def test_bands_match_scipy_filters():
    windows, X = make_band_windows(2000, 1000, 2, tap_feature_count=0)
    X[0] = np.random.default_rng(0).choice(EXTREMES, X.shape[1:])
    counts = transpose_to_channel_major(windows.convert_to_counts(X))
    assert len({band.shape for band in windows.units}) == 10
    for band, actual in zip(windows.units, windows(X).T, strict=True):
        x, (length, decimation, lag) = X[:, :, band.channel], band.shape
        x = np.abs(x - np.roll(x, lag, axis=1)) if lag else x
        impulse_response = np.zeros(length * decimation)
        impulse_response[::decimation] = [*-np.array(band.weights), *band.weights[::-1]]
        outputs = lfilter(impulse_response, 1, lfilter(np.ones(decimation), 1, x))
        v = outputs[:, band.get_window_times(windows.hop)] // (4 * length * decimation)
        expected = 256 * np.log2(1 + np.maximum(v, -v - 1).sum(axis=1))
        assert (actual <= expected).all() and (actual > expected - 23.1).all()  # chords of log2
        np.testing.assert_array_equal(compute_band(band, counts, windows.hop), actual)


def test_description_gives_the_passband_in_hertz():
    band = BandFeature("magnitude", make_input_taps(0, 0), 63, 4000, 4)
    band = replace(band, weights=design_kernel(64, 8))
    windows = Windows(("mic",), 4000, 4000, [1], (band,), 8000)
    assert windows.unit_names[0].startswith("log magnitude of mic at 914 to 1,090 Hz (64 taps)")
    frequencies = np.array([1003, 914, 1090, 2003])[:, None, None]
    tones = 9000 + 8000 * np.sin(2 * np.pi * frequencies / 8000 * np.arange(4000)[:, None])
    decibels = 20 * np.log10(2) * windows(tones)[:, 0] / 256
    assert decibels[1:3] - decibels[0] == pytest.approx([-3, -3], abs=0.6)
    assert decibels[3] - decibels[0] < -40


@pytest.mark.parametrize(
    ("window", "hop", "channel_count", "max_ram", "core"),
    [
        (900, 900, 1, None, "m4"),
        (300, 201, 1, 600, "m4"),  # in segments, and a window ends within a hop
        (130, 100, 3, None, "m0plus"),
        (1500, 1000, 2, 100, None),
        (52, 26, 4, None, None),
        (400, 700, 1, 1000, None),  # some samples are in no window
    ],
)
def test_c_is_bit_exact(window, hop, channel_count, max_ram, core):
    windows, X = make_band_windows(window, hop, channel_count, hop % 3, max_ram=max_ram)
    assert windows.has_bands and windows.buffer_length
    assert_bit_exact(make_linear_network((windows,), X), core)


def make_overlapping_bands(channel_count, parity, max_ram=None):
    """For each shape, bands of one channel whose times partly coincide, at two strides."""
    shapes = [(64, 1, 0, 4), (8, 1, 0, 2), (8, 1, 1, 2), (8, 2, 0, 4), (32, 16, 0, 32)]
    shapes += [(32, 4, 1, 8), (16, 4, 2, 2), (8, 32, 3, 32)]
    spans = [(574, 1700, 1), (638, 1800, 1), (638, 1750, 4)]
    units = tuple(
        BandFeature(
            "magnitude",
            make_input_taps(channel_count - 1, lag),
            start + parity,
            stop,
            stride * factor,
            weights=design_kernel(length, 1 + k / 2),
            decimation=decimation,
        )
        for length, decimation, lag, stride in shapes
        for k, (start, stop, factor) in enumerate(spans)
    )
    channels, random = tuple("abc"[:channel_count]), np.random.default_rng(0)
    X = random.normal(50, random.uniform(20, 400, (30, 1, 1)), (30, 1800, channel_count)).round()
    return Windows(channels, 1800, 1800, np.ones(channel_count), units, max_ram=max_ram), X


@pytest.mark.parametrize(
    ("channel_count", "parity", "max_ram", "core"),
    [
        (1, 1, None, "m4"),
        (1, 0, 2000, "m4"),
        (3, 1, None, "m4"),
        (2, 1, 4000, None),
        (1, 1, None, "m0plus"),
    ],
)
def test_bands_that_share_loads_are_bit_exact(channel_count, parity, max_ram, core):
    windows, X = make_overlapping_bands(channel_count, parity, max_ram)
    loops = plan_band_loops(windows.units, channel_count)
    forms = {(loop.kernel_count, loop.reuses_sums, loop.shape.decimation > 1) for loop in loops}
    assert len(forms) == 6
    network = make_linear_network((windows,), X, guarded=False)
    extremes = np.random.default_rng(0).choice(EXTREMES, X.shape[1:])
    assert_bit_exact(network, core, [np.int16(np.vstack([X[0], extremes]))])


def test_two_bands_with_the_same_times_take_fewer_cycles():
    require_program("arm-none-eabi-gcc")
    windows, X = make_overlapping_bands(2, 1)
    first, second = windows.units[:2]
    cycles = []
    for shift in (0, 2):
        units = first, replace(second, start=first.start + shift, stop=first.stop + shift)
        network = make_linear_network((replace(windows, units=units),), X, guarded=False)
        cycles.append(measure_network(network, "m4", entries=["stream"]).max_cost.cycles)
    assert cycles[0] < 0.75 * cycles[1]


@pytest.mark.parametrize("seed", range(5))
def test_tables_have_each_time_of_each_band_once(seed):
    random, taps = np.random.default_rng(seed), make_input_taps(0, 0)
    bands = [
        BandFeature(
            "magnitude", taps, 16 * start + 63, 16 * start + 64 + length, 2**bits, weights=(1,) * 32
        )
        for start, length, bits in random.integers([0, 0, 1], [40, 2000, 6], (12, 3)).tolist()
    ]
    loops, times = plan_band_loops(bands, 1), [[] for _ in bands]
    for start, stop, bits, _, *pairs in (row for loop in loops for row in loop.table):
        for index in pairs[1::2]:
            times[index] += range(start, stop, 2**bits)
    assert loops[-1].kernel_count == 2
    assert list(map(sorted, times)) == [list(band.times) for band in bands]


@pytest.mark.parametrize("core", [None, "m4"])
def test_largest_band_does_not_overflow(core):
    """Every output of a square wave at the limits of int16 has the maximum magnitude."""
    hop = 4096
    band = BandFeature("magnitude", make_input_taps(0, 0), 511, hop, 512, n_hops=4)
    band = replace(band, weights=(127,) * 16, decimation=16)
    windows = Windows(("a",), 4 * hop, hop, [1], (band,))
    square_wave = np.resize(np.repeat(EXTREMES, 256), (windows.window, 1)).astype(np.int16)
    (value,) = windows(square_wave[None])[0]
    assert (
        value == 256 * 24 + 251
    )  # 32 outputs of 127 * 65535 / 8 sum to 2**24 * (1 + 251.99 / 256)
    assert value <= band.bounds[1]
    X = square_wave * np.linspace(0.1, 1, 10)[:, None, None]
    assert_bit_exact(make_linear_network((windows,), X, guarded=False), core, [square_wave])


def test_onnx_and_the_model_file_preserve_the_probabilities(tmp_path):
    windows, X = make_band_windows(1600, 800, 2)
    X[0], X[1] = np.random.default_rng(0).choice(EXTREMES, X.shape[1:]), 0
    network = make_linear_network((windows,), X, guarded=False)
    sd.save(network, tmp_path / "model.json")
    assert sd.load(tmp_path / "model.json").windows.units == windows.units
    session = onnxruntime.InferenceSession(sd.export(network, "onnx", tmp_path))
    (probabilities,) = session.run(["probabilities"], {"X": np.float32(X)})
    np.testing.assert_allclose(probabilities, network.predict_proba(X), atol=1e-5)


@pytest.mark.parametrize(
    "fields",
    [
        {"weights": (128, 0, 0, 0)},
        {"weights": (1, 2, 3)},
        {"decimation": 3},
        {"weights": (1,) * 32, "decimation": 16},
        {"stride": 3},
        {"start": 6, "first_hop": 1},
        {"start": 900, "stop": 2000, "stride": 1},
        {"taps": ((0, 0, 2),)},
        {"level": 1},
    ],
)
def test_invalid_bands_are_refused(fields):
    band = BandFeature("magnitude", make_input_taps(0, 0), 1500, 1600, 4, weights=(1, 2, 3, 4))
    Windows(("a",), 4000, 2000, [1], (band,))
    with pytest.raises(sd.InputError, match="invalid window feature"):
        Windows(("a",), 4000, 2000, [1], (replace(band, **fields),))


def test_training_finds_the_band_that_separates_two_tones_under_a_louder_one():
    random, y = np.random.default_rng(0), np.arange(120) % 2
    frequencies = 0.11 + 0.04 * y + random.uniform(-0.012, 0.012, 120)
    phases = 2 * np.pi * (np.outer(frequencies, np.arange(256)) + random.random((120, 1)))
    X = 150 * np.sin(phases) + random.normal(0, 50, phases.shape)
    X += 600 * np.sin(2 * np.pi * np.outer(random.uniform(0.25, 0.45, 120), np.arange(256)))
    model = sd.WindowClassifier(n_units=2, hop=256, random_state=0).fit(X[:80], y[:80])
    best = model.windows_.units[0]
    assert isinstance(best, BandFeature)
    low, high = find_passband(best.weights, best.decimation)
    assert (low < 0.11 < high) != (low < 0.15 < high)
    assert model.score(X[80:], y[80:]) >= 0.95


def test_envelope_band_measures_the_rate_of_impacts():
    """The spectra are equal: only the times of the bursts of noise differ."""
    random, y = np.random.default_rng(0), np.arange(120) % 2
    times = np.arange(2048) + random.integers(0, 1000, (120, 1))
    periods = np.where(y, 96, 120)[:, None]
    X = random.normal(0, 100, times.shape) * (1 + (times % periods < periods / 4))
    model = sd.WindowClassifier(n_units=2, hop=2048, random_state=0).fit(X[:80], y[:80])
    assert model.windows_.units[0].shape.envelope_lag
    assert model.score(X[80:], y[80:]) >= 0.95


def test_model_without_bands_has_none_of_their_code(tmp_path):
    source = sd.export(make_stream_network()[0], "c", tmp_path).read_text()
    assert not re.search("band|_filter|_norm", source)


@pytest.mark.parametrize("flags", [["-O0", "-ffixed-r9"], ["-Os", "-fno-omit-frame-pointer"]])
def test_bands_compile_without_warnings_when_optimized_for_size(flags, tmp_path):
    require_program("arm-none-eabi-gcc")
    windows, X = make_band_windows(2400, 2400, 1, tap_feature_count=0)
    source = sd.export(make_linear_network((windows,), X), "c", tmp_path, optimize="size")
    for core in ("m4", "m0plus"):
        assert compile_object(core, source, tmp_path, [*flags, *STRICT]).exists()


@pytest.mark.parametrize("channel_count", [1, 2])
@pytest.mark.parametrize("compiler", ["arm-none-eabi-gcc", "clang --target=arm-none-eabi"])
def test_shared_loads_fit_the_registers_of_a_debug_build(compiler, channel_count, tmp_path):
    program, *target = compiler.split()
    windows, X = make_overlapping_bands(channel_count, 1)
    source = sd.export(make_linear_network((windows,), X, guarded=False), "c", tmp_path)
    flags = [
        "-mcpu=cortex-m4",
        "-mthumb",
        "-ffreestanding",
        "-O0",
        "-ffixed-r9",
        "-Wall",
        "-Werror",
    ]
    run_command([require_program(program), *target, *flags, "-c", source], "compiling", tmp_path)
    assert (tmp_path / "model.o").exists()


def test_sampled_features_are_valid_and_have_distinct_names_for_any_geometry():
    random = np.random.default_rng(0)
    for window in np.geomspace(4, 32767, 40).astype(int).tolist():
        hop = int(np.clip(window * 2 ** random.uniform(-6, 0.5), window // 256 + 1, 32767))
        arguments = np.zeros((3, window, 1), np.int16), hop, [0], random
        samplers = [VectorSampler(*arguments, ((0, 1, 2),))]
        samplers += [sampler for sampler in [BandSampler(*arguments)] if sampler.shapes]
        for sampler in samplers:
            features = [sampler.sample_feature() for _ in range(10)]
            features += [sampler.mutate_feature(feature) for feature in 3 * features]
            windows = Windows(tuple("xyz"), window, hop, np.ones(3), tuple(set(features)), 100)
            assert len(set(windows.unit_names)) == windows.n_outputs


def test_plain_graph_runs_in_opencv(tmp_path):
    network, X = make_mixed_network()
    model = cv2.dnn.readNetFromONNX(sd.export(network, "onnx", tmp_path, plain=True))
    model.setInput(np.float32(X))
    np.testing.assert_allclose(model.forward("probabilities"), network.predict_proba(X), atol=1e-4)
