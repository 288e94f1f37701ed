"""The two window features of a periodic model: the frequency of a rate, and its confidence.

Both are defined in integers. A peak's index is discontinuous in the samples, so no tolerance would
hold between a floating-point definition and the C.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.errors import require

MAX_SPECTRUM_LENGTH, MAX_TERM_COUNT, MAX_WEIGHT = 255, 256, 255
# A channel's differences are scaled to an L1 norm of at most 2**(GAIN_BITS - GAIN_SHIFT) + 128,
# so a DFT sum with twiddle factors up to TWIDDLE_SCALE fits int16.
GAIN_BITS, GAIN_SHIFT, TWIDDLE_SCALE = 30, 19, 15
RECIPROCAL_BITS, SCORE_SHIFT = 22, 18
BIN_SCALE = 128  # A frequency is in units of 1 / BIN_SCALE bins.
BOUNDARY_MARGIN = 8.5  # It exceeds the rounding error of a frequency in the fixed-point input.
CONFIDENCE_THRESHOLD, MAX_CONFIDENCE, MAX_SMOOTHNESS = 128, 255, 2**15
SUBHARMONIC_DIVISORS, SUBHARMONIC_SCALE = (2, 3), 16


class PeakStatistics(NamedTuple):
    """What the confidence reads, with a row for each window."""

    values: Array  # Those that have thresholds. The first is the highest magnitude.
    indices: Array  # The index of that magnitude among the bins.
    subharmonics: Array  # The magnitudes at its bin divided by each of SUBHARMONIC_DIVISORS.


@dataclass(frozen=True)
class Spectrum:
    """The DFT magnitudes of a channel, after decimation and differencing.

    A hop is decimated to the sums of `block_count` blocks of equal length. The DFT takes the last
    `length` differences of consecutive sums. Bin k has k / `period` cycles per block.
    """

    TAG = "spectrum"

    block_count: int
    length: int
    period: int
    first_bin: int
    last_bin: int

    def check_geometry(self, window: int, hop: int) -> None:
        require(
            1 <= self.block_count <= hop
            and 3 <= self.length <= MAX_SPECTRUM_LENGTH
            and self.length < len(find_block_starts(window, hop, self.block_count))
            and (self.length % 4, self.period % 4) == (3, 2)
            and 0 < self.first_bin <= self.last_bin < self.period // 2 <= MAX_SPECTRUM_LENGTH,
            f"{self} is invalid for window={window} and hop={hop}",
        )

    @property
    def bins(self) -> Array:
        return np.arange(self.first_bin, self.last_bin + 1)

    @property
    def with_subharmonics(self) -> Spectrum:
        return replace(self, first_bin=max(self.first_bin // SUBHARMONIC_DIVISORS[-1], 1))

    @property
    def subharmonic_columns(self) -> Array:
        """The columns of `with_subharmonics` around bin / divisor, shaped (bins, divisors, 2)."""
        ratios = self.bins[:, None] / SUBHARMONIC_DIVISORS
        bins = np.dstack([np.floor(ratios), np.ceil(ratios)]).astype(int)
        return bins.clip(1) - self.with_subharmonics.first_bin

    def get_frequency(self, bins: Array | float, hop: int) -> Array:
        """Convert bins to cycles per sample."""
        return np.asarray(bins) * self.block_count / (hop * self.period)

    def get_starts(self, window: int, hop: int) -> Array:
        return find_block_starts(window, hop, self.block_count)[-self.length - 1 :]

    def get_sum_shift(self, hop: int) -> int:
        """The right shift after which the sum of a block is within +-2**19."""
        return max((hop // self.block_count).bit_length() - 4, 0)

    def __call__(self, counts: Array, hop: int) -> tuple[Array, Array]:
        """Return magnitudes shaped (windows, bins), and the L1 norm of each window's differences.

        `counts` is one channel, shaped (window, windows).
        """
        indices = self.get_starts(len(counts), hop)[:, None] + np.arange(hop // self.block_count)
        sums = counts[indices].sum(axis=1, dtype=np.int64) >> self.get_sum_shift(hop)
        differences = np.diff(sums, axis=0)
        norms = np.abs(differences).sum(axis=0)
        scaled = differences * (2**GAIN_BITS // (norms + 1)) + 2 ** (GAIN_SHIFT - 1) >> GAIN_SHIFT
        real, imaginary = np.abs(scaled.T @ compute_twiddles(self)).astype(np.int64)
        larger, smaller = np.maximum(real, imaginary), np.minimum(real, imaginary)
        # This approximates the Euclidean norm to 3%.
        return np.maximum(larger, 7 * larger + 4 * smaller >> 3), norms


@dataclass(frozen=True)
class RateFeature:
    """The frequency with the highest score among the first `candidate_count` bins.

    Each (channel, harmonic, weight) of `terms` adds to the score of bin k the weight times the
    channel's magnitude at bin `harmonic * k`, relative to the channel's maximum.
    """

    TAG = "rate"

    spectrum: Spectrum
    candidate_count: int
    terms: tuple[tuple[int, int, int], ...]

    def check_geometry(self, window: int, hop: int, channel_count: int) -> None:
        self.spectrum.check_geometry(window, hop)
        last_bin = self.spectrum.first_bin + self.candidate_count - 1
        require(
            self.candidate_count >= 3
            and 1 <= len(self.terms) <= MAX_TERM_COUNT
            and all(
                0 <= channel < channel_count
                and 1 <= harmonic <= self.spectrum.last_bin // last_bin
                and abs(weight) <= MAX_WEIGHT
                for channel, harmonic, weight in self.terms
            ),
            f"{self!r:.200} is invalid for {channel_count} channels",
        )

    @property
    def channels(self) -> set[int]:
        return {channel for channel, _, _ in self.terms}

    @property
    def has_harmonics(self) -> bool:
        return any(harmonic > 1 for _, harmonic, _ in self.terms)

    @property
    def main_channel(self) -> int:
        return max(self.terms, key=lambda term: term[2])[0]

    @property
    def candidate_bins(self) -> Array:
        return self.spectrum.bins[: self.candidate_count]

    @property
    def candidate_spectrum(self) -> Spectrum:
        return replace(self.spectrum, last_bin=int(self.candidate_bins[-1]))

    @property
    def interior(self) -> Array:
        """The frequency is within these limits only if its peak is not the first or last bin."""
        return np.add(self.bounds, np.array([1, -1]) * (BIN_SCALE // 2 + BOUNDARY_MARGIN))

    @property
    def bounds(self) -> tuple[int, int]:
        return BIN_SCALE * self.spectrum.first_bin, BIN_SCALE * int(self.candidate_bins[-1])

    def get_term_columns(self, harmonic: int) -> Array:
        return harmonic * self.candidate_bins - self.spectrum.first_bin

    def score_magnitudes(self, magnitudes: dict[int, Array]) -> Array:
        """Return scores shaped (windows, candidates), from the magnitudes of each channel."""
        terms = []
        for channel, harmonic, weight in self.terms:
            reciprocals = 2**RECIPROCAL_BITS // (magnitudes[channel].max(axis=1, keepdims=True) + 1)
            selected = magnitudes[channel][:, self.get_term_columns(harmonic)]
            terms.append(selected * reciprocals * weight >> SCORE_SHIFT)
        return np.asarray(sum(terms))

    def compute_scores(self, counts: Array, hop: int) -> Array:
        return self.score_magnitudes({c: self.spectrum(counts[c], hop)[0] for c in self.channels})

    def locate_peaks(self, scores: Array) -> Array:
        """Return the vertex of the parabola through each row's maximum and its two neighbours."""
        indices = scores.argmax(axis=1).clip(1, self.candidate_count - 2)
        before, peak, after = np.take_along_axis(scores, indices[:, None] + [-1, 0, 1], 1).T
        half_bin, curvature = BIN_SCALE // 2, np.maximum(2 * peak - before - after, 1)
        offsets = np.minimum(half_bin * np.abs(after - before) // curvature, half_bin)
        return BIN_SCALE * (self.spectrum.first_bin + indices) + np.sign(after - before) * offsets

    def __call__(self, counts: Array, hop: int) -> Array:
        return self.locate_peaks(self.compute_scores(counts, hop))

    def describe_formula(self, channels: Sequence[str], *_: object) -> str:
        terms = " ".join(
            f"{'-+'[weight > 0]} {abs(weight) / MAX_WEIGHT:.2f} "
            f"{channels[channel]}({harmonic if harmonic > 1 else ''}f)"
            for channel, harmonic, weight in self.terms
        )
        return f"frequency f that maximizes {terms.removeprefix('+ ')}, in relative magnitudes"


@dataclass(frozen=True)
class ConfidenceFeature:
    """How periodic a channel is: the lowest of up to three statistics, relative to `thresholds`.

    The first is the highest magnitude, which is low if the spectrum is flat. The second multiplies
    that by the ratio of the variation between blocks to the variation between adjacent samples,
    which is low for broadband noise. The third is its ratio to the variation between the halves of
    a block, which is low for a frequency that decimation aliases.

    The confidence is 0 if the peak is not the harmonic that it was in training. Relative to the
    peak, the magnitudes at half and a third of its bin must be at most SUBHARMONIC_SCALE over that
    bin's `subharmonic_weights`, and the former at least `min_subharmonic` over SUBHARMONIC_SCALE.
    """

    TAG = "confidence"

    spectrum: Spectrum
    channel: int
    thresholds: tuple[int, ...]
    subharmonic_weights: tuple[tuple[int, int], ...] = ()
    min_subharmonic: int = 0

    bounds = (0, MAX_CONFIDENCE)

    def check_geometry(self, window: int, hop: int, channel_count: int) -> None:
        self.spectrum.check_geometry(window, hop)
        require(
            0 <= self.channel < channel_count
            and all(0 < x < 2**30 for x in self.thresholds)
            and 2 <= len(self.thresholds) <= 2 + (hop // self.spectrum.block_count > 1)
            and len(self.weights) == len(self.spectrum.bins)
            and all(0 <= x <= MAX_WEIGHT for x in (*self.weights.flat, self.min_subharmonic)),
            f"{self!r:.200} is invalid for {channel_count} channels",
        )

    @property
    def channels(self) -> set[int]:
        return {self.channel}

    @property
    def weights(self) -> Array:
        """Without `subharmonic_weights`, only half of the bin is tested, against the peak."""
        return np.array(
            self.subharmonic_weights or [(SUBHARMONIC_SCALE, 0)] * len(self.spectrum.bins)
        )

    def get_half_times(self, window: int, hop: int) -> Array:
        """The times in the halves of each block, shaped (2, blocks, samples)."""
        half_length = hop // self.spectrum.block_count // 2
        offsets = np.arange(2 * half_length).reshape(2, 1, half_length)
        return np.asarray(self.spectrum.get_starts(window, hop)[1:, None] + offsets)

    def get_adjacent_times(self, window: int, hop: int) -> Array:
        """The times of the first two samples of each block, which coincide in a block of one."""
        starts = self.spectrum.get_starts(window, hop)[1:]
        return np.array([starts, starts + (hop // self.spectrum.block_count > 1)])

    def compute_statistics(self, counts: Array, hop: int) -> PeakStatistics:
        """`counts` is the channel, shaped (window, windows)."""
        extended, norms = self.spectrum.with_subharmonics(counts, hop)
        magnitudes = extended[:, -len(self.spectrum.bins) :]
        peaks, indices = magnitudes.max(axis=1), magnitudes.argmax(axis=1)
        earlier, later = counts[self.get_adjacent_times(len(counts), hop)].astype(np.int64)
        first, second = counts[self.get_half_times(len(counts), hop)].sum(axis=2, dtype=np.int64)
        imbalances = np.abs(first - second >> self.spectrum.get_sum_shift(hop)).sum(axis=0)
        denominators = np.array([np.abs(later - earlier).sum(axis=0), imbalances >> 3]) + 1
        smoothness, balance = np.minimum(8 * norms // denominators, MAX_SMOOTHNESS)
        columns = self.spectrum.subharmonic_columns[indices]
        subharmonics = np.take_along_axis(extended[:, None], columns, 2).max(axis=2)
        values = np.c_[peaks, (peaks >> 8) * smoothness, balance]
        return PeakStatistics(values[:, : len(self.thresholds)], indices, subharmonics)

    def score_statistics(self, statistics: PeakStatistics) -> Array:
        values, indices, subharmonics = statistics
        weighted = (subharmonics * self.weights[indices]).max(axis=1)
        is_valid = weighted <= SUBHARMONIC_SCALE * values[:, 0]
        is_valid &= SUBHARMONIC_SCALE * subharmonics[:, 0] >= self.min_subharmonic * values[:, 0]
        ratios = CONFIDENCE_THRESHOLD * values // self.thresholds
        return is_valid * ratios.min(axis=1, initial=MAX_CONFIDENCE)

    def __call__(self, counts: Array, hop: int) -> Array:
        return self.score_statistics(self.compute_statistics(counts[self.channel], hop))

    def describe_formula(self, channels: Sequence[str], *_: object) -> str:
        return f"confidence that {channels[self.channel]} is periodic"


@lru_cache(maxsize=32)
def compute_twiddles(spectrum: Spectrum) -> Array:
    """Return cosines and sines shaped (2, length, bins), with time 0 in the middle."""
    times = np.arange(spectrum.length)[:, None] - spectrum.length // 2
    angles = 2 * np.pi * times * spectrum.bins / spectrum.period
    # The offset rounds the ties at +-0.5 away from zero on every platform.
    return np.rint((TWIDDLE_SCALE + 1e-9) * np.array([np.cos(angles), np.sin(angles)]))


def find_block_starts(window: int, hop: int, block_count: int) -> Array:
    """The first sample of each block that ends within a window. Blocks may be one sample apart."""
    starts = np.arange(window * block_count // hop + 1) * hop // block_count
    return starts[starts + hop // block_count <= window]
