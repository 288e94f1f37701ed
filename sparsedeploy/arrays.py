"""Arrays as the fields of frozen dataclasses."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsedeploy.errors import require

Array = NDArray[Any]


def set_array(
    owner: object, field: str, shape: tuple[int | None, ...], dtype: type = np.float64
) -> None:
    """Convert a frozen dataclass's field to a copied, finite array. None matches any size."""
    array = np.array(getattr(owner, field), dtype=np.float64, order="C")
    if array.size == 0 and array.ndim != len(shape):  # JSON lists lose an empty array's shape.
        array = array.reshape([size or 0 for size in shape])
    has_shape = array.ndim == len(shape) and all(
        expected in (None, size) for expected, size in zip(shape, array.shape, strict=True)
    )
    require(has_shape, f"{field} has shape {array.shape}, but the model needs {shape}")
    require(np.isfinite(array).all(), f"{field} holds a value that is not a finite number")
    if dtype is not np.float64:
        converted: Array = array.clip(-(2**62), 2**62).astype(dtype)
        require((converted == array).all(), f"{field} holds a value that is not {converted.dtype}")
        array = converted
    object.__setattr__(owner, field, array)
