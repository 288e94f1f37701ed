"""The candidate corrections of a model, and their selection by leave-one-out cross-validation.

Each keeps the first layer's sparsity pattern and adds no step, so the device does no more work.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import Any, Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.preprocessors.spectra import is_spectrum
from sparsedeploy.network.heads import Head
from sparsedeploy.network.layers import Dense, Layer, Switch, apply_layers
from sparsedeploy.network.model import Network
from sparsedeploy.network.preprocessing.features import Features
from sparsedeploy.training.transfer.alignment import align_scaling, fit_alignment

# Fractions of the mean diagonal of the standards' centred Gram matrix.
RIDGE_PENALTIES = (1, 1e-1, 1e-2, 1e-4)
PIECEWISE_WINDOW, PIECEWISE_PENALTIES = 11, (1, 1e-1, 1e-3)
MAX_FOLD_COUNT = 30  # With more standards, a fold holds out several.
MAX_SECTION_COUNT = 10  # Of the nested cross-validation, which fits once for each pair of them.
# A candidate's weight is prior * exp(-EVIDENCE_FACTOR * standards * held-out log-loss). With a
# factor of 1 or equal priors, ten noisy standards often favour a candidate that is worse than bias.
EVIDENCE_FACTOR, BIAS_PRIOR = 0.6, 10.0
MIN_RELATIVE_WEIGHT = 0.01  # Of the largest weight.


@dataclass(frozen=True, eq=False)
class Standards:
    """Samples on the new instrument, as the unscaled features `values`, with their row `weights`.

    `targets` are the last layer's expected outputs. Paired standards also have the first
    instrument's features, and its first layer's sums.
    """

    values: Array
    targets: Array
    weights: Array
    reference: Array | None = None
    reference_sums: Array | None = None

    allows_slope = allows_ridge = True

    def select_rows(self, rows: Array) -> Self:
        arrays: dict[str, Any] = {k: v[rows] for k, v in vars(self).items() if v is not None}
        return replace(self, **arrays)

    def fit_bias(self, outputs: Array) -> Array:
        """Return the offsets of `outputs` that minimize `compute_loss`."""
        return (self.targets - outputs).mean(axis=0)

    def compute_loss(self, outputs: Array) -> float:
        """Return the mean negative log-likelihood, here of normal errors."""
        return float(np.log(np.square(outputs - self.targets).mean(axis=0) + 1e-24).mean() / 2)

    def decode_targets(self, head: Head) -> Array:
        return head.decode_values(self.targets)


class LogitStandards(Standards):
    """The targets are logits, which a shift of all outputs does not change."""

    allows_slope = False

    def fit_bias(self, outputs: Array) -> Array:
        bias = super().fit_bias(outputs)
        return bias - bias[0]

    def compute_loss(self, outputs: Array) -> float:
        return super().compute_loss(outputs - (outputs - self.targets).mean(axis=1, keepdims=True))


class ClassStandards(Standards):
    """The targets are one-hot classes."""

    allows_slope = allows_ridge = False

    def fit_bias(self, outputs: Array) -> Array:
        weights = self.weights / self.weights.sum()

        def evaluate_offsets(offsets: Array) -> tuple[float, Array]:
            gradient = weights @ (softmax(outputs + offsets, axis=1) - self.targets)
            return self.compute_loss(outputs + offsets), gradient

        bias = minimize(evaluate_offsets, -weights @ outputs, jac=True).x
        return bias - bias[0]

    def compute_loss(self, outputs: Array) -> float:
        losses = -(self.targets * log_softmax(outputs, axis=1)).sum(axis=1)
        return float(np.average(losses, weights=self.weights))

    def decode_targets(self, head: Head) -> Array:
        return self.targets


type Correction = Callable[[Network, Standards], Network]


def select_correction(
    network: Network, standards: Standards, groups: Array
) -> tuple[Network, Array, dict[str, float]]:
    """Return the corrected network, its nested held-out outputs, and each candidate's weight in it.

    `network` takes features. A linear one averages the candidates, and any other takes the best.
    """
    candidates = list_corrections(network, standards)
    log_priors = np.log(BIAS_PRIOR) * (np.array(list(candidates)) == "bias")

    def predict_held_out(mask: Array) -> Array:
        """Return each candidate's outputs for the standards in `mask`, fitted to the others."""
        training = standards.select_rows(~mask)
        fits = (apply_corrections(network, stages, training) for stages in candidates.values())
        return np.array([_compute_outputs(fit, standards.values[mask]) for fit in fits])

    def compute_weights(outputs: Array, mask: Array) -> Array:
        losses = np.array(list(map(standards.select_rows(mask).compute_loss, outputs[:, mask])))
        weights = softmax(log_priors - EVIDENCE_FACTOR * len(np.unique(groups[mask])) * losses)
        if not _is_linear(network):
            return np.eye(len(weights))[weights.argmax()]
        weights *= weights >= MIN_RELATIVE_WEIGHT * weights.max()
        return weights / weights.sum()

    folds, sections = groups % MAX_FOLD_COUNT, groups % MAX_SECTION_COUNT
    outputs = np.empty((len(candidates), *standards.targets.shape))
    for fold in np.unique(folds):
        outputs[:, folds == fold] = predict_held_out(folds == fold)
    # The weights for a section come from fits without it. Holding out a pair serves both sections.
    inner_outputs, nested = np.zeros((sections.max() + 1, *outputs.shape)), outputs[0].copy()
    for pair in combinations(range(len(inner_outputs)), 2):
        mask = np.isin(sections, pair)
        inner_outputs[np.ix_(pair, range(len(candidates)), mask)] = predict_held_out(mask)
    for section, inner in enumerate(inner_outputs):
        mask = sections == section
        nested[mask] = np.tensordot(compute_weights(inner, ~mask), outputs[:, mask], 1)

    weights = compute_weights(outputs, groups >= 0)
    ranking = sorted(zip(candidates, weights.tolist(), strict=True), key=lambda item: -item[1])
    by_name = {name: weight for name, weight in ranking if weight}
    best, *others = (apply_corrections(network, candidates[name], standards) for name in by_name)
    if others:
        layers = [_convert_scaling(item, best.features) for item in (best, *others)]
        weights = np.array(list(by_name.values()))
        coefficients = np.tensordot(weights, [layer.weights for layer in layers], 1)
        best = replace(best, layers=(Dense(coefficients, weights @ [x.bias for x in layers]),))
    return best, nested, by_name


def list_corrections(network: Network, standards: Standards) -> dict[str, list[Correction]]:
    """Return each candidate's stages by its name, simplest first."""
    stages: list[Correction]
    offset, gain = partial(align_inputs, np.inf), partial(align_inputs, 0.0)
    is_linear = _is_linear(network)
    candidates: dict[str, list[Correction]] = {"none": [], "bias": [correct_bias]}
    if not is_linear:
        candidates["input offsets"] = [offset, correct_bias]
    candidates["input offsets and gains"] = [gain, correct_bias]
    if standards.allows_slope:
        candidates["slope and bias"] = [correct_slope, correct_bias]
    is_paired = standards.reference is not None
    for penalty in RIDGE_PENALTIES if standards.allows_ridge else ():
        if is_paired and not is_linear:
            stages = [offset, partial(correct_first_layer, penalty), correct_bias]
            candidates[f"ridge on the first layer, penalty {penalty:g}"] = stages
        if not network.switch:
            stages = [] if is_linear else [offset]
            stages.append(partial(correct_last_layer, penalty))
            candidates[f"ridge, penalty {penalty:g}"] = stages
    if is_paired and not network.windows and is_spectrum(standards.values):
        for penalty in PIECEWISE_PENALTIES:
            stages = [offset, partial(standardize_piecewise, penalty), correct_bias]
            candidates[f"piecewise direct standardisation, penalty {penalty:g}"] = stages
    return candidates


def apply_corrections(network: Network, stages: list[Correction], standards: Standards) -> Network:
    for stage in stages:
        network = stage(network, standards)
    return network


def align_inputs(gain_threshold: float, network: Network, standards: Standards) -> Network:
    arguments = standards.values, standards.reference, standards.weights, gain_threshold
    alignment = fit_alignment(network.features, *arguments)
    return replace(network, preprocessing=(align_scaling(network.features, alignment),))


def correct_bias(network: Network, standards: Standards) -> Network:
    bias = standards.fit_bias(_compute_outputs(network, standards.values))
    return _rescale_outputs(network, 1.0, bias)


def correct_slope(network: Network, standards: Standards) -> Network:
    """Multiply each output by the least-squares slope of its target."""
    outputs = _compute_outputs(network, standards.values)
    outputs -= outputs.mean(axis=0)
    squares, products = np.square(outputs).sum(axis=0), (outputs * standards.targets).sum(axis=0)
    slopes = np.divide(products, squares, out=np.ones_like(squares), where=squares > 1e-24)
    return _rescale_outputs(network, slopes, 0.0)


def correct_last_layer(penalty: float, network: Network, standards: Standards) -> Network:
    *hidden, last = network.dense_layers
    x = apply_layers(hidden, network.features(standards.values))
    return replace(network, layers=(*hidden, _fit_ridge(last, x, standards.targets, penalty)))


def correct_first_layer(penalty: float, network: Network, standards: Standards) -> Network:
    assert standards.reference_sums is not None
    x, units = network.features(standards.values), stack_units(network.layers[0])
    return _replace_units(network, _fit_ridge(units, x, standards.reference_sums, penalty))


def standardize_piecewise(penalty: float, network: Network, standards: Standards) -> Network:
    """Regress each feature's difference between the instruments on a window of the new spectrum."""
    assert standards.reference is not None
    units, scale = stack_units(network.layers[0]), network.features.scale
    x, reference = (values - values.mean(0) for values in (standards.values, standards.reference))
    starts = (np.arange(len(scale)) - PIECEWISE_WINDOW // 2).clip(0, len(scale) - PIECEWISE_WINDOW)
    indices = starts[:, None] + np.arange(PIECEWISE_WINDOW)
    windows = x.T[indices]  # (features, window, standards)
    coefficients = _solve_ridge(windows.mT, (reference - x).T[..., None], penalty)
    coefficients *= (scale[indices] / scale[:, None])[..., None]
    weights = units.weights.copy()
    np.add.at(weights, indices, coefficients * units.weights[:, None])
    weights *= units.weights != 0
    bias = units.bias + network.features(standards.values).mean(axis=0) @ (units.weights - weights)
    return _replace_units(network, Dense(weights, bias))


def stack_units(layer: Layer) -> Dense:
    """Return the affine part of a layer: its units without activation, or its gate and experts."""
    parts = [layer] if isinstance(layer, Dense) else layer.parts
    dense = [part for part in parts if isinstance(part, Dense)]
    return Dense(np.hstack([p.weights for p in dense]), np.hstack([p.bias for p in dense]))


def _replace_units(network: Network, units: Dense) -> Network:
    """The inverse of `stack_units`, for the first layer."""
    layer, start = network.layers[0], 0
    parts: list[Any] = [layer] if isinstance(layer, Dense) else list(layer.parts)
    for index, part in enumerate(parts):
        if isinstance(part, Dense):
            columns = slice(start, start := start + part.n_outputs)
            parts[index] = replace(
                part, weights=units.weights[:, columns], bias=units.bias[columns]
            )
    first = parts[0] if isinstance(layer, Dense) else Switch(parts[0], tuple(parts[1:]), layer.rule)
    return replace(network, layers=(first, *network.layers[1:]))


def _fit_ridge(layer: Dense, x: Array, targets: Array, penalty: float) -> Dense:
    """Add to each unit the ridge regression of its error on the inputs that it already reads."""
    errors, mean = targets - layer(x), x.mean(axis=0)
    update = np.zeros_like(layer.weights)
    supports, support_indices = np.unique(layer.weights.T != 0, axis=0, return_inverse=True)
    for index, support in enumerate(supports):
        if support.any():
            units = support_indices == index
            update[np.ix_(support, units)] = _solve_ridge(
                (x - mean)[:, support], errors[:, units] - errors[:, units].mean(axis=0), penalty
            )
    return Dense(layer.weights + update, layer.bias + errors.mean(axis=0) - mean @ update)


def _solve_ridge(x: Array, y: Array, penalty: float) -> Array:
    """Solve centred problems, stacked on any leading axes, with a relative `penalty`."""
    is_tall = x.shape[-2] > x.shape[-1]  # Solve in the primal or the dual, whichever is smaller.
    gram = x.mT @ x if is_tall else x @ x.mT
    alpha = penalty * np.square(x).sum(axis=(-2, -1), keepdims=True) / x.shape[-2] + 1e-24
    gram += alpha * np.eye(gram.shape[-1])
    return np.linalg.solve(gram, x.mT @ y) if is_tall else x.mT @ np.linalg.solve(gram, y)


def _rescale_outputs(network: Network, slopes: Array | float, bias: Array | float) -> Network:
    def rescale_layer(layer: Dense) -> Dense:
        return Dense(layer.weights * slopes, layer.bias * slopes + bias)

    *hidden, last = network.layers
    if isinstance(last, Switch):
        experts = tuple(map(rescale_layer, last.experts))
        return replace(network, layers=(replace(last, experts=experts),))
    return replace(network, layers=(*hidden, rescale_layer(last)))


def _is_linear(network: Network) -> bool:
    return len(network.layers) == 1 and not network.switch


def _convert_scaling(network: Network, features: Features) -> Dense:
    """Return the layer of a linear network for inputs that `features` has standardized."""
    layer, old = network.dense_layers[0], network.features
    bias = layer.bias + (features.center - old.center) / old.scale @ layer.weights
    return Dense(layer.weights * (features.scale / old.scale)[:, None], bias)


def _compute_outputs(network: Network, values: Array) -> Array:
    return network.forward(network.features(values))
