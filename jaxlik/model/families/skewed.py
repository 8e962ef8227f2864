"""The skew-normal family. Inside the functions, `scale` holds its logarithm."""

import math

import jax
import jax.numpy as jnp

from jaxlik.engine.arrays import namespace
from jaxlik.engine.special import log_mills_ratio, log_ndtr
from jaxlik.engine.special.elementary import HALF_LOG_2PI, LOG_HALF
from jaxlik.engine.special.jets import Array
from jaxlik.engine.special.quadrature import both_tails, log_integral, reach
from jaxlik.model.families.assembly import LOG, Option, Tails, density, family
from jaxlik.model.families.starts import Regress, Start, average_product, location_and_spread
from jaxlik.model.model import Model
from jaxlik.model.parameters import real

_HALF_NORMAL_MEAN = math.sqrt(2 / math.pi)


def skew_normal(formula: str, **options: Option) -> Model:
    """Skew-normal: the density is 2 φ(z) Φ(`shape` z) / `scale`, with z = (y − `loc`) / `scale`.

    The information is singular at shape = 0, so the usual tests of symmetry do not apply.
    """
    return family(_SKEW_NORMAL, formula, options, loc=real(), scale=LOG, shape=real())


def _skew_normal(y: Array, loc: Array, scale: Array, shape: Array) -> Array:
    return _standard((y - loc) * jnp.exp(-scale), shape) - scale


def _standard(z: Array, shape: Array) -> Array:
    return log_ndtr(shape * z) - 0.5 * z * z - (HALF_LOG_2PI + LOG_HALF)


def _fall(s: Array, z: Array, shape: Array) -> Array:
    """The change in log density from z to z + s."""
    return log_ndtr(shape * (z + s)) - log_ndtr(shape * z) - s * (z + s / 2)


def _skew_normal_tails(y: Array, loc: Array, scale: Array, shape: Array) -> Tails:
    # The density is log-concave: integrate away from the mode. Changing both signs makes that the upper side.
    z = (y - loc) * jnp.exp(-scale)
    slope = shape * jnp.exp(-log_mills_ratio(-shape * z)) - z
    is_upper = slope < 0
    z, shape = arguments = jnp.where(is_upper, z, -z), jnp.where(is_upper, shape, -shape)
    end = reach(_fall, arguments, 1 / (1 + jnp.abs(slope)))
    integral = log_integral(_fall, arguments, end, 4 / (1 + jnp.abs(shape)))
    return both_tails(_standard(z, shape) + integral, is_upper)


def _skew_normal_mean(loc: Array, scale: Array, shape: Array) -> Array:
    return loc + jnp.exp(scale) * _HALF_NORMAL_MEAN * shape / jnp.hypot(1.0, shape)


def _skew_normal_sample(key: Array, loc: Array, scale: Array, shape: Array) -> Array:
    first, second = jax.random.normal(key, (2,))
    return loc + jnp.exp(scale) * (shape * jnp.abs(first) + second) / jnp.hypot(1.0, shape)


def _skew_normal_start(y: Array, regress: Regress) -> Start:
    xp = namespace(y)
    mean, spread = location_and_spread("loc", y, regress)
    z = (y - mean) / spread
    # The skewness is below 0.9953 in size, and shape = 0 is a stationary point of every likelihood.
    skewness = average_product(z * z, z)
    ratio = xp.cbrt(xp.copysign(xp.clip(xp.abs(skewness), 0.002, 0.93), skewness) / (2 - math.pi / 2))
    scale = spread * xp.hypot(1, ratio)
    delta = ratio / xp.hypot(1, ratio) / _HALF_NORMAL_MEAN
    return {"loc": mean - spread * ratio, "scale": scale[:, 0], "shape": (delta / xp.sqrt(1 - delta**2))[:, 0]}


_SKEW_NORMAL = density(
    _skew_normal,
    "real",
    _skew_normal_tails,
    mean=_skew_normal_mean,
    sample=_skew_normal_sample,
    start=_skew_normal_start,
    # The solver cannot cross shape = 0, and censoring or truncation can give the start the wrong sign.
    starts=8,
)
