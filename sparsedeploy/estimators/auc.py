"""The area under the ROC curve."""

import numpy as np

from sparsedeploy.arrays import Array


def compute_auc(positive: Array, scores: Array) -> float:
    """Return `P(positive score > negative score) + P(tie) / 2`, or NaN if a class is absent.

    A search scores thousands of small folds, where scikit-learn's input validation would dominate.
    """
    negatives, positives = np.sort(scores[~positive]), scores[positive]
    if not (len(negatives) and len(positives)):
        return np.nan
    rank_sums = negatives.searchsorted(positives) + negatives.searchsorted(positives, "right")
    return float(rank_sums.mean() / (2 * len(negatives)))
