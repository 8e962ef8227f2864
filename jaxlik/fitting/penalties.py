"""A user's penalty on the parameters, as one on β."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

from jaxlik.engine.trace.program import Array, Program, flatten
from jaxlik.engine.trace.rewrite import improved
from jaxlik.errors import InputError, did_you_mean
from jaxlik.fitting.batch import Penalty
from jaxlik.fitting.layout import Layout
from jaxlik.fitting.tracing import checked_jaxpr
from jaxlik.model.density import call

_MOST_CACHED = 64
_programs: dict[Hashable, Program] = {}


@dataclass(frozen=True)
class _Scaled:
    """Constants are arguments, so that a new strength in a closure needs no new code."""

    program: Program

    def __call__(self, beta: Array, strength: Array, *constants: Array) -> Array:
        return strength * self.program(beta, *constants)[0]


def penalty_value(layout: Layout, function: Callable[..., Any], beta: Array, hyper: Mapping[str, Any]) -> Array:
    """`function(params, ...)` at β. It also receives whichever of `hyper` it names."""
    params = layout.params(beta, jnp)
    try:
        value = jnp.asarray(call(function, hyper, params), float)
    except KeyError as error:
        raise InputError(
            f"The penalty reads {error}, which is not a parameter. {did_you_mean(error.args[0], params)}"
        ) from error
    if value.size != 1:
        raise InputError(f"The penalty must return one number, not shape {value.shape}. Sum it.")
    return value.reshape(())


def as_penalty(layout: Layout, function: Callable[..., Any], strengths: Any = 1.0) -> Penalty:
    """`strengths`, one for each member or one for all, multiply `function(params)`."""
    if not callable(function):
        raise InputError(
            "penalty is a function of the parameters, such as lambda params: jnp.sum(params['beta'] ** 2)."
        )
    at = lambda beta: penalty_value(layout, function, beta, {})
    program, constants = program_of(at, layout.size, "The penalty", function)
    return Penalty(_Scaled(program), (np.atleast_1d(np.asarray(strengths, float)), *constants))


def program_of(at: Callable[..., Any], size: int, name: str, function: Any) -> tuple[Program, tuple[np.ndarray, ...]]:
    """`at(beta)`, which calls a user's `function`, as a program of β and some constants; and those, each (1, ...)."""
    with jax.enable_x64(True):
        program = flatten(checked_jaxpr(at, [((size,), np.dtype(float))], name, function))
        floats = {i: one for i, one in program.constants.items() if one.dtype == np.float64}
        program = program.cut([*program.inputs, *floats], program.outputs)
        text = str(jax.make_jaxpr(program)(*program.input_types))
        key: tuple = text, tuple(one.tobytes() for one in program.constants.values())
        if any(list(jaxprs_in_params(node.params)) for node in program.nodes):
            key = (*key, program)  # the text of a nested function does not show its constants
        if key not in _programs:
            if len(_programs) >= _MOST_CACHED:
                _programs.clear()
            _programs[key] = improved(program, fast=False)
    return _programs[key], tuple(one[None] for one in floats.values())
