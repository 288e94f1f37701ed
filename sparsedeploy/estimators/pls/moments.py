"""The moments of all training folds as one batch, so that they share matrix products."""

from dataclasses import dataclass

import numpy as np

from sparsedeploy.arrays import Array

# Columns have unit variance overall. Below this variance within a fold or cluster, a column counts
# as constant: its coefficient would be huge, and its input below the fixed-point resolution.
MIN_VARIANCE = 1e-8


def invert_where(values: Array, valid: Array) -> Array:
    """Return `1 / values` where `valid`, and 0 elsewhere."""
    return valid / np.where(valid, values, 1)


@dataclass(frozen=True, eq=False)
class FoldMoments:
    """Weighted rows, with each fold's training mask and moments along the first axis.

    The rows have the same per-fold cross-products as the weighted `[1, X, Y]`, which allows a tall
    table to be compressed. `ones` is the correspondingly transformed intercept column.
    """

    ones: Array  # (rows,)
    X: Array  # (rows, features)
    train: Array  # (folds, rows) of 0 and 1
    total_weight: Array  # (folds,) the weight of each training set
    mean_weights: Array  # (folds, rows) whose product with a column is its training mean
    x_mean: Array  # (folds, features)
    x_precision: Array  # (folds, features) 1 / variance, or 0 for a constant
    y_mean: Array  # (folds, responses)
    y_centred: Array  # (folds, responses, rows)

    @classmethod
    def from_data(
        cls, X: Array, Y: Array, weights: Array | None, fold: Array | None
    ) -> FoldMoments:
        """Without `fold` there is one training set, of all the rows."""
        n_folds = 1 if fold is None else int(fold.max()) + 1
        block = np.zeros(len(X), dtype=int) if fold is None else fold
        ones = np.ones(len(X))
        if weights is not None:
            rows = np.flatnonzero(weights)
            ones, X, Y, block = np.sqrt(weights[rows], dtype=float), X[rows], Y[rows], block[rows]
            if weights.dtype != bool:
                X, Y = X * ones[:, None], Y * ones[:, None]
        if len(X) > 2 * n_folds * (1 + X.shape[1] + Y.shape[1]):
            table, block = _compress_rows(np.column_stack([ones, X, Y]), block, n_folds)
            ones, X, Y = table[:, 0], table[:, 1 : -Y.shape[1]], table[:, -Y.shape[1] :]

        train = np.ones((1, len(X))) if fold is None else 1.0 * (block != np.c_[:n_folds])
        total_weight = train @ ones**2
        train_weights = train * invert_where(total_weight, total_weight > 1e-12)[:, None]
        mean_weights = train_weights * ones
        x_mean, y_mean = mean_weights @ X, mean_weights @ Y
        variance = train_weights @ X**2 - x_mean**2
        centred = Y.T - y_mean[:, :, None] * ones
        constant = np.vecdot(centred**2, train_weights[:, None]) <= 1e-14 * (train_weights @ Y**2)
        np.copyto(centred, 0, where=constant[:, :, None] & (train[:, None] > 0))
        precision = invert_where(variance, variance > MIN_VARIANCE)
        return cls(ones, X, train, total_weight, mean_weights, x_mean, precision, y_mean, centred)

    def compute_covariances(self, vectors: Array) -> Array:
        """Return `X'u` for centred vectors (folds, ..., rows) that are zero on test rows."""
        return (vectors.reshape(-1, len(self.X)) @ self.X).reshape(*vectors.shape[:-1], -1)

    def compute_scores(self, directions: Array) -> Array:
        """Return `Xw` minus its training mean, for directions (folds, ..., features)."""
        scores = directions.reshape(-1, self.X.shape[1]) @ self.X.T
        scores = scores.reshape(len(self.train), -1, len(self.X))
        scores -= (scores @ self.mean_weights[:, :, None]) * self.ones
        return scores.reshape(*directions.shape[:-1], -1)

    def standardize_inputs(self) -> Array:
        """Return X as (folds, rows, features), standardised by each fold's training moments."""
        centred = self.X - self.ones[:, None] * self.x_mean[:, None]
        centred *= np.sqrt(self.x_precision)[:, None]
        return centred

    def compute_held_out_errors(self, fitted: Array) -> Array:
        """Return the test RSS (folds, settings) of centred (folds, settings, responses, rows)."""
        squares = np.square(fitted - self.y_centred[:, None]).sum(axis=2)
        return np.vecdot(squares, 1 - self.train[:, None])

    def compute_intercepts(self, coefs: Array) -> Array:
        return self.y_mean - (self.x_mean[:, None] @ coefs)[:, 0]


def _compress_rows(table: Array, block: Array, n_blocks: int) -> tuple[Array, Array]:
    """Replace each block of rows by a square root of its cross-product matrix."""
    blocks = (table[block == index] for index in range(n_blocks))
    values, vectors = np.linalg.eigh([rows.T @ rows for rows in blocks])
    roots = np.sqrt(values.clip(0))[:, :, None] * vectors.mT
    return np.concatenate(roots), np.repeat(np.arange(n_blocks), table.shape[1])
