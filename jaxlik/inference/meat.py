"""Estimates of the variance of the summed score, from the scores of rows or clusters. All are sums, not means."""

import numpy as np

from jaxlik.engine.linalg import transpose


def clustered(scores: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """G/(G − 1) Σ s sᵀ, from the (m, ·, P) summed scores of each member's G `clusters`, padded with zeros."""
    return transpose(scores) @ scores * (clusters / (clusters - 1))[:, None, None]


def newey_west(scores: np.ndarray, lags: int) -> np.ndarray:
    """Newey and West's (1987) estimate with Bartlett weights, from (m, n, P) scores in time order."""
    # A Bartlett window is a box convolved with itself, so the estimate is the outer product of moving sums.
    members, rows, size = scores.shape
    reach = min(lags, rows)
    running = np.concatenate([np.zeros((members, 1, size)), np.cumsum(scores, axis=1)], axis=1)
    ends = np.arange(1, rows + reach + 1)
    moving = running[:, np.minimum(ends, rows)] - running[:, np.maximum(ends - reach - 1, 0)]
    whole = running[:, -1:]
    return (transpose(moving) @ moving + (lags - reach) * transpose(whole) @ whole) / (lags + 1)
