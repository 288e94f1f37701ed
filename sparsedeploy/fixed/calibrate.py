"""Calibration: selecting a network's quantization plan on its training rows."""

from dataclasses import replace
from typing import Any

import numpy as np

from sparsedeploy.errors import require
from sparsedeploy.fixed.network import IntNetworkBuilder
from sparsedeploy.fixed.proof import is_proved
from sparsedeploy.fixed.quantize import hash_weights, search_formats
from sparsedeploy.fixed.tolerance import compare_with_float, get_tolerances
from sparsedeploy.network.calibration import HEADROOMS, MIN_HEADROOM, Calibration
from sparsedeploy.network.compaction import compact, select_retained_inputs
from sparsedeploy.network.model import Network

# A larger headroom is accepted if utilization <= max(0.5, 1.05 * the initial utilization).
_ACCEPTED_UTILIZATION, _ACCEPTED_GROWTH = 0.5, 1.05


def calibrate(network: Network, X: Any, *, min_headroom: float = MIN_HEADROOM) -> Network:
    """Choose the widths of the C export on real rows, and record them in the network.

    Parameters
    ----------
    network : Network
        A trained model. `train` and `search` calibrate their own.
    X : data frame or array
        The training rows, or the training windows, as `network.predict` takes them.
    min_headroom : float, default 4
        The minimum valid range of an input, as a multiple of its range in training.

    Returns
    -------
    Network
        The compacted network, whose `calibration` holds the widths, the inputs' valid range and
        the worst error. It holds no row.

    Raises
    ------
    ToleranceError
        If 32-bit floats cannot resolve the inputs finely enough for the default tolerance.
    """
    compacted = replace(compact(network), calibration=Calibration())
    rows = select_retained_inputs(network, compacted, X)
    require(len(rows), "the data has no rows")
    builder, max_error = IntNetworkBuilder(compacted), get_tolerances(compacted)
    best, evaluator = search_formats(builder, max_error, min_headroom, rows, is_training=True)
    fixed, errors, proved = best.fixed, best.errors, is_proved(best.fixed, max_error)

    # A larger headroom accommodates outliers of skewed columns. Logarithms and scaled rows have
    # none, and a model with 32-bit inputs extrapolates badly, so both keep the minimum headroom.
    is_raw = all(step.preserves_units for step in compacted.preprocessing[1:-1])
    larger_headrooms = [headroom for headroom in HEADROOMS if headroom > min_headroom]
    if compacted.adapter and compacted.adapter.discriminant:
        larger_headrooms = []  # Adapted weights magnify the rounding error of coarser inputs.
    max_utilization = max(_ACCEPTED_UTILIZATION, _ACCEPTED_GROWTH * best.utilization)
    for headroom in larger_headrooms if is_raw and fixed.plan.input_bits == 16 else ():
        wider = evaluator.find_first_acceptable([replace(fixed.plan, headroom=headroom)], best)
        if not wider or wider.utilization > max_utilization:
            break
        if proved and not is_proved(wider.fixed, max_error):
            break
        fixed = wider.fixed
    if fixed is not best.fixed:
        errors = compare_with_float(fixed, rows).max_errors
        if not (errors <= max_error).all():
            fixed, errors = best.fixed, best.errors

    # Round to two significant digits, since the last digits differ between processors.
    errors = np.minimum([float(f"{1.05 * error:.2g}") for error in errors], max_error)
    calibration = Calibration(
        headroom=fixed.plan.headroom,
        plan=fixed.plan.to_json(),
        errors=errors.tolist(),
        model=hash_weights(compacted),
    )
    return replace(compacted, calibration=calibration)
