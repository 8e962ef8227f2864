"""Each row's log-density and its derivatives, on one tile. Everything here runs under `jit`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import combinations_with_replacement

import jax
import jax.numpy as jnp
import numpy as np

from jaxlik.engine.passes.likelihood import Block, Likelihood, Tile
from jaxlik.engine.special.vectorised import apart, read_only
from jaxlik.engine.trace.program import Array, Program, trace
from jaxlik.engine.trace.rewrite import quickened, without_data_terms, without_mirrors

# Up to this many local values, each second derivative is its own forward-mode expression.
MOST_FORWARD = 6


def is_forward(likelihood: Likelihood) -> bool:
    return likelihood.rowwise and len(likelihood.locals) <= MOST_FORWARD


def pairs(count: int) -> list[tuple[int, int]]:
    return list(combinations_with_replacement(range(count), 2))


def matmul(left: Array, right: Array) -> Array:
    return jnp.matmul(left, right, precision="highest")


def over_rows(left: Array, right: Array) -> Array:
    """Σ over the last axis of left ⊗ right: (m, i, T) and (m or 1, j, T) to (m, i, j). No array is transposed."""
    if len(right) > 1:
        return jax.lax.dot_general(left, right, (((2,), (2,)), ((0,), (0,))), precision="highest")
    flat = jax.lax.dot_general(left.reshape(-1, left.shape[2]), right[0], (((1,), (1,)), ((), ())), precision="highest")
    return flat.reshape(*left.shape[:2], -1)


def local_derivatives(likelihood: Likelihood) -> Program:
    with jax.enable_x64(True):
        return _local_derivatives(likelihood.program, tuple(block.size for block in likelihood.blocks))


@lru_cache(maxsize=256)
def pilot_derivatives(likelihood: Likelihood) -> Program:
    """The same with a value that is right only up to a constant."""
    return without_data_terms(without_mirrors(local_derivatives(likelihood)), len(likelihood.locals))


@lru_cache(maxsize=256)
def _local_derivatives(program: Program, sizes: tuple[int, ...]) -> Program:
    """From scalar local values and the other inputs to the value, the gradient and minus the upper Hessian."""
    count, ends = sum(sizes), np.cumsum([0, *sizes])

    def logpdf(*arguments: Array) -> list[Array]:
        blocks = [jnp.stack(arguments[start:stop]) for start, stop in zip(ends[:-1], ends[1:])]
        return program(*blocks, *arguments[count:])

    def along(function: Callable[..., list[Array]], a: int, arguments: Sequence[Array]) -> tuple[list, list]:
        # Closing over the other values keeps their tangents symbolic zeros.
        return jax.jvp(lambda x: function(*arguments[:a], x, *arguments[a + 1 :]), (arguments[a],), (np.float64(1),))

    def first(*arguments: Array) -> list[Array]:
        results = [along(flat, a, arguments) for a in range(count)]
        return results[0][0] + [slope for _, (slope,) in results]

    def second(*arguments: Array) -> list[Array]:
        rows = [along(gradient.cut(gradient.inputs, gradient.outputs[1 + a :]), a, arguments)[1] for a in range(count)]
        return gradient(*arguments) + [-entry for row in rows for entry in row]

    types = [jax.ShapeDtypeStruct((), np.float64)] * count + program.input_types[len(sizes) :]
    flat = trace(logpdf, types)
    gradient = trace(first, types)
    return trace(second, types, keep_rules=False)


def over_axis(function: Callable[..., Array], arguments: Sequence[Array]) -> Array:
    """Map over the leading axis. An argument whose leading axis is 1 is shared, so work on it is done once."""
    axes = [None if one.shape[0] == 1 else 0 for one in arguments]
    arguments = [one[0] if axis is None else one for one, axis in zip(arguments, axes)]
    if 0 not in axes:
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], function(*arguments))
    return jax.vmap(function, axes)(*arguments)


def over_tile(function: Callable[..., Array], arguments: Sequence[Array]) -> Array:
    """Map a function of one row over arguments of shape (m or 1, T or 1, ...)."""
    return over_axis(lambda *member: over_axis(function, member), arguments)


def _quickly(program: Program, arguments: Sequence[Array], in_float32: bool = False) -> list[Array]:
    by_row = [i for i, one in enumerate(arguments) if one.shape[1] > 1]
    return over_tile(quickened(program, by_row, in_float32=in_float32), arguments)


@lru_cache(maxsize=256)
def _inlined(program: Program) -> Program:
    return trace(program, program.input_types, keep_rules=False)


@dataclass(frozen=True)
class Terms:
    """The rows of a tile at the coordinates `theta`, unweighted. Rows whose count is 0 may hold anything."""

    likelihood: Likelihood
    theta: Array  # (m, P)
    constants: tuple[Array, ...]  # (m or 1, ...)
    tile: Tile

    @property
    def shape(self) -> tuple[int, int]:
        return self.theta.shape[0], self.tile.count.shape[1]

    def sampled(self, rows: int) -> "Terms":
        """Evenly spaced rows, at least this many, each counted for those that are left out."""
        step = (
            max(self.shape[1] // rows - 1, 0) | 1 if self.likelihood.rowwise else 1
        )  # odd, since rows often alternate
        some = self.tile.along_rows(lambda axis, array: jax.lax.slice_in_dim(array, 0, None, step, axis))
        return replace(self, tile=some._replace(count=some.count * step))

    def predictor(self, design: int | None, coordinates: Array) -> Array:
        """(m, p) coordinates to (m, T) values, or (m, 1) without a design."""
        if design is None:
            return coordinates
        x = self.tile.designs[design]
        if x.shape[0] == 1:
            return read_only(lambda some: matmul(some, x[0]), coordinates)
        if x.shape[1] <= 8:
            return sum(coordinates[:, j, None] * x[:, j] for j in range(x.shape[1]))
        return matmul(coordinates[:, None], x)[:, 0]

    def blocks(self, theta: Array | None = None) -> list[Array]:
        """Each block's local values, (m, T or 1, size)."""
        theta = self.theta if theta is None else theta
        found = []
        for block, where in zip(self.likelihood.blocks, self.likelihood.slices):
            if block.design is None:
                found.append(theta[:, None, where])
            else:
                coordinates = theta[:, where].reshape(-1, block.size, block.width)
                found.append(jnp.swapaxes(matmul(coordinates, self.tile.designs[block.design]), 1, 2))
        return found

    @property
    def data(self) -> list[Array]:
        """The constants and columns, (m or 1, T or 1, ...)."""
        return [*(one[:, None] for one in self.constants), *self.tile.columns]

    def value(self, theta: Array | None = None) -> Array:
        """(m, T) log-densities, or (m, T, ...) values of another function of a row."""
        likelihood, blocks = self.likelihood, self.blocks(theta)
        if likelihood.rowwise:
            values = over_tile(likelihood.program, blocks + self.data)[0]
        else:
            blocks = [one[:, 0] if block.design is None else one for one, block in zip(blocks, likelihood.blocks)]
            values = over_axis(likelihood.program, [*blocks, *self.constants, *self.tile.columns])[0]
        return jnp.broadcast_to(values, self.shape + values.shape[2:])

    def plain_value(self) -> Array:
        """`value()`, more quickly, where it is not to be differentiated."""
        if not self.likelihood.rowwise:
            return self.value()
        (values,) = _quickly(_inlined(self.likelihood.program), self.blocks() + self.data)
        values = jnp.broadcast_to(values, self.shape + values.shape[2:])
        return apart(values)[0] if values.dtype == np.float64 else values

    @cached_property
    def forward(self) -> tuple[Array, list[Array], dict[tuple[int, int], Array]]:
        """The value, each first derivative and minus each second derivative in the local values, all (m, T)."""
        likelihood, count = self.likelihood, len(self.likelihood.locals)
        in_float32 = self.theta.dtype == np.float32
        program = (pilot_derivatives if in_float32 else local_derivatives)(likelihood)
        values = [self.predictor(one.design, self.theta[:, one.start : one.stop]) for one in likelihood.locals]
        results = [jnp.broadcast_to(one, self.shape) for one in _quickly(program, values + self.data, in_float32)]
        return results[0], results[1 : 1 + count], dict(zip(pairs(count), results[1 + count :]))

    def along_coordinates(self, function: Callable[[Array], Array]) -> Callable[[Array], Array]:
        """The forward-mode derivative in θ, as a new last axis, of a function that treats members separately."""

        def derivative(theta: Array) -> Array:
            def one(direction: Array) -> Array:
                return jax.jvp(function, (theta,), (jnp.broadcast_to(direction, theta.shape),))[1]

            return jax.vmap(one, out_axes=-1)(jnp.eye(theta.shape[1]))

        return derivative

    def _by_row(self, is_second: bool) -> Array:
        """Each row's gradient or Hessian in its local values."""
        count = len(self.likelihood.blocks)
        cuts = np.cumsum([block.size for block in self.likelihood.blocks])[:-1]

        def row(*arguments: Array) -> Array:
            def logpdf(values: Array) -> Array:
                return self.likelihood.program(*jnp.split(values, cuts), *arguments[count:])[0]

            slope = (jax.grad if self.likelihood.is_reversible else jax.jacfwd)(logpdf)
            return (jax.jacfwd(slope) if is_second else slope)(jnp.concatenate(arguments[:count]))

        result = over_tile(row, self.blocks() + self.data)
        return jnp.broadcast_to(result, self.shape + result.shape[2:])

    def local_gradient(self) -> Array:
        """(m, T, q). The local values of a whole-column likelihood are its coordinates."""
        if not self.likelihood.rowwise:
            return self.along_coordinates(self.value)(self.theta)
        return jnp.stack(self.forward[1], axis=-1) if is_forward(self.likelihood) else self._by_row(False)

    def local_information(self) -> Array:
        """(m, T, q, q): minus each row's Hessian in its local values."""
        if not self.likelihood.rowwise:
            return -self.along_coordinates(self.along_coordinates(self.value))(self.theta)
        if not is_forward(self.likelihood):
            return -self._by_row(True)
        order, entries = range(len(self.likelihood.locals)), self.forward[2]
        return jnp.stack([jnp.stack([entries[min(a, b), max(a, b)] for b in order], -1) for a in order], -2)

    def spread(self, local: Array) -> Array:
        """The chain rule on the last axis: (m, T, ..., q) in the local values to (m, T, ..., P) in θ."""
        if not self.likelihood.rowwise:
            return local
        parts, start = [], 0
        for block in self.likelihood.blocks:
            part = local[..., start : start + block.size]
            if block.design is not None:
                x = jnp.swapaxes(self.tile.designs[block.design], 1, 2)
                x = jnp.expand_dims(x, tuple(range(2, local.ndim)))
                part = (part[..., None] * x).reshape(*part.shape[:-1], -1)
            parts.append(part)
            start += block.size
        return jnp.concatenate(parts, axis=-1)

    def local_change(self, direction: Array) -> Array:
        """(m, T or 1, q): how the local values move along (m, P) directions in θ."""
        if not self.likelihood.rowwise:
            return direction[:, None]
        parts = self.blocks(direction)
        return jnp.concatenate([jnp.broadcast_to(one, (*self.shape, one.shape[2])) for one in parts], axis=2)

    def scores(self) -> Array:
        """(m, T, P)"""
        return self.spread(self.local_gradient()) if self.likelihood.size else jnp.zeros((*self.shape, 0))

    def information(self) -> Array:
        """(m, T, P, P): minus each row's Hessian in θ."""
        return self.spread(jnp.swapaxes(self.spread(self.local_information()), -1, -2))

    def local_covariance(self, covariance: Array) -> Array:
        """(m, P, P) in θ to (m, T or 1, q, q) in each row's local values."""
        values = self.likelihood.locals
        if not self.likelihood.rowwise or all(one.design is None for one in values):
            return covariance[:, None]
        blocks = list(zip(self.likelihood.blocks, self.likelihood.slices))

        def entries(left: Block, rows: slice, right: Block, columns: slice) -> Array:
            x, y = (
                jnp.ones((1, 1, 1)) if one.design is None else self.tile.designs[one.design] for one in (left, right)
            )
            part = covariance[:, rows, columns].reshape(len(covariance), -1, right.width)
            half = matmul(part, y).reshape(max(len(part), len(y)), left.size, left.width, right.size, -1)
            found = jnp.moveaxis((half * x[:, None, :, None]).sum(axis=2), -1, 1)
            return jnp.broadcast_to(found, (*self.shape, left.size, right.size))

        return jnp.block([[entries(*left, *right) for right in blocks] for left in blocks])
