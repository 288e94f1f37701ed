"""Cutting a table of samples into labelled windows, for training, evaluation and prediction.

A segment is a maximal run of rows of one recording and one group, all of which have a label if
labels are given. Windows start at a segment's first row and at every hop after it. No window
spans two segments, so none contains an unlabelled row.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.errors import require
from sparsedeploy.network.recordings import find_recording_edges, impute_missing_samples
from sparsedeploy.network.window_view import WindowView


@dataclass(frozen=True, eq=False)
class Segmentation:
    """The windows of a table. `y`, `rows`, `segments` and `offsets` have an entry for each.

    Attributes
    ----------
    X : WindowView of shape (windows, window, channels)
    y : array or None
        The most frequent class index of each window's samples, or their mean responses.
    rows : array
        The table row at which each window starts.
    segments : array
        The index of each window's segment in `frames`.
    offsets : array
        The index of each window's first sample within its segment.
    frames : list of arrays of shape (samples, channels)
        The samples of each segment that has a window, after imputation and padding.
    short_rows : array
        The first table row of each segment that is shorter than the window. These segments are
        padded if padding is on, and otherwise excluded.
    sample_labels : array or None
        The label of each row of `X.samples`. Padding has the class index -1, or zero responses.
    """

    X: Any
    y: Array | None
    rows: Array
    segments: Array
    offsets: Array
    frames: list[Array]
    short_rows: Array
    sample_labels: Array | None

    def find_runs(self) -> tuple[Array, Array]:
        """Return the edges of the runs, as rows of `X.samples`, and each run's class index.

        A run is a maximal sequence of samples of one class within a segment.
        """
        assert self.sample_labels is not None
        segment_edges = np.cumsum([0, *map(len, self.frames)])
        labels = self.sample_labels
        edges = np.union1d(segment_edges, find_recording_edges(len(labels), labels))
        return edges, labels[edges[:-1]]

    def count_missed_runs(self, class_count: int) -> tuple[Array, Array]:
        """For each class: its runs that no window of that class overlaps, and all its runs."""
        edges, run_classes = self.find_runs()
        counts = np.zeros((2, class_count), dtype=int)
        for index in range(class_count):
            runs, starts = np.flatnonzero(run_classes == index), self.X.starts[self.y == index]
            first, stop = starts.searchsorted([edges[runs] - self.X.window + 1, edges[runs + 1]])
            counts[:, index] = (first == stop).sum(), len(runs)
        return counts[0], counts[1]


def segment_samples(
    samples: Array,
    channels: Sequence[str],
    window: int,
    hop: int,
    y: Array | None = None,
    recordings: Any = None,
    groups: Any = None,
    padding: Array | None = None,
) -> Segmentation:
    """Cut `samples`, shaped (rows, channels) with NaN for a missing sample, into windows.

    `y`, `recordings` and `groups` have an entry for each row. `y` is a vector of class indices
    with -1 for no label, or responses shaped (rows, responses) with NaN for no label. `padding`
    is the frame that extends a segment shorter than `window`; without it, those are excluded.
    """
    first_rows, lengths = _find_segments(len(samples), y, recordings, groups)
    is_short = lengths < window
    short_rows = first_rows[is_short]
    if padding is None:
        require(
            not is_short.all(),
            f"the window has {window:,} samples, but the longest {'labelled ' * (y is not None)}"
            f"recording has only {lengths.max():,}; train with a shorter --window, or with --pad",
        )
        first_rows, lengths = first_rows[~is_short], lengths[~is_short]

    range_indices, positions = _enumerate_ranges(lengths)
    rows = first_rows[range_indices] + positions
    samples = impute_missing_samples(
        samples[rows] if len(rows) < len(samples) else samples, range_indices, channels
    )
    edges = np.cumsum([0, *np.maximum(lengths, window)])
    targets = edges[range_indices] + positions
    if padding is not None and is_short.any():
        samples = _scatter_rows(samples, targets, edges[-1], padding)

    segments, hop_indices = _enumerate_ranges((np.diff(edges) - window) // hop + 1)
    offsets = hop * hop_indices
    starts, sample_labels = edges[segments] + offsets, None
    if y is not None:
        sample_labels = _scatter_rows(y[rows], targets, edges[-1], -1 if y.ndim == 1 else 0)
        if y.ndim == 1:
            y = compute_window_classes(sample_labels, starts, window)
        else:
            padding_factors = window / np.minimum(lengths, window)[segments, None]
            y = compute_window_responses(sample_labels, starts, window) * padding_factors
    X, frames = WindowView(samples, starts, window), np.split(samples, edges[1:-1])
    return Segmentation(
        X, y, first_rows[segments] + offsets, segments, offsets, frames, short_rows, sample_labels
    )


def compute_window_classes(class_indices: Array, starts: Array, window: int) -> Array:
    """Each window's most frequent class index, ignoring -1. Ties go to the lowest index."""
    winners, max_votes = np.zeros((2, len(starts)), dtype=int)
    for index in range(class_indices.max() + 1):
        first, stop = np.flatnonzero(class_indices == index).searchsorted([starts, starts + window])
        winners[stop - first > max_votes] = index
        max_votes = np.maximum(max_votes, stop - first)
    return winners


def compute_window_responses(responses: Array, starts: Array, window: int) -> Array:
    """The mean of each window's responses, for one response or a column for each."""
    padded = np.concatenate([responses, responses[-1:]], dtype=np.float64)
    return np.add.reduceat(padded, np.add.outer(starts, [0, window]).ravel())[::2] / window


def _find_segments(row_count: int, y: Array | None, *keys: Any) -> tuple[Array, Array]:
    """The first row and the length of each segment."""
    is_labelled = np.ones(row_count, dtype=bool)
    if y is not None:
        is_labelled = y >= 0 if y.ndim == 1 else ~np.isnan(y).any(axis=1)
        require(is_labelled.any(), "the data has no row with a label")
    require(row_count, "the data has no rows")
    edges = find_recording_edges(row_count, is_labelled)
    for key in keys:
        edges = np.union1d(edges, find_recording_edges(row_count, key))
    is_segment = is_labelled[edges[:-1]]
    return edges[:-1][is_segment], np.diff(edges)[is_segment]


def _enumerate_ranges(lengths: Array) -> tuple[Array, Array]:
    """All pairs (i, j) with 0 <= j < lengths[i], as two vectors."""
    range_indices = np.repeat(np.arange(len(lengths)), lengths)
    starts = np.cumsum(lengths) - lengths
    return range_indices, np.arange(len(range_indices)) - starts[range_indices]


def _scatter_rows(values: Array, targets: Array, row_count: int, fill: Any) -> Array:
    result = np.full((row_count, *values.shape[1:]), fill, values.dtype)
    result[targets] = values
    return result
