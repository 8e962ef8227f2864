"""Stepwise and beam search over a parameter's terms, one batch a step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxlik.engine.runtime.progress import Progress
from jaxlik.errors import InputError, check_choice, check_whole
from jaxlik.fitting.batch import Batch
from jaxlik.fitting.solve import Outcome
from jaxlik.selection.batches import CandidateBatch, CandidateFits
from jaxlik.selection.candidates.narrow import Narrower
from jaxlik.selection.candidates.sets import CandidateSet, Choices, each_of
from jaxlik.selection.candidates.subsets import OptionalTerms, Subsets
from jaxlik.selection.criteria import Criterion


def stepwise(
    model: Any,
    *,
    of: str | None = None,
    keep: Any = (),
    max_terms: int | None = None,
    width: int = 1,
    direction: str = "both",
    max_steps: int | None = None,
) -> Any:
    """The subsets that a search visits, as candidates for `select`. Arguments that `subsets` has mean the same.

    Each step fits, as one batch, every subset that is one term away from the `width` best so far, by the criterion of
    `select`. It stops when those have no neighbours left to try. With `by` or `over`, each key has its own search.

    Args:
        width: 1 is stepwise selection. More is a beam search, which can see past a step that does not improve.
        direction: "forward" only adds terms, starting from `keep`, and "both" also drops them. "backward" starts from
            all the terms and only drops them.
        max_steps: Stop after this many steps.
    """
    check_whole("width", width, 1)
    if max_steps is not None:
        check_whole("max_steps", max_steps, 1)
    check_choice("direction", direction, ("both", "forward", "backward"))
    if direction == "backward" and max_terms is not None:
        raise InputError("A backward search starts from all the terms, so it cannot take max_terms.")

    def searched(given: CandidateSet) -> CandidateSet:
        search = Stepwise(Subsets.of(given, of, keep, max_terms), width, direction, max_steps)
        return given.crossed(search, is_search=True)

    return each_of(model, "stepwise", searched)


@dataclass(frozen=True, eq=False)
class Stepwise:
    subsets: Subsets
    width: int
    direction: str
    max_steps: int | None

    @property
    def subject(self) -> str:
        return self.subsets.parameter

    def on(self, name: str, base: Batch, axes: Sequence[Choices]) -> "Search":
        optional = self.subsets.optional_terms(base.layout)
        if not optional.is_maskable:
            raise InputError(
                f"In {optional.parameter}'s formula, how a factor is coded depends on which terms are in, so one batch "
                "cannot search them. Keep the intercept, and give each interaction its main effects."
            )
        return Search(self, optional, name, base, CandidateBatch.crossing(name, base, axes))


@dataclass(frozen=True, eq=False)
class Search:
    """One search for each member of `tracks`. A *visit* is a track and its (T,) chosen terms."""

    rules: Stepwise
    optional: OptionalTerms
    name: str
    base: Batch
    tracks: CandidateBatch

    def run(self, criterion: Criterion) -> CandidateBatch:
        rules, count, size = self.rules, len(self.tracks.batch), len(self.optional.terms)
        track = np.arange(count)
        chosen = np.tile(self.optional.is_kept | (rules.direction == "backward"), (count, 1))
        # The start needs no ranking, so its neighbours join it in the first batch.
        more = self._neighbours(track, chosen)
        track, chosen = np.concatenate([track, more[0]]), np.concatenate([chosen, more[1]])
        is_expanded, steps, done = np.arange(len(track)) < count, [], 0
        # Every step is cut to one tile, so the first compiles for them all.
        tiling = self.tracks.batch.take(np.repeat(np.arange(count), rules.width * size + 1)).tiling
        solver = Narrower(self.optional.parameter, tiling, criterion.name == "loo")
        with Progress(0, "Searching") as progress:
            while done < len(track):
                step = self._candidates(track[done:], chosen[done:])
                steps.append(replace(step, found=solver.solve(step.batch, progress)))
                done = len(track)
                if len(steps) == rules.max_steps:
                    break
                due = self._beam(track, CandidateFits(steps), criterion)
                due = due[~is_expanded[due]]
                is_expanded[due] = True
                more = self._neighbours(track[due], chosen[due])
                track, chosen = np.concatenate([track, more[0]]), np.concatenate([chosen, more[1]])
                first = np.sort(_distinct(track, chosen)[0])
                track, chosen = track[first], chosen[first]
                is_expanded = np.concatenate([is_expanded, np.zeros(len(track) - done, bool)])
        return self._gathered(self._candidates(track, chosen), steps)

    def _beam(self, track: np.ndarray, fitted: CandidateFits, criterion: Criterion) -> np.ndarray:
        """Each track's best visits. One that has none ranked goes on from those that fit best for their size."""
        values, plain = criterion.scores(fitted)[0], fitted.k - fitted.loglik
        order = np.lexsort((plain, values, track))
        place = np.arange(len(order)) - np.searchsorted(track[order], track[order])
        is_lost = np.bincount(track, np.isfinite(values)) == 0
        is_usable = np.isfinite(values) | (is_lost[track] & np.isfinite(plain))
        return order[(place < self.rules.width) & is_usable[order]]

    def _neighbours(self, track: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        optional, direction = self.optional, self.rules.direction
        may_add = ~chosen & ~(~chosen @ optional.needs.T) & (chosen.sum(axis=1, keepdims=True) < optional.most)
        may_drop = chosen & ~(chosen @ optional.needs) & ~optional.is_kept
        visit, term = np.nonzero((may_add & (direction != "backward")) | (may_drop & (direction != "forward")))
        changed = chosen[visit]
        changed[np.arange(len(visit)), term] ^= True
        return track[visit], changed

    def _candidates(self, track: np.ndarray, chosen: np.ndarray) -> CandidateBatch:
        tracks = self.tracks
        first, candidate = _distinct(tracks.candidate[track], chosen)
        axes = [*tracks.axes, self.optional.choices(chosen[first])]
        picks = [*(pick[tracks.candidate[track[first]]] for pick in tracks.picks), np.arange(len(first))]
        return CandidateBatch.of(self.name, self.base, axes, picks, tracks.batch.source[track], candidate)

    @staticmethod
    def _gathered(whole: CandidateBatch, steps: Sequence[CandidateBatch]) -> CandidateBatch:
        solutions = [step.solution for step in steps]
        outcome = Outcome(*map(np.concatenate, zip(*(one.outcome for one in solutions))))
        batch = replace(whole.batch, pinned=solutions[-1].batch.pinned)
        known = [key for key in steps[0].charges if all(key in step.charges for step in steps)]
        charges = {key: np.concatenate([step.charges[key] for step in steps]) for key in known}
        return replace(whole, batch=batch, found=replace(solutions[0], batch=batch, outcome=outcome), charges=charges)


def _distinct(number: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each distinct pair of a number and some terms first occurs, and which pair each row is."""
    rows = np.hstack([number.astype(">i8")[:, None].view(np.uint8), np.packbits(chosen, axis=1)])
    packed = np.ascontiguousarray(rows).view(f"V{rows.shape[1]}")[:, 0]
    _, first, inverse = np.unique(packed, return_index=True, return_inverse=True)
    return first, inverse
