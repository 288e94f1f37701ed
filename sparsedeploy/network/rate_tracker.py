"""The postprocessor of a periodic model, which tracks the rate over the windows of a recording."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.errors import require
from sparsedeploy.network.postprocessing import Postprocessor
from sparsedeploy.network.preprocessing.rate_features import (
    CONFIDENCE_THRESHOLD,
    ConfidenceFeature,
    RateFeature,
)
from sparsedeploy.network.preprocessing.steps import Pipeline
from sparsedeploy.network.preprocessing.windows import Windows, transpose_to_channel_major
from sparsedeploy.network.recordings import find_recording_edges

MAX_PENALTY = 2**13  # Path scores then stay within +-2**23.
MAX_HOLD_COUNT, BATCH_WINDOW_COUNT = 254, 64


@dataclass(frozen=True)
class RateTracker(Postprocessor):
    """The forward pass of the Viterbi algorithm over the candidate frequencies.

    A move of d > 0 bins in one hop costs `penalty * (2 * d - 1)`. After `hold_count` consecutive
    windows of low confidence, each further one halves the earlier path scores. A track therefore
    survives a brief artifact, but a track through noise does not outlast the noise.
    """

    TAG = "rate_tracker"

    penalty: int
    hold_count: int = 0

    def __post_init__(self) -> None:
        require(
            0 <= self.penalty <= MAX_PENALTY and 0 <= self.hold_count <= MAX_HOLD_COUNT,
            f"{self} needs a penalty from 0 to {MAX_PENALTY}, and a hold_count from 0 to "
            f"{MAX_HOLD_COUNT}",
        )

    def check_fit(self, class_count: int) -> None:
        require(not class_count, "a periodic model must be a regression")

    def accumulate_scores(self, scores: Array, is_unknown: Array, edges: Array) -> Array:
        """Return the score of the best path to each candidate, restarting at each of `edges`."""
        bins = np.arange(scores.shape[1])
        costs = self.penalty * np.maximum(2 * np.abs(bins - bins[:, None]) - 1, 0)
        paths = scores.copy()
        for start, stop in pairwise(edges):
            unknown_count = int(is_unknown[start])
            for row in range(start + 1, stop):
                unknown_count = unknown_count + 1 if is_unknown[row] else 0
                previous = paths[row - 1] - paths[row - 1].max()
                paths[row] += (previous - costs).max(axis=1) >> (unknown_count > self.hold_count)
        return paths

    def track_features(self, windows: Windows, X: Array, recordings: Array | None) -> Array:
        """Return `windows(X)` with the tracked frequency in place of each window's own."""
        rate, *others = windows.units
        assert isinstance(rate, RateFeature)
        features = np.zeros((len(X), len(windows.units)))
        scores = np.zeros((len(X), rate.candidate_count), np.int64)
        for start in range(0, len(X), BATCH_WINDOW_COUNT):
            batch = slice(start, start + BATCH_WINDOW_COUNT)
            counts = transpose_to_channel_major(windows.convert_to_counts(X[batch]))
            scores[batch] = rate.compute_scores(counts, windows.hop)
            for confidence in others:
                features[batch, 1] = confidence(counts, windows.hop)
        is_unknown = (features[:, 1:] < CONFIDENCE_THRESHOLD).any(axis=1)
        edges = find_recording_edges(len(X), recordings)
        features[:, 0] = rate.locate_peaks(self.accumulate_scores(scores, is_unknown, edges))
        return features


def check_periodic_parts(pipeline: Pipeline, tracker: RateTracker | None) -> None:
    """Raise InputError unless a model has all parts of a periodic model, or none."""
    features = pipeline[0].units if isinstance(pipeline[0], Windows) else ()
    match features:
        case [RateFeature()]:
            is_complete = True
        case [RateFeature() as rate, ConfidenceFeature() as confidence]:
            is_complete = (
                confidence.spectrum in (rate.spectrum, rate.candidate_spectrum)
                and confidence.channel in rate.channels
            )
        case _:
            is_complete = False
    if tracker or any(isinstance(item, RateFeature | ConfidenceFeature) for item in features):
        require(
            tracker and is_complete and len(pipeline) == 2,
            "a periodic model must be a regression with a rate tracker, whose window features are "
            "a rate and optionally the confidence of one of its channels",
        )
