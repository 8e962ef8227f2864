"""Maximise every member of an objective, and say how each ended. Every fit goes through `maximise`."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from jaxlik.engine import linalg
from jaxlik.engine.arrays import Array, branch, choose, loop, members_of, namespace, pick, stacked, take, updated, zeros
from jaxlik.engine.passes.sums import Order
from jaxlik.engine.solve.steps import Point, Tier, Verdict, unstarted
from jaxlik.engine.solve.sweeps import Ascent, Objective, climb

_RUN_OFF = 30.0  # a log or logit coordinate that has moved this far is not coming back
_NUDGE = 1e-3  # standard errors
_GAIN = 1e-7
_FIRST, _FROM_START, _CAREFUL, _EDGES = range(4)


class Status(IntEnum):
    CONVERGED = 0
    BOUNDARY = 1
    DIVERGED = 2
    SINGULAR = 3
    STALLED = 4
    INVALID = 5


class Maximum(NamedTuple):
    """In the problem's coordinates φ. A coordinate that is not free, or is at an edge, has unit information."""

    position: Array  # (m, P)
    status: Array  # (m,)
    value: Array  # (m,) NaN if there is no finite supremum
    information: Array  # (m, P, P)
    meat: Array  # (m, P, P)
    peak: Any  # (m, q, q), or None
    at_edge: Array  # (m, P)
    direction: Array  # (m, P) along which a member that did not converge is in trouble
    # These are None unless some member is a limit, whose likelihood levels off in some directions but not in all.
    is_lost: Array = None  # (m, P) the coordinates of β that run off
    limits: Array = None  # (m,) the number of such directions


class _Attempt(NamedTuple):
    """The next climb, and the best that the earlier ones found."""

    stage: Array
    due: Array  # (m,) the members that take part
    origin: Array  # (m, P)
    before: Array  # (m,) as in `steps.unstarted`, or NaN
    held: Array  # (m, P) the coordinates that ran off, which stay where they are
    best: Ascent
    at_edge: Array


def approach(objective: Objective, start: Array, order: Order) -> tuple[Ascent, Array]:
    """A quick climb, in float32 if the problem is large; and where it leads each member, or else `start`."""
    pilot, everyone = objective.pilot, ~zeros(start, dtype=bool)
    order = Order.NEWTON if pilot.problem.in_float32 else order
    found = climb(pilot, start, Tier(is_pilot=True), order, everyone, zeros(start) + np.nan)
    return found, choose(found.verdict == Verdict.CONVERGED, found.point.position + found.point.newton, start)


def maximise(objective: Objective, start: Array, is_whole: Array, order: Order, shortcut: Array = None) -> Maximum:
    """Solve from `start`, (m, P), or first from `shortcut`, a guess that is quicker but less safe.

    A derivative that is taken at a kink proves nothing, so a member that may rest on one climbs again from beside it.
    """
    if not objective.problem.has_kinks:
        return _maximise(objective, start, is_whole, order, shortcut)
    everyone, vector = ~zeros(start, dtype=bool), lambda dtype=float: zeros(start, start.shape[1], dtype=dtype)
    blank, members = objective.blank(order), namespace(start).arange(len(start))
    none = Maximum(vector(), zeros(start, dtype=np.int8), blank.value + np.nan, *blank[2:], vector(bool), vector())

    def again(carry: tuple) -> tuple:
        due, origins, best = carry

        def climbed(_: Maximum, __: Array, index: Array) -> Maximum:
            start, shortcut = members_of(origins, index)
            return _maximise(objective.take(index), start, take(is_whole, index), order, shortcut)

        found = updated(due, climbed, best, members, block=len(start))
        is_higher = ~(found.value <= best.value + _GAIN) & (found.status < Status.INVALID)
        is_better = due & (is_higher | (best.value != best.value))
        best = choose(is_better, found, best)
        due, beside = _beside_kinks(objective.holding(best.at_edge), best, order, is_better)
        return due, (beside, None if shortcut is None else beside), best

    return loop(lambda carry: carry[0].any(), again, (everyone, (start, shortcut), none))[2]


def _beside_kinks(objective: Objective, found: Maximum, order: Order, due: Array) -> tuple[Array, Array]:
    """The members whose derivatives a short way off do not lead back to their maximum; and the highest such point."""
    xp, position, blank = namespace(found.position), found.position, objective.blank(order)
    due = due & (found.status <= Status.BOUNDARY)
    if xp is np and not due.any():
        return due, position
    directions = np.random.default_rng(0).normal(size=(1 if objective.problem.is_large else 4, position.shape[1]))
    unit = _NUDGE * objective.problem.members.free / xp.sqrt(linalg.diagonal(found.information) * position.shape[1])

    def height(direction: Array) -> Array:
        step = choose(due, unit * direction, 0 * position)
        point = objective.assess(unstarted(position + step, blank, blank.value), order, due)[0]
        # Where the function is smooth g = −H·step, and so d = −g·step.
        is_smooth = abs(1 + (point.gradient * step).sum(axis=1) / point.decrement) < 0.1
        return xp.where(due & ~is_smooth & xp.isfinite(point.value) & step.any(axis=1), point.value, -np.inf)

    heights = stacked(height, directions := xp.concatenate([directions, -directions]))
    return heights.max(axis=0) > -np.inf, position + unit * directions[heights.argmax(axis=0)]


def _maximise(objective: Objective, start: Array, is_whole: Array, order: Order, shortcut: Array) -> Maximum:
    """The fast tier goes first. What it leaves starts again, and then goes to the careful tier. Last, a coordinate that
    runs off is held, if it `is_whole` (m or 1, P): all there is to a log or logit value, so that it has a boundary.
    """
    xp, none = namespace(start), zeros(start, start.shape[1], dtype=bool)
    origin, before = start if shortcut is None else shortcut, zeros(start) + np.nan
    if objective.problem.pilot.in_float32:
        found, origin = approach(objective, origin, order)
        before = xp.where(found.verdict == Verdict.CONVERGED, found.point.log_determinant, np.nan)

    def attempt(now: _Attempt) -> _Attempt:
        tier, at_edges = Tier(now.stage == _CAREFUL, patience=objective.patience), now.stage >= _EDGES
        held = objective if now.held is none and xp is np else objective.holding(now.held)
        found = climb(held, now.origin, tier, order, now.due, now.before)
        has_converged = found.verdict == Verdict.CONVERGED
        if xp is np and now.stage == _FIRST and has_converged.all():
            return now._replace(due=~now.due, best=found)
        is_higher = (found.verdict < Verdict.STOPPED) | ~(found.point.value < now.best.point.value)
        is_better = now.due & pick(at_edges, has_converged, is_higher | (now.stage == _FIRST))
        best, at_edge = choose(is_better, (found, now.held), (now.best, now.at_edge))
        is_left, stage = best.verdict >= Verdict.STOPPED, now.stage + 1 + (now.stage == _FIRST) * (shortcut is None)
        again = _Attempt(stage, is_left, start, now.before + np.nan, none, best, at_edge)

        def hold() -> _Attempt:
            last, is_due = pick(at_edges, (found, now.due), (best, ~none[:, 0]))
            running = _running_off(last.point, is_whole) & (is_due & (last.verdict == Verdict.TAIL))[:, None]
            due, held = running.any(axis=1), now.held | running
            return again._replace(stage=xp.maximum(stage, _EDGES), due=due, origin=last.point.position, held=held)

        return branch((stage < _EDGES) & is_left.any(), lambda: again, hold)

    first = _Attempt(np.int64(_FIRST), ~none[:, 0], origin, before, none, Ascent.blank(objective, start, order), none)
    *_, best, at_edge = loop(lambda now: now.due.any(), attempt, first)
    point = best.point
    sound = zeros(start, dtype=np.int8), zeros(start, start.shape[1]), point.value
    is_troubled, saturates = best.verdict != Verdict.CONVERGED, objective.saturates[None]
    status, direction, value = updated(is_troubled, _diagnose, sound, point, best.verdict, start, saturates)
    status = xp.where(at_edge.any(axis=1), np.int8(Status.BOUNDARY), status)
    # The last Newton step is free, and removes most of what the path to the maximum left behind.
    position = choose(is_troubled, point.position, point.position + point.newton)
    return Maximum(position, status, value, point.information, best.meat, best.peak, at_edge, direction)


def _running_off(point: Point, is_whole: Array) -> Array:
    """(m, P): the whole coordinates that account for a tail, each on its own; none if anything else runs too."""
    # Along a ridge the step costs far less curvature than its coordinates would alone.
    alone = point.newton**2 * linalg.diagonal(point.information)
    return is_whole & (abs(point.newton) > 0.3) & (alone.sum(axis=1) < 10 * point.decrement)[:, None]


def _diagnose(_: Any, __: Any, point: Point, verdict: Array, start: Array, saturates: Array) -> tuple[Array, ...]:
    """For members that did not converge: the status, the trouble's direction, and the value if it is a supremum."""
    xp, information = namespace(start), point.information
    if information.ndim == 2:  # only its diagonal is known, which shows no ridge
        scale, is_flat, flat = xp.sqrt(information), False, 0.0
    else:
        scaled, scale = linalg.equilibrate(xp.nan_to_num(information, posinf=0.0, neginf=0.0))
        curvatures, axes = linalg.eigh(scaled)
        # The scaled directions are free of units, so their large entries point at the parameters at fault.
        flat = linalg.apply(axes, (xp.abs(curvatures) < 1e-6) * np.cos(np.arange(start.shape[1])))
        is_flat = xp.abs(curvatures[:, 0]) < 1e-6
    slope, travel = point.gradient / scale, (point.position - start) * saturates

    is_stopped = verdict == Verdict.STOPPED
    ran_off = is_stopped & (xp.abs(travel).max(axis=1) > _RUN_OFF)
    is_ridge = is_stopped & ~ran_off & ((slope**2).sum(axis=1) < 1e-6) & is_flat
    is_fading = (verdict == Verdict.TAIL) | (verdict == Verdict.FLAT)
    status = xp.select(
        [ran_off | (verdict == Verdict.TAIL), is_ridge | is_fading, is_stopped],
        [int(Status.DIVERGED), int(Status.SINGULAR), int(Status.STALLED)],
        int(Status.INVALID),
    )
    direction = xp.where(is_fading[:, None], point.newton, xp.where(ran_off[:, None], travel, slope))
    is_still_rising = ran_off & ~(xp.abs(point.gradient * saturates).max(axis=1) < 1e-3)
    value = xp.where(is_still_rising | (verdict == Verdict.UNUSABLE), np.nan, point.value)
    return status.astype(np.int8), xp.where(is_ridge[:, None], flat, direction), value
