"""The features of a periodic model as ONNX nodes. Their integers are exact in float64."""

from dataclasses import dataclass
from functools import partialmethod, reduce
from typing import Any

import numpy as np
from onnx import TensorProto

from sparsedeploy.backends.onnx.nodes import Graph
from sparsedeploy.errors import require
from sparsedeploy.network.preprocessing import rate_features as rates
from sparsedeploy.network.preprocessing.windows import Windows


@dataclass(frozen=True)
class _Value:
    """A float64 tensor with a column for each window. Its operators add nodes to the graph."""

    graph: Graph
    name: str

    def add_node(self, operator: str, *others: Any, **attributes: Any) -> _Value:
        names = [
            x.name if isinstance(x, _Value) else self.graph.add_constant(x, np.float64)
            for x in others
        ]
        return _Value(self.graph, self.graph(operator, self.name, *names, **attributes))

    __add__ = __radd__ = partialmethod(add_node, "Add")
    __sub__, __mul__ = partialmethod(add_node, "Sub"), partialmethod(add_node, "Mul")
    __abs__, __matmul__ = partialmethod(add_node, "Abs"), partialmethod(add_node, "MatMul")
    cast, sum_rows = partialmethod(add_node, "Cast"), partialmethod(add_node, "ReduceSum", axes=[0])

    def __floordiv__(self, other: Any) -> _Value:
        return self.add_node("Div", other).add_node("Floor")

    def __rfloordiv__(self, other: int) -> _Value:
        return _create_constant(self.graph, other) // self

    def __getitem__(self, rows: Any) -> _Value:
        """Select the same `rows` for all windows, or by a tensor one row for each window."""
        if isinstance(rows, _Value):
            return self.add_node("GatherElements", rows.cast(to=TensorProto.INT64), axis=0)
        return _Value(self.graph, self.graph.gather_indices(self.name, rows, 0))

    def find_argmax(self) -> _Value:
        indices = self.cast(to=TensorProto.FLOAT).add_node("ArgMax", axis=0)
        return indices.cast(to=TensorProto.DOUBLE)

    def select_maximum(self, other: Any) -> _Value:
        """Some runtimes lack Max and Min in float64."""
        return (self + other + abs(self - other)) * 0.5

    def select_minimum(self, other: Any) -> _Value:
        return (self + other - abs(self - other)) * 0.5


def _create_constant(graph: Graph, value: Any) -> _Value:
    return _Value(graph, graph.add_constant(value, np.float64))


def print_periodic_features(graph: Graph, counts: str, windows: Windows) -> list[str]:
    """Return a row for each feature; none unless the model is periodic.

    `counts` has a row for each used channel and time.
    """
    rate, *others = windows.units
    if not isinstance(rate, rates.RateFeature):
        return []
    require(not graph.is_plain, "a periodic model needs float64, so it has no --plain graph")
    rows = np.arange(len(rate.channels) * windows.window).reshape(-1, windows.window)
    samples = _Value(graph, counts).cast(to=TensorProto.DOUBLE)
    channels = dict(zip(windows.used_channel_indices, (samples[x] for x in rows), strict=True))
    spectra = {c: _print_spectrum(rate.spectrum, x, windows)[0] for c, x in channels.items()}
    features = [_print_rate(rate, spectra)] + [
        _print_confidence(item, channels[item.channel], windows)
        for item in others
        if isinstance(item, rates.ConfidenceFeature)
    ]
    return [graph.cast_to_precision(item.cast(to=TensorProto.FLOAT).name) for item in features]


def _print_spectrum(spectrum: rates.Spectrum, counts: _Value, windows: Windows) -> list[_Value]:
    """Return the magnitudes, and the L1 norm of the differences."""
    starts = spectrum.get_starts(windows.window, windows.hop)
    blocks = counts[starts[:, None] + np.arange(windows.hop // spectrum.block_count)]
    sums = blocks.sum_rows(axes=[1], keepdims=0) // 2 ** spectrum.get_sum_shift(windows.hop)
    differences = sums[np.arange(spectrum.length) + 1] - sums[np.arange(spectrum.length)]
    norm = abs(differences).sum_rows()
    gain = 2**rates.GAIN_BITS // (norm + 1)
    scaled = (differences * gain + 2 ** (rates.GAIN_SHIFT - 1)) // 2**rates.GAIN_SHIFT
    twiddles = rates.compute_twiddles(spectrum)
    real, imaginary = (abs(_create_constant(counts.graph, x.T) @ scaled) for x in twiddles)
    larger, smaller = real.select_maximum(imaginary), real.select_minimum(imaginary)
    return [larger.select_maximum((larger * 7 + smaller * 4) // 8), norm]


def _print_rate(feature: rates.RateFeature, spectra: dict[int, _Value]) -> _Value:
    reciprocals = {
        c: 2**rates.RECIPROCAL_BITS // (x[x.find_argmax()] + 1) for c, x in spectra.items()
    }
    first, *others = (
        spectra[c][feature.get_term_columns(harmonic)]
        * (reciprocals[c] * weight)
        // 2**rates.SCORE_SHIFT
        for c, harmonic, weight in feature.terms
    )
    scores, half_bin = sum(others, first), rates.BIN_SCALE // 2
    index = scores.find_argmax().select_maximum(1).select_minimum(feature.candidate_count - 2)
    before, peak, after = (scores[index + lag] for lag in (-1, 0, 1))
    slope, curvature = after - before, (peak * 2 - before - after).select_maximum(1)
    offset = (abs(slope) * half_bin // curvature).select_minimum(half_bin)
    return (index + feature.spectrum.first_bin) * rates.BIN_SCALE + slope.add_node("Sign") * offset


def _print_confidence(feature: rates.ConfidenceFeature, counts: _Value, windows: Windows) -> _Value:
    spectrum, window, hop = feature.spectrum, windows.window, windows.hop
    extended, norm = _print_spectrum(spectrum.with_subharmonics, counts, windows)
    magnitudes = extended[spectrum.bins - spectrum.with_subharmonics.first_bin]
    index, columns = magnitudes.find_argmax(), spectrum.subharmonic_columns.transpose(1, 2, 0)
    half, third = (extended[below].select_maximum(extended[above]) for below, above in columns)
    weights = feature.weights.T[..., None]
    weighted = (half * weights[0]).select_maximum(third * weights[1])
    margins = (magnitudes * rates.SUBHARMONIC_SCALE - weighted).select_minimum(
        half * rates.SUBHARMONIC_SCALE - magnitudes * feature.min_subharmonic
    )
    # The margins are integers, so this product is 0 where one is negative.
    peak = magnitudes[index] * (margins[index] + 1).select_maximum(0).select_minimum(1)

    def compute_ratio(denominator: _Value) -> _Value:
        return (norm * 8 // (denominator + 1)).select_minimum(rates.MAX_SMOOTHNESS)

    earlier, later = feature.get_adjacent_times(window, hop)
    values = [peak, peak // 256 * compute_ratio(abs(counts[later] - counts[earlier]).sum_rows())]
    if len(feature.thresholds) > len(values):
        first, second = feature.get_half_times(window, hop)
        differences = (counts[first] - counts[second]).sum_rows(axes=[1], keepdims=0)
        imbalance = abs(differences // 2 ** spectrum.get_sum_shift(hop)).sum_rows()
        values.append(compute_ratio(imbalance // 8))
    ratios = [
        x * rates.CONFIDENCE_THRESHOLD // y for x, y in zip(values, feature.thresholds, strict=True)
    ]
    return reduce(_Value.select_minimum, ratios).select_minimum(rates.MAX_CONFIDENCE)
