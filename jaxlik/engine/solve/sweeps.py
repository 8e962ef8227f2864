"""Iterate one tier until every member has a verdict. A sweep is one pass and one step, for those that have none yet."""

import itertools
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import jax
import numpy as np

from jaxlik.engine.arrays import Array, members_of, namespace, put, size_class, updated, zeros
from jaxlik.engine.passes.likelihood import Sums
from jaxlik.engine.passes.problem import Problem
from jaxlik.engine.passes.sums import Order
from jaxlik.engine.solve import steps
from jaxlik.engine.solve.steps import Point, State, Tier, Verdict

_PATIENCE = 25  # sweeps, after which a smaller tile for the last few members is worth compiling
_BLOCK = 2**22  # numbers in the matrices of the members that a program steps together


@dataclass(frozen=True, eq=False)
class Objective:
    """A problem as the solver sees it. This one forms the information; `matrix_free` has one that does not."""

    problem: Problem
    patience = 2000
    damped_step = staticmethod(steps.damped_step)

    @property
    def saturates(self) -> np.ndarray:
        return self.problem.likelihood.saturates

    @property
    def pilot(self) -> "Objective":
        return replace(self, problem=self.problem.pilot)

    def take(self, index: Array) -> "Objective":
        return replace(self, problem=self.problem.take(index))

    def holding(self, is_held: Array) -> Self:
        return replace(self, problem=self.problem.holding(is_held))

    def blank(self, order: Order) -> Sums:
        return self.problem.blank(order)

    def assess(self, state: State, order: Order, due: Array | None) -> tuple[Point, tuple]:
        """The point at the state's trial, and its meat and peak."""
        sums = self.problem.sums(state.trial, order, due)
        return steps.assess(state.trial, sums), sums[3:]


class Ascent(NamedTuple):
    """Where one tier left each member. `meat` and `peak` belong to that point only if it converged."""

    point: Point
    verdict: Array
    meat: Array
    peak: Array

    @classmethod
    def blank(cls, objective: Objective, start: Array, order: Order) -> "Ascent":
        sums, vector = objective.blank(order), lambda: zeros(start, start.shape[1])
        point = Point(vector(), *sums[:3], vector(), zeros(start), zeros(start))
        return cls(point, zeros(start, dtype=np.int32), *sums[3:])


def climb(objective: Objective, start: Array, tier: Tier, order: Order, due: Array, before: Array) -> Ascent:
    """The members that are `due` climb from `start`. What the result holds for the others means nothing."""
    blank = objective.blank(order)
    if namespace(start) is np:
        return _on_host(objective, steps.unstarted(np.asfortranarray(start), blank, before), tier, order, due)
    state = steps.unstarted(start, blank, before)._replace(verdict=~due * np.int32(Verdict.STOPPED))
    block, members = size_class(_BLOCK // (start.shape[1] ** 2 + 16)), jax.numpy.arange(len(start))
    running = lambda carry: carry[1][0].verdict == Verdict.RUNNING

    def everyone(carry: tuple) -> tuple:
        some = lambda now, due, index: _sweep(objective.take(index), now[0], tier, order, carry[0], due)
        return False, updated(running(carry), some, carry[1], members, block=block)

    state, rest = jax.lax.while_loop(lambda carry: running(carry).any(), everyone, (True, (state, blank[3:])))[1]
    return Ascent(state.point, state.verdict, *rest)


def _sweep(objective: Objective, state: State, tier: Tier, order: Order, is_first: Array, due: Array) -> tuple:
    new, rest = objective.assess(state, order, due)
    return steps.advance(tier, state, new, is_first, objective.saturates, objective.damped_step), rest


def _on_host(objective: Objective, state: State, tier: Tier, order: Order, due: np.ndarray) -> Ascent:
    """Finished members leave the sweeps once enough of them have finished."""
    active, result = np.flatnonzero(due), None
    if len(active) < len(due):
        result = Ascent.blank(objective, state.start, order)
        objective, state = objective.take(active), members_of(state, active)
    is_running = np.ones(len(active), bool)
    for number in itertools.count():
        state, rest = _sweep(objective, state, tier, order, number == 0, None)
        if len(done := np.flatnonzero((state.verdict != Verdict.RUNNING) & is_running)):
            found, is_running[done] = Ascent(state.point, state.verdict, *rest), False
            if result is None:  # the first to finish make the result, in which the others' places are filled later
                result = jax.tree.map(np.copy, found) if is_running.any() else found
            else:
                result = put(result, active[done], members_of(found, done))
            if not len(left := np.flatnonzero(is_running)):
                break
            if len(left) <= 0.85 * len(active):  # until then, gathering the rest costs more than it saves
                active, objective, state = active[left], objective.take(left), members_of(state, left)
                is_running = is_running[left]
        if number == _PATIENCE:
            objective = replace(objective, problem=replace(objective.problem, has_stragglers=True))
    return result  # type: ignore[return-value]
