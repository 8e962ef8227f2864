"""The derivatives of a maximum in its data, from the implicit function theorem."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlik.engine import linalg
from jaxlik.engine.arrays import Array
from jaxlik.engine.passes.problem import Problem
from jaxlik.engine.passes.sums import Order
from jaxlik.engine.solve.driver import Status, maximise
from jaxlik.engine.solve.sweeps import Objective


def maximiser(
    objective: Callable[[Array, Any], Array], problem_of: Callable[[Any], Problem], start: Array, is_whole: Array
) -> Callable[[Any], tuple[Array, ...]]:
    """A function from the data, a tree of arrays, to φ, the status, the coordinates at an edge, and whether the value
    is a supremum. `objective(phi, data)` is the problem's, in a form that can be differentiated freely.
    """

    @jax.custom_jvp
    def solve(data: Any) -> tuple[Array, ...]:
        found = maximise(Objective(problem_of(data)), jnp.asarray(start), is_whole, Order.NEWTON)
        return found.position[0], found.status[0].astype(int), found.at_edge[0], ~jnp.isnan(found.value[0])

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
