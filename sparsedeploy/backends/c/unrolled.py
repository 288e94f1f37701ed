"""The unrolled kernel: register tiling, and the order of loads and terms."""

from dataclasses import dataclass
from functools import cached_property
from itertools import batched
from typing import NamedTuple

import numpy as np

from sparsedeploy.backends.c.kernel_cost import KernelCost
from sparsedeploy.backends.c.kernels import Kernel
from sparsedeploy.fixed.parameters import INT32_MAX

# Accumulators that stay in registers: by default, on Cortex-M0+, and for 64-bit sums.
_TILE_SIZE, _THUMB1_TILE_SIZE, _WIDE_TILE_SIZE = 10, 6, 3
# The fraction of loads that grouping units by common inputs saves, relative to random groups.
_LOAD_SAVING = 0.1
_LOAD_GROUP_SIZE = 3  # NAME_GROUP_LOADS keeps them adjacent, so that a Cortex-M4 pipelines them.


class Term(NamedTuple):
    """One weight of a unit, and how it is accumulated without overflow.

    With `flush`, the 32-bit sum is first added to the 64-bit total. A `wide` product is added
    directly to that total.
    """

    unit: int
    weight: int
    flush: bool
    wide: bool


type Input = tuple[int, list[Term]]  # An input index and the terms that read it.


@dataclass(frozen=True)
class Tile:
    """Units whose accumulators are live together, and the inputs that they read."""

    units: list[int]
    inputs: list[Input]

    @cached_property
    def narrow(self) -> set[int]:
        """The units that need a 32-bit accumulator: all except those with only wide products."""
        terms = [term for _, terms in self.inputs for term in terms]
        only_wide = {term.unit for term in terms} - {term.unit for term in terms if not term.wide}
        return set(self.units) - only_wide


class UnrolledKernel(Kernel):
    """Straight-line code with constant weights, which loads each input once per tile."""

    template, inlines_lookup = "unrolled", False

    @property
    def n_tiles(self) -> int:
        tile_size = _THUMB1_TILE_SIZE if self.units.dialect == "thumb1" else _TILE_SIZE
        return -(-self.units.count // (_WIDE_TILE_SIZE if self.units.has_wide_sums else tile_size))

    @cached_property
    def tiles(self) -> list[Tile]:
        """Greedy tiling: add the unit whose inputs overlap most with those that the tile loads."""
        reads = self.units.layer.weights.T != 0
        unassigned, tiles = list(range(self.units.count)), []
        for remaining_tiles in range(self.n_tiles, 0, -1):
            units, loaded = [], np.zeros(self.units.n_inputs, dtype=bool)
            for _ in range(-(-len(unassigned) // remaining_tiles)):
                overlap = reads[unassigned] @ np.where(loaded, 1, -0.25)
                units.append(unassigned.pop(int(overlap.argmax())))
                loaded |= reads[units[-1]]
            tiles.append(self._schedule_tile(sorted(units), np.flatnonzero(loaded).tolist()))
        return tiles

    def _schedule_tile(self, units: list[int], loaded: list[int]) -> Tile:
        layer, headroom, inputs = self.units.layer, dict.fromkeys(units, INT32_MAX), []
        for index in loaded:
            terms = []
            for unit in units:
                if weight := int(layer.weights[index, unit]):
                    magnitude = abs(weight) * int(layer.source.bound[index])
                    wide, flush = magnitude > INT32_MAX, headroom[unit] < magnitude <= INT32_MAX
                    if not wide:
                        headroom[unit] = (INT32_MAX if flush else headroom[unit]) - magnitude
                    terms.append(Term(unit, weight, flush, wide))
            inputs.append((index, terms))
        return Tile(units, inputs)

    def group_loads(
        self, tile: Tile, from_registers: bool, portable_only: bool
    ) -> list[tuple[Input, ...]]:
        """Split a tile's inputs into groups that are loaded together before their terms."""
        if portable_only or self.units.dialect == "thumb1":
            return list(batched(tile.inputs, 1, strict=False))
        has_spare_registers = len(tile.units) <= _TILE_SIZE // 2 and not from_registers
        group_size = _LOAD_GROUP_SIZE * (1 + has_spare_registers)
        return list(batched(tile.inputs, group_size, strict=False))

    @staticmethod
    def group_fetches(loads: tuple[Input, ...]) -> list[tuple[int, ...]]:
        """Return the input indices of each NAME_GROUP_LOADS; none if the group is incomplete."""
        indices = [] if len(loads) % _LOAD_GROUP_SIZE else [index for index, _ in loads]
        return list(batched(indices, _LOAD_GROUP_SIZE, strict=True))

    @property
    def inputs_read(self) -> list[int]:
        return np.flatnonzero(self.units.layer.weights.any(axis=1)).tolist()

    @cached_property
    def cost(self) -> KernelCost:
        units, weights = self.units, self.units.layer.weights
        fan_out = np.count_nonzero(weights, axis=1)
        load_probability = 1 - (1 - fan_out / units.count) ** (units.count / self.n_tiles)
        expected_loads = (1 - _LOAD_SAVING) * self.n_tiles * load_probability.sum()
        magnitudes = np.abs(weights[weights != 0])
        is_shift = (np.bitwise_count(magnitudes) == 1) & (not units.has_wide_sums)
        n_products = np.count_nonzero(~is_shift)
        costs = units.operation_costs
        operations = [
            (max(np.count_nonzero(fan_out), expected_loads), costs["load"]),
            (len(magnitudes) - n_products, costs["shifted_add"]),
            (n_products, costs["load_constant"]),
            (n_products, units.term_cost),
            (units.count * (1 + units.has_wide_sums), costs["requantize"]),
        ]
        code, _, cycles = np.dot(*zip(*operations, strict=True))
        return self.add_activation_cost(KernelCost(code, 0, cycles, 0, code), units.count)
