"""Every edit that jaxlik makes to a traced log-density. Whatever is not recognised is left alone."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxlik.engine import special
from jaxlik.engine.program import Array, Node, Program, flatten, trace

# These hold for positive arguments only, and give NaN for the others.
_FAST = {"lgamma": special.gammaln, "digamma": special.digamma}
_BODIES = {"scan": ("jaxpr",), "while": ("body_jaxpr",), "cond": ("branches",)}


def improved(program: Program, *, fast: bool) -> Program:
    """The same function with consistent derivatives at ties and, if `fast`, quicker special functions."""
    names = {"min", "max", *_BODIES, *(_FAST if fast else ())}
    if not any(node.name in names for node in program.nodes):
        return program
    return trace(partial(program, run=partial(_improve, program, fast)), program.input_types)


def has_fast_form(program: Program) -> bool:
    """Whether `fast` changes the program."""
    return any(node.name in _FAST for node in program.nodes)


def _improve(program: Program, fast: bool, node: Node, *operands: Array) -> Array:
    if node.name in ("min", "max") and jnp.issubdtype(program.types[node.outputs[0]].dtype, jnp.floating):
        # JAX averages the two derivatives at a tie, which gives betaln(a, a) a wrong Hessian. Taking one side, the
        # same for min and max, is right wherever the whole expression is smooth.
        a, b = operands[::-1] if node.inputs[0] in program.constants else operands
        return jnp.where((a < b) | (b != b), b, a) if node.name == "max" else jnp.where((a < b) | (a != a), a, b)
    if fast and node.name in _FAST:
        return _FAST[node.name](*operands)
    if node.name in _BODIES:
        bodies = {key: jax.tree.map(_improved_body, node.params[key]) for key in _BODIES[node.name]}
        node = node._replace(params=node.params | bodies)
    return node(*operands)


def _improved_body(closed: Any) -> Any:
    body = flatten(closed)
    better = improved(body, fast=False)
    return closed if better is body else jax.make_jaxpr(better)(*closed.in_avals)


def linear_predictors(program: Program, vectors: list[int], columns: list[int]) -> tuple[Program, dict[int, int]]:
    """Find vector inputs that are used only as `x @ beta`, with x a column of data.

    `vectors` and `columns` are positions among the inputs. Returns a program that takes the product, of shape (1,), in
    place of each such vector, and a map from the vector's position to its column's.
    """
    column_of = {program.inputs[position]: position for position in columns}
    for node in program.nodes:
        if node.name == "convert_element_type" and node.inputs[0] in column_of:
            if program.types[node.outputs[0]].dtype == jnp.float64:
                column_of[node.outputs[0]] = column_of[node.inputs[0]]

    inputs, found = list(program.inputs), {}
    for position in vectors:
        product = _inner_product(program, inputs[position], column_of)
        if product is not None:
            inputs[position], found[position] = product
    if not found:
        return program, {}
    rest = program.cut(inputs, program.outputs)

    def with_products(*arguments: Array) -> list[Array]:
        return rest(*(lax.squeeze(one, [0]) if i in found else one for i, one in enumerate(arguments)))

    one = jax.ShapeDtypeStruct((1,), jnp.float64)
    return trace(with_products, [one if i in found else kind for i, kind in enumerate(program.input_types)]), found


def _inner_product(program: Program, vector: int, column_of: Mapping[int, int]) -> tuple[int, int] | None:
    node = _only_use(program, vector)
    if node is None or node.name not in ("dot_general", "mul"):
        return None
    other = node.inputs[0] if node.inputs[1] == vector else node.inputs[1]
    if other not in column_of or program.types[other].shape != program.types[vector].shape:
        return None
    if node.name == "mul" or program.types[node.outputs[0]].shape == program.types[vector].shape:
        node = _only_use(program, node.outputs[0])
        if node is None or node.name != "reduce_sum":
            return None
    return (node.outputs[0], column_of[other]) if program.types[node.outputs[0]].shape == () else None


def _only_use(program: Program, value: int) -> Node | None:
    users = [node for node in program.nodes if value in node.inputs]
    return users[0] if len(users) == 1 and value not in program.outputs else None
