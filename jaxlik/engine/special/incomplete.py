"""The regularised incomplete gamma and beta functions, in logs.

The log of a gamma variable and the logit of a beta variable have log-concave densities. Each tail function integrates
that density outwards from its argument, on the side away from the mode.
"""

import jax
import jax.numpy as jnp

from jaxlik.engine.special.elementary import HALF_LOG_2PI, expm1mx, log_sigmoid, softplus
from jaxlik.engine.special.gamma import stirling_error
from jaxlik.engine.special.jets import Array, as_float
from jaxlik.engine.special.quadrature import both_tails, log_integral, reach

Tails = tuple[Array, Array]  # logcdf, logsf
_GRAIN = 4.0


def log_gamma_density(log_ratio: Array, log_shape: Array) -> Array:
    """The log density of log(X / E[X]) for a gamma variable X."""
    return log_shape / 2 - HALF_LOG_2PI - stirling_error(log_shape) - jnp.exp(log_shape) * expm1mx(log_ratio)


def _gamma_fall(s: Array, sign: Array, slope: Array, x: Array) -> Array:
    # Far below the mode, x underflows and s is huge; the cap keeps their product at 0.
    return -sign * slope * s - x * expm1mx(jnp.minimum(sign * s, 700.0))


@jax.jit
def gamma_tails(log_ratio: Array, log_shape: Array) -> Tails:
    """Both tails of a gamma variable X, at the point where log(X / E[X]) is `log_ratio`."""
    is_upper = log_ratio > 0
    slope, x = jnp.exp(log_shape) * jnp.expm1(log_ratio), jnp.exp(log_shape + log_ratio)
    arguments = (jnp.where(is_upper, 1.0, -1.0), slope, x)
    end = reach(_gamma_fall, arguments, 1 / (jnp.abs(slope) + jnp.sqrt(x)))
    log_tail = log_gamma_density(log_ratio, log_shape) + log_integral(_gamma_fall, arguments, end, _GRAIN)
    return both_tails(log_tail, is_upper)


def log_beta_density(log_x: Array, log_rest: Array, log_a: Array, log_b: Array) -> Array:
    """The log density of logit X for X ~ Beta(a, b), from log x and log(1 − x)."""
    log_p, log_q = log_sigmoid(log_a - log_b), log_sigmoid(log_b - log_a)
    log_total = jnp.where(log_a > log_b, log_a - log_p, log_b - log_q)
    errors = stirling_error(log_total) - stirling_error(log_a) - stirling_error(log_b)
    deviance = jnp.exp(log_a) * expm1mx(log_x - log_p) + jnp.exp(log_b) * expm1mx(log_rest - log_q)
    return (log_a + log_q) / 2 - HALF_LOG_2PI + errors - deviance


def _beta_fall(s: Array, a: Array, total: Array, x: Array, rest: Array) -> Array:
    """The change in log density as logit X falls by s: −a s − (a + b) log(1 − x + x e⁻ˢ)."""
    change = x * jnp.expm1(-s)
    is_near = change > -0.5
    near, far = jnp.where(is_near, change, 0.0), jnp.where(is_near, 1.0, rest + x * jnp.exp(-s))
    return -a * s - total * jnp.where(is_near, jnp.log1p(near), jnp.log(far))


def _mirrored_beta_fall(s: Array, a: Array, b: Array, x: Array, rest: Array) -> Array:
    # With a ≫ b the two terms of `_beta_fall` cancel; seen from the other end they do not.
    # That form holds eˢ, and its second derivative e⁻²ˢ, which must not underflow.
    is_mirrored = (rest < x) & (s < 300)
    pick = lambda mirrored, plain: jnp.where(is_mirrored, mirrored, plain)
    return _beta_fall(pick(-s, s), pick(b, a), a + b, pick(rest, x), pick(x, rest))


@jax.jit
def beta_tails(logit: Array, log_a: Array, log_b: Array) -> Tails:
    """Both tails of X ~ Beta(a, b), at the point where logit X is `logit`."""
    is_upper = logit > log_a - log_b
    logit = jnp.where(is_upper, -logit, logit)
    log_a, log_b = jnp.where(is_upper, log_b, log_a), jnp.where(is_upper, log_a, log_b)
    log_x, log_rest = -softplus(-logit), -softplus(logit)
    a, b, x, rest = arguments = tuple(map(jnp.exp, (log_a, log_b, log_x, log_rest)))
    end = reach(_mirrored_beta_fall, arguments, 1 / (jnp.abs(a * rest - b * x) + jnp.sqrt((a + b) * x * rest)))
    integral = log_integral(_mirrored_beta_fall, arguments, end, _GRAIN)
    return both_tails(log_beta_density(log_x, log_rest, log_a, log_b) + integral, is_upper)


def _with_ends(tails: Tails, is_lowest: Array, is_highest: Array) -> Tails:
    return (
        jnp.where(is_lowest, -jnp.inf, jnp.where(is_highest, 0.0, tails[0])),
        jnp.where(is_lowest, 0.0, jnp.where(is_highest, -jnp.inf, tails[1])),
    )


def _incomplete_gamma(a: Array, x: Array) -> Tails:
    a, x = as_float(a), as_float(x)
    inside = jnp.where((x == 0) | (x == jnp.inf), 1.0, x)
    is_close = jnp.abs(inside - a) < a / 2
    close = jnp.log1p(jnp.where(is_close, inside - a, 0.0) / a)
    log_ratio = jnp.where(is_close, close, jnp.log(inside) - jnp.log(a))
    return _with_ends(gamma_tails(log_ratio, jnp.log(a)), x == 0, x == jnp.inf)


def _incomplete_beta(a: Array, b: Array, x: Array) -> Tails:
    x = as_float(x)
    inside = jnp.where((x == 0) | (x == 1), 0.5, x)
    tails = beta_tails(jnp.log(inside) - jnp.log1p(-inside), jnp.log(as_float(a)), jnp.log(as_float(b)))
    return _with_ends(tails, x == 0, x == 1)


def log_gammainc(a: Array, x: Array) -> Array:
    """log P(a, x), the lower regularised incomplete gamma function. Differentiable in both arguments."""
    return _incomplete_gamma(a, x)[0]


def log_gammaincc(a: Array, x: Array) -> Array:
    """log(1 − P(a, x)). Differentiable in both arguments."""
    return _incomplete_gamma(a, x)[1]


def log_betainc(a: Array, b: Array, x: Array) -> Array:
    """log Iₓ(a, b), the regularised incomplete beta function. Differentiable in all three arguments."""
    return _incomplete_beta(a, b, x)[0]


def log_betaincc(a: Array, b: Array, x: Array) -> Array:
    """log(1 − Iₓ(a, b)). Differentiable in all three arguments."""
    return _incomplete_beta(a, b, x)[1]
