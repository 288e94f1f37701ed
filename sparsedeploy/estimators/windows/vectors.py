"""Finding three-axis vectors among the channels, and sampling features of their norms."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import ClassVar

from sparsedeploy.errors import InputError, format_suggestion, require
from sparsedeploy.estimators.windows.sampling import FeatureSampler, Taps
from sparsedeploy.network.preprocessing.vector_features import Vector, VectorFeature
from sparsedeploy.network.preprocessing.window_features import Pooling, WindowFeature

type Orientation = str | Sequence[str | Sequence[str]] | None


def parse_vectors(any_orientation: Orientation, channels: Sequence[str]) -> tuple[Vector, ...]:
    """Convert "ax,ay,az", or a list of such strings or of triples of names, to channel indices."""
    entries: Sequence[str | Sequence[str]] = any_orientation or ()
    entries = [entries] if isinstance(entries, str) else entries
    if entries and all(entry in channels for entry in entries):
        entries = [list(map(str, entries))]
    vectors = []
    for entry in entries:
        names = [name.strip() for name in entry.split(",")] if isinstance(entry, str) else entry
        require(len(names) == 3, f"--any-orientation takes three channels as X,Y,Z, not {entry!r}")
        for name in names:
            if name not in channels:
                hint = format_suggestion(str(name), channels)
                raise InputError(f"--any-orientation names {name!r}, which is not a channel{hint}")
        x, y, z = map(channels.index, names)
        vectors.append((x, y, z))
    require(
        len(set(chain(*vectors))) == 3 * len(vectors),
        f"--any-orientation must name each channel once, not {any_orientation!r}",
    )
    return tuple(vectors)


def find_named_vectors(channels: Sequence[str]) -> list[Vector]:
    """The disjoint triples of channels whose names differ only in one letter: x, y and z."""
    names, vectors = [name.lower() for name in channels], list[Vector]()
    for x, name in enumerate(names):
        for match in re.finditer("x", name):
            others = [name[: match.start()] + axis + name[match.end() :] for axis in "yz"]
            if set(others) <= set(names):
                y, z = map(names.index, others)
                vectors += [(x, y, z)] * {x, y, z}.isdisjoint(chain(*vectors))
    return vectors


@dataclass(frozen=True, eq=False)
class VectorSampler(FeatureSampler):
    """`channels` are the first axes of some of the `vectors`."""

    POOLINGS: ClassVar[Sequence[Pooling]] = ("sum", "negative", *("maximum", "magnitude") * 2)

    vectors: tuple[Vector, ...] = ()

    @property
    def max_sampled_lag(self) -> int:
        """A long lag measures the change of posture, as the rotation of gravity."""
        long_lag = min(self.window - 2 * self.hop, 2 * self.window // 3)
        return max(super().max_sampled_lag, long_lag * self.crosses_hops)

    def build_feature(self, pool: Pooling, taps: Taps, others: Taps = ()) -> WindowFeature:
        return VectorFeature(pool, taps, 0, self.span, others=others, vectors=self.vectors)

    def _change_pooling(self, feature: WindowFeature) -> WindowFeature:
        pool = self._sample_option(self.POOLINGS)
        taps, others = feature.taps or feature.others, feature.taps and feature.others
        if pool == "maximum" and self.random.random() < 0.5:
            taps, others = others, taps
        return replace(feature, pool=pool, taps=taps, others=others)

    def _sample_taps(self, pool: Pooling, a: int) -> tuple[Taps, Taps]:
        b, lag = self._sample_option(self.channels), self._sample_log_uniform(self.max_sampled_lag)
        current, difference = ((a, 0, 1),), ((a, 0, 1), (a, lag, -1))
        values: list[tuple[Taps, Taps]] = [(current, ()), (difference, ())] * 2
        values += [(current, ((a, lag, 1),))] * (1 + (pool != "sum"))
        values += [(((a, 0, 1), (a, lag // 2, -2), (a, lag // 2 * 2, 1)), ())] * (lag > 1)
        # |a + b| - |a - b| is about twice the component of the shorter vector along the longer.
        values += [(((a, 0, 1), (b, 0, 1)), ((a, 0, 1), (b, 0, -1)))] * 2 * (a != b)
        taps, others = self._sample_option(values)
        is_minimum = pool == "maximum" and self.random.random() < 0.4
        return (others, taps) if is_minimum else (taps, others)
