"""The tails of the normal distribution."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlik.engine.special.elementary import HALF_LOG_2PI
from jaxlik.engine.special.jets import Array, Jet, as_float, from_jet, polynomial

_FAR = 6.0


def _excess_coefficients(depth: int) -> tuple[list[float], list[float]]:
    """1 / (1 + 2u / (1 + 3u / ...)) as a ratio of polynomials in u."""
    numerator: Any = np.polynomial.Polynomial([1.0])
    denominator = numerator
    for k in range(depth, 1, -1):
        numerator, denominator = denominator, denominator + np.polynomial.Polynomial([0.0, k]) * numerator
    return numerator.coef.tolist(), denominator.coef.tolist()


_NUMERATOR, _DENOMINATOR = _excess_coefficients(22)
# (denominator − numerator) / u
_DIFFERENCE = np.polynomial.polynomial.polysub(_DENOMINATOR, _NUMERATOR)[1:].tolist()


def _upper_tail(x: Array) -> tuple[Array, Array, Array, Array]:
    """log Q, log(Q / φ), the hazard φ / Q and its excess over x, where Q(x) = P(Z > x)."""
    is_far, is_negative = x > _FAR, x < 0
    far, near = jnp.where(is_far, x, _FAR), jnp.where(is_far, 0.0, x)
    # Laplace's continued fraction gives the excess itself, which a subtraction would lose.
    inverse = 1 / far
    far_excess = inverse * polynomial(inverse**2, _NUMERATOR) / polynomial(inverse**2, _DENOMINATOR)
    smaller = lax.erfc(jnp.where(is_negative, -near, near) / math.sqrt(2)) / 2
    log_density = -x * x / 2 - HALF_LOG_2PI
    hazard = jnp.where(is_far, far + far_excess, jnp.exp(log_density) / jnp.where(is_negative, 1 - smaller, smaller))
    log = jnp.log(jnp.where(is_far, 1 / (far + far_excess), jnp.where(is_negative, 1.0, smaller)))
    log = jnp.where(is_negative, jnp.log1p(-smaller), log)
    return (
        jnp.where(is_far, log + log_density, log),
        jnp.where(is_far, log, log - log_density),
        hazard,
        jnp.where(is_far, far_excess, hazard - x),
    )


def log_ndtr(x: Array) -> Array:
    """log Φ(x), the log of the standard normal distribution function."""
    return _log_upper_tail(-as_float(x))


@from_jet
def _log_upper_tail(x: Array) -> Jet:
    value, _, hazard, excess = _upper_tail(x)
    return value, (-hazard,), ((-hazard * excess,),)


def log_mills_ratio(x: Array) -> Array:
    """log(Φ(−x) / φ(x))."""
    return _log_mills_ratio(x)


@from_jet
def _log_mills_ratio(x: Array) -> Jet:
    _, value, hazard, excess = _upper_tail(x)
    # Far out, 1 − hazard × excess cancels. It equals excess × (rest − excess), where excess = 1 / (x + rest).
    inverse = 1 / jnp.where(x > _FAR, x, _FAR)
    rest = inverse * polynomial(inverse**2, _DIFFERENCE) / polynomial(inverse**2, _NUMERATOR)
    return value, (-excess,), ((jnp.where(x > _FAR, excess * (rest - excess), 1 - hazard * excess),),)
