"""What a program would cost to run, and the edit that keeps its calls to LAPACK from waiting for each other."""

import math
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from jaxlik.engine.linalg import by_matrix
from jaxlik.engine.trace.program import Array, Node, Program, flatten

_LAPACK = {"cholesky", "triangular_solve", "lu", "qr", "geqrf", "geqp3", "householder_product", "svd"}
_LAPACK |= {"eig", "eigh", "schur", "hessenberg", "tridiagonal"}
_WHILE_STEPS = 16  # a guess, where a loop's length is not known


@lru_cache(maxsize=256)
def operations(program: Program) -> int:
    """About how many numbers it computes."""
    return sum(_operations(node, (program.types[i] for i in node.outputs)) for node in program.nodes)


def _operations(step: Any, results: Iterable[Any]) -> int:
    inner = [one for jaxpr in jaxprs_in_params(step.params) for one in jaxpr.eqns]
    if not inner:
        return sum(math.prod(getattr(one, "shape", ())) for one in results)
    steps = step.params.get("length", _WHILE_STEPS if step.primitive.name == "while" else 1)
    return steps * sum(_operations(one, (x.aval for x in one.outvars)) for one in inner)


def calls_lapack(program: Program) -> bool:
    return not program.operations.isdisjoint(_LAPACK)


def matrix_by_matrix(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, with each batch of factorisations in it going through `linalg.by_matrix`."""
    closed, shape = jax.make_jaxpr(function, return_shape=True)(*arguments)
    results = flatten(closed, keep_rules=False)(*jax.tree.leaves(arguments), run=_unbatched)
    return jax.tree.unflatten(jax.tree.structure(shape), results)


def _unbatched(node: Node, *operands: Array) -> Array:
    if node.name in _LAPACK and (batch := operands[0].shape[:-2]):
        stacks = (one.reshape(-1, *one.shape[len(batch) :]) for one in operands)
        results = by_matrix(lambda *matrices: node(*matrices), *stacks)
        return jax.tree.map(lambda one: one.reshape(*batch, *one.shape[1:]), results)

    def body(value: Any) -> Any:
        if not hasattr(value, "in_avals") or not calls_lapack(program := flatten(value, keep_rules=False)):
            return value
        return jax.make_jaxpr(lambda *inputs: program(*inputs, run=_unbatched))(*value.in_avals)

    bodies = {key: jax.tree.map(body, one) for key, one in node.params.items() if list(jaxprs_in_params({key: one}))}
    return node._replace(params=node.params | bodies)(*operands)
