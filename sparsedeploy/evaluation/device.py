"""The return values of a model's default C export, from the integer simulator."""

from sparsedeploy.arrays import Array
from sparsedeploy.fixed import simulator
from sparsedeploy.fixed.quantize import quantize
from sparsedeploy.network.compaction import compact, select_retained_inputs
from sparsedeploy.network.model import Network


def simulate_device(network: Network, X: Array, recordings: Array | None) -> tuple[Array, Array]:
    """Each row's class index, and whether the C returns a status instead.

    Raises ToleranceError if the model has no default export.
    """
    compacted = compact(network)
    run = simulator.run_network(quantize(compacted), select_retained_inputs(network, compacted, X))
    indices = run.index
    if recordings is not None:
        indices = network.postprocess_decisions(indices, recordings)
    return indices, (run.status < 0) | run.unknown
