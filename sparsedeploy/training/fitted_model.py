"""Models of a preprocessed design matrix: averaging them, and converting one to a Network.

A search fits thousands of models and returns one, so they remain plain layers until needed.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.preprocessors.base import FittedPreprocessor
from sparsedeploy.estimators.training_set import TrainingSet
from sparsedeploy.network.adapter import Adapter
from sparsedeploy.network.compaction import compact
from sparsedeploy.network.heads import ClassificationHead, RegressionHead
from sparsedeploy.network.layers import Dense, Layer, Quadratic, Switch, apply_layers
from sparsedeploy.network.model import Network
from sparsedeploy.network.preprocessing.features import Features
from sparsedeploy.network.training import Training

ABSENT_CLASS_LOGIT = -30.0


@dataclass(frozen=True, eq=False)
class FittedModel:
    """`scaling`, if any, selects and rescales columns of the design for the first layer."""

    name: str
    layers: tuple[Layer, ...]
    scaling: Features | None = None
    training: Training = field(default_factory=lambda: Training())
    adapter: Adapter | None = None

    def __call__(self, design: Array) -> Array:
        if self.scaling:
            design = self.scaling(design[:, list(self.scaling.positions)])
        return apply_layers(self.layers, design)

    def predict_held_out(self, design: Array, held_out: TrainingSet) -> Array:
        """Return the outputs by which the model is selected, for the design of `held_out`."""
        return self(design)

    @property
    def activation(self) -> str | None:
        """The hidden activation: "identity" for a linear model, and None for a switch."""
        return self.layers[0].activation if isinstance(self.layers[0], Dense) else None

    @property
    def has_inputs(self) -> bool:
        return all(layer.n_weights for layer in self.layers)

    @cached_property
    def sparsity_pattern(self) -> Hashable:
        """Equal for the models of one design that differ only in their nonzero weights' values."""
        masks = (
            np.packbits(layer.weights != 0).tobytes() if isinstance(layer, Dense) else layer
            for layer in self.layers
        )
        return self.name, self.activation, self.scaling, *masks

    def expand_outputs(self, mask: Array) -> FittedModel:
        """Add a constant logit for each class outside `mask`, which the training rows lacked."""
        *hidden, last_layer = self.layers
        if mask.all() or not isinstance(last_layer, Dense):
            return self
        weights = np.zeros((last_layer.n_inputs, len(mask)))
        bias = np.full(len(mask), ABSENT_CLASS_LOGIT)
        weights[:, mask], bias[mask] = last_layer.weights, last_layer.bias
        return replace(self, layers=(*hidden, Dense(weights, bias)))


def build_network(
    preprocessing: FittedPreprocessor, model: FittedModel, head: ClassificationHead | RegressionHead
) -> Network:
    """Return the compacted network from raw inputs to the outputs of `head`."""
    *steps, features = preprocessing.steps
    assert isinstance(features, Features)
    first_layer, center, scale = _expand_first_layer(model)
    if preprocessing.linear_map is None:  # Leave the weights unchanged: powers of two are cheap.
        center, scale = features.center + center * features.scale, features.scale * scale
        features = replace(features, center=center, scale=scale)
    else:
        first_layer = prepend_affine(
            first_layer,
            preprocessing.linear_map.weights / scale,
            (preprocessing.linear_map.bias - center) / scale,
        )
    training = model.training | {"model": model.name}
    layers = (first_layer, *model.layers[1:])
    return compact(Network((*steps, features), layers, head, training, adapter=model.adapter))


def average_models(models: Sequence[FittedModel]) -> FittedModel:
    """Return one model whose outputs are the mean of the models' outputs.

    Hidden units, which must share an activation, are concatenated. Linear terms are summed.
    """
    if len(models) == 1:
        return models[0]
    linear, bias, hidden_layers, readouts = np.zeros(()), np.zeros(()), [], []
    for model in models:
        first_layer, center, scale = _expand_first_layer(model)
        last_layer = model.layers[-1]
        assert isinstance(first_layer, Dense) and isinstance(last_layer, Dense)
        weights = first_layer.weights / scale[:, None]
        offsets, count = first_layer.bias - center @ weights, 0
        readout = np.eye(first_layer.n_outputs) / len(models)
        if len(model.layers) > 1:
            readout, count = last_layer.weights / len(models), first_layer.n_activated
            bias = bias + last_layer.bias / len(models)
            hidden_layers.append(Dense(weights[:, :count], offsets[:count], first_layer.activation))
            readouts.append(readout[:count])
        linear = linear + weights[:, count:] @ readout[count:]
        bias = bias + offsets[count:] @ readout[count:]

    *other_names, name = dict.fromkeys(model.name for model in models)
    name = f"average of {', '.join(other_names)} and {name}" if other_names else name
    linear_layer = Dense(linear, bias)
    if not hidden_layers:
        return FittedModel(name, (linear_layer,))
    width = linear_layer.n_outputs
    hidden = Dense(
        np.hstack([*(layer.weights for layer in hidden_layers), linear_layer.weights]),
        np.hstack([*(layer.bias for layer in hidden_layers), np.zeros(width)]),
        hidden_layers[0].activation,
        width,
    )
    return FittedModel(
        name, (hidden, Dense(np.vstack([*readouts, np.eye(width)]), linear_layer.bias))
    )


def _expand_first_layer(model: FittedModel) -> tuple[Layer, Array, Array]:
    """Return the first layer on all design columns, and each column's center and scale."""
    first_layer, scaling = model.layers[0], model.scaling
    width = scaling.width if scaling else first_layer.n_inputs
    center, scale = np.zeros(width), np.ones(width)
    if scaling:
        indices = list(scaling.positions)
        center[indices], scale[indices] = scaling.center, scaling.scale
        if isinstance(first_layer, Dense):  # A switch already takes every column.
            weights = np.zeros((width, first_layer.n_outputs))
            weights[indices] = first_layer.weights
            first_layer = replace(first_layer, weights=weights)
    return first_layer, center, scale


def prepend_affine(layer: Layer, weights: Array, bias: Array) -> Layer:
    """Return the layer that computes `layer(x @ weights + bias)` from x."""

    def compose_layer(part: Dense | Quadratic) -> Dense:
        assert isinstance(part, Dense)
        return replace(part, weights=weights @ part.weights, bias=part.bias + bias @ part.weights)

    if isinstance(layer, Dense):
        return compose_layer(layer)
    return Switch(compose_layer(layer.gate), tuple(map(compose_layer, layer.experts)), layer.rule)
