"""Where a function passes from one formula to another, which its derivatives do not show."""

from collections.abc import Iterable

import numpy as np

from jaxlik.engine.trace.program import Node, Program
from jaxlik.engine.trace.patterns import name_of

_PIECEWISE = {"abs", "sign", "min", "max", "clamp", "floor", "ceil", "round", "rem", "sort", "top_k"}
_PIECEWISE |= {"reduce_max", "reduce_min", "cummax", "cummin", "argmax", "argmin", "reduce_window_max"}
_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne", "is_finite"}
_LOGIC = {"and", "or", "not", "broadcast_in_dim", "reshape", "squeeze", "reduce_and", "reduce_or"}


def has_switch(program: Program, sources: Iterable[int]) -> bool:
    """Whether any depends on these values. One that only marks the support, with −inf or NaN, does not count."""
    moving, steering = program.reached_from(sources), set(program.outputs)

    def is_void(value: int) -> bool:
        if (node := program.makers.get(value)) is not None:
            return node.name in ("broadcast_in_dim", "convert_element_type") and is_void(node.inputs[0])
        return isinstance(constant := program.constants.get(value), np.ndarray) and not np.isfinite(constant).any()

    def is_switch(node: Node) -> bool:
        if node.name in _PIECEWISE or (node.name in _COMPARISONS and node.outputs[0] in steering):
            return True
        bodies = node.users_bodies if name_of(program, node) == node.name else ()
        return any(has_switch(body, body.inputs) for body in bodies)

    for node in reversed(program.nodes):
        if moving.isdisjoint(node.inputs):
            continue
        if is_switch(node):
            return True
        is_edge = node.name == "select_n" and any(map(is_void, node.inputs[1:]))
        if not is_edge and not (node.name in _LOGIC and steering.isdisjoint(node.outputs)):
            steering.update(node.inputs)
    return False
