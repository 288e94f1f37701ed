"""Comparison of the float64 network with all its exports on the same rows."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from copy import copy
from dataclasses import dataclass, field, replace
from os import PathLike
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.backends.cores import CORES, is_compatible, select_cores
from sparsedeploy.backends.export import export
from sparsedeploy.errors import CheckError, require
from sparsedeploy.fixed import probes, simulator, tolerance
from sparsedeploy.fixed.network import IntNetwork
from sparsedeploy.network.compaction import compact, select_retained_inputs
from sparsedeploy.network.model import Network, predict_values
from sparsedeploy.network.preprocessing.features import Features
from sparsedeploy.verification import bit_exact, exported, samples, toolchains
from sparsedeploy.verification.execution import Device, create_emulated_device, create_host_device
from sparsedeploy.verification.graph import check_graph, check_intervals
from sparsedeploy.verification.reference import Predictions, Reference, StageResult

# Emulation is slow, so beyond these limits rows or recordings are subsampled evenly.
_MAX_EMULATED_ROWS = 10_000
_MAX_EMULATED_FRAMES = 2**17
_MAX_FLOAT32 = 3e38  # Slightly below the maximum.


@dataclass
class VerificationResult:
    """The two counts are of rows that are excluded from the fixed-point errors."""

    n_rows: int
    n_recordings: int
    synthetic: bool
    stages: list[StageResult] = field(default_factory=list)
    not_run: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    out_of_range_count: int = 0
    near_tie_count: int = 0

    @property
    def failures(self) -> list[str]:
        return [f"{stage.name}: {stage.failure}" for stage in self.stages if stage.failure]


class _Sample(NamedTuple):
    """The cases for some of the data, the mask of their rows, and a suffix for a stage's name."""

    cases: list[bit_exact.BitExactCase]
    rows: Array | slice = slice(None)
    description: str = ""


def verify_export(
    network: Network,
    directory: str | PathLike[str] | None = None,
    data: Any = None,
    *,
    recordings: Sequence[Array] = (),
) -> VerificationResult:
    """Compare the ONNX and C exports of a network with its float64 predictions.

    Parameters
    ----------
    network : Network
        The model that was exported.
    directory : path, optional
        The export directory. A target that it lacks is checked on a temporary export.
    data : data frame or array, optional
        Rows or windows, as `network.predict` takes them. The default is synthetic data.
    recordings : sequence of arrays, optional
        For a windowed model, in place of `data`: recordings of shape (samples, channels).

    Returns
    -------
    VerificationResult
        `failures` has a message for each stage that failed, `not_run` one for each stage that
        could not run, and `stages` has the errors of each stage.
    """
    require(data is None or len(data), "the data has no rows")
    require(network.windows or not len(recordings), "recordings requires a windowed model")
    path, compacted = exported.validate_directory(directory), compact(network)
    rows = None if data is None else select_retained_inputs(network, compacted, data)
    reference, counts = _prepare_inputs(network := compacted, rows, recordings)
    result = VerificationResult(len(reference.X), len(counts), rows is None and not len(recordings))
    with ExitStack() as temporary:
        graph = exported.find_onnx(network, path) if path else None
        source = exported.find_c(network, path) if path else None
        if graph is None:
            result.notes.append("No ONNX export was found, so a temporary one was checked")
            graph = export(network, "onnx", temporary.enter_context(TemporaryDirectory()))
        if source is None:
            result.notes.append("No C export was found, so a temporary one was checked")
            source = temporary.enter_context(exported.export_temporarily(network))
        result.stages.append(check_graph(graph, reference))
        scores, is_included = _check_simulator(source, reference, result)
        _check_compiled(source, reference, counts, is_included, result)
        if interval := source.network.interval:
            failure = check_intervals(
                graph, reference, interval.compute_bounds(scores), is_included
            )
            result.stages.append(StageResult("intervals", failure=failure))
        # An edit may affect only a kernel or a table entry that no row covered.
        if not source.is_intact:
            failure = f"the code in {source.source.parent} was changed after the export"
            result.stages.append(StageResult("C sources", failure=failure))
    return result


def _prepare_inputs(
    network: Network, rows: Array | None, recordings: Sequence[Array]
) -> tuple[Reference, list[Array]]:
    """Return the reference on float32 inputs, as a device has, and any recordings as counts."""
    source = network.source
    if isinstance(source, Features):
        rows = probes.generate_typical_rows(network, seed=7) if rows is None else rows
        rows = np.where(source.find_missing_values(rows), np.nan, rows)
        return Reference(network, rows.clip(-_MAX_FLOAT32, _MAX_FLOAT32).astype(np.float32)), []
    if not len(recordings):
        synthetic = samples.generate_recordings(source, seed=7)
        recordings = list(map(source.convert_to_samples, synthetic) if rows is None else rows)
    filled = [source.read_samples(table) for table in recordings if len(table) >= source.window]
    require(filled, f"every recording is shorter than the window of {source.window:,} samples")
    windows = [source.cut(recording)[0] for recording in filled]
    indices = np.repeat(np.arange(len(windows)), list(map(len, windows)))
    reference = Reference(network, np.concatenate(windows), indices)
    return reference, list(map(source.convert_to_counts, filled))


def _check_simulator(
    source: exported.CExport, reference: Reference, result: VerificationResult
) -> tuple[Array, Array]:
    """Add the simulator's stage to `result`. Return its scores, and the mask of included rows."""
    fixed = source.network
    x, status = fixed.encoder.encode(reference.X)
    run = simulator.run_encoded(fixed, x, status)
    comparison = tolerance.compare_features(fixed, reference.scaled, reference.scores, x, run)
    result.out_of_range_count = int(comparison.out_of_range.sum())
    result.near_tie_count = int(comparison.flipped.sum())
    actual, is_included = Predictions(run.values, run.index, run.unknown), comparison.is_included
    name = "integer simulator"
    stage = reference.check_predictions(name, actual, source.max_error, is_included, fixed.guard)
    if not (is_included.any() or result.synthetic):
        failure = "every row was excluded: out of range, or with a gate margin below its error"
        stage = replace(stage, failure=failure)
    result.stages.append(stage)
    return run.scores, is_included


def _check_compiled(
    source: exported.CExport,
    reference: Reference,
    counts: list[Array],
    is_included: Array,
    result: VerificationResult,
) -> None:
    """Add a stage for each available device to `result`, and record the others."""
    fixed, options = source.network, source.options
    if fixed.source.rate_tracker:  # Unlike the graph, the stream tracks the rate.
        reference = copy(reference)
        reference.values = predict_values(fixed.source, reference.X, reference.recordings)
    synthetic = bit_exact.build_synthetic_cases(fixed, reference.X)
    whole, subset = (
        _sample_recordings(fixed, counts) if counts else _sample_rows(fixed, reference.X)
    )

    def check_device(name: str, device: Device, sample: _Sample) -> StageResult:
        name += sample.description
        try:
            actual, function = bit_exact.run_cases(fixed, sample.cases + synthetic, device)
        except (CheckError, OSError) as error:
            return StageResult(name, failure=str(error))
        predictions = Predictions(actual["values"], actual["index"], actual["unknown"] != 0)
        stage = reference.compare_predictions(
            name, predictions, source.max_error, is_included, sample.rows
        )
        if function is None:
            return replace(stage, is_bit_exact=True)
        failure = (
            f"differs from the integer simulator, first in {source.name}_{function}; "
            "if the files were changed, export again"
        )
        return replace(stage, is_bit_exact=False, failure=failure)

    devices, name = [], "C on this machine"
    if not is_compatible(options.core, None):
        result.not_run.append(f"{name}: it was exported with --core {options.core}")
    elif compiler := toolchains.find_host_compiler():
        devices.append((name, create_host_device(source, [*compiler, "-O1"]), whole))
    else:
        result.not_run.append(f"{name}: no cc is on PATH, and CC names no compiler")
    for core in select_cores(options.core, options.chip):
        name = f"C on emulated {CORES[core].title}"
        if toolchains.has_compiler(core):
            devices.append((name, create_emulated_device(source, core), subset))
        else:
            result.not_run.append(f"{name}: {toolchains.describe_missing_compiler(core)}")
    with ThreadPoolExecutor() as pool:
        result.stages += pool.map(lambda arguments: check_device(*arguments), devices)


def _sample_rows(network: IntNetwork, X: Array) -> tuple[_Sample, _Sample]:
    """Return the samples for the host and for an emulated core."""
    whole, stride = (
        _Sample([bit_exact.build_float_case(network, X)]),
        -(-len(X) // _MAX_EMULATED_ROWS),
    )
    if stride == 1:
        return whole, whole
    cases = [bit_exact.build_float_case(network, X[::stride])]
    return whole, _Sample(cases, slice(None, None, stride), f", 1 row in {stride}")


def _sample_recordings(network: IntNetwork, counts: list[Array]) -> tuple[_Sample, _Sample]:
    """The same. An emulated core replays the data only in whole hops and in random blocks, since
    the synthetic cases have every block size, and the copying does not depend on the counts."""
    windows = network.source.windows
    assert windows is not None
    cases, lengths = bit_exact.build_stream_cases(network, counts), np.array([*map(len, counts)])
    max_length = max(_MAX_EMULATED_FRAMES, windows.window)
    stride = min(-(-lengths.clip(max=max_length).sum() // max_length), len(counts))
    description = f", 1 recording in {stride}" * int(stride > 1)
    description += f", first {max_length:,} frames" * int(lengths[::stride].max() > max_length)
    subset = cases
    if description:
        subset = bit_exact.build_stream_cases(network, [c[:max_length] for c in counts[::stride]])
    rows = [
        np.arange(windows.window, length + 1, windows.hop) <= max_length * (index % stride == 0)
        for index, length in enumerate(lengths)
    ]
    return _Sample(cases), _Sample([subset[0], subset[-1]], np.concatenate(rows), description)
