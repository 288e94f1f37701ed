"""The base class of the C kernels for dense layers, and the constant and sparse kernels.

Each kernel estimates its cost. The estimates select kernels and rank a search's candidates;
`verification` measures the actual cost.
"""

from functools import cached_property
from typing import ClassVar

import numpy as np

from sparsedeploy.backends.c.kernel_cost import KernelCost
from sparsedeploy.backends.cores import Dialect
from sparsedeploy.costs import COST_TABLES, OperationCost, price_operations
from sparsedeploy.fixed.dense import IntDense
from sparsedeploy.fixed.lookup import LinearLookupTable
from sparsedeploy.fixed.parameters import select_unsigned_width

_POLYNOMIAL_TABLE_BYTES = 900


class UnitGroup:
    """Consecutive units with the same activation, to be compiled for one dialect."""

    def __init__(self, layer: IntDense, dialect: Dialect) -> None:
        self.layer, self.dialect, self.operation_costs = layer, dialect, COST_TABLES[dialect]
        self.n_inputs, self.count = layer.weights.shape
        self.n_weights = int(np.count_nonzero(layer.weights))
        self.input_bits, self.weight_bits = layer.source.bits, layer.weight_bits
        self.has_wide_sums = layer.sum_bits == 64
        self.has_long_products = self.has_wide_sums and self.input_bits == 32
        # The bias as stored in C. With 64-bit sums it is added after the shift.
        self.bias = (layer.bias >> layer.shift * self.has_wide_sums).tolist()
        self.common_shift = None if np.ptp(layer.shift) else int(layer.shift[0])
        # The cost of one multiply-accumulate, with both factors in registers.
        counts = {"multiply_add": 1, "add_carry": self.has_wide_sums}
        counts[f"multiply_32x{max(self.weight_bits, 16)}"] = self.has_long_products
        self.term_cost = OperationCost(*price_operations(counts, dialect).tolist())


class LookupLayout:
    """A lookup table in C: knots for x >= 0, or with `has_segments` (value, slope) pairs.

    There are 2**index_bits segments, of which the outermost are constant.
    """

    def __init__(self, table: LinearLookupTable, has_segments: bool) -> None:
        self.table, self.has_segments = table, has_segments
        self.knots = [*table.knots.tolist(), int(table.knots[-1])]
        self.index_bits = (len(table.knots) - 1).bit_length() + 1
        self.last_index = 2**self.index_bits - 1 if has_segments else len(table.knots) - 1
        self.size = 4 * 2**self.index_bits if has_segments else 2 * len(self.knots)  # In bytes.

    def get_segments(self, extended: bool) -> list[list[int]]:
        """Return (value, slope) pairs. With `extended`, the value is the int16 intercept."""
        index = np.arange(self.last_index + 1) - (self.last_index + 1) // 2
        low, slope = self.table.get_segments(index)
        return np.column_stack([(low - extended * index * slope).astype(np.int16), slope]).tolist()


class Kernel:
    """One implementation of a unit group. `template` names its file in templates/c/kernels."""

    template: ClassVar[str]
    inlines_lookup: ClassVar[bool] = True
    is_assembly: ClassVar[bool] = False
    reads_words: ClassVar[bool] = False  # If set, the inputs must be word-aligned.

    def __init__(self, units: UnitGroup, lookup: LookupLayout | None) -> None:
        self.units, self.lookup = units, lookup
        self.n_read = units.n_inputs  # The input values that it reads, including padding.

    @cached_property
    def cost(self) -> KernelCost:
        raise NotImplementedError

    def add_activation_cost(self, cost: KernelCost, call_site_count: int) -> KernelCost:
        """Add the cost of the lookup function, which has `call_site_count` call sites."""
        units, lookup = self.units, self.lookup
        if not units.layer.lookup:
            return cost
        operation, size = "precise_lookup", _POLYNOMIAL_TABLE_BYTES
        if lookup:
            operation = "segment_lookup" if lookup.has_segments else "knot_lookup"
            size = lookup.size
        lookup_cost = units.operation_costs[operation]
        inlined = lookup is not None and lookup.has_segments and self.inlines_lookup
        copy_count, call_count = (call_site_count, 0) if inlined else (1, call_site_count)
        return cost._replace(
            code=cost.code + copy_count * lookup_cost.flash + 6 * call_count,
            tables=cost.tables + size,
            cycles=cost.cycles + units.count * (lookup_cost.cycles + (0 if inlined else 6)),
            fetched_bytes=cost.fetched_bytes + units.count * lookup_cost.flash,
            reads=cost.reads + 2 * units.count,
            unread_bytes=max(0, size - 8 * units.count),
        )


class ConstantKernel(Kernel):
    """Units without weights, such as the first logit of two classes."""

    template = ""

    @property
    def values(self) -> list[int]:
        return self.units.layer(np.zeros((1, self.units.n_inputs), dtype=np.int64))[0].tolist()

    @cached_property
    def cost(self) -> KernelCost:
        count = self.units.count
        return KernelCost(5 * count, cycles=2 * count, fetched_bytes=5 * count)


class SparseKernel(Kernel):
    """A loop over the non-zero weights of each unit, in compressed sparse row format."""

    template = "sparse"

    @property
    def entries(self) -> tuple[list[int], list[int], list[int]]:
        """The number of weights per unit, the input index of each weight, and its value."""
        by_unit = self.units.layer.weights.T
        units, inputs = np.nonzero(by_unit)
        counts = np.bincount(units, minlength=self.units.count)
        return counts.tolist(), inputs.tolist(), by_unit[units, inputs].tolist()

    @property
    def index_bits(self) -> int:
        return select_unsigned_width(self.units.n_inputs)

    @cached_property
    def cost(self) -> KernelCost:
        units, costs = self.units, self.units.operation_costs
        weight_cycles = 3 * costs["load"].cycles + units.term_cost.cycles
        weight_cycles += costs["loop_iteration"].cycles
        unit_cycles = costs["requantize"].cycles + 12
        cycles = weight_cycles * units.n_weights + unit_cycles * units.count + 15
        tables = (units.weight_bits + self.index_bits) / 8 * units.n_weights + 5.5 * units.count
        reads = 2 * (units.n_weights + units.count)
        cost = KernelCost(85 + units.term_cost.flash, tables, cycles, 8, 2 * cycles, reads)
        return self.add_activation_cost(cost, 1)
