"""Detection of clock and counter columns, and conversion of clocks to numbers."""

import re
import warnings

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from sparsedeploy.data import hints
from sparsedeploy.data.hints import CODE, COUNT, DATE, SAMPLE, TIME, get_name_hint, split_words
from sparsedeploy.data.layout.parsed import Table

CLOCK, COUNTER, POSSIBLE_CLOCK = "date or time", "row counter", "possible clock"
# With fewer rows, a measurement can look like a sequence by chance.
MIN_SEQUENCE_ROWS, MAX_INSPECTED_ROWS = 20, 20_000
FIRST_UNIX_TIME, LAST_UNIX_TIME = 0.9e9, 2.2e9  # 1998 to 2039, in seconds
UNITS = {"ns|nano.*": 1e-9, "[uµ]s(ec)?|micro.*": 1e-6, "ms|(?<!ss )msec|milli.*": 1e-3}
UNITS |= {"s|ss|sec.*": 1, "min": 60, "h|hours": 3600}
_TIME_OF_DAY = re.compile(r"^(?:([0-9]+):)?([0-9]{1,2}):([0-9]{1,2}(?:[.,][0-9]+)?)$")
_COLON_FRACTION = r"(\d:\d\d?:\d\d?):(\d{3,6}|0|[1-9]\d?)\b"


def classify_sequence(table: Table, column: int, is_log: bool) -> str | None:
    """Return CLOCK or COUNTER if the evidence is unambiguous, else POSSIBLE_CLOCK or None."""
    name, values = table.names[column], table.numbers[:MAX_INSPECTED_ROWS, column]
    hint, words = get_name_hint(name), split_words(name)
    if not len(values := values[np.isfinite(values)]):
        return None
    steps, is_integer = np.diff(values), (values == np.rint(values)).all()
    has_time_name = hint == TIME or (not hint and hints.TIME_WORD.search(words))
    unix_unit = _find_unix_unit(values)
    is_date = is_integer and 19e6 < values.min() <= values.max() < 21e6  # as in 20240131
    is_date = is_date and (values % 100).max() <= 31 and (values // 100 % 100).max() <= 12
    is_stamp = hint == TIME and re.search("stamp|stempel|dat[eu]|fecha|millis|micros", words)
    if is_stamp or (has_time_name and (unix_unit or is_date)):
        return CLOCK
    if len(values) < 4 or not steps.any():
        return None
    is_sorted = abs(np.sign(steps).sum()) >= 0.7 * np.count_nonzero(steps)
    levels, is_long = np.unique(values), len(values) >= MIN_SEQUENCE_ROWS
    # A few sorted times, such as 6, 24 and 48 hours, are a design factor. Sorted years are not.
    if hint == TIME and is_sorted and (len(levels) >= min(8, len(values)) or levels[0] > 1900):
        return CLOCK
    is_uniform = is_long and _is_uniform(steps)
    if has_time_name and (is_uniform or (is_log and is_sorted)):
        return CLOCK
    # A packet counter advances by 1 after equally long runs of rows.
    changes = np.flatnonzero(steps)
    if is_log and len(changes) >= 10 and (steps[changes] == 1).mean() >= 0.8:
        lengths = np.diff(changes)
        is_named = re.search("pack|pkt|count|cnt", words) or (hint == COUNT and lengths.max() < 16)
        if hint in (None, COUNT, CODE) and is_named and _is_uniform(lengths):
            return COUNTER
    # A counter may restart, wrap or skip lost rows.
    if is_integer and (steps == 1).mean() >= (0.8 if is_long else 1):
        starts_at_origin = levels[0] in (0, 1) and len(steps) > 6
        if hint in (SAMPLE, COUNT) or (is_log and is_long) or starts_at_origin:
            return COUNTER
        return POSSIBLE_CLOCK if is_long else None
    if not is_long or (hint and hint != TIME):
        return None
    is_narrow_unix = unix_unit and np.ptp(values) < 0.1 * levels[-1]
    if is_date or (is_narrow_unix and is_sorted and unix_unit != 1):
        return CLOCK
    is_permutation = is_integer and len(levels) == len(values) == np.ptp(levels) + 1
    is_shuffled = is_permutation and levels[0] in (0, 1)
    is_shuffled |= bool(hint) and len(levels) >= MIN_SEQUENCE_ROWS and _is_uniform(np.diff(levels))
    is_rising = (is_uniform and np.median(steps) > 0) or (is_log and (steps > 0).mean() > 0.95)
    return POSSIBLE_CLOCK if is_narrow_unix or is_shuffled or is_rising else None


def _is_uniform(steps: np.ndarray) -> bool:
    """Whether 80% of the steps are within 50% of their median; a sorted measurement's are not."""
    median = np.median(steps)
    return bool(median and (abs(steps - median) <= abs(median) / 2).mean() >= 0.8)


def _find_unix_unit(x: np.ndarray) -> float | None:
    """Return the unit in seconds if the values are Unix times, and else None."""
    low, high = np.nanmin(x), np.nanmax(x)
    units = (1, 1e-3, 1e-6, 1e-9)
    return next((u for u in units if low * u > FIRST_UNIX_TIME and high * u < LAST_UNIX_TIME), None)


def parse_clock(table: Table, column: int) -> tuple[np.ndarray, float | None]:
    """Return a clock's values (NaN if missing), and its unit in seconds if that is known."""
    numbers = table.numbers[:, column]
    if 2 * np.isfinite(numbers).sum() > len(numbers):
        numbers = np.where(np.isinf(numbers), np.nan, numbers)
        words = split_words(table.names[column])
        named = (unit for form, unit in UNITS.items() if re.search(rf"\b({form})\b", words))
        return numbers, _find_unix_unit(numbers) or next(named, None)
    encoded = table.get_text(column).dictionary_encode()
    texts, indices = encoded.dictionary.to_pandas(), encoded.indices.to_numpy()
    if texts[:20].str.contains(r"\d:\d+:\d+:\d").any():  # milliseconds: 14:02:00:020 or 14:2:0:20
        texts = texts.str.replace(_COLON_FRACTION, lambda m: f"{m[1]}.{m[2]:0>3}", regex=True)
    if 2 * sum(map(bool, map(_TIME_OF_DAY.match, texts[:20]))) > len(texts[:20]):
        parts = texts.str.replace(",", ".").str.extract(_TIME_OF_DAY.pattern)
        # Without a fraction, 12:30 is hours and minutes.
        scale = 1 if parts[0].notna().any() or parts[2].str.contains(r"\.").any() else 60
        return (parts.astype(float).fillna({0: 0}).to_numpy() @ [3600, 60, 1] * scale)[indices], 1
    # Of day-first and month-first, prefer fewer parse failures, then less total variation.
    candidates = [np.full(len(indices), np.nan)]
    first = next(filter(DATE.fullmatch, texts), "")
    iso_format = "ISO8601" if re.match(r"\d{4}-", first) else None
    for dayfirst in (False,) if re.match(r"\d{4}", first) else (False, True):
        with warnings.catch_warnings(action="ignore"):
            form = iso_format or guess_datetime_format(first, dayfirst) or "mixed"
            if form != "mixed" or len(texts) <= MAX_INSPECTED_ROWS:  # "mixed" takes 50 µs a cell
                dates = pd.to_datetime(texts, "coerce", dayfirst, utc=True, format=form)
                elapsed = dates - pd.Timestamp("1970", tz="UTC")
                candidates.append(elapsed.dt.total_seconds().to_numpy()[indices])
    return min(candidates, key=lambda t: (np.isnan(t).sum(), np.nansum(abs(np.diff(t))))), 1
