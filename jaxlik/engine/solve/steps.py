"""One iteration of the solver, for all members at once, on NumPy or JAX arrays.

g is the gradient of the log-likelihood, H minus its Hessian, and d = gᵀH⁻¹g the Newton decrement: the squared
distance to the maximum in standard errors.
"""

from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxlik.engine import linalg
from jaxlik.engine.arrays import Array, branch, choose, loop, namespace, pick, updated, zeros
from jaxlik.engine.passes.likelihood import Sums

FINISHING = 1e-3  # below this d, a full Newton step is taken even if rounding hides its gain
NEAR = 0.03  # below this d, the next step may be the last
_EXACT = 1e-10
_CREEPING = 8  # this many slow finishing steps are not rounding noise
_LEAST_PIVOT = 1e-10


class Verdict(IntEnum):
    RUNNING = 0
    CONVERGED = 1
    TAIL = 2  # the curvature fades as fast as the gradient, and the steps do not shrink
    FLAT = 3  # it fades, but the steps shrink: a maximum with no curvature
    STOPPED = 4
    UNUSABLE = 5  # the start is not finite


class Tier(NamedTuple):
    """The fast tier takes Cholesky steps, and soon gives up. The careful one uses eigenvectors, and persists."""

    is_careful: Array = False  # within a program it is traced, so that one loop serves both
    is_pilot: bool = False  # it gives no verdict of its own, and stops one Newton step short
    patience: int = 2000  # the careful tier's iterations


class Point(NamedTuple):
    position: Array  # (m, P)
    value: Array  # (m,)
    gradient: Array  # (m, P)
    information: Array  # (m, P, P)
    newton: Array  # (m, P) H⁻¹g
    decrement: Array  # (m,) d; infinite unless H is definite
    log_determinant: Array  # (m,)


class State(NamedTuple):
    point: Point  # the best so far
    trial: Array  # (m, P) where to evaluate next
    is_newton: Array  # (m,) whether the trial is undamped
    start: Array  # (m, P)
    damping: Array  # (m,) λ
    iterations: Array  # (m,)
    damped_iterations: Array  # (m,)
    finishing: Array  # (m,) how many finishing steps have been taken
    fading: Array  # (m,) finishing steps in a row that lost curvature
    shrinking: Array  # (m,) steps in a row that were shorter than the one before
    creeping: Array  # (m,) finishing steps since the last that cut d as Newton's method does near a maximum
    retreats: Array  # (m,) how often the trial, a refused Newton step, has been shortened
    verdict: Array  # (m,)


def is_finite(sums: Sums | Point) -> Array:
    xp = namespace(sums.value)
    return xp.isfinite(
        sums.value + sums.gradient.sum(axis=1) + sums.information.sum(axis=(1, -1)[: sums.information.ndim - 1])
    )


def assess(position: Array, sums: Sums) -> Point:
    xp = namespace(sums.value)
    scaled, scale = linalg.equilibrate(sums.information)
    lower = linalg.cholesky(scaled)
    pivots = linalg.diagonal(lower)
    half = linalg.solve_lower(lower, sums.gradient / scale)
    newton = linalg.solve_lower(lower, half, transposed=True) / scale
    decrement = xp.where((pivots * pivots > _LEAST_PIVOT).all(axis=1), (half * half).sum(axis=1), np.inf)
    log_determinant = 2 * xp.log(pivots * scale).sum(axis=1)
    return Point(position, sums.value, sums.gradient, sums.information, newton, decrement, log_determinant)


def _is_short(step: Array, saturates: Array) -> Array:
    return (namespace(step).abs(step) * saturates).max(axis=1) < 0.01


def unstarted(start: Array, blank: Sums, before: Array) -> State:
    """Before the first pass. If a pilot's last Newton step led here, `before` is log det H at its other end."""
    number, count = zeros(start), zeros(start, dtype=np.int32)
    point = Point(start, *blank[:3], start, number, before)
    return State(point, start, count > 0, start, number, *[count] * 8)


def advance(tier: Tier, state: State, new: Point, is_first: Array, saturates: Array, damped: Callable) -> State:
    """Accept or refuse the trial, now assessed as `new`; give a verdict if one is due; and pick the next trial."""
    if namespace(is_first) is not np:
        judged = pick(is_first, _begin(tier, state, new, saturates), _judge(tier, state, new, saturates))
    elif (judged := (_begin if is_first else _judge)(tier, state, new, saturates))[0].verdict.all():
        return judged[0]
    return _propose(tier, *judged, saturates, damped)


def _begin(tier: Tier, state: State, new: Point, saturates: Array) -> tuple[State, Array]:
    xp, usable = namespace(new.value), is_finite(new)
    has_held = (xp.abs(new.log_determinant - state.point.log_determinant) < 0.1) & _is_short(new.newton, saturates)
    verdict = (has_held & (new.decrement < _EXACT)) * np.int32(Verdict.CONVERGED)
    verdict = xp.where(usable, verdict, np.int32(Verdict.UNUSABLE))
    return state._replace(point=new, damping=state.damping + 100.0 * tier.is_careful, verdict=verdict), usable


def _is_accepted(tier: Tier, state: State, new: Point) -> Array:
    old = state.point
    has_risen = new.value > old.value - FINISHING * (state.is_newton & (old.decrement < FINISHING))
    if not tier.is_pilot:
        return has_risen
    # Float32 can hide a small gain, but not a fall in d.
    is_nearer = (old.decrement < NEAR) & (new.decrement < old.decrement / 10)
    return has_risen | (state.is_newton & (is_nearer | (new.value > old.value - 2e-6 * abs(old.value))))


def _arrival(tier: Tier, state: State, new: Point, is_taken: Array, saturates: Array) -> tuple[Array, Array, Array]:
    """After a Newton step that `is_taken`: whether it is at a maximum, whether on an endless ridge, and `creeping`."""
    old, change = state.point, abs(new.log_determinant - state.point.log_determinant)
    before, after = old.decrement, new.decrement
    # Far out on a log scale, noise can mimic a maximum, but not two short steps as well.
    is_short = _is_short(old.newton / 30, saturates) & _is_short(new.newton, saturates)
    if tier.is_pilot:
        # Near a maximum each step squares d, times a factor that the last step shows.
        is_last = (after < 1e-6) | ((after < NEAR) & (after**3 < _EXACT / 8 * before**2))
        return is_taken & (change < 0.3) & is_last & is_short, is_taken & False, state.creeping
    # A small d alone would accept separation: the curvature has to hold too. Rounding can keep d above 1e-10.
    has_held = is_taken & (before < NEAR) & (change < 0.1)
    is_still = has_held & ((after < _EXACT) | ((before < 1e-6) & (after < 1e-6) & (after > before / 100)))
    # A slow fall of d is no noise if it goes on, or if the step gained what it promised.
    is_quick = has_held & (after < before / 10)
    creeping = (state.creeping + (is_taken & (before < FINISHING))) * ~is_quick
    is_rising, is_long = abs(new.value - old.value - 0.7 * before) < 0.4 * before, creeping >= _CREEPING
    is_maximum = is_still & is_short & (is_quick | ~(is_rising | is_long))
    return is_maximum, is_still & is_rising & is_long & (after > before / 2), creeping


def _judge(tier: Tier, state: State, new: Point, saturates: Array) -> tuple[State, Array]:
    xp, old = namespace(new.value), state.point
    was_finishing = state.is_newton & (old.decrement < FINISHING)
    accepted = is_finite(new) & _is_accepted(tier, state, new)
    converged, is_ridge, creeping = _arrival(tier, state, new, accepted & state.is_newton, saturates)

    change = new.log_determinant - old.log_determinant
    is_fading = accepted & was_finishing & (change < -0.5) & (new.decrement > old.decrement / 10)
    fading, shrinking = (state.fading + 1) * is_fading, state.shrinking * is_fading
    is_tail = (fading >= 3) & (new.decrement < 1e-4)
    if xp is not np or is_fading.any():
        curvature = xp.abs(linalg.diagonal(new.information))
        last, following = ((curvature * point.newton**2).sum(axis=1) for point in (old, new))
        shrinking = (shrinking + 1) * (is_fading & (following < 0.8**2 * last))
        # Until the steps are steady, a maximum may lie ahead, far out on a flat scale.
        is_tail &= (xp.abs(following / last - 1) < 0.1) | (new.decrement < 1e-12)

    # A Newton step that overshoots still points the right way, so the fast tier shortens it before damping it.
    is_overshot = ~accepted & ~was_finishing & (state.is_newton | (state.retreats == 1))
    retreats = (state.retreats + 1) * (is_overshot & xp.logical_not(tier.is_careful))
    damping = branch(
        tier.is_careful,
        lambda: xp.where(accepted, xp.maximum(state.damping / 3, 1e-14), state.damping * (4 - 3 * was_finishing)),
        lambda: xp.where(accepted | (retreats > 0), state.damping / 10, xp.maximum(state.damping * 10, 0.1)),
    )
    iterations, damped_iterations = state.iterations + 1, state.damped_iterations + ~state.is_newton
    finishing = state.finishing + was_finishing
    most, most_damped = pick(tier.is_careful, (tier.patience,) * 2, (25 if tier.is_pilot else 70, 20))
    is_spent = (iterations >= most) | (damped_iterations >= most_damped)
    is_spent |= fading >= 2 if tier.is_pilot else False
    verdict = (is_spent | (damping > 1e12) | (finishing > 250)) * np.int32(Verdict.STOPPED)
    verdict = xp.where(is_tail | is_ridge, np.int32(Verdict.TAIL) + (shrinking >= 3), verdict)
    verdict = xp.where(converged, np.int32(Verdict.CONVERGED), verdict)

    counts = iterations, damped_iterations, finishing, fading, shrinking, creeping, retreats
    point = choose(accepted, new, old)
    return State(point, state.trial, state.is_newton, state.start, damping, *counts, verdict), accepted


def _propose(tier: Tier, state: State, accepted: Array, saturates: Array, damped: Callable) -> State:
    xp, point, damping = namespace(state.damping), state.point, state.damping
    is_newton, is_retreating = accepted & (point.decrement < FINISHING), state.retreats > 0
    is_newton |= (damping < 0.02) & (point.decrement < np.inf) & ~is_retreating & xp.logical_not(tier.is_careful)
    step = choose(is_retreating, (state.trial - point.position) / 3, point.newton)
    needed = ~is_newton & ~is_retreating & (state.verdict == Verdict.RUNNING)
    arguments = point.position, point.gradient, point.information
    step, damping = updated(needed, partial(damped, tier, saturates), (step, damping), *arguments)

    # No log or logit coordinate moves more than 2, until a long way from the start shows that it is running off. The
    # first steps, which most often overshoot, are shorter still.
    travel = (xp.abs(point.position - state.start) * saturates).max(axis=1)
    reach = xp.maximum(xp.minimum(0.7 + 1.3 * tier.is_careful + travel, 2.0), travel / 4)
    excess = xp.maximum((xp.abs(step) * saturates).max(axis=1) / reach, 1.0)
    return state._replace(trial=point.position + step / excess[:, None], is_newton=is_newton, damping=damping)


def damped_step(
    tier: Tier, saturates: Array, current: tuple, needed: Array, position: Array, gradient: Array, information: Array
) -> tuple[Array, Array]:
    """A step and its λ, in place of the `current` ones."""
    # Flooring D at 1 keeps a log or logit coordinate damped where its curvature has vanished.
    (scaled, scale), damping = linalg.equilibrate(information, saturates * 1.0), current[1]
    step, damping = branch(
        tier.is_careful,
        lambda: (_eigen_step(scaled, gradient / scale, damping), damping),
        lambda: _cholesky_step(scaled, gradient / scale, damping, needed),
    )
    return step / scale, damping


def _cholesky_step(scaled: Array, gradient: Array, damping: Array, needed: Array) -> tuple[Array, Array]:
    """Solve (H + λI) step = g, raising λ until the matrix is definite, which costs no pass over the data."""
    xp, identity = namespace(scaled), np.eye(scaled.shape[1], dtype=scaled.dtype)

    def factor(damping: Array) -> tuple[Array, Array, Array]:
        lower = linalg.cholesky(scaled + (damping * identity[..., None]).T)
        is_definite = (linalg.diagonal(lower) ** 2 > damping[:, None] / 8).all(axis=1)
        return damping, lower, needed & ~is_definite & (damping < 1e12)

    first = factor(xp.where(needed & (damping == 0), 0.1, damping))
    damping, lower, _ = loop(lambda c: c[2].any(), lambda c: factor(xp.where(c[2], 4 * c[0], c[0])), first)
    return linalg.solve_lower(lower, linalg.solve_lower(lower, gradient), transposed=True), damping


def _eigen_step(scaled: Array, gradient: Array, damping: Array) -> Array:
    """Climb along every eigenvector of H, whatever the sign of its curvature, and step off a saddle."""
    xp = namespace(scaled)
    # Scaling by a diagonal that has all but vanished can overflow.
    curvatures, axes = linalg.eigh(xp.clip(scaled, -1e100, 1e100))
    slopes = linalg.apply(linalg.transpose(axes), gradient)
    is_saddle = (curvatures[:, 0] < -1e-8) & ((slopes**2 / (xp.abs(curvatures) + 1e-8)).sum(axis=1) < 1e-3)
    escape = xp.copysign(xp.sqrt(xp.abs(curvatures)), slopes)
    slopes = xp.where(is_saddle[:, None] & (np.arange(scaled.shape[1]) == 0), escape, slopes)
    return linalg.apply(axes, slopes / (xp.abs(curvatures) + damping[:, None]))
