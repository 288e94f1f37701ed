"""The parameters of a periodic model's confidence, from simulated noise and training windows."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
from scipy.signal import lfilter

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.periodic import RANGE_QUANTILE, RateFitter, RateModel
from sparsedeploy.network.preprocessing import rate_features as rates

NOISE_WINDOW_COUNT, NOISE_QUANTILE, NOISE_MARGIN, NOISE_AMPLITUDE = 512, 0.995, 1.1, 3000
QUANTILE_MARGIN = 0.85  # The statistics vary with the waveform, which differs between recordings.
# The tolerated magnitude of each subharmonic relative to the peak. Differencing multiplies a
# harmonic by its number, so these flag a second harmonic as strong as its fundamental, and a third
# of 0.4 times that. Breathing is often at a third of the heart rate, which needs the higher ratio.
MIN_SUBHARMONIC_RATIOS, MEDIAN_MARGIN, MAXIMUM_MARGIN = (0.38, 0.69), 1.5, 1.25
MAX_LEAKAGE = 0.22  # The highest sidelobe of a rectangular window.


class ConfidenceCalibrator:
    """Fits on subsets of the fitter's windows, which share their statistics."""

    def __init__(self, fitter: RateFitter, unknown_rate: float) -> None:
        self.fitter, self.unknown_rate, windows = fitter, unknown_rate, fitter.windows
        self._get_statistics = cache(self._compute_statistics)
        self._get_limits = cache(partial(_compute_noise_limits, windows.window, windows.hop))

    def fit_feature(self, model: RateModel, rows: Array) -> tuple[rates.ConfidenceFeature, Array]:
        """Return the feature that is fitted on `rows`, and the mask of all windows that it flags.

        Its thresholds are those that flag all kinds of noise and the fewest training windows,
        raised while they flag less than `unknown_rate` of these.
        """
        spectrum, y = model.feature.candidate_spectrum, self.fitter.y
        thresholds = (1,) * (2 + (self.fitter.windows.hop // spectrum.block_count > 1))
        feature = rates.ConfidenceFeature(spectrum, model.feature.main_channel, thresholds)
        statistics, rows = self._get_statistics(feature), rows[y[rows] > 0]
        values, indices, subharmonics = (item[rows] for item in statistics)
        floors, ceilings = self._get_limits(feature)
        # A soft count, so that the widest margin wins among the thresholds that flag no window.
        soft_counts = (1 / (1 + (values / floors[:, None]).min(axis=2) ** 8)).sum(axis=1)
        quantiles = QUANTILE_MARGIN * np.quantile(values, self.unknown_rate / len(ceilings), axis=0)
        limits = np.maximum(np.minimum(quantiles, ceilings), floors[soft_counts.argmin()])
        ratios = subharmonics / values[:, :1].clip(1)
        ratios[self.fitter.find_ambiguous(model)[rows]] = 0  # These must not be tolerated.
        lowest_bin = np.quantile(y[rows], RANGE_QUANTILE) / (model.scale * rates.BIN_SCALE)
        # If nearly all peaks have a subharmonic, the rate is read from its second harmonic.
        usual = float(np.quantile(ratios[:, 0], 0.05))
        feature = replace(
            feature,
            thresholds=tuple(limits.astype(int).tolist()),
            subharmonic_weights=_fit_weights(spectrum.bins, indices, ratios, lowest_bin),
            min_subharmonic=int(rates.SUBHARMONIC_SCALE * usual / 2) if usual > MAX_LEAKAGE else 0,
        )
        return feature, feature.score_statistics(statistics) < rates.CONFIDENCE_THRESHOLD

    def _compute_statistics(self, feature: rates.ConfidenceFeature) -> rates.PeakStatistics:
        batches, hop = self.fitter.iterate_counts(), self.fitter.windows.hop
        parts = [feature.compute_statistics(counts[feature.channel], hop) for counts in batches]
        return rates.PeakStatistics(*map(np.concatenate, zip(*parts, strict=True)))


def _compute_noise_limits(window: int, hop: int, feature: rates.ConfidenceFeature) -> list[Array]:
    """Return rows of the lowest thresholds that flag noise, and the highest useful thresholds."""

    def compute_values(signals: Array) -> Array:
        counts = np.rint(NOISE_AMPLITUDE * signals / signals.std()).astype(np.int32)
        return feature.compute_statistics(counts, hop).values

    # White noise through one pole: none, at each end of the candidates, and at 0 (Brownian).
    spectrum, rng = feature.spectrum, np.random.default_rng(0)
    corners = np.r_[np.inf, spectrum.get_frequency(spectrum.bins[[0, -1]], hop), 0]
    white = rng.standard_normal((NOISE_WINDOW_COUNT, window))
    signals = (lfilter([1], [1, -pole], white).T for pole in np.exp(-2 * np.pi * corners))
    noise = np.array(list(map(compute_values, signals)))  # (corners, windows, statistics)
    limit = np.quantile(noise[..., 0], NOISE_QUANTILE, axis=1, method="higher").max() + 1
    ceilings = NOISE_MARGIN * noise.max(axis=(0, 1))
    if len(feature.thresholds) == 2:  # A block of one sample has no second statistic.
        return [np.array([[limit, 1]]), np.array([ceilings[0], 1])]
    firsts = np.linspace(1, limit, 32)
    remaining = noise[..., 1] * (noise[..., 0] >= firsts[:, None, None])
    seconds = np.quantile(remaining, NOISE_QUANTILE, axis=2, method="lower").max(axis=1) + 1
    aliases = spectrum.get_frequency(spectrum.period - spectrum.bins, hop)
    tones = compute_values(np.sin(2 * np.pi * np.outer(np.arange(window), aliases)))
    ceilings[2] = NOISE_MARGIN * tones[:, 2].max()
    return [np.c_[firsts, seconds, np.ones(len(firsts))], ceilings]


def _fit_weights(
    bins: Array, indices: Array, ratios: Array, lowest_bin: float
) -> tuple[tuple[int, int], ...]:
    """Tolerate the subharmonic `ratios` of the training windows whose peak is near each bin.

    These are motion or breathing, so the strongest is tolerated. But where half of the bin is below
    the lowest trained rate, only the median is, so that poor recordings do not hide a lower rate.
    """
    limits = np.zeros((len(bins), ratios.shape[1]))
    for index, peak_bin in enumerate(bins):
        if len(nearby := ratios[np.abs(indices - index) <= max(peak_bin / 12, 1)]):
            limits[index] = MAXIMUM_MARGIN * nearby.max(axis=0)
            if peak_bin / 2 < lowest_bin:
                limits[index, 0] = MEDIAN_MARGIN * np.median(nearby[:, 0])
    weights = rates.SUBHARMONIC_SCALE / np.maximum(limits, MIN_SUBHARMONIC_RATIOS)
    return tuple(map(tuple, weights.astype(int).tolist()))
