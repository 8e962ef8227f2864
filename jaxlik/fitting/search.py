"""From starts to maxima: which starts to try, the shortcuts, and second attempts."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxlik.engine import linalg
from jaxlik.engine.arrays import Array, choose, members_of, namespace, put, record, stacked, take, zeros
from jaxlik.engine.passes.likelihood import Sums
from jaxlik.engine.passes.problem import Problem
from jaxlik.engine.passes.sums import Order
from jaxlik.engine.runtime.transfer import Packed
from jaxlik.engine.solve import steps
from jaxlik.engine.solve.descent import Loss, Whole, descend
from jaxlik.engine.solve.driver import Maximum, Status, approach, maximise
from jaxlik.engine.solve.sweeps import Objective
from jaxlik.fitting.batch import Batch
from jaxlik.fitting.objective import Coordinates, TiledData
from jaxlik.fitting.starts import GivenStart, Starts

_SAME_MAXIMUM = 1e-3


class Found(NamedTuple):
    maximum: Maximum
    maxima: Array  # how many distinct ones each member met


def order_of(batch: Batch) -> Order:
    return Order.PEAK if batch.checks_leverage else Order.MEAT


def find(tiled: TiledData, batch: Batch, source: np.ndarray) -> tuple[Problem, Coordinates, Found]:
    """Maximise members that read these of the sources. Those that fail get other starts."""
    backend, layout, descent = batch.backend, batch.layout, batch.effort.descent
    search, coordinates = Search.of(tiled, batch, source)
    problem = search.problem
    if descent is not None and batch.start is None:
        loss, seed = Loss(problem.likelihood, problem.penalty), batch.effort.seed
        ends = [descend(loss, Whole.of(problem, i), start, descent, seed) for i, start in enumerate(search.start())]
        search = replace(search, candidates=(np.array(ends) * coordinates.is_free)[None], may_shorten=False)
    elif search.may_shorten:
        search = _with_full_model(search, tiled, batch, source)
    found, has_failed = backend.run(_first, search)
    has_other_starts = batch.start is not None or layout.model.density.start is not None or not tiled.batch.is_small
    if has_other_starts and len(index := np.flatnonzero(has_failed.read())):
        index = backend.padded(index)
        part = replace(batch, redrawn=None).take(index)
        starts = Starts.of(tiled, part, by_rule=batch.start is not None, generic=True)
        found = backend.run(_again, Search.of(tiled, part, source[index], starts)[0], found, index)
    return problem, coordinates, found


def _first(search: "Search") -> tuple[Found, Packed]:
    """With the members that failed."""
    found = Found(*search.run())
    return found, Packed.of((found.maximum.status >= Status.STALLED) | (found.maximum.value != found.maximum.value))


def _again(search: "Search", found: Found, index: Array) -> Found:
    (again, maxima), old = search.run(), members_of(found, index)
    is_better = (again.status <= Status.BOUNDARY) & ~(again.value < old.maximum.value - _SAME_MAXIMUM)
    is_unbounded = (again.status == Status.DIVERGED) & (again.value != again.value)
    is_better |= (old.maximum.status == Status.STALLED) & is_unbounded
    is_better |= (old.maximum.status == Status.INVALID) & (again.status < Status.INVALID)
    return put(found, index, choose(is_better, Found(again, maxima), old))


def _with_full_model(search: "Search", tiled: TiledData, batch: Batch, source: np.ndarray) -> "Search":
    """Many members that differ only in their masks can start from the model that holds them all."""
    if batch.keep is None or not tiled.whitening.triangles or batch.constants or batch.penalty or batch.init:
        return search
    sources = np.flatnonzero(np.bincount(source))
    if len(batch) < 8 * len(sources) or search.noise is not None or tiled.rows.has_thinned:
        return search
    full = replace(batch, source=tiled.sources[sources], keep=np.atleast_2d(batch.keep.any(axis=0)))
    return replace(search, full=Search.of(tiled, full, sources)[0], owner=np.searchsorted(sources, source))


@record(static="order intercepts may_shorten is_small")
class Search:
    problem: Problem
    candidates: Array  # (C, m, P) starts, of which the best is used
    order: Order
    intercepts: tuple[int, ...]  # their positions
    may_shorten: bool
    is_small: bool
    noise: Array = None  # (starts, P), to climb from random points around the start too
    sizes: Array = None  # (m, 1) n, for that
    full: "Search | None" = None  # of the models that hold all the members' coordinates
    owner: Array = None  # (m,) which of those holds each member's

    @classmethod
    def of(
        cls, tiled: TiledData, batch: Batch, source: np.ndarray, starts: Starts | GivenStart | None = None
    ) -> tuple["Search", Coordinates]:
        """From these `starts`, or else from those that are tried first."""
        layout, (copies, seed, _), may_shorten = batch.layout, batch.effort, starts is None and batch.start is None
        if starts is None:
            starts = Starts.of(tiled, batch, by_rule=True, generic=False) if may_shorten else GivenStart(batch.start)
        problem, coordinates, candidates = tiled.pose(batch, source, starts)
        intercepts = tuple(x.start for x in layout.likelihood.locals if layout.names[x.start].endswith(".Intercept"))
        search = cls(problem, candidates, order_of(batch), intercepts, may_shorten, tiled.batch.is_small)
        if copies > 1:
            noise = np.random.default_rng(seed).normal(size=(copies, layout.size)) * (np.arange(copies) > 0)[:, None]
            search = replace(search, noise=noise, sizes=tiled.inputs.sizes[source, None])
        return search, coordinates

    def run(self) -> tuple[Maximum, Array]:
        """The maxima, and how many distinct ones each member met."""
        start, shortcut = self.start(), None
        if self.noise is not None:
            return self._from_many(start)
        if self._thinned is not None:
            shortcut = approach(Objective(self._thinned), start, self.order)[1]
        elif self.full is not None:
            shortcut = self._from_full_model(self.full, start)
        maximum = maximise(Objective(self.problem), start, self.is_whole, self.order, shortcut)
        return maximum, (maximum.status <= Status.BOUNDARY).astype(np.int32)

    def start(self) -> Array:
        """(m, P): the best of the candidates."""
        xp, judge = namespace(self.candidates), self._thinned or self.problem
        if len(self.candidates) == 1:
            return self.candidates[0]
        if self.may_shorten and not self.is_small and judge.can_narrow:
            values = judge.float32_values(self.candidates)
        else:
            value = lambda sums: xp.where(steps.is_finite(sums), sums.value, np.nan)
            values = stacked(lambda phi: value(judge.sums(phi, self.order)), self.candidates)
        return self.candidates[xp.where(xp.isfinite(values), values, -np.inf).argmax(axis=0), xp.arange(len(judge))]

    @cached_property
    def is_whole(self) -> Array:
        """(m or 1, P): the coordinates that are all there is to a log or logit value."""
        is_free, likelihood = self.problem.members.free, self.problem.likelihood
        is_whole = is_free | True
        for design, start, stop in likelihood.locals:
            if design is not None:
                is_alone = ~is_free[:, start + 1 : stop].any(axis=1, keepdims=True) & (start in self.intercepts)
                is_whole = put(is_whole, np.s_[:, start:stop], is_alone & (np.arange(start, stop) == start))
        return is_whole & likelihood.saturates

    @cached_property
    def _thinned(self) -> Problem | None:
        """The same problem on a small share of its tiles, if it has many."""
        problem = self.problem
        is_usable = self.may_shorten and problem.rows.has_thinned and problem.penalty is None
        return replace(problem, rows=problem.rows.thinned()) if is_usable else None

    def _from_full_model(self, full: "Search", start: Array) -> Array:
        """Each subset's maximum in the quadratic approximation to the model that holds them all."""
        xp, members = namespace(start), full.problem.members
        found, top = approach(
            Objective(replace(full.problem, has_stragglers=full.problem.is_large)), full.start(), self.order
        )
        curvature = xp.where(linalg.outer(members.free, members.free), found.point.information, 0.0)
        information = take(linalg.congruence(members.basis, curvature), self.owner)
        slope = linalg.apply(information, members.theta(top)[self.owner])
        sums = self.problem.members.project(Sums(zeros(start), slope, information, None, None))
        lower = linalg.cholesky(sums.information)
        guess = linalg.solve_lower(lower, linalg.solve_lower(lower, sums.gradient), transposed=True)
        return choose(
            (found.verdict == steps.Verdict.CONVERGED)[self.owner] & xp.isfinite(guess).all(axis=1), guess, start
        )

    def _from_many(self, start: Array) -> tuple[Maximum, Array]:
        """Climb from `start` and from random points around it, and keep each member's best verified maximum."""
        xp, (count, size), copies, likelihood = namespace(start), start.shape, len(self.noise), self.problem.likelihood
        # A real coordinate's unit is the distance that changes one row's log-density by about 1.
        sums, shares = self.problem.sums(start, self.order), np.ones(size)
        curvature = xp.maximum(xp.abs(linalg.diagonal(sums.information)), linalg.diagonal(sums.meat))
        for _, first, stop in likelihood.locals:
            shares[first + 1 : stop] = 1 / np.sqrt(stop - first)
        unit = xp.nan_to_num(xp.sqrt(self.sizes / curvature), nan=1.0, posinf=1.0)
        unit = (xp.where(likelihood.saturates, 0.7, unit) * shares)[:, None]
        # Reals go out by several multiples of that unit; the widest reach at least as far as 0 is.
        multiples = np.resize([0.5, 1.0, 2.0, 4.0, 8.0], copies)[:, None]
        reach = xp.where(
            likelihood.saturates, unit, xp.maximum(multiples * unit, (multiples == 8) * abs(start[:, None]))
        )
        points = start[:, None] + self.noise * reach * self.problem.members.free[:, None]

        owner = xp.arange(count * copies) // copies
        found = maximise(
            Objective(self.problem.take(owner)), points.reshape(-1, size), take(self.is_whole, owner), self.order
        )
        status, value = found.status.reshape(count, copies), found.value.reshape(count, copies)
        verified = xp.where(status <= Status.BOUNDARY, value, -np.inf)
        # A path that levels off above every maximum shows that none of them is the estimate.
        height = xp.where((status == Status.DIVERGED) & xp.isfinite(value), value - _SAME_MAXIMUM, verified)
        # Among starts that reach the same height, the first wins, so rounding cannot swap the labels of components.
        is_best = height >= height.max(axis=1, keepdims=True) - 1e-6
        fallback = xp.where(status < Status.INVALID, xp.nan_to_num(value, nan=np.inf), -np.inf).argmax(axis=1)
        best = xp.where(xp.isfinite(verified).any(axis=1), is_best.argmax(axis=1), fallback)
        maxima = (xp.diff(xp.sort(verified, axis=1), axis=1, prepend=-np.inf) > _SAME_MAXIMUM).sum(axis=1)
        return members_of(found, xp.arange(count) * copies + best), maxima.astype(np.int32)
