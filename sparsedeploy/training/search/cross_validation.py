"""The cross-validation loop: fit a preprocessor on a split, then each family on its design."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from sparsedeploy.arrays import Array
from sparsedeploy.errors import InputError
from sparsedeploy.estimators.preprocessors.base import FittedPreprocessor, Preprocessor
from sparsedeploy.network.layers import Dense
from sparsedeploy.network.model import Network
from sparsedeploy.parallel import iter_task_results
from sparsedeploy.progress import Progress
from sparsedeploy.training.fitted_model import FittedModel, average_models, build_network
from sparsedeploy.training.search.budget import Budget, ResourceUsage
from sparsedeploy.training.search.splits import FULL_DATA, Split
from sparsedeploy.training.tasks import Task

_DEGENERATE_KEY = "degenerate"  # The key of the constant that is fitted to a single class.


@dataclass(frozen=True, eq=False)
class ModelFamily:
    """`fit(task, preprocessing, seed)` returns models by a key that is the same in every fold.

    An `is_slow` family is fitted on the best transform only, and may be eliminated; with
    `must_win_screening` it is, unless it has the lowest screening loss. An `is_fast` one is also
    fitted on the sizes marked `fast_models_only`. `is_single_model` means a path of one model.
    """

    name: str
    fit: Callable[[Task, FittedPreprocessor, int], Mapping[Any, FittedModel]]
    is_slow: bool = False
    is_fast: bool = False
    must_win_screening: bool = False
    is_single_model: bool = False


@dataclass(frozen=True, eq=False)
class TransformConfig:
    """The transformations of the inputs and of the responses."""

    preprocessor: Preprocessor
    log_response: bool = False
    clip_responses: bool = False

    @property
    def unclipped_key(self) -> tuple[int, bool]:
        """Equal for the configurations that differ only in clipping."""
        return id(getattr(self.preprocessor, "unclipped", self.preprocessor)), self.log_response

    def transform_task(self, task: Task) -> Task:
        training_set = replace(
            task.training_set, log_response=self.log_response, clip_responses=self.clip_responses
        )
        return replace(task, training_set=training_set)


class PipelineConfig(NamedTuple):
    transform: TransformConfig
    family: ModelFamily


class Fit(NamedTuple):
    """A model of one split, its predictions and losses on the validation rows, and its notes."""

    preprocessing: FittedPreprocessor
    model: FittedModel
    predictions: Array
    losses: Array
    notes: Sequence[str]


@dataclass(frozen=True, eq=False)
class Candidate:
    """One point of a pipeline's path. `size_index` selects one of the preprocessor's sizes."""

    pipeline: PipelineConfig
    size_index: int
    fits: dict[Split, Fit] = field(default_factory=dict)


type Ensemble = tuple[Candidate, ...]  # Averaged with equal weights. The first is the best.
type _PathFits = dict[tuple[int, Hashable], Fit]  # By preprocessing size and path key.


def merge_ensemble(ensemble: Ensemble, split: Split = FULL_DATA) -> FittedModel:
    return average_models([member.fits[split].model for member in ensemble])


class CrossValidator:
    """Fits pipelines on splits, each pair once, and stores the resulting candidates."""

    def __init__(self, task: Task, seed: int, progress: Progress) -> None:
        self.task, self.seed, self.progress = task, seed, progress
        self.failures: dict[PipelineConfig, str] = {}
        self._candidates: dict[PipelineConfig, dict[Hashable, Candidate]] = defaultdict(dict)
        self._completed: set[tuple[PipelineConfig, Split]] = set()
        self._estimates: dict[Hashable, ResourceUsage] = {}
        self._get_head = cache(lambda transform: transform.transform_task(task).head)

    def fit_pipelines(self, title: str, requests: Iterable[tuple[PipelineConfig, Split]]) -> None:
        """`{families}` in `title` is replaced by the names of the families that are fitted."""
        pending = [request for request in dict.fromkeys(requests) if request not in self._completed]
        if not pending:
            return
        self._completed.update(pending)
        # Families share a preprocessor's fit, except that on a table, where that fit is cheap, each
        # slow family is a job of its own. Slow jobs are scheduled first.
        batches: dict[tuple[TransformConfig, Split, Any], list[Any]] = defaultdict(list)
        for (transform, family), split in sorted(pending, key=lambda r: not r[0].family.is_slow):
            is_separate = family.is_slow and self.task.training_set.X.ndim == 2
            batches[transform, split.parent or split, is_separate and family] += [(family, split)]
        jobs = (
            (transform, split, batch, self.task, self.seed)
            for (transform, split, _), batch in batches.items()
        )
        title = title.format(families=", ".join({item.family.name: 0 for item, _ in pending}))
        job_results = self.progress.track_results(
            title, iter_task_results(_fit_batch, jobs), len(batches)
        )
        for results, ((transform, *_), batch) in zip(job_results, batches.items(), strict=True):
            for (family, split), (fits, error) in zip(batch, results, strict=True):
                by_key = self._candidates[pipeline := PipelineConfig(transform, family)]
                for key, fit in fits.items():
                    by_key.setdefault(key, Candidate(pipeline, key[0])).fits[split] = fit
                if error:
                    self.failures.setdefault(pipeline, error)

    def get_candidates(
        self, pipelines: Iterable[PipelineConfig], splits: Iterable[Split]
    ) -> list[Candidate]:
        """Return the candidates of `pipelines` that have a fit on every one of `splits`."""
        required_splits, candidates = set(splits), []
        for pipeline in pipelines:
            for candidate in (by_key := self._candidates[pipeline]).values():
                if constant := by_key.get((candidate.size_index, _DEGENERATE_KEY)):
                    candidate.fits.update(constant.fits)
                if required_splits <= candidate.fits.keys():
                    candidates.append(candidate)
        return candidates

    def build_network(self, ensemble: Ensemble, split: Split = FULL_DATA) -> Network:
        head, fit = self._get_head(ensemble[0].pipeline.transform), ensemble[0].fits[split]
        return build_network(fit.preprocessing, merge_ensemble(ensemble, split), head)

    def estimate_usage(self, budget: Budget, ensemble: Ensemble, split: Split) -> ResourceUsage:
        """The cache is by sparsity pattern, which most models of a dense path share."""
        patterns = (member.fits[split].model.sparsity_pattern for member in ensemble)
        design = ensemble[0].pipeline.transform, ensemble[0].size_index, split
        key = budget.core, budget.chip, budget.entry, design, *patterns
        if key not in self._estimates:
            self._estimates[key] = budget.estimate_usage(self.build_network(ensemble, split))
        return self._estimates[key]


def _fit_batch(
    transform: TransformConfig,
    parent: Split,
    batch: Collection[tuple[ModelFamily, Split]],
    task: Task,
    seed: int,
) -> list[tuple[_PathFits, str]]:
    """Fit the preprocessor on `parent`, then each family on its split, which is within `parent`.

    Return each one's fits and its error message, if any.
    """

    @cache
    def get_training_task(split: Split) -> tuple[Task, Array]:
        subset = replace(task, training_set=task.training_set.select_rows(split.train))
        return transform.transform_task(subset).drop_absent_outputs()

    @cache
    def get_designs(split: Split, size: FittedPreprocessor) -> tuple[FittedPreprocessor, Array]:
        rows = np.searchsorted(parent.train, split.train) if split.parent else slice(None)
        return replace(size, design=size.design[rows]), size(task.training_set.X[split.test])

    def describe_error(error: InputError, split: Split) -> str:
        row_count = len(get_training_task(split)[0].training_set.X)
        context = f"in a cross-validation fold of {row_count} rows: " * bool(len(split.test))
        return context + str(error.args[0])

    def fit_family(family: ModelFamily, split: Split) -> tuple[_PathFits, str]:
        (training_task, output_mask), message = get_training_task(split), ""
        fits: _PathFits = {}
        held_out = task.training_set.select_rows(split.test)
        for size_index, size in enumerate(sizes):
            if size.fast_models_only and not family.is_fast:
                continue
            preprocessing, test_design = get_designs(split, size)
            with warnings.catch_warnings(record=True) as caught:  # A worker cannot display them.
                warnings.simplefilter("always", ConvergenceWarning)
                try:
                    models = _fit_family(family, training_task, preprocessing, seed)
                except InputError as error:
                    message, models = describe_error(error, split), {}
            notes = [*size.assumptions, *{str(warning.message): 0 for warning in caught}]
            stored, by_model = replace(size, design=size.design[:0].copy()), {}
            for model in dict.fromkeys(models.values()):  # A padded path repeats its last model.
                expanded = model.expand_outputs(output_mask)
                predictions = decode_outputs(expanded.predict_held_out(test_design, held_out))
                losses = task.compute_row_losses(split.test, predictions)
                by_model[model] = Fit(stored, expanded, predictions, losses, notes)
            fits |= {(size_index, key): by_model[model] for key, model in models.items()}
        return fits, message

    decode_outputs = replace(transform, clip_responses=False).transform_task(task).decode_outputs
    try:
        sizes = transform.preprocessor.fit(get_training_task(parent)[0].training_set, seed)
    except InputError as error:
        return [({}, describe_error(error, parent))] * len(batch)
    return [fit_family(*request) for request in batch]


def _fit_family(
    family: ModelFamily, task: Task, preprocessing: FittedPreprocessor, seed: int
) -> Mapping[Any, FittedModel]:
    if task.is_degenerate:
        layer = Dense(np.zeros((preprocessing.design.shape[1], 1)), np.zeros(1))
        return {_DEGENERATE_KEY: FittedModel("constant", (layer,))}
    return family.fit(task, preprocessing, seed)
