"""What the integer form of every preprocessing step declares."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.network.preprocessing.base import Limits, Step


class IntStep[FloatStep: Step](ABC):
    """The bit-exact simulation of the C that `c/preprocessing/<template>.j2` prints for `step`.

    `state_fields` are the C declarations of the step's state for one row. A template with state
    also defines `<label>_measure(row)`, which computes it before any output is requested.
    """

    step_class: ClassVar[type[Step]]
    template: ClassVar[str]
    state_fields: ClassVar[tuple[str, ...]] = ()

    def __init__(self, step: FloatStep) -> None:
        self.step = step

    @abstractmethod
    def __call__(self, bits: Array) -> Array:
        """Return the bit patterns of the outputs."""

    @abstractmethod
    def propagate_error(self, input_error: Array) -> Array:
        """Return a bound on each output's absolute error, or infinity if there is none."""

    def get_input_limits(self, low: Array, high: Array) -> Limits:
        """Return the inputs at which the outputs reach these limits, which may be infinite."""
        return low, high


def scatter_limits(width: int, indices: Array, low: Array, high: Array) -> Limits:
    """Return limits for `width` columns, which are infinite except at `indices`."""
    lower, upper = np.full(width, -np.inf), np.full(width, np.inf)
    lower[indices], upper[indices] = low, high
    return lower, upper
