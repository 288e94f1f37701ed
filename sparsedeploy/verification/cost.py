"""Flash, RAM, stack and cycles, measured on the compiled code."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from sparsedeploy.backends.cores import resolve_core
from sparsedeploy.fixed.network import IntNetwork
from sparsedeploy.network.compaction import compact
from sparsedeploy.network.model import Network
from sparsedeploy.network.preprocessing.windows import Windows
from sparsedeploy.verification import samples
from sparsedeploy.verification.adapter import build_example_calls
from sparsedeploy.verification.emulator import Emulator
from sparsedeploy.verification.entries import ADAPTER_ENTRIES, STREAM_ENTRIES, select_entries
from sparsedeploy.verification.execution import write_harness
from sparsedeploy.verification.exported import CExport, export_temporarily
from sparsedeploy.verification.requests import pack_request
from sparsedeploy.verification.toolchains import compile_object, link_image, require_compiler

# The inputs for each entry point, and the number of initial calls that warm the state and caches.
_Calls = tuple[dict[str, list[bytes]], int]


@dataclass(frozen=True)
class Cost:
    """Bytes, and worst-case cycles per row or per hop.

    `ram` includes the stack, a stream's state, and the caller's row and outputs.
    """

    flash: int
    ram: int
    stack: int
    cycles: int


@dataclass(frozen=True)
class Profile:
    """The cost of each entry point that was measured, by its name in `entries.ENTRIES`."""

    costs: dict[str, Cost]

    @property
    def max_cost(self) -> Cost:
        """The maximum of each resource over the entry points."""
        return Cost(*map(max, zip(*map(astuple, self.costs.values()), strict=True)))


def measure_network(
    network: Network, core: str, chip: str | None = None, entries: Sequence[str] | None = None
) -> Profile:
    """Measure a temporary export of the network, with default options except for `chip`."""
    require_compiler(core)
    with export_temporarily(compact(network), chip) as export:
        return measure_export(export, core, chip, entries)


def measure_export(
    export: CExport, core: str, chip: str | None = None, entries: Sequence[str] | None = None
) -> Profile:
    """Measure a build with -O2, in which each entry point is called by a minimal wrapper."""
    resolve_core(core, chip)
    model = export.network.source
    adapter_entries = list(ADAPTER_ENTRIES) if model.adapter and not entries else []
    entries = select_entries(model.windows is not None, entries) + adapter_entries
    calls, warmup_count = build_calls(export.network)
    if adapter_entries:
        calls["add_example"] = build_example_calls(export.network, warmup_count)
    with TemporaryDirectory() as directory:
        build_directory = Path(directory)
        sources = (export.source, write_harness(export, build_directory, "entries"))
        objects = [compile_object(core, source, build_directory) for source in sources]

        def load_entry(entry: str) -> Emulator:
            return Emulator(link_image(core, objects, f"entry_{entry}", build_directory), core)

        def measure_entry(entry: str) -> Cost:
            emulator = load_entry(entry)
            clock, cycles = emulator.count_cycles(chip), []
            for call in calls[entry]:
                emulator(call)
                cycles.append(clock.cycles)
            state_bytes = 4 * len(model.inputs)
            if model.windows or entry in ("predict", "add_example"):
                state_bytes = int.from_bytes(load_entry("sizes")(b"", 4), "little")
            ram = emulator.static_ram + emulator.stack + state_bytes + 4 * len(model.outputs)
            return Cost(emulator.flash, ram, emulator.stack, max(cycles[warmup_count:]))

        return Profile({entry: measure_entry(entry) for entry in entries})


def build_calls(network: IntNetwork) -> _Calls:
    windows = network.source.windows
    return _build_stream_calls(windows) if windows else _build_row_calls(network)


def _build_row_calls(network: IntNetwork) -> _Calls:
    rows = samples.generate_worst_case_rows(network)
    rows = rows[[0, *range(len(rows))]]
    encoded = network.encoder.encode(rows)[0].astype(f"<i{network.inputs.bits // 8}")
    floats = [row.tobytes() for row in rows]
    calls = {
        "predict": [row.tobytes() for row in encoded],
        "with_encoder": floats,
        "predict_float": floats,
        "encode_int": [
            pack_request([decimals], row)
            for decimals in samples.choose_decimals(network.source)
            for row in samples.convert_to_readings(rows, decimals)
        ],
    }
    return calls, 1


def _build_stream_calls(windows: Windows) -> _Calls:
    """Initialize the stream, fill the first window, and then push two hops of each test signal."""
    hop, recordings = windows.hop, samples.generate_recordings(windows)
    warmup_starts = range(0, windows.window, hop)
    hops = [recordings[0][start : start + hop] for start in warmup_starts]
    hops += [counts[start : start + hop] for counts in recordings for start in (0, hop)]
    calls = [pack_request([len(frames)], frames) for frames in (hops[0][:0], *hops)]
    return dict.fromkeys(STREAM_ENTRIES, calls), 1 + len(warmup_starts)
