"""The two-cluster simulation of Bougeard, Niang-Keita, Preda and Saporta (2017)."""

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.errors import require

BLOCK_SIZE = 30
CORRELATION = 0.9


def simulate_clusters(
    n_rows: int = 50, n_features: int = 500, shifted: bool = True, seed: int = 0
) -> tuple[Array, Array, Array]:
    """X, y and each row's cluster, with noise of standard deviation 1.

    In cluster 0 the first 30 variables are correlated and have β = 2; in cluster 1 the next 30
    are, and have β = −2. If `shifted`, a cluster's own variables have mean 2 instead of 0.
    """
    require(
        n_features >= 2 * BLOCK_SIZE, f"the simulation needs at least {2 * BLOCK_SIZE} features"
    )
    rng = np.random.default_rng(seed)
    labels = rng.permutation(n_rows) % 2
    X = rng.standard_normal((n_rows, n_features))
    y = rng.standard_normal(n_rows)
    for cluster, beta in enumerate((2, -2)):
        rows, block = labels == cluster, slice(cluster * BLOCK_SIZE, (cluster + 1) * BLOCK_SIZE)
        common = np.sqrt(CORRELATION) * rng.standard_normal((rows.sum(), 1))
        X[rows, block] = common + np.sqrt(1 - CORRELATION) * X[rows, block] + 2 * shifted
        y[rows] += beta * X[rows, block].sum(axis=1)
    return X, y, labels
