"""The loss reduction from adding each candidate feature, by exact updates of linear fits."""

from abc import ABC, abstractmethod

import numpy as np

from sparsedeploy.arrays import Array

MAX_PAIRS = 48  # With more pairs of classes, only the nearest are used.
# Ridge terms, as fractions of a feature's variance within a contrast and over all rows. They stop
# small differences between nearly collinear features from appearing discriminative.
RELATIVE_RIDGE, ABSOLUTE_RIDGE = 0.1, 1e-3
COVARIANCE_SHRINKAGE = 0.3  # Shrinkage of a pair's covariance towards that pooled over all classes.


class Contrasts(ABC):
    """The candidates' moments for several linear fits, as arrays of (contrasts, candidates).

    `values` has a row for each candidate, and `targets` are one-hot classes or responses. The
    `effects` are differences between two classes' means, or covariances with a response. A
    contrast's covariance is the sum of the strata's scatter matrices, times its `stratum_weights`.
    """

    def __init__(self, values: Array, targets: Array) -> None:
        self._targets = targets
        self._deviations, means = self._center_values(_standardize_rows(values))
        self._signs, weights = self._build_contrasts(means)
        row_counts = np.array([part.shape[1] for part in self._deviations], np.float32)
        self.stratum_weights = weights / row_counts
        self._covariances: dict[int, Array] = {}
        self.effects, self.variances, self.ridge = self._compute_moments(self._deviations, means)

    def add(self, values: Array) -> None:
        """Add a candidate for each row of `values`. The contrasts stay the same."""
        deviations, means = self._center_values(_standardize_rows(values))
        self.effects, self.variances, self.ridge = np.concatenate(
            [(self.effects, self.variances, self.ridge), self._compute_moments(deviations, means)],
            axis=2,
        )
        self._deviations = list(map(np.vstack, zip(self._deviations, deviations, strict=True)))

    def compute_covariances(self, candidate: int) -> Array:
        """Covariances of one candidate with all. They dominate the run time, so are cached."""
        cached = self._covariances.get(candidate, self.effects[:, :0])
        products = [part[cached.shape[1] :] @ part[candidate] for part in self._deviations]
        rows = self._covariances[candidate] = np.hstack([cached, self.stratum_weights @ products])
        rows[:, candidate] = self.variances[:, candidate]
        return rows

    def _compute_moments(self, deviations: list[Array], means: Array) -> tuple[Array, Array, Array]:
        variances = self.stratum_weights @ [np.vecdot(part, part) for part in deviations]
        # This term, about 1 / row count, regularizes variances that are small by chance.
        sampling_ridge = self.stratum_weights.sum(axis=1, keepdims=True)
        ridge = RELATIVE_RIDGE * variances + ABSOLUTE_RIDGE + sampling_ridge
        return self._signs @ means, variances + ridge, ridge

    @abstractmethod
    def compute_loss(self, explained: Array) -> Array:
        """Summed over the contrasts, from their squared Mahalanobis distances or their R²."""

    @abstractmethod
    def _center_values(self, values: Array) -> tuple[list[Array], Array]:
        """Return each stratum's deviations from its mean, and each output's mean or covariance."""

    @abstractmethod
    def _build_contrasts(self, means: Array) -> tuple[Array, Array]:
        """Return each contrast's signs of the outputs, and its weights of the strata."""


class ClassContrasts(Contrasts):
    """Fisher's discriminant for each pair of classes. The pairs that overlap dominate the loss."""

    def compute_loss(self, explained: Array) -> Array:
        # (1 + explained / 4) ** -1.25, whose exponent emphasizes the hard pairs.
        unexplained = 4 / (4 + explained)
        return np.einsum("ij,ij->j", unexplained, np.sqrt(np.sqrt(unexplained)))

    def _center_values(self, values: Array) -> tuple[list[Array], Array]:
        parts = [values.compress(mask, axis=1) for mask in self._targets.T if mask.any()]
        means = np.array([part.mean(axis=1) for part in parts])
        for part, mean in zip(parts, means, strict=True):
            part -= mean[:, None]
        return parts, means

    def _build_contrasts(self, means: Array) -> tuple[Array, Array]:
        """The MAX_PAIRS nearest pairs, and each class's nearest."""
        first, second = pairs = np.array(np.triu_indices(len(means), 1))
        products = means @ means.T
        order = np.argsort(products[first, first] + products[second, second] - 2 * products[*pairs])
        nearest = np.unique(pairs[:, order].T, return_index=True)[1] // 2
        selected = order[np.union1d(nearest, np.arange(min(MAX_PAIRS, len(order))))]
        positive, negative = np.eye(len(means), dtype=np.float32)[pairs[:, selected]]
        pair_weights = (1 - COVARIANCE_SHRINKAGE) * (positive + negative) / 2
        return positive - negative, pair_weights + COVARIANCE_SHRINKAGE / len(means)


class ResponseContrasts(Contrasts):
    """Least squares for each response, with all rows in one stratum."""

    def compute_loss(self, explained: Array) -> Array:
        return np.sum(np.sqrt(np.maximum(1 - explained, 0)), axis=0)

    def _center_values(self, values: Array) -> tuple[list[Array], Array]:
        return [values], _standardize_rows(self._targets.T) @ values.T / len(self._targets)

    def _build_contrasts(self, means: Array) -> tuple[Array, Array]:
        return np.eye(len(means), dtype=np.float32), np.ones((len(means), 1), np.float32)


class IncrementalFits:
    """The fits on the selected features, as a Cholesky factor with one row for each."""

    def __init__(self, contrasts: Contrasts, max_feature_count: int) -> None:
        self.contrasts = contrasts
        self.selected: list[int] = []
        self.effects, self.variances = contrasts.effects.copy(), contrasts.variances.copy()
        self.explained = np.zeros((len(self.effects), 1), np.float32)
        self.factor = np.empty(
            (len(self.effects), max_feature_count, self.effects.shape[1]), np.float32
        )

    @property
    def loss(self) -> float:
        return float(self.contrasts.compute_loss(self.explained)[0])

    def compute_gains(self) -> Array:
        """The reduction in the loss from adding each candidate."""
        added = self.effects**2 / np.maximum(self.variances, self.contrasts.ridge)
        return self.loss - self.contrasts.compute_loss(self.explained + added)

    def add(self, candidate: int) -> None:
        previous_rows = self.factor[:, : len(self.selected)]
        projections = (previous_rows[:, None, :, candidate] @ previous_rows)[:, 0]
        row = self.contrasts.compute_covariances(candidate) - projections
        length = np.sqrt(np.maximum(row[:, [candidate]], self.contrasts.ridge[:, [candidate]]))
        row /= length
        effect = self.effects[:, [candidate]] / length
        self.explained += effect**2
        self.effects -= effect * row
        self.variances -= row**2
        self.factor[:, len(self.selected)] = row
        self.selected.append(candidate)


def _standardize_rows(rows: Array) -> Array:
    means = rows.mean(axis=1, keepdims=True)
    centred = np.subtract(rows, means, out=np.empty(rows.shape, np.float32))
    deviations = np.sqrt(np.einsum("ij,ij->i", centred, centred) / rows.shape[1])
    centred /= np.where(deviations > 0, deviations, 1)[:, None]
    return centred
