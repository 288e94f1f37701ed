"""PLS and the two sparse PLS methods as local models."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice, product
from numbers import Real

import numpy as np
from sklearn.preprocessing import normalize

from sparsedeploy.arrays import Array
from sparsedeploy.errors import require
from sparsedeploy.estimators.folds import is_within_one_standard_error
from sparsedeploy.estimators.pls.components import fit_le_cao, iterate_chun_keles, iterate_dense_pls
from sparsedeploy.estimators.pls.local import FoldFits, LocalModel, PathModel, find_first_minimum
from sparsedeploy.estimators.pls.moments import FoldMoments, invert_where

ETAS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
MAX_COMPONENTS = 20
# The reduced hyperparameter grids of the cluster search.
SEARCH_ETAS, SEARCH_COMPONENTS, SEARCH_KEEP_COUNTS = (0.5, 0.7, 0.85), 4, (10, 50)
SUPPORT_SIZE_TOLERANCE = 1.25  # Supports within this factor of the smallest are equally sparse.


def validate_etas(etas: Sequence[float]) -> tuple[float, ...]:
    require(np.ndim(etas) == 1 and len(etas) > 0, f"etas must be a non-empty list, not {etas!r}")
    for eta in etas:
        require(isinstance(eta, Real) and 0 <= eta < 1, f"eta must be in [0, 1), not {eta!r}")
    return tuple(map(float, etas))


@dataclass(frozen=True)
class ChunKeles(LocalModel):
    """Sparse PLS over `etas` and a range of component counts; `etas=(0,)` is dense PLS.

    Components are added until `n_iter_no_change` consecutive ones fail to decrease the out-of-fold
    error by the fraction `min_improvement`. `max_iter` limits the selection iteration for multiple
    responses. `sparsest` applies the one-standard-error rule to the support size.
    """

    etas: tuple[float, ...] = ETAS
    min_components: int = 1
    max_components: int = MAX_COMPONENTS
    n_iter_no_change: int | None = 3
    min_improvement: float = 0.01
    max_iter: int = 100
    sparsest: bool = False

    @property
    def needs_tuning(self) -> bool:
        return len(self.etas) > 1 or self.min_components < self.max_components

    def simplify_for_search(self) -> LocalModel:
        if not self.needs_tuning:
            return replace(self, max_iter=2)
        etas = self.etas if len(self.etas) <= 3 else SEARCH_ETAS
        max_components = min(self.max_components, SEARCH_COMPONENTS)
        model = ChunKeles(etas, 1, max_components, n_iter_no_change=1, min_improvement=0.02)
        return replace(model, max_iter=2, roles=self.roles)

    def compute_weights(self, X: Array, Y: Array, support: Array) -> Array:
        """Return orthonormal weights (features, components) of the fit that selected `support`.

        Each SIMPLS component adds a rank-1 term to the coefficients. The orthonormalised left
        factors of these terms are, for one response, the weights of NIPALS.
        """
        X, Y = self.remove_covariates(X, Y)
        weights = np.zeros((X.shape[1], self.max_components))
        columns = np.flatnonzero(support & X.any(axis=0))
        if len(columns) == 0:
            return weights
        moments = FoldMoments.from_data(X[:, columns], Y, None, None)
        path = iterate_dense_pls(moments, self.roles.select_columns(columns).blocks.values())
        coefs = [step.compute_coefs(moments, 0)[0] for step in islice(path, self.max_components)]
        terms = np.diff(coefs, axis=0, prepend=0)
        directions = terms[np.arange(len(terms)), :, np.linalg.norm(terms, axis=1).argmax(axis=1)]
        basis = np.linalg.qr(directions[directions.any(axis=1)][: len(X) - 1].T)[0]
        weights[columns, : basis.shape[1]] = basis
        return weights

    def _fit_folds(self, X: Array, Y: Array, weights: Array | None, fold: Array | None) -> FoldFits:
        """`errors` is (components, etas), with the etas from sparsest to densest."""
        moments = FoldMoments.from_data(X, Y, weights, fold)
        etas, blocks = sorted(self.etas, reverse=True), self.roles.blocks.values()
        if etas == [0]:
            path = iterate_dense_pls(moments, blocks)
        else:
            path = iterate_chun_keles(moments, etas, self.max_iter, blocks)
        steps, fold_errors, errors = [], [], []
        best_error, no_improvement_count = np.inf, 0
        for step in islice(path, self.min_components - 1, self.max_components):
            steps.append(step)
            fold_errors.append(moments.compute_held_out_errors(step.fitted).T)
            errors.append(fold_errors[-1].sum(axis=1))
            no_improvement_count += 1
            if errors[-1].min() < (1 - self.min_improvement) * best_error:
                best_error, no_improvement_count = errors[-1].min(), 0
            if no_improvement_count == self.n_iter_no_change:
                break
        best = find_first_minimum(np.array(errors))
        if self.sparsest and fold is not None:
            support_sizes = [np.count_nonzero(step.active, axis=(0, 2)) for step in steps]
            test_weights = (1 - moments.train) @ moments.ones**2
            best = _select_sparsest(np.array(fold_errors), np.array(support_sizes), test_weights)
        row, column = divmod(best, len(etas))
        coefs, n_components = steps[row].compute_coefs(moments, column), self.min_components + row
        selected = replace(
            self, etas=(etas[column],), min_components=n_components, max_components=n_components
        )
        return FoldFits(coefs, moments.compute_intercepts(coefs), selected, np.array(errors))


def _select_sparsest(fold_errors: Array, support_sizes: Array, test_weights: Array) -> int:
    """Return the flat index of the smallest support within one standard error of the best.

    `fold_errors` is the RSS (components, etas, folds) on test folds of weight `test_weights`.
    Supports within SUPPORT_SIZE_TOLERANCE tie, since a threshold between equally relevant variables
    is arbitrary. Ties go to the fewest components, then to the lowest eta.
    """
    totals = fold_errors.sum(axis=2, keepdims=True)
    size_correction = 1 / len(test_weights) - test_weights / test_weights.sum()
    balanced_errors = fold_errors + totals * size_correction  # As if the folds were of equal size.
    admissible = is_within_one_standard_error(balanced_errors.reshape(-1, len(test_weights)))
    admissible = admissible.reshape(support_sizes.shape)
    admissible.flat[find_first_minimum(totals)] = True
    admissible &= support_sizes <= SUPPORT_SIZE_TOLERANCE * support_sizes[admissible].min()
    row = int(admissible.any(axis=1).argmax())
    return row * support_sizes.shape[1] + int(np.flatnonzero(admissible[row])[-1])


KeepCounts = tuple[int, ...]


@dataclass(frozen=True)
class LeCao(PathModel):
    """Lê Cao's sparse PLS. A setting and `keep_y` hold one non-zero count per component."""

    settings: tuple[KeepCounts, ...]
    keep_y: KeepCounts | None = None

    @classmethod
    def from_grid(cls, keep_x: KeepCounts, max_components: int) -> LeCao:
        grid = product(range(1, max_components + 1), keep_x)
        return cls(tuple((keep_count,) * n_components for n_components, keep_count in grid))

    def simplify_for_search(self) -> LocalModel:
        reduced_settings = tuple(
            keep_counts
            for keep_counts in self.settings
            if len(keep_counts) <= 3 and keep_counts[0] in SEARCH_KEEP_COUNTS
        )
        return replace(self, settings=reduced_settings or self.settings)

    def compute_weights(self, X: Array, Y: Array, support: Array) -> Array:
        """Return the sparse unit weights (features, components) of the only setting."""
        X, Y = self.remove_covariates(X, Y)
        moments, (keep_x,) = FoldMoments.from_data(X, Y, None, None), self.settings
        X, Y = moments.standardize_inputs()[0], moments.y_centred[0].T
        weights = self._fit_setting(X, Y, keep_x)[1] * (support * np.sqrt(moments.x_precision)).T
        return normalize(weights, axis=0)

    def fit_path(self, X: Array, Y: Array, total_weight: float) -> Array:
        # Settings with the same first count are prefixes of the last such setting.
        longest = {keep_x[0]: keep_x for keep_x in self.settings}
        paths = {first: self._fit_setting(X, Y, keep_x)[0] for first, keep_x in longest.items()}
        return np.array([paths[keep_x[0]][len(keep_x) - 1] for keep_x in self.settings])

    def _fit_setting(self, X: Array, Y: Array, keep_x: KeepCounts) -> tuple[Array, Array]:
        norms, keep_y = np.linalg.norm(Y, axis=0), self.keep_y or (Y.shape[1],) * len(keep_x)
        Y = Y * invert_where(norms, norms > 0)
        coefs, weights = fit_le_cao(X, Y, keep_x, keep_y, self.roles.blocks.values())
        return coefs * norms, weights
