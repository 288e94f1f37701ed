"""Evaluating the error of quantization plans on a fixed set of real and synthetic rows."""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.fixed import probes
from sparsedeploy.fixed.dense import FormatOverflowError, IntDense
from sparsedeploy.fixed.heads import PROBABILITY_TOLERANCE
from sparsedeploy.fixed.network import IntNetwork, IntNetworkBuilder, QuantizationPlan
from sparsedeploy.fixed.simulator import SimulationResult, predict_integers, split_batches
from sparsedeploy.fixed.softmax import estimate_boundary_errors
from sparsedeploy.fixed.tolerance import compare_features
from sparsedeploy.network.calibration import HEADROOMS
from sparsedeploy.network.preprocessing.features import Features
from sparsedeploy.network.preprocessing.steps import apply_pipeline

# Future rows outnumber the evaluated ones, so their maximum error is slightly larger.
TOLERANCE_FRACTION = 0.85
# A model that needs 32-bit inputs depends on correlations that synthetic rows lack.
_INT32_SAFETY_FACTOR = 4
_SPIKE_COUNT = 128  # Rows per headroom.
_EXTRAPOLATION = 0.25  # Interpolation coefficients range from -0.25 to 1.25.

# Unscaled features in float64 and as the device computes them; and whether the rows are plausible,
# and real.
type _RowSet = tuple[Array, Array, bool, bool]


class PrecisionResult(NamedTuple):
    """`errors` is each output's maximum error on the real rows, or if none, the plausible rows.

    `utilization` is the fraction of the tolerance used, including safety margins; a plan is
    acceptable if it is at most 1. `changed_label_count` counts real rows that cross the threshold.
    """

    fixed: IntNetwork
    errors: Array
    utilization: float
    changed_label_count: int


class PrecisionEvaluator:
    """Compares errors with TOLERANCE_FRACTION times the tolerance.

    A plausible row, which resembles real data, is also evaluated as if it lay on a decision
    boundary, where a probability is most sensitive to the error of a logit.
    """

    def __init__(
        self, builder: IntNetworkBuilder, max_error: Array, rows: Array | None, is_training: bool
    ) -> None:
        """With `is_training`, `rows` are taken to be representative of future rows."""
        self.builder, self.network = builder, builder.network
        self.max_error, self.is_training = max_error, is_training
        exact, computed, plausible, real = zip(*self._build_row_sets(rows), strict=True)
        sizes = list(map(len, exact))
        self.is_plausible, self.is_real = np.repeat(plausible, sizes), np.repeat(real, sizes)
        self.is_reported = self.is_plausible if rows is None else self.is_real
        self.computed, self.scaled = np.vstack(computed), self.network.features(np.vstack(exact))
        self.sums = self.network.forward(self.scaled)
        self._encoded: dict[tuple[float, str, int], tuple[Array, ...]] = {}

    def _build_row_sets(self, rows: Array | None) -> list[_RowSet]:
        network, pipeline, is_training = self.network, self.builder.preprocessing, self.is_training

        def from_measurements(X: Array, is_plausible: bool, is_real: bool = False) -> _RowSet:
            exact = apply_pipeline(network.preprocessing[:-1], X)
            return exact, pipeline(X)[0] if pipeline else exact, is_plausible, is_real

        def from_features(features: Array, is_plausible: bool) -> _RowSet:
            features = features if pipeline else np.rint(features)
            return features, features, is_plausible, False

        sampler = probes.select_sampler(network.without_preprocessing)
        row_sets = [from_features(sampler.generate_typical_rows(0), not is_training)]
        row_sets.append(from_features(sampler.generate_outlying_rows(0), False))
        if pipeline and pipeline.steps:
            typical = probes.generate_typical_rows(network)
            row_sets.append(from_measurements(typical, not is_training))
        if rows is not None:
            row_sets.append(from_measurements(rows, True, is_real=True))
        plausible = row_sets[-1 if is_training else 0][1].astype(np.float64)
        correlated = (
            _interpolate_rows(plausible) if is_training else sampler.generate_correlated_rows()
        )
        headrooms = HEADROOMS if is_training else HEADROOMS[:1]  # Only calibration increases it.
        spikes = _generate_spikes(plausible, network.features, headrooms)
        return [*row_sets, from_features(correlated, True), from_features(spikes, False)]

    def find_first_acceptable(
        self, plans: Iterable[QuantizationPlan], baseline: PrecisionResult | None = None
    ) -> PrecisionResult | None:
        """Return the first plan within tolerance that changes no more labels than `baseline`."""
        for plan in plans:
            with suppress(FormatOverflowError):
                result = self(self.builder(plan))
                max_changed_count = (baseline or result).changed_label_count
                if result.utilization <= 1 and result.changed_label_count <= max_changed_count:
                    return result
        return None

    def __call__(self, fixed: IntNetwork) -> PrecisionResult:
        plan, head = fixed.plan, self.network.head
        key = plan.headroom, plan.steps, plan.input_bits
        if key not in self._encoded:
            batches = split_batches(fixed, self.computed)
            parts = [fixed.encoder.rescale(self.computed[batch]) for batch in batches]
            self._encoded = {key: tuple(map(np.concatenate, zip(*parts, strict=True)))}
        x, status = self._encoded[key]
        scores, index = predict_integers(fixed, x)
        run = SimulationResult(
            status, scores, index, fixed.head.decode(scores), np.zeros(len(x), bool)
        )
        comparison = compare_features(fixed, self.scaled, self.sums, x, run)

        is_boundary_row = self.is_plausible & comparison.is_included
        boundary_error = self._compute_boundary_errors(fixed, x, scores)[is_boundary_row].max(
            initial=0
        )
        if plan.steps != "shared":  # A shared scale halves the weight table, so it needs no margin.
            boundary_error /= TOLERANCE_FRACTION
        relative_error = (comparison.max_errors / self.max_error).max()
        utilization = max(relative_error / TOLERANCE_FRACTION, boundary_error)
        if plan.input_bits == 32 and not self.is_training:
            utilization *= _INT32_SAFETY_FACTOR
        changed_count = 0
        if head.threshold is not None:  # A threshold is often adjacent to a training row.
            is_changed = index != head.decide_rows(head.decode_values(self.sums))
            changed_count = int((is_changed & self.is_real & comparison.is_included).sum())
        errors = comparison.errors[self.is_reported].max(axis=0, initial=0)
        return PrecisionResult(fixed, errors, float(utilization), changed_count)

    def _compute_boundary_errors(self, fixed: IntNetwork, x: Array, scores: Array) -> Array:
        """Return each row's error / tolerance, as if it lay on a class or cluster boundary."""
        if fixed.switch and self.network.switch and isinstance(fixed.switch.gate, IntDense):
            logits = fixed.switch.gate(x) * fixed.switch.logit_scale
            expected = self.network.switch.gate(self.scaled)
            return estimate_boundary_errors(logits, expected, discount=True) / PROBABILITY_TOLERANCE
        # Synthetic rows may all be far from the boundary, so their margin gives no discount.
        discount = self.is_training or fixed.plan.steps == "shared"
        return fixed.head.estimate_boundary_errors(scores, self.sums, discount) / self.max_error[0]


def _interpolate_rows(features: Array) -> Array:
    """Return points on lines through pairs of rows, which preserve the data's correlations."""
    random = np.random.RandomState(500)
    count = probes.choose_row_count(features.shape[1])
    first, second = features[random.randint(len(features), size=(2, count))]
    coefficients = random.uniform(-_EXTRAPOLATION, 1 + _EXTRAPOLATION, (count, 1))
    return first + coefficients * (second - first)


def _generate_spikes(rows: Array, features: Features, headrooms: tuple[float, ...]) -> Array:
    """Return rows with one feature at a limit of its valid range, heaviest tails first."""
    if not features.n_inputs:
        return rows
    midpoint, half_range = (features.high + features.low) / 2, (features.high - features.low) / 2
    stds = np.where(features.spread > 0, features.spread, 1)
    order = np.argsort(-half_range / stds, kind="stable")
    spike_index = np.arange(_SPIKE_COUNT * len(headrooms))
    columns = order[spike_index % _SPIKE_COUNT // 2 % len(order)]
    spikes = rows[spike_index % len(rows)]
    offset = np.repeat(headrooms, _SPIKE_COUNT) * (-1) ** spike_index
    spikes[spike_index, columns] = midpoint[columns] + offset * half_range[columns]
    return spikes
