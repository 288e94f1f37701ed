"""Steps that transform each column independently."""

from dataclasses import dataclass

import numpy as np

from sparsedeploy.arrays import Array, set_array
from sparsedeploy.costs import OperationCounts
from sparsedeploy.errors import require
from sparsedeploy.network.preprocessing.base import Limits, Origin, Step, wrap_formulas

NO_LIMIT = float(np.finfo(np.float32).max)  # A model file holds no infinity.


@dataclass(frozen=True, eq=False)
class Clip(Step):
    """`min(max(x, lower), upper)` in each column. A side without a limit holds +-NO_LIMIT."""

    TAG = "clip"
    preserves_units = True

    lower: Array
    upper: Array

    def __post_init__(self) -> None:
        set_array(self, "lower", (None,))
        set_array(self, "upper", self.lower.shape)
        require((self.lower <= self.upper).all(), "clip: a value of lower exceeds that of upper")

    @property
    def n_inputs(self) -> int:
        return len(self.lower)

    @property
    def has_lower(self) -> Array:
        return self.lower > -NO_LIMIT

    @property
    def has_upper(self) -> Array:
        return self.upper < NO_LIMIT

    @property
    def output_bounds(self) -> Limits:
        return self.lower, self.upper

    @property
    def is_identity(self) -> bool:
        return not (self.has_lower | self.has_upper).any()

    def __call__(self, x: Array) -> Array:
        return np.clip(x, self.lower, self.upper)

    def select_outputs(self, keep: Array) -> Clip:
        return Clip(self.lower[keep], self.upper[keep])

    def trace_origins(self, origins: list[Origin]) -> list[Origin]:
        return wrap_formulas(origins, "clip(", ")", self.has_lower | self.has_upper)

    def count_operations(self) -> OperationCounts:
        return {"clip_call": 1, "clip_input": self.n_inputs}


@dataclass(frozen=True, eq=False)
class Logarithm(Step):
    """`ln(max(x, floor))` in each column whose `floor` is positive. The others pass through."""

    TAG = "logarithm"

    floor: Array

    def __post_init__(self) -> None:
        set_array(self, "floor", (None,))
        minimum = self.floor.min(initial=0)
        require(minimum >= 0, f"logarithm: floor holds {minimum:g}, but must not be negative")

    @property
    def n_inputs(self) -> int:
        return len(self.floor)

    @property
    def output_bounds(self) -> Limits:
        low, high = super().output_bounds
        return np.log(self.floor, out=low, where=self.floor > 0), high

    @property
    def is_identity(self) -> bool:
        return not self.floor.any()

    def __call__(self, x: Array) -> Array:
        return np.log(np.maximum(x, self.floor), out=x.astype(np.float64), where=self.floor > 0)

    def select_outputs(self, keep: Array) -> Logarithm:
        return Logarithm(self.floor[keep])

    def trace_origins(self, origins: list[Origin]) -> list[Origin]:
        return wrap_formulas(origins, "ln(", ")", self.floor > 0)

    def count_operations(self) -> OperationCounts:
        return {"logarithm_call": 1, "logarithm_input": self.n_inputs}


@dataclass(frozen=True, eq=False)
class Indicators(Step):
    """One-hot encoding: output j is 1 if input `source[j]` holds the code `level[j]`, else 0.

    If `level[j]` is -1, the output is the input itself.
    """

    TAG = "indicators"
    preserves_units = True

    n_inputs: int
    source: Array
    level: Array

    def __post_init__(self) -> None:
        set_array(self, "source", (None,), np.int64)
        set_array(self, "level", self.source.shape, np.int64)
        invalid = self.source[(self.source < 0) | (self.source >= self.n_inputs)].tolist()
        require(not invalid, f"indicators: source holds {invalid[:5]}; n_inputs is {self.n_inputs}")
        minimum = self.level.min(initial=0)
        require(minimum >= -1, f"indicators: level holds {minimum}; the minimum is -1")

    @property
    def n_outputs(self) -> int:
        return len(self.source)

    @property
    def output_bounds(self) -> Limits:
        return np.where(self.level < 0, -np.inf, 0), np.where(self.level < 0, np.inf, 1)

    @property
    def is_identity(self) -> bool:
        return self.source.tolist() == [*range(self.n_inputs)] and all(self.level < 0)

    def __call__(self, x: Array) -> Array:
        values = x[:, self.source]
        return np.where(self.level < 0, values, values == self.level)

    def get_required_inputs(self, keep: Array) -> Array:
        return np.bincount(self.source[keep], minlength=self.n_inputs) > 0

    def select_outputs(self, keep: Array) -> Indicators:
        required, source = np.unique(self.source[keep], return_inverse=True)
        return Indicators(len(required), source, self.level[keep])

    def trace_origins(self, origins: list[Origin]) -> list[Origin]:
        outputs = []
        for index, code in zip(self.source, self.level, strict=True):
            origin = origins[index]
            level = dict(enumerate(origin.levels)).get(code, code)
            indicator = Origin(origin.inputs, f"{origin.formula} = {level}")
            outputs.append(origin if code < 0 else indicator)
        return outputs
