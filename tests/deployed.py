"""Small networks with each kind of preprocessing and decision rule, and their C callers."""

import subprocess
from dataclasses import replace

import numpy as np
from networks import make_dense
from support import require_program

from sparsedeploy.network.heads import ClassificationHead, RegressionHead
from sparsedeploy.network.model import Network
from sparsedeploy.network.postprocessing import MajorityVote
from sparsedeploy.network.preprocessing.columns import Indicators, Logarithm
from sparsedeploy.network.preprocessing.features import Features
from sparsedeploy.network.preprocessing.rows import RowScaling
from sparsedeploy.network.preprocessing.steps import apply_pipeline
from sparsedeploy.network.preprocessing.window_features import WindowFeature
from sparsedeploy.network.preprocessing.windows import Windows
from sparsedeploy.training.novelty.fitting import guard
from sparsedeploy.verification.toolchains import run_command

SENTINEL = -999.9  # Not exactly representable in float32.
WARNINGS = ["-Wall", "-Wextra", "-Werror"]


def make_linear_network(steps, X, n_classes=3, log=False, guarded=True, smooth=1, **head_fields):
    """A random linear model after these steps: a regression if there are no classes."""
    values = apply_pipeline(steps, X)
    features = Features.from_data(values)
    layer = make_dense(np.random.default_rng(1), values.shape[1], n_classes or 1)
    target = RegressionHead(("dose",), np.ones(1), np.full(1, 0.3), log)
    if n_classes:
        target = ClassificationHead("state", ("rest", "walk", "run")[:n_classes], **head_fields)
    network = Network(
        (*steps, features),
        (layer,),
        target,
        postprocessor=MajorityVote(smooth) if smooth > 1 else None,
    )
    return guard(network, X, network.predict(X), rate=0.05) if guarded else network


def make_table_network(*steps, **settings):
    """Positive columns and a category, with a sentinel for missing values."""
    random = np.random.default_rng(0)
    X = np.c_[random.lognormal(4, 0.5, (200, 4)), random.integers(0, 3, 200)]
    columns = Features.from_data(X, ["IL-1β", "CD4+", "CD4-", "names", "site"], standardize=False)
    columns = replace(columns, missing=(SENTINEL,), levels={"site": ("Oslo", "Köln", "2nd")})
    coded = Indicators(5, np.array([0, 1, 2, 3, 4, 4]), np.array([-1, -1, -1, -1, 1, 2]))
    return make_linear_network((columns, *steps, coded), X, **settings), X


def make_stream_network(**settings):
    """Four channels in units of 0.01, of which the last is unused; and three recordings."""
    random = np.random.default_rng(0)
    units = (
        WindowFeature("magnitude", ((0, 0, 1), (0, 2, -1)), 2, 10, n_hops=2),
        WindowFeature("sum", ((1, 0, 1),), 0, 10, stride=2),
        WindowFeature("maximum", ((2, 0, 1), (1, 0, -1)), 0, 10, n_hops=2),
        WindowFeature("negative", ((2, 0, 1),), 0, 10, first_hop=1, level=20),
    )
    windows = Windows(("ax", "ay", "az", "temp"), 24, 10, np.full(4, 100.0), units, rate=50.0)
    recordings = [random.normal(0, size, (503, 4)).round(2) for size in (0.5, 1, 2)]
    X = np.concatenate([windows.cut(item)[0] for item in recordings])
    return make_linear_network((windows,), X, **settings), recordings


NUMERIC = np.arange(5) < 4
TABLES = {
    "threshold": lambda: make_table_network(n_classes=2, positive=0, threshold=0.2),
    "logarithm": lambda: make_table_network(Logarithm(1.0 * NUMERIC), n_classes=0, log=True),
    "snv": lambda: make_table_network(
        RowScaling("snv", NUMERIC, NUMERIC, np.ones(5, bool)), n_classes=0
    ),
    "total": lambda: make_table_network(
        RowScaling("total", NUMERIC, NUMERIC, np.ones(5, bool)), positive=2, threshold=0.15
    ),
}


def build_program(directory, main, source, compiler="gcc"):
    """Compile a program with an export's C; return its path."""
    path = directory / ("main.c" if compiler == "gcc" else "main.cpp")
    path.write_text(main)
    run_command(
        [require_program("gcc"), "-std=c99", "-c", source, "-o", directory / "model.o"], "compiling"
    )
    flags = [*WARNINGS, f"-I{source.parent}"]
    run_command(
        [require_program(compiler), *flags, path, directory / "model.o", "-o", directory / "main"],
        "compiling",
    )
    return directory / "main"


def run_program(program, stdin_text=""):
    return subprocess.run(
        [program], input=stdin_text.encode(), capture_output=True, check=True
    ).stdout.decode()
