"""The requests and response records of templates/verification/harness.c.j2."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.errors import CheckError
from sparsedeploy.fixed.heads import IntClassificationHead, round_responses
from sparsedeploy.fixed.network import IntNetwork
from sparsedeploy.verification.emulator import BUFFER_BYTES

Command = IntEnum(
    "Command", ["SELF_TEST", "FLOATS", "INTEGERS", "START", "CONTINUE", "ADAPT"], start=0
)
# The argument of NAME_decide; an anomaly score of 2.
TEST_THRESHOLD = IntClassificationHead.encode_threshold(0.502)
# Per request, which keeps an emulated call within its timeout.
_MAX_MULTIPLICATIONS = 2**24
_ROW_OVERHEAD = 500  # The cost of a row besides its weights, in multiplications.


class Request(NamedTuple):
    data: bytes
    reply_size: int


@dataclass(frozen=True, eq=False)
class BitExactCase:
    """Requests, and the simulator's values for the fields of their records.

    `functions` names the C function that produces each field, in dependency order. A case with
    `traps_misalignment` runs with a slow memory hook, and must be short.
    """

    requests: list[Request]
    record_type: np.dtype
    expected: Mapping[str, Array]
    functions: Mapping[str, str]
    traps_misalignment: bool = False

    def find_mismatches(self, replies: Sequence[bytes]) -> list[str]:
        """Return the names of the C functions whose results differ."""
        actual = read_records(self.record_type, replies)
        return [
            function
            for field, function in self.functions.items()
            if field in self.expected and not np.array_equal(actual[field], self.expected[field])
        ]


def simulate_decoders(network: IntNetwork, scores: Array) -> dict[str, Array]:
    """Return `scores` and the results of each C function that takes them, by their fields."""
    expected = {"scores": scores} | network.head.simulate_decoders(scores, TEST_THRESHOLD)
    if network.interval:  # Both ends for each cluster, and then for their envelope.
        expected["bounds"] = network.interval.compute_bounds(scores).reshape(len(scores), -1)
    if network.source.windows and not network.source.head.class_count:
        expected["integers"] = round_responses(expected["values"], decimals=1)
    return expected


@lru_cache(1)
def build_record_type(network: IntNetwork) -> np.dtype:
    """Return the dtype of the results for one row or window, which defines the harness's struct."""
    example = simulate_decoders(network, np.zeros((1, len(network.source.outputs)), np.int64))
    example |= dict.fromkeys(("index", "unknown", "returned"), np.zeros(1, np.int64))
    if network.source.windows:
        example |= {"input_scores": example["scores"], "confidence": example["index"]}
    else:
        example |= {"written": example["values"], "status": example["index"]}
    return np.dtype(
        [
            (name, "<f4" if v.dtype.kind == "f" else "<i4", v.shape[1:])
            for name, v in example.items()
        ]
    )


def pack_request(words: Sequence[int], values: Array) -> bytes:
    return np.array(words, "<i4").tobytes() + values.tobytes()


def build_request(
    network: IntNetwork, words: Sequence[int], values: Array, record_count: int
) -> Request:
    """The reply has a count, and room for one more record than expected."""
    reply_size = 4 + (record_count + 1) * build_record_type(network).itemsize
    return Request(pack_request(words, values), reply_size)


def build_row_requests(network: IntNetwork, rows: Array, decimals: int = 0) -> list[Request]:
    """Rows of float32 measurements, or of int32 readings with these decimals."""
    command = Command.FLOATS if rows.dtype.kind == "f" else Command.INTEGERS
    size = _choose_batch_size(network, rows[:1].nbytes, len(network.source.inputs))
    return [
        build_request(network, [command, len(part), decimals, TEST_THRESHOLD, 0], part, len(part))
        for part in np.split(rows, range(size, len(rows), size))
    ]


def build_stream_requests(
    network: IntNetwork, recordings: Sequence[Array], chunk: int, padding: int
) -> Iterator[Request]:
    """Recordings of int16 frames, pushed `chunk` at a time, or in random chunks if it is 0.

    The frames start `padding` halfwords after a word boundary.
    """
    windows = network.source.windows
    assert windows is not None
    hop, frame_bytes = windows.hop, 2 * len(windows.channels)
    size = hop * _choose_batch_size(network, hop * frame_bytes, hop * windows.n_outputs)
    for counts in recordings:
        for index, part in enumerate(np.split(counts, range(size, len(counts), size))):
            words = [Command.CONTINUE if index else Command.START, len(part), chunk, TEST_THRESHOLD]
            frames = np.append(np.zeros(padding, np.int16), part)
            yield build_request(network, [*words, padding], frames, len(part) // hop + 1)


def read_records(record_type: np.dtype, replies: Sequence[bytes]) -> Array:
    counts = [int.from_bytes(reply[:4], "little", signed=True) for reply in replies]
    if min(counts) < 0:
        raise CheckError("a window ended at the wrong frame")
    pairs = zip(replies, counts, strict=True)
    return np.concatenate([np.frombuffer(reply, record_type, n, offset=4) for reply, n in pairs])


def _choose_batch_size(network: IntNetwork, item_bytes: int, preprocessing_cost: int) -> int:
    """Return the number of rows or hops per request."""
    capacity = BUFFER_BYTES // 2 // max(item_bytes, build_record_type(network).itemsize)
    cost = network.source.counts["weights"] + preprocessing_cost + _ROW_OVERHEAD
    return max(1, min(capacity, _MAX_MULTIPLICATIONS // cost))
