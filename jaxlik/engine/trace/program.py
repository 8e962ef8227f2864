"""A traced function as a flat list of JAX primitives, which can be inspected, edited and run again."""

import os
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

Array = Any
JAXLIK = str(Path(__file__).parents[2])
_SPECIAL = str(Path(__file__).parents[1] / "special")
_BODIES = {"scan": ("jaxpr",), "while": ("body_jaxpr", "cond_jaxpr"), "cond": ("branches",)}
_FOREIGN = ("callback", "ffi")
_TYPED = ("bitcast", "random", *_FOREIGN)


def narrow(array: Array) -> Array:
    return array.astype(np.float32) if array.dtype == np.float64 else array


def is_from(closed: Any, *folders: str) -> bool:
    """Whether it is known to be the trace of a function in one of the folders. Not knowing may only cost time."""
    place = getattr(closed, "jaxpr", closed).debug_info.func_src_info or ""
    return place.partition(" at ")[2].startswith(tuple(folder + os.sep for folder in folders))


def is_clipped(equation: Any) -> bool:
    """`x.at[i].get(mode="clip")` traces to the same as `x[i]`. Only the calls that led to it show what was meant."""
    calls = equation.source_info.traceback if equation.primitive.name == "dynamic_slice" else None
    return calls is not None and any(frame.function_name == "_IndexUpdateRef.get" for frame in calls.frames)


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

    def of(self, free: Sequence[int], operands: Sequence[Array]) -> Callable[..., list[Array]]:
        """Its float results as a function of the operands at the positions `free`."""

        def function(*point: Array) -> list[Array]:
            given = dict(zip(free, point))
            return [x for x in self(*(given.get(i, one) for i, one in enumerate(operands))) if x.dtype == np.float64]

        return function

    @property
    def bodies(self) -> list["Program"]:
        """Those of a loop, a branch, or a function with its own derivative rule."""
        keys = _BODIES.get(self.name) or self.params.keys() & {"call_jaxpr"}
        return [flatten(one) for key in keys for one in jax.tree.leaves(self.params[key])]

    @property
    def users_bodies(self) -> list["Program"]:
        """Without those of jaxlik's special functions, which are smooth and index soundly."""
        body = self.params.get("call_jaxpr")
        return [] if body is not None and is_from(body, _SPECIAL) else self.bodies

    def with_bodies(self, edit: Callable[["Program"], "Program"]) -> "Node":
        """A loop or a branch with its bodies edited, or any other node as it is."""

        def edited(closed: Any) -> Any:
            better = edit(body := flatten(closed))
            return closed if better is body else jax.make_jaxpr(better)(*closed.in_avals)

        bodies = {key: jax.tree.map(edited, self.params[key]) for key in _BODIES.get(self.name, ())}
        is_same = all(one == self.params[key] for key, one in bodies.items())
        return self if is_same else self._replace(params=self.params | bodies)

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
    def operations(self) -> frozenset[str]:
        """The names of its primitives, and of those in its loops and calls."""
        inner = (one for node in self.nodes for jaxpr in jaxprs_in_params(node.params) for one in equations(jaxpr))
        return frozenset(one.primitive.name for one in (*self.nodes, *inner))

    @property
    def has_loop(self) -> bool:
        return not self.operations.isdisjoint(("scan", "while"))

    @cached_property
    def makers(self) -> dict[int, Node]:
        return {value: node for node in self.nodes for value in node.outputs}

    def reached_from(self, sources: Iterable[int], avoiding: Collection[int] = ()) -> set[int]:
        """The values that depend on any of `sources`, themselves included, by a way that avoids some values."""
        reached = set(sources)
        for node in self.nodes:
            if not reached.isdisjoint(node.inputs):
                reached.update(one for one in node.outputs if one not in avoiding)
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


def flatten(closed: Any, *, keep_rules: bool = True, lifted: Sequence[Any] = ()) -> Program:
    """Inline nested calls, merge repeated work and drop dead work.

    Without `keep_rules`, custom derivative rules are inlined too, so the result must not be differentiated. The
    constants that are `lifted`, given by their variables, become the first inputs.
    """
    builder = _Builder(keep_rules)
    variables = [*lifted, *closed.jaxpr.invars]
    inputs = tuple(builder.new(var.aval) for var in variables)
    outputs = builder.inline(closed, dict(zip(variables, inputs)))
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

    def inline(self, closed: Any, numbers: dict[Any, int]) -> tuple[int, ...]:
        jaxpr = getattr(closed, "jaxpr", closed)
        for var, value in zip(jaxpr.constvars, getattr(closed, "consts", ())):
            numbers[var] = numbers[var] if var in numbers else self.constant(value, var.aval)

        def read(atoms: Sequence[Any]) -> tuple[int, ...]:
            return tuple(self.constant(a.val, a.aval) if isinstance(a, Literal) else numbers[a] for a in atoms)

        for equation in jaxpr.eqns:
            numbers.update(zip(equation.outvars, self.add(equation, read(equation.invars))))
        return read(jaxpr.outvars)

    def add(self, equation: Any, inputs: tuple[int, ...]) -> tuple[int, ...]:
        name, params = equation.primitive.name, equation.params
        if name in ("jit", "remat2", "checkpoint") or (name == "custom_jvp_call" and not self.keep_rules):
            body = params["call_jaxpr" if name == "custom_jvp_call" else "jaxpr"]
            return self.inline(body, dict(zip(getattr(body, "jaxpr", body).invars, inputs, strict=True)))
        if name == "convert_element_type" and self.types[inputs[0]].dtype == params["new_dtype"]:
            return inputs
        if is_clipped(equation):
            room = np.subtract(self.types[inputs[0]].shape, params["slice_sizes"])
            inputs = inputs[0], *map(self.clipped, inputs[1:], room)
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

    def clipped(self, index: int, most: int) -> int:
        low, high = (self.constant(end, self.types[index]) for end in (0, most))
        self.nodes.append(Node(jax.lax.clamp_p, {}, (low, index, high), (self.new(self.types[index]),)))
        return self.nodes[-1].outputs[0]

    def is_one(self, number: int) -> bool:
        value = self.constants.get(number)
        return isinstance(value, np.ndarray) and value.shape == () and value == 1


def _hashable(value: Any) -> Hashable:
    try:
        hash(value)
    except TypeError:
        return id(value)
    return value
