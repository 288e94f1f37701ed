"""Simulated recordings of a motion sensor worn on the wrist. No person was measured."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from sparsedeploy.arrays import Array

RATE = 50  # samples a second
CHANNELS = ("ax", "ay", "az", "gx", "gy", "gz")
GRAVITY = 1000  # the accelerometer counts mg, and the gyroscope degrees a second
NOISE = (12, 12, 12, 2, 2, 2)


class _Activity(NamedTuple):
    """The forearm's elevation and swing in degrees, frequency in Hz, and step impact in mg."""

    elevation: float
    swing: float
    frequency: float
    impact: float


_ACTIVITIES = {
    "rest": _Activity(-30, 1, 0.3, 0),
    "walk": _Activity(-60, 14, 0.9, 220),
    "stairs": _Activity(-50, 11, 0.8, 330),
    "run": _Activity(-10, 24, 1.4, 900),
    "wave": _Activity(45, 20, 1.8, 0),
}


def simulate_motion(n_subjects: int = 8, seconds: float = 20, seed: int = 0) -> pd.DataFrame:
    """Simulate an accelerometer and a gyroscope on the wrist, during five activities.

    The forearm swings as a pendulum, and steps add impacts. Each subject has a random frequency,
    amplitude and sensor orientation.

    Parameters
    ----------
    n_subjects : int, default=8
        Each subject does every activity once.
    seconds : float, default=20
        The length of each recording, at 50 samples a second.
    seed : int, default=0
        The same seed gives the same table.

    Returns
    -------
    DataFrame
        A row for each sample: `subject`, `recording`, `time` in seconds, `activity`, then `ax`,
        `ay` and `az` in mg, and `gx`, `gy` and `gz` in degrees a second.
    """
    random = np.random.RandomState(seed)  # its streams are the same in every NumPy release
    time = np.arange(round(seconds * RATE)) / RATE
    recordings: list[pd.DataFrame] = []
    for subject in range(1, n_subjects + 1):
        frequency_factor, amplitude_factor = random.lognormal(0, [0.08, 0.15])
        roll = np.radians(random.normal(0, 15))
        rotation = [[1, 0, 0], [0, np.cos(roll), -np.sin(roll)], [0, np.sin(roll), np.cos(roll)]]
        for name, typical in _ACTIVITIES.items():
            elevation = typical.elevation + random.normal(0, 10)
            activity = _Activity(
                elevation,
                typical.swing * amplitude_factor,
                typical.frequency * frequency_factor,
                typical.impact * amplitude_factor,
            )
            samples = _simulate_channels(activity, time, random) @ np.kron(np.eye(2), rotation)
            counts = np.rint(samples + random.normal(0, NOISE, samples.shape)).astype(int)
            metadata = {"subject": subject, "recording": len(recordings) + 1, "time": time}
            channels = dict(zip(CHANNELS, counts.T, strict=True))
            recordings.append(pd.DataFrame(metadata | {"activity": name} | channels))
    return pd.concat(recordings, ignore_index=True)


def _simulate_channels(activity: _Activity, time: Array, random: np.random.RandomState) -> Array:
    """The six channels, with x along the forearm and z across its swing."""

    def sample_drift(deviation: float) -> Array:
        knots = np.arange(time[-1] + 2)
        return np.interp(time, knots, random.normal(0, deviation, len(knots)))

    phase = (
        2
        * np.pi
        * (random.rand() + np.cumsum(activity.frequency * (1 + sample_drift(0.06))) / RATE)
    )
    angle = (
        activity.elevation
        + sample_drift(3)
        + activity.swing * (1 + sample_drift(0.2)) * np.sin(phase)
    )
    angular_velocity = np.gradient(angle, time)
    vertical_acceleration = (
        GRAVITY + activity.impact * (1 + sample_drift(0.2)) * (np.cos(phase) ** 8 - 0.27) * 2
    )
    lever_arm = 25  # mg for each radian a second squared, a quarter of a metre from the elbow
    along = (
        vertical_acceleration * np.sin(np.radians(angle))
        - lever_arm * np.radians(angular_velocity) ** 2
    )
    across = vertical_acceleration * np.cos(np.radians(angle)) + lever_arm * np.radians(
        np.gradient(angular_velocity, time)
    )
    return np.column_stack(
        [
            along,
            across,
            sample_drift(40),
            sample_drift(8),
            0.2 * angular_velocity + sample_drift(5),
            angular_velocity,
        ]
    )
