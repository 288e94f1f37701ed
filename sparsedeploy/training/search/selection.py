"""Model selection among the finalists, within a budget, and the table of score against cost."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice

import numpy as np

from sparsedeploy.errors import BudgetError, ToleranceError
from sparsedeploy.estimators.folds import compute_standard_error
from sparsedeploy.network.model import Network
from sparsedeploy.network.training import Tradeoff, TradeoffRow
from sparsedeploy.training.search.budget import Budget, ResourceUsage, format_quantity
from sparsedeploy.training.search.cross_validation import Candidate, CrossValidator, Ensemble
from sparsedeploy.training.search.out_of_fold import OutOfFoldPredictions
from sparsedeploy.training.search.splits import FULL_DATA, MAX_SMALL_ROWS
from sparsedeploy.training.search.successive_halving import Finalists

# A candidate is compiled before it is rejected, unless its estimate exceeds a limit by this ratio.
ESTIMATE_MARGIN = 1.08
MAX_TRADEOFF_ROWS = 8

# Takes the final ensemble and each fold's, and yields deployable variants in order of preference.
type Finalize = Callable[[Ensemble, Sequence[Ensemble]], Iterator[Network]]


class ModelSelector:
    """Applies one budget. A candidate is compiled only when it is about to be selected.

    `finalists` are those for the final model, followed by those for each fold.
    """

    def __init__(
        self, validator: CrossValidator, finalists: Sequence[Finalists], budget: Budget
    ) -> None:
        self.validator, self.budget = validator, budget
        self.final, *self.by_fold = map(self._remove_constants, finalists)
        self._measurements: dict[Ensemble, ResourceUsage] = {}
        self._estimate_usage = cache(self._compute_estimate)

    def select_network(self, finalize: Finalize) -> Network:
        """Return the most accurate finalized network within the budget."""
        networks: dict[Ensemble, Network] = {}
        # A limit on the inputs alone asks for one panel, and an average would read several.
        average = self.budget.needs_compiler or not self.budget.limits
        while (
            ensemble := self._select_ensemble(self.final, self._may_fit, average)
        ) not in networks:
            by_fold = [self._select_ensemble(item, self._may_fit, average) for item in self.by_fold]
            try:
                networks[ensemble] = self._select_variant(ensemble, finalize(ensemble, by_fold))
            except ToleranceError as error:
                if len(ensemble) > 1:
                    average = False
                    continue
                if len(self.final.candidates) == 1:
                    raise
                for finalists in (self.final, *self.by_fold):
                    if ensemble[0] in finalists.candidates and len(finalists.candidates) > 1:
                        finalists.candidates.remove(ensemble[0])
                name = ensemble[0].fits[FULL_DATA].model.name
                self.validator.progress(f"Note: {name} is excluded: {error}")
        network = networks[ensemble]
        if not self._is_feasible(ensemble):
            raise BudgetError(self._describe_excess(ensemble, network))
        for note in {note: 0 for member in ensemble for note in member.fits[FULL_DATA].notes}:
            self.validator.progress(f"Note: {note}")
        designs = {(item.pipeline.transform, item.size_index) for item in self.final.candidates}
        if len(designs) == len(self.final.candidates) and not self.budget.limits:
            return network  # There is one model for each design.
        tradeoff = self._build_tradeoff(ensemble, network)
        return replace(network, training=network.training | {"tradeoff": tradeoff})

    def _remove_constants(self, finalists: Finalists) -> Finalists:
        """Remove a candidate whose deployed fit is constant, if there is an alternative.

        A constant fits any budget and is useless. Without a budget it is removed only if its other
        fits have inputs, as its loss is then theirs.
        """

        def is_eligible(candidate: Candidate) -> bool:
            models = finalists.predictions.get_models(candidate)
            return candidate.fits[finalists.predictions.target].model.has_inputs or not (
                self.budget.limits or any(model.has_inputs for model in models)
            )

        eligible = list(filter(is_eligible, finalists.candidates))
        return replace(finalists, candidates=eligible or finalists.candidates)

    def _is_feasible(self, ensemble: Ensemble, margin: float = 1.0) -> bool:
        """Whether the usage is within the budget, with its costs divided by `margin`."""
        if not self.budget.limits:
            return True
        inputs, *costs = self._get_usage(ensemble)
        usage = ResourceUsage(inputs, *(cost / margin for cost in costs))
        return self.budget.compute_utilization(usage) <= 1

    def _may_fit(self, ensemble: Ensemble) -> bool:
        """Allow ESTIMATE_MARGIN, unless a model with the same estimate has been measured."""
        is_measured = bool(self._measurements) and self._estimate_usage(ensemble) in map(
            self._estimate_usage, self._measurements
        )
        return self._is_feasible(ensemble, 1.0 if is_measured else ESTIMATE_MARGIN)

    def _get_usage(self, ensemble: Ensemble) -> ResourceUsage:
        """Return the measurement, or else the estimate scaled by the nearest measurement.

        An average does not calibrate a single candidate, which may use a smaller novelty detector.
        """
        estimate = self._estimate_usage(ensemble)
        references = [key for key in self._measurements if len(key) == 1 or len(ensemble) > 1]
        if ensemble in self._measurements or not references:
            return self._measurements.get(ensemble, estimate)
        nearest = min(
            references,
            key=lambda key: abs(np.log(self._estimate_usage(key).cycles / estimate.cycles)),
        )
        ratios = np.divide(self._measurements[nearest][1:], self._estimate_usage(nearest)[1:])
        return ResourceUsage(estimate.inputs, *(ratios * estimate[1:]))

    def _compute_estimate(self, ensemble: Ensemble) -> ResourceUsage:
        """Use the fit on all rows, or a fold's fit for a finalist of one fold, which has none."""
        targets = (item.predictions.target for item in (self.final, *self.by_fold))
        split = next(split for split in targets if all(split in item.fits for item in ensemble))
        return self.validator.estimate_usage(self.budget, ensemble, split)

    def _select_variant(self, ensemble: Ensemble, variants: Iterator[Network]) -> Network:
        """Return the first variant that is within the budget, or else the last.

        An average takes only the first, so that it never displaces the default novelty detector.
        """
        for network in islice(variants, 1 if len(ensemble) > 1 else None):
            if not self.budget.needs_compiler:
                break
            usage = self.budget.measure_usage(network, self.validator.progress)
            self._measurements[ensemble] = usage
            if self.budget.compute_utilization(usage) <= 1:
                break
        return network

    def _describe_excess(self, smallest: Ensemble, network: Network) -> str:
        budget, usage = self.budget, self._get_usage(smallest)
        if not budget.needs_compiler:
            input_count = format_quantity("inputs", usage.inputs)
            return f"no model fits {budget}; the smallest takes {input_count}"
        hints = ["--unknown-rate 0 omits the novelty detector"] * bool(network.novelty_detector)
        hints += ["--entry counts only one entry point"] * (budget.entry is None)
        suffix = f" ({'; '.join(hints)})" if hints else ""
        return budget.describe_excess(usage) + suffix

    def _select_ensemble(
        self, finalists: Finalists, is_allowed: Callable[[Ensemble], bool], average: bool
    ) -> Ensemble:
        """Select among the allowed finalists, or else return the cheapest."""

        def get_cost(candidate: Candidate) -> tuple[float, float]:
            usage = self._get_usage((candidate,))
            return self.budget.compute_utilization(usage), usage.cycles

        predictions = finalists.predictions
        candidates: Sequence[Candidate] = [c for c in finalists.candidates if is_allowed((c,))]
        if len(candidates) < 2:
            return tuple(candidates or [min(finalists.candidates, key=get_cost)])
        if not self.budget.needs_compiler:
            candidates = predictions.prefer_linear(candidates)
        best = predictions.select_best(candidates)
        # Under a budget, a cheaper model on the Pareto front wins if its score is clearly higher.
        # A rank metric is too noisy to compare all candidates, or on few rows or folds.
        has_power = predictions.row_count > MAX_SMALL_ROWS and len(predictions.splits) > 1
        if self.budget.limits and has_power and self.validator.task.has_rank_metric:
            pareto_front = self._find_pareto_front(candidates, predictions)
            best = predictions.filter_top_scoring(pareto_front)[-1]
        if not average:
            return (best,)
        return predictions.select_ensemble(best, candidates, self._is_feasible)

    def _find_pareto_front(
        self, candidates: Collection[Candidate], predictions: OutOfFoldPredictions
    ) -> list[Candidate]:
        """Return the candidates with a lower loss than every cheaper one, by increasing cycles."""
        get_loss, pareto_front, min_loss = predictions.get_loss, [], np.inf
        for item in sorted(candidates, key=lambda c: (self._get_cycles((c,)), get_loss(c))):
            if get_loss(item) < min_loss:
                pareto_front.append(item)
                min_loss = get_loss(item)
        return pareto_front

    def _get_cycles(self, ensemble: Ensemble) -> float:
        return self._estimate_usage(ensemble).cycles

    def _build_tradeoff(self, ensemble: Ensemble, network: Network) -> Tradeoff:
        """List the selected model, cheaper ones, and better ones that exceed the budget.

        Each row has the score of a search that is limited to the row's cycles.
        """
        predictions, validation = self.final.predictions, network.training["validation"]
        # An adaptive model is selected by its score after adaptation.
        validation = network.training.get("adaptation", [validation])[-1]
        usage = self._measurements.get(ensemble) or self.budget.estimate_usage(network)
        error = validation.get("spread", 0.0) / validation["folds"] ** 0.5
        rows = [self._build_row(network, usage, validation["score"], error) | {"chosen": True}]
        cheaper, better = [], []
        for item in self.final.candidates:
            if (item,) == ensemble or not item.fits[FULL_DATA].model.has_inputs:
                continue
            if not self._is_feasible((item,)):
                better += [item] * (predictions.get_loss(item) < predictions.get_loss(ensemble[0]))
            elif self._get_usage((item,)).cycles < usage.cycles:
                cheaper.append(item)
        listed = self._find_pareto_front(cheaper, predictions)
        listed += self._find_pareto_front(better, predictions)
        for index in np.linspace(0, len(listed) - 1, min(len(listed), MAX_TRADEOFF_ROWS - 1)):
            single = (listed[round(index)],)
            alternative = self.validator.build_network(single)
            scores = self._score_cycle_limit(self._get_cycles(single))
            rows.append(self._build_row(alternative, self._get_usage(single), *scores))
        rows.sort(key=lambda row: row["cycles"])
        metric = validation["metric"]
        return Tradeoff(metric=metric, core=self.budget.target, measured=False, candidates=rows)

    def _score_cycle_limit(self, max_cycles: float) -> tuple[float, float]:
        """Return the nested score of single candidates within `max_cycles`, and its error."""
        rows, predictions = [], []
        for finalists in self.by_fold:
            (best,) = self._select_ensemble(
                finalists, lambda e: self._get_cycles(e) <= max_cycles, False
            )
            rows.append((split := finalists.predictions.target).test)
            predictions.append(best.fits[split].predictions)
        score, fold_scores = self.validator.task.score_folds(rows, predictions)
        return score, float(compute_standard_error(fold_scores)) if len(fold_scores) else 0.0

    def _build_row(
        self, network: Network, usage: ResourceUsage, score: float, error: float
    ) -> TradeoffRow:
        return TradeoffRow(
            model=network.training["model"],
            score=score,
            error=error,
            inputs=len(network.inputs),
            weights=network.counts["weights"],
            flash=round(usage.flash),
            ram=round(usage.ram),
            cycles=round(usage.cycles),
            fits=bool(self.budget.compute_utilization(usage) <= 1),
            chosen=False,
        )
