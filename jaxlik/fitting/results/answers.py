"""The small results that methods return. For `Fits`, each array has a leading axis of members."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxlik.inference.intervals import percentiles, replicate_covariance, replicate_spread
from jaxlik.inference.significance import adjusted
from jaxlik.render import Displayed, Table

_MOST_ROWS = 30


class _Columns(Displayed):
    """Arrays of one shape, shown and exported as a table with a row for each entry."""

    keys: Any = None  # of the members of a batch

    def _contents(self) -> tuple[str, dict[str, Any]]:
        """The caption, and the arrays by name."""
        raise NotImplementedError

    def to_frame(self) -> Any:
        """A pandas table, with a row for each entry."""
        import pandas as pd

        return pd.DataFrame(_flat(self._contents()[1], self.keys))

    def _shown(self) -> Table:
        caption, arrays = self._contents()
        columns, size = _flat(arrays, self.keys, _MOST_ROWS), max(map(np.size, arrays.values()))
        caption += f" (the first {_MOST_ROWS} of {size:,})" * (size > _MOST_ROWS)
        return Table(list(columns), list(zip(*columns.values())), caption)


def _flat(columns: dict[str, Any], keys: Any, most: int | None = None) -> dict[str, np.ndarray]:
    arrays = np.broadcast_arrays(*columns.values())
    count = arrays[0].size if most is None else min(arrays[0].size, most)
    where: Any = np.unravel_index(np.arange(count), arrays[0].shape) if arrays[0].ndim else ()
    labels = ["index"] if len(where) == 1 else [f"index_{axis}" for axis in range(len(where))]
    named = {} if keys is None else {"key": keys[where[0]]}
    return named | dict(zip(labels, where)) | {name: one.flat[:count] for name, one in zip(columns, arrays)}


@dataclass(frozen=True, repr=False, eq=False)
class Estimate(_Columns):
    """Values, their standard errors and the ends of their confidence intervals."""

    estimate: Any
    se: Any
    lower: Any
    upper: Any
    level: float
    method: str = "wald"
    is_selected: bool = False
    keys: Any = None

    def _contents(self) -> tuple[str, dict[str, Any]]:
        caveat = ", which ignores the selection of the model" * self.is_selected
        caption = f"{100 * self.level:g}% {self.method.replace('wald', 'Wald')} interval{caveat}"
        return caption, {"estimate": self.estimate, "se": self.se, "lower": self.lower, "upper": self.upper}


@dataclass(frozen=True, repr=False, eq=False)
class Profile(_Columns):
    """The highest `loglik` at each of the `values` of one quantity.

    `statistic` is twice the fall from the maximum, over `adjustment`, the quantity's variance over its model-based one.
    The confidence interval is where `statistic` is below `cutoff`.
    """

    name: str
    values: np.ndarray
    loglik: np.ndarray
    statistic: np.ndarray
    estimate: Any
    adjustment: Any
    cutoff: Any
    keys: Any = None

    def _contents(self) -> tuple[str, dict[str, Any]]:
        caption = f"Profile likelihood of {self.name}"
        return caption, {"value": self.values, "loglik": self.loglik, "statistic": self.statistic}


@dataclass(frozen=True, repr=False, eq=False)
class Hypothesis(_Columns):
    """The outcome of a test. `eigenvalues` are those of J⁻¹K in the directions tested: all 1 if the model is right."""

    description: str
    statistic: Any
    df: Any
    pvalue: Any
    eigenvalues: np.ndarray
    keys: Any = None

    def adjusted(self, method: str = "bh") -> Any:
        """P-values that allow for testing every member of a batch. Members without a p-value do not count.

        "bh" (Benjamini and Hochberg) controls the false discovery rate, and "by" (Benjamini and Yekutieli) does so
        under any dependence. "holm" controls the chance of any false discovery.
        """
        found = adjusted(np.atleast_1d(self.pvalue), method)
        return found if np.ndim(self.pvalue) else found.item()

    def _contents(self) -> tuple[str, dict[str, Any]]:
        return self.description, {"statistic": self.statistic, "df": self.df, "pvalue": self.pvalue}


@dataclass(frozen=True, repr=False, eq=False)
class Bootstrap(_Columns):
    """The `estimates` of refits to redrawn data, (replicates, k). A replicate without a verified maximum is NaN."""

    names: Sequence[str]
    kind: str
    estimates: np.ndarray
    failures: Any
    _degrees: Any = np.inf
    keys: Any = None

    def cov(self) -> np.ndarray:
        """The covariance of the replicates."""
        return replicate_covariance(self.estimates)

    def se(self) -> np.ndarray:
        """The standard deviation of the replicates."""
        return replicate_spread(self.estimates)

    def confint(self, level: float = 0.95) -> np.ndarray:
        """(k, 2): percentile intervals, widened as by the t distribution if clusters were resampled."""
        return percentiles(self.estimates, level, self._degrees)

    def _contents(self) -> tuple[str, dict[str, Any]]:
        lower, upper = np.moveaxis(self.confint(), -1, 0)
        replicates, failures = self.estimates.shape[-2], np.sum(self.failures)
        caption = f"Bootstrap ({self.kind}): {replicates:,} replicates, {failures:,} failed; 95% percentile intervals"
        return caption, {"name": np.array(self.names, object), "se": self.se(), "lower": lower, "upper": upper}
