"""Spectra: finding their channels in a table, and Savitzky-Golay filters as matrices."""

import re
from dataclasses import dataclass

import numpy as np

from sparsedeploy.arrays import Array

MIN_CHANNELS = 16
MAX_FILTERED_CHANNELS = 8000  # A filter is a square matrix, which then takes 0.5 GB.
MIN_CORRELATION = 0.9  # between neighbouring channels
MAX_ROUGHNESS = 0.5  # one minus that correlation, over the same between distant channels
DEGREE = 2  # of the polynomial that a filter fits in each window
# The default window, as a fraction of the channels; an absorption band is usually much wider.
WINDOW_FRACTION, WINDOW_LIMITS = 0.02, (7, 25)
_NUMBER = re.compile(r"\d+(?:[.,]\d+)?")


def find_channels(names: tuple[str, ...], eligible: Array) -> Array:
    """Return the mask of the columns whose names differ only in a number, as in nm850, nm852, ...

    If the most frequent pattern covers under half of the mask `eligible`, return that mask.
    """
    patterns = np.array([_NUMBER.sub("0", name) for name in names])
    unique, counts = np.unique(patterns[eligible], return_counts=True)
    is_dominant = 2 * counts.max() >= eligible.sum()
    return eligible & (patterns == unique[counts.argmax()]) if is_dominant else eligible


def is_spectrum(X: Array) -> bool:
    """Whether adjacent columns are highly correlated, and far more than distant ones."""
    if X.shape[1] < MIN_CHANNELS or np.mean(X == 0) > 0.5:
        return False
    std = X.std(axis=0)
    scaled = (X - X.mean(axis=0)) / np.where(std > 0, std, np.inf)
    near, far = (
        np.median(np.square(scaled[:, lag:] - scaled[:, :-lag]).mean(axis=0)) / 2
        for lag in (1, X.shape[1] // 4)
    )
    return bool(near < 1 - MIN_CORRELATION and near < MAX_ROUGHNESS * far)


def get_default_window(n_channels: int) -> int:
    return min(int(np.clip(WINDOW_FRACTION * n_channels, *WINDOW_LIMITS)), n_channels - 1) | 1


@dataclass(frozen=True)
class SavitzkyGolay:
    """A derivative of order 0, 1 or 2 over `window` channels, decimated by `stride`."""

    order: int
    window: int
    stride: int = 1

    @property
    def name(self) -> str:
        descriptions = ("smoothing", "first derivative", "second derivative")
        return f"{descriptions[self.order]} over {self.window} channels"

    def build_matrix(self, spectrum: Array) -> tuple[Array, Array]:
        """Return the linear map of all columns, and the input column of each output.

        The columns outside the mask `spectrum` pass through.
        """
        from scipy.signal import savgol_filter

        indices = np.flatnonzero(spectrum)
        is_output = ~spectrum
        is_output[indices[:: self.stride]] = True
        outputs = np.flatnonzero(is_output)
        matrix = 1.0 * (np.c_[: len(spectrum)] == outputs)
        # Column k is the filter for position k of a window. Only near the ends is that off-centre.
        kernels = savgol_filter(np.eye(self.window), self.window, DEGREE, self.order)
        channels = np.arange(0, len(indices), self.stride)
        starts = np.clip(channels - self.window // 2, 0, len(indices) - self.window)
        rows = indices[starts + np.c_[: self.window]]
        matrix[rows, np.flatnonzero(spectrum[outputs])] = kernels[:, channels - starts]
        return matrix, outputs
