"""Random draws that several families share.

Under `vmap` a rejection loop runs until its last row is accepted, and JAX's generator would be most of each round's
cost. So these samplers take a key's bits as the number of a SplitMix64 stream.
"""

import math
from collections.abc import Callable
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlik.engine.special.elementary import log_and_excess
from jaxlik.engine.special.gamma import positive_gammaln
from jaxlik.engine.special.jets import Array, as_float
from jaxlik.engine.special.vectorised import apart, logarithm, together
from jaxlik.inference.draws import mixed

_POISSON, _GAMMA = 0, 2  # each sampler uses two labels
_SMALL_MEAN = 40.0
_LARGE_MEAN = 1e11


def open_uniform(key: Array) -> Array:
    """A uniform draw that is neither 0 nor 1."""
    return jax.random.uniform(key, minval=2.0**-54)


def positive_exp(x: Array) -> Array:
    """eˣ, kept inside the support where it would round to 0 or to infinity."""
    return jnp.exp(jnp.clip(x, -708.0, 709.0))


def _uniform(key: Array, *labels: Array) -> Array:
    """A draw strictly between 0 and 1. Different labels give independent draws."""
    if not jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        return open_uniform(reduce(jax.random.fold_in, labels, key))
    words: Array = jax.random.key_data(key).astype(np.uint64)
    state = mixed(words[-2] << np.uint64(32) | words[-1])
    for label in labels:
        state = mixed(state ^ jnp.asarray(label, np.uint64))
    return ((state >> np.uint64(11)).astype(np.int64) | 1) * 2.0**-53


def _normal(uniform: Array) -> Array:
    return math.sqrt(2) * lax.erf_inv(2 * uniform - 1)


def _first_accepted(key: Array, label: int, propose: Callable[[Array, Array], Array], is_wanted: Array) -> Array:
    """The first result of `propose(uniform, uniform)` that is not −inf, or 0 if none is wanted."""

    def again(state: tuple[Array, Array]) -> tuple[Array, Array]:
        return state[0] + 2, apart(propose(_uniform(key, label, state[0]), _uniform(key, label, state[0] + 1)))[0]

    first = np.uint32(0), jnp.where(is_wanted, -math.inf, 0.0).astype(float)
    return lax.while_loop(lambda state: state[1] == -math.inf, again, first)[1]


def log_gamma_ratio(key: Array, log_shape: Array, label: int = 0) -> Array:
    """log(X / E[X]) for a gamma variable X, by Marsaglia and Tsang's rejection.

    One key serves a `poisson_count` and any number of these, if their labels differ.
    """
    shape = jnp.exp(log_shape)
    is_small = shape < 1  # then X is a draw of shape + 1, times a uniform to the power 1 / shape
    d = shape + jnp.where(is_small, 2 / 3, -1 / 3)

    def propose(u: Array, v: Array) -> Array:
        (z,) = apart(_normal(u))
        w = z / (3 * jnp.sqrt(d))
        log, excess = log_and_excess(1 + w, w, logarithm)
        is_accepted = (w > -1) & (logarithm(v) < z * z / 2 + d * (3 * excess - w * w * (3 + w)))
        return jnp.where(is_accepted, 3 * log, -math.inf)

    own = _GAMMA + 2 * label
    shift = jnp.log(d) - log_shape + logarithm(_uniform(key, own + 1)) / shape
    return _first_accepted(key, own, propose, jnp.isfinite(d)) + jnp.where(is_small, shift, jnp.log1p(-1 / (3 * shape)))


def poisson_count(key: Array, mean: Array) -> Array:
    """A Poisson draw, as a float. `jax.random.poisson` works in float32, which distorts large means."""
    is_small, is_moderate = mean < _SMALL_MEAN, (mean >= _SMALL_MEAN) & (mean < _LARGE_MEAN)
    small = _by_inversion(_uniform(key, _POISSON), jnp.where(is_small, mean, 0.0))
    moderate = _first_accepted(key, _POISSON + 1, partial(_poisson_proposal, mean), is_moderate)
    # Here the skewness, 3e-6, is less than the rounding error of the rejection test.
    normal = lambda u, _: jnp.round(mean + jnp.sqrt(mean) * _normal(u))
    large = _first_accepted(key, _POISSON + 1, normal, (mean >= _LARGE_MEAN) & (mean < math.inf))
    return jnp.where(is_small, small, jnp.where(is_moderate, moderate, jnp.where(mean < math.inf, large, mean)))


def _by_inversion(uniform: Array, mean: Array) -> Array:
    def is_short(state: list[Array]) -> Array:
        return (state[2] > state[1]) & (state[1] > 1e-18)

    def steps(state: list[Array]) -> list[Array]:
        for _ in range(8):  # a round of the loop costs far more than a step
            count, mass, rest = state
            moved = count + 1, mass * mean / (count + 1), rest - mass
            state = [jnp.where(is_short(state), new, old) for new, old in zip(moved, state)]
        return together(state)

    return lax.while_loop(is_short, steps, [jnp.zeros_like(mean), jnp.exp(-mean), uniform])[0]


def _poisson_proposal(mean: Array, u: Array, v: Array) -> Array:
    """Hörmann's transformed rejection, for means of 10 and above."""
    b = 0.931 + 2.53 * jnp.sqrt(mean)
    a = 0.02483 * b - 0.059
    edge = 0.5 - jnp.abs(u - 0.5)
    count = jnp.floor((2 * a / edge + b) * (u - 0.5) + mean + 0.43)
    height = logarithm(v * (1.1239 + 1.1328 / (b - 3.4)) / (a / edge**2 + b))
    is_under = height <= count * jnp.log(mean) - mean - positive_gammaln(count + 1)
    return jnp.where((count >= 0) & is_under, count, -math.inf)


def binomial_count(key: Array, trials: Array, log_p: Array, log_q: Array) -> Array:
    """A binomial draw, as a float. It counts the rarer outcome, whose chance is not lost to rounding."""
    trials = as_float(trials)
    rarer = jax.random.binomial(key, trials, jnp.exp(jnp.minimum(log_p, log_q)))
    return jnp.where(log_p < log_q, rarer, trials - rarer)
