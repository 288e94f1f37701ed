"""The interface of a task's evaluation. `evaluation.get_evaluator` selects the implementation."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sparsedeploy.arrays import Array
from sparsedeploy.evaluation.dataset import EvaluationSet
from sparsedeploy.evaluation.intervals import Jackknife
from sparsedeploy.evaluation.predictions import Predictions
from sparsedeploy.evaluation.result import Evaluation, EvaluationOptions
from sparsedeploy.network.model import Inference, Network

type Columns = list[tuple[str, Any]]
type SumFunction = Callable[[Array], Array]


@dataclass(frozen=True, eq=False)
class TaskEvaluator(ABC):
    """All that `evaluate`, `predict` and the report compute differently for each task."""

    network: Network

    def build_columns(self, X: Array, inference: Inference) -> Columns:
        """The task's columns in the CSV of `predict`."""
        return list(zip(self.network.head.value_columns, inference.values.T, strict=True))

    def select_training_rows(self, data: EvaluationSet) -> Array:
        """The rows of `data.X` that training on this data would fit."""
        return data.X

    @abstractmethod
    def find_labelled(self, data: EvaluationSet) -> Array:
        """The mask of the rows that can be scored."""

    @abstractmethod
    def add_scores(
        self,
        evaluation: Evaluation,
        predictions: Predictions,
        jackknife: Jackknife,
        options: EvaluationOptions,
    ) -> None:
        """Set the task's scores, tables and notes in `evaluation`."""

    @abstractmethod
    def score_groups(self, predictions: Predictions, sum_by_group: SumFunction) -> dict[str, Array]:
        """Scores with one value for each group. The first score ranks the groups."""

    @abstractmethod
    def get_main_score_keys(self) -> list[str]:
        """The keys of `Evaluation.scores` that can lead a report, in order of preference."""
