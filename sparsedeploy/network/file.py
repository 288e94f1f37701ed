"""The model file: versioned JSON, described in docs/model-file.md."""

import hashlib
import json
from dataclasses import fields, is_dataclass
from inspect import isabstract
from os import PathLike
from pathlib import Path
from typing import Any, get_args, get_origin, is_typeddict

import msgspec
import numpy as np

from sparsedeploy import files
from sparsedeploy.arrays import Array
from sparsedeploy.errors import InputError, require
from sparsedeploy.network.migrations import ADDED_FIELDS, MIGRATIONS
from sparsedeploy.network.model import Network

FORMAT = "sparsedeploy-model"
VERSION = 4
MAX_BYTES = 256 * 2**20
MAX_DEPTH = 32
# A parsed list takes thirty times the memory of its two brackets.
MAX_CONTAINERS = 2_000_000


def save(network: Network, path: str | PathLike[str]) -> None:
    """Write a model file, atomically.

    Parameters
    ----------
    network : Network
        The model.
    path : path
        Where to write. An existing file is replaced only if it is a model file.
    """
    path = Path(path)
    check_model_path(path)
    document = {"format": FORMAT, "version": VERSION, **_get_fields(network)}
    if clusters := network.training.get("clusters"):
        aggregates = {key: value for key, value in clusters.items() if key != "labels"}
        document["training"] = {**network.training, "clusters": aggregates}
    lines = [f'"{key}": {_to_json(value)}' for key, value in document.items()]
    content = ("{\n" + ",\n".join(lines) + "\n}\n").encode()
    require(
        not (exceeded_limit := _describe_exceeded_limit(content)),
        f"the model {exceeded_limit}; compact it first",
    )
    with files.replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def check_model_path(path: Path) -> None:
    """Refuse a path that `save` would refuse, before the work of training."""
    files.check_writable(path, lambda old: files.has_marker(old, FORMAT.encode()), "a model")


def load(path: str | PathLike[str]) -> Network:
    """Read a model file of this release or an earlier one.

    Parameters
    ----------
    path : path
        A file that `save` or `sparsedeploy train` wrote.

    Returns
    -------
    Network
    """
    path = Path(path)
    try:
        with path.open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the model {path}: {error.strerror}") from None
    try:
        require(not (exceeded_limit := _describe_exceeded_limit(content)), f"it {exceeded_limit}")
        return _decode_network(msgspec.json.decode(content))
    except RecursionError:
        reason = f"it nests deeper than {MAX_DEPTH} levels"
    except (msgspec.DecodeError, UnicodeError) as error:
        reason = f"it is not valid JSON ({error})"
    except KeyError as error:
        reason = f"it lacks {error}"
    except (ValueError, TypeError, OverflowError) as error:
        reason = str(error)
    raise InputError(f"{path} is not a usable model file: {reason}")


def compute_fingerprint(network: Network) -> str:
    """Return a hash of every field that determines the model's predictions and exports.

    Exports and saved adapters are tied to it, so the upgrade from version 3 must not change it.
    """
    digest = hashlib.sha256()

    def hash_value(value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            part = _encode_value(value)
            added = ADDED_FIELDS[4].get(getattr(value, "TAG", ""), {})
            for name, default in added.items():
                if np.array_equal(part[name], default):
                    del part[name]
            return part
        digest.update(value.astype("<f8").tobytes())
        return value.shape

    parts = _get_fields(network) | {"training": None, "reading": None}
    digest.update(json.dumps(parts, default=hash_value).encode())
    return digest.hexdigest()


def _describe_exceeded_limit(content: bytes) -> str | None:
    if len(content) > MAX_BYTES:
        return f"is over the limit of {MAX_BYTES >> 20} MB"
    if content.count(b"[") + content.count(b"{") > MAX_CONTAINERS:
        return f"is over the limit of {MAX_CONTAINERS:,} lists and objects"
    return None


def _get_fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in fields(value)}


def _encode_value(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return {"kind": value.TAG, **_get_fields(value)}


def _to_json(value: Any) -> str:
    return json.dumps(value, default=_encode_value, allow_nan=False)


def _decode_network(document: Any) -> Network:
    require(isinstance(document, dict) and document.get("format") == FORMAT, "it is not a model")
    version = document["version"]
    require(type(version) is int and version > 0, f"its version is {version!r}")
    require(
        version <= VERSION,
        f"it has format version {version} and this release reads up to {VERSION}; "
        "upgrade sparsedeploy",
    )
    _check_depth(document, MAX_DEPTH)
    for migrate in MIGRATIONS[version - 1 :]:
        document = migrate(document)
    return _decode_part(document | {"kind": "network"}, [Network], "the model")


def _decode_part(entry: Any, part_types: list[Any], name: str) -> Any:
    """Build the dataclass whose TAG is `entry["kind"]`, validating its fields by annotation."""
    require(isinstance(entry, dict), f"a part of {name} is not an object")
    part_type = next(
        (part_type for part_type in part_types if entry["kind"] == part_type.TAG), None
    )
    if part_type is None:
        raise InputError(f"{name} has a part of unknown kind {entry['kind']!r:.40}")
    return part_type(
        **{
            item.name: _decode_value(entry[item.name], item.type, item.name)
            for item in fields(part_type)
        }
    )


def _decode_value(value: Any, hint: Any, name: str) -> Any:
    if hint == Array:
        return _decode_array(value, name)
    options = get_args(hint) or (hint,)
    if get_origin(hint) is tuple and _get_part_types(options[0]):
        return tuple(
            _decode_value(item, options[0], name) for item in _decode_value(value, list, name)
        )
    if (part_types := _get_part_types(hint)) and not (value is None and type(None) in options):
        return _decode_part(value, part_types, name)
    try:
        typed = msgspec.convert(value, None if part_types else hint)
    except msgspec.ValidationError as error:
        reason, _, location = str(error).partition(" - at `$")
        raise InputError(f"{name}{location[:-1]} is of the wrong type: {reason}") from None
    return value if is_typeddict(hint) else typed  # keys that the schema lacks are kept


def _get_part_types(hint: Any) -> list[Any]:
    """Return the dataclasses of a union, with an abstract class replaced by its subclasses."""
    return [
        part_type
        for option in get_args(hint) or (hint,)
        for part_type in (option.__subclasses__() if isabstract(option) else [option])
        if is_dataclass(part_type)
    ]


def _decode_array(values: Any, name: str) -> Array:
    """Check the element types first, since NumPy would convert text to numbers and null to NaN."""
    elements = np.array(values, dtype=object)
    types = set(map(type, elements.flat))
    is_numbers = types <= {int, float} or types == {bool}
    require(is_numbers, f"{name} is not an array of numbers with rows of equal length")
    return elements.astype(np.float64)


def _check_depth(value: Any, depth: int) -> None:
    if depth == 0:
        raise RecursionError
    children = value.values() if isinstance(value, dict) else value
    if {dict, list} & set(map(type, children)):
        for child in children:
            if isinstance(child, dict | list):
                _check_depth(child, depth - 1)
