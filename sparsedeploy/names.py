"""Matching and formatting of column names, for files and data frames."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from fnmatch import translate
from functools import lru_cache

from sparsedeploy.errors import InputError, format_suggestion

PADDING = " \t\r\n\0\xa0\u2009\u200b\u202f\u3000\ufeff"
_DECIMAL = re.compile(r"-?\d+[.,]\d*")


def normalize_name(name: object) -> str:
    """Return `name` in Unicode NFC, with whitespace collapsed and trimmed."""
    return " ".join(unicodedata.normalize("NFC", str(name).strip(PADDING)).split())


def get_name_key(name: str) -> str:
    """Return the key under which equivalent spelling_counts of `name` compare equal."""
    key = normalize_name(unicodedata.normalize("NFKC", str(name))).casefold()
    # Numbers match by value, so 600.0 and 600,00 are 600.
    return key.replace(",", ".").rstrip("0").rstrip(".") if _DECIMAL.fullmatch(key) else key


def find_names(source: str, expected: Sequence[str], names: Sequence[str]) -> list[int | None]:
    """Return each name's index or None. Exact spelling only disambiguates equal keys."""
    keys = [get_name_key(name) for name in expected]
    spelling_counts = Counter(dict(zip(expected, keys, strict=True)).values())
    indices_by_key = _index_by_key(tuple(names)) if keys else {}
    indices: list[int | None] = []
    for name, key in zip(expected, keys, strict=True):
        matches = indices_by_key.get(key, [])
        if len(matches) > 1 or spelling_counts[key] > 1:
            exact = [index for index in matches if names[index] == name]
            normalized = [i for i in matches if normalize_name(names[i]) == normalize_name(name)]
            matches = exact or normalized or (matches if spelling_counts[key] == 1 else [])
        if len(matches) > 1:
            raise InputError(f"{source} has more than one column {name!r}; rename one")
        indices.append(matches[0] if matches else None)
    return indices


@lru_cache(maxsize=4)  # a table of 60,000 genes is searched several times
def _index_by_key(names: tuple[str, ...]) -> dict[str, list[int]]:
    indices_by_key: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        indices_by_key.setdefault(get_name_key(name), []).append(index)
    return indices_by_key


def find_present_names(source: str, expected: Sequence[str], names: Sequence[str]) -> list[int]:
    """Return the indices of those `expected` names that are present."""
    return [index for index in find_names(source, expected, names) if index is not None]


def require_names(source: str, expected: Sequence[str], names: Sequence[str]) -> list[int]:
    """Return each name's index, or raise an InputError that lists the absent names."""
    if None not in (indices := find_names(source, expected, names)):
        return [index for index in indices if index is not None]
    first, *others = (name for name, i in zip(expected, indices, strict=True) if i is None)
    used = set(indices)
    names = [name for index, name in enumerate(names) if name and index not in used]
    extended_names = [name for name in names if name.casefold().startswith(f"{first.casefold()} ")]
    hint = "" if len(extended_names) > 1 else format_suggestion(first, names)
    if names and not hint:
        hint = f"; it has {format_list(list(map(repr, extended_names or names)))}"
    if others:
        hint += "." * (not hint.endswith("?"))
        hint += f" It also lacks {format_list(list(map(repr, others)))}."
    raise InputError(f"{source} has no column {first!r}{hint}")


def match_pattern(pattern: str, names: Sequence[str]) -> list[int]:
    """Return the indices of the exact matches, or else of the glob matches (`nm*`)."""
    pattern = normalize_name(pattern)
    exact = [index for index, name in enumerate(names) if name == pattern]
    # Brackets are common in names, as in "dose [mg]", so only * and ? are special.
    expression = re.compile(translate(pattern.replace("[", "[[]")), re.IGNORECASE)
    return exact or [index for index, name in enumerate(names) if expression.match(name)]


def format_list(items: Sequence[str], limit: int = 12) -> str:
    more = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + more


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
