"""The adapter in integers, as the `NAME_adapter` functions compute it.

No sequence of examples overflows it, because every bound below holds for any state:

- A shift moves to a point between itself and a target within 16 bits. The weights and the residual
  offsets are functions of the shift alone, and saturate at 16 bits.
- With n features, a sum of weights times inputs is within n * 2**30, and `score_shift` is at least
  log2(n) + 2. So its part of a score is within 2**28.
- A bias is a peak, a correction and a penalty, each within 2**29. A spare class without examples
  subtracts at most 2**27 more. A score is therefore within 2**31 - 2**27.
"""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.fixed.novelty import IntNoveltyDetector
from sparsedeploy.fixed.parameters import INT16_MAX, QuantizationParameters, compute_bit_length
from sparsedeploy.network.adaptation import compute_mode_offsets
from sparsedeploy.network.adapter import MAX_EXAMPLE_COUNT, SPARE_MARGIN, Adapter, Discriminant
from sparsedeploy.network.file import compute_fingerprint
from sparsedeploy.network.model import Network

BAD_CLASS, BAD_ADAPTER = -64, -128
ONE = 2**15  # Gains and rates are in Q15.
MAX_BIAS_TERM = 2**29
MIN_SCORE_SCALE = SPARE_MARGIN / 2**27
# No weight saturates while a mean is within this Mahalanobis distance of the center of the classes,
# or within SATURATION_RATIO times the distance of the farthest trained class.
SATURATION_DISTANCE, SATURATION_RATIO = 24.0, 3.0
CHECKSUM_MULTIPLIER = 0x9E3779B1  # Odd, so that each step of the checksum is a bijection.


@dataclass(frozen=True, eq=False)
class IntDiscriminant:
    """`weights = initial_weights + (precision @ shift >> sum_shift + row_shifts + 1)`, rounded and
    saturated, and `score = (weights @ x >> score_shift) + bias`.

    `peaks` holds each class's score at its trained mean. The width is padded to an even number.
    """

    initial_weights: Array
    precision: Array
    sum_shift: int
    row_shifts: Array
    score_shift: int
    peaks: Array
    penalty: int
    spare_margin: int


@dataclass(frozen=True, eq=False)
class IntAdapter:
    """A state is an array of `field_type`, with a record for each class.

    `means` and the shifts are in counts of `x >> input_shift`. So are the `mode_means` m of an
    anomaly model with modes, whose nearest maximizes `mode_weights[k] @ (2 * x - m[0] - m[k])`.
    """

    source: Adapter
    input_shift: int
    means: Array
    mode_means: Array
    mode_weights: Array
    discriminant: IntDiscriminant | None
    guard: IntNoveltyDetector | None
    model_id: int

    max_count, checksum_multiplier = MAX_EXAMPLE_COUNT, CHECKSUM_MULTIPLIER

    @property
    def class_count(self) -> int:
        return len(self.means)

    @property
    def gain(self) -> int:
        return round(self.source.gain * ONE)

    @cached_property
    def rates(self) -> Array:
        """Element n is 1 / (n + 1) in Q15."""
        return np.rint(ONE / np.arange(1, self.max_count + self.source.prior_count + 1)).astype(int)

    @cached_property
    def field_type(self) -> np.dtype:
        """Each array has an even length, so the struct has no padding and each is word-aligned."""
        lengths = {
            "weights": len(self.discriminant.precision) if self.discriminant else 0,
            "shifts": self.means.shape[1],
            "residual_offsets": len(self.guard.shifts) if self.guard else 0,
        }
        arrays = [(name, "<i2", (_round_to_even(n),)) for name, n in lengths.items() if n]
        scalars = ["bias"] * bool(self.discriminant) + ["example_count"]
        return np.dtype([*arrays, *((name, "<i4") for name in scalars)])

    @property
    def state_size(self) -> int:
        return self.class_count * (self.field_type.itemsize + 4) + 4

    def create_state(self) -> Array:
        state = np.zeros(self.class_count, self.field_type)
        for class_index in range(self.class_count):
            self._derive_fields(state[class_index], class_index)
        return state

    def add_example(self, state: Array, x: Array, class_index: int) -> None:
        """Update `state` in place with the encoded row `x`."""
        fields, is_spare = state[class_index], self.source.is_spare[class_index]
        fields["example_count"] = min(fields["example_count"] + 1, self.max_count)
        gain, rate = ONE if is_spare else self.gain, self._get_rate(fields, class_index)[0]
        x, shifts = x.astype(np.int64) >> self.input_shift, fields["shifts"][: len(x)]
        mean = self.means[class_index]
        if len(self.mode_means):
            terms = self.mode_weights * (2 * (x - shifts) - self.mode_means[0] - self.mode_means)
            mean = self.mode_means[terms.sum(axis=1).argmax()]
        targets = _saturate_int16(((x - mean) * gain + ONE // 2) >> 15)
        shifts[:] = shifts + (((targets - shifts) * rate + ONE // 2) >> 15)
        self._derive_fields(fields, class_index)

    def compute_scores(self, state: Array, x: Array) -> Array:
        assert self.discriminant
        weights = state["weights"][:, : x.shape[1]].astype(np.int64)
        sums = (x[:, : weights.shape[1]].astype(np.int64) >> self.input_shift) @ weights.T
        scores = (sums >> self.discriminant.score_shift) + state["bias"]
        is_unused = self.source.is_spare & (state["example_count"] == 0)
        return np.where(is_unused, scores[:, :1] - self.discriminant.spare_margin, scores)

    def subtract_baseline(self, state: Array, x: Array) -> Array:
        """With one class, the input of `NAME_predict`."""
        shifts = state["shifts"][0, : x.shape[1]].astype(np.int64) << self.input_shift
        limit = (ONE << self.input_shift) - 1
        return np.clip(x - shifts, -limit, limit)

    def serialize_state(self, state: Array) -> bytes:
        """The bytes of `NAME_adapter` on a little-endian core."""
        words = []
        for class_index, record in enumerate(state.view("<u4").reshape(len(state), -1).tolist()):
            checksum = self.model_id ^ class_index
            for word in record:
                checksum = (checksum ^ word) * CHECKSUM_MULTIPLIER % 2**32
                checksum ^= checksum >> 15
            words += [*record, checksum]
        return np.array([*words, state["example_count"].any()], "<u4").tobytes()

    def _get_rate(self, fields: Array, class_index: int) -> tuple[int, int]:
        """Return 1 / (n + prior) and n / (n + prior) in Q15, which are 0 for n = 0."""
        count = int(fields["example_count"])
        prior = self.source.prior_count * (class_index < self.source.trained_count)
        rate = self.rates[count - 1 + prior] if count else 0
        return rate, count * rate

    def _derive_fields(self, fields: Array, class_index: int) -> None:
        shifts = fields["shifts"].astype(np.int64)
        if guard := self.guard:
            sums = (guard.weights[class_index] * shifts[guard.source.terms]).sum(axis=1)
            fields["residual_offsets"][: len(sums)] = _saturate_int16(-sums >> guard.shifts)
        if readout := self.discriminant:
            initial, width = readout.initial_weights[class_index], len(readout.precision)
            shifts, means = shifts[:width], np.append(self.means[class_index], 0)[:width]
            products = readout.precision @ shifts >> readout.sum_shift + readout.row_shifts
            changes = (products + 1) >> 1
            fields["weights"] = weights = _saturate_int16(initial + changes)
            # The score at the new mean is the peak plus half of (weights - initial) @ shifts.
            correction = 2 * (weights @ means) + (weights - initial) @ shifts
            fraction = self._get_rate(fields, class_index)[1]
            penalty = readout.penalty * (fraction**2 >> 15) >> 15
            bias = readout.peaks[class_index] - (correction >> readout.score_shift + 1) - penalty
            fields["bias"] = bias


def get_min_score_scale(adapter: Adapter | None, inputs: QuantizationParameters) -> float:
    """The smallest scale of the network's scores at which every adapted score fits 32 bits."""
    if not (adapter and adapter.discriminant):
        return 0.0
    min_shift = _get_sum_shift(adapter.discriminant) + 2
    return max(_get_weight_scale(adapter, inputs) * 2**min_shift, MIN_SCORE_SCALE)


def quantize_adapter(
    network: Network,
    inputs: QuantizationParameters,
    scores: QuantizationParameters,
    guard: IntNoveltyDetector | None,
) -> IntAdapter | None:
    if (adapter := network.adapter) is None:
        return None
    input_shift, scale, offset = _narrow_inputs(inputs)
    means = _saturate_int16(np.rint((adapter.means - offset) / scale))
    discriminant = (
        _quantize_discriminant(adapter, inputs, scores, means) if adapter.discriminant else None
    )
    # A state has the same meaning in all exports with these weights and these scales.
    identity = compute_fingerprint(replace(network, calibration={})).encode() + means.tobytes()
    identity += np.r_[scale, scores.scale].astype("<f4").tobytes()
    model_id = int.from_bytes(hashlib.sha256(identity).digest()[:4])
    mode_means = mode_weights = compute_mode_offsets(network)
    if len(mode_means):
        whitening = network.dense_layers[0].weights
        mode_weights = (mode_means - mode_means[0]) @ whitening @ whitening.T * scale
        mode_weights = np.rint(INT16_MAX * mode_weights / (abs(mode_weights).max() or 1)).astype(
            int
        )
        mode_means = _saturate_int16(np.rint((adapter.means + mode_means - offset) / scale))
    modes = mode_means, mode_weights
    return IntAdapter(adapter, input_shift, means, *modes, discriminant, guard, model_id)


def estimate_adapter_cost(adapter: Adapter) -> Array:
    """Approximate flash, RAM and cycles that an adapter adds to a prediction."""
    class_count, width = adapter.means.shape
    weight_count = width * bool(adapter.discriminant)
    record_bytes = 2 * (width + weight_count)
    flash = 1300 + class_count * record_bytes + weight_count * (2 * weight_count + 12)
    return np.array([flash, 80 + class_count * (record_bytes + 12), 10 * class_count])


def _quantize_discriminant(
    adapter: Adapter, inputs: QuantizationParameters, scores: QuantizationParameters, means: Array
) -> IntDiscriminant:
    discriminant, (_, scale, offset) = adapter.discriminant, _narrow_inputs(inputs)
    assert discriminant
    features, score_scale = discriminant.features, scores.scale[0]
    score_shift = min(int(np.log2(score_scale / _get_weight_scale(adapter, inputs)) + 1e-9), 60)
    gains = scale[features] * 2.0**score_shift / score_scale
    width = _round_to_even(features[-1] + 1)
    weights, precision = np.zeros((len(means), width)), np.zeros((width, width))

    # Fractions of 1 give the spare classes their own weights, and no penalty makes them neutral.
    unpenalized = replace(adapter, discriminant=replace(discriminant, penalty=0.0))
    real_weights, bias = unpenalized.compute_readout(0.0, np.ones(len(means)))
    weights[:, features] = real_weights * gains
    peaks = (real_weights * (offset + scale * means)[:, features]).sum(axis=1) + bias
    precision[np.ix_(features, features)] = discriminant.precision * np.outer(
        gains, scale[features]
    )
    sum_shift = _get_sum_shift(discriminant)
    row_shifts = (15 - compute_bit_length(np.abs(precision).max(axis=1))).clip(sum_shift + 1, 31)

    def quantize_score(logits: Array | float) -> Array:
        return np.rint(logits / score_scale).clip(-MAX_BIAS_TERM, MAX_BIAS_TERM).astype(np.int64)

    return IntDiscriminant(
        _saturate_int16(np.rint(weights)),
        _saturate_int16(np.rint(precision * np.exp2(row_shifts)[:, None])),
        sum_shift,
        row_shifts - sum_shift - 1,  # The last bit is shifted out with rounding.
        score_shift,
        quantize_score(peaks),
        int(quantize_score(min(discriminant.penalty, 0.99 * MAX_BIAS_TERM * score_scale))),
        int(quantize_score(SPARE_MARGIN)),
    )


def _get_weight_scale(adapter: Adapter, inputs: QuantizationParameters) -> float:
    """By the Cauchy-Schwarz inequality, weight i is within distance * sqrt(precision[i, i])."""
    discriminant = adapter.discriminant
    assert discriminant
    deviations = adapter.means - adapter.means[: adapter.trained_count].mean(axis=0)
    deviations = deviations[:, discriminant.features]
    squared_distance = ((deviations @ discriminant.precision) * deviations).sum(axis=1).max()
    distance = max(SATURATION_DISTANCE, SATURATION_RATIO * abs(squared_distance) ** 0.5)
    scale = _narrow_inputs(inputs)[1][discriminant.features]
    unit_weight = (np.sqrt(discriminant.precision.diagonal()) * scale).max()
    # The second term keeps the precision within 16 bits at the smallest shift of a row.
    min_distance = unit_weight * 2 ** (_get_sum_shift(discriminant) + 1)
    return float(max(distance, min_distance) * unit_weight / INT16_MAX)


def _get_sum_shift(discriminant: Discriminant) -> int:
    """The right shift after which a sum of 16-bit products over the features is within 2**30."""
    return int(discriminant.features[-1] | 1).bit_length()


def _narrow_inputs(inputs: QuantizationParameters) -> tuple[int, Array, Array]:
    """Return the right shift that gives 16-bit inputs, and their scales and offsets."""
    shift = inputs.bits - 16
    scale = inputs.scale * 2**shift
    return shift, scale, inputs.offset + (scale - inputs.scale) / 2


def _saturate_int16(values: Array) -> Array:
    return values.clip(-INT16_MAX, INT16_MAX).astype(np.int64)


def _round_to_even(count: int) -> int:
    return int(count + count % 2)
