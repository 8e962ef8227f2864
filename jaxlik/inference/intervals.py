"""Critical values, percentile intervals, and the search for the ends of profile intervals."""

from collections.abc import Callable

import numpy as np
import scipy

from jaxlik.engine.linalg import transpose
from jaxlik.errors import check_probability

_MOST_STEPS = 40
_FARTHEST = 1e6  # in widths of the Wald interval


def critical_value(level: float, degrees: np.ndarray) -> np.ndarray:
    """The two-sided quantile of t, which is the normal one where `degrees` is infinite."""
    check_probability("level", level)
    tail, is_normal = (1 - level) / 2, np.isinf(degrees)
    found = np.full(np.shape(degrees), -scipy.special.ndtri(tail))
    found[~is_normal] = -scipy.special.stdtrit(np.asarray(degrees)[~is_normal], tail)
    return found


def percentiles(replicates: np.ndarray, level: float, degrees: np.ndarray) -> np.ndarray:
    """(..., r, 2) from (..., B, r), leaving out NaN.

    With G = degrees + 1 units, the replicates' variance is too small by (G − 1)/G and is itself uncertain. Hesterberg's
    (2015) expanded percentiles allow for both.
    """
    degrees = np.asarray(degrees)
    tail = scipy.special.ndtr(-critical_value(level, degrees) * np.sqrt(1 + 1 / degrees))[..., None, None]
    count = (~np.isnan(replicates)).sum(axis=-2, keepdims=True)
    rank = np.clip(np.concatenate([tail, 1 - tail], axis=-2) * (count + 1) - 1, 0, np.maximum(count - 1, 0))
    ordered = np.sort(replicates, axis=-2)
    below, above = (np.take_along_axis(ordered, whole(rank).astype(int), axis=-2) for whole in (np.floor, np.ceil))
    with np.errstate(invalid="ignore"):
        return transpose(
            np.where(count > 1, np.where(below == above, below, below + (above - below) * (rank % 1)), np.nan)
        )


def _deviations(replicates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    is_known = ~np.isnan(replicates)
    total = np.where(is_known, replicates, 0.0).sum(axis=-2, keepdims=True)
    return np.where(is_known, replicates - total / np.maximum(is_known.sum(axis=-2, keepdims=True), 1), 0.0), is_known


def replicate_spread(replicates: np.ndarray) -> np.ndarray:
    """(..., r): the standard deviation of (..., B, r), leaving out NaN."""
    deviations, is_known = _deviations(replicates)
    count = is_known.sum(axis=-2)
    return np.sqrt((deviations**2).sum(axis=-2) / np.where(count > 1, count - 1, np.nan))


def replicate_covariance(replicates: np.ndarray) -> np.ndarray:
    """(..., r, r): the covariance of (..., B, r), leaving out NaN."""
    deviations, is_known = _deviations(replicates)
    count = transpose(is_known * 1.0) @ is_known
    return transpose(deviations) @ deviations / np.where(count > 1, count - 1, np.nan)


def crossings(height: Callable[[np.ndarray, np.ndarray], np.ndarray], count: int) -> np.ndarray:
    """(count,): where each of some rising curves through the origin reaches 1, which is expected near 1.

    `height(which, x)` evaluates some of them, and is NaN where it cannot. The result is infinite for a curve that
    levels off below 1, and NaN for one that could not be followed.
    """
    found, active = np.full(count, np.nan), np.arange(count)
    x, low, high = np.ones(count), np.zeros(count), np.full(count, np.inf)
    last_x, last_y = np.zeros(count), np.zeros(count)
    for _ in range(_MOST_STEPS):
        y = height(active, x)
        # A point that cannot be evaluated counts as too far, so the search backs away from it.
        low, high = np.where(y < 1, x, low), np.where(y < 1, high, x)
        secant = x + (1 - y) * (x - last_x) / (y - last_y)
        is_inside = (secant > low) & (secant < np.minimum(high, 4 * x))
        is_close = np.abs(y - 1) < 1e-4
        is_endless = np.isinf(high) & ((x > _FARTHEST) | ((x > 2 * last_x) & (x > 4) & (np.abs(y - last_y) < 1e-6)))
        found[active[is_endless]] = np.inf
        found[active[is_close]] = np.where(is_inside, secant, x)[is_close]
        last_x, last_y = np.where(np.isnan(y), last_x, x), np.where(np.isnan(y), last_y, y)
        x = np.where(is_inside, secant, np.where(np.isinf(high), 4 * x, (low + high) / 2))
        rest = ~is_close & ~is_endless & (high - low > np.where(np.isnan(y), 1e-3, 1e-8) * low)
        active, x, low, high, last_x, last_y = (one[rest] for one in (active, x, low, high, last_x, last_y))
        if not len(active):
            break
    return found
