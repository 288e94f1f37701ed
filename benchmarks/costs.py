"""Refit the table in sparsedeploy/costs.py to measurements of compiled models, and print it.

For fixed kernels an estimate is linear in the table, so finite differences give each model's
operation counts. The fit minimizes the squared relative errors of the estimates, plus a penalty
on relative changes of the entries, which keeps those that the models do not determine.
"""

import argparse
import sys
from functools import cache, partial

import numpy as np
from common import ROOT, print_table
from scipy.optimize import lsq_linear

import sparsedeploy as sd
from sparsedeploy.backends.c.program import PREDICT_OVERHEAD, build_layers_context
from sparsedeploy.backends.cores import CORES
from sparsedeploy.costs import COST_TABLES, OperationCost
from sparsedeploy.fixed.quantize import quantize
from sparsedeploy.training.search import budget
from sparsedeploy.training.search.budget import Budget

sys.path.append(str(ROOT / "tests"))
from cost_samples import COMPONENTS, generate_samples
from networks import make_dense_network

COLUMN_CORES = ("m4", "m0plus", "rv32imc")
OPERATIONS = list(COST_TABLES["dsp"])
KERNEL_OPERATIONS = OPERATIONS[: OPERATIONS.index("weight")]
OTHER_OPERATIONS = [
    name
    for name in OPERATIONS[len(KERNEL_OPERATIONS) :]
    if not name.startswith((*COMPONENTS, "state_byte"))
]
PENALTY = 0.1  # Doubling an entry costs as much as an error of 10% in one estimate.
DIFFERENCE_STEP = 1e-6  # Too small to change the selected kernels.


def generate_layer_sample(seed):
    random = np.random.default_rng(seed)
    widths, density = [*random.integers(4, 40, 2), random.integers(1, 5)], random.uniform(0.1, 1)
    network = make_dense_network(
        seed, widths, ["relu", "sigmoid"][seed % 2], False, density, exact=seed % 3 == 0
    )
    return sd.compact(network[0]), "predict"


quantize_once = cache(quantize)


def estimate_kernels(core, network, _entry):
    """Sum the estimates of the kernels that the export selects."""
    [stages] = build_layers_context(quantize_once(network), "speed", core, None)[
        "programs"
    ].values()
    costs = [PREDICT_OVERHEAD, *(part.kernel.cost for stage in stages for part in stage.parts)]
    return np.sum([(cost.code + cost.tables, 0, cost.cycles) for cost in costs], axis=0)


def estimate_entry_point(core, network, entry):
    return Budget(core=core, entry=entry).estimate_usage(network)[1:]


def measure_entry_point(core, network, entry):
    return Budget(core=core, entry=entry).measure_usage(network)[1:]


def refit_entries(operations, estimate, measure, samples, core):
    """Return the refitted entries, and the relative errors before and after the fit."""
    table = COST_TABLES[CORES[core].dialect]

    def estimate_samples():
        return np.array([estimate(core, *sample) for sample in samples])

    measured = np.array([measure(core, *sample) for sample in samples])
    estimated, derivatives = estimate_samples(), []
    for operation in operations:
        cost = table[operation]
        table[operation] = OperationCost(*np.add(cost, DIFFERENCE_STEP))
        derivatives.append((estimate_samples() - estimated) / DIFFERENCE_STEP)
        table[operation] = cost
    entries = np.array([table[operation] for operation in operations], float)
    # The unknowns are changes in units of max(entry, 1). An entry that is 0 on every core stays 0.
    is_free = np.any([[other[name] for name in operations] for other in COST_TABLES.values()], 0)
    # A resource that is not measured is 0 in both.
    units, magnitudes = np.maximum(entries, 1), np.maximum(measured, 1)
    errors = (estimated - measured) / magnitudes
    design = np.array(derivatives) * (units * is_free)[:, None] / magnitudes
    refitted_errors = errors.copy()
    for column, unit in enumerate(units.T):
        matrix = design[:, :, column].T
        changes = lsq_linear(
            np.vstack([matrix, PENALTY * np.eye(len(operations))]),
            np.r_[-errors[:, column], np.zeros(len(operations))],
            bounds=(-entries[:, column] / unit, np.inf),
            method="bvls",
        ).x
        entries[:, column] += changes * unit
        refitted_errors[:, column] += matrix @ changes
    return entries, errors, refitted_errors


def print_fit(operations, estimate, measure, samples):
    fits = list(map(partial(refit_entries, operations, estimate, measure, samples), COLUMN_CORES))
    rows = []
    for core, (_, *errors) in zip(COLUMN_CORES, fits, strict=True):
        flash, _, cycles = np.sqrt(np.square(errors).mean(axis=1)).T
        rows.append([core, *(f"{error:.1%}" for error in (*cycles, *flash))])
    print_table(["core", "RMS error in cycles", "refitted", "RMS error in flash", "refitted"], rows)
    for index, operation in enumerate(operations):
        costs = (entries[index] for entries, *_ in fits)
        cells = (", ".join(f"{round(x, 1 if x < 20 else None):g}" for x in cost) for cost in costs)
        print(f'    "{operation}": (({"), (".join(cells)})),')
    print()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "rows", choices=["kernels", *COMPONENTS, "others"], help="The rows to refit."
    )
    parser.add_argument("--seeds", type=int, default=8, help="The number of sets of models.")
    arguments = parser.parse_args()
    seeds = range(3 * arguments.seeds)
    if arguments.rows == "kernels":
        samples = list(map(generate_layer_sample, seeds))
        print_fit(KERNEL_OPERATIONS, estimate_kernels, measure_entry_point, samples)
    elif arguments.rows in COMPONENTS:
        generate, estimate, measure = COMPONENTS[arguments.rows]
        operations = [name for name in OPERATIONS if name.startswith(arguments.rows)]
        print_fit(operations, estimate, measure, [(generate(seed),) for seed in seeds])
    else:
        budget.estimate_layers = cache(budget.estimate_layers)  # Independent of these rows.
        sets = map(generate_samples, range(arguments.seeds))
        samples = [sample for samples in sets for sample in samples]
        print_fit(OTHER_OPERATIONS, estimate_entry_point, measure_entry_point, samples)
