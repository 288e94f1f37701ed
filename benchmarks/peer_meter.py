"""Cycles by the timing model with which the peers were recorded, so that both sides compare.

That model omits the Cortex-M4 stalls that `sparsedeploy profile` counts.
"""

import runpy
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from common import get_shared_path

import sparsedeploy as sd
from sparsedeploy.verification.cost import build_calls
from sparsedeploy.verification.execution import write_harness
from sparsedeploy.verification.exported import export_temporarily


@cache
def load_meter():
    return runpy.run_path(get_shared_path("tools/meter.py"))["measure"]


def run_meter(export, entry, calls, core, chip=None):
    """Pass each byte string in `calls` to one entry point of the export."""
    with TemporaryDirectory() as directory:
        sources = [write_harness(export, Path(directory), "entries"), export.source]
        return load_meter()(sources, core, calls, 0, ["-O2", f"-Dentry_{entry}=entry"], chip=chip)


def measure_peer_cycles(network, core, chip=None, entry="predict"):
    """Return the cycles of the slowest call, plus the mean wait states of `chip`."""
    with export_temporarily(sd.compact(network), chip) as export:
        calls = build_calls(export.network)[0][entry]
        result = run_meter(export, entry, calls, core)
        mean_cycles = run_meter(export, entry, calls, core, chip).cycles if chip else result.cycles
    return round(result.worst_cycles + mean_cycles - result.cycles)
