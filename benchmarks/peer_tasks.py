"""sd.search against CMSIS-NN and emlearn, on the tasks and folds of ../shared/peers/tasks.csv.

    python benchmarks/peer_tasks.py [TASK ...]

Each peer's row sets a budget. In each of the three folds the search sees only the training rows,
and its choice is scored in fixed point on the others. Each budget runs the two stages of
`sd.search`, with one cache of fits for a fold's budgets. Our costs are the worst over inputs and
folds; the peers' are fold 0's mean. With all tasks, the plots in docs/images/ are redrawn.
"""

import sys
from dataclasses import dataclass

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from common import ROOT, get_shared_path, load_mice, load_table, print_table
from joblib import parallel_config
from peer_meter import measure_peer_cycles
from sklearn.datasets import load_digits

from sparsedeploy.fixed.quantize import quantize
from sparsedeploy.fixed.simulator import simulate_values
from sparsedeploy.parallel import run_tasks
from sparsedeploy.training.options import parse_options
from sparsedeploy.training.search.search import prepare_search
from sparsedeploy.verification.cost import measure_network

TASKS = ("mice", "digits", "wisdm", "myo")
ACCURACY_TOLERANCE = 0.005
SEARCH_OPTIONS = {"encoder": False, "transform": "none", "unknown_rate": 0, "random_state": 0}
COSTS = ("m0plus_cycles", "m4_cycles", "m4_flash")
PEERS = {
    "cmsis-nn s8": ("CMSIS-NN", "#d95f02", "s"),
    "emlearn int16": ("emlearn forests", "#7570b3", "^"),
}
SEARCH_COLOUR = "#00806b"


@dataclass(frozen=True)
class Target:
    """The maximum costs and the minimum accuracy, derived from one peer's row."""

    model: str
    accuracy: float
    m0plus_cycles: int
    m4_cycles: int
    m4_flash: int

    @property
    def options(self):
        """A search takes one core: the binding one, as Cortex-M0+ needs twice the cycles."""
        is_m0plus_binding = self.m0plus_cycles < 2 * self.m4_cycles
        core, cycles = (
            ("m0plus", self.m0plus_cycles) if is_m0plus_binding else ("m4", self.m4_cycles)
        )
        return parse_options(
            **SEARCH_OPTIONS, core=core, max_cycles=cycles, max_flash=self.m4_flash
        )


def load_task(task):
    """Features, labels and groups."""
    if task == "mice":
        return *load_mice()[:2], None
    if task == "digits":
        return *load_digits(return_X_y=True), None
    name, label, group = {
        "wisdm": ("wisdm.csv.gz", "class", "user"),
        "myo": ("myo_emg.csv.gz", "gesture", "subject"),
    }[task]
    frame = load_table(name)
    return frame.drop(columns=[label, group]), frame[label], frame[group].to_numpy()


def list_targets(rows):
    """Every CMSIS-NN row, and the most accurate forest."""
    for row in rows[rows.peer.str.startswith("cmsis")].itertuples():
        limits = row.m0plus_cycles // 3, row.m4_cycles // 2, row.m4_flash - 1
        yield row, Target(row.model, row.accuracy - ACCURACY_TOLERANCE, *limits)
    for row in rows[rows.peer.str.startswith("emlearn")].nlargest(1, "accuracy").itertuples():
        limits = row.m0plus_cycles, row.m4_cycles, row.m4_flash // 10
        yield row, Target(row.model, row.accuracy - ACCURACY_TOLERANCE, *limits)


def run_fold(task, fold, targets):
    """For each target: the test accuracy and the three costs."""
    X, y, groups = load_task(task)
    X, y = pd.DataFrame(X).rename(columns=str), np.asarray(y)
    index = np.arange(len(X)) if groups is None else pd.factorize(groups, sort=True)[0]
    test = index % 3 == fold
    groups = None if groups is None else groups[~test]
    options = parse_options(**SEARCH_OPTIONS, groups=groups, max_flash=2**30)
    prepared_search = prepare_search(X[~test], y[~test], options)
    results = []
    for target in targets:
        network = prepared_search.select_network(target.options)
        scores = simulate_values(quantize(network), network.source.select(X[test]))
        accuracy = np.mean(np.array(network.head.labels)[scores.argmax(axis=1)] == y[test])
        cycles = [measure_peer_cycles(network, core) for core in ("m0plus", "m4")]
        flash = measure_network(network, "m4", entries=["predict"]).max_cost.flash
        results.append([accuracy, *cycles, flash])
    return results


def compare_task(task, peers):
    """Yield our measurements for each target, and whether they all meet it."""
    rows, targets = zip(*list_targets(peers[peers.task == task]), strict=True)
    by_fold = np.array(run_tasks(run_fold, [(task, fold, targets) for fold in range(3)]))
    for row, target, results in zip(rows, targets, by_fold.swapaxes(0, 1), strict=True):
        measurements = dict(zip(COSTS, results[:, 1:].max(axis=0).astype(int), strict=True))
        accuracy = results[:, 0].mean()
        fits = all(measurements[cost] <= getattr(target, cost) for cost in COSTS)
        matches = fits and accuracy >= target.accuracy
        yield {"task": task, "peer": row, "accuracy": accuracy, "matches": matches, **measurements}


def print_results(task, results):
    def format_cells(result):
        peer = result["peer"]
        return [
            peer.model,
            f"{result['accuracy']:.4f} / {peer.accuracy:.4f}",
            *(f"{result[cost]:,} / {getattr(peer, cost):,}" for cost in COSTS),
        ]

    header = [f"{task}: peer's model", "accuracy, ours / theirs", "M0+ cycles", "M4 cycles"]
    print_table([*header, "M4 flash"], map(format_cells, results))


def plot_accuracy(measurements, peers, cost, label, name):
    figure, panels = plt.subplots(2, 2, figsize=(8.4, 5.6), layout="constrained")
    for task, axes in zip(TASKS, panels.flat, strict=True):
        task_measurements, task_peers = (
            measurements[measurements.task == task].sort_values(cost),
            peers[peers.task == task],
        )
        axes.plot(
            task_measurements[cost],
            100 * task_measurements.accuracy,
            "o-",
            color=SEARCH_COLOUR,
            ms=5,
            label="sparsedeploy",
        )
        for peer, (title, colour, marker) in PEERS.items():
            rows = task_peers[task_peers.peer == peer]
            axes.plot(rows[cost], 100 * rows.accuracy, marker, color=colour, ms=5, label=title)
        axes.set(title=task, xscale="log")
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.tick_params(which="minor", labelbottom=False)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(label, fontsize="medium")
    figure.supylabel("Accuracy on held-out rows (%)", fontsize="medium")
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False
    )
    figure.savefig(ROOT / "docs" / "images" / name, dpi=110)


def main(tasks):
    peers = pd.read_csv(get_shared_path("peers/tasks.csv"))
    results = []
    for task in tasks or TASKS:
        rows = list(compare_task(task, peers))
        print_results(task, rows)
        results += rows
    print(f"{sum(result['matches'] for result in results)} of {len(results)} rows match the peer")
    if not tasks:
        measurements = pd.DataFrame(results)
        plot_accuracy(
            measurements,
            peers,
            "m0plus_cycles",
            "Cortex-M0+ cycles a prediction",
            "accuracy-cycles.png",
        )
        plot_accuracy(
            measurements, peers, "m4_flash", "Cortex-M4 flash (bytes)", "accuracy-flash.png"
        )


if __name__ == "__main__":
    with parallel_config(n_jobs=-1):
        main(sys.argv[1:])
