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
from jaxlik.selection.batches import CandidateBatch, CandidateFits
from jaxlik.selection.resampling import need_rows
from jaxlik.selection.validation import held_out_losses

TITLES = {
    "auto": "TIC, or leave-one-out at high leverage",
    "tic": "TIC",
    "in_sample_tic": "in-sample TIC",
    "loo": "leave-one-out",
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

    def scores(self, fitted: CandidateFits) -> tuple[np.ndarray, np.ndarray]:
        """Each entry's value, (E,), and the name of the criterion that each source is ranked by, (S,)."""
        names = np.full(len(fitted.dataset.lengths), "tic" if self.name == "auto" else self.name, object)
        if self.name != "auto":
            return self.values(fitted), names
        for candidates in fitted.batches:
            if not candidates.batch.checks_leverage:
                candidates.solution.with_leave_one_out(np.ones(len(candidates.batch), bool))
        names[fitted.source[fitted.outcome("is_leveraged")]] = "auto"
        return np.where(fitted.outcome("is_leveraged"), plain(fitted, "loo"), plain(fitted, "tic")), names

    def values(self, fitted: CandidateFits) -> np.ndarray:
        if self.name == "loo":
            for candidates in fitted.batches:
                candidates.solution.with_leave_one_out(np.ones(len(candidates.batch), bool))
        if self.name == "aicc":
            room = fitted.outcome("n") - fitted.k - 1
            return plain(fitted, "aic") + 2 * fitted.k * (fitted.k + 1) / np.where(room > 0, room, np.nan)
        if self.name == "cv":
            work = lambda batches: held_out_losses(batches, self.folds, self.seed)
            return 2 * _remembered(fitted, ("cv", self.folds, self.seed), work)
        if self.name == "in_sample_tic":
            regressors = regressors_of(*(batch.layout.binding for batch in self.batches))
            work = lambda batches: [in_sample_criterion(one.solution, regressors) for one in batches]
            return _remembered(fitted, self.name, work)
        if self.name == "custom":
            entries, values = np.flatnonzero(fitted.is_verified), np.full(len(fitted.source), np.nan)
            values[entries] = by_candidate(self.penalties, fitted, entries, "criterion") - 2 * fitted.loglik[entries]
            return values
        return plain(fitted, self.name)


def plain(fitted: CandidateFits, name: str) -> np.ndarray:
    """A criterion that every fit has."""
    return fitted.join(lambda one: of_solution(one.solution, name))


def _remembered(
    fitted: CandidateFits, key: Any, work: Callable[[list[CandidateBatch]], list[np.ndarray]]
) -> np.ndarray:
    if due := [one for one in fitted.batches if key not in one.charges]:
        for candidates, values in zip(due, work(due)):
            candidates.charges[key] = values
    return np.where(fitted.is_verified, fitted.join(lambda one: one.charges[key]), np.nan)


def by_candidate(
    given: Mapping[str, float] | Callable[[Any], Any], fitted: CandidateFits, entries: np.ndarray, what: str
) -> Any:
    """A user's number for each of the entries: from a mapping by candidate, or a function of a table of them."""
    if callable(given):
        found = given(fitted.describe(entries))
    else:
        labels = fitted.labels[fitted.candidate[entries]]
        for label in set(labels) - set(given.keys()):
            raise InputError(f"{what} has no number for the candidate {label!r}. {did_you_mean(label, given.keys())}")
        found = [given[label] for label in labels]
    try:
        return np.broadcast_to(np.asarray(found, float), len(entries))
    except (TypeError, ValueError):
        raise InputError(f"{what} must give one number for each of the {len(entries):,} candidates.") from None
