"""The valid range of each feature on a device, and the rows that are outside it."""

from dataclasses import dataclass
from typing import cast

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.network.preprocessing.base import Status
from sparsedeploy.network.preprocessing.features import Features, as_float32
from sparsedeploy.network.preprocessing.steps import Pipeline, Source

# A range is an integer number of cells, so that a device stores its length in one byte. With at
# least MAX_CELLS / 2 cells, rounding widens it by less than 1%.
CELL_BITS, MAX_CELLS = 11, 255
MAGNITUDE_BITS = 29  # Both ends of a range, in units of 2**power, fit in this many bits.
MIN_POWER = -126  # The exponent of the smallest normal float32.
FLOAT32_ROUNDING = 2.0**-24  # The relative rounding error.


@dataclass(frozen=True, eq=False)
class Ranges:
    """Each range starts at `start` units of `2**power`, and is `cells << cell_bits` units long."""

    power: Array
    start: Array
    cells: Array
    cell_bits: Array | int = CELL_BITS

    @classmethod
    def from_features(cls, features: Features, headroom: float) -> Ranges:
        """Return ranges `headroom` times as wide as the training ranges, with their midpoints."""
        midpoint, half = (features.high + features.low) / 2, (features.high - features.low) / 2
        radius = headroom * np.where(half > 0, half, features.scale)
        radius += 2 * FLOAT32_ROUNDING * (np.abs(midpoint) + radius)
        unit = np.maximum(
            2 * radius / ((MAX_CELLS - 1) << CELL_BITS),
            (np.abs(midpoint) + radius) / (2**MAGNITUDE_BITS - 2**CELL_BITS),
        )
        power = np.maximum(np.ceil(np.log2(unit)), MIN_POWER)
        cells = np.ceil(2 * (radius / np.exp2(power) + 1) / 2**CELL_BITS)
        start = np.rint(midpoint / np.exp2(power)) - cells * 2 ** (CELL_BITS - 1)
        return cls(power.astype(np.int64), start.astype(np.int64), cells.astype(np.int64))

    @property
    def length(self) -> Array:
        return self.cells << self.cell_bits

    @property
    def limits(self) -> tuple[Array, Array]:
        unit = np.exp2(self.power)
        return self.start * unit, (self.start + self.length) * unit

    def contains(self, values: Array) -> Array:
        """Return whether each value is within its range.

        A device truncates magnitudes, so a value on a limit belongs to the side away from zero.
        """
        (low, high), negative = self.limits, np.signbit(values)
        return np.where(
            negative, (values > low) & (values <= high), (values >= low) & (values < high)
        )


def find_out_of_range_rows(pipeline: Pipeline, X: Array, headroom: float) -> Array:
    """Return the mask of the rows that a step flags, or with a feature outside its range."""
    source, features = cast(Source, pipeline[0]), cast(Features, pipeline[-1])
    values, flags = source.read_inputs(X).astype(np.float64), source.get_status(X)
    for step in pipeline[1:-1]:
        values, flags = step(values), flags | step.get_status(values)
    is_inside = Ranges.from_features(features, headroom).contains(as_float32(values))
    return (flags & Status.OUT_OF_RANGE > 0) | ~is_inside.all(axis=1)
