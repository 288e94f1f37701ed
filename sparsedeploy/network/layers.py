"""The three kinds of layer, evaluated in float64 on rows of standardised inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from sparsedeploy.arrays import Array, set_array
from sparsedeploy.errors import require

Activation = Literal["identity", "relu", "sigmoid", "tanh"]
Rule = Literal["hard", "soft"]


def apply_activation(values: Array, activation: Activation) -> Array:
    """Apply the activation in place."""
    if activation == "relu":
        np.maximum(values, 0, out=values)
    elif activation == "tanh":
        np.tanh(values, out=values)
    elif activation == "sigmoid":
        np.negative(values, out=values)
        with np.errstate(over="ignore"):
            np.exp(values, out=values)
        values += 1
        np.reciprocal(values, out=values)
    return values


def compute_softmax(logits: Array) -> Array:
    by_class = np.array(logits.T, order="C")  # NumPy reduces a short last axis slowly
    by_class -= by_class.max(axis=0)
    np.exp(by_class, out=by_class)
    by_class /= by_class.sum(axis=0)
    return by_class.T


@dataclass(frozen=True, eq=False)
class Dense:
    """`activation(x @ weights + bias)`, with weights of shape (inputs, units), often mostly zero.

    The last `n_linear` units skip the activation. One with a single weight of 1 is a direct link
    from an input to the next layer.
    """

    TAG = "dense"

    weights: Array
    bias: Array
    activation: Activation = "identity"
    n_linear: int = 0

    def __post_init__(self) -> None:
        set_array(self, "bias", (None,))
        set_array(self, "weights", (None, len(self.bias)))
        require(self.activation in get_args(Activation), f"unknown activation {self.activation!r}")
        require(
            type(self.n_linear) is int and 0 <= self.n_linear <= self.n_outputs,
            f"n_linear is {self.n_linear!r}, but must be an integer from 0 to {self.n_outputs}",
        )

    @property
    def n_inputs(self) -> int:
        return self.weights.shape[0]

    @property
    def n_outputs(self) -> int:
        return self.weights.shape[1]

    @property
    def n_activated(self) -> int:
        return self.n_outputs - self.n_linear

    @property
    def n_weights(self) -> int:
        return int(np.count_nonzero(self.weights))

    def get_used_inputs(self) -> Array:
        return np.count_nonzero(self.weights, axis=1) > 0

    def take_inputs(self, keep: Array) -> Dense:
        return Dense(self.weights[keep], self.bias, self.activation, self.n_linear)

    def __call__(self, x: Array) -> Array:
        sums = x @ self.weights
        sums += self.bias
        apply_activation(sums[:, : self.n_activated], self.activation)
        return sums

    def compute_derivatives(self, outputs: Array) -> Array:
        """The derivative of each unit's activation, from the layer's outputs."""
        slopes, activated = np.ones_like(outputs), outputs[:, : self.n_activated]
        if self.activation == "relu":
            slopes[:, : self.n_activated] = activated > 0
        elif self.activation == "tanh":
            slopes[:, : self.n_activated] = 1 - activated**2
        elif self.activation == "sigmoid":
            slopes[:, : self.n_activated] = activated * (1 - activated)
        return slopes


@dataclass(frozen=True, eq=False)
class Quadratic:
    """Log-densities of low-rank-plus-diagonal Gaussians, one for each cluster k:

    `bias[k] - sum(precisions[k] * d**2) / 2 + sum((projections[k] @ d)**2) / 2`, `d = x - means[k]`

    `projections` is (clusters, rank, inputs); a cluster of lower rank pads with rows of zeros.
    """

    TAG = "quadratic"

    means: Array
    precisions: Array
    projections: Array
    bias: Array

    def __post_init__(self) -> None:
        set_array(self, "bias", (None,))
        set_array(self, "means", (self.n_outputs, None))
        set_array(self, "precisions", self.means.shape)
        set_array(self, "projections", (self.n_outputs, None, self.n_inputs))
        require((self.precisions >= 0).all(), "precisions holds a negative value")

    @property
    def n_inputs(self) -> int:
        return self.means.shape[1]

    @property
    def n_outputs(self) -> int:
        return len(self.bias)

    @property
    def n_weights(self) -> int:
        return int(np.count_nonzero(self.precisions) + np.count_nonzero(self.projections))

    def get_used_inputs(self) -> Array:
        return self.precisions.sum(axis=0) + np.abs(self.projections).sum(axis=(0, 1)) > 0

    def take_inputs(self, keep: Array) -> Quadratic:
        return Quadratic(
            self.means[:, keep], self.precisions[:, keep], self.projections[:, :, keep], self.bias
        )

    def __call__(self, x: Array) -> Array:
        scores = np.empty((len(x), self.n_outputs))
        for k, mean in enumerate(self.means):
            deviations = x - mean
            explained = np.square(deviations @ self.projections[k].T).sum(axis=1)
            scores[:, k] = self.bias[k] + (explained - deviations**2 @ self.precisions[k]) / 2
        return scores


@dataclass(frozen=True, eq=False)
class Switch:
    """A mixture of linear experts, whose gate gives one logit for each expert.

    The hard rule takes the most probable expert; the soft rule blends them by the gate's softmax.
    """

    TAG = "switch"

    gate: Dense | Quadratic
    experts: tuple[Dense, ...]
    rule: Rule = "hard"

    def __post_init__(self) -> None:
        require(self.rule in get_args(Rule), f"unknown rule {self.rule!r}")
        require(isinstance(self.gate, Dense | Quadratic), "a gate must be dense or quadratic")
        require(
            len(self.experts) == self.gate.n_outputs > 0,
            f"the gate has {self.gate.n_outputs} outputs for {len(self.experts)} experts",
        )
        require(all(isinstance(expert, Dense) for expert in self.experts), "experts must be dense")
        require(
            all(p.activation == "identity" for p in self.parts if isinstance(p, Dense)),
            "a gate and its experts take no activation",
        )
        require(
            all(e.weights.shape == (self.n_inputs, self.n_outputs) for e in self.experts),
            "the experts differ in shape from each other or from the gate",
        )

    @property
    def parts(self) -> tuple[Dense | Quadratic, ...]:
        return (self.gate, *self.experts)

    @property
    def stacked_experts(self) -> Dense:
        """One layer whose outputs are those of all experts, concatenated."""
        weights = np.hstack([expert.weights for expert in self.experts])
        return Dense(weights, np.hstack([expert.bias for expert in self.experts]))

    @property
    def n_inputs(self) -> int:
        return self.gate.n_inputs

    @property
    def n_outputs(self) -> int:
        return self.experts[0].n_outputs

    @property
    def n_weights(self) -> int:
        return sum(part.n_weights for part in self.parts)

    def get_used_inputs(self) -> Array:
        return np.logical_or.reduce([part.get_used_inputs() for part in self.parts])

    def take_inputs(self, keep: Array) -> Switch:
        experts = tuple(expert.take_inputs(keep) for expert in self.experts)
        return Switch(self.gate.take_inputs(keep), experts, self.rule)

    def __call__(self, x: Array) -> Array:
        return predict_mixture(self.experts, x, self.gate(x), soft=self.rule == "soft")


def predict_mixture(experts: Sequence[Dense], x: Array, logits: Array, *, soft: bool) -> Array:
    """Return the prediction of the argmax expert or, if `soft`, the softmax-weighted mean."""
    predictions = np.stack([expert(x) for expert in experts], axis=1)
    if soft:
        return np.einsum("nk,nkq->nq", compute_softmax(logits), predictions)
    return predictions[np.arange(len(x)), logits.argmax(axis=1)]


Layer = Dense | Switch


def apply_layers(layers: Sequence[Layer], rows: Array) -> Array:
    for layer in layers:
        rows = layer(rows)
    return rows
