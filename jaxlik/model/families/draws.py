"""Random draws that several families share."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxlik.engine.special import gammaln
from jaxlik.engine.special.jets import Array, as_float

_SMALL_MEAN = 10.0
_LARGE_MEAN = 1e11


def open_uniform(key: Array) -> Array:
    """A uniform draw that is neither 0 nor 1."""
    return jax.random.uniform(key, minval=2.0**-54)


def positive_exp(x: Array) -> Array:
    """eˣ, kept inside the support where it would round to 0 or to infinity."""
    return jnp.exp(jnp.clip(x, -708.0, 709.0))


def log_gamma_ratio(key: Array, log_shape: Array) -> Array:
    """log(X / E[X]) for a gamma variable X."""
    return jax.random.loggamma(key, jnp.exp(log_shape)) - log_shape


def poisson_count(key: Array, mean: Array) -> Array:
    """A Poisson draw, as a float. `jax.random.poisson` works in float32, which distorts large means."""
    keys = jax.random.split(key, 3)
    is_small, is_moderate = mean < _SMALL_MEAN, (mean >= _SMALL_MEAN) & (mean < _LARGE_MEAN)
    small = _by_inversion(keys[0], jnp.where(is_small, mean, 0.0))
    moderate = _by_rejection(keys[1], jnp.where(is_moderate, mean, _SMALL_MEAN))
    # Here the skewness, 3e-6, is less than the rounding error of the rejection test.
    large = jnp.round(mean + jnp.sqrt(mean) * jax.random.normal(keys[2]))
    return jnp.where(is_small, small, jnp.where(is_moderate, moderate, large))


def _by_inversion(key: Array, mean: Array) -> Array:
    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, mass, rest = state
        return count + 1, mass * mean / (count + 1), rest - mass

    first = (jnp.zeros_like(mean), jnp.exp(-mean), jax.random.uniform(key))
    return lax.while_loop(lambda state: (state[2] > state[1]) & (state[1] > 1e-18), step, first)[0]


def _by_rejection(key: Array, mean: Array) -> Array:
    """Hörmann's transformed rejection, for means of 10 and above."""
    b = 0.931 + 2.53 * jnp.sqrt(mean)
    a = 0.02483 * b - 0.059

    def propose(state: tuple[Array, Array]) -> tuple[Array, Array]:
        key, own = jax.random.split(state[0])
        u, v = jax.random.uniform(own, (2,))
        edge = 0.5 - jnp.abs(u - 0.5)
        count = jnp.floor((2 * a / edge + b) * (u - 0.5) + mean + 0.43)
        height = jnp.log(v * (1.1239 + 1.1328 / (b - 3.4)) / (a / edge**2 + b))
        return key, jnp.where(height <= count * jnp.log(mean) - mean - gammaln(count + 1), count, -math.inf)

    return lax.while_loop(lambda state: state[1] < 0, propose, (key, -jnp.ones_like(mean)))[1]


def binomial_count(key: Array, trials: Array, log_p: Array, log_q: Array) -> Array:
    """A binomial draw, as a float. It counts the rarer outcome, whose chance is not lost to rounding."""
    trials = as_float(trials)
    rarer = jax.random.binomial(key, trials, jnp.exp(jnp.minimum(log_p, log_q)))
    return jnp.where(log_p < log_q, rarer, trials - rarer)
