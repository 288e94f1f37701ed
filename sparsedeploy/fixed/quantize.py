"""Selecting the cheapest quantization plan that meets the tolerance."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import takewhile

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.errors import InputError, ToleranceError, require
from sparsedeploy.fixed.dense import FormatOverflowError, LayerFormat
from sparsedeploy.fixed.lookup import POLYNOMIAL_SPACING, TANH_COEFFICIENTS
from sparsedeploy.fixed.network import IntNetwork, IntNetworkBuilder, QuantizationPlan
from sparsedeploy.fixed.precision import PrecisionEvaluator, PrecisionResult
from sparsedeploy.fixed.proof import is_proved
from sparsedeploy.fixed.tolerance import compare_with_float, get_tolerances
from sparsedeploy.network.calibration import MAX_HEADROOM, compute_weights_hash
from sparsedeploy.network.layers import Dense
from sparsedeploy.network.model import Network

# Closer knots do not improve a 16-bit result.
_KNOT_SPACINGS = tuple(2.0**-power for power in range(2, 9))
# The assumed maximum error on new rows, relative to that on the training rows.
_NEW_ROW_ERROR_FACTOR = 2
_MAX_SEARCH_ROWS = 2048  # Every plan is evaluated on these; the selected plan on all rows.

_EXACT = LayerFormat(16, 32, exact=True)
_INT8_WEIGHTS, _INT16_WEIGHTS = LayerFormat(8, 32), LayerFormat(16, 32)
_INT64_SUMS, _WIDEST = LayerFormat(16, 64), LayerFormat(32, 64, input_bits=32)
_INT16_INPUT_FORMATS = (_INT8_WEIGHTS, _INT16_WEIGHTS, _INT64_SUMS)
_INT32_INPUT_FORMATS = (LayerFormat(8, 64, input_bits=32), LayerFormat(16, 64, input_bits=32))
# Unbounded activations and weights share a 32-bit accumulator. These are the activation widths.
_EXACT_ACTIVATION_BITS, _ROUNDED_ACTIVATION_BITS = (32, 24, 22, 20, 18), (16, 18, 20)
_PRECISE = LayerFormat(
    16, 64, input_bits=24
)  # The inputs' error is negligible beside the weights'.
_TABLE_KERNEL_WEIGHTS = 512  # A larger layer uses a table kernel, which is fastest on int16.

type _Plans = list[QuantizationPlan]


def quantize(
    network: Network,
    rows: Array | None = None,
    *,
    tolerance: float | None = None,
    headroom: float | None = None,
) -> IntNetwork:
    """Use the calibrated plan if it applies, and otherwise search for the cheapest acceptable plan.

    The tolerance must also hold on `rows`. `headroom` is each feature's valid range as a multiple
    of its training range, and defaults to that of the network.
    """
    is_valid = tolerance is None or 0 < tolerance < np.inf
    require(is_valid, f"--tolerance must be a positive number, not {tolerance}")
    headroom = network.headroom if headroom is None else headroom
    is_valid = 1 <= headroom <= MAX_HEADROOM
    require(is_valid, f"--headroom must be from 1 to {MAX_HEADROOM}, not {headroom}")
    require(rows is None or len(rows), "the data has no rows")
    builder, max_error = IntNetworkBuilder(network), get_tolerances(network, tolerance)

    fixed = _build_calibrated_network(builder, max_error, headroom)
    if (
        fixed
        and rows is not None
        and not (compare_with_float(fixed, rows).max_errors <= max_error).all()
    ):
        fixed = None
    if not fixed or (max_error > get_tolerances(network)).any():
        best = search_formats(builder, max_error, headroom, rows, start=fixed)[0].fixed
        if best is not fixed:
            fixed = replace(best, evidence="synthetic rows" if rows is None else "given rows")
    assert fixed
    evidence = "proved" if is_proved(fixed, max_error) else fixed.evidence
    return replace(fixed, evidence=evidence, max_error=max_error)


def hash_weights(network: Network) -> str:
    """Hash every part of the network that affects the quantization error."""
    return compute_weights_hash([network.features, *network.layers])


def _build_calibrated_network(
    builder: IntNetworkBuilder, max_error: Array, headroom: float
) -> IntNetwork | None:
    """Build the calibrated plan, unless the weights, headroom or tolerance exclude it."""
    calibration = builder.network.calibration
    if calibration.get("model") != hash_weights(builder.network):
        return None
    try:
        plan = QuantizationPlan.from_json(calibration["plan"])
        # The plan has a margin for new rows at the default tolerance. A smaller one needs one too.
        new_row_errors = np.multiply(calibration["errors"], _NEW_ROW_ERROR_FACTOR)
        min_tolerance = np.minimum(new_row_errors, get_tolerances(builder.network))
        if plan.headroom != headroom or not (min_tolerance <= max_error).all():
            return None
        return replace(builder(plan), evidence="training rows")
    except KeyError, ValueError, FormatOverflowError:
        raise InputError("the model's calibration is damaged; train it again") from None


def search_formats(
    builder: IntNetworkBuilder,
    max_error: Array,
    headroom: float,
    rows: Array | None,
    is_training: bool = False,
    start: IntNetwork | None = None,
) -> tuple[PrecisionResult, PrecisionEvaluator]:
    """Search on a subset of `rows`, and repeat with any other rows that exceed the tolerance."""
    indices = np.arange(0 if rows is None else len(rows))
    indices = indices[:: -(-len(indices) // _MAX_SEARCH_ROWS) or 1]
    while True:
        subset = None if rows is None else rows[indices]
        evaluator = PrecisionEvaluator(builder, max_error, subset, is_training)
        best = evaluator(start) if start else _find_precise_plan(evaluator, headroom)
        # Coordinate descent: for each decision in turn, take the cheapest acceptable option.
        for list_plans in _iterate_decisions(builder.network):
            cheaper_plans = takewhile(best.fixed.plan.__ne__, list_plans(best.fixed.plan))
            best = evaluator.find_first_acceptable(cheaper_plans, best) or best
        if rows is None or len(indices) == len(rows):
            return best, evaluator
        errors = compare_with_float(best.fixed, rows).errors
        excess = (errors / max_error).max(axis=1)
        if not len(failed := np.setdiff1d(np.flatnonzero(excess > 1), indices)):
            return best._replace(errors=errors.max(axis=0)), evaluator
        indices = np.union1d(indices, failed[np.argsort(-excess[failed])][:_MAX_SEARCH_ROWS])


def _find_precise_plan(evaluator: PrecisionEvaluator, headroom: float) -> PrecisionResult:
    """Try the most precise plans in order: 16 bits throughout, 16-bit inputs, and 32 bits.

    The last needs no safety margin, since no plan is more precise.
    """
    head, later_count = evaluator.network.head, evaluator.builder.format_count - 1
    narrow, mixed, widest = (
        QuantizationPlan(headroom, "free", (first, *[later] * later_count), spacing)
        for first, later, spacing in (
            (_INT64_SUMS, _PRECISE, _KNOT_SPACINGS[-1]),
            (_INT64_SUMS, _WIDEST, POLYNOMIAL_SPACING),
            (_WIDEST, _WIDEST, POLYNOMIAL_SPACING),
        )
    )
    plans = [narrow, mixed] if len(evaluator.network.layers) > 1 else [narrow]
    if result := evaluator.find_first_acceptable(plans):
        return result
    try:
        result = evaluator(evaluator.builder(widest))
    except FormatOverflowError:
        raise ToleranceError("the model's sums do not fit 64-bit integers") from None
    worst = int((result.errors / evaluator.max_error).argmax())
    if not result.errors[worst] <= evaluator.max_error[worst]:
        hint = (
            ""
            if evaluator.is_real.any()
            else ". The rows were synthetic; pass real ones with --data"
        )
        raise ToleranceError(
            f"fixed point cannot keep the {head.value_name} {head.value_columns[worst]!r} within "
            f"{evaluator.max_error[worst]:.3g} of float64: the minimum error is "
            f"{result.errors[worst]:.3g}. Subtract an offset from columns whose variance is small "
            f"relative to their mean, train with a stronger penalty, or increase --tolerance{hint}"
        )
    return result


def _iterate_decisions(network: Network) -> Iterator[Callable[[QuantizationPlan], _Plans]]:
    """Yield functions that list a plan's variants, cheapest first, from the first layer on."""
    if network.switch:
        yield partial(_list_input_layer_plans, 1)
        if isinstance(network.switch.gate, Dense):
            # Skip 8 bits: the gate has few weights, and their errors change the selected expert.
            yield lambda plan: _list_input_layer_plans(0, plan)[1:]
        return
    layers = network.dense_layers
    has_lookup = any(layer.activation in TANH_COEFFICIENTS for layer in layers)
    yield _list_first_layer_plans
    # A long table costs more than wide sums in later layers; the shortest saves less.
    if has_lookup:
        yield lambda plan: _list_knot_spacing_plans(plan)[1:]
    for index in sorted(range(1, len(layers)), key=lambda index: -layers[index].n_weights):
        yield partial(_list_hidden_layer_plans, layers[index - 1], layers[index], index)
    if has_lookup:
        yield _list_knot_spacing_plans


def _list_first_layer_plans(plan: QuantizationPlan) -> _Plans:
    """List exact weights first, then 8-bit weights, then wider ones.

    Matched input scales are coarser, but keep weights on a grid exact. With one shared scale, a
    column with a wide range no longer takes most of the 8-bit range of the weights.
    """
    rounded, exact = _list_input_layer_plans(0, plan), plan.with_format(0, _EXACT)
    if plan.input_bits == 32:
        return rounded
    matched_scales = [replace(exact, steps="shared"), replace(exact, steps="octaves")]
    return [*matched_scales, rounded[0], replace(rounded[0], steps="shared"), *rounded[1:]]


def _list_input_layer_plans(index: int, plan: QuantizationPlan) -> _Plans:
    formats = _INT32_INPUT_FORMATS if plan.input_bits == 32 else _INT16_INPUT_FORMATS
    return [plan.with_format(index, layer_format) for layer_format in formats]


def _list_hidden_layer_plans(
    previous_layer: Dense, layer: Dense, index: int, plan: QuantizationPlan
) -> _Plans:
    if previous_layer.activation in TANH_COEFFICIENTS and not previous_layer.n_linear:
        formats = [_EXACT, _INT8_WEIGHTS, _INT16_WEIGHTS]
    else:
        # Unrolled code is fastest without a shift.
        widths = (16,) * (layer.n_weights > _TABLE_KERNEL_WEIGHTS) + _EXACT_ACTIVATION_BITS
        formats = [replace(_EXACT, input_bits=bits) for bits in widths]
        for layer_format in (_INT8_WEIGHTS, _INT16_WEIGHTS):
            formats += [replace(layer_format, input_bits=bits) for bits in _ROUNDED_ACTIVATION_BITS]
    formats += [_INT64_SUMS, _PRECISE, _INT32_INPUT_FORMATS[-1]]
    return [plan.with_format(index, layer_format) for layer_format in formats]


def _list_knot_spacing_plans(plan: QuantizationPlan) -> _Plans:
    return [replace(plan, knot_spacing=spacing) for spacing in _KNOT_SPACINGS]
