"""Window feature selection as a preprocessor, which training fits in each fold."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.errors import require
from sparsedeploy.estimators.preprocessors.base import FittedPreprocessor
from sparsedeploy.estimators.training_set import TrainingSet
from sparsedeploy.estimators.windows.scaling import fit_channel_scalings
from sparsedeploy.estimators.windows.selection import FeatureBudget, FeatureSelector
from sparsedeploy.estimators.windows.vectors import Orientation, parse_vectors
from sparsedeploy.network.preprocessing.features import Features
from sparsedeploy.network.preprocessing.windows import Windows

MIN_WINDOW = 4  # samples; a shorter window cannot contain a lag
# For each candidate pipeline: the maximum feature count, the fraction of each limit, and whether
# every model family is trained on it or only the fast ones. The counts are far apart because
# cross-validation over a few subjects cannot rank close ones.
UNLIMITED_SIZES = ((4, 1, False), (8, 1, False), (32, 1, True), (96, 1, False))
LIMITED_SIZES = (
    *((8, 0.3, False), (32, 0.5, True), (96, 0.68, True)),
    *((96, 0.8, False), (96, 0.92, True), (96, 1.04, False)),
)


@dataclass(frozen=True, eq=False)
class WindowFeaturePreprocessor:
    """Fits pipelines of increasing size within `budget`, whose `feature_count` is ignored."""

    windows: Windows
    budget: FeatureBudget
    name: str = ""

    def fit(self, training_set: TrainingSet, seed: int) -> list[FittedPreprocessor]:
        sizes = LIMITED_SIZES if self.budget.limits.min() < np.inf else UNLIMITED_SIZES
        budgets = [(self.budget.resize(*size), is_full) for *size, is_full in sizes]
        sampling_budget = [budget for budget, is_full in budgets if is_full][-1]
        selector = FeatureSelector(self.windows, training_set, sampling_budget, seed)
        selections = [selector.select_features(budget) for budget, _ in budgets]
        all_features = list(dict.fromkeys(chain.from_iterable(selections)))
        values = replace(self.windows, units=tuple(all_features))(training_set.X)
        pipelines = []
        for selection, (_, is_full) in zip(selections, budgets, strict=True):
            windows = replace(self.windows, units=tuple(selection))
            selected_values = values[:, [all_features.index(feature) for feature in selection]]
            features = Features.from_data(selected_values, windows.unit_names)
            steps, design = (windows, features), features(selected_values)
            pipelines.append(FittedPreprocessor(steps, design, fast_models_only=not is_full))
        return pipelines


def fit_window_scaling(
    samples: Array,
    channels: Sequence[str],
    window: int,
    hop: int | None,
    rate: float | None = None,
    missing: tuple[float, ...] = (),
    pad: bool = False,
    any_orientation: Orientation = None,
) -> Windows:
    """Build the step without features, with count scaling fitted to `samples` (rows, channels).

    `hop` defaults to half the window.
    """
    require(window >= MIN_WINDOW, f"--window needs at least {MIN_WINDOW} samples, not {window}")
    vectors = parse_vectors(any_orientation, channels)
    scales, offsets = fit_channel_scalings(samples, channels, vectors)
    hop = window // 2 if hop is None else hop
    windows = Windows(tuple(channels), window, hop, scales, (), rate, missing, offsets, pad)
    return replace(windows, rotating_vectors=vectors)
