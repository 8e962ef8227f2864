"""Moment estimates that several families start from. All NumPy, on (members, rows) arrays."""

from collections.abc import Callable

import numpy as np

Regress = Callable[[str, np.ndarray], np.ndarray]
Start = dict[str, np.ndarray]


def average(values: np.ndarray) -> np.ndarray:
    """Each member's mean, (members, 1)."""
    # NumPy's own reductions are several times slower on short rows.
    return np.einsum("mr->m", values, dtype=float)[:, None] / values.shape[1]


def average_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Each member's mean of a b, (members, 1), without forming the product."""
    return np.einsum("mr,mr->m", a, b)[:, None] / a.shape[1]


def compact(fitted: np.ndarray) -> np.ndarray:
    """Fitted values as (members, 1) if they are one number repeated, so that later work on them is done once."""
    return fitted[:, :1] if fitted.strides[1] == 0 else fitted


def location_and_spread(name: str, z: np.ndarray, regress: Regress) -> tuple[np.ndarray, np.ndarray]:
    """The least-squares fit of z on the formula of `name`, and the residuals' root mean square, (members, 1)."""
    fitted = compact(regress(name, z))
    residual = z - fitted
    return fitted, np.sqrt(average_product(residual, residual))


def positive_mean(name: str, y: np.ndarray, regress: Regress) -> tuple[np.ndarray, np.ndarray]:
    """Each row's mean μ under a log link, and the average of log(μ / y), (members, 1)."""
    log_y, overall = np.log(y), average(y)
    fitted = compact(regress(name, log_y))
    if fitted.shape[1] == 1:
        return overall, np.log(overall) - average(log_y)
    mean = np.exp(fitted)
    factor = average(y / mean)
    # Very skewed data have wild logs. The fit is kept only if its gamma likelihood beats a constant mean's.
    level, constant = average(fitted) + np.log(factor), np.log(overall)
    return np.where(level < constant, mean * factor, overall), np.minimum(level, constant) - average(log_y)


def l_moments(ordered: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The first three sample L-moments of sorted rows, each (members, 1)."""
    rank, rows = np.arange(ordered.shape[1]), ordered.shape[1]
    first = rank / max(rows - 1, 1)
    second = first * (rank - 1) / max(rows - 2, 1)
    moments = ordered @ np.stack([np.ones(rows), 2 * first - 1, 6 * (second - first) + 1], axis=1) / rows
    return moments[:, :1], moments[:, 1:2], moments[:, 2:]


def count_mean(y: np.ndarray, regress: Regress) -> np.ndarray:
    """Each row's mean under a log link.

    E log(y + ½) rises with the log mean at a slope close to P(y > 0), so dividing by that undoes the attenuation.
    """
    overall = np.maximum(average(y), 0.1 / y.shape[1])
    z = np.log(y + 0.5)
    z -= average(z)
    z /= np.maximum(average(y > 0), 0.02)
    z += np.log(overall)
    fitted = compact(regress("mean", z))
    if fitted.shape[1] == 1:
        return overall
    mean = np.minimum(np.exp(fitted), y.max(axis=1, keepdims=True) + 0.5)
    return mean * (overall / average(mean))


def count_size(y: np.ndarray, mean: np.ndarray, weight: np.ndarray | float = 1.0) -> np.ndarray:
    """The negative binomial size, (members, 1), from E[(y − μ)² − y] = μ² / size."""
    weight = weight / (1 + mean) ** 2
    dispersion = average(weight * ((y - mean) ** 2 - y)) / average(weight * mean * mean)
    return 1 / np.maximum(dispersion, 0.05 / (1 + average(mean)))


def median(values: np.ndarray) -> np.ndarray:
    """Each member's median, (members, 1). A vectorised sort is several times quicker than `np.median`."""
    return np.sort(values, axis=1)[:, values.shape[1] // 2, None]


def resistant_location(name: str, y: np.ndarray, regress: Regress) -> tuple[np.ndarray, np.ndarray]:
    """A fit of y on the formula of `name` that outliers cannot move far, and each row's distance from it."""
    loc = median(y)
    for _ in range(2):
        residual = y - loc
        limit = 2 * median(np.abs(residual))
        loc = regress(name, loc + 1.3 * np.clip(residual, -limit, limit))
    return loc, np.abs(y - loc)


def excess_scale_and_index(name: str, y: np.ndarray, regress: Regress, least: float) -> tuple[np.ndarray, np.ndarray]:
    """The scale of each row and the shape, at least `least`, of a generalised Pareto distribution."""
    unit = np.exp(compact(regress(name, np.log(y))))
    ordered = np.sort(y / unit, axis=1)
    mean, spread, _ = l_moments(ordered)
    middle, upper = ordered[:, y.shape[1] // 2, None], ordered[:, 3 * y.shape[1] // 4, None]
    # L-moments are efficient for light tails, and do not exist for an index of 1 or more.
    index = 2 - mean / spread
    index = np.where(index < 0.6, index, np.maximum(np.log2(upper / middle - 1), 0.6))
    index = np.maximum(index, least)
    scale = np.where(index < 0.6, mean * (1 - index), middle * index / (2**index - 1))
    return unit * scale, index
