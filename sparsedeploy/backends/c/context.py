"""The variables of the C templates."""

import shlex
from dataclasses import dataclass
from typing import Any

from sparsedeploy import __version__
from sparsedeploy.backends.c.index_map import IndexMap
from sparsedeploy.backends.c.layout import (
    build_enums,
    build_layout,
    compute_short_hash,
    hash_layout,
)
from sparsedeploy.backends.c.periodic import build_periodic_context
from sparsedeploy.backends.c.program import Optimize, build_layers_context
from sparsedeploy.backends.c.self_test import build_self_test_context
from sparsedeploy.backends.c.stream import build_stream_context
from sparsedeploy.fixed.network import IntNetwork
from sparsedeploy.fixed.preprocessing import floats
from sparsedeploy.fixed.tolerance import get_tolerances
from sparsedeploy.network.file import compute_fingerprint
from sparsedeploy.network.preprocessing.base import Status
from sparsedeploy.network.preprocessing.steps import collect_status_flags


@dataclass(frozen=True)
class ExportOptions:
    """The options of a C export. For None, `quantize` selects the value."""

    tolerance: float | None = None
    headroom: float | None = None
    optimize: Optimize = "speed"
    core: str | None = None
    chip: str | None = None


def build_template_context(
    network: IntNetwork, name: str, options: ExportOptions, files: tuple[str, ...]
) -> dict[str, Any]:
    """Return the template variables. `files` names the model and data in the banner."""
    model, used_utilities = network.source, {"INLINE"}
    arguments = [f"--{k} {shlex.quote(str(value))}" for k, value in vars(options).items() if value]
    identity = [compute_fingerprint(model), network.plan.to_json(), vars(options), __version__]

    def use_utility(symbol: str) -> str:
        """Return the C name of a symbol of utilities.j2 or platform.j2, which then define it."""
        used_utilities.add(symbol)
        return f"{name.upper() if symbol.isupper() else name}_{symbol}"

    return {
        "use": use_utility,
        "used_utilities": used_utilities,
        "name": name,
        "NAME": name.upper(),
        "options": options,
        "model": model,
        "network": network,
        "n_inputs": len(model.inputs),
        "n_outputs": len(model.outputs),
        # The provenance.
        "command": " ".join([shlex.join(files), "--target c --name", name, *arguments]),
        "version": __version__,
        "fingerprint": identity[0],
        "export_id": compute_short_hash(identity),
        "layout_hash": hash_layout(build_layout(model)),
        "enums": build_enums(model),
        # The layers.
        **build_layers_context(network, options.optimize, options.core, options.chip),
        # The encoders.
        "Status": Status,
        "status_flags": collect_status_flags(model.preprocessing),
        "decimal_factors": list(zip(floats.DECIMAL_MANTISSAS, floats.DECIMAL_SHIFTS, strict=True)),
        "to_bits": floats.to_bits,
        "IndexMap": IndexMap,
        # The stream.
        "windows": model.windows,
        **(
            build_periodic_context(model)
            or build_stream_context(model.windows, options.optimize, options.core, options.chip)
        ),
        # The head.
        "head": network.head,
        "head_template": f"c/heads/{network.head.template}.j2",
        "tolerances": get_tolerances(model, options.tolerance),
        **build_self_test_context(network),
    }
