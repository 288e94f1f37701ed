"""The novelty detector in float64. It stores aggregate statistics only, and no training row."""

from dataclasses import dataclass, replace

import numpy as np

from sparsedeploy.arrays import Array, set_array
from sparsedeploy.errors import require

MAX_MARGIN_PENALTY = 16.0  # Keeps the integer penalty term within 2**20.
MAX_AXIS_COUNT = 3


def compute_margins(scores: Array) -> Array:
    """Each row's largest score minus its second largest."""
    second, first = np.sort(scores, axis=1)[:, -2:].T
    return first - second


def compute_hinge_losses(scores: Array, target_margin: float) -> Array:
    """`max(1 - margin / target_margin, 0)` for each row."""
    return np.maximum(1 - compute_margins(scores) / target_margin, 0)


@dataclass(frozen=True, eq=False)
class NormBound:
    """The constraint `low <= norm(weights * x[axes] + bias) <= high`.

    The norm of an accelerometer's mean is 1 g in every orientation.
    """

    TAG = "length"

    axes: Array
    weights: Array
    bias: Array
    low: float
    high: float

    def __post_init__(self) -> None:
        set_array(self, "axes", (None,), np.int64)
        for name in ("weights", "bias"):
            set_array(self, name, self.axes.shape)
        require(
            1 <= len(self.axes) <= MAX_AXIS_COUNT,
            f"guard: a norm bound has {len(self.axes)} axes; expected 1 to {MAX_AXIS_COUNT}",
        )
        require(self.weights.any(), "guard: all weights of a norm bound are 0")
        require(
            0 <= self.low <= self.high,
            f"guard: a norm bound has low={self.low}, high={self.high}; expected 0 <= low <= high",
        )

    def compute_norms(self, x: Array) -> Array:
        return np.linalg.norm(x[:, self.axes] * self.weights + self.bias, axis=1)


@dataclass(frozen=True, eq=False)
class NoveltyDetector:
    """A sparse Mahalanobis distance and range checks on the first layer's inputs `x`.

    There is one Gaussian reference k for all rows, or one for each class. A row is compared with
    the reference of its predicted class: after the decision threshold if `follows_threshold`, and
    otherwise that of the largest score. Residual r is the standardized error of regressing one
    feature on a few others:

    `residual[r] = sum(weights[k, r] * x[terms[r]]) + bias[k, r]`

    A row is unknown if `sum(residual**2) > limits[k]`, if a bounded feature is outside its interval
    from `low` to `high`, or if a norm bound is violated.

    An unseen class often lies between two known classes, so a small classification margin is
    penalized: the margin penalty times `limits[k] * compute_hinge_losses(scores, margin)` is added
    to the sum of squares.
    """

    TAG = "guard"

    terms: Array
    weights: Array
    bias: Array
    limits: Array
    bounded_features: Array
    low: Array
    high: Array
    norm_bounds: tuple[NormBound, ...] = ()
    margin_penalty: float = 0.0
    margin: float = 1.0
    follows_threshold: bool = True

    def __post_init__(self) -> None:
        set_array(self, "terms", (None, None), np.int64)
        set_array(self, "limits", (None,))
        set_array(self, "weights", (len(self.limits), *self.terms.shape))
        set_array(self, "bias", self.weights.shape[:2])
        set_array(self, "bounded_features", (None,), np.int64)
        set_array(self, "low", self.bounded_features.shape)
        set_array(self, "high", self.bounded_features.shape)
        require(self.weights.size, f"guard: weights has the empty shape {self.weights.shape}")
        require((self.limits > 0).all(), f"guard: limits={self.limits} must all be positive")
        require(self.margin > 0, f"guard: margin={self.margin} must be positive")
        maximum = MAX_MARGIN_PENALTY if self.is_per_class else 0
        require(
            0 <= self.margin_penalty <= maximum,
            f"guard: the margin penalty is {self.margin_penalty}; expected 0 to {maximum}",
        )
        require((self.low <= self.high).all(), f"guard: low={self.low} exceeds high={self.high}")

    @property
    def is_per_class(self) -> bool:
        return len(self.limits) > 1

    @property
    def features(self) -> Array:
        """The sorted indices of the features that the detector reads."""
        axes = (bound.axes for bound in self.norm_bounds)
        return np.union1d(self.terms, np.concatenate([self.bounded_features, *axes]))

    def select_references(self, scores: Array, predicted: Array | None) -> Array:
        """Each row's reference index. `predicted` holds the class indices after the threshold."""
        if not self.is_per_class:
            return np.zeros(len(scores), dtype=int)
        assert predicted is not None
        return predicted if self.follows_threshold else scores.argmax(axis=1)

    def compute_distances(self, x: Array, references: Array) -> Array:
        """Each row's squared Mahalanobis distance from its reference."""
        sums = np.einsum("nrt,nrt->nr", x[:, self.terms], self.weights[references])
        return np.square(sums + self.bias[references]).sum(axis=1)

    def compute_penalties(self, scores: Array) -> Array | float:
        """Each row's margin penalty, as a fraction of its limit."""
        if not self.margin_penalty:
            return 0.0
        return self.margin_penalty * compute_hinge_losses(scores, self.margin)

    def is_out_of_bounds(self, x: Array, error: Array | None = None) -> Array:
        """Whether each row violates a bound that is widened by the `error` of each feature."""
        error = np.zeros(x.shape[1]) if error is None else error
        values, tolerance = x[:, self.bounded_features], error[self.bounded_features]
        outside = ((values < self.low - tolerance) | (values > self.high + tolerance)).any(axis=1)
        for bound in self.norm_bounds:
            norms, tolerance = bound.compute_norms(x), np.abs(bound.weights) @ error[bound.axes]
            outside |= (norms < bound.low - tolerance) | (norms > bound.high + tolerance)
        return np.asarray(outside)

    def compute_novelty_scores(self, x: Array, scores: Array, predicted: Array | None) -> Array:
        """`distance / limit + penalty`, or infinity out of bounds. A row above 1 is unknown."""
        references = self.select_references(scores, predicted)
        ratios = self.compute_distances(x, references) / self.limits[references]
        return np.where(self.is_out_of_bounds(x), np.inf, ratios + self.compute_penalties(scores))

    def is_borderline(
        self,
        x: Array,
        scores: Array,
        predicted: Array | None,
        error: Array | float = 1e-3,
        relative_error: float = 0,
    ) -> Array:
        """Whether each row's flag could change under rounding errors.

        They are `error` in each feature, `relative_error` in `sqrt(distance / limit)`, and
        `2 * relative_error` in the hinge loss.
        """
        references = self.select_references(scores, predicted)
        error = np.broadcast_to(error, x.shape[1:])
        residual_errors = (np.abs(self.weights) * error[self.terms]).sum(axis=2)
        radius_errors = np.linalg.norm(residual_errors, axis=1) / np.sqrt(self.limits)
        radius_errors = radius_errors[references] + relative_error
        radii = np.sqrt(self.compute_distances(x, references) / self.limits[references])
        penalties = self.compute_penalties(scores)
        penalty_error = 2 * relative_error * self.margin_penalty
        minimum = np.square(np.maximum(radii - radius_errors, 0)) + penalties - penalty_error
        maximum = np.square(radii + radius_errors) + penalties + penalty_error
        is_near_bound = self.is_out_of_bounds(x, -error) & ~self.is_out_of_bounds(x, error)
        return ((minimum <= 1) & (maximum >= 1)) | is_near_bound

    def take_features(self, mask: Array) -> NoveltyDetector:
        """Reindex the detector to the features under `mask`, which includes all that it reads."""
        indices = np.cumsum(mask) - 1
        norm_bounds = tuple(replace(bound, axes=indices[bound.axes]) for bound in self.norm_bounds)
        return replace(
            self,
            terms=indices[self.terms],
            bounded_features=indices[self.bounded_features],
            norm_bounds=norm_bounds,
        )

    def check_fit(self, n_features: int, n_classes: int) -> None:
        first, last = self.features[[0, -1]]
        require(
            first >= 0 and last < n_features,
            f"guard: feature indices are from {first} to {last}; expected 0 to {n_features - 1}",
        )
        require(
            len(self.limits) in (1, n_classes),
            f"guard: {len(self.limits)} references for {n_classes} classes; expected 1 or as many",
        )
