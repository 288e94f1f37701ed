"""Steps that scale a row by its own statistics."""

from dataclasses import dataclass
from itertools import compress
from typing import Literal

import numpy as np

from sparsedeploy.arrays import Array, set_array
from sparsedeploy.costs import OperationCounts
from sparsedeploy.errors import require
from sparsedeploy.network.preprocessing.base import Origin, Step, wrap_formulas

MAX_NAMED_MEMBERS = 5  # A formula lists the members of a mean up to this count.


@dataclass(frozen=True, eq=False)
class RowScaling(Step):
    """Rescales the `scaled` columns by statistics of the `members`, and outputs those in `kept`.

    "snv", the standard normal variate, subtracts the members' mean and divides by their standard
    deviation (with n - 1). "total" divides by their mean. A divisor of zero gives zeros.
    """

    TAG = "rowscaling"

    method: Literal["snv", "total"]
    members: Array
    scaled: Array
    kept: Array

    def __post_init__(self) -> None:
        require(self.method in ("snv", "total"), f"row scaling: unknown method {self.method!r}")
        set_array(self, "members", (None,), np.bool_)
        for mask in ("scaled", "kept"):
            set_array(self, mask, self.members.shape, np.bool_)
        require(
            self.shared_input_count > 1 or not self.scaled.any(),
            f"row scaling: members selects {self.shared_input_count} columns; the minimum is 2",
        )

    @property
    def n_inputs(self) -> int:
        return len(self.members)

    @property
    def n_outputs(self) -> int:
        return int(self.kept.sum())

    @property
    def shared_input_count(self) -> int:
        return int(self.members.sum())

    @property
    def is_identity(self) -> bool:
        return not self.members.any() and all(self.kept)

    def __call__(self, x: Array) -> Array:
        values, scaled = x[:, self.kept].astype(np.float64), self.scaled[self.kept]
        if scaled.any():
            members = x[:, self.members]
            divisor = members.mean(axis=1, keepdims=True)
            if self.method == "snv":
                values[:, scaled] -= divisor
                divisor = (members - members[:, :1]).std(axis=1, ddof=1, keepdims=True)
            values[:, scaled] /= np.where(divisor > 0, divisor, np.inf)
        return values

    def get_required_inputs(self, keep: Array) -> Array:
        kept = self._expand_output_mask(keep)
        return kept | self.members if (kept & self.scaled).any() else kept

    def select_outputs(self, keep: Array) -> RowScaling:
        required, kept = self.get_required_inputs(keep), self._expand_output_mask(keep)
        scaled = kept & self.scaled
        members = self.members & scaled.any()
        return RowScaling(self.method, members[required], scaled[required], kept[required])

    def trace_origins(self, origins: list[Origin]) -> list[Origin]:
        members = [origins[index].formula for index in np.flatnonzero(self.members)]
        mean = f"mean({', '.join(members)})" if len(members) <= MAX_NAMED_MEMBERS else "row mean"
        prefix, suffix = ("snv(", ")") if self.method == "snv" else ("", f" / {mean}")
        return list(compress(wrap_formulas(origins, prefix, suffix, self.scaled), self.kept))

    def count_operations(self) -> OperationCounts:
        return {"row_scaling_call": 1, "row_scaling_input": self.n_inputs}

    def _expand_output_mask(self, keep: Array) -> Array:
        kept = self.kept.copy()
        kept[self.kept] = keep
        return kept
