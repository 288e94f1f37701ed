"""The labelled events of some recordings: the labels of windows, and the matching of detections."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.network.event_detector import EventDetector
from sparsedeploy.network.segmentation import Segmentation

# Training uses at most this many evenly spaced windows of each class.
MAX_CLASS_WINDOWS = 20_000
THRESHOLD_COUNT = 150
MAX_LOG_ODDS = 15.0  # Above this, float32 cannot distinguish a probability from 1.


@dataclass(frozen=True, eq=False)
class EventTimeline:
    """An event is a run of samples of a class other than `background`.

    Event i has the class `classes[i]`, and the rows `starts[i]:stops[i]` of the segmentation's
    samples. Only the windows `first_windows[i]:stop_windows[i]` can detect it: those that end from
    its first sample to one window after its last.
    """

    segmentation: Segmentation
    background: int
    rate: float
    classes: Array
    starts: Array
    stops: Array
    first_windows: Array
    stop_windows: Array

    @classmethod
    def from_segmentation(
        cls, segmentation: Segmentation, background: int, rate: float
    ) -> EventTimeline:
        X, (edges, classes) = segmentation.X, segmentation.find_runs()
        is_event = (classes >= 0) & (classes != background)
        starts, stops = edges[:-1][is_event], edges[1:][is_event]
        first_windows = X.starts.searchsorted(starts - X.window + 1)
        segment_stops = np.cumsum(list(map(len, segmentation.frames)))
        segment_stops = segment_stops[segment_stops.searchsorted(stops)]
        stop_windows = X.starts.searchsorted(np.minimum(stops, segment_stops - X.window), "right")
        events = classes[is_event], starts, stops, first_windows, stop_windows
        return cls(segmentation, background, rate, *events)

    def __len__(self) -> int:
        return len(self.classes)

    @cached_property
    def segment_hours(self) -> Array:
        """The duration of each segment, without its padding."""
        labels, frames = self.segmentation.sample_labels, self.segmentation.frames
        assert labels is not None
        first_rows = np.cumsum([0, *map(len, frames[:-1])])
        return np.add.reduceat(labels >= 0, first_rows, dtype=int) / self.rate / 3600

    @property
    def hours(self) -> float:
        return float(self.segment_hours.sum())

    @cached_property
    def window_labels(self) -> Array:
        """The class of an event that has half of its samples in the window, or fills half of it.

        A window that overlaps events by less is ambiguous, and has the label -1.
        """
        X = self.segmentation.X
        labels = np.full(len(X), self.background)
        events = self.classes, self.starts, self.stops, self.first_windows
        for class_index, start, stop, first_window in zip(*events, strict=True):
            span = slice(first_window, X.starts.searchsorted(stop))
            overlaps = np.minimum(stop, X.starts[span] + X.window) - X.starts[span].clip(start)
            previous = np.where(labels[span] == self.background, -1, labels[span])
            is_positive = 2 * overlaps >= min(stop - start, X.window)
            labels[span] = np.where(is_positive, class_index, previous)
        return labels

    def select_training_windows(self) -> Array:
        """Return the mask of the unambiguous windows, with at most MAX_CLASS_WINDOWS per class."""
        mask = np.zeros(len(self.window_labels), dtype=bool)
        for class_index in {self.background, *self.classes.tolist()}:
            indices = np.flatnonzero(self.window_labels == class_index)
            count = min(len(indices), MAX_CLASS_WINDOWS)
            mask[indices[np.linspace(0, len(indices) - 1, count).round().astype(int)]] = True
        return mask

    def match_detections(self, detections: Array, class_indices: Array) -> Array:
        """Return the window that detects each event, or -1. All other `detections` are false.

        `detections` are increasing indices into `class_indices`, which has a class for each window.
        In order of time, each event takes its first unmatched detection of the same class.
        """
        matches = np.full(len(self), -1)
        for class_index in np.unique(class_indices[detections]):
            candidates = detections[class_indices[detections] == class_index]
            events, next_index = np.flatnonzero(self.classes == class_index), 0
            ranges = candidates.searchsorted(
                [self.first_windows[events], self.stop_windows[events]]
            )
            for event, first, stop in zip(events.tolist(), *ranges.tolist(), strict=True):
                if (index := max(first, next_index)) < stop:
                    matches[event], next_index = candidates[index], index + 1
        return matches

    def compute_latencies(self, matches: Array) -> Array:
        """Return the seconds from each event's first sample to its detection, or 0 for a miss."""
        X = self.segmentation.X
        return (X.starts[matches] + X.window - 1 - self.starts) * (matches >= 0) / self.rate

    def compute_log_odds(self, probabilities: Array) -> Array:
        """Return the log-odds of any event against the background, for each window."""
        background = probabilities[:, self.background].clip(1e-300, 1 - 1e-15)
        return np.log1p(-background) - np.log(background)

    def list_thresholds(self, probabilities: Array) -> Array:
        """Return evenly spaced log-odds, from the background's median to the maximum."""
        log_odds = self.compute_log_odds(probabilities).clip(-MAX_LOG_ODDS, MAX_LOG_ODDS)
        background = log_odds[self.window_labels == self.background]
        lowest = np.median(background) if len(background) else log_odds.min()
        return np.linspace(lowest, log_odds.max(), THRESHOLD_COUNT + 1)[1:]

    def sweep_thresholds(
        self, detector: EventDetector, probabilities: Array, thresholds: Array
    ) -> Array:
        """Return the hits, the false alarms and the summed latency for each log-odds threshold."""
        log_odds, counts = self.compute_log_odds(probabilities), []
        is_background = np.arange(probabilities.shape[1]) == self.background
        event_classes = np.where(is_background, -1, probabilities).argmax(axis=1)
        for threshold in thresholds:
            class_indices = np.where(log_odds >= threshold, event_classes, self.background)
            detections = detector.find_detections(class_indices, self.segmentation.segments)
            matches = self.match_detections(detections, class_indices)
            hit_count, latency = (matches >= 0).sum(), self.compute_latencies(matches).sum()
            counts.append((hit_count, len(detections) - hit_count, latency))
        return np.transpose(counts)
