"""The window features that the detector may add to a model, and its budget of cycles."""

from dataclasses import dataclass, replace

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.costs import COST_TABLES, CYCLES
from sparsedeploy.estimators.windows.costs import estimate_feature_costs, estimate_stream_cost
from sparsedeploy.estimators.windows.sampling import FeatureSampler
from sparsedeploy.estimators.windows.vectors import VectorSampler
from sparsedeploy.network.layers import Dense, Layer, Quadratic, Switch
from sparsedeploy.network.model import Network
from sparsedeploy.network.novelty import NormBound
from sparsedeploy.network.preprocessing.features import STATISTICS, Features
from sparsedeploy.network.preprocessing.window_features import (
    Pooling,
    Tap,
    WindowFeature,
    compute_history_lengths,
)
from sparsedeploy.network.preprocessing.windows import Windows
from sparsedeploy.training.novelty.distance import Moments, rank_features
from sparsedeploy.training.novelty.faults import list_sensors

CYCLE_FRACTION = 0.15  # Of the model's estimated cycles, so that the measured one is below 0.2.
# The samples of a window that a channel's level, activity and amplitude are computed from.
LEVEL_SAMPLE_COUNT, ACTIVITY_SAMPLE_COUNT, AMPLITUDE_SAMPLE_COUNT = 8, 16, 48
# Sums and magnitudes, above all of one tap, are nearly Gaussian. Counts and extrema were selected
# to separate the known classes, and are uninformative about an unseen class.
SINGLE_TAP_PRIORITY, NON_GAUSSIAN_PRIORITY = 4.0, 0.01
HALF_PRIORITY_CYCLES = 200  # The cost at which a feature's priority is halved.
# A feature with a lower variance ratio only adds noise to the distance. It is used if it is already
# computed and fewer than MIN_FEATURE_COUNT features are selected.
MIN_VARIANCE_RATIO, MIN_FEATURE_COUNT = 1.1, 6


def get_cycles(operation: str, dialect: str = "dsp") -> float:
    return COST_TABLES[dialect][operation].cycles


@dataclass
class CycleBudget:
    """The remaining Cortex-M4 `cycles`, and each feature's cost, which is 0 once it is computed."""

    feature_cycles: Array
    cycles: float

    @classmethod
    def for_network(cls, network: Network, extended: Network) -> CycleBudget:
        """`extended` is from `add_monitor_features`. A cost is the worse of two cores' ratios."""
        assert network.windows and extended.windows
        dialects, windows = ("dsp", "thumb1"), extended.windows
        costs = np.array(
            [
                estimate_feature_costs(windows.pooled_features, windows, name)[:, CYCLES]
                for name in dialects
            ]
        )
        totals = np.array(
            [estimate_stream_cost(network.windows, name)[CYCLES] for name in dialects]
        )
        totals += [get_cycles("weight", name) * network.counts["weights"] for name in dialects]
        feature_cycles = (costs / totals[:, None]).max(axis=0) * totals[0]
        feature_cycles[: network.windows.n_outputs] = 0
        overhead = (
            get_cycles("novelty_call") + get_cycles("novelty_class") * network.head.class_count
        )
        return cls(feature_cycles, CYCLE_FRACTION * totals[0] - overhead)

    def spend_cycles(self, cycles: float, features: Array | int) -> None:
        self.cycles -= cycles + self.feature_cycles[features].sum()
        self.feature_cycles[features] = 0


def add_monitor_features(network: Network, X: Array) -> Network:
    """Add three window features, which no layer reads, for each channel that the network uses.

    The level is a sum of samples, the amplitude is the log magnitude of the samples about their
    median, and the activity is the log magnitude of differences between samples. A rotating vector
    counts as one channel, whose features are of norms.
    """
    windows, features = network.windows, network.features
    if windows is None or len(network.preprocessing) > 2:
        return network
    X = windows.select(X)
    history = compute_history_lengths(windows.pooled_features, len(windows.channels))
    counts, monitors = windows.convert_to_counts(X[:, -1]), []
    max_lag = min(windows.window // ACTIVITY_SAMPLE_COUNT, windows.hop // 2)
    other_axes = {axis for vector in windows.rotating_vectors for axis in vector[1:]}
    for channel in (c for c in windows.used_channel_indices if c not in other_axes):
        sample = replace(_build_level(windows, channel), start=0, stop=1, first_hop=0, n_hops=1)
        values = sample.compute_values(counts.T[:, None], windows.hop)
        median = int(np.median(values))
        level = median if abs(median) > values.std() else 0  # 0 saves a subtraction.
        tap, lagged_tap = (channel, 0, 1), (channel, int(min(history[channel], max_lag)) or 1, -1)
        amplitude = _build_feature(windows, "magnitude", (tap,), AMPLITUDE_SAMPLE_COUNT)
        activity = _build_feature(windows, "magnitude", (tap, lagged_tap), ACTIVITY_SAMPLE_COUNT)
        monitors += [_build_level(windows, channel), replace(amplitude, level=level), activity]
    by_name = dict(zip(replace(windows, units=tuple(monitors)).unit_names, monitors, strict=True))
    existing = set(windows.unit_names)
    added = replace(windows, units=tuple(by_name[name] for name in by_name if name not in existing))
    if not added.units:
        return network

    extra = Features.from_data(added(X), added.unit_names)
    statistics = {key: np.r_[getattr(features, key), getattr(extra, key)] for key in STATISTICS}
    return replace(
        network,
        preprocessing=(
            replace(windows, units=windows.units + added.units),
            Features(features.names + extra.names, **statistics),
        ),
        layers=(_pad_inputs(network.layers[0], added.n_outputs), *network.layers[1:]),
        training=network.training | {"before": network.training.get("before", network.counts)},
    )


def _build_level(windows: Windows, channel: int) -> WindowFeature:
    return _build_feature(windows, "sum", ((channel, 0, 1),), LEVEL_SAMPLE_COUNT)


def _build_feature(
    windows: Windows, pool: Pooling, taps: tuple[Tap, ...], sample_count: int
) -> WindowFeature:
    """A feature that pools about `sample_count` values over the whole window."""
    empty = np.empty((len(windows.channels), windows.window, 0))
    arguments = empty, windows.hop, windows.used_channel_indices, np.random.default_rng(0)
    sampler = FeatureSampler(*arguments)
    if taps[0][0] in windows.rotating_channels:
        sampler = VectorSampler(*arguments, windows.rotating_vectors)
    stride = max(1, windows.window // sample_count)
    feature = replace(sampler.build_feature(pool, taps), stride=stride, n_hops=windows.n_hops)
    return sampler.fit_to_window(feature)


def _pad_inputs(layer: Layer, count: int) -> Layer:
    """Append `count` inputs of weight 0."""

    def pad_array(values: Array, axis: int = -1) -> Array:
        return np.insert(values, [values.shape[axis]] * count, 0, axis=axis)

    def pad_dense(dense: Dense) -> Dense:
        return replace(dense, weights=pad_array(dense.weights, 0))

    if isinstance(layer, Dense):
        return pad_dense(layer)
    if isinstance(gate := layer.gate, Quadratic):
        means, precisions, projections = map(
            pad_array, (gate.means, gate.precisions, gate.projections)
        )
        gate = Quadratic(means, precisions, projections, gate.bias)
    else:
        gate = pad_dense(gate)
    return Switch(gate, tuple(map(pad_dense, layer.experts)), layer.rule)


def build_norm_bounds(network: Network) -> list[NormBound]:
    """Each sensor's mean vector, scaled to a norm of about 1, after `add_monitor_features`."""
    windows, features, bounds = network.windows, network.features, []
    if windows is None or len(network.preprocessing) > 2:
        return []
    for channels in filter(windows.rotating_channels.isdisjoint, list_sensors(windows)):
        levels = replace(windows, units=tuple(_build_level(windows, index) for index in channels))
        axes = np.array([windows.unit_names.index(name) for name in levels.unit_names])
        factors = 1 / windows.counts_per_unit[channels]
        factors /= np.linalg.norm(factors * np.hypot(features.mean, features.spread)[axes]) or 1
        weights, bias = factors * features.scale[axes], factors * features.center[axes]
        bounds.append(NormBound(axes, weights, bias, 0.0, 0.0))
    return bounds


def select_features(
    windows: Windows, moments: Moments, budget: CycleBudget, reserved: float, shape: tuple[int, int]
) -> Array:
    """The mask of at least one feature for the distance, leaving `reserved` cycles of `budget`."""
    max_count, term_count = shape
    priorities = np.array([_get_priority(feature) for feature in windows.pooled_features])
    priorities /= 1 + budget.feature_cycles / HALF_PRIORITY_CYCLES
    cycles = get_cycles("novelty_residual") + get_cycles("novelty_term") * term_count
    selected = np.zeros(len(priorities))
    for index, variance_ratio in rank_features(moments, priorities):
        cost, count = budget.feature_cycles[index], selected.sum()
        is_noise = len(moments.means) > 1 and variance_ratio < MIN_VARIANCE_RATIO
        is_over_budget = cost + cycles > budget.cycles - reserved or count == max_count
        if (is_over_budget and (cost or count)) or (
            is_noise and (cost or count >= MIN_FEATURE_COUNT)
        ):
            priorities[index] = 0
        else:
            selected[index] = 1
            budget.spend_cycles(cycles, index)
    return selected


def _get_priority(feature: WindowFeature) -> float:
    if feature.pool not in ("sum", "magnitude"):
        return NON_GAUSSIAN_PRIORITY
    return SINGLE_TAP_PRIORITY if len(feature.taps) == 1 else 1.0
