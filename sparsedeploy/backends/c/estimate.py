"""A fast cost estimate for a network's layers, without quantization or compilation."""

from typing import NamedTuple

import numpy as np

from sparsedeploy.backends.c.kernel_cost import KernelCost, compute_flash_and_cycles
from sparsedeploy.backends.c.program import PREDICT_OVERHEAD, Stage, chain_layers, plan_stages
from sparsedeploy.backends.cores import CHIPS, CORES, Dialect, resolve_core
from sparsedeploy.costs import COST_TABLES, price_operations
from sparsedeploy.fixed.dense import IntDense
from sparsedeploy.fixed.lookup import build_lookup_table
from sparsedeploy.fixed.parameters import QuantizationParameters
from sparsedeploy.network.layers import Dense, Quadratic, Switch
from sparsedeploy.network.model import Network

_TYPICAL_LOOKUP = build_lookup_table(input_scale=2.0**-20, spacing=2.0**-4)
_TYPICAL_WEIGHT = 999  # Needs 16 bits, and is not a power of two.
_LOOP_CODE = 300  # Bytes of code in a density gate or in the soft rule's weighted sum.


class Estimate(NamedTuple):
    """The cost of NAME_predict in bytes and cycles. `ram` includes the caller's buffers."""

    flash: float
    ram: float
    cycles: float


def estimate_layers(network: Network, core: str, chip: str | None = None) -> Estimate:
    """Sum the kernel cost estimates of a compacted network, assuming 16-bit weights."""
    dialect = CORES[resolve_core(core, chip) or core].dialect
    chip_record, switch = CHIPS[chip] if chip else None, network.switch
    stages, overhead = _describe_switch(switch, dialect) if switch else _describe_chain(network)
    plan_stages(stages, dialect, "speed", chip_record, is_chain=not switch)
    costs = [[part.kernel.cost for part in stage.parts] for stage in stages if stage.parts]
    vectors = np.array([sum(cost.to_vector(chip_record) for cost in stage) for stage in costs])
    if switch and switch.rule == "hard":
        vectors[1 - len(switch.experts) :, 2:] = 0  # Only one expert runs.
    total = vectors.sum(axis=0) + PREDICT_OVERHEAD.to_vector(chip_record)
    flash, cycles = compute_flash_and_cycles(total + overhead.to_vector(chip_record), chip_record)
    buffers = (
        2 * network.features.n_outputs + 4 * len(network.outputs) + 3 * network.counts["units"]
    )
    kernel_stack = max(cost.stack for stage in costs for cost in stage)
    stack = PREDICT_OVERHEAD.stack + overhead.stack + kernel_stack
    return Estimate(float(flash), buffers + stack, float(cycles))


def _describe_chain(network: Network) -> tuple[list[Stage], KernelCost]:
    """Return the proxy layers, and the cost of the argmax."""
    n_comparisons = max(network.head.class_count - 1, 0)
    layers = chain_layers([_build_proxy_layer(layer) for layer in network.dense_layers])
    code = 8 * n_comparisons
    return layers, KernelCost(code, cycles=5 * n_comparisons, fetched_bytes=code)


def _describe_switch(switch: Switch, dialect: Dialect) -> tuple[list[Stage], KernelCost]:
    """Return the proxy layers, largest expert first, and the cost of the gate and the mixture."""
    gate, operation_costs = switch.gate, COST_TABLES[dialect]
    code, tables, cycles = 60.0, 0, 10.0 * len(switch.experts)
    if isinstance(gate, Quadratic):
        counts = {"load": 3, "multiply_32x16": 2, "loop_iteration": 1}
        term_cycles = price_operations(counts, dialect)[2] + 4
        code, tables = code + _LOOP_CODE, 4 * gate.means.size
        cycles += term_cycles * gate.means.size + 100
        axes = gate.projections.reshape(-1, gate.n_inputs).T
        gate_layer = _build_proxy_layer(Dense(axes, np.zeros(axes.shape[1])), sum_bits=64)
        cycles += (operation_costs["multiply_32x32"].cycles + 10) * axes.shape[1]
    else:
        gate_layer = _build_proxy_layer(gate)
    if switch.rule == "soft":
        code += _LOOP_CODE
        cycles += (90 + 8 * operation_costs["multiply_32x16"].cycles) * len(switch.experts)
    experts = sorted(switch.experts, key=lambda expert: -expert.n_weights)
    layers = [Stage("", layer) for layer in (gate_layer, *map(_build_proxy_layer, experts))]
    return layers, KernelCost(code, tables, cycles, 48, 2 * cycles, tables / 2)


def _build_proxy_layer(layer: Dense, sum_bits: int = 32) -> IntDense:
    """Return an integer layer with the same zeros and powers of two, which determine the cost."""
    n_inputs, n_units = layer.weights.shape
    zeros = np.zeros(n_units, dtype=np.int64)
    source = QuantizationParameters(np.ones(n_inputs), np.zeros(n_inputs), np.ones(n_inputs))
    lookup = _TYPICAL_LOOKUP if layer.activation in ("sigmoid", "tanh") else None
    # A power of two becomes 1, which preserves skip connections.
    is_power = np.frexp(np.abs(layer.weights))[0] == 0.5
    weights = np.where(is_power, 1, _TYPICAL_WEIGHT * (layer.weights != 0))
    return IntDense(
        weights, zeros, zeros, sum_bits, source, layer.activation, layer.n_linear, lookup
    )
