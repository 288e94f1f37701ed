"""Scheduling window features: as loops over a whole hop, and as branches on a frame's time."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.network.preprocessing.window_features import WindowFeature

# The register limits of one loop, which hold nearly as well on a Cortex-M0+ as on other cores.
MAX_LOOP_FEATURES, MAX_LOOP_TAPS = 5, 10
# A loop is unrolled to about this many loads, or fully if it has at most twice as many.
UNROLLED_LOAD_COUNT = 6
MIN_SIMD_ITERATIONS = 4  # fewer do not amortize the setup of the lanes


@dataclass(frozen=True)
class ScalarLoop:
    """One loop over a hop, for features with the same stride and number of values.

    Each feature adds its `start` to the `times`.
    """

    feature_indices: list[int]
    times: range
    unroll_count: int


@dataclass(frozen=True)
class SimdLoop:
    """A loop over aligned words of two adjacent counts, given frames that are word-aligned.

    The lanes are two adjacent channels, for two features that are otherwise equal, or two
    consecutive times of the only channel, in which case `low_index == high_index`.
    `scalar_times` are the first or last time of such a feature, if no aligned word covers it.
    """

    low_index: int
    high_index: int
    feature: WindowFeature
    times: range
    scalar_times: tuple[int, ...] = ()

    @property
    def kind(self) -> tuple[str, bool]:
        """The pooling, and whether the two operands are added rather than subtracted."""
        return self.feature.pool, sum(weight for _, _, weight in self.feature.taps) == 2

    @property
    def unroll_count(self) -> int:
        return UNROLLED_LOAD_COUNT // self.feature.n_taps


class HopLoops(NamedTuple):
    """Without SIMD instructions or aligned frames, `fallback_loops` replace `simd_loops`."""

    scalar_loops: list[ScalarLoop]
    simd_loops: list[SimdLoop]
    fallback_loops: list[ScalarLoop]


class Condition(NamedTuple):
    """Compares a frame's time t, or `t % modulus` if `modulus` is not 0, with `value`."""

    operator: Literal["==", ">=", "<="]
    value: int
    modulus: int = 0


@dataclass(frozen=True)
class Branch:
    """The features that pool a frame unconditionally, and the nested branches of the others."""

    feature_indices: list[int]
    children: list[tuple[Condition, Branch]]


def plan_hop_loops(
    features: Sequence[WindowFeature], indices: Sequence[int], channel_count: int, has_simd: bool
) -> HopLoops:
    simd_loops = plan_simd_loops(features, channel_count) if has_simd else []
    # The two features of a SIMD loop have the same times, so `indices` has both or neither.
    simd_loops = [loop for loop in simd_loops if loop.low_index in indices]
    simd_indices = {index for loop in simd_loops for index in (loop.low_index, loop.high_index)}
    scalar_loops = plan_scalar_loops(features, set(indices) - simd_indices)
    return HopLoops(scalar_loops, simd_loops, plan_scalar_loops(features, simd_indices))


def plan_scalar_loops(
    features: Sequence[WindowFeature], indices: Iterable[int], share_start: bool = False
) -> list[ScalarLoop]:
    """With `share_start`, a loop's features have equal times, so one test bounds them all."""
    groups = defaultdict(list)
    # Sorting makes features on the same samples adjacent, so that they share their loads.
    for index in sorted(
        indices, key=lambda k: (features[k].start, sorted(features[k].channels), k)
    ):
        times = features[index].times
        groups[len(times), times.step, times.start * share_start].append(index)
    loops = []
    for (count, stride, _), pending in sorted(groups.items()):
        while pending:
            tap_counts = np.cumsum([features[k].n_taps for k in pending[:MAX_LOOP_FEATURES]])
            size = max(1, int((tap_counts <= MAX_LOOP_TAPS).sum()))
            load_count = int(tap_counts[size - 1])
            is_fully_unrolled = count * load_count <= 2 * UNROLLED_LOAD_COUNT
            unroll_count = count if is_fully_unrolled else max(1, UNROLLED_LOAD_COUNT // load_count)
            loops.append(ScalarLoop(pending[:size], range(0, count * stride, stride), unroll_count))
            del pending[:size]
    return loops


def plan_simd_loops(features: Sequence[WindowFeature], channel_count: int) -> list[SimdLoop]:
    loops = []
    pending = {index: feature for index, feature in enumerate(features) if _supports_simd(feature)}
    while pending:
        feature = pending.pop(low := min(pending, key=lambda index: pending[index].taps))
        count, stride = len(feature.times), feature.stride
        # A tap's first load is word-aligned if its index among the hop's counts is even.
        parities = {((feature.start - lag) * channel_count + c) % 2 for c, lag, _ in feature.taps}
        if channel_count == stride == 1:
            times = range(min(parities), count - 1, 2)
            if len(parities) == 1 and len(times) >= MIN_SIMD_ITERATIONS:
                scalar_times = (*range(times[0]), *range(times[-1] + 2, count))
                loops.append(SimdLoop(low, low, feature, times, scalar_times))
            continue
        is_aligned = parities == {0} and stride * channel_count % 2 == 0
        if is_aligned and feature.pool != "sum" and count >= MIN_SIMD_ITERATIONS:
            taps = tuple((channel + 1, lag, weight) for channel, lag, weight in feature.taps)
            for high, other in pending.items():
                if replace(other, level=feature.level) == replace(feature, taps=taps):
                    loops.append(SimdLoop(low, high, feature, range(0, count * stride, stride)))
                    del pending[high]
                    break
    return loops


def _supports_simd(feature: WindowFeature) -> bool:
    """Whether one 16-bit SIMD instruction computes its value, in fewer cycles than scalar code."""
    if type(feature) is not WindowFeature:
        return False
    weights, pool, level = sorted(tap[2] for tap in feature.taps), feature.pool, feature.level
    if weights == [1] and pool in ("sum", "maximum"):
        return level == 0
    if weights == [1] and abs(level) < 2**15:
        return pool == "negative" or (pool == "magnitude" and level != 0)
    return weights in ([-1, 1], [1, 1]) and not level and pool in ("magnitude", "negative")


def plan_branches(features: Sequence[WindowFeature], hop: int) -> Branch:
    """Build a decision tree greedily: each condition excludes the most (feature, time) pairs."""
    t = np.arange(hop)
    is_pooled = np.array([np.isin(t, feature.times) for feature in features], bool).reshape(-1, hop)
    masks: dict[Condition, Array] = {}
    for feature in features:
        first, last = feature.times[0], feature.times[-1]
        masks |= {Condition("==", first): t == first, Condition(">=", first): t >= first}
        masks[Condition("<=", last)] = t <= last
        for modulus in (n for n in range(2, feature.stride + 1) if feature.stride % n == 0):
            masks[Condition("==", first % modulus, modulus)] = t % modulus == first % modulus
    is_true = np.array(list(masks.values()), bool).reshape(-1, hop)
    is_implied = is_pooled.astype(np.float32) @ ~is_true.T == 0  # (features, conditions)

    def build_branch(pending: Array, possible_times: Array) -> Branch:
        unconditional = pending & is_pooled[:, possible_times].all(axis=1)
        pending, children = pending & ~unconditional, []
        while pending.any():
            excluded_counts = (possible_times & ~is_true).sum(axis=1)
            best = (is_implied[pending].sum(axis=0) * excluded_counts).argmax()
            child = build_branch(pending & is_implied[:, best], possible_times & is_true[best])
            children.append((list(masks)[best], child))
            pending = pending & ~is_implied[:, best]
        return Branch(np.flatnonzero(unconditional).tolist(), children)

    return build_branch(np.ones(len(features), dtype=bool), np.ones(hop, dtype=bool))
