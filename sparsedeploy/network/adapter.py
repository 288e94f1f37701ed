"""The adapter in float64: class means that move towards a user's examples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sparsedeploy.arrays import Array, set_array
from sparsedeploy.errors import require
from sparsedeploy.network.layers import Dense, Layer

MAX_EXAMPLE_COUNT = 64  # Of one class. Later examples are averaged exponentially at this rate.
MAX_PRIOR_COUNT = 16
SPARE_MARGIN = 30.0  # A spare class without examples has the logit of class 0, minus this.
THRESHOLD_MESSAGE = (
    "--adaptive cannot be combined with a threshold (--sensitivity, --specificity or --events): "
    "adaptation changes the probabilities, so the threshold would not keep its rate"
)


@dataclass(frozen=True, eq=False)
class Discriminant:
    """A linear discriminant on `x[features]`, whose `precision` is shared by all classes:

    `logit[k] = intercepts[k] - (x - mean[k]) @ precision @ (x - mean[k]) / 2`, plus a term that is
    equal for all k and cancels the quadratic one.

    A class with examples is nearer to all of a user's rows than a class without. `penalty` is
    subtracted from its logit to offset that.
    """

    TAG = "discriminant"

    features: Array
    precision: Array
    intercepts: Array
    penalty: float = 0.0

    def __post_init__(self) -> None:
        set_array(self, "features", (None,), np.int64)
        set_array(self, "precision", self.features.shape * 2)
        set_array(self, "intercepts", (None,))
        require(
            len(self.features) and (np.diff(self.features, prepend=-1) > 0).all(),
            f"adapter: features={self.features} must be increasing indices",
        )
        require((self.precision.diagonal() > 0).all(), "adapter: precision is not positive")
        require(0 <= self.penalty < np.inf, f"adapter: penalty={self.penalty} must be from 0")


@dataclass(frozen=True, eq=False)
class Adapter:
    """`means` has a row for each class, and a column for each of the leading standardized features.

    After n examples x of a class, its mean moves by `gain * sum(x - mean) / (n + prior_count)`.
    The last `spare_count` classes were not trained, so they use a gain of 1 and no prior.

    With a `discriminant`, the network's only layer is recomputed from the means. Without one there
    is a single class, and its shift is subtracted from the first layer's inputs.
    """

    TAG = "adapter"

    means: Array
    gain: float
    prior_count: int = 0
    spare_count: int = 0
    discriminant: Discriminant | None = None

    def __post_init__(self) -> None:
        class_count = len(self.discriminant.intercepts) if self.discriminant else 1
        set_array(self, "means", (class_count, None))
        for name, maximum in (
            ("gain", 1),
            ("prior_count", MAX_PRIOR_COUNT),
            ("spare_count", class_count - 1),
        ):
            value = getattr(self, name)
            require(0 <= value <= maximum, f"adapter: {name}={value}; expected 0 to {maximum}")
        require(
            not self.discriminant or self.discriminant.features[-1] < self.means.shape[1],
            f"adapter: features has an index beyond the {self.means.shape[1]} columns of means",
        )

    @property
    def trained_count(self) -> int:
        return len(self.means) - self.spare_count

    @property
    def is_spare(self) -> Array:
        return np.arange(len(self.means)) >= self.trained_count

    def compute_shifts(
        self, x: Array, class_indices: Array, sessions: Array | int = 0, session_count: int = 1
    ) -> tuple[Array, Array]:
        """Adapt to each session separately, from examples `x` in order of time.

        Return the shifts, of shape (sessions, classes, features), and for each session and class
        `n / (n + prior_count)`, which is 0 without examples.
        """
        class_count, width = self.means.shape
        cells = sessions * class_count + class_indices
        counts = np.bincount(cells, minlength=session_count * class_count)
        priors = np.tile(self.prior_count * ~self.is_spare, session_count)
        rates = 1 / (counts.clip(1, MAX_EXAMPLE_COUNT) + priors)
        decay_steps = counts[cells] - np.maximum(rank_rows(cells) + 1, MAX_EXAMPLE_COUNT)
        weights = rates[cells] * (1 - rates[cells]) ** np.maximum(decay_steps, 0)
        weights *= np.where(self.is_spare, 1, self.gain)[class_indices]
        shifts = np.zeros((len(counts), width))
        np.add.at(shifts, cells, weights[:, None] * (x[:, :width] - self.means[class_indices]))
        fractions = (counts > 0) * (1 - priors * rates)
        return shifts.reshape(-1, class_count, width), fractions.reshape(-1, class_count)

    def compute_readout(self, shifts: Array | float, fractions: Array) -> tuple[Array, Array]:
        """Return the weights (..., classes, features) on the discriminant's features, and biases.

        The arguments are from `compute_shifts`.
        """
        discriminant = self.discriminant
        assert discriminant
        means = (self.means + shifts)[..., discriminant.features]
        center = self.means[: self.trained_count, discriminant.features].mean(axis=0)
        weights = (means - center) @ discriminant.precision
        bias = discriminant.intercepts - (weights * (means + center)).sum(axis=-1) / 2
        bias -= discriminant.penalty * fractions**2
        is_unused = self.is_spare & (fractions == 0)
        return (
            np.where(is_unused[..., None], weights[..., :1, :], weights),
            np.where(is_unused, bias[..., :1] - SPARE_MARGIN, bias),
        )

    def build_layer(self, shifts: Array | float = 0.0, fractions: Array | None = None) -> Dense:
        """The discriminant's layer for one session, or by default as trained."""
        assert self.discriminant
        fractions = np.zeros(len(self.means)) if fractions is None else fractions
        weights = np.zeros(self.means.shape)
        weights[:, self.discriminant.features], bias = self.compute_readout(shifts, fractions)
        return Dense(weights.T, bias)

    def extend_features(self, x: Array, class_indices: Array) -> Adapter:
        """Add the means of the columns of `x` that `means` lacks."""
        added, masks = x[:, self.means.shape[1] :], class_indices == np.c_[: len(self.means)]
        means = [(added[mask] if mask.any() else added).mean(axis=0) for mask in masks]
        return replace(self, means=np.hstack([self.means, means]))

    def check_fit(self, layers: Sequence[Layer], threshold: float | None) -> None:
        first, (class_count, width) = layers[0], self.means.shape
        require(
            isinstance(first, Dense) and width <= first.n_inputs,
            f"adapter: the first layer must be dense, with at least {width} inputs",
        )
        if self.discriminant:
            require(
                len(layers) == 1 and first.n_outputs == class_count,
                f"adapter: a discriminant needs a single layer with {class_count} outputs",
            )
            require(threshold is None, THRESHOLD_MESSAGE)

    def take_features(self, mask: Array) -> Adapter:
        discriminant = self.discriminant and replace(
            self.discriminant, features=(np.cumsum(mask) - 1)[self.discriminant.features]
        )
        means = self.means[:, mask[: self.means.shape[1]]]
        return replace(self, means=means, discriminant=discriminant)


def rank_rows(keys: Array) -> Array:
    """For each row, the number of earlier rows with the same key."""
    order, ranks = np.argsort(keys, kind="stable"), np.empty(len(keys), dtype=int)
    ranks[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return ranks
