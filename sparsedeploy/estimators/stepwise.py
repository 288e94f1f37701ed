"""Forward stepwise selection for least squares."""

from collections.abc import Iterable, Iterator

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.network.layers import Dense

# An input whose residual variance fraction is below this is numerically collinear.
MIN_RESIDUAL_VARIANCE = 1e-7


def fit_forward_selection_path(
    rows: Array, targets: Array, counts: Iterable[int], covariates: Array | None = None
) -> Iterator[Dense]:
    """Yield the least-squares fit on at most `count` inputs, for each of the increasing `counts`.

    `rows` are standardised and `targets` centred. The inputs in the mask `covariates` enter first;
    each later step adds the input that most decreases the residual sum of squares.
    """
    residual_inputs = rows.copy()  # Each column is kept orthogonal to the selected columns.
    selected: list[int] = []
    pending_covariates = np.flatnonzero(False if covariates is None else covariates).tolist()
    for count in counts:
        while pending_covariates or len(selected) < count:
            squared_norms = np.einsum("np,np->p", residual_inputs, residual_inputs)
            squared_norms[squared_norms < MIN_RESIDUAL_VARIANCE * len(rows)] = np.inf
            rss_decreases = np.square(targets.T @ residual_inputs).sum(axis=0) / squared_norms
            if pending_covariates:
                best = pending_covariates.pop()
            elif rss_decreases[best := int(rss_decreases.argmax())] == 0:
                break
            selected.append(best)
            direction = residual_inputs[:, best] / np.sqrt(squared_norms[best])
            residual_inputs -= np.outer(direction, direction @ residual_inputs)
        weights = np.zeros((rows.shape[1], targets.shape[1]))
        weights[selected] = np.linalg.lstsq(rows[:, selected], targets)[0]
        yield Dense(weights, np.zeros(targets.shape[1]))
