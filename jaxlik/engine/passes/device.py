"""Passes within a program: a loop over the tiles of the members that are due."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from jaxlik.engine.arrays import Array, add_sorted, members_of, owners, take
from jaxlik.engine.passes.kernels import Call, Kernel, fitted
from jaxlik.engine.passes.likelihood import Tile
from jaxlik.engine.runtime.backend import Backend

if TYPE_CHECKING:
    from jaxlik.engine.passes.problem import Problem


def _split(backend: Backend, members: tuple, tile: Tile) -> tuple[tuple, Tile]:
    """Give each device a share of the members, or else of the rows."""
    devices = len(backend.devices)
    on = lambda axis, leaf: jax.lax.with_sharding_constraint(leaf, backend.sharding(axis))
    if devices > 1 and len(members[0]) % devices == 0:
        return jax.tree.map(lambda leaf: leaf if len(leaf) == 1 else on(0, leaf), (members, tile))
    return members, tile.along_rows(on) if devices > 1 and tile.count.shape[1] % devices == 0 else tile


def _over_tiles(problem: "Problem", call: Call, arrays: tuple, due: Array, blank: Callable, add: Callable) -> Any:
    """Fold `add(array, result, owner, first row, tile)` over the tiles. Padding has one past the last as its owner."""
    rows, count, devices = problem.rows, len(problem), len(problem.backend.devices)
    slabs, size = len(rows.slabs.count), rows.tiling.members
    if rows.pieces is None:
        size = min(size, count if count < devices else -(-count // devices) * devices)
    is_direct = rows.pieces is None and (due is None or count <= size)
    if is_direct:
        blocks: Any = -(-count // size)
    else:
        pieces = jnp.ones(count, int) if rows.pieces is None else rows.pieces[problem.source]
        ends = jnp.cumsum(pieces if due is None else pieces * due)
        blocks = -(-ends[-1] // size)
    firsts = None if rows.pieces is None else jnp.cumsum(rows.pieces) - rows.pieces

    def on_tile(number: Array) -> tuple:
        position, slab = number // slabs * size + jnp.arange(size), number % slabs
        owner = jnp.minimum(position, count) if is_direct else owners(ends, position)
        entry, piece = members_of(problem.source, owner), jnp.full(1, slab)
        if firsts is not None:
            piece = position - members_of(ends - pieces, owner)
            entry = firsts[entry] + piece
        tile = jax.tree.map(lambda x: x[slab] if x.shape[1] == 1 else x.at[slab, entry].get(mode="clip"), rows.slabs)
        members, tile = _split(problem.backend, (members_of(arrays[0], owner), *take(arrays[1:], owner)), tile)
        return fitted(call, problem.backend, members, tile)(members, tile), owner, piece * rows.tiling.rows, tile

    def step(number: Array, totals: Any) -> Any:
        results, *where = on_tile(number)
        return jax.tree.map(lambda one, result: add(one, result, *where), totals, results)

    if is_direct and blocks * slabs == 1:
        results, *where = on_tile(0)
        return jax.tree.map(lambda result: add(blank(result), result, *where), results)
    return jax.lax.fori_loop(0, blocks * slabs, step, jax.tree.map(blank, jax.eval_shape(on_tile, 0)[0]))


def total(problem: "Problem", arrays: tuple, due: Array | None, kernel: Kernel) -> Array:
    def add(found: Array, result: Array, owner: Array, *_: Any) -> Array:
        if problem.rows.pieces is not None:
            return add_sorted(found, owner, result)
        if len(found) <= problem.rows.tiling.members:
            return found + result[: len(found)]
        return found.at[owner + (owner == len(found)) * jnp.arange(len(owner))].add(result, unique_indices=True)

    blank = lambda result: jnp.zeros((len(problem), result.shape[1]))
    return _over_tiles(problem, Call(kernel, problem.likelihood, True), arrays, due, blank, add)


def collect(problem: "Problem", arrays: tuple, due: None, kernel: Kernel, length: int, by_cluster: bool) -> Any:
    cells = len(problem) * length

    def add(found: Array, result: Array, owner: Array, first: Array, tile: Tile) -> Array:
        position = tile.cluster if by_cluster else first[:, None] + jnp.arange(tile.count.shape[1])
        index = jnp.where(tile.count > 0, jnp.minimum(owner[:, None] * length + position, cells), cells)
        values = jnp.broadcast_to(result, index.shape + result.shape[2:]).reshape(index.size, *result.shape[2:])
        if not by_cluster:
            return found.at[index.ravel()].set(values, mode="drop")
        order = jnp.argsort(index.ravel(), stable=True)
        return add_sorted(found, index.ravel()[order], values[order])

    blank = lambda result: jnp.zeros((cells, *result.shape[2:]), result.dtype)
    found = _over_tiles(problem, Call(kernel, problem.likelihood, False), arrays, due, blank, add)
    return jax.tree.map(lambda one: one.reshape(len(problem), length, *one.shape[1:]), found)
