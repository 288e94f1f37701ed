"""The cost of each operation on each family of cores, without wait states.

Preprocessing steps, window features, kernels and the novelty detector declare operation counts,
and this table prices them. The estimates select kernels and rank candidates; a budget is always
checked by measurement. `benchmarks/costs.py` refits the table.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from sparsedeploy.arrays import Array

type OperationCounts = Mapping[str, float]

FLASH, RAM, CYCLES = range(3)  # Indices into a cost vector.


class OperationCost(NamedTuple):
    """Bytes of flash, bytes of RAM and cycles for one occurrence of an operation."""

    flash: float
    ram: float
    cycles: float


# Each row is (flash, RAM, cycles) for Cortex-M4 and M33, for Cortex-M0+ and M23, and for RV32IMC.
TABLE_DIALECTS = ("dsp", "thumb1", "riscv")
_ROWS = {
    # Dense layers, as GCC compiles them at -O2.
    "load": ((4, 0, 1.5), (4, 0, 3), (4, 0, 1)),
    "shifted_add": ((3.9, 0, 1), (4.6, 0, 2.3), (5, 0, 1.9)),
    "load_constant": ((3.8, 0, 1), (4.2, 0, 1.8), (4, 0, 1.2)),
    "multiply_add": ((4, 0, 1), (4.6, 0, 2.3), (5.5, 0, 2)),
    "loop_iteration": ((8, 0, 5), (10, 0, 6), (8, 0, 3)),
    "requantize": ((14, 0, 4.5), (18, 0, 8), (18, 0, 5.5)),
    # Added to multiply_add for a 64-bit sum, a 32-bit input, and a 32-bit input and weight.
    "add_carry": ((1, 0, 0.3), (6, 0, 3), (13, 0, 4.5)),
    "multiply_32x16": ((0, 0, 0), (24, 0, 12), (4, 0, 1)),
    "multiply_32x32": ((4, 0, 1), (16, 0, 38), (6, 0, 2)),
    # A sigmoid or tanh, by the layout of its lookup table.
    "knot_lookup": ((60, 0, 24), (76, 0, 34), (76, 0, 21)),
    "segment_lookup": ((28, 0, 7), (60, 0, 22), (56, 0, 13)),
    "precise_lookup": ((0, 0, 45), (0, 0, 170), (0, 0, 60)),
    # One weight of a small linear layer whose kernel is not selected yet.
    "weight": ((5.1, 0, 1.8), (4.7, 0, 6), (4.3, 0, 3.2)),
    # An entry point beyond NAME_predict, with the default novelty detector: per call and per input.
    "with_encoder_call": ((173, 12, 55), (184, 21, 89), (244, 4.1, 48)),
    "with_encoder_input": ((9.3, 3.4, 38), (10.2, 4.3, 45), (7.8, 3.7, 32)),
    "predict_float_call": ((972, 26, 701), (1032, 89, 1062), (1123, 84, 588)),
    "predict_float_input": ((12.3, 3.8, 47), (13, 3.8, 51), (10.8, 3.6, 37)),
    "encode_int_call": ((1078, 8.1, 530), (1201, 70, 773), (1314, 46, 480)),
    "encode_int_input": ((12.4, 4.1, 64), (12.7, 3.9, 105), (8.6, 4.1, 44)),
    # Preprocessing steps: per call and per input.
    "clip_call": ((232, 0, 0), (268, 0, 0), (304, 0, 0)),
    "clip_input": ((4.7, 0, 60), (5, 0, 104), (5.3, 0, 68)),
    "logarithm_call": ((216, 0, 0), (227, 0, 0), (292, 0, 0)),
    "logarithm_input": ((4.1, 0, 97), (4.3, 0, 173), (4.9, 0, 132)),
    "row_scaling_call": ((798, 17.3, 250), (1116, 44, 472), (948, 39, 259)),
    "row_scaling_input": ((1, 0, 166), (1.1, 0, 370), (1, 0, 204)),
    # A stream, per hop. A tap counts once as code, and once for each sample that it reads.
    "stream_call": ((436, 60, 120), (395, 67, 125), (565, 48, 43)),
    "window_feature": ((84, 0, 10.2), (83, 0.3, 20), (83, 0.4, 12.7)),
    "tap_code": ((0, 0, 0), (5.5, 0, 0), (5.5, 0, 0)),
    "second_tap_code": ((26, 0, 0), (30, 0, 0), (33, 0, 0)),
    "tap_sample": ((0, 0, 3.6), (0, 0, 5.1), (0, 0, 3.1)),
    "pool_sum": ((0, 0, 0), (0, 0, 0), (0, 0, 0)),
    "pool_magnitude": ((0, 0, 1.3), (0, 0, 1.6), (0, 0, 0.9)),
    "pool_maximum": ((0, 0, 4.5), (0, 0, 3.3), (0, 0, 0.5)),
    "pool_negative": ((0, 0, 0), (0, 0, 0), (0, 0, 0.1)),
    "pool_opposite": ((0, 0, 2.7), (0, 0, 2.1), (0, 0, 1.7)),
    "integer_logarithm": ((0, 0, 7.2), (0, 0, 32), (0, 0, 30)),
    "vector_norm": ((0, 0, 9), (0, 0, 50), (0, 0, 36)),
    "hop_merge": ((0, 0, 4.8), (0, 0, 5.1), (0, 0, 2.6)),
    "state_byte": ((0, 1, 0), (0, 1, 0), (0, 1, 0)),
    # A stream that is processed frame by frame: per frame, per call, and per feature and frame.
    "frame": ((0, 0, 47), (0, 0, 59), (0, 0, 33)),
    "frame_call": ((0, 0, 40), (0, 0, 59), (0, 0, 33)),
    "frame_feature": ((0, 0, 1.2), (0, 0, 0.8), (0, 0, 0.9)),
    # A stream with a buffer: its code, and the copy of a single frame, per call and per count.
    "buffer_code": ((180, 0, 0), (210, 0, 0), (280, 0, 0)),
    "buffered_frame": ((0, 0, 35), (0, 0, 46), (0, 0, 26)),
    "buffered_count": ((0, 0, 2.7), (0, 0, 3.4), (0, 0, 2.6)),
    # The copy of a block of several frames, per call and per count.
    "buffered_block": ((0, 0, 53), (0, 0, 63), (0, 0, 36)),
    "buffered_block_count": ((0, 0, 1.2), (0, 0, 1.4), (0, 0, 1)),
    # Band-energy features: a filter shape's code, a table row, and each use of a row in a segment.
    "band_shape_code": ((220, 0, 0), (200, 0, 0), (200, 0, 0)),
    "band_feature": ((84, 0, 12), (80, 0, 20), (90, 0, 14)),
    "band_check": ((0, 0, 12), (0, 0, 14), (0, 0, 8)),
    "band_segment": ((0, 0, 60), (0, 0, 80), (0, 0, 35)),
    # A band's filter: per output, and for each output per weight and per input.
    "band_output": ((0, 0, 11), (0, 0, 15), (0, 0, 3)),
    "band_weight": ((0, 0, 0), (0, 0, 3.4), (0, 0, 1.5)),
    "band_decimated_weight": ((0, 0, 3.8), (0, 0, 0), (0, 0, 0)),
    "band_input": ((0, 0, 3.1), (0, 0, 4.2), (0, 0, 2.1)),
    "band_simd_input": ((0, 0, 1.4), (0, 0, 4.2), (0, 0, 2.1)),
    "band_envelope_input": ((0, 0, 4.6), (0, 0, 9.4), (0, 0, 6.7)),
    # The novelty detector: per call, class, residual, product, range check and vector component.
    "novelty_call": ((0, 0, 29), (0, 0, 55), (0, 0, 36)),
    "novelty_class": ((0, 0, 14), (0, 0, 12.5), (0, 0, 7.2)),
    "novelty_residual": ((0, 0, 17.9), (0, 0, 15.5), (0, 0, 11.1)),
    "novelty_term": ((0, 0, 5.9), (0, 0, 11.9), (0, 0, 7)),
    "novelty_bound": ((0, 0, 7.6), (0, 0, 11), (0, 0, 5.3)),
    "novelty_axis": ((0, 0, 4.8), (0, 0, 10.7), (0, 0, 6.6)),
}
COST_TABLES = {
    dialect: {operation: OperationCost(*row[column]) for operation, row in _ROWS.items()}
    for column, dialect in enumerate(TABLE_DIALECTS)
}
# Most cores without a dialect of their own are as small as a Cortex-M0+.
COST_TABLES["portable"] = COST_TABLES["thumb1"]


def price_operations(counts: OperationCounts, dialect: str) -> Array:
    """Return the vector (flash, RAM, cycles): the sum of count * cost over the operations."""
    costs = [COST_TABLES[dialect][operation] for operation in counts]
    return np.fromiter(counts.values(), float) @ np.reshape(costs, (-1, 3))
