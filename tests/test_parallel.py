"""Tasks keep their order, their single thread and their own subtasks."""

import threading

import numpy as np
from joblib import parallel_config
from threadpoolctl import threadpool_info, threadpool_limits

from sparsedeploy.parallel import run_tasks


def test_thread_limit_applies_only_within_task():
    def get_thread_counts():
        np.eye(2) @ np.eye(2)
        return {pool["num_threads"] for pool in threadpool_info()}

    with threadpool_limits(2):
        before = get_thread_counts()
        assert run_tasks(get_thread_counts, [()]) == [{1}]
        assert get_thread_counts() == before


def test_subtasks_run_in_order_on_parent_thread():
    def run_subtasks(first):
        subtasks = [(first + offset,) for offset in range(3)]
        results = run_tasks(lambda value: (value, threading.get_ident()), subtasks, n_jobs=3)
        return [value for value, thread in results if thread == threading.get_ident()]

    with parallel_config(backend="threading", n_jobs=2):
        assert run_tasks(run_subtasks, [(0,), (3,)]) == [[0, 1, 2], [3, 4, 5]]
