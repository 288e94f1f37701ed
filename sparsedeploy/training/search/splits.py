"""The splits of a nested cross-validation.

A model that is scored on a fold is selected only by fits that were not trained on that fold. The
other folds' out-of-fold predictions would not do: their fits were trained on it, so their errors
are correlated with its own, and a selection by them is optimistically biased.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.folds import N_FOLDS, Fold, make_folds
from sparsedeploy.estimators.training_set import TrainingSet

# Each candidate stores at most this many held-out outputs, but at least this many rows of them.
MAX_VALIDATION_VALUES, MIN_VALIDATION_ROWS = 100_000, 2000
MAX_SMALL_ROWS = 200  # Up to this many rows, each fold's selection has two inner splits, not one.
HOLDOUT_FOLD_COUNT = 4  # A holdout is one of this many parts of a fold's training rows.


@dataclass(frozen=True, eq=False)
class Split:
    """Training and validation rows. With a `parent`, the preprocessor is that of the parent."""

    train: Any  # Sorted row indices, or a slice of all rows.
    test: Array
    parent: Split | None = None


FULL_DATA = Split(slice(None), np.empty(0, dtype=int))


class SplitPlan:
    """`outer[k]` holds out fold k, and `inner[k]` are the splits that select a model for it.

    `screening` are the splits on which pipelines are eliminated for the final model.
    """

    def __init__(
        self, training_set: TrainingSet, folds: Sequence[Fold], seed: int, is_slow: bool = False
    ) -> None:
        """With `is_slow`, even a small training set gets one inner split for each fold."""
        row_count, output_count = training_set.targets.shape
        self.is_small = row_count <= MAX_SMALL_ROWS and not is_slow
        self._inner_count = 2 if self.is_small else 1
        sample_size = max(MAX_VALIDATION_VALUES // output_count, MIN_VALIDATION_ROWS)
        rng, self._is_sampled = np.random.default_rng(seed), np.zeros(row_count, dtype=bool)
        for _, test in folds:
            self._is_sampled[rng.permutation(test)[: -(-sample_size * len(test) // row_count)]] = 1
        self.outer = self.screening = [self._build_split(*fold) for fold in folds]
        # Fold k is in section k % count. A split that holds out two sections serves both of them.
        count, pairs = min(len(folds), N_FOLDS), {}
        for first in range(0, count, 1 if self.is_small else 2):
            pair = first, (first + 1) % count
            held_out = [split for k, split in enumerate(self.outer) if k % count in pair]
            train = reduce(np.intersect1d, (split.train for split in held_out))
            pairs[pair] = train, np.concatenate([split.test for split in held_out])
        # Selecting window features takes most of a search, so it is not repeated for inner splits.
        has_many_windows = training_set.X.ndim > 2 and row_count > MAX_SMALL_ROWS
        if has_many_windows or any(len(train) < 2 for train, _ in pairs.values()):
            self.inner = [self._build_holdouts(training_set, split, seed) for split in self.outer]
            return
        splits = {pair: Split(*rows) for pair, rows in pairs.items()}
        self.inner = [
            [split for pair, split in splits.items() if k % count in pair][: self._inner_count]
            for k in range(len(folds))
        ]
        if count > 3:  # With three, an inner split trains on only a third of the rows.
            self.screening = list(splits.values())

    def _build_split(self, train: Array, test: Array, parent: Split | None = None) -> Split:
        return Split(np.sort(train), np.sort(test[self._is_sampled[test]]), parent)

    def _build_holdouts(self, training_set: TrainingSet, parent: Split, seed: int) -> list[Split]:
        """Split the training rows of `parent`, by group if they have several."""
        if len(rows := parent.train) < 2 * HOLDOUT_FOLD_COUNT:
            return []
        groups, classes = training_set.groups, training_set.strata
        groups = groups[rows] if groups is not None and np.ptp(groups[rows]) else None
        classes = None if classes is None else classes[rows]
        folds = make_folds(len(rows), HOLDOUT_FOLD_COUNT, classes=classes, groups=groups, seed=seed)
        return [
            self._build_split(rows[train], rows[test], parent)
            for train, test in folds[: self._inner_count]
        ]
