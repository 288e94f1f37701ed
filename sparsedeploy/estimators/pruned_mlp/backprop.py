"""The weights of an MLP, its source of batches, and the training call."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.hidden_layers import add_skip_connections
from sparsedeploy.estimators.pruned_mlp.adam import ACTIVATIONS, BATCH_SIZE, run_adam
from sparsedeploy.estimators.solver.losses import Loss
from sparsedeploy.network.layers import Activation, Dense, apply_activation

# The resampled row count: resolves the sample weights, and bounds memory.
MIN_ROWS, MAX_ROWS = 4096, 2**17
NOISE_OFFSETS = 2**15  # A batch's noise is a random slice of one precomputed table.


@dataclass(frozen=True, eq=False)
class MLPWeights:
    """Weights from inputs and hidden units (columns) to hidden units and outputs (rows).

    Each input is first multiplied by its gain. Training changes the arrays in place.
    """

    weights: Array
    bias: Array
    gains: Array
    activation: Activation

    @property
    def n_inputs(self) -> int:
        return len(self.gains)

    @property
    def n_hidden(self) -> int:
        return self.weights.shape[1] - self.n_inputs

    @property
    def n_weights(self) -> int:
        return int(np.count_nonzero(self.weights))

    @property
    def input_fan_out(self) -> Array:
        return np.count_nonzero(self.weights[:, : self.n_inputs], axis=0)

    @cached_property
    def protected(self) -> Array:
        """The mask of the weights that are exempt from pruning and from the L1 penalty."""
        return np.zeros(self.weights.shape, dtype=bool)

    def remove_disconnected_units(self) -> None:
        """Remove units with no incoming or no outgoing weights, folding constants into the bias."""
        n_hidden = self.n_hidden
        incoming, outgoing = self.weights[:n_hidden], self.weights[n_hidden:, self.n_inputs :]
        disconnected = ~(incoming.any(axis=1) & outgoing.any(axis=0))
        constants = apply_activation(self.bias[:n_hidden][disconnected], self.activation)
        self.bias[n_hidden:] += outgoing[:, disconnected] @ constants
        incoming[disconnected], outgoing[:, disconnected] = 0, 0

    def convert_to_layers(self) -> tuple[Dense, ...]:
        """Return layers on the inputs times their gains. Skip connections become identity units."""
        n_inputs, n_hidden = self.n_inputs, self.n_hidden
        incoming, outgoing = self.weights[:n_hidden, :n_inputs].T, self.weights[n_hidden:].T
        if not incoming.any():
            return (Dense(outgoing[:n_inputs], self.bias[n_hidden:]),)
        skip_inputs = np.count_nonzero(outgoing[:n_inputs], axis=1) > 0
        hidden = Dense(incoming, self.bias[:n_hidden], self.activation)
        readout = np.vstack([outgoing[n_inputs:], outgoing[:n_inputs][skip_inputs]])
        return add_skip_connections(hidden, skip_inputs)[0], Dense(readout, self.bias[n_hidden:])


class BatchSource:
    """Shuffled rows, transposed so that any slice is a batch, and their augmentation tables.

    The rows are resampled in proportion to the loss's weights. `mixing` is the maximum mixup
    fraction, and `noise` the standard deviation of the Gaussian noise that is added after mixup.
    """

    def __init__(
        self, rows: Array, loss: Loss, rng: np.random.Generator, noise: float = 0, mixing: float = 0
    ) -> None:
        count = int(np.clip(2 * len(rows), MIN_ROWS, MAX_ROWS))
        sample_points = (np.arange(count) + rng.random()) * loss.weights.sum() / count
        order = rng.permutation(np.cumsum(loss.weights)[:-1].searchsorted(sample_points))
        order = np.append(order, order[:BATCH_SIZE])  # Wrap around, for uniform sampling.
        noise_count = NOISE_OFFSETS + rows.shape[1] * BATCH_SIZE
        self.inputs = np.array(rows[order].T, dtype=np.float32, order="C")
        self.targets = np.array(loss.targets[:, order], dtype=np.float32, order="C")
        self.noise = np.float32(noise) * rng.standard_normal(noise_count, np.float32)
        self.mixup_fractions = np.linspace(0, mixing, BATCH_SIZE, dtype=np.float32)
        self.uses_softmax, self.rng = not loss.is_quadratic, rng


def train_weights(
    network: MLPWeights,
    batches: BatchSource,
    rates: Array,
    *,
    l1: Array | float = 0.0,
    l2: float = 0.0,
    connection_mask: Array | None = None,
    frozen: Array | bool = False,
    train_gains: bool = False,
) -> tuple[Array, Array, float]:
    """Take one step for each of `rates`, on the log-loss or half the squared error.

    Only the weights in `connection_mask` exist; the default is the non-zero weights. Return the
    means over the steps of each weight's gradient, of its square, and of the squared output error.
    """
    shape = network.weights.shape
    connection_mask = network.weights != 0 if connection_mask is None else connection_mask
    units, sources = np.nonzero(connection_mask)
    n_starts = batches.inputs.shape[1] - BATCH_SIZE
    weights = network.weights[connection_mask]
    sums = np.zeros((2, len(weights)), np.float32)
    error = run_adam(
        (batches.inputs, batches.targets, batches.noise, batches.mixup_fractions),
        batches.rng.integers([n_starts, n_starts, NOISE_OFFSETS], size=(len(rates), 3), dtype="u4"),
        rates.astype(np.float32),
        np.flatnonzero(connection_mask[:, : network.n_inputs].any(axis=0)).astype("u4"),
        units.searchsorted(np.arange(shape[0] + 1)).astype("u4"),
        sources.astype("u4"),
        (weights, network.bias, network.gains),
        (l1 * ~network.protected)[connection_mask].astype(np.float32),
        np.float32(l2),
        (~np.broadcast_to(frozen, shape)[connection_mask]).astype(np.float32),
        train_gains,
        ACTIVATIONS.index(network.activation),
        batches.uses_softmax,
        sums,
    )
    network.weights[connection_mask] = weights
    means = np.zeros((2, *shape), np.float32)
    means[:, connection_mask] = sums / len(rates)
    return means[0], means[1], error / len(rates)
