"""A user's penalty on the parameters, as one on β."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlik.engine.trace.program import Array, Program
from jaxlik.engine.trace.rewrite import improved
from jaxlik.engine.trace.switches import has_switch
from jaxlik.errors import InputError, did_you_mean
from jaxlik.fitting.batch import Penalty
from jaxlik.fitting.layout import Layout
from jaxlik.fitting.written import written
from jaxlik.model.density import call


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
    program, constants = program_of(at, layout.size, "The penalty")
    arguments = np.atleast_1d(np.asarray(strengths, float)), *constants
    return Penalty(_Scaled(program), arguments, _has_kinks(program))


def program_of(at: Callable[..., Any], size: int, name: str) -> tuple[Program, tuple[np.ndarray, ...]]:
    """`at(beta)`, which calls a user's function, as a program of β and some constants; and those, each (1, ...)."""
    with jax.enable_x64(True):
        program, arrays, _ = written(at, [((size,), np.dtype(float))], name)
        program, numbers = _with_numbers_lifted(program, name)
    return program, tuple(one[None] for one in (*arrays, *numbers))


@lru_cache(maxsize=256)
def _with_numbers_lifted(program: Program, name: str) -> tuple[Program, list[np.ndarray]]:
    numbers = {i: one for i, one in program.constants.items() if one.dtype == np.float64}
    program = program.cut([program.inputs[-1], *program.inputs[:-1], *numbers], program.outputs)
    shared = written(program, [(one.shape, one.dtype) for one in program.input_types], name)
    return _improved(program if shared.arrays else shared.program), list(numbers.values())


@lru_cache(maxsize=256)
def _improved(program: Program) -> Program:
    return improved(program, 1)


@lru_cache(maxsize=256)
def _has_kinks(program: Program) -> bool:
    with jax.enable_x64(True):
        return has_switch(program, program.inputs[:1])
