"""A traced function as a flat list of JAX primitives, which can be inspected, edited and run again."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

Array = Any
_FOREIGN = ("callback", "ffi")
_TYPED = ("bitcast", "random", *_FOREIGN)


def narrow(array: Array) -> Array:
    return array.astype(np.float32) if array.dtype == np.float64 else array


class Node(NamedTuple):
    primitive: Any
    params: dict[str, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def name(self) -> str:
        return self.primitive.name

    def __call__(self, *operands: Array) -> Array:
        return self.primitive.bind(*operands, **self.primitive.get_bind_params(self.params))

    def in_float32(self, *operands: Array) -> Array:
        retyped = lambda value: np.dtype(np.float32) if isinstance(value, np.dtype) and value == np.float64 else value
        params = {name: retyped(one) for name, one in self.params.items()}
        if "precision" in params:  # a GPU would round the factors of a product or convolution to 11 bits
            params["precision"] = (jax.lax.Precision.HIGHEST,) * 2
        return self._replace(params=params)(*map(narrow, operands))


@dataclass(frozen=True, eq=False)
class Program:
    """Values are numbered. Each is an input, a constant or the output of one node. Hashed by identity."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    nodes: tuple[Node, ...]
    constants: Mapping[int, Array]
    types: Sequence[Any]

    @property
    def input_types(self) -> list[Any]:
        return [self.types[i] for i in self.inputs]

    def __call__(self, *arguments: Array, run: Callable[..., Array] = Node.__call__) -> list[Array]:
        """Evaluate, with `run(node, *operands)` computing each node."""
        values = dict(self.constants) | dict(zip(self.inputs, arguments, strict=True))
        for node in self.nodes:
            result = run(node, *(values[i] for i in node.inputs))
            values.update(zip(node.outputs, result if node.primitive.multiple_results else [result]))
        return [values[i] for i in self.outputs]

    @cached_property
    def can_narrow(self) -> bool:
        """Whether float32 could save time. Loops and foreign calls, which cost the most, would stay in float64."""
        return not self.has_loop and not any(x in node.name for node in self.nodes for x in _FOREIGN)

    def is_typed(self, node: Node) -> bool:
        """Whether a node works only with the types that it was traced with."""
        is_complex = any(self.types[i].dtype == np.complex128 for i in node.inputs + node.outputs)
        return is_complex or any(x in node.name for x in _TYPED) or bool(list(jaxprs_in_params(node.params)))

    @cached_property
    def has_loop(self) -> bool:
        inner = (one for node in self.nodes for jaxpr in jaxprs_in_params(node.params) for one in equations(jaxpr))
        return any(one.primitive.name in ("scan", "while") for one in chain(self.nodes, inner))

    def reached_from(self, sources: Iterable[int]) -> set[int]:
        """The values that depend on any of `sources`, themselves included."""
        reached = set(sources)
        for node in self.nodes:
            if not reached.isdisjoint(node.inputs):
                reached.update(node.outputs)
        return reached

    def cut(self, inputs: Iterable[int], outputs: Iterable[int]) -> "Program":
        """The part that computes `outputs` from `inputs`, which may be intermediate values."""
        inputs, outputs = tuple(inputs), tuple(outputs)
        needed, kept = set(outputs) - set(inputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                kept.append(node)
                needed.update(i for i in node.inputs if i not in inputs)
        constants = {i: value for i, value in self.constants.items() if i in needed}
        return replace(self, inputs=inputs, outputs=outputs, nodes=tuple(reversed(kept)), constants=constants)


def equations(jaxpr: Any) -> Iterator[Any]:
    """Its own, and those of its loops and calls."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def trace(function: Callable[..., Any], types: Sequence[Any], *, keep_rules: bool = True) -> Program:
    """Trace `function` on arrays of the given shapes and dtypes."""
    return flatten(jax.make_jaxpr(function)(*types), keep_rules=keep_rules)


def flatten(closed: Any, *, keep_rules: bool = True) -> Program:
    """Inline nested calls, merge repeated work and drop dead work.

    Without `keep_rules`, custom derivative rules are inlined too, so the result must not be differentiated.
    """
    builder = _Builder(keep_rules)
    inputs = tuple(builder.new(aval) for aval in closed.in_avals)
    outputs = builder.inline(closed, inputs)
    return Program(inputs, outputs, tuple(builder.nodes), builder.constants, builder.types).cut(inputs, outputs)


@dataclass
class _Builder:
    keep_rules: bool
    nodes: list[Node] = field(default_factory=list)
    constants: dict[int, Array] = field(default_factory=dict)
    types: list[Any] = field(default_factory=list)
    seen: dict[Hashable, tuple[int, ...]] = field(default_factory=dict)

    def new(self, aval: Any) -> int:
        self.types.append(aval)
        return len(self.types) - 1

    def constant(self, value: Array, aval: Any) -> int:
        if isinstance(value, jax.core.Tracer) or jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended):
            key: Hashable = id(value)
        else:
            # A copy: JAX ties a NumPy array that a live trace holds to that trace's precision.
            value = np.array(value, aval.dtype)
            key = (aval.dtype, aval.shape, value.tobytes())
        if key not in self.seen:
            self.seen[key] = (self.new(aval),)
            self.constants[self.seen[key][0]] = value
        return self.seen[key][0]

    def inline(self, closed: Any, inputs: Sequence[int]) -> tuple[int, ...]:
        jaxpr = closed.jaxpr
        numbers = dict(zip(jaxpr.invars, inputs, strict=True))
        numbers.update((var, self.constant(value, var.aval)) for var, value in zip(jaxpr.constvars, closed.consts))

        def read(atoms: Sequence[Any]) -> tuple[int, ...]:
            return tuple(self.constant(a.val, a.aval) if isinstance(a, Literal) else numbers[a] for a in atoms)

        for equation in jaxpr.eqns:
            numbers.update(zip(equation.outvars, self.add(equation, read(equation.invars))))
        return read(jaxpr.outvars)

    def add(self, equation: Any, inputs: tuple[int, ...]) -> tuple[int, ...]:
        name, params = equation.primitive.name, equation.params
        if name == "jit":
            return self.inline(params["jaxpr"], inputs)
        if name == "custom_jvp_call" and not self.keep_rules:
            return self.inline(params["call_jaxpr"], inputs)
        if name == "convert_element_type" and self.types[inputs[0]].dtype == params["new_dtype"]:
            return inputs
        if name == "mul":
            for one, other in (inputs, inputs[::-1]):
                if self.is_one(one) and self.types[other].shape == equation.outvars[0].aval.shape:
                    return (other,)
        operands = tuple(sorted(inputs)) if name in ("add", "mul") else inputs
        key = (name, operands, tuple(_hashable(value) for value in params.values()))
        if key not in self.seen:
            self.seen[key] = tuple(self.new(var.aval) for var in equation.outvars)
            self.nodes.append(Node(equation.primitive, params, inputs, self.seen[key]))
        return self.seen[key]

    def is_one(self, number: int) -> bool:
        value = self.constants.get(number)
        return isinstance(value, np.ndarray) and value.shape == () and value == 1


def _hashable(value: Any) -> Hashable:
    try:
        hash(value)
    except TypeError:
        return id(value)
    return value
