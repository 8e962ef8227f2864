"""Quantiles and means of a distribution that has no closed form for them. Both can be differentiated once."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlik.engine.special.elementary import LOG_HALF, log1mexp
from jaxlik.model.density import Support
from jaxlik.model.links import Array
from jaxlik.model.wrappers.part import Values

_NODES, _WEIGHTS = (tuple(one.tolist()) for one in np.polynomial.legendre.leggauss(64))
_TERMS = 1024  # a sum over counts is exact if it has no more terms than this on each side of the median
_NEWTON_STEPS = 16  # at most, after which a search only bisects
_NEAR = 50.0  # in log odds. From further off, bisecting is quicker
_CLOSE = 1e-10  # in log odds. From here, one more Newton step leaves only rounding error


class Distribution(NamedTuple):
    """Functions of a point and `values`, which holds the other arguments. The tails accept any point."""

    domain: Support
    logpdf: Callable[[Array, Values], Array]
    logcdf: Callable[[Array, Values], Array]
    logsf: Callable[[Array, Values], Array]
    values: Values
    centre: Array = math.nan  # where searches begin, if it lies in the domain


def _is_traced(value: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def _between(low: Array, high: Array) -> Array:
    """The float with as many others down to `low` as up to `high`. Floats are ordered like their bit patterns."""
    kind = jnp.finfo(low.dtype)
    integer = np.dtype(f"int{kind.bits}")
    a, b = (jnp.where(x < 0, -1, 1).astype(integer) * lax.bitcast_convert_type(abs(x), integer) for x in (low, high))
    code = (a >> 1) + (b >> 1) + (a & b & 1)
    x = jnp.sign(code) * lax.bitcast_convert_type(jnp.abs(code), kind.dtype)
    return jnp.where(jnp.abs(x) < kind.tiny, 0.0, x)


class _Search(NamedTuple):
    low: Array  # below the answer
    high: Array  # at or above it
    x: Array  # the point to try next
    newton_steps: Array
    is_defined: Array
    is_open: Array


def _invert(distribution: Distribution, log_tail: Array, is_upper: Array) -> Array:
    """The least x at which the lower tail has risen to `log_tail`, or the upper tail has fallen to it.

    Newton steps on the log odds do most of the work. Where one would leave the bracket, that is bisected instead.
    """
    domain, logpdf, logcdf, logsf, values, centre = distribution
    values = {name: lax.stop_gradient(one) if _is_traced(one) else one for name, one in values.items()}
    log_tail, centre = lax.stop_gradient((log_tail, centre))
    is_discrete, is_positive = domain.kind == "discrete", domain.kind != "discrete" and domain.low == 0
    as_point = lambda x: jnp.asarray(x, log_tail.dtype).reshape(())

    def inside(x: Array, is_wanted: Array, low: Array, high: Array) -> tuple[Array, Array]:
        """`x` if it is wanted and within the bracket, else the bracket's middle; and whether it was."""
        whole = lambda x: jnp.clip(jnp.ceil(x), low + 1, high - 1) if is_discrete else x
        is_taken = is_wanted & (whole(x) > low) & (whole(x) < high)
        return whole(jnp.where(is_taken, x, _between(low, high))), is_taken

    def step(state: _Search) -> _Search:
        x = state.x
        tail = as_point(jnp.where(is_upper, logsf(x, values), logcdf(x, values)))
        gap = jnp.where(is_upper, log_tail - tail, tail - log_tail)
        # A tail that overflows to NaN does so far out, on the side where x lies.
        is_reached = jnp.where(jnp.isnan(gap), x > 1, gap >= 0)
        low, high = jnp.where(is_reached, state.low, x), jnp.where(is_reached, x, state.high)

        rest = log1mexp(tail)
        odds = gap + jnp.where(is_upper, 1, -1) * (rest - log1mexp(log_tail))
        move = -odds * jnp.exp(tail + rest - as_point(logpdf(x.astype(int) if domain.has_levels else x, values)))
        newton = x + x * jnp.expm1(move / x) if is_positive else x + move
        is_usable = jnp.isfinite(newton) & (move != 0) | (odds == 0) & (newton == x)
        is_close = is_usable & (abs(odds) < _CLOSE) & (newton >= low) & (newton <= high) & (not is_discrete)
        is_wanted = is_usable & (abs(odds) < _NEAR) & (state.newton_steps < _NEWTON_STEPS)
        x, is_newton = inside(newton, is_wanted, low, high)
        is_defined = state.is_defined | (~jnp.isnan(gap) if is_discrete else jnp.isfinite(gap))
        is_open = ~is_close & (x > low) & (x < high)
        return _Search(low, jnp.where(is_close, newton, high), x, state.newton_steps + is_newton, is_defined, is_open)

    low = as_point(-math.inf if domain.kind == "mixed" else domain.low - is_discrete)
    high = as_point(math.inf if domain.kind == "mixed" else domain.high)
    x = inside(as_point(centre), jnp.isfinite(as_point(centre)), low, high)[0]
    found = lax.while_loop(lambda state: state.is_open, step, _Search(low, high, x, np.int32(0), np.False_, np.True_))
    return jnp.where(found.is_defined, found.high, jnp.nan)


def quantile(distribution: Distribution, p: Array) -> Array:
    """The least x with P(Y ≤ x) ≥ p, for 0 < p < 1."""
    domain, logpdf, logcdf, logsf, values, _ = distribution
    is_upper = p > 0.5
    x = _invert(distribution, jnp.log(jnp.where(is_upper, 1.0 - p, p)), is_upper)
    if domain.kind == "discrete":
        return x
    # The implicit function theorem, as a term whose value is 0: dx = −dF / f.
    tail = jnp.where(is_upper, logsf(x, values), logcdf(x, values))
    rate = lax.stop_gradient(jnp.where(is_upper, 1.0, -1.0) * jnp.exp(tail - logpdf(x, values)))
    is_smooth = jnp.isfinite(rate) & jnp.isfinite(tail) & ((x != 0) | (domain.kind != "mixed"))
    return x + jnp.where(is_smooth, rate, 0.0) * jnp.where(is_smooth, tail - lax.stop_gradient(tail), 0.0)


def mean(distribution: Distribution) -> Array:
    """E[Y], as the median plus the mean excess above it, less the mean shortfall below it."""
    domain, logpdf, logcdf, logsf, values, _ = distribution

    def points(log_tails: list[float]) -> Array:
        """Quantiles at these tail probabilities: lower ones up to the middle of the list, then upper ones."""
        is_upper = jnp.arange(len(log_tails)) > len(log_tails) // 2
        return jax.vmap(lambda tail, side: _invert(distribution, tail, side))(jnp.array(log_tails), is_upper)

    if domain.kind == "discrete":
        lowest, median, highest = jnp.floor(points([-40.0, LOG_HALF, -40.0]))
        side = lambda sign, last: _sum(lambda k: k * jnp.exp(logpdf(median + sign * k, values)), last)
        return median + side(1, highest - median) - side(-1, median - lowest)
    depth = -200.0
    lowest, low, median, high, highest = points([depth, math.log(0.1), LOG_HALF, math.log(0.1), depth])
    above = _integral(lambda t: logsf(median + t, values), high - median, highest - median, depth)
    return median + above - _integral(lambda t: logcdf(median - t, values), median - low, median - lowest, depth)


def _total(term: Callable[..., Array], *nodes: Array) -> Array:
    """Σ term(node), one node at a time so that many rows take little memory."""
    return lax.scan(lambda total, node: (total + term(*node), None), jnp.zeros(()), nodes)[0]


def _sum(term: Callable[[Array], Array], last: Array) -> Array:
    """Σ term(k) for k from 1 to `last`, where term(0) = 0. A long sum is a trapezoid rule with growing steps."""

    def node(i: Array) -> Array:
        i = jnp.minimum(i, _TERMS)
        return jnp.minimum(i + jnp.floor(jnp.maximum(last - _TERMS, 0) * (i / _TERMS) ** 3), last)

    def weighted(i: Array) -> Array:
        before, k, after = node(i - 1), node(i), jnp.where(node(i) == last, last + 1, node(i + 1))
        return jnp.where(k > before, (after - before) / 2 * term(k), 0.0)

    return _total(weighted, jnp.arange(1.0, _TERMS + 1))


def _integral(log_tail: Callable[[Array], Array], scale: Array, end: Array, depth: float) -> Array:
    """∫ exp(log_tail(t)) dt from 0 to `end`, where the tail is below e^depth. Nodes are geometric beyond `scale`."""
    scale = jnp.where(scale > 0, scale, jnp.where(end > 0, end / 1000, 1.0))
    span = jnp.log1p(end / scale)

    def weighted(node: Array, weight: Array) -> Array:
        u = span * (node + 1) / 2
        return weight * jnp.exp(u + log_tail(scale * jnp.expm1(u)))

    total = scale * span / 2 * _total(weighted, jnp.array(_NODES), jnp.array(_WEIGHTS))
    # If t P(Y > t) has not died away by the end, the integral does not converge.
    return jnp.where(span + depth > -5, jnp.inf, total)
