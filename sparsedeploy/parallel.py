"""Parallel execution through joblib, or through the runner that `use_runner` installs."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from itertools import starmap
from typing import Any

from joblib import Parallel, delayed
from threadpoolctl import ThreadpoolController

Task = tuple[Any, ...]
Runner = Callable[[Callable[..., Any], Iterable[Task]], Iterable[Any]]

_runner: ContextVar[Runner | None] = ContextVar("runner", default=None)


def run_tasks[T](
    function: Callable[..., T], tasks: Iterable[Task], n_jobs: int | None = None
) -> list[T]:
    """`function(*task)` for each task, in order.

    Each runs on one BLAS thread, and runs its own subtasks one by one, so that cores are not
    oversubscribed and the result is the same for any number of jobs. With `n_jobs=None`, the
    enclosing `joblib.parallel_config` decides.
    """
    return list(iter_task_results(function, tasks, n_jobs))


def iter_task_results[T](
    function: Callable[..., T], tasks: Iterable[Task], n_jobs: int | None = None
) -> Iterable[T]:
    """Like `run_tasks`, but yields the results in order as they complete."""
    if runner := _runner.get():
        return runner(function, tasks)
    # Large arrays reach the workers as shared memory, which mode "c" maps copy-on-write.
    parallel = Parallel(n_jobs=n_jobs, return_as="generator", mmap_mode="c")
    return parallel(delayed(_run_single_threaded)(function, *task) for task in tasks)


@contextmanager
def use_runner(runner: Runner) -> Iterator[None]:
    token = _runner.set(runner)
    try:
        yield
    finally:
        _runner.reset(token)


def limit_threads() -> Any:
    """Limit BLAS and OpenMP to one thread, until the end of the block if used in a `with`."""
    return _get_thread_pools(len(sys.modules)).limit(limits=1)


@lru_cache(maxsize=1)
def _get_thread_pools(module_count: int) -> ThreadpoolController:
    """Cached by `module_count`: the scan takes milliseconds, and only imports add pools."""
    return ThreadpoolController()


def _run_single_threaded[T](function: Callable[..., T], *task: Any) -> T:
    with limit_threads(), use_runner(starmap):
        return function(*task)
