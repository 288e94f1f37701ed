"""The C adapter: against the simulator and float64, under sanitizers, and its cost."""

import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from adaptive import make_user, make_users, train_stream_model, train_table_model
from backends.test_misra import list_undocumented_violations
from compiled import STRICT, export_c, get_sanitizer_command
from deployed import build_program, make_stream_network, make_table_network, run_program
from support import ROOT, require_program

import sparsedeploy as sd
from sparsedeploy.fixed import simulator
from sparsedeploy.fixed.quantize import quantize
from sparsedeploy.network.adaptation import adapt_to_examples, assign_classes
from sparsedeploy.network.adapter import Adapter, Discriminant
from sparsedeploy.network.heads import ClassificationHead
from sparsedeploy.network.preprocessing.features import Features
from sparsedeploy.verification.adapter import build_adapter_case, build_adapter_cases
from sparsedeploy.verification.bit_exact import build_synthetic_cases, run_cases
from sparsedeploy.verification.cost import measure_network
from sparsedeploy.verification.entries import STREAM_ENTRIES
from sparsedeploy.verification.execution import create_emulated_device, create_host_device
from sparsedeploy.verification.toolchains import get_program_name, run_command


def make_discriminant_network(feature_count, class_count, precision_scale=1.0):
    random = np.random.default_rng(0)
    X, factor = random.normal(size=(200, feature_count)), random.normal(size=(feature_count, 64))
    precision = precision_scale * factor @ factor.T / 64
    discriminant = Discriminant(np.arange(feature_count), precision, np.zeros(class_count), 2.0)
    adapter = Adapter(random.normal(0, 0.4, (class_count, feature_count)), 0.8, 1, 0, discriminant)
    features = Features.from_data(X, tuple(f"x{index}" for index in range(feature_count)))
    head = ClassificationHead("y", tuple(range(class_count)))
    return sd.Network((features,), (adapter.build_layer(),), head, adapter=adapter)


def add_baseline_adapter(network):
    network = sd.compact(network)
    return replace(network, adapter=Adapter(np.full((1, network.features.n_outputs), 0.1), 1.0))


EXPORTS = {
    "table": (train_table_model, {}),
    "stream": (lambda: train_stream_model()[0], {}),
    "one feature": (lambda: make_discriminant_network(1, 2), {}),
    "32-bit inputs": (lambda: make_discriminant_network(5, 3, 2000), {"tolerance": 4e-4}),
    "baseline": (lambda: add_baseline_adapter(make_stream_network(n_classes=0)[0]), {}),
    "32-bit baseline": (
        lambda: add_baseline_adapter(make_table_network(n_classes=0)[0]),
        {"tolerance": 2e-5},
    ),
}


@pytest.fixture(scope="module")
def get_export(tmp_path_factory):
    @cache
    def export_once(kind, **options):
        make_network, defaults = EXPORTS[kind]
        export = export_c(make_network(), tmp_path_factory.mktemp("c"), **defaults, **options)
        assert (export.network.inputs.bits == 32) == kind.startswith("32-bit")
        return export

    return export_once


def list_mismatches(device, cases):
    replies = device([case.requests[0] for case in cases], len(cases))
    return [
        name
        for case, reply in zip(cases, replies, strict=True)
        for name in case.find_mismatches([reply])
    ]


@pytest.mark.parametrize("kind", EXPORTS)
def test_long_extreme_sequences_are_bit_exact_under_sanitizers(kind, get_export, tmp_path):
    export, random = get_export(kind), np.random.default_rng(0)
    fixed, limit = export.network, 2 ** (export.network.inputs.bits - 1)
    # Runs of one corner drive a shift to its limit, and the next corner reverses it.
    corners = random.choice([-limit, limit - 1], (12, len(fixed.inputs.scale)))
    examples, classes = corners.repeat(100, axis=0), np.arange(1200) // 200
    probes = random.permutation(examples)
    extreme = build_adapter_case(fixed, examples, classes % fixed.adapter.class_count, probes)
    damaged = np.arange(fixed.adapter.state_size)
    every_byte = build_adapter_case(fixed, examples[damaged], 0 * damaged, probes, damaged)
    device = create_host_device(export, get_sanitizer_command("gcc"))
    assert list_mismatches(device, [*build_adapter_cases(fixed), extreme, every_byte]) == []
    command = [require_program("gcc"), *STRICT, "-c", export.source, "-o", tmp_path / "model.o"]
    run_command(command, "compiling")


@pytest.mark.parametrize(
    ("core", "level"),
    [("m4", "-O0"), ("m4", "-O2"), ("m4", "-Os"), ("m0plus", "-O2"), ("rv32imc", "-O2")],
)
@pytest.mark.parametrize("kind", ["table", "32-bit inputs", "32-bit baseline"])
def test_every_core_is_bit_exact(kind, core, level, get_export):
    require_program(get_program_name(core, "gcc"))
    export = get_export(kind)
    device = create_emulated_device(export, core, [level])
    assert list_mismatches(device, build_adapter_cases(export.network)) == []


@pytest.mark.parametrize(
    "command",
    [
        ["avr-gcc", "-mmcu=atmega328p", "-Os"],
        ["clang", "--target=arm-none-eabi", "-mcpu=cortex-m4", "-ffreestanding", "-O0"],
        ["clang", "--target=arm-none-eabi", "-mcpu=cortex-m4", "-ffreestanding", "-O2"],
    ],
)
def test_other_compilers_accept_the_adapter(command, get_export, tmp_path):
    options = [*command[1:], "-Wall", "-Wextra", "-Werror", "-c", "-o", tmp_path / "model.o"]
    run_command([require_program(command[0]), *options, get_export("stream").source], "compiling")


@pytest.mark.parametrize("kind", ["table", "stream", "32-bit inputs", "32-bit baseline"])
def test_the_portable_form_has_only_the_documented_misra_deviations(kind, get_export):
    assert list_undocumented_violations(get_export(kind, core="portable").source) == []


@pytest.mark.parametrize(
    ("old", "new", "function"),
    [
        (r"\* rate\) \+ 16384", "* rate) + 0", "adapter_add_example"),
        (r"sum \+= offset\[0\];", "sum -= 9 * offset[0];", "adapter_is_unknown"),
        (r"stream->adapter = adapter;", "stream->adapter = 0;", "stream_set_adapter"),
    ],
)
def test_verify_names_a_changed_function(old, new, function, tmp_path):
    network = train_stream_model()[0]
    export = export_c(network, tmp_path, core="portable")
    export.source.write_text(re.sub(old, new, export.source.read_text()))
    device = create_host_device(export, [require_program("gcc")])
    assert (
        run_cases(export.network, build_synthetic_cases(export.network)[:1], device)[1] == function
    )


@pytest.mark.parametrize("user_deviation", [1.2, 4])
@pytest.mark.parametrize("example_count", [3, 25, 500])
def test_the_device_learns_what_the_pc_learns(example_count, user_deviation):
    network = train_table_model()
    X, y = make_user(np.random.default_rng(1), 150, user_deviation, "new")
    named, class_indices = assign_classes(network, y[:example_count])
    adapted, fixed = adapt_to_examples(named, X[:example_count], class_indices), quantize(network)
    rows, state = network.source.select(X), fixed.adapter.create_state()
    for x, class_index in zip(fixed.encoder.encode(rows)[0], class_indices, strict=False):
        fixed.adapter.add_example(state, x, class_index)
    run = simulator.run_network(fixed, rows, state)
    assert np.abs(run.values - adapted.predict_proba(X)).max() < 0.01
    assert np.mean(run.unknown == adapted.is_unknown(X)) > 0.99


def test_a_baseline_on_the_device_equals_that_on_the_pc():
    network, X = make_table_network(n_classes=0)
    network = add_baseline_adapter(network)
    X = network.source.select(X)
    X = X[~network.is_out_of_range(X)]
    adapted, fixed = adapt_to_examples(network, X[:3], [0, 0, 0]), quantize(network)
    state = fixed.adapter.create_state()
    for x in fixed.encoder.encode(X[:3])[0]:
        fixed.adapter.add_example(state, x, 0)
    change = np.abs(adapted.scores(X) - network.scores(X)).max()
    errors = simulator.run_network(fixed, X, state).values - adapted.scores(X)
    assert np.abs(errors).max() < 0.05 * change


def test_the_state_of_another_model_is_invalid_but_not_that_of_another_build(tmp_path):
    sd.export(make_discriminant_network(4, 3), "c", tmp_path, "first")
    sd.export(make_discriminant_network(4, 3), "c", tmp_path / "b", "same", optimize="size")
    sd.export(make_discriminant_network(4, 3, 1.01), "c", tmp_path / "c", "other")
    main = """
        #include <stdio.h>
        #include <string.h>
        #include "../b/src/same.c"
        #include "../c/src/other.c"
        #include "first.h"
        int main(void) {
            first_adapter first; same_adapter same; other_adapter other; first_input x = {{9}};
            first_adapter_init(&first);
            first_adapter_add_example(&first, &x, 1);
            memcpy(&same, &first, sizeof first);
            memcpy(&other, &first, sizeof first);
            printf("%d %d", same_adapter_is_valid(&same), other_adapter_is_valid(&other));
            for (int erased = 0; erased < 256; erased += 255) {
                memset(&first, erased, sizeof first);
                printf(" %d", first_adapter_is_valid(&first));
            }
        }
    """
    assert run_program(build_program(tmp_path, main, tmp_path / "src" / "first.c")) == "1 0 0 0"


def test_cost_of_32_features_by_8_classes():
    require_program(get_program_name("m4", "gcc"))
    network = make_discriminant_network(32, 8)
    costs = measure_network(network, "m4").costs
    plain = measure_network(replace(network, adapter=None), "m4", None, ["predict"]).max_cost
    assert costs["predict"].cycles <= 1.2 * plain.cycles
    assert costs["add_example"].cycles < 10_000
    assert plain.ram + quantize(network).adapter.state_size <= costs["predict"].ram < 2048


def test_every_entry_point_of_a_stream_counts_the_adapter():
    require_program(get_program_name("m4", "gcc"))
    costs = measure_network(train_stream_model()[0], "m4").costs
    static_sizes = {costs[entry].ram - costs[entry].stack for entry in STREAM_ENTRIES}
    assert len(static_sizes) == 1


def test_a_budget_counts_the_adapter():
    require_program(get_program_name("m4", "gcc"))
    limit = measure_network(train_table_model(), "m4").max_cost.ram - 60
    network = sd.search(
        *make_users(8), adaptive=True, spare_classes=2, transform="none", max_ram=limit
    )
    assert measure_network(network, "m4").max_cost.ram <= limit
    assert len(network.inputs) < len(train_table_model().inputs)


def test_the_guides_firmware_learns_and_restores_its_state(tmp_path):
    network, tables = train_stream_model()
    firmware = re.search(r"```c\n(.*?)```", (ROOT / "docs/guides/adaptation.md").read_text(), re.S)
    main = firmware[1] + """
        #include <stdio.h>
        #include <string.h>
        static unsigned char flash[sizeof(gestures_adapter)];
        void flash_read(void *data, unsigned size) { memcpy(data, flash, size); }
        void flash_write(const void *data, unsigned size) { memcpy(flash, data, size); }
        void on_gesture(int index, int is_unknown) { printf("%d\\n", is_unknown ? -8 : index); }
        int main(void) {
            int class_index, count;
            int16_t frame[GESTURES_N_CHANNELS];
            while (scanf("%d %d", &class_index, &count) == 2) {
                memset(&adapter, 0, sizeof adapter); /* a reset before each recording */
                setup();
                if (class_index >= 0) start_teaching(class_index);
                while (count--) {
                    for (int i = 0; i < GESTURES_N_CHANNELS; i++) {
                        if (scanf("%hd", &frame[i]) != 1) return 1;
                    }
                    on_samples(frame, 1);
                }
                puts("end");
            }
        }
    """  # fmt: skip
    program = build_program(tmp_path, main, export_c(network, tmp_path, "gestures").source)
    labels, lines = [*network.outputs[:-1], "pinch"], []
    for name in ("gestures_examples", "gestures_test"):
        for label in labels:
            rows = tables[name][tables[name]["gesture"] == label].filter(like="emg")
            lines.append(f"{labels.index(label) if name.endswith('examples') else -1} {len(rows)}")
            lines += map(str, rows.to_numpy().ravel())
    outputs = run_program(program, " ".join(lines)).split("end")[len(labels) : -1]
    correct_counts = [output.split().count(str(index)) for index, output in enumerate(outputs)]
    assert len(correct_counts) == 5 and min(correct_counts) >= 9  # Of 11 windows.
