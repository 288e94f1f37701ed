"""Each kernel in isolation, kernel selection, and builds with various compiler options."""

import re
from dataclasses import replace

import numpy as np
import pytest
from compiled import STRICT, build_predict, export_c, time_predict
from elftools.elf.elffile import ELFFile
from networks import EXAMPLES, make_dense_network
from support import require_program
from unicorn import UC_HOOK_BLOCK, arm_const

import sparsedeploy as sd
from sparsedeploy.backends.c import program
from sparsedeploy.backends.c.estimate import estimate_layers
from sparsedeploy.backends.c.library import ExportOptions, render_c_files
from sparsedeploy.backends.c.program import list_kernels
from sparsedeploy.backends.cores import CHIPS, CORES, DEFAULT_CORES
from sparsedeploy.backends.export import write_export_files
from sparsedeploy.errors import CheckError
from sparsedeploy.fixed.dense import LayerFormat
from sparsedeploy.fixed.network import IntNetworkBuilder, QuantizationPlan
from sparsedeploy.verification.cost import measure_export
from sparsedeploy.verification.emulator import Emulator
from sparsedeploy.verification.toolchains import compile_object, link_image, run_command

FORMATS = [
    LayerFormat(8, 32),
    LayerFormat(16, 32),
    LayerFormat(16, 64),
    LayerFormat(16, 64, 32),
    LayerFormat(32, 64, 32),
]


def generate_extreme_inputs(export):
    """Random rows of every size, and those that drive the first sums to their bounds."""
    first, random = export.network.layers[0], np.random.default_rng(0)
    limit = 2 ** (export.network.inputs.bits - 1)
    rows = random.integers(-limit, limit, (8, len(first.weights))) >> np.arange(8)[:, None]
    worst = np.where(first.weights.T[:3] < 0, -limit, limit - 1)
    return np.vstack([rows, worst, -1 - worst])


def get_variant(kernel):
    """Return the properties that distinguish a kernel's code."""
    return (
        kernel.template,
        getattr(kernel, "paired", False),
        kernel.lookup and kernel.lookup.has_segments,
    )


@pytest.mark.parametrize("core", DEFAULT_CORES)
@pytest.mark.parametrize("seed", range(10))
def test_every_kernel_is_bit_exact(seed, core, tmp_path, monkeypatch):
    """Force each variant, regardless of the planner's selection, with a random block shape."""
    random = np.random.default_rng([seed, DEFAULT_CORES.index(core)])
    activation, layer_format = ["relu", "tanh"][seed % 2], FORMATS[seed % 5]
    widths = [*random.integers(2, 30, 2), random.integers(1, 8)]
    network = sd.compact(
        make_dense_network(seed, widths, activation, False, 0.7, links=seed % 3 // 2)[0]
    )
    export = replace(
        export_c(network, tmp_path),
        network=IntNetworkBuilder(network)(
            QuantizationPlan(4.0, "free", (layer_format, layer_format), 0.1)
        ),
    )
    first = program.UnitGroup(export.network.layers[0].take_units(0, 2), CORES[core].dialect)
    variants = sorted({get_variant(kernel) for kernel in list_kernels(first, None)}, key=str)
    # Test every assembly variant, and one random C variant.
    c_variants = [item for item in variants if item[0] not in ("dsp", "thumb1")]
    for expected in [
        *(item for item in variants if item not in c_variants),
        c_variants[random.integers(len(c_variants))],
    ]:

        def list_one_kernel(units, chip, expected=expected):
            kernels = list_kernels(units, chip)
            matching = (
                [k for k in kernels if get_variant(k) == expected]
                or [k for k in kernels if k.template == expected[0]]
                or kernels
            )
            return [matching[random.integers(len(matching))]]

        monkeypatch.setattr(program, "list_kernels", list_one_kernel)
        files = render_c_files(export.network, "model", ExportOptions(core=core))
        write_export_files(tmp_path, {path: text.encode() for path, text in files.items()})
        emulator = build_predict(export, core, ["-O1", *STRICT])
        emulator.trap_misalignment()
        time_predict(emulator, export, generate_extreme_inputs(export))


@pytest.mark.parametrize("n_inputs", [54, 301])
def test_single_unit_uses_dual_multiply_accumulate(n_inputs, tmp_path):
    export = export_c(make_dense_network(0, [n_inputs, 1], classes=False)[0], tmp_path, core="m4")
    cycles = time_predict(build_predict(export, "m4"), export, generate_extreme_inputs(export))
    assert cycles < 2 * n_inputs + 20


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    """An ELM with 16-bit weights, whose unrolled loop would overflow a cache of 1 KB."""
    network, X = make_dense_network(0, [71, 25, 2])
    export = export_c(network, tmp_path_factory.mktemp("dense"), tolerance=0.001)
    return export, export.network.encoder.encode(X[:3])[0]


@pytest.mark.parametrize(("core", "max_cycles"), [("rv32imc", 18_100), ("m4", 8_000)])
def test_dense_elm_meets_its_cycle_limit(core, max_cycles, tmp_path):
    """Register spills on RV32, or misaligned loads on Cortex-M4, exceed these limits."""
    network, X = make_dense_network(0, [71, 75, 1], classes=False)
    export = export_c(network, tmp_path, core=core)
    x = export.network.encoder.encode(X[:3])[0]
    assert time_predict(build_predict(export, core), export, x) < max_cycles


@pytest.mark.parametrize("clang", [False, True], ids=["gcc", "clang"])
@pytest.mark.parametrize("core", ["m0plus", "m4"])
def test_the_dense_kernels_keep_their_speed_in_any_build(dense, core, clang):
    export, x = dense

    def measure_cycles(flags, link_flags=None):
        return time_predict(
            build_predict(export, core, [*flags, *STRICT], link_flags, clang), export, x
        )

    optimised = measure_cycles(["-O2"])
    assert measure_cycles(["-Os", "-ffixed-r9", "-fno-omit-frame-pointer"]) < 1.1 * optimised
    assert measure_cycles(["-O2", "-flto"], ["-Os", "-flto"]) < 1.1 * optimised
    assert measure_cycles(["-O0", "-ffixed-r9"]) < 2 * optimised


@pytest.mark.parametrize(("core", "older"), [("m23", "m0plus"), ("m33", "m4")])
def test_armv8_cores_use_tuned_kernels_that_preserve_r9(dense, core, older):
    export, x = dense
    tuned = time_predict(build_predict(export, older), export, x)
    assert (
        time_predict(build_predict(export, core, ["-O2", "-ffixed-r9"]), export, x) < 1.02 * tuned
    )
    listing = run_command(
        ["arm-none-eabi-objdump", "-d", export.source.with_suffix(f".{core}.o")], "objdump"
    )
    assert not re.search(r"\b(r9|sb)\b", listing)
    assert (
        time_predict(build_predict(export, core, ["-O2", "-DMODEL_PORTABLE"]), export, x)
        > 1.4 * tuned
    )


@pytest.mark.parametrize("level", ["-O0", "-O2"])
@pytest.mark.parametrize("core", ["m0plus", "m4"])
def test_call_frame_information_unwinds_the_assembly_kernels(dense, core, level):
    """In each block of the kernel, the CFI must give the registers at the function's entry."""
    export, x = dense
    emulator = build_predict(export, core, [level, "-g"])
    with (export.source.parent / f"entry.{core}.elf").open("rb") as file:
        elf = ELFFile(file)
        name = "model_hidden1" + "_prepared" * (core == "m0plus")
        symbols = elf.get_section_by_name(".symtab").iter_symbols()
        symbol = next(symbol for symbol in symbols if symbol.name.split(".")[0] == name)
        start, size = symbol["st_value"] & ~1, symbol["st_size"]
        entries = elf.get_dwarf_info().CFI_entries()
        table = next(e for e in entries if e.header.get("initial_location") == start).get_decoded()
    snapshots = []

    def unwind_frame(cpu, address, *_):
        row = [row for row in table.table if row["pc"] <= address][-1]
        registers = {n: cpu.reg_read(getattr(arm_const, f"UC_ARM_REG_R{n}")) for n in range(6, 15)}
        registers[13] = registers[row["cfa"].reg] + row["cfa"].offset
        for number in registers.keys() & row.keys():
            if row[number].type == "OFFSET":
                saved = cpu.mem_read(registers[13] + row[number].arg, 4)
                registers[number] = int.from_bytes(saved, "little")
        snapshots.append(registers)

    emulator._cpu.hook_add(UC_HOOK_BLOCK, unwind_frame, begin=start, end=start + size - 1)
    emulator(x[0].astype("<i2").tobytes())
    assert len(snapshots) > 4
    assert all(snapshot == snapshots[0] for snapshot in snapshots)


def test_encoder_clears_odd_padding_with_aligned_stores(tmp_path):
    require_program("arm-none-eabi-gcc")
    network, X = make_dense_network(0, [33, 25, 2])
    export = export_c(network, tmp_path)
    assert "values[33] = 0;\n    x->words[17] = 0;" in export.source.read_text()
    objects = [compile_object("m4", export.source, tmp_path)]
    emulator = Emulator(link_image("m4", objects, "model_encode", tmp_path), "m4")
    emulator.trap_misalignment()
    actual = np.frombuffer(emulator(X[0].astype("<f4").tobytes(), 72), "<i2")
    assert actual.tolist() == [*export.network.encoder.encode(X[:1])[0][0], 0, 0, 0]


def test_the_portable_macro_removes_all_assembly(tmp_path):
    source = export_c(EXAMPLES["relu-powers"]()[0], tmp_path).source
    command = [
        require_program("arm-none-eabi-gcc"),
        *CORES["m4"].flags,
        "-O2",
        "-ffreestanding",
        "-E",
        source,
    ]
    assert "__asm__" in run_command(command, "preprocessing")
    assert "__asm__" not in run_command([*command, "-DMODEL_PORTABLE"], "preprocessing")


@pytest.mark.parametrize("chip", CHIPS)
def test_tuning_for_a_chip_never_costs_cycles_on_it(chip, tmp_path):
    network, X = make_dense_network(0, [40, 30, 4], "relu", density=0.4)
    cycles = []
    for export in export_c(network, tmp_path / "a"), export_c(network, tmp_path / "b", chip=chip):
        x = export.network.encoder.encode(X[:2])[0]
        emulator = build_predict(export, CHIPS[chip].core)
        cycles.append(time_predict(emulator, export, np.tile(x, (10, 1)), chip))
    assert cycles[1] <= (0.8 if chip == "stm32l4" else 1.01) * cycles[0]


@pytest.mark.parametrize("example", ["sigmoid", "relu-powers", "257-linear", "soft-density"])
def test_the_estimate_is_near_the_measurement(example, tmp_path):
    require_program("arm-none-eabi-gcc")
    network = sd.compact(EXAMPLES[example]()[0])
    export = export_c(network, tmp_path)
    for core in ("m0plus", "m4"):
        measured = measure_export(export, core, entries=["predict"]).max_cost
        estimate = estimate_layers(network, core)
        assert estimate.cycles == pytest.approx(measured.cycles, rel=0.25)
        # The estimate assumes 16-bit weights, so an 8-bit table is half its estimated size.
        assert 0.75 * measured.flash < estimate.flash < 2.2 * measured.flash


@pytest.mark.parametrize("core", ["m0plus", "m4", "rv32imc", "portable"])
@pytest.mark.parametrize("example", ["sigmoid", "relu-powers", "soft-density"])
def test_an_export_for_one_core_has_one_body_and_no_unused_macro(example, core, tmp_path):
    code = export_c(EXAMPLES[example]()[0], tmp_path, core=core).source.read_text()
    code = re.sub(r"/\*.*?\*/", "", code, flags=re.DOTALL)
    defined = re.findall(r"^\w.* (model_\w+)\(.*\n(?: .*\n)*?\{", code, re.MULTILINE)
    assert "model_predict" in defined
    assert len(defined) == len(set(defined))
    assert not re.search("#(el)?if defined.MODEL_", code)
    for macro in re.findall(r"#define (\w+)", code):
        assert len(re.findall(rf"(?<!#define )\b{macro}\b", code)) > 0, macro
    assert ("__asm__" in code or "__attribute__" in code) == (core != "portable")


def test_export_for_one_core_fails_to_compile_for_another(tmp_path):
    export = export_c(EXAMPLES["sigmoid"]()[0], tmp_path, core="m4")
    with pytest.raises(CheckError, match="This export is for Cortex-M4"):
        build_predict(export, "m0plus")
