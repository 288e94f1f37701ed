"""The cost of a C export on each core that it supports."""

from contextlib import nullcontext
from dataclasses import dataclass
from os import PathLike

from sparsedeploy.backends.cores import is_compatible, resolve_core, select_cores
from sparsedeploy.errors import require
from sparsedeploy.network.compaction import compact
from sparsedeploy.network.model import Network
from sparsedeploy.verification import toolchains
from sparsedeploy.verification.cost import Cost, measure_export
from sparsedeploy.verification.exported import export_temporarily, find_c, validate_directory


@dataclass(frozen=True)
class ExportProfile:
    """`cores[core][entry_point]` is a measured cost, with the wait states of `chip` if it is set.

    `name` is the prefix of the export's C symbols. `notes` states what was not measured as asked.
    """

    name: str
    chip: str | None
    cores: dict[str, dict[str, Cost]]
    notes: list[str]


def profile_export(
    network: Network,
    directory: str | PathLike[str] | None = None,
    *,
    core: str | None = None,
    chip: str | None = None,
) -> ExportProfile:
    """Measure the flash, RAM, stack and cycles of a C export on emulated cores.

    Parameters
    ----------
    network : Network
        The model that was exported.
    directory : path, optional
        The export directory. If it is omitted or has no C export, a temporary export is measured.
    core : str, optional
        One core. The default is each core that the export supports and that has a compiler.
    chip : str, optional
        A chip, whose wait states are counted. Without `core`, the default is the export's chip.

    Returns
    -------
    ExportProfile
        `cores[core][entry_point]` has the attributes `flash`, `ram`, `stack` and `cycles`.
    """
    selected_core, network, notes = resolve_core(core, chip), compact(network), []
    path = validate_directory(directory)
    existing = find_c(network, path) if path else None
    if existing is None:
        notes.append("No C export was found, so a temporary one was measured")
    with nullcontext(existing) if existing else export_temporarily(network, chip) as export:
        options = export.options
        require(
            selected_core is None or is_compatible(options.core, selected_core),
            f"the C in {path} was exported for {options.core}, and does not run on {selected_core}",
        )
        if chip and chip != options.chip:
            notes.append(f"The C in {path} is not tuned for {chip}; an export for it may be faster")
        chip = chip if selected_core else options.chip
        cores = (selected_core,) if selected_core else select_cores(options.core, options.chip)
        available = list(filter(toolchains.has_compiler, cores))
        toolchains.require_compiler((available or cores)[0])
        notes += [
            f"Not measured: {name}, since {toolchains.describe_missing_compiler(name)}"
            for name in cores
            if name not in available
        ]
        costs = {name: measure_export(export, name, chip).costs for name in available}
    return ExportProfile(export.name, chip, costs, notes)
