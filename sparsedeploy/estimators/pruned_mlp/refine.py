"""Fine-tuning and pruning of both layers of a fitted ELM."""

from copy import deepcopy
from dataclasses import replace

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.pruned_mlp.backprop import BatchSource, MLPWeights
from sparsedeploy.estimators.pruned_mlp.pruning import Pruner
from sparsedeploy.estimators.solver.losses import Loss
from sparsedeploy.network.layers import Dense

# The tolerated error increase, as fractions of the minimum error and of the null model's error.
RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 0.1, 0.002


def compute_default_noise(rows: Array, loss: Loss) -> float:
    """Return `min(sqrt(p / n), 1)` times the loss's `noise_scale`."""
    return min(np.sqrt(rows.shape[1] / len(rows)), 1.0) * loss.noise_scale


def refine_layers(
    rows: Array, loss: Loss, hidden: Dense, readout: Dense, rng: np.random.Generator
) -> list[Dense]:
    """Return the smallest pruned layers whose error on noisy training rows is within tolerance."""
    active = readout.get_used_inputs()
    used = hidden.weights[:, active].any(axis=1)
    if not used.any():
        return [hidden, readout]
    n_inputs, n_hidden = used.sum(), active.sum()
    loss = loss.standardize_targets()
    scaler = loss.scaler
    initial_weights = np.zeros((n_hidden + readout.n_outputs, n_inputs + n_hidden), np.float32)
    initial_weights[:n_hidden, :n_inputs] = hidden.weights[np.ix_(used, active)].T
    initial_weights[n_hidden:, n_inputs:] = (readout.weights[active] / scaler.scale).T
    bias = np.append(hidden.bias[active], scaler.transform(readout.bias)).astype(np.float32)
    network = MLPWeights(initial_weights, bias, np.ones(n_inputs, np.float32), hidden.activation)

    batches = BatchSource(rows[:, used], loss, rng, compute_default_noise(rows, loss))
    pruner = Pruner(network, batches, input_price=2, regrow=False)
    tolerance = ABSOLUTE_TOLERANCE * loss.targets.var(axis=1).sum()
    min_error, best = np.inf, network
    for _, error in pruner.prune_gradually():
        min_error = min(min_error, error)
        if error <= (1 + RELATIVE_TOLERANCE) * min_error + tolerance:
            best = deepcopy(network)
    best = pruner.fine_tune_weights(best)

    incoming, bias = np.zeros_like(hidden.weights), hidden.bias.copy()
    incoming[np.ix_(used, active)] = best.weights[:n_hidden, :n_inputs].T
    bias[active] = best.bias[:n_hidden]
    outgoing = np.zeros_like(readout.weights)
    outgoing[active] = best.weights[n_hidden:, n_inputs:].T
    readout = loss.unscale_layer(Dense(outgoing, best.bias[n_hidden:]))
    return [replace(hidden, weights=incoming, bias=bias), readout]
