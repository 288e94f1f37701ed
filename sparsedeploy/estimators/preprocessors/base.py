"""The preprocessor interface: fitted to a fold's training rows, it gives a design matrix."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.training_set import TrainingSet
from sparsedeploy.network.layers import Dense
from sparsedeploy.network.preprocessing.steps import Pipeline, apply_pipeline


@dataclass(frozen=True, eq=False)
class FittedPreprocessor:
    """A fitted preprocessing pipeline, whose `steps` take all columns of the training set.

    design: the matrix that models are trained on, centred, of about unit variance and without
        missing values. It is `self(X)`, except that read counts may be subsampled.
    linear_map: a layer after the steps, which is folded into the first layer's weights.
    unpenalized: the mask of the design's unpenalized columns.
    blocks: the mask of the design's columns in each named block.
    fast_models_only: whether only the fastest model family is trained on it.
    assumptions: sentences that state what the pipeline assumes about the data.
    """

    steps: Pipeline
    design: Array
    linear_map: Dense | None = None
    unpenalized: Array | None = None
    blocks: dict[str, Array] = field(default_factory=dict)
    fast_models_only: bool = False
    assumptions: tuple[str, ...] = ()

    def __call__(self, X: Array) -> Array:
        features = apply_pipeline(self.steps, X)
        return features if self.linear_map is None else self.linear_map(features)


class Preprocessor(Protocol):
    """A preprocessor, from raw measurements to features. It is pickled for worker processes."""

    @property
    def name(self) -> str:
        """The summary's text, such as "SNV, second derivative"; empty for standardization."""

    def fit(self, training_set: TrainingSet, seed: int) -> Sequence[FittedPreprocessor]:
        """Return one pipeline or several sizes of it; an index means the same in every fold."""
