"""Estimates of the variance of the summed score, from the scores of rows or clusters. All are sums, not means."""

import numpy as np

from jaxlik.engine.arrays import Array, namespace
from jaxlik.engine.linalg import equilibrate, transpose


def independent_parts(values: Array, count: Array, cluster: np.ndarray | None, lags: int | None) -> Array:
    """(m, ·, ...) parts whose outer products sum to the meat, from the (m, n, ...) values of one copy of each row.

    `count` and the codes in `cluster` are (m or 1, n). Values must be finite even where the count is 0. Rows of padding
    at the end only add parts that are 0. Without `cluster` it can be traced.
    """
    xp = namespace(values, count)
    if cluster is not None:
        sums, counts = (_by_cluster(one, cluster) for one in (_times(values, count), count))
        return cluster_parts(sums, (counts > 0).sum(axis=1))
    values = _times(values, xp.sqrt(count))
    if not lags:
        return values
    # A Bartlett window is a box convolved with itself, so Newey and West's (1987) estimate is the outer product of the
    # sums over every run of lags + 1 rows. Rows that do not count go last, which closes the gaps that they leave.
    member, rows, used = xp.arange(len(values))[:, None], values.shape[1], (count > 0).sum(axis=1, keepdims=True)
    closed = values[member, xp.argsort(count == 0, axis=1, stable=True)]
    running = xp.concatenate([xp.zeros_like(values[:, :1]), xp.cumsum(closed, axis=1)], axis=1)
    ends, reach = xp.arange(1, rows + min(lags, rows) + 1), xp.minimum(lags, used)
    sums = running[:, xp.minimum(ends, rows)] - running[member, xp.clip(ends - reach - 1, 0, rows)]
    # With more lags than rows, many runs hold every row. One of them stands for those that are left out.
    return _times(sums, xp.sqrt((1 + (lags - reach) * (ends == used)) / (lags + 1)))


def cluster_parts(sums: Array, clusters: Array) -> Array:
    """The (m, ·, ...) sums of each member's G `clusters`, (m,), times √(G/(G − 1)). It can be traced."""
    return _times(sums, namespace(sums, clusters).sqrt(clusters / (clusters - 1)))


def _times(values: Array, factor: Array) -> Array:
    """`factor` has the leading axes of `values`."""
    return values * factor.reshape(factor.shape + (1,) * (values.ndim - factor.ndim))


def _by_cluster(values: np.ndarray, cluster: np.ndarray) -> np.ndarray:
    members, width, size = max(len(values), len(cluster)), int(cluster.max()) + 1, values[0, 0].size
    cells = ((np.arange(members)[:, None] * width + cluster) * size)[..., None] + np.arange(size)
    flat = np.broadcast_to(values, (members, *values.shape[1:])).ravel()
    return np.bincount(cells.ravel(), flat, members * width * size).reshape(members, width, *values.shape[2:])


def whitener(covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """W, with W V Wᵀ the identity in as many last rows as V has rank, and 0 in the others; and that rank."""
    scaled, scale = equilibrate(np.nan_to_num(covariance, posinf=0.0, neginf=0.0))
    values, axes = np.linalg.eigh(scaled)
    is_kept = values > 1e-11 * np.maximum(values[:, -1:], 1e-3)
    inverse = is_kept / np.sqrt(np.where(is_kept, values, 1.0))
    return transpose(axes) * inverse[:, :, None] / scale[:, None, :], is_kept.sum(axis=1)
