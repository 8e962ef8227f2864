"""A small matrix for each of many rows.

Up to 3 × 3 it is a NumPy table of objects, each an array over the rows, so that a compiler sees only elementwise work.
A larger one stays a stack, (..., q, r). `@`, `swapaxes` and sums over the last axes mean the same for both.
"""

from collections.abc import Callable
from functools import reduce
from itertools import combinations
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxlik.engine import linalg
from jaxlik.engine.arrays import Array, loop, namespace
from jaxlik.engine.special.vectorised import together

Matrix = Any
_LARGEST = 3
_SWEEPS = 4  # the error is squared, or better, by each


def unstacked(stack: Array) -> Matrix:
    return stack if stack.shape[-2] > _LARGEST else _table(stack.shape[-2:], lambda i, j: stack[..., i, j])


def _table(shape: tuple[int, ...], entry: Callable[[int, int], Array]) -> Matrix:
    return np.frompyfunc(lambda i, j: entry(int(i), int(j)), 2, 1)(*np.indices(shape))


def stacked(matrix: Matrix) -> Array:
    if matrix.dtype != object:
        return matrix
    xp = namespace(*matrix.flat)
    entries = xp.stack(xp.broadcast_arrays(*matrix.flat), axis=-1)
    return entries.reshape(entries.shape[:-1] + matrix.shape)


def each(function: Callable[..., Array], *matrices: Matrix) -> Matrix:
    """An elementwise function of matrices."""
    return (np.frompyfunc(function, len(matrices), 1) if matrices[0].dtype == object else function)(*matrices)


def largest(matrix: Matrix) -> Array:
    """Each matrix's largest entry."""
    return reduce(namespace(*matrix.flat).maximum, matrix.flat) if matrix.dtype == object else matrix.max(axis=(-2, -1))


def cholesky(matrix: Matrix) -> Matrix:
    """The lower factor of a matrix that may be singular."""
    size = matrix.shape[-1]
    if matrix.dtype != object:
        flat = matrix.reshape(-1, size, size)
        return linalg.cholesky(flat * (1 + 1e-12 * np.eye(size)) + 1e-200 * np.eye(size)).reshape(matrix.shape)
    lower = np.zeros_like(matrix)
    for j in range(size):
        column = matrix[j:, j] - lower[j:, :j] @ lower[j, :j]
        lower[j, j] = (column[0] + 1e-12 * matrix[j, j] + 1e-200) ** 0.5
        for i in range(j + 1, size):
            lower[i, j] = column[i - j] / lower[j, j]
    return lower


def eigen(matrix: Matrix) -> tuple[Matrix, Matrix]:
    """The eigenvalues as a column, and the eigenvectors as columns. For a table, by Jacobi's rotations."""
    if matrix.dtype != object:
        values, vectors = linalg.eigh(matrix.reshape(-1, *matrix.shape[-2:]))
        return values.reshape(*matrix.shape[:-1], 1), vectors.reshape(matrix.shape)
    size, xp = len(matrix), namespace(*matrix.flat)
    entries = {(i, j): matrix[i, j] for i in range(size) for j in range(i, size)}
    axes = {(i, j): xp.full_like(matrix[0, 0], i == j) for i in range(size) for j in range(size)}
    if size == _LARGEST:
        sweep = lambda state: (state[0] + 1, *_sweep(state[1], state[2], size))
        _, entries, axes = loop(lambda state: state[0] < _SWEEPS, sweep, (0, entries, axes))
    else:
        entries, axes = _sweep(entries, axes, size)
    return _table((size, 1), lambda i, _: entries[i, i]), _table(matrix.shape, lambda i, j: axes[i, j])


def _sweep(entries: dict, axes: dict, size: int) -> tuple[dict, dict]:
    """Rotate each entry above the diagonal to 0, in turn."""
    entries, axes, xp = dict(entries), dict(axes), namespace(entries[0, 0])
    for p, q in combinations(range(size), 2):
        gap, cross = (entries[q, q] - entries[p, p]) / 2, entries[p, q]
        tangent = cross / (gap + xp.where(gap < 0, -1.0, 1.0) * (xp.sqrt(gap * gap + cross * cross) + 1e-150))
        cosine = 1 / xp.sqrt(1 + tangent * tangent)
        entries[p, p], entries[q, q] = entries[p, p] - tangent * cross, entries[q, q] + tangent * cross
        entries[p, q] = xp.zeros_like(cross)
        turned = [(axes, (i, p), (i, q)) for i in range(size)]
        turned += [(entries, (min(i, p), max(i, p)), (min(i, q), max(i, q))) for i in range(size) if i not in (p, q)]
        for table, a, b in turned:
            table[a], table[b] = cosine * (table[a] - tangent * table[b]), cosine * (table[b] + tangent * table[a])
    if xp is jnp and size == _LARGEST:
        joined = iter(together([*entries.values(), *axes.values()]))
        return dict(zip(entries, joined)), dict(zip(axes, joined))
    return entries, axes
