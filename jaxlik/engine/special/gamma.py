"""The log-gamma function and its relatives, by Stirling's series after a shift.

Below 8 the recurrence Γ(x) = Γ(x + 8) / (x (x + 1) ... (x + 7)) moves the argument to where eight terms of the series
are exact. Every function here builds the same shift, so the compiler computes it once for all of them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxlik.engine.special.elementary import BERNOULLI, HALF_LOG_2PI, log_and_excess
from jaxlik.engine.special.jets import Array, Jet, as_float, from_jet, polynomial

SHIFT = 8.0


class Shift(NamedTuple):
    argument: Array  # x + 8, or x where no shift is needed
    inverse: Array  # 1 / argument
    product: Array  # x (x + 1) ... (x + 7), or 1
    harmonic: Array  # Σ 1 / (x + k), or 0
    squares: Array  # Σ 1 / (x + k)², or 0


def shift(x: Array, is_needed: Array) -> Shift:
    """The terms of the recurrence, with one division."""
    argument = jnp.where(is_needed, x + SHIFT, x)
    small = jnp.where(is_needed, x, 1.0)
    # Pairing the factors from both ends leaves the quartic u (u + 6) (u + 10) (u + 12).
    u, u_slope = small * (small + 7), 2 * small + 7
    product = jnp.where(is_needed, u * polynomial(u, (720.0, 252.0, 28.0, 1.0)), 1.0)
    first, second = polynomial(u, (720.0, 504.0, 84.0, 4.0)), polynomial(u, (504.0, 168.0, 12.0))
    reciprocal = 1 / (argument * product)
    over_product = jnp.where(is_needed, reciprocal * argument, 0.0)
    harmonic = first * u_slope * over_product
    squares = harmonic * harmonic - (second * u_slope * u_slope + 2 * first) * over_product
    return Shift(argument, reciprocal * product, product, harmonic, squares)


def stirling_series(inverse: Array) -> tuple[Array, Array, Array]:
    """T(z) = log Γ(z) − (z − ½) log z + z − ½ log 2π, with z T′(z) and z² T″(z), from 1/z for z ≥ 8."""
    square = inverse * inverse
    return (
        inverse * polynomial(square, [b / (2 * k * (2 * k - 1)) for k, b in enumerate(BERNOULLI, 1)]),
        inverse * polynomial(square, [-b / (2 * k) for k, b in enumerate(BERNOULLI, 1)]),
        inverse * polynomial(square, BERNOULLI),
    )


def _log_gamma_terms(at: Shift) -> tuple[Array, Array, Array]:
    """log Γ, ψ and ψ′ at the point that was shifted."""
    series, first, second = stirling_series(at.inverse)
    log = jnp.log(at.argument)
    return (
        (at.argument - 0.5) * (log - 1) + (HALF_LOG_2PI - 0.5) + series - jnp.log(at.product),
        log + at.inverse * (first - 0.5) - at.harmonic,
        at.inverse * (1 + at.inverse * (0.5 + second)) + at.squares,
    )


@jax.jit
def _polygammas(x: Array) -> tuple[Array, Array, Array]:
    value, first, second = _log_gamma_terms(shift(x, x < SHIFT))
    is_inside = x > 0
    return (
        jnp.where(is_inside, value, jnp.where(x == jnp.floor(x), jnp.inf, jnp.nan)),
        jnp.where(is_inside, first, jnp.nan),
        jnp.where(is_inside, second, jnp.nan),
    )


_gammaln = jax.custom_jvp(lambda x: _polygammas(x)[0])
_digamma = jax.custom_jvp(lambda x: _polygammas(x)[1])
_gammaln.defjvp(lambda x, tangent: (_gammaln(*x), _digamma(*x) * tangent[0]))
_digamma.defjvp(lambda x, tangent: (_digamma(*x), trigamma(*x) * tangent[0]))


def gammaln(x: Array) -> Array:
    """log Γ(x) for x > 0. It is +inf at 0, −1, −2, ..., and NaN at other negative numbers."""
    return _gammaln(as_float(x))


def digamma(x: Array) -> Array:
    """The derivative of `gammaln`, for x > 0."""
    return _digamma(as_float(x))


def trigamma(x: Array) -> Array:
    """The second derivative of `gammaln`, for x > 0."""
    return _polygammas(as_float(x))[2]


def stirling_error(log_x: Array) -> Array:
    """log Γ(x) − (x − ½) log x + x − ½ log 2π as a function of log x. It falls like 1 / 12x."""
    return _stirling_error(log_x)


@from_jet
def _stirling_error(log_x: Array) -> Jet:
    value, first, second = _stirling_error_terms(jnp.exp(log_x), log_x)
    return value, (first,), ((second,),)


def _stirling_error_terms(x: Array, log_x: Array) -> tuple[Array, Array, Array]:
    is_small = x < SHIFT
    # Γ(x) = Γ(x + 1) / x takes out the pole, whose derivatives overflow.
    at = shift(jnp.where(is_small, x + 1, x), is_small)
    log_gamma, psi, psi_slope = _log_gamma_terms(at)
    series, first, second = stirling_series(at.inverse)
    excess = x * (psi - log_x)
    return (
        jnp.where(is_small, log_gamma - (x + 0.5) * log_x + x - HALF_LOG_2PI, series),
        jnp.where(is_small, excess - 0.5, first),
        jnp.where(is_small, excess + x * (x * psi_slope - 1), first + second),
    )


def log_rising_ratio(count: Array, log_x: Array) -> Array:
    """log(Γ(x + count) / (Γ(x) x^count)), differentiable in log x. It falls like count (count − 1) / 2x."""
    return _log_rising_ratio(count, log_x)


@from_jet
def _log_rising_ratio(count: Array, log_x: Array) -> Jet:
    x = jnp.exp(log_x)
    # Both ends move by the same shift, so one log serves both series. Γ(x) = Γ(x + 1) / x first takes out the pole.
    is_small, is_empty = x < SHIFT, count == 0
    count = jnp.where(is_empty, 1.0, count)
    low, high = shift(jnp.where(is_small, x + 1, x), is_small), shift(x + count, is_small)
    span = jnp.where(is_small, count - 1, count)
    share, rest = span * high.inverse, low.argument * high.inverse
    log_rest, excess = log_and_excess(rest, -share)
    at_low, at_high = stirling_series(low.inverse), stirling_series(high.inverse)
    value = log_rest / 2 - high.argument * excess + (at_high[0] - at_low[0])
    common = rest * at_high[1] - at_low[1] - low.argument * excess
    first = common + (0.5 - span) * share
    second = common - share * rest / 2 + (rest * rest * at_high[2] - at_low[2])

    # That was the function of the shifted x. These terms move it back.
    part, small = x * low.inverse, jnp.where(is_small, x, 0.0)
    harmonic, slope = small * (low.harmonic - high.harmonic), part * (common + share / 2 + span * rest)
    value += jnp.where(is_small, span * (jnp.log(low.argument) - log_x) - jnp.log(high.product / low.product), 0.0)
    first = jnp.where(is_small, slope - span + harmonic, first)
    moved = (1 - part) * slope + part * part * second + harmonic + small * small * (high.squares - low.squares)
    second = jnp.where(is_small, moved, second)
    return jnp.where(is_empty, 0.0, value), (jnp.where(is_empty, 0.0, first),), ((jnp.where(is_empty, 0.0, second),),)


def betaln(a: Array, b: Array) -> Array:
    """log B(a, b) for a, b > 0, free of the cancellation between three values of `gammaln`."""
    return _betaln(a, b)


@from_jet
def _betaln(a: Array, b: Array) -> Jet:
    def terms(x: Array) -> tuple[Array, Array, Array]:
        """log Γ(x) − x log x + x, ψ(x) − log x and ψ′(x) − 1/x."""
        log_x = jnp.log(x)
        value, first, second = _stirling_error_terms(x, log_x)
        return value - log_x / 2 + HALF_LOG_2PI, (first - 0.5) / x, (second - first + 0.5) / x / x

    total = a + b
    at_a, at_b, at_total = terms(a), terms(b), terms(total)
    log_a, log_b = log_and_excess(a / total, -b / total)[0], log_and_excess(b / total, -a / total)[0]
    value = at_a[0] + at_b[0] - at_total[0] + a * log_a + b * log_b
    gradient = (at_a[1] - at_total[1] + log_a, at_b[1] - at_total[1] + log_b)
    cross = -at_total[2] - 1 / total
    hessian = ((at_a[2] - at_total[2] + b / total / a, cross), (cross, at_b[2] - at_total[2] + a / total / b))
    return value, gradient, hessian
