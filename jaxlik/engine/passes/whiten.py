"""Orthonormal designs, so that neither the units nor the correlation of the columns matter to the solver."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jaxlik.engine import linalg
from jaxlik.engine.passes.likelihood import Tile
from jaxlik.engine.passes.rows import Rows, Sample, Tiling, cut_grid
from jaxlik.engine.runtime.threads import in_order

ALIASED = 1e-11  # a column with no more than this share outside the span of the earlier ones adds nothing
_UNRESOLVED = 1e-12  # a Gram matrix cannot resolve a squared share below this
_RESOLVED = 1e-6
_DISTINCT = 0.02
_SHARE = 4096  # rows
_OUTLYING = 100.0  # the mean square of a slab, where the share's is 1


def gram(slab: Tile, design: int) -> np.ndarray:
    """(entries or 1, p + 1, p): XᵀX over the rows in use, then their number."""
    x, in_use = slab.designs[design], slab.count > 0
    if len(x) < len(in_use):
        in_use = in_use.any(axis=0, keepdims=True)
    used = x if in_use.all() else x * in_use[:, None]
    counts = np.broadcast_to(in_use.sum(axis=1)[:, None, None], (len(x), 1, x.shape[1]))
    return np.concatenate([used @ linalg.transpose(x), counts], axis=1)


def whitened(sample: Sample, tiling: Tiling, *, is_masked: bool = False) -> tuple[Rows, list[np.ndarray]]:
    """The rows with each design X replaced by a well-conditioned W, and each R, where X = WR."""
    step = int(sample.lengths[0]) // max([_SHARE, *(64 * len(columns) for columns in sample.designs)])
    guesses: list[Any] = [None] * len(sample.designs)
    if step >= 3 and guesses and not (sample.is_ragged or is_masked):
        # A share of the rows conditions the whole as well, unless it leaves a doubt about rank, or misses outliers.
        share = sample.every(step | 1)
        (slab,) = cut_grid(share, int(share.lengths[0]))
        guesses = [_guess(gram(slab, design)) for design in range(len(guesses))]
    while True:
        transforms = [[] if one is None else [linalg.invert_lower(linalg.transpose(one))] for one in guesses]
        rows = Rows.of(sample, tiling, transforms)
        wrong = [design for design, one in enumerate(guesses) if one is not None and _has_outliers(rows, design)]
        if not wrong:
            return rows, [_whiten(rows, i, is_masked=is_masked) if x is None else x for i, x in enumerate(guesses)]
        del rows  # an outlier has spilt into the other columns, so they are cut again
        guesses = [None if design in wrong else one for design, one in enumerate(guesses)]


def _has_outliers(rows: Rows, design: int) -> bool:
    parts = [slab.designs[design] for slab in rows.slabs]
    squares = (map if len(parts) < 8 else in_order)(lambda x: np.vdot(x, x) / x.size, parts)
    return not all(square < _OUTLYING for square in squares)


def _guess(measured: np.ndarray) -> np.ndarray | None:
    """R from one `gram`, unless that leaves a doubt about rank."""
    scaled, scale = linalg.equilibrate(measured[:, :-1] / measured[:, -1:])
    lower = linalg.cholesky(scaled)
    return linalg.transpose(lower) * scale[:, None, :] if (linalg.diagonal(lower) ** 2 > _RESOLVED).all() else None


def _whiten(rows: Rows, design: int, *, is_masked: bool = False) -> np.ndarray:
    """Overwrite a design X with W, whose columns are orthogonal with mean square 1, and return R, where X = WR.

    If members will mask its columns and it is well conditioned, they are only made orthogonal to the first, and scaled.
    A mask on X is then the same mask on W.
    """

    def transform(matrix: np.ndarray) -> None:
        matrix = np.ascontiguousarray(matrix if len(matrix) == 1 else matrix[rows.source_of_entry])
        multiply = lambda slab: np.copyto(slab.designs[design], matrix @ slab.designs[design])
        list((map if rows.thinned() is None else in_order)(multiply, rows.slabs))

    upper = triangle(lambda: rows.by_source(partial(gram, design=design)), transform)
    if not is_masked:
        return upper
    rest = np.sqrt((upper[:, 1:] ** 2).sum(axis=1))
    if not (linalg.diagonal(upper)[:, 1:] ** 2 > _DISTINCT * rest[:, 1:] ** 2).all() or not upper[:, 0, 0].all():
        return upper
    simple = rest[:, None] * np.eye(upper.shape[1])
    simple[:, 0] = upper[:, 0]
    transform(linalg.transpose(upper @ pseudo_invert(simple)))
    return simple


def triangle(measure: Callable[[], np.ndarray], transform: Callable[[np.ndarray], None]) -> np.ndarray:
    """R of the QR factorisation, (sources or 1, p, p), by Cholesky factors of the Gram matrix, repeated until exact.

    `measure` gives the current design's `gram`, and `transform(A)` replaces it by X Aᵀ. A well-conditioned design
    takes one round. An aliased column becomes zero, and so does its row of R.
    """
    upper = norms = None
    for _ in range(5):
        measured = measure()
        moments = measured[:, :-1] / np.maximum(measured[:, -1:], 1)
        scaled, scale = linalg.equilibrate(np.where(np.isfinite(moments), moments, 0.0))
        norms = scale if norms is None else norms
        size = scale / norms * (1.0 if upper is None else linalg.diagonal(upper))
        lower, is_dead = _factor(scaled, size)
        pivots = linalg.diagonal(lower)
        transform(linalg.invert_lower(lower) / scale[:, None, :] * ~is_dead[:, :, None])
        upper = linalg.product(linalg.transpose(lower) * scale[:, None, :] * ~is_dead[:, :, None], upper)
        if (is_dead | (pivots**2 > _RESOLVED)).all():
            break
    return upper  # type: ignore[return-value]


def _factor(scaled: np.ndarray, size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A Cholesky factor that passes over unresolved pivots. `size` is each column's share of its first norm."""
    lower = linalg.cholesky(scaled)
    pivots = linalg.diagonal(lower)
    is_dead = np.zeros(size.shape, bool)
    hard = np.flatnonzero(~((pivots**2 > _UNRESOLVED) & (pivots * size > ALIASED)).all(axis=1))
    if len(hard):
        lower, rest, redone = lower.copy(), scaled[hard], np.zeros_like(scaled[hard])
        for j in range(scaled.shape[1]):
            column = rest[:, j:, j] - (redone[:, j:, :j] @ redone[:, j, :j, None])[..., 0]
            pivot = np.sqrt(np.maximum(column[:, 0], _UNRESOLVED))
            is_dead[hard, j] = (pivot * size[hard, j] <= ALIASED) | (rest[:, j, j] == 0)
            redone[:, j:, j] = column / pivot[:, None] * ((column[:, 0] > _UNRESOLVED) & ~is_dead[hard, j])[:, None]
            redone[:, j, j] = pivot
        lower[hard] = redone
    return lower, is_dead


def orthonormalise(columns: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Q and upper triangular U with `columns` = QU in the `wanted` columns, (m, P), taken in order.

    A column that is unwanted or aliased is zero in Q, and so is its row of U.
    """
    members, size = wanted.shape
    basis, upper = np.zeros((size, size, members)), np.zeros((size, size, members))
    for j in range(size):
        vector = columns[:, :, j].T * wanted[:, j]
        norm = np.sqrt((vector * vector).sum(axis=0))
        length = norm
        for _ in range(2):
            shares = np.einsum("kim,im->km", basis[:j], vector)
            vector = vector - np.einsum("kim,km->im", basis[:j], shares)
            upper[j, :j] += shares
            before, length = length, np.sqrt((vector * vector).sum(axis=0))
            if (length >= before / 8).all():  # otherwise cancellation has left a trace of the earlier columns
                break
        is_new = length > ALIASED * norm
        upper[j, j] = length * is_new
        basis[j] = vector * (is_new / np.where(is_new, length, 1.0))
    return np.ascontiguousarray(basis.T), upper.T


def pseudo_invert(upper: np.ndarray) -> np.ndarray:
    """The inverse of an upper triangle on its non-zero rows, and zero elsewhere."""
    is_alive = linalg.diagonal(upper) != 0
    both = linalg.outer(is_alive, is_alive)
    whole = np.where(both, upper, np.eye(upper.shape[1]))
    return linalg.transpose(linalg.invert_lower(linalg.transpose(whole))) * both
