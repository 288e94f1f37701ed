"""The time base of a log: clock overflow, loss of samples, and the sampling period."""

import numpy as np
import pandas as pd

from sparsedeploy.errors import require

BREAK_RATIO = 2.5  # A step of this many ticks may be a break. One lost sample is not.
MAX_PACKET_SAMPLES, MAX_DELAYED_SAMPLES = 64, 4096
MAX_RATE = 48_500  # Hz
AUDIO_RATES = np.array([8000, 11_025, 16_000, 22_050, 32_000, 44_100, 48_000])
SECONDS_PER_DAY = 86_400


def measure_tick(times: np.ndarray) -> float:
    """Return the normal forward step: the sample period, stamp resolution or packet interval."""
    steps = np.diff(times)
    if not (steps > 0).any():
        return 0
    tick = np.quantile(steps[steps > 0], 0.9, method="lower")
    pauses = np.flatnonzero(steps > BREAK_RATIO * tick)
    if len(pauses) >= 5 and np.median(np.diff(pauses)) <= MAX_PACKET_SAMPLES:
        # The samples of one packet are stamped on arrival, far faster than they were taken.
        interval = np.median(steps[pauses])
        if 8 * np.median(steps) < interval / np.median(np.diff(pauses)):
            return float(interval)
    return float(tick)


def interpolate_clock(times: np.ndarray) -> np.ndarray:
    """Fill missing time stamps linearly."""
    return pd.Series(times).interpolate(limit_direction="both").to_numpy()


def unwrap_clock(times: np.ndarray) -> np.ndarray:
    """Undo the overflow of a binary counter, and the rollover of a time of day."""
    steps = np.diff(times, prepend=times[0])
    if not (steps < 0).any():
        return times
    moduli = [float(period) for period in (3600, SECONDS_PER_DAY) if times.max() < period]
    if np.ptp(times) > 128 and not (times % 1).any():
        moduli.append(2 ** np.ceil(np.log2(np.ptp(times) + 1)))
    for modulus in moduli:
        if (is_overflow := steps + modulus <= BREAK_RATIO * measure_tick(times)).any():
            return times + modulus * np.cumsum(is_overflow & (steps < 0))
    return times


def find_breaks(times: np.ndarray) -> list[int]:
    """Return the indices of the samples that follow a loss of samples or a clock restart.

    A jump is only a delay if a later sample returns to the line t = t0 + period * index.
    """
    steps, tick = np.diff(times), measure_tick(times)
    is_jump = abs(steps) > BREAK_RATIO * tick
    if not (tick and is_jump.any()):
        return []
    period = max(np.median(steps), steps[~is_jump].mean(), tick / MAX_DELAYED_SAMPLES)
    breaks, recovered_index = [], 0
    for index in np.flatnonzero(is_jump).tolist():
        if index < recovered_index:
            continue
        horizon = int(min(4 * abs(steps[index]) / period + 8, MAX_DELAYED_SAMPLES))
        elapsed = times[index + 1 : index + 1 + horizon] - times[index]
        expected = period * np.arange(1, len(elapsed) + 1)
        is_on_time = abs(elapsed - expected) <= max(1.5 * period, tick) + 0.05 * expected
        if is_on_time[1:].any():
            recovered_index = index + 2 + int(is_on_time[1:].argmax())
        else:
            breaks.append(index + 1)
    return breaks


def fit_period(times: np.ndarray) -> float:
    """Return the slope of time against sample index in an unbroken run, or NaN.

    Only the first sample of each tick is used. A Theil-Sen estimate identifies delayed samples,
    and least squares fits the others.
    """
    tick = measure_tick(times)
    indices = np.flatnonzero(np.diff(times) > tick / 3) + 1
    if (lag := len(indices) // 2) == 0:
        return np.nan
    stamps, steps = times[indices] - times[0], np.diff(times)
    is_loss = steps > 1.75 * (median_step := np.median(steps))
    if steps.min() > median_step / 2 and is_loss.mean() < 0.03:  # count isolated lost samples
        indices = indices + np.cumsum(is_loss)[indices - 1]
    slope = np.median((stamps[lag:] - stamps[:-lag]) / (indices[lag:] - indices[:-lag]))
    deviations = abs((residuals := stamps - slope * indices) - np.median(residuals))
    is_inlier = deviations <= 4 * np.median(deviations) + 1e-3 * tick
    slope = np.polyfit(indices[is_inlier], stamps[is_inlier], 1)[0]
    return float(slope) if slope > 0 else np.nan


def smooth_clock(times: np.ndarray) -> np.ndarray:
    """Return unwrapped times, evenly spaced in each run whose stamps are coarse or delayed."""
    times = unwrap_clock(interpolate_clock(times))
    runs = np.split(times, find_breaks(times))
    for index, run in enumerate(runs):
        period = fit_period(run)
        if period > 0 and np.diff(run).min() < period / 4:
            line = period * np.arange(len(run))
            is_coarse = not np.median(np.diff(run))  # truncated stamps are early; packets are late
            runs[index] = line + np.quantile(run - line, 0.98 if is_coarse else 0.02)
    return np.concatenate(runs)


def find_latest_rows(times: np.ndarray, grid: np.ndarray, period: float) -> np.ndarray:
    """Sample and hold: return the last row before each grid time plus half a period, or -1."""
    return np.searchsorted(times, grid + 0.499 * period) - 1


def infer_unit(name: str, times: np.ndarray, period: float, rate: float | None) -> float:
    """Return the unit in seconds of a clock that does not state it: days, s, ms, µs or ns."""
    if period < 1 / MAX_RATE and 1e4 < np.median(times) < 1e6:
        return SECONDS_PER_DAY  # the serial day numbers of a spreadsheet
    if rate:
        return 1e-3 ** max(0, round(np.log10(period * rate) / 3))
    unit = 1e-3 ** max(0, np.floor(np.log10(period * 1.001) / 3) + 1)  # gives 1 to 1,000 Hz
    slow_rate = 1 / period / unit
    is_audio_rate = np.isclose(1000 * slow_rate, AUDIO_RATES, rtol=0.002).any()
    require(
        not is_audio_rate and (slow_rate >= 9.9 or unit == 1),
        f"the clock {name!r} has no unit, so its step of {period:.4g} may mean {slow_rate:.5g} Hz "
        f"or {1000 * slow_rate:.5g} Hz; pass --rate",
    )
    return unit


def round_rate(rate: float) -> float:
    """Round to an integer if that is within 0.1%, and else to four significant digits."""
    return float(round(rate) if abs(round(rate) / rate - 1) < 1e-3 else f"{rate:.4g}")
