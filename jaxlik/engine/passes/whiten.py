"""Orthonormal designs, so that neither the units nor the correlation of the columns matter to the solver."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jaxlik.engine import linalg
from jaxlik.engine.arrays import Array, loop, namespace, put, updated, zeros
from jaxlik.engine.passes.likelihood import Tile
from jaxlik.engine.passes.rows import Rows, Transforms
from jaxlik.engine.runtime.threads import in_order

ALIASED = 1e-11  # a column with no more than this share outside the span of the earlier ones adds nothing
_UNRESOLVED = 1e-12  # a Gram matrix cannot resolve a squared share below this
_RESOLVED = 1e-6
_DISTINCT = 0.02
_OUTLYING = 100.0  # the mean square of a slab, where the share's is 1


def whitened(
    cut: Callable[[Transforms], Rows], designs: int, share: Rows | None = None, *, is_masked: bool = False
) -> tuple[Rows, list[Array]]:
    """The rows with each design X replaced by a well-conditioned W = X Aᵀ, and each R, where X = WR.

    `cut` makes the rows, given each A that is known already. A `share` of the rows conditions the whole as well, unless
    it leaves a doubt about rank, or misses outliers.
    """
    found: list[Any] = [None if share is None else _triangle(share, design) for design in range(designs)]
    found = [one if one is not None and linalg.diagonal(one[1]).all() else None for one in found]
    rows = cut([one and one[0] for one in found])
    if wrong := [i for i, one in enumerate(found) if one and not rows.is_streamed and _has_outliers(rows, i)]:
        del rows  # an outlier has spilt into the other columns, so they are cut again
        found = [None if design in wrong else one for design, one in enumerate(found)]
        rows = cut([one and one[0] for one in found])
    for design in (design for design, one in enumerate(found) if one is None):
        found[design] = _triangle(rows, design)
        found[design] = _for_masks(*found[design]) if is_masked else found[design]
        rows = cut([x and x[0] for x in found]) if rows.is_streamed else _transformed(rows, design, found[design][0])
    return rows, [upper for _, upper in found]


def _has_outliers(rows: Rows, design: int) -> bool:
    parts = [slab.designs[design] for slab in rows.slabs]
    squares = (map if len(parts) < 8 else in_order)(lambda x: np.vdot(x, x) / x.size, parts)
    return not all(square < _OUTLYING for square in squares)


def _transformed(rows: Rows, design: int, matrix: Array) -> Rows:
    matrix = rows.by_entry(matrix)
    if rows.is_on_device:
        designs = tuple(matrix @ one if i == design else one for i, one in enumerate(rows.slabs.designs))
        return replace(rows, slabs=rows.slabs._replace(designs=designs))
    matrix = np.ascontiguousarray(matrix)
    multiply = lambda slab: np.copyto(slab.designs[design], matrix @ slab.designs[design])
    list((in_order if rows.has_thinned else map)(multiply, rows.slabs))
    return rows


def _gram(design: int, matrix: Array | None, slab: Tile) -> Array:
    """(entries or 1, p + 1, p): XᵀX over the rows in use, then their number."""
    x, in_use, xp = linalg.product(matrix, slab.designs[design]), slab.count > 0, namespace(slab.count)
    if len(x) < len(in_use):
        in_use = in_use.any(axis=0, keepdims=True)
    used = x if xp is np and in_use.all() else x * in_use[:, None]
    counts = xp.broadcast_to(in_use.sum(axis=1)[:, None, None], (len(x), 1, x.shape[1]))
    return xp.concatenate([used @ linalg.transpose(x), counts], axis=1)


def _triangle(rows: Rows, design: int) -> tuple[Array, Array]:
    """A, and R of the QR factorisation, each (sources or 1, p, p), by Cholesky factors repeated until exact.

    A well-conditioned design takes one round. An aliased column becomes zero, and so does its row of R.
    """

    def refined(carry: tuple) -> tuple:
        rounds, matrix, upper, norms, _ = carry
        measured = rows.by_source(partial(_gram, design, None if matrix is None else rows.by_entry(matrix)))
        xp = namespace(measured)
        moments = measured[:, :-1] / xp.maximum(measured[:, -1:], 1)
        scaled, scale = linalg.equilibrate(xp.where(xp.isfinite(moments), moments, 0.0))
        norms = scale if norms is None else norms
        lower, is_dead = _factor(scaled, scale / norms * (1.0 if upper is None else linalg.diagonal(upper)))
        matrix = linalg.product(linalg.invert_lower(lower) / scale[:, None, :] * ~is_dead[:, :, None], matrix)
        upper = linalg.product(linalg.transpose(lower) * scale[:, None, :] * ~is_dead[:, :, None], upper)
        return rounds + 1, matrix, upper, norms, (is_dead | (linalg.diagonal(lower) ** 2 > _RESOLVED)).all()

    return loop(lambda carry: (carry[0] < 5) & ~carry[-1], refined, refined((0, None, None, None, False)))[1:3]


def _for_masks(matrix: Array, upper: Array) -> tuple[Array, Array]:
    """Well-conditioned columns are only made orthogonal to the first, and scaled. A mask on X is then one on W."""
    xp, identity = namespace(upper), np.eye(upper.shape[1])
    rest = xp.sqrt((upper[:, 1:] ** 2).sum(axis=1))
    is_fit = (linalg.diagonal(upper)[:, 1:] ** 2 > _DISTINCT * rest[:, 1:] ** 2).all() & (upper[:, 0, 0] != 0).all()
    simple = xp.where(identity[0, :, None] > 0, upper, rest[:, None] * identity)
    return xp.where(is_fit, linalg.transpose(linalg.pseudo_invert(simple)), matrix), xp.where(is_fit, simple, upper)


def _factor(scaled: Array, size: Array) -> tuple[Array, Array]:
    """A Cholesky factor that passes over unresolved pivots. `size` is each column's share of its first norm."""
    lower, order = linalg.cholesky(scaled), np.arange(scaled.shape[1])
    xp, pivots = namespace(scaled), linalg.diagonal(lower)

    def by_columns(current: tuple, _: Array, scaled: Array, size: Array) -> tuple:
        def one(carry: tuple) -> tuple:
            j, lower, is_dead = carry
            column = (scaled[:, :, j] - linalg.apply(lower, lower[:, j])) * (order >= j)
            pivot = xp.sqrt(xp.maximum(column[:, j], _UNRESOLVED))
            is_lost = (pivot * size[:, j] <= ALIASED) | (scaled[:, j, j] == 0)
            column = column / pivot[:, None] * ((column[:, j] > _UNRESOLVED) & ~is_lost)[:, None]
            column = xp.where(order == j, pivot[:, None], column)
            return j + 1, put(lower, (..., j), column), put(is_dead, (..., j), is_lost)

        return loop(lambda carry: carry[0] < len(order), one, (0, *map(xp.zeros_like, current)))[1:]

    is_hard = ~((pivots**2 > _UNRESOLVED) & (pivots * size > ALIASED)).all(axis=1)
    return updated(is_hard, by_columns, (lower, zeros(lower, len(order), dtype=bool)), scaled, size)


def orthonormalise(columns: Array, wanted: Array) -> tuple[Array, Array]:
    """Q and upper triangular U with `columns` = QU in the `wanted` columns, (m, P), taken in order.

    A column that is unwanted or aliased is zero in Q, and so is its row of U.
    """
    xp, (members, size) = namespace(columns, wanted), wanted.shape

    def one(carry: tuple) -> tuple:
        j, basis, upper = carry
        earlier = slice(j if xp is np else size)  # the later ones are still zero
        vector, total = columns[:, :, j].T * wanted[:, j], 0.0
        length = norm = xp.sqrt((vector * vector).sum(axis=0))
        for _ in range(2):
            shares = xp.einsum("kim,im->km", basis[earlier], vector)
            vector, total = vector - xp.einsum("kim,km->im", basis[earlier], shares), total + shares
            before, length = length, xp.sqrt((vector * vector).sum(axis=0))
            if xp is np and (length >= before / 8).all():  # otherwise cancellation has left a trace of the others
                break
        is_new = length > ALIASED * norm
        upper = put(put(upper, (j, earlier), total), (j, j), length * is_new)
        return j + 1, put(basis, j, vector * (is_new / xp.where(is_new, length, 1.0))), upper

    blank = xp.zeros((size, size, members)), xp.zeros((size, size, members))
    _, basis, upper = loop(lambda carry: carry[0] < size, one, (0, *blank))
    return np.ascontiguousarray(basis.T) if xp is np else basis.T, upper.T
