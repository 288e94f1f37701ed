"""Fitting a periodic model: the response's unit, the weights of the channels, and the tracker."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import product
from typing import Any

import numpy as np
from scipy.optimize import minimize
from scipy.signal import find_peaks

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.folds import is_within_one_standard_error
from sparsedeploy.network.layers import compute_softmax
from sparsedeploy.network.preprocessing import rate_features as rates
from sparsedeploy.network.preprocessing.rate_features import RateFeature, Spectrum
from sparsedeploy.network.preprocessing.windows import Windows, transpose_to_channel_major
from sparsedeploy.network.rate_tracker import BATCH_WINDOW_COUNT, MAX_HOLD_COUNT, RateTracker
from sparsedeploy.network.recordings import find_recording_edges

MIN_CYCLES = 1.5  # in a window, for a frequency to be resolved
MIN_WINDOW = 16
RANGE_MARGINS, RANGE_QUANTILE = (0.8, 1.1), 0.002  # Candidates extend beyond the training range.
MAX_CYCLES_PER_BLOCK = 0.42
MIN_BLOCKS_PER_WINDOW = 64  # With fewer, noise often has a peak as high as that of a rate.
MIN_UNEVEN_BLOCK_LENGTH = 3  # With shorter blocks, a jitter of one sample distorts the spectrum.
BINS_PER_RESOLUTION = 1.5
SPECTRUM_LENGTHS, HARMONIC_COUNTS = (rates.MAX_SPECTRUM_LENGTH, 127, 63), (1, 2)
PENALTIES: tuple[int, ...] = (0, 64, 128, 256, 512, 1024)
UNIT_WINDOW_COUNT, UNIT_CANDIDATE_COUNT, UNIT_STEP, MIN_UNIT_Z_SCORE = 384, 2, 1.003, 4.5
MAX_FITTED_WINDOWS, MAX_TRACKED_WINDOWS, L2_PENALTY = 1024, 2048, 0.3
MAX_AMBIGUOUS_FRACTION = 0.05
MIN_LOSS_PER_WEIGHT = 2  # in nats: twice the penalty of the AIC, since windows overlap
ERROR_BLOCK_COUNT = 10  # The errors of consecutive windows are correlated, but not those of blocks.


@dataclass(frozen=True)
class RateModel:
    """The response is `scale` times the feature. `errors` are tracked MAEs of training blocks."""

    feature: RateFeature
    tracker: RateTracker
    scale: float
    errors: tuple[float, ...] = ()

    @property
    def work(self) -> int:
        """A number that is roughly proportional to the cycles of a window."""
        spectrum = self.feature.spectrum
        return len(self.feature.channels) * spectrum.length * (len(spectrum.bins) + 16)


class RateFitter:
    """Fits on subsets of the windows `X`, which share their spectra.

    A model has so few parameters that its error in training suffices to compare candidates.
    `step` is the number of hops between consecutive windows.
    """

    def __init__(self, windows: Windows, X: Array, y: Array, recordings: Array, step: int) -> None:
        self.windows, self.X, self.y, self.recordings, self.step = windows, X, y, recordings, step
        self._get_magnitudes = cache(self._compute_magnitudes)

    def fit_models(self, rows: Array) -> list[RateModel]:
        """Return candidates in order of work. There are none if no frequency follows `y`."""
        rows = rows[self.y[rows] > 0]
        if self.windows.window < MIN_WINDOW or len(rows) < 2:
            return []
        limits = np.quantile(self.y[rows], [RANGE_QUANTILE, 1 - RANGE_QUANTILE])
        features = {
            (feature, unit): None
            for unit, harmonic_count, length in product(
                self._find_units(rows), HARMONIC_COUNTS, SPECTRUM_LENGTHS
            )
            if (feature := design_feature(self.windows, limits / unit, harmonic_count, length))
        }
        models = [model for item in features for model in self._eliminate_channels(*item, rows)]
        # A model that ignores harmonics cannot tell them from rates if they are often the peak.
        limit = MAX_AMBIGUOUS_FRACTION * len(rows)
        robust = [model for model in models if self.find_ambiguous(model)[rows].sum() <= limit]
        return sorted(robust or models, key=lambda model: model.work)

    def predict_rows(self, model: RateModel, rows: Array, is_unknown: Array) -> Array:
        """Return the tracked responses, which restart wherever `rows` are not consecutive."""
        magnitudes = self._get_magnitudes(model.feature.spectrum)[:, rows].astype(np.int64)
        # One step stands for `step` hops, each of which would add its scores.
        scores = self.step * model.feature.score_magnitudes(dict(enumerate(magnitudes)))
        edges = find_recording_edges(len(rows), self.recordings[rows] + rows - np.arange(len(rows)))
        paths = model.tracker.accumulate_scores(scores, is_unknown, edges)
        return model.scale * model.feature.locate_peaks(paths)

    def find_ambiguous(self, model: RateModel) -> Array:
        """Return the mask of all windows whose peak is a second harmonic that `model` ignores."""
        feature = model.feature
        peaks = self._get_magnitudes(feature.spectrum)[feature.main_channel].argmax(axis=1)
        distances = feature.spectrum.bins[peaks] - 2 * self.y / (model.scale * rates.BIN_SCALE)
        return np.asarray((np.abs(distances) < BINS_PER_RESOLUTION) & (not feature.has_harmonics))

    def iterate_counts(self, rows: Array | None = None) -> Iterator[Array]:
        rows = np.arange(len(self.X)) if rows is None else rows
        for batch in np.array_split(rows, len(rows) // BATCH_WINDOW_COUNT + 1):
            yield transpose_to_channel_major(self.windows.convert_to_counts(self.X[batch]))

    def _compute_magnitudes(self, spectrum: Spectrum) -> Array:
        """Return those of all windows, shaped (channels, windows, bins)."""
        hop, batches = self.windows.hop, self.iterate_counts()
        return np.hstack([np.array([spectrum(x, hop)[0] for x in item], "u2") for item in batches])

    @cached_property
    def _periodograms(self) -> tuple[Array, Array]:
        """Evenly spaced rows, and their relative magnitudes shaped (rows, bins, channels)."""
        rows = subsample_rows(np.flatnonzero(self.y > 0), UNIT_WINDOW_COUNT)
        window, batches = self.windows.window, []
        for counts in self.iterate_counts(rows):
            centered = counts.T - counts.T.mean(axis=1, keepdims=True)
            magnitudes = np.abs(np.fft.rfft(centered * np.hanning(window)[:, None], 2 * window, 1))
            magnitudes[:, : round(2 * MIN_CYCLES)] = 0
            batches.append(np.float32(magnitudes / (magnitudes.max(axis=1, keepdims=True) + 1e-9)))
        return rows, np.concatenate(batches)

    def _find_units(self, rows: Array) -> Array:
        """Return the most probable responses per cycle per sample.

        A unit's contrast is the magnitude at each window's implied frequency, minus the mean of all
        windows there. Mains hum and drift do not follow the response, so they have none.
        """
        sampled_rows, magnitudes = self._periodograms
        is_training = np.isin(sampled_rows, rows)
        if is_training.sum() < 2:
            return np.empty(0)
        y, window = self.y[sampled_rows[is_training]], self.windows.window
        residuals = magnitudes[is_training] - magnitudes[is_training].mean(axis=0)
        frequencies = np.exp(np.arange(np.log(MIN_CYCLES / window), np.log(0.5), np.log(UNIT_STEP)))
        units = np.median(y) / frequencies
        bins = np.rint(2 * window * y / units[:, None]).astype(int)
        values = residuals[np.arange(len(y)), bins.clip(max=window)] * (bins <= window)[..., None]
        means, errors = values.mean(axis=1), values.std(axis=1) / math.sqrt(len(y))
        contrasts = np.where(means > MIN_UNIT_Z_SCORE * errors, means, 0).max(axis=1)
        height = max(contrasts.max() / 2, 1e-6)
        peaks, _ = find_peaks(contrasts, height, distance=np.log(1.2) / np.log(UNIT_STEP))
        return units[peaks[np.argsort(-contrasts[peaks])][:UNIT_CANDIDATE_COUNT]]

    def _eliminate_channels(
        self, feature: RateFeature, unit: float, rows: Array
    ) -> list[RateModel]:
        """Drop the channel with the least weight in turn, and return the model of each step.

        A model is omitted if a smaller one has nearly its likelihood, since it then fits noise.
        """
        fitted_rows, tracked_rows = subsample_rows(rows, MAX_FITTED_WINDOWS), rows
        if len(rows) > MAX_TRACKED_WINDOWS:
            runs = np.array_split(rows, len(rows) // BATCH_WINDOW_COUNT)
            tracked_rows = np.concatenate(runs[:: -(-len(rows) // MAX_TRACKED_WINDOWS)])
        magnitudes = self._get_magnitudes(feature.spectrum)[:, fitted_rows].transpose(1, 2, 0)
        relative = magnitudes / (magnitudes.max(axis=1, keepdims=True) + 1)
        harmonics = [harmonic for _, harmonic, _ in feature.terms]
        design = np.stack([relative[:, feature.get_term_columns(h)] for h in harmonics], axis=3)
        bin_response = unit * float(feature.spectrum.get_frequency(1, self.windows.hop))
        targets = self.y[fitted_rows] / bin_response - feature.spectrum.first_bin
        channels, penalties = list(range(design.shape[2])), PENALTIES
        models: dict[RateModel, float] = {}
        while channels:
            weights, loss = fit_shared_weights(design[:, :, channels], targets)
            integers = np.rint(
                rates.MAX_WEIGHT * weights / np.abs(weights).max(initial=1e-9)
            ).astype(int)
            terms = zip(product(channels, harmonics), integers.ravel().tolist(), strict=True)
            candidate = replace(feature, terms=tuple((*term, weight) for term, weight in terms))
            if integers.max() > 0 and integers.size <= rates.MAX_TERM_COUNT:
                fits = [self._fit_scale(candidate, penalty, tracked_rows) for penalty in penalties]
                model = min(fits, key=lambda model: np.mean(model.errors))
                penalties = (model.tracker.penalty,)
                loss += MIN_LOSS_PER_WEIGHT * weights.size
                models = {key: value for key, value in models.items() if value < loss}
                models[model] = loss
            order = np.argsort(np.abs(weights).sum(axis=1))
            channels = sorted(channels[index] for index in order[max(len(channels) // 4, 1) :])
        return list(models)

    def _fit_scale(self, feature: RateFeature, penalty: int, rows: Array) -> RateModel:
        # A brief artifact is in `n_hops` windows.
        tracker = RateTracker(penalty, min(self.windows.n_hops, MAX_HOLD_COUNT))
        frequencies = self.predict_rows(RateModel(feature, tracker, 1), rows, 0 * rows)
        scale = float(np.median(self.y[rows] / frequencies))
        errors = np.abs(scale * frequencies - self.y[rows])
        blocks = np.array_split(errors, min(ERROR_BLOCK_COUNT, len(rows)))
        return RateModel(feature, tracker, scale, tuple(map(np.mean, blocks)))


def design_feature(
    windows: Windows, limits: Array, harmonic_count: int, max_length: int
) -> RateFeature | None:
    """Return a feature, without weights, for the frequencies in `limits` in cycles per sample."""
    window, hop, (low, high) = windows.window, windows.hop, limits * RANGE_MARGINS
    block_rate = max(harmonic_count * high / MAX_CYCLES_PER_BLOCK, MIN_BLOCKS_PER_WINDOW / window)
    block_count = min(math.ceil(round(block_rate * hop, 6)), hop)
    while hop % block_count and hop // block_count < MIN_UNEVEN_BLOCK_LENGTH:
        block_count += 1
    length = min(len(rates.find_block_starts(window, hop, block_count)) // 4 * 4 - 1, max_length)
    period = 4 * round(BINS_PER_RESOLUTION * length / 4) + 2
    bins_per_frequency = period * hop / block_count
    # A peak in the first or last bin is unknown, so both are at least one bin outside `limits`.
    low_bin, high_bin = limits * bins_per_frequency
    first_bin = max(math.floor(min(low * bins_per_frequency, low_bin - 1)), 1)
    last_bin = math.ceil(max(high * bins_per_frequency, high_bin + 1))
    last_bin = min(last_bin, (period // 2 - 1) // harmonic_count)
    first_bin = min(first_bin, last_bin - 2)
    if length < 7 or first_bin < 1:
        return None
    spectrum = Spectrum(block_count, length, period, first_bin, harmonic_count * last_bin)
    terms = tuple((0, harmonic, 0) for harmonic in range(1, harmonic_count + 1))
    return RateFeature(spectrum, last_bin - first_bin + 1, terms)


def fit_shared_weights(design: Array, targets: Array) -> tuple[Array, float]:
    """Fit a softmax over candidates, whose logits share one vector of weights.

    `design` is shaped (windows, candidates, ...), and `targets` are fractional candidate indices.
    """
    row_count, candidate_count, *shape = design.shape
    columns = design.reshape(row_count * candidate_count, -1)
    distances = np.abs(np.arange(candidate_count) - targets.clip(0, candidate_count - 1)[:, None])
    expected = np.maximum(1 - distances, 0).ravel()

    def compute_loss(weights: Array) -> tuple[float, Array]:
        probabilities = compute_softmax((columns @ weights).reshape(row_count, -1)).ravel()
        loss = L2_PENALTY * weights @ weights / 2 - expected @ np.log(probabilities + 1e-300)
        return loss, (probabilities - expected) @ columns + L2_PENALTY * weights

    initial = np.zeros(columns.shape[1])
    result = minimize(compute_loss, initial, jac=True, method="L-BFGS-B", tol=1e-6)
    return np.asarray(result.x).reshape(shape), float(result.fun)


def select_model(models: list[RateModel]) -> RateModel:
    """Return the first of `models` whose error is within half a standard error of the lowest.

    Only the largest model of each spectrum competes: the tracked error depends on a few lost
    tracks, so the likelihood selects channels more reliably. Second harmonics need four times the
    multiplications, so they must lower the error by two standard errors of the paired differences.
    """
    largest = {model.feature.spectrum: model for model in models}
    models = [model for model in models if model is largest[model.feature.spectrum]]

    def select_first(candidates: list[RateModel], **tolerance: Any) -> RateModel:
        errors = np.array([model.errors for model in candidates])
        return candidates[is_within_one_standard_error(errors, **tolerance).argmax()]

    fundamental = [item for item in models if not item.feature.has_harmonics]
    finalists = [select_first(items, multiplier=0.5) for items in (fundamental, models) if items]
    return select_first(finalists, paired=True, multiplier=2)


def subsample_rows(rows: Array, max_count: int) -> Array:
    return rows[:: -(-len(rows) // max_count) or 1]
