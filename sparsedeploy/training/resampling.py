"""Selection frequencies and cluster stability over a model's refits on subsamples."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from sparsedeploy.arrays import Array
from sparsedeploy.network.influence import trace_feature_origins
from sparsedeploy.network.layers import Layer
from sparsedeploy.network.model import Network
from sparsedeploy.network.training import Resampling


def record_resampling(
    network: Network, X: Any, refits: Sequence[Network], names: Sequence[str] | None = None
) -> Network:
    """Record the fraction of the compacted `refits` that select each input.

    A cluster's stability is its mean Jaccard overlap with the matched cluster of each refit, on
    the rows `X`. `names` are the columns of `X`, and must include the refits' inputs.
    """
    if not refits:
        return network

    def compute_frequencies(layers: Sequence[tuple[Network, Layer]]) -> dict[str, float]:
        counts = Counter(
            name for model, layer in layers for name in _get_selected_inputs(model, layer)
        )
        return {name: counts[name] / len(refits) for name in network.inputs}

    record = Resampling(
        fits=len(refits),
        selected=compute_frequencies([(model, model.layers[0]) for model in refits]),
    )
    if switch := network.switch:
        column_indices = {name: index for index, name in enumerate(names or network.inputs)}
        final_clusters, *refit_clusters = (
            model.predict_cluster(X[..., [column_indices[name] for name in model.inputs]])
            for model in (network, *refits)
        )
        stability = np.zeros(len(switch.experts))
        counterparts: list[list[tuple[Network, Layer]]] = [[] for _ in switch.experts]
        for model, clusters in zip(refits, refit_clusters, strict=True):
            overlaps = _compute_jaccard(final_clusters, clusters)
            for cluster, matched_cluster in zip(
                *linear_sum_assignment(overlaps, maximize=True), strict=True
            ):
                stability[cluster] += overlaps[cluster, matched_cluster] / len(refits)
                expert = model.switch.experts[matched_cluster] if model.switch else model.layers[0]
                counterparts[cluster].append((model, expert))
        record["stability"] = stability.tolist()
        record["selected_by_cluster"] = list(map(compute_frequencies, counterparts))
    return replace(network, training=network.training | {"resampling": record})


def _compute_jaccard(first: Array, second: Array) -> Array:
    """Return intersection over union for each pair of a cluster of `first` and of `second`."""
    intersections = np.zeros((first.max() + 1, second.max() + 1))
    np.add.at(intersections, (first, second), 1)
    unions = intersections.sum(axis=0) + intersections.sum(axis=1, keepdims=True) - intersections
    return intersections / np.maximum(unions, 1)


def _get_selected_inputs(network: Network, layer: Layer) -> set[str]:
    feature_origins = trace_feature_origins(network)
    return {
        name
        for index in np.flatnonzero(layer.get_used_inputs())
        for name in feature_origins[index].inputs
    }
