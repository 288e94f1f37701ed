"""Gradual pruning with regrowth: one training run that visits each size in decreasing order."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.pruned_mlp.backprop import BatchSource, MLPWeights, train_weights

# The weight counts of the schedule; consecutive sizes have a ratio of about 0.85.
PRUNING_SIZES = tuple(np.unique(np.geomspace(1, 1200, 45).round().astype(int))[::-1].tolist())
COARSE_KEEP_FRACTION = 0.7  # The fraction retained per step above those sizes.
LEARNING_RATE = 0.02  # High, because only a few hundred steps follow each pruning step.
REGROWTH_FRACTION = 0.2  # Slightly above the pruned fraction, so any pruned weight can be replaced.
PROBE_STEPS = 32  # The batches over which a pruned weight's gradient is averaged.
ROUNDING_STAGES = (0.3, 0.4, 0.5, 0.6, 1.0)  # Fractions of the weights not yet rounded.
EXPONENTS = (-4, 2)  # Seven powers of two, which fit in int8 with one scale.
# The L1 strength is `l1 * sqrt(L1_SIZES[0] / max(weight count, L1_SIZES[1]))`.
L1_SIZES = (300, 30)


@dataclass(eq=False)
class Pruner:
    """Trains and prunes `network` in place, with `steps` Adam steps after each change.

    `l1` is the strength at L1_SIZES[0] weights. An input costs `input_price` weights. With
    `regrow`, pruned weights can be restored.
    """

    network: MLPWeights
    batches: BatchSource
    steps: int = 400
    l1: float = 3e-4
    l2: float = 1e-4
    input_price: float = 0.0
    max_inputs: int | None = None
    regrow: bool = True

    def prune_gradually(self) -> Iterator[tuple[int, float]]:
        """Yield each size of the schedule and its squared error, once the network is that small."""
        network, allowed = self.network, self.network.weights != 0
        self._train_with_l1(2 * self.steps)
        n_covariates = int(network.protected.any(axis=0).sum())
        max_inputs = max(self.max_inputs or network.n_inputs, n_covariates)
        while np.count_nonzero(network.input_fan_out) > max_inputs:
            self._prune_inputs(max_inputs)
            allowed[:, : network.n_inputs] &= network.input_fan_out > 0
            self._train_with_l1(self.steps // 2)
        max_size = max(PRUNING_SIZES[0], network.protected.sum())
        while network.n_weights * COARSE_KEEP_FRACTION > max_size:
            self._prune_to_size(int(network.n_weights * COARSE_KEEP_FRACTION))
        for size in PRUNING_SIZES:
            if size < network.n_weights:
                if self.regrow:
                    self._regrow_weights(allowed)
                self._prune_to_size(size)
            yield size, self._error

    def fine_tune_weights(self, network: MLPWeights) -> MLPWeights:
        """Return a copy trained with a rate that decays to 0, without the L1 penalty."""
        network, rates = deepcopy(network), np.linspace(LEARNING_RATE / 2, 0, 2 * self.steps)
        train_weights(network, self.batches, rates, l2=self.l2)
        return network

    def round_to_powers_of_two(self, network: MLPWeights) -> MLPWeights:
        """Return a copy whose weights are powers of two, so a shift replaces each multiplication.

        The largest are rounded first; the other weights, biases and input gains are then retrained.
        """
        network = deepcopy(network)
        weights, frozen = network.weights, network.weights == 0
        rates = np.linspace(0.6 * LEARNING_RATE, 0, self.steps // 2)
        for fraction in ROUNDING_STAGES:
            magnitudes = np.abs(weights)
            if frozen.all():
                break
            selected = ~frozen & (magnitudes >= np.quantile(magnitudes[~frozen], 1 - fraction))
            exponents = np.log2(magnitudes[selected] + 1e-9).round()
            retained = (exponents >= EXPONENTS[0] - 1) | network.protected[selected]
            powers = np.exp2(exponents.clip(*EXPONENTS)) * retained
            weights[selected] = np.sign(weights[selected]) * powers
            network.remove_disconnected_units()
            frozen |= selected | (weights == 0)
            train_weights(network, self.batches, rates, l2=self.l2, frozen=frozen, train_gains=True)
        return network

    def _train_with_l1(self, steps: int) -> None:
        """Train, and record the error and each weight's saliency.

        The saliency is the loss increase from removing a weight, by the diagonal empirical Fisher.
        """
        network, costs = self.network, self._compute_weight_costs()
        mean_cost = costs[network.weights.any(axis=0)].mean() if network.n_weights else 1
        growth = np.sqrt(L1_SIZES[0] / max(network.n_weights, L1_SIZES[1]))
        l1 = self.l1 * growth * costs / mean_cost
        rates = np.linspace(LEARNING_RATE, 0.3 * LEARNING_RATE, steps)
        _, curvature, self._error = train_weights(network, self.batches, rates, l1=l1, l2=self.l2)
        self._saliency = np.where(network.protected, np.inf, network.weights**2 * curvature)

    def _compute_weight_costs(self, added_fan_out: int = 0) -> Array:
        """Return the cost per weight of each source: `1 + input_price / fan_out` for an input."""
        fan_out = np.maximum(self.network.input_fan_out + added_fan_out, 1)
        return np.append(1 + self.input_price / fan_out, np.ones(self.network.n_hidden))

    def _prune_to_size(self, size: int) -> None:
        """Remove the weights of the lowest saliency per unit of cost, and retrain."""
        network, indices = self.network, np.flatnonzero(self.network.weights)
        importance = (self._saliency / self._compute_weight_costs()).flat[indices]
        size = max(size, int(network.protected.sum()))
        network.weights.flat[indices[np.argsort(-importance, kind="stable")[size:]]] = 0
        network.remove_disconnected_units()
        self._train_with_l1(self.steps)

    def _regrow_weights(self, allowed: Array) -> None:
        """Restore the active units' weights of the highest gradient signal-to-noise; retrain."""
        network, mask, rates = self.network, allowed.copy(), np.zeros(PROBE_STEPS)
        active = network.weights[:, network.n_inputs :].any(axis=0)
        mask[: network.n_hidden] &= active[:, None]
        mask[:, network.n_inputs :] &= active
        gradient, curvature, _ = train_weights(network, self.batches, rates, connection_mask=mask)
        scores = gradient**2 / (curvature + 1e-20) / self._compute_weight_costs(added_fan_out=1)
        indices = np.flatnonzero(mask & (network.weights == 0))
        count = int(np.ceil(REGROWTH_FRACTION * network.n_weights))
        indices = indices[np.argsort(-scores.flat[indices], kind="stable")[:count]]
        network.weights.flat[indices] = -1e-3 * np.sign(gradient.flat[indices])
        self._train_with_l1(self.steps)

    def _prune_inputs(self, max_inputs: int) -> None:
        """Remove a fraction of the inputs above `max_inputs`; the caller retrains between calls."""
        used = np.flatnonzero(self.network.input_fan_out)
        importance = self._saliency.sum(axis=0)[used]
        count = max_inputs + int(COARSE_KEEP_FRACTION * (len(used) - max_inputs))
        self.network.weights[:, used[np.argsort(-importance, kind="stable")[count:]]] = 0
        self.network.remove_disconnected_units()
