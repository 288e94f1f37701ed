"""Validation of the estimators' hyperparameters and of the arguments of `fit`."""

from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Annotated, Any

import numpy as np
from sklearn.utils import check_array, check_random_state

from sparsedeploy.arrays import Array
from sparsedeploy.errors import require


@dataclass(frozen=True)
class Allowed:
    """A parameter's valid values: `choices`, and finite numbers from `minimum` up.

    If `minimum` is an int, the numbers must be integers.
    """

    choices: tuple[str | None, ...] = ()
    minimum: float | None = None

    def validate_value(self, name: str, value: Any) -> None:
        is_valid = isinstance(value, str | None) and value in self.choices
        expected = f"one of {', '.join(map(str, self.choices))}"
        if self.minimum is not None:
            is_count = isinstance(self.minimum, int)
            is_number = isinstance(value, Integral if is_count else Real)
            is_valid |= is_number and self.minimum <= value < np.inf
            number = (
                f"{'an integer' if is_count else 'a finite number'} of at least {self.minimum:g}"
            )
            expected = " or ".join([*map(repr, self.choices), number])
        require(is_valid, f"{name} must be {expected}, not {value!r}")


Count = Annotated[int, Allowed(minimum=1)]
OptionalCount = Annotated[int | None, Allowed((None,), 1)]
CountOrAuto = Annotated[int | str, Allowed(("auto",), 1)]
NonNegative = Annotated[float, Allowed(minimum=0.0)]


def validate_parameters(estimator: Any) -> None:
    """Check each field of a dataclass estimator that is annotated with `Allowed`."""
    for field in fields(estimator):
        for allowed in getattr(field.type, "__metadata__", ()):
            allowed.validate_value(field.name, getattr(estimator, field.name))


def _require_shape(name: str, values: Any, length: int) -> None:
    shape = np.shape(values)
    require(shape == (length,), f"{name} has shape {shape}; expected ({length},)")


def draw_seed(random_state: Any) -> int:
    return int(check_random_state(random_state).randint(2**31))


def validate_groups(groups: Any, n_rows: int) -> Array | None:
    """Encode `groups` as consecutive integers from 0."""
    if groups is None:
        return None
    _require_shape("groups", groups, n_rows)
    return np.unique(np.asarray(groups), return_inverse=True)[1]


def validate_sample_weight(sample_weight: Any, n_rows: int) -> Array:
    if sample_weight is None:
        return np.ones(n_rows)
    weights = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    _require_shape("sample_weight", weights, n_rows)
    require((weights >= 0).all(), f"sample_weight has a negative value, {weights.min()}")
    require(weights.any(), "sample_weight is zero for every row")
    return weights


def build_column_mask(parameter_name: str, columns: Any, names: tuple[str, ...]) -> Array:
    """Convert column names, indices or a mask to a boolean mask. None selects no column."""
    requested = np.atleast_1d([] if columns is None else columns)
    if requested.dtype == bool:
        _require_shape(f"the mask {parameter_name}", requested, len(names))
        return requested
    available = np.arange(len(names)) if requested.dtype.kind in "iuf" else np.array(names)
    unknown = np.setdiff1d(requested, available).tolist()
    require(not unknown, f"{parameter_name} names columns that the data lacks: {unknown[:5]}")
    return np.isin(available, requested)
