"""An active-set method for the exact minimum of a quadratic plus an L1 penalty.

Coordinate descent converges slowly on nearly collinear hidden units. An active-set method solves
for all non-zero coefficients jointly, so its iteration count does not depend on the condition
number. One Cholesky factor is updated as columns enter and leave. Explicit loops keep Numba's
compile time short.
"""

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.jit import make_jit_decorator

_jit = make_jit_decorator(nogil=True, fastmath={"reassoc", "contract"}, error_model="numpy")


def solve_lasso_quadratic(
    hessian: Array, gradient: Array, start: Array, costs: Array, *, positive: bool = False
) -> Array:
    """Minimise `gradient @ d + d @ hessian @ d / 2 + costs @ |x|` over x, with `d = x - start`."""
    x, size = start.copy(), len(start)
    work = np.empty((size, size)), np.empty(size, np.intp), np.sign(x), np.empty(size)
    _run_active_set(np.ascontiguousarray(hessian), gradient.copy(), x, costs, positive, *work)
    return x


@_jit
def _run_active_set(
    hessian: Array,
    gradient: Array,
    x: Array,
    costs: Array,
    positive: bool,
    factor: Array,
    active: Array,
    signs: Array,
    step: Array,
) -> None:
    """`factor[:n, :n]` is always the lower Cholesky factor of the Hessian on `active[:n]`."""
    size = len(x)
    n = size - size  # A literal 0 would make Numba compile each callee twice.
    for j in range(size):
        if signs[j] != 0:
            _append_cholesky_row(hessian, factor, active, n, j)
            n += 1
    for _ in range(20 * size + 20):  # Each pivot decreases the objective; only rounding can cycle.
        for i in range(n):
            step[i] = -gradient[active[i]] - costs[active[i]] * signs[active[i]]
        _solve_lower(factor, step, n)
        for i in range(n - 1, -1, -1):
            step[i] = solved = step[i] / factor[i, i]
            for k in range(i):
                step[k] -= solved * factor[i, k]

        length, leaving = 1.0, -1
        for i in range(n):
            j = active[i]
            if (x[j] + length * step[i]) * signs[j] < 0:
                length, leaving = -x[j] / step[i], i
        for i in range(n):
            j, move = active[i], length * step[i]
            x[j] += move
            for k in range(size):
                gradient[k] += move * hessian[j, k]
        if leaving >= 0:
            x[active[leaving]] = signs[active[leaving]] = 0.0
            _remove_cholesky_row(factor, active, n, leaving)
            n -= 1
            continue

        best_gain, entering = 0.0, -1
        for j in range(size):
            excess = (-gradient[j] if positive else abs(gradient[j])) - costs[j] * (1 + 1e-10)
            if signs[j] == 0 and excess > 0 and excess * excess > best_gain * hessian[j, j]:
                best_gain, entering = excess * excess / hessian[j, j], j
        if entering < 0:
            return
        signs[entering] = -1.0 if gradient[entering] > 0 else 1.0
        _append_cholesky_row(hessian, factor, active, n, entering)
        n += 1


@_jit
def _solve_lower(factor: Array, vector: Array, n: int) -> None:
    for i in range(n):
        total = vector[i]
        for k in range(i):
            total -= factor[i, k] * vector[k]
        vector[i] = total / factor[i, i]


@_jit
def _append_cholesky_row(hessian: Array, factor: Array, active: Array, n: int, j: int) -> None:
    row, pivot = factor[n], hessian[j, j]
    for i in range(n):
        row[i] = hessian[j, active[i]]
    _solve_lower(factor, row, n)
    for i in range(n):
        pivot -= row[i] * row[i]
    # A linearly dependent column gets a tiny pivot, hence a long step that ends when another column
    # leaves the active set.
    floor = 1e-14 * hessian[j, j]
    row[n], active[n] = (pivot if pivot > floor else floor) ** 0.5, j


@_jit
def _remove_cholesky_row(factor: Array, active: Array, n: int, position: int) -> None:
    """Delete row `position`, then restore the triangular form by Givens rotations."""
    for i in range(position, n - 1):
        active[i] = active[i + 1]
        for k in range(i + 2):
            factor[i, k] = factor[i + 1, k]
    for i in range(position, n - 1):
        radius = (factor[i, i] * factor[i, i] + factor[i, i + 1] * factor[i, i + 1]) ** 0.5
        cos, sin = factor[i, i] / radius, factor[i, i + 1] / radius
        for k in range(i, n - 1):
            left, right = factor[k, i], factor[k, i + 1]
            factor[k, i], factor[k, i + 1] = cos * left + sin * right, cos * right - sin * left
