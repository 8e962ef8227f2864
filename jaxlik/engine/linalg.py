"""Linear algebra on a stack of small matrices (m, P, P), for NumPy and JAX arrays alike.

A member that fails gets NaN and leaves the others alone.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from jaxlik.engine.arrays import Array, namespace

_MOST_MATRICES = 2**16  # in one call to a GPU's library, which counts its workspace in 32 bits


def by_matrix(routine: Callable[..., Any], *stacks: Array) -> Any:
    """A library routine on each matrix of some JAX stacks.

    LAPACK gets one at a time. Given a batch it waits for XLA's other threads, for ever if they are waiting likewise.
    """
    if len(stacks[0]) == 1:
        return routine(*stacks)
    singly = lambda *stacks, size=None: jax.lax.map(lambda one: routine(*one), stacks, batch_size=size)
    batched = routine if len(stacks[0]) <= _MOST_MATRICES else partial(singly, size=_MOST_MATRICES)
    return jax.lax.platform_dependent(*stacks, cpu=singly, default=batched)


def eigh(matrix: Array) -> tuple[Array, Array]:
    """Eigenvalues, rising, and eigenvectors. NaN counts as 0, since NumPy would otherwise fail every member."""
    if namespace(matrix) is np:
        return np.linalg.eigh(np.nan_to_num(matrix))
    return by_matrix(jnp.linalg.eigh, jnp.nan_to_num(matrix))


def diagonal(matrix: Array) -> Array:
    """A matrix that is never formed is given as its diagonal alone."""
    return matrix if matrix.ndim == 2 else matrix.diagonal(axis1=1, axis2=2)


def transpose(matrix: Array) -> Array:
    return matrix.swapaxes(-1, -2)


def outer(left: Array, right: Array) -> Array:
    return left[:, :, None] * right[:, None, :]


def product(left: Array | None, right: Array | None) -> Array:
    """left @ right, where None is the identity."""
    if left is None or right is None:
        return right if left is None else left
    xp = namespace(left, right)
    if 0 < left.shape[2] <= (3 if xp is np else 6) and max(len(left), len(right)) >= 32:
        return sum(left[:, :, i, None] * right[:, None, i] for i in range(left.shape[2]))
    if xp is np:
        # NumPy hands a stack to BLAS only if each matrix is contiguous.
        left, right = (x if x.itemsize in x.strides[1:] else np.ascontiguousarray(x) for x in (left, right))
    return left @ right


def apply(matrix: Array | None, vector: Array) -> Array:
    """matrix @ vector for each member, where None is the identity."""
    if matrix is None:
        return vector
    if len(matrix) == 1:
        return vector @ matrix[0].T
    if namespace(matrix, vector) is np and matrix.strides[0] == matrix.itemsize:  # members vary fastest
        return np.einsum("ijm,jm->im", matrix.transpose(1, 2, 0), np.ascontiguousarray(vector.T)).T
    return product(matrix, vector[:, :, None])[:, :, 0]


def congruence(outside: Array | None, inside: Array) -> Array:
    """outside @ inside @ outsideᵀ, where None is the identity."""
    return inside if outside is None else product(product(outside, inside), transpose(outside))


def _is_unrolled(matrix: Array, most: int) -> bool:
    """Whether elimination across the members beats a library call for each."""
    members, size = matrix.shape[:2]
    return members >= 32 and size <= most if namespace(matrix) is np else size <= 5


def _stack(parts: list[Array]) -> Array:
    """Stack on a new last axis, with members varying fastest in memory."""
    return namespace(*parts).stack([part.T for part in parts]).T


def cholesky(matrix: Array) -> Array:
    """The lower factor. Its diagonal has a NaN or a 0 unless the matrix is positive definite."""
    xp = namespace(matrix)
    if not _is_unrolled(matrix, 5 if len(matrix) < 512 else 16):
        try:
            return np.linalg.cholesky(matrix) if xp is np else by_matrix(jnp.linalg.cholesky, matrix)
        except np.linalg.LinAlgError:
            if len(matrix) == 1:
                return np.full_like(matrix, np.nan)
    # Transposed, each entry is one contiguous run over the members.
    entries = np.ascontiguousarray(matrix.T) if xp is np else matrix.T
    columns: list[Array] = []
    for j in range(len(entries)):
        column = entries[j, j:]
        for k, earlier in enumerate(columns):
            column = column - earlier[j - k :] * earlier[j - k]
        columns.append(column / xp.sqrt(column[0]))
    zeros = xp.zeros_like(entries[0])
    return xp.concatenate([part for j, one in enumerate(columns) for part in (zeros[:j], one)]).reshape(entries.shape).T


def solve_lower(lower: Array, vector: Array, *, transposed: bool = False) -> Array:
    """Solve L x = vector, or Lᵀ x = vector, for vectors (m, P)."""
    if not _is_unrolled(lower, 48):
        if namespace(lower, vector) is jnp:
            solve = partial(solve_triangular, lower=True, trans=int(transposed))
            return by_matrix(solve, lower, vector[..., None])[..., 0]
        # Reversed, a lower triangle is an upper one, on which elimination never pivots.
        upper, side = (transpose(lower), slice(None)) if transposed else (lower[:, ::-1, ::-1], slice(None, None, -1))
        return _eliminate(np.linalg.solve, upper, vector[:, side, None])[:, side, 0]
    solved = []
    for j in range(lower.shape[1])[:: -1 if transposed else 1]:
        solved.append(vector[:, -1 if transposed else 0] / lower[:, j, j])
        if transposed:
            vector = vector[:, :-1] - lower[:, j, :j] * solved[-1][:, None]
        else:
            vector = vector[:, 1:] - lower[:, j + 1 :, j] * solved[-1][:, None]
    return _stack(solved[::-1] if transposed else solved)


def invert_lower(lower: Array) -> Array:
    """L⁻¹"""
    xp, identity = namespace(lower), np.eye(lower.shape[1])
    if not _is_unrolled(lower, 20):
        if xp is jnp:
            return by_matrix(partial(solve_triangular, lower=True), lower, jnp.broadcast_to(identity, lower.shape))
        # Elimination on an upper triangle never pivots, so zeros stay exact.
        return transpose(_eliminate(np.linalg.inv, transpose(lower)))
    lower = np.asfortranarray(lower) if xp is np else lower
    rows, rest = [], xp.zeros_like(lower) + identity
    for j in range(len(identity)):
        rows.append(rest[:, 0] / lower[:, j, j, None])
        rest = rest[:, 1:] - outer(lower[:, j + 1 :, j], rows[-1])
    return transpose(_stack(rows))


def _eliminate(routine: Callable[..., Array], triangle: np.ndarray, *right: np.ndarray) -> np.ndarray:
    try:
        return routine(triangle, *right)
    except np.linalg.LinAlgError:
        return routine(np.where((np.abs(diagonal(triangle)) > 0).all(axis=1)[:, None, None], triangle, np.nan), *right)


def equilibrate(matrix: Array, floor: Array = 0.0) -> tuple[Array, Array]:
    """The matrix scaled to a diagonal of ±1, and the scale D = max(√|diagonal|, floor)."""
    xp = namespace(matrix)
    scale = xp.maximum(xp.sqrt(xp.abs(diagonal(matrix))), floor)
    scale = xp.where(scale > 0, scale, 1.0)
    inverse = 1 / scale
    return matrix * inverse[:, :, None] * inverse[:, None, :], scale


def inverse_root(information: Array) -> Array:
    """R with R Rᵀ = information⁻¹."""
    scaled, scale = equilibrate(information)
    return transpose(invert_lower(cholesky(scaled))) / scale[:, :, None]


def pseudo_invert(upper: Array) -> Array:
    """The inverse of an upper triangle on its non-zero rows, and zero elsewhere."""
    is_alive = diagonal(upper) != 0
    both = outer(is_alive, is_alive)
    return transpose(invert_lower(transpose(namespace(upper).where(both, upper, np.eye(upper.shape[1]))))) * both
