"""Families for counts with no upper limit. Inside the functions, `mean` and `size` hold logarithms."""

import jax.numpy as jnp

from jaxlik.engine.special.elementary import log_and_excess
from jaxlik.engine.special.gamma import log_rising_ratio, positive_gammaln
from jaxlik.engine.special.incomplete import beta_tails, gamma_tails
from jaxlik.engine.special.jets import Array, Jet, as_float, from_jet
from jaxlik.model.families.assembly import LOG, Option, Tails, density, family, mean_from_log
from jaxlik.model.families.draws import log_gamma_ratio, poisson_count
from jaxlik.model.families.starts import Regress, Start, count_mean, count_size
from jaxlik.model.model import Model


def log_factorial(count: Array) -> Array:
    """Exactly 0 at 0, where a rounding error would swamp the log of a probability near 1."""
    return jnp.where(count == 0, 0.0, positive_gammaln(count + 1))


def poisson(formula: str, **options: Option) -> Model:
    """Poisson, with the given `mean`. For rates, put `offset(np.log(exposure))` in the formula."""
    return family(_POISSON, formula, options, mean=LOG)


def _poisson(y: Array, mean: Array) -> Array:
    y = as_float(y)
    return y * mean - jnp.exp(mean) - log_factorial(y)


def _poisson_tails(y: Array, mean: Array) -> Tails:
    log_shape = jnp.log1p(y)
    return gamma_tails(mean - log_shape, log_shape)[::-1]


def _poisson_sample(key: Array, mean: Array) -> Array:
    return poisson_count(key, jnp.exp(mean))


def _poisson_start(y: Array, regress: Regress) -> Start:
    return {"mean": count_mean(y, regress)}


_POISSON = density(_poisson, "counts", _poisson_tails, mean=mean_from_log, sample=_poisson_sample, start=_poisson_start)


def negative_binomial(formula: str, **options: Option) -> Model:
    """Negative binomial, with the given `mean` and variance mean + mean² / `size`. Its limit is `poisson`."""
    return family(_NEGATIVE_BINOMIAL, formula, options, mean=LOG, size=LOG)


def _negative_binomial(y: Array, mean: Array, size: Array) -> Array:
    y = as_float(y)
    return _negative_binomial_kernel(y, mean, size) + log_rising_ratio(y, size) - log_factorial(y)


@from_jet
def _negative_binomial_kernel(y: Array, log_mean: Array, log_size: Array) -> Jet:
    """y log μ − (r + y) log(1 + μ/r). Its derivatives in log r are O(1/r), where autodiff would subtract O(1) terms."""
    mean, size = jnp.exp(log_mean), jnp.exp(log_size)
    inverse = 1 / (mean + size)
    share, rest = mean * inverse, size * inverse
    log_rest, excess = log_and_excess(rest, -share)
    score = (y - mean) * rest
    cross = share * score
    hessian = ((-(size + y) * share * rest, cross), (cross, size * excess - cross))
    return y * log_mean + (size + y) * log_rest, (score, y * share + size * excess), hessian


def _negative_binomial_tails(y: Array, mean: Array, size: Array) -> Tails:
    return beta_tails(size - mean, size, jnp.log1p(y))


def _negative_binomial_sample(key: Array, mean: Array, size: Array) -> Array:
    return poisson_count(key, jnp.exp(mean + log_gamma_ratio(key, size)))


def _negative_binomial_start(y: Array, regress: Regress) -> Start:
    mean = count_mean(y, regress)
    return {"mean": mean, "size": count_size(y, mean)[:, 0]}


_NEGATIVE_BINOMIAL = density(
    _negative_binomial,
    "counts",
    _negative_binomial_tails,
    mean=mean_from_log,
    sample=_negative_binomial_sample,
    start=_negative_binomial_start,
)
