"""A function of a model's arguments as a program of the engine's inputs, with the links before it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlik.engine.arrays import widened
from jaxlik.engine.trace.indices import index_inputs
from jaxlik.engine.trace.program import Array, Program, trace
from jaxlik.engine.trace.rewrite import edited, linear_predictors
from jaxlik.engine.trace.switches import has_switch
from jaxlik.fitting.programs import Programs, Usage
from jaxlik.fitting.written import RowType
from jaxlik.model.density import Function, arguments_of, is_built_in
from jaxlik.model.links import Elementwise, Link, Shape
from jaxlik.model.model import Model
from jaxlik.model.parameters import Parameter

_FLOAT = np.dtype(float)


class Query(NamedTuple):
    """A function of a row: the log-density, or one that takes any of its arguments by name."""

    function: Function
    takes_response: bool = True  # as its first argument
    leading: tuple[RowType, ...] = ()  # further first arguments, with a value for each row
    reads_tails: bool = False


class RowSpec(NamedTuple):
    """The shapes that a model meets in one data set."""

    columns: tuple[tuple[str, RowType], ...]
    offsets: tuple[str, ...]  # the parameters that have one
    empty: frozenset[str]  # the parameters whose formula has no columns
    length: int | None  # of the columns, if the function takes them whole


@dataclass(frozen=True, eq=False)
class Traced:
    """The program takes each parameter's local values, these constants, the function's own arrays, these columns, the
    offsets, and then the query's `leading` arguments."""

    program: Program
    parameters: int  # how many
    constants: tuple[str, ...]
    arrays: int  # how many
    columns: tuple[str, ...]
    leading: int  # how many
    products: Mapping[str, str]  # for a vector that is used only as `x @ beta`, the argument x
    unused: frozenset[str]  # parameters that the result does not depend on
    is_ours: bool  # whether the function is jaxlik's own, and so needs no audit
    indices: tuple[str, ...] | None  # the arguments on which its indices depend, if it has any to check
    has_kinks: bool
    curves: tuple[frozenset[str], ...]  # as in `Likelihood`, by the parameters' names

    @cached_property
    def edits(self) -> tuple[Program, set[int]]:
        """The improved program, and the values of this one that it computes in another way."""
        with jax.enable_x64(True):
            return edited(self.program, self.parameters)


class _Declared(NamedTuple):
    name: str
    link: Link
    shape: Shape
    link_scale: bool
    has_formula: bool

    def argument(self, local: Array, xp: Any) -> Array:
        return Parameter(self.link, self.shape, link_scale=self.link_scale).argument(local, xp)

    def local_shape(self, whole: Shape) -> Shape:
        return (*whole * self.has_formula, self.link.size(self.shape))

    def argument_shape(self, whole: Shape) -> Shape:
        is_free = self.link_scale and not isinstance(self.link, Elementwise)
        return self.local_shape(whole) if is_free else (*whole * self.has_formula, *self.shape)


class _Frame(NamedTuple):
    """All that stands between the engine's inputs and the function's arguments."""

    parameters: tuple[_Declared, ...]
    spec: RowSpec
    response: str
    censoring: tuple[str, ...]
    takes_response: bool
    leading: tuple[RowType, ...]
    named: tuple[tuple[str, RowType], ...]
    is_logpdf: bool
    is_ours: bool
    finds_products: bool


def traced(
    model: Model, query: Query, spec: RowSpec, programs: Programs, *, finds_products: bool
) -> tuple[Traced, tuple[np.ndarray, ...]]:
    """With the function's own arrays."""
    whole, function = () if spec.length is None else (spec.length,), query.function
    parameters = tuple(
        _Declared(name, one.link, one.shape, one.link_scale, one.formula is not None)
        for name, one in model.parameters.items()
    )
    types = {one.name: (one.argument_shape(whole), _FLOAT) for one in parameters}
    types |= {name: (whole + shape, dtype) for name, (shape, dtype) in spec.columns}
    first: tuple[RowType, ...] = (types[model.response],) if query.takes_response else ()
    first += tuple((whole + shape, dtype) for shape, dtype in query.leading)
    wanted = list(arguments_of(function))[len(first) :]
    fixed = {name: model.fixed[name].argument() for name in wanted if name in model.fixed}
    fixed |= {name: int(one) for name, one in fixed.items() if isinstance(one, np.integer)}  # int8 would overflow
    is_logpdf, is_draw = function is model.density.logpdf, any(dtype.kind == "i" for _, dtype in query.leading)

    def usage(passed: dict[str, RowType]) -> Usage:
        named = tuple((name, (types | passed)[name]) for name in wanted if name in types or name in passed)
        static = {name: one for name, one in fixed.items() if name not in passed}
        return Usage(function, first, named, static, whole if is_logpdf else None, model.name, is_draw)

    passed = {name: (np.shape(x), widened(np.asarray(x)).dtype) for name, x in fixed.items() if _is_traceable(x)}
    used, (program, arrays, _) = programs.of([usage(passed), usage({})] if passed else [usage({})])
    rest = used.named, is_logpdf, is_built_in(function), finds_products and not whole
    return _framed(
        program,
        _Frame(parameters, spec, model.response, model.density.censoring, query.takes_response, query.leading, *rest),
    ), arrays


def _is_traceable(value: Any) -> bool:
    """Floats and arrays are passed at run time, so that new values need no new code."""
    if isinstance(value, np.ndarray | jax.Array):
        return value.dtype.kind in "biuf"
    return isinstance(value, float | np.floating)


@lru_cache(maxsize=256)
def _framed(function: Program, frame: _Frame) -> Traced:
    spec, declared = frame.spec, {one.name: one for one in frame.parameters}
    whole = () if spec.length is None else (spec.length,)
    free = {name: (one.local_shape(whole), _FLOAT) for name, one in declared.items() if name not in spec.empty}
    columns = {name: (whole + shape, dtype) for name, (shape, dtype) in spec.columns}
    constants = {name: one for name, one in frame.named if name not in declared and name not in columns}
    # No argument can have the names that are given here to the other inputs.
    leading = {f"leading {i}": (whole + shape, dtype) for i, (shape, dtype) in enumerate(frame.leading)}
    arguments = [frame.response] * frame.takes_response + [*leading, *dict(frame.named)]
    own = function.input_types[: len(function.inputs) - len(arguments)]
    arrays = {f"array {i}": (one.shape, one.dtype) for i, one in enumerate(own)}
    offsets = {f"offset {name}": (whole, _FLOAT) for name in spec.offsets}
    inputs, arguments = free | constants | arrays | columns | offsets | leading, [*arrays, *arguments]

    def row(*given: Array) -> Array:
        values, guards = dict(zip(inputs, given)), []
        for name, one in declared.items():
            local = values[name] if name in free else jnp.zeros(one.local_shape(whole))
            local = local + values[f"offset {name}"][..., None] if name in spec.offsets else local
            values[name] = one.argument(local, jnp)
            if frame.is_logpdf and isinstance(link := one.link, Elementwise) and not link.is_onto:
                natural = link.reported(local, one.shape, jnp)
                guards.append(((natural > link.low) & (natural < link.high)).all())
        (result,) = function(*map(values.__getitem__, arguments))
        return jnp.where(jnp.stack(guards).all(), result, -jnp.inf) if guards else result

    program, order, products = trace(row, [jax.ShapeDtypeStruct(*one) for one in inputs.values()]), list(inputs), {}
    if frame.finds_products:
        vectors = [order.index(name) for name in free if _is_plain_vector(declared[name])]
        matrices = [order.index(x) for x, (shape, _) in columns.items() if len(shape) == 1 and x != frame.response]
        program, found = linear_predictors(program, vectors, matrices)
        products = {order[vector]: order[column] for vector, column in found.items()}
    used = {value for node in program.nodes for value in node.inputs} | set(program.outputs)
    idle = {name for name, value in zip(order, program.inputs) if value not in used}
    kept = [x for name, x in zip(order, program.inputs) if name not in idle or name not in constants | columns]

    of_name = dict(zip(function.inputs, arguments))
    among = lambda names: [value for value, name in of_name.items() if name in names]
    indices = None if frame.is_ours else index_inputs(function)
    return Traced(
        program.cut(kept, program.outputs),
        len(free),
        tuple(name for name in constants if name not in idle),
        len(arrays),
        tuple(name for name in columns if name not in idle),
        len(leading),
        products,
        frozenset(idle & free.keys()),
        frame.is_ours,
        None if indices is None else tuple(name for value, name in of_name.items() if value in indices),
        not frame.is_ours and has_switch(function, among(free), among(columns)),
        () if frame.is_ours else _curves(function, of_name, free, columns, (frame.response, *frame.censoring)),
    )


def _curves(
    function: Program, names: dict[int, str], free: Collection[str], columns: Collection[str], outcomes: Collection[str]
) -> tuple[frozenset[str], ...]:
    """Parameters that reach the response only through values that depend on covariates, and share such values."""
    reach = lambda among: function.reached_from(value for value, name in names.items() if name in among)
    predictors = reach(columns) - reach(outcomes)
    curves: dict[frozenset[str], set[int]] = {}
    for value, name in names.items():
        if name in free and function.outputs[0] not in function.reached_from([value], predictors):
            members, values = frozenset([name]), reach([name]) & predictors
            for other in [one for one in curves if curves[one] & values]:
                members, values = members | other, values | curves.pop(other)
            curves[members] = values
    return tuple(curves)


def _is_plain_vector(one: _Declared) -> bool:
    return not one.has_formula and len(one.shape) == 1 and one.link == Elementwise("identity")
