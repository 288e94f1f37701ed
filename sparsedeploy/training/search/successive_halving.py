"""Successive halving: evaluate all pipelines on the inner splits, and the best on the folds.

The elimination runs once for the final model, and once for each fold without that fold's rows.
"""

from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, product

from sparsedeploy.errors import InputError
from sparsedeploy.training.search.budget import Budget
from sparsedeploy.training.search.cross_validation import (
    Candidate,
    CrossValidator,
    Ensemble,
    ModelFamily,
    PipelineConfig,
    TransformConfig,
)
from sparsedeploy.training.search.out_of_fold import OutOfFoldPredictions
from sparsedeploy.training.search.splits import FULL_DATA, Split, SplitPlan

# Under a budget this many slow families remain, because measured costs may change their order.
BUDGET_FINALIST_COUNT = 3

type Requests = Iterable[tuple[PipelineConfig, Split]]


@dataclass(frozen=True, eq=False)
class Finalists:
    """The candidates of one selection, and the predictions by which it compares them."""

    candidates: list[Candidate]
    predictions: OutOfFoldPredictions


def run_successive_halving(
    validator: CrossValidator,
    plan: SplitPlan,
    transforms: Sequence[TransformConfig],
    families: Sequence[ModelFamily],
    budget: Budget,
) -> list[Finalists]:
    """Return the finalists for the final model, followed by those for scoring each fold."""
    final, *by_fold = brackets = [
        _Bracket(validator, budget, OutOfFoldPredictions(validator.task, splits, target))
        for target, splits in [
            (FULL_DATA, plan.screening),
            *zip(plan.outer, plan.inner, strict=True),
        ]
    ]
    titles = [f"Trying {{families}} with {len(transforms)} preprocessors"] * 2
    rounds = zip(*(item.generate_rounds(transforms, families) for item in brackets), strict=True)
    for title, requests in zip([*titles, "Trying {families}"], rounds, strict=True):
        validator.fit_pipelines(title, chain.from_iterable(requests))

    if plan.is_small:  # An inner split has too few rows to decide between tied transforms.
        final.pipelines += [item for item in final.runner_up if item not in final.pipelines]
    outer_requests: list[Requests] = [product(final.pipelines, [FULL_DATA, *plan.outer])]
    outer_requests += [product(item.pipelines, [item.screening.target]) for item in by_fold]
    inner_requests = [[*product(item.pipelines, item.screening.splits)] for item in by_fold]
    # A single model needs no selection, but few rows make its inputs' frequencies worth more fits.
    is_single = len(transforms) == len(families) == 1 and families[0].is_single_model
    validator.fit_pipelines(
        f"Training {{families}} on all rows and in {len(plan.outer)} folds",
        chain(*outer_requests, *(inner_requests if plan.is_small or not is_single else ())),
    )
    if not (candidates := validator.get_candidates(final.pipelines, [FULL_DATA, *plan.outer])):
        default_message = "this kind of model cannot be trained on these rows"
        raise InputError(next(iter(validator.failures.values()), default_message))
    if len(candidates) > 1:
        validator.fit_pipelines("Trying {families}", chain(*inner_requests))
    errors = {pipeline.family.name: error for pipeline, error in validator.failures.items()}
    for name in sorted(errors.keys() - {item.pipeline.family.name for item in candidates}):
        validator.progress(f"Note: {name} is excluded: {errors[name]}")
    return [
        Finalists(candidates, OutOfFoldPredictions(validator.task, plan.outer)),
        *(Finalists(item.get_finalists() or candidates[:1], item.screening) for item in by_fold),
    ]


class _Bracket:
    """One run of the elimination, by the predictions `screening`.

    `pipelines` are those left. `runner_up` are the fast ones of a transform that ties with theirs.
    """

    def __init__(
        self, validator: CrossValidator, budget: Budget, screening: OutOfFoldPredictions
    ) -> None:
        self.validator, self.budget, self.screening = validator, budget, screening
        self.pipelines: list[PipelineConfig] = []
        self.runner_up: list[PipelineConfig] = []

    def generate_rounds(
        self, transforms: Sequence[TransformConfig], families: Sequence[ModelFamily]
    ) -> Iterator[Requests]:
        """Yield the fits that select the transform, its clipping and the families, in three rounds.

        The caller completes each round's fits before it resumes.
        """
        fast = [family for family in families if not family.is_slow] or families
        variants = defaultdict(list)
        for transform in transforms:
            variants[transform.unclipped_key].append(transform)
        # Clipping can change the transforms' order, so each is tried with all of it and with none.
        ends = {item: 0 for items in variants.values() for item in (items[0], items[-1])}
        best, *tied = yield from self._select_transforms(list(ends), fast)
        best, *_ = yield from self._select_transforms(variants[best.unclipped_key], fast)
        others = [item for item in tied if item.unclipped_key != best.unclipped_key]
        self.runner_up = [PipelineConfig(*pair) for pair in product(others[:1], fast)]

        self.pipelines = [PipelineConfig(best, family) for family in families]
        is_screened = len(families) > 1 and any(family.is_slow for family in families)
        yield product(self.pipelines, self.screening.splits if is_screened else ())
        if is_screened and (ranking := self._rank_pipelines(self.pipelines)):
            self._eliminate_families(ranking)
        simplest = min(transforms, key=lambda item: len(item.preprocessor.name))
        if self.budget.needs_compiler and simplest is not best:  # It may be the only one that fits.
            self.pipelines += [PipelineConfig(simplest, family) for family in fast]

    def get_finalists(self) -> list[Candidate]:
        """Return the candidates to compare, or the first if the inner splits have too few rows."""
        target = [self.screening.target]
        return self._get_screened(self.pipelines, target) or [
            *self.validator.get_candidates(self.pipelines, target)[:1]
        ]

    def _get_screened(
        self, pipelines: Sequence[PipelineConfig], other_splits: Sequence[Split] = ()
    ) -> list[Candidate]:
        splits = self.screening.splits
        return self.validator.get_candidates(pipelines, [*splits, *other_splits]) if splits else []

    def _select_transforms(
        self, transforms: Sequence[TransformConfig], families: Sequence[ModelFamily]
    ) -> Generator[Requests, None, list[TransformConfig]]:
        """Return the best transform, followed by those that are not significantly worse."""
        pipelines = [PipelineConfig(*pair) for pair in product(transforms, families)]
        yield product(pipelines, self.screening.splits if len(transforms) > 1 else ())
        if len(transforms) > 1 and (ranking := self._rank_pipelines(pipelines)):
            best, tied = (
                self.screening.select_best(ranking),
                self.screening.filter_near_best(ranking),
            )
            return [item.pipeline.transform for item in (best, *tied)]
        return [transforms[0]]

    def _rank_pipelines(self, pipelines: Sequence[PipelineConfig]) -> Sequence[Candidate]:
        """Return each pipeline's best candidate within the budget by loss, or else the cheapest."""
        candidates, bests = sorted(self._get_screened(pipelines), key=self.screening.get_loss), {}
        for item in candidates:
            if item.pipeline not in bests and self._estimate_utilization((item,)) <= 1:
                bests[item.pipeline] = item
        return [*bests.values()] or sorted(
            candidates, key=lambda c: self._estimate_utilization((c,))
        )[:1]

    def _estimate_utilization(self, ensemble: Ensemble) -> float:
        if not self.budget.limits:
            return 0.0
        # The first common split is the same for most brackets, which then share the estimate.
        split = next(key for key in ensemble[0].fits if all(key in item.fits for item in ensemble))
        usage = self.validator.estimate_usage(self.budget, ensemble, split)
        return self.budget.compute_utilization(usage)

    def _eliminate_families(self, ranking: Sequence[Candidate]) -> None:
        """Remove the slow families that a selection by the screening predictions would not use."""
        screening, winner = self.screening, ranking[0]
        ranking = [c for c in ranking if c is winner or not c.pipeline.family.must_win_screening]
        if not self.budget.needs_compiler:
            ranking = screening.prefer_linear(ranking)
        members = screening.select_ensemble(
            ranking[0], ranking, lambda ensemble: self._estimate_utilization(ensemble) <= 1
        )
        slow = [item for item in ranking if item.pipeline.family.is_slow and self.budget.limits]
        retained = {item.pipeline for item in (*members, *slow[:BUDGET_FINALIST_COUNT])}
        self.pipelines = [p for p in self.pipelines if p in retained or not p.family.is_slow]
