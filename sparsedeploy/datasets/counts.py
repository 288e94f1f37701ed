"""A simulated sequencing study. No patient was measured."""

import numpy as np
import pandas as pd

N_MARKERS = 6
DISPERSION = 0.1  # of the negative binomial, as between people in RNA-seq


def simulate_counts(n_samples: int, n_genes: int = 400) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Counts with a gene in each row, and a sample sheet of `status` and `sex`.

    In cases, the first genes are raised and lowered in turn by a factor of 1.7. Sequencing depth
    varies tenfold between samples.
    """
    rng = np.random.RandomState(0)  # Its sequence is stable across NumPy releases.
    is_case, is_male = rng.rand(2, n_samples) < 0.5
    levels = np.tile(rng.lognormal(4, 1.2, (n_genes, 1)), n_samples)
    levels[:N_MARKERS] = 200 * 1.7 ** np.outer((-1) ** np.arange(N_MARKERS), is_case)
    means = levels * 10 ** rng.uniform(-0.5, 0.5, n_samples)
    counts = rng.poisson(means * rng.gamma(1 / DISPERSION, DISPERSION, means.shape))
    samples = [f"S{number:03}" for number in range(1, n_samples + 1)]
    genes = [f"G{number:03}" for number in range(1, n_genes + 1)]
    sheet = {
        "sample": samples,
        "status": np.where(is_case, "case", "control"),
        "sex": np.where(is_male, "male", "female"),
    }
    table = pd.DataFrame(counts, pd.Index(genes, name="gene"), samples)
    return table.reset_index(), pd.DataFrame(sheet)
