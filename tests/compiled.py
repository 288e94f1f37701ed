"""Exporting a network for a test, and comparing its compiled C with the simulator."""

import os
import subprocess
from functools import cache
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from support import require_program

import sparsedeploy as sd
from sparsedeploy.backends.cores import CORES
from sparsedeploy.fixed import probes, simulator
from sparsedeploy.network.preprocessing.ranges import as_float32
from sparsedeploy.verification.emulator import Emulator
from sparsedeploy.verification.exported import find_c
from sparsedeploy.verification.requests import build_record_type, build_row_requests, read_records
from sparsedeploy.verification.toolchains import (
    compile_object,
    get_program_name,
    link_image,
    run_command,
)

STRICT = ["-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Wshadow", "-Werror"]


def export_c(network, directory, name="model", **options):
    sd.export(network, "c", directory, name, **options)
    return find_c(sd.compact(network), directory)


def generate_edge_case_rows(export, count=24):
    """Typical rows, extreme ones, and arbitrary bit patterns: NaNs, infinities and denormals."""
    model, random = export.network.source, np.random.default_rng(0)
    width = len(model.inputs)
    bits = random.integers(0, 2**32, (count // 2, width), dtype=np.uint32)
    special = np.repeat([[np.inf], [-np.inf], [0.0], [-0.0], [1e-42]], width, axis=1)
    low, high = export.network.encoder.limits
    edges = np.where(random.random((6, width)) < 0.5, low, high)
    edges += export.network.encoder.raw.scale * random.uniform(-3, 3, edges.shape)
    first = getattr(export.network.layers[0], "weights", np.ones((width, 1)))
    # Reaches the bound of the first layer's sums.
    worst = 1e38 * np.where(first[:, :2].T < 0, -1, 1)
    rows = [
        probes.generate_typical_rows(model)[:count],
        probes.generate_extreme_rows(model),
        special,
        edges,
    ]
    return np.vstack([np.vstack([*rows, worst, -worst]).astype(np.float32), bits.view(np.float32)])


def assert_bit_exact(export, X, run):
    expected = simulator.run_network(export.network, X)
    for part in ("status", "scores", "index", "values"):
        np.testing.assert_array_equal(getattr(run, part), getattr(expected, part), err_msg=part)


def get_sanitizer_command(compiler):
    """The command to compile under sanitizers. Without their runtime it skips, or fails in CI."""
    command = [
        require_program(compiler),
        "-fsanitize=address,undefined",
        "-fno-sanitize-recover=all",
    ]
    if not _can_link(*command):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            f"{compiler} has no sanitizer runtime"
        )
    return command


@cache
def _can_link(*command):
    with TemporaryDirectory() as directory:
        arguments = [*command, "-x", "c", "-", "-o", f"{directory}/empty"]
        process = subprocess.run(arguments, input=b"int main(void) {}", capture_output=True)
    return process.returncode == 0


def build_predict(export, core, flags=("-O2",), link_flags=None, clang=False):
    """An emulator whose entry is NAME_predict, as a firmware with these options builds it."""
    directory, tools = export.source.parent, CORES[core]
    entry = directory / "entry.c"
    entry.write_text(
        f'#include "{export.name}.h"\n'
        f"void entry(const void *x, int32_t *y) {{ {export.name}_predict(x, y); }}\n"
    )
    link_flags = flags if link_flags is None else link_flags
    require_program(get_program_name(core, "gcc"))
    objects = [
        compile_object(core, item, directory, flags) for item in (export.source, entry) if not clang
    ]
    if clang:  # one relocatable object, after any optimisation at link time
        command = [
            require_program("clang"),
            "--target=arm-none-eabi",
            *tools.flags,
            "-ffreestanding",
            *flags,
        ]
        parts, objects = [directory / "model.o", directory / "entry.o"], [directory / "both.o"]
        for source, part in zip((export.source, entry), parts, strict=True):
            run_command(
                [*command, "-ffunction-sections", "-fdata-sections", "-c", source, "-o", part],
                "clang",
            )
        run_command([require_program("ld.lld"), "-r", *parts, "-o", *objects], "ld.lld")
        link_flags = ()
    return Emulator(link_image(core, objects, "entry", directory, link_flags), core)


def time_predict(emulator, export, x, chip=None):
    """Mean cycles over encoded rows, whose scores must be the simulator's."""
    clock, cycles = emulator.count_cycles(chip), []
    for row, scores in zip(x, simulator.predict_integers(export.network, x)[0], strict=True):
        actual = emulator(
            row.astype(f"<i{export.network.inputs.bits // 8}").tobytes(), 4 * len(scores)
        )
        np.testing.assert_array_equal(np.frombuffer(actual, "<i4"), scores)
        cycles.append(clock.cycles)
    return np.mean(cycles)


def run_on_device(device, export, X):
    """Run X through the compiled C. A few rows run with the trap for misaligned accesses."""
    network, X = export.network, as_float32(X)
    watched = build_row_requests(network, X[:: max(1, len(X) // 4)][:4])
    replies = device(watched + build_row_requests(network, X), len(watched))
    actual = read_records(build_record_type(network), replies[len(watched) :])
    fields = (actual[name] for name in ("status", "scores", "index", "written"))
    return simulator.SimulationResult(*fields, actual["unknown"] != 0)
