"""Kernel selection: a quantized network as a sequence of C stages for each dialect."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np

from sparsedeploy.backends.c.assembly import generate_assembly_kernels
from sparsedeploy.backends.c.kernel_cost import KernelCost, compute_flash_and_cycles
from sparsedeploy.backends.c.kernels import (
    ConstantKernel,
    Kernel,
    LookupLayout,
    SparseKernel,
    UnitGroup,
)
from sparsedeploy.backends.c.table import generate_c_kernels
from sparsedeploy.backends.c.unrolled import UnrolledKernel
from sparsedeploy.backends.cores import CHIPS, Chip, Dialect, select_dialects
from sparsedeploy.fixed.dense import IntDense
from sparsedeploy.fixed.density import LOGIT_FLOOR, IntQuadratic
from sparsedeploy.fixed.lookup import LinearLookupTable
from sparsedeploy.fixed.network import IntNetwork

Optimize = Literal["speed", "size"]


class _Objective(NamedTuple):
    """1% fewer cycles justify `exchange_rate` per cent more flash.

    Flash is limited to max(`max_flash_ratio` * the minimum flash, `min_flash_limit`).
    """

    exchange_rate: float
    max_flash_ratio: float
    min_flash_limit: int = 0


# The manual guarantees a ratio of 3 for "speed"; 2.8 leaves a margin for estimation error.
_OBJECTIVES = {"speed": _Objective(10.0, 2.8, 1000), "size": _Objective(2.0, 1.15)}
_EPSILON = 1e-9
# The cost of NAME_predict without its kernels.
PREDICT_OVERHEAD = KernelCost(code=40, cycles=20, stack=24, fetched_bytes=40)
_MAX_UNROLLED_WEIGHTS = 4096  # Compilation is too slow for longer straight-line code.
# Without a chip, a loop must fit the smallest common instruction cache: 1 KB on an STM32. The
# caches of RISC-V parts are larger.
_MAX_LOOP_CODE = {"dsp": 1024, "thumb1": 1024, "riscv": 4096, "portable": 1024}


class Part(NamedTuple):
    """A kernel, its C name, and the index of its first output in the stage."""

    name: str
    first: int
    kernel: Kernel


@dataclass(eq=False)
class Stage:
    """A layer, gate or expert, as C functions from one array to another.

    `links` maps input indices to the model inputs that are read instead. `from_registers` is set if
    unrolled code computes the inputs, so that they can stay in registers.
    """

    name: str
    layer: IntDense
    output_bits: int = 32
    parts: list[Part] = field(default_factory=list)
    links: dict[int, int] = field(default_factory=dict)
    from_registers: bool = False

    @property
    def is_unrolled(self) -> bool:
        return all(isinstance(part.kernel, UnrolledKernel | ConstantKernel) for part in self.parts)

    @property
    def functions(self) -> list[Part]:
        return [part for part in self.parts if not isinstance(part.kernel, ConstantKernel)]

    @property
    def n_read(self) -> int:
        return max(part.kernel.n_read for part in self.parts)


def build_layers_context(
    network: IntNetwork, optimize: Optimize, core: str | None, chip: str | None
) -> dict[str, Any]:
    """Return the template variables for the layers. `body` names the template of NAME_predict."""
    dialects, switch = select_dialects(core, chip), network.switch
    body = (
        "chain" if not switch else "density" if isinstance(switch.gate, IntQuadratic) else "switch"
    )
    programs = {dialect: _list_stages(network) for dialect in dialects}
    for dialect, stages in programs.items():
        # The portable version targets other processors, so it is not tuned for the chip.
        tuned_for = CHIPS[chip] if chip and dialect == dialects[0] else None
        plan_stages(stages, dialect, optimize, tuned_for, is_chain=not switch)
    input_stages = [stages[: None if switch else 1] for stages in programs.values()]
    read_counts = [stage.n_read for stages in input_stages for stage in stages if stage.parts]
    n_values = max(1, len(network.inputs.scale), *read_counts)
    return {
        "dialects": dialects,
        "programs": programs,
        "body": body,
        "switch": switch,
        "input_bits": network.inputs.bits,
        "n_values": n_values + n_values % 2,
        "logit_floor": LOGIT_FLOOR,
    }


def _list_stages(network: IntNetwork) -> list[Stage]:
    """Return a chain of layers, or a gate and its experts, without kernels."""
    if not (switch := network.switch):
        return chain_layers([layer for layer in network.layers if isinstance(layer, IntDense)])
    experts = [Stage(f"expert{k}", expert) for k, expert in enumerate(switch.experts)]
    if isinstance(switch.gate, IntQuadratic):
        return [Stage("projections", switch.gate.projections), *experts]
    return [Stage("gate", switch.gate), *experts]


def chain_layers(layers: Sequence[IntDense]) -> list[Stage]:
    pairs = enumerate(pairwise(layers), 1)
    hidden = [Stage(f"hidden{k}", layer, following.source.bits) for k, (layer, following) in pairs]
    return [*hidden, Stage("output", layers[-1])]


def plan_stages(
    stages: list[Stage], dialect: Dialect, optimize: Optimize, chip: Chip | None, is_chain: bool
) -> None:
    """Select the kernels of the stages. If `is_chain`, each stage feeds the next."""
    groups = [(stage, *span) for stage in stages for span in _split_units(stage.layer)]
    candidates = [
        list_kernels(UnitGroup(stage.layer.take_units(start, stop), dialect), chip)
        for stage, start, stop in groups
    ]
    kernels = _select_kernels(candidates, _OBJECTIVES[optimize], chip)
    for (stage, start, _), kernel in zip(groups, kernels, strict=True):
        suffix = "_linear" if 0 < stage.layer.n_activated <= start else ""
        stage.parts.append(Part(stage.name + suffix, start, kernel))
    if is_chain and len(stages) > 1:
        _bypass_copies(*stages[:2])
        for previous, stage in pairwise(stages):
            stage.from_registers = previous.is_unrolled


def list_kernels(units: UnitGroup, chip: Chip | None) -> list[Kernel]:
    """Return every kernel that supports these units."""
    if not units.n_weights:
        return [ConstantKernel(units, None)]
    lookup, max_code = units.layer.lookup, np.inf if chip else _MAX_LOOP_CODE[units.dialect]
    layouts: list[LookupLayout | None] = [None]  # A polynomial table has a single layout.
    if isinstance(lookup, LinearLookupTable):
        layouts = [LookupLayout(lookup, has_segments) for has_segments in (False, True)]
    kernels: list[Kernel] = []
    for layout in layouts:
        loops = [*generate_c_kernels(units, layout), *generate_assembly_kernels(units, layout)]
        kernels += [kernel for kernel in loops if kernel.cost.code <= max_code]
        if units.n_weights <= _MAX_UNROLLED_WEIGHTS:
            kernels.append(UnrolledKernel(units, layout))
        if units.n_weights < 0.75 * units.layer.weights.size:
            kernels.append(SparseKernel(units, layout))
    return kernels


def _bypass_copies(first: Stage, second: Stage) -> None:
    """Remove the first stage's identity copies if unrolled code can read the inputs."""
    *parts, last = first.parts
    copies = last.kernel.units.layer
    only_copies = (
        copies.activation == "identity"
        and (copies.weights >= 0).all()
        and (copies.weights.sum(axis=0) == 1).all()
        and not (copies.bias.any() or copies.shift.any())
    )
    if parts and only_copies and second.is_unrolled:
        first.parts = parts
        second.links = dict(enumerate(copies.weights.argmax(axis=0).tolist(), last.first))


def _split_units(layer: IntDense) -> list[tuple[int, int]]:
    """Split the units where the activation changes, and after leading units without weights."""
    used = np.flatnonzero(layer.weights.any(axis=0))
    boundaries = {0, int(used[0]) if len(used) else 0, layer.n_activated, len(layer.bias)}
    return list(pairwise(sorted(boundaries)))


def _select_kernels(
    candidates: list[list[Kernel]], objective: _Objective, chip: Chip | None
) -> list[Kernel]:
    """Select one kernel from each list, greedily.

    Start from minimum flash, and take the swap with the best ratio of cycle reduction to flash
    growth, until no swap satisfies `objective`.
    """
    costs = [np.array([k.cost.to_vector(chip) for k in kernels]) for kernels in candidates]
    selected = [int(compute_flash_and_cycles(vectors, chip)[0].argmin()) for vectors in costs]
    initial_costs = (vectors[index] for vectors, index in zip(costs, selected, strict=True))
    total = sum(initial_costs, PREDICT_OVERHEAD.to_vector(chip))
    min_flash = float(compute_flash_and_cycles(total, chip)[0])
    max_flash = max(objective.max_flash_ratio * min_flash, objective.min_flash_limit)
    while True:
        swaps, current = [], compute_flash_and_cycles(total, chip)
        for group, vectors in enumerate(costs):
            changes = vectors - vectors[selected[group]]
            flash, cycles = compute_flash_and_cycles(total + changes, chip)
            flash_growth, cycle_reduction = np.log(flash / current[0]), np.log(current[1] / cycles)
            is_beneficial = cycle_reduction * objective.exchange_rate > flash_growth + _EPSILON
            ratios = cycle_reduction / np.maximum(flash_growth, _EPSILON)
            ratios[~is_beneficial | (flash > max_flash)] = -np.inf
            swaps.append((ratios.max(), group, int(ratios.argmax())))
        ratio, group, index = max(swaps)
        if ratio == -np.inf:
            return [kernels[i] for kernels, i in zip(candidates, selected, strict=True)]
        total = total + costs[group][index] - costs[group][selected[group]]
        selected[group] = index
