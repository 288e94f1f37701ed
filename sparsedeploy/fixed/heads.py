"""The integer form of each head: its tolerance, and its decoding with integer operations only."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.errors import ToleranceError, require
from sparsedeploy.fixed.centers import quantize_centers
from sparsedeploy.fixed.parameters import INT32_MAX, QuantizationParameters, compute_bit_length
from sparsedeploy.fixed.softmax import PROBABILITY_ONE, build_softmax, estimate_boundary_errors
from sparsedeploy.network.heads import AnomalyHead, ClassificationHead, Head, RegressionHead
from sparsedeploy.network.model import Network
from sparsedeploy.network.preprocessing.ranges import FLOAT32_ROUNDING

PROBABILITY_TOLERANCE = 0.01
_THRESHOLD_FRACTION = 0.01  # The tolerance of an anomaly score.
_RMSE_FRACTION, _STD_FRACTION = 0.1, 0.001  # The tolerance of a response, and its minimum.
# Among 1,000 values, none is more than sqrt(1000) standard deviations from the mean.
_RELATIVE_FROM_STDS = 32
# A threshold in C is the log-odds in millionths, which is independent of the score scale.
THRESHOLD_UNIT = 1e-6
# The exponent range of normal float32 values, to which a logarithmic response is clipped.
MIN_EXPONENT, MAX_EXPONENT = -126, 127


class Tolerance(NamedTuple):
    """For each of a head's values: its typical magnitude, and its default maximum error.

    Above `relative_from`, the maximum error grows in proportion to the value.
    """

    scales: Array
    default: Array
    relative_from: Array | float = np.inf


class ErrorInterval(NamedTuple):
    """Float64 values lie in [`low`, `high`], and dequantized values within `error` of them."""

    low: Array
    high: Array
    error: Array


class Rescale(NamedTuple):
    """`(value * multiplier >> shift) + offset`, in 64 bits."""

    multiplier: int
    shift: int
    offset: int = 0

    def __call__(self, values: Array) -> Array:
        return (values * self.multiplier >> self.shift) + self.offset


class IntHead(ABC):
    """Simulates the C of `c/heads/<template>.j2`, for a last layer quantized as `outputs`.

    `error` bounds the error that decoding adds to each value. With `has_common_scale`, the head
    compares or combines outputs, which therefore have one scale and no offset.
    """

    template: ClassVar[str]
    has_common_scale: ClassVar = True
    error: Array

    @abstractmethod
    def __init__(self, network: Network, outputs: QuantizationParameters) -> None: ...

    @staticmethod
    @abstractmethod
    def get_tolerance(head: Any, mean_values: Array) -> Tolerance:
        """`mean_values` are the head's float64 values for the mean of the training features."""

    @abstractmethod
    def bound_error(self, outputs: ErrorInterval, tolerance: Tolerance) -> Array:
        """Return a bound on the error of each value, given that of the last layer's outputs."""

    @abstractmethod
    def decode(self, scores: Array) -> Array:
        """Simulate `NAME_decode`."""

    def compute_scores(self, outputs: Array) -> Array:
        """Return the scores of `NAME_predict`, from the last layer's outputs."""
        return outputs

    def select_class(self, scores: Array) -> Array:
        """Return the result of `NAME_predict`, for a model without clusters."""
        return np.zeros(len(scores), dtype=np.int64)

    def simulate_decoders(self, scores: Array, threshold: int) -> dict[str, Array]:
        """Return the results of each C function that takes only scores, or also a `threshold`."""
        return {"values": self.decode(scores)}

    def estimate_boundary_errors(self, scores: Array, expected: Array, discount: bool) -> Array:
        """Return each row's error on a decision boundary, if the error of a value peaks there."""
        return np.zeros(len(scores))


class IntClassificationHead(IntHead):
    """`threshold` is the saved threshold, encoded; `to_scores` converts one to the score scale."""

    template = "classification"
    # A weight has a relative error of 2.4e-4, of which a quarter reaches a probability, and the
    # reciprocal has one of 1e-4. Each class except the argmax is also truncated twice in Q15.
    _SOFTMAX_ERROR = 1.6e-4

    def __init__(self, network: Network, outputs: QuantizationParameters) -> None:
        head = network.head
        self.scale, count = float(outputs.scale[0]), head.class_count
        self.softmax, self.positive = build_softmax(self.scale), head.positive
        self.threshold = None if head.threshold is None else self.encode_threshold(head.threshold)
        self.to_scores = build_rescale(THRESHOLD_UNIT / self.scale)
        self.error = np.full(count, self._SOFTMAX_ERROR + 2 * (count - 1) / PROBABILITY_ONE)

    @staticmethod
    def encode_threshold(probability: float) -> int:
        """Convert a probability to the threshold argument of `NAME_decide`."""
        return round(float(np.log(probability) - np.log1p(-probability)) / THRESHOLD_UNIT)

    @staticmethod
    def get_tolerance(head: ClassificationHead, mean_values: Array) -> Tolerance:
        scales = np.ones(head.class_count)
        return Tolerance(scales, PROBABILITY_TOLERANCE * scales)

    def bound_error(self, outputs: ErrorInterval, tolerance: Tolerance) -> Array:
        """A probability changes by at most a quarter of the change in a difference of logits."""
        return np.sort(outputs.error)[-2:].sum() / 4 + self.error

    def estimate_boundary_errors(self, scores: Array, expected: Array, discount: bool) -> Array:
        return estimate_boundary_errors(self.scale * scores, expected, discount)

    def decode(self, scores: Array) -> Array:
        return (self.softmax(scores) / PROBABILITY_ONE).astype(np.float32)

    def select_class(self, scores: Array) -> Array:
        if self.threshold is None:
            return scores.argmax(axis=1)
        return self.apply_threshold(scores, self.threshold)

    def simulate_decoders(self, scores: Array, threshold: int) -> dict[str, Array]:
        results = {"values": self.decode(scores), "probabilities": self.softmax(scores)}
        if self.positive is not None:
            results["decided"] = self.apply_threshold(scores, threshold)
        return results

    def apply_threshold(self, scores: Array, threshold: int) -> Array:
        """Simulate `NAME_decide`.

        The class is positive if exp(its logit - threshold) is at least the sum of exp(other
        logits). This form keeps its relative precision for probabilities near 0 or 1.
        """
        assert self.positive is not None
        others = np.delete(np.arange(scores.shape[1]), self.positive)
        lowered = scores[:, [self.positive]] - self.to_scores(np.array(threshold, np.int64))
        margins = lowered - scores[:, others]
        odds = self.softmax.compute_weights(np.maximum(margins, 0)).sum(axis=1)
        is_positive = (margins >= 0).all(axis=1) & (odds <= PROBABILITY_ONE)
        return np.where(is_positive, self.positive, others[scores[:, others].argmax(axis=1)])


class IntRegressionHead(IntHead):
    """A response is `scalings[k](score) * units[k]`, where a unit is `2**power`."""

    template = "regression"
    has_common_scale = False

    def __init__(self, network: Network, outputs: QuantizationParameters) -> None:
        self._set_units(network.outputs, outputs)
        factors, offsets = outputs.scale / self.units, outputs.offset / self.units
        self.scalings = tuple(map(build_rescale, factors, offsets, strict=True))

    def _set_units(self, names: list[str], outputs: QuantizationParameters) -> None:
        """Use for each response the smallest power of two at which every score fits 32 bits."""
        max_magnitude = np.abs(outputs.offset) + outputs.scale * np.maximum(outputs.bound, 1)
        self.powers = np.maximum(compute_bit_length(1.001 * max_magnitude) - 31, MIN_EXPONENT)
        if self.powers.max() + 31 > MAX_EXPONENT:
            name = names[self.powers.argmax()]
            raise ToleranceError(f"response {name!r} is too large for a 32-bit float")
        self.units = np.exp2(self.powers)
        self.error = 3 * self.units

    @staticmethod
    def get_tolerance(head: RegressionHead, mean_values: Array) -> Tolerance:
        """The scale is the standard deviation, or the magnitude of a constant response."""
        magnitude = np.abs(mean_values)
        is_constant = head.spread <= 1e-12 * magnitude
        scales = np.where(is_constant, np.where(magnitude > 0, magnitude, 1), head.spread)
        default = _RMSE_FRACTION * np.minimum(head.rmse, head.spread)
        return Tolerance(scales, np.maximum(default, _STD_FRACTION * scales))

    def bound_error(self, outputs: ErrorInterval, tolerance: Tolerance) -> Array:
        max_magnitude = np.maximum(-outputs.low, outputs.high) + outputs.error
        return outputs.error + self.error + FLOAT32_ROUNDING * max_magnitude

    def decode(self, scores: Array) -> Array:
        values = np.column_stack([rescale(scores[:, k]) for k, rescale in enumerate(self.scalings)])
        return self.convert_to_floats(values)

    def convert_to_floats(self, values: Array) -> Array:
        return _round_to_float32(values, self.powers)


class IntLogRegressionHead(IntRegressionHead):
    """The rescaled score r is in Q24, and the response is 2**-r. `error` is a relative error."""

    # 2**-f on [0, 1] in Q30, interpolated at Chebyshev's nodes, from the highest power of f down.
    coefficients = (-1016701, 9888282, -59375904, 257890191, -744256774, 1073741764)
    limits = (-MAX_EXPONENT << 24, -1 - MIN_EXPONENT << 24)  # Of r.

    def _set_units(self, names: list[str], outputs: QuantizationParameters) -> None:
        """The error is that of the polynomial, the Q24 exponent and the rounding to float32."""
        self.units, self.error = np.full(len(names), -np.log(2) / 2**24), np.full(len(names), 3e-7)

    @staticmethod
    def get_tolerance(head: RegressionHead, mean_values: Array) -> Tolerance:
        threshold = mean_values + _RELATIVE_FROM_STDS * head.spread
        return IntRegressionHead.get_tolerance(head, mean_values)._replace(relative_from=threshold)

    def bound_error(self, outputs: ErrorInterval, tolerance: Tolerance) -> Array:
        with np.errstate(over="ignore"):
            max_response = np.minimum(np.exp(outputs.high), tolerance.relative_from)
            return max_response * np.expm1(outputs.error + self.error)

    def convert_to_floats(self, values: Array) -> Array:
        values, mantissas = values.clip(*self.limits), np.zeros_like(values)
        for coefficient in self.coefficients:
            mantissas = coefficient + (mantissas * (values & 0xFFFFFF) >> 24)
        return _round_to_float32(mantissas, -30 - (values >> 24))


class IntAnomalyHead(IntHead):
    """The scores are the root mean square of the residuals, and the source of the largest.

    The norm is computed in block floating point: all magnitudes are shifted by at least `min_shift`
    until they fit `magnitude_bits`, so that their squares sum to less than 2**32. `sources` holds
    each residual's input or channel index. Thresholds have the scale of the score.
    """

    template = "anomaly"
    fraction_bits = 12  # Of the score, in every export.

    def __init__(self, network: Network, outputs: QuantizationParameters) -> None:
        head, columns = cast(AnomalyHead, network.head), network.source.columns
        require({*head.sources} <= {*columns}, f"sources={head.sources!r:.80} must all be inputs")
        self.centers, outputs = quantize_centers(head, outputs)
        count, unit = len(head.sources), 2.0**-self.fraction_bits
        self.sources = np.array([columns.index(name) for name in head.sources])
        self.magnitude_bits = (32 - count.bit_length()) // 2
        # The smallest shift at which the norm of any residuals fits 31 bits.
        max_norm = int(np.linalg.norm(outputs.bound.astype(float)) + 1)
        self.min_shift = max(max_norm.bit_length() - 31, 0)
        scale = float(outputs.scale[0]) * 2**self.min_shift
        self.to_score = build_rescale(scale / count**0.5 / unit)
        self.threshold = min(math.ceil(head.threshold / unit), INT32_MAX)
        self.baseline_threshold = min(math.ceil(head.baseline_threshold / unit), INT32_MAX)
        # The magnitudes and their norm are each truncated by one step, which grows with the score.
        step = max(scale, head.threshold * count**0.5 / 2 ** (self.magnitude_bits - 1))
        center_error = scale if self.centers else 0  # From the rounding of a center.
        self.error = np.array([2 * (step + unit) + center_error])

    @staticmethod
    def get_tolerance(head: AnomalyHead, mean_values: Array) -> Tolerance:
        scales = np.array([head.threshold])
        return Tolerance(scales, _THRESHOLD_FRACTION * scales, scales)

    def bound_error(self, outputs: ErrorInterval, tolerance: Tolerance) -> Array:
        """By the triangle inequality, which also holds for the distance to the nearest center."""
        return np.sqrt(np.square(outputs.error).mean()) + self.error

    def compute_scores(self, outputs: Array) -> Array:
        magnitudes = np.abs(self.centers.subtract_nearest(outputs) if self.centers else outputs)
        bit_lengths = compute_bit_length(magnitudes.max(axis=1))
        shifts = np.maximum(bit_lengths - self.magnitude_bits, self.min_shift)
        roots = np.sqrt(np.square(magnitudes >> shifts[:, None]).sum(axis=1)).astype(np.int64)
        scores = np.minimum(self.to_score(roots << shifts - self.min_shift), INT32_MAX)
        return np.column_stack([scores, self.sources[magnitudes.argmax(axis=1)]])

    def decode(self, scores: Array) -> Array:
        return _round_to_float32(scores, np.array([-self.fraction_bits, 0]))

    def select_class(self, scores: Array) -> Array:
        return self.apply_threshold(scores, self.threshold)

    def simulate_decoders(self, scores: Array, threshold: int) -> dict[str, Array]:
        return {"values": self.decode(scores), "decided": self.apply_threshold(scores, threshold)}

    def apply_threshold(self, scores: Array, threshold: int) -> Array:
        """Simulate `NAME_decide`."""
        return (scores[:, 0] >= threshold).astype(np.int64)


_FORMS: dict[tuple[type, bool], type[IntHead]] = {  # By the class of the head, and its `log`.
    (ClassificationHead, False): IntClassificationHead,
    (RegressionHead, False): IntRegressionHead,
    (RegressionHead, True): IntLogRegressionHead,
    (AnomalyHead, False): IntAnomalyHead,
}


def get_integer_form(head: Head) -> type[IntHead]:
    return _FORMS[type(head), head.log]


def build_rescale(factor: float, offset: float = 0) -> Rescale:
    """Use a 32-bit multiplier. Adding 1/2 to the offset cancels the shift's truncation bias."""
    shift = int(np.clip(31 - np.frexp(1.001 * factor)[1], 0, 62))
    multiplier = int(np.clip(np.rint(factor * 2.0**shift), 1 - 2**31, 2**31 - 1))
    return Rescale(multiplier, shift, round(offset + 0.5))


def round_responses(responses: Array, decimals: int) -> Array:
    """Simulate `NAME_decode_int`: scale by 10**decimals, round ties away from 0, and saturate.

    A float32 times 10**9 has at most 45 significant bits, so float64 is exact.
    """
    magnitudes = np.floor(np.abs(responses, dtype=np.float64) * 10**decimals + 0.5)
    return np.copysign(magnitudes.clip(max=INT32_MAX), responses).astype(np.int64)


def _round_to_float32(values: Array, powers: Array) -> Array:
    """Round `value * 2**power` to float32, with ties away from zero."""
    fraction, length = np.frexp(values.astype(np.float64))
    mantissa = np.copysign(np.floor(np.abs(fraction) * 2**24 + 0.5), fraction)
    return np.ldexp(mantissa, (length + powers - 24).astype(np.int32)).astype(np.float32)
