"""The PLS algorithms: SIMPLS, and the sparse PLS of Chun and Keleş and of Lê Cao."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.pls.moments import FoldMoments, invert_where
from sparsedeploy.network.layers import Dense

# A residual covariance below this fraction of the initial one means that the rank is exhausted.
RANK_TOLERANCE = 1e-14


@dataclass(frozen=True, eq=False)
class PLSBatch:
    """A batch of PLS models in dual form, with (folds, settings) as the leading axes."""

    active: Array  # (..., features) each variable's weight, or 0 if it is not selected
    dual: Array  # (..., responses, rows); the coefficients are X'dual / variance
    fitted: Array  # (..., responses, rows) centred predictions, of held-out rows too

    def compute_coefs(self, moments: FoldMoments, setting: int) -> Array:
        """Return one setting's coefficients, of shape (folds, features, responses)."""
        metric = self.active[:, setting] * moments.x_precision
        return (moments.compute_covariances(self.dual[:, setting]) * metric[:, None]).mT

    def build_layer(self, moments: FoldMoments, setting: int) -> Dense:
        """Return one setting's model, fitted on the first training set."""
        coefs = self.compute_coefs(moments, setting)
        return Dense(coefs[0], moments.compute_intercepts(coefs)[0])


def iterate_simpls(moments: FoldMoments, active: Array) -> Iterator[PLSBatch]:
    """Yield SIMPLS with 1, 2, ... components. Components beyond the rank change nothing.

    A feature-space vector `X'u` is stored as `u` concatenated with its image `XX'u`. A component
    then costs two matrix products for the whole batch, and all other work is linear in the rows.
    """
    n = len(moments.X)
    train = moments.train[:, None, None]
    metric = (active * moments.x_precision[:, None])[:, :, None]

    def append_image(u: Array) -> Array:
        direction = moments.compute_covariances(u)
        needs_broadcast = u.shape[1] < metric.shape[1]  # Otherwise multiply in place.
        direction = np.multiply(direction, metric, None if needs_broadcast else direction)
        image = moments.compute_scores(direction)
        pair = np.empty((*image.shape[:-1], 2 * n))
        pair[..., :n], pair[..., n:] = u, image
        return pair

    def compute_inner_product(a: Array, b: Array) -> Array:
        return a[..., :n] @ b[..., n:].mT

    Y = moments.y_centred[:, None] * train
    S = append_image(Y)
    tolerance = RANK_TOLERANCE * np.sqrt(_sum_squares(Y) * _sum_squares(S[..., n:] * train))
    within_rank = np.ones(tolerance.shape, dtype=bool)
    model = np.zeros_like(S)
    loadings = S[:, :, :0]
    while True:
        r = S
        if S.shape[2] > 1:
            r = np.linalg.eigh(compute_inner_product(S, S))[1][..., -1:].mT @ S
        within_rank &= compute_inner_product(r, r) > tolerance
        t = r[..., n:] * train
        model = model + ((Y - model[..., n:]) @ t.mT * invert_where(t @ t.mT, within_rank)) * r
        yield PLSBatch(active, model[..., :n], model[..., n:])
        v = append_image(t)
        v -= compute_inner_product(v, loadings) @ loadings
        norm = compute_inner_product(v, v)
        within_rank &= norm > 0
        v *= np.sqrt(invert_where(norm, within_rank))
        S -= compute_inner_product(S, v) * v
        loadings = np.concatenate([loadings, v], axis=2)


def iterate_dense_pls(moments: FoldMoments, blocks: Collection[Array] = ()) -> Iterator[PLSBatch]:
    """Yield SIMPLS on all non-constant variables."""
    return iterate_simpls(moments, compute_block_weights(moments.x_precision[:, None] > 0, blocks))


def _sum_squares(values: Array) -> Array:
    return np.square(values).sum(axis=(2, 3), keepdims=True)


def compute_block_weights(active: Array, blocks: Collection[Array]) -> Array:
    """Return weights that give each block's selected variables the same total variance."""
    if not blocks:
        return active
    weights = np.zeros(active.shape)
    for block in blocks:
        block_active = active[..., block]
        weights[..., block] = block_active / np.maximum(block_active.sum(axis=-1, keepdims=True), 1)
    return weights


def iterate_chun_keles(
    moments: FoldMoments, etas: Sequence[float], max_iter: int, blocks: Collection[Array] = ()
) -> Iterator[PLSBatch]:
    """Yield Chun and Keleş's sparse PLS with 1, 2, ... components, for all folds and etas.

    Each step adds the variables that covary most with the residuals, then refits SIMPLS. With
    `blocks`, the threshold is relative to the maximum within each block.
    """
    scale = np.sqrt(moments.x_precision)[:, None, None]
    eta = np.array(etas)[:, None]
    active = np.zeros((len(moments.train), len(eta), moments.X.shape[1]), dtype=bool)
    residuals = Y = moments.y_centred[:, None]
    for n_components in count(1):
        Z = moments.compute_covariances(residuals * moments.train[:, None, None])
        Z *= scale
        active = active.copy()
        for block in _list_blocks(blocks):
            scores = _compute_selection_scores(Z[..., block], eta, max_iter)
            active[..., block] |= scores > eta * scores.max(axis=2, keepdims=True)
        path = iterate_simpls(moments, compute_block_weights(active, blocks))
        step = next(islice(path, n_components - 1, None))
        residuals = Y - step.fitted
        yield step


def _list_blocks(blocks: Collection[Array]) -> Sequence[Array | slice]:
    """Return the non-empty block masks or, without blocks, one slice of all variables."""
    masks: list[Array | slice] = [mask for mask in blocks if mask.any()]
    return masks or [slice(None)]


def _compute_selection_scores(Z: Array, eta: Array, max_iter: int) -> Array:
    """Return |Z| for one response; otherwise |c| before thresholding, with `c = T(M unit(Mc))`.

    T is the soft threshold. `M = Z'Z` is (features, features), and is never formed.
    """
    if Z.shape[2] == 1:
        return np.abs(Z[:, :, 0])
    gram = Z @ Z.mT
    projection = Z.sum(axis=3, keepdims=True)  # Zc, from a constant c
    previous = 0
    for _ in range(max_iter):
        combination = gram @ projection
        norm = np.linalg.norm(combination, axis=2, keepdims=True)
        combination *= invert_where(norm, norm > 0)
        c = (combination.mT @ Z)[:, :, 0]
        selection_scores = np.abs(c)
        if np.abs(combination - previous).max() < 1e-7:
            break
        threshold = eta * selection_scores.max(axis=2, keepdims=True)
        projection, previous = Z @ (c - c.clip(-threshold, threshold))[..., None], combination
    return selection_scores


def fit_le_cao(
    X: Array, Y: Array, keep_x: Sequence[int], keep_y: Sequence[int], blocks: Collection[Array] = ()
) -> tuple[Array, Array]:
    """Return the coefficients (components, features, responses) and weights (features, components)
    of Lê Cao's sparse PLS, for centred X and Y.

    Component h is the leading singular pair of X'Y, soft-thresholded to `keep_x[h]` variables per
    block and `keep_y[h]` responses, followed by deflation. Without thresholding this is NIPALS.
    """
    coefs = np.zeros((len(keep_x), X.shape[1], Y.shape[1]))
    scores = np.zeros((len(keep_x), len(X)))
    weights, rotations = np.zeros((2, *coefs.shape[:2]))
    tolerance = 1e-12 * np.linalg.norm(X) * np.linalg.norm(Y)
    for h, keep_counts in enumerate(zip(keep_x, keep_y, strict=True)):
        covariances = X.T @ Y  # Y is orthogonal to the earlier scores, so X needs no deflation
        if np.linalg.norm(covariances) <= tolerance:
            break
        weights[h] = u = _compute_sparse_singular_vector(covariances, *keep_counts, blocks)
        t = X @ u
        inner_products = scores @ t
        t, rotation = t - inner_products @ scores, u - inner_products @ rotations
        norm = np.linalg.norm(t)
        scores[h], rotations[h] = t / norm, rotation / norm
        loading = scores[h] @ Y
        coefs[h:] += np.outer(rotations[h], loading)
        Y = Y - np.outer(scores[h], loading)
    return coefs, weights.T


def _compute_sparse_singular_vector(
    M: Array, keep_x: int, keep_y: int, blocks: Collection[Array]
) -> Array:
    if M.shape[1] == 1:
        return _sparsify_direction(M[:, 0], keep_x, blocks)
    v = np.linalg.eigh(M.T @ M)[1][:, -1]
    u = _sparsify_direction(M @ v, len(M))
    for _ in range(101):  # The iteration limit and tolerance of mixOmics.
        old_u, old_v = u, v
        u = _sparsify_direction(M @ v, keep_x, blocks)
        v = _sparsify_direction(u @ M, keep_y)
        if max(np.sum((u - old_u) ** 2), np.sum((v - old_v) ** 2)) < 1e-6:
            break
    return u


def _sparsify_direction(z: Array, keep_count: int, blocks: Collection[Array] = ()) -> Array:
    """Soft-threshold z to at most `keep_count` entries per block, and normalise it."""
    z = z.copy()
    for block in _list_blocks(blocks):
        z[block] = _apply_soft_threshold(z[block], keep_count)
    z *= compute_block_weights(z != 0, blocks)
    return z / np.linalg.norm(z)


def _apply_soft_threshold(z: Array, keep_count: int) -> Array:
    if keep_count >= len(z):
        return z
    magnitudes = np.abs(z)
    threshold = np.partition(magnitudes, -keep_count - 1)[-keep_count - 1]
    if threshold < magnitudes.max():
        return z - z.clip(-threshold, threshold)
    # Duplicated columns tie for the maximum, and thresholding would remove them all.
    return np.where(np.arange(len(z)) == magnitudes.argmax(), z, 0)
