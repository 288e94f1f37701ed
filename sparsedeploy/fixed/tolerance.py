"""The tolerance of an export, and the measurement of its error against float64."""

from dataclasses import dataclass

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.fixed import simulator
from sparsedeploy.fixed.heads import MAX_EXPONENT, Tolerance, get_integer_form
from sparsedeploy.fixed.network import IntNetwork
from sparsedeploy.network.model import Network
from sparsedeploy.network.preprocessing.base import Status


def get_head_tolerance(network: Network) -> Tolerance:
    mean_sums = network.forward(network.features(network.features.mean[None]))
    form = get_integer_form(network.head)
    return form.get_tolerance(network.head, decode_sums(network, mean_sums)[0])


def get_tolerances(network: Network, tolerance: float | None = None) -> Array:
    """Return the maximum error of each output, in probability or in the output's units."""
    default = get_head_tolerance(network).default
    return default if tolerance is None else np.full(len(default), tolerance)


def decode_sums(network: Network, sums: Array) -> Array:
    """Convert the last layer's float64 sums to values. An exponential saturates as in the C."""
    maximum = MAX_EXPONENT * np.log(2) if network.head.log else np.inf
    return network.head.decode_values(sums.clip(max=maximum))


def compute_errors(
    network: Network, actual: Array, expected: Array, tolerance: Tolerance | None = None
) -> Array:
    """Return the errors that are compared with the head's `tolerance`, by default computed."""
    actual = actual[:, : expected.shape[1]]  # In C, an index follows the anomaly score.
    errors = np.nan_to_num(np.abs(actual - expected), nan=np.inf)
    return errors / np.fmax(expected / (tolerance or get_head_tolerance(network)).relative_from, 1)


def is_out_of_range(status: Array) -> Array:
    return (-status & Status.OUT_OF_RANGE) > 0


@dataclass(frozen=True, eq=False)
class Comparison:
    """`errors` is each row's error in each output, or 0 if the row is excluded.

    A row is excluded if it is `is_out_of_range`, or if a hard gate `flipped` to another cluster
    than in float64 at a margin below its rounding error.
    """

    errors: Array
    out_of_range: Array
    flipped: Array

    @property
    def is_included(self) -> Array:
        return ~(self.out_of_range | self.flipped)

    @property
    def max_errors(self) -> Array:
        return self.errors.max(axis=0, initial=0)


def compare_with_float(
    fixed: IntNetwork, X: Array, run: simulator.SimulationResult | None = None
) -> Comparison:
    """Measure the error on rows of measurements: of `run`, or by default of the simulator."""
    batches, tolerance = [], get_head_tolerance(fixed.source)
    for rows in simulator.split_batches(fixed, X):
        x, status = fixed.encoder.encode(X[rows])
        if run:
            part = simulator.SimulationResult(*(field[rows] for field in vars(run).values()))
        else:
            part = simulator.run_encoded(fixed, x, status)
        # Rows with an infinity are out of range, and are excluded.
        scaled = fixed.source.transform(np.where(np.isinf(X[rows]), np.nan, X[rows]))
        sums = fixed.source.forward(scaled)
        batches.append(compare_features(fixed, scaled, sums, x, part, tolerance))
    return simulator.concatenate_records(batches)


def compare_features(
    fixed: IntNetwork,
    scaled: Array,
    sums: Array,
    x: Array,
    run: simulator.SimulationResult,
    tolerance: Tolerance | None = None,
) -> Comparison:
    """Compare `run` on the encoded inputs `x` with the float64 `scaled` features and `sums`."""
    network, is_saturated = fixed.source, is_out_of_range(run.status)
    flipped = np.zeros_like(is_saturated)
    if fixed.switch and network.switch and fixed.switch.rule == "hard":
        logits = network.switch.gate(scaled)
        flipped = (run.index != logits.argmax(axis=1)) & ~is_saturated
        flipped[flipped] = fixed.switch.find_near_ties(x[flipped], logits[flipped])
    errors = compute_errors(network, run.values, decode_sums(network, sums), tolerance)
    errors[is_saturated | flipped] = 0
    return Comparison(errors, is_saturated, flipped)
