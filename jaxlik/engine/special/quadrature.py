"""Tail integrals by a fixed quadrature rule.

Series and continued fractions take more terms as a shape grows, and their loops have no reverse-mode derivative. A
rule with fixed nodes costs the same everywhere, and its derivatives are the same rule applied to the derivatives of the
integrand, to any order and in any mode.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlik.engine.special.elementary import log1mexp
from jaxlik.engine.special.jets import Array

_NODES, _WEIGHTS = (tuple(one.tolist()) for one in np.polynomial.legendre.leggauss(48))
_DEPTH = 42.0  # the integral stops where the integrand has fallen by this many factors of e
_SEARCH = 24.0  # and that point is sought within this many factors of e of the caller's guess


def reach(log_integrand: Callable[..., Array], arguments: tuple[Array, ...], guess: Array) -> Array:
    """Where `log_integrand(s, *arguments)`, which is 0 at s = 0 and has one peak, becomes negligible."""
    arguments, guess = lax.stop_gradient((arguments, guess))

    def halve(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        end, factor = state
        is_beyond = ~(log_integrand(end / factor, *arguments) > -_DEPTH)
        return jnp.where(is_beyond, end / factor, end), jnp.sqrt(factor)

    factor = jnp.exp(jnp.asarray(_SEARCH, guess.dtype))
    shape = jnp.broadcast_shapes(guess.shape, *map(jnp.shape, arguments))
    return lax.fori_loop(0, 10, halve, (jnp.broadcast_to(guess * factor, shape), factor))[0]


def log_integral(log_integrand: Callable[..., Array], arguments: tuple[Array, ...], end: Array, grain: Array) -> Array:
    """log ∫ exp(log_integrand(s, *arguments)) ds over (0, end).

    Gauss-Legendre nodes are spread evenly up to about `grain`, the width of the integrand's finest feature, and
    geometrically beyond it.
    """
    grain = lax.stop_gradient(jnp.asarray(grain, end.dtype))
    span = jnp.log1p(end / grain)
    nodes = jnp.expm1(span[..., None] * (jnp.asarray(_NODES, end.dtype) + 1) / 2)
    heights = jnp.exp(log_integrand(grain[..., None] * nodes, *(jnp.asarray(one)[..., None] for one in arguments)))
    return jnp.log(grain * span / 2) + jnp.log(jnp.sum(jnp.asarray(_WEIGHTS, end.dtype) * (nodes + 1) * heights, -1))


def both_tails(log_tail: Array, is_upper: Array) -> tuple[Array, Array]:
    """(logcdf, logsf) from the one of them that was integrated."""
    other = log1mexp(log_tail)
    return jnp.where(is_upper, other, log_tail), jnp.where(is_upper, log_tail, other)
