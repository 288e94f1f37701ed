"""Sequences of examples, after each of which the C adapter must equal the simulated one."""

from functools import lru_cache

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.fixed import simulator
from sparsedeploy.fixed.adapter import BAD_ADAPTER, BAD_CLASS
from sparsedeploy.fixed.network import IntNetwork
from sparsedeploy.fixed.simulator import UNKNOWN
from sparsedeploy.verification import samples
from sparsedeploy.verification.emulator import BUFFER_BYTES
from sparsedeploy.verification.requests import BitExactCase, Command, Request, pack_request

_MIXED_STEP_COUNT = 32
_FIELD_FUNCTIONS = {
    "state": "adapter_add_example",
    "status": "adapter_add_example",
    "is_valid": "adapter_is_valid",
    "scores": "adapter_predict",
    "index": "adapter_predict",
    "unknown": "adapter_is_unknown",
    "stream_scores": "stream_set_adapter",
    "stream_status": "stream_set_adapter",
}


@lru_cache(1)  # Every core gets the same cases.
def build_adapter_cases(network: IntNetwork) -> tuple[BitExactCase, ...]:
    """Typical examples in random order, with invalid classes and damaged states among them; and
    extreme examples of one class, past the count from which it is averaged exponentially."""
    adapter, random = network.adapter, np.random.default_rng(0)
    assert adapter
    count = _MIXED_STEP_COUNT
    classes = np.r_[-1, adapter.class_count, random.integers(adapter.class_count, size=count - 2)]
    damaged = np.where(
        np.arange(count) % 4 == 3, random.integers(adapter.state_size, size=count), -1
    )
    x = _generate_typical_inputs(network, np.tile(classes, 2))
    typical = build_adapter_case(network, x[:count], classes, x[count:], damaged)

    count, limit = adapter.max_count + 8, 2 ** (network.inputs.bits - 1)
    corners = random.choice([-limit, limit - 1], (2 * count, x.shape[1]))
    corners[: count // 2] = corners[0]
    classes = np.r_[
        [adapter.class_count - 1] * (count - 4), random.integers(adapter.class_count, size=4)
    ]
    return typical, build_adapter_case(network, corners[:count], classes, corners[count:])


def build_adapter_case(
    network: IntNetwork,
    examples: Array,
    class_indices: Array,
    probe_inputs: Array,
    damaged_bytes: Array | None = None,
) -> BitExactCase:
    """Each step flips a bit of its damaged byte, if that is not negative, adds an example, restores
    the bit, and predicts its probe."""
    adapter, model = network.adapter, network.source
    assert adapter
    scores = "<i4", (len(model.outputs),)
    record_type = np.dtype([
        *((name, "<i4") for name in ("status", "is_valid", "index", "unknown")),
        ("scores", *scores),
        ("stream_scores", *scores),
        ("stream_status", "<i4"),
        ("state", np.uint8, (adapter.state_size,)),
    ])  # fmt: skip
    count = min(len(examples), max(1, (BUFFER_BYTES - 4) // record_type.itemsize))
    damaged_bytes = np.full(count, -1) if damaged_bytes is None else damaged_bytes
    state, expected = adapter.create_state(), np.zeros(count, record_type)
    data = pack_request([Command.ADAPT, count, 0, 0, 0], np.empty(0))
    steps = zip(expected, examples, class_indices, probe_inputs, damaged_bytes, strict=False)
    for record, example, class_index, probe, damaged_byte in steps:
        data += pack_request([class_index, damaged_byte, *example, *probe], np.empty(0))
        record["is_valid"] = damaged_byte < 0
        if not 0 <= class_index < adapter.class_count:
            record["status"] = BAD_CLASS
        elif damaged_byte >= 0:
            record["status"] = BAD_ADAPTER
        else:
            adapter.add_example(state, example, class_index)
        run = simulator.run_encoded(network, probe[None], np.zeros(1), state)
        for field in ("scores", "index", "unknown"):
            record[field] = getattr(run, field)[0]
        record["state"] = np.frombuffer(adapter.serialize_state(state), np.uint8)
    if windows := model.windows:
        frames = samples.generate_recordings(windows)[0][: windows.window]
        window = windows.convert_to_samples(frames).astype(np.float32)
        run = simulator.run_network(network, window[None], state)
        expected["stream_scores"][-1] = run.scores[0]
        expected["stream_status"][-1] = UNKNOWN * (run.unknown[0] or run.status[0] < 0)
        data += frames.tobytes()
    requests = [Request(data, 4 + expected.nbytes)]
    fields = {field: expected[field] for field in _FIELD_FUNCTIONS}
    return BitExactCase(requests, record_type, fields, _FIELD_FUNCTIONS, traps_misalignment=True)


def build_example_calls(network: IntNetwork, warmup_count: int) -> list[bytes]:
    """The arguments with which `NAME_adapter_add_example` is profiled."""
    x = _generate_typical_inputs(network, np.zeros(warmup_count + 2, dtype=int))
    return [pack_request([0], row) for row in x.astype(f"<i{network.inputs.bits // 8}")]


def _generate_typical_inputs(network: IntNetwork, class_indices: Array) -> Array:
    """Encoded rows around their classes' means, at distances on both sides of the guard's limit."""
    adapter, inputs, random = network.source.adapter, network.inputs, np.random.default_rng(0)
    assert adapter
    means = adapter.means[class_indices % len(adapter.means)]
    x = means + random.normal(size=means.shape) * random.random((len(means), 1)) ** 2
    return (
        np.rint((x - inputs.offset) / inputs.scale)
        .clip(1 - inputs.bound, inputs.bound - 1)
        .astype(int)
    )
