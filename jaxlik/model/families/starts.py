"""Moment estimates that several families start from, on (members, rows) arrays of NumPy or JAX."""

from collections.abc import Callable

import numpy as np

from jaxlik.engine.arrays import Array, namespace

Regress = Callable[[str, Array], Array]
Start = dict[str, Array]


def average(values: Array) -> Array:
    """Each member's mean, (members, 1)."""
    if namespace(values) is not np:
        return values.mean(axis=1, keepdims=True, dtype=float)
    # NumPy's own reductions are several times slower on short rows.
    return np.einsum("mr->m", values, dtype=float)[:, None] / values.shape[1]


def average_product(a: Array, b: Array) -> Array:
    """Each member's mean of a b, (members, 1), without forming the product."""
    return np.einsum("mr,mr->m", a, b)[:, None] / a.shape[1] if namespace(a, b) is np else average(a * b)


def location_and_spread(name: str, z: Array, regress: Regress) -> tuple[Array, Array]:
    """The least-squares fit of z on the formula of `name`, and the residuals' root mean square, (members, 1)."""
    fitted = regress(name, z)
    residual = z - fitted
    return fitted, namespace(z).sqrt(average_product(residual, residual))


def positive_mean(name: str, y: Array, regress: Regress) -> tuple[Array, Array]:
    """Each row's mean μ under a log link, and the average of log(μ / y), (members, 1)."""
    xp = namespace(y)
    log_y, overall = xp.log(y), average(y)
    fitted = regress(name, log_y)
    if fitted.shape[1] == 1:
        return overall, xp.log(overall) - average(log_y)
    mean = xp.exp(fitted)
    factor = average(y / mean)
    # Very skewed data have wild logs. The fit is kept only if its gamma likelihood beats a constant mean's.
    level, constant = average(fitted) + xp.log(factor), xp.log(overall)
    return xp.where(level < constant, mean * factor, overall), xp.minimum(level, constant) - average(log_y)


def l_moments(ordered: Array) -> tuple[Array, Array, Array]:
    """The first three sample L-moments of sorted rows, each (members, 1)."""
    xp = namespace(ordered)
    rank, rows = xp.arange(ordered.shape[1]), ordered.shape[1]
    first = rank / max(rows - 1, 1)
    second = first * (rank - 1) / max(rows - 2, 1)
    moments = ordered @ xp.stack([xp.ones(rows), 2 * first - 1, 6 * (second - first) + 1], axis=1) / rows
    return moments[:, :1], moments[:, 1:2], moments[:, 2:]


def count_mean(y: Array, regress: Regress) -> Array:
    """Each row's mean under a log link.

    E log(y + ½) rises with the log mean at a slope close to P(y > 0), so dividing by that undoes the attenuation.
    """
    xp = namespace(y)
    overall = xp.maximum(average(y), 0.1 / y.shape[1])
    z = xp.log(y + 0.5)
    z -= average(z)
    z /= xp.maximum(average(y > 0), 0.02)
    z += xp.log(overall)
    fitted = regress("mean", z)
    if fitted.shape[1] == 1:
        return overall
    mean = xp.minimum(xp.exp(fitted), y.max(axis=1, keepdims=True) + 0.5)
    return mean * (overall / average(mean))


def count_size(y: Array, mean: Array, weight: Array = 1.0) -> Array:
    """The negative binomial size, (members, 1), from E[(y − μ)² − y] = μ² / size."""
    weight = weight / (1 + mean) ** 2
    dispersion = average(weight * ((y - mean) ** 2 - y)) / average(weight * mean * mean)
    return 1 / namespace(y).maximum(dispersion, 0.05 / (1 + average(mean)))


def median(values: Array) -> Array:
    """Each member's median, (members, 1). A vectorised sort is several times quicker than `np.median`."""
    return namespace(values).sort(values, axis=1)[:, values.shape[1] // 2, None]


def resistant_location(name: str, y: Array, regress: Regress) -> tuple[Array, Array]:
    """A fit of y on the formula of `name` that outliers cannot move far, and each row's distance from it."""
    xp = namespace(y)
    loc = median(y)
    for _ in range(2):
        residual = y - loc
        limit = 2 * median(xp.abs(residual))
        loc = regress(name, loc + 1.3 * xp.clip(residual, -limit, limit))
    return loc, xp.abs(y - loc)


def excess_scale_and_index(name: str, y: Array, regress: Regress, least: float) -> tuple[Array, Array]:
    """The scale of each row and the shape, at least `least`, of a generalised Pareto distribution."""
    xp = namespace(y)
    unit = xp.exp(regress(name, xp.log(y)))
    ordered = xp.sort(y / unit, axis=1)
    mean, spread, _ = l_moments(ordered)
    middle, upper = ordered[:, y.shape[1] // 2, None], ordered[:, 3 * y.shape[1] // 4, None]
    # L-moments are efficient for light tails, and do not exist for an index of 1 or more.
    index = 2 - mean / spread
    index = xp.where(index < 0.6, index, xp.maximum(xp.log2(upper / middle - 1), 0.6))
    index = xp.maximum(index, least)
    scale = xp.where(index < 0.6, mean * (1 - index), middle * index / (2**index - 1))
    return unit * scale, index
