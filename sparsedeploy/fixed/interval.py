"""Prediction intervals from integer scores, widened by the tolerance of the export."""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.fixed.heads import IntRegressionHead, Rescale, build_rescale, get_integer_form
from sparsedeploy.fixed.parameters import INT32_MAX, QuantizationParameters
from sparsedeploy.network.model import Network


@dataclass(frozen=True, eq=False)
class IntInterval:
    """An end is `outputs.scalings[k](score) + margins[index][k][end](clip(score, *knots[k]))`.

    `index` is a cluster, or the last one for the envelope of all. Without clusters there is one.
    """

    outputs: IntRegressionHead
    knots: list[list[int]]
    margins: list[list[tuple[Rescale, ...]]]

    def compute_bounds(self, scores: Array) -> Array:
        """Simulate the C for every index, in the shape (rows, indices, 2, responses)."""
        values = np.empty((len(scores), len(self.margins), 2, len(self.knots)), dtype=np.int64)
        for index, end, k in np.ndindex(values.shape[1:]):
            low, high = self.knots[k]
            margin = self.margins[index][k][end](scores[:, k].clip(low, high))
            values[:, index, end, k] = self.outputs.scalings[k](scores[:, k]) + margin
        return self.outputs.convert_to_floats(values)


def quantize_interval(
    network: Network, scores: QuantizationParameters, max_error: Array | None
) -> IntInterval | None:
    """Each interval contains the float64 one wherever the response is within `max_error`."""
    head, interval = network.head, network.head.interval
    if not interval:
        return None
    assert max_error is not None, "the tolerance is set by quantize"
    quantiles = np.array([*interval.quantiles[: None if network.switch else 0], interval.envelope])
    # The error of a logarithm is about the same for all rows, so large responses limit it.
    error = max_error / np.exp(interval.knots[1]) if head.log else max_error
    slopes = quantiles * interval.slopes
    intercepts = quantiles + np.array([[-1], [1]]) * error * (1 + np.abs(slopes))
    max_margins = (np.abs(intercepts) + np.abs(slopes) * np.ptp(interval.knots, axis=0)).max((0, 1))
    widened = replace(scores, bound=scores.bound + 1 + max_margins / scores.scale)
    outputs = cast(IntRegressionHead, get_integer_form(head)(network, widened))
    knots = np.rint((interval.knots - scores.offset) / scores.scale).clip(-INT32_MAX, INT32_MAX)
    factors = slopes * scores.scale / outputs.units
    offsets = (intercepts + slopes * (scores.offset - interval.knots[0])) / outputs.units
    margins = [
        [tuple(map(build_rescale, *ends, strict=True)) for ends in zip(a.T, b.T, strict=True)]
        for a, b in zip(factors, offsets, strict=True)
    ]
    return IntInterval(outputs, knots.T.astype(np.int64).tolist(), margins)
