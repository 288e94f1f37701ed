"""A constant function of an index in C: a table, or a few comparisons."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.fixed.parameters import select_unsigned_width

_MAX_PIECES = 3  # With more, a table is faster than comparisons.


class Piece(NamedTuple):
    """For an index i below `stop`, the value is `offset + slope * i`. The slope is 0 or 1."""

    stop: int
    offset: int
    slope: int


@dataclass(frozen=True, eq=False)
class IndexMap:
    """A value for each index: the bits of a float, or else a small integer."""

    values: Array
    is_bits: bool = False

    @property
    def type(self) -> str:
        return f"uint{32 if self.is_bits else select_unsigned_width(self.values.max(initial=0))}_t"

    @property
    def pieces(self) -> list[Piece]:
        """The values as a piecewise linear function of the index; empty if they need a table."""
        pieces: list[Piece] = []
        values, start = self.values.astype(np.int64), 0
        while start < len(values) and len(pieces) < _MAX_PIECES:
            remaining = values[start:]
            slope = int(not self.is_bits and np.diff(remaining[:2]).tolist() == [1])
            on_line = np.r_[remaining == remaining[0] + slope * np.arange(len(remaining)), False]
            stop = start + int(on_line.argmin())
            pieces.append(Piece(stop, int(remaining[0]) - slope * start, slope))
            start = stop
        return pieces if start == len(values) else []
