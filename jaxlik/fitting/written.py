"""A user's function as it stands at a call: traced in float64, with whatever stops that explained."""

import itertools
import linecache
import sysconfig
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

from jaxlik.engine.arrays import aligned_empty
from jaxlik.engine.trace.identity import JAX, Identity, identity, is_librarys
from jaxlik.engine.trace.program import JAXLIK, Program, equations, flatten, is_from
from jaxlik.engine.trace.repairs import repaired
from jaxlik.errors import InputError, under_transformation

RowType = tuple[tuple[int, ...], np.dtype]
NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)
_LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), JAX, JAXLIK)
_OF_ONE_TYPE = ("add", "sub", "mul", "div", "rem", "min", "max", "lt", "le", "gt", "ge", "eq", "ne")
_REUSED = ("scan", "while", "cond", "remat2")
_MOST_KEPT = 256
_marked: WeakKeyDictionary[Any, set[int]] = WeakKeyDictionary()
_programs: OrderedDict[Identity, Program] = OrderedDict()
_lock, _counter, _context = threading.Lock(), itertools.count(1), jax.make_user_context(0)


class Written(NamedTuple):
    """Equal traces give the identical program. It takes `arrays`, those that the function read from outside, first."""

    program: Any  # None, once unpickled in another process, until it is traced again
    arrays: tuple[np.ndarray, ...]
    digest: bytes

    def is_same(self, other: "Written") -> bool:
        pairs = zip(self.arrays, other.arrays)
        return self.digest == other.digest and all(np.array_equal(*pair, equal_nan=True) for pair in pairs)


def written(function: Callable[..., Any], types: Sequence[RowType], name: str, *, may_round: bool = False) -> Written:
    """Call it with float64 switched on."""
    closed = _afresh(function, types, name)
    if any(isinstance(one, jax.core.Tracer) for one in closed.consts):
        raise under_transformation(f"{name} reads a traced value")
    if _is_mistyped(closed):
        del closed
        jax.clear_caches()
        closed = _afresh(function, types, name)
    is_lifted = [isinstance(one.aval.dtype, np.dtype) and one.aval.ndim > 0 for one in closed.jaxpr.constvars]
    key = identity(closed.jaxpr, [None if flag else one for one, flag in zip(closed.consts, is_lifted)])
    key = key._replace(objects=(*key.objects, may_round))
    with _lock:
        program = _programs.pop(key, None)
    if program is None:
        if not may_round:
            _refuse_low_precision(name, closed)
        program = repaired(flatten(closed, lifted=list(itertools.compress(closed.jaxpr.constvars, is_lifted))))
    with _lock:
        _programs[key] = program
        if len(_programs) > _MOST_KEPT:
            _programs.popitem(last=False)
    return Written(program, tuple(map(_copy, itertools.compress(closed.consts, is_lifted))), key.digest)


def recalled(digest: bytes) -> Program | None:
    """The program of an unpickled result, if this process has it."""
    with _lock:
        return next((one for key, one in _programs.items() if key.digest == digest), None)


def _copy(array: Any) -> np.ndarray:
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = np.asarray(array)
    return copy


def _afresh(function: Callable[..., Any], types: Sequence[RowType], name: str) -> Any:
    """JAX reuses its trace of a jitted helper, or of a loop's body, whatever has become of the values that it reads.

    A second trace shows whether it did. If so, a new context makes it trace everything again.
    """
    closed = _traced(function, types, name)
    if not (marks := _marks(closed.jaxpr)) or marks.isdisjoint(_marks(_traced(function, types, name).jaxpr)):
        return closed
    with _context(next(_counter)):
        return _traced(function, types, name)


def _marks(jaxpr: Any) -> set[int]:
    """Of each inner function that may be the user's, the identity of something that is new each time it is traced."""
    if jaxpr not in _marked:
        marks = set()
        for equation in jaxpr.eqns:
            is_call = equation.primitive.name in ("jit", "custom_jvp_call", "custom_vjp_call")
            for inner in (one for one in jaxprs_in_params(equation.params) if not is_from(one, JAXLIK)):
                if equation.primitive.name in _REUSED or (is_call and not is_librarys(inner)):
                    marks.add(id([inner, *(one for step in inner.eqns for one in step.outvars)][-1]))
                marks |= _marks(inner)
        _marked[jaxpr] = marks
    return _marked[jaxpr]


def _traced(function: Callable[..., Any], types: Sequence[RowType], name: str) -> Any:
    try:
        return jax.make_jaxpr(lambda *arrays: function(*arrays))(*(jax.ShapeDtypeStruct(*one) for one in types))
    except jax.errors.UnexpectedTracerError as error:
        raise under_transformation(f"{name} reads a traced value") from error
    except NEEDS_VALUES as error:
        raise InputError(
            f"{name} needs the value of a traced argument in Python{_place(error.__traceback__)}: an `if`, `max`, "
            "`float()`, a mask as an index, or a NumPy or math function. Use jnp.where and other jax.numpy functions "
            "instead."
        ) from error
    except (TypeError, IndexError) as error:
        error.add_note(f"Unless it is a jl.Density(rowwise=False), {name} receives one row of each column at a time.")
        raise


def _place(trace: Any) -> str:
    """The last line of the user's own in a traceback."""
    place = ""
    while trace is not None:
        file, number, trace = trace.tb_frame.f_code.co_filename, trace.tb_lineno, trace.tb_next
        if not file.startswith(_LIBRARIES):
            line = linecache.getline(file, number).strip()
            place = f" ({file}, line {number}{f': `{line}`' if line else ''})"
    return place


def _is_mistyped(closed: Any) -> bool:
    """Whether a NumPy array may have been rounded. JAX keeps it in 32 bits for as long as such a trace holds it."""
    narrow = {one.dtype.kind for one in closed.consts if isinstance(one, np.ndarray) and one.itemsize == 4}
    mixes = lambda step: step.primitive.name in _OF_ONE_TYPE and len({one.aval.dtype for one in step.invars}) > 1
    return "f" in narrow or ("i" in narrow and any(map(mixes, equations(closed.jaxpr))))


def _refuse_low_precision(name: str, closed: Any) -> None:
    is_low = lambda one: jnp.issubdtype(one.aval.dtype, jnp.floating) and one.aval.dtype != np.float64
    for step in (one for one in equations(closed.jaxpr) if any(map(is_low, [*one.invars, *one.outvars]))):
        place = step.source_info.traceback and _place(step.source_info.traceback.as_python_traceback())
        raise InputError(
            f"{name} would lose precision through a float32 value{place or ''}. Make a constant with NumPy in float64, "
            "or inside the function; cast anything else with .astype(float)."
        )
