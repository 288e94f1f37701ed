"""Bit-exact comparison of every public C function with the simulator."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.fixed import probes, simulator
from sparsedeploy.fixed.encoder import Encoder
from sparsedeploy.fixed.network import IntNetwork
from sparsedeploy.fixed.preprocessing.floats import MAX_DECIMALS
from sparsedeploy.fixed.replay import get_push_results, run_stream
from sparsedeploy.fixed.simulator import UNKNOWN
from sparsedeploy.network.preprocessing.ranges import as_float32
from sparsedeploy.verification import samples
from sparsedeploy.verification.adapter import build_adapter_cases
from sparsedeploy.verification.execution import Device
from sparsedeploy.verification.requests import (
    BitExactCase,
    Command,
    build_record_type,
    build_request,
    build_row_requests,
    build_stream_requests,
    read_records,
    simulate_decoders,
)

_ODD_CHUNK = 7  # Frames per call: a prime, so that calls are not aligned with hops.
_MAX_READINGS = 64  # Data rows that are also passed to NAME_encode_int.
_TRAPPED_ROWS = 4  # The accessed addresses depend on the cluster, but hardly on the row.
# The C function that produces each field of a record, in dependency order.
_DECODERS = {
    "probabilities": "probabilities",
    "values": "decode",
    "integers": "decode_int",
    "bounds": "get_interval",
    "decided": "decide",
}
_ROW_FUNCTIONS = {
    "status": "encode",
    "scores": "predict",
    "index": "predict",
    "unknown": "is_unknown",
}
_ROW_FUNCTIONS |= _DECODERS | {"returned": "predict_float", "written": "predict_float"}
# Float cases run first, and so cover NAME_predict.
_INTEGER_FUNCTIONS = _ROW_FUNCTIONS | {"status": "encode_int", "scores": "encode_int"}
_STREAM_FUNCTIONS = {
    "scores": "stream_push",
    "returned": "stream_push",
    "index": "stream_get_class",
    "unknown": "stream_get_status",
    "input_scores": "stream_get_input",
    "confidence": "stream_get_confidence",
} | _DECODERS


def build_float_case(network: IntNetwork, X: Array) -> BitExactCase:
    X = as_float32(X)
    expected = _simulate_inputs(network, *network.encoder.encode(X))
    status = expected["status"] + UNKNOWN * expected["unknown"]
    expected["returned"] = np.where(status < 0, status, expected["index"])
    expected["written"] = expected["values"]
    requests = build_row_requests(network, X)
    return BitExactCase(requests, build_record_type(network), expected, _ROW_FUNCTIONS)


def build_integer_case(network: IntNetwork, X: Array, decimals: int) -> BitExactCase:
    assert isinstance(network.encoder, Encoder)
    readings = samples.convert_to_readings(X, decimals)
    expected = _simulate_inputs(network, *network.encoder.encode_integers(readings, decimals))
    requests = build_row_requests(network, readings, decimals)
    return BitExactCase(requests, build_record_type(network), expected, _INTEGER_FUNCTIONS)


def build_stream_cases(network: IntNetwork, recordings: Sequence[Array]) -> list[BitExactCase]:
    """Recordings of counts: in whole hops, frame by frame, and in odd and, last, random chunks.

    Whole hops are replayed from word-aligned frames, which select the SIMD loops, and from frames
    that are only halfword-aligned.
    """
    model = network.source
    assert model.windows is not None
    runs = [run_stream(network, counts) for counts in recordings]
    expected = simulate_decoders(network, np.concatenate([run.scores for run in runs]))
    expected["unknown"] = UNKNOWN * np.concatenate([run.unknown for run in runs])
    expected["index"] = np.concatenate([run.index for run in runs])
    expected["returned"] = np.concatenate([get_push_results(network, run) for run in runs])
    expected["input_scores"] = expected["scores"]
    if model.rate_tracker and model.novelty_detector:
        samples_by_recording = map(model.windows.convert_to_samples, recordings)
        expected["confidence"] = np.concatenate([*map(model.get_confidence, samples_by_recording)])
    hop = model.windows.hop
    divisions = dict.fromkeys([(hop, 0), (hop, 1), (1, 1), (min(_ODD_CHUNK, hop), 1), (0, 1)])
    return [_build_stream_case(network, recordings, *division, expected) for division in divisions]


def _build_stream_case(
    network: IntNetwork,
    recordings: Sequence[Array],
    chunk: int,
    padding: int,
    expected: dict[str, Array],
) -> BitExactCase:
    requests = list(build_stream_requests(network, recordings, chunk, padding))
    return BitExactCase(requests, build_record_type(network), expected, _STREAM_FUNCTIONS)


def build_synthetic_cases(network: IntNetwork, X: Array | None = None) -> list[BitExactCase]:
    """Cover the weights and branches that data may miss, and rows of X as integers."""
    model = network.source
    if windows := model.windows:
        vote_length = getattr(model.postprocessor, "window_count", 1)
        recordings = samples.generate_recordings(windows, vote_length=vote_length)
        # Frames that are copied are pooled by the same code, so small blocks need not end a window.
        whole = build_stream_cases(network, [recordings[0][: windows.window]])
        start, chunks = (
            recordings[0][: min(windows.window - 1, 64)],
            (1, min(_ODD_CHUNK, windows.hop)),
        )
        trapped = [
            *whole[:2],
            whole[-1],
            *(_build_stream_case(network, [start], n, 1, {}) for n in chunks),
        ]
        cases = build_stream_cases(network, recordings)
    else:
        typical, extreme = probes.generate_typical_rows(model), probes.generate_extreme_rows(model)
        rows = np.vstack([typical[:96], probes.generate_corner_rows(model, 16), extreme])
        indices = np.unique(simulator.run_network(network, typical).index, return_index=True)[1]
        trapped = [build_float_case(network, typical[indices[:_TRAPPED_ROWS]])]
        cases = [build_float_case(network, rows)]
        rows = rows[-48:] if X is None else np.vstack([rows[-48:], X[:_MAX_READINGS]])
        cases += [build_integer_case(network, rows, n) for n in samples.choose_decimals(model)]
        cases.append(build_integer_case(network, rows[:1], MAX_DECIMALS + 1))
    return [replace(case, traps_misalignment=True) for case in trapped] + cases


def run_cases(
    network: IntNetwork, cases: Sequence[BitExactCase], device: Device
) -> tuple[Array, str | None]:
    """Return the first case's records, and the name of the first mismatching function or None."""
    adapter_cases = build_adapter_cases(network) if network.adapter else ()
    ordered = sorted([*adapter_cases, *cases], key=lambda case: not case.traps_misalignment)
    requests = [request for case in ordered for request in case.requests]
    requests.append(build_request(network, [Command.SELF_TEST, 0, 0, 0, 0], np.empty(0), 0))
    trapped_count = sum(len(case.requests) for case in ordered if case.traps_misalignment)
    stream = iter(device(requests, trapped_count))
    replies = {case: [next(stream) for _ in case.requests] for case in ordered}
    mismatches = [
        name for case in (*cases, *adapter_cases) for name in case.find_mismatches(replies[case])
    ]
    mismatches += ["self_test"] * any(next(stream)[:4])
    return read_records(cases[0].record_type, replies[cases[0]]), next(iter(mismatches), None)


def _simulate_inputs(network: IntNetwork, x: Array, status: Array) -> dict[str, Array]:
    run = simulator.run_encoded(network, x, status)
    return vars(run) | simulate_decoders(network, run.scores)
