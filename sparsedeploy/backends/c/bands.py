"""The tables of a stream's band-energy features. Features of one filter shape share a loop."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import permutations
from typing import NamedTuple

from sparsedeploy.network.preprocessing.band_features import BandFeature, FilterShape
from sparsedeploy.network.preprocessing.window_features import WindowFeature

# The inputs per hop that two bands must have in common to amortize a table row, and that all
# pairs of one shape must have in common to justify a second loop's code.
MIN_SHARED_INPUTS_PER_ROW, MIN_SHARED_INPUTS_PER_LOOP = 512, 4096
MAX_LOAD_OFFSET = 4095  # bytes, in a Thumb-2 instruction
# The cost of filtering one sum in the ring buffer, in plain inputs and in inputs of an envelope.
RING_COST, ENVELOPE_RING_COST = 4, 2


class BandRow(NamedTuple):
    """One band, or two of the same channel that are filtered together, at these times."""

    times: range
    feature_indices: tuple[int, ...]


@dataclass(frozen=True)
class BandLoop:
    """The code for one filter shape, with `kernel_count` kernels in each row of `table`.

    A row is (start, stop, log2 of the stride, channel), then (kernel index, feature index) for
    each kernel. The rows are sorted by start. `loads_words` means that the SIMD code reads aligned
    pairs of counts. With `reuses_sums`, a ring buffer holds the sums of `decimation` inputs, so
    that overlapping outputs compute each once.
    """

    shape: FilterShape
    kernel_count: int
    table: list[tuple[int, ...]]
    kernels: list[tuple[int, ...]]
    has_simd: bool
    loads_words: bool
    reuses_sums: bool


def plan_band_loops(
    features: Sequence[WindowFeature], channel_count: int, optimize: str = "speed"
) -> list[BandLoop]:
    by_shape: dict[FilterShape, dict[int, BandFeature]] = defaultdict(dict)
    for index, feature in enumerate(features):
        if isinstance(feature, BandFeature):
            by_shape[feature.shape][index] = feature
    loops = []
    for shape, bands in sorted(by_shape.items()):
        singles = [BandRow(band.times, (index,)) for index, band in bands.items()]
        pairs, unpaired = _pair_rows(singles, bands, shape)
        shared_count = sum(len(row.times) for row in pairs) * shape.span
        shares_loads = optimize == "speed" and shared_count >= MIN_SHARED_INPUTS_PER_LOOP
        groups = (unpaired, pairs) if shares_loads else (singles,)
        loops += [_build_loop(shape, rows, bands, channel_count) for rows in groups if rows]
    return loops


def _pair_rows(
    rows: list[BandRow], bands: dict[int, BandFeature], shape: FilterShape
) -> tuple[list[BandRow], list[BandRow]]:
    """Pair the rows with the most common times first. Return the pairs and the remaining rows."""

    @cache
    def find_common_times(fine: BandRow, coarse: BandRow) -> range:
        """The times of `coarse` that `fine` also has, if they are enough for the rows they add."""
        a, b = fine.times, coarse.times
        first, second = (bands[row.feature_indices[0]] for row in (fine, coarse))
        # A longer stride would undo the sharing of sums between a decimated filter's outputs.
        is_nested = a.step == b.step or (a.step < b.step and shape.decimation == 1)
        if not is_nested or first.channel != second.channel or (a.start - b.start) % a.step:
            return range(0)
        common = b[bisect_left(b, a.start) : bisect_left(b, a.stop)]
        min_input_count = MIN_SHARED_INPUTS_PER_ROW * (b.step // a.step).bit_length()
        return common if len(common) * shape.span >= min_input_count else range(0)

    pairs = []
    while len(rows) > 1:
        pair = max(permutations(rows, 2), key=lambda pair: len(find_common_times(*pair)))
        if not (common := find_common_times(*pair)):
            break
        pairs.append(BandRow(common, pair[0].feature_indices + pair[1].feature_indices))
        rows = [row for row in rows if row not in pair] + [
            BandRow(part, indices)
            for times, indices in pair
            for part in _subtract_times(times, common)
            if part
        ]
    return pairs, rows


def _subtract_times(times: range, common: range) -> Iterator[range]:
    """Yield the rest of `times`, as ranges whose strides are powers of two, like both of these."""
    first, last = times.index(common[0]), times.index(common[-1])
    yield from (times[:first], times[last + 1 :])
    between = times[first:last]
    while between.step < common.step:
        yield between[1::2]
        between = between[::2]


def _build_loop(
    shape: FilterShape, rows: list[BandRow], bands: dict[int, BandFeature], channel_count: int
) -> BandLoop:
    kernels = sorted({bands[index].weights for row in rows for index in row.feature_indices})
    table = []
    for times, indices in rows:
        stride_bits, channel = times.step.bit_length() - 1, bands[indices[0]].channel
        values = [times.start, times[-1] + 1, stride_bits, channel]
        for index in indices:
            values += [kernels.index(bands[index].weights), index]
        table.append(tuple(values))
    is_aligned = channel_count == 1 and all(t % 2 for row in rows for t in row.times[:2])
    kernel_count = len(rows[0].feature_indices)
    # Gathering counts into lanes is faster than scalar code only if each output has enough work.
    if shape.decimation == 1:
        has_simd = not shape.envelope_lag and (is_aligned or kernel_count * shape.length > 8)
    else:
        has_simd = is_aligned or (shape.envelope_lag > 0 and shape.decimation >= 8)
    max_index = channel_count * (max(shape.decimation, 8) + shape.envelope_lag)
    has_simd = has_simd and 2 * max_index <= MAX_LOAD_OFFSET
    ring_cost = shape.length * (ENVELOPE_RING_COST if shape.envelope_lag else RING_COST)
    saved_cost = sum(
        (len(times) - 1) * max(shape.span - times.step, 0) * (times.step >= shape.decimation)
        - len(times) * ring_cost
        for times, _ in rows
    )
    reuses_sums = shape.decimation > 1 and saved_cost > 0
    loads_words = has_simd and is_aligned
    return BandLoop(shape, kernel_count, sorted(table), kernels, has_simd, loads_words, reuses_sums)
