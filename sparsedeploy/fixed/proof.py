"""An interval bound on the quantization error of every row within the training ranges."""

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.fixed.dense import IntDense
from sparsedeploy.fixed.heads import ErrorInterval
from sparsedeploy.fixed.lookup import TANH_COEFFICIENTS
from sparsedeploy.fixed.network import IntNetwork
from sparsedeploy.fixed.parameters import QuantizationParameters
from sparsedeploy.fixed.tolerance import get_head_tolerance
from sparsedeploy.network.layers import Dense, apply_activation


def compute_error_bound(fixed: IntNetwork) -> Array:
    """Return a bound for each output, in its units, or infinity if none is known.

    With a hard gate, it holds for the rows that get the same cluster as in float64.
    """
    network, features = fixed.source, fixed.source.features
    if np.isinf(fixed.input_error).any() or (fixed.switch and fixed.switch.rule == "soft"):
        return np.full(len(network.head.value_columns), np.inf)
    low, high = features.standardize(np.array([features.low, features.high]))
    interval = ErrorInterval(low, high, fixed.input_error)
    if fixed.switch and network.switch:
        pairs = zip(network.switch.experts, fixed.switch.experts, strict=True)
        intervals = [_propagate_interval(*pair, fixed.scores, interval) for pair in pairs]
        interval = ErrorInterval(np.min(intervals, axis=0)[0], *np.max(intervals, axis=0)[1:])
    else:
        layers = [layer for layer in fixed.layers if isinstance(layer, IntDense)]
        outputs = [*(layer.source for layer in layers[1:]), fixed.scores]
        for layer, integers, output in zip(network.dense_layers, layers, outputs, strict=True):
            interval = _propagate_interval(layer, integers, output, interval)
    return fixed.head.bound_error(interval, get_head_tolerance(network))


def is_proved(fixed: IntNetwork, max_error: Array) -> bool:
    return bool((compute_error_bound(fixed) <= max_error).all())


def _propagate_interval(
    layer: Dense, fixed: IntDense, output: QuantizationParameters, inputs: ErrorInterval
) -> ErrorInterval:
    """Add the errors of the inputs, the weights, the bias, the shift and the lookup table."""
    activated = slice(layer.n_activated)
    scale, offset = output.scale.copy(), output.offset.copy()  # Of the shifted sums.
    if fixed.lookup:
        half = TANH_COEFFICIENTS[layer.activation][1]
        scale[activated], offset[activated] = fixed.lookup.input_scale / half, 0
    sum_scale, source = scale / np.exp2(fixed.shift), fixed.source
    weights = fixed.weights * sum_scale / source.scale[:, None]
    truncation = (scale - sum_scale) / 2  # The mean truncation error of the shift.

    midpoint, radius = (inputs.high + inputs.low) / 2, (inputs.high - inputs.low) / 2
    center, sum_radius = midpoint @ layer.weights + layer.bias, radius @ np.abs(layer.weights)
    midpoint_sum = (
        offset + sum_scale * fixed.bias + (midpoint - source.offset) @ weights - truncation
    )
    error = inputs.error @ np.abs(weights) + radius @ np.abs(weights - layer.weights)
    error += np.abs(midpoint_sum - center) + truncation
    if fixed.lookup:
        error[activated] = half * (half * error[activated] + fixed.lookup.error)
    limits = np.array([center - sum_radius, center + sum_radius])
    apply_activation(limits[:, activated], layer.activation)
    return ErrorInterval(limits[0], limits[1], error)
