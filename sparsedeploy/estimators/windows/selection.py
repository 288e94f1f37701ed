"""Cost-sensitive forward selection among thousands of random window features."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, cycle, islice

import numpy as np
import pandas as pd

from sparsedeploy.arrays import Array
from sparsedeploy.costs import CYCLES, FLASH, RAM, price_operations
from sparsedeploy.errors import require
from sparsedeploy.estimators.discriminant import build_session_filter
from sparsedeploy.estimators.training_set import TrainingSet
from sparsedeploy.estimators.windows.bands import BandSampler, compute_band
from sparsedeploy.estimators.windows.costs import estimate_feature_costs, estimate_shared_flash
from sparsedeploy.estimators.windows.gains import ClassContrasts, IncrementalFits, ResponseContrasts
from sparsedeploy.estimators.windows.sampling import FeatureSampler
from sparsedeploy.estimators.windows.vectors import VectorSampler, find_named_vectors
from sparsedeploy.network.preprocessing.band_features import BandFeature
from sparsedeploy.network.preprocessing.vector_features import VectorFeature
from sparsedeploy.network.preprocessing.window_features import (
    WindowFeature,
    compute_history_lengths,
)
from sparsedeploy.network.preprocessing.windows import Windows, transpose_to_channel_major

Samplers = dict[type[WindowFeature], FeatureSampler]

CANDIDATE_COUNT = 3000
# The fraction of CANDIDATE_COUNT for each type, if there are several. A window of LONG_WINDOW
# samples or more is sound or vibration, for which bands are the most useful.
TYPE_FRACTIONS = {WindowFeature: 1.0, VectorFeature: 0.2, BandFeature: 0.1}
LONG_WINDOW = 1000
LONG_WINDOW_TYPE_FRACTIONS = {WindowFeature: 0.3, VectorFeature: 0.1, BandFeature: 0.5}
ROUND_COUNT = 3  # of mutating the selected features and selecting again
MUTATION_COUNT = 700
MAX_WINDOWS = 6000  # more windows barely change the selection
LEVEL_WINDOW_COUNT = 32
TRIAL_FEATURE_COUNT = 12  # used to score a set of channels
RESCORED_CHANNEL_COUNT = 8  # the best remaining channels are rescored after each selection
# A candidate's score is (gain - price of its cycles) / (cycles**a * budget_fraction**b). The small
# exponent a breaks near ties. The best b depends on the data, so each is tried.
CYCLE_EXPONENT, BUDGET_EXPONENTS = 0.05, (0.35, 0.7)
CYCLE_PRICE = 3e-3  # The `cycle_price` of training, unless the cycles have a limit.


@dataclass(frozen=True)
class FeatureBudget:
    """Upper limits on the features, including the stream's overhead and a linear model.

    `flash`, `ram` and `cycles` apply to the estimates for one `dialect`. Each call passes
    `block_size` frames, or with 0 a whole hop. To be selected, a feature must reduce the loss per
    output by `cycle_price / feature_count` for each cycle that it takes per sample of the window.
    A smaller set is therefore also made of cheaper features.
    """

    feature_count: int
    channel_count: int | None = None
    flash: float = np.inf
    ram: float = np.inf
    cycles: float = np.inf
    dialect: str = "dsp"
    block_size: int = 0
    cycle_price: float = 0.0

    @property
    def limits(self) -> Array:
        return np.array([self.flash, self.ram, self.cycles])

    def resize(self, feature_count: int, fraction: float = 1.0) -> FeatureBudget:
        """Return this budget for `feature_count` features, with a `fraction` of each limit."""
        flash, ram, cycles = fraction * self.limits
        return replace(self, feature_count=feature_count, flash=flash, ram=ram, cycles=cycles)


class FeatureSelector:
    """The candidate features for one training set, with the geometry and scaling of `windows`."""

    def __init__(
        self, windows: Windows, training_set: TrainingSet, budget: FeatureBudget, seed: int
    ) -> None:
        self.random = random = np.random.default_rng(seed)
        self.windows, self.dialect, self.block_size = windows, budget.dialect, budget.block_size
        self.contrast_type = ClassContrasts if training_set.is_classification else ResponseContrasts
        training_set = training_set.select_rows(_subsample_rows(training_set, random))
        self._shrink_session_effects = build_session_filter(training_set)
        self.targets, self.weight_count = training_set.targets, training_set.loss.basis.shape[1]
        self.counts = transpose_to_channel_major(windows.convert_to_counts(training_set.X))
        is_varying = np.ptp(self.counts, axis=(1, 2)) != 0
        require(is_varying.any(), "every channel is constant, so there is nothing to learn from")
        level_indices = random.integers(self.counts.shape[2], size=LEVEL_WINDOW_COUNT)
        self.level_counts = np.ascontiguousarray(self.counts[:, :, level_indices])

        # A source is one channel, or the three of a vector that is used only as a whole.
        scalars = [c for c in range(len(self.counts)) if c not in windows.rotating_channels]
        sources: list[tuple[int, ...]] = [*zip(scalars), *windows.rotating_vectors]
        sources = [source for source in sources if is_varying[list(source)].any()]
        channels = list(chain(*sources))
        if budget.channel_count is not None and budget.channel_count < len(channels):
            channels = self._select_channels(sources, budget.channel_count)
        samplers = self._build_samplers(channels)
        self.candidates: list[WindowFeature] = []
        self.costs, self.histories = np.empty((0, 3)), np.empty((0, len(self.counts)))
        # The candidates that use each shared part, by its key and its bytes of flash.
        self.part_users: dict[tuple[Hashable, float], list[int]] = defaultdict(list)
        samples = _sample_features(samplers, CANDIDATE_COUNT)
        self.contrasts = self.contrast_type(self._add_candidates(samples), self.targets)
        for _ in range(ROUND_COUNT):
            parents = islice(cycle(self.select_features(budget)), MUTATION_COUNT)
            mutations = (samplers[type(parent)].mutate_feature(parent) for parent in parents)
            self.contrasts.add(self._add_candidates(mutations))

    def select_features(self, budget: FeatureBudget) -> list[WindowFeature]:
        """Select by gain alone if the budget allows; otherwise also try gain per cost."""
        solutions = [self._select_greedily(budget, 0)]
        if budget.limits.min() < np.inf and len(solutions[0].selected) < budget.feature_count:
            solutions += [self._select_greedily(budget, exponent) for exponent in BUDGET_EXPONENTS]
        best = min(solutions, key=lambda fits: fits.loss)
        return [self.candidates[index] for index in best.selected]

    def _select_greedily(self, budget: FeatureBudget, budget_exponent: float) -> IncrementalFits:
        """Add the best candidate while any fits the budget and exceeds its price; at least one."""
        fits, limits = IncrementalFits(self.contrasts, budget.feature_count), budget.limits
        total_cost = price_operations({"stream_call": 1}, self.dialect)
        costs, unpaid_parts = self.costs.copy(), dict(self.part_users)
        history, cycle_penalties = np.zeros(len(self.counts)), costs[:, CYCLES] ** CYCLE_EXPONENT
        price = budget.cycle_price / budget.feature_count * self.targets.shape[1]
        prices = price * costs[:, CYCLES] / (self.windows.window * len(self.counts))
        while len(fits.selected) < budget.feature_count:
            added = costs.copy()
            added[:, RAM] += 2 * np.maximum(self.histories - history, 0).sum(axis=1)
            utilizations = ((total_cost + added) / limits).max(axis=1)
            utilizations[fits.selected] = np.inf
            is_feasible = utilizations <= max(1, utilizations.min())
            fractions = np.maximum((added / limits).max(axis=1), 1 / budget.feature_count)
            scores = (fits.compute_gains() - prices) / cycle_penalties / fractions**budget_exponent
            best = int(np.argmax(np.where(is_feasible, scores, -np.inf)))
            if fits.selected and (utilizations[best] > 1 or (price and scores[best] < 0)):
                break
            fits.add(best)
            total_cost = total_cost + added[best]
            history = np.maximum(history, self.histories[best])
            for key, flash in estimate_shared_flash(self.candidates[best], self.dialect).items():
                costs[unpaid_parts.pop((key, flash), []), FLASH] -= flash
        return fits

    def _compute_values(self, features: list[WindowFeature]) -> Array:
        arguments = self.counts, self.windows.hop
        values = [
            compute_band(f, *arguments) if isinstance(f, BandFeature) else f(*arguments)
            for f in features
        ]
        matrix = np.array(values).reshape(len(features), self.counts.shape[2])
        return self._shrink_session_effects(matrix)

    def _add_candidates(self, proposals: Iterable[WindowFeature]) -> Array:
        """Register the new `proposals` with their costs, and return their values."""
        existing = set(self.candidates)
        features = [feature for feature in dict.fromkeys(proposals) if feature not in existing]
        costs = estimate_feature_costs(
            features, self.windows, self.dialect, self.weight_count, self.block_size
        )
        for feature, cost in zip(features, costs, strict=True):
            for key, flash in estimate_shared_flash(feature, self.dialect).items():
                self.part_users[key, flash].append(len(self.candidates))
                cost[FLASH] += flash
            self.candidates.append(feature)
        self.costs = np.vstack([self.costs, costs])
        self.histories = np.vstack([self.histories, *map(self._get_history_lengths, features)])
        return self._compute_values(features)

    def _get_history_lengths(self, feature: WindowFeature) -> Array:
        if isinstance(feature, BandFeature):
            return np.full(len(self.counts), self.windows.get_min_band_buffer(feature.max_lag))
        return compute_history_lengths([feature], len(self.counts))

    def _build_samplers(self, channels: Sequence[int]) -> Samplers:
        windows, samplers = self.windows, Samplers()
        arguments = self.level_counts, windows.hop
        if scalars := [c for c in channels if c not in windows.rotating_channels]:
            samplers[WindowFeature] = FeatureSampler(*arguments, scalars, self.random)
            if (band_sampler := BandSampler(*arguments, scalars, self.random)).shapes:
                samplers[BandFeature] = band_sampler
        vectors = [
            vector
            for vector in find_named_vectors(windows.channels)
            if set(vector) <= set(scalars) and windows.has_common_scale(vector)
        ]
        vectors += [vector for vector in windows.rotating_vectors if vector[0] in channels]
        if first_axes := [vector[0] for vector in vectors]:
            sampler = VectorSampler(*arguments, first_axes, self.random, tuple(vectors))
            samplers[VectorFeature] = sampler
        return samplers

    def _select_channels(self, sources: list[tuple[int, ...]], count: int) -> list[int]:
        """Select sources with at most `count` channels in all, by forward selection."""
        remaining = [source for source in sources if len(source) <= count]
        require(remaining, f"--max-inputs {count} is below the 3 channels of --any-orientation")
        values, sample_count = {}, max(50, CANDIDATE_COUNT // 2 // len(sources))
        for source in remaining:
            features = _sample_features(self._build_samplers(source), sample_count)
            values[source] = list(self._compute_values(features))

        def score_candidates(candidates: list[Array], size: int) -> tuple[float, list[Array]]:
            fits = IncrementalFits(self.contrast_type(np.array(candidates), self.targets), size)
            for _ in range(size):
                fits.add(int(fits.compute_gains().argmax()))
            return fits.loss, [candidates[index] for index in fits.selected]

        selected_values: list[Array] = []
        channels: list[int] = []
        while remaining := [s for s in remaining if len(channels) + len(s) <= count]:
            scored = remaining[: RESCORED_CHANNEL_COUNT if channels else None]
            size = TRIAL_FEATURE_COUNT + len(channels)
            trials = {s: score_candidates(selected_values + values[s], size) for s in scored}
            best, *others = sorted(scored, key=lambda source: trials[source][0])
            selected_values, remaining = trials[best][1], others + remaining[len(scored) :]
            channels += best
        return sorted(channels)


def _sample_features(samplers: Samplers, count: int) -> list[WindowFeature]:
    is_long = next(iter(samplers.values())).window >= LONG_WINDOW and BandFeature in samplers
    fractions = LONG_WINDOW_TYPE_FRACTIONS if is_long else TYPE_FRACTIONS
    return [
        sampler.sample_feature()
        for feature_type, sampler in samplers.items()
        for _ in range(int(count * fractions[feature_type]) if len(samplers) > 1 else count)
    ]


def _subsample_rows(training_set: TrainingSet, random: np.random.Generator) -> Array:
    """Sample at most MAX_WINDOWS row indices, as equally from the strata as possible."""
    rows, strata = random.permutation(len(training_set.X)), training_set.strata
    ranks = pd.Series(rows).groupby(0 * rows if strata is None else strata[rows]).cumcount()
    return np.sort(rows[np.argsort(ranks.to_numpy(), kind="stable")[:MAX_WINDOWS]])
