"""A validated test set, with one entry for each row or window that the model scores."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.errors import require
from sparsedeploy.network.model import Network
from sparsedeploy.network.recordings import find_recording_edges
from sparsedeploy.network.segmentation import Segmentation


@dataclass(frozen=True, eq=False)
class EvaluationSet:
    """All rows or windows, including unlabelled ones, which still take part in a majority vote.

    `y_true` holds responses, with NaN for none; or indices into `names`, with -1 for none. `names`
    lists the model's outputs and then any unseen classes. `times` sorts the rows in time, and
    `hours` is the recording time that each window adds. If the windows were cut from a table of
    samples, `run_labels` has the label of each run of equal labels in its recordings.
    """

    X: Array
    y_true: Array
    names: list[str]
    groups: Array | None = None
    recordings: Array | None = None
    times: Array | None = None
    hours: Array | None = None
    segmentation: Segmentation | None = None
    run_labels: Array | None = None
    rate: float | None = None


def build_evaluation_set(
    network: Network,
    X: Any,
    y: Any,
    groups: Any = None,
    recordings: Any = None,
    order: Any = None,
    rate: float | None = None,
) -> EvaluationSet:
    """Validate the arguments of `evaluate`, and cut a table of raw samples into windows."""
    y_true, names = network.head.encode_labels(y)
    groups = None if groups is None else np.asarray(groups).astype(str)
    arrays = {"y": y_true, "groups": groups, "recordings": recordings, "order": order}
    for name, values in arrays.items():
        length = len(X if values is None else values)
        require(length == len(X), f"{name} has {length:,} values, but X has {len(X):,} rows")
    require(rate is None or 0 < rate < np.inf, f"--rate must be a positive number, not {rate}")
    windows, segmentation, run_labels, hours = network.windows, None, None, None
    times = None if order is None else np.argsort(order)
    require(windows or recordings is None, "recordings was passed, but the model has no window")
    if windows and np.ndim(X) == 2:
        segmentation = windows.segment_table(X, y_true, recordings, groups)
        assert segmentation.y is not None
        if y_true.ndim == 1:
            edges = [find_recording_edges(len(X), key) for key in (y_true, recordings, groups)]
            run_labels = y_true[np.unique(np.concatenate(edges))[:-1]]
        X, y_true, recordings = segmentation.X, segmentation.y, segmentation.segments
        groups = None if groups is None else groups[segmentation.rows]
    if windows and recordings is not None:
        is_first = np.isin(times := np.arange(len(X)), find_recording_edges(len(X), recordings))
        recordings = is_first.cumsum()
        if rate := rate or windows.rate:
            hours = np.where(is_first, windows.window, windows.hop) / rate / 3600
    X = network.source.select(X)
    return EvaluationSet(
        X, y_true, names, groups, recordings, times, hours, segmentation, run_labels, rate
    )
