"""Scoring a model on labelled test data, for any task."""

from typing import Any

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.errors import require
from sparsedeploy.evaluation.anomaly import AnomalyEvaluator, set_normal_class
from sparsedeploy.evaluation.classification import ClassificationEvaluator
from sparsedeploy.evaluation.dataset import EvaluationSet, build_evaluation_set
from sparsedeploy.evaluation.evaluator import TaskEvaluator
from sparsedeploy.evaluation.events import EventEvaluator
from sparsedeploy.evaluation.intervals import Jackknife
from sparsedeploy.evaluation.predictions import Predictions
from sparsedeploy.evaluation.regression import RegressionEvaluator
from sparsedeploy.evaluation.result import Evaluation, EvaluationOptions
from sparsedeploy.network.event_detector import EventDetector
from sparsedeploy.network.heads import AnomalyHead, ClassificationHead, RegressionHead
from sparsedeploy.network.model import Network

# Fewer groups leave the jackknife variance with at most one degree of freedom.
MIN_GROUP_COUNT = 3
# A time series is resampled in this many blocks, which are assumed to be independent.
TIME_BLOCK_COUNT = 20

# A new task adds its evaluator here, and its plots to `report.tasks.TASK_PLOTS`.
EVALUATORS: dict[type, type[TaskEvaluator]] = {
    ClassificationHead: ClassificationEvaluator,
    RegressionHead: RegressionEvaluator,
    AnomalyHead: AnomalyEvaluator,
    EventDetector: EventEvaluator,
}


def get_task_key(network: Network) -> type:
    """The type of the part that defines the task: the event detector, or else the head."""
    return type(network.event_detector or network.head)


def get_evaluator(network: Network) -> TaskEvaluator:
    return EVALUATORS[get_task_key(network)](network)


def evaluate(
    network: Network,
    X: Any,
    y: Any,
    groups: Any = None,
    *,
    recordings: Any = None,
    order: Any = None,
    rate: float | None = None,
    prevalence: float | None = None,
    normal: Any = None,
    device: bool = True,
) -> Evaluation:
    """Score a model on labelled data, with a 95% confidence interval for each score.

    Parameters
    ----------
    network : Network
        The model, whose threshold and postprocessor apply. An event model is scored by events.
    X : data frame or array
        Rows, as ``network.predict`` takes them. A windowed model takes windows, or a table with a
        row for each sample.
    y : array of shape (n_samples,) or (n_samples, n_responses)
        The label of each row of `X`. Unlabelled rows are not scored.
    groups : array of shape (n_samples,), optional
        The subject of each row. The intervals then hold for new subjects.
    recordings : array of shape (n_samples,), optional
        For a windowed model, a value that changes where a recording starts. Windows passed without
        it are assumed to be unrelated, so they have no vote and no false alarms per hour.
    order : array of shape (n_samples,), optional
        The row indices in order of time. Without groups, blocks of time are then resampled.
    rate : float, default: the model's
        The sampling rate in Hz, which false alarms per hour need.
    prevalence : float, default: that of `y`
        The fraction of positive rows at which to compute the predictive values.
    normal : default: as in training
        For an anomaly model, the label of normal rows. Every other label is an anomaly.
    device : bool, default=True
        Whether to also score a classifier's default C export, with the integer simulator.

    Returns
    -------
    Evaluation
    """
    options, network = EvaluationOptions(prevalence, device), set_normal_class(network, normal, y)
    data = build_evaluation_set(network, X, y, groups, recordings, order, rate)
    return score_predictions(network, predict_evaluation_set(network, data), options)


def predict_evaluation_set(network: Network, data: EvaluationSet) -> Predictions:
    indices = np.flatnonzero(get_evaluator(network).find_labelled(data))
    require(len(indices), f"the data has no row with a value of {', '.join(network.label_columns)}")
    with np.errstate(all="ignore"):
        inference = network.infer(data.X, data.recordings)
    overflows = ~np.isfinite(inference.values).all(axis=1)
    require(not overflows.any(), f"the model's output overflows in row {overflows.argmax() + 1}")
    return Predictions(
        data=data,
        indices=indices,
        y_true=data.y_true[indices],
        outputs=inference.values[indices],
        all_y_pred=inference.decisions,
        clusters=inference.clusters[indices],
        is_unknown=inference.is_unknown[indices],
        is_out_of_range=network.is_out_of_range(data.X)[indices],
    )


def score_predictions(
    network: Network, predictions: Predictions, options: EvaluationOptions
) -> Evaluation:
    data, row_count = predictions.data, len(predictions.indices)
    clusters, resampled = _select_resampling_clusters(predictions)
    jackknife, evaluation = Jackknife(row_count, clusters), Evaluation(row_count, resampled)
    if unlabelled_count := len(data.X) - row_count:
        unit = "windows" if network.windows else "rows"
        evaluation.notes.append(f"Unlabelled {unit} are not scored: {unlabelled_count:,}.")
    if _is_training_set(network, get_evaluator(network).select_training_rows(data)):
        evaluation.notes.append(
            "This is the training set, so the scores are optimistically biased."
        )
    if data.groups is not None and resampled != "groups":
        evaluation.notes.append(
            f"With fewer than {MIN_GROUP_COUNT} groups, the intervals hold only for these groups."
        )
    evaluation.flagged["out_of_range"] = jackknife.estimate_proportion(predictions.is_out_of_range)
    if network.novelty_detector:
        evaluation.flagged["unknown"] = jackknife.estimate_proportion(predictions.is_unknown)
    get_evaluator(network).add_scores(evaluation, predictions, jackknife, options)
    if data.groups is not None:
        evaluation.groups = _score_groups(network, predictions, data.groups[predictions.indices])
    return evaluation


def _select_resampling_clusters(predictions: Predictions) -> tuple[Array | None, str]:
    """The cluster of each labelled row for the jackknife, and the name of such clusters."""
    data, indices = predictions.data, predictions.indices
    for name, keys in (("groups", data.groups), ("recordings", data.recordings)):
        if keys is not None and len(np.unique(keys[indices])) >= MIN_GROUP_COUNT:
            return keys[indices], name
    if data.times is None:
        return None, "rows"
    ranks = data.times[indices].argsort().argsort()
    return ranks * TIME_BLOCK_COUNT // len(ranks), "blocks of time"


def _is_training_set(network: Network, X: Array) -> bool:
    """Whether `X` has the row count and the feature means of the training set."""
    features = network.features
    if len(X) != network.training.get("n_samples") or not features.n_inputs:
        return False
    means = features.standardize(features.mean[None])[0]
    return bool(np.allclose(network.transform(X).mean(axis=0), means, atol=1e-6))


def _score_groups(
    network: Network, predictions: Predictions, groups: Array
) -> dict[str, dict[str, float]]:
    """The scores of each group, in order of first appearance."""
    names, first_rows, codes = np.unique(groups, return_index=True, return_inverse=True)

    def sum_by_group(values: Array) -> Array:
        return np.column_stack([np.bincount(codes, column) for column in values.T])

    sizes = np.bincount(codes)
    columns = {"n": sizes} | get_evaluator(network).score_groups(predictions, sum_by_group)
    if network.novelty_detector:
        columns["unknown"] = np.bincount(codes, predictions.is_unknown) / sizes
    return {
        str(names[index]): {key: values[index].item() for key, values in columns.items()}
        for index in first_rows.argsort()
    }
