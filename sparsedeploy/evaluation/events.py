"""The evaluation of an event model, which counts events and not windows."""

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.errors import InputError, ToleranceError, require
from sparsedeploy.evaluation.classification import ClassificationEvaluator
from sparsedeploy.evaluation.dataset import EvaluationSet
from sparsedeploy.evaluation.evaluator import Columns, SumFunction
from sparsedeploy.evaluation.intervals import Jackknife, Scores, compute_log_interval
from sparsedeploy.evaluation.predictions import Predictions
from sparsedeploy.evaluation.result import Evaluation, EvaluationOptions
from sparsedeploy.names import format_list
from sparsedeploy.network.event_detector import EventDetector
from sparsedeploy.network.model import Inference
from sparsedeploy.training.event_timeline import EventTimeline
from sparsedeploy.training.scores import divide_or_nan

EVENT_COLUMN = "event"


class EventEvaluator(ClassificationEvaluator):
    """Counts are assigned to windows, so that the jackknife can delete their clusters."""

    @property
    def detector(self) -> EventDetector:
        assert self.network.event_detector is not None
        return self.network.event_detector

    def build_columns(self, X: Array, inference: Inference) -> Columns:
        """Add the column `event`, which replaces a label column of the same name."""
        import pyarrow as pa

        names = self.network.outputs
        names[self.detector.background] = ""
        events = pa.array(names).take(inference.decisions)
        label, *probabilities = super().build_columns(X, inference)
        return [*[label] * (label[0] != EVENT_COLUMN), *probabilities, (EVENT_COLUMN, events)]

    def build_timeline(self, data: EvaluationSet) -> EventTimeline:
        if data.segmentation is None or data.rate is None:
            raise InputError(
                "an event model is scored on recordings: X needs a row for each sample, but its "
                f"shape is {data.X.shape}"
            )
        return EventTimeline.from_segmentation(
            data.segmentation, self.detector.background, data.rate
        )

    def select_training_rows(self, data: EvaluationSet) -> Array:
        return data.X[self.build_timeline(data).select_training_windows()]

    def match_reports(self, timeline: EventTimeline, reported: Array) -> tuple[Array, Array]:
        """Return the window that detects each event or -1, and the mask of false alarms."""
        is_false_alarm = reported != timeline.background
        matches = timeline.match_detections(np.flatnonzero(is_false_alarm), reported)
        is_false_alarm[matches[matches >= 0]] = False
        return matches, is_false_alarm

    def add_scores(
        self,
        evaluation: Evaluation,
        predictions: Predictions,
        jackknife: Jackknife,
        options: EvaluationOptions,
    ) -> None:
        from sparsedeploy.evaluation.device import simulate_device  # `predict` does not need it

        require(
            options.prevalence is None,
            f"--prevalence {options.prevalence} does not apply to a model trained with --events",
        )
        data, reported = predictions.data, predictions.y_pred
        timeline = self.build_timeline(data)
        counts = self._count_by_window(timeline, reported)
        evaluation.scores = _estimate_scores(jackknife, counts)
        evaluation.event_counts = {
            key: int(counts[key].sum()) for key in ("events", "missed_events", "false_alarms")
        } | {"hours": timeline.hours}
        for index, name in enumerate(data.names):
            if index != timeline.background and len(data.names) > 2:
                class_counts = self._count_by_window(timeline, reported, index)
                evaluation.classes[name] = _estimate_scores(jackknife, class_counts)
        if unseen := data.names[len(self.network.outputs) :]:
            evaluation.notes.append(
                f"Runs of classes unseen in training are missed events: {format_list(unseen, 8)}."
            )
        assert data.run_labels is not None
        total = np.isin(data.run_labels, (-1, timeline.background), invert=True).sum()
        if total > len(timeline):
            evaluation.notes.append(
                f"{total - len(timeline):,} of {total:,} events are not scored, because their "
                "recordings are shorter than the window."
            )
        if not options.device:
            return
        try:
            reported, _ = simulate_device(self.network, data.X, data.recordings)
        except ToleranceError as error:
            evaluation.notes.append(f"There are no device scores, since the export fails: {error}.")
            return
        scores = _estimate_scores(jackknife, self._count_by_window(timeline, reported))
        for key in ("event_recall", "false_alarms_per_hour"):
            if key in scores:
                evaluation.scores[f"device_{key}"] = scores[key]

    def score_groups(self, predictions: Predictions, sum_by_group: SumFunction) -> dict[str, Array]:
        counts = self._count_by_window(self.build_timeline(predictions.data), predictions.y_pred)
        sums = dict(zip(counts, sum_by_group(np.column_stack([*counts.values()])).T, strict=True))
        return {"false_alarms_per_hour": sums["false_alarms"] / sums["hours"]} | {
            key: sums[key].astype(int) for key in ("false_alarms", "events", "missed_events")
        }

    def get_main_score_keys(self) -> list[str]:
        return ["event_recall", "false_alarms_per_hour"]

    def _count_by_window(
        self, timeline: EventTimeline, reported: Array, class_index: int | None = None
    ) -> dict[str, Array]:
        """Return the addends of the scores, for one class or for all event classes."""
        matches, is_false_alarm = self.match_reports(timeline, reported)
        is_included = np.ones(len(timeline))
        if class_index is not None:
            is_included = timeline.classes == class_index
            is_false_alarm &= reported == class_index
        # An event after its segment's last window is assigned to that window.
        windows = np.minimum(timeline.first_windows, timeline.stop_windows - 1)
        segments = timeline.segmentation.segments
        per_event = {
            "events": np.ones(len(timeline)),
            "missed_events": matches < 0,
            "latency": timeline.compute_latencies(matches),
        }
        return {
            key: np.bincount(windows, values * is_included, len(reported))
            for key, values in per_event.items()
        } | {
            "false_alarms": is_false_alarm,
            "hours": (timeline.segment_hours / np.bincount(segments))[segments],
        }


def _estimate_scores(jackknife: Jackknife, counts: dict[str, Array]) -> Scores:
    """Return the scores whose denominators are not zero."""

    def replicate_ratio(numerators: Array, denominators: Array) -> Array:
        return divide_or_nan(*map(jackknife.replicate_sum, (numerators, denominators)))

    hits = counts["events"] - counts["missed_events"]
    totals = {"event_recall": counts["events"], "event_precision": hits + counts["false_alarms"]}
    scores = {
        key: jackknife.compute_wilson_interval(replicate_ratio(hits, total), total)
        for key, total in totals.items()
        if total.any()
    }
    scores["false_alarms_per_hour"] = jackknife.estimate_rate(
        counts["false_alarms"], counts["hours"]
    )
    if hits.any():
        scores["latency_seconds"] = compute_log_interval(replicate_ratio(counts["latency"], hits))
    return scores
