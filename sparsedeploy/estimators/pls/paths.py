"""PLS paths: one linear layer for each number of components, from a single decomposition."""

from collections.abc import Collection, Sequence
from itertools import islice

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.pls.components import iterate_chun_keles, iterate_dense_pls
from sparsedeploy.estimators.pls.moments import FoldMoments
from sparsedeploy.estimators.pls.plsda import compose_layers, encode_indicators, fit_logistic_link
from sparsedeploy.network.layers import Dense


def fit_sparse_pls_path(
    X: Array, Y: Array, etas: Sequence[float], max_components: int, max_iter: int
) -> dict[tuple[float, int], Dense]:
    """Fit Chun and Keleş's sparse PLS for each `(eta, n_components)`."""
    moments = FoldMoments.from_data(X, Y, None, None)
    steps = islice(iterate_chun_keles(moments, etas, max_iter), max_components)
    return {
        (eta, n_components): step.build_layer(moments, index)
        for n_components, step in enumerate(steps, 1)
        for index, eta in enumerate(etas)
    }


def fit_plsda_path(
    X: Array, indicators: Array, weights: Array, extra_components: Collection[int]
) -> dict[int, Dense]:
    """Fit PLS-DA with a logistic link and `n_classes - 1 + extra` components, for each `extra`."""
    moments, layers = FoldMoments.from_data(X, encode_indicators(indicators), None, None), {}
    steps = islice(iterate_dense_pls(moments), indicators.shape[1] - 2, None)
    for extra, step in enumerate(islice(steps, max(extra_components) + 1)):
        if extra in extra_components:
            layer = step.build_layer(moments, 0)
            layers[extra] = compose_layers(layer, fit_logistic_link(layer(X), indicators, weights))
    return layers
