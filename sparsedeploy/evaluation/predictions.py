"""A model's predictions on a test set."""

from dataclasses import dataclass

from sparsedeploy.arrays import Array
from sparsedeploy.evaluation.dataset import EvaluationSet


@dataclass(frozen=True, eq=False)
class Predictions:
    """Arrays with an entry for each labelled row or window of `data`, whose `indices` they have.

    `outputs` holds probabilities or responses, and `y_pred` the class indices or responses that
    the model reports. `all_y_pred` also covers the unlabelled rows.
    """

    data: EvaluationSet
    indices: Array
    y_true: Array
    outputs: Array
    all_y_pred: Array
    clusters: Array
    is_unknown: Array
    is_out_of_range: Array

    @property
    def y_pred(self) -> Array:
        return self.all_y_pred[self.indices]
