"""The tables of `sparsedeploy demo`. All but the breast cancer table are simulated."""

import pandas as pd
from sklearn.datasets import load_breast_cancer

from sparsedeploy.datasets.clusters import simulate_clusters
from sparsedeploy.datasets.counts import simulate_counts
from sparsedeploy.datasets.falls import simulate_falls
from sparsedeploy.datasets.gestures import build_gesture_tables
from sparsedeploy.datasets.motion import simulate_motion
from sparsedeploy.datasets.ppg import simulate_ppg
from sparsedeploy.datasets.pumps import CONDITIONS, simulate_pumps
from sparsedeploy.datasets.spectra import simulate_spectra


def build_demo_tables() -> dict[str, pd.DataFrame]:
    """By name. A table whose name ends in `_test` holds other subjects or samples."""
    motion, spectra = simulate_motion(n_subjects=12), simulate_spectra(180)
    counts, samples = simulate_counts(160)
    falls = simulate_falls(n_subjects=12, seconds=400)
    cancer = load_breast_cancer(as_frame=True)
    X, y, _ = simulate_clusters()
    ppg = simulate_ppg(n_subjects=9)
    return {
        "motion": motion[motion["subject"] <= 8],
        "motion_test": motion[motion["subject"] > 8],
        "falls": falls[falls["subject"] <= 6],
        "falls_test": falls[falls["subject"] > 6],
        "breast_cancer": cancer.data.assign(diagnosis=cancer.target_names[cancer.target]),
        "counts": counts.iloc[:, :101],
        "counts_test": counts.drop(columns=counts.columns[1:101]),
        "ppg": ppg[ppg["subject"] <= 6],
        "ppg_test": ppg[ppg["subject"] > 6],
        "samples": samples,
        **build_gesture_tables(),
        "pumps": simulate_pumps(range(1, 9)).drop(columns="condition"),
        "pumps_test": simulate_pumps(range(9, 12), CONDITIONS),
        "spectra": spectra[:120],
        "spectra_test": spectra[120:],
        "simulation": pd.DataFrame(X).add_prefix("x").assign(y=y).round(6),
    }
