"""The emulator's timings, and the measurements of `sparsedeploy profile`."""

import importlib.util
import json
import shutil

import numpy as np
import pytest
from compiled import export_c
from deployed import TABLES, make_stream_network
from networks import EXAMPLES, make_dense_network
from support import get_shared_path, require_program, run_cli

import sparsedeploy as sd
from sparsedeploy.backends.cores import CORES, DEFAULT_CORES
from sparsedeploy.errors import CheckError
from sparsedeploy.fixed import probes
from sparsedeploy.verification.cost import measure_export
from sparsedeploy.verification.emulator import Emulator
from sparsedeploy.verification.samples import generate_recordings
from sparsedeploy.verification.toolchains import compile_object, link_image, run_command


@pytest.fixture(scope="module")
def meter():
    spec = importlib.util.spec_from_file_location("meter", get_shared_path("tools/meter.py"))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def build_emulator(directory, body, core="m0plus"):
    require_program(f"{CORES[core].toolchain.prefix}gcc")
    source = directory / "entry.c"
    source.write_text(f"void entry(const char *in, volatile int *out) {{ {body} }}")
    return Emulator(
        link_image(core, [compile_object(core, source, directory)], "entry", directory), core
    )


@pytest.mark.parametrize("core", CORES)
def test_the_emulator_traps_misaligned_access(core, tmp_path):
    emulator = build_emulator(tmp_path, "*out = *(const int *)(in + in[0]);", core)
    emulator.trap_misalignment()
    error_text = "CPU exception" if core == "m0plus" else "misaligned access of 4 bytes"
    assert emulator(b"\4...four", 4) == b"four"
    with pytest.raises(CheckError, match=error_text):
        emulator(b"\2.four..", 4)


def test_the_emulator_reports_a_stray_write_and_an_instruction_of_another_core(tmp_path):
    with pytest.raises(CheckError, match="WRITE_PROT"):
        build_emulator(tmp_path, "*(char *)in = 1;")(b"")
    smlad = '__asm__(".inst.w 0xfb200000");'
    assert build_emulator(tmp_path, smlad, "m4")(b"") == b""
    with pytest.raises(CheckError, match="Cortex-M0"):
        build_emulator(tmp_path, smlad)(b"")


@pytest.mark.parametrize(
    ("core", "loads", "taken"), [("m0plus", 2 + 2, 1), ("m4", 2 + 1, 2)], ids=["m0plus", "m4"]
)
def test_cycles_match_the_timing_tables(core, loads, taken, tmp_path):
    loop = "movs r2, #3; 1: ldr r3, [r0]; ldr r3, [r0, #4]; subs r2, #1; bne 1b"
    emulator = build_emulator(
        tmp_path, f'__asm__(".syntax unified; push {{r3}}; {loop}; pop {{r3}}");', core
    )
    clock = emulator.count_cycles()
    emulator(b"")
    assert clock.cycles == 2 + 1 + 3 * (loads + 1 + 1) + 2 * taken + 2 + (1 + taken)
    assert emulator.stack == 4


@pytest.mark.parametrize("example", ["sigmoid", "relu-powers"])
def test_costs_agree_with_the_reference_meter(example, meter, tmp_path):
    export = export_c(EXAMPLES[example]()[0], tmp_path)
    entry = tmp_path / "entry.c"
    entry.write_text(
        '#include "src/model.h"\nvoid entry(void *i, void *o) { model_predict(i, o); }'
    )
    x, _ = export.network.encoder.encode(probes.generate_typical_rows(export.network.source)[:40])
    for core in DEFAULT_CORES:
        require_program(f"{CORES[core].toolchain.prefix}gcc")
        reference = meter.measure(
            [entry, export.source], core, [r.tobytes() for r in x.astype("i2")], 4
        )
        actual = measure_export(export, core, entries=["predict"]).max_cost
        if core == "m4":  # The meter omits the pipeline stalls, which the next test counts exactly.
            assert actual.cycles >= reference.worst_cycles
        else:
            assert actual.cycles == pytest.approx(reference.worst_cycles, rel=0.03)
        assert actual.flash == pytest.approx(reference.flash, rel=0.03)
        assert actual.stack == reference.stack


def count_assembly_cycles(directory, code, core="m4"):
    """Return the cycles of `code`, which starts at a word boundary after a taken branch."""
    body = f'__asm__ volatile(".syntax unified; b 1f; nop; .balign 4; 1: {code}");'
    emulator = build_emulator(directory, body, core)
    clock = emulator.count_cycles()
    emulator(b"")
    return clock.cycles


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("ldr r2, [r0]; ldr r3, [r1]", 3),
        ("ldr r2, [r0]; str r2, [r1, #20]", 3),
        ("ldr r2, [r0]; ldr r3, [r1, r2]", 4),  # The address depends on the previous load.
        ("str r2, [r1]; ldr r3, [r0]", 3),  # Nothing is pipelined after a store.
        ("adds r0, #4; ldr r2, [r0]", 4),  # The address depends on the ALU's result.
        ("adds r1, #4; stmia r1!, {r2, r3}", 5),
        ("adds r2, #4; str r2, [r1]", 2),  # Stored data is forwarded.
        ("cmp r0, #4; ldr r2, [r0]", 3),
        ("ldr.w r2, [r0]; ldr.w r3, [r1]", 3),
        ("ldr.n r2, [r0]; ldr.w r3, [r1]", 4),  # A 32-bit instruction at an odd halfword.
        ("cmp r0, r0; itt eq; ldrdeq r2, r3, [r0]; udiveq r2, r2, r0", 12),
    ],
)
def test_cortex_m4_cycles_follow_the_reference_manual(code, expected, tmp_path):
    assert count_assembly_cycles(tmp_path, code) - count_assembly_cycles(tmp_path, "") == expected


def test_bls_is_timed_as_a_conditional_branch(tmp_path):
    untaken = count_assembly_cycles(tmp_path, "cmp r1, r0; bls 2f; nop; 2:", "m0plus")
    assert untaken - count_assembly_cycles(tmp_path, "", "m0plus") == 3


@pytest.mark.parametrize(
    ("core", "code"), [("m4", "uhadd8 r2, r2, r3"), ("m0plus", "mrs r2, APSR")]
)
def test_an_instruction_without_a_timing_is_an_error(core, code, tmp_path):
    with pytest.raises(CheckError, match=f"no timing is known for the instruction '{code[:3]}"):
        count_assembly_cycles(tmp_path, code, core)


@pytest.mark.parametrize("example", ["sigmoid", "relu-powers", "relu-deep", "soft-density"])
def test_speed_takes_at_most_three_times_the_flash_of_size(example, tmp_path):
    require_program("arm-none-eabi-gcc")
    fast, small = (
        measure_export(
            export_c(EXAMPLES[example]()[0], tmp_path, optimize=goal), "m4", entries=["predict"]
        ).max_cost
        for goal in ("speed", "size")
    )
    assert fast.cycles < small.cycles
    assert fast.flash <= 3 * small.flash


@pytest.fixture
def save_model(tmp_path, monkeypatch):
    require_program("arm-none-eabi-gcc")
    monkeypatch.chdir(tmp_path)
    return lambda network: sd.save(network, "model.json")


def run_profile(capsys, *options):
    status, output, _ = run_cli(capsys, "profile", "--json", *options)
    assert status == 0
    [costs] = json.loads(output)["cores"].values()
    return costs


def test_profile_names_the_package_of_a_missing_compiler(save_model, monkeypatch, capsys):
    save_model(make_dense_network(0, [3, 2])[0])
    monkeypatch.setattr(shutil, "which", lambda name: None)
    status, _, error_text = run_cli(capsys, "profile", "--core", "rv32imc")
    assert status == 2
    assert "gcc-riscv64-unknown-elf" in error_text


def test_profile_counts_the_encoder_and_the_callers_buffers(save_model, capsys):
    save_model(make_dense_network(0, [40, 3])[0])
    alone, *others = run_profile(capsys, "--core", "m0plus").values()
    assert alone["ram"] == alone["stack"] + 2 * 40 + 4 * 3
    assert len(others) == 3
    for whole in others:
        assert whole["ram"] == whole["stack"] + 4 * 40 + 4 * 3
        assert whole["flash"] > alone["flash"] + 8 * 40
        assert whole["cycles"] > alone["cycles"]


def test_profile_follows_the_exports_core_and_chip(save_model, capsys):
    save_model(make_dense_network(0, [5, 3])[0])
    assert run_cli(capsys, "export", "--target", "c", "--core", "m4", "--chip", "nrf52")[0] == 0
    on_chip, ideal = run_profile(capsys), run_profile(capsys, "--core", "m4")
    assert on_chip["predict_float"]["cycles"] > ideal["predict_float"]["cycles"]
    status, _, error_text = run_cli(capsys, "profile", "--chip", "samd21")
    assert (status, "does not run on m0plus" in error_text) == (2, True)


def test_profile_export_returns_what_the_command_prints(save_model, capsys):
    save_model(network := make_dense_network(0, [5, 3])[0])
    costs = sd.profile_export(network, core="m4").cores["m4"]
    assert {entry: vars(cost) for entry, cost in costs.items()} == run_profile(
        capsys, "--core", "m4"
    )
    for function in sd.profile_export, sd.verify_export:
        with pytest.raises(sd.InputError, match="directory 'absent' does not exist"):
            function(network, "absent")


def test_hop_cost_matches_the_reference_meter(meter, tmp_path):
    require_program("arm-none-eabi-gcc")
    network = make_stream_network()[0]
    export, entry = export_c(network, tmp_path), tmp_path / "entry.c"
    costs = measure_export(export, "m0plus").costs
    # The worst case needs saturated features, so both sides get the same synthetic signals.
    recordings = generate_recordings(network.windows)
    hops = np.vstack([counts[:50] for counts in recordings]).reshape(-1, 40)
    for name, size in (("stream", 10), ("stream_by_frame", 1)):
        entry.write_text(f"""#include "src/model.h"
            static model_stream stream;
            void entry(const int16_t *frames, int32_t *scores) {{
                frames += 2; /* past the flag, and still aligned to 4 bytes */
                if (frames[-2]) model_stream_init(&stream);
                else for (int t = 0; t < 10; t += {size})
                    model_stream_push(&stream, frames + 4 * t, {size}, scores);
            }}""")
        inputs = [np.int16([n == 0, 0, *hop]).tobytes() for n, hop in enumerate(hops)]
        reference = meter.measure([entry, export.source], "m0plus", inputs, 12)
        assert costs[name].cycles == pytest.approx(reference.worst_cycles, rel=0.03)
        assert costs[name].flash == pytest.approx(reference.flash, rel=0.03)


@pytest.mark.parametrize("case", ["threshold", "logarithm", "snv"])
def test_no_function_needs_the_compilers_library(case, tmp_path):
    require_program("arm-none-eabi-gcc")
    compiled = compile_object("m0plus", export_c(TABLES[case]()[0], tmp_path).source, tmp_path)
    assert run_command(["arm-none-eabi-nm", "--undefined-only", compiled], "listing") == ""
