"""The table of `sparsedeploy train --clusters-output`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from sparsedeploy import files
from sparsedeploy.cli.printing import print_note

if TYPE_CHECKING:
    from sparsedeploy.network.model import Network


def write_training_clusters(network: Network, ids: Any, path: Path) -> None:
    """Write each training row's id, or else its number from 1, and its cluster."""
    import pyarrow as pa

    from sparsedeploy.data.predictions import write_predictions

    clusters = network.training_clusters
    labels = [0] * network.training["n_samples"] if clusters is None else clusters.tolist()
    name, keys = ("row", range(1, len(labels) + 1)) if ids is None else (ids.name, ids)
    batch = pa.record_batch([list(map(str, keys)), labels], names=[name, "cluster"])
    with files.replace_table_atomically(path, "clusters") as stream:
        write_predictions([batch], 0, stream)
    print_note(f"Wrote the clusters of {len(labels):,} training rows to {path}.")
