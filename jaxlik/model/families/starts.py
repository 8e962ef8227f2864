"""Moment estimates that several families start from. All NumPy, on (members, rows) arrays."""

from collections.abc import Callable

import numpy as np

Regress = Callable[[str, np.ndarray], np.ndarray]
Start = dict[str, np.ndarray]


def average(values: np.ndarray) -> np.ndarray:
    """Each member's mean, (members, 1)."""
    return values.mean(axis=1, keepdims=True)


def average_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Each member's mean of a b, (members, 1), without forming the product."""
    return np.einsum("mr,mr->m", a, b)[:, None] / a.shape[1]


def location_and_spread(name: str, z: np.ndarray, regress: Regress) -> tuple[np.ndarray, np.ndarray]:
    """The least-squares fit of z on the formula of `name`, and the residuals' root mean square, (members, 1)."""
    fitted = regress(name, z)
    residual = z - fitted
    return fitted, np.sqrt(average_product(residual, residual))


def count_mean(y: np.ndarray, regress: Regress) -> np.ndarray:
    """Each row's mean under a log link.

    E log(y + ½) rises with the log mean at a slope close to P(y > 0), so dividing by that undoes the attenuation.
    """
    overall = np.maximum(average(y), 0.1 / y.shape[1])
    z = np.log(y + 0.5)
    z = (z - average(z)) / np.maximum(average(y > 0), 0.02) + np.log(overall)
    mean = np.minimum(np.exp(regress("mean", z)), y.max(axis=1, keepdims=True) + 0.5)
    return mean * (overall / average(mean))
