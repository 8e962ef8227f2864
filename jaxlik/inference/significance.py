"""Test statistics and their tail probabilities. Matrices are in coordinates where the information is the identity."""

import numpy as np
import scipy

from jaxlik.engine import linalg
from jaxlik.errors import check_choice
from jaxlik.inference.meat import whitener

_STEP, _NODES, _BEND = 0.125, 224, 0.5  # of the contour in `weighted_chi2_tail`


def quadratic_form(vector: np.ndarray, covariance: np.ndarray, rank: np.ndarray) -> np.ndarray:
    """(m,): vᵀV⁻¹v. It is NaN unless V is positive with the full `rank`, which too few clusters prevent."""
    white, found = whitener(covariance)
    return np.where(found == rank, (linalg.apply(white, vector) ** 2).sum(axis=1), np.nan)


def efficient_rows(rows: np.ndarray, information: np.ndarray) -> np.ndarray:
    """(m, r, P): the map from a score to its part along the orthonormal `rows`, net of all other directions."""
    tested = linalg.transpose(rows) @ rows
    others = np.eye(rows.shape[2]) - tested
    root = linalg.inverse_root(linalg.congruence(others, information) + tested)
    return rows - rows @ information @ others @ root @ linalg.transpose(root) @ others


def chi2_tail(statistic: np.ndarray, df: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    """P(χ² > statistic). Where the covariance has finite `degrees` of freedom, statistic / df is F instead."""
    tail = scipy.special.chdtrc(df, statistic)
    is_known = np.isinf(degrees)
    return tail if is_known.all() else np.where(is_known, tail, scipy.special.fdtrc(df, degrees, statistic / df))


def hotelling_tail(statistic: np.ndarray, df: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    """The same where the covariance is like a Wishart matrix with those degrees of freedom."""
    rest = np.maximum(degrees - df + 1, 1.0)
    return chi2_tail(statistic * np.where(np.isinf(rest), 1.0, rest / (rest + df - 1)), df, rest)


def weighted_chi2_tail(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(m,): P(Σ λⱼ χ²ⱼ > x) for (m, r) weights λ ≥ 0, with a small relative error far into the tail.

    The moment generating function M is inverted: the tail is ∫ M(s) e^(−sx) / s ds / 2πi, up a hyperbola through the
    integrand's saddle point, on which the trapezoid rule converges geometrically. Below the mean the contour passes
    to the left of the pole at 0, and gives the tail less 1.
    """
    top = weights.max(axis=1)
    x, weights = np.minimum(x / top, 1e4 + 10 * weights.shape[1]), weights / top[:, None]
    if weights.shape[1] == 1:
        return scipy.special.chdtrc(1, x)
    is_small, x = x < 1e-30, np.maximum(x, 1e-30)
    is_upper = x > weights.sum(axis=1)
    low, high = np.where(is_upper, 0.0, -(weights.shape[1] / 2 + 1) / x), np.where(is_upper, 0.5, -1 / x)
    for _ in range(32):
        saddle = (low + high) / 2
        tilted = weights / (1 - 2 * weights * saddle[:, None])
        is_past = tilted.sum(axis=1) > x + 1 / saddle
        low, high = np.where(is_past, low, saddle), np.where(is_past, saddle, high)
    width, total = (2 * (tilted**2).sum(axis=1) + saddle**-2) ** -0.5, np.zeros(len(x))
    for t in _STEP * (np.arange(_NODES) + 0.5):
        s = saddle + width * (_BEND * (np.cosh(t) - 1) + 1j * np.sinh(t))
        term = np.exp(-np.log(1 - 2 * weights * s[:, None]).sum(axis=1) / 2 - s * x) / s
        term *= width * (_BEND * np.sinh(t) + 1j * np.cosh(t))
        total += term.imag
        if not (np.abs(term) > 1e-14 * np.abs(total)).any():
            break
    return np.where(is_small, 1.0, np.clip(total * _STEP / np.pi + ~is_upper, 0.0, 1.0))


def simulated_tail(statistic: np.ndarray, null: np.ndarray) -> np.ndarray:
    """(m,): the statistic's rank from the top among itself and (m, B) draws from its null, over their number."""
    count = (~np.isnan(null)).sum(axis=1)
    return np.where(count > 0, (1 + (null >= statistic[:, None] * (1 - 1e-9)).sum(axis=1)) / (1 + count), np.nan)


def adjusted(pvalues: np.ndarray, method: str) -> np.ndarray:
    """P-values adjusted for the number that are not NaN."""
    check_choice("adjustment", method, ("bh", "by", "holm"))
    count = int((~np.isnan(pvalues)).sum())
    order, ranks, result = np.argsort(pvalues)[:count], np.arange(1, count + 1), np.full(len(pvalues), np.nan)
    if method == "holm":
        result[order] = np.maximum.accumulate(pvalues[order] * ranks[::-1])
    else:
        factor = count * ((1 / ranks).sum() if method == "by" else 1.0)
        result[order] = np.minimum.accumulate((pvalues[order] * (factor / ranks))[::-1])[::-1]
    return np.minimum(result, 1.0)
