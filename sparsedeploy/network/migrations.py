"""Each format version's document as the next version's. The nth entry upgrades version n."""

import hashlib
import json
from typing import Any

import numpy as np

from sparsedeploy.network.calibration import compute_weights_hash
from sparsedeploy.network.preprocessing.features import make_default_names

type Document = dict[str, Any]

# For each version, the fields that it renamed or added in each kind of part.
RENAMED_FIELDS: dict[int, Document] = {
    3: {
        "guard": {
            "watched": "bounded_features",
            "lengths": "norm_bounds",
            "doubt": "margin_penalty",
        }
    },
}
ADDED_FIELDS: dict[int, Document] = {
    3: {
        "guard": {"follows_threshold": False},
        "responses": {"interval": None},
        "windows": {"rotating_vectors": [], "count_offsets": [], "pad": False},
    },
    4: {
        "anomaly": {"centers": []},
        "confidence": {"subharmonic_weights": [], "min_subharmonic": 0},
        "rate_tracker": {"hold_count": 0},
    },
}
_DEFAULT_DECISION = dict(kind="decision", positive=None, threshold=None, smooth=1, guard=None)  # noqa: C408
_VERSION_2_ARRAYS = {
    *("fill", "center", "scale", "low", "high", "mean", "spread", "rmse", "counts_per_unit"),
    *("source", "level", "floor", "members", "scaled", "kept"),
    *("weights", "bias", "means", "precisions", "projections"),
}


def _upgrade_version_1(document: Document) -> Document:
    """Version 1 knew a plain array's columns by their names, x0, x1, ..."""
    features, target = dict(document["features"]), dict(document["target"])
    training_columns = [*features["names"], *dict(document["training"]).get("removed_inputs", [])]
    indices = {name: index for index, name in enumerate(make_default_names(len(training_columns)))}
    has_default_names = indices.keys() == set(training_columns)
    features |= {
        "levels": {},
        "positions": [indices[name] for name in features["names"] if has_default_names],
        "width": len(indices) * has_default_names,
    }
    return document | {
        "front": [features],
        "target": target | {"log": False},
        "decision": _DEFAULT_DECISION,
        "reading": {},
        "calibration": {},
    }


def _upgrade_fields(value: Any, version: int) -> Any:
    """Apply the RENAMED_FIELDS and ADDED_FIELDS of `version` to every part within `value`."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [_upgrade_fields(item, version) for item in value]
    if not isinstance(value, dict) or not isinstance(kind := value.get("kind"), str):
        return value
    new_names = RENAMED_FIELDS.get(version, {}).get(kind, {})
    part = {new_names.get(key, key): _upgrade_fields(item, version) for key, item in value.items()}
    return part | ADDED_FIELDS[version].get(kind, {})


def _upgrade_version_2(document: Document) -> Document:
    """Distribute `decision` over the head, the novelty detector and the postprocessor."""
    decision, calibration = document["decision"], dict(document["calibration"])
    if calibration and calibration.get("model") == _compute_version_2_hash(document):
        calibration["model"] = compute_weights_hash([document["front"][-1], *document["layers"]])
    vote = {"kind": "majority_vote", "window_count": decision["smooth"]}
    # The RAM budget limits a stream's buffer, and version 2 kept it only among the settings.
    max_ram = dict(dict(document["training"]).get("settings", {})).get("max_ram")
    upgraded = document | {
        "kind": "network",
        "preprocessing": [
            step | {"max_ram": max_ram} if step["kind"] == "windows" else step
            for step in document["front"]
        ],
        "head": document["target"] | {name: decision[name] for name in ("positive", "threshold")},
        "novelty_detector": decision["guard"],
        "adapter": None,
        "postprocessor": None if decision["smooth"] == 1 else vote,
        "calibration": calibration,
    }
    return _upgrade_fields(upgraded, 3)


def _upgrade_version_3(document: Document) -> Document:
    return _upgrade_fields(document | {"kind": "network"}, 4)


def _compute_version_2_hash(document: Document) -> str:
    """Return the hash by which version 2 tied a calibration to the weights."""
    digest = hashlib.sha256()

    def replace_arrays(value: Any, name: str = "") -> Any:
        if isinstance(value, dict) and "kind" in value:
            return {key: replace_arrays(item, key) for key, item in value.items()}
        if isinstance(value, list) and name in _VERSION_2_ARRAYS:
            digest.update(np.array(value, "<f8").tobytes())
            return np.shape(value)
        return list(map(replace_arrays, value)) if isinstance(value, list) else value

    parts = replace_arrays([document[key] for key in ("front", "layers", "target")])
    digest.update(json.dumps([*parts, _DEFAULT_DECISION, {}]).encode())
    return digest.hexdigest()


MIGRATIONS = (_upgrade_version_1, _upgrade_version_2, _upgrade_version_3)
