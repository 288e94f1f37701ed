"""Sparse and clusterwise PLS against R, and their growth: python benchmarks/pls_speed.py"""

import resource
import shutil
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from common import load_table, measure_best_time, print_table

from sparsedeploy import ClusterwiseSparsePLS, SparsePLSCV
from sparsedeploy.datasets.clusters import simulate_clusters

# Seconds recorded with R 4.2.2. "matmul" is a 1000 x 1000 product on the same machine.
RECORDED = {"liver": 4.24, "simulation": 0.79, "mbclusterwise": 286, "matmul": 0.043}
CV_SPLS = """
suppressMessages(library(spls))
data <- as.matrix(read.table(commandArgs(TRUE)[1]))
once <- function() capture.output(
    cv.spls(data[, -1], data[, 1], fold = 10, K = 1:5, eta = 1:9 / 10, plot.it = FALSE))
cat(min(replicate(3, sum(system.time(once())[1:2]))))
"""


def time_in_r(X, y):
    """Return the CPU seconds of cv.spls, or None if R or spls is not installed."""
    if not shutil.which("Rscript"):
        return None
    with tempfile.TemporaryDirectory() as directory:
        script, data = Path(directory, "cv.R"), Path(directory, "data.txt")
        script.write_text(CV_SPLS)
        np.savetxt(data, np.column_stack([y, X]))
        process = subprocess.run(["Rscript", script, data], capture_output=True, text=True)
    return float(process.stdout) if process.returncode == 0 else None


def time_fit(model, X, y, repeats):
    return measure_best_time(lambda: model.fit(X, y), repeats)[0]


def compare_with_r():
    square = np.random.default_rng(0).random((1000, 1000))
    matmul_seconds = measure_best_time(lambda: square @ square)[0]
    print(f"Matrix product: {matmul_seconds:.3f} s. Recorded times are scaled by it.\n")
    scaled = {name: value * matmul_seconds / RECORDED["matmul"] for name, value in RECORDED.items()}
    genes = load_table("liver_genes.csv.gz").iloc[:, 1:].to_numpy()
    tables = {
        "liver": (genes, load_table("liver_clinic.csv")["ALT.IU.L."].to_numpy()),
        "simulation": simulate_clusters()[:2],
    }
    rows = []

    def add_row(task, our_seconds, peer, peer_seconds):
        rows.append(
            [
                task,
                f"{our_seconds:.4f}",
                peer,
                f"{peer_seconds:.2f}",
                f"{peer_seconds / our_seconds:.0f}x",
            ]
        )

    for name, (X, y) in tables.items():
        measured, our_seconds = time_in_r(X, y), time_fit(SparsePLSCV(), X, y, 30)
        peer = "cv.spls, measured" if measured else "cv.spls, recorded"
        add_row(f"SparsePLSCV, {name}", our_seconds, peer, measured or scaled[name])
    for task, options in [
        ("K = 2, density gate, hard rule", {"gate": "density", "rule": "hard"}),
        ("K = 2, gate and rule cross-validated", {}),
    ]:
        our_seconds = time_fit(
            ClusterwiseSparsePLS(2, random_state=0, **options), *tables["simulation"], 5
        )
        add_row(
            f"simulation, {task}", our_seconds, "mbclusterwise, recorded", scaled["mbclusterwise"]
        )
    print_table(["task", "seconds", "peer", "its seconds", "speed-up"], rows)


def measure_time_and_memory(model, shape):
    """Return the CPU seconds of one fit, and the process's peak memory."""
    seconds = time_fit(model, *simulate_clusters(*shape)[:2], 1)
    return f"{seconds:.2f} s, {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MB"


def report_scaling():
    models = SparsePLSCV(), ClusterwiseSparsePLS(random_state=0)
    rows = []
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:  # a fresh process for each fit
        for shape in (200, 5000), (200, 50_000), (2000, 100), (20_000, 100):
            cells = pool.map(measure_time_and_memory, models, [shape] * 2)
            rows.append(["{:,} × {:,}".format(*shape), *cells])
    print_table(["table", "SparsePLSCV", "ClusterwiseSparsePLS, all defaults"], rows)


if __name__ == "__main__":
    compare_with_r()
    report_scaling()
