"""The tolerance on real rows, the bound that proves it, and sums driven to their limits."""

import subprocess
from dataclasses import replace

import numpy as np
import pytest
from compiled import (
    STRICT,
    assert_bit_exact,
    export_c,
    generate_edge_case_rows,
    get_sanitizer_command,
    run_on_device,
)
from networks import (
    EXAMPLES,
    fit_network,
    make_dense_network,
    make_ill_conditioned_table,
    make_regression,
    make_spectra,
    make_switch_network,
    set_positive_class,
    tighten_tolerance,
)
from support import get_shared_path, run_cli

import sparsedeploy as sd
from sparsedeploy.backends.c.library import ExportOptions, render_c_files
from sparsedeploy.backends.export import write_export_files
from sparsedeploy.fixed import probes, simulator
from sparsedeploy.fixed.dense import SUM_LIMITS, LayerFormat
from sparsedeploy.fixed.lookup import POLYNOMIAL_SPACING
from sparsedeploy.fixed.network import IntNetworkBuilder, QuantizationPlan
from sparsedeploy.fixed.proof import compute_error_bound
from sparsedeploy.fixed.quantize import quantize
from sparsedeploy.fixed.tolerance import compare_with_float, get_tolerances
from sparsedeploy.network.layers import Dense
from sparsedeploy.network.model import predict_values
from sparsedeploy.verification.execution import create_host_device
from sparsedeploy.verification.toolchains import run_command


def compute_relative_errors(fixed, X):
    """Return error / tolerance for each row in range, computed independently."""
    model = fixed.source
    errors = np.abs(
        simulator.simulate_values(fixed, X) - predict_values(model, X)
    ) / get_tolerances(model)
    return errors.max(axis=1)[~model.is_out_of_range(X)]


@pytest.mark.parametrize("model", ["linear", "log", "classes", "tanh", "relu"])
@pytest.mark.parametrize("kind", ["correlated", "drifting", "heavy-tailed"])
def test_an_export_meets_its_tolerance_on_real_rows(kind, model):
    """With calibration, on new rows too; without, on the training rows that it never saw."""
    for seed in range(4):
        X, y = make_ill_conditioned_table(kind, seed)
        network = fit_network(model, X[:300], y[:300], seed)
        calibrated = quantize(sd.calibrate(network, X[:300]))
        assert calibrated.evidence in ("proved", "training rows")
        assert not calibrated.source.is_out_of_range(X[:300]).any()
        assert compute_relative_errors(calibrated, X).max() <= 1
        assert (
            compute_relative_errors(calibrated, X[:300]).max()
            <= (compute_error_bound(calibrated) / get_tolerances(network)).max()
        )
        uncalibrated = quantize(network)
        assert uncalibrated.evidence in ("proved", "synthetic rows")
        assert compute_relative_errors(uncalibrated, X[:300]).max() <= 1


@pytest.mark.parametrize("example", [name for name in EXAMPLES if name != "soft-density"])
def test_no_row_within_the_training_ranges_exceeds_the_bound(example):
    fixed = quantize(sd.compact(EXAMPLES[example]()[0]))
    rows = np.vstack(
        [probes.generate_corner_rows(fixed.source), probes.generate_outlying_rows(fixed.source)]
    )
    assert (compare_with_float(fixed, rows).max_errors <= compute_error_bound(fixed)).all()


def test_a_linear_models_bound_is_nearly_reached():
    network, _ = make_dense_network(3, [3, 1], classes=False)
    fixed, features = quantize(network, tolerance=1e-3), network.features
    rows = np.random.default_rng(0).uniform(features.low, features.high, (50_000, 3))
    assert fixed.evidence == "proved"
    assert 0.6 < compare_with_float(fixed, rows).max_errors[0] / compute_error_bound(fixed)[0] <= 1


def test_inputs_are_wide_only_where_16_bits_fail():
    X, y = make_spectra(0)
    y = y + np.random.default_rng(0).normal(0, 0.01, len(y))
    precise = quantize(sd.calibrate(fit_network("linear", X, y), X))
    rough = quantize(sd.calibrate(fit_network("linear", X[:, ::20], y), X[:, ::20]))
    assert (precise.inputs.bits, rough.inputs.bits) == (32, 16)
    assert compute_relative_errors(precise, X).max() <= 1


@pytest.mark.parametrize("rule", ["hard", "soft"])
@pytest.mark.parametrize("gate", ["dense", "density"])
def test_clusters_work_on_wide_inputs(gate, rule, tmp_path):
    network, X = make_switch_network(0, 8, 3, 1, gate, rule)
    max_error = 1e-5 * network.head.spread[0]
    if rule == "soft":  # The cluster memberships have 15 bits, and an error of at most 2e-4.
        max_error += (
            2e-4 * np.ptp(network.switch.stacked_experts(network.transform(X)), axis=1).max()
        )
    forms = (LayerFormat(32, 64, input_bits=32),) * 2
    fixed = IntNetworkBuilder(network)(QuantizationPlan(4.0, "free", forms, POLYNOMIAL_SPACING))
    assert compare_with_float(fixed, X).max_errors[0] <= max_error
    assert (simulator.run_network(fixed, X).index == network.predict_cluster(X)).all()
    if rule == "hard":
        export = export_c(tighten_tolerance((network, X))[0], tmp_path)
        assert export.network.inputs.bits == 32
        rows = generate_edge_case_rows(export)
        assert_bit_exact(
            export,
            rows,
            run_on_device(
                create_host_device(export, [*get_sanitizer_command("gcc"), *STRICT]), export, rows
            ),
        )


def test_cancelling_output_weights_select_the_polynomial_table():
    network, X = make_dense_network(0, [3, 2, 1], "tanh", classes=False)
    hidden = network.layers[0]
    twins = Dense(hidden.weights[:, :1] * [1, 1.0001], hidden.bias[[0, 0]], "tanh")
    network = make_regression(X, (twins, Dense([[1e4], [-1e4]], [0.0])))
    fixed = quantize(sd.calibrate(network, X))
    assert fixed.plan.knot_spacing == POLYNOMIAL_SPACING
    assert compute_relative_errors(fixed, X).max() <= 1


def test_calibration_stores_no_rows_and_is_invalidated_by_new_weights(tmp_path):
    network, X = EXAMPLES["sigmoid"]()
    sd.save(sd.calibrate(network, X), tmp_path / "model.json")
    loaded = sd.load(tmp_path / "model.json")
    assert len(str(loaded.calibration)) < 500
    assert quantize(loaded).evidence == "training rows"
    assert quantize(loaded, tolerance=1e-4).evidence == "synthetic rows"
    hidden, last = loaded.layers
    changed = replace(loaded, layers=(hidden, replace(last, weights=30 * last.weights)))
    assert quantize(changed).evidence == "synthetic rows"
    assert quantize(changed, X).evidence == "given rows"
    with pytest.raises(sd.InputError, match="calibration is damaged"):
        quantize(replace(loaded, calibration=loaded.calibration | {"plan": {"headroom": 4}}))


def test_tolerance_holds_on_rows_outside_the_search_subset():
    network, X = make_dense_network(0, [6, 1], classes=False)
    X = np.tile(X, (25, 1))
    X[1] = network.features.mean + 3.5 * np.ptp(X, axis=0) / 2
    loose = quantize(network, X[::3], tolerance=0.04)
    errors = compare_with_float(loose, X).errors[:, 0]
    max_error = 0.95 * errors[1]
    assert errors.argmax() == 1
    assert (
        compare_with_float(quantize(network, X, tolerance=max_error), X).max_errors[0] <= max_error
    )


def test_a_threshold_beside_a_training_row_keeps_its_label():
    network, X = make_dense_network(0, [20, 2])
    probabilities = network.predict_proba(X)[:, 1]
    for row in np.argsort(np.abs(probabilities - 0.4))[:8]:
        thresholded = set_positive_class(network, 1, probabilities[row] + 2e-4 * (-1) ** row)
        fixed = quantize(sd.calibrate(thresholded, X))
        assert (
            simulator.run_network(fixed, X).index
            == thresholded.head.decide_rows(network.predict_proba(X))
        ).all()


@pytest.mark.parametrize(
    ("activation", "form", "spacing"),
    [
        ("relu", LayerFormat(16, 32, input_bits=20), 0.25),
        ("relu", LayerFormat(16, 64, input_bits=24), 0.25),
        ("tanh", LayerFormat(16, 32), 0.25),
        ("relu", LayerFormat(32, 64, input_bits=32), POLYNOMIAL_SPACING),
        ("tanh", LayerFormat(32, 64, input_bits=32), POLYNOMIAL_SPACING),
    ],
)
def test_every_layer_reaches_its_bound_without_overflow(activation, form, spacing, tmp_path):
    """With weights of one sign, the largest inputs drive every layer's sums up together."""
    network, _ = make_dense_network(0, [9, 8, 7, 2], activation, classes=False)
    layers = [
        replace(item, weights=np.abs(item.weights), bias=0 * item.bias) for item in network.layers
    ]
    fixed = IntNetworkBuilder(replace(network, layers=tuple(layers)))(
        QuantizationPlan(4.0, "free", (form,) * 3, spacing)
    )
    bits = fixed.inputs.bits
    ends = np.repeat([[2 ** (bits - 1) - 1], [-(2 ** (bits - 1))]], 9, axis=1)

    values = ends
    for layer in fixed.layers:
        sums = values.astype(object) @ layer.weights.astype(object) + layer.bias  # cannot wrap
        assert (np.abs(sums) <= layer.sum_bound * (1 + 1e-12)).all()
        assert np.abs(sums).max() > 0.8 * layer.sum_bound.max()
        assert np.abs(sums).max() < SUM_LIMITS[layer.sum_bits]
        values = layer(values)

    files = render_c_files(fixed, "model", ExportOptions())
    write_export_files(tmp_path, {path: text.encode() for path, text in files.items()})
    (tmp_path / "main.c").write_text(f"""#include <stdio.h>
        #include "src/model.c"
        int main(void) {{
            for (int end = 0; end < 2; end++) {{
                model_input x;
                int32_t scores[2];
                for (unsigned i = 0; i < sizeof x.values / sizeof x.values[0]; i++)
                    x.values[i] = end ? INT{bits}_MIN : INT{bits}_MAX;
                model_predict(&x, scores);
                printf("%ld %ld ", (long)scores[0], (long)scores[1]);
            }}
        }}""")
    run_command([*get_sanitizer_command("gcc"), tmp_path / "main.c", "-o", tmp_path / "main"], "cc")
    output = subprocess.run([tmp_path / "main"], capture_output=True, check=True).stdout
    assert list(map(int, output.split())) == values.ravel().tolist()


@pytest.mark.parametrize(
    ("table", "options"),
    [
        ("spectra.csv", ["--label", "fat", "--model", "spls"]),
        ("drift.csv", ["--label", "y", "--model", "lasso"]),
    ],
)
def test_spectra_and_drifting_sensors_export_as_trained(table, options, tmp_path, capsys):
    path, model = get_shared_path(f"cases/models/{table}"), tmp_path / "model.json"
    assert run_cli(capsys, "train", path, *options, "--jobs", 1, "-o", model)[0] == 0
    network = sd.load(model)
    X = network.source.select(sd.read_table(path, label=options[1]).X)
    assert compute_relative_errors(quantize(network), X).max() <= 1
