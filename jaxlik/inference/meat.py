"""Estimates of the variance of the summed score, from the scores of rows or clusters. All are sums, not means."""

import numpy as np

from jaxlik.engine.linalg import equilibrate, transpose


def clustered(scores: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """G/(G − 1) Σ s sᵀ, from the (m, ·, P) summed scores of each member's G `clusters`, padded with zeros."""
    return transpose(scores) @ scores * (clusters / (clusters - 1))[:, None, None]


def newey_west(scores: np.ndarray, lags: int) -> np.ndarray:
    """Newey and West's (1987) estimate with Bartlett weights, from (m, n, P) scores in time order."""
    # A Bartlett window is a box convolved with itself, so the estimate is the outer product of moving sums.
    moving, whole = moving_sums(scores, lags), scores.sum(axis=1, keepdims=True)
    return (transpose(moving) @ moving + max(lags - scores.shape[1], 0) * transpose(whole) @ whole) / (lags + 1)


def moving_sums(scores: np.ndarray, lags: int) -> np.ndarray:
    """The sum over every window of lags + 1 rows that meets the n rows. A window holds at most n + 1."""
    members, rows, size = scores.shape
    reach = min(lags, rows)
    running = np.concatenate([np.zeros((members, 1, size)), np.cumsum(scores, axis=1)], axis=1)
    ends = np.arange(1, rows + reach + 1)
    return running[:, np.minimum(ends, rows)] - running[:, np.maximum(ends - reach - 1, 0)]


def whitener(covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """W, with W V Wᵀ the identity in as many last rows as V has rank, and 0 in the others; and that rank."""
    scaled, scale = equilibrate(np.nan_to_num(covariance, posinf=0.0, neginf=0.0))
    values, axes = np.linalg.eigh(scaled)
    is_kept = values > 1e-11 * np.maximum(values[:, -1:], 1e-3)
    inverse = is_kept / np.sqrt(np.where(is_kept, values, 1.0))
    return transpose(axes) * inverse[:, :, None] / scale[:, None, :], is_kept.sum(axis=1)
