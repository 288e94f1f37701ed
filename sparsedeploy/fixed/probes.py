"""Seeded synthetic rows, drawn from the summary statistics in a model file.

They are raw measurements or windows, before preprocessing. For rows of features, pass
`network.without_preprocessing`. RandomState is stable across NumPy releases, so exports are
reproducible.
"""

import math

import numpy as np
from numpy.random import RandomState

from sparsedeploy.arrays import Array
from sparsedeploy.network.layers import Quadratic
from sparsedeploy.network.model import Network
from sparsedeploy.network.preprocessing.features import Features
from sparsedeploy.network.preprocessing.windows import MAX_COUNT, Windows

_MAX_VALUES = 2**18  # Values per set of rows or per layer output, which bounds the time.
_MIN_ROWS, _MAX_ROWS = 256, 1024
_OUTLIER_STDS = 3
_MIN_NOISE = 1e-4  # In standard deviations; typical of a spectrometer's adjacent channels.
_SHRINK_STEPS = 8  # Each divides deviations by 4, and 4**-8 < _MIN_NOISE.


def choose_row_count(width: int) -> int:
    return int(np.clip(_MAX_VALUES // max(width, 1), _MIN_ROWS, _MAX_ROWS))


class _RowSampler:
    """Draws rows of a table."""

    def __init__(self, network: Network, columns: Features) -> None:
        self.network, self.columns, self.count = network, columns, _count_rows(network)

    def generate_typical_rows(self, seed: int) -> Array:
        """Use the training means and standard deviations, with one input at a limit in some rows.

        With a density gate, even rows are drawn from its clusters and have their correlations.
        """
        columns, switch, random = self.columns, self.network.switch, RandomState(seed)
        noise = random.standard_normal((self.count, columns.n_inputs))
        rows = columns.mean + columns.spread * noise
        gate = switch.gate if switch and len(self.network.preprocessing) == 1 else None
        if isinstance(gate, Quadratic):
            for k in range(gate.n_outputs):
                members = slice(2 * k, None, 2 * gate.n_outputs)
                scaled = gate.means[k] + _correlate_noise(noise[members], gate, k)
                is_modelled = gate.precisions[k] > 0
                np.copyto(rows[members], columns.center + columns.scale * scaled, where=is_modelled)
        if columns.n_inputs:
            outliers = np.arange(1, self.count, 4)
            limits = np.where(random.rand(len(outliers)) < 0.5, -np.inf, np.inf)
            rows[outliers, np.arange(len(outliers)) % columns.n_inputs] = limits
        return self._constrain_rows(rows)

    def generate_outlying_rows(self, seed: int) -> Array:
        """Use up to 3 times the training standard deviations, within the training ranges."""
        random = RandomState(seed + 100)
        noise = random.standard_normal((self.count // 2, self.columns.n_inputs))
        noise *= random.uniform(1, _OUTLIER_STDS, (len(noise), 1))
        return self._constrain_rows(self.columns.mean + self.columns.spread * noise)

    def generate_correlated_rows(self) -> Array:
        """Use a common factor or a very small variance, as in spectra and drifting sensors.

        Independent columns would saturate a model of their small differences, and mask its errors.
        """
        columns, random = self.columns, RandomState(400)
        common_factor = random.standard_normal((_MIN_ROWS, 1)) * (np.arange(_MIN_ROWS) % 2)[:, None]
        noise = random.standard_normal((_MIN_ROWS, columns.n_inputs))
        noise *= _MIN_NOISE ** random.rand(_MIN_ROWS, 1)
        return self._clip_rows(columns.mean + columns.spread * (common_factor + noise))

    def generate_corner_rows(self, count: int) -> Array:
        """Put every input at the minimum or the maximum of its training range."""
        is_high = RandomState(200).rand(count, self.columns.n_inputs) < 0.5
        is_high[:2] = [[False], [True]]
        return np.where(is_high, self.columns.high, self.columns.low)

    def generate_extreme_rows(self) -> Array:
        """Return rows far out of range, which maximize the sums, then rows of missing values."""
        columns = self.columns
        signs = RandomState(300).choice([-1.0, 1.0], (12, columns.n_inputs))
        signs[:2] = [[-1], [1]]
        out_of_range = signs * 1e38
        out_of_range[8:] = columns.mean + signs[8:] * 100 * (columns.high - columns.low)
        missing = [np.full(columns.n_inputs, marker) for marker in (np.nan, *columns.missing)]
        return np.vstack([out_of_range, *missing])

    def _clip_rows(self, rows: Array) -> Array:
        """Clip to the training ranges, and round category codes."""
        rows = np.clip(rows, self.columns.low, self.columns.high)
        return np.where(self.columns.is_categorical, np.rint(rows), rows)

    def _constrain_rows(self, rows: Array) -> Array:
        """Clip the rows, and shrink those that are out of range towards the mean.

        After preprocessing that removes a common factor, independent noise exceeds the ranges.
        """
        rows, is_numeric = self._clip_rows(rows), ~self.columns.is_categorical
        pending = np.arange(len(rows) * (len(self.network.preprocessing) > 1))
        for _ in range(_SHRINK_STEPS):
            if len(pending := pending[self.network.is_out_of_range(rows[pending])]):
                rows[pending] -= 0.75 * (rows[pending] - self.columns.mean) * is_numeric
        return rows


class _WindowSampler:
    """Draws windows of samples."""

    def __init__(self, network: Network, windows: Windows) -> None:
        self.windows, self.count = windows, _count_rows(network)

    def generate_typical_rows(self, seed: int, count: int | None = None) -> Array:
        """Draw white noise and random walks, with log-uniform amplitudes up to full scale."""
        random = RandomState(seed)
        counts = random.standard_normal((count or self.count, *self.windows.row_shape))
        counts[::2] = counts[::2].cumsum(axis=1) / math.sqrt(self.windows.window)
        counts *= MAX_COUNT ** random.rand(len(counts), 1, 1)
        return self.windows.convert_to_samples(np.rint(counts).clip(-MAX_COUNT, MAX_COUNT))

    def generate_outlying_rows(self, seed: int) -> Array:
        return self.generate_typical_rows(seed + 100, self.count // 2)

    def generate_correlated_rows(self) -> Array:
        """Return none, since the typical windows include random walks."""
        return np.empty((0, *self.windows.row_shape))

    def generate_corner_rows(self, count: int, seed: int = 200) -> Array:
        """Put every sample at full scale."""
        signs = RandomState(seed).choice([-1, 1], (count, *self.windows.row_shape))
        signs[:2] = [[[-1]], [[1]]]
        return self.windows.convert_to_samples(signs * MAX_COUNT)

    def generate_extreme_rows(self) -> Array:
        return self.generate_corner_rows(12, seed=300)


def select_sampler(network: Network) -> _RowSampler | _WindowSampler:
    if isinstance(network.source, Windows):
        return _WindowSampler(network, network.source)
    return _RowSampler(network, network.source)


def generate_typical_rows(network: Network, seed: int = 0) -> Array:
    return select_sampler(network).generate_typical_rows(seed)


def generate_outlying_rows(network: Network, seed: int = 0) -> Array:
    return select_sampler(network).generate_outlying_rows(seed)


def generate_corner_rows(network: Network, count: int = _MIN_ROWS) -> Array:
    return select_sampler(network).generate_corner_rows(count)


def generate_extreme_rows(network: Network) -> Array:
    return select_sampler(network).generate_extreme_rows()


def _count_rows(network: Network) -> int:
    widths = math.prod(network.source.row_shape), *(layer.n_outputs for layer in network.layers)
    return choose_row_count(max(widths))


def _correlate_noise(noise: Array, gate: Quadratic, k: int) -> Array:
    """Transform white noise to the covariance of the gate's cluster `k`."""
    root = np.sqrt(np.where(gate.precisions[k] > 0, gate.precisions[k], 1))
    _, singular_values, axes = np.linalg.svd(gate.projections[k] / root, full_matrices=False)
    stretch = 1 / np.sqrt(np.maximum(1 - singular_values**2, 1e-12)) - 1
    return (noise + (noise @ axes.T * stretch) @ axes) / root
