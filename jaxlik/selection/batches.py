"""Candidates as members of batches. An *entry* is one candidate on one source."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np

from jaxlik.data.binding import Binding
from jaxlik.data.dataset import Dataset
from jaxlik.engine.arrays import take
from jaxlik.engine.runtime.memory import require_memory
from jaxlik.errors import InputError
from jaxlik.fitting.batch import Batch
from jaxlik.fitting.outcome import Outcome
from jaxlik.fitting.solve import Solution
from jaxlik.model.model import Model
from jaxlik.selection.candidates.sets import MOST_CANDIDATES, Choices


@dataclass(frozen=True, eq=False)
class CandidateBatch:
    """C candidates that share one likelihood, and so one batch."""

    labels: np.ndarray  # (C,)
    batch: Batch
    candidate: np.ndarray  # (m,) which of them each member is
    axes: Sequence[Choices]
    picks: Sequence[np.ndarray]  # for each axis, each candidate's choice
    found: Solution | None = None
    charges: dict[Any, np.ndarray] = field(default_factory=dict)  # (m,) those that cost a pass or a refit

    @classmethod
    def of(
        cls,
        name: str,
        base: Batch,
        axes: Sequence[Choices],
        picks: Sequence[np.ndarray],
        source: np.ndarray,
        candidate: np.ndarray,
    ) -> "CandidateBatch":
        """`base` has one member for each source."""
        batch, parts = base.take(source), []
        for axis, pick in zip(axes, picks):
            parts.append(axis.labels[pick])
            keep, constants = take((axis.keep, dict(axis.constants)), pick[candidate])
            if keep is not None:
                batch = replace(batch, keep=keep if batch.keep is None else keep & batch.keep)
            if axis.penalty is not None:
                arguments = take(axis.penalty.arguments, pick[candidate])
                batch = replace(batch, penalty=axis.penalty._replace(arguments=arguments))
            batch = replace(batch, constants={**batch.constants, **constants})
        if not parts:
            return cls(np.array([name], object), batch, candidate, axes, picks)
        labels = reduce(lambda left, right: left + ", " + right, parts)
        return cls(f"{name}: " + labels if name else labels, batch, candidate, axes, picks)

    @classmethod
    def crossing(cls, name: str, base: Batch, axes: Sequence[Choices]) -> "CandidateBatch":
        """Every combination of the axes' choices, on every source."""
        shape = [len(axis.labels) for axis in axes]
        if (count := math.prod(shape)) > MOST_CANDIDATES:
            raise InputError(
                f"That makes {count:,} candidates, and the limit is {MOST_CANDIDATES:,}. Use fewer values, max_terms "
                "or keep, or search with jl.stepwise (width= makes it a beam search)."
            )
        members = count * len(base)
        require_memory(members * (30.0 * base.layout.size + 150), f"The results of {members:,} fits")
        picks = np.unravel_index(np.arange(count), shape) if axes else ()
        source, candidate = np.repeat(np.arange(len(base)), count), np.tile(np.arange(count), len(base))
        return cls.of(name, base, axes, picks, source, candidate)

    def repeated(self, solution: Solution) -> "CandidateBatch":
        """The same candidates, all fitted in turn to each source of another data set."""
        candidate = np.resize(np.arange(len(self.labels)), len(solution))
        return CandidateBatch(self.labels, solution.batch, candidate, self.axes, self.picks, solution)

    @property
    def solution(self) -> Solution:
        assert self.found is not None
        return self.found

    def is_kept(self, members: np.ndarray) -> np.ndarray:
        """(members, P): the coordinates that they do not hold at zero."""
        keep = True if self.batch.keep is None else take(self.batch.keep, members)
        return np.broadcast_to(keep, (len(members), self.batch.layout.size))

    def own(self, members: np.ndarray, bind: Callable[[Model], Binding] | None = None) -> Solution:
        """Some members that are all one candidate, as if it had been fitted alone. `bind` learns its design."""
        found = self.solution if len(members) == len(self.batch) else self.solution.take(members)
        batch, model = replace(found.batch, pinned=None), found.batch.layout.model
        for axis, pick in zip(self.axes, self.picks):
            # A penalty is a function of the full model's parameters, so its subsets keep their zeros.
            if axis.edit is not None and (axis.keep is None or batch.penalty is None):
                model = axis.edit(model, pick[self.candidate[members[0]]])
        if model is batch.layout.model:
            return replace(found, batch=batch, is_selected=True, kept=list(found.kept or ()))
        layout = replace(batch.layout, binding=Binding.of(model, batch.dataset) if bind is None else bind(model))
        columns = [batch.layout.names.index(name) for name in layout.names]
        outcome = Outcome(*(one if one.ndim == 1 else one[:, columns] for one in found.outcome))
        keep = self.is_kept(members[:1])[:, columns]
        batch = replace(batch, layout=layout, keep=None if keep.all() else keep, constants={}, init={}, start=None)
        return Solution(batch, outcome, found.faults, is_selected=True)


@dataclass(frozen=True, eq=False)
class CandidateFits:
    """The entries of some solved batches, end to end. Arrays are (E,), and every source has at least one entry."""

    batches: Sequence[CandidateBatch]

    @property
    def dataset(self) -> Dataset:
        return self.batches[0].batch.dataset

    def join(self, function: Callable[[CandidateBatch], np.ndarray]) -> np.ndarray:
        return np.concatenate([function(one) for one in self.batches])

    def outcome(self, name: str) -> np.ndarray:
        return self.join(lambda one: getattr(one.solution.outcome, name))

    @cached_property
    def labels(self) -> np.ndarray:
        """(C,)"""
        return self.join(lambda one: one.labels)

    @cached_property
    def candidate(self) -> np.ndarray:
        """Each entry's position in `labels`."""
        firsts = np.cumsum([0, *(len(one.labels) for one in self.batches)])
        return np.concatenate([one.candidate + first for one, first in zip(self.batches, firsts)])

    @cached_property
    def source(self) -> np.ndarray:
        return self.join(lambda one: one.batch.source)

    @cached_property
    def k(self) -> np.ndarray:
        return self.join(lambda one: one.solution.outcome.is_active.sum(axis=1))

    @cached_property
    def loglik(self) -> np.ndarray:
        return self.outcome("loglik")

    @cached_property
    def status(self) -> np.ndarray:
        return self.outcome("status")

    @property
    def is_verified(self) -> np.ndarray:
        return self.outcome("is_ranked")

    def split(self, entries: np.ndarray) -> Iterator[tuple[CandidateBatch, np.ndarray, np.ndarray]]:
        """For each batch that has some of the entries: their positions in `entries`, and its members."""
        firsts = np.cumsum([0, *(len(one.batch) for one in self.batches)])
        owner = np.searchsorted(firsts, entries, side="right") - 1
        for number in np.unique(owner):
            where = np.flatnonzero(owner == number)
            yield self.batches[number], where, entries[where] - firsts[number]

    def own(self, entries: np.ndarray, bind: Callable[[Model], Binding] | None = None) -> Solution:
        """The fits of entries that are all one candidate."""
        ((candidates, _, members),) = self.split(entries)
        return candidates.own(members, bind)

    def describe(self, entries: np.ndarray) -> Any:
        """A table of what a user's penalty or prior may depend on."""
        import pandas as pd

        keys = self.dataset.keys
        columns = {} if keys is None else {"key": keys[self.source[entries]]}
        columns |= {"candidate": self.labels[self.candidate[entries]], "k": self.k[entries]}
        columns |= {"n": self.outcome("n")[entries], "loglik": self.loglik[entries]}
        return pd.DataFrame(columns | {"effective_params": self.outcome("trace")[entries]})
