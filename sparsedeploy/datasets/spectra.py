"""Simulated near-infrared spectra of a food. No sample was measured."""

import numpy as np
import pandas as pd

WAVELENGTHS = np.arange(850, 1050, 2)  # nm
# The centre and the width of each constituent's absorption band, in nm: fat, water, protein.
BANDS = np.array([[928, 14], [970, 32], [1018, 24]])


def simulate_spectra(n_samples: int) -> pd.DataFrame:
    """A row for each sample: its name, its `fat` in percent, and its absorbances.

    Scattering gives each spectrum its own gain, offset and slope.
    """
    rng = np.random.RandomState(0)  # Its sequence is stable across NumPy releases.
    fat, protein = rng.uniform([2, 14], [40, 22], (n_samples, 2)).T
    shapes = np.exp(-0.5 * ((WAVELENGTHS - BANDS[:, :1]) / BANDS[:, 1:]) ** 2)
    pure = np.column_stack([fat, 100 - fat - protein, protein]) @ shapes / 100
    gain, offset, slope = rng.normal([1, 2.5, 0.2], [0.15, 0.3, 0.05], (n_samples, 3)).T
    baseline = offset[:, None] + np.outer(slope, np.linspace(0, 1, len(WAVELENGTHS)))
    spectra = gain[:, None] * pure + baseline + rng.normal(0, 5e-4, pure.shape)
    metadata = {
        "sample": [f"S{number:03}" for number in range(1, n_samples + 1)],
        "fat": (fat + rng.normal(0, 0.3, n_samples)).round(1),
    }
    return pd.DataFrame(
        metadata | dict(zip(map(str, WAVELENGTHS), spectra.round(5).T, strict=True))
    )
