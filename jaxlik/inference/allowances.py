"""Allowances a(q): with probability 1 − α, |(Pₙ − P) loss| ≤ a(q) for all candidates q at once.

A candidate's `share` of α is α times its prior weight.
"""

from functools import lru_cache

import numpy as np

from jaxlik.errors import InputError

MOST_PARTS = 4096
_LEAST_VARIANCE = 0.01  # of a resample, as a share of the sample's


def hoeffding(width: np.ndarray, n: float, share: np.ndarray) -> np.ndarray:
    """For independent losses in a known range of this width."""
    return width * np.sqrt(np.log(2 / share) / (2 * n))


def bernstein(variance: np.ndarray, width: np.ndarray, n: float, share: np.ndarray) -> np.ndarray:
    """Maurer and Pontil's (2009) empirical Bernstein bound, for the same. `variance` has the divisor n − 1."""
    log = np.log(4 / share)
    return np.sqrt(2 * variance * log / n) + 7 * width * log / (3 * (n - 1))


def multipliers(parts: int, draws: int, seed: int, stream: int = 0) -> np.ndarray:
    """(parts, draws) standard normals. The first rows do not depend on how many follow."""
    return np.random.default_rng([seed, stream]).standard_normal((parts, draws))


@lru_cache(maxsize=1)  # drawing costs more than all that follows, and repeated calls share a seed
def _resamples(copies: tuple[float, ...], draws: int, seed: int) -> np.ndarray:
    """(parts, draws): how often each part is drawn."""
    total, generator = np.sum(copies), np.random.default_rng([seed, 0])
    return generator.multinomial(round(total), np.array(copies) / total, draws).T


def sketched(parts: np.ndarray, seed: int) -> np.ndarray:
    """(m, n) to at most `MOST_PARTS` columns, added up with random signs. That keeps correlations to about 0.016."""
    count, length = parts.shape
    if length <= MOST_PARTS:
        return parts
    signs = np.where(np.random.default_rng([seed, 2]).random(length) < 0.5, -1.0, 1.0)
    signs[:MOST_PARTS] = 1
    signed = np.zeros((count, -(-length // MOST_PARTS) * MOST_PARTS))
    np.multiply(parts, signs, out=signed[:, :length])
    sums = signed.reshape(count, -1, MOST_PARTS).sum(axis=1)
    norms = np.linalg.norm(sums, axis=1, keepdims=True)
    return sums * (np.linalg.norm(parts, axis=1, keepdims=True) / np.where(norms > 0, norms, 1.0))


class Bootstrap:
    """The bootstrap of the largest studentised deviation, fed some candidates at a time.

    Each resample has its own standard error, since with a skewed loss a mean that is too low comes with a small one.

    Each deviation is measured from the normal bound at its own share, so a larger prior weight earns a smaller
    allowance. Equal weights give the plain maximum.
    """

    def __init__(self, alpha: float, draws: int, seed: int) -> None:
        if draws * alpha < 5:
            raise InputError(f"For alpha={alpha:g} the bootstrap needs draws={int(np.ceil(5 / alpha)):,} or more.")
        self._alpha, self._seed, self._peaks = alpha, seed, np.full(draws, -np.inf)
        self._counts: np.ndarray = np.zeros((0, draws))

    def add(self, parts: np.ndarray, share: np.ndarray, copies: np.ndarray | None = None) -> None:
        """`parts`, (m, ·), are the independent parts of each candidate's error. One may stand for some `copies`."""
        parts = sketched(parts, self._seed)
        copies = copies if copies is not None and len(copies) == parts.shape[1] else np.ones(parts.shape[1])
        if len(self._counts) != parts.shape[1]:
            self._counts = _resamples(tuple(copies), len(self._peaks), self._seed).astype(float)
        parts, count = parts / np.sqrt(np.maximum(copies, 1)), copies.sum()
        parts -= (parts @ copies / count)[:, None]
        norms = np.sqrt(parts**2 @ copies)
        varying = np.flatnonzero(norms > 0)
        for start in range(0, len(varying), 512):
            some = varying[start : start + 512]
            unit = parts[some] / norms[some, None]
            sums = unit @ self._counts
            # A resample that misses a rare loss has no spread at all.
            deviations = np.abs(sums) / np.sqrt(np.maximum(unit**2 @ self._counts - sums**2 / count, _LEAST_VARIANCE))
            self._peaks = np.maximum(self._peaks, (deviations - _offset(share[some])[:, None]).max(axis=0))

    def multiple(self, share: np.ndarray) -> np.ndarray:
        """The allowances of all that were added, in standard errors."""
        return np.maximum(_offset(share) + np.quantile(self._peaks, 1 - self._alpha, method="higher"), 0.0)


def _offset(share: np.ndarray) -> np.ndarray:
    return np.sqrt(2 * np.log(2 / share))
