"""The training side of the heads: each task owns its loss, targets, metric and baseline.

`create_task` is the only place where the search distinguishes tasks. Predictions have the shape
(rows, outputs), and are class probabilities or responses in their own units.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
from scipy.special import huber
from scipy.stats import skew

from sparsedeploy.arrays import Array
from sparsedeploy.errors import require
from sparsedeploy.estimators.auc import compute_auc
from sparsedeploy.estimators.base import describe_responses
from sparsedeploy.estimators.folds import Fold
from sparsedeploy.estimators.solver.losses import Loss
from sparsedeploy.estimators.training_set import TrainingSet
from sparsedeploy.network.heads import ClassificationHead, Head, RegressionHead
from sparsedeploy.network.model import Network
from sparsedeploy.network.training import Validation
from sparsedeploy.task import CLASSIFICATION, REGRESSION
from sparsedeploy.training import scores
from sparsedeploy.training.fold_models import FoldModels
from sparsedeploy.training.threshold import ThresholdOptions

MAX_LOSS_ROWS = 20_000  # More rows barely change a model with so few weights.
MAX_LOG_RESPONSE = 200.0  # Keeps exp(output)² finite.
MIN_SKEWNESS = 1.0  # Responses with a higher skewness are also modelled on the log scale.

type Rows = Array | slice


@dataclass(frozen=True, eq=False)
class Task(ABC):
    """A training set and the objective on it.

    `has_rank_metric` means that the metric ignores calibration, so that it can order two models
    differently from the selection loss.
    """

    name: ClassVar[str]
    has_rank_metric: ClassVar[bool]

    training_set: TrainingSet

    @property
    @abstractmethod
    def metric(self) -> str:
        """The name of the reported metric."""

    @property
    @abstractmethod
    def head(self) -> Head:
        """The head of a network for this task, before `fit_head`."""

    @abstractmethod
    def compute_row_losses(self, rows: Array, predictions: Array) -> Array:
        """Return each row's selection loss."""

    @abstractmethod
    def compute_score(self, rows: Rows, predictions: Array, head: Head | None = None) -> float:
        """Return the metric of the predictions for `rows`, or NaN where it is undefined."""

    @abstractmethod
    def fit_head(
        self, network: Network, refitted: FoldModels, nested: FoldModels, options: ThresholdOptions
    ) -> Network:
        """Set the head's parameters that need out-of-fold predictions.

        `refitted` are the selected model's fits in each fold. `nested` are the models selected
        without each fold, whose errors are unbiased.
        """

    @abstractmethod
    def _describe_predictions(
        self, predictions: Array, decision_inputs: Array, folds: Sequence[Fold], head: Head
    ) -> Validation:
        """Return the baseline and the secondary scores."""

    def summarize_predictions(
        self,
        predictions: Array,
        folds: Sequence[Fold],
        head: Head | None = None,
        decision_inputs: Array | None = None,
    ) -> Validation:
        """Score the out-of-fold predictions of all rows.

        `head` is applied to `decision_inputs`, which default to `predictions`.
        """
        head = head or self.head
        decision_inputs = predictions if decision_inputs is None else decision_inputs
        values = predictions if self.metric == "AUC" else decision_inputs
        tests = [test for _, test in folds]
        score, fold_scores = self.score_folds(tests, [values[test] for test in tests], head)
        validation = Validation(metric=self.metric, score=score, folds=len(folds))
        if len(fold_scores) > 1:
            validation["spread"] = float(fold_scores.std(ddof=1))
        return validation | self._describe_predictions(predictions, decision_inputs, folds, head)

    def score_folds(
        self, rows: Sequence[Array], predictions: Sequence[Array], head: Head | None = None
    ) -> tuple[float, Array]:
        """Return the overall score, and the score of each fold in which it is defined."""
        by_fold = [self.compute_score(*fold, head) for fold in zip(rows, predictions, strict=True)]
        fold_scores = np.array(by_fold)[~np.isnan(by_fold)]
        # Pooling ranks one fold's model against another's, which biases the AUC downwards.
        if self.metric == "AUC" and len(fold_scores) > 1:
            return float(fold_scores.mean()), fold_scores
        pooled = self.compute_score(np.concatenate(rows), np.concatenate(predictions), head)
        return pooled, fold_scores

    def compute_ranking_score(self, rows: Sequence[Array], predictions: Sequence[Array]) -> float:
        """Return the mean score of the folds, weighted by size and signed so higher is better."""
        by_fold = list(map(self.compute_score, rows, predictions, strict=True))
        score = float(np.average(by_fold, weights=list(map(len, rows))))
        return score if self.head.is_higher_score_better else -score

    def build_loss(self, seed: int) -> tuple[Rows, Loss]:
        """Return at most MAX_LOSS_ROWS rows, and the loss of their standardized targets."""
        loss, strata = self.training_set.loss, self.training_set.strata
        if len(loss.weights) <= MAX_LOSS_ROWS:
            return slice(None), loss
        rows = np.random.default_rng(seed).permutation(len(loss.weights))
        # One row of each stratum goes first, so that the sample has every class.
        firsts = np.unique(0 if strata is None else strata[rows], return_index=True)[1]
        rows = np.r_[rows[firsts], np.delete(rows, firsts)][:MAX_LOSS_ROWS]
        return rows, loss.select_rows(rows)

    def decode_outputs(self, outputs: Array) -> Array:
        """Return the predictions for the last layer's outputs."""
        return self.head.decode_values(outputs)

    def drop_absent_outputs(self) -> tuple[Self, Array]:
        """Return the task without the outputs that no row has, and the mask of the others."""
        return self, np.ones(self.training_set.targets.shape[1], dtype=bool)

    def list_log_choices(self, log_response: bool | None) -> list[bool]:
        """Return the values of `log_response` that the search compares. None means the default."""
        require(not log_response, "--log-response needs responses that are all positive")
        return [False]

    @property
    def is_degenerate(self) -> bool:
        """Whether no model can be fitted because there is only one possible prediction."""
        return False


class ClassificationTask(Task):
    """The metric is the AUC for two classes, and otherwise the accuracy or balanced accuracy."""

    name = CLASSIFICATION
    has_rank_metric = True

    @property
    def class_names(self) -> list[str]:
        return list(map(str, self.training_set.classes or ()))

    @property
    def metric(self) -> str:
        if len(self.class_names) == 2:
            return "AUC"
        return "balanced accuracy" if self.training_set.balanced else "accuracy"

    @cached_property
    def head(self) -> ClassificationHead:
        return ClassificationHead(
            self.training_set.target_names[0], self.training_set.classes or ()
        )

    @property
    def is_degenerate(self) -> bool:
        return len(self.class_names) == 1

    def compute_row_losses(self, rows: Array, predictions: Array) -> Array:
        """Return the Brier score, which unlike the log-loss is bounded."""
        return np.square(predictions - self.training_set.targets[rows]).sum(axis=1)

    def compute_score(self, rows: Rows, predictions: Array, head: Head | None = None) -> float:
        y_true = self.training_set.y_true[rows]
        if self.metric == "AUC":
            return compute_auc(y_true == 1, predictions[:, 1])
        y_pred = (head or self.head).decide_rows(predictions)
        return float(
            scores.compute_class_metrics(y_true, y_pred, len(self.class_names))[self.metric]
        )

    def compute_ranking_score(self, rows: Sequence[Array], predictions: Sequence[Array]) -> float:
        """Use the accuracy where a fold with a single class leaves the AUC undefined."""
        if not np.isnan(score := super().compute_ranking_score(rows, predictions)):
            return score
        y_true = self.training_set.y_true[np.concatenate(rows)]
        return float(np.mean(np.concatenate(predictions).argmax(axis=1) == y_true))

    def fit_head(
        self, network: Network, refitted: FoldModels, nested: FoldModels, options: ThresholdOptions
    ) -> Network:
        y_true = self.training_set.y_true
        totals = np.bincount(y_true, self.training_set.weights, len(self.class_names))
        priors = (totals / totals.sum()).round(6).tolist()
        network = replace(network, training=network.training | {"class_priors": priors})
        positive_index = options.find_positive_class(self.training_set.classes, y_true)
        if positive_index is None:
            return network
        probabilities = refitted.align_probabilities(network, positive_index)
        return options.fit_threshold(network, y_true, probabilities, positive_index)

    def drop_absent_outputs(self) -> tuple[Self, Array]:
        all_classes = self.training_set.classes or ()
        present, y_true = np.unique(self.training_set.y_true, return_inverse=True)
        classes = tuple(all_classes[index] for index in present)
        training_set = replace(self.training_set, y_true=y_true, classes=classes)
        return type(self)(training_set), np.isin(range(len(all_classes)), present)

    def _describe_predictions(
        self, predictions: Array, decision_inputs: Array, folds: Sequence[Fold], head: Head
    ) -> Validation:
        y_true, y_pred = self.training_set.y_true, head.decide_rows(decision_inputs)
        names = self.class_names
        metrics = scores.compute_class_metrics(y_true, y_pred, len(names))
        class_counts = np.bincount(y_true, minlength=len(names))
        present = np.flatnonzero(class_counts).tolist()
        other_metrics = [name for name in ("accuracy", "balanced accuracy") if name != self.metric]
        positive_index = 1 if head.positive is None else head.positive
        majority_fraction = class_counts.max() / class_counts.sum()
        return Validation(
            baseline=float(majority_fraction if self.metric == "accuracy" else 1 / len(names)),
            other_scores={name: float(metrics[name]) for name in other_metrics},
            recall={names[index]: float(metrics["recall"][index]) for index in present},
            confusion=scores.compute_confusion_matrix(y_true, y_pred, len(names)).tolist(),
            roc=[
                scores.compute_roc_curve(names[index], y_true == index, predictions[:, index])
                for index in (present if len(names) > 2 else [positive_index])
            ],
        )


class RegressionTask(Task):
    """The metric is the RMSE. Several responses are each divided by their standard deviation."""

    name = REGRESSION
    has_rank_metric = False

    @property
    def metric(self) -> str:
        return "RMSE" if self.training_set.y_true.shape[1] == 1 else "relative RMSE"

    @cached_property
    def head(self) -> RegressionHead:
        training_set = self.training_set
        std = training_set.responses.std(axis=0)
        return RegressionHead(training_set.target_names, std, 0 * std, training_set.log_response)

    def list_log_choices(self, log_response: bool | None) -> list[bool]:
        responses = self.training_set.y_true
        if responses.min() <= 0:
            return super().list_log_choices(log_response)
        if log_response is None and np.ptp(responses, axis=0).all():
            log_skewness = np.abs(skew(np.log(responses))).mean()
            if skew(responses).mean() > max(MIN_SKEWNESS, log_skewness):
                return [False, True]
        return [bool(log_response)]

    def decode_outputs(self, outputs: Array) -> Array:
        limit = MAX_LOG_RESPONSE if self.head.log else np.inf
        return super().decode_outputs(np.minimum(outputs, limit))

    def compute_row_losses(self, rows: Array, predictions: Array) -> Array:
        """Return the squared error over the variance, or its Huber form if there are outliers."""
        errors = predictions - self.training_set.y_true[rows]
        return 2 * huber(self.training_set.huber_delta, errors) @ self._precisions

    def compute_score(self, rows: Rows, predictions: Array, head: Head | None = None) -> float:
        responses = self.training_set.y_true
        errors = scores.compute_regression_metrics(responses[rows], predictions)["RMSE"]
        if self.metric == "relative RMSE":
            std = responses.std(axis=0)
            errors /= np.where(std > 0, std, 1)
        return float(np.sqrt(np.mean(errors**2)))

    def fit_head(
        self, network: Network, refitted: FoldModels, nested: FoldModels, options: ThresholdOptions
    ) -> Network:
        head = network.head
        assert isinstance(head, RegressionHead)
        rmse = describe_responses(head.outputs, self.training_set.y_true, nested.predictions).rmse
        return replace(network, head=replace(head, rmse=rmse))

    @cached_property
    def _precisions(self) -> Array:
        variances = self.training_set.clipped_responses.var(axis=0)
        return 1 / np.where(variances > 0, variances, 1)

    def _describe_predictions(
        self, predictions: Array, decision_inputs: Array, folds: Sequence[Fold], head: Head
    ) -> Validation:
        responses = self.training_set.y_true
        training_means = np.empty_like(responses)
        for train, test in folds:
            training_means[test] = responses[train].mean(axis=0)
        r2 = float(
            scores.compute_nan_mean(scores.compute_regression_metrics(responses, predictions)["R²"])
        )
        return Validation(
            baseline=self.compute_score(slice(None), training_means),
            other_scores={} if np.isnan(r2) else {"R²": r2},
        )


def create_task(training_set: TrainingSet) -> Task:
    return (ClassificationTask if training_set.is_classification else RegressionTask)(training_set)
