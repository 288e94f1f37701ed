"""Measurements written as text: TRUE, <0.40, Undetermined, or numbers with a common unit."""

import math
import re
from collections import Counter
from collections.abc import Iterable

import numpy as np
import pyarrow.compute as pc

from sparsedeploy.data.formats.cells import NON_NUMERIC, NUMBER, is_number, match_cells
from sparsedeploy.data.hints import NAMING_HINTS, get_name_hint
from sparsedeploy.data.layout.parsed import Table
from sparsedeploy.data.markers import match_marker
from sparsedeploy.data.record import ReaderState

# A qPCR run has 40 cycles or a few more, in steps of five.
MIN_PCR_CYCLES, MAX_PCR_CYCLES = 40, 60
_BOUND = r"^[<>≤≥]=? ?"
_NUMBER_WITH_AFFIXES = re.compile(
    rf"(|[^\W\d]\w*\s?[:=]\s?|[^\d<>≤≥+−-]*?)(?:{_BOUND[1:]})?({NUMBER})(|\s?[^\d\s_.:/-]\D*\d?\W?)"
)
_BIN = re.compile(
    rf"(?:([<≤])|([>≥]))=? ?({NUMBER})\D*|({NUMBER})(?:\+| ?(?:-|–|to) ?<?{NUMBER})\D*"
)
MAX_BINS = 20


def is_binned(table: Table, column: int) -> bool:
    """Whether the words are intervals, as in `<=2cm` and `>2cm`, and not limits of detection."""
    numbers, words = table.numbers[:, column], set(table.get_words(column, 10_000))
    if not 1 < len(words) <= MAX_BINS:
        return False
    bins = [_BIN.fullmatch(word) for word in words]
    below, above = ({match[3] for match in bins if match and match[side]} for side in (1, 2))
    has_range = any(match and match[4] for match in bins)
    if not all(bins) or len(np.unique(plain := numbers[np.isfinite(numbers)])) > MAX_BINS:
        return False
    has_only_bounds = below and above and not len(plain)
    return bool(below & above or ((below or above) and has_range) or has_only_bounds)


def parse_measurements(table: Table, columns: Iterable[int], reading: ReaderState) -> list[str]:
    """Convert the text of `columns` to numbers in place, where it is a measurement.

    Training stores each column's unit and range in `reading`, and prediction reads them from there.
    Returns the strings that were read as limits of detection.
    """
    limit_words, is_training = dict[str, None](), reading.is_training
    for column in columns:
        name, numbers = table.names[column], table.numbers[:, column]
        rows, preview = np.flatnonzero(np.isinf(numbers)), table.get_words(column)
        plain = numbers[np.isfinite(numbers)]
        may_be_id = name == reading.id or get_name_hint(name) in NAMING_HINTS
        if is_training and (unit := _find_common_unit(preview, may_be_id)):
            reading.units[name] = unit if len(rows) > len(plain) else ("", "")
        prefix, suffix = reading.units.get(name, ("", ""))
        is_numeric = prefix or suffix or len(plain) or not is_training
        if not (is_numeric or all(match_marker("cell", word) for word in preview)):
            continue  # text
        codes, indices = np.unique(table.codes[rows, column], return_inverse=True)
        words = table.strings.take(codes)
        affixes = f"^{re.escape(prefix)}(.*){re.escape(suffix)}$"
        stripped = pc.replace_substring_regex(words, affixes, r"\1")
        values = table.notation.parse_numbers(pc.replace_substring_regex(stripped, _BOUND, ""))
        known = np.concatenate([plain, values[np.isfinite(values)]])
        is_bound = match_cells(stripped, _BOUND) & np.isfinite(values)
        limits = dict.fromkeys(words.filter(is_bound).to_pylist())
        for index in np.flatnonzero(values == NON_NUMERIC)[:1000].tolist():
            meaning = match_marker("cell", word := words[index].as_py())
            if meaning in ("true", "false"):
                values[index] = meaning == "true" if np.isin(plain, (0, 1)).all() else NON_NUMERIC
            elif meaning and (len(known) if is_training else name in reading.limits):
                if is_training:
                    reading.limits[name] = float(known.min()), float(known.max())
                values[index] = _get_detection_limit(name, meaning, *reading.limits[name])
                limits[word] = None
        if is_numeric or np.isfinite(values).all():
            numbers[rows] = values[indices]
            limit_words |= limits
    reading.units = {name: unit for name, unit in reading.units.items() if any(unit)}
    return list(limit_words)


def _find_common_unit(words: list[str], may_be_id: bool) -> tuple[str, str] | None:
    """Return the prefix and suffix around the number, if 90% of `words` have the same."""
    matches = [match for word in words if (match := _NUMBER_WITH_AFFIXES.fullmatch(word))]
    units = Counter((match[1], match[3]) for match in matches if is_number(match[2]))
    words = [word for word in words if not match_marker("cell", word)]
    if not units or max(units.values()) < 0.9 * len(words):
        return None
    prefix, suffix = max(units, key=units.__getitem__)
    # S01 and Patient 7 are names, where pH 7.2 and x=7 are measurements.
    is_name = re.search(r"[\w#]\W?$", prefix) and not re.search(r"[:=]\s?$", prefix)
    are_integers = all(match[2].lstrip("-").isdecimal() for match in matches)
    is_code = are_integers and suffix.isalnum() and suffix.isupper()  # such as 101A
    is_id = (is_name and (are_integers or may_be_id)) or (may_be_id and is_code)
    return None if is_id else (prefix, suffix)


def _get_detection_limit(name: str, meaning: str, low: float, high: float) -> float:
    """Return the value of a marker without a number: the column's extreme on that side."""
    counts_cycles = meaning == "never crossed" or re.search(r"(?i)(^|[\W_])c[tq]($|[\W_])", name)
    if counts_cycles and low > 0 and high <= MAX_PCR_CYCLES:
        return max(MIN_PCR_CYCLES, 5 * math.ceil(high / 5))
    return low if meaning == "below" else high
