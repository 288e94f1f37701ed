"""Simulated recordings of an EMG armband. No person was measured."""

import numpy as np
import pandas as pd

CHANNEL_COUNT, SAMPLE_COUNT = 6, 300
# The position of each gesture's active muscle around the forearm, in turns.
MUSCLE_POSITIONS = {"flex": 0.0, "fist": 0.17, "extend": 0.45, "spread": 0.62, "pinch": 0.81}


def simulate_gestures(subject_count: int = 9, seed: int = 0) -> pd.DataFrame:
    """Return two recordings of each gesture by each subject, with a row for each sample.

    A channel is noise whose amplitude falls with its distance from the active muscle. Each subject
    wears the band at another angle, and has other muscle positions and electrode gains.
    """
    random = np.random.RandomState(seed)  # its streams are the same in every NumPy release
    recordings: list[pd.DataFrame] = []
    for subject in range(1, subject_count + 1):
        electrodes = np.arange(CHANNEL_COUNT) / CHANNEL_COUNT + random.normal(0, 0.07)
        gains = random.lognormal(0, 0.25, CHANNEL_COUNT)
        positions = {name: random.normal(mean, 0.03) for name, mean in MUSCLE_POSITIONS.items()}
        for name, position in [*positions.items()] * 2:
            amplitudes = 4 + 6 * np.exp(1.5 * np.cos(2 * np.pi * (electrodes - position)))
            amplitudes *= (
                gains * random.lognormal(0, 0.1) * random.lognormal(0, 0.08, CHANNEL_COUNT)
            )
            counts = np.rint(random.normal(0, amplitudes, (SAMPLE_COUNT, CHANNEL_COUNT))).astype(
                int
            )
            metadata = {"subject": subject, "recording": len(recordings) + 1, "gesture": name}
            channels = {f"emg{index}": column for index, column in enumerate(counts.T, 1)}
            recordings.append(pd.DataFrame(metadata | channels))
    return pd.concat(recordings, ignore_index=True)


def build_gesture_tables() -> dict[str, pd.DataFrame]:
    """Eight subjects without the pinch, and a ninth's examples and test recordings with it."""
    table = simulate_gestures()
    is_new = table["subject"] == 9
    is_first = table["recording"] == table.groupby(["subject", "gesture"])["recording"].transform(
        "min"
    )
    return {
        "gestures": table[~is_new & (table["gesture"] != "pinch")],
        "gestures_examples": table[is_new & is_first],
        "gestures_test": table[is_new & ~is_first],
    }
