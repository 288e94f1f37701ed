"""Dense kernels with a weight table, in blocks of units that share each input load."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.backends.c.kernel_cost import KernelCost
from sparsedeploy.backends.c.kernels import Kernel, LookupLayout, UnitGroup

# The number of 32-bit and of 64-bit accumulators that a compiler keeps in registers.
_MAX_LANES = {"dsp": (5, 2), "thumb1": (3, 1), "riscv": (16, 4), "portable": (4, 2)}
_MAX_UNROLL, _MAX_TERMS_PER_ITERATION = 12, 64


class Block(NamedTuple):
    """The tables of one block, whose first unit has the index `first`."""

    first: int
    bias: list[int]
    weights: list[int]
    shift: list[int]


class DenseTable(Kernel):
    """Blocks of `lanes` units. A step accumulates `per_step` inputs into each lane.

    A loop iteration performs `unroll` steps, and the remaining steps follow the loop. A kernel
    with no iterations is fully unrolled.
    """

    per_step = 1
    bias_bits = 32

    def __init__(
        self, units: UnitGroup, lookup: LookupLayout | None, lanes: int, unroll: int, bits: int = 0
    ) -> None:
        """`bits` is the width of a weight in the table, by default the narrowest that fits."""
        super().__init__(units, lookup)
        self.lanes, self.unroll, self.bits = lanes, unroll, bits or units.weight_bits
        self.weight_type = f"int{self.bits}_t"
        self.n_steps = -(-units.n_inputs // self.per_step)
        self.n_read = self.n_steps * self.per_step
        self.iteration_count = self.n_steps // unroll if self.n_steps >= 2 * unroll else 0
        self.remainder_steps = self.n_steps - self.iteration_count * unroll
        self.emitted_steps = unroll * (self.iteration_count > 0) + self.remainder_steps
        self.n_blocks = -(-units.count // lanes)
        self.last_lanes = units.count - (self.n_blocks - 1) * lanes  # The others are padding.
        self.n_shifts = lanes * (units.common_shift is None)  # The length of a block's shift table.

    @property
    def table_size(self) -> int:
        block = self.lanes * (self.n_read * self.bits + self.bias_bits) // 8 + self.n_shifts
        return self.n_blocks * (block + -block % 4)

    def arrange_tables(self, weights: Array, bias: Array) -> tuple[Array, Array]:
        """Lay out weights of shape (block, step, lane, input) and biases of shape (block, lane)."""
        return weights, bias

    @property
    def blocks(self) -> list[Block]:
        layer, padding = self.units.layer, (0, self.lanes - self.last_lanes)
        weights = np.pad(layer.weights, ((0, self.n_read - self.units.n_inputs), padding))
        weights = weights.reshape(self.n_steps, self.per_step, self.n_blocks, self.lanes)
        bias = layer.bias if self.bias_bits == 64 else np.array(self.units.bias)
        bias, shift = (np.pad(v, padding).reshape(-1, self.lanes) for v in (bias, layer.shift))
        weights, bias = self.arrange_tables(weights.transpose(2, 0, 3, 1), bias)
        shift = np.pad(shift, ((0, 0), (0, self.n_shifts)))[:, : self.n_shifts]
        return [
            Block(index * self.lanes, *(table.ravel().tolist() for table in tables))
            for index, tables in enumerate(zip(bias, weights, shift, strict=True))
        ]


class PlainTable(DenseTable):
    """The dense kernel in portable C."""

    template = "table"

    @property
    def splits_sums(self) -> bool:
        """Without a long multiply-accumulate, two 32-bit sums are faster than one of 64 bits.

        They determine the 64-bit sum if the terms' low halves total less than 2**32.
        """
        units = self.units
        lacks_long_multiply = units.dialect in ("thumb1", "riscv") and units.n_inputs < 2**16
        return lacks_long_multiply and units.has_wide_sums and not units.has_long_products

    @cached_property
    def cost(self) -> KernelCost:
        units, costs = self.units, self.units.operation_costs
        load, iteration, requantize = costs["load"], costs["loop_iteration"], costs["requantize"]
        step = load.cycles + self.lanes * (load.cycles + units.term_cost.cycles)
        block = self.n_steps * step + self.iteration_count * iteration.cycles + iteration.cycles + 3
        cycles = self.n_blocks * (block + self.lanes * requantize.cycles) + 12
        code = self.emitted_steps * (load.flash + self.lanes * (load.flash + units.term_cost.flash))
        code += self.lanes * requantize.flash * (1 + units.has_wide_sums) + 2 * iteration.flash + 30
        reads = self.n_blocks * self.lanes * (self.n_steps + 1)
        cost = KernelCost(code, self.table_size, cycles, 8, 2.2 * cycles, reads)
        return self.add_activation_cost(cost, self.lanes)


class PackedTable(PlainTable):
    """A single unit with the DSP extension. It is inlined, which avoids the call overhead."""

    reads_words, per_step = True, 4

    @cached_property
    def cost(self) -> KernelCost:
        costs = self.units.operation_costs
        iteration, requantize = costs["loop_iteration"], costs["requantize"]
        loop_cycles = (iteration.cycles + 1) * self.iteration_count
        cycles = 7 * self.n_steps + loop_cycles + requantize.cycles + 4
        loop_code = iteration.flash * (self.iteration_count > 0)
        code = 16 * self.emitted_steps + loop_code + requantize.flash + 14
        cost = KernelCost(code, self.table_size, cycles, 8, 2.3 * cycles, self.table_size / 4)
        return self.add_activation_cost(cost, 1)


def list_lane_counts(n_units: int, maximum: int, multiple: int = 1) -> list[int]:
    """Return candidate block widths up to `maximum` that minimize the padding lanes."""
    block_counts = {-(-n_units // lanes) for lanes in (maximum, maximum - 1, maximum // 2) if lanes}
    lane_counts = (-(-n_units // count) for count in block_counts)
    return sorted({lanes + -lanes % multiple for lanes in lane_counts})


def list_unroll_factors(n_steps: int, maximum: int) -> list[int]:
    """Return candidate unroll factors: small ones, and large ones that leave a short remainder."""
    factors = {1, 2, 3, 4, 6, 8, 12, 16, *(n_steps // count for count in (1, 2, 3, 4))}
    return sorted(factor for factor in factors if 0 < factor <= min(maximum, n_steps))


def generate_c_kernels(units: UnitGroup, lookup: LookupLayout | None) -> Iterator[DenseTable]:
    for lanes in list_lane_counts(units.count, _MAX_LANES[units.dialect][units.has_wide_sums]):
        max_unroll = min(_MAX_UNROLL, _MAX_TERMS_PER_ITERATION // lanes)
        factors = list_unroll_factors(units.n_inputs, max_unroll)
        if units.dialect == "riscv":  # A wide block's remainder steps cost much flash.
            factors = list(range(1, min(_MAX_UNROLL, units.n_inputs) + 1))
        for unroll in factors:
            yield PlainTable(units, lookup, lanes, unroll)
    if (units.dialect, units.count, units.input_bits, units.has_wide_sums) == ("dsp", 1, 16, False):
        for unroll in list_unroll_factors(-(-units.n_inputs // 4), 16):
            yield PackedTable(units, lookup, 1, unroll, bits=16)
