"""The postprocessor that turns the classes of consecutive windows into one report per event."""

from dataclasses import dataclass

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.errors import require
from sparsedeploy.network.postprocessing import Postprocessor
from sparsedeploy.network.recordings import find_recording_edges

MAX_COUNTER_WINDOWS = 2**16 - 1  # The C counts windows in uint16_t.


@dataclass(frozen=True)
class EventDetector(Postprocessor):
    """A debounce filter with a refractory period.

    The active class starts as `background`. It changes to a class that `min_windows` consecutive
    windows have. A change to an event class is reported, and is deferred until the last report is
    `refractory_windows` old. Every other window yields `background`.
    """

    TAG = "event_detector"

    background: int
    min_windows: int
    refractory_windows: int

    def __post_init__(self) -> None:
        for name, minimum in (("background", 0), ("min_windows", 1), ("refractory_windows", 1)):
            require(
                minimum <= getattr(self, name) <= MAX_COUNTER_WINDOWS,
                f"{name} must be from {minimum} to {MAX_COUNTER_WINDOWS:,}, "
                f"not {getattr(self, name):,}",
            )

    @property
    def window_count(self) -> int:
        """The number of windows that a test needs to exercise both counters, up to 255."""
        return min(self.min_windows + self.refractory_windows, 255)

    def check_fit(self, class_count: int) -> None:
        require(
            self.background < class_count,
            f"background is {self.background}, but the model has {class_count} classes",
        )

    def describe_timing(self, hop: int, rate: float | None) -> str:
        sample_count = self.refractory_windows * hop
        period = f"{sample_count / rate:.3g} s" if rate else f"{sample_count:,} samples"
        return (
            f"an event needs {self.min_windows} consecutive window{'s' * (self.min_windows > 1)}, "
            f"and the refractory period is {period}"
        )

    def filter_decisions(self, decisions: Array, recordings: Array | None = None) -> Array:
        reported = np.full(len(decisions), self.background)
        indices = self.find_detections(decisions, recordings)
        reported[indices] = decisions[indices]
        return reported

    def find_detections(self, class_indices: Array, recordings: Array | None = None) -> Array:
        """Return the indices of the windows that report an event, in O(runs) Python steps."""
        count = len(class_indices)
        recording_edges = find_recording_edges(count, recordings)
        edges = np.union1d(recording_edges, find_recording_edges(count, class_indices))
        is_long = np.diff(edges) >= self.min_windows
        starts, stops = edges[:-1][is_long], edges[1:][is_long]
        runs = recording_edges.searchsorted(starts, "right"), class_indices[starts], starts, stops
        detections, current_recording, active, ready_index = [], 0, self.background, 0
        for recording, class_index, start, stop in np.column_stack(runs).tolist():
            if recording != current_recording:
                current_recording, active, ready_index = recording, self.background, 0
            index = max(start + self.min_windows - 1, ready_index)
            if class_index == self.background:
                active = class_index
            elif class_index != active and index < stop:
                detections.append(index)
                active, ready_index = class_index, index + self.refractory_windows
        return np.array(detections, dtype=int)
