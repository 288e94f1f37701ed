"""A kernel's estimated cost, and the wait states that a chip adds to it."""

from typing import NamedTuple

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.backends.cores import Chip


class KernelCost(NamedTuple):
    """Bytes of code and of tables, cycles at zero wait states, and bytes of stack.

    One call fetches `fetched_bytes` of code, makes `reads` loads from the tables, and does not
    access `unread_bytes` of them.
    """

    code: float = 0
    tables: float = 0
    cycles: float = 0
    stack: float = 0
    fetched_bytes: float = 0
    reads: float = 0
    unread_bytes: float = 0

    def to_vector(self, chip: Chip | None) -> Array:
        """Return (code, tables, cycles, cold-cache waits for code, and for tables), which add."""
        if chip is None:
            return np.array([self.code, self.tables, self.cycles, 0, 0])
        code, data = chip.code, chip.data or chip.code
        fetches = (self.code if self.code <= code.size else self.fetched_bytes) / code.line_size
        lines = (self.tables - self.unread_bytes) / data.line_size if data.size else np.inf
        waits = fetches * code.wait_states, min(self.reads, lines) * data.wait_states
        return np.array([self.code, self.tables, self.cycles, *waits])


def compute_flash_and_cycles(vector: Array, chip: Chip | None) -> tuple[Array, Array]:
    """Reduce sums of `to_vector` along the last axis. Contents that fit a cache cause no waits."""
    code, tables, cycles, code_waits, table_waits = np.moveaxis(vector, -1, 0)
    flash = code + tables
    if chip is None:
        return flash, cycles
    if chip.data is None:
        return flash, cycles + (code_waits + table_waits) * (flash > chip.code.size)
    waits = code_waits * (code > chip.code.size) + table_waits * (tables > chip.data.size)
    return flash, cycles + waits
