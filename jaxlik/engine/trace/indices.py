"""JAX clamps an index that is out of range, and wraps a negative one. Whether that matters shows if what such an index
reads is changed: a function that masks the value, or clips or fills on purpose, gives the same result."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlik.engine.trace.program import Array, Node, Program, trace

_RESHAPING = ("convert_element_type", "broadcast_in_dim", "concatenate", "stack", "reshape", "squeeze")


def _indices(node: Node) -> tuple[int, ...]:
    """The operands of a node that are indices to be checked."""
    if node.name == "gather":
        mode = node.params["mode"].name
        is_meant = mode == "CLIP" or (mode == "FILL_OR_DROP" and not _fills_by_default(node))
        return () if is_meant else node.inputs[1:]
    if node.name.startswith("scatter"):
        return () if node.params["mode"].name == "CLIP" else node.inputs[1:2]
    return {"dynamic_slice": node.inputs[1:], "dynamic_update_slice": node.inputs[2:]}.get(node.name, ())


def _fills_by_default(node: Node) -> bool:
    """With NaN, or with the least integer."""
    value = node.params.get("fill_value")
    return value is not None and bool(value != value or (isinstance(value, int | np.integer) and value <= -(2**31)))


def index_inputs(program: Program) -> set[int] | None:
    """The inputs on which its indices depend, or None if it has no index to check."""
    indices = [one for node in program.nodes for one in _indices(node)]
    inner = [node for node in program.nodes if any(index_inputs(body) is not None for body in node.users_bodies)]
    indices += [one for node in inner for one in node.inputs]
    return {one for one in program.inputs if not program.reached_from([one]).isdisjoint(indices)} if indices else None


def misread(program: Program, data: Collection[int], free: Collection[int]) -> Callable[..., Array]:
    """A function that says whether each of the program's results depends on a bad index.

    An index may be negative unless it comes from the inputs at the positions `data`. One that comes from those at the
    positions `free` is not checked.
    """
    flat = trace(program, program.input_types, keep_rules=False)
    of_data, unchecked = (flat.reached_from(flat.inputs[i] for i in positions) for positions in (data, free))

    def function(*arguments: Array) -> Array:
        runs: Any = Node.__call__, *(_Disturber(flat, of_data, unchecked, fills) for fills in (False, True))
        plain, moved, filled = (jnp.asarray(flat(*arguments, run=run)[0], float) for run in runs)
        is_same = jnp.isclose(plain, moved, rtol=1e-7, atol=1e-10, equal_nan=True)
        return ~is_same | (jnp.isnan(plain) & ~jnp.isnan(filled))

    return function


def _other(array: Array) -> Array:
    if array.dtype.kind in "fc":
        return jnp.where(jnp.isfinite(array), 0.61 * array + 0.37, 0.37)
    return ~array if array.dtype == bool else array ^ 1


@dataclass
class _Disturber:
    """Runs a program's nodes, with other values for those that a bad index reads."""

    program: Program
    of_data: set[int]
    unchecked: set[int]
    fills: bool  # whether the NaN that `jnp.take` gives past the end is changed too
    values: dict[int, Array] = field(default_factory=dict)

    def __call__(self, node: Node, *operands: Array) -> Array:
        self.values.update(zip(node.inputs, operands))
        indices = _indices(node)
        if not indices or not self.unchecked.isdisjoint(indices):
            return node.with_bodies(self.body)(*operands)
        given = [self.unwrapped(one) for one in indices]
        if node.name.startswith("scatter"):  # which drops what is out of range
            dropping = node._replace(params=node.params | {"mode": lax.GatherScatterMode.FILL_OR_DROP})
            return dropping(operands[0], *given, *operands[2:])
        result = node(*operands)
        if node.name == "gather":
            filling = node._replace(params=node.params | {"mode": lax.GatherScatterMode.FILL_OR_DROP, "fill_value": 0})
            is_bad = filling(jnp.ones(operands[0].shape), *given) == 0
            if _fills_by_default(node) and not self.fills:
                is_bad &= result == result
        else:
            sizes = node.params.get("slice_sizes") or operands[1].shape
            outside = [(i < 0) | (i > whole - size) for i, whole, size in zip(given, operands[0].shape, sizes)]
            is_bad = jnp.stack(outside).any()
        return jnp.where(is_bad, _other(result), result) if isinstance(result.dtype, np.dtype) else result

    def body(self, program: Program) -> Program:
        if index_inputs(program) is None:
            return program
        flat = trace(program, program.input_types, keep_rules=False)
        run = _Disturber(flat, flat.reached_from(flat.inputs), set(), self.fills)
        return trace(lambda *arguments: flat(*arguments, run=run), flat.input_types)

    def unwrapped(self, value: int) -> Array:
        """An index from the data as it was before indexing's `where(i < 0, i + size, i)`."""
        makers, node = self.program.makers, self.program.makers.get(value)
        if node is None or value not in self.of_data:
            return self.values[value]
        if node.name in _RESHAPING:
            return node(*map(self.unwrapped, node.inputs))
        if node.name == "select_n" and len(node.inputs) == 3:
            test, index, shifted = makers.get(node.inputs[0]), node.inputs[1], makers.get(node.inputs[2])
            if test and shifted and (test.name, shifted.name) == ("lt", "add") and test.inputs[0] == index:
                return self.values[index if index in shifted.inputs else value]
        return self.values[value]
