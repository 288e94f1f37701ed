"""Simulated wrist photoplethysmograms (PPG) with an accelerometer. No person was measured."""

import numpy as np
import pandas as pd

from sparsedeploy.arrays import Array

RATE = 25  # samples per second
BOUT_SECONDS = 40


def simulate_ppg(n_subjects: int = 8, seconds: float = 240, seed: int = 0) -> pd.DataFrame:
    """Simulate subjects who rest and run in turn, with motion artifacts stronger than the pulse.

    Parameters
    ----------
    n_subjects : int, default=8
        Each subject has one recording.
    seconds : float, default=240
        The length of each recording, at 25 samples per second.
    seed : int, default=0
        The same seed gives the same table.

    Returns
    -------
    DataFrame
        `subject`, `heart_rate` in beats a minute, `ppg` in counts, and `ax`, `ay`, `az` in mg.
    """
    generators = np.random.default_rng(seed).spawn(n_subjects)
    tables = [
        _simulate_subject(k, round(seconds * RATE), rng) for k, rng in enumerate(generators, 1)
    ]
    return pd.concat(tables, ignore_index=True)


def _simulate_subject(subject: int, count: int, rng: np.random.Generator) -> pd.DataFrame:
    time = np.arange(count) / RATE

    def draw_trend(low: float, high: float) -> Array:
        knots = np.arange(0, time[-1] + BOUT_SECONDS, BOUT_SECONDS)
        return np.interp(time, knots, rng.uniform(low, high, len(knots)))

    def generate_wave(cycles_per_minute: Array) -> Array:
        return np.sin(2 * np.pi * np.cumsum(cycles_per_minute) / (60 * RATE) + rng.uniform(0, 7))

    effort = draw_trend(-0.2, 1).clip(0)
    heart_rate, stride_rate = rng.uniform(55, 75) + 100 * effort, draw_trend(70, 90)
    swing, impact = effort * generate_wave(stride_rate), effort * generate_wave(2 * stride_rate)
    pulse = generate_wave(heart_rate) + 0.25 * generate_wave(2 * heart_rate)
    artifact = rng.uniform(1, 2.5) * swing + rng.uniform(1, 2) * impact
    # The band slips now and then, which the accelerometer does not register.
    artifact += 2 * (generate_wave(draw_trend(1, 3)) > 0.97) * generate_wave(draw_trend(60, 170))
    ppg = rng.uniform(80, 200) * (pulse + artifact + 2 * generate_wave(draw_trend(12, 25)))
    channels = np.column_stack(
        [9000 + ppg, 700 * swing, 1000 + 600 * impact, 200 * (swing + impact)]
    )
    counts = np.rint(channels + rng.normal(0, 15, channels.shape)).astype(np.int16)
    table = pd.DataFrame(counts, columns=["ppg", "ax", "ay", "az"])
    table.insert(0, "heart_rate", heart_rate.round(2))
    table.insert(0, "subject", subject)
    return table
