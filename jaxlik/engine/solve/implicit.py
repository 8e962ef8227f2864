"""The solver inside a JAX trace, with the derivatives of its answer from the implicit function theorem."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlik.engine import linalg
from jaxlik.engine.linalg import Array, choose
from jaxlik.engine.passes.likelihood import Sums
from jaxlik.engine.passes.problem import Members
from jaxlik.engine.solve import steps
from jaxlik.engine.solve.driver import Ascent, Status, diagnose, running_off
from jaxlik.engine.solve.steps import CAREFUL, FAST, Tier, Verdict


def _climb(sums_at: Callable[[Array], Sums], start: Array, tier: Tier, saturates: Array, is_due: Array) -> Ascent:
    """One tier for one member, (1, P). It takes no step unless it `is_due`."""
    state = steps.begin(tier, start, sums_at(start), saturates)
    state = jax.lax.while_loop(
        lambda state: (is_due & (state.verdict == Verdict.RUNNING))[0],
        lambda state: steps.advance(tier, state, sums_at(state.trial), saturates),
        state,
    )
    return Ascent(*state.point, state.verdict, None, None)


def _solve(sums_at: Callable[[Array], Sums], start: Array, saturates: Array, is_whole: Array) -> tuple[Array, ...]:
    """φ, the status, which coordinates are at an edge, and whether the value is worth reporting."""
    fast = _climb(sums_at, start, FAST, saturates, jnp.ones(1, bool))
    is_left = fast.verdict == Verdict.STOPPED
    careful = _climb(sums_at, start, CAREFUL, saturates, is_left)
    ascent = choose(is_left & ((careful.verdict < Verdict.STOPPED) | ~(careful.value < fast.value)), careful, fast)
    status, _, has_value = diagnose(ascent, start, saturates)
    at_edge = running_off(ascent, is_whole) & (ascent.verdict == Verdict.TAIL)[:, None]
    if is_whole.any():
        held = lambda phi: Members(~at_edge).hold(sums_at(phi), jnp)
        rest = _climb(held, ascent.position, FAST, saturates, at_edge.any(axis=1))
        at_edge &= (rest.verdict == Verdict.CONVERGED)[:, None]
        ascent = choose(at_edge.any(axis=1), rest, ascent)
    return ascent.position[0], jnp.where(at_edge.any(), int(Status.BOUNDARY), status[0]), at_edge[0], has_value[0]


def maximiser(
    objective: Callable[[Array, Any], Array],
    sums_at: Callable[[Array, Any], Sums],
    start: np.ndarray,
    saturates: np.ndarray,
    is_whole: np.ndarray,
) -> Callable[[Any], tuple[Array, ...]]:
    """A function from the data, a tree of arrays, to `_solve`'s results.

    `objective(phi, data)` can be differentiated freely. `sums_at` is a quicker way to its first two derivatives.
    """

    @jax.custom_jvp
    def solve(data: Any) -> tuple[Array, ...]:
        return _solve(lambda phi: sums_at(phi, data), jnp.asarray(start), saturates, is_whole)

    @solve.defjvp
    def solve_jvp(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
        # The gradient g is 0 at every maximum, so dφ = H⁻¹ dg.
        phi, status, at_edge, _ = found = solve(*primals)
        change = jax.jvp(partial(jax.jacfwd(objective), phi), primals, tangents)[1]
        root = moving_root(-jax.jacfwd(jax.jacfwd(objective))(phi, *primals), at_edge, status)
        return found, (root @ (root.T @ change), *(np.zeros(one.shape, jax.dtypes.float0) for one in found[1:]))

    return solve


def moving_root(information: Array, at_edge: Array, status: Array) -> Array:
    """R with RRᵀ = H⁻¹ in the coordinates that are not at an edge, and 0 in those; NaN without a verified maximum."""
    both = ~at_edge[:, None] & ~at_edge
    root = linalg.inverse_root(jnp.where(both, information, np.eye(len(both)))[None])[0]
    return root * jnp.where(status <= Status.BOUNDARY, both, np.nan)
