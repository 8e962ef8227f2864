"""Entries in order of a criterion, source by source."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxlik.errors import listing
from jaxlik.fitting.results.messages import STATUS_NAMES, message
from jaxlik.selection.batches import CandidateFits
from jaxlik.selection.criteria import Criterion, plain


@dataclass(frozen=True, eq=False)
class Ranking:
    fitted: CandidateFits
    criterion: Criterion
    values: np.ndarray  # (E,) NaN for an entry that is not ranked
    names: np.ndarray  # (S,) of the criteria

    @classmethod
    def of(cls, fitted: CandidateFits, criterion: Criterion) -> "Ranking":
        return cls(fitted, criterion, *criterion.scores(fitted))

    @cached_property
    def order(self) -> np.ndarray:
        """(E,) by source, then best first. Unranked entries come last, in order of how well they fit."""
        fitted = self.fitted
        return np.lexsort((fitted.k - fitted.loglik, self.values, *[fitted.source] * (len(self.names) > 1)))

    @cached_property
    def first(self) -> np.ndarray:
        """(S,) each source's first entry, which is its winner if it has one."""
        sizes = np.bincount(self.fitted.source)
        return self.order[np.cumsum(sizes) - sizes]

    @cached_property
    def has_winner(self) -> np.ndarray:
        return np.isfinite(self.values[self.first])

    @property
    def winners(self) -> np.ndarray:
        """(S,) their labels, or None."""
        return np.where(self.has_winner, self.fitted.labels[self.fitted.candidate[self.first]], np.array(None))

    @cached_property
    def ranked(self) -> np.ndarray:
        """The entries that have a finite value, in order."""
        return self.order[np.isfinite(self.values[self.order])]

    @cached_property
    def delta(self) -> np.ndarray:
        return self.values - np.where(self.has_winner, self.values[self.first], np.nan)[self.fitted.source]

    @cached_property
    def weight(self) -> np.ndarray:
        """exp(−delta / 2), scaled to sum to 1 for each source that has a winner."""
        weight = np.nan_to_num(np.exp(-self.delta / 2))
        return weight / np.maximum(np.bincount(self.fitted.source, weight), 1)[self.fitted.source]

    def frame(self, entries: np.ndarray, **columns: Any) -> Any:
        """A pandas table of some entries: their keys if there are any, their candidates, and these columns."""
        import pandas as pd

        fitted, keys = self.fitted, self.fitted.dataset.keys
        lead: dict[str, Any] = {} if keys is None else {"key": keys[fitted.source[entries]]}
        lead["candidate"] = pd.array(fitted.labels, dtype="str").take(fitted.candidate[entries])
        return pd.DataFrame(lead | columns, copy=False)

    def table(self) -> Any:
        import pandas as pd

        fitted, order = self.fitted, self.order
        columns = {"k": fitted.k, "loglik": fitted.loglik, "effective_params": fitted.outcome("trace")}
        columns |= {name: plain(fitted, name) for name in ("tic", "aic", "bic")}
        for name in set(self.names) - columns.keys():
            columns[name] = np.where((self.names == name)[fitted.source], self.values, np.nan)
        columns |= {"delta": self.delta, "weight": self.weight}
        status = pd.array(STATUS_NAMES, dtype="str").take(fitted.status[order])
        return self.frame(order, status=status, **{name: one[order] for name, one in columns.items()})

    def doubts(self) -> str:
        """Which unranked candidates might have won, or "" if none."""
        fitted, has_winner, source = self.fitted, self.has_winner, self.fitted.source
        if has_winner.all() and fitted.is_verified.all():
            return ""
        charged = 2 * (fitted.k - fitted.loglik)
        bar = np.where(has_winner, charged[self.first], np.inf)[source]
        is_faulty = fitted.join(lambda one: np.isin(one.batch.source, list(one.solution.faults)))
        is_doubtful = ~fitted.is_verified & ~(charged >= bar) & ~(is_faulty & has_winner[source])
        doubtful, keys = self.order[is_doubtful[self.order]], fitted.dataset.keys
        lacking = "No candidate is ranked." if keys is None else f"{(~has_winner).sum():,} keys have no winner."
        if not len(doubtful):
            return "" if has_winner.all() else f"The criterion is not finite, as there are too few rows. {lacking}"
        names = listing(map(repr, fitted.labels[np.unique(fitted.candidate[doubtful])]), 12)
        parts = [f"Candidates without a verified maximum are not ranked, and these might have won: {names}."]
        first, where = doubtful[0], ""
        if keys is not None:
            where = f" at {keys[source[doubtful[:1]]].tolist()[0]!r}"
            parts.append(f"That concerns {len(np.unique(source[doubtful])):,} of {len(keys):,} keys.")
        parts += [lacking] * (not has_winner.all())
        ((candidates, _, members),) = fitted.split(doubtful[:1])
        reason = message(candidates.solution, members[0], name_rows=False)
        label, status = fitted.labels[fitted.candidate[first]], STATUS_NAMES[fitted.status[first]]
        return " ".join([*parts, f"{label!r} is {status}{where}: {reason}"])
