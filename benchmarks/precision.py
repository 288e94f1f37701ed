"""Fixed-point error on held-out rows, and what the encoders cost beside floating-point C."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from common import load_table, print_table

import sparsedeploy as sd
from sparsedeploy.backends.cores import CORES
from sparsedeploy.fixed.proof import compute_error_bound
from sparsedeploy.fixed.quantize import quantize
from sparsedeploy.fixed.tolerance import compare_with_float, get_tolerances
from sparsedeploy.network.heads import RegressionHead
from sparsedeploy.network.layers import Dense
from sparsedeploy.network.model import Network
from sparsedeploy.network.preprocessing.columns import Logarithm
from sparsedeploy.network.preprocessing.features import Features
from sparsedeploy.network.preprocessing.rows import RowScaling
from sparsedeploy.network.preprocessing.steps import apply_pipeline
from sparsedeploy.verification.cost import measure_network
from sparsedeploy.verification.emulator import Emulator
from sparsedeploy.verification.toolchains import compile_object, link_image, run_command

TABLES = {"corn_m5.csv": "protein", "cassava_nir.csv.gz": "pigment"}
KINDS = ("spls", "ridge", "lasso", "elm")
WIDTH = 100
ALL = np.ones(WIDTH, dtype=bool)
SNV, TOTAL = (RowScaling(method, ALL, ALL, ALL) for method in ("snv", "total"))
LOG = Logarithm(np.full(WIDTH, 0.01))

# The baseline: the same preprocessing in float, then conversion to int16 without checks.
MEAN = "float mean = 0; FOR_EACH_INPUT mean += raw[i]; mean *= 1.0f / N;"
SQUARES = "float squares = 0; FOR_EACH_INPUT squares += (raw[i] - mean) * (raw[i] - mean);"
PREPROCESSING = {
    "none": ((), "", "raw[i]"),
    "logarithm": ((LOG,), "", "logf(raw[i] > 0.01f ? raw[i] : 0.01f)"),
    "SNV": (
        (SNV,),
        f"{MEAN} {SQUARES} float gain = 1 / sqrtf(squares / (N - 1));",
        "(raw[i] - mean) * gain",
    ),
    "ratio and logarithm": (
        (TOTAL, LOG),
        f"{MEAN} float gain = 1 / mean;",
        "logf(raw[i] * gain > 0.01f ? raw[i] * gain : 0.01f)",
    ),
}
FLOAT_C = """#include <stdint.h>
#define N {width}
#define FOR_EACH_INPUT for (int i = 0; i < N; i++)
float logf(float), sqrtf(float);
int *__errno(void) {{ static int number; return &number; }}
static const float offsets[N] = {{{offsets}}}, gains[N] = {{{gains}}};
void entry(const float *raw, int16_t *x) {{
    {prologue}
    FOR_EACH_INPUT x[i] = (int16_t)(({value} - offsets[i]) * gains[i]);
}}"""


def print_held_out_errors():
    rows = []
    for name, label in TABLES.items():
        frame = load_table(name)
        X, held_out = frame.filter(regex="^nm"), np.arange(len(frame)) % 3 == 0
        for kind in KINDS:
            network = sd.search(X[~held_out], frame[label][~held_out], model=kind, n_jobs=1)
            fixed, max_error = quantize(network), get_tolerances(network)[0]
            comparison = compare_with_float(fixed, network.source.select(X[held_out]))
            bits = f"{fixed.inputs.bits}, {fixed.layers[0].weight_bits}"
            fractions = (
                f"{values[0] / max_error:.2g}".replace("inf", "none")
                for values in (compute_error_bound(fixed), comparison.max_errors)
            )
            cells = [
                len(network.inputs),
                bits,
                fixed.evidence,
                *fractions,
                comparison.out_of_range.sum(),
            ]
            rows.append([name.split("_")[0], kind, *cells])
    header = ["table", "model", "inputs", "bits of inputs, weights", "evidence", "bound"]
    print_table([*header, "worst held-out error", "rows flagged"], rows)


def measure_float_encoder(prologue, value, network, X, core):
    raw = quantize(network).encoder.raw
    offsets, gains = (
        ", ".join(f"{v:e}f" for v in values) for values in (raw.offset, 1 / raw.scale)
    )
    text = FLOAT_C.format(width=WIDTH, offsets=offsets, gains=gains, prologue=prologue, value=value)
    compiler = [f"{CORES[core].toolchain.prefix}gcc", *CORES[core].flags]
    libm = Path(run_command([*compiler, "-print-file-name=libm.a"], "finding libm").strip())
    with tempfile.TemporaryDirectory() as directory:
        source = Path(directory) / "peer.c"
        source.write_text(text)
        objects = [compile_object(core, source, source.parent), libm]
        emulator = Emulator(link_image(core, objects, "entry", source.parent), core)
        clock, cycles = emulator.count_cycles(), []
    for row in X[:4]:
        emulator(row.astype(np.float32).tobytes())
        cycles.append(clock.cycles)
    return emulator.flash, max(cycles)


def print_encoder_costs():
    X = load_table("corn_m5.csv").filter(regex="^nm").to_numpy()[:, :: 700 // WIDTH]
    source, rows = Features.from_data(X, standardize=False), []
    for name, (steps, prologue, value) in PREPROCESSING.items():
        features = Features.from_data(apply_pipeline((source, *steps), X))
        preprocessing = (
            (source, *steps, features) if steps else (replace(features, names=source.names),)
        )
        layer = Dense(np.ones((WIDTH, 1)), [0.0])
        network = Network(preprocessing, (layer,), RegressionHead(("y",), [WIDTH], [WIDTH]))
        for core in ("m0plus", "m4"):
            costs = measure_network(network, core).costs
            predict_cost = costs["predict"]
            costs_by_entry = [
                (costs[entry].flash - predict_cost.flash, costs[entry].cycles - predict_cost.cycles)
                for entry in ("with_encoder", "encode_int")
            ]
            costs_by_entry.append(measure_float_encoder(prologue, value, network, X, core))
            cells = (
                f"{cycles / WIDTH:,.0f} cycles, {flash:,} B" for flash, cycles in costs_by_entry
            )
            rows.append([name, CORES[core].title, *cells])
    print_table(
        ["preprocessing", "core", "`NAME_encode`", "`NAME_encode_int`", "software float"], rows
    )


if __name__ == "__main__":
    print_encoder_costs()
    print_held_out_errors()
