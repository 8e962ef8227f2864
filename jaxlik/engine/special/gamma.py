"""The log-gamma function and its relatives, by Stirling's series after a shift.

Below 8 the recurrence Γ(x) = Γ(x + 8) / (x (x + 1) ... (x + 7)) moves the argument to where eight terms of the series
are exact. Every function here builds the same shift, so the compiler computes it once for all of them. An
argument at or below 0 is first mirrored, by Γ(x) Γ(1 − x) = π / sin πx.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxlik.engine.special.elementary import BERNOULLI, HALF_LOG_2PI, log_and_excess
from jaxlik.engine.special.jets import Array, Jet, as_float, from_jet, polynomial

SHIFT = 8.0
MIRRORED = 3e-308  # 0 in effect, in a form that a program can be searched for
# sin(πr) / πr and cos(πr) as series in r², for |r| ≤ ½. A CPU would compute the functions one number at a time.
_SINE = [(-(math.pi**2)) ** k / math.factorial(2 * k + 1) for k in range(10)]
_COSINE = [(-(math.pi**2)) ** k / math.factorial(2 * k) for k in range(11)]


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


class _Mirrored(NamedTuple):
    """The shift of x, or of 1 − x where x ≤ 0. There, the last three are |sin πx| / π, π cot πx and (π / sin πx)²."""

    is_negative: Array
    sign: Array
    offset: Array  # the shifted argument is sign · x + offset
    at: Shift
    sine: Array
    cotangent: Array
    square: Array

    @classmethod
    def of(cls, x: Array) -> "_Mirrored":
        is_negative, rest = x <= MIRRORED, x - jnp.floor(x + 0.5)
        z, sine = jnp.where(is_negative, 1 - x, x), rest * polynomial(rest * rest, _SINE)
        inverse = jnp.where(is_negative, 1 / jnp.where(is_negative, sine, 1.0), 0.0)
        cotangent = jnp.where(is_negative, polynomial(rest * rest, _COSINE) * inverse, 0.0)
        offset = jnp.where(z < SHIFT, SHIFT, 0.0) + is_negative
        sines = jnp.where(is_negative, jnp.abs(sine), 1.0), cotangent, inverse * inverse
        return cls(is_negative, jnp.where(is_negative, -1.0, 1.0), offset, shift(z, z < SHIFT), *sines)


@partial(jax.jit, static_argnums=0)
def _polygammas(is_positive: bool, x: Array) -> tuple[Array, Array, Array]:
    if is_positive:
        return _log_gamma_terms(shift(x, x < SHIFT))
    one = _Mirrored.of(x)
    value, first, second = _log_gamma_terms(one.at._replace(product=one.at.product / one.sine))
    return (
        jnp.where(one.is_negative, jnp.where(x == -jnp.inf, jnp.inf, -value), value),
        jnp.where(one.sine == 0, jnp.where(x == 0, -jnp.inf, jnp.nan), first - one.cotangent),
        one.sign * second + one.square,
    )


_gammaln = jax.custom_jvp(lambda known, x: _polygammas(known, x)[0], (0,))
_digamma = jax.custom_jvp(lambda known, x: _polygammas(known, x)[1], (0,))
_gammaln.defjvp(lambda known, x, tangent: (_gammaln(known, *x), _digamma(known, *x) * tangent[0]))
_digamma.defjvp(lambda known, x, tangent: (_digamma(known, *x), _polygammas(known, *x)[2] * tangent[0]))


def gammaln(x: Array) -> Array:
    """log |Γ(x)|. It is +inf at 0, −1, −2, ..."""
    return _gammaln(False, as_float(x))


def positive_gammaln(x: Array) -> Array:
    """`gammaln`, more quickly, where x is known not to be negative."""
    return _gammaln(True, as_float(x))


def digamma(x: Array) -> Array:
    """The derivative of `gammaln`."""
    return _digamma(False, as_float(x))


def trigamma(x: Array) -> Array:
    """The second derivative of `gammaln`."""
    return _polygammas(False, as_float(x))[2]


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
    """log |B(a, b)|, free of the cancellation between three values of `gammaln`."""
    return _betaln(a, b)


@from_jet
def _betaln(a: Array, b: Array) -> Jet:
    left, right, total = map(_Mirrored.of, (a, b, a + b))

    def rest(one: _Mirrored, log: Array) -> tuple[Array, Array, Array]:
        """log Γ, ψ and ψ′, less (z − ½) log z − z, log z and ±1 / z at the shifted z, and less the log's products."""
        z, inverse = one.at.argument, one.at.inverse
        series, first, second = stirling_series(inverse)
        return (
            one.sign * (HALF_LOG_2PI + series) - jnp.where(one.is_negative, 2 * ((z - 0.5) * log - z), 0.0),
            inverse * (first - 0.5) - one.at.harmonic - one.cotangent,
            one.sign * (inverse * inverse * (0.5 + second) + one.at.squares) + one.square,
        )

    def factor(one: _Mirrored) -> Array:
        do_poles_cancel = (total.sine == 0) & ((left.sine == 0) != (right.sine == 0))
        return jnp.where(one.is_negative, jnp.where(do_poles_cancel, 1.0, one.sine) / one.at.product, one.at.product)

    # The large terms cancel by hand. Each span is the distance from one shifted argument to the total's.
    span_a = (total.sign - left.sign) * a + total.sign * b + (total.offset - left.offset)
    span_b = (total.sign - right.sign) * b + total.sign * a + (total.offset - right.offset)
    gap = (left.sign - total.sign) * a + (right.sign - total.sign) * b + (left.offset + right.offset - total.offset)
    log_a, log_b = jnp.log1p(span_a * left.at.inverse), jnp.log1p(span_b * right.at.inverse)
    log_total = jnp.log(left.at.argument) + log_a
    at_a, at_b, at_total = rest(left, log_total - log_a), rest(right, log_total - log_b), rest(total, log_total)
    value = (0.5 - left.at.argument) * log_a + (0.5 - right.at.argument) * log_b + (gap - 0.5) * log_total - gap
    value += at_a[0] + at_b[0] - at_total[0] - jnp.log(factor(left) / factor(total) * factor(right))
    value = jnp.where((a + b == jnp.inf) & (a > 0) & (b > 0), -jnp.inf, value)

    def curvature(one: _Mirrored, span: Array, own: Array) -> Array:
        return (one.sign * span * one.at.inverse + (one.sign - total.sign)) * total.at.inverse + (own - at_total[2])

    cross = -at_total[2] - total.sign * total.at.inverse
    hessian = (curvature(left, span_a, at_a[2]), cross), (cross, curvature(right, span_b, at_b[2]))
    return value, (at_a[1] - at_total[1] - log_a, at_b[1] - at_total[1] - log_b), hessian
