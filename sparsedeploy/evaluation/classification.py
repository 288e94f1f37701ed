"""The evaluation of a classifier."""

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.errors import ToleranceError, require
from sparsedeploy.evaluation.dataset import EvaluationSet
from sparsedeploy.evaluation.evaluator import Columns, SumFunction, TaskEvaluator
from sparsedeploy.evaluation.intervals import (
    AUC_SAMPLE_SIZE_FACTOR,
    Jackknife,
    Scores,
    compute_complement,
    compute_log_interval,
    compute_posterior,
)
from sparsedeploy.evaluation.predictions import Predictions
from sparsedeploy.evaluation.result import Evaluation, EvaluationOptions
from sparsedeploy.names import format_list
from sparsedeploy.network.model import Inference
from sparsedeploy.training.scores import (
    compute_class_metrics,
    compute_confusion_matrix,
    compute_nan_mean,
)

CALIBRATION_BIN_COUNT = 10


class ClassificationEvaluator(TaskEvaluator):
    @property
    def positive_index(self) -> int | None:
        """The model's positive class; or else, of two classes, the second."""
        positive = self.network.head.positive
        return 1 if positive is None and len(self.network.outputs) == 2 else positive

    def build_columns(self, X: Array, inference: Inference) -> Columns:
        import pyarrow as pa

        labels = pa.array(self.network.outputs).take(inference.decisions)
        return [
            (self.network.label_columns[0], labels),
            *super().build_columns(X, inference),
        ]

    def find_labelled(self, data: EvaluationSet) -> Array:
        names, is_labelled = self.network.outputs, data.y_true >= 0
        require(
            not is_labelled.any() or data.y_true[is_labelled].min() < len(names),
            f"the data's classes ({format_list(data.names[len(names) :], 8)}) are none of the "
            f"model's ({format_list(names, 8)})",
        )
        return is_labelled

    def add_scores(
        self,
        evaluation: Evaluation,
        predictions: Predictions,
        jackknife: Jackknife,
        options: EvaluationOptions,
    ) -> None:
        names, y_true, y_pred = predictions.data.names, predictions.y_true, predictions.y_pred
        is_class = y_true[:, None] == np.arange(len(names))
        recalls = compute_class_metrics(y_true, y_pred, len(names), jackknife.replicate_sum)[
            "recall"
        ]
        evaluation.scores = {
            "accuracy": jackknife.estimate_proportion(y_pred == y_true),
            "balanced_accuracy": jackknife.compute_wilson_interval(
                compute_nan_mean(recalls), is_class
            ),
        }
        evaluation.confusion = compute_confusion_matrix(y_true, y_pred, len(names)).tolist()
        for index, name in enumerate(names):
            evaluation.classes[name] = self._score_class(index, predictions, jackknife)
        self._add_probability_scores(evaluation, predictions, jackknife, is_class)
        self._add_detection_scores(evaluation, predictions, jackknife, options.prevalence)
        self._add_run_counts(evaluation, predictions)
        if options.device:
            self._add_device_scores(evaluation, predictions, jackknife)
        if unseen := names[len(self.network.outputs) :]:
            evaluation.notes.append(
                f"Rows of classes unseen in training count as errors: {format_list(unseen, 8)}."
            )

    def score_groups(self, predictions: Predictions, sum_by_group: SumFunction) -> dict[str, Array]:
        class_count = len(predictions.data.names)
        scores = compute_class_metrics(
            predictions.y_true, predictions.y_pred, class_count, sum_by_group
        )
        return {"accuracy": scores["accuracy"], "balanced_accuracy": scores["balanced accuracy"]}

    def get_main_score_keys(self) -> list[str]:
        metric = self.network.training.get("validation", {}).get("metric", "")
        default = "auc" if len(self.network.outputs) == 2 else "accuracy"
        return [metric.lower().replace(" ", "_"), default, "accuracy"]

    def _score_class(self, index: int, predictions: Predictions, jackknife: Jackknife) -> Scores:
        is_actual, is_predicted = predictions.y_true == index, predictions.y_pred == index
        scores = _estimate_proportions(
            jackknife, recall=(is_predicted, is_actual), precision=(is_actual, is_predicted)
        )
        if self.network.novelty_detector:
            scores |= _estimate_proportions(jackknife, unknown=(predictions.is_unknown, is_actual))
        data, windows, indices = predictions.data, self.network.windows, predictions.indices
        if windows and data.hours is not None and index < len(self.network.outputs):
            assert data.recordings is not None
            tolerance = windows.window // windows.hop  # windows this far apart overlap or abut
            times = indices + (tolerance + 1) * data.recordings[indices]
            alarms = _find_false_alarms(is_predicted, is_actual, times, tolerance)
            scores["false_alarms_per_hour"] = jackknife.estimate_rate(alarms, data.hours[indices])
        return scores

    def _add_probability_scores(
        self,
        evaluation: Evaluation,
        predictions: Predictions,
        jackknife: Jackknife,
        is_class: Array,
    ) -> None:
        """The AUC, the Brier score and the calibration table."""
        class_count, positive = len(self.network.outputs), self.positive_index
        probabilities = np.pad(predictions.outputs, [(0, 0), (0, is_class.shape[1] - class_count)])
        binary = [positive] if class_count == 2 and positive is not None else []
        if ranked := [k for k in binary or range(class_count) if 0 < is_class[:, k].mean() < 1]:
            aucs = [jackknife.replicate_auc(is_class[:, k], probabilities[:, k]) for k in ranked]
            mask = np.hstack([is_class[:, ranked], ~is_class[:, ranked]])
            evaluation.scores["auc"] = jackknife.compute_wilson_interval(
                compute_nan_mean(np.column_stack(aucs)), mask, AUC_SAMPLE_SIZE_FACTOR
            )
        squared_errors = np.square(probabilities - is_class)[:, binary or slice(None)].sum(axis=1)
        evaluation.scores["brier"] = compute_log_interval(
            jackknife.replicate_mean(squared_errors), maximum=1 if binary else 2
        )
        cells = np.arange(len(is_class)), binary or probabilities.argmax(axis=1)
        evaluation.calibration = _build_calibration_table(probabilities[cells], is_class[cells])

    def _add_detection_scores(
        self,
        evaluation: Evaluation,
        predictions: Predictions,
        jackknife: Jackknife,
        prevalence: float | None,
    ) -> None:
        """The scores of the positive class against all other classes."""
        if (positive := self.positive_index) is None:
            require(
                prevalence is None,
                f"--prevalence {prevalence} needs a positive class, but the model has "
                f"{len(self.network.outputs)} classes and was trained without --positive",
            )
            return
        evaluation.positive, scores = self.network.outputs[positive], evaluation.scores
        is_actual, is_predicted = predictions.y_true == positive, predictions.y_pred == positive
        scores |= _estimate_proportions(
            jackknife,
            sensitivity=(is_predicted, is_actual),
            specificity=(~is_predicted, ~is_actual),
        )
        evaluation.prevalence = prevalence or float(is_actual.mean())
        if prevalence is None:
            scores |= _estimate_proportions(
                jackknife,
                positive_predictive_value=(is_actual, is_predicted),
                negative_predictive_value=(~is_actual, ~is_predicted),
            )
        elif {"sensitivity", "specificity"} <= scores.keys():
            for key, true_rate, other_rate, prior in (
                ("positive_predictive_value", "sensitivity", "specificity", prevalence),
                ("negative_predictive_value", "specificity", "sensitivity", 1 - prevalence),
            ):
                false_rate = compute_complement(scores[other_rate])
                if posterior := compute_posterior(scores[true_rate], false_rate, prior):
                    scores[key] = posterior
        if rate := evaluation.classes[evaluation.positive].get("false_alarms_per_hour"):
            scores["false_alarms_per_hour"] = rate

    def _add_run_counts(self, evaluation: Evaluation, predictions: Predictions) -> None:
        data = predictions.data
        if data.segmentation is None or data.run_labels is None:
            return
        # `totals` also counts the runs in segments that are too short for any window.
        totals = np.bincount(data.run_labels[data.run_labels >= 0], minlength=len(data.names))
        missed_counts, run_counts = data.segmentation.count_missed_runs(len(data.names))
        for name, total, represented in zip(
            data.names, totals, run_counts - missed_counts, strict=True
        ):
            evaluation.runs[name] = {"total": int(total), "unrepresented": int(total - represented)}
        if unrepresented := [
            f"{runs['unrepresented']:,} of {runs['total']:,} runs of {name}"
            for name, runs in evaluation.runs.items()
            if runs["unrepresented"]
        ]:
            evaluation.notes.append(
                f"No window has the label of {format_list(unrepresented, 8)}, so the scores of "
                "windows omit those runs."
            )

    def _add_device_scores(
        self, evaluation: Evaluation, predictions: Predictions, jackknife: Jackknife
    ) -> None:
        """Score the return values of the C, in which a status counts as an error."""
        from sparsedeploy.evaluation.device import simulate_device  # `predict` does not need it

        data, y_true = predictions.data, predictions.y_true
        try:
            indices, has_status = simulate_device(self.network, data.X, data.recordings)
        except ToleranceError as error:
            evaluation.notes.append(f"There are no device scores, since the export fails: {error}.")
            return
        indices, has_status = indices[predictions.indices], has_status[predictions.indices]
        status_index = len(data.names)
        y_device = np.where(has_status, status_index, indices)
        is_correct = y_device == y_true
        confusion = compute_confusion_matrix(y_true, y_device, status_index + 1)
        evaluation.device_confusion = confusion[:status_index].tolist()
        evaluation.flagged |= {
            "device_status": jackknife.estimate_proportion(has_status),
            "device_status_when_correct": jackknife.estimate_proportion(
                has_status & (indices == y_true)
            ),
        }
        evaluation.scores["device_accuracy"] = jackknife.estimate_proportion(is_correct)
        for index, scores in enumerate(evaluation.classes.values()):
            scores |= _estimate_proportions(jackknife, device_recall=(is_correct, y_true == index))
            if index == self.positive_index and "device_recall" in scores:
                evaluation.scores["device_sensitivity"] = scores["device_recall"]


def _estimate_proportions(jackknife: Jackknife, **masks: tuple[Array, Array]) -> Scores:
    """For each pair of events and denominator mask, a proportion, unless the mask is empty."""
    return {
        key: jackknife.estimate_proportion(events, mask)
        for key, (events, mask) in masks.items()
        if mask.any()
    }


def _find_false_alarms(is_alarm: Array, is_event: Array, times: Array, tolerance: int) -> Array:
    """Mark the first window of each run of alarms that has no event within `tolerance` windows.

    `times` holds increasing window indices, of which a run's are consecutive.
    """
    is_continued = np.r_[False, is_alarm[:-1] & (np.diff(times) == 1)]
    is_start = is_alarm & ~is_continued
    event_times = times[is_event]
    first = event_times.searchsorted(times - tolerance)
    is_near_event = first < event_times.searchsorted(times + tolerance, "right")
    run_indices = is_start.cumsum()
    return is_start & ~np.isin(run_indices, run_indices[is_alarm & is_near_event])


def _build_calibration_table(probabilities: Array, is_correct: Array) -> list[dict[str, float]]:
    bins = np.minimum(probabilities * CALIBRATION_BIN_COUNT, CALIBRATION_BIN_COUNT - 1).astype(int)
    return [
        {
            "n": int(mask.sum()),
            "predicted": float(probabilities[mask].mean()),
            "observed": float(is_correct[mask].mean()),
        }
        for mask in bins == np.unique(bins)[:, None]
    ]
