"""Functions whose first two derivatives are written by hand.

Autodiff of an accurate formula need not be accurate, and it repeats work. A jet computes the value, the gradient and
the Hessian together, and `from_jet` makes JAX use them in forward and in reverse mode.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

Array = Any
Jet = tuple[Array, Sequence[Array], Sequence[Sequence[Array]]]  # value, gradient, Hessian


def as_float(x: Array) -> Array:
    """`x` as a floating-point array. JAX would compute with small integer types in float32."""
    x = jnp.asarray(x)
    return x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(float)


def polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """Σ coefficients[k] xᵏ by Horner's rule."""
    return functools.reduce(lambda total, coefficient: total * x + coefficient, reversed(coefficients))


def from_jet(jet: Callable[..., Jet]) -> Callable[..., Array]:
    """The elementwise function whose value and derivatives `jet` returns.

    The derivatives are in the last `len(gradient)` arguments; any before them are counts, and are held constant.
    Third derivatives come from autodiff of `jet`.
    """
    compiled = jax.jit(jet)
    value = jax.custom_jvp(lambda *arguments: compiled(*arguments)[0])
    with_gradient = jax.custom_jvp(lambda *arguments: compiled(*arguments)[:2])

    def value_rule(arguments: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
        result, gradient = with_gradient(*arguments)
        return result, _change(result, gradient, tangents)

    def gradient_rule(arguments: Sequence[Array], tangents: Sequence[Array]) -> tuple[Any, Any]:
        result, gradient, hessian = compiled(*arguments)
        changes = tuple(_change(entry, row, tangents) for entry, row in zip(gradient, hessian))
        return (result, gradient), (_change(result, gradient, tangents), changes)

    value.defjvp(value_rule, symbolic_zeros=True)
    with_gradient.defjvp(gradient_rule, symbolic_zeros=True)

    def function(*arguments: Array) -> Array:
        return value(*map(as_float, arguments))

    return function


def _change(result: Array, slopes: Sequence[Array], tangents: Sequence[Array]) -> Array:
    pairs = zip(slopes, tangents[-len(slopes) :])
    terms = [slope * tangent for slope, tangent in pairs if not isinstance(tangent, SymbolicZero)]
    if not terms:
        return jnp.zeros_like(result)
    return jnp.broadcast_to(functools.reduce(operator.add, terms), jnp.shape(result))


def forward_jet(function: Callable[..., Array], counts: int) -> Callable[..., Jet]:
    """The jet of a scalar `function` by forward mode, which can pass through a loop of unknown length."""

    def jet(*arguments: Array) -> Jet:
        def with_value(free: tuple[Array, ...]) -> tuple[Array, Array]:
            return (function(*arguments[:counts], *free),) * 2

        def with_gradient(free: tuple[Array, ...]) -> tuple[Any, Any]:
            gradient, value = jax.jacfwd(with_value, has_aux=True)(free)
            return gradient, (value, gradient)

        hessian, (value, gradient) = jax.jacfwd(with_gradient, has_aux=True)(arguments[counts:])
        return value, gradient, hessian

    return jet
