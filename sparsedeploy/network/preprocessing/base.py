"""What every preprocessing step declares, so that no other module depends on a step's class."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from enum import Enum, IntFlag
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.costs import OperationCounts

type Limits = tuple[Array, Array]  # The lower and the upper limit of each column.


class Status(IntFlag):
    """A negative result in C is minus a sum of these flags. `NAME_<flag>` is minus one of them."""

    GAP = 1  # A missing value.
    OUT_OF_RANGE = 2
    BAD_DECIMALS = 4
    UNKNOWN = 8
    NOT_READY = 16
    TOO_MANY_FRAMES = 32

    def flag_rows(self, cells: Array) -> Array:
        """Return this flag for each row with a true value in `cells`, and 0 for the others."""
        return self.value * cells.any(axis=1)


class ValueType(Enum):
    """The type of the values that pass between two steps on a device."""

    SAMPLES = "windows of int16 samples"
    INT32 = "int32 values"
    FLOAT32 = "float32 values"

    def converts_to(self, other: ValueType) -> bool:
        return self is other or (self, other) == (ValueType.INT32, ValueType.FLOAT32)


@dataclass(frozen=True)
class Origin:
    """A value as a `formula` of the named `inputs`, with its `levels` if it is categorical.

    `inputs` omits the columns that only contribute to a row's scale factor.
    """

    inputs: tuple[str, ...]
    formula: str
    levels: tuple[str, ...] = field(default=(), compare=False)

    def format_label(self, width: int) -> str:
        """Return the formula or, if it is longer than `width`, the input names."""
        return self.formula if len(self.formula) <= width else ", ".join(self.inputs)


def wrap_formulas(origins: list[Origin], prefix: str, suffix: str, mask: Array) -> list[Origin]:
    return [
        replace(origin, formula=prefix + origin.formula + suffix) if is_selected else origin
        for origin, is_selected in zip(origins, mask, strict=True)
    ]


class Step(ABC):
    """A frozen dataclass whose fields are serialized under its `TAG`.

    The defaults describe a free, elementwise step on float32 values, with no bound and no flag. A
    step that overrides `get_status` lists its `status_flags`, which its C sets in `row->flags`.
    """

    TAG: ClassVar[str]
    input_type: ClassVar = ValueType.FLOAT32
    output_type: ClassVar = ValueType.FLOAT32
    status_flags: ClassVar = Status(0)  # The flags that the step's C can raise.
    # Whether the step has state across calls. Its C then reports any later step's flag as UNKNOWN.
    is_streaming: ClassVar = False
    # Whether an output keeps the unit of its input, and with it any long tail.
    preserves_units: ClassVar = False

    if TYPE_CHECKING:  # A step defines it as a field or as a property.

        @property
        def n_inputs(self) -> int: ...

    @property
    def n_outputs(self) -> int:
        return self.n_inputs

    @property
    def output_bounds(self) -> Limits:
        """Bounds that hold for each output, whatever the inputs."""
        return np.full(self.n_outputs, -np.inf), np.full(self.n_outputs, np.inf)

    @property
    def shared_input_count(self) -> int:
        """The number of inputs that every transformed output depends on."""
        return 0

    @property
    def is_identity(self) -> bool:
        """Whether compaction may remove the step."""
        return False

    @abstractmethod
    def __call__(self, x: Array) -> Array:
        """Return the float64 outputs for rows of inputs."""

    @abstractmethod
    def select_outputs(self, keep: Array) -> Self:
        """Return the step that computes the `keep` outputs from `get_required_inputs(keep)`."""

    def get_status(self, x: Array) -> Array:
        """Return the sum of the `Status` flags that each row of inputs raises."""
        return np.zeros(len(x), dtype=int)

    def get_required_inputs(self, keep: Array) -> Array:
        """Return the mask of the inputs on which the outputs in the mask `keep` depend."""
        return keep

    def trace_origins(self, origins: list[Origin]) -> list[Origin]:
        """Return the origin of each output, given that of each input."""
        return origins

    def count_operations(self) -> OperationCounts:
        """Return the operations of one call, by their names in `sparsedeploy.costs`."""
        return {}
