"""Conformal prediction intervals in float64. They store quantiles of residuals, and no row."""

from dataclasses import dataclass

import numpy as np

from sparsedeploy.arrays import Array, set_array
from sparsedeploy.errors import require


@dataclass(frozen=True, eq=False)
class PredictionInterval:
    """The ends are `output + quantiles[cluster, end] * scale`, in the last layer's units.

    `scale = 1 + slopes * (clip(output, *knots) - knots[0])` follows the size of the errors.
    `quantiles` has the shape (clusters, 2, responses), and `knots` the shape (2, responses).
    """

    TAG = "interval"

    coverage: float
    quantiles: Array
    knots: Array
    slopes: Array

    def __post_init__(self) -> None:
        set_array(self, "slopes", (None,))
        set_array(self, "knots", (2, len(self.slopes)))
        set_array(self, "quantiles", (None, *self.knots.shape))
        require(0 < self.coverage < 1, f"interval: coverage is {self.coverage}; expected 0 to 1")
        is_ordered = (np.diff(self.quantiles, axis=1) >= 0).all() and len(self.quantiles)
        require(is_ordered, "interval: quantiles is empty, or a lower one exceeds an upper one")
        require((np.diff(self.knots, axis=0) >= 0).all(), "interval: knots must be ascending")
        require((self.compute_scales(self.knots) > 0).all(), "interval: a scale is not positive")

    @property
    def envelope(self) -> Array:
        """The quantiles of the interval that contains every cluster's."""
        return np.array([self.quantiles[:, 0].min(axis=0), self.quantiles[:, 1].max(axis=0)])

    def check_fit(self, cluster_count: int, response_count: int) -> None:
        shape, expected = self.quantiles.shape, (cluster_count, 2, response_count)
        require(shape == expected, f"interval: quantiles has shape {shape}; expected {expected}")

    def compute_scales(self, outputs: Array) -> Array:
        return 1 + self.slopes * (outputs.clip(*self.knots) - self.knots[0])

    def compute_bounds(self, outputs: Array, clusters: Array | None) -> Array:
        """Return the ends, of shape (2, rows, responses). Without `clusters`, use the envelope."""
        quantiles = self.envelope[None] if clusters is None else self.quantiles[clusters]
        return outputs + quantiles.swapaxes(0, 1) * self.compute_scales(outputs)
