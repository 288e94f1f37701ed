"""A table of the effect of each selected input on a model's outputs."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from sparsedeploy.network import influence
from sparsedeploy.network.compaction import compact
from sparsedeploy.network.layers import Dense
from sparsedeploy.network.model import Network

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = (
    *("input", "feature", "cluster", "output", "direction", "coefficient", "effect_per_sd"),
    *("importance", "selection_frequency", "intercept", "cluster_size", "cluster_stability"),
)

Effect = dict[str, Any]


def explain(network: Network) -> pd.DataFrame:
    """List the effect of each selected input, in descending order of importance.

    Parameters
    ----------
    network : Network
        The model.

    Returns
    -------
    pandas.DataFrame
        A row for each feature, output and cluster, with these columns where they apply:

        - ``input``, and the ``feature`` derived from it, such as its logarithm;
        - ``output``: the response, or the class whose logit changes;
        - ``direction``: positive, negative, mixed (it depends on the row) or none;
        - ``coefficient`` and ``intercept`` of a linear model, in the data's own units;
        - ``effect_per_sd``: the mean change of the output for one standard deviation;
        - ``importance``: the feature's fraction of all effects;
        - ``selection_frequency``: the fraction of the resampled fits that select the input;
        - ``cluster``, ``cluster_size`` in rows, and ``cluster_stability`` from 0 to 1.
    """
    import pandas as pd

    effects = list_effects(compact(network))
    return pd.DataFrame(effects, columns=get_effect_columns(effects))


def get_effect_columns(effects: list[Effect]) -> list[str]:
    present_keys = {"input", "direction", "importance"}.union(*effects)
    return [column for column in COLUMNS if column in present_keys]


def list_effects(network: Network) -> list[Effect]:
    """The rows of `explain`, for a compacted network."""
    chains, training = influence.list_layer_chains(network), network.training
    resampling = training.get("resampling", {})
    if not network.switch:
        effects = list(_generate_effects(network, chains[0], resampling.get("selected", {})))
    else:
        effects = []
        records: dict[str, Any] = {
            "cluster": range(len(chains)),
            "cluster_size": training.get("clusters", {}).get("sizes", ()),
            "cluster_stability": resampling.get("stability", ()),
            "selected": resampling.get("selected_by_cluster", ()),
        }
        for cluster, layers in enumerate(chains):
            cluster_fields = {
                key: values[cluster]
                for key, values in records.items()
                if len(values) == len(chains)
            }
            selected = cluster_fields.pop("selected", {})
            effects += [
                effect | cluster_fields for effect in _generate_effects(network, layers, selected)
            ]
    if all(effect["feature"] == effect["input"] for effect in effects):
        for effect in effects:
            del effect["feature"]
    return effects


def _generate_effects(
    network: Network, layers: list[Dense], selected: dict[str, float]
) -> Iterator[Effect]:
    features, origins = network.features, influence.trace_feature_origins(network)
    slopes, outputs = (
        influence.estimate_gradients(network, layers),
        influence.get_readout_names(network),
    )
    importances, directions = influence.compute_importances(network, [slopes]), slopes.directions
    is_linear = all(layer.activation == "identity" or not layer.n_activated for layer in layers)
    if is_linear := is_linear and network.head.has_linear_scores:
        weights, intercepts = layers[0].weights, layers[0].bias
        for layer in layers[1:]:
            weights, intercepts = weights @ layer.weights, intercepts @ layer.weights + layer.bias
        coefficients = weights / features.scale[:, None]
        intercepts = intercepts - features.center @ coefficients

    for index in np.argsort(-importances, kind="stable").tolist():
        origin = origins[index]
        for output_index, output in enumerate(outputs):
            effect = {
                "input": ", ".join(origin.inputs),
                "feature": origin.formula,
                "output": output,
                "direction": str(directions[index, output_index]),
                "effect_per_sd": float(slopes.mean[index, output_index]),
                "importance": float(importances[index]),
            }
            if is_linear:
                effect["coefficient"] = float(coefficients[index, output_index])
                effect["intercept"] = float(intercepts[output_index])
            if selected.keys() >= set(origin.inputs):
                effect["selection_frequency"] = min(selected[name] for name in origin.inputs)
            yield effect
    feature_inputs = {name for origin in origins for name in origin.inputs}
    for name in network.inputs:
        if name not in feature_inputs:
            yield {"input": name, "feature": "scales the row", "direction": "none", "importance": 0}
