"""Maximise every member of a problem, and say how each ended."""

import itertools
from dataclasses import replace
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlik.engine import linalg
from jaxlik.engine.passes.problem import Problem
from jaxlik.engine.passes.sums import Order
from jaxlik.engine.runtime.backend import padded, take_rows
from jaxlik.engine.solve import steps
from jaxlik.engine.solve.steps import CAREFUL, FAST, PILOT, Tier, Verdict

_RUN_OFF = 30.0  # a log or logit coordinate that has moved this far is not coming back
_PATIENCE = 25  # sweeps, after which a smaller tile for the last few members is worth compiling


class Status(IntEnum):
    CONVERGED = 0
    BOUNDARY = 1
    DIVERGED = 2
    SINGULAR = 3
    STALLED = 4
    INVALID = 5


class Ascent(NamedTuple):
    """Where one tier left each member. `meat` and `peak` belong to that point only if it converged."""

    position: np.ndarray
    value: np.ndarray
    gradient: np.ndarray
    information: np.ndarray
    newton: np.ndarray
    decrement: np.ndarray
    log_determinant: np.ndarray
    verdict: np.ndarray
    meat: Any
    peak: Any


class Maximum(NamedTuple):
    """In the problem's coordinates φ. A coordinate that is not free, or is at an edge, has unit information."""

    position: np.ndarray  # (m, P)
    status: np.ndarray  # (m,)
    value: np.ndarray  # (m,) NaN if there is no finite supremum
    information: np.ndarray  # (m, P, P)
    meat: np.ndarray  # (m, P, P)
    peak: Any  # (m, q, q), or None
    at_edge: np.ndarray  # (m, P)
    direction: np.ndarray  # (m, P) along which a member that did not converge is in trouble


def assign(whole: Any, index: np.ndarray, part: Any) -> None:
    """Write the members of one tuple of arrays into another."""
    for target, values in zip(whole, part, strict=True):
        if target is not None and values is not None:
            target[index] = values


def members_of(tree: Any, index: np.ndarray) -> Any:
    """Gather from each array of a tree, none of which is shared."""
    return jax.tree.map(lambda leaf: take_rows(leaf, index), tree)


def climb(problem: Problem, start: np.ndarray, tier: Tier, order: Order, before: np.ndarray | None = None) -> Ascent:
    """Iterate one tier. Finished members leave the sweeps once enough of them have finished."""
    backend, saturates, count = problem.backend, problem.likelihood.saturates, len(start)
    result: Any = None
    active, index = np.arange(count), padded(np.arange(count), backend.length(count))
    is_running = np.ones(count, bool)
    position = backend.put(take_rows(np.asfortranarray(start), index))
    sums = problem.resident_sums(position, order)
    state = backend.run(
        steps.begin, tier, position, sums, saturates, None if before is None else before[index], static=1
    )
    for sweep in itertools.count():
        done = np.flatnonzero((np.asarray(state.verdict)[: len(active)] != 0) & is_running)
        if len(done):
            finished = (*state.point, state.verdict, sums.meat, sums.peak)
            if result is None:
                # The first to finish make the result's arrays, in which the others' places are filled later.
                result = Ascent._make(None if x is None else np.array(np.asarray(x)[:count]) for x in finished)
            else:
                finished = members_of(finished, padded(done, backend.length(len(done))))
                assign(result, active[done], [None if x is None else np.asarray(x)[: len(done)] for x in finished])
            is_running[done] = False
            rest = np.flatnonzero(is_running)
            if not len(rest):
                break
            if len(rest) <= 0.85 * len(active):  # until then, gathering the rest costs more than it saves
                active, problem, is_running = active[rest], problem.take(rest), is_running[rest]
                state = members_of(state, padded(rest, backend.length(len(rest))))
        if sweep == _PATIENCE:
            problem = replace(problem, is_lingering=True)
        sums = problem.resident_sums(state.trial, order)
        state = backend.run(steps.advance, tier, state, sums, saturates, static=1)
    return result


def pilot(problem: Problem, start: np.ndarray, order: Order) -> tuple[Ascent, np.ndarray]:
    """A quick approach, in float32 if the problem is large; and where it leads each member, or else `start`."""
    rough = problem.rough
    ascent = climb(rough, start, PILOT, Order.NEWTON if rough.is_rough else order)
    return ascent, np.where((ascent.verdict == Verdict.CONVERGED)[:, None], ascent.position + ascent.newton, start)


def _ascend(problem: Problem, start: np.ndarray, order: Order, first: np.ndarray | None = None) -> Ascent:
    """The fast tier from `first`; then, for the members that it leaves, the careful tier from `start`."""
    origin, before = start if first is None else first, None
    if problem.rough.is_rough:
        approach, origin = pilot(problem, origin, order)
        before = np.where(approach.verdict == Verdict.CONVERGED, approach.log_determinant, np.nan)
    ascent = climb(problem, origin, FAST, order, before)
    left = np.flatnonzero(ascent.verdict >= Verdict.STOPPED)
    if len(left):
        rest = problem.take(left)
        again = climb(rest, start[left], CAREFUL, order) if first is None else _ascend(rest, start[left], order)
        better = np.flatnonzero((again.verdict < Verdict.STOPPED) | ~(again.value < ascent.value[left]))
        assign(ascent, left[better], members_of(again, better))
    return ascent


def maximise(
    problem: Problem, start: np.ndarray, is_whole: np.ndarray, order: Order, shortcut: np.ndarray | None = None
) -> Maximum:
    """Solve from `start`, (m, P), or first from `shortcut`, a guess that is quicker but less safe.

    `is_whole` (m or 1, P) marks the coordinates that are a whole log or logit value, and so can reach a boundary.
    """
    ascent = _ascend(problem, start, order, shortcut)
    status = np.full(len(start), Status.CONVERGED, np.int8)
    at_edge, direction = np.zeros(start.shape, bool), np.zeros(start.shape)
    troubled = np.flatnonzero(ascent.verdict != Verdict.CONVERGED)
    if len(troubled):
        _settle_edges(problem, ascent, np.broadcast_to(is_whole, start.shape), at_edge, order)
        saturates = problem.likelihood.saturates
        status[troubled], direction[troubled], has_supremum = diagnose(
            members_of(ascent, troubled), start[troubled], saturates
        )
        status[at_edge.any(axis=1)] = Status.BOUNDARY
        ascent.value[troubled[~has_supremum]] = np.nan
        ascent.meat[status > Status.BOUNDARY] = np.nan
    # The last Newton step is free, and removes most of what the path to the maximum left behind.
    position = ascent.position + np.where((status <= Status.BOUNDARY)[:, None], ascent.newton, 0.0)
    return Maximum(position, status, ascent.value, ascent.information, ascent.meat, ascent.peak, at_edge, direction)


def running_off(point: Any, is_whole: Any) -> Any:
    """(m, P): the whole coordinates that account for a tail, each on its own; none if anything else runs too."""
    xp = linalg.namespace(point.newton)
    # Along a ridge the step costs far less curvature than its coordinates would alone.
    alone = point.newton**2 * linalg.diagonal(point.information)
    is_running = is_whole & (xp.abs(point.newton) > 0.3)
    return is_running & (alone.sum(axis=1) < 10 * point.decrement)[:, None]


def _settle_edges(problem: Problem, ascent: Ascent, is_whole: np.ndarray, at_edge: np.ndarray, order: Order) -> None:
    """Hold each whole coordinate that runs off where it is. A member whose other coordinates converge is updated."""
    index = np.flatnonzero(ascent.verdict == Verdict.TAIL)
    part, held = members_of(ascent, index), np.zeros((len(index), at_edge.shape[1]), bool)
    while len(index):
        running = running_off(part, is_whole[index]) & (part.verdict == Verdict.TAIL)[:, None]
        going = np.flatnonzero(running.any(axis=1))
        if not len(going):
            return
        index, held = index[going], (held | running)[going]
        rest = problem.take(index)
        rest = replace(rest, members=rest.members._replace(free=rest.members.free & ~held))
        part = climb(rest, part.position[going], FAST, order)
        settled = np.flatnonzero(part.verdict == Verdict.CONVERGED)
        assign(ascent, index[settled], members_of(part, settled))
        at_edge[index[settled]] = held[settled]


def diagnose(ascent: Any, start: Any, saturates: Any) -> tuple[Any, Any, Any]:
    """Each member's status, the direction of its trouble, and whether its value is worth reporting."""
    xp, verdict = linalg.namespace(start), ascent.verdict
    scaled, scale = linalg.equilibrate(xp.nan_to_num(ascent.information, posinf=0.0, neginf=0.0))
    curvatures, axes = xp.linalg.eigh(xp.nan_to_num(scaled))
    slope = ascent.gradient / scale
    travel = (ascent.position - start) * saturates

    is_stopped = verdict == Verdict.STOPPED
    ran_off = is_stopped & (xp.abs(travel).max(axis=1) > _RUN_OFF)
    is_ridge = is_stopped & ~ran_off & ((slope**2).sum(axis=1) < 1e-6) & (xp.abs(curvatures[:, 0]) < 1e-6)
    is_fading = (verdict == Verdict.TAIL) | (verdict == Verdict.FLAT)
    status = xp.select(
        [verdict == Verdict.CONVERGED, ran_off | (verdict == Verdict.TAIL), is_ridge | is_fading, is_stopped],
        [int(Status.CONVERGED), int(Status.DIVERGED), int(Status.SINGULAR), int(Status.STALLED)],
        int(Status.INVALID),
    )
    # The scaled directions are free of units, so their large entries point at the parameters at fault.
    flat = linalg.apply(axes, (xp.abs(curvatures) < 1e-6) * np.cos(np.arange(start.shape[1])))
    direction = xp.where(is_fading[:, None], ascent.newton, xp.where(ran_off[:, None], travel, slope))
    direction = xp.where(is_ridge[:, None], flat, direction)
    is_still_rising = ran_off & ~(xp.abs(ascent.gradient * saturates).max(axis=1) < 1e-3)
    return status, direction, ~is_still_rising & (verdict != Verdict.UNUSABLE)
