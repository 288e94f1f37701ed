"""Greedy selection of range checks on features and norms, by the simulated faults they detect."""

from dataclasses import replace

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.network.model import Network
from sparsedeploy.network.novelty import NoveltyDetector
from sparsedeploy.training.novelty.faults import ONE_CHANNEL, simulate_faults
from sparsedeploy.training.novelty.limits import CalibrationSet, estimate_exceedance
from sparsedeploy.training.novelty.window_features import CycleBudget, build_norm_bounds, get_cycles

# The minimum offset of a bound from the training range, as a fraction of that range, is
# max(MIN_OFFSET, OFFSET_ROW_COUNT / row count). The candidates are multiples of it, widest first.
MIN_OFFSET, OFFSET_ROW_COUNT = 0.02, 10
OFFSET_MULTIPLES = 1.5 ** np.arange(11, -1, -1)
MAX_TABLE_OFFSET = 0.4  # Keeps a table's bound within the headroom of its integer inputs.
NORM_TOLERANCE = 1.1  # Sensors differ in gain by a few percent, and wrong ranges by 2 or more.
NORM_FLOOR = 1e-3  # Added to a norm, which is about 1, before its logarithm is taken.
# Fractions of the false alarm rate: trimmed from each end of a range, and allowed for all bounds.
TRIMMED_FRACTION, BOUND_RATE_FRACTION = 0.05, 0.5
COST_EXPONENT = 0.25  # Small, so that one costly, complete check beats many cheap, partial ones.
MIN_DETECTION_RATE = 0.25  # The fraction of a fault's rows that exempts a bound from a budget.
MIN_FLAT_FRACTION, MIN_LOSS_GAIN = 0.9, 0.9 * ONE_CHANNEL
UNBOUNDED = 1e12


class BoundSelector:
    """Selects upper bounds on the columns `[values, -values]`, so that half are lower bounds.

    The values are the features `data.x[:, features]` of the rows `X`, and each sensor's log norm. A
    candidate's false alarm rate is the larger of its cross-validated rate and, with `groups`, its
    predicted rate for a new group. Arrays over the candidates have the shape (multiples, columns).
    """

    def __init__(
        self, network: Network, X: Array, data: CalibrationSet, features: Array, rate: float
    ) -> None:
        self.rate, self.features, self.norm_bounds = rate, features, build_norm_bounds(network)
        self.is_windowed, self.faults = bool(network.windows), simulate_faults(network, X)
        self.undetected = self.faults.weights.copy()
        values, faulty = self._compute_values(data.x), self._compute_values(self.faults.features)
        self.candidates = self._list_candidates(values)
        self.detections = faulty > self.candidates[:, None]
        flat = self._compute_values(self.faults.flat_features)
        self.detects_flat = (flat > self.candidates[:, None]).mean(axis=1) >= MIN_FLAT_FRACTION
        self.held_out_rates = self.rates = sum(
            (values[test] > self._list_candidates(values[train])[:, None]).sum(axis=1)
            for train, test in data.splits
        ) / sum(test.sum() for _, test in data.splits)
        if data.groups is not None:
            predicted_rates = estimate_exceedance(
                values, data.classes, data.groups, self.candidates
            )
            self.rates = np.maximum(self.rates, predicted_rates)
        self.bounds = np.full(values.shape[1], np.inf)

    def select_bounds(self, budget: CycleBudget, min_gain: float, reserved: float = 0) -> None:
        """Add bounds by weight of detected faults per cost, leaving `reserved` cycles.

        The bounds divide their false alarm rate in proportion to the weight that each detects.
        Neither few groups nor a small model may leave a failed sensor undetected, so a bound that
        detects a severe fault may have that whole rate and exceed a windowed model's
        `budget`, and one that detects a signal loss needs only its cross-validated rate, if it
        also detects a stuck signal. A bound on a channel's level does not: it detects zeros only
        because the training groups' levels happen to have one sign.
        """
        inputs = 2 * [*self.features[:, None], *(bound.axes for bound in self.norm_bounds)]
        axis_counts = [0] * len(self.features) + [len(bound.axes) for bound in self.norm_bounds]
        faults, max_rate = self.faults, BOUND_RATE_FRACTION * self.rate
        while (rows := np.flatnonzero(self.undetected)).size:
            is_computed = np.isfinite(self.bounds).reshape(2, -1).any(axis=0)
            norm_cycles = get_cycles("novelty_axis") * np.tile(axis_counts * ~is_computed, 2)
            cycles = get_cycles("novelty_bound") + norm_cycles
            costs = cycles + [budget.feature_cycles[indices].sum() for indices in inputs]
            masks = [np.ones(len(rows)), faults.is_severe[rows], faults.is_signal_loss[rows]]
            terms = np.vstack([self.undetected[rows] * masks, masks[1]])
            gains, severe_gains, loss_gains, severe_counts = np.stack(
                [terms @ detected[rows] for detected in self.detections], axis=1
            )
            loss_gains *= self.detects_flat
            is_essential = severe_counts >= MIN_DETECTION_RATE * faults.row_count
            gains = np.max(
                [
                    gains * (self.rates <= max_rate * gains / faults.weights.sum()),
                    severe_gains * (is_essential & (self.rates <= max_rate)),
                    loss_gains * (self.held_out_rates <= max_rate) * (loss_gains >= MIN_LOSS_GAIN),
                ],
                axis=0,
            )
            is_exempt = self.is_windowed & is_essential
            gains *= (gains >= min_gain) & (is_exempt | (costs <= budget.cycles - reserved))
            utilities = gains / costs**COST_EXPONENT / (1 + self.rates / self.rate)
            if not utilities.any():
                return
            multiple, column = np.unravel_index(utilities.argmax(), utilities.shape)
            budget.spend_cycles(float(cycles[column]), inputs[column])
            self.bounds[column] = self.candidates[multiple, column]
            self.undetected *= ~self.detections[multiple, :, column]

    def add_bounds(self, detector: NoveltyDetector) -> NoveltyDetector:
        """Return `detector` with the selected bounds."""
        count, is_bounded = len(self.features), np.isfinite(self.bounds).reshape(2, -1).any(axis=0)
        intervals = self.bounds.reshape(2, -1).T[:, ::-1] * [-1, 1]
        norms = (np.exp(intervals[count:]) - NORM_FLOOR).clip(0, UNBOUNDED).tolist()
        norm_bounds = tuple(
            replace(self.norm_bounds[index], low=norms[index][0], high=norms[index][1])
            for index in np.flatnonzero(is_bounded[count:])
        )
        indices = np.flatnonzero(is_bounded[:count])
        low, high = intervals[indices].T.clip(-UNBOUNDED, UNBOUNDED)
        return replace(
            detector,
            bounded_features=self.features[indices],
            low=low,
            high=high,
            norm_bounds=norm_bounds,
        )

    def _compute_values(self, x: Array) -> Array:
        log_norms = (np.log(bound.compute_norms(x) + NORM_FLOOR) for bound in self.norm_bounds)
        values = np.column_stack([x[:, self.features], *log_norms])
        return np.hstack([values, -values])

    def _list_candidates(self, values: Array) -> Array:
        rank = len(values) - 1 - int(TRIMMED_FRACTION * self.rate * len(values))
        maxima = np.partition(values, rank, axis=0)[rank].reshape(2, -1)
        minimum = max(MIN_OFFSET, OFFSET_ROW_COUNT / len(values))
        fractions = minimum * OFFSET_MULTIPLES
        if not self.is_windowed:
            fractions = fractions.clip(max=max(MAX_TABLE_OFFSET, minimum))
        candidates = maxima + fractions[:, None, None] * maxima.sum(axis=0)
        candidates[..., len(self.features) :] += np.log(NORM_TOLERANCE)
        return candidates.reshape(len(fractions), -1)
