"""One network for each fold, and their out-of-fold predictions of all rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import expit

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.folds import Fold
from sparsedeploy.estimators.training_set import TrainingSet
from sparsedeploy.network.model import Network, predict_values

MAX_ALIGNMENT_ROWS = 500  # Enough to estimate a mean and a standard deviation.
MIN_LOGIT_STD = 1e-9  # A model whose log-odds vary by less is constant.


@dataclass(frozen=True, eq=False)
class FoldModels:
    """`networks[k]` is trained on the training rows of `folds[k]`."""

    training_set: TrainingSet
    folds: Sequence[Fold]
    networks: Sequence[Network]

    @cached_property
    def predictions(self) -> Array:
        """Each row's probabilities or responses, from the network that was not trained on it."""
        predictions = np.full(self.training_set.targets.shape, np.nan)
        for network, (_, test) in zip(self.networks, self.folds, strict=True):
            predictions[test] = self._predict_rows(network, test)
        return predictions

    def align_probabilities(self, final_network: Network, class_index: int) -> Array:
        """Return `predictions` with the column `class_index` on the scale of `final_network`.

        Each fit tunes its own penalty, so the folds' log-odds differ in location and scale from
        the final model's, and a quantile of theirs is no threshold for it. Each fold's log-odds z
        become (z - mean) / std * final_std + final_mean, with all four moments taken on the fold's
        training rows, which both models were fitted to.
        """
        aligned, rng = self.predictions.copy(), np.random.default_rng(0)
        for network, (train, test) in zip(self.networks, self.folds, strict=True):
            rows = np.sort(rng.permutation(train)[:MAX_ALIGNMENT_ROWS])
            fold_logits, final_logits = (
                _compute_log_odds(self._predict_rows(model, rows), class_index)
                for model in (network, final_network)
            )
            if fold_logits.std() > MIN_LOGIT_STD:
                logits = _compute_log_odds(self.predictions[test], class_index) - fold_logits.mean()
                logits = logits * final_logits.std() / fold_logits.std() + final_logits.mean()
            else:  # A constant model ranks rows at random, so draw independently of the labels.
                logits = rng.choice(final_logits, len(test))
            aligned[test, class_index] = expit(logits)
        return aligned

    def _predict_rows(self, network: Network, rows: Array) -> Array:
        return predict_values(network, self.training_set.select_rows(rows).select_inputs(network))


def _compute_log_odds(probabilities: Array, class_index: int) -> Array:
    """Sum the other classes' probabilities, because 1 - p underflows first."""
    probabilities = np.maximum(probabilities, np.finfo(float).tiny)
    complement = np.delete(probabilities, class_index, axis=1).sum(axis=1)
    return np.log(probabilities[:, class_index]) - np.log(complement)
