"""Where a function passes from one formula to another, which its derivatives do not show."""

from collections.abc import Iterable

import numpy as np

from jaxlik.engine.trace.patterns import name_of
from jaxlik.engine.trace.program import Node, Program

_PIECEWISE = {"abs", "sign", "min", "max", "clamp", "floor", "ceil", "round", "rem", "sort", "top_k"}
_PIECEWISE |= {"reduce_max", "reduce_min", "cummax", "cummin", "argmax", "argmin", "reduce_window_max"}
_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne", "is_finite"}
_LOGIC = {"and", "or", "not", "broadcast_in_dim", "reshape", "squeeze", "reduce_and", "reduce_or"}


def has_switch(program: Program, sources: Iterable[int], data: Iterable[int] = ()) -> bool:
    """Whether any depends on the `sources`. One that marks the support, with −inf or NaN, does not count; nor does a
    test of whether something that depends on the `data` equals a number."""
    moving, by_row, steering = program.reached_from(sources), program.reached_from(data), set(program.outputs)
    edges: set[int] = set()

    def is_void(value: int) -> bool:
        if (node := program.makers.get(value)) is not None:
            return node.name in ("broadcast_in_dim", "convert_element_type") and is_void(node.inputs[0])
        return isinstance(constant := program.constants.get(value), np.ndarray) and not np.isfinite(constant).any()

    def is_switch(node: Node) -> bool:
        is_equality = node.name in ("eq", "ne") and node.outputs[0] in by_row
        if is_equality and node.inputs[1] in program.constants and not is_void(node.inputs[1]):
            return False
        if node.name in _PIECEWISE or (node.name in _COMPARISONS and node.outputs[0] in steering - edges):
            return True
        bodies = node.users_bodies if name_of(program, node) == node.name else ()
        return any(has_switch(body, body.inputs) for body in bodies)

    for node in reversed(program.nodes):
        if moving.isdisjoint(node.inputs):
            continue
        if is_switch(node):
            return True
        if node.name == "select_n" and any(map(is_void, node.inputs[1:])):
            edges.add(node.inputs[0])
        elif not (node.name in _LOGIC and steering.isdisjoint(node.outputs)):
            steering.update(node.inputs)
    return False
