"""Adam on the non-zero weights of a network with one hidden layer and skip connections.

A step's cost is proportional to the number of non-zero weights, and is vectorised over the batch.
Each batch is augmented with Gaussian noise and mixup.
"""

from typing import Any, get_args

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.jit import make_jit_decorator
from sparsedeploy.network.layers import Activation

BATCH_SIZE = 64  # A small multiple of the SIMD width.
MAX_GAIN = 2.0  # A factor of 2 spans the interval between adjacent powers of two.

ACTIVATIONS = get_args(Activation)
_LINEAR, _RELU, _SIGMOID = map(ACTIVATIONS.index, ("identity", "relu", "sigmoid"))
_f32: Any = np.float32  # A float64 constant would halve a loop's SIMD width.
_jit = make_jit_decorator(fastmath=True, error_model="numpy")


@_jit
def run_adam(
    data: tuple[Array, Array, Array, Array],
    batch_offsets: Array,
    rates: Array,
    used_inputs: Array,
    row_starts: Array,
    sources: Array,
    parameters: tuple[Array, Array, Array],
    l1: Array,
    l2: float,
    trainable: Array,
    train_gains: bool,
    activation: int,
    uses_softmax: bool,
    gradient_sums: Array,
) -> float:
    """Take one step for each of `rates`, and return the sum of the batches' mean squared errors.

    Nodes are numbered inputs, hidden units, outputs. The weights are in CSR form, with the index
    pointer `row_starts` and the column indices `sources`.
    """
    inputs, targets, noise, mixup_fractions = data
    weights, bias, gains = parameters
    n_inputs, n_links, n_hidden = len(gains), len(weights), len(bias) - len(targets)
    n_nodes, first_output = n_inputs + len(bias), n_inputs + n_hidden
    values, deltas = np.zeros((n_nodes, BATCH_SIZE), _f32), np.zeros((n_nodes, BATCH_SIZE), _f32)
    buffer, total = np.zeros(BATCH_SIZE, _f32), np.zeros(BATCH_SIZE, _f32)
    # One entry for each link, then one for each node: an input's gain or a unit's bias.
    size = n_links + n_nodes
    gradient, steps = np.zeros(size, _f32), np.zeros(size, _f32)
    momentum, variance = np.zeros(size, _f32), np.zeros(size, _f32)
    error, bias_correction = 0.0, _f32(0)

    for step in range(len(rates)):
        first_row, mixup_row, offset = batch_offsets[step]
        for i in used_inputs:
            gain, gradient[n_links + i] = gains[i], 0
            for r in range(BATCH_SIZE):
                x = inputs[i, first_row + r]
                mixup = mixup_fractions[r] * (inputs[i, mixup_row + r] - x)
                x += mixup + noise[offset + i * BATCH_SIZE + r]
                values[i, r] = gain * x

        for unit in range(len(bias)):
            node = n_inputs + unit
            if unit < n_hidden and row_starts[unit] == row_starts[unit + 1]:
                continue
            for r in range(BATCH_SIZE):
                buffer[r], deltas[node, r] = bias[unit], 0
            for link in range(row_starts[unit], row_starts[unit + 1]):
                source, weight = sources[link], weights[link]
                for r in range(BATCH_SIZE):
                    buffer[r] += weight * values[source, r]
            activation_code = activation if unit < n_hidden else _LINEAR
            for r in range(BATCH_SIZE):
                values[node, r] = _apply_activation(buffer[r], activation_code)

        if uses_softmax:
            _apply_softmax(values, first_output, buffer, total)
        for k in range(len(targets)):
            squared_error = _f32(0)
            for r in range(BATCH_SIZE):
                y = targets[k, first_row + r]
                mixup = mixup_fractions[r] * (targets[k, mixup_row + r] - y)
                residual = values[first_output + k, r] - y - mixup
                deltas[first_output + k, r] = residual * _f32(1 / BATCH_SIZE)
                squared_error += residual * residual
            error += squared_error / BATCH_SIZE

        for unit in range(len(bias) - 1, -1, -1):
            node = n_inputs + unit
            if unit < n_hidden and row_starts[unit] == row_starts[unit + 1]:
                continue
            activation_code, derivative = activation if unit < n_hidden else _LINEAR, _f32(0)
            for r in range(BATCH_SIZE):
                buffer[r] = deltas[node, r] * _compute_derivative(values[node, r], activation_code)
                derivative += buffer[r]
            gradient[n_links + node] = derivative
            for link in range(row_starts[unit], row_starts[unit + 1]):
                source, weight, derivative = sources[link], weights[link], _f32(0)
                for r in range(BATCH_SIZE):
                    derivative += buffer[r] * values[source, r]
                gradient[link] = derivative
                if source < n_inputs:
                    gradient[n_links + source] += weight * derivative
                else:
                    for r in range(BATCH_SIZE):
                        deltas[source, r] += weight * buffer[r]

        for link in range(n_links):
            gradient_sums[0, link] += gradient[link]
            gradient_sums[1, link] += gradient[link] * gradient[link]
            gradient[link] += l1[link] * np.sign(weights[link]) + l2 * weights[link]
        bias_correction += _f32(0.01) * (_f32(1) - bias_correction)
        rate = rates[step] * np.sqrt(bias_correction)
        for j in range(size):
            g = gradient[j] + _f32(1e-12)  # Avoids slow subnormal moments.
            momentum[j] += _f32(0.1) * (g - momentum[j])
            variance[j] += _f32(0.01) * (g * g - variance[j])
            steps[j] = rate * momentum[j] / (np.sqrt(variance[j]) + _f32(1e-7))
        for link in range(n_links):
            weights[link] -= trainable[link] * steps[link]
        for unit in range(len(bias)):
            bias[unit] -= steps[n_links + n_inputs + unit]
        if train_gains:
            for i in used_inputs:
                gain = gains[i] * (_f32(1) - _f32(0.5) * steps[n_links + i])
                gains[i] = min(max(gain, 1 / MAX_GAIN), MAX_GAIN)
    return error


@_jit
def _apply_softmax(values: Array, first: int, maxima: Array, total: Array) -> None:
    """Apply the softmax in place to `values[first:]`."""
    for r in range(BATCH_SIZE):
        maxima[r], total[r] = values[first, r], 0
    for node in range(first, len(values)):
        for r in range(BATCH_SIZE):
            maxima[r] = max(maxima[r], values[node, r])
    for node in range(first, len(values)):
        for r in range(BATCH_SIZE):
            values[node, r] = _approximate_exp(values[node, r] - maxima[r])
            total[r] += values[node, r]
    for node in range(first, len(values)):
        for r in range(BATCH_SIZE):
            values[node, r] /= total[r]


@_jit
def _apply_activation(x: float, activation_code: int) -> float:
    if activation_code == _LINEAR:
        return x
    if activation_code == _RELU:
        return max(x, _f32(0))
    if activation_code == _SIGMOID:
        return _f32(1) / (_f32(1) + _approximate_exp(-x))
    return _f32(2) / (_f32(1) + _approximate_exp(-x - x)) - _f32(1)


@_jit
def _compute_derivative(output: float, activation_code: int) -> float:
    if activation_code == _LINEAR:
        return _f32(1)
    if activation_code == _RELU:
        return _f32(output > 0)
    return output * (_f32(1) - output) if activation_code == _SIGMOID else _f32(1) - output * output


@_jit
def _approximate_exp(x: float) -> float:
    """Return `taylor3(x / 64) ** 64`, which vectorises, unlike the library's exp."""
    u = min(max(x, _f32(-20)), _f32(20)) * _f32(1 / 64)
    power = _f32(1) + u * (_f32(1) + u * (_f32(1 / 2) + u * _f32(1 / 6)))
    for _ in range(6):
        power *= power
    return power
