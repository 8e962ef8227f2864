"""Families for successes in trials. Inside the functions, `prob` holds the link-scale value."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from jaxlik.engine.special import log_inverse_cloglog, log_ndtr, log_sigmoid
from jaxlik.engine.special.jets import Array, as_float
from jaxlik.errors import InputError, did_you_mean
from jaxlik.model.density import Density, Function
from jaxlik.model.families.assembly import Option, Tails, density, family
from jaxlik.model.families.starts import Regress, Start, average, average_product
from jaxlik.model.model import Model
from jaxlik.model.parameters import unit

LINKS = ("logit", "probit", "cloglog")


def checked_link(link: str) -> str:
    if link not in LINKS:
        raise InputError(f"Unknown link {link!r}. {did_you_mean(link, LINKS)}")
    return link


def with_link(function: Function, link: str) -> Function:
    """`function` with its first argument bound. Unlike a closure, it can be pickled."""
    bound = partial(function, link)
    vars(bound)["__name__"] = function.__name__
    return bound


def log_chances(link: str, x: Array) -> Tails:
    """The logs of the inverse link at x, and of 1 minus it."""
    if link == "cloglog":
        return log_inverse_cloglog(x), -jnp.exp(x)
    log_cdf = log_sigmoid if link == "logit" else log_ndtr
    return log_cdf(x), log_cdf(-x)


def bernoulli(formula: str, *, link: str = "logit", **options: Option) -> Model:
    """A 0/1 response that is 1 with probability `prob`. `link` is "logit", "probit" or "cloglog"."""
    return family(_bernoulli_density(checked_link(link)), formula, options, prob=unit(link=link, link_scale=True))


def _bernoulli(link: str, y: Array, prob: Array) -> Array:
    if link == "cloglog":
        return jnp.where(y > 0, log_inverse_cloglog(prob), -jnp.exp(jnp.where(y > 0, 0.0, prob)))
    return (log_sigmoid if link == "logit" else log_ndtr)((2 * as_float(y) - 1) * prob)


def _bernoulli_tails(link: str, y: Array, prob: Array) -> Tails:
    return log_chances(link, prob)[::-1]


def _bernoulli_mean(link: str, prob: Array) -> Array:
    return jnp.exp(log_chances(link, prob)[0])


def _bernoulli_quantile(link: str, p: Array, prob: Array) -> Array:
    return as_float(jnp.log(p) > log_chances(link, prob)[1])


def _bernoulli_sample(link: str, key: Array, prob: Array) -> Array:
    return as_float(jax.random.uniform(key) < _bernoulli_mean(link, prob))


def _bernoulli_start(y: np.ndarray, regress: Regress) -> Start:
    """The linear discriminant, which is least squares rescaled, and is consistent for normal covariates."""
    share = np.clip(average(y), 0.5 / y.shape[1], 1 - 0.5 / y.shape[1])
    centre, variance = scipy.special.logit(share), share * (1 - share)
    z = centre + (y - share) / variance
    fitted = regress("prob", z)
    residual = z - fitted
    explained = np.clip(1 - variance * average_product(residual, residual), 0, 0.75)
    change = (fitted - (centre + explained * (0.5 - share) / variance)) / (1 - explained)
    return {"prob": 1 / (1 + np.exp(-centre - np.clip(change, -6, 6)))}


@cache
def _bernoulli_density(link: str) -> Density:
    return density(
        with_link(_bernoulli, link),
        "binary",
        with_link(_bernoulli_tails, link),
        mean=with_link(_bernoulli_mean, link),
        quantile=with_link(_bernoulli_quantile, link),
        sample=with_link(_bernoulli_sample, link),
        start=_bernoulli_start,
    )
