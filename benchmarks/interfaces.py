"""The CPU time of each kind of model through each interface, on small and large inputs."""

import ctypes
import resource
import subprocess
import sys
import warnings
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from common import load_mice, load_table, measure_best_time, print_table
from scipy.signal import iirpeak, lfilter
from skl2onnx import to_onnx
from sklearn.linear_model import LinearRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import sparsedeploy as sd
from sparsedeploy.backends.onnx.precision import open_session
from sparsedeploy.datasets.falls import simulate_falls
from sparsedeploy.datasets.gestures import simulate_gestures
from sparsedeploy.datasets.ppg import simulate_ppg
from sparsedeploy.datasets.pumps import simulate_pumps
from sparsedeploy.datasets.spectra import simulate_spectra
from sparsedeploy.fixed.simulator import simulate_values
from sparsedeploy.network.heads import ClassificationHead
from sparsedeploy.network.layers import Dense
from sparsedeploy.network.model import Network
from sparsedeploy.network.preprocessing.features import Features
from sparsedeploy.verification.exported import find_c

COMMAND = Path(sys.executable).with_name("sparsedeploy")
ROW_LOOP = """#include "src/m.h"
void run(int row_count, const float *raw, float *out) {
    for (int row = 0; row < row_count; row++) m_predict_float(raw + row * M_N_INPUTS, out);
}"""
HOP_LOOP = """#include "src/m.h"
void run(int hop_count, const int16_t *frames, int32_t *scores) {
    m_stream stream;
    m_stream_init(&stream);
    for (int hop = 0; hop < hop_count; hop++)
        m_stream_push(&stream, frames + hop * M_HOP * M_N_CHANNELS, M_HOP, scores);
}"""


def simulate_vowels(take_count):
    """The sound guide's three vowels from twelve speakers, in clips of 2,000 samples at 8 kHz."""
    random, clips = np.random.default_rng(0), []
    formants = {"a": (730, 1090), "i": (270, 2290), "u": (300, 870)}
    for speaker in range(12):
        pulses, scale = np.arange(2000) % random.integers(35, 80) == 0, random.uniform(0.9, 1.1)
        for vowel, _ in product(formants, range(take_count)):
            sound = sum(lfilter(*iirpeak(scale * f, 8, fs=8000), pulses) for f in formants[vowel])
            sound = sound * random.uniform(500, 3000) / sound.std() + random.normal(0, 300, 2000)
            columns = {"speaker": speaker, "recording": len(clips), "label": vowel}
            clips.append(pd.DataFrame(columns | {"microphone": np.int16(sound)}))
    return pd.concat(clips)


# For each kind of model: a table of `scale` times the demo's rows, and its guide's options.
CASES = {
    "intervals": (lambda scale: simulate_spectra(120 * scale), "--label fat --coverage 0.95"),
    "anomalies": (
        lambda scale: simulate_pumps(range(8 * scale)),
        "--label condition --normal healthy --task anomaly --group pump --window 256 --rate 1000",
    ),
    "rates": (
        lambda scale: simulate_ppg(6 * scale, seed=1),
        "--label heart_rate --group subject --rate 25 --window 8s --hop 2s --model periodic",
    ),
    "adaptive": (
        lambda scale: simulate_gestures(8 * scale, seed=1),
        "--label gesture --group subject --window 50 --folds 3 --adaptive --spare-classes 1",
    ),
    "events": (
        lambda scale: simulate_falls(6 * scale, 400, seed=1),
        "--label label --group subject --rate 25 --window 3s --hop 12 --events --refractory 5s "
        "--sensitivity 0.9",
    ),
    "sound": (
        lambda scale: simulate_vowels(2 * scale),
        "--label label --group speaker --rate 8000 --window 250ms --hop 250ms --model ridge "
        "--folds 2",
    ),
}
ADAPTABLE_CASES = ("intervals", "anomalies", "adaptive")
DATA_COMMANDS = ("predict", "evaluate", "verify", "report")


def build_pipeline(network, X, y):
    """The same weights, before compaction, in scikit-learn's own estimators."""
    scaler = StandardScaler().fit(X)
    last = network.layers[-1]
    if not network.head.class_count:
        model = LinearRegression().fit(X, y)
        model.coef_, model.intercept_ = last.weights[:, 0], last.bias[0]
        return make_pipeline(scaler, model)
    hidden = network.layers[0]
    with warnings.catch_warnings(action="ignore"):
        model = MLPClassifier((hidden.n_outputs,), "logistic", max_iter=1).fit(X, y)
    model.coefs_ = [hidden.weights, last.weights[:, 1:]]
    model.intercepts_ = [hidden.bias, last.bias[1:]]
    return make_pipeline(scaler, model)


def time_call(function, rows):
    calls = 200 if rows == 1 else 1
    return measure_best_time(lambda: [function() for _ in range(calls)], 9)[0] / calls


def compile_for_host(network, directory):
    """Return a C function that predicts a number of rows, or pushes a number of hops."""
    source, loop = sd.export(network, "c", directory, "m"), directory / "loop.c"
    loop.write_text(HOP_LOOP if network.windows else ROW_LOOP)
    library = directory / "m.so"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, loop, "-o", library], check=True)
    return ctypes.CDLL(library).run


def format_comparison(description, size, ours, peer, peer_seconds):
    return [
        description,
        size,
        f"{1e3 * ours:.4g}",
        peer,
        f"{1e3 * peer_seconds:.4g}",
        f"{peer_seconds / ours:.1f}x",
    ]


def benchmark_predictions(name, model, X, y, directory):
    full = model.fit(X, y).to_network()
    compacted, pipeline = sd.compact(full), build_pipeline(full, X, y)
    method = "predict_proba" if compacted.head.class_count else "predict"
    np.testing.assert_allclose(
        getattr(pipeline, method)(X), getattr(compacted, method)(X), atol=1e-6
    )
    options = {"zipmap": False} if compacted.head.class_count else None
    their_graph = open_session(
        to_onnx(pipeline, X[:1].astype("f4"), options=options).SerializeToString()
    )
    our_graph = open_session(sd.export(compacted, "onnx", directory, name).read_bytes())
    run_rows = compile_for_host(compacted, directory / name)
    export = find_c(compacted, directory / name)
    for count in (1, 10_000):
        rows = X[np.arange(count) % len(X)]
        kept = np.ascontiguousarray(compacted.features.select(rows))
        timed = partial(time_call, rows=count)
        sklearn = timed(partial(getattr(pipeline, method), rows))
        skl2onnx = timed(partial(their_graph.run, None, {"X": rows.astype("f4")}))
        in_c = partial(run_rows, count, kept.astype("f4").tobytes(), (ctypes.c_float * 2)())
        ours = {
            "Network.predict": (partial(getattr(compacted, method), kept), "scikit-learn", sklearn),
            "onnxruntime": (
                partial(our_graph.run, None, {"X": kept.astype("f4")}),
                "skl2onnx",
                skl2onnx,
            ),
            "integer simulator": (
                partial(simulate_values, export.network, kept),
                "scikit-learn",
                sklearn,
            ),
            "C on the host": (in_c, "scikit-learn", sklearn),
        }
        for description, (function, peer, peer_seconds) in ours.items():
            yield format_comparison(
                description, f"{name}, n = {count:,}", timed(function), peer, peer_seconds
            )


def make_random_elm(inputs, units):
    rng = np.random.default_rng(0)
    hidden = Dense(rng.normal(0, inputs**-0.5, (inputs, units)), np.zeros(units), "sigmoid")
    readout = Dense(rng.normal(0, units**-0.5, (units, 3)), np.zeros(3))
    features = Features.from_data(rng.normal(size=(100, inputs)))
    return Network((features,), (hidden, readout), ClassificationHead("y", ("a", "b", "c")))


def measure_command(directory, line):
    """Return the CPU seconds of a command, including those of its compilers."""
    start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([COMMAND, *line.split()], cwd=directory, stdout=subprocess.DEVNULL, check=True)
    return f"{sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start:.1f}"


def benchmark_commands(name, scale, directory):
    """Train on `scale` times the demo's data, and run each other command on the same file."""
    simulate, options = CASES[name]
    table = simulate(scale)
    directory.mkdir()
    table.to_csv(directory / "data.csv", index=False)
    lines = [f"train data.csv {options} --jobs 1", "export --target c", "export --target onnx"]
    lines += [f"{command} --data data.csv" for command in DATA_COMMANDS]
    seconds = [measure_command(directory, line) for line in lines]
    adapt = "adapt --data data.csv -o adapted.json"
    seconds.append(measure_command(directory, adapt) if name in ADAPTABLE_CASES else "")
    return [name, f"{len(table):,}", *seconds]


def benchmark_interfaces(name, directory):
    """Predict the data of `benchmark_commands`. Times are in microseconds per row or window."""
    network, table = sd.load(directory / "model.json"), pd.read_csv(directory / "data.csv")
    if windows := network.windows:
        samples = table[list(windows.channels)]
        X = np.ascontiguousarray(windows.cut(samples, None)[0], "f4")
        raw, call_count = windows.convert_to_counts(samples.to_numpy()), len(table) // windows.hop
    else:
        samples = X = raw = np.ascontiguousarray(network.source.select(table), "f4")
        call_count = len(X)
    method = {"intervals": "predict_interval", "events": "detect_events"}.get(name, "predict")
    graph = open_session(sd.export(network, "onnx", directory / "host").read_bytes())
    run_c = compile_for_host(network, directory / "host")
    functions = [
        partial(getattr(network, method), samples),
        partial(graph.run, None, {"X": X}),
        partial(run_c, call_count, raw.tobytes(), (ctypes.c_float * len(network.outputs))()),
    ]
    times = [1e6 * measure_best_time(function, 3)[0] / len(X) for function in functions]
    return [name, f"{len(X):,}", *(f"{microseconds:.3g}" for microseconds in times)]


def benchmark_export_sizes(directory):
    for side in (100, 316, 1000):
        network = make_random_elm(side, side)
        exports = (partial(sd.export, network, t, directory / str(side)) for t in ("c", "onnx"))
        seconds = [measure_best_time(export, 1)[0] for export in exports]
        yield [f"{network.counts['weights']:,}", *(f"{export:.2f}" for export in seconds)]


def benchmark_cases(directory):
    runs = [(name, scale, directory / f"{name}{scale}") for name in CASES for scale in (1, 10)]
    header = ["model", "rows", "train", "export C", "export ONNX", *DATA_COMMANDS, "adapt"]
    print_table(header, (benchmark_commands(*run) for run in runs))
    header = ["model", "rows or windows", "Python", "onnxruntime", "C on the host"]
    print_table(header, (benchmark_interfaces(name, path) for name, _, path in runs))


def benchmark_peers(directory):
    mice, genotype, _ = load_mice()
    genes = load_table("liver_genes.csv.gz").drop(columns="rat").to_numpy()
    marker = load_table("liver_clinic.csv")["ALT.IU.L."].to_numpy(float)
    elm, labels = sd.ELMClassifier(random_state=0), genotype.to_numpy(str)
    rows = [
        *benchmark_predictions("mice", elm, mice.to_numpy(), labels, directory),
        *benchmark_predictions("liver", sd.SparsePLS(), genes, marker, directory),
    ]
    print_table(["interface", "input", "ms", "peer", "peer's ms", "ratio"], sorted(rows))


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        benchmark_cases(Path(scratch))
        print_table(
            ["weights", "seconds to export C", "ONNX"], benchmark_export_sizes(Path(scratch))
        )
        benchmark_peers(Path(scratch))
