"""Criteria. Each is −2 loglik plus a charge, or estimates such a number, and is NaN without a verified maximum."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxlik.errors import InputError, check_choice, check_whole, did_you_mean
from jaxlik.fitting.batch import Batch
from jaxlik.fitting.results.covariances import regressors_of, why_not
from jaxlik.fitting.results.per_member import criterion as of_solution
from jaxlik.fitting.results.per_member import in_sample_criterion
from jaxlik.selection.lineup import Field, Lineup
from jaxlik.selection.resampling import need_rows
from jaxlik.selection.validation import held_out_losses

TITLES = {
    "auto": "TIC or leave-one-out",
    "tic": "TIC",
    "in_sample_tic": "in-sample TIC",
    "loo": "one-step leave-one-out",
    "aic": "AIC",
    "aicc": "AICc",
    "bic": "BIC",
    "cv": "cross-validation",
    "custom": "the given penalties",
}
CRITERIA = tuple(name for name in TITLES if name != "custom")


@dataclass(frozen=True, eq=False)
class Criterion:
    name: str
    folds: int = 10
    seed: int = 0
    penalties: Any = None  # a user's, by candidate or as a function of a table
    batches: Sequence[Batch] = ()  # of all the candidates

    @classmethod
    def of(cls, given: Any, batches: Sequence[Batch], folds: int = 10, seed: int = 0) -> "Criterion":
        """Refuse a criterion that does not apply to these candidates."""
        check_whole("folds", folds, 2)
        if callable(given) or hasattr(given, "keys"):
            return cls("custom", penalties=given)
        check_choice("criterion", given, CRITERIA)
        kind = {"aic": "model", "aicc": "model", "bic": "model", "in_sample_tic": "conditional"}.get(given)
        for reason in filter(None, (kind and why_not(batch, kind) for batch in batches)):
            raise InputError(f"With {reason} {TITLES[given]} is not valid. Use TIC.")
        if given == "cv":
            need_rows(batches, "Cross-validation")
        return cls(given, folds, seed, None, batches)

    def scores(self, field: Field) -> tuple[np.ndarray, np.ndarray]:
        """Each entry's value, (E,), and the name of the criterion that each source is ranked by, (S,)."""
        names = np.full(len(field.dataset.lengths), "tic" if self.name == "auto" else self.name, object)
        if self.name != "auto":
            return self.values(field), names
        for lineup in field.lineups:
            if not lineup.batch.checks_leverage:
                lineup.solution.with_leave_one_out(np.ones(len(lineup.batch), bool))
        is_loo = np.zeros(len(names), bool)
        is_loo[field.source[field.outcome("is_leveraged")]] = True
        values = plain(field, "tic")
        if is_loo.any():
            names[is_loo], values = "loo", np.where(is_loo[field.source], _leave_one_out(field, is_loo), values)
        return values, names

    def values(self, field: Field) -> np.ndarray:
        if self.name == "loo":
            return _leave_one_out(field, np.ones(len(field.dataset.lengths), bool))
        if self.name == "aicc":
            room = field.outcome("n") - field.k - 1
            return plain(field, "aic") + 2 * field.k * (field.k + 1) / np.where(room > 0, room, np.nan)
        if self.name == "cv":
            work = lambda lineups: held_out_losses(lineups, self.folds, self.seed)
            return 2 * _remembered(field, ("cv", self.folds, self.seed), work)
        if self.name == "in_sample_tic":
            regressors = regressors_of(*(batch.layout.binding for batch in self.batches))
            work = lambda lineups: [in_sample_criterion(one.solution, regressors) for one in lineups]
            return _remembered(field, self.name, work)
        if self.name == "custom":
            entries, values = np.flatnonzero(field.is_verified), np.full(len(field.source), np.nan)
            values[entries] = by_candidate(self.penalties, field, entries, "criterion") - 2 * field.loglik[entries]
            return values
        return plain(field, self.name)


def plain(field: Field, name: str) -> np.ndarray:
    """A criterion that every fit has."""
    return field.join(lambda one: of_solution(one.solution, name))


def _leave_one_out(field: Field, is_wanted: np.ndarray) -> np.ndarray:
    for lineup in field.lineups:
        lineup.solution.with_leave_one_out(is_wanted[lineup.batch.source])
    return plain(field, "loo")


def _remembered(field: Field, key: Any, work: Callable[[list[Lineup]], list[np.ndarray]]) -> np.ndarray:
    if due := [one for one in field.lineups if key not in one.charges]:
        for lineup, values in zip(due, work(due)):
            lineup.charges[key] = values
    return np.where(field.is_verified, field.join(lambda one: one.charges[key]), np.nan)


def by_candidate(
    given: Mapping[str, float] | Callable[[Any], Any], field: Field, entries: np.ndarray, what: str
) -> Any:
    """A user's number for each of the entries: from a mapping by candidate, or a function of a table of them."""
    if callable(given):
        found = given(field.describe(entries))
    else:
        labels = field.labels[field.candidate[entries]]
        for label in set(labels) - set(given.keys()):
            raise InputError(f"{what} has no number for the candidate {label!r}. {did_you_mean(label, given.keys())}")
        found = [given[label] for label in labels]
    try:
        return np.broadcast_to(np.asarray(found, float), len(entries))
    except (TypeError, ValueError):
        raise InputError(f"{what} must give one number for each of the {len(entries):,} candidates.") from None
