"""Means over replicates, which lie along the first axis, with Monte Carlo standard errors. NaN marks a failure."""

from typing import NamedTuple

import numpy as np


class Average(NamedTuple):
    value: np.ndarray
    mcse: np.ndarray

    def __add__(self, other: "Average") -> "Average":  # type: ignore[override]
        """The sum of two independent estimates."""
        return Average(self.value + other.value, np.hypot(self.mcse, other.mcse))


def mean(values: np.ndarray, control: np.ndarray | None = None) -> Average:
    """The mean of the values that are not NaN, less the mean of a `control` whose expectation is zero.

    The control is averaged over every replicate: among those that succeed, its expectation need not be zero.
    """
    is_used = ~np.isnan(values)
    used = is_used.sum(axis=0)
    with np.errstate(all="ignore"):
        centre = np.where(is_used, values, 0.0).sum(axis=0) / used
        terms = np.where(is_used, values - centre, 0.0) * (len(values) / used)
        if control is not None:
            terms = terms - np.where(np.isfinite(control), control, 0.0)
        shift = np.where(np.isfinite(centre), terms.mean(axis=0), 0.0)
        return Average(centre + shift, np.where(used > 1, terms.std(axis=0, ddof=1) / np.sqrt(len(values)), np.nan))


def variance(values: np.ndarray) -> Average:
    used = (~np.isnan(values)).sum(axis=0)
    with np.errstate(all="ignore"):
        return mean((values - mean(values).value) ** 2 * (used / (used - 1)))


def share(is_hit: np.ndarray, is_used: np.ndarray) -> Average:
    return mean(np.where(is_used, is_hit, np.nan))
