"""Simulated recordings of falls, from an accelerometer on the body. No person was measured."""

import numpy as np
import pandas as pd

from sparsedeploy.arrays import Array

RATE = 25  # samples per second
GRAVITY, NOISE = 1000, 15  # mg
ACTIVITIES = {"rest": 0.3, "walk": 0.3, "sit": 0.16, "jump": 0.12, "fall": 0.12}  # probabilities
# For each transient: the reduction of gravity before the impact, and the impact, both in g; and
# the change of posture in degrees.
TRANSIENTS = {"sit": (0.3, 0.8, 25), "jump": (0.9, 2.0, 0), "fall": (0.7, 2.2, 75)}
DESCENT_SECONDS, FALL_SECONDS = 0.6, 1.0


def simulate_falls(n_subjects: int = 8, seconds: float = 600, seed: int = 0) -> pd.DataFrame:
    """Simulate subjects who rest, walk, sit down, jump and fall, in random order.

    A fall is a descent, an impact and a change of posture. Jumps and sitting down resemble it.

    Parameters
    ----------
    n_subjects : int, default=8
        Each subject has one recording.
    seconds : float, default=600
        The length of each recording, at 25 samples per second.
    seed : int, default=0
        The same seed gives the same table.

    Returns
    -------
    DataFrame
        A row for each sample: `subject`, `label` ("fall" or "none"), and `ax`, `ay` and `az` in mg.
    """
    random, tables = np.random.RandomState(seed), []  # stable across NumPy releases
    for subject in range(1, n_subjects + 1):
        intensity, episodes = random.lognormal(0, 0.15), []
        for activity in random.choice(
            [*ACTIVITIES], int(seconds // 8) + 1, p=[*ACTIVITIES.values()]
        ):
            episodes.append(_simulate_episode(activity, intensity, random))
        samples, is_fall = (
            np.concatenate(parts)[: round(seconds * RATE)] for parts in zip(*episodes, strict=True)
        )
        counts = np.rint(samples + random.normal(0, NOISE, samples.shape)).astype(int)
        columns = {"subject": subject, "label": np.where(is_fall, "fall", "none")}
        tables.append(pd.DataFrame(columns | dict(zip(("ax", "ay", "az"), counts.T, strict=True))))
    return pd.concat(tables, ignore_index=True)


def _simulate_episode(
    activity: str, intensity: float, random: np.random.RandomState
) -> tuple[Array, Array]:
    """Return 8 to 12 s of samples that start and end upright, and the mask of a fall's samples."""
    time = np.arange(random.randint(8 * RATE, 12 * RATE)) / RATE - 1  # The descent starts at 0.
    factors = random.lognormal(0, [0.2, 0.35, 0.3]) * [1, intensity, 1]
    reduction, impact, angle = factors * TRANSIENTS.get(activity, (0, 0, 0))
    magnitude = 1 - min(reduction, 1) * np.sin(np.pi * np.clip(time / DESCENT_SECONDS, 0, 1))
    magnitude += impact * np.exp(-np.square((time - DESCENT_SECONDS - 0.05) / 0.07))
    if activity == "walk":
        magnitude += 0.3 * intensity * np.sin(2 * np.pi * random.normal(1.8, 0.2) * time)
    posture = np.interp(time, [0, DESCENT_SECONDS, time[-1] - 3, time[-1]], [0, angle, angle, 0])
    sway = np.interp(time, np.arange(-1, 12), random.normal(0, 6, 13))
    tilt, azimuth = np.radians(posture + sway), random.uniform(0, 2 * np.pi)
    direction = np.c_[np.sin(tilt) * np.cos(azimuth), np.sin(tilt) * np.sin(azimuth), np.cos(tilt)]
    is_fall = (activity == "fall") & (time >= 0) & (time < FALL_SECONDS)
    return GRAVITY * magnitude[:, None] * direction, is_fall
