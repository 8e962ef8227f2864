"""What `select` returns."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from jaxlik.errors import FitWarning, warn
from jaxlik.fitting.results.fits import Fit, Fits
from jaxlik.render import Report
from jaxlik.selection import averaging, comparison, display, stability
from jaxlik.selection.batches import CandidateFits
from jaxlik.selection.criteria import Criterion
from jaxlik.selection.lazy import OnDemand
from jaxlik.selection.problem import SelectionProblem
from jaxlik.selection.ranking import Ranking


def ranked(problem: SelectionProblem, fitted: CandidateFits, criterion: Criterion) -> "Selection":
    """The selection, with one warning if an unranked candidate might have won."""
    selection = Selection(problem, Ranking.of(fitted, criterion))
    if doubts := selection.doubts():
        warn(doubts, FitWarning)
    return selection


def has_winner(selection: "Selection") -> bool:
    return bool(selection._ranking.has_winner.any())


class Selection:
    """Candidates in order of a criterion. With `by` or `over`, each key has its own order, and tables have a `key`."""

    def __init__(self, problem: SelectionProblem, ranking: Ranking) -> None:
        self._problem, self._ranking = problem, ranking
        self._fitted, self._keys = ranking.fitted, ranking.fitted.dataset.keys

    def __reduce__(self) -> tuple[Any, ...]:
        return Selection, (self._problem, self._ranking)

    def _by_key(self, values: np.ndarray, name: str) -> Any:
        import pandas as pd

        keys = pd.Index(np.asarray(self._keys), name="key", tupleize_cols=False)
        return pd.Series(values, index=keys, name=name, dtype=object)

    @property
    def criterion(self) -> Any:
        """The name of the criterion that ranks. With `by` or `over`, a Series with one for each key."""
        names = self._ranking.names
        return names[0] if self._keys is None else self._by_key(names, "criterion")

    @cached_property
    def best(self) -> Any:
        """The winner's `Fit`. With `by` or `over`, a mapping from each key to its winner's."""
        winner = lambda source: Fit(self._fitted.own(self._ranking.first[source : source + 1]))
        return winner(0) if self._keys is None else OnDemand(self._keys.tolist(), winner)

    @cached_property
    def fits(self) -> Mapping[str, Any]:
        """Each candidate's `Fit`. With `by` or `over`, its `Fits`, for the keys at which it was fitted."""
        fitted, kind = self._fitted, Fit if self._keys is None else Fits

        def fits_of(candidate: int) -> Any:
            entries = np.flatnonzero(fitted.candidate == candidate)
            return kind(fitted.own(entries[np.argsort(fitted.source[entries])]))

        return OnDemand(fitted.labels.tolist(), fits_of)

    @property
    def winners(self) -> Any:
        """With `by` or `over`: a Series from each key to its winner, or to None if no candidate is ranked."""
        if self._keys is None:
            raise AttributeError("winners needs by= or over=. The one winner here is .best.")
        return self._by_key(self._ranking.winners, "candidate")

    @cached_property
    def table(self) -> Any:
        """One row for each candidate, best first; with `by` or `over`, for each key and candidate."""
        return self._ranking.table()

    @cached_property
    def estimates(self) -> Any:
        """Each key's winner, with a row for each of its estimates. A key without a winner has one row, of NaN.

        The standard errors ignore the selection.
        """
        return display.estimates(self._ranking)

    def doubts(self) -> str:
        """Which unranked candidates might have won, or "" if none."""
        return self._ranking.doubts()

    def rerank(self, criterion: Any, *, folds: int = 10) -> "Selection":
        """The same fits in order of another criterion. Only "cv" fits anything new, and a search is not run again."""
        return ranked(self._problem, self._fitted, self._problem.criterion(criterion, folds))

    def differences(self, top: int | None = None) -> Any:
        """Each ranked candidate's `delta` from the winner, its standard error `se`, and Vuong's `z` and `pvalue`.

        The test has two steps, so it holds whether or not they are `nested`. `top` keeps each key's best few.
        """
        return comparison.differences(self._ranking, top)

    def confidence_set(self, level: float = 0.9, *, draws: int = 2000, seed: int = 0) -> Any:
        """Hansen, Lunde and Nason's (2011) model confidence set: each ranked candidate's `pvalue`, and `included`.

        In large samples the included candidates hold the best one with probability `level` or more.
        """
        return comparison.confidence_set(self._ranking, level, draws, seed)

    def frequencies(self, replicates: int = 200, *, seed: int = 0) -> Any:
        """How often each candidate wins when the whole selection, searches too, is run on bootstrap samples."""
        return stability.frequencies(self._problem, self._ranking, replicates, seed)

    def term_weights(self) -> Any:
        """For each term, the summed `weight` of the candidates that have it."""
        return averaging.term_weights(self._ranking)

    def predict(self, data: Any) -> np.ndarray:
        """The candidates' fitted means on `data`, averaged by `weight`: (rows,), or (keys, rows)."""
        means = averaging.predict(self._ranking, data)
        return means[0] if self._keys is None else means

    def summary(self, top: int = 10) -> Report:
        """A readable report, verdict first, with the `top` candidates. It prints as text, or as HTML in a notebook."""
        return display.summary(self._ranking, top)

    def _repr_html_(self) -> str:
        return self.summary().html()

    def __repr__(self) -> str:
        keys = "" if self._keys is None else f" for each of {len(self._keys):,} keys"
        return f"<Selection among {len(self._fitted.labels):,} candidates{keys}>"
