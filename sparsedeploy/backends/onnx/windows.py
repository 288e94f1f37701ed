"""Window features as ONNX nodes. Their values are integers, exact in float32 below 2**23."""

from collections.abc import Iterable, Sequence
from functools import reduce

import numpy as np

from sparsedeploy.backends.onnx.nodes import Graph, Tensor
from sparsedeploy.backends.onnx.periodic import print_periodic_features
from sparsedeploy.network.preprocessing.band_features import BandFeature
from sparsedeploy.network.preprocessing.vector_features import VectorFeature
from sparsedeploy.network.preprocessing.window_features import LOG_BITS, Tap, WindowFeature
from sparsedeploy.network.preprocessing.windows import MAX_COUNT, MIN_COUNT, Windows


def print_windows(graph: Graph, windows: Windows) -> tuple[Tensor, str]:
    """The features, and a column that is NaN for a window with a missing or infinite sample."""
    used, constant = windows.used_channel_indices or [0], graph.add_float32_constant
    # With one row for each channel and time, a tap gathers whole rows.
    indices = np.add.outer(used, len(windows.channels) * np.arange(windows.window)).ravel()
    samples = graph("Transpose", graph("Flatten", "X", axis=1), perm=[1, 0])
    samples = graph.gather_indices(samples, indices, 0)
    nan_markers = graph("Sub", samples, samples)
    for sentinel in windows.missing:  # 0 / 0 is NaN
        nan_markers = graph("Div", nan_markers, graph("Sub", samples, constant(sentinel)))
    nan_column = graph("Transpose", graph("ReduceSum", nan_markers, axes=[0]), perm=[1, 0])
    if not windows.units:
        return Tensor.from_unscaled(graph.cast_to_precision(nan_column), 0), nan_column

    if windows.count_offsets[used].any():
        offsets = np.repeat(windows.count_offsets[used], windows.window)[:, None]
        samples = graph("Sub", samples, constant(offsets))
    factors = np.repeat(windows.counts_per_unit[used], windows.window)[:, None]
    counts = graph("Round", graph("Mul", samples, constant(factors)))
    counts = graph("Clip", counts, constant(MIN_COUNT), constant(MAX_COUNT))
    features = print_periodic_features(graph, counts, windows) or [
        _print_feature(graph, counts, windows, feature) for feature in windows.pooled_features
    ]
    pooled = graph("Transpose", graph("Concat", *features, axis=0), perm=[1, 0])
    return Tensor.from_unscaled(pooled, windows.n_outputs), nan_column


def _print_feature(graph: Graph, counts: str, windows: Windows, feature: WindowFeature) -> str:
    """Adding 0.5 before Sign or Abs reproduces the C's tests, since no value is then 0."""
    constant, times = graph.add_float32_constant, feature.get_window_times(windows.hop)

    def sum_taps(taps: Sequence[Tap]) -> str:
        terms = []
        for channel, lag, weight in taps:
            first_row = windows.used_channel_indices.index(channel) * windows.window
            term = graph.gather_indices(counts, first_row + times - lag, 0)
            terms.append(term if weight == 1 else graph("Mul", term, constant(weight)))
        return _add_tensors(graph, terms)

    def add_offset(values: str, offset: float) -> str:
        return graph("Add", values, constant(offset)) if offset else values

    def sum_over_time(terms: str) -> str:
        return graph("ReduceSum", graph.cast_to_precision(terms), axes=[0])

    if isinstance(feature, BandFeature):
        values = _print_band(graph, counts, windows, feature)
    elif isinstance(feature, VectorFeature):
        added, subtracted = (
            _print_norm(graph, map(sum_taps, feature.expand_taps(taps))) if taps else None
            for taps in (feature.taps, feature.others)
        )
        values = graph("Sub", added or constant(0), subtracted or constant(0))
    else:
        values = sum_taps(feature.taps)
    if feature.pool == "sum":
        return sum_over_time(add_offset(values, -feature.level))
    if feature.pool == "maximum":
        maximum = graph("ReduceMax", add_offset(values, -feature.level), axes=[0])
        return graph.cast_to_precision(maximum)
    values = add_offset(values, 0.5 - feature.level)
    if feature.pool == "magnitude":
        total = graph("Add", sum_over_time(graph("Abs", values)), 1 - feature.n_terms / 2)
        return _print_integer_log(graph, total)
    if feature.pool == "opposite":
        values = graph("Mul", values, add_offset(sum_taps(feature.others), 0.5))
    return graph("Mul", graph("Sub", feature.n_terms, sum_over_time(graph("Sign", values))), 0.5)


def _print_band(graph: Graph, counts: str, windows: Windows, feature: BandFeature) -> str:
    """The filter's outputs, from a matrix product with the inputs of each time.

    A sum above 2**24 is rounded, which changes an output by at most a few parts in 2**24.
    """
    shape, constant = feature.shape, graph.add_float32_constant
    first_row = windows.used_channel_indices.index(feature.channel) * windows.window
    last_rows = graph.add_constant(first_row + feature.get_window_times(windows.hop), np.int32)

    def gather_inputs(lag: int) -> str:
        offsets = np.arange(1 - shape.span, 1)[:, None] - lag
        rows = graph("Add", last_rows, graph.add_constant(offsets, np.int32))
        return graph("Gather", counts, rows, axis=0)

    inputs = gather_inputs(0)
    if shape.envelope_lag:
        inputs = graph("Abs", graph("Sub", inputs, gather_inputs(shape.envelope_lag)))
    kernel = constant(feature.kernel[None] / 2**shape.shift)
    outputs = graph("Floor", graph("MatMul", kernel, graph("Flatten", inputs, axis=1)))
    return graph("Reshape", outputs, graph.add_constant([feature.n_terms, -1], np.int64))


def _add_tensors(graph: Graph, terms: Iterable[str]) -> str:
    return reduce(lambda a, b: graph("Add", a, b), terms)


def _print_norm(graph: Graph, components: Iterable[str]) -> str:
    """`approximate_root`, which is the minimum of its linear pieces.

    The sum of squares has 32 bits, so it is split as 256 * quotient + remainder to stay exact.
    """
    constant = graph.add_float32_constant

    def divide(x: str) -> tuple[str, str]:
        quotient = graph("Floor", graph("Mul", x, constant(1 / 256)))
        return quotient, graph("Sub", x, graph("Mul", quotient, constant(256)))

    high_terms, low_terms = [], []
    for component in components:
        x = graph("Clip", component, constant(MIN_COUNT), constant(MAX_COUNT))
        high, low = divide(x)
        high_terms.append(graph("Mul", high, graph("Add", x, low)))
        low_terms.append(graph("Mul", low, low))
    carry, remainder = divide(_add_tensors(graph, low_terms))
    quotient = _add_tensors(graph, [*high_terms, carry])
    powers = 2.0 ** np.arange(17)[:, None, None]
    slopes = np.where(powers > 1, 0.5 / powers, 1)
    pieces = graph(
        "Add",
        graph("Mul", quotient, constant(256 * slopes)),
        graph("Mul", remainder, constant(slopes * (slopes > 1 / 256))),
    )
    pieces = graph("Add", graph("Floor", pieces), constant(powers // 2))
    return graph("ReduceMin", pieces, axes=[0], keepdims=0)


def _print_integer_log(graph: Graph, n: str) -> str:
    """The function is concave, so it is the minimum of its linear pieces, one per octave."""
    octaves, constant = np.arange(31.0)[:, None], graph.add_float32_constant
    pieces = graph("Mul", graph.cast_to_float32(n), constant(2 ** (LOG_BITS - octaves)))
    pieces = graph("Add", graph("Floor", pieces), constant((octaves - 1) * 2**LOG_BITS))
    return graph.cast_to_precision(graph("ReduceMin", pieces, axes=[0]))
