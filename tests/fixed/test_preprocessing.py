"""The integer preprocessing against float64, and the compiled C against the simulator."""

from dataclasses import replace

import numpy as np
import pytest
from compiled import STRICT, export_c, get_sanitizer_command
from networks import (
    make_counts_network,
    make_dense_network,
    make_derivative_elm,
    make_preprocessed_network,
    make_spectra,
    tighten_tolerance,
)
from support import require_program

import sparsedeploy as sd
from sparsedeploy.backends.c.index_map import IndexMap
from sparsedeploy.backends.onnx.precision import open_session, run_session, serialize_graph
from sparsedeploy.fixed import simulator, tolerance
from sparsedeploy.fixed.preprocessing.columns import IntClip, IntLogarithm
from sparsedeploy.fixed.preprocessing.floats import from_bits, to_bits
from sparsedeploy.fixed.preprocessing.rows import IntRowScaling
from sparsedeploy.fixed.quantize import quantize
from sparsedeploy.network.preprocessing.columns import NO_LIMIT, Clip, Indicators, Logarithm
from sparsedeploy.network.preprocessing.rows import RowScaling
from sparsedeploy.verification import bit_exact, execution
from sparsedeploy.verification.toolchains import compile_object, link_image, run_command


def build_log_snv_model():
    """Four members scale a fifth column too, and a sixth passes through."""
    X, index = make_spectra(1, 6)[0], np.arange(6)
    snv = RowScaling("snv", index < 4, index < 5, index > 0)
    return make_preprocessed_network((Logarithm(np.full(6, 0.01)), snv), X, missing=(0.0,))


def build_clip_model():
    """Columns with both limits, with one, and with none."""
    X = np.random.default_rng(0).normal(size=(200, 5))
    lower, upper = [-1, -NO_LIMIT, 0.5, -NO_LIMIT, -2], [1, 0, NO_LIMIT, NO_LIMIT, -0.5]
    return make_preprocessed_network((Clip(lower, upper),), X)


def build_sentinel_model():
    """The sentinel 0 is also the code of the first level of the category x1."""
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(5, 1, 200), rng.integers(3, size=200)]
    indicators = Indicators(2, [0, 1, 1], [-1, 0, 2])
    return make_preprocessed_network(
        (indicators,), X, missing=(0.0,), levels={"x1": ("a", "b", "c")}
    )


MODELS = {
    "plain": lambda: make_dense_network(0, [7, 2], classes=False),
    "plain-wide": lambda: tighten_tolerance(make_dense_network(0, [7, 2], classes=False)),
    "clip": build_clip_model,
    "counts": make_counts_network,
    "sentinel": build_sentinel_model,
    "log-snv": build_log_snv_model,
    "derivative-elm": make_derivative_elm,
}


def test_integer_clipping_equals_float32_clipping():
    bits = np.random.default_rng(0).integers(0, 2**32, (20_000, 4))
    bits = bits[np.isfinite(from_bits(bits)).all(axis=1)]
    lower, upper = np.float32([[-3.5, 0, 1e-3, -NO_LIMIT], [-1e-9, 0, NO_LIMIT, 7]])
    actual = from_bits(IntClip(Clip(lower, upper))(bits))
    np.testing.assert_array_equal(actual, np.clip(from_bits(bits), lower, upper))


def test_the_logarithm_is_within_its_bound_for_floats_of_every_size():
    step, random = IntLogarithm(Logarithm([1e-38])), np.random.default_rng(0)
    ends = 0x3F800000 + (np.arange(17) << 19) + np.array([[-1], [0]])
    bits = np.r_[random.integers(2**23, 0x7F800000, 200_000), ends.ravel()][:, None]
    bits[::2] = bits[::2] % 2**24 + 0x3F000000  # near 1, where rounding the result hides nothing
    expected = np.log(from_bits(bits).astype(np.float64))
    errors = np.abs(from_bits(step(bits)) - expected) - np.abs(expected) * 2.0**-24
    assert errors.max() + 2.0**-24 <= step.accuracy


@pytest.mark.parametrize("width", [2, 5, 64, 65, 3000])
@pytest.mark.parametrize("method", ["snv", "total"])
def test_row_scaling_is_as_precise_as_its_float32_inputs_at_any_scale(method, width):
    random, step = np.random.default_rng(width), RowScaling(method, *np.ones((3, width), bool))
    X = random.lognormal(0, random.choice([0.01, 0.3, 2], (60, 1)), (60, width))
    X = (X * 10 ** random.uniform(-30, 30, (60, 1))).astype(np.float32)
    X[::3].sort(axis=1)  # so that the largest exponent keeps rising
    X[:2] = [[0], [7]]
    exact = X.astype(np.float64)
    errors = np.abs(from_bits(IntRowScaling(step)(to_bits(X))) - step(exact))
    if method == "total":
        assert (errors <= 5e-7 * step(exact)).all()
    else:
        last_bit = exact[2:].max(axis=1) / exact[2:].std(axis=1, ddof=1) * 2.0**-24
        assert not errors[:2].any()
        assert (errors[2:].max(axis=1) <= 6 * last_bit).all()


def make_edge_case_rows(network, X):
    """Real rows, rescaled and damaged; rows of special values; and arbitrary bits."""
    random, width = np.random.default_rng(0), X.shape[1]
    special = [np.nan, np.inf, -np.inf, 0, -0.0, 1e-42, 3.4e38, -3.4e38, -200, 0.5, 1, 2, 3, -1]
    damaged = np.where(
        random.random((60, width)) < 0.1, random.choice(special, (60, width)), X[:60]
    )
    rescaled = X[:30] * 10 ** random.uniform(-38, 30, (30, 1))
    rows = [X[:20], damaged, rescaled, np.repeat(special, width).reshape(-1, width)]
    rows.append(random.choice([-3.4e38, 3.4e38], (8, width)))  # the very bounds of the sums
    bits = random.integers(0, 2**32, (20, width), dtype=np.uint32).view(np.float32)
    return np.vstack([np.vstack(rows).astype(np.float32), bits])


@pytest.mark.parametrize("model", MODELS)
def test_the_c_gives_the_simulators_bits_without_overflow(model, tmp_path):
    network, X = MODELS[model]()
    export, model_index = export_c(sd.calibrate(network, X), tmp_path), list(MODELS).index(model)
    fixed, rows = export.network, make_edge_case_rows(network, X)
    assert (
        tolerance.compare_with_float(fixed, X).max_errors <= tolerance.get_tolerances(network)
    ).all()
    tried = [bit_exact.build_float_case(fixed, rows)]
    finite = np.nan_to_num(rows[:-20].clip(-1e10, 1e10))
    tried += [bit_exact.build_integer_case(fixed, finite, decimals) for decimals in (0, 3, 9, 10)]
    require_program("arm-none-eabi-gcc")
    devices = [
        execution.create_host_device(export, [*get_sanitizer_command("gcc"), *STRICT]),
        execution.create_emulated_device(
            export, "m0plus", [["-O2", "-Os", "-O0"][model_index % 3], *STRICT]
        ),
        execution.create_emulated_device(export, "m4", ["-O2", *STRICT]),
    ]
    assert [bit_exact.run_cases(fixed, tried, device)[1] for device in devices] == [None] * 3


@pytest.mark.parametrize("model", ["plain", "counts", "log-snv"])
def test_the_encoders_link_no_library(model, tmp_path):
    require_program("arm-none-eabi-gcc")
    compiled = compile_object("m0plus", export_c(MODELS[model]()[0], tmp_path).source, tmp_path)
    for function in ("model_encode", "model_encode_int"):
        linked = run_command(
            ["arm-none-eabi-nm", link_image("m0plus", [compiled], function, tmp_path)], "nm"
        )
        assert function in linked
        assert "__aeabi" not in linked


@pytest.mark.parametrize("model", MODELS)
def test_python_flags_the_rows_that_the_c_flags(model):
    network, X = MODELS[model]()
    random = np.random.default_rng(1)
    moved = X + (X - X.mean(axis=0)) * random.uniform(0, 8, (len(X), 1))
    rows = np.vstack([moved.astype(np.float32), make_edge_case_rows(network, X)[:80]])
    flagged = tolerance.is_out_of_range(simulator.run_network(quantize(network), rows).status)
    assert 0.1 < flagged.mean() < 0.95
    np.testing.assert_array_equal(network.is_out_of_range(rows), flagged)


@pytest.mark.parametrize("headroom", [1, 4, 5.5, 1024])
@pytest.mark.parametrize("kind", ["shared steps", "free steps", "32 bits"])
def test_the_range_is_the_headroom_to_the_last_float(kind, headroom):
    network, X = make_dense_network(
        0, [6, 4, 1], "relu", classes=False, exact=kind == "shared steps"
    )
    X[0, 0] += 40 * X[:, 0].std()  # so that the columns' ranges differ, in standard deviations
    network = replace(network, preprocessing=(network.features.from_data(X),))
    fixed = quantize(
        network, tolerance=1e-5 * headroom if kind == "32 bits" else 9, headroom=headroom
    )
    assert (fixed.plan.steps == "shared") == (kind == "shared steps")
    assert (fixed.inputs.bits == 32) == (kind == "32 bits")

    midpoint, half = (X.max(axis=0) + X.min(axis=0)) / 2, np.ptp(X, axis=0) / 2
    limits = np.array(fixed.encoder.limits)
    assert (np.abs(np.abs(limits - midpoint) / (headroom * half) - 1.005) < 0.005).all()
    for column, limit in np.ndindex(6, 2):
        rows = np.tile(midpoint, (5, 1)).astype(np.float32)
        near = np.float32(limits[limit, column]).view(np.int32) + np.arange(-2, 3, dtype=np.int32)
        rows[:, column] = near.view(np.float32)
        flagged = tolerance.is_out_of_range(fixed.encoder.encode(rows)[1])
        assert flagged[0] != flagged[-1]
        np.testing.assert_array_equal(network.is_out_of_range(rows, headroom), flagged)


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("model", ["clip", "sentinel"])
def test_the_onnx_graph_clips_and_imputes_like_the_network(model, plain):
    network, X = MODELS[model]()
    X[:3, 0] = 0, 65535 * (model == "clip"), -1e9 * (model == "clip")
    actual = run_session(open_session(serialize_graph(network, "model", plain=plain)), X).values
    np.testing.assert_allclose(actual, network.scores(X), atol=1e-4)


def test_a_sentinel_does_not_erase_the_level_with_the_same_code():
    network, X = build_sentinel_model()
    rows = np.array([[5, 0], [0, 0]])
    expected = [[5, 1, 0], [np.median(X[:, 0]), 1, 0]]
    np.testing.assert_allclose(network.transform(rows), network.features(np.array(expected)))
    encoder = quantize(network).encoder
    assert encoder.encode(rows)[1].tolist() == [0, -1]
    assert encoder.encode_integers(rows, 0)[1].tolist() == [0, -1]


def test_missing_values_saturation_and_bad_decimals_have_their_own_statuses():
    network, X = make_dense_network(0, [6, 2])
    encoder = quantize(network).encoder
    x, status = encoder.encode(X[0] + np.array([[0], [np.nan], [1e9], [-np.inf]]))
    assert status.tolist() == [0, -1, -2, -2]
    expected = [X[0], np.median(X, axis=0), *encoder.limits[::-1]]
    assert (np.abs(encoder.raw.dequantize(x) - expected) <= encoder.raw.scale).all()
    medians, status = encoder.encode_integers(np.ones((1, 6), np.int32), 10)
    assert status.tolist() == [-4]
    np.testing.assert_array_equal(medians[0], x[1])


@pytest.mark.parametrize("decimals", [0, 2])
def test_readings_give_the_features_of_their_floats_and_an_unseen_level_is_flagged(decimals):
    network, X = make_counts_network()
    X = X.round(decimals)
    X[:4, 12] = [3, -1, 2**20, -200]
    encoder = quantize(network).encoder
    x, status = encoder.encode_integers(np.rint(X * 10**decimals).astype(np.int32), decimals)
    assert status.tolist() == [-2, -2, -2, -1] + [0] * (len(X) - 4)
    assert np.abs(x - encoder.encode(X)[0]).max() <= 1


@pytest.mark.parametrize("values", [[4], [7, 7, 7], [2, 3, 4, 9, 10, 0, 0], [0, 1, 1, 2, 3]])
def test_a_lookup_in_pieces_gives_its_values(values):
    pieces = IndexMap(np.array(values)).pieces
    actual = [
        next(p.offset + p.slope * i for p in pieces if i < p.stop) for i in range(len(values))
    ]
    assert actual == values
