"""`--scheduler`, against a real Dask scheduler and workers started here on loopback."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import psutil
import pytest
from sklearn.datasets import load_breast_cancer
from support import run_cli

from sparsedeploy import scheduler
from sparsedeploy.errors import InputError
from sparsedeploy.parallel import iter_task_results, run_tasks


class Cluster(ExitStack):
    def __init__(self, directory):
        super().__init__()
        self.directory = directory
        scheduler_file = directory / "scheduler.json"
        self.scheduler = self.start_process(
            "scheduler", "--port", "0", "--scheduler-file", scheduler_file
        )
        wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text().endswith("}"))
        self.address = json.loads(scheduler_file.read_text())["address"]
        self.workers = []

    def start_process(self, role, *arguments):
        loopback = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
        command = [sys.executable, "-m", f"distributed.cli.dask_{role}", *loopback, *arguments]
        process = subprocess.Popen(command, cwd=self.directory, stderr=subprocess.DEVNULL)
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def add_workers(self, count):
        for _ in range(count):
            options = ["--no-nanny", "--nthreads", "1", "--local-directory", self.directory]
            self.workers.append(self.start_process("worker", self.address, *options))
        with scheduler.distributed.Client(self.address, set_as_default=False) as client:
            client.wait_for_workers(count, timeout=120)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.add_workers(2)
        yield cluster


def test_an_array_is_sent_once_however_it_is_wrapped(cluster):
    X = np.random.default_rng(0).normal(size=(300, 40))
    with (
        scheduler.use_cluster(cluster.address),
        scheduler.distributed.Client(cluster.address, set_as_default=False) as client,
    ):
        sums = run_tasks(lambda X, row: X[row].sum(), [(X, row) for row in range(20)])
        maxima = run_tasks(
            lambda container: np.negative(container["X"], out=container["X"]).max(),
            [({"X": X},)] * 4,
        )
        array_keys = [key for key in client.who_has() if key.startswith("_store_array")]
    assert sums == [row.sum() for row in X[:20]]
    assert maxima == [-X.min()] * 4
    assert len(array_keys) == 1


def test_an_error_in_a_task_arrives_as_itself(cluster):
    def raise_input_error():
        raise InputError("too few rows")

    with scheduler.use_cluster(cluster.address), pytest.raises(InputError, match="too few rows"):
        run_tasks(raise_input_error, [()])


def test_an_interrupt_frees_the_workers(cluster, tmp_path):
    def mark_started(started):
        started.touch()
        time.sleep(0.05)

    def run_many_subtasks(started):
        return started and run_tasks(mark_started, [(started,)] * 100_000)

    marker_paths = [tmp_path / "first", tmp_path / "second"]
    with pytest.raises(KeyboardInterrupt), scheduler.use_cluster(cluster.address):
        results = iter(
            iter_task_results(
                run_many_subtasks, [(None,), *((marker_path,) for marker_path in marker_paths)]
            )
        )
        next(results)
        wait_until(lambda: any(marker_path.exists() for marker_path in marker_paths))
        raise KeyboardInterrupt
    with scheduler.distributed.Client(cluster.address, set_as_default=False) as client:
        busy = lambda dask_worker: dask_worker.state.executing_count  # noqa: E731
        wait_until(lambda: not any(client.run(busy).values()))


def test_training_survives_a_killed_worker_and_gives_the_local_model(cluster, tmp_path, capsys):
    load_breast_cancer(as_frame=True).frame.to_csv(tmp_path / "cancer.csv", index=False)
    command = ["train", tmp_path / "cancer.csv", "--label", "target", "--model", "elm", "-o"]
    assert run_cli(capsys, *command, tmp_path / "local.json", "--jobs", 1)[0] == 0

    def kill_a_busy_worker():
        worker = psutil.Process(cluster.workers[0].pid)
        idle = worker.cpu_times().user
        wait_until(lambda: worker.cpu_times().user > idle + 0.3)
        worker.kill()

    with ThreadPoolExecutor() as background:
        killing = background.submit(kill_a_busy_worker)
        remote = [tmp_path / "remote.json", "--scheduler", cluster.address]
        status, _, err = run_cli(capsys, *command, *remote)
        assert killing.done() and cluster.workers[0].poll() is not None
    assert status == 0, err
    assert (tmp_path / "remote.json").read_bytes() == (tmp_path / "local.json").read_bytes()


def test_a_scheduler_that_is_idle_or_stopped_gets_a_clear_error(tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "TIMEOUT_SECONDS", 2)
    with Cluster(tmp_path) as cluster:
        with scheduler.use_cluster(cluster.address), pytest.raises(InputError, match="no workers"):
            run_tasks(abs, [(1,)])

        def iter_tasks():
            yield (1,)
            cluster.scheduler.kill()
            yield (2,)

        with pytest.raises(InputError, match="stopped"), scheduler.use_cluster(cluster.address):
            run_tasks(abs, iter_tasks())
        with (
            pytest.raises(InputError, match="cannot reach"),
            scheduler.use_cluster(cluster.address),
        ):
            pass
