"""Tuning an event model's threshold and detector on out-of-fold predictions of every window."""

import math
from dataclasses import dataclass, replace
from itertools import product
from numbers import Real

import numpy as np
from scipy.special import expit

from sparsedeploy.arrays import Array
from sparsedeploy.errors import require
from sparsedeploy.estimators.folds import Fold
from sparsedeploy.estimators.training_set import TrainingSet
from sparsedeploy.network.event_detector import MAX_COUNTER_WINDOWS, EventDetector
from sparsedeploy.network.heads import ClassificationHead, Label
from sparsedeploy.network.model import Network
from sparsedeploy.network.training import EventScores, Threshold
from sparsedeploy.training.event_timeline import EventTimeline
from sparsedeploy.training.fold_models import MAX_ALIGNMENT_ROWS, FoldModels
from sparsedeploy.training.threshold import (
    TABULATED_RATES,
    ThresholdOptions,
    compute_min_row_count,
    find_class,
)
from sparsedeploy.training.windows import WindowedTrainingSet, parse_sample_count

# With no false alarm in t hours, the 95% upper confidence limit of their rate is 3 / t.
POISSON_UPPER_LIMIT = 3
TABULATED_ALARM_RATES = (0, 0.1, 0.3, 1, 3, 10)
# Besides 1 and 2 windows, the candidate minimum durations as fractions of the window's hops.
DURATION_FRACTIONS = (1 / 3, 1 / 2, 2 / 3, 1)


@dataclass(frozen=True)
class EventOptions:
    """The operating point of an event model. Without a target rate, it maximizes the F1 score."""

    refractory: int | str | None = None
    false_alarms_per_hour: float | None = None
    sensitivity: float | None = None
    positive: Label | None = None

    def __post_init__(self) -> None:
        ThresholdOptions(sensitivity=self.sensitivity)  # validates the range
        if (rate := self.false_alarms_per_hour) is not None:
            require(
                isinstance(rate, Real) and 0 < rate < math.inf,
                f"--false-alarms-per-hour must be a positive number, not {rate!r}",
            )
            require(
                self.sensitivity is None,
                f"one threshold cannot set both --sensitivity {self.sensitivity} and "
                f"--false-alarms-per-hour {rate}",
            )


class EventTuner:
    """Checks the options against the data when it is created, which is before the search."""

    def __init__(
        self, windowed: WindowedTrainingSet, timeline: EventTimeline, options: EventOptions
    ) -> None:
        self.windowed, self.timeline, self.options = windowed, timeline, options
        self._check_options()
        hop_count = windowed.windows.n_hops
        durations = sorted({1, 2, *(math.ceil(hop_count * part) for part in DURATION_FRACTIONS)})
        self.detectors = [
            EventDetector(timeline.background, *counts)
            for counts in product(durations, self._list_refractory_periods())
        ]

    def __call__(self, network: Network, refitted: FoldModels, nested: FoldModels) -> Network:
        """Tune on the selected model's fits in each fold, and score the `nested` selections."""
        timeline, probabilities = self.timeline, self._predict_windows(network, refitted)
        thresholds = timeline.list_thresholds(probabilities)
        sweeps = np.array(
            [timeline.sweep_thresholds(item, probabilities, thresholds) for item in self.detectors]
        )
        detector_index, threshold_index = self._select_operating_point(sweeps[:, 0], sweeps[:, 1])
        detector, sweep = self.detectors[detector_index], sweeps[detector_index]
        # The head thresholds one class. With several event classes, that is the background.
        head, background = network.head, timeline.background
        assert isinstance(head, ClassificationHead)
        positive, sign = (1 - background, 1) if len(head.labels) == 2 else (background, -1)
        head_thresholds = expit(sign * thresholds).tolist()
        table = [
            Threshold(
                threshold=head_thresholds[index],
                event_recall=float(sweep[0, index] / len(timeline)),
                false_alarms_per_hour=float(sweep[1, index] / timeline.hours),
            )
            for index in sorted({threshold_index, *self._list_tabulated_indices(*sweep[:2])})
        ]
        if nested is not refitted:
            probabilities = self._predict_windows(network, nested)
        counts = timeline.sweep_thresholds(detector, probabilities, thresholds[[threshold_index]])
        validation = network.training["validation"].copy()
        del validation["recall"], validation["confusion"]  # These count windows, as do the next.
        del validation["roc"], validation["other_scores"]
        validation["events"] = self._summarize_counts(*counts[:, 0].tolist())
        return replace(
            network,
            head=replace(head, positive=positive, threshold=head_thresholds[threshold_index]),
            postprocessor=detector,
            training=network.training | {"validation": validation, "thresholds": table},
        )

    def _check_options(self) -> None:
        options, timeline, classes = self.options, self.timeline, self.windowed.training_set.classes
        assert classes is not None
        if options.positive is not None:
            require(
                len(classes) == 2 and find_class(options.positive, classes) != timeline.background,
                f"--positive {options.positive} conflicts with --events, which detects every class "
                f"except the most frequent, {classes[timeline.background]!r}",
            )
        if recall := options.sensitivity:
            require(
                len(timeline) >= compute_min_row_count(recall),
                f"--sensitivity {recall} needs at least {compute_min_row_count(recall):,} events, "
                f"but the data has {len(timeline):,}",
            )
        if rate := options.false_alarms_per_hour:
            require(
                timeline.hours * rate >= POISSON_UPPER_LIMIT,
                f"--false-alarms-per-hour {rate:g} needs {POISSON_UPPER_LIMIT / rate:,.4g} hours "
                f"of recordings to be shown with 95% confidence, but the data has "
                f"{timeline.hours:.3g} hours",
            )

    def _list_refractory_periods(self) -> list[int]:
        """Return counts of hops: by default of one window, and of a window and a long event."""
        windows, timeline = self.windowed.windows, self.timeline
        if (refractory := self.options.refractory) is None:
            event_length = np.quantile(timeline.stops - timeline.starts, 0.9)
            hop_count = math.ceil((windows.window + event_length) / windows.hop)
            return sorted({windows.n_hops, min(hop_count, MAX_COUNTER_WINDOWS)})
        hop_count = -(-parse_sample_count("--refractory", refractory, windows.rate) // windows.hop)
        require(
            hop_count <= MAX_COUNTER_WINDOWS,
            f"--refractory={refractory} is {hop_count:,} hops, but the maximum is "
            f"{MAX_COUNTER_WINDOWS:,}",
        )
        return [max(hop_count, 1)]

    def _predict_windows(self, network: Network, models: FoldModels) -> Array:
        """Return out-of-fold probabilities of all windows, on the scale of `network`."""
        timeline, fitted = self.timeline, models.training_set
        X, y_true = timeline.segmentation.X, timeline.window_labels
        windows = TrainingSet(X, fitted.names, y_true, fitted.classes, fitted.target_names)
        all_models = FoldModels(windows, self._extend_folds(), models.networks)
        return all_models.align_probabilities(network, timeline.background)

    def _extend_folds(self) -> list[Fold]:
        """Hold out each window with the nearest training window of its group.

        The other part of a fold aligns the log-odds, and has equally many windows of each class.
        """
        windowed, starts = self.windowed, self.timeline.segmentation.X.starts
        positions = starts + 2 * (starts[-1] + 1) * windowed.window_groups
        used = np.flatnonzero(self.timeline.select_training_windows())
        order = positions[used].argsort()
        sorted_positions = positions[used][order]
        nearest = order[(sorted_positions[:-1] + sorted_positions[1:]).searchsorted(2 * positions)]
        y_true, rng, folds = windowed.training_set.y_true, np.random.default_rng(0), []
        for train, test in windowed.folds:
            weights = 1 / np.bincount(y_true[train])[y_true[train]]
            balanced = rng.choice(train, MAX_ALIGNMENT_ROWS, p=weights / weights.sum())
            folds.append((used[balanced], np.flatnonzero(np.isin(nearest, test))))
        return folds

    def _select_operating_point(self, hits: Array, false_alarms: Array) -> tuple[int, int]:
        """Return the indices of a detector and of a threshold, which are the arrays' axes.

        With n events, a new event is detected with probability hits / (n + 1). Likewise, k false
        alarms in t hours predict a rate of (k + 1) / t.
        """
        event_count, hours = len(self.timeline), self.timeline.hours
        if recall := self.options.sensitivity:
            is_feasible = hits >= round(recall * (event_count + 1), 9)
            require(
                is_feasible.any(),
                f"no threshold gives --sensitivity {recall}: cross-validation detects at most "
                f"{hits.max():,.0f} of the {event_count:,} events; lower --sensitivity, or shorten "
                "--refractory, --window or --hop if events follow each other closely",
            )
            return _find_optimum(is_feasible, -false_alarms, hits)
        if rate := self.options.false_alarms_per_hour:
            is_feasible = (false_alarms + 1 <= rate * hours) & (hits > 0)
            require(
                is_feasible.any(),
                f"no threshold detects any of the {event_count:,} events at "
                f"--false-alarms-per-hour {rate:g} in cross-validation",
            )
            return _find_optimum(is_feasible, hits, -false_alarms)
        return _find_optimum(hits >= 0, hits / (event_count + hits + false_alarms), -false_alarms)

    def _list_tabulated_indices(self, hits: Array, false_alarms: Array) -> list[int]:
        recalls, rates = hits / len(self.timeline), false_alarms / self.timeline.hours
        criteria = [(recalls >= recall, -rates, recalls) for recall in (0.5, *TABULATED_RATES)]
        criteria += [(rates <= rate, recalls, -rates) for rate in TABULATED_ALARM_RATES]
        return [_find_optimum(*np.array(item)[:, None])[1] for item in criteria if item[0].any()]

    def _summarize_counts(self, hits: float, false_alarms: float, latency: float) -> EventScores:
        return EventScores(
            event_count=len(self.timeline),
            hours=self.timeline.hours,
            event_recall=hits / len(self.timeline),
            event_precision=hits / max(hits + false_alarms, 1),
            false_alarms_per_hour=false_alarms / self.timeline.hours,
            latency_seconds=latency / max(hits, 1),
        )


def _find_optimum(is_feasible: Array, *objectives: Array) -> tuple[int, int]:
    """Maximize the `objectives` lexicographically over the feasible (detector, threshold) pairs.

    Ties go to the first detector, which has the lowest latency, and to its median threshold, which
    has the widest margin.
    """
    is_best = is_feasible.astype(bool)
    for objective in objectives:
        is_best &= objective == objective[is_best].max()
    detector_index = int(is_best.any(axis=1).argmax())
    threshold_indices = np.flatnonzero(is_best[detector_index])
    return detector_index, int(threshold_indices[len(threshold_indices) // 2])
