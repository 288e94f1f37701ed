"""Window features of the Euclidean norms of three-axis vectors, which no rotation changes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.network.preprocessing.window_features import Tap, WindowFeature, describe_sum

Vector = tuple[int, int, int]  # the channels of the three axes

MAX_NORM = 2**16


@dataclass(frozen=True)
class VectorFeature(WindowFeature):
    """Pools `v = norm(sum over taps) - norm(sum over others) - level`. One of the two may be empty.

    A tap's channel is the first axis of one of the `vectors`, and stands for that vector. The
    components of a sum saturate to int16, and the norm is `approximate_root` of their squares' sum.
    """

    TAG = "vector_feature"

    vectors: tuple[Vector, ...] = ()

    def _check_taps(self) -> None:
        self._check_invariant(self.pool != "opposite", "a norm cannot be pooled as 'opposite'")
        self._check_invariant(self.taps or self.pool == "maximum", "only 'maximum' may lack taps")
        self._check_invariant(
            {tap[0] for tap in self.taps + self.others} <= {axes[0] for axes in self.vectors},
            "each tap's channel must be the first axis of one of the vectors",
        )

    def expand_taps(self, taps: Sequence[Tap]) -> list[tuple[Tap, ...]]:
        """The scalar taps of each of the three components."""
        axes = {vector[0]: vector for vector in self.vectors}
        return [tuple((axes[c][axis], lag, w) for c, lag, w in taps) for axis in range(3)]

    @property
    def scalar_taps(self) -> tuple[Tap, ...]:
        return sum(self.expand_taps(self.taps + self.others), ())

    @property
    def norm_count(self) -> int:
        return bool(self.taps) + bool(self.others)

    @property
    def can_saturate(self) -> bool:
        """Whether a component is anything but a single count."""
        return any([tap[2] for tap in taps] not in ([], [1]) for taps in (self.taps, self.others))

    @property
    def max_value(self) -> int:
        return MAX_NORM + abs(self.level)

    def compute_values(self, counts: Array, hop: int) -> Array:
        def compute_norms(taps: tuple[Tap, ...]) -> Array | int:
            if not taps:
                return 0
            components = (self.sum_taps(counts, hop, axis) for axis in self.expand_taps(taps))
            squares = (np.square(c.clip(-(2**15), 2**15 - 1)).view(np.uint32) for c in components)
            return approximate_root(next(squares) + next(squares) + next(squares))

        return np.asarray(compute_norms(self.taps) - compute_norms(self.others))

    def describe_value(self, channels: Sequence[str]) -> tuple[str, bool]:
        names = list(channels)
        for vector in self.vectors:
            names[vector[0]] = f"({', '.join(channels[axis] for axis in vector)})"
        norms = [f"|{describe_sum(taps, names)}|" for taps in (self.taps, self.others) if taps]
        return " - ".join(norms), not self.taps


def approximate_root(n: Array) -> Array:
    """One Newton step towards sqrt(n) from the nearest power of two, for uint32 n.

    The result is a nondecreasing function of n, at most 6.1% above the root, and rounded down.
    """
    exponent = (np.frexp(n)[1] >> 1).view(np.uint32)
    return np.asarray(((n >> exponent) + (np.uint32(1) << exponent)) >> 1).view(np.int32)
