"""Statistical test of whether pairs of rows correlate more than random rows of their class."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from sparsedeploy.data.roles.groups import Grouping

type Pairs = Sequence[np.ndarray] | np.ndarray  # the first rows and the second rows

# Large tables are subsampled: blocks of consecutive rows, and evenly spaced columns.
BLOCK_COUNT, BLOCK_ROWS, MAX_COLUMNS = 40, 100, 200
MIN_PAIRS = 8
# Minimum significant correlations. If paired rows have the same label, even a weak correlation
# leaks it. A correlation in a single feature must be strong.
MIN_CORRELATION_WITH_SHARED_LABEL, MIN_CORRELATION, MIN_CORRELATION_IF_SORTED = 0.04, 0.2, 0.3
MIN_SINGLE_FEATURE_CORRELATION = 0.5
MIN_LABEL_CORRELATION = 0.3
# Required z-scores for a single test, and for tests of many columns.
Z_THRESHOLD, MULTIPLE_TEST_Z_THRESHOLD = 3, 5


class DependenceTest:
    """Holds standardized residuals of the feature ranks after regression on the label.

    The correlation of two rows is the mean product of their residuals. Averaged within groups it is
    the intraclass correlation, and between consecutive rows the lag-1 autocorrelation.
    """

    def __init__(
        self, X: np.ndarray, columns: Sequence[int], y: np.ndarray, order: np.ndarray | None = None
    ) -> None:
        """`y` holds class codes or responses. `order` is the row permutation to test."""
        starts = np.linspace(0, max(len(X) - BLOCK_ROWS, 0), BLOCK_COUNT, dtype=int)
        indices = np.unique(np.add.outer(starts, np.arange(min(BLOCK_ROWS, len(X)))))
        self.rows = indices if order is None else order[indices]
        self.is_next = np.diff(indices) == 1
        self.columns = np.array(columns, int)[:: 1 + len(columns) // (MAX_COLUMNS + 1)]
        self.rng = np.random.default_rng(0)
        ranks, y = _rank_columns(X[np.ix_(self.rows, self.columns)]), y[self.rows]
        if y.dtype.kind == "i":
            self.classes = y
            regressors = label = (y[:, None] == np.unique(y)[:MAX_COLUMNS]).astype(float)
        else:
            label = _rank_columns(y.reshape(len(y), -1)[:, :4])
            self.classes = np.zeros(len(y), int)
            regressors = np.hstack([label**power for power in range(4)])
        if order is not None:  # regress out sort keys, which cause spurious autocorrelation
            keys = ranks[:, _are_sorted(ranks)][:, :2]
            regressors = np.hstack([regressors, *(keys**power for power in (1, 2, 3))])
        residuals = ranks - regressors @ np.linalg.lstsq(regressors, ranks)[0]
        self.values, self.label = _standardize_columns(residuals), _standardize_columns(label)
        self.is_sorted_by_label = y.dtype.kind != "i" and _are_sorted(label).any()
        self.is_continuous = (np.diff(np.sort(ranks[:200], axis=0), axis=0) > 0).sum(axis=0) > 10
        first = self.rng.integers(len(y), size=2000)
        second = (first + self.rng.integers(1, max(len(y), 2), size=2000)) % len(y)
        self.null_deviation = _compute_products(self.values, (first, second)).std()

    def correlate_neighbours(self, series: np.ndarray, has_clock: bool) -> float:
        """Return the autocorrelation within each of `series`, or 0 if it is insignificant."""
        if self.is_sorted_by_label and not has_clock:
            return 0
        first = np.flatnonzero(self.is_next & (np.diff(series[self.rows]) == 0))
        # Tables are often sorted by class or dose, so equal labels are weak evidence.
        is_sorted_by_class = np.count_nonzero(np.diff(self.classes)) <= self.classes.max()
        minimum = MIN_CORRELATION_IF_SORTED if is_sorted_by_class and not has_clock else 0
        return self._test_correlation((first, first + 1), Z_THRESHOLD, minimum=minimum)

    def correlate_within_groups(self, codes: np.ndarray) -> float:
        """Return the intraclass correlation, or 0 if it is insignificant."""
        return self._test_correlation(self._draw_pairs(codes, self.classes), Z_THRESHOLD)

    def correlate_within_values(self, values: np.ndarray, column: int) -> float:
        """Likewise for one of many numeric columns, which is itself excluded from the test."""
        pairs = self._draw_pairs(values, 0 * self.classes)
        return self._test_correlation(pairs, MULTIPLE_TEST_Z_THRESHOLD, column)

    def correlate_across_subgroups(self, groups: Grouping, subgroups: Grouping) -> float:
        """Likewise for pairs of rows in one group, but in different subgroups."""
        pairs = self._draw_pairs(groups.codes, inner := subgroups.codes[self.rows])
        pairs = pairs[:, inner[pairs[0]] != inner[pairs[1]]]
        return self._test_correlation(pairs, Z_THRESHOLD, groups.column)

    def correlate_labels(self, codes: np.ndarray) -> float:
        """Return the intraclass correlation of the label."""
        pairs = self._draw_pairs(codes, 0 * self.classes)
        return _compute_products(self.label, pairs).mean() if pairs.shape[1] >= 3 * MIN_PAIRS else 0

    def correlate_adjacent_groups(self, codes: np.ndarray, column: int) -> tuple[float, float]:
        """Return the correlations of the other features, and of the label, in successive groups."""
        _, levels, sizes = np.unique(codes[self.rows], return_inverse=True, return_counts=True)
        first = np.flatnonzero(levels < len(sizes) - 1)
        indices = sizes.cumsum()[levels[first]] + self.rng.integers(sizes[levels[first] + 1])
        pairs = first, np.argsort(levels)[indices]
        parts = self.values[:, self.columns != column], self.label
        features, label = (_compute_products(X, pairs).sum() / max(len(first), 1) for X in parts)
        return features, label

    def _draw_pairs(self, codes: np.ndarray, inner: np.ndarray) -> np.ndarray:
        """Pair consecutive rows of each group, ordered by `inner` and then at random."""
        order = np.lexsort((self.rng.random(len(inner)), inner, codes[self.rows]))
        return np.array([order[:-1], order[1:]])[:, np.diff(codes[self.rows][order]) == 0]

    def _test_correlation(
        self, pairs: Pairs, z_threshold: int, excluded_column: int = -1, minimum: float = 0
    ) -> float:
        first, second = pairs
        is_tested = (self.columns != excluded_column) & self.values.any(axis=0)
        if len(first) < MIN_PAIRS or not is_tested.any():
            return 0
        correlations = np.einsum("ij,ij->j", self.values[first], self.values[second]) / len(first)
        if not minimum and _compute_products(self.label, pairs).mean() > MIN_LABEL_CORRELATION:
            minimum = MIN_CORRELATION_WITH_SHARED_LABEL
        mean, error = correlations[is_tested].mean(), len(first) ** -0.5
        mean_error = error * self.null_deviation / is_tested.mean()
        is_dependent = mean > max(minimum or MIN_CORRELATION, z_threshold * mean_error)
        # A few dependent features among many do not move the mean, and are enough to leak.
        threshold = max(MIN_SINGLE_FEATURE_CORRELATION, MULTIPLE_TEST_Z_THRESHOLD * error)
        is_dependent |= excluded_column < 0 and (correlations[self.is_continuous] > threshold).any()
        return min(max(mean, MIN_CORRELATION_WITH_SHARED_LABEL), 1) if is_dependent else 0


def _rank_columns(X: np.ndarray) -> np.ndarray:
    """Return ranks scaled to [-1, 1], with 0 for a missing value."""
    return np.nan_to_num(2 * pd.DataFrame(X).rank(pct=True).to_numpy() - 1)


def _standardize_columns(X: np.ndarray) -> np.ndarray:
    deviation = X.std(axis=0)
    return (X - X.mean(axis=0)) / np.where(deviation > 1e-9, deviation, np.inf)


def _are_sorted(X: np.ndarray) -> np.ndarray:
    """Whether each column is monotonic, allowing the reversals of sorting within classes."""
    signs = np.sign(np.diff(X, axis=0))
    return abs(signs.sum(axis=0)) > 0.7 * abs(signs).sum(axis=0)


def _compute_products(X: np.ndarray, pairs: Pairs) -> np.ndarray:
    """Return each pair's mean product over the columns."""
    return np.einsum("ij,ij->i", X[pairs[0]], X[pairs[1]]) / max(X.shape[1], 1)
