"""The table of operation costs, against measurements of compiled code."""

import numpy as np
import pytest
from cost_samples import COMPONENTS, generate_samples
from support import require_program

from sparsedeploy.backends.cores import CORES, DEFAULT_CORES
from sparsedeploy.costs import CYCLES
from sparsedeploy.training.search.budget import Budget


def assert_close_to_one(ratios):
    errors = np.abs(np.subtract(ratios, 1))
    assert errors.max() < 0.35, ratios
    assert errors.mean(axis=0).max() < 0.15, ratios


@pytest.mark.parametrize("core", DEFAULT_CORES)
def test_estimates_match_measured_cycles_and_flash(core):
    """benchmarks/costs.py fits the table to other seeds."""
    require_program(f"{CORES[core].toolchain.prefix}gcc")
    ratios = []
    for network, entry in generate_samples(seed=1000):
        budget = Budget(core=core, entry=entry)
        estimated, measured = budget.estimate_usage(network), budget.measure_usage(network)
        ratios.append([estimated.cycles / measured.cycles, estimated.flash / measured.flash])
    assert_close_to_one(ratios)


@pytest.mark.parametrize("core", DEFAULT_CORES)
@pytest.mark.parametrize("component", COMPONENTS)
def test_component_estimates_match_measured_cycles(component, core):
    require_program(f"{CORES[core].toolchain.prefix}gcc")
    generate, estimate, measure = COMPONENTS[component]
    networks = list(map(generate, range(1000, 1004)))
    actual = [estimate(core, network)[CYCLES] for network in networks]
    expected = [measure(core, network)[CYCLES] for network in networks]
    assert_close_to_one(np.divide(actual, expected))
