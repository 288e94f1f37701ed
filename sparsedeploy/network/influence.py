"""The formula of each feature, and the sensitivity of a network's outputs to it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.network.heads import AnomalyHead, Head, RegressionHead
from sparsedeploy.network.layers import Dense
from sparsedeploy.network.model import Network
from sparsedeploy.network.preprocessing.base import Origin

PROBE_COUNT = 256
# If a slope's mean is below this fraction of its root mean square, about 30% of the rows have the
# opposite sign.
MIN_MEAN_TO_RMS = 0.5


def trace_feature_origins(network: Network) -> list[Origin]:
    """Return the formula and the inputs of each feature of the first layer."""
    traced = [Origin((name,), name) for name in network.inputs]
    for step in network.preprocessing:
        traced = step.trace_origins(traced)
    return traced


@dataclass(frozen=True, eq=False)
class Gradients:
    """The gradient of each output per standard deviation of each feature: (features, outputs).

    `mean` is its mean and `rms` its root mean square, over seeded rows with the training moments.
    Sums of weights would not measure it, since the large weights of an ELM mostly cancel.
    """

    mean: Array
    rms: Array

    @property
    def directions(self) -> Array:
        """Each is positive, negative, mixed or none."""
        threshold = MIN_MEAN_TO_RMS * self.rms
        cases = [self.mean > threshold, self.mean < -threshold, self.rms > 0]
        return np.select(cases, ["positive", "negative", "mixed"], "none")


class Readout(NamedTuple):
    """The identifiable outputs of a head, which are the last layer's outputs @ `contrasts`.

    `scales` are the divisors that standardize them: 1 for logits and logarithms.
    """

    names: list[str]
    contrasts: Array
    scales: Array | float = 1.0


def get_readout(head: Head) -> Readout:
    names, identity = list(head.outputs), np.eye(len(head.outputs))
    match head:
        case RegressionHead(log=True):
            return Readout([f"ln({name})" for name in names], identity)
        case RegressionHead():
            return Readout(names, identity, np.where(head.spread > 0, head.spread, 1))
        case AnomalyHead():
            return Readout(names[1:], np.eye(len(head.sources)))
    # Softmax is invariant to a common shift. Two classes therefore give the log odds of the
    # positive class, and more give logits that sum to zero.
    contrasts, positive = identity - 1 / len(names), int(head.positive != 0)
    if len(names) == 2:
        return Readout([names[positive]], 2 * contrasts[:, [positive]])
    return Readout(names, contrasts)


def get_readout_names(network: Network) -> list[str]:
    return get_readout(network.head).names


def get_output_scales(network: Network) -> Array | float:
    return get_readout(network.head).scales


def list_layer_chains(network: Network) -> list[list[Dense]]:
    """Return the layers of each cluster's model, or of the only one, with identifiable outputs."""
    contrasts, switch = get_readout(network.head).contrasts, network.switch
    chains = [[expert] for expert in switch.experts] if switch else [network.dense_layers]
    return [
        [*hidden, Dense(last.weights @ contrasts, last.bias @ contrasts)]
        for *hidden, last in chains
    ]


def estimate_gradients(network: Network, layers: Sequence[Dense]) -> Gradients:
    features = network.features
    if not network.head.has_linear_scores:  # A norm grows with a deviation to either side.
        slopes = np.sqrt(np.square(layers[0].weights).mean(axis=1, keepdims=True))
        return Gradients(0 * slopes, slopes * (features.spread / features.scale)[:, None])
    shape = (PROBE_COUNT if len(layers) > 1 else 1, features.n_inputs)
    noise = np.random.RandomState(0).standard_normal(shape)
    values = features.standardize(features.mean + features.spread * noise)
    derivatives = []
    for layer in layers[:-1]:
        values = layer(values)
        derivatives.append(layer.compute_derivatives(values))

    mean, size = np.empty((2, features.n_inputs, layers[-1].n_outputs))
    for output, gradient in enumerate(layers[-1].weights.T):
        for layer, derivative in reversed(list(zip(layers, derivatives, strict=False))):
            gradient = (gradient * derivative) @ layer.weights.T
        gradient = np.atleast_2d(gradient) * features.spread / features.scale
        mean[:, output] = gradient.mean(axis=0)
        size[:, output] = np.sqrt(np.square(gradient).mean(axis=0))
    return Gradients(mean, size)


def compute_importances(network: Network, slopes: Sequence[Gradients]) -> Array:
    """Return each feature's fraction of the gradient norms; 0 if no layer reads the feature."""
    sizes = np.hstack([model.rms / get_output_scales(network) for model in slopes])
    norms = np.linalg.norm(sizes, axis=1)
    return norms / (norms.sum() or 1)


def rank_inputs(network: Network) -> list[tuple[str, float]]:
    """Return the inputs by descending importance. A feature's is split equally among its inputs."""
    totals = dict.fromkeys(network.inputs, 0.0)
    slopes = [estimate_gradients(network, layers) for layers in list_layer_chains(network)]
    importances = compute_importances(network, slopes)
    for origin, importance in zip(trace_feature_origins(network), importances, strict=True):
        for name in origin.inputs:
            totals[name] += float(importance) / len(origin.inputs)
    return sorted(totals.items(), key=lambda pair: -pair[1])
