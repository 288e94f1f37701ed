"""The evaluation of a regression."""

from typing import cast

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.errors import require
from sparsedeploy.evaluation.dataset import EvaluationSet
from sparsedeploy.evaluation.evaluator import Columns, SumFunction, TaskEvaluator
from sparsedeploy.evaluation.intervals import (
    Jackknife,
    Scores,
    compute_complement,
    compute_log_interval,
    compute_t_interval,
)
from sparsedeploy.evaluation.predictions import Predictions
from sparsedeploy.evaluation.result import Evaluation, EvaluationOptions
from sparsedeploy.network.heads import RegressionHead
from sparsedeploy.network.model import Inference
from sparsedeploy.training.scores import compute_nan_mean, compute_regression_metrics, divide_or_nan

# A variance below this fraction of the mean square is rounding error.
VARIANCE_TOLERANCE = 1e-12

INTERVAL_FUNCTIONS = {
    "rmse": compute_log_interval,
    "mae": compute_log_interval,
    "bias": compute_t_interval,
    "r2": lambda replicates: compute_complement(compute_log_interval(1 - replicates)),
    "slope": compute_t_interval,
    "sep": compute_log_interval,
    "rpd": compute_log_interval,
}


class RegressionEvaluator(TaskEvaluator):
    @property
    def head(self) -> RegressionHead:
        return cast(RegressionHead, self.network.head)

    def build_columns(self, X: Array, inference: Inference) -> Columns:
        network, columns = self.network, super().build_columns(X, inference)
        if self.head.interval:
            low, high = self.head.compute_bounds(inference.values, inference.clusters).mT
            for name, lower, upper in zip(network.outputs, low, high, strict=True):
                columns += [(f"{name}_low", lower), (f"{name}_high", upper)]
        if network.rate_tracker and network.novelty_detector:
            columns.append(("confidence", network.get_confidence(X)))
        if network.switch:
            columns.append(("cluster", inference.clusters))
        return columns

    def find_labelled(self, data: EvaluationSet) -> Array:
        return np.asarray(~np.isnan(data.y_true).any(axis=1))

    def add_scores(
        self,
        evaluation: Evaluation,
        predictions: Predictions,
        jackknife: Jackknife,
        options: EvaluationOptions,
    ) -> None:
        require(
            options.prevalence is None,
            f"--prevalence {options.prevalence} needs a classifier, but the model is a regression",
        )
        replicates = _replicate_scores(predictions.y_true, predictions.y_pred, jackknife)
        is_covered = self._find_covered(predictions)
        for index, name in enumerate(self.network.outputs):
            columns = {key: values[:, index] for key, values in replicates.items()}
            evaluation.scores = evaluation.responses[name] = _compute_intervals(columns)
            if is_covered is not None:
                evaluation.scores["coverage"] = jackknife.estimate_proportion(is_covered[:, index])
        if len(evaluation.responses) > 1:
            means = {key: compute_nan_mean(replicates[key]) for key in ("rmse", "mae", "r2")}
            evaluation.scores = _compute_intervals(means)
            if is_covered is not None:
                evaluation.scores["coverage"] = jackknife.compute_wilson_interval(
                    jackknife.replicate_mean(is_covered.mean(axis=1)), np.ones_like(is_covered)
                )

    def score_groups(self, predictions: Predictions, sum_by_group: SumFunction) -> dict[str, Array]:
        scores = compute_regression_metrics(predictions.y_true, predictions.y_pred, sum_by_group)
        bias = {"bias": scores["bias"][:, 0]} if len(self.network.outputs) == 1 else {}
        return {"rmse": scores["RMSE"].mean(axis=1)} | bias

    def get_main_score_keys(self) -> list[str]:
        return ["r2", "rmse"] if len(self.network.outputs) > 1 else ["rmse"]

    def _find_covered(self, predictions: Predictions) -> Array | None:
        """The mask of the responses within their prediction intervals, if the model has them."""
        if not self.head.interval:
            return None
        low, high = self.head.compute_bounds(predictions.outputs, predictions.clusters)
        return np.asarray((low <= predictions.y_true) & (predictions.y_true <= high))


def _replicate_scores(y_true: Array, y_pred: Array, jackknife: Jackknife) -> dict[str, Array]:
    """Jackknife replicates, of shape (replicates, responses).

    `slope` is that of the regression of y_true on y_pred. `sep` is the sample standard deviation
    of the errors, and `rpd` is that of y_true divided by `sep`.
    """
    row_counts = jackknife.replicate_sum(np.ones((len(y_true), 1)))

    def replicate_covariance(left: Array, right: Array) -> Array:
        left, right = left - left[0], right - right[0]  # prevents cancellation at a large offset
        products = jackknife.replicate_sum(left * right)
        correction = divide_or_nan(
            jackknife.replicate_sum(left) * jackknife.replicate_sum(right), row_counts
        )
        centered = products - correction
        is_zero = np.abs(centered) <= VARIANCE_TOLERANCE * np.abs(products[0])
        return divide_or_nan(np.where(is_zero, 0, centered), row_counts - 1)

    errors, scores = (
        y_pred - y_true,
        compute_regression_metrics(y_true, y_pred, jackknife.replicate_sum),
    )
    sep = np.sqrt(replicate_covariance(errors, errors))
    return {
        "rmse": scores["RMSE"],
        "mae": jackknife.replicate_mean(np.abs(errors)),
        "bias": scores["bias"],
        "r2": scores["R²"],
        "slope": divide_or_nan(
            replicate_covariance(y_true, y_pred), replicate_covariance(y_pred, y_pred)
        ),
        "sep": sep,
        "rpd": divide_or_nan(np.sqrt(replicate_covariance(y_true, y_true)), sep),
    }


def _compute_intervals(replicates: dict[str, Array]) -> Scores:
    return {
        key: INTERVAL_FUNCTIONS[key](values)
        for key, values in replicates.items()
        if not np.isnan(values[0])
    }
