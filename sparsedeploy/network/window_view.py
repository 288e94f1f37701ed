"""Overlapping windows as a view of their samples."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.lib.stride_tricks import sliding_window_view

from sparsedeploy.arrays import Array


@dataclass(frozen=True, eq=False)
class WindowView(NDArrayOperatorsMixin):
    """A read-only array whose element i is `samples[starts[i] : starts[i] + window]`.

    Selecting windows (`view[rows]`) or channels (`view[..., channels]`) returns another view, so
    memory does not grow with the overlap. Other indexing, arithmetic and `np.asarray` copy.
    """

    samples: Array
    starts: Array
    window: int

    ndim = 3

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.starts), self.window, self.samples.shape[1]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.samples.dtype

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, key: Any) -> Any:
        rows, *other_axes = key if isinstance(key, tuple) else (key,)
        if rows is Ellipsis and len(other_axes) == 1:
            samples = self.samples[:, other_axes[0]]
            if samples.ndim == 2:
                return replace(self, samples=samples)
            return self[:, :, other_axes[0]]
        starts = self.starts[rows]
        if starts.ndim == 1 and not other_axes:
            return replace(self, starts=starts)
        return self._get_sliding_windows()[:, *other_axes][starts]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if not len(self):
            return np.empty(self.shape, dtype or self.dtype)
        return np.asarray(self._get_sliding_windows()[self.starts], dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*map(np.asarray, inputs), **options)

    def astype(self, dtype: Any, copy: bool = True) -> WindowView:
        return replace(self, samples=self.samples.astype(dtype, copy=copy))

    def _get_sliding_windows(self) -> Array:
        return sliding_window_view(self.samples, self.window, axis=0).transpose(0, 2, 1)
