"""The records of cores and chips, the emulator's limits, and the model of flash caches."""

import runpy
import subprocess
import sys

import numpy as np
import pytest
from compiled import build_predict, export_c, time_predict
from networks import EXAMPLES
from support import get_shared_path, require_program

from sparsedeploy.backends.cores import CHIPS, resolve_core
from sparsedeploy.errors import CheckError, InputError
from sparsedeploy.verification import toolchains
from sparsedeploy.verification.emulator import Emulator
from sparsedeploy.verification.toolchains import compile_object, link_image, split_command


def build_image(directory, body, core="m4"):
    require_program("arm-none-eabi-gcc")
    source = directory / "entry.c"
    source.write_text(f"void entry(const int *in, volatile int *out) {{ {body} }}")
    return link_image(core, [compile_object(core, source, directory)], "entry", directory)


def test_an_unknown_core_or_a_chip_of_another_is_refused(tmp_path):
    with pytest.raises(InputError, match="unknown core 'm55'"):
        Emulator(tmp_path / "image.elf", "m55")
    with pytest.raises(InputError, match="did you mean 'stm32l4'"):
        resolve_core(None, "stm32f4")
    with pytest.raises(InputError, match="has the core m0plus, not m4"):
        Emulator(build_image(tmp_path, ""), "m4").count_cycles("rp2040")


@pytest.mark.parametrize("core", ["m4", "rv32imc"])
def test_emulation_stops_at_the_timeout(core, tmp_path, monkeypatch):
    require_program(toolchains.get_program_name(core, "gcc"))
    emulator = Emulator(build_image(tmp_path, "*out = 7; while (*in);", core), core)
    assert emulator(bytes(4), 1) == b"\7"
    monkeypatch.setattr("sparsedeploy.verification.emulator.TIMEOUT_SECONDS", 0.5)
    with pytest.raises(CheckError, match=r"no return within the timeout of 0\.5 seconds"):
        emulator(b"\1\0\0\0")


def test_memory_hook_in_an_it_block_preserves_the_result(tmp_path):
    code = "movs r3, #0; cmp r0, r0; ite eq; ldreq r2, [r0]; movne r2, #0; b 1f; 1: adds r3, r2, #1"
    emulator = Emulator(build_image(tmp_path, f'__asm__("{code}; str r3, [r1]");'), "m4")
    emulator.trap_misalignment()
    assert emulator(b"\4\0\0\0", 1) == b"\5"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_many_emulators_fit_a_limited_address_space(tmp_path):
    image = build_image(tmp_path, "*out = 7;")
    program = f"""
import pathlib, resource
from sparsedeploy.verification import toolchains
from sparsedeploy.verification.emulator import Emulator
used = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**29,) * 2)
emulators = [Emulator(pathlib.Path({str(image)!r}), "m4") for _ in range(4)]
print(sum(emulator(b"", 4)[0] for emulator in emulators * 50))
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).stdout == b"1400\n"


@pytest.mark.parametrize(
    ("chip", "core", "words", "waits"),
    [
        ("stm32l4", "m4", 32, 0),  # the table stays in the data cache
        ("stm32l4", "m4", 1000, 4 * 500),  # 4 cycles for each line of 8 bytes
        ("nrf52", "m4", 1000, 2 * 1000),  # 2 cycles for each read
        ("rp2040", "m0plus", 1000, 0),
        ("rp2040", "m0plus", 5000, 56 * 2500),
    ],
)
def test_wait_states_of_reading_a_table_again(chip, core, words, waits, tmp_path):
    table = f"static const int table[{words}] __attribute__((aligned(8))) = {{1}};"
    built = build_image(
        tmp_path, f"{table} for (int i = 0; i < {words}; i++) *out = table[i];", core
    )
    cycles = []
    for named in (None, chip):
        emulator = Emulator(built, core)
        clock = emulator.count_cycles(named)
        emulator(b"")
        emulator(b"")
        cycles.append(clock.cycles)
    assert cycles[1] - cycles[0] == pytest.approx(waits, rel=0.01)


def test_a_windows_command_keeps_its_backslashes():
    command = r'"C:\Program Files\gcc.exe" -IC:\include'
    assert split_command(command, windows=True) == [r"C:\Program Files\gcc.exe", r"-IC:\include"]
    assert split_command(r"my\ cc -O1", windows=False) == ["my cc", "-O1"]


@pytest.mark.parametrize("chip", ["stm32l4", "nrf52", "samd21"])
def test_wait_states_agree_with_the_reference_meter(chip, tmp_path):
    meter, core = runpy.run_path(get_shared_path("tools/meter.py")), CHIPS[chip].core
    network, X = EXAMPLES["sigmoid"]()
    export = export_c(network, tmp_path)
    x = export.network.encoder.encode(X[:4])[0]
    sources, rows = [export.source.with_name("entry.c"), export.source], x.astype("<i2")
    actual, expected, calls = [], [], [row.tobytes() for row in rows]
    for name in (None, chip):
        actual.append(time_predict(build_predict(export, core), export, x, name))
        expected.append(meter["measure"](sources, core, calls, 8, chip=name).cycles)
    assert np.diff(actual) == pytest.approx(np.diff(expected), abs=0.01 * expected[1])


def test_a_subprocess_is_stopped_at_the_timeout(monkeypatch):
    monkeypatch.setattr(toolchains, "TIMEOUT_SECONDS", 0.1)
    with pytest.raises(CheckError, match=r"sleeping exceeded the timeout of 0\.1 seconds"):
        toolchains.run_command([sys.executable, "-c", "import time; time.sleep(60)"], "sleeping")
