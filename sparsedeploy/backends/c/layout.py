"""The interface that firmware depends on: input and output order, C symbols, and their changes."""

import hashlib
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from sparsedeploy.network.model import Network

Layout = dict[str, Any]

_MAX_SYMBOL_LENGTH = 48
_MAX_LISTED_NAMES = 8  # Per message about a change.
# Words for the signs that distinguish names such as CD4+ and CD4-, or 1 and -1.
_SIGNS = {r"\+": "PLUS", r"^-(?=\.?\d)|-$": "MINUS", "<": "LT", ">": "GT", "%": "PCT"}
# An enum's description is hashed into the constants that collide, so it must not change.
_OUTPUT_DESCRIPTIONS = {
    "class": "A class, and its place among the outputs",
    "response": "A response's place among the outputs",
}
_SETTINGS = {
    "hop": "The hop",
    "rate": "The sampling rate",
    "counts_per_unit": "The counts per unit",
    "count_offsets": "The count offsets",
    "score_transform": "The scores' transform",
}


def build_layout(model: Network) -> Layout:
    """Return the manifest entries that firmware depends on."""
    return {
        "inputs": model.inputs,
        **model.source.layout,
        **model.head.layout,
        "outputs": model.outputs,
    }


def hash_layout(layout: Layout) -> int:
    return compute_short_hash(_normalize_layout(layout))


def compute_short_hash(value: Any) -> int:
    return int(hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8], 16)


def describe_changes(old: Layout, new: Layout) -> list[str]:
    """Return one message for each difference between two layouts, and for reactivated channels."""
    reactivated = [name for name in new["inputs"] if name in old.get("channels", [])]
    reactivated = [repr(name) for name in reactivated if name not in old["inputs"]]
    lists = {"Inputs": "inputs", "Channels": "channels"}
    lists["Classes" if "classes" in new else "Responses"] = "outputs"
    old, new = _normalize_layout(old), _normalize_layout(new)
    changes = [
        change
        for title, key in lists.items()
        for change in _list_changes(title, old.get(key, []), new.get(key, []))
    ]
    before, after = old.get("levels", {}), new.get("levels", {})
    for name in dict.fromkeys([*before, *after]):
        changes += _list_changes(f"Levels of {name!r}", before.get(name, []), after.get(name, []))
    for key, title in _SETTINGS.items():
        if old.get(key) != new.get(key):
            changes.append(f"{title} went from {old.get(key, 'none')} to {new.get(key, 'none')}.")
    if reactivated:
        changes.append(f"Channels that were unused and are now needed: {', '.join(reactivated)}.")
    return changes


def _normalize_layout(layout: Layout) -> Layout:
    """Return the entries that are hashed. A frame holds every channel, whether used or not."""
    keys = ["channels" if "channels" in layout else "inputs", "levels", "outputs", *_SETTINGS]
    normalized = {key: layout[key] for key in keys if layout.get(key)}
    if not any(normalized.get("count_offsets", [])):  # Zero offsets do not change the hash.
        normalized.pop("count_offsets", None)
    if "rate" in normalized:  # A rate estimated from timestamps varies slightly between data sets.
        normalized["rate"] = float(f"{normalized['rate']:.2g}")
    return normalized


def _list_changes(title: str, old: Sequence[str], new: Sequence[str]) -> Iterator[str]:
    before = {name: index for index, name in enumerate(old)}
    after = {name: index for index, name in enumerate(new)}
    moved = [name for name in after if before.get(name, after[name]) != after[name]]
    changes = {
        "added": [f"{name!r} at {after[name]}" for name in after if name not in before],
        "removed": [repr(name) for name in before if name not in after],
        "moved": [f"{name!r} from {before[name]} to {after[name]}" for name in moved],
    }
    for kind, items in changes.items():
        if items:
            omitted_count = len(items) - _MAX_LISTED_NAMES
            suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
            yield f"{title} {kind}: {', '.join(items[:_MAX_LISTED_NAMES])}{suffix}."


def build_enums(model: Network) -> list[tuple[str, dict[str, str]]]:
    """Return each enum's description, and an ordered map from its constants to the original names.

    Names whose constants collide get a hash of their text as a suffix. A counter would depend on
    their order, and could refer to another name after retraining.
    """
    layout, noun = _normalize_layout(build_layout(model)), model.head.output_noun
    enums = [
        ("CHANNEL", "A channel's place in a frame", layout.get("channels", ())),
        ("INPUT", "An input's place among the measurements", layout.get("inputs", ())),
        (noun.upper(), _OUTPUT_DESCRIPTIONS[noun], model.outputs),
    ]
    for name, levels in layout.get("levels", {}).items():
        description = f"The value to pass for each level of {name}"
        enums.append((f"LEVEL_{_make_symbol(name)}", description, levels))
    uses = Counter(["INPUT_NAMES", "CHANNEL_NAMES"])  # Macros of the header.
    uses.update(f"{prefix}_{_make_symbol(name)}" for prefix, _, names in enums for name in names)

    def make_constant(prefix: str, description: str, name: str) -> str:
        symbol = f"{prefix}_{_make_symbol(name)}"
        return symbol + f"_{compute_short_hash([description, name]):08X}" * (uses[symbol] > 1)

    return [
        (description, {make_constant(prefix, description, name): name for name in names})
        for prefix, description, names in enums
        if names
    ]


def _make_symbol(name: str) -> str:
    """Convert a name to capitals, digits and underscores: `IL-1β` becomes `IL_1_BETA`."""
    for sign, word in _SIGNS.items():
        name = re.sub(sign, f" {word} ", name)
    letters = map(_transliterate_letter, unicodedata.normalize("NFKD", name.replace("µ", "u")))
    words = re.findall("[A-Z0-9]+", "".join(letters).upper())
    return "_".join(words)[:_MAX_SYMBOL_LENGTH].rstrip("_") or "X"


def _transliterate_letter(letter: str) -> str:
    if letter.isascii():
        return letter
    if not letter.isalnum():
        return "" if unicodedata.combining(letter) else " "
    name = unicodedata.name(letter, "")
    return f" {name.split()[-1]} " if name.startswith("GREEK") else f" U{ord(letter):04X} "
