"""Comparison of candidates by their out-of-fold predictions."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import compress

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.folds import is_within_one_standard_error
from sparsedeploy.training.fitted_model import FittedModel
from sparsedeploy.training.search.cross_validation import Candidate, Ensemble
from sparsedeploy.training.search.splits import FULL_DATA, Split
from sparsedeploy.training.tasks import Task

# A loss differs significantly from the minimum by this many paired standard errors, or this ratio.
SIGNIFICANT_STANDARD_ERRORS, SIGNIFICANT_LOSS_RATIO = 2.0, 1.1


class OutOfFoldPredictions:
    """The predictions by which a model is selected for the split `target`.

    They are those of the fits on `splits`, for the validation rows that `target` trains on.
    """

    def __init__(self, task: Task, splits: Sequence[Split], target: Split = FULL_DATA) -> None:
        self.target, self._task = target, task
        is_training_row = np.zeros(len(task.training_set.X), dtype=bool)
        is_training_row[target.train] = True
        self._masks = {split: is_training_row[split.test] for split in splits}
        self.splits = [split for split, mask in self._masks.items() if mask.any()]
        self._split_rows = [split.test[self._masks[split]] for split in self.splits]
        self._rows = np.concatenate([FULL_DATA.test, *self._split_rows])
        self.row_count, groups = len(np.unique(self._rows)), task.training_set.groups
        has_groups = groups is not None and len(np.unique(groups[self._rows])) > 1
        keys = np.asarray(groups)[self._rows] if has_groups else self._rows
        self._group_indices = np.unique(keys, return_inverse=True)[1]
        self._get_group_losses = cache(self._compute_group_losses)
        self.get_loss = cache(lambda candidate: float(self._get_group_losses(candidate).mean()))

    def get_models(self, candidate: Candidate) -> list[FittedModel]:
        """Return the fits of `candidate` that use no row outside the training rows of `target`."""
        splits = candidate.fits if self.target is FULL_DATA else [self.target, *self.splits]
        return [candidate.fits[split].model for split in splits if split in candidate.fits]

    def select_best(self, candidates: Sequence[Candidate]) -> Candidate:
        """Return the candidate with the minimum loss.

        If it predicts a value <= 0 for responses that are all positive, return the best model of
        the logarithm whose loss is within SIGNIFICANT_LOSS_RATIO.
        """
        best = min(candidates, key=self.get_loss)
        max_loss = SIGNIFICANT_LOSS_RATIO * self.get_loss(best)
        close = [item for item in candidates if self.get_loss(item) <= max_loss]
        log_models = [item for item in close if item.pipeline.transform.log_response]
        if log_models and np.vstack(self._get_predictions(best)).min() <= 0:
            return min(log_models, key=self.get_loss)
        return best

    def prefer_linear(self, candidates: Sequence[Candidate]) -> Sequence[Candidate]:
        """Return only the linear candidates if their best ties with the overall best.

        A tie is a loss within one paired standard error of the minimum. Because that error is large
        for few groups, the loss must also be within SIGNIFICANT_LOSS_RATIO or the score no lower.
        """
        linear = [
            candidate
            for candidate in candidates
            if all(model.activation == "identity" for model in self.get_models(candidate))
        ]
        if not linear:
            return candidates
        best, best_linear = (min(items, key=self.get_loss) for items in (candidates, linear))
        is_tie = best_linear in self.filter_near_best([best, best_linear], 1) and (
            self.get_loss(best_linear) <= SIGNIFICANT_LOSS_RATIO * self.get_loss(best)
            or self._compute_score(best_linear) >= self._compute_score(best)
        )
        return linear if is_tie else candidates

    def filter_top_scoring(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Return the candidates whose score is within one paired standard error of the best."""
        scores = [
            [
                self._task.compute_ranking_score([rows], [values])
                for rows, values in zip(self._split_rows, self._get_predictions(item), strict=True)
            ]
            for item in candidates
        ]
        is_tied = is_within_one_standard_error(-np.array(scores), paired=True)
        return list(compress(candidates, is_tied))

    def select_ensemble(
        self,
        best: Candidate,
        candidates: Sequence[Candidate],
        is_feasible: Callable[[Ensemble], bool],
    ) -> Ensemble:
        """Average `best` with each other family's best that is statistically tied with it.

        Selecting one of those would mostly select noise. They are added in order of loss, if the
        average `is_feasible`.
        """
        members: Ensemble = (best,)
        family_bests = {}
        for candidate in sorted(candidates, key=self.get_loss):
            if candidate.pipeline not in family_bests and self._can_average(best, candidate):
                family_bests[candidate.pipeline] = candidate
        for candidate in self.filter_near_best([*family_bests.values()] or members):
            is_compatible = all(
                candidate.pipeline != member.pipeline and self._can_average(candidate, member)
                for member in members
            )
            if is_compatible and is_feasible((*members, candidate)):
                members += (candidate,)
        return members

    def _can_average(self, first: Candidate, second: Candidate) -> bool:
        """Two models merge into one network if they share preprocessing and a hidden activation.

        A switch cannot be merged, and a constant adds nothing.
        """
        fits = self.get_models(first), self.get_models(second)
        activations = {model.activation for models in fits for model in models} - {"identity"}
        return (
            first.pipeline.transform == second.pipeline.transform
            and first.size_index == second.size_index
            and None not in activations
            and len(activations) < 2
            and all(any(model.has_inputs for model in models) for models in fits)
        )

    def filter_near_best(
        self, candidates: Sequence[Candidate], standard_errors: float = SIGNIFICANT_STANDARD_ERRORS
    ) -> list[Candidate]:
        losses = np.array([self._get_group_losses(candidate) for candidate in candidates])
        is_near = is_within_one_standard_error(losses, paired=True, multiplier=standard_errors)
        return list(compress(candidates, is_near))

    def _compute_group_losses(self, candidate: Candidate) -> Array:
        """Return a loss for each group or row, scaled so that their mean is the mean over rows."""
        losses = [candidate.fits[split].losses[self._masks[split]] for split in self.splits]
        weights = self._task.training_set.weights[self._rows]
        group_sums = np.bincount(self._group_indices, np.concatenate(losses) * weights)
        penalty = getattr(candidate.pipeline.transform.preprocessor, "selection_penalty", 0.0)
        return group_sums * len(group_sums) / weights.sum() + penalty / self.row_count

    def _compute_score(self, candidate: Candidate) -> float:
        return self._task.compute_ranking_score(self._split_rows, self._get_predictions(candidate))

    def _get_predictions(self, candidate: Candidate) -> list[Array]:
        return [candidate.fits[split].predictions[self._masks[split]] for split in self.splits]
