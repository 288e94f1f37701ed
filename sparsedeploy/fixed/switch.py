"""A quantized clusterwise model: its gate, its experts and their mixture."""

from dataclasses import dataclass

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.fixed.dense import IntDense, LayerFormat
from sparsedeploy.fixed.density import IntQuadratic, bound_weight_error, quantize_quadratic
from sparsedeploy.fixed.parameters import QuantizationParameters
from sparsedeploy.fixed.scales import quantize_dense
from sparsedeploy.fixed.softmax import Softmax, build_softmax
from sparsedeploy.network.layers import Dense, Rule, Switch


@dataclass(frozen=True, eq=False)
class IntSwitch:
    """The gate's logits represent `logit_scale * logit`. All experts have the same output scales.

    `input_error` bounds the rounding error of each input, in units of its scale.
    """

    gate: IntDense | IntQuadratic
    logit_scale: float
    experts: tuple[IntDense, ...]
    rule: Rule
    mean_input: Array
    input_error: Array

    @property
    def softmax(self) -> Softmax:
        return build_softmax(self.logit_scale)

    def __call__(self, x: Array) -> Array:
        logits = self.gate(x)
        expert_outputs = np.stack([expert(x) for expert in self.experts], axis=1)
        if self.rule == "hard":
            return expert_outputs[np.arange(len(x)), logits.argmax(axis=1)]
        return np.einsum("nk,nkq->nq", self.softmax(logits), expert_outputs) >> 15

    def find_near_ties(self, x: Array, logits: Array) -> Array:
        """Return the mask of rows whose margin in the float `logits` is within the error bound."""
        if isinstance(gate := self.gate, IntDense):
            propagated_error = self.input_error @ np.abs(gate.weights) / np.exp2(gate.shift)
            error = propagated_error + bound_weight_error(gate, x - self.mean_input)
        else:
            error = gate.bound_rounding_error(x, self.input_error)
        error = error * self.logit_scale
        best_lower_bound = (logits - error).max(axis=1, keepdims=True)
        return (logits + error >= best_lower_bound).sum(axis=1) > 1


def quantize_switch(
    switch: Switch,
    source: QuantizationParameters,
    mean: Array,
    error: Array,
    formats: tuple[LayerFormat, ...],
) -> tuple[IntSwitch, QuantizationParameters]:
    """`mean` and `error` are the inputs' mean and error bound, in standardized units."""
    gate_format, expert_format = formats
    gate: IntDense | IntQuadratic
    if isinstance(switch.gate, Dense):
        groups = np.zeros(len(switch.experts), dtype=int)
        gate, logits = quantize_dense(switch.gate, source, mean, gate_format, groups=groups)
        logit_scale = float(logits.scale[0])
    else:
        gate, logit_scale = quantize_quadratic(switch.gate, source)

    width, stacked = switch.n_outputs, switch.stacked_experts
    groups = np.arange(stacked.n_outputs) % width
    offset = stacked(mean[None]).reshape(-1, width).mean(axis=0)
    centered = Dense(stacked.weights, stacked.bias - offset[groups])
    layer, outputs = quantize_dense(centered, source, mean, expert_format, groups=groups)
    experts = tuple(
        layer.take_units(start, start + width) for start in range(0, len(groups), width)
    )
    bound = outputs.bound.reshape(-1, width).max(axis=0)
    mean_input = (mean - source.offset) / source.scale
    fixed = IntSwitch(gate, logit_scale, experts, switch.rule, mean_input, error / source.scale)
    return fixed, QuantizationParameters(outputs.scale[:width], offset, bound)
