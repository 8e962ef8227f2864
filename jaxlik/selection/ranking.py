"""The result of a selection. Arrays are (S, C): sources by candidates."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from jaxlik.engine.solver import Status
from jaxlik.errors import did_you_mean, listing
from jaxlik.fitting.fits import Fit, Fits
from jaxlik.fitting.messages import STATUS_NAMES, message
from jaxlik.fitting.results import criterion
from jaxlik.fitting.solve import Solution
from jaxlik.selection.candidates import Lineup


class _OnDemand(Mapping):
    """A mapping whose values are made from their positions when asked for."""

    def __init__(self, keys: Sequence[Any], make: Callable[[int], Any]) -> None:
        self._positions, self._make = {key: position for position, key in enumerate(keys)}, make

    def __getitem__(self, key: Any) -> Any:
        if key not in self._positions:
            raise KeyError(f"{key!r}. {did_you_mean(key, list(self._positions)[:2000])}")
        return self._make(self._positions[key])

    def __iter__(self) -> Iterator[Any]:
        return iter(self._positions)

    def __len__(self) -> int:
        return len(self._positions)


class Selection:
    """Candidates in order of a criterion. With `by` or `over`, each key has its own order."""

    def __init__(self, lineups: Sequence[Lineup], solutions: Sequence[Solution], name: str) -> None:
        self._lineups, self._solutions, self._dataset = lineups, solutions, lineups[0].batch.dataset
        self._labels = np.concatenate([lineup.labels for lineup in lineups])
        self._status = self._join(lambda one: one.outcome.status)
        self._names = np.full(len(self._status), "tic" if name == "auto" else name, object)
        if name == "auto":
            self._names[self._join(lambda one: one.outcome.is_leveraged).any(axis=1)] = "loo"
        is_loo = self._names == "loo"
        for lineup, solution in zip(lineups, solutions):
            solution.with_leave_one_out(np.repeat(is_loo, len(lineup.labels)))
        self._values = self._criterion("tic" if name == "auto" else name)
        if is_loo.any():
            self._values = np.where(is_loo[:, None], self._criterion("loo"), self._values)
        self._k = self._join(lambda one: one.outcome.is_active.sum(axis=1))
        self._loglik = self._join(lambda one: one.outcome.loglik)
        # Unranked candidates come last, in order of how well they fit.
        self._order = np.lexsort((self._k - self._loglik, self._values), axis=1)
        self._has_winner = np.isfinite(self._values).any(axis=1)

    def _join(self, function: Callable[[Solution], np.ndarray]) -> np.ndarray:
        return np.hstack([function(one).reshape(len(self._dataset.lengths), -1) for one in self._solutions])

    def _criterion(self, name: str) -> np.ndarray:
        return self._join(lambda one: criterion(one, name))

    def _locate(self, candidate: int) -> tuple[Lineup, Solution, int]:
        for lineup, solution in zip(self._lineups, self._solutions):
            if candidate < len(lineup.labels):
                return lineup, solution, candidate
            candidate -= len(lineup.labels)
        raise IndexError(candidate)

    def _own(self, candidate: int, sources: np.ndarray) -> Solution:
        lineup, solution, position = self._locate(candidate)
        is_whole = lineup.model_of is None and len(sources) == len(solution)
        return solution if is_whole else lineup.own(solution, position, sources)

    def _by_key(self, values: np.ndarray, name: str) -> Any:
        import pandas as pd

        keys = pd.Index(self._dataset.keys, name="key", tupleize_cols=False)
        return pd.Series(values, index=keys, name=name, dtype=object)

    @property
    def criterion(self) -> Any:
        """The name of the criterion that ranks. With `by` or `over`, a Series with one for each key."""
        return self._names[0] if self._dataset.keys is None else self._by_key(self._names, "criterion")

    @cached_property
    def best(self) -> Any:
        """The winner's `Fit`. With `by` or `over`, a mapping from each key to its winner's."""
        winner = lambda source: Fit(self._own(self._order[source, 0], np.array([source])))
        return winner(0) if self._dataset.keys is None else _OnDemand(self._dataset.keys.tolist(), winner)

    @cached_property
    def fits(self) -> Mapping[str, Any]:
        """Each candidate's `Fit`, or its `Fits` with `by` or `over`."""
        kind, sources = Fit if self._dataset.keys is None else Fits, np.arange(len(self._status))
        return _OnDemand(self._labels.tolist(), lambda candidate: kind(self._own(candidate, sources)))

    @property
    def winners(self) -> Any:
        """With `by` or `over`: a Series from each key to its winner, or to None if no candidate is ranked."""
        if self._dataset.keys is None:
            raise AttributeError("winners needs by= or over=. The one winner here is .best.")
        return self._by_key(np.where(self._has_winner, self._labels[self._order[:, 0]], None), "candidate")  # type: ignore[call-overload]

    @cached_property
    def table(self) -> Any:
        """One row for each candidate, best first; with `by` or `over`, for each key and candidate."""
        import pandas as pd

        ordered = lambda values: np.take_along_axis(values, self._order, axis=1).ravel()
        delta = self._values - np.take_along_axis(self._values, self._order[:, :1], axis=1)
        weight = np.nan_to_num(np.exp(-delta / 2))
        keys, count = self._dataset.keys, len(self._labels)
        columns: dict[str, Any] = {} if keys is None else {"key": np.repeat(keys, count)}
        columns |= {
            "candidate": pd.array(self._labels, dtype="str").take(self._order.ravel()),
            "status": pd.array(STATUS_NAMES, dtype="str").take(ordered(self._status)),
            "k": ordered(self._k),
            "loglik": ordered(self._loglik),
            "effective_params": ordered(self._join(lambda one: one.outcome.trace)),
            **{name: ordered(self._criterion(name)) for name in ("tic", "aic", "bic")},
        }
        if (is_loo := self._names == "loo").any():
            columns["loo"] = ordered(np.where(is_loo[:, None], self._values, np.nan))
        columns |= {
            "delta": ordered(delta),
            "weight": ordered(weight / np.maximum(weight.sum(axis=1, keepdims=True), 1)),
        }
        return pd.DataFrame(columns, copy=False)

    def doubts(self) -> str:
        """Which unranked candidates might have won, or "" if none."""
        charged, status = 2 * (self._k - self._loglik), self._status
        winner = np.where(self._has_winner[:, None], np.take_along_axis(charged, self._order[:, :1], axis=1), np.inf)
        is_faulty = self._join(lambda one: np.isin(one.batch.source, list(one.faults)))
        is_doubtful = (status > Status.BOUNDARY) & ~(charged >= winner) & ~(is_faulty & self._has_winner[:, None])
        if not is_doubtful.any():
            return ""
        source = int(is_doubtful.any(axis=1).argmax())
        first = next(int(one) for one in self._order[source] if is_doubtful[source, one])
        lineup, solution, position = self._locate(first)
        reason = message(solution, source * len(lineup.labels) + position, name_rows=False)
        names = listing(map(repr, self._labels[is_doubtful.any(axis=0)]), 12)
        keys, where = self._dataset.keys, ""
        text = f"Candidates without a verified maximum are not ranked, and these might have won: {names}."
        if keys is not None:
            where = f" at {keys[source : source + 1].tolist()[0]!r}"
            text += f" That concerns {is_doubtful.any(axis=1).sum():,} of {len(keys):,} keys."
        if not self._has_winner.all():
            text += (
                " No candidate is ranked." if keys is None else f" {(~self._has_winner).sum():,} keys have no winner."
            )
        return f"{text} {self._labels[first]!r} is {STATUS_NAMES[status[source, first]]}{where}: {reason}"

    def __repr__(self) -> str:
        keys = "" if self._dataset.keys is None else f" for each of {len(self._status):,} keys"
        return f"<Selection among {len(self._labels):,} candidates{keys}>"
