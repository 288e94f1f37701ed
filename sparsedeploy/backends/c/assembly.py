"""The dense assembly kernels for Cortex-M: register allocation, table layout and cost.

Each kernel computes a layer in one asm statement, so its speed is independent of the compiler
options. r0 points to the inputs and r1 to the weight blocks. No kernel writes r9, which some
platforms reserve.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import batched, groupby

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.backends.c.kernel_cost import KernelCost
from sparsedeploy.backends.c.kernels import LookupLayout, UnitGroup
from sparsedeploy.backends.c.table import DenseTable, list_lane_counts, list_unroll_factors

_DSP_REGISTERS = ("r2", "r3", "r4", "r5", "r6", "r7", "r8", "r10", "r11", "r12", "lr")
_THUMB1_SUMS = ("r8", "r10", "r11", "r12", "lr")
_MAX_PREPARED_INPUTS = 512  # The Thumb-1 kernel uses 4 bytes of stack per input.
# Compilers cannot determine the size of repeated assembly, and literal pools must stay in range.
_MAX_CODE = {"dsp": 3000, "thumb1": 800}
_SHORT_BRANCH_RANGE = 244  # The maximum loop body, in bytes, for a Thumb-1 conditional branch.


class DspTable(DenseTable):
    """Two products per instruction. With `paired`, 8-bit weights of two units share each halfword.

    A halfword is then 256 * a + (b + 128). One accumulator takes the halfwords, and a second takes
    a alone. The first minus 256 times the second is b's sum plus 128 times the sum of the inputs.
    """

    template, is_assembly, reads_words = "dsp", True, True

    def __init__(
        self, units: UnitGroup, lookup: LookupLayout | None, lanes: int, unroll: int, bits: int
    ) -> None:
        self.paired, self.bias_bits = bits == 8, units.layer.sum_bits
        self.n_words = lanes * bits // 16  # Weight words per input word.
        self.n_sums = lanes * (1 + units.has_wide_sums)
        # Input words per step: 2 if registers suffice, as consecutive loads are pipelined.
        self.depth = 1 + (2 * (1 + self.n_words) + self.n_sums <= len(_DSP_REGISTERS) - self.paired)
        self.per_step, load_count = 2 * self.depth, self.depth * (1 + self.n_words)
        super().__init__(units, lookup, lanes, unroll, bits)
        # The shift table is padded, so that blocks are contiguous.
        self.n_shifts += -self.n_shifts % 4
        if units.has_wide_sums:
            self.n_shifts = 8 - lanes * self.n_read * 2 % 8
        self.inputs, self.words = (
            _DSP_REGISTERS[: self.depth],
            _DSP_REGISTERS[self.depth : load_count],
        )
        self.sums = _DSP_REGISTERS[load_count : load_count + self.n_sums]
        self.lane_sums = _group_registers(self.sums, 1 + units.has_wide_sums)
        # Registers to save besides the operands. A paired kernel holds its loop bound in lr.
        self.saved_registers = _DSP_REGISTERS[4 : load_count + self.n_sums] + ("lr",) * self.paired
        self.step_size = 4 * len(self.words)  # Bytes of weights per step.

    @property
    def products(self) -> list[tuple[str, str, tuple[str, ...]]]:
        """The registers of each dual multiply-accumulate: weights, inputs and accumulators."""
        sums = _group_registers(self.sums, self.n_sums // self.n_words)
        return [
            (word, self.inputs[index % self.depth], sums[index // self.depth])
            for index, word in enumerate(self.words)
        ]

    def count_short_loads(self, step: int) -> int:
        """Count a step's loads that have a 16-bit encoding: into r2 to r7, at offsets below 128."""
        offsets = [4 * (step * self.depth + index) for index in range(self.depth)]
        offsets += [step * self.step_size + 4 * index for index in range(len(self.words))]
        return sum(offset < 128 for offset in offsets[:6])

    def group_steps(self, count: int) -> list[tuple[str, list[int]]]:
        """Group consecutive steps by their first load's suffix, which keeps them word-aligned."""
        groups = groupby(range(count), lambda step: ".w" * (self.count_short_loads(step) % 2))
        return [(width, list(steps)) for width, steps in groups]

    def arrange_tables(self, weights: Array, bias: Array) -> tuple[Array, Array]:
        if not self.paired:
            return weights, bias
        pairs = np.stack([weights[:, :, ::2] ^ -128, weights[:, :, 1::2]], axis=-1)
        bias = bias.copy()
        bias[:, ::2] += 256 * bias[:, 1::2]
        return pairs, bias.astype(np.int32)

    @cached_property
    def cost(self) -> KernelCost:
        loads, operations = self.depth + len(self.words), len(self.words) * (1 + 2 * self.paired)
        epilogue = _estimate_epilogue(self, (6, 20), (16, 46))
        epilogue = epilogue + (9 * self.units.has_wide_sums + self.paired) * np.array([1, 3.5])
        loop_cycles = self.iteration_count * (6 if self.paired else 8)
        block = self.n_steps * (loads + 1 + operations) + loop_cycles
        block += self.lanes * epilogue[0] + self.n_sums + 12
        saved_count = len(self.saved_registers)
        cycles = self.n_blocks * block + 2 * saved_count + 28 + self.paired * 3 * self.n_read
        # Loads of inputs, and of the first 128 bytes of weights, have 16-bit encodings.
        short = min(self.emitted_steps * len(self.words), 32) + self.emitted_steps * self.depth
        code = 4 * self.emitted_steps * (loads + operations) - 2 * short + self.lanes * epilogue[1]
        return _build_cost(self, code + 76 + 30 * self.paired, cycles, 4 * saved_count + 32, 3.2)


class Thumb1Table(DenseTable):
    """Multiplies right shifts of packed weight words, without masking their fields.

    With weights offset to be positive, and t[k] = word >> (k * bits), weight k is t[k] - t[k + 1] *
    2**bits. The inputs are therefore transformed to x[k] - x[k - 1] * 2**bits, whose dot product
    with t equals the required sum modulo 2**32.
    """

    template, is_assembly = "thumb1", True

    def __init__(
        self, units: UnitGroup, lookup: LookupLayout | None, lanes: int, unroll: int, bits: int
    ) -> None:
        self.per_step = 32 // bits
        super().__init__(units, lookup, lanes, unroll, bits)
        self.weight_type = f"uint{bits}_t"
        self.n_shifts += -self.n_shifts % 4
        self.inputs, self.sums = ("r2", "r3", "r4", "r5")[: self.per_step], _THUMB1_SUMS[:lanes]
        # For each ldmia of weights, a map from the loaded register to its accumulator.
        registers = ("r4", "r5", "r6")[self.per_step - 2 :]
        groups = _group_registers(self.sums, len(registers))
        self.loads = [dict(zip(registers, sums, strict=False)) for sums in groups]
        self.step_code = 2 * (1 + len(self.loads) + lanes * (3 * self.per_step - 1))
        self.has_short_branch = unroll * self.step_code <= _SHORT_BRANCH_RANGE

    def arrange_tables(self, weights: Array, bias: Array) -> tuple[Array, Array]:
        return weights + 2 ** (self.bits - 1), bias

    @cached_property
    def cost(self) -> KernelCost:
        epilogue = _estimate_epilogue(self, (18, 36), (25, 46)) + np.array([5, 8])
        step = self.step_code / 2 + self.per_step + self.lanes
        block = self.n_steps * step + self.iteration_count * (6 - self.has_short_branch)
        cycles = self.n_blocks * (block + self.lanes * epilogue[0] + 18) + 8 * self.n_read + 70
        code = self.emitted_steps * self.step_code + self.lanes * epilogue[1] + 140
        return _build_cost(self, code, cycles, 4 * self.n_read + 64, 1.6)


def _group_registers(registers: tuple[str, ...], size: int) -> list[tuple[str, ...]]:
    return list(batched(registers, size, strict=False))


def _estimate_epilogue(
    kernel: DenseTable, segments: tuple[int, int], knots: tuple[int, int]
) -> Array:
    """Return (cycles, bytes) from an accumulator to its output, given those of each lookup."""
    shift = {None: (3, 6), 0: (0, 0)}.get(kernel.units.common_shift, (1, 3))
    if kernel.lookup:
        return np.add(shift, segments if kernel.lookup.has_segments else knots)
    return np.add(shift, (3, 7) if kernel.units.layer.activation == "relu" else (1, 3))


def _build_cost(
    kernel: DenseTable, code: float, cycles: float, stack: int, bytes_per_cycle: float
) -> KernelCost:
    lookup, count = kernel.lookup, kernel.units.count
    tables = kernel.table_size + (lookup.size if lookup else 0)
    reads = kernel.table_size / 4 + (count * (2 - lookup.has_segments) if lookup else 0)
    unread = max(0, lookup.size - 8 * count) if lookup else 0
    return KernelCost(code, tables, cycles, stack, bytes_per_cycle * cycles, reads, unread)


def generate_assembly_kernels(
    units: UnitGroup, lookup: LookupLayout | None
) -> Iterator[DenseTable]:
    """Yield the assembly kernels that support these units."""
    is_interpolated = lookup and lookup.table.fraction_bits
    if units.weight_bits > 16 or (units.layer.lookup and not is_interpolated):
        return
    shapes: list[tuple[int, int]] = []  # Pairs of the lane count and the width of a weight.
    if units.dialect == "dsp" and units.input_bits == 16:
        shapes = [(n, 16) for n in list_lane_counts(units.count, 3 if units.has_wide_sums else 5)]
        if units.weight_bits == 8 and not units.has_wide_sums and units.count > 1:
            shapes += [(n, 8) for n in list_lane_counts(units.count, 6, multiple=2)]
    elif units.dialect == "thumb1" and not units.has_wide_sums:
        widths = list_lane_counts(units.count, 5) if units.n_inputs <= _MAX_PREPARED_INPUTS else []
        shapes = [(n, units.weight_bits) for n in widths]
    kernel_class = DspTable if units.dialect == "dsp" else Thumb1Table
    for lanes, bits in shapes:
        rolled = kernel_class(units, lookup, lanes, 1, bits)
        # The input offsets of one iteration must fit the 128-byte range of a 16-bit load.
        for unroll in list_unroll_factors(rolled.n_steps, 64 // rolled.per_step):
            kernel = kernel_class(units, lookup, lanes, unroll, bits)
            if kernel.cost.code <= _MAX_CODE[units.dialect]:
                yield kernel
