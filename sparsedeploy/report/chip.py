"""The report's section on the default C export: its fixed-point error and its cost on each core."""

from dataclasses import astuple

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.backends.cores import CORES, DEFAULT_CORES
from sparsedeploy.errors import ToleranceError
from sparsedeploy.fixed import probes, tolerance
from sparsedeploy.fixed.network import IntNetwork
from sparsedeploy.formatting import TextTable
from sparsedeploy.network.model import Network
from sparsedeploy.report.section import Section
from sparsedeploy.verification.cost import measure_export
from sparsedeploy.verification.entries import ADAPTER_ENTRIES, ENTRIES
from sparsedeploy.verification.exported import export_temporarily
from sparsedeploy.verification.toolchains import describe_missing_compiler, has_compiler


def build_chip_section(network: Network, X: Array | None) -> Section:
    section = Section("On the chip")
    try:
        with export_temporarily(network) as export:
            cores = list(filter(has_compiler, DEFAULT_CORES))
            costs = {core: measure_export(export, core).costs for core in cores}
    except ToleranceError as error:
        section.paragraphs.append(f"Not measured, since the default export fails: {error}.")
        return section
    section.paragraphs.append(_describe_fixed_point_error(export.network, X))
    section.paragraphs += [
        f"Not measured on {CORES[core].title}: {describe_missing_compiler(core)}."
        for core in DEFAULT_CORES
        if core not in cores
    ]
    if cores:
        descriptions = ENTRIES | ADAPTER_ENTRIES
        entries = "; ".join(f"{entry} is {descriptions[entry]}" for entry in costs[cores[0]])
        section.paragraphs += [
            "Costs are the worst case of the compiled default export. Sizes are in bytes, and RAM "
            "includes the stack and the caller's buffers. Cycles assume zero wait states.",
            f"Entry points: {entries}.",
        ]
        rows = [
            [f"{CORES[core].title}, {entry}", *map("{:,}".format, astuple(cost))]
            for core in cores
            for entry, cost in costs[core].items()
        ]
        header = ["core and entry point", "flash", "RAM", "stack", "cycles"]
        section.tables.append(TextTable("Cost on each core", header, rows))
    return section


def _describe_fixed_point_error(int_network: IntNetwork, X: Array | None) -> str:
    network = int_network.source
    unit = "windows" if network.windows else "rows"
    source = f"synthetic {unit}" if X is None else f"{unit} of the data"
    comparison = tolerance.compare_with_float(
        int_network, probes.generate_typical_rows(network) if X is None else X
    )
    errors, tolerances = comparison.max_errors, tolerance.get_tolerances(network)
    index, row_count = int(np.argmax(errors / tolerances)), comparison.is_included.sum()
    text = (
        f"Fixed-point error: at most {errors[index]:.3g} in {network.head.value_columns[index]} "
        f"on {row_count:,} {source}, against a tolerance of {tolerances[index]:.3g}."
    )
    if errors[index] > tolerances[index]:
        text += f" That exceeds it: export with --data, to choose the precision on such {unit}."
    if excluded_count := len(comparison.errors) - row_count:
        text += (
            f" Excluded as out of range, or for a gate margin below tolerance: {excluded_count:,}."
        )
    return text
