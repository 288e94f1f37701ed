"""Simulated vibration and motor current of pumps. No pump was measured."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
from scipy.signal import lfilter

RATE = 1000  # Hz
CONDITIONS = ("healthy", "bearing", "rectifier")


def simulate_pumps(
    pumps: Iterable[int], conditions: Sequence[str] = CONDITIONS[:1], sample_count: int = 8192
) -> pd.DataFrame:
    """One recording of each pump in each condition, in counts.

    Each pump has its own speed, imbalance, noise and load. A worn bearing adds ringing impacts to
    the `vibration`, and a faulty rectifier adds a harmonic to the `current`.
    """
    time, recordings = np.arange(sample_count) / RATE, []
    for pump in pumps:
        rng = np.random.RandomState(pump)  # Its sequence is stable across NumPy releases.
        speed, imbalance, noise, load = rng.lognormal(np.log([24, 300, 80, 900]), 0.08)
        for condition in conditions:
            angle = 2 * np.pi * speed * time
            vibration = imbalance * (np.sin(angle) + 0.3 * np.sin(5 * angle))
            vibration += lfilter([noise], [1, -0.6], rng.normal(size=sample_count))
            current = load * np.sin(2 * np.pi * 50 * time) + rng.normal(0, 25, sample_count)
            if condition == "bearing":
                impacts = np.diff(np.floor(3.6 * speed * time), prepend=0)
                vibration += lfilter([450], [1, 1.1, 0.8], impacts)
            elif condition == "rectifier":
                current += 120 * np.sin(2 * np.pi * 350 * time)
            channels = {"vibration": vibration, "current": current}
            recording = pd.DataFrame(channels).round().astype(int)
            recordings.append(recording.assign(pump=pump, condition=condition))
    return pd.concat(recordings, ignore_index=True)
