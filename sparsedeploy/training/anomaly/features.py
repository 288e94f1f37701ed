"""Choosing an anomaly model's features, which needs no labelled anomaly."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import cycle, islice

import numpy as np
from scipy.linalg.lapack import dpstrf

from sparsedeploy.arrays import Array
from sparsedeploy.backends.cores import CORES
from sparsedeploy.costs import CYCLES
from sparsedeploy.errors import require
from sparsedeploy.estimators.windows.costs import estimate_feature_costs
from sparsedeploy.estimators.windows.sampling import FeatureSampler
from sparsedeploy.estimators.windows.vectors import VectorSampler
from sparsedeploy.network.calibration import MIN_HEADROOM
from sparsedeploy.network.preprocessing.features import Features
from sparsedeploy.network.preprocessing.steps import Pipeline, apply_pipeline, prune_pipeline
from sparsedeploy.network.preprocessing.window_features import LOG_BITS, WindowFeature
from sparsedeploy.network.preprocessing.windows import Windows, transpose_to_channel_major
from sparsedeploy.training.anomaly.data import AnomalyProblem
from sparsedeploy.training.anomaly.mixture import SHRINKAGE, Mixture
from sparsedeploy.training.problem import TrainingProblem
from sparsedeploy.training.search.budget import Budget
from sparsedeploy.training.windows import BLOCK_SIZES

# Of a table: the columns of largest variance that are candidates, and those that are selected.
MAX_CANDIDATE_COLUMNS, MAX_COLUMNS = 1024, 256
MIN_FEATURE_COUNT, FEATURES_PER_CHANNEL, MAX_FEATURE_COUNT = 16, 4, 32
CANDIDATES_PER_FEATURE = 40
MAX_WINDOW_COUNT, FAULT_COUNT, LEVEL_WINDOW_COUNT = 2048, 1024, 32  # For the selection only.
# Without a budget, the features may take the larger of these numbers of cycles for each hop.
MIN_CYCLES, CYCLES_PER_COUNT = 4000, 4
FEATURE_BUDGET_FRACTION = 0.75  # Of --max-cycles; the remainder is for the whitening and the score.
# A magnitude's standard deviation is taken to be at least 1.4%, about the tolerance of a sensor.
MIN_STD = 0.02 * 2**LOG_BITS
RANGE_STD_COUNT = 16  # A table's training range ends within this distance of the modes.

type Candidates = TableCandidates | WindowCandidates


def build_candidates(problem: AnomalyProblem, budget: Budget, seed: int) -> Candidates:
    if problem.windows:
        X = problem.normal.training_set.X
        return WindowCandidates.from_windows(problem.windows, X, budget, seed)
    return TableCandidates.from_problem(problem.normal, budget, seed)


@dataclass(frozen=True, eq=False)
class TableCandidates:
    """A table's features `x`, of which a model takes those least explained by the others."""

    steps: Pipeline
    features: Features
    x: Array
    max_count: int

    @classmethod
    def from_problem(cls, problem: TrainingProblem, budget: Budget, seed: int) -> TableCandidates:
        # The last preprocessor does not clip, which would hide an anomaly.
        [fitted] = problem.preprocessors[-1].fit(problem.training_set, seed)
        require(
            fitted.linear_map is None,
            f"--transform with {problem.preprocessors[-1].name} does not apply to --task=anomaly",
        )
        x, (*steps, features) = fitted(problem.training_set.X), fitted.steps
        require(np.ptp(x, axis=0).any(), "every column is constant in the normal rows")
        assert isinstance(features, Features)
        count = min(x.shape[1], MAX_COLUMNS, budget.inputs or MAX_COLUMNS)
        return cls(tuple(steps), features, x, count)

    def get_min_variances(self, selected: Array) -> Array:
        """The variance of rounding to each column's resolution, which is at most one unit.

        A mostly constant column's other values, such as a rare category, are not outliers. In the
        score it keeps its whole variance, and at least SHRINKAGE times the square of one unit.
        """
        variances = []
        for column, scale in zip(self.x.T[selected], self.features.scale[selected], strict=True):
            if np.ptp(np.quantile(column, [0.1, 0.9])):
                variances.append(min(np.median(np.diff(np.unique(column))), 1 / scale) ** 2 / 12)
            else:
                variances.append(
                    max(column.var() / SHRINKAGE, min(np.ptp(column) or 1, 1 / scale) ** 2)
                )
        return np.array(variances)

    def build_steps(self, selected: Array, mixture: Mixture) -> Pipeline:
        """Return the pipeline with ranges that exclude outliers, which would coarsen the inputs."""
        features, margin = self.features, RANGE_STD_COUNT * mixture.scale
        low, high, mean = features.low.copy(), features.high.copy(), features.mean.copy()
        limits = [mixture.means.min(axis=0) - margin, mixture.means.max(axis=0) + margin]
        values = np.vstack([*limits, mixture.merge_modes().means]) * features.scale[selected]
        values = (values + features.center[selected]).clip(low[selected], high[selected])
        low[selected], high[selected], mean[selected] = values
        spread = np.minimum(features.spread, (high - low) / 2)
        return *self.steps, replace(features, low=low, high=high, mean=mean, spread=spread)

    def select_features(self, rows: Array, count: int) -> Array:
        if count == self.x.shape[1]:
            return np.arange(count)
        columns = np.argsort(-self.features.spread, kind="stable")[:MAX_CANDIDATE_COLUMNS]
        covariance = np.atleast_2d(np.cov(self.x[np.ix_(rows, columns)], rowvar=False))
        # Each pivot of the Cholesky factorization has the largest conditional variance.
        pivots = dpstrf(covariance + SHRINKAGE * np.eye(len(columns)))[1] - 1
        return np.sort(columns[pivots[:count]])

    def compute_features(self, rows: Array, selected: Array) -> Array:
        return self.x[np.ix_(rows, selected)]


@dataclass(frozen=True, eq=False)
class WindowCandidates:
    """Random log-magnitude features, each of one channel, and their estimated `cycles` per hop.

    `x` holds their standardized values on the normal windows `X[sampled_rows]`, and `faulty` on
    copies of `X[fault_rows]`, each with a simulated fault.
    """

    windows: Windows
    features: Features
    X: Array
    x: Array
    sampled_rows: Array
    faulty: Array
    fault_rows: Array
    cycles: Array
    max_cycles: float
    max_channel_count: int
    max_count: int

    @classmethod
    def from_windows(
        cls, windows: Windows, X: Array, budget: Budget, seed: int
    ) -> WindowCandidates:
        rng = np.random.default_rng(seed)
        sampled_rows = np.sort(rng.permutation(len(X))[:MAX_WINDOW_COUNT])
        counts = transpose_to_channel_major(windows.convert_to_counts(X[sampled_rows]))
        channels = np.flatnonzero(np.ptp(counts, axis=(1, 2)) != 0).tolist()
        require(channels, "every channel is constant in the normal windows")
        # A constant channel, such as a leak sensor, is monitored too. Under --max-inputs it would
        # displace the others, since any simulated fault on it is far from the normal data.
        if (budget.inputs or len(counts)) >= len(counts):
            channels = list(range(len(counts)))
        # A vector of any orientation is read as a whole, and stands here for its first axis.
        first_axes = {axis: vector[0] for vector in windows.rotating_vectors for axis in vector}
        sources = sorted({first_axes.get(channel, channel) for channel in channels})
        max_source_count = (budget.inputs or 3 * len(sources)) // (3 if first_axes else 1)
        channel_count = max(min(len(sources), max_source_count), 1)
        count = min(max(FEATURES_PER_CHANNEL * channel_count, MIN_FEATURE_COUNT), MAX_FEATURE_COUNT)
        count = max(count, channel_count)
        level_counts = counts[:, :, rng.integers(len(sampled_rows), size=LEVEL_WINDOW_COUNT)]
        samples = _sample_magnitudes(level_counts, windows, sources, rng)
        units = tuple(dict.fromkeys(islice(samples, CANDIDATES_PER_FEATURE * count)))
        windows = replace(windows, units=units)

        indices = rng.integers(len(sampled_rows), size=FAULT_COUNT)
        faulty_counts = _inject_faults(counts[:, :, indices], channels, rng)
        values, faulty = (
            np.column_stack([unit(source, windows.hop) for unit in units]).astype(np.float64)
            for source in (counts, faulty_counts)
        )
        features = Features.from_data(values, windows.unit_names)
        # The valid range covers all int16 samples, so no fault saturates a feature.
        maxima = np.array([unit.bounds[1] for unit in units])
        radius = (np.maximum(features.mean, maxima - features.mean) + 1) / MIN_HEADROOM
        features = replace(
            features,
            scale=np.maximum(features.spread, MIN_STD),
            low=features.mean - radius,
            high=features.mean + radius,
        )
        dialect, block_size = CORES[budget.core].dialect, BLOCK_SIZES.get(budget.entry, 0)
        cycles = estimate_feature_costs(units, windows, dialect, 0, block_size)[:, CYCLES]
        max_cycles = max(MIN_CYCLES, CYCLES_PER_COUNT * windows.hop * channel_count)
        if budget.cycles:
            max_cycles = round(FEATURE_BUDGET_FRACTION * budget.cycles)
        tables = features(values), sampled_rows, features(faulty), sampled_rows[indices]
        return cls(windows, features, X, *tables, cycles, max_cycles, channel_count, count)

    def select_features(self, rows: Array, count: int) -> Array:
        """Forward selection on the mean log distance of the faults from the normal `rows`.

        Each step regresses all candidates on the selected one, so that a candidate's residual,
        divided by its standard deviation, is what it would add to the Mahalanobis distance.
        """
        normal = self.x[np.isin(self.sampled_rows, rows)]
        mean = normal.mean(axis=0)
        normal, faulty = normal - mean, self.faulty[np.isin(self.fault_rows, rows)] - mean
        variances, cholesky = normal.var(axis=0) + SHRINKAGE, np.empty((0, len(mean)))
        channels = np.array([min(unit.channels) for unit in self.windows.units])
        distances, selected = np.full((len(faulty), 1), float(count)), list[int]()
        remaining_cycles = self.max_cycles * (count / self.max_count) ** 0.5
        for remaining_count in range(count, 0, -1):
            is_allowed = ~np.isin(np.arange(len(mean)), selected)
            # Channels are covered first, so that no sensor fails unnoticed.
            is_covered = np.isin(channels, channels[selected])
            is_allowed &= is_covered == (len(selected) >= self.max_channel_count)
            if not is_allowed.any():
                break
            limit = remaining_cycles / remaining_count * min(2, remaining_count**0.5)
            is_allowed &= self.cycles <= max(limit, self.cycles[is_allowed].min())
            terms = faulty**2 / variances.clip(SHRINKAGE)
            best = int(np.where(is_allowed, np.log(distances + terms).mean(axis=0), -1).argmax())
            covariances = normal[:, best] @ normal / len(normal) - cholesky[:, best] @ cholesky
            cholesky = np.vstack([cholesky, covariances / np.sqrt(variances[best])])
            distances += terms[:, [best]]
            faulty -= np.outer(faulty[:, best], covariances / variances[best])
            variances -= cholesky[-1] ** 2
            selected.append(best)
            remaining_cycles -= self.cycles[best]
        return np.sort(selected)

    def compute_features(self, rows: Array, selected: Array) -> Array:
        mask = np.isin(np.arange(self.x.shape[1]), selected)
        return apply_pipeline(prune_pipeline((self.windows, self.features), mask), self.X[rows])

    def get_min_variances(self, selected: Array) -> Array:
        return np.square(MIN_STD / self.features.scale[selected])

    def build_steps(self, selected: Array, mixture: Mixture) -> Pipeline:
        return self.windows, self.features


def _sample_magnitudes(
    counts: Array, windows: Windows, channels: list[int], rng: np.random.Generator
) -> Iterator[WindowFeature]:
    for channel in cycle(channels):
        sampler = FeatureSampler(counts, windows.hop, [channel], rng)
        if channel in windows.rotating_channels:
            sampler = VectorSampler(counts, windows.hop, [channel], rng, windows.rotating_vectors)
        yield next(unit for unit in iter(sampler.sample_feature, None) if unit.pool == "magnitude")


def _inject_faults(counts: Array, channels: list[int], rng: np.random.Generator) -> Array:
    """Give one channel of each window a fault; `counts` is shaped (channels, window, windows).

    The faults are a change of gain, a change of speed, and a Gabor atom, whose frequency and
    duration are log-uniform: an impulse, a burst, a tone or a drift.
    """
    _, length, count = counts.shape
    faulty_channels, columns = rng.choice(channels, count), np.arange(count)
    samples = counts[faulty_channels, :, columns].astype(np.float64)
    mean, std = samples.mean(axis=1, keepdims=True), samples.std(axis=1, keepdims=True) + 1

    def sample_log_uniform(low: float, high: float) -> Array:
        return np.exp(rng.uniform(np.log(low), np.log(high), (count, 1)))

    times = np.arange(length) - rng.uniform(0, length, (count, 1))
    phases = 2 * np.pi * (times * sample_log_uniform(0.5 / length, 0.5) + rng.random((count, 1)))
    atoms = np.cos(phases) * np.exp(-np.square(times / sample_log_uniform(2, 2 * length)))
    atoms *= std / np.sqrt(np.square(atoms).mean(axis=1, keepdims=True))
    positions = (np.arange(length) + times * (sample_log_uniform(0.5, 1) - 1)).clip(0, length - 1)
    stretched = [
        np.interp(p, np.arange(length), row) for p, row in zip(positions, samples, strict=True)
    ]
    faults = [mean + (samples - mean) * sample_log_uniform(0.5, 2), np.array(stretched)]
    faults += [samples + atoms * sample_log_uniform(0.25, 1)] * 2
    counts = counts.copy()
    faulty = np.array(faults)[columns % len(faults), columns]
    counts[faulty_channels, :, columns] = np.rint(faulty).clip(-(2**15), 2**15 - 1)
    return counts
