"""Numba's JIT compiler, with an on-disk cache where a cache directory is writable."""

from collections.abc import Callable
from typing import Any

from numba import njit


def make_jit_decorator(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return an `njit` decorator that caches, unless the installation and HOME are read-only.

    Without a cache, each process compiles the function. A shared temporary directory is unsafe as a
    fallback, because the cache is unpickled and another user could write to it.
    """

    def compile_function(function: Callable[..., Any]) -> Any:
        try:
            return njit(cache=True, **options)(function)
        except RuntimeError:
            return njit(**options)(function)

    return compile_function
