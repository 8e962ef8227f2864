"""The model confidence set of Hansen, Lunde and Nason (2011), by the range statistic and a multiplier bootstrap."""

import numpy as np

from jaxlik.inference.allowances import multipliers


def elimination_p_values(values: np.ndarray, parts: np.ndarray, sizes: np.ndarray, draws: int, seed: int) -> np.ndarray:
    """(S, C): for S separate selections, the p-value at which each candidate leaves the set.

    `values` are criteria, NaN for padding; `parts`, (S, C, ·), are the independent parts of their errors; `sizes` are
    their numbers of parameters.
    """
    # Where two candidates share their target, a difference is chi-squared and its first-order variance vanishes. Each
    # parameter by which they differ adds that variance, 2, so that no statistic is divided by nearly 0.
    second = np.sqrt(2.0) * (np.arange(max(sizes.max(), 1)) < sizes[:, :, None])
    products = parts @ np.swapaxes(parts, 1, 2) + second @ np.swapaxes(second, 1, 2)
    own = np.diagonal(products, axis1=1, axis2=2)
    scale = 1 / np.sqrt(np.maximum(own[:, :, None] + own[:, None] - 2 * products, 1e-2))
    scale *= np.isfinite(values[:, :, None] + values[:, None])
    order, statistics = _eliminate(np.nan_to_num(values), scale, np.isfinite(values))

    flat = lambda x, stream: x.reshape(-1, x.shape[2]) @ multipliers(x.shape[2], draws, seed, stream)
    errors = (flat(parts, 0) + flat(second, 1)).reshape(*values.shape, draws).astype(np.float32)
    source, count = np.arange(len(values))[:, None], values.shape[1]
    errors, scale = errors[source, order], scale[source[:, :, None], order[:, :, None], order[:, None]]
    # Going back from the last candidate left, each set's range is that of the next set and one more candidate.
    ranges, p_values = np.zeros((len(values), draws), np.float32), np.ones(values.shape)
    for step in range(count - 2, -1, -1):
        gaps = errors[:, step + 1 :] - errors[:, step, None]
        gaps *= scale[:, step, step + 1 :, None].astype(np.float32)
        ranges = np.maximum(ranges, np.maximum(gaps.max(axis=1), -gaps.min(axis=1)))
        p_values[:, step] = (ranges >= statistics[:, step, None]).mean(axis=1)
    result = np.empty(values.shape)
    result[source, order] = np.maximum.accumulate(p_values, axis=1)
    return result


def _eliminate(values: np.ndarray, scale: np.ndarray, is_real: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The order in which candidates leave, worst first, and the largest t statistic in the set as each does."""
    t = np.where(is_real[:, None], (values[:, :, None] - values[:, None]) * scale, -np.inf)
    worst, rival, source = np.where(is_real, t.max(axis=2), np.inf), t.argmax(axis=2), np.arange(len(values))
    order, statistics = np.empty(values.shape, int), np.empty(values.shape)
    for step in range(values.shape[1]):
        order[:, step] = leaver = worst.argmax(axis=1)
        statistics[:, step] = worst[source, leaver]
        worst[source, leaver], t[source, :, leaver] = -np.inf, -np.inf
        stale = np.nonzero((rival == leaver[:, None]) & np.isfinite(worst))
        worst[stale], rival[stale] = t[stale].max(axis=1), t[stale].argmax(axis=1)
    return order, statistics
