"""The loss of each task, with all that fitting needs to know of it: targets, derivatives, scores.

A loss is a weighted sum over rows, as a function of scores of shape (scores, rows). Its Hessian in
one row's scores is `sum_t curvatures[t, row] * couplings[t]`, with no negative curvature, so any
subset of the terms is positive semi-definite.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.linalg import helmert

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.auc import compute_auc
from sparsedeploy.estimators.scaling import TargetScaler, compute_weighted_moments
from sparsedeploy.network.layers import Dense

MIN_ERROR_FRACTION = 1e-4  # Of the null model's squared error; a floor for exact fits.
NO_SCALING = TargetScaler(np.zeros(1), np.ones(1))


@dataclass(frozen=True, eq=False)
class _RowLoss:
    """`targets` is (outputs, rows), and is the data's targets after `scaler`."""

    targets: Array
    weights: Array
    scaler: TargetScaler = NO_SCALING

    @cached_property
    def basis(self) -> Array:
        """The matrix that maps scores to outputs: `basis @ scores`."""
        return np.eye(len(self.targets))

    @property
    def free_outputs(self) -> Array:
        """The mask of the outputs that are fitted. Of two logits, the first is 0."""
        return self.basis.any(axis=1)

    def select_rows(self, rows: Array | slice) -> Self:
        targets = np.ascontiguousarray(self.targets[:, rows])
        return replace(self, targets=targets, weights=self.weights[rows])

    def compute_squared_error(self, predictions: Array) -> float:
        return np.average(np.square(predictions - self.targets).sum(axis=0), weights=self.weights)


class SquaredLoss(_RowLoss):
    """`sum_i weights[i] * |targets[:, i] - scores[:, i]|^2 / 2`, for responses."""

    is_quadratic = True
    strata = None  # Folds of responses are not stratified.
    coupled_count = 1  # The scores are independent, and share one Hessian.
    validation_metric, min_score_decrease = "mean squared error", 0.0
    noise_scale = 0.5  # Of input noise in training, which attenuates a regression's coefficients.
    tolerates_rounding = False  # Whether weights can be powers of two at little cost.

    def standardize_targets(self, *, with_mean: bool = True) -> Self:
        """Return the loss on responses of unit variance, whose `unscale_layer` undoes that."""
        responses = self.targets.T.copy()
        mean, std = compute_weighted_moments(responses, self.weights)
        scaler = TargetScaler(mean * with_mean, std)
        return type(self)(scaler.transform(responses).T.copy(), self.weights, scaler)

    def unscale_layer(self, readout: Dense) -> Dense:
        return self.scaler.unscale_layer(readout)

    def fit_intercept(self) -> Array:
        first = self.targets[:, :1]  # The shift makes the mean of a constant response exact.
        return first[:, 0] + (self.targets - first) @ self.weights / self.weights.sum()

    def compute_loss(self, scores: Array) -> tuple[float, Array]:
        """Return the loss and the predictions."""
        return float(np.square(scores - self.targets).sum(axis=0) @ self.weights) / 2, scores

    def compute_gradient(self, predictions: Array) -> Array:
        return (predictions - self.targets) * self.weights

    def split_rows(self, train: Array, test: Array) -> tuple[Self, Self, Array] | None:
        """Return a fold's training loss, its test loss, and the test rows that can be scored."""
        return self.select_rows(train), self.select_rows(test), test

    def compute_validation_score(self, predictions: Array) -> float:
        return self.compute_squared_error(predictions) / len(self.targets)

    def compute_output_unit(self, score: float, null_score: float) -> float:
        """Return the output change against which rounding is measured: the RMSE."""
        return max(score, MIN_ERROR_FRACTION * null_score) ** 0.5

    def measure_underconfidence(self, predictions: Array, null: Array, max_slope: float) -> float:
        return 0.0

    def select_sparsest(self, scores: Array, active_counts: Array) -> int:
        """Return the first of the sparsest models, which has the strongest penalty."""
        return int(active_counts.argmin())


class LogLoss(_RowLoss):
    """`-sum_i weights[i] * log softmax(basis @ scores[:, i])[class of i]`, for one-hot classes.

    K classes have K - 1 scores, as only differences between logits matter.
    """

    is_quadratic = False
    # On separable classes the score decreases indefinitely, so a smaller decrease counts as none.
    validation_metric, min_score_decrease = "Brier score + 1 − AUC", 1e-3
    noise_scale, tolerates_rounding = 1.0, True

    @property
    def strata(self) -> Array:
        """Each row's class, by which folds are stratified."""
        return self.targets.argmax(axis=0)

    @property
    def coupled_count(self) -> int:
        return len(self.targets) - 1

    @cached_property
    def basis(self) -> Array:
        """The matrix that maps scores to logits.

        Two classes have the logits (0, score). More classes use an orthonormal basis of the
        zero-sum logits, which contains the penalised optimum and preserves the penalty's value.
        """
        n_classes = len(self.targets)
        return np.array([[0.0], [1.0]]) if n_classes == 2 else helmert(n_classes).T

    @cached_property
    def _class_pairs(self) -> tuple[Array, ...]:
        return np.triu_indices(len(self.targets), 1)

    @cached_property
    def couplings(self) -> Array:
        """One rank-1 term for each pair of classes (a, b), whose curvature is `p_a * p_b`."""
        first, second = self._class_pairs
        differences = self.basis[first] - self.basis[second]
        return differences[:, :, None] * differences[:, None, :]

    def standardize_targets(self, *, with_mean: bool = True) -> Self:
        return self

    def unscale_layer(self, readout: Dense) -> Dense:
        """Give the first of two logits a bias of 0."""
        return Dense(readout.weights, readout.bias - readout.bias[0] * (len(self.targets) == 2))

    def fit_intercept(self) -> Array:
        logits = np.log(self.targets @ self.weights)
        return self.basis.T @ (logits - logits[0])

    def compute_loss(self, scores: Array) -> tuple[float, Array]:
        """Return the loss and the probabilities."""
        logits = np.dot(self.basis, scores)
        logits -= logits.max(axis=0)
        probabilities = np.exp(logits)
        totals = probabilities.sum(axis=0)
        probabilities /= totals
        row_losses = np.log(totals) - np.einsum("kn,kn->n", logits, self.targets)
        return float(row_losses @ self.weights), probabilities

    def compute_gradient(self, predictions: Array) -> Array:
        return self.basis.T @ (predictions - self.targets) * self.weights

    def compute_curvatures(self, predictions: Array) -> Array:
        first, second = self._class_pairs
        return predictions[first] * predictions[second] * self.weights

    def split_rows(self, train: Array, test: Array) -> tuple[Self, Self, Array] | None:
        """Omit the classes that `train` lacks. Return None if nothing can then be scored."""
        present = replace(self, targets=self.targets[self.targets[:, train].any(axis=1)])
        test = test[present.targets[:, test].any(axis=0)]
        if len(present.targets) < 2 or len(test) == 0:
            return None
        return present.select_rows(train), present.select_rows(test), test

    def compute_validation_score(self, predictions: Array) -> float:
        """Unlike the log-loss it is bounded, so one subject cannot make it favour a constant."""
        pairs = zip(self.targets > 0, predictions, strict=True)
        aucs = [compute_auc(y, p) for y, p in pairs if y.any() and not y.all()]
        return self.compute_squared_error(predictions) + (1 - np.mean(aucs) if aucs else 0)

    def compute_output_unit(self, score: float, null_score: float) -> float:
        return 1.0

    def measure_underconfidence(self, predictions: Array, null: Array, max_slope: float) -> float:
        """Return `sum(w * d * (y - null)) - max_slope * sum(w * d * d)`, `d = predictions - null`.

        It is positive if the slope of the outcomes on the probabilities exceeds `max_slope`.
        """
        deviations = predictions - null
        excess = self.targets - null - max_slope * deviations
        return float((deviations * excess).sum(axis=0) @ self.weights)

    def select_sparsest(self, scores: Array, active_counts: Array) -> int:
        """Return the best of the sparsest models.

        The null model admits no decision threshold, so it is selected only with the best score.
        """
        is_excluded = (active_counts == 0) & (active_counts[scores.argmin()] > 0)
        return int(np.lexsort((scores, active_counts, is_excluded))[0])


Loss = SquaredLoss | LogLoss
