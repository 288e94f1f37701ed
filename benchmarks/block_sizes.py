"""The cycles of NAME_stream_push for each way of dividing a hop among calls.

    python benchmarks/block_sizes.py [MODEL ...] [--cores CORE ...] [--keep DIRECTORY]

Each figure is the mean over consecutive hops, so blocks also straddle the ends of hops.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from common import ROOT, get_shared_path, print_table
from scipy.signal import lfilter

import sparsedeploy as sd
from sparsedeploy.backends.cores import CORES
from sparsedeploy.verification.cost import measure_export
from sparsedeploy.verification.emulator import Emulator
from sparsedeploy.verification.exported import export_temporarily
from sparsedeploy.verification.requests import pack_request
from sparsedeploy.verification.toolchains import compile_object, link_image

TASKS = {"hapt": (128, 64), "myo": (52, 26), "ecg": (128, 128)}
# A number after a task's name is its budget of cycles on Cortex-M4.
MODELS = ["motion", *TASKS, "hapt-2000", "hapt-1200", "ecg-2000", "ecg-1200", "sound"]
SUBJECT_COUNT = 10
TRAINING_OPTIONS = {"model": "ridge", "folds": 2, "class_weight": "balanced", "random_state": 0}
MEASURED_FRAME_COUNT = 2000  # rounded up to whole hops
DRIVER = """
#include "model.h"
typedef struct { int32_t scores[MODEL_N_OUTPUTS]; model_stream stream; } memory;

/* The request is a frame count, a block size, an offset in counts, and the frames. */
void push_blocks(const uint32_t *request, memory *state)
{
    const unsigned n = request[1];
    const int16_t *frames = (const int16_t *)(request + 3) + request[2];
    const int16_t *end = frames + request[0] * MODEL_N_CHANNELS;
    if (request[0] == 0) model_stream_init(&state->stream);
    for (; frames + n * MODEL_N_CHANNELS <= end; frames += n * MODEL_N_CHANNELS) {
        model_stream_push(&state->stream, frames, n, state->scores);
    }
    if (frames != end) {
        const unsigned remainder = (unsigned)(end - frames) / MODEL_N_CHANNELS;
        model_stream_push(&state->stream, frames, remainder, state->scores);
    }
}
"""


def train_sound_model():
    """Noise through one of four resonators, with a hop of 8,000 samples and 2,000 bytes of RAM."""
    random, recordings = np.random.default_rng(0), np.arange(48)
    signals = [
        lfilter([1], [1, -1.8 * np.cos(0.3 + 0.02 * (k % 4)), 0.81], random.normal(0, 200, 32000))
        * random.uniform(0.5, 2)
        for k in recordings
    ]
    X, recordings = np.concatenate(signals).round()[:, None], recordings.repeat(32000)
    options = {"window": 16000, "max_ram": 2000, "core": "m4", **TRAINING_OPTIONS}
    return sd.search(X, (recordings % 4).astype(str), recordings=recordings, **options)


def train_task_model(name, max_cycles=None):
    table, (window, hop) = pd.read_csv(get_shared_path(f"signals/{name}.csv.gz")), TASKS[name]
    table = table[table["subject"].isin(table["subject"].unique()[:SUBJECT_COUNT])]
    options = {"recordings": table["recording"], "window": window, "hop": hop, **TRAINING_OPTIONS}
    if max_cycles:
        options |= {"max_cycles": int(max_cycles), "core": "m4"}
    return sd.search(table.iloc[:, 3:], table["label"], table["subject"], **options)


def load_model(name, model_directory):
    path = (ROOT / "generated" if name == "motion" else model_directory) / f"{name}.json"
    if not path.exists():
        sd.save(
            train_sound_model() if name == "sound" else train_task_model(*name.split("-")), path
        )
    return sd.compact(sd.load(path))


def create_block_meter(export, core, directory):
    """Return a function from a block size, and an offset in counts, to the cycles of a hop."""
    windows, driver = export.network.source.windows, directory / "driver.c"
    driver.write_text(DRIVER)
    (directory / "model.h").write_bytes(export.source.with_suffix(".h").read_bytes())
    objects = [compile_object(core, source, directory) for source in (export.source, driver)]
    emulator = Emulator(link_image(core, objects, "push_blocks", directory), core)
    clock, hop = emulator.count_cycles(), windows.hop

    def add_misalignment_cycle(_address, _size):
        clock.cycles += 1

    if CORES[core].dialect == "dsp":  # The other cores' code makes no misaligned access.
        emulator.watch_misalignment(add_misalignment_cycle)
    hop_count = -(-MEASURED_FRAME_COUNT // hop)
    shape = (max(hop_count, windows.n_hops) * hop + 1, len(windows.channels))
    counts = np.random.default_rng(0).integers(-256, 256, shape, np.int16)
    for frame_count in (0, (windows.n_hops - 1) * hop):  # Then every hop ends a window.
        emulator(pack_request([frame_count, hop, 0], counts))

    def measure_cycles(block_size, offset=0):
        emulator(pack_request([hop_count * hop, min(block_size, hop), offset], counts))
        return clock.cycles / hop_count

    return measure_cycles


def measure_block_sizes(export, core, directory):
    """Return the table's cells for one core."""
    measure_cycles = create_block_meter(export, core, directory)
    hop = export.network.source.windows.hop
    cost, hop_cycles = measure_export(export, core, None, ["stream"]).max_cost, measure_cycles(hop)
    cases = [(256, 0), (25, 0), (17, 0), (16, 0), (hop, 1), (16, 1)]
    return [
        *(f"{value:,.0f}" for value in (cost.flash, cost.ram, hop_cycles)),
        *(f"{measure_cycles(*case) / hop_cycles:.2f}" if case[0] <= hop else "" for case in cases),
        f"{(measure_cycles(1) - hop_cycles) / hop:+.0f}",
    ]


def main(names, cores, model_directory):
    rows = []
    for name in names:
        network = load_model(name, model_directory)
        with export_temporarily(network) as export, tempfile.TemporaryDirectory() as directory:
            rows += [
                [name, core, *measure_block_sizes(export, core, Path(directory))] for core in cores
            ]
    ratios = [f"{count} frames" for count in (256, 25, 17, 16)]
    ratios += ["hop, misaligned", "16 frames, misaligned"]
    print_table(["model", "core", "flash", "RAM", "cycles of a hop", *ratios, "1 frame"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--cores", nargs="+", default=["m4", "m0plus", "rv32imc"])
    parser.add_argument("--keep", type=Path, help="a directory that caches the models")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(arguments.models, arguments.cores, arguments.keep or Path(temporary_directory))
