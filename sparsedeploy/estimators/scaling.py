"""Standardization of responses, and its inverse on a fitted layer."""

from dataclasses import dataclass

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.network.layers import Dense


def compute_weighted_moments(values: Array, weights: Array | None = None) -> tuple[Array, Array]:
    """Return each column's mean and standard deviation; for a constant, its exact value and 1."""
    is_variable = np.ptp(values, axis=0) > 0
    mean = np.where(is_variable, np.average(values, axis=0, weights=weights), values[0])
    std = np.sqrt(np.average(np.square(values - mean), axis=0, weights=weights))
    return mean, np.where(is_variable, std, 1)


@dataclass(frozen=True, eq=False)
class TargetScaler:
    """`(targets - center) / scale`."""

    center: Array
    scale: Array

    def transform(self, targets: Array) -> Array:
        return (targets - self.center) / self.scale

    def unscale_layer(self, readout: Dense) -> Dense:
        """Convert `readout` to the targets' units."""
        return Dense(readout.weights * self.scale, readout.bias * self.scale + self.center)
