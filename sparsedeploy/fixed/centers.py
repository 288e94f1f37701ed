"""The centers of an anomaly model's modes in integers, as `NAME_subtract_center` applies them."""

from dataclasses import dataclass

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.fixed.parameters import QuantizationParameters
from sparsedeploy.network.heads import AnomalyHead


@dataclass(frozen=True, eq=False)
class IntCenters:
    """`residuals = (outputs >> shift) - values[k]`, for the first k of the least sum of squares.

    At this `shift` the norm of any residuals is below 2**31, so the sum fits 63 bits.
    """

    values: Array
    shift: int

    def subtract_nearest(self, outputs: Array) -> Array:
        differences = (outputs >> self.shift)[:, None] - self.values
        nearest = np.square(differences).sum(axis=2).argmin(axis=1)
        return differences[np.arange(len(outputs)), nearest]


def quantize_centers(
    head: AnomalyHead, outputs: QuantizationParameters
) -> tuple[IntCenters | None, QuantizationParameters]:
    """Return any centers, and the quantization of the residuals. `outputs` have one scale."""
    if not head.centers:
        return None, outputs
    centers = np.array(head.centers)
    bound = outputs.bound + np.abs(centers).max(axis=0) / outputs.scale
    shift = max(int(np.linalg.norm(bound)).bit_length() - 30, 0)
    scale, bound = outputs.scale * 2**shift, np.ceil(bound / 2**shift).astype(np.int64) + 2
    # A right shift rounds down, by half a step on average.
    values = np.rint((centers - (scale - outputs.scale) / 2) / scale).astype(np.int64)
    return IntCenters(values, shift), QuantizationParameters(scale, outputs.offset, bound)
