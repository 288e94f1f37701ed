"""The export directory inside real build systems, and on an 8-bit AVR."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from compiled import STRICT, export_c
from deployed import TABLES, build_program, make_stream_network, run_program
from networks import EXAMPLES, make_regression
from support import require_program

import sparsedeploy as sd
from sparsedeploy.fixed import probes
from sparsedeploy.network.layers import Dense
from sparsedeploy.verification import bit_exact
from sparsedeploy.verification.execution import write_harness
from sparsedeploy.verification.samples import generate_recordings
from sparsedeploy.verification.toolchains import run_command

AVR_MAIN = """
#include <avr/interrupt.h>
#include <avr/pgmspace.h>
#include <avr/sleep.h>
#include "_harness.c"

/* Requests of the same size, each with a reply of REPLY bytes. */
static const uint8_t requests[] PROGMEM = {REQUESTS};

static void send(char letter) {
    loop_until_bit_is_set(UCSR0A, UDRE0);
    UDR0 = (uint8_t)letter;
}

int main(void) {
    static uint8_t asked[SIZE], answer[REPLY];
    UCSR0B = 1 << TXEN0;
    for (unsigned at = 0; at < sizeof requests; at += SIZE) {
        memcpy_P(asked, requests + at, SIZE);
        serve((request *)asked, (reply *)answer);
        for (unsigned i = 0; i < REPLY; i++) {
            send('<');
            send("0123456789abcdef"[answer[i] >> 4]);
            send("0123456789abcdef"[answer[i] & 15]);
            send('>');
            send(i % 32 == 31 ? '\\n' : ' ');
        }
        send('\\n');
    }
    cli();
    sleep_mode();
}
"""


# As much of Arduino as the sketch uses, with standard input and output for the serial port.
SERIAL = """
#include <cstdio>
#define F(text) text
struct {
    explicit operator bool() { return true; }
    void begin(long) {}
    int read() { return getchar(); }
    void print(const char *text) { printf("%s", text); }
    void print(char letter) { putchar(letter); }
    void print(float value, int decimals) { printf("%.*f", decimals, value); }
    void println(const char *text = "") { puts(text); }
} Serial;
#include "SKETCH"
int main() { for (setup(); !feof(stdin); loop()) {} }
"""


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    directories = {}
    for kind, network in (
        ("table", EXAMPLES["sigmoid"]()[0]),
        ("stream", make_stream_network()[0]),
    ):
        directories[kind] = tmp_path_factory.mktemp(kind) / "gait"
        sd.export(network, "c", directories[kind], "gait")
    return directories


def make_atmega_device(export, level, scratch):
    def serve_requests(requests, _watched):
        size, reply = (
            max(sizes) for sizes in zip(*((len(d), n) for d, n in requests), strict=True)
        )
        table = ",".join(str(byte) for data, _ in requests for byte in data.ljust(size, b"\0"))
        write_harness(export, scratch)
        main, model, image = scratch / "main.c", scratch / "model.o", scratch / "image.elf"
        main.write_text(AVR_MAIN.replace("REQUESTS", table))
        compiler = [require_program("avr-gcc"), "-mmcu=atmega328p", level]
        run_command([*compiler, *STRICT, "-c", export.source, "-o", model], "compiling")
        sizes = [f"-DSIZE={size}", f"-DREPLY={reply}"]
        run_command([*compiler, "-std=gnu99", *sizes, main, model, "-o", image], "linking")
        sections = (
            run_command([require_program("avr-size"), model], "sizing").splitlines()[1].split()
        )
        assert sections[1:3] == ["0", "0"]  # no table takes RAM
        command = [require_program("simavr"), "-m", "atmega328p", "-f", "16000000", image]
        process = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
        printed = bytes.fromhex(
            "".join(re.findall("<([0-9a-f]+)>", process.stdout + process.stderr))
        )
        return [printed[start : start + reply] for start in range(0, len(printed), reply)]

    return serve_requests


@pytest.mark.parametrize(
    ("example", "optimize", "level"),
    [
        ("tanh-links", "speed", "-O2"),
        ("relu-powers", "size", "-O0"),
        ("soft-density", "size", "-Os"),
        ("total", "speed", "-Os"),
        ("logarithm", "speed", "-O2"),
        ("stream", "speed", "-Os"),
    ],
)
def test_atmega328p_is_bit_exact(example, optimize, level, tmp_path):
    """Where an int has 16 bits. Its 2 KB of RAM hold one row, or one short recording, at a time."""
    network = (EXAMPLES | TABLES | {"stream": make_stream_network})[example]()[0]
    export = export_c(network, tmp_path / "out", optimize=optimize)
    if network.windows:
        recordings = [counts[:44] for counts in generate_recordings(network.windows)[::5]]
        planned = bit_exact.build_stream_cases(export.network, recordings)
    else:
        rows = np.vstack(
            [probes.generate_typical_rows(network)[:6], probes.generate_extreme_rows(network)[::3]]
        )
        planned = [bit_exact.build_float_case(export.network, row[None]) for row in rows]
        planned += [bit_exact.build_integer_case(export.network, row[None], 2) for row in rows]
    assert (
        bit_exact.run_cases(export.network, planned, make_atmega_device(export, level, tmp_path))[1]
        is None
    )


def run_sketch(network, output_directory, lines):
    source = sd.export(network, "c", output_directory, tolerance=5e-4)
    main = SERIAL.replace(
        "SKETCH", str(output_directory / "examples/model_serial/model_serial.ino")
    )
    first, *printed = run_program(
        build_program(output_directory, main, source, "g++"), lines
    ).splitlines()
    assert first == "self-test passed"
    return printed


def parse_numbers(line):
    return [float(number) for number in re.findall(r"-?\d+\.\d+", line)]


def test_the_sketch_reads_exponents_empty_fields_and_bad_lines(tmp_path):
    X = np.random.default_rng(0).normal(size=(50, 3)) * [1e-5, 1, 100]
    network = make_regression(X, (Dense(np.array([[1.0], [2], [3]]), np.zeros(1)),))
    good = {
        "2e-05,1,-30\n": [2e-5, 1, -30],
        " -1E-5 , +.5,1e2 \r\n": [-1e-5, 0.5, 100],
        "2e-05,,-30\r": [2e-5, np.nan, -30],
        "\n\n,NaN,\n": [np.nan] * 3,
    }
    bad = ["1,2\n", "1,2,3,4\n", "0,1 2,3\n", "0,x,3\n", "0,1," + "1" * 50 + "\n"]
    printed = run_sketch(network, tmp_path, "".join([*bad, *good]))
    assert [line.startswith("error") for line in printed] == [True] * 5 + [False] * 4
    actual = [parse_numbers(line)[0] for line in printed[5:]]
    assert actual == pytest.approx(network.predict(np.array([*good.values()])), abs=1e-3)
    assert ["missing" in line for line in printed[5:]] == [False, False, True, True]


def test_the_sketch_streams_recordings(tmp_path):
    network, recordings = make_stream_network()
    recordings = [recording[:59] for recording in recordings[:2]]
    recordings[1][30:33, 2] = np.nan
    texts = [pd.DataFrame(recording).to_csv(header=False, index=False) for recording in recordings]
    printed = run_sketch(network, tmp_path, "\r\n".join(texts))
    expected = np.vstack([network.predict_proba(recording) for recording in recordings])
    assert np.array(list(map(parse_numbers, printed))) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("kind", ["table", "stream"])
@pytest.mark.parametrize("cpu", ["cortex-m4", "cortex-m0plus"])
def test_the_bare_metal_image_passes_its_self_test_under_qemu(cpu, kind, libraries):
    library = libraries[kind]
    require_program("arm-none-eabi-gcc"), require_program("qemu-system-arm")
    command = [require_program("make"), "-C", library / "extras" / "qemu", "run", f"CPU={cpu}"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert "self-test passed" in process.stdout + process.stderr
    assert (process.stdout + process.stderr).count("window: ") == 4 * (kind == "stream")


@pytest.mark.parametrize("forced", [False, True], ids=["usual", "as-in-STM32Cube"])
def test_export_builds_as_cmake_library(forced, libraries, tmp_path):
    library, toolchain = libraries["table"], tmp_path / "toolchain.cmake"
    toolchain.write_text("set(CMAKE_C_COMPILER_FORCED TRUE)\nset(CMAKE_C_COMPILER_ID GNU)" * forced)
    (tmp_path / "main.c").write_text('#include "gait.h"\nint main(){return gait_self_test();}')
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.13)\nproject(app C)\n"
        f"add_subdirectory({library} gait)\n"
        "add_executable(app main.c)\ntarget_link_libraries(app gait)\n"
    )
    directories = ["-S", tmp_path, "-B", tmp_path / "build"]
    run_command(
        [require_program("cmake"), *directories, f"-DCMAKE_TOOLCHAIN_FILE={toolchain}"],
        "configuring",
    )
    run_command(["cmake", "--build", tmp_path / "build"], "building")
    assert subprocess.run([tmp_path / "build" / "app"], check=False).returncode == 0


@pytest.mark.parametrize("kind", ["table", "stream"])
def test_sketch_builds_for_arduino_uno(kind, libraries, tmp_path):
    builder, library = Path(require_program("arduino-builder")), libraries[kind]
    share = builder.parent.parent / "share"
    shutil.copytree(library, tmp_path / "libraries" / "gait")
    (tmp_path / "build").mkdir()
    run_command(
        [
            *(builder, "-compile", "-fqbn", "arduino:avr:uno", "-build-path", tmp_path / "build"),
            *("-hardware", share / "arduino" / "hardware", "-hardware", share / "arduino-builder"),
            *("-tools", builder.parent, "-libraries", tmp_path / "libraries"),
            # Debian's Arduino core relies on a macro that its avr-gcc defines only for C.
            *("-prefs", "compiler.cpp.extra_flags=-DDECIMAL_DIG=17"),
            library / "examples" / "gait_serial" / "gait_serial.ino",
        ],
        "building the sketch",
    )
    assert (tmp_path / "build" / "gait_serial.ino.hex").stat().st_size > 1000


def test_library_manifests_name_existing_files(libraries):
    library = libraries["table"]
    platformio = json.loads((library / "library.json").read_text())
    assert (library / platformio["build"]["includeDir"] / platformio["headers"]).is_file()
    zephyr = yaml.safe_load((library / "zephyr" / "module.yml").read_text())
    assert (library / zephyr["build"]["cmake"] / "CMakeLists.txt").is_file()
    assert "37 inputs" in yaml.safe_load((library / "idf_component.yml").read_text())["description"]
