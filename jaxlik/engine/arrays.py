"""Control flow and indexing that mean the same on NumPy arrays and under `jax.jit`.

Code that is written with these runs at once on a CPU, with nothing to compile, and as one program on an accelerator.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

Array = Any
Tree = TypeVar("Tree")
_ALIGNMENT = 64


def namespace(*arrays: Array) -> Any:
    """`jax.numpy` if any of the arrays is JAX's, else `numpy`."""
    for one in arrays:
        if type(one) is not np.ndarray and isinstance(one, jax.Array):
            return jnp
    return np


def is_transformed() -> bool:
    """Whether the caller runs under `jit`, `vmap`, `grad` or the like."""
    now = get_opaque_trace_state()
    with jax.core.eval_context():
        return now != get_opaque_trace_state()


@dataclass_transform(frozen_default=True, eq_default=False)
def record(static: str = "", host: str = "") -> Callable[[type[Tree]], type[Tree]]:
    """A frozen dataclass that a program can take. It is compiled for its `static` fields, and never sees the `host`."""

    def register(kind: Any) -> Any:
        kind = dataclass(frozen=True, eq=False)(kind)
        arrays = [one.name for one in fields(kind) if one.name not in f"{static} {host}".split()]
        return jax.tree_util.register_dataclass(kind, arrays, static.split(), host.split())

    return register


def loop(unfinished: Callable[[Tree], Array], step: Callable[[Tree], Tree], carry: Tree) -> Tree:
    if namespace(*jax.tree.leaves(carry)) is jnp:
        return jax.lax.while_loop(unfinished, step, carry)
    while unfinished(carry):
        carry = step(carry)
    return carry


def branch(condition: Array, yes: Callable[[], Tree], no: Callable[[], Tree]) -> Tree:
    if isinstance(condition, jax.Array):
        return jax.lax.cond(condition, yes, no)
    return yes() if condition else no()


def pick(condition: Array, yes: Tree, no: Tree) -> Tree:
    """One tree or the other, by a single condition."""
    if isinstance(condition, jax.Array):
        return jax.tree.map(lambda a, b: jnp.where(condition, a, b), yes, no)
    return yes if condition else no


def choose(condition: Array, yes: Tree, no: Tree) -> Tree:
    """For each member, its part of one tree or of the other."""
    xp = namespace(condition)
    if xp is np and (chosen := np.count_nonzero(condition)) in (0, len(condition)):
        return yes if chosen else no
    return jax.tree.map(lambda a, b: xp.where(condition.reshape(-1, *[1] * (a.ndim - 1)), a, b), yes, no)


def put(tree: Tree, index: Any, values: Any) -> Tree:
    """`array[index] = values` for each array of a tree. Use the result: NumPy's are changed in place, JAX's are not."""

    def one(array: Array, part: Array) -> Array:
        if namespace(array, part) is jnp:
            return jnp.asarray(array).at[index].set(jnp.asarray(part, array.dtype), mode="drop")
        array[index] = part
        return array

    return one(tree, values) if hasattr(tree, "dtype") else jax.tree.map(one, tree, values)


def take(tree: Tree, index: Array) -> Tree:
    """Gather members from each array of a tree. A leading axis of 1 is shared, and stays."""
    return jax.tree.map(lambda leaf: leaf if len(leaf) == 1 else _take_rows(leaf, index), tree)


def members_of(tree: Tree, index: Array) -> Tree:
    """Gather from each array of a tree, none of which is shared."""
    return jax.tree.map(lambda leaf: _take_rows(leaf, index), tree)


def _take_rows(array: Array, index: Array) -> Array:
    if isinstance(index, jax.Array):
        return jnp.take(array, index, axis=0, mode="clip")
    array = np.asarray(array)
    if array.ndim > 1 and array.strides[0] == array.itemsize:
        return np.take(array.T, index, axis=-1).T
    return np.take(array, index, axis=0)


def zeros(like: Array, *shape: int, dtype: Any = float) -> Array:
    """An array for each member. Members vary fastest in NumPy's, which is what makes it quick on small matrices."""
    shape = (len(like), *shape)
    return np.zeros(shape, dtype, order="F") if namespace(like) is np else jnp.zeros(shape, dtype)


def stacked(function: Callable[[Array], Array], items: Array) -> Array:
    """The function's results for each item, stacked. It is traced once."""
    return np.array(list(map(function, items))) if namespace(items) is np else jax.lax.map(function, items)


def updated(
    condition: Array, function: Callable[..., Tree], current: Tree, *arguments: Any, block: int = 2**14
) -> Tree:
    """`choose(condition, function(current, condition, *arguments), current)`, without work on the other members.

    A program gathers the chosen ones a `block` at a time, and tells the function which of a block are real.
    """
    count = len(condition)
    if namespace(condition) is np:
        if (chosen := np.count_nonzero(condition)) in (0, count):
            return function(current, condition, *arguments) if chosen else current
        index = np.flatnonzero(condition)
        part = function(members_of(current, index), condition[index], *take(arguments, index))
        return put(jax.tree.map(np.copy, current), index, part)
    if count <= block:
        changed = lambda: choose(condition, function(current, condition, *arguments), current)
        return changed() if count == 1 else jax.lax.cond(condition.any(), changed, lambda: current)
    ends = jnp.cumsum(condition, dtype=np.int32)

    def one_block(number: Array, current: Tree) -> Tree:
        index = owners(ends, number * block + jnp.arange(block, dtype=np.int32))
        return put(current, index, function(members_of(current, index), index < count, *take(arguments, index)))

    return jax.lax.fori_loop(0, -(-ends[-1] // block), one_block, current)


def owners(ends: Array, positions: Array) -> Array:
    """Which of some runs, laid end to end, holds each position. Past the last, it is their number."""
    return jnp.searchsorted(ends, positions, side="right", method="scan_unrolled")


def repeated(values: Array, lengths: Array, total: int) -> Array:
    if namespace(values, lengths) is np:
        return np.repeat(values, lengths, axis=0)
    return jnp.asarray(values)[owners(jnp.cumsum(lengths), jnp.arange(total))]


def run_sums(values: Array, lengths: Array) -> Array:
    """The float64 sum of each of some runs of rows that lie end to end."""
    totals, xp = zeros(lengths, *values.shape[1:]), namespace(values, lengths)
    if xp is jnp:
        return add_sorted(jnp.asarray(totals), repeated(jnp.arange(len(lengths)), lengths, len(values)), values * 1.0)
    if (has_rows := lengths > 0).any():
        totals[has_rows] = np.add.reduceat(values, (np.cumsum(lengths) - lengths)[has_rows], dtype=float)
    return totals


def add_sorted(total: Array, index: Array, values: Array) -> Array:
    """`total.at[index].add(values)` for a rising index, in an order that does not change from run to run.

    A GPU adds the values of a repeated index in any order. So each run is added up first, by doubling.
    """
    position = jnp.arange(len(index))
    reaches = lambda shift: (jnp.roll(index, shift) == index) & (position >= shift) & (index < len(total))

    def double(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        shift, sums = carry
        return 2 * shift, sums + choose(reaches(shift), jnp.roll(sums, shift, axis=0), jnp.zeros_like(sums))

    sums = jax.lax.while_loop(lambda carry: reaches(carry[0]).any(), double, (1, values))[1]
    is_last = ((jnp.roll(index, -1) != index) | (position == len(index) - 1)) & (index < len(total))
    return total.at[jnp.where(is_last, index, len(total) + position)].add(sums, mode="drop", unique_indices=True)


def widened(array: Array) -> Array:
    """Floats as float64 and integers as int64."""
    if array.dtype == np.uint64 and isinstance(array, np.ndarray) and array.size and array.max() >= 2**63:
        return array.astype(np.float64)
    return array.astype({"b": bool, "i": np.int64, "u": np.int64}.get(array.dtype.kind, np.float64), copy=False)


def can_be_sent(array: np.ndarray) -> bool:
    """Whether a device holds this type, and can widen it without seeing the values."""
    return array.dtype.isnative and array.dtype != np.uint64 and array.itemsize <= 8


def aligned_empty(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """An array that XLA's CPU runtime can read without copying it."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.__array_interface__["data"][0] % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def size_class(count: int, steps: int = 1) -> int:
    """`count` rounded up to one of `steps` sizes in each doubling, so that few shapes are compiled."""
    unit = max((1 << max(count - 1, 0).bit_length()) // (2 * steps), 1)
    return max(-(-count // unit) * unit, 1)


def padded(index: np.ndarray, length: int) -> np.ndarray:
    """`index`, with its last entry repeated up to `length`."""
    return index if len(index) == length else np.concatenate([index, np.full(length - len(index), index[-1])])


def as_run(index: np.ndarray) -> slice | np.ndarray:
    """An index as a slice, if it is one."""
    is_run = index[-1] - index[0] == len(index) - 1 and (len(index) < 3 or (index[1:] > index[:-1]).all())
    return slice(int(index[0]), int(index[-1]) + 1) if is_run else index


def is_all(index: np.ndarray, count: int) -> bool:
    """Whether it picks each of `count` things, in order."""
    return len(index) == count and isinstance(as_run(index), slice)
