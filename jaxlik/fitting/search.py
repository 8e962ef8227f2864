"""From starts to maxima: which starts to try, the shortcuts, and second attempts."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxlik.engine import linalg
from jaxlik.engine.passes.problem import Problem
from jaxlik.engine.passes.sums import Order
from jaxlik.engine.runtime.backend import take
from jaxlik.engine.solve import steps
from jaxlik.engine.solve.descent import Descent, Loss, Whole, descend
from jaxlik.engine.solve.driver import Maximum, Status, assign, maximise, members_of, pilot
from jaxlik.engine.trace.rewrite import has_fast_form
from jaxlik.fitting.batch import Batch
from jaxlik.fitting.objective import Coordinates
from jaxlik.fitting.starts import Starts

_SAME_MAXIMUM = 1e-3


def order_of(batch: Batch) -> Order:
    return Order.PEAK if batch.checks_leverage else Order.MEAT


@dataclass(frozen=True, eq=False)
class Search:
    batch: Batch
    starts: Starts
    problem: Problem
    coordinates: Coordinates

    def take(self, index: np.ndarray) -> "Search":
        return Search(self.batch.take(index), self.starts, self.problem.take(index), take(self.coordinates, index))

    def run(self) -> tuple[Maximum, np.ndarray, np.ndarray]:
        """The maxima, how many distinct ones each member met, and which needed gammaln of a negative number."""
        batch, count = self.batch, len(self.batch)
        if batch.descent is None or batch.start is not None:
            maximum, maxima = self._from(self.first_start(), may_shorten=True)
        else:
            maximum, maxima = self._from(self._descended(batch.descent), may_shorten=False)
        needs_exact = np.zeros(count, bool)
        has_other_starts = batch.start is not None or self.starts.own is not None or self.problem.is_large
        for is_exact in [False] * has_other_starts + [True] * has_fast_form(batch.layout.traced.program):
            index = np.flatnonzero((maximum.status >= Status.STALLED) | np.isnan(maximum.value))
            if not len(index):
                break
            search = self.take(index)
            search = search._exact() if is_exact else search
            own = [] if batch.start is None and not is_exact else [self.starts.own]
            guesses = [*(one for one in own if one is not None), *self.starts.generic(batch.init)]
            again, met = search._from(search._best_of(guesses, search.problem), may_shorten=False)
            is_better = (again.status <= Status.BOUNDARY) & ~(again.value < maximum.value[index] - _SAME_MAXIMUM)
            is_unbounded = (again.status == Status.DIVERGED) & np.isnan(again.value)
            is_better |= (maximum.status[index] == Status.STALLED) & is_unbounded
            is_better |= (maximum.status[index] == Status.INVALID) & (again.status < Status.INVALID)
            better = np.flatnonzero(is_better)
            assign(maximum, index[better], members_of(again, better))
            maxima[index[better]], needs_exact[index[better]] = met[better], is_exact
        return maximum, maxima, needs_exact

    def _descended(self, descent: Descent) -> np.ndarray:
        problem, loss = self.problem, Loss(self.problem.likelihood, self.problem.penalty)
        ends = [
            descend(loss, Whole.of(problem, member), start, descent, self.batch.seed, problem.on_pass)
            for member, start in enumerate(self.first_start())
        ]
        return np.array(ends) * self.coordinates.is_free

    def _exact(self) -> "Search":
        likelihood = replace(self.batch.layout, is_fast=False).likelihood
        return replace(self, problem=replace(self.problem, likelihood=likelihood))

    def _phi(self, theta: np.ndarray) -> np.ndarray:
        """The free coordinates that come closest to a guess for each source."""
        members = self.problem.members
        theta = self.starts.for_members(theta, self.problem.source, self.batch.init)
        theta = theta if members.origin is None else theta - members.origin
        phi = linalg.apply(None if members.basis is None else linalg.transpose(members.basis), theta)
        return np.where(self.coordinates.is_free, phi, 0.0)

    def first_start(self) -> np.ndarray:
        batch = self.batch
        if batch.start is not None:
            return self.coordinates.phi(np.broadcast_to(batch.start, (len(batch), batch.layout.size)))
        if self.starts.own is not None:
            return self._phi(self.starts.own)
        return self._best_of(self.starts.generic(batch.init), (self._thinned or self.problem).rough)

    def _best_of(self, guesses: Iterable[np.ndarray], judge: Problem) -> np.ndarray:
        candidates = [self._phi(theta) for theta in guesses]
        if len(candidates) == 1:
            return candidates[0]
        if judge.is_rough:
            values = judge.rough_values(candidates)
        else:
            sums = (judge.sums(phi, order_of(self.batch)) for phi in candidates)
            values = np.array([np.where(steps.is_finite(one), one.value, np.nan) for one in sums])
        values = np.where(np.isfinite(values), values, -np.inf)
        return np.array(candidates)[np.argmax(values, axis=0), np.arange(len(self.batch))]

    @cached_property
    def is_whole(self) -> np.ndarray:
        """(m or 1, P): the coordinates that are all there is to a log or logit value."""
        layout, is_free = self.batch.layout, self.coordinates.is_free
        is_whole = np.broadcast_to(layout.likelihood.saturates, is_free.shape).copy()
        for design, start, stop in layout.likelihood.locals:
            if design is not None:
                is_whole[:, start + 1 : stop] = False
                is_whole[:, start] &= layout.names[start].endswith(".Intercept") & ~is_free[:, start + 1 : stop].any(
                    axis=1
                )
        return is_whole

    def _from(self, start: np.ndarray, *, may_shorten: bool) -> tuple[Maximum, np.ndarray]:
        if self.batch.starts > 1:
            return self._from_many(start)
        shortcut = self._shortcut(start) if may_shorten and self.batch.start is None else None
        maximum = maximise(self.problem, start, self.is_whole, order_of(self.batch), shortcut)
        return maximum, (maximum.status <= Status.BOUNDARY).astype(np.int32)

    @cached_property
    def _thinned(self) -> Problem | None:
        """The same problem on a small share of its tiles, if it has many."""
        thinned = self.problem.rows.thinned()
        return None if thinned is None or self.problem.penalty is not None else replace(self.problem, rows=thinned)

    def _shortcut(self, start: np.ndarray) -> np.ndarray | None:
        if self._thinned is not None:
            return pilot(self._thinned, start, order_of(self.batch))[1]
        batch = self.batch
        differs_only_in_mask = batch.held is None and not (batch.constants or batch.penalty or batch.init)
        if batch.keep is None or not self.starts.ground.triangles or not differs_only_in_mask:
            return None
        sources, owner = np.unique(self.problem.source, return_inverse=True)
        return self._from_full_model(start, batch.keep, sources, owner) if len(batch) >= 8 * len(sources) else None

    def _from_full_model(
        self, start: np.ndarray, keep: Any, sources: np.ndarray, owner: np.ndarray
    ) -> np.ndarray | None:
        """Each subset's maximum in the quadratic approximation to the model that holds them all."""
        ground = self.starts.ground
        batch = replace(self.batch, source=ground.sources[sources], keep=keep.any(axis=0)[None])
        problem, coordinates = ground.pose(batch, self.problem.is_large)
        problem = replace(problem, is_lingering=problem.is_large)
        full = Search(batch, self.starts, problem, coordinates)
        approach, top = pilot(problem, full.first_start(), order_of(batch))
        is_sound = (approach.verdict == steps.Verdict.CONVERGED)[owner]
        if not is_sound.any():
            return None
        curvature = np.where(linalg.outer(coordinates.is_free, coordinates.is_free), approach.information, 0.0)
        information = take(linalg.congruence(problem.members.basis, curvature), owner)
        slope = linalg.apply(information, problem.members.theta(top)[owner])
        sums = self.problem.members.project(steps.Sums(np.zeros(len(owner)), slope, information, None, None))
        lower = linalg.cholesky(sums.information)
        guess = linalg.solve_lower(lower, linalg.solve_lower(lower, sums.gradient), transposed=True)
        return np.where((is_sound & np.isfinite(guess).all(axis=1))[:, None], guess, start)

    def _from_many(self, start: np.ndarray) -> tuple[Maximum, np.ndarray]:
        """Climb from `start` and from random points around it, and keep each member's best verified maximum."""
        batch, (count, size) = self.batch, start.shape
        copies, likelihood = batch.starts, self.problem.likelihood
        # A real coordinate's unit is the distance that changes one row's log-density by about 1.
        sums = self.problem.sums(start, order_of(batch))
        sizes = self.starts.ground.sizes[self.problem.source, None]
        curvature = np.maximum(np.abs(linalg.diagonal(sums.information)), linalg.diagonal(sums.meat))
        unit = np.where(likelihood.saturates, 0.7, np.nan_to_num(np.sqrt(sizes / curvature), nan=1.0, posinf=1.0))
        for _, first, stop in likelihood.locals:
            unit[:, first + 1 : stop] /= np.sqrt(stop - first)
        noise = np.random.default_rng(batch.seed).normal(size=(copies, size))
        noise[0] = 0
        # Reals go out by several multiples of that unit; the widest reach at least as far as 0 is.
        reach = np.resize([0.5, 1.0, 2.0, 4.0, 8.0], copies)[:, None] * unit[:, None]
        reach[:, 4::5] = np.maximum(reach[:, 4::5], np.abs(start[:, None]))
        reach = np.where(likelihood.saturates, unit[:, None], reach)
        points = start[:, None] + noise * reach * self.coordinates.is_free[:, None]

        owner = np.repeat(np.arange(count), copies)
        found = maximise(
            self.problem.take(owner), points.reshape(-1, size), take(self.is_whole, owner), order_of(batch)
        )
        status, value = found.status.reshape(count, copies), found.value.reshape(count, copies)
        verified = np.where(status <= Status.BOUNDARY, value, -np.inf)
        # A path that levels off above every maximum shows that none of them is the estimate.
        height = np.where((status == Status.DIVERGED) & np.isfinite(value), value - _SAME_MAXIMUM, verified)
        # Among starts that reach the same height, the first wins, so rounding cannot swap the labels of components.
        is_best = height >= height.max(axis=1, keepdims=True) - 1e-6
        fallback = np.where(status < Status.INVALID, np.nan_to_num(value, nan=np.inf), -np.inf).argmax(axis=1)
        best = np.where(np.isfinite(verified).any(axis=1), is_best.argmax(axis=1), fallback)
        heights = np.sort(verified, axis=1)
        maxima = (np.diff(heights, axis=1, prepend=-np.inf) > _SAME_MAXIMUM).sum(axis=1)
        return members_of(found, np.arange(count) * copies + best), maxima.astype(np.int32)
