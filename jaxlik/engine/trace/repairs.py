"""Edits without which a function's second derivatives would be wrong, or refused. They leave its value alone."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jaxlik.engine import special
from jaxlik.engine.trace.patterns import KNOWN, arguments_in, name_of
from jaxlik.engine.trace.program import Array, Node, Program, trace

Push = Callable[..., Any]  # (function, point, changes) to the change in its results
_FEW_RESULTS = 8


def _incomplete_gamma(a: Array, x: Array, *, is_upper: bool) -> Array:
    """With the limits that JAX gives at the ends of the domain."""
    is_empty, is_whole = (x == 0) | (a == np.inf), (a == 0) | (x == np.inf)
    inside = (special.log_gammaincc if is_upper else special.log_gammainc)(jnp.where(is_empty | is_whole, 1.0, a), x)
    log = jnp.where(is_empty | is_whole, jnp.where(is_empty if is_upper else is_whole, 0.0, -np.inf), inside)
    return jnp.exp(jnp.where((a >= 0) & (x >= 0) & ~(is_empty & is_whole), log, np.nan))


def _incomplete_beta(a: Array, b: Array, x: Array) -> Array:
    is_low, is_high = (a == 0) | (b == np.inf), (b == 0) | (a == np.inf)  # where all the mass is at one end
    inside = special.log_betainc(jnp.where(is_low | is_high, 1.0, a), jnp.where(is_low | is_high, 1.0, b), x)
    log = jnp.where(is_low & (x > 0), 0.0, jnp.where(is_high & (x < 1), -np.inf, inside))
    return jnp.exp(jnp.where((a >= 0) & (b >= 0) & (x >= 0) & (x <= 1) & ~(is_low & is_high), log, np.nan))


_INCOMPLETE: dict[str, Callable[..., Array]] = {
    "igamma": partial(_incomplete_gamma, is_upper=False),
    "igammac": partial(_incomplete_gamma, is_upper=True),
    "regularized_incomplete_beta": _incomplete_beta,
}


def repaired(program: Program, push: Push | None = None) -> Program:
    """Within a derivative rule, `push` is the way that was chosen to take reverse rules forwards."""
    takes_whole = lambda node: any(jnp.issubdtype(program.types[i].dtype, np.integer) for i in node.inputs)
    # The rule of `xlogy(1, y)`, which stats.gumbel_r calls, fails on the whole number.
    uncast = {node.outputs for node in program.nodes if takes_whole(node) and name_of(program, node) in KNOWN}
    if not (uncast or program.operations & {"min", "max", "lgamma", "custom_vjp_call", *_INCOMPLETE}):
        return program
    program = _with_betaln(program)

    def run(node: Node, *operands: Array) -> Array:
        if node.name == "custom_vjp_call":
            types = [program.types[i] for i in node.inputs]
            return (_with_rule(node, push, push) if push else _with_forward_rule(node, types))(*operands)
        if node.outputs in uncast:
            return [KNOWN[name_of(program, node)](*(jnp.asarray(one, float) for one in operands))]
        if node.name in _INCOMPLETE:
            return _INCOMPLETE[node.name](*operands)
        if node.name in ("min", "max") and program.types[node.outputs[0]].dtype == np.float64:
            # JAX averages the two derivatives at a tie, which is wrong for the Hessian. Taking one side, the same for
            # min and max, is right wherever the whole expression is smooth.
            a, b = operands[::-1] if node.inputs[0] in program.constants else operands
            return jnp.where((a < b) | (b != b), b, a) if node.name == "max" else jnp.where((a < b) | (a != a), a, b)
        if node.name == "custom_jvp_call" and "custom_vjp_call" in node.bodies[0].operations:
            return _with_rule(node, _by_own_rule, push)(*operands)
        return node.with_bodies(lambda body: repaired(body, push))(*operands)

    return trace(partial(program, run=run), program.input_types)


@dataclass(frozen=True)
class _Betaln:
    """Stands in for a primitive."""

    shape: tuple[int, ...]
    name = "betaln"
    multiple_results = False
    get_bind_params = dict

    def bind(self, a: Array, b: Array) -> Array:
        return jnp.broadcast_to(special.betaln(a, b), self.shape)


def _with_betaln(program: Program) -> Program:
    """JAX's is hundreds of operations, and on some versions has only seven digits."""
    if sum(node.name == "lgamma" for node in program.nodes) < 2:
        return program

    def found(node: Node) -> Node:
        arguments = arguments_in(program, node.outputs[0], jax.scipy.special.betaln, 2) if node.outputs else None
        if arguments is None:
            return node
        return Node(_Betaln(program.types[node.outputs[0]].shape), {}, tuple(arguments), node.outputs)

    return replace(program, nodes=tuple(map(found, program.nodes))).cut(program.inputs, program.outputs)


def _by_jacobian(function: Callable[..., list[Array]], point: Sequence[Array], changes: Sequence[Array]) -> Any:
    """One reverse sweep for each result."""
    jacobians = jax.jacrev(function, range(len(point)))(*point)
    return [sum(jnp.tensordot(part, one, one.ndim) for part, one in zip(row, changes)) for row in jacobians]


def _by_transposing(function: Callable[..., list[Array]], point: Sequence[Array], changes: Sequence[Array]) -> Any:
    """The reverse sweep is linear, so its own reverse sweep is the forward one."""
    results, pull = jax.vjp(function, *point)
    return jax.vjp(pull, list(map(jnp.zeros_like, results)))[1](tuple(changes))[0]


def _by_own_rule(function: Callable[..., list[Array]], point: Sequence[Array], changes: Sequence[Array]) -> Any:
    return jax.jvp(function, point, list(changes))[1]


def _with_rule(node: Node, push: Push, inner: Push | None) -> Any:
    """The node's function, with a forward derivative that is itself repaired."""
    (body,) = node.bodies
    function = jax.custom_jvp(lambda *operands: body(*operands))

    def rule(operands: Sequence[Array], changes: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        free = [i for i, one in enumerate(changes) if not isinstance(one, SymbolicZero)]
        arguments, count = [*operands, *(changes[i] for i in free)], len(operands)
        pushed = lambda *given: push(node.of(free, given[:count]), [given[i] for i in free], given[count:])
        found = iter(repaired(trace(pushed, list(map(jax.typeof, arguments))), inner)(*arguments))
        results = function(*operands)
        return results, [next(found) if one.dtype == np.float64 else zero_from_primal(one) for one in results]

    function.defjvp(rule, symbolic_zeros=True)
    return function


def _with_forward_rule(node: Node, types: list[Any]) -> Callable[..., list[Array]]:
    """A `custom_vjp` refuses forward mode. Its rule is turned round; or, if that too is refused, it is left out."""
    (body,) = node.bodies
    free = [i for i, one in enumerate(types) if i >= node.params["num_consts"] and one.dtype == np.float64]

    def derivative(function: Callable[..., Any]) -> Callable[..., Any]:
        def along(*operands: Array) -> Any:
            at = lambda point: function(*(point.get(i, one) for i, one in enumerate(operands)))
            point = {i: operands[i] for i in free}
            return jax.jvp(at, (point,), (point,))[1]

        return along

    is_small = sum(body.types[i].size for i in body.outputs) <= _FEW_RESULTS
    for push in (_by_jacobian, _by_transposing)[:: 1 if is_small else -1]:
        with contextlib.suppress(Exception):  # each library refuses in its own way
            jax.eval_shape(derivative(derivative(function := _with_rule(node, push, push))), *types)
            return function
    return repaired(body)
