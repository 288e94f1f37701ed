"""Per-column affine maps between two instruments, and their effect on ranges and the guard."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri, stdtrit

from sparsedeploy.arrays import Array
from sparsedeploy.network.layers import compute_softmax
from sparsedeploy.network.model import Network
from sparsedeploy.network.novelty import NoveltyDetector
from sparsedeploy.network.preprocessing.columns import Clip, Indicators, Logarithm
from sparsedeploy.network.preprocessing.features import Features
from sparsedeploy.network.preprocessing.rows import RowScaling
from sparsedeploy.training.novelty.limits import ROUNDING_FACTOR

DEFAULT_UNKNOWN_RATE = 0.01  # For a model that does not record the rate of its guard.


@dataclass(frozen=True, eq=False)
class Alignment:
    """`new = gain * old + offset` in each column.

    `error` is the standard deviation of a mapped value's error, in the new units.
    """

    gain: Array
    offset: Array
    error: Array

    def __call__(self, old: Array) -> Array:
        return self.gain * old + self.offset


def fit_alignment(
    features: Features,
    values: Array,
    reference: Array | None = None,
    weights: Array | None = None,
    gain_threshold: float = 0.0,
) -> Alignment:
    """Match the mean and standard deviation of the paired `reference`, or of the training set.

    log(gain) is soft-thresholded at `gain_threshold`, so infinity gives an offset alone.
    Categorical and binary columns, and those without a value, are not mapped.
    """
    values = np.where(features.find_missing_values(values), np.nan, values)
    old_mean, old_std = features.mean, features.spread
    if reference is not None:
        reference = np.where(features.find_missing_values(reference), np.nan, reference)
        values, reference = values + 0 * reference, reference + 0 * values  # Complete pairs only.
        old_mean, old_std = _compute_moments(reference, weights)
    mean, std = _compute_moments(values, weights)
    is_discrete = (np.isnan(values) | (values == features.low) | (values == features.high)).all(0)
    is_discrete |= np.isin(features.names, list(features.levels))
    has_gain = ~is_discrete & (old_std > 1e-9 * features.spread) & (std > 1e-12 * np.abs(mean))
    log_gain = np.log(np.divide(std, old_std, out=np.ones_like(std), where=has_gain))
    gain = np.exp(log_gain - log_gain.clip(-gain_threshold, gain_threshold))
    error = std / np.sqrt(len(values))
    if reference is not None:
        error = _compute_moments(values - gain * reference, weights)[1]
    return Alignment(gain, (mean - gain * old_mean) * ~is_discrete, error * ~is_discrete)


def align_scaling(features: Features, alignment: Alignment) -> Features:
    """Return the step that standardizes new values as `features` does the old ones."""
    center, scale = alignment(features.center), alignment.gain * features.scale
    return replace(features, center=center, scale=scale)


def align_statistics(features: Features, alignment: Alignment, values: Array) -> Features:
    """Map the imputed values and the ranges, and extend the ranges to the new `values`."""
    values = np.where(features.find_missing_values(values), np.nan, values)
    values[:, np.isin(features.names, list(features.levels))] = np.nan
    return replace(
        features,
        fill=alignment(features.fill),
        mean=alignment(features.mean),
        spread=alignment.gain * features.spread,
        low=np.fmin(alignment(features.low), np.fmin.reduce(values)),
        high=np.fmax(alignment(features.high), np.fmax.reduce(values)),
    )


def align_source(network: Network, alignment: Alignment, X: Array) -> Network:
    """Map the statistics of a table's raw columns, and the limits and floors in their units."""
    source, *steps = network.preprocessing
    assert isinstance(source, Features)
    gain = alignment.gain
    for index, step in enumerate(steps):
        match step:
            case Clip():
                steps[index] = Clip(
                    np.where(step.has_lower, alignment(step.lower), step.lower),
                    np.where(step.has_upper, alignment(step.upper), step.upper),
                )
            case Indicators():
                gain = gain[step.source]
            case RowScaling():
                gain = np.where(step.scaled, 1, gain)[step.kept]
            case Logarithm():
                steps[index] = Logarithm(gain * step.floor)
    return replace(network, preprocessing=(align_statistics(source, alignment, X), *steps))


def compute_inflation(sample_count: int, rate: float) -> float:
    """Student's two-sided quantile over the normal one, for a scale from `sample_count` values."""
    return float(stdtrit(sample_count - 1, rate / 2) / ndtri(rate / 2))


def align_detector(
    network: Network, old_features: Features, alignment: Alignment, x: Array, sample_count: int
) -> NoveltyDetector:
    """Return the guard, which was fitted to `old_features`, for the features `x` of `network`.

    `alignment` maps the unscaled features. Each residual is then centred on `x`, and divided by its
    standard deviation there if that exceeds 1. The limits allow for the error of those estimates
    from `sample_count` independent samples.
    """
    detector, features = network.novelty_detector, network.features
    assert detector is not None
    rate = network.training.get("guard", {"rate": DEFAULT_UNKNOWN_RATE})["rate"]
    inflation = compute_inflation(sample_count, rate) * np.sqrt(1 + 1 / sample_count)
    # x = gain * old_x + offset
    gain = alignment.gain * old_features.scale / features.scale
    offset = (alignment(old_features.center) - features.center) / features.scale
    scores = network.forward(x)
    predicted = network.head.decide_rows(compute_softmax(scores))
    references = detector.select_references(scores, predicted)

    weights = detector.weights / gain[detector.terms]
    bias = detector.bias - (weights * offset[detector.terms]).sum(axis=2)
    residuals = np.einsum("nrt,nrt->nr", x[:, detector.terms], weights[references])
    residuals += bias[references]
    mean, std = residuals.mean(axis=0), np.maximum(residuals.std(axis=0, ddof=1), 1)
    ratios = np.square((residuals - mean) / std).sum(axis=1) / detector.limits[references]
    growth = max(inflation**2, ROUNDING_FACTOR * np.quantile(ratios, 1 - rate))

    margins = -ndtri(rate / 2) * inflation * alignment.error / features.scale
    bounded = detector.bounded_features
    low = (gain[bounded] * detector.low + offset[bounded]).clip(max=x.min(axis=0)[bounded])
    high = (gain[bounded] * detector.high + offset[bounded]).clip(min=x.max(axis=0)[bounded])
    norm_bounds = []
    for old_bound in detector.norm_bounds:
        axis_weights = old_bound.weights / gain[old_bound.axes]
        axis_bias = old_bound.bias - axis_weights * offset[old_bound.axes]
        bound = replace(old_bound, weights=axis_weights, bias=axis_bias)
        norms = [bound.low, bound.high, *bound.compute_norms(x).tolist()]
        norm_bounds.append(replace(bound, low=min(norms), high=max(norms)))
    return replace(
        detector,
        weights=weights / std[:, None],
        bias=(bias - mean) / std,
        limits=growth * detector.limits,
        low=low - margins[bounded],
        high=high + margins[bounded],
        norm_bounds=tuple(norm_bounds),
    )


def _compute_moments(values: Array, weights: Array | None) -> tuple[Array, Array]:
    """Return each column's weighted mean and standard deviation without NaN; 0 if it is empty."""
    weights = ~np.isnan(values) * (1.0 if weights is None else weights[:, None])
    weights /= weights.sum(axis=0).clip(1e-300)
    mean = np.nansum(weights * values, axis=0)
    return mean, np.sqrt(np.nansum(weights * np.square(values - mean), axis=0))
