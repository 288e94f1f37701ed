"""Cross-validation splits and the one-standard-error rule."""

import warnings

import numpy as np
from sklearn.model_selection import GroupKFold, KFold, StratifiedGroupKFold, StratifiedKFold

from sparsedeploy.arrays import Array
from sparsedeploy.errors import InputError

Fold = tuple[Array, Array]
N_FOLDS = 5


def make_folds(
    n_rows: int,
    n_folds: int,
    *,
    classes: Array | None = None,
    groups: Array | None = None,
    seed: int = 0,
) -> list[Fold]:
    """Return (train, test) indices for `n_folds` folds, or fewer if rows or groups are too few."""
    max_folds = n_rows if groups is None else len(np.unique(groups))
    if classes is not None:
        classes = np.unique(classes, return_inverse=True)[1]
        max_folds = min(max_folds, int(np.bincount(classes).max()))
    if max_folds < 2:
        unit_name = "rows" if groups is None else "groups"
        raise InputError(f"cross-validation needs at least two {unit_name}, not {max_folds}")
    if groups is None:
        splitter = KFold if classes is None else StratifiedKFold
    else:
        splitter = GroupKFold if classes is None else StratifiedGroupKFold
    splits = splitter(min(n_folds, max_folds), shuffle=True, random_state=seed)
    with warnings.catch_warnings():  # A class with under n_folds rows is absent from some folds.
        warnings.filterwarnings("ignore", "The least populated class")
        return [fold for fold in splits.split(np.empty(n_rows), classes, groups) if len(fold[1])]


def assign_fold_indices(
    n_rows: int, n_folds: int, groups: Array | None, seed: int, classes: Array | None = None
) -> Array:
    """Return the index of each row's test fold."""
    fold = np.empty(n_rows, dtype=int)
    folds = make_folds(n_rows, n_folds, classes=classes, groups=groups, seed=seed)
    for fold_index, (_, test) in enumerate(folds):
        fold[test] = fold_index
    return fold


def build_test_masks(fold: Array) -> Array:
    """Convert each row's fold index to a mask of the test rows, of shape (folds, rows)."""
    return fold == np.c_[: fold.max() + 1]


def assign_time_blocks(n_rows: int, n_blocks: int, classes: Array | None = None) -> Array:
    """Assign consecutive rows to at most `n_blocks` groups, for blocked cross-validation.

    Each class is split separately, so that sequentially recorded classes appear in every block.
    A run of one class stays in one block, since drifting features would reveal the label of its
    held-out part. The exception is a class with over two thirds of its rows in a single run.
    """
    classes = np.zeros(n_rows) if classes is None else np.asarray(classes)
    codes = np.unique(classes, return_inverse=True)[1]
    run_ids, class_sizes = np.cumsum(np.diff(codes, prepend=0) != 0), np.bincount(codes)
    ranks = np.empty(n_rows, dtype=int)  # Within the class, of the row or of its run's midpoint.
    for code, size in enumerate(class_sizes):
        _, starts, lengths = np.unique(
            run_ids[codes == code], return_index=True, return_counts=True
        )
        midpoints = np.repeat(starts + (lengths - 1) // 2, lengths)
        ranks[codes == code] = midpoints if 3 * lengths.max() <= 2 * size else np.arange(size)
    for block_count in range(n_blocks, 2, -1):  # A fold needs two classes to have an AUC.
        blocks = ranks * block_count // class_sizes[codes]
        if all(np.ptp(codes[blocks == block]) or not codes.any() for block in np.unique(blocks)):
            return blocks
    return ranks * min(n_blocks, 2) // class_sizes[codes]


def compute_standard_error(samples: Array) -> Array:
    """Return the standard error of the mean over the last axis of independent samples."""
    return samples.std(axis=-1) / np.sqrt(max(samples.shape[-1] - 1, 1))


def is_within_one_standard_error(
    losses: Array, *, paired: bool = False, multiplier: float = 1
) -> Array:
    """Return the mask of candidates whose mean loss is within one standard error of the minimum.

    `losses` is (candidates, folds). The standard error is that of the best candidate or, if
    `paired`, of each candidate's per-fold difference from the best. `multiplier` scales it.
    """
    means = losses.mean(axis=1)
    best = losses[means.argmin()]
    standard_error = compute_standard_error(losses - best if paired else best)
    return means <= means.min() + multiplier * standard_error
