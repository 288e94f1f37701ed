"""A resource budget, and a network's estimated or measured resource usage."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

import numpy as np

from sparsedeploy.backends.c.estimate import estimate_layers
from sparsedeploy.backends.cores import CORES, find_core
from sparsedeploy.costs import price_operations
from sparsedeploy.errors import require
from sparsedeploy.fixed.adapter import estimate_adapter_cost
from sparsedeploy.network.model import Network
from sparsedeploy.training.windows import estimate_cost
from sparsedeploy.verification.cost import measure_network
from sparsedeploy.verification.entries import select_entries

RESOURCE_UNITS = {
    "inputs": "input{}",
    "flash": "byte{} of flash",
    "ram": "byte{} of RAM",
    "cycles": "cycle{}",
}


def format_quantity(name: str, value: float) -> str:
    return f"{round(value):,} " + RESOURCE_UNITS[name].format("" if value == 1 else "s")


class ResourceUsage(NamedTuple):
    inputs: float
    flash: float
    ram: float
    cycles: float

    def __str__(self) -> str:
        return ", ".join(format_quantity(name, value) for name, value in self._asdict().items())


@dataclass(frozen=True)
class Budget:
    """Upper limits for the entry point `entry`, or by default for all. None means no limit."""

    inputs: int | None = None
    flash: int | None = None
    ram: int | None = None
    cycles: int | None = None
    core: str = "m4"
    chip: str | None = None
    entry: str | None = None

    def __post_init__(self) -> None:
        find_core(self.core)
        for name, limit in self.limits.items():
            valid = isinstance(limit, Integral) and limit > 0
            require(valid, f"--max-{name} must be a positive integer, not {limit!r}")

    @property
    def limits(self) -> dict[str, int]:
        return {
            name: getattr(self, name) for name in RESOURCE_UNITS if getattr(self, name) is not None
        }

    @property
    def needs_compiler(self) -> bool:
        return bool(self.limits.keys() - {"inputs"})

    @property
    def target(self) -> str:
        return self.chip or self.core

    @property
    def arguments(self) -> dict[str, int]:
        return {f"max_{name}": int(limit) for name, limit in self.limits.items()}

    @property
    def settings(self) -> dict[str, int | str]:
        """The entries that the model file records."""
        named = {"chip": self.chip, "entry": self.entry}
        return self.arguments | {name: value for name, value in named.items() if value}

    def __str__(self) -> str:
        return " and ".join(format_quantity(name, limit) for name, limit in self.limits.items())

    def compute_utilization(self, usage: ResourceUsage) -> float:
        """Return the maximum of usage / limit over the resources, which is at most 1 if all fit."""
        fractions = (getattr(usage, name) / limit for name, limit in self.limits.items())
        return max(fractions, default=0.0)

    def describe_excess(self, smallest: ResourceUsage, noun: str = "model") -> str:
        return f"no {noun} fits {self} on {self.target}; the smallest takes {smallest}"

    def measure_usage(
        self, network: Network, progress: Callable[[str], None] | None = None
    ) -> ResourceUsage:
        """Compile and emulate. A stream's cycles default to a hop passed as one block."""
        entries = select_entries(network.windows is not None, [self.entry] if self.entry else None)
        profile = measure_network(network, self.core, self.chip, entries)
        cost = profile.max_cost
        cycles = profile.costs.get("stream", cost).cycles
        usage = ResourceUsage(len(network.inputs), cost.flash, cost.ram, cycles)
        if progress:
            progress(f"  compiled {network.training['model']}: {usage}")
        return usage

    def estimate_usage(self, network: Network) -> ResourceUsage:
        """Estimate without a compiler, to rank candidates. A budget is checked by measurement."""
        cost = np.array(estimate_layers(network, self.core, self.chip))
        if network.windows:
            cost += estimate_cost(network.windows, self.core, self.entry)
        elif self.entry != "predict":
            entry = self.entry or "encode_int"
            counts = Counter({f"{entry}_call": 1, f"{entry}_input": len(network.inputs)})
            for step in network.preprocessing:
                counts.update(step.count_operations())
            cost += price_operations(counts, CORES[self.core].dialect)
        if network.adapter:
            cost += estimate_adapter_cost(network.adapter)
        return ResourceUsage(len(network.inputs), *cost)
