"""Trace a user's function for one row, once, and explain whatever stops that."""

import traceback
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util

from jaxlik.engine.arrays import widened
from jaxlik.engine.trace.indices import index_ranges
from jaxlik.engine.trace.program import Array, Program, equations, flatten
from jaxlik.engine.trace.rewrite import improved, linear_predictors
from jaxlik.errors import InputError
from jaxlik.fitting.closures import LIBRARIES, fingerprint, outside_values
from jaxlik.model.density import Function, call
from jaxlik.model.links import Elementwise
from jaxlik.model.model import Model

RowType = tuple[tuple[int, ...], np.dtype]
_MOST_CACHED = 512
_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


class Query(NamedTuple):
    """A function of a row: the log-density, or one that takes any of its arguments by name."""

    function: Function
    takes_response: bool = True  # as its first argument
    leading: tuple[RowType, ...] = ()  # further first arguments, with a value for each row


@dataclass(frozen=True, eq=False)
class Traced:
    """The program takes each parameter's local values, these constants, these columns, the offsets, then `leading`."""

    program: Program
    parameters: int  # how many
    constants: tuple[str, ...]
    columns: tuple[str, ...]
    products: Mapping[str, str]  # for a vector that is used only as `x @ beta`, the argument x
    unused: frozenset[str]  # parameters that the result does not depend on
    ranges: Mapping[str, tuple[int, int]]  # the valid values of each column that is an index
    _forms: dict[bool, Program] = field(default_factory=dict)

    def form(self, *, fast: bool) -> Program:
        if fast not in self._forms:
            with jax.enable_x64(True):
                self._forms[fast] = improved(self.program, fast=fast, parameters=self.parameters)
        return self._forms[fast]


class RowSpec(NamedTuple):
    """The shapes that a model meets in one data set."""

    columns: Mapping[str, RowType]
    offsets: tuple[str, ...]  # the parameters that have one
    empty: frozenset[str]  # the parameters whose formula has no columns
    length: int | None  # of the columns, if the function takes them whole


_cache: dict[Hashable, tuple[list, Traced]] = {}


def traced(model: Model, query: Query, spec: RowSpec, *, find_products: bool) -> Traced:
    values = {name: one.argument() for name, one in model.fixed.items()}
    values |= {name: int(one) for name, one in values.items() if isinstance(one, np.integer)}  # int8 would overflow
    constants = {name: widened(np.asarray(one)) for name, one in values.items() if _is_traceable(one)}
    try:
        return _cached(model, query, spec, find_products, values, constants)
    except InputError as error:
        if not constants or not isinstance(error.__cause__, _NEEDS_VALUES):
            raise
    # The function may need its fixed values in Python.
    return _cached(model, query, spec, find_products, values, {})


def _is_traceable(value: Any) -> bool:
    """Floats and arrays are passed at run time, so that new values need no new code."""
    if isinstance(value, np.ndarray | jax.Array):
        return value.dtype.kind in "biuf"
    return isinstance(value, float | np.floating)


def _cached(model: Model, query: Query, spec: RowSpec, find_products: bool, values: dict, constants: dict) -> Traced:
    static = {name: one for name, one in values.items() if name not in constants}
    key = (
        (fingerprint(query.function), *query[1:], find_products),
        tuple(
            (name, one.link, one.shape, one.link_scale, one.formula is None) for name, one in model.parameters.items()
        ),
        (tuple(spec.columns.items()), *spec[1:]),
        tuple((name, one.shape, one.dtype) for name, one in constants.items()),
        tuple((name, fingerprint(one)) for name, one in static.items()),
    )

    def state() -> list:
        return [fingerprint(value) for _, value in outside_values((query.function, static))]

    if key not in _cache or _cache[key][0] != state():
        result = _trace(model, query, spec, find_products, static, constants)
        if len(_cache) >= _MOST_CACHED:
            del _cache[next(iter(_cache))]
        _cache[key] = state(), result
    return _cache[key][1]


def _trace(model: Model, query: Query, spec: RowSpec, find_products: bool, static: dict, constants: dict) -> Traced:
    whole = () if spec.length is None else (spec.length,)
    free = {
        name: ((*whole, one.size) if one.formula is not None else (one.size,), np.dtype(float))
        for name, one in model.parameters.items()
        if name not in spec.empty
    }
    named = free | {name: (one.shape, one.dtype) for name, one in constants.items()}
    named |= {name: (whole + shape, dtype) for name, (shape, dtype) in spec.columns.items()}
    rest = [(whole, np.dtype(float))] * len(spec.offsets) + [(whole + shape, dtype) for shape, dtype in query.leading]
    is_logpdf = query.function is model.density.logpdf

    def row(*arrays: Array) -> Array:
        values = static | dict(zip(named, arrays))
        offsets, leading = dict(zip(spec.offsets, arrays[len(named) :])), arrays[len(named) + len(spec.offsets) :]
        guards = []
        for name, parameter in model.parameters.items():
            local = values[name] if name in free else jnp.zeros((*whole, parameter.size))
            local = local + offsets[name][..., None] if name in offsets else local
            values[name] = parameter.argument(local, jnp)
            if isinstance(link := parameter.link, Elementwise) and not link.is_onto:
                natural = link.reported(local, parameter.shape, jnp)
                guards.append(((natural > link.low) & (natural < link.high)).all())
        response = (values[model.response],) if query.takes_response else ()
        result = call(query.function, values, *response, *leading)
        if not is_logpdf:
            return jnp.asarray(result)
        result = _as_log_density(result, whole, model.name)
        return jnp.where(jnp.stack(guards).all(), result, -jnp.inf) if guards else result

    # JAX's own samplers use float32 inside, which does a draw no harm.
    is_draw = any(dtype.kind == "i" for _, dtype in query.leading)
    closed = checked_jaxpr(row, [*named.values(), *rest], model.name, (query.function, static), may_round=is_draw)
    program, order, products = flatten(closed), list(named), {}
    ranges = index_ranges(program, {value: name for name, value in zip(order, program.inputs) if name in spec.columns})
    if find_products and spec.length is None:
        vectors = [order.index(name) for name in free if _is_plain_vector(model.parameters[name])]
        matrices = [order.index(name) for name, (shape, _) in spec.columns.items() if len(shape) == 1]
        program, found = linear_predictors(program, vectors, [i for i in matrices if order[i] != model.response])
        products = {order[vector]: order[column] for vector, column in found.items()}
    used = {value for node in program.nodes for value in node.inputs} | set(program.outputs)
    idle = {name for name, value in zip(order, program.inputs) if value not in used}
    dropped = {program.inputs[order.index(name)] for name in idle - free.keys()}
    program = program.cut([value for value in program.inputs if value not in dropped], program.outputs)
    kept = [tuple(name for name in names if name not in idle) for names in (constants, spec.columns)]
    return Traced(program, len(free), kept[0], kept[1], products, frozenset(idle & free.keys()), ranges)


def checked_jaxpr(function: Function, types: list[RowType], name: str, users_part: Any, may_round: bool = False) -> Any:
    """Trace `function`, which calls the user's code in `users_part`, wholly in float64."""
    outside = outside_values(users_part)
    _release_arrays(outside)
    try:
        closed = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(*one) for one in types))
    except _NEEDS_VALUES as error:
        raise InputError(
            f"{name} needs the value of a traced argument in Python{_line_of(error)}: an `if`, `max`, `float()`, a "
            "mask as an index, or a NumPy or math function. Use jnp.where and other jax.numpy functions instead."
        ) from error
    except (TypeError, IndexError) as error:
        error.add_note(f"Unless it is a jl.Density(rowwise=False), {name} receives one row of each column at a time.")
        raise
    if not may_round:
        _refuse_low_precision(name, closed, outside)
    return closed


def _is_plain_vector(parameter: Any) -> bool:
    return parameter.formula is None and len(parameter.shape) == 1 and parameter.link == Elementwise("identity")


def _as_log_density(result: Any, shape: tuple[int, ...], name: str) -> Array:
    if not isinstance(result, jax.Array | np.ndarray | float | int) or jnp.iscomplexobj(result):
        raise InputError(f"{name} must return a real log-density, but it returned {type(result).__name__}.")
    if np.shape(result) != shape and not (shape == () and np.size(result) == 1):
        wanted = (
            f"the {shape[0]:,} contributions of the rows, not their sum"
            if shape
            else "one number for one row. Sum over a vector response; for whole columns, use jl.Density(rowwise=False)"
        )
        raise InputError(f"{name} returned shape {np.shape(result)}, but it must return {wanted}.")
    return jnp.asarray(result, float).reshape(shape)


def _line_of(error: BaseException) -> str:
    frames = [one for one in traceback.extract_tb(error.__traceback__) if not one.filename.startswith(LIBRARIES)]
    return f" (line {frames[-1].lineno}: `{frames[-1].line}`)" if frames and frames[-1].line else ""


def _release_arrays(outside: list[tuple[str, Any]]) -> None:
    """JAX rounds a NumPy array to float32 for as long as a float32 trace holds it."""
    arrays = [one for _, one in outside if isinstance(one, np.ndarray) and one.dtype in (np.float64, np.int64)]
    if any(jax.make_jaxpr(lambda x=array: x)().out_avals[0].dtype != array.dtype for array in arrays):
        jax.clear_caches()


def _is_low(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and dtype != np.float64


def _refuse_low_precision(name: str, closed: Any, outside: list[tuple[str, Any]]) -> None:
    culprits = [(label, one) for label, one in outside if hasattr(one, "dtype") and _is_low(one.dtype)]
    low = (one for one in equations(closed.jaxpr) if any(_is_low(x.aval.dtype) for x in [*one.invars, *one.outvars]))
    first = next(low, None)
    # A NumPy scalar is widened before it is traced, so only the variable itself shows it.
    if first is None and not any(isinstance(one, np.generic) for _, one in culprits):
        return
    cause = (
        f"the float32 constant {culprits[0][0]!r}. Make it with NumPy in float64, or inside the function"
        if culprits
        else f"a float32 value at {source_info_util.summarize(first.source_info)}. Cast it with .astype(float)"  # type: ignore[union-attr]
    )
    raise InputError(f"{name} would lose precision through {cause}.")
