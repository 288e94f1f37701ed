"""The evaluation of an anomaly model."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.errors import require
from sparsedeploy.evaluation.classification import ClassificationEvaluator
from sparsedeploy.evaluation.evaluator import Columns, SumFunction
from sparsedeploy.evaluation.intervals import AUC_SAMPLE_SIZE_FACTOR, Jackknife
from sparsedeploy.evaluation.predictions import Predictions
from sparsedeploy.evaluation.result import Evaluation
from sparsedeploy.names import format_list
from sparsedeploy.network.heads import AnomalyHead
from sparsedeploy.network.model import Inference, Network


def set_normal_class(network: Network, normal: Any, y: Any) -> Network:
    """Return the model with `normal`, a value of `y`, as the label of normal rows."""
    head = network.head
    if not isinstance(head, AnomalyHead) or y is None:
        require(normal is None, f"--normal {normal} needs an anomaly model and labelled data")
        return network
    if normal is None:
        # Training has named the normal label, unless it is the default.
        y_true = head.encode_labels(y)[0]
        others = set(map(str, np.ravel(y)[y_true == 1])) - {"anomaly"}
        require(
            head.normal != AnomalyHead.normal or 0 in y_true or not others,
            f"--normal must name the label of normal rows, one of {format_list(sorted(others), 8)}",
        )
        return network
    head = replace(head, normal=str(normal))
    require(0 in head.encode_labels(y)[0], f"--normal {normal} is not a label of the data")
    return replace(network, head=head)


class AnomalyEvaluator(ClassificationEvaluator):
    """The sensitivity is the detection rate, and 1 - specificity the false alarm rate."""

    @property
    def head(self) -> AnomalyHead:
        return cast(AnomalyHead, self.network.head)

    def build_columns(self, X: Array, inference: Inference) -> Columns:
        sources = self.head.find_sources(inference.outputs)
        return [*super().build_columns(X, inference), ("anomaly_source", sources)]

    def score_groups(self, predictions: Predictions, sum_by_group: SumFunction) -> dict[str, Array]:
        columns = [np.ones(len(predictions.y_true)), predictions.y_true == predictions.y_pred]
        columns += [predictions.y_true, predictions.y_pred, predictions.outputs[:, 0]]
        sizes, *sums = sum_by_group(np.column_stack(columns)).T
        keys = ("accuracy", "anomalies", "alarms", "mean_score")
        return {key: total / sizes for key, total in zip(keys, sums, strict=True)}

    def get_main_score_keys(self) -> list[str]:
        return ["auc", "specificity", "sensitivity"]

    def _add_probability_scores(
        self,
        evaluation: Evaluation,
        predictions: Predictions,
        jackknife: Jackknife,
        is_class: Array,
    ) -> None:
        """Add the AUC. An anomaly score is no probability, so it has no calibration."""
        if is_class.any(axis=0).all():
            aucs = jackknife.replicate_auc(is_class[:, 1], predictions.outputs[:, 0])
            evaluation.scores["auc"] = jackknife.compute_wilson_interval(
                aucs, is_class, AUC_SAMPLE_SIZE_FACTOR
            )
        elif is_class[:, 1].all():
            normal = self.head.normal
            evaluation.notes.append(
                f"No row has the label {normal!r}, so all count as anomalies; "
                "--normal names another label."
            )
