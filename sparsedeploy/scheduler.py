"""Running the tasks of `parallel.run_tasks` on a Dask cluster.

joblib's own Dask back end fails when the worker that holds the data dies, and blocks when all
workers die. Here each array is sent once, as a task that the scheduler can recompute.
"""

import hashlib
import logging
import pickle
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from sparsedeploy.errors import InputError
from sparsedeploy.parallel import Task, limit_threads, use_runner

try:
    import cloudpickle
    import dask
    import distributed
except ImportError:
    raise InputError("--scheduler needs Dask: pip install 'sparsedeploy[cluster]'") from None

TIMEOUT_SECONDS = 10  # For connecting to the scheduler, and for a first worker to appear.
MIN_SHARED_ARRAY_BYTES = 4096  # Smaller arrays are serialized with their task.


@contextmanager
def use_cluster(address: str) -> Iterator[None]:
    """Send the block's parallel work to the scheduler; exiting cancels pending tasks."""
    for name in ("distributed.client", "tornado.application"):
        logging.getLogger(name).setLevel(logging.CRITICAL)  # InputError reports these failures.
    try:
        client = distributed.Client(address, timeout=TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach a Dask scheduler at {address}: {error}") from None
    graph_size_config = dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"})
    with client, graph_size_config, use_runner(_ClusterRunner(client, address).run_tasks):
        yield


@dataclass(frozen=True)
class _ClusterRunner:
    client: distributed.Client
    address: str
    arrays: dict[bytes, distributed.Future] = field(default_factory=dict)  # Keyed by SHA-256.

    def run_tasks(self, function: Callable[..., Any], tasks: Iterable[Task]) -> Iterator[Any]:
        try:
            futures = [self._submit_task(function, task) for task in tasks]
            yield from map(self._wait_for_result, futures)
        except distributed.KilledWorker:
            raise InputError(
                f"the workers of {self.address} keep dying on one task; they may be out of memory"
            ) from None
        except Exception as error:
            if self.client.status == "running" and not isinstance(error, CancelledError):
                raise
            raise InputError(
                f"the Dask scheduler at {self.address} stopped before training was done"
            ) from None

    def _submit_task(self, function: Callable[..., Any], task: Task) -> distributed.Future:
        arrays = []

        def serialize_in_band(buffer: pickle.PickleBuffer) -> bool:
            content = buffer.raw()
            if len(content) < MIN_SHARED_ARRAY_BYTES:
                return True
            digest = hashlib.sha256(content).digest()
            if digest not in self.arrays:
                self.arrays[digest] = self.client.submit(_store_array, bytes(content), pure=False)
            arrays.append(self.arrays[digest])
            return False

        call = cloudpickle.dumps((function, task), protocol=5, buffer_callback=serialize_in_band)
        return self.client.submit(_run_task, call, *arrays, pure=False)

    def _wait_for_result(self, future: distributed.Future) -> Any:
        while True:
            try:
                return future.result(timeout=TIMEOUT_SECONDS)
            except TimeoutError:
                if not self.client.nthreads():
                    raise InputError(
                        f"the Dask scheduler at {self.address} has no workers"
                    ) from None


def _store_array(content: bytes) -> bytes:
    return content


def _run_task(call: bytes, *arrays: bytes) -> Any:
    function, task = pickle.loads(call, buffers=map(bytearray, arrays))
    limit_threads()  # Never restored, since the worker's other threads share the limit.
    with use_runner(_run_until_cancelled):
        return function(*task)


def _run_until_cancelled(function: Callable[..., Any], tasks: Iterable[Task]) -> Iterator[Any]:
    """Dask cannot interrupt a running task, so poll its state between subtasks."""
    worker = distributed.get_worker()
    task_state = worker.state.tasks[worker.get_current_task()]
    for task in tasks:
        if task_state.state == "cancelled":
            raise CancelledError
        yield function(*task)
