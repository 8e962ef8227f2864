"""Starting a density on some of the rows. Arrays are (members, rows), NumPy's or JAX's."""

import jax
import numpy as np

from jaxlik.engine.arrays import Array, namespace
from jaxlik.model.wrappers.part import Part, Values


def trend(part: Part, y: Array, values: Values) -> Array:
    """The part of y that the covariates explain, by least squares."""
    xp = namespace(y)
    if part.trend is None or "regress" not in values:
        return xp.zeros(y.shape)
    return xp.broadcast_to(values["regress"](part.trend, y.astype(float)), y.shape)


def ranks(values: Array) -> Array:
    """Each row's place in its member's order, from 0. Ties keep the order of the rows."""
    return values.argsort(axis=1, stable=True).argsort(axis=1)


def start_on(part: Part, keep: Array, order: Array, y: Array, values: Values) -> dict[str, Array]:
    """The part's start if only the rows in `keep` were seen.

    `regress` needs every row, so each takes the data of the kept row that has the same rank in `order`. That preserves
    the distribution of the kept responses, and their trend if `order` follows it.
    """
    xp = namespace(y)
    keep = keep | ~keep.any(axis=1, keepdims=True)
    rows = keep.shape[1]

    def donors() -> Array:
        kept = xp.argsort(xp.where(keep, order, np.inf), axis=1, stable=True)
        return xp.take_along_axis(kept, ranks(order) * keep.sum(axis=1, keepdims=True) // rows, axis=1)

    donor = donors() if xp is np else jax.lax.cond(keep.all(), lambda: xp.indices(keep.shape)[1], donors)

    def borrowed(column: Array) -> Array:
        if np.ndim(column) < 2 or np.shape(column)[1] != rows:
            return column
        return xp.broadcast_to(column, keep.shape + column.shape[2:])[xp.arange(len(keep))[:, None], donor]

    return part.start(borrowed(y), {name: borrowed(column) for name, column in values.items()})
