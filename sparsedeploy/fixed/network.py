"""A whole network in integers, built from a quantization plan."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.fixed.adapter import IntAdapter, get_min_score_scale, quantize_adapter
from sparsedeploy.fixed.dense import FormatOverflowError, IntDense, LayerFormat
from sparsedeploy.fixed.encoder import Encoder, ScalePolicy, compute_input_scales, design_encoder
from sparsedeploy.fixed.heads import IntHead, get_integer_form
from sparsedeploy.fixed.interval import IntInterval, quantize_interval
from sparsedeploy.fixed.novelty import IntNoveltyDetector, quantize_novelty_detector
from sparsedeploy.fixed.parameters import QuantizationParameters
from sparsedeploy.fixed.preprocessing.steps import quantize_pipeline
from sparsedeploy.fixed.probes import generate_typical_rows
from sparsedeploy.fixed.rounding import round_with_error_feedback
from sparsedeploy.fixed.scales import RequantizationConfig, quantize_dense
from sparsedeploy.fixed.stream import IntStream, design_stream
from sparsedeploy.fixed.switch import IntSwitch, quantize_switch
from sparsedeploy.network.calibration import Headroom
from sparsedeploy.network.model import Network
from sparsedeploy.network.preprocessing.base import ValueType
from sparsedeploy.network.preprocessing.ranges import FLOAT32_ROUNDING, Ranges

# Why the tolerance should hold: a bound over the training ranges, or the rows it was met on.
ToleranceEvidence = Literal["proved", "training rows", "given rows", "synthetic rows"]

_DENSE_FRACTION = 0.9  # joint rounding would fill in the zeros of a sparser layer


@dataclass(frozen=True)
class QuantizationPlan:
    """All the choices that `quantize` makes. With the model, it determines the integers.

    `formats` has one entry for each dense layer, or one for a gate and one for its experts. The
    first gives the width of the inputs. `knot_spacing` may be `POLYNOMIAL_SPACING`.
    """

    headroom: Headroom
    steps: ScalePolicy
    formats: tuple[LayerFormat, ...]
    knot_spacing: Annotated[float, msgspec.Meta(ge=0, le=1)]

    @property
    def input_bits(self) -> int:
        return 32 if self.formats[0].input_bits == 32 else 16

    def with_format(self, index: int, layer_format: LayerFormat) -> QuantizationPlan:
        formats = (*self.formats[:index], layer_format, *self.formats[index + 1 :])
        return replace(self, formats=formats)

    def to_json(self) -> dict[str, Any]:
        return dict(msgspec.json.decode(msgspec.json.encode(self)))

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> QuantizationPlan:
        """Raises ValueError if it is not a plan."""
        return msgspec.convert(entry, cls)


@dataclass(frozen=True, eq=False)
class IntNetwork:
    """`inputs` quantizes the first layer's inputs, in standardized units, and `scores` the last
    layer's outputs: logits, responses or their logarithms.

    `input_error` bounds each input's error within the training ranges, where a bound is known.
    """

    source: Network
    plan: QuantizationPlan
    encoder: Encoder | IntStream
    inputs: QuantizationParameters
    input_error: Array
    layers: tuple[IntDense | IntSwitch, ...]
    scores: QuantizationParameters
    evidence: ToleranceEvidence = "synthetic rows"
    max_error: Array | None = None  # The export's tolerance, which widens its prediction intervals.

    @cached_property
    def interval(self) -> IntInterval | None:
        return quantize_interval(self.source, self.scores, self.max_error)

    @property
    def switch(self) -> IntSwitch | None:
        return self.layers[0] if isinstance(self.layers[0], IntSwitch) else None

    @cached_property
    def head(self) -> IntHead:
        return get_integer_form(self.source.head)(self.source, self.scores)

    @cached_property
    def guard(self) -> IntNoveltyDetector | None:
        return quantize_novelty_detector(self.source, self.inputs, self.scores)

    @cached_property
    def adapter(self) -> IntAdapter | None:
        return quantize_adapter(self.source, self.inputs, self.scores, self.guard)


class IntNetworkBuilder:
    """Builds one network for any number of plans, sharing what does not depend on the plan."""

    def __init__(self, network: Network) -> None:
        self.network, steps = network, network.preprocessing
        self.format_count = 2 if network.switch else len(network.layers)
        # Integers that reach the last step are rescaled directly, without conversion to floats.
        is_direct = len(steps) > 1 and steps[-2].output_type is ValueType.INT32
        self.preprocessing = None if is_direct else quantize_pipeline(steps)
        # The mean inputs of each layer, and the derivatives of each hidden layer's activations.
        self.means, self.slopes = [network.features(network.features.mean[None])[0]], []
        if hidden := network.dense_layers[:-1]:
            values = network.features(generate_typical_rows(network.without_preprocessing, seed=1))
            for layer in hidden:
                values = layer(values)
                self.means.append(values.mean(axis=0))
                self.slopes.append(layer.compute_derivatives(values))

    def __call__(self, plan: QuantizationPlan) -> IntNetwork:
        """Raise FormatOverflowError if a layer does not fit its format."""
        if len(plan.formats) != self.format_count:
            raise FormatOverflowError
        encoder, inputs, error = self._quantize_inputs(plan)
        layers: tuple[IntDense | IntSwitch, ...]
        if switch := self.network.switch:
            layer, scores = quantize_switch(switch, inputs, self.means[0], error, plan.formats)
            layers = (layer,)
        else:
            layers, scores = self._quantize_layers(plan, inputs)
        if self.preprocessing:
            error = error + self.preprocessing.error / self.network.features.scale
        return IntNetwork(self.network, plan, encoder, inputs, error, layers, scores)

    def _quantize_inputs(
        self, plan: QuantizationPlan
    ) -> tuple[Encoder | IntStream, QuantizationParameters, Array]:
        """Return the encoder, and its outputs' quantization and rounding error, standardized."""
        features = self.network.features
        ranges = Ranges.from_features(features, plan.headroom)
        scales = compute_input_scales(features, ranges, plan.steps)
        encoder: Encoder | IntStream
        if self.preprocessing:
            encoder = design_encoder(self.preprocessing, features, ranges, plan.input_bits, scales)
            error = encoder.error + FLOAT32_ROUNDING * np.maximum(-features.low, features.high)
        else:
            assert self.network.windows
            encoder, scales = design_stream(
                self.network.windows, ranges, scales, plan.steps != "free"
            )
            error = encoder.raw.scale

        # An integer gain makes the scale differ from the nominal one. If scales need exact ratios,
        # use the nominal ones, with offsets that make the error zero at the training mean.
        raw = encoder.raw
        scales = raw.scale if plan.steps == "free" or raw.bits == 32 else scales
        offset = features.mean - (features.mean - raw.offset) * scales / raw.scale - features.center
        max_distance = np.maximum(features.high - features.mean, features.mean - features.low)
        error = error + np.abs(scales / raw.scale - 1) * (max_distance + error)
        # A stream may use only part of the inputs' type, but an adapter can shift to all of it.
        bound = np.full_like(raw.bound, 2 ** (raw.bits - 1)) if self.network.adapter else raw.bound
        inputs = QuantizationParameters(scales / features.scale, offset / features.scale, bound)
        return encoder, inputs, error / features.scale

    def _quantize_layers(
        self, plan: QuantizationPlan, inputs: QuantizationParameters
    ) -> tuple[tuple[IntDense, ...], QuantizationParameters]:
        *hidden, last = self.network.dense_layers
        layers = []
        for index, layer in enumerate(hidden):
            is_dense = layer.n_weights > _DENSE_FRACTION * layer.weights.size
            rounder = partial(self._round_jointly, index) if is_dense else None
            config = RequantizationConfig(
                plan.formats[index + 1].input_bits, plan.knot_spacing, rounder
            )
            fixed, inputs = quantize_dense(
                layer, inputs, self.means[index], plan.formats[index], config
            )
            layers.append(fixed)

        if get_integer_form(self.network.head).has_common_scale:
            groups, offset = np.zeros(last.n_outputs, dtype=int), np.zeros(last.n_outputs)
        else:
            groups, offset = None, last(self.means[-1][None])[0]
        last = replace(last, bias=last.bias - offset)
        min_scale = get_min_score_scale(self.network.adapter, inputs)
        fixed, scores = quantize_dense(
            last, inputs, self.means[-1], plan.formats[-1], groups=groups, min_scale=min_scale
        )
        return (*layers, fixed), replace(scores, offset=offset)

    def _round_jointly(self, index: int, weights: Array, scales: Array) -> Array:
        next_weights = self.network.dense_layers[index + 1].weights * scales[:, None]
        return round_with_error_feedback(weights, self.slopes[index], next_weights)
