"""When two traces are the same function, so that they can share compiled code."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Hashable, Sequence
from enum import Enum
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import numpy as np
from jax.extend.core import Literal

from jaxlik.engine.trace.program import JAXLIK, Node, is_clipped, is_from

JAX = str(Path(jax.__file__).parent)
_PLAIN = (int, float, complex, str, bytes, type(None), np.generic, np.dtype, Enum)
_RULES = ("custom_jvp_call", "custom_vjp_call")


class Same:
    """Compares by identity, and keeps its object alive so that the identity is not reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def fingerprint(value: Any) -> Hashable:
    """Equal for two values only if nothing can tell them apart."""
    if isinstance(value, _PLAIN):
        return type(value).__name__, repr(value)
    if isinstance(value, np.ndarray) and value.dtype != object:
        return str(value.dtype), value.shape, hashlib.sha1(value.tobytes(), usedforsecurity=False).digest()
    return tuple(map(fingerprint, value)) if isinstance(value, list | tuple) else Same(value)


class Identity(NamedTuple):
    digest: bytes  # of all that can be written down, so it holds in other processes too
    objects: tuple[Hashable, ...]  # the rest


def is_librarys(jaxpr: Any) -> bool:
    return is_from(jaxpr, JAX, JAXLIK)


def identity(jaxpr: Any, constants: Sequence[Any], orders: int = 2) -> Identity:
    """Of a jaxpr with these constants. A user's own derivative rules count up to this order."""
    numbers = {var: number for number, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}
    text: list[Any] = [(var.aval.shape, var.aval.dtype) for var in numbers]
    objects: list[Hashable] = []
    entered: list[FunctionType] = []

    def atom(one: Any) -> Any:
        kind = one.aval
        return (np.asarray(one.val).tobytes(), kind.dtype.char) if isinstance(one, Literal) else numbers[one]

    def describe(value: Any) -> Any:
        if isinstance(value, _PLAIN):
            return value
        if isinstance(value, tuple | list):
            return list(map(describe, value))
        if isinstance(value, np.ndarray | jax.Array):
            return fingerprint(_contents(value))
        if hasattr(value, "eqns"):
            digest, inner = _nested(value, orders)
            objects.extend(inner)
            return digest
        if isinstance(value, FunctionType) and value not in entered:  # a callback, often a new lambda for each trace
            entered.append(value)
            held = [*(cell.cell_contents for cell in value.__closure__ or ()), *(value.__defaults__ or ())]
            can_change = lambda one: isinstance(one, list | np.ndarray | jax.core.Tracer)
            objects.extend([value.__code__, Same(value.__globals__), *map(Same, filter(can_change, held))])
            return value.__qualname__, value.__code__.co_code, [describe(x) for x in held if not can_change(x)]
        if isinstance(value, FunctionType):
            return entered.index(value)
        if dataclasses.is_dataclass(value) and callable(value):
            return [describe(getattr(value, one.name)) for one in dataclasses.fields(value)]
        try:
            objects.append(value if hash(value) is not None else None)
        except TypeError:
            objects.append(Same(value))
        return type(value).__name__

    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if name in _RULES:
            params = {"body": params["call_jaxpr"], "rule": _rule(equation, orders, objects)}
        elif name == "jit":
            params = {"body": params["jaxpr"]}
        text += (
            name,
            is_clipped(equation),
            list(map(atom, equation.invars)),
            [(key, describe(one)) for key, one in params.items()],
        )
        numbers.update((var, (len(text), place)) for place, var in enumerate(equation.outvars))  # type: ignore[misc]
    text += list(map(atom, jaxpr.outvars)), describe(list(constants))
    return Identity(hashlib.sha1(repr(text).encode(), usedforsecurity=False).digest(), tuple(objects))


def _contents(array: Any) -> np.ndarray:
    is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(array) if is_key else array)


_known: WeakKeyDictionary[Any, dict[int, Identity]] = WeakKeyDictionary()


def _nested(closed: Any, orders: int) -> Identity:
    """JAX reuses the traces of its own functions, so these are looked up."""
    known = _known.setdefault(closed, {})
    if orders not in known:
        known[orders] = identity(getattr(closed, "jaxpr", closed), getattr(closed, "consts", ()), orders)
    return known[orders]


def _rule(equation: Any, orders: int, objects: list[Hashable]) -> Any:
    """A rule is code that has not been traced yet, and a user may change it alone."""
    if is_librarys(body := equation.params["call_jaxpr"]):
        return body.jaxpr.debug_info.func_src_info
    types, node = [one.aval for one in equation.invars], Node(equation.primitive, equation.params, (), ())
    free = [i for i, one in enumerate(types) if i >= equation.params["num_consts"] and one.dtype == np.float64]

    def derivative(*operands: Any) -> Any:
        function, point = node.of(free, operands), [operands[i] for i in free]
        if node.name == "custom_jvp_call":
            return jax.jvp(function, point, point)[1]
        results, pull = jax.vjp(function, *point)
        return pull(results)

    with contextlib.suppress(Exception):  # a rule may exist only to refuse, and then a fit that needs it says so
        if orders:
            digest, inner = _nested(jax.make_jaxpr(derivative)(*types), orders - 1)
            objects.extend(inner)
            return digest
    return None
