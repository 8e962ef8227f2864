"""Find a function of JAX's in a program, by comparing with what the installed version traces it to."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import numpy as np

from jaxlik.engine.trace.program import Node, Program, flatten, trace

KNOWN: dict[str, Callable[..., Any]] = {
    "xlogy": jax.scipy.special.xlogy,
    "xlog1py": jax.scipy.special.xlog1py,
    "logaddexp": jax.numpy.logaddexp,
}
_OF_SHAPES = ("shape", "sharding", "out_sharding", "broadcast_dimensions")


@cache
def _pattern(function: Callable[..., Any], arity: int) -> Program:
    return trace(function, [jax.ShapeDtypeStruct((), np.float64)] * arity)


def arguments_in(program: Program, value: int, function: Callable[..., Any], arity: int) -> list[int] | None:
    """If an elementwise function computes this value of the program, the values that it takes."""
    return _match(program, value, _pattern(function, arity))


def name_of(program: Program, node: Node) -> str:
    """The primitive's name, or that of the JAX function whose own derivative rule the node carries."""
    if node.name != "custom_jvp_call" or len(node.inputs) != 2 or len(node.outputs) != 1:
        return node.name
    return next((x for x, one in KNOWN.items() if arguments_in(program, node.outputs[0], one, 2)), node.name)


def _scalar(program: Program, value: int) -> int:
    """The number that a value repeats, or else the value."""
    node = program.makers.get(value)
    is_spread = node is not None and node.name == "broadcast_in_dim" and not program.types[node.inputs[0]].shape
    return _scalar(program, node.inputs[0]) if node and is_spread else value


def _match(program: Program, result: int, pattern: Program) -> list[int] | None:
    found: dict[int, int] = {}
    pending = [(pattern.outputs[0], result)]
    while pending:
        wanted, value = pending.pop()
        wanted, value = _scalar(pattern, wanted), _scalar(program, value)
        if wanted in found:
            if found[wanted] != value:
                return None
            continue
        found[wanted] = value
        if wanted in pattern.constants:
            if not np.array_equal(pattern.constants[wanted], program.constants.get(value, ()), equal_nan=True):
                return None
        elif wanted not in pattern.inputs:
            model, node = pattern.makers[wanted], program.makers.get(value)
            if node is None or not _is_alike(model, node) or model.outputs.index(wanted) != node.outputs.index(value):
                return None
            pending += zip(model.inputs, node.inputs)
    return [found[one] for one in pattern.inputs]


def _is_alike(model: Node, node: Node) -> bool:
    if model.name != node.name or len(model.inputs) != len(node.inputs):
        return False
    if model.name == "custom_jvp_call":
        body, pattern = (flatten(one.params["call_jaxpr"]) for one in (node, model))
        casts = {x: one.inputs[0] for x, one in body.makers.items() if one.name == "convert_element_type"}
        found = _match(body, body.outputs[0], pattern) or ()
        return len(body.outputs) == 1 and tuple(casts.get(one, one) for one in found) == body.inputs
    return all(key in (*_OF_SHAPES, "weak_type") or node.params[key] == one for key, one in model.params.items())
