"""The sampling rate of recordings, and their conversion to a uniform grid or to a model's rate."""

from dataclasses import replace
from fractions import Fraction
from itertools import pairwise

import numpy as np
import pandas as pd

from sparsedeploy.data.formats.grid import MAX_ROWS, check_limit
from sparsedeploy.data.layout.parsed import GENERATED
from sparsedeploy.data.roles.clocks import MAX_INSPECTED_ROWS
from sparsedeploy.data.roles.columns import ColumnRoles
from sparsedeploy.data.signals import timebase
from sparsedeploy.errors import InputError, require
from sparsedeploy.names import format_list

RATE_TOLERANCE, RESAMPLING_TOLERANCE = 0.1, 0.02  # relative differences of sampling rates
MAX_RATE_RATIO = 100
RATE_SEGMENT_TICKS = 2000  # The rate is fitted in segments, so that a change of rate is detected.

type Segments = list[tuple[int, int, float, float]]  # first row, row count, rate, relative error


def get_bounds(is_start: np.ndarray) -> list[tuple[int, int]]:
    return list(pairwise([*np.flatnonzero(is_start).tolist(), len(is_start)]))


def _mark_starts(recordings: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.arange(len(recording)) == 0 for recording in recordings])


def sample_on_grid(
    roles: ColumnRoles, clock: int, is_start: np.ndarray, times: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """If the log has a row whenever any sensor reports, sample it at a uniform rate.

    In such a log two channels never change in the same row, although both change often. The other
    sensors' cells hold their previous values, or are empty. Returns the new `is_start` and `times`.
    """
    table, reading, channels = roles.table, roles.reading, roles.get_channels()
    preview = table.numbers[:MAX_INSPECTED_ROWS, channels[:250]]
    preview = pd.DataFrame(np.where(np.isinf(preview), 0, preview)).ffill().to_numpy()
    is_updated = (abs(np.diff(preview, axis=0, prepend=preview[:1])) > 0).astype(float)
    counts = np.diag(joint_counts := is_updated.T @ is_updated)
    expected_counts = np.outer(counts, counts) / len(preview)
    is_exclusive = (expected_counts >= 10) & (joint_counts <= 0.02 * expected_counts)
    if not is_exclusive.any():
        return is_start, times
    fastest = (counts * is_exclusive.any(axis=0)).argmax()
    is_report = is_updated[:, 2 * joint_counts[fastest] > counts].any(axis=1)
    if not (period := np.median(np.diff(times[:MAX_INSPECTED_ROWS][is_report]))) > 0:
        return is_start, times
    if rate := reading.rate or reading.model_rate:
        period = 1 / rate / _get_clock_unit(roles, clock, times, period)
    numbers, bounds, grids, rows = table.numbers.copy(), get_bounds(is_start), [], []
    frame_count = sum(np.ptp(times[first:stop]) for first, stop in bounds) / period
    check_limit("the resampled data", int(frame_count), MAX_ROWS, "rows")
    for first, stop in bounds:
        run = np.maximum.accumulate(times[first:stop])
        numbers[first:stop, channels] = pd.DataFrame(numbers[first:stop, channels]).ffill().bfill()
        grids.append(np.arange(run[0], run[-1] + period / 2, period))
        rows.append(first + timebase.find_latest_rows(run, grids[-1], period).clip(0))
    reading.add_assumption("The sensors report in separate rows; frames have their latest values.")
    roles.table = replace(table, numbers=numbers).take_rows(np.concatenate(rows))
    return _mark_starts(grids), np.concatenate(grids)


def _get_clock_unit(roles: ColumnRoles, clock: int, times: np.ndarray, period: float) -> float:
    reading, name = roles.reading, roles.table.names[clock]
    if unit := (reading.clock == name and reading.clock_unit) or roles.clocks[clock][1]:
        return unit
    expected_rate = reading.rate or next(iter(reading.declared_rates.values()), reading.model_rate)
    unit = timebase.infer_unit(name, times, period, expected_rate)
    if not reading.rate:
        reading.add_assumption(f"The unit of the clock {name!r} is {unit:g} s (--rate).")
    return unit


def fit_rates(roles: ColumnRoles, clock: int, times: np.ndarray, is_start: np.ndarray) -> Segments:
    """Return the segments in which the clock shows a rate, and record the clock and its unit."""
    reading, name, segments = roles.reading, roles.table.names[clock], []
    for start, end in get_bounds(is_start):
        tick_count = int(np.count_nonzero(np.diff(times[start:end])))
        segment_count = min(1 + tick_count // RATE_SEGMENT_TICKS, 8)
        for first, stop in pairwise(np.linspace(start, end, segment_count + 1, dtype=int)):
            if (period := timebase.fit_period(run := times[first:stop])) > 0:
                error = timebase.measure_tick(run) / np.ptp(run)
                segments.append((first, len(run), period, error))
    if not segments:
        return []
    period = np.average([s[2] for s in segments], weights=[s[1] for s in segments])
    if np.isclose(period, 1) and not (roles.clocks[clock][1] or reading.rate or reading.clock_unit):
        return []  # the clock only counts samples
    # --rate overrides the clock, and the recorded unit applies that correction to later files.
    rate = reading.rate
    unit = 1 / period / rate if rate else _get_clock_unit(roles, clock, times, period)
    reading.clock, reading.clock_unit = name, float(unit)
    return [(first, count, 1 / step / unit, error) for first, count, step, error in segments]


def apply_rate(roles: ColumnRoles, is_start: np.ndarray, segments: Segments) -> np.ndarray:
    """Set `reading.rate` from --rate, the files or the clock, and resample to a model's rate."""
    table, reading, starts = roles.table, roles.reading, np.flatnonzero(is_start)
    rates, source = np.full(len(starts), reading.rate or np.nan), f"The clock {reading.clock!r}"
    if reading.declared_rates and not reading.rate:
        files = table.get_text(table.origins.index(GENERATED), starts).to_pylist()
        declared = [reading.declared_rates.get(file, 0) for file in files]
        clock_rate = segments[0][2] if segments else declared[0]
        if all(declared) and abs(clock_rate / declared[0] - 1) <= RATE_TOLERANCE:
            segments = [(int(first), 1, declared[index], 0) for index, first in enumerate(starts)]
            source = "The file"
    if segments and not reading.rate:
        rows, counts, segment_rates, errors = np.transpose(segments)
        rates[:] = reading.rate = timebase.round_rate(np.average(segment_rates, weights=counts))
        lower, upper = segment_rates / (1 + errors), segment_rates / (1 - errors).clip(1e-3)
        tolerance = RESAMPLING_TOLERANCE if reading.model_rate else RATE_TOLERANCE
        if lower.max() <= upper.min() * (1 + tolerance):
            reading.add_assumption(f"{source} gives {reading.rate:g} Hz.")
        elif reading.model_rate:
            recordings = np.searchsorted(starts, rows, side="right") - 1
            means = pd.Series(segment_rates).groupby(recordings).mean()
            rates[means.index] = means
        else:
            slow, fast = (
                f"{segment_rates[i]:.5g} Hz from {table.locate(int(rows[i]), 0)}"
                for i in (upper.argmin(), lower.argmax())
            )
            raise InputError(
                f"the recordings have different rates: {slow}, and {fast}; resample them, or pass "
                "--rate if the clock is wrong"
            )
    return _resample_recordings(roles, is_start, rates)


def _resample_recordings(roles: ColumnRoles, is_start: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """Filter the channels of recordings at another rate. Other columns take the nearest row."""
    table, reading, model_rate = roles.table, roles.reading, roles.reading.model_rate
    if not model_rate or not (is_other := abs(rates / model_rate - 1) > RESAMPLING_TOLERANCE).any():
        return is_start
    from scipy.signal import resample_poly

    old_rates = format_list([f"{timebase.round_rate(r):g}" for r in np.unique(rates[is_other])], 4)
    ratios, bounds = np.where(is_other, model_rate / rates, 1), get_bounds(is_start)
    require(
        np.maximum(ratios, 1 / ratios).max() <= MAX_RATE_RATIO,
        f"the data has {old_rates} Hz, but the model was trained at {model_rate:g} Hz; "
        "pass --rate if the clock is in another unit",
    )
    check_limit("the resampled data", int(ratios @ np.diff(bounds).ravel()), MAX_ROWS, "rows")
    channels = [c for c in roles.get_channels() if not np.isinf(table.numbers[:, c]).any()]
    parts, rows = [], []
    for ratio, (first, stop) in zip(ratios, bounds, strict=True):
        frames = table.numbers[first:stop, channels]
        if ratio != 1:
            up, down = Fraction(ratio).limit_denominator(500).as_integer_ratio()
            frames = pd.DataFrame(frames).ffill().bfill().to_numpy()
            mean = frames.mean(axis=0)  # the filter's passband ripple would modulate a large offset
            frames = mean + resample_poly(frames - mean, up, down, padtype="edge")
        parts.append(frames)
        rows.append(np.linspace(first, stop, len(frames), endpoint=False).astype(int))
    roles.table = table.take_rows(np.concatenate(rows))
    roles.table.numbers[:, channels] = np.concatenate(parts)
    reading.add_assumption(f"Resampled from {old_rates} Hz to the model's {model_rate:g} Hz.")
    reading.rate = model_rate
    return _mark_starts(parts)
