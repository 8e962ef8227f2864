"""The pass: one tile's sums of log-densities and derivatives, by matrix products."""

from enum import IntEnum
from functools import cache, lru_cache

import jax
import jax.numpy as jnp
import numpy as np

from jaxlik.engine.arrays import namespace
from jaxlik.engine.passes.derivatives import Terms, is_forward, matmul, over_rows, pairs
from jaxlik.engine.passes.likelihood import Likelihood, Sums
from jaxlik.engine.special.vectorised import together
from jaxlik.engine.trace.program import Array


class Order(IntEnum):
    """How many of the fields of `Sums` a pass computes."""

    VALUE = 0
    NEWTON = 1
    MEAT = 2
    PEAK = 3


def tile_sums(order: Order, terms: Terms) -> Array:
    """(m, F): all sums side by side. They add across tiles, and `unpack` names them."""
    if order == Order.VALUE:
        return _row_sum(
            _weighted(terms.forward[0] if terms.theta.dtype == np.float32 else terms.plain_value(), terms.tile.mass)
        )
    parts = _forward_sums(order, terms) if is_forward(terms.likelihood) else _dense_sums(order, terms)
    return jnp.concatenate(parts, axis=1)


def _weighted(values: Array, mass: Array) -> Array:
    return jnp.where(mass > 0, values * mass, 0.0)


def _row_sum(values: Array) -> Array:
    # On a CPU, XLA's reductions are several times slower than a product. On a GPU they never store their input.
    by_product = lambda values: matmul(values, jnp.ones(values.shape[-1], values.dtype))
    return jax.lax.platform_dependent(values, cpu=by_product, default=lambda values: values.sum(axis=-1))[..., None]


def _designs(terms: Terms) -> list[Array | None]:
    return [None if one.design is None else terms.tile.designs[one.design] for one in terms.likelihood.locals]


def contracted(terms: Terms, entries: dict[tuple[int, int], Array]) -> Array:
    """The sum in θ, packed, of a symmetric matrix in each row's local values. `symmetric` unpacks it."""
    x, rows = _designs(terms), together([_weighted(one, terms.tile.count) for one in entries.values()])
    return jnp.concatenate([_contract(one, x[a], x[b]) for one, (a, b) in zip(rows, entries)], axis=1)


def quadratic(terms: Terms, a: int, b: int, matrix: Array) -> Array:
    """(m, T or 1): an entry, in each row's local values, of a symmetric (m, P, P) matrix in θ."""
    left, right = (_designs(terms)[i] for i in (a, b))
    one, other = (terms.likelihood.locals[i] for i in (a, b))
    block = matrix[:, one.start : one.stop, other.start : other.stop]
    if left is None or right is None:
        return terms.predictor(other.design if left is None else one.design, block.reshape(len(block), -1))
    if len(left) > 1 or len(right) > 1 or len(block) < max(8, block.shape[1] // 2):
        return (matmul(block, right) * left).sum(axis=1)
    first, second = np.triu_indices(block.shape[1]) if a == b else np.indices(block.shape[1:]).reshape(2, -1)
    return matmul(block[:, first, second] * (1 + (a == b) * (first != second)), left[0, first] * right[0, second])


def _forward_sums(order: Order, terms: Terms) -> list[Array]:
    tile, (value, gradient, information) = terms.tile, terms.forward
    x = _designs(terms)
    weight, squares = 1.0 if tile.weight is None else tile.weight, [(x[a], x[b]) for a, b in information]
    rows = [_weighted(one, tile.mass) for one in (value, *gradient, *information.values())]
    designs = [(None, None), *((one, None) for one in x), *squares]
    if order >= Order.MEAT:
        rows += [_weighted(gradient[a] * gradient[b], tile.mass * weight) for a, b in information]
        designs += squares
    if order >= Order.PEAK:
        norms = [1.0 if one is None else jnp.sqrt((one * one).sum(axis=1)) for one in x]
        for (a, b), entry in information.items():
            rows.append(_weighted(jnp.abs(entry), (tile.count > 0) * weight * norms[a] * norms[b]))
    rows = together(rows)
    peaks = [one.max(axis=1, keepdims=True) ** 2 for one in rows[len(designs) :]]
    return [_contract(one, *pair) for one, pair in zip(rows, designs)] + peaks


def _contract(values: Array, left: Array | None, right: Array | None) -> Array:
    """Σ over rows of values · left ⊗ right, flattened to (m, ·), and only its upper triangle if left is right.

    A missing design is a column of ones.
    """
    if left is None:
        left, right = right, None
    if left is None:
        return _row_sum(values)
    members, is_shared = values.shape[0], left.shape[0] == 1 and (right is None or right.shape[0] == 1)
    if right is None:
        return over_rows(values[:, None], left)[:, 0] if is_shared else _row_sum(values[:, None] * left)[..., 0]
    shape = left.shape[1], right.shape[1]
    first, second = np.triu_indices(shape[0]) if left is right else np.indices(shape).reshape(2, -1)
    if members < max(8, min(shape) // 2) or (not is_shared and len(first) > 12):
        totals = over_rows(values[:, None] * left, right).reshape(members, -1)
        return totals[:, first * shape[1] + second] if left is right else totals
    # With the products of columns as a design, one GEMM serves every member. They number p²/2 for each row.
    return _contract(values, left[:, first] * right[:, second], None)


@cache
def _triangle(size: int) -> np.ndarray:
    """(size, size): each entry's position in the upper triangle, read by rows."""
    low, high = np.minimum(*np.indices((size, size))), np.maximum(*np.indices((size, size)))
    return low * size - low * (low - 1) // 2 + high - low


def _dense_sums(order: Order, terms: Terms) -> list[Array]:
    tile, members = terms.tile, terms.shape[0]

    def loglik(theta: Array) -> Array:
        return _weighted(terms.value(theta), tile.mass).sum(axis=1)

    is_reversed = terms.likelihood.is_reversible
    slope = jax.grad(lambda theta: loglik(theta).sum()) if is_reversed else terms.along_coordinates(loglik)
    hessian = terms.along_coordinates(slope)(terms.theta)
    parts = [loglik(terms.theta)[:, None], slope(terms.theta), -hessian.reshape(members, -1)]
    if order >= Order.MEAT:
        root = jnp.sqrt(tile.count) * (1.0 if tile.weight is None else tile.weight)
        scores = _weighted(terms.scores(), root[..., None])
        parts.append(matmul(jnp.swapaxes(scores, 1, 2), scores).reshape(members, -1))
    return parts


@lru_cache(maxsize=256)
def _positions(likelihood: Likelihood) -> np.ndarray:
    """(P, P): where each entry of a symmetric matrix lies among its packed blocks."""
    size, values = likelihood.size, likelihood.locals
    if not is_forward(likelihood):
        positions = np.arange(size * size).reshape(size, size)
    else:
        positions, used = np.zeros((size, size), int), 0
        for a, b in pairs(len(values)):
            block = positions[values[a].start : values[a].stop, values[b].start : values[b].stop]
            is_square = values[a].design is not None and values[a].design == values[b].design
            block[...] = used + (_triangle(len(block)) if is_square else np.arange(block.size).reshape(block.shape))
            used = block.max() + 1
    return np.triu(positions) + np.triu(positions, 1).T


def symmetric(likelihood: Likelihood, packed: Array) -> Array:
    """(m, P, P) from a matrix that is packed as the information is."""
    xp = namespace(packed)
    return xp.take(np.ascontiguousarray(packed.T) if xp is np else packed.T, _positions(likelihood), axis=0).T


def unpack(likelihood: Likelihood, order: Order, packed: Array) -> Sums:
    """Name the columns of the total of `tile_sums`."""
    if order == Order.VALUE:
        return Sums(packed[:, 0], None, None, None, None)
    xp, size, positions = namespace(packed), likelihood.size, _positions(likelihood)
    length = positions[-1, -1] + 1

    def matrix(start: int, positions: np.ndarray) -> Array:
        # Members vary fastest in memory, which is what makes NumPy quick on many small matrices.
        return xp.take(columns, start + positions, axis=0).T

    columns = np.ascontiguousarray(packed.T) if xp is np else packed.T
    meat = matrix(1 + size + length, positions) if order >= Order.MEAT else None
    has_peak = order >= Order.PEAK and is_forward(likelihood)
    peak = xp.sqrt(matrix(1 + size + 2 * length, _triangle(len(likelihood.locals)))) if has_peak else None
    return Sums(columns[0], columns[1 : 1 + size].T, matrix(1 + size, positions), meat, peak)
