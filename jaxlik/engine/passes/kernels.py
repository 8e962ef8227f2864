"""A kernel on one tile, in as many parts as keep its temporary arrays within bounds."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxlik.engine.passes.derivatives import Terms
from jaxlik.engine.passes.likelihood import Likelihood, Tile
from jaxlik.engine.runtime.backend import Backend, cpu_options
from jaxlik.engine.runtime.compiled import MOST_PASSES, bound_jit
from jaxlik.engine.trace.cost import calls_lapack, matrix_by_matrix
from jaxlik.engine.trace.program import equations

# A function `(terms, *arrays)` that runs under jit. Compiled code is cached on its hash.
Kernel = Callable[..., Any]
_LEAST_ROWS = 256  # below this, it is better to take fewer members


class Call(NamedTuple):
    """A kernel as a function of (θ, constants, *arrays) and a tile."""

    kernel: Kernel
    likelihood: Likelihood
    is_total: bool  # whether its results add up over rows; if not, they have an axis of rows
    part: tuple[int, int] | None = None  # the members and rows that are computed at a time


def _on_tile(call: Call, members: tuple, tile: Tile) -> Any:
    whole = len(members[0]), tile.count.shape[1]
    size, rows = call.part or whole
    if size < whole[0]:
        cut = lambda start, leaf: leaf if len(leaf) == 1 else jax.lax.dynamic_slice_in_dim(leaf, start, size)
        part = lambda start: _on_tile(call, *jax.tree.map(partial(cut, start), (members, tile)))
        parts = jax.lax.map(part, jnp.arange(0, whole[0], size))
        return jax.tree.map(lambda one: one.reshape(whole[0], *one.shape[2:]), parts)
    if rows < whole[1]:
        some = lambda start: tile.along_rows(lambda axis, x: jax.lax.dynamic_slice_in_dim(x, start, rows, axis))
        part, starts = lambda start: _on_tile(call, members, some(start)), jnp.arange(0, whole[1], rows)
        if call.is_total:
            first = jnp.zeros_like(jax.eval_shape(part, 0))
            return jax.lax.scan(lambda total, start: (total + part(start), None), first, starts)[0]
        return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(*whole, *x.shape[3:]), jax.lax.map(part, starts))

    def kernel(members: tuple, tile: Tile) -> Any:
        return call.kernel(Terms(call.likelihood, members[0], members[1], tile), *members[2:])

    return matrix_by_matrix(kernel, members, tile) if calls_lapack(call.likelihood.program) else kernel(members, tile)


def fitted(call: Call, backend: Backend, members: tuple, tile: Tile) -> Callable[[tuple, Tile], Any]:
    """The call, compiled for these members, and for a tile like this one, or like their part of this slab."""
    leaves, structure = jax.tree.flatten((members, tile))
    is_alone = not isinstance(members[0], jax.Array)
    shapes = tuple(((1 if len(one) == 1 else len(members[0]), *one.shape[1:]), one.dtype) for one in leaves)
    return _fitted(call, backend, backend.scratch, is_alone, structure, shapes)


@lru_cache(maxsize=MOST_PASSES)
def _fitted(call: Call, backend: Backend, most: int, is_alone: bool, structure: Any, shapes: tuple) -> Any:
    members, tile = jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(*one) for one in shapes])
    size, rows = len(members[0]), tile.count.shape[1]
    while True:
        compiled = bound_jit(_on_tile, call, options=cpu_options() if is_alone and backend.is_cpu else None)
        traced = compiled.trace(members, tile)
        steps = list(equations(traced.jaxpr.jaxpr))
        # Within a program, the kernel is compiled by itself only if all its arrays together would be too many.
        if not is_alone and sum(_bytes(x) for step in steps for x in step.outvars) <= most:
            break
        memory = traced.lower().compile().memory_analysis()
        # A CPU's library for products keeps scratch of its own, which the compiler does not report.
        products = [_bytes(x) for step in steps if step.primitive.name == "dot_general" for x in step.outvars]
        if (excess := max([memory.temp_size_in_bytes if memory else 0, *products]) / most) <= 1:
            break
        fewer = rows
        if call.likelihood.rowwise:
            fewer = _divisor(rows, max(rows / excess, _LEAST_ROWS if size > 1 else 1))
        if (part := (_divisor(size, size / excess * rows / fewer), fewer)) == (size, rows):
            backend.require_memory(excess * most, "The derivatives of one row or series")
            break
        (size, rows), call = part, call._replace(part=part)
    return compiled


def _bytes(variable: Any) -> int:
    return 8 * math.prod(getattr(variable.aval, "shape", ()))


def _divisor(whole: int, most: float) -> int:
    return next(part for part in range(min(max(int(most), 1), whole), 0, -1) if whole % part == 0)
